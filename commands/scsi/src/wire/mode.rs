//! Mode parameters (SPC-4, 7.5): a header, any block descriptor, and pages. A page's struct follows its [`PageHeader`].

use std::mem::offset_of;

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The device-specific parameter of a disk.
pub mod device_specific {
    /// Write protected.
    pub const WP: u8 = 0x80;
    /// The DPO and FUA bits are accepted.
    pub const DPOFUA: u8 = 0x10;
}

/// SPC-4, 7.5.5, "Mode parameter header formats", for the 6-byte commands.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct ModeHeader6 {
    pub mode_data_length: u8,
    pub medium_type: u8,
    pub device_specific: u8,
    pub block_descriptor_length: u8,
}
const _: () = assert!(size_of::<ModeHeader6>() == 4);

impl ModeHeader6 {
    /// What its length field counts of this struct: all that is behind that field.
    pub const COUNTED_BYTES: usize = size_of::<Self>() - offset_of!(Self, medium_type);
}

/// SPC-4, 7.5.5, "Mode parameter header formats", for the 10-byte commands.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct ModeHeader10 {
    pub mode_data_length: U16,
    pub medium_type: u8,
    pub device_specific: u8,
    pub flags: u8,
    pub reserved: u8,
    pub block_descriptor_length: U16,
}
const _: () = assert!(size_of::<ModeHeader10>() == 8);

impl ModeHeader10 {
    /// What its length field counts of this struct: all that is behind that field.
    pub const COUNTED_BYTES: usize = size_of::<Self>() - offset_of!(Self, medium_type);
    pub const LONGLBA: u8 = 0x01;
}

/// SBC-3, 6.5.2.2, "Short LBA mode parameter block descriptor".
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct ShortBlockDescriptor {
    pub number_of_blocks: U32,
    /// Its top byte is reserved.
    pub block_length: U32,
}
const _: () = assert!(size_of::<ShortBlockDescriptor>() == 8);

/// SBC-3, 6.5.2.3, "Long LBA mode parameter block descriptor".
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct LongBlockDescriptor {
    pub number_of_blocks: U64,
    pub reserved: [u8; 4],
    pub block_length: U32,
}
const _: () = assert!(size_of::<LongBlockDescriptor>() == 16);

/// The start of a mode page that has no subpages (SPC-4, 7.5.7).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct PageHeader {
    /// Below the PS and SPF bits.
    pub page_code: u8,
    pub page_length: u8,
}
const _: () = assert!(size_of::<PageHeader>() == 2);

impl PageHeader {
    /// The page can be saved.
    pub const PS: u8 = 0x80;
}

/// SBC-3, 6.5.8, "Read-Write Error Recovery mode page".
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct ErrorRecoveryPage {
    pub flags: u8,
    pub read_retry_count: u8,
    pub obsolete: [u8; 3],
    pub reserved_1: u8,
    pub write_retry_count: u8,
    pub reserved_2: u8,
    pub recovery_time_limit: U16,
}
const _: () = assert!(size_of::<ErrorRecoveryPage>() == 10);

impl ErrorRecoveryPage {
    pub const CODE: u8 = 0x01;
}

/// SBC-3, 6.5.5, "Caching mode page".
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct CachingPage {
    pub flags: u8,
    pub retention_priorities: u8,
    pub disable_prefetch_transfer_length: U16,
    pub minimum_prefetch: U16,
    pub maximum_prefetch: U16,
    pub maximum_prefetch_ceiling: U16,
    pub more_flags: u8,
    pub number_of_cache_segments: u8,
    pub cache_segment_size: U16,
    pub reserved: u8,
    pub obsolete: [u8; 3],
}
const _: () = assert!(size_of::<CachingPage>() == 18);

impl CachingPage {
    pub const CODE: u8 = 0x08;
    /// The write cache is enabled.
    pub const WCE: u8 = 0x04;
}

/// SPC-4, 7.5.8, "Control mode page".
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct ControlPage {
    pub task_set_flags: u8,
    pub queue_flags: u8,
    pub protection_flags: u8,
    pub abort_flags: u8,
    pub obsolete: [u8; 2],
    pub busy_timeout_period: U16,
    pub extended_self_test_completion_time: U16,
}
const _: () = assert!(size_of::<ControlPage>() == 10);

impl ControlPage {
    pub const CODE: u8 = 0x0a;
    /// The task set type that gives each I_T nexus its own.
    pub const TST_PER_NEXUS: u8 = 0x20;
    /// A task set flag: log parameters are not saved.
    pub const GLTSD: u8 = 0x02;
    /// The queue algorithm modifier that lets simple tasks run in any order.
    pub const UNRESTRICTED_REORDERING: u8 = 0x10;
    /// Software write protection.
    pub const SWP: u8 = 0x08;
    /// A command that another host aborts ends with TASK ABORTED.
    pub const TAS: u8 = 0x40;
}

/// SBC-3, 6.5.6, "Informational Exceptions Control mode page".
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct ExceptionsPage {
    pub flags: u8,
    pub mrie: u8,
    pub interval_timer: U32,
    pub report_count: U32,
}
const _: () = assert!(size_of::<ExceptionsPage>() == 10);

impl ExceptionsPage {
    pub const CODE: u8 = 0x1c;
    /// No exception is reported.
    pub const DEXCPT: u8 = 0x08;
}
