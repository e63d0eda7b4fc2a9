//! The parameter data of EXTENDED COPY and RECEIVE COPY RESULTS, with one-byte list ids.

use std::mem::offset_of;

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::inquiry::DesignationHeader;

/// The header of the parameter list (SPC-4, 6.5). The CSCD descriptors follow, and then the segment descriptors.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct CopyHeader {
    pub list_identifier: u8,
    pub flags: u8,
    pub cscd_descriptor_list_length: U16,
    pub reserved: [u8; 4],
    pub segment_descriptor_list_length: U32,
    pub inline_data_length: U32,
}
const _: () = assert!(size_of::<CopyHeader>() == 16);

impl CopyHeader {
    /// Zero asks for the results to be held.
    pub const LIST_ID_USAGE: u8 = 0x18;
}

/// A copy source or copy destination (CSCD) that is named by a designator (SPC-4, 6.4.5.6).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct CscdDescriptor {
    pub descriptor_type_code: u8,
    pub peripheral: u8,
    pub relative_initiator_port_identifier: U16,
    pub designation: DesignationHeader,
    pub designator: [u8; 20],
    pub device_flags: u8,
    pub disk_block_length: [u8; 3],
}
const _: () = assert!(size_of::<CscdDescriptor>() == 32);

impl CscdDescriptor {
    pub const IDENTIFICATION: u8 = 0xe4;

    /// `None` if its length goes past the end of the descriptor.
    pub fn designator(&self) -> Option<&[u8]> {
        self.as_bytes()[offset_of!(Self, designator)..].get(..self.designation.designator_length.into())
    }

    /// Zero if it is not stated.
    pub fn block_length(&self) -> u32 {
        let [high, middle, low] = self.disk_block_length;
        u32::from_be_bytes([0, high, middle, low])
    }
}

/// A segment descriptor that copies from block device to block device (SPC-4, 6.4.6.4).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct SegmentDescriptor {
    pub descriptor_type_code: u8,
    pub flags: u8,
    pub descriptor_length: U16,
    pub source_cscd_id: U16,
    pub destination_cscd_id: U16,
    pub reserved: [u8; 2],
    pub number_of_blocks: U16,
    pub source_lba: U64,
    pub destination_lba: U64,
}
const _: () = assert!(size_of::<SegmentDescriptor>() == 28);

impl SegmentDescriptor {
    /// What its length field counts of this struct: all that is behind that field.
    pub const COUNTED_BYTES: usize = size_of::<Self>() - offset_of!(Self, source_cscd_id);
    pub const BLOCK_TO_BLOCK: u8 = 0x02;
}

/// What COPY STATUS returns (SPC-4, 6.25).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct CopyStatus {
    pub available_data: U32,
    pub progress: CopyProgress,
}
const _: () = assert!(size_of::<CopyStatus>() == 12);

impl CopyStatus {
    /// What its length field counts of this struct: all that is behind that field.
    pub const COUNTED_BYTES: usize = size_of::<Self>() - offset_of!(Self, progress);
}

/// The part of [`CopyStatus`] behind its length (SPC-4, 6.25).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct CopyProgress {
    pub copy_manager_status: u8,
    pub segments_processed: U16,
    /// Zero is bytes.
    pub transfer_count_units: u8,
    pub transfer_count: U32,
}
const _: () = assert!(size_of::<CopyProgress>() == 8);

impl CopyProgress {
    pub const IN_PROGRESS: u8 = 0;
    pub const COMPLETED: u8 = 1;
    pub const COMPLETED_WITH_ERRORS: u8 = 2;
}

/// What OPERATING PARAMETERS returns (SPC-4, 6.22), with two descriptor types. A granularity is a power of two.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct OperatingParameters {
    pub available_data: U32,
    pub flags: u8,
    pub reserved_1: [u8; 3],
    pub maximum_cscd_descriptor_count: U16,
    pub maximum_segment_descriptor_count: U16,
    pub maximum_descriptor_list_length: U32,
    pub maximum_segment_length: U32,
    pub maximum_inline_data_length: U32,
    pub held_data_limit: U32,
    pub maximum_stream_device_transfer_size: U32,
    pub reserved_2: [u8; 2],
    pub total_concurrent_copies: U16,
    pub maximum_concurrent_copies: u8,
    pub data_segment_granularity: u8,
    pub inline_data_granularity: u8,
    pub held_data_granularity: u8,
    pub reserved_3: [u8; 3],
    pub implemented_descriptor_list_length: u8,
    pub implemented_descriptor_type_codes: [u8; 2],
}
const _: () = assert!(size_of::<OperatingParameters>() == 46);

impl OperatingParameters {
    /// What its length field counts of this struct: all that is behind that field.
    pub const COUNTED_BYTES: usize = size_of::<Self>() - offset_of!(Self, flags);
    /// A copy needs no list id.
    pub const SNLID: u8 = 0x01;
}
