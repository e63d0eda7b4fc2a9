//! Bytes on their way to a peer.

use crate::{Buffer, Loan, Span, wide};

/// Bytes to send, at the start of a buffer. Nothing can change them until the buffer is taken out again.
///
/// Bytes that are [lent](Self::lent) are copied to the buffer only when something needs them there.
#[must_use]
pub struct Data {
    buffer: Buffer,
    len: u32,
    loan: Option<Loan>,
}

impl Data {
    #[inline]
    pub fn new(buffer: Buffer, len: u32) -> Self {
        assert!(wide(len) <= buffer.span().len());
        Self { buffer, len, loan: None }
    }

    pub fn lent(loan: Loan, buffer: Buffer, len: u32) -> Self {
        let mut data = Self::new(buffer, len);
        data.loan = Some(loan);
        data
    }

    #[inline]
    pub fn length(&self) -> u32 {
        self.len
    }

    /// Ends the loan, if there is one. Whoever keeps the data beyond its connection's poll must do this.
    #[inline]
    pub fn settle(&mut self) {
        /// It is not given `self`, which can so stay in registers.
        #[cold]
        #[inline(never)]
        fn copy(loan: Loan, to: &mut [u8]) {
            loan.read(to);
        }
        if let Some(loan) = self.loan.take() {
            copy(loan, &mut self.buffer.bytes_mut()[..wide(self.len)]);
        }
    }

    #[inline]
    pub fn bytes(&mut self) -> &[u8] {
        self.settle();
        &self.buffer.bytes()[..wide(self.len)]
    }

    #[inline]
    pub fn span(&mut self) -> Span {
        self.settle();
        self.buffer.span().part(0, wide(self.len))
    }

    #[inline]
    pub fn into_buffer(self) -> Buffer {
        self.buffer
    }

    /// With a loan, the buffer does not hold the bytes.
    #[inline]
    pub(crate) fn into_parts(self) -> (Buffer, Option<Loan>) {
        (self.buffer, self.loan)
    }
}
