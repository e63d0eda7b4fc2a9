//! The PDUs that keep a session going or end it.

use tiderace_scsi::Lun;
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::header::{FINAL, HEADER_BYTES, NO_TAG, Pdu, RequestNumbers, ResponseNumbers, SegmentLengths, opcode};

/// Asynchronous Message (RFC 7143, 11.9).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct AsyncMessage {
    pub opcode: u8,
    pub flags: u8,
    pub reserved_1: [u8; 2],
    pub lengths: SegmentLengths,
    pub lun: Lun,
    pub initiator_task_tag: U32,
    pub reserved_2: [u8; 4],
    pub numbers: ResponseNumbers,
    pub async_event: u8,
    pub async_vcode: u8,
    pub parameter_1: U16,
    pub parameter_2: U16,
    pub parameter_3: U16,
    pub reserved_3: [u8; 4],
}
const _: () = assert!(size_of::<AsyncMessage>() == HEADER_BYTES);
impl Pdu for AsyncMessage {}

impl AsyncMessage {
    const CONNECTION_DROP: u8 = 2;

    /// Says that the target is about to drop this connection, and that the initiator may log in again at once.
    pub fn dropping_connection(cid: u16, numbers: ResponseNumbers) -> Self {
        Self {
            opcode: opcode::ASYNC_MESSAGE,
            flags: FINAL,
            initiator_task_tag: NO_TAG.into(),
            numbers,
            async_event: Self::CONNECTION_DROP,
            parameter_1: cid.into(),
            ..Self::new_zeroed()
        }
    }
}

/// Logout Request (RFC 7143, 11.14).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct LogoutRequest {
    pub opcode: u8,
    /// Below the F bit.
    pub reason_code: u8,
    pub reserved_1: [u8; 2],
    pub lengths: SegmentLengths,
    pub reserved_2: [u8; 8],
    pub initiator_task_tag: U32,
    pub cid: U16,
    pub reserved_3: [u8; 2],
    pub numbers: RequestNumbers,
    pub reserved_4: [u8; 16],
}
const _: () = assert!(size_of::<LogoutRequest>() == HEADER_BYTES);
impl Pdu for LogoutRequest {}

impl LogoutRequest {
    pub const CLOSE_SESSION: u8 = 0;
    pub const CLOSE_CONNECTION: u8 = 1;
}

/// Logout Response (RFC 7143, 11.15).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct LogoutResponse {
    pub opcode: u8,
    pub flags: u8,
    pub response: u8,
    pub reserved_1: u8,
    pub lengths: SegmentLengths,
    pub reserved_2: [u8; 8],
    pub initiator_task_tag: U32,
    pub reserved_3: [u8; 4],
    pub numbers: ResponseNumbers,
    pub reserved_4: [u8; 4],
    pub time2wait: U16,
    pub time2retain: U16,
    pub reserved_5: [u8; 4],
}
const _: () = assert!(size_of::<LogoutResponse>() == HEADER_BYTES);
impl Pdu for LogoutResponse {}

impl LogoutResponse {
    pub const CLOSED: u8 = 0;
    pub const CID_NOT_FOUND: u8 = 1;
    pub const RECOVERY_NOT_SUPPORTED: u8 = 2;
}

/// Reject (RFC 7143, 11.17). Its data is the header of the rejected PDU.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Reject {
    pub opcode: u8,
    pub flags: u8,
    pub reason: u8,
    pub reserved_1: u8,
    pub lengths: SegmentLengths,
    pub reserved_2: [u8; 8],
    pub initiator_task_tag: U32,
    pub reserved_3: [u8; 4],
    pub numbers: ResponseNumbers,
    pub data_sn: U32,
    pub reserved_4: [u8; 8],
}
const _: () = assert!(size_of::<Reject>() == HEADER_BYTES);
impl Pdu for Reject {}

impl Reject {
    pub const SNACK_REJECT: u8 = 0x03;
    pub const PROTOCOL_ERROR: u8 = 0x04;
    pub const COMMAND_NOT_SUPPORTED: u8 = 0x05;
    pub const TOO_MANY_IMMEDIATE_COMMANDS: u8 = 0x06;
    pub const INVALID_PDU_FIELD: u8 = 0x09;

    pub fn new(reason: u8, numbers: ResponseNumbers) -> Self {
        Self {
            opcode: opcode::REJECT,
            flags: FINAL,
            reason,
            initiator_task_tag: NO_TAG.into(),
            numbers,
            ..Self::new_zeroed()
        }
    }
}

/// NOP-Out (RFC 7143, 11.18).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct NopOut {
    pub opcode: u8,
    pub flags: u8,
    pub reserved_1: [u8; 2],
    pub lengths: SegmentLengths,
    pub lun: Lun,
    pub initiator_task_tag: U32,
    pub target_transfer_tag: U32,
    pub numbers: RequestNumbers,
    pub reserved_2: [u8; 16],
}
const _: () = assert!(size_of::<NopOut>() == HEADER_BYTES);
impl Pdu for NopOut {}

/// NOP-In (RFC 7143, 11.19).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct NopIn {
    pub opcode: u8,
    pub flags: u8,
    pub reserved_1: [u8; 2],
    pub lengths: SegmentLengths,
    pub lun: Lun,
    /// That of the NOP-Out which it answers, or [`NO_TAG`].
    pub initiator_task_tag: U32,
    /// Any but [`NO_TAG`] asks for an answer.
    pub target_transfer_tag: U32,
    pub numbers: ResponseNumbers,
    pub reserved_2: [u8; 12],
}
const _: () = assert!(size_of::<NopIn>() == HEADER_BYTES);
impl Pdu for NopIn {}

impl NopIn {
    pub fn new(task_tag: u32, transfer_tag: u32, numbers: ResponseNumbers) -> Self {
        Self {
            opcode: opcode::NOP_IN,
            flags: FINAL,
            initiator_task_tag: task_tag.into(),
            target_transfer_tag: transfer_tag.into(),
            numbers,
            ..Self::new_zeroed()
        }
    }
}
