//! A command descriptor block, and the fields that many commands have.

use std::mem::offset_of;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::sense::Sense;
use crate::wire::cdb::{Block6, Block10, Block12, Block16, Common, control};

/// Any command descriptor block (SPC-4, 4.2). Shorter commands are followed by bytes that mean nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Cdb(pub [u8; 16]);
const _: () = assert!(size_of::<Cdb>() == 16);

/// The range of blocks that a CDB names.
pub(crate) struct Blocks {
    pub lba: u64,
    pub count: u32,
    /// Where the count is in the CDB.
    pub count_offset: usize,
}

impl Cdb {
    /// The same bytes, under the names that one command has for them.
    #[inline]
    pub(crate) fn view<T: FromBytes + KnownLayout + Immutable + Unaligned>(&self) -> &T {
        let (command, _) = T::ref_from_prefix(&self.0).expect("no command is longer than 16 bytes");
        command
    }

    #[inline]
    pub(crate) fn opcode(&self) -> u8 {
        self.view::<Common>().opcode
    }

    pub(crate) fn service_action(&self) -> u8 {
        self.view::<Common>().service_action & Common::SERVICE_ACTION
    }

    /// By the opcode's group (SPC-4, 4.2.5.1). Groups that hold none of our commands count as 16.
    #[inline]
    pub(crate) fn len(&self) -> u8 {
        const LENGTH_BY_GROUP: [u8; 8] = [6, 10, 10, 16, 16, 12, 16, 16];
        LENGTH_BY_GROUP[usize::from(self.opcode() >> 5)]
    }

    /// Refuses the command if the byte at `offset` has any of these bits set, which ask for something that we lack.
    #[inline]
    pub(crate) fn forbid(&self, offset: usize, bits: u8) -> Result<(), Sense> {
        if self.0[offset] & bits != 0 { Err(Sense::invalid_field(offset)) } else { Ok(()) }
    }

    #[inline]
    pub(crate) fn check_control(&self) -> Result<(), Sense> {
        let control_offset = usize::from(self.len() - 1);
        self.forbid(control_offset, control::NACA | control::LINK)
    }

    /// For a command that names a range of blocks. The 6-byte ones have no flags, and the others the same.
    #[inline]
    pub(crate) fn has_block_flag(&self, flag: u8) -> bool {
        self.len() > 6 && self.view::<Block10>().flags & flag != 0
    }

    /// [`Self::forbid`] for the flags of such a command.
    #[inline]
    pub(crate) fn forbid_block_flags(&self, flags: u8) -> Result<(), Sense> {
        if self.has_block_flag(flags) { Err(Sense::invalid_field(offset_of!(Block10, flags))) } else { Ok(()) }
    }

    #[inline(always)]
    pub(crate) fn blocks(&self) -> Blocks {
        match self.len() {
            6 => {
                let Block6 { lba: [high, middle, low], transfer_length, .. } = *self.view();
                Blocks {
                    lba: (u32::from_be_bytes([0, high, middle, low]) & Block6::LBA).into(),
                    count: if transfer_length == 0 { 256 } else { transfer_length.into() },
                    count_offset: offset_of!(Block6, transfer_length),
                }
            }
            10 => {
                let Block10 { lba, transfer_length, .. } = self.view();
                let count_offset = offset_of!(Block10, transfer_length);
                Blocks { lba: lba.get().into(), count: transfer_length.get().into(), count_offset }
            }
            12 => {
                let Block12 { lba, transfer_length, .. } = self.view();
                let count_offset = offset_of!(Block12, transfer_length);
                Blocks { lba: lba.get().into(), count: transfer_length.get(), count_offset }
            }
            _ => {
                let Block16 { lba, transfer_length, .. } = self.view();
                let count_offset = offset_of!(Block16, transfer_length);
                Blocks { lba: lba.get(), count: transfer_length.get(), count_offset }
            }
        }
    }
}
