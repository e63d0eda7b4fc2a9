//! The block operations that a command can ask for.

use tiderace_reactor::wide;

use crate::merge::STORED_AT;

/// The longest range of an [`Op::CompareAndWrite`].
pub const MAX_COMPARE_AND_WRITE_BYTES: u32 = STORED_AT / 2;

/// Offsets and lengths are in bytes, and have been checked against the volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    /// `len` may end inside a block, where the peer has no room for more.
    Read {
        offset: u64,
        len: u32,
        flush_first: bool,
    },
    Write {
        offset: u64,
        len: u32,
        fua: bool,
    },
    Flush,
    /// Checks that the range can be read.
    Verify {
        offset: u64,
        len: u32,
    },
    /// Fetches data, writes it durably if `write_first`, and compares it with what the volume then holds.
    Compare {
        offset: u64,
        len: u32,
        write_first: bool,
    },
    /// The job's buffer holds `len` bytes to compare with, and then as many to write if they are equal. It is atomic.
    CompareAndWrite {
        offset: u64,
        len: u32,
        fua: bool,
    },
    /// Fetches data, and sets its bits in the volume. Each slice is atomic.
    Or {
        offset: u64,
        len: u32,
        fua: bool,
    },
    /// Carries out this many [`CopySegment`]s, found in the job's buffer.
    Copy {
        segments: u32,
    },
    Zero {
        offset: u64,
        len: u64,
        deallocate: bool,
    },
    /// Repeats the contents of the job's buffer.
    Fill {
        offset: u64,
        len: u64,
    },
    /// Deallocates this many [`DiscardRange`]s, found in the job's buffer.
    Discard {
        ranges: u32,
    },
    /// Fetches a command's `len` bytes of parameters into a buffer of at least `room`.
    Parameters {
        len: u32,
        room: u32,
    },
    /// Gets a buffer of at least `room` for a command's reply.
    Reply {
        room: u32,
    },
    /// Gets a buffer for a command that the volume's disk can hold up.
    Scratch,
    /// Succeeds once the volume is online.
    Ready,
    /// See [`crate::Job::control_request`].
    ControlRequest,
}

impl Op {
    /// The name that an operator sees, with the offset and length if there are any.
    pub fn describe(self) -> (&'static str, Option<(u64, u64)>) {
        match self {
            Self::Read { offset, len, .. } => ("read", Some((offset, len.into()))),
            Self::Write { offset, len, .. } | Self::Or { offset, len, .. } => ("write", Some((offset, len.into()))),
            Self::Verify { offset, len } | Self::Compare { offset, len, .. } => ("verify", Some((offset, len.into()))),
            Self::CompareAndWrite { offset, len, .. } => ("compare_and_write", Some((offset, len.into()))),
            Self::Zero { offset, len, .. } | Self::Fill { offset, len } => ("write_same", Some((offset, len))),
            Self::Flush => ("flush", None),
            Self::Copy { .. } => ("copy", None),
            Self::Discard { .. } => ("discard", None),
            Self::Parameters { .. } | Self::Reply { .. } | Self::Scratch | Self::Ready | Self::ControlRequest => {
                ("other", None)
            }
        }
    }
}

/// How a command set hands a checked list of ranges to a job, in the buffer that the peer's list came in.
pub struct DiscardRange {
    pub offset: u64,
    pub len: u64,
}

impl DiscardRange {
    const BYTES: usize = 16;

    pub fn store(&self, list: &mut [u8], index: usize) {
        let packed = u128::from(self.offset) << 64 | u128::from(self.len);
        list[index * Self::BYTES..][..Self::BYTES].copy_from_slice(&packed.to_be_bytes());
    }

    pub fn load(list: &[u8], index: usize) -> Self {
        let (words, _) = list[index * Self::BYTES..].as_chunks();
        Self { offset: u64::from_be_bytes(words[0]), len: u64::from_be_bytes(words[1]) }
    }
}

/// How a command set hands a checked part of a copy to a job. They lie behind the buffer's first 64 KiB.
#[derive(Clone, Copy)]
pub struct CopySegment {
    /// A volume, and an offset in it.
    pub from: (u16, u64),
    pub to: (u16, u64),
    pub len: u32,
}

impl CopySegment {
    const BYTES: usize = 32;

    pub fn store(&self, buffer: &mut [u8], index: usize) {
        let volumes = u64::from(self.from.0) << 16 | u64::from(self.to.0);
        let words = [volumes, self.from.1, self.to.1, self.len.into()].map(u64::to_ne_bytes);
        buffer[wide(STORED_AT) + index * Self::BYTES..][..Self::BYTES].copy_from_slice(words.as_flattened());
    }

    pub(crate) fn load(buffer: &[u8], index: usize) -> Self {
        let (words, _) = buffer[wide(STORED_AT) + index * Self::BYTES..].as_chunks();
        let [volumes, from, to, len] = std::array::from_fn(|at| u64::from_ne_bytes(words[at]));
        let volume = |shift: u32| (volumes >> shift & 0xffff) as u16;
        Self { from: (volume(16), from), to: (volume(0), to), len: (len & 0xffff_ffff) as u32 }
    }

    /// Or its start would overwrite what it has yet to read.
    pub(crate) fn must_run_backwards(&self) -> bool {
        self.from.0 == self.to.0 && (self.from.1..self.from.1 + u64::from(self.len)).contains(&self.to.1)
    }
}
