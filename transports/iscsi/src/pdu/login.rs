//! The PDUs that carry `key=value` text: login and text requests, and their responses.

use tiderace_scsi::Lun;
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::header::{CONTINUE, HEADER_BYTES, Pdu, RequestNumbers, ResponseNumbers, SegmentLengths};

/// The stages of a login (RFC 7143, 11.12.3).
pub mod stage {
    pub const SECURITY: u8 = 0;
    pub const OPERATIONAL: u8 = 1;
    pub const FULL_FEATURE: u8 = 3;
}

/// The status class and detail of a Login Response (RFC 7143, 11.13.5).
pub mod login_status {
    /// The bits that are the class.
    pub const CLASS: u16 = 0xff00;
    pub const SUCCESS: u16 = 0x0000;
    pub const INITIATOR_ERROR: u16 = 0x0200;
    pub const AUTHENTICATION_FAILURE: u16 = 0x0201;
    pub const AUTHORIZATION_FAILURE: u16 = 0x0202;
    pub const NOT_FOUND: u16 = 0x0203;
    pub const UNSUPPORTED_VERSION: u16 = 0x0205;
    pub const TOO_MANY_CONNECTIONS: u16 = 0x0206;
    pub const MISSING_PARAMETER: u16 = 0x0207;
    pub const SESSION_TYPE_NOT_SUPPORTED: u16 = 0x0209;
    pub const SESSION_DOES_NOT_EXIST: u16 = 0x020a;
    pub const SERVICE_UNAVAILABLE: u16 = 0x0301;
    pub const OUT_OF_RESOURCES: u16 = 0x0302;
}

/// The T and C bits, the current stage (CSG) and the next stage (NSG) of a login PDU (RFC 7143, 11.12).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct LoginFlags(u8);
const _: () = assert!(size_of::<LoginFlags>() == 1);

impl LoginFlags {
    const TRANSIT: u8 = 0x80;
    const STAGE_MASK: u8 = 0x03;
    const CURRENT_STAGE_SHIFT: u8 = 2;

    pub fn stay(current: u8) -> Self {
        Self(current << Self::CURRENT_STAGE_SHIFT)
    }

    pub fn transit(current: u8, next: u8) -> Self {
        Self(Self::TRANSIT | current << Self::CURRENT_STAGE_SHIFT | next)
    }

    pub fn current_stage(self) -> u8 {
        self.0 >> Self::CURRENT_STAGE_SHIFT & Self::STAGE_MASK
    }

    /// `None` unless the T bit is set.
    pub fn next_stage(self) -> Option<u8> {
        (self.0 & Self::TRANSIT != 0).then_some(self.0 & Self::STAGE_MASK)
    }

    pub fn continues(self) -> bool {
        self.0 & CONTINUE != 0
    }
}

/// Login Request (RFC 7143, 11.12).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct LoginRequest {
    pub opcode: u8,
    pub flags: LoginFlags,
    pub version_max: u8,
    pub version_min: u8,
    pub lengths: SegmentLengths,
    pub isid: [u8; 6],
    pub tsih: U16,
    pub initiator_task_tag: U32,
    pub cid: U16,
    pub reserved_1: [u8; 2],
    pub numbers: RequestNumbers,
    pub reserved_2: [u8; 16],
}
const _: () = assert!(size_of::<LoginRequest>() == HEADER_BYTES);
impl Pdu for LoginRequest {}

/// Login Response (RFC 7143, 11.13).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct LoginResponse {
    pub opcode: u8,
    pub flags: LoginFlags,
    pub version_max: u8,
    pub version_active: u8,
    pub lengths: SegmentLengths,
    pub isid: [u8; 6],
    pub tsih: U16,
    pub initiator_task_tag: U32,
    pub reserved_1: [u8; 4],
    pub numbers: ResponseNumbers,
    /// Its class, then its detail.
    pub status: U16,
    pub reserved_2: [u8; 10],
}
const _: () = assert!(size_of::<LoginResponse>() == HEADER_BYTES);
impl Pdu for LoginResponse {}

/// Text Request (RFC 7143, 11.10).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct TextRequest {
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
const _: () = assert!(size_of::<TextRequest>() == HEADER_BYTES);
impl Pdu for TextRequest {}

/// Text Response (RFC 7143, 11.11).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct TextResponse {
    pub opcode: u8,
    pub flags: u8,
    pub reserved_1: [u8; 2],
    pub lengths: SegmentLengths,
    pub lun: Lun,
    pub initiator_task_tag: U32,
    pub target_transfer_tag: U32,
    pub numbers: ResponseNumbers,
    pub reserved_2: [u8; 12],
}
const _: () = assert!(size_of::<TextResponse>() == HEADER_BYTES);
impl Pdu for TextResponse {}
