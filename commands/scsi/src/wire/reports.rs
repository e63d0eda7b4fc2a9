//! What READ CAPACITY, READ DEFECT DATA and the REPORT commands return.

use std::mem::offset_of;

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// READ CAPACITY(10) parameter data (SBC-3, 5.15.2).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Capacity10 {
    pub last_lba: U32,
    pub block_length: U32,
}
const _: () = assert!(size_of::<Capacity10>() == 8);

/// READ CAPACITY(16) parameter data (SBC-3, 5.16.2).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Capacity16 {
    pub last_lba: U64,
    pub block_length: U32,
    pub protection_flags: u8,
    /// In the low four bits.
    pub blocks_per_physical_block_exponent: u8,
    /// Below LBPME and LBPRZ.
    pub lowest_aligned_lba: U16,
    pub reserved: [u8; 16],
}
const _: () = assert!(size_of::<Capacity16>() == 32);

impl Capacity16 {
    pub const MAX_EXPONENT: u8 = 15;
    /// The unit is thinly provisioned.
    pub const LBPME: u16 = 0x8000;
    /// Unmapped blocks read as zeroes.
    pub const LBPRZ: u16 = 0x4000;
}

/// The header of READ DEFECT DATA(10) parameter data (SBC-3, 5.17).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct DefectHeader10 {
    pub reserved: u8,
    pub lists_and_format: u8,
    pub defect_list_length: U16,
}
const _: () = assert!(size_of::<DefectHeader10>() == 4);

impl DefectHeader10 {
    /// PLISTV, GLISTV and the defect list format, which a CDB asks for with the same bits.
    pub const LISTS_AND_FORMAT: u8 = 0x1f;
}

/// The header of READ DEFECT DATA(12) parameter data (SBC-3, 5.18).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct DefectHeader12 {
    pub reserved: u8,
    pub lists_and_format: u8,
    pub generation_code: U16,
    pub defect_list_length: U32,
}
const _: () = assert!(size_of::<DefectHeader12>() == 8);

/// The header of REPORT LUNS parameter data (SPC-4, 6.33). The LUNs follow.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct LunListHeader {
    pub lun_list_length: U32,
    pub reserved: [u8; 4],
}
const _: () = assert!(size_of::<LunListHeader>() == 8);

/// The header of a list of port groups or of commands (SPC-4, 6.35 and 6.37).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct ListHeader {
    /// Of all that follows.
    pub data_length: U32,
}
const _: () = assert!(size_of::<ListHeader>() == 4);

/// What the extended header of REPORT TARGET PORT GROUPS has behind its length (SPC-4, 6.37).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct PortGroupsExtension {
    pub format_type: u8,
    pub implicit_transition_time: u8,
    pub reserved: [u8; 2],
}
const _: () = assert!(size_of::<PortGroupsExtension>() == 4);

impl PortGroupsExtension {
    pub const EXTENDED_FORMAT: u8 = 0x10;
}

/// A target port group descriptor (SPC-4, 6.37). Its ports follow.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct PortGroupDescriptor {
    pub asymmetric_access_state: u8,
    pub supported_states: u8,
    pub target_port_group: U16,
    pub reserved: u8,
    pub status_code: u8,
    pub vendor_specific: u8,
    pub target_port_count: u8,
}
const _: () = assert!(size_of::<PortGroupDescriptor>() == 8);

impl PortGroupDescriptor {
    pub const ACTIVE_OPTIMIZED: u8 = 0;
    pub const ACTIVE_NON_OPTIMIZED: u8 = 1;
    pub const STANDBY: u8 = 2;
    pub const UNAVAILABLE: u8 = 3;
    /// AO_SUP, AN_SUP, S_SUP and U_SUP.
    pub const SUPPORTS_THESE_FOUR: u8 = 0x0f;
}

/// A target port descriptor (SPC-4, 6.37).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct PortDescriptor {
    pub obsolete: [u8; 2],
    pub relative_target_port_identifier: U16,
}
const _: () = assert!(size_of::<PortDescriptor>() == 4);

/// One command in the list of all (SPC-4, 6.35.2).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct CommandDescriptor {
    pub opcode: u8,
    pub reserved_1: u8,
    pub service_action: U16,
    pub reserved_2: u8,
    pub flags: u8,
    pub cdb_length: U16,
}
const _: () = assert!(size_of::<CommandDescriptor>() == 8);

impl CommandDescriptor {
    /// A command timeouts descriptor follows.
    pub const CTDP: u8 = 0x02;
    /// The service action is valid.
    pub const SERVACTV: u8 = 0x01;
}

/// The header of the report on one command (SPC-4, 6.35.3). Its CDB usage data follows.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct OneCommandHeader {
    pub reserved: u8,
    /// Below CTDP.
    pub support: u8,
    pub cdb_size: U16,
}
const _: () = assert!(size_of::<OneCommandHeader>() == 4);

impl OneCommandHeader {
    /// A command timeouts descriptor follows the usage data.
    pub const CTDP: u8 = 0x80;
    pub const NOT_SUPPORTED: u8 = 1;
    pub const SUPPORTED: u8 = 3;
}

/// A command timeouts descriptor (SPC-4, 6.35.4). A timeout of zero is not stated.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct CommandTimeouts {
    pub descriptor_length: U16,
    pub reserved: u8,
    pub command_specific: u8,
    pub nominal_timeout: U32,
    pub recommended_timeout: U32,
}
const _: () = assert!(size_of::<CommandTimeouts>() == 12);

impl CommandTimeouts {
    /// What its length field counts of this struct: all that is behind that field.
    pub const COUNTED_BYTES: usize = size_of::<Self>() - offset_of!(Self, reserved);
}
