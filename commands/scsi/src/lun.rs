//! Logical units, and their numbers.

use zerocopy::big_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// A logical unit number as it travels (SAM-5, 4.7).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Lun {
    /// The address method in the top two bits, then the number.
    first_level: U16,
    lower_levels: [u8; 6],
}
const _: () = assert!(size_of::<Lun>() == 8);

impl Lun {
    const FLAT_SPACE_ADDRESSING: u16 = 0x4000;
    /// Set in the logical unit and the extended address methods, which we lack.
    const OTHER_ADDRESSING: u16 = 0x8000;

    pub fn from_number(number: u16) -> Self {
        let first_level = if number < 256 { number } else { Self::FLAT_SPACE_ADDRESSING | number };
        Self { first_level: first_level.into(), lower_levels: [0; 6] }
    }

    /// Takes both the peripheral and the flat form of any number, as hosts differ.
    #[inline]
    pub fn number(self) -> Option<u16> {
        let first_level = self.first_level.get();
        let is_ours = first_level & Self::OTHER_ADDRESSING == 0 && self.lower_levels == [0; 6];
        is_ours.then_some(first_level & !Self::FLAT_SPACE_ADDRESSING)
    }
}

/// A logical unit: a volume as one host sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unit {
    pub number: u16,
    pub volume: u16,
    pub read_only: bool,
}
