//! The layouts of SRP's information units (IUs) and data buffer descriptors.
//!
//! "SRP" is revision 16a of the T10 SCSI RDMA Protocol. A struct cites its section by number, or else by its title.

use tiderace_scsi::{Cdb, Lun};
use zerocopy::big_endian::{U16, U32, U64, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The first byte of an IU.
pub mod iu_type {
    pub const LOGIN_REQ: u8 = 0x00;
    pub const TSK_MGMT: u8 = 0x01;
    pub const CMD: u8 = 0x02;
    pub const I_LOGOUT: u8 = 0x03;
    pub const CRED_RSP: u8 = 0x41;
    pub const T_LOGOUT: u8 = 0x80;
    pub const CRED_REQ: u8 = 0x81;
    pub const LOGIN_RSP: u8 = 0xc0;
    pub const RSP: u8 = 0xc1;
    pub const LOGIN_REJ: u8 = 0xc2;
}

/// The bits of a login's required or supported buffer formats.
pub mod buffer_formats {
    pub const DIRECT: u16 = 0x0002;
    pub const INDIRECT: u16 = 0x0004;
}

/// The format of one of a command's data buffer descriptors.
pub mod descriptor_format {
    pub const NONE: u8 = 0;
    pub const DIRECT: u8 = 1;
    pub const INDIRECT: u8 = 2;
    pub const IMMEDIATE: u8 = 3;
}

/// Chosen by the sender of a request, and returned in its response.
pub type Tag = [u8; 8];

/// The fields of SRP_LOGIN_REQ (SRP, 6.2), as Linux packs them into the private data of the RDMA connection manager.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct LoginRequest {
    pub tag: Tag,
    pub required_buffer_formats: U16,
    pub flags: u8,
    pub iu_type: u8,
    pub requested_max_it_iu_length: U32,
    pub initiator_port_id: U128,
    pub target_port_id: U128,
    pub immediate_data_offset: U16,
    pub reserved: [u8; 6],
}
const _: () = assert!(size_of::<LoginRequest>() == 56);

impl LoginRequest {
    pub const MULTICHANNEL_ACTION: u8 = 0x03;
    /// The action that keeps the nexus's other channels. Zero ends them, and higher ones are reserved.
    pub const INDEPENDENT_CHANNEL: u8 = 0x01;
    pub const IMMEDIATE_DATA_REQUESTED: u8 = 0x80;
}

/// SRP_LOGIN_RSP (SRP, 6.3).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct LoginResponse {
    pub iu_type: u8,
    pub reserved_1: [u8; 3],
    pub request_limit_delta: U32,
    pub tag: Tag,
    pub max_it_iu_length: U32,
    pub max_ti_iu_length: U32,
    pub supported_buffer_formats: U16,
    /// With the multichannel result in the low two bits.
    pub flags: u8,
    pub reserved_2: [u8; 25],
}
const _: () = assert!(size_of::<LoginResponse>() == 52);

impl LoginResponse {
    pub const IMMEDIATE_DATA_SUPPORTED: u8 = 0x80;
}

/// SRP_LOGIN_REJ (SRP, 6.4).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct LoginReject {
    pub iu_type: u8,
    pub reserved_1: [u8; 3],
    pub reason: U32,
    pub tag: Tag,
    pub reserved_2: [u8; 8],
    pub supported_buffer_formats: U16,
    pub reserved_3: [u8; 6],
}
const _: () = assert!(size_of::<LoginReject>() == 32);

impl LoginReject {
    pub const NO_REASON_SPECIFIED: u32 = 0x1_0000;
    pub const INSUFFICIENT_RESOURCES: u32 = 0x1_0001;
    pub const IT_IU_LENGTH_TOO_LARGE: u32 = 0x1_0002;
    pub const UNABLE_TO_ASSOCIATE_CHANNEL: u32 = 0x1_0003;
    pub const UNSUPPORTED_DESCRIPTOR_FORMAT: u32 = 0x1_0004;
    pub const CHANNEL_LIMIT_REACHED: u32 = 0x1_0006;
}

/// SRP_CMD (SRP, 6.8). Any additional CDB follows, then the data-out and the data-in descriptor.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Command {
    pub iu_type: u8,
    pub solicited_notification: u8,
    pub reserved_1: [u8; 3],
    /// Data-out in the high four bits, and data-in in the low four.
    pub descriptor_formats: u8,
    pub data_out_descriptor_count: u8,
    pub data_in_descriptor_count: u8,
    pub tag: Tag,
    pub reserved_2: [u8; 4],
    pub lun: Lun,
    pub reserved_3: u8,
    pub task_attribute: u8,
    pub reserved_4: u8,
    /// In four-byte words, above two reserved bits.
    pub additional_cdb_length: u8,
    pub cdb: Cdb,
}
const _: () = assert!(size_of::<Command>() == 48);

impl Command {
    pub const TASK_ATTRIBUTE: u8 = 0x07;
    pub const SIMPLE: u8 = 0;
    pub const HEAD_OF_QUEUE: u8 = 1;
    pub const ORDERED: u8 = 2;

    #[inline]
    pub fn data_out_format(&self) -> u8 {
        self.descriptor_formats >> 4
    }

    #[inline]
    pub fn data_in_format(&self) -> u8 {
        self.descriptor_formats & 0x0f
    }

    #[inline]
    pub fn additional_cdb_bytes(&self) -> usize {
        usize::from(self.additional_cdb_length >> 2) * 4
    }
}

/// SRP_TSK_MGMT (SRP, 6.7).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct TaskManagement {
    pub iu_type: u8,
    pub solicited_notification: u8,
    pub reserved_1: [u8; 6],
    pub tag: Tag,
    pub reserved_2: [u8; 4],
    pub lun: Lun,
    pub reserved_3: [u8; 2],
    pub function: u8,
    pub reserved_4: u8,
    pub managed_task_tag: Tag,
    pub reserved_5: [u8; 8],
}
const _: () = assert!(size_of::<TaskManagement>() == 48);

impl TaskManagement {
    pub const ABORT_TASK: u8 = 0x01;
    pub const ABORT_TASK_SET: u8 = 0x02;
    pub const CLEAR_TASK_SET: u8 = 0x04;
    pub const LOGICAL_UNIT_RESET: u8 = 0x08;
}

/// SRP_RSP (SRP, 6.9). Any [`ResponseData`] follows, then any sense data.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Response {
    pub iu_type: u8,
    pub solicited_notification: u8,
    pub reserved_1: [u8; 2],
    pub request_limit_delta: U32,
    pub tag: Tag,
    pub reserved_2: [u8; 2],
    pub flags: u8,
    pub status: u8,
    pub data_out_residual_count: U32,
    pub data_in_residual_count: U32,
    pub sense_data_list_length: U32,
    pub response_data_list_length: U32,
}
const _: () = assert!(size_of::<Response>() == 36);

impl Response {
    pub const RSPVALID: u8 = 0x01;
    pub const SNSVALID: u8 = 0x02;
    pub const DOOVER: u8 = 0x04;
    pub const DOUNDER: u8 = 0x08;
    pub const DIOVER: u8 = 0x10;
    pub const DIUNDER: u8 = 0x20;
}

/// The result of a task management function, in an SRP_RSP (SRP, 6.9).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct ResponseData {
    pub reserved: [u8; 3],
    pub rsp_code: u8,
}
const _: () = assert!(size_of::<ResponseData>() == 4);

impl ResponseData {
    pub const FUNCTION_COMPLETE: u8 = 0;
    pub const FUNCTION_NOT_SUPPORTED: u8 = 4;
    pub const FUNCTION_FAILED: u8 = 5;
}

/// SRP, "SRP_CRED_REQ request". No IU is shorter.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct CreditRequest {
    pub iu_type: u8,
    pub solicited_notification: u8,
    pub reserved: [u8; 2],
    pub request_limit_delta: U32,
    pub tag: Tag,
}
const _: () = assert!(size_of::<CreditRequest>() == 16);

/// SRP_T_LOGOUT (SRP, 6.6).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct TargetLogout {
    pub iu_type: u8,
    pub solicited_notification: u8,
    pub reserved: [u8; 2],
    /// Zero gives none.
    pub reason: U32,
    pub tag: Tag,
}
const _: () = assert!(size_of::<TargetLogout>() == 16);

/// One range of the host's memory. By itself, it is a direct data buffer descriptor (SRP, 5.6.2.4).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct MemoryDescriptor {
    pub virtual_address: U64,
    pub memory_handle: U32,
    pub data_length: U32,
}
const _: () = assert!(size_of::<MemoryDescriptor>() == 16);

/// An indirect data buffer descriptor (SRP, 5.6.2.5). The table's first memory descriptors follow it in the command.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct IndirectDescriptor {
    /// Where the whole table is in the host's memory.
    pub table: MemoryDescriptor,
    pub total_length: U32,
}
const _: () = assert!(size_of::<IndirectDescriptor>() == 20);

/// SRP-2, "Immediate data buffer descriptor". The data is at the offset that the login named.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct ImmediateDescriptor {
    pub data_length: U32,
}
const _: () = assert!(size_of::<ImmediateDescriptor>() == 4);
