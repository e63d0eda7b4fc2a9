//! The parameter data of UNMAP, GET LBA STATUS and FORMAT UNIT.

use std::mem::offset_of;

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The header of an UNMAP parameter list (SBC-3, 5.28.2).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct UnmapHeader {
    pub data_length: U16,
    pub block_descriptor_data_length: U16,
    pub reserved: [u8; 4],
}
const _: () = assert!(size_of::<UnmapHeader>() == 8);

/// An UNMAP block descriptor (SBC-3, 5.28).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct UnmapDescriptor {
    pub lba: U64,
    pub number_of_blocks: U32,
    pub reserved: [u8; 4],
}
const _: () = assert!(size_of::<UnmapDescriptor>() == 16);

/// GET LBA STATUS parameter data with one descriptor (SBC-3, 5.4).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct LbaStatus {
    pub parameter_data_length: U32,
    pub reserved_1: [u8; 4],
    pub lba: U64,
    pub number_of_blocks: U32,
    pub provisioning_status: u8,
    pub reserved_2: [u8; 3],
}
const _: () = assert!(size_of::<LbaStatus>() == 24);

impl LbaStatus {
    /// What its length field counts of this struct: all that is behind that field.
    pub const COUNTED_BYTES: usize = size_of::<Self>() - offset_of!(Self, reserved_1);
    pub const MAPPED: u8 = 0;
    pub const DEALLOCATED: u8 = 1;
}

/// The short parameter list header of FORMAT UNIT (SBC-3, 5.3).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct ShortFormatHeader {
    pub protection_field_usage: u8,
    pub flags: u8,
    pub defect_list_length: U16,
}
const _: () = assert!(size_of::<ShortFormatHeader>() == 4);

impl ShortFormatHeader {
    /// An initialization pattern follows.
    pub const IP: u8 = 0x08;
}

/// The long parameter list header of FORMAT UNIT (SBC-3, 5.3). Its flags are those of the short one.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct LongFormatHeader {
    pub protection_field_usage: u8,
    pub flags: u8,
    pub reserved: u8,
    pub protection_interval: u8,
    pub defect_list_length: U32,
}
const _: () = assert!(size_of::<LongFormatHeader>() == 8);
