//! The PDUs that carry SCSI commands, their data, and task management.

use tiderace_scsi::wire::sense::FixedSense;
use tiderace_scsi::{Cdb, Lun, Outcome, Residual, Sense};
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::header::{FINAL, HEADER_BYTES, Pdu, RequestNumbers, ResponseNumbers, SegmentLengths, opcode};

/// The O bit of a SCSI Response or Data-In.
pub const RESIDUAL_OVERFLOW: u8 = 0x04;
/// The U bit of the same.
pub const RESIDUAL_UNDERFLOW: u8 = 0x02;

/// A residual's flag and count.
#[inline]
fn encode_residual(residual: Residual) -> (u8, u32) {
    match residual {
        Residual::None => (0, 0),
        Residual::Under(bytes) => (RESIDUAL_UNDERFLOW, bytes),
        Residual::Over(bytes) => (RESIDUAL_OVERFLOW, bytes),
    }
}

/// SCSI Command (RFC 7143, 11.3).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct ScsiCommand {
    pub opcode: u8,
    pub flags: u8,
    pub reserved: [u8; 2],
    pub lengths: SegmentLengths,
    pub lun: Lun,
    pub initiator_task_tag: U32,
    pub expected_data_transfer_length: U32,
    pub numbers: RequestNumbers,
    pub cdb: Cdb,
}
const _: () = assert!(size_of::<ScsiCommand>() == HEADER_BYTES);
impl Pdu for ScsiCommand {}

impl ScsiCommand {
    pub const READ: u8 = 0x40;
    pub const WRITE: u8 = 0x20;
    /// The flags that hold the task attribute, which is one of those below.
    pub const ATTRIBUTE: u8 = 0x07;
    pub const UNTAGGED: u8 = 0;
    pub const SIMPLE: u8 = 1;
    pub const ORDERED: u8 = 2;
    pub const HEAD_OF_QUEUE: u8 = 3;
}

/// SCSI Response (RFC 7143, 11.4).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct ScsiResponse {
    pub opcode: u8,
    pub flags: u8,
    pub response: u8,
    pub status: u8,
    pub lengths: SegmentLengths,
    pub reserved: [u8; 8],
    pub initiator_task_tag: U32,
    pub snack_tag: U32,
    pub numbers: ResponseNumbers,
    pub exp_data_sn: U32,
    pub bidirectional_read_residual_count: U32,
    pub residual_count: U32,
}
const _: () = assert!(size_of::<ScsiResponse>() == HEADER_BYTES);
impl Pdu for ScsiResponse {}

impl ScsiResponse {
    /// The response which says that the status is valid.
    pub const COMPLETED_AT_TARGET: u8 = 0;

    #[inline]
    pub fn new(task_tag: u32, outcome: Outcome, numbers: ResponseNumbers) -> Self {
        let (residual_flag, residual_count) = encode_residual(outcome.residual);
        Self {
            opcode: opcode::SCSI_RESPONSE,
            flags: FINAL | residual_flag,
            response: Self::COMPLETED_AT_TARGET,
            status: outcome.status.code(),
            initiator_task_tag: task_tag.into(),
            numbers,
            residual_count: residual_count.into(),
            ..Self::new_zeroed()
        }
    }
}

/// The data segment of a SCSI Response with CHECK CONDITION (RFC 7143, 11.4.7).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct SenseSegment {
    pub sense_length: U16,
    pub sense_data: FixedSense,
}
const _: () = assert!(size_of::<SenseSegment>() == 20);

impl SenseSegment {
    pub fn new(sense: Sense) -> Self {
        let sense_data = sense.fixed_format();
        let sense_length = u16::try_from(size_of_val(&sense_data)).expect("sense data is short");
        Self { sense_length: sense_length.into(), sense_data }
    }
}

/// Task Management Function Request (RFC 7143, 11.5).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct TaskManagementRequest {
    pub opcode: u8,
    /// Below the F bit.
    pub function: u8,
    pub reserved_1: [u8; 2],
    pub lengths: SegmentLengths,
    pub lun: Lun,
    pub initiator_task_tag: U32,
    pub referenced_task_tag: U32,
    pub numbers: RequestNumbers,
    pub ref_cmd_sn: U32,
    pub exp_data_sn: U32,
    pub reserved_2: [u8; 8],
}
const _: () = assert!(size_of::<TaskManagementRequest>() == HEADER_BYTES);
impl Pdu for TaskManagementRequest {}

impl TaskManagementRequest {
    pub const ABORT_TASK: u8 = 1;
    pub const ABORT_TASK_SET: u8 = 2;
    pub const CLEAR_TASK_SET: u8 = 4;
    pub const LOGICAL_UNIT_RESET: u8 = 5;
    pub const TARGET_WARM_RESET: u8 = 6;
    pub const TARGET_COLD_RESET: u8 = 7;
    pub const TASK_REASSIGN: u8 = 8;
}

/// Task Management Function Response (RFC 7143, 11.6).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct TaskManagementResponse {
    pub opcode: u8,
    pub flags: u8,
    pub response: u8,
    pub reserved_1: u8,
    pub lengths: SegmentLengths,
    pub reserved_2: [u8; 8],
    pub initiator_task_tag: U32,
    pub reserved_3: [u8; 4],
    pub numbers: ResponseNumbers,
    pub reserved_4: [u8; 12],
}
const _: () = assert!(size_of::<TaskManagementResponse>() == HEADER_BYTES);
impl Pdu for TaskManagementResponse {}

impl TaskManagementResponse {
    pub const FUNCTION_COMPLETE: u8 = 0;
    pub const TASK_DOES_NOT_EXIST: u8 = 1;
    pub const LUN_DOES_NOT_EXIST: u8 = 2;
    pub const REASSIGNMENT_NOT_SUPPORTED: u8 = 4;
    pub const FUNCTION_NOT_SUPPORTED: u8 = 5;
}

/// SCSI Data-Out (RFC 7143, 11.7).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct DataOut {
    pub opcode: u8,
    pub flags: u8,
    pub reserved_1: [u8; 2],
    pub lengths: SegmentLengths,
    pub lun: Lun,
    pub initiator_task_tag: U32,
    pub target_transfer_tag: U32,
    pub reserved_2: [u8; 4],
    pub exp_stat_sn: U32,
    pub reserved_3: [u8; 4],
    pub data_sn: U32,
    pub buffer_offset: U32,
    pub reserved_4: [u8; 4],
}
const _: () = assert!(size_of::<DataOut>() == HEADER_BYTES);
impl Pdu for DataOut {}

/// SCSI Data-In (RFC 7143, 11.7).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct DataIn {
    pub opcode: u8,
    pub flags: u8,
    pub reserved: u8,
    pub status: u8,
    pub lengths: SegmentLengths,
    pub lun: Lun,
    pub initiator_task_tag: U32,
    pub target_transfer_tag: U32,
    /// Its StatSN is reserved unless it has a status.
    pub numbers: ResponseNumbers,
    pub data_sn: U32,
    pub buffer_offset: U32,
    pub residual_count: U32,
}
const _: () = assert!(size_of::<DataIn>() == HEADER_BYTES);
impl Pdu for DataIn {}

impl DataIn {
    /// The S bit.
    pub const HAS_STATUS: u8 = 0x01;

    /// Makes this the command's last PDU.
    #[inline]
    pub fn set_outcome(&mut self, outcome: Outcome) {
        let (residual_flag, residual_count) = encode_residual(outcome.residual);
        self.flags = FINAL | Self::HAS_STATUS | residual_flag;
        self.status = outcome.status.code();
        self.residual_count.set(residual_count);
    }
}

/// Ready To Transfer (RFC 7143, 11.8).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct R2t {
    pub opcode: u8,
    pub flags: u8,
    pub reserved: [u8; 2],
    pub lengths: SegmentLengths,
    pub lun: Lun,
    pub initiator_task_tag: U32,
    pub target_transfer_tag: U32,
    pub numbers: ResponseNumbers,
    pub r2t_sn: U32,
    pub buffer_offset: U32,
    pub desired_data_transfer_length: U32,
}
const _: () = assert!(size_of::<R2t>() == HEADER_BYTES);
impl Pdu for R2t {}
