//! Builds a command's data in a buffer.

/// Writes every byte that it counts, so nothing of the buffer's last user is ever sent.
pub(crate) struct Reply<'a> {
    buffer: &'a mut [u8],
    len: usize,
}

impl<'a> Reply<'a> {
    /// What does not fit the buffer is cut off, and still counted in the length fields.
    pub fn new(buffer: &'a mut [u8]) -> Self {
        Self { buffer, len: 0 }
    }

    pub fn len(&self) -> usize {
        self.len.min(self.buffer.len())
    }

    /// Counts so many bytes, and gives those of them that fit.
    fn room(&mut self, count: usize) -> &mut [u8] {
        let start = self.len();
        self.len += count;
        let end = self.len();
        &mut self.buffer[start..end]
    }

    pub fn put(&mut self, bytes: &[u8]) -> &mut Self {
        let room = self.room(bytes.len());
        room.copy_from_slice(&bytes[..room.len()]);
        self
    }

    pub fn zeroes(&mut self, count: usize) -> &mut Self {
        self.room(count).fill(0);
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
