//! The commands that read and change blocks.

use std::mem::offset_of;

use zerocopy::byteorder::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The bits of [`ReadWrite::control`] and [`CopyCommand::control`].
pub mod control {
    /// Force unit access.
    pub const FUA: u16 = 0x4000;
    /// A Write Zeroes may deallocate its blocks.
    pub const DEAC: u16 = 0x0200;
}

/// Also of Compare and Write Zeroes. NVMe 1.4, 6.9, "Read command", and "Write command".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ReadWrite {
    /// The first block.
    pub slba: U64,
    /// The number of blocks, less one.
    pub nlb: U16,
    pub control: U16,
}
const _: () = assert!(size_of::<ReadWrite>() == 12);

/// NVMe 1.4, "Dataset Management command".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct DatasetManagement {
    /// The number of ranges, less one.
    pub nr: u8,
    pub unused1: [u8; 3],
    pub attributes: U32,
}
const _: () = assert!(size_of::<DatasetManagement>() == 8);

impl DatasetManagement {
    pub const DEALLOCATE: u32 = 0x04;
}

/// One entry of that command's data. NVMe 1.4, "Dataset Management command".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct DsmRange {
    pub context_attributes: U32,
    /// In blocks. Unlike most counts, it is not less one.
    pub length: U32,
    pub slba: U64,
}
const _: () = assert!(size_of::<DsmRange>() == 16);

/// NVM Command Set 1.0, "Copy command".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct CopyCommand {
    /// The first block of the destination.
    pub sdlba: U64,
    /// The number of source ranges, less one.
    pub nr: u8,
    /// That of the source ranges, under [`Self::FORMAT_MASK`].
    pub format: u8,
    pub control: U16,
}
const _: () = assert!(size_of::<CopyCommand>() == 12);

impl CopyCommand {
    pub const FORMAT_MASK: u8 = 0x0f;
}

/// A source range in descriptor format 0. NVM Command Set 1.0, "Copy command".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct SourceRange {
    pub unused0: [u8; 8],
    pub slba: U64,
    /// The number of blocks, less one.
    pub nlb: U16,
    pub unused18: [u8; 14],
}
const _: () = assert!(size_of::<SourceRange>() == 32);
const _: () = assert!(offset_of!(SourceRange, nlb) == 16);
