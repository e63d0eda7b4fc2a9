//! Many messages for one `sendmsg`: small parts copied together, large ones by address.

#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr;

use crate::{Buffer, Data, Pool, Span};

enum Piece {
    /// This many of the copied bytes, following those of earlier pieces.
    Copied(usize),
    Borrowed(Span),
}

/// Its capacity is fixed: ask [`Self::has_room`] before pushing.
pub struct Gather {
    copied: Vec<u8>,
    pieces: Vec<Piece>,
    buffers: Vec<Buffer>,
    len: usize,
    sent: usize,
    vectors: Vec<libc::iovec>,
    header: libc::msghdr,
}

// SAFETY: the raw pointers are rebuilt by `message` before each use, and point only at what the gather owns or at
// spans, which are `Send`.
unsafe impl Send for Gather {}

impl Gather {
    pub fn new(copied_bytes: usize, pieces: usize) -> Self {
        Self {
            copied: Vec::with_capacity(copied_bytes),
            pieces: Vec::with_capacity(pieces),
            buffers: Vec::with_capacity(pieces / 2),
            len: 0,
            sent: 0,
            vectors: Vec::with_capacity(pieces),
            // SAFETY: `msghdr` is plain data, and all zeroes is the empty message.
            header: unsafe { std::mem::zeroed() },
        }
    }

    /// Whether one message fits: `copied_bytes` in all, around at most one piece of data.
    #[inline]
    pub fn has_room(&self, copied_bytes: usize) -> bool {
        self.copied.len() + copied_bytes <= self.copied.capacity()
            && self.pieces.len() + 3 <= self.pieces.capacity()
            && self.buffers.len() < self.buffers.capacity()
    }

    /// How many buffers it holds.
    #[inline]
    pub fn buffers(&self) -> usize {
        self.buffers.len()
    }

    pub fn room_for_copies(&self) -> usize {
        self.copied.capacity() - self.copied.len()
    }

    #[inline]
    pub fn push_bytes(&mut self, bytes: &[u8]) {
        debug_assert!(self.copied.len() + bytes.len() <= self.copied.capacity());
        self.copied.extend_from_slice(bytes);
        self.len += bytes.len();
        match self.pieces.last_mut() {
            Some(Piece::Copied(len)) => *len += bytes.len(),
            _ => self.pieces.push(Piece::Copied(bytes.len())),
        }
    }

    #[inline]
    pub fn push_data(&mut self, data: Data) {
        let whole = 0..data.bytes().len();
        self.push_last_part(data, whole);
    }

    /// For data that goes out in several messages. Its owner keeps it until [`Self::push_last_part`], on this batch or
    /// a later one.
    #[inline]
    pub fn push_part(&mut self, data: &Data, part: Range<usize>) {
        self.len += part.len();
        self.pieces.push(Piece::Borrowed(data.span().part(part.start, part.len())));
    }

    #[inline]
    pub fn push_last_part(&mut self, data: Data, part: Range<usize>) {
        self.push_part(&data, part);
        self.buffers.push(data.into_buffer());
    }

    #[inline]
    pub fn unsent(&self) -> usize {
        self.len - self.sent
    }

    pub fn mark_sent(&mut self, bytes: usize) {
        self.sent = (self.sent + bytes).min(self.len);
    }

    pub fn clear(&mut self, pool: &mut Pool) {
        for buffer in self.buffers.drain(..) {
            pool.give(buffer);
        }
        self.copied.clear();
        self.pieces.clear();
        self.len = 0;
        self.sent = 0;
    }

    /// A copy of the unsent bytes, for sockets that are not the kernel's.
    ///
    /// # Safety
    /// The buffers that were given to [`Self::push_part`] must not have been put to another use.
    pub unsafe fn unsent_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.len);
        let mut copied = self.copied.as_slice();
        for piece in &self.pieces {
            match piece {
                Piece::Copied(len) => bytes.extend(copied.split_off(..*len).unwrap_or_default()),
                Piece::Borrowed(span) => {
                    let start = bytes.len();
                    bytes.resize(start + span.len(), 0);
                    // SAFETY: the batch owns the span's buffer, or the caller answers for it.
                    unsafe { span.copy_to(&mut bytes[start..]) };
                }
            }
        }
        bytes.split_off(self.sent)
    }

    /// The unsent bytes as a message. It is valid until the gather is moved or changed.
    pub(crate) fn message(&mut self) -> *const libc::msghdr {
        self.vectors.clear();
        let mut copied = self.copied.as_mut_ptr();
        let mut skip = self.sent;
        for piece in &self.pieces {
            let (start, len) = match *piece {
                Piece::Copied(len) => {
                    let start = copied;
                    copied = copied.wrapping_add(len);
                    (start, len)
                }
                Piece::Borrowed(span) => (span.as_ptr(), span.len()),
            };
            if skip < len {
                self.vectors.push(libc::iovec { iov_base: start.wrapping_add(skip).cast(), iov_len: len - skip });
            }
            skip = skip.saturating_sub(len);
        }
        self.header.msg_iov = self.vectors.as_mut_ptr();
        self.header.msg_iovlen = self.vectors.len();
        ptr::from_ref(&self.header)
    }
}
