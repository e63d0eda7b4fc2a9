//! Standard INQUIRY data, and the vital product data (VPD) pages. A page's struct is what follows its [`VpdHeader`].

use std::mem::offset_of;

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The peripheral qualifier and device type that all of them start with.
pub mod peripheral {
    pub const DISK: u8 = 0x00;
    /// There is a disk at this number, which this port cannot reach (SPC-4, 5.15.2.4.5).
    pub const DISK_NOT_CONNECTED: u8 = 0x20;
    /// The target has no logical unit at this number.
    pub const NO_UNIT: u8 = 0x7f;
}

pub mod page_code {
    pub const SUPPORTED_PAGES: u8 = 0x00;
    pub const UNIT_SERIAL_NUMBER: u8 = 0x80;
    pub const DEVICE_IDENTIFICATION: u8 = 0x83;
    pub const EXTENDED_INQUIRY_DATA: u8 = 0x86;
    pub const BLOCK_LIMITS: u8 = 0xb0;
    pub const BLOCK_DEVICE_CHARACTERISTICS: u8 = 0xb1;
    pub const LOGICAL_BLOCK_PROVISIONING: u8 = 0xb2;
}

pub mod version_descriptor {
    pub const SAM_5: u16 = 0x00a0;
    pub const SPC_4: u16 = 0x0460;
    pub const SBC_3: u16 = 0x04c0;
}

/// SPC-4, 6.6.2, "Standard INQUIRY data".
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct StandardInquiry {
    pub peripheral: u8,
    pub removable: u8,
    pub version: u8,
    pub format_flags: u8,
    pub additional_length: u8,
    pub feature_flags: u8,
    pub port_flags: u8,
    pub queuing_flags: u8,
    pub t10_vendor_identification: [u8; 8],
    pub product_identification: [u8; 16],
    pub product_revision_level: [u8; 4],
    pub vendor_specific: [u8; 20],
    pub reserved_1: [u8; 2],
    pub version_descriptors: [U16; 8],
    pub reserved_2: [u8; 22],
}
const _: () = assert!(size_of::<StandardInquiry>() == 96);

impl StandardInquiry {
    /// What its length field counts of this struct: all that is behind that field.
    pub const COUNTED_BYTES: usize = size_of::<Self>() - offset_of!(Self, feature_flags);
    pub const VERSION_SPC_4: u8 = 0x06;
    /// A format flag: LUNs are hierarchical.
    pub const HISUP: u8 = 0x10;
    pub const RESPONSE_DATA_FORMAT: u8 = 0x02;
    /// A feature flag: the target alone sets the states of its port groups.
    pub const TPGS_IMPLICIT: u8 = 0x10;
    /// A feature flag, 3PC: EXTENDED COPY is served.
    pub const THIRD_PARTY_COPY: u8 = 0x08;
    /// A port flag: there may be several.
    pub const MULTIP: u8 = 0x10;
    /// A queuing flag: commands may be queued.
    pub const CMDQUE: u8 = 0x02;
}

/// The start of each VPD page (SPC-4, 7.8).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct VpdHeader {
    pub peripheral: u8,
    pub page_code: u8,
    pub page_length: U16,
}
const _: () = assert!(size_of::<VpdHeader>() == 4);

/// The start of each designation descriptor in the device identification page (SPC-4, 7.8.6).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct DesignationHeader {
    /// The protocol identifier in the high four bits.
    pub protocol_and_code_set: u8,
    /// With PIV and the association above it.
    pub designator_type: u8,
    pub reserved: u8,
    pub designator_length: u8,
}
const _: () = assert!(size_of::<DesignationHeader>() == 4);

impl DesignationHeader {
    pub const PROTOCOL_SHIFT: u8 = 4;
    pub const CODE_SET_BINARY: u8 = 1;
    pub const CODE_SET_ASCII: u8 = 2;
    pub const CODE_SET_UTF_8: u8 = 3;
    /// The protocol identifier is valid.
    pub const PIV: u8 = 0x80;
    /// The association is zero for a logical unit.
    pub const OF_TARGET_PORT: u8 = 0x10;
    pub const OF_TARGET_DEVICE: u8 = 0x20;
    pub const ASSOCIATION_AND_TYPE: u8 = 0x3f;
    pub const RELATIVE_TARGET_PORT: u8 = 0x04;
    pub const TARGET_PORT_GROUP: u8 = 0x05;
    pub const SCSI_NAME_STRING: u8 = 0x08;
}

/// The designator of a relative target port, or of a target port group (SPC-4, 7.8.6.7 and 7.8.6.8).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct PortDesignator {
    pub reserved: [u8; 2],
    pub identifier: U16,
}
const _: () = assert!(size_of::<PortDesignator>() == 4);

/// SPC-4, 7.8.7, "Extended INQUIRY Data VPD page".
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct ExtendedInquiryData {
    pub protection_flags: u8,
    pub task_attribute_flags: u8,
    pub cache_flags: u8,
    /// Features that we lack, and reserved bytes.
    pub unused: [u8; 57],
}
const _: () = assert!(size_of::<ExtendedInquiryData>() == 60);

impl ExtendedInquiryData {
    pub const HEADSUP: u8 = 0x04;
    pub const ORDSUP: u8 = 0x02;
    pub const SIMPSUP: u8 = 0x01;
    /// There is a volatile cache.
    pub const V_SUP: u8 = 0x01;
}

/// SBC-3, 6.6.3, "Block Limits VPD page". Its lengths are in blocks.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct BlockLimits {
    pub flags: u8,
    pub maximum_compare_and_write_length: u8,
    pub optimal_transfer_length_granularity: U16,
    pub maximum_transfer_length: U32,
    pub optimal_transfer_length: U32,
    pub maximum_prefetch_length: U32,
    pub maximum_unmap_lba_count: U32,
    pub maximum_unmap_block_descriptor_count: U32,
    pub optimal_unmap_granularity: U32,
    pub unmap_granularity_alignment: U32,
    pub maximum_write_same_length: U64,
    pub reserved: [u8; 20],
}
const _: () = assert!(size_of::<BlockLimits>() == 60);

impl BlockLimits {
    /// WRITE SAME must have a length that is not zero.
    pub const WSNZ: u8 = 0x01;
    /// The rest of `unmap_granularity_alignment` is valid.
    pub const UGAVALID: u32 = 1 << 31;
}

/// SBC-3, 6.6.2, "Block Device Characteristics VPD page".
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct BlockDeviceCharacteristics {
    pub medium_rotation_rate: U16,
    /// What we do not report, and reserved bytes.
    pub unused: [u8; 58],
}
const _: () = assert!(size_of::<BlockDeviceCharacteristics>() == 60);

impl BlockDeviceCharacteristics {
    pub const RATE_NOT_REPORTED: u16 = 0;
    pub const NON_ROTATING: u16 = 1;
}

/// SBC-3, 6.6.4, "Logical Block Provisioning VPD page".
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct LogicalBlockProvisioning {
    pub threshold_exponent: u8,
    pub flags: u8,
    pub provisioning_type: u8,
    pub reserved: u8,
}
const _: () = assert!(size_of::<LogicalBlockProvisioning>() == 4);

impl LogicalBlockProvisioning {
    /// UNMAP unmaps.
    pub const LBPU: u8 = 0x80;
    /// So does WRITE SAME(16).
    pub const LBPWS: u8 = 0x40;
    /// So does WRITE SAME(10).
    pub const LBPWS10: u8 = 0x20;
    /// Unmapped blocks read as zeroes.
    pub const LBPRZ: u8 = 0x04;
    pub const THIN: u8 = 0x02;
}
