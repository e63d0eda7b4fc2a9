//! Writes that depend on what they replace. Nothing else writes their range between the read and the write.

use tiderace_reactor::{CHUNK_BYTES, DiskOp, narrow, wide};

/// Where a buffer keeps what the volume holds, behind what the peer has sent.
pub(crate) const STORED_AT: u32 = CHUNK_BYTES / 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Merge {
    /// The buffer starts with the bytes that are expected, and the write's follow them.
    IfEqual,
    /// Sets the bits that the buffer's start has set.
    Or,
}

pub(crate) fn read_stored(offset: u64, len: u32) -> DiskOp {
    DiskOp::Read { offset, skip: STORED_AT, len }
}

/// Among the first `len` bytes of the buffer and of what is stored.
pub(crate) fn first_difference(buffer: &[u8], len: u32) -> Option<u32> {
    let sent = &buffer[..wide(len)];
    let stored = &buffer[wide(STORED_AT)..][..wide(len)];
    (sent != stored).then(|| narrow(sent.iter().zip(stored).take_while(|(sent, stored)| sent == stored).count()))
}

impl Merge {
    /// Once the stored bytes have been read: says whether the write goes ahead.
    pub fn apply(self, buffer: &mut [u8], len: u32) -> bool {
        if self == Self::IfEqual {
            return first_difference(buffer, len).is_none();
        }
        let (sent, stored) = buffer.split_at_mut(wide(STORED_AT));
        for (sent, stored) in sent[..wide(len)].iter_mut().zip(stored) {
            *sent |= *stored;
        }
        true
    }
}
