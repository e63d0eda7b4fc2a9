//! Builds a command's data in a buffer.

/// Writes every byte that it counts, so nothing of the buffer's last user is ever sent.
pub(crate) struct Reply<'a> {
    buffer: &'a mut [u8],
    len: usize,
}

impl<'a> Reply<'a> {
    /// The buffer must hold the command's longest reply.
    pub fn new(buffer: &'a mut [u8]) -> Self {
        Self { buffer, len: 0 }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn put(&mut self, bytes: &[u8]) -> &mut Self {
        self.buffer[self.len..][..bytes.len()].copy_from_slice(bytes);
        self.len += bytes.len();
        self
    }

    pub fn zeroes(&mut self, count: usize) -> &mut Self {
        self.buffer[self.len..][..count].fill(0);
        self.len += count;
        self
    }

    pub fn u16(&mut self, value: u16) -> &mut Self {
        self.put(&value.to_be_bytes())
    }

    pub fn u32(&mut self, value: u32) -> &mut Self {
        self.put(&value.to_be_bytes())
    }

    pub fn u64(&mut self, value: u64) -> &mut Self {
        self.put(&value.to_be_bytes())
    }

    /// A length, in a field of `BYTES` bytes.
    pub fn number<const BYTES: usize>(&mut self, value: usize) -> &mut Self {
        let bytes = value.to_be_bytes();
        let (high, low) = bytes.split_at(bytes.len() - BYTES);
        assert!(high.iter().all(|&byte| byte == 0), "our replies fit their length fields");
        self.put(low)
    }

    /// A length field of `BYTES` bytes, then what it counts.
    pub fn counted<const BYTES: usize>(&mut self, fill: impl FnOnce(&mut Self)) -> &mut Self {
        let field = self.len;
        fill(self.zeroes(BYTES));
        let end = std::mem::replace(&mut self.len, field);
        self.number::<BYTES>(end - field - BYTES).len = end;
        self
    }
}
