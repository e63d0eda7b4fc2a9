//! Fields of a command descriptor block.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::Sense;

/// Shorter commands are followed by bytes that mean nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Cdb(pub [u8; 16]);
const _: () = assert!(size_of::<Cdb>() == 16);

impl Cdb {
    #[inline]
    pub(crate) fn opcode(&self) -> u8 {
        self.0[0]
    }

    pub(crate) fn service_action(&self) -> u8 {
        self.0[1] & 0x1f
    }

    /// By the opcode's group (SPC-4, 4.2.5.1). Groups that hold none of our commands count as 16.
    #[inline]
    pub(crate) fn len(&self) -> u8 {
        [6, 10, 10, 16, 16, 12, 16, 16][usize::from(self.opcode() >> 5)]
    }

    #[inline]
    pub(crate) fn flag(&self, byte: usize, mask: u8) -> bool {
        self.0[byte] & mask != 0
    }

    #[inline]
    pub(crate) fn u16(&self, at: usize) -> u16 {
        u16::from_be_bytes([self.0[at], self.0[at + 1]])
    }

    #[inline]
    pub(crate) fn u32(&self, at: usize) -> u32 {
        self.0[at..].first_chunk().map_or(0, |bytes| u32::from_be_bytes(*bytes))
    }

    /// Refuses the command if any of these bits, for something that we lack, is set.
    #[inline]
    pub(crate) fn forbid(&self, byte: u8, mask: u8) -> Result<(), Sense> {
        if self.flag(byte.into(), mask) { Err(Sense::invalid_field(byte)) } else { Ok(()) }
    }

    #[inline]
    pub(crate) fn check_control(&self) -> Result<(), Sense> {
        const AUTO_CONTINGENT_ALLEGIANCE_OR_LINK: u8 = 0x05;
        self.forbid(self.len() - 1, AUTO_CONTINGENT_ALLEGIANCE_OR_LINK)
    }

    /// The first block, the number of blocks, and the byte at which that number starts.
    #[inline]
    pub(crate) fn blocks(&self) -> (u64, u32, u8) {
        match self.len() {
            6 => (u64::from(self.u32(0) & 0x1f_ffff), if self.0[4] == 0 { 256 } else { self.0[4].into() }, 4),
            10 => (self.u32(2).into(), self.u16(7).into(), 7),
            12 => (self.u32(2).into(), self.u32(6), 6),
            _ => (u64::from(self.u32(2)) << 32 | u64::from(self.u32(6)), self.u32(10), 10),
        }
    }
}
