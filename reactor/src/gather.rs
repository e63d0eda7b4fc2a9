//! Many messages for one `sendmsg`: small parts copied together, large ones by address.

#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr;

use crate::{Buffer, Data, Loan, Pool, Span, wide};

enum Piece {
    /// This many of the copied bytes, following those of earlier pieces.
    Copied(usize),
    Borrowed(Span),
}

/// A piece whose bytes are still in their volume, and not in their buffer.
struct Lent {
    loan: Loan,
    len: usize,
    /// Indices into the gather's lists.
    piece: usize,
    buffer: usize,
}

/// Further data that is lent gets copied.
const MAX_LOANS: usize = 16;

/// Its capacity is fixed: ask [`Self::has_room`] before pushing.
pub struct Gather {
    copied: Vec<u8>,
    pieces: Vec<Piece>,
    buffers: Vec<Buffer>,
    loans: Vec<Lent>,
    /// Some piece lies in a buffer that another owns.
    has_parts: bool,
    len: usize,
    sent: usize,
    vectors: Vec<libc::iovec>,
    header: libc::msghdr,
}

// SAFETY: the raw pointers are rebuilt by `message` before each use, and point only at what the gather owns or at
// spans and loans, which are `Send`.
unsafe impl Send for Gather {}

impl Gather {
    pub fn new(copied_bytes: usize, pieces: usize) -> Self {
        Self {
            copied: Vec::with_capacity(copied_bytes),
            pieces: Vec::with_capacity(pieces),
            buffers: Vec::with_capacity(pieces / 2),
            loans: Vec::with_capacity(MAX_LOANS),
            has_parts: false,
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
        self.count_copied(bytes.len());
    }

    /// Gives them, to be filled in.
    pub fn push_zeroes(&mut self, len: usize) -> &mut [u8] {
        let start = self.copied.len();
        debug_assert!(start + len <= self.copied.capacity());
        self.copied.resize(start + len, 0);
        self.count_copied(len);
        &mut self.copied[start..]
    }

    #[inline]
    fn count_copied(&mut self, bytes: usize) {
        self.len += bytes;
        match self.pieces.last_mut() {
            Some(Piece::Copied(len)) => *len += bytes,
            _ => self.pieces.push(Piece::Copied(bytes)),
        }
    }

    /// Keeps its loan, until [`Self::settle`] or [`Self::clear`].
    #[inline]
    pub fn push_data(&mut self, data: Data) {
        let len = wide(data.length());
        let (mut buffer, loan) = data.into_parts();
        if let Some(loan) = loan {
            self.keep_loan(loan, &mut buffer, len);
        }
        self.len += len;
        self.pieces.push(Piece::Borrowed(buffer.span().part(0, len)));
        self.buffers.push(buffer);
    }

    /// For the piece and the buffer that are pushed next.
    #[inline(never)]
    fn keep_loan(&mut self, loan: Loan, buffer: &mut Buffer, len: usize) {
        if self.loans.len() < MAX_LOANS {
            self.loans.push(Lent { loan, len, piece: self.pieces.len(), buffer: self.buffers.len() });
        } else {
            loan.read(&mut buffer.bytes_mut()[..len]);
        }
    }

    #[inline]
    pub fn has_loans(&self) -> bool {
        !self.loans.is_empty()
    }

    /// Ends its loans, with a copy of their bytes.
    pub fn settle(&mut self) {
        for Lent { loan, len, buffer, .. } in self.loans.drain(..) {
            loan.read(&mut self.buffers[buffer].bytes_mut()[..len]);
        }
    }

    /// For data that goes out in several messages. Its owner keeps it until [`Self::push_last_part`], on this batch or
    /// a later one.
    #[inline]
    pub fn push_part(&mut self, data: &mut Data, part: Range<usize>) {
        self.has_parts = true;
        self.len += part.len();
        self.pieces.push(Piece::Borrowed(data.span().part(part.start, part.len())));
    }

    #[inline]
    pub fn push_last_part(&mut self, mut data: Data, part: Range<usize>) {
        if part.len() == wide(data.length()) {
            return self.push_data(data);
        }
        self.push_part(&mut data, part);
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
        self.loans.clear();
        self.has_parts = false;
        self.copied.clear();
        self.pieces.clear();
        self.len = 0;
        self.sent = 0;
    }

    /// Fills `to` with the first of the unsent bytes.
    ///
    /// # Panics
    /// If there are fewer, or if [`Self::push_part`] has given it bytes that it does not own.
    pub fn copy_unsent(&self, to: &mut [u8]) {
        assert!(!self.has_parts);
        // SAFETY: without such parts, the batch owns every buffer that it names.
        unsafe { self.copy_unsent_parts(to) }
    }

    /// The same for any batch, for sockets that are not the kernel's.
    ///
    /// # Safety
    /// The buffers that were given to [`Self::push_part`] must not have been put to another use.
    pub unsafe fn copy_unsent_parts(&self, mut to: &mut [u8]) {
        assert!(to.len() <= self.unsent());
        let mut copied = self.copied.as_slice();
        let mut sent = self.sent;
        for (index, piece) in self.pieces.iter().enumerate() {
            let piece_bytes = match piece {
                Piece::Copied(len) => *len,
                Piece::Borrowed(span) => span.len(),
            };
            let skip = sent.min(piece_bytes);
            sent -= skip;
            let len = to.len().min(piece_bytes - skip);
            let part = to.split_off_mut(..len).unwrap_or_default();
            match piece {
                Piece::Copied(_) => {
                    part.copy_from_slice(&copied[skip..][..len]);
                    copied = &copied[piece_bytes..];
                }
                Piece::Borrowed(_) if len == 0 => {}
                Piece::Borrowed(span) => match self.loans.iter().find(|lent| lent.piece == index) {
                    Some(lent) => lent.loan.read_from(skip, part),
                    // SAFETY: the batch owns the span's buffer, or the caller answers for it.
                    None => unsafe { span.part(skip, len).copy_to(part) },
                },
            }
            if to.is_empty() {
                return;
            }
        }
    }

    /// The unsent bytes as a message. It is valid until the gather is moved or changed.
    pub(crate) fn message(&mut self) -> *const libc::msghdr {
        self.vectors.clear();
        let mut copied = self.copied.as_mut_ptr();
        for piece in &self.pieces {
            let (start, len) = match *piece {
                Piece::Copied(len) => {
                    let start = copied;
                    copied = copied.wrapping_add(len);
                    (start, len)
                }
                Piece::Borrowed(span) => (span.as_ptr(), span.len()),
            };
            self.vectors.push(libc::iovec { iov_base: start.cast(), iov_len: len });
        }
        for lent in &self.loans {
            self.vectors[lent.piece].iov_base = lent.loan.pointer(lent.len);
        }
        let mut unsent = self.vectors.as_mut_slice();
        let mut skip = self.sent;
        while skip > 0
            && let Some(first) = unsent.first_mut()
        {
            if skip < first.iov_len {
                first.iov_base = first.iov_base.wrapping_byte_add(skip);
                first.iov_len -= skip;
                break;
            }
            skip -= first.iov_len;
            unsent = &mut unsent[1..];
        }
        self.header.msg_iov = unsent.as_mut_ptr();
        self.header.msg_iovlen = unsent.len();
        ptr::from_ref(&self.header)
    }
}
