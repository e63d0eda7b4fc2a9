//! Status codes, and sense data (SPC-4, 4.5).

use std::mem::offset_of;

use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// SAM-5, 5.3.1, "Status codes".
pub mod status {
    pub const GOOD: u8 = 0x00;
    pub const CHECK_CONDITION: u8 = 0x02;
    pub const BUSY: u8 = 0x08;
    pub const RESERVATION_CONFLICT: u8 = 0x18;
    pub const TASK_SET_FULL: u8 = 0x28;
    pub const TASK_ABORTED: u8 = 0x40;
}

pub mod sense_key {
    /// The bits of its byte that are the key.
    pub const MASK: u8 = 0x0f;
    pub const NO_SENSE: u8 = 0x0;
    pub const NOT_READY: u8 = 0x2;
    pub const MEDIUM_ERROR: u8 = 0x3;
    pub const HARDWARE_ERROR: u8 = 0x4;
    pub const ILLEGAL_REQUEST: u8 = 0x5;
    pub const UNIT_ATTENTION: u8 = 0x6;
    pub const DATA_PROTECT: u8 = 0x7;
    pub const COPY_ABORTED: u8 = 0xa;
    pub const ABORTED_COMMAND: u8 = 0xb;
    pub const MISCOMPARE: u8 = 0xe;
}

/// SPC-4, 4.5.3, "Fixed format sense data".
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct FixedSense {
    pub response_code: u8,
    pub obsolete: u8,
    pub sense_key: u8,
    pub information: U32,
    pub additional_sense_length: u8,
    pub command_specific_information: U32,
    pub additional_sense_code: u8,
    pub additional_sense_code_qualifier: u8,
    pub field_replaceable_unit_code: u8,
    /// With the next field, the sense key specific data of ILLEGAL REQUEST.
    pub field_pointer_flags: u8,
    pub field_pointer: U16,
}
const _: () = assert!(size_of::<FixedSense>() == 18);

impl FixedSense {
    /// What its length field counts of this struct: all that is behind that field.
    pub const COUNTED_BYTES: usize = size_of::<Self>() - offset_of!(Self, command_specific_information);
    pub const CURRENT: u8 = 0x70;
    /// Beside the response code: the information field is valid.
    pub const VALID: u8 = 0x80;
    /// The sense key specific data is valid.
    pub const SKSV: u8 = 0x80;
    /// C/D: the field pointer is into the CDB.
    pub const IN_CDB: u8 = 0x40;
}

/// SPC-4, 4.5.2, "Descriptor format sense data", with no descriptor.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct DescriptorSense {
    pub response_code: u8,
    pub sense_key: u8,
    pub additional_sense_code: u8,
    pub additional_sense_code_qualifier: u8,
    pub reserved: [u8; 3],
    pub additional_sense_length: u8,
}
const _: () = assert!(size_of::<DescriptorSense>() == 8);

impl DescriptorSense {
    pub const CURRENT: u8 = 0x72;
}
