//! Builds a command's data in a buffer.

use std::marker::PhantomData;

use zerocopy::{Immutable, IntoBytes};

/// Writes every byte that it counts, so nothing of the buffer's last user is ever sent.
pub(crate) struct Reply<'a> {
    buffer: &'a mut [u8],
    len: usize,
}

/// The place of a header that states the length of what follows it, and so is written last.
#[must_use]
pub(crate) struct Reserved<H> {
    offset: usize,
    header: PhantomData<H>,
}

/// A length, as the type of the field that holds it.
pub(crate) fn length<T: TryFrom<usize>>(bytes: usize) -> T {
    T::try_from(bytes).ok().expect("our replies fit their length fields")
}

impl<'a> Reply<'a> {
    /// What does not fit the buffer is cut off, and still counted in the length fields.
    pub fn new(buffer: &'a mut [u8]) -> Self {
        Self { buffer, len: 0 }
    }

    pub fn len(&self) -> usize {
        self.len.min(self.buffer.len())
    }

    /// Those of so many bytes at `offset` that fit.
    fn room(&mut self, offset: usize, count: usize) -> &mut [u8] {
        let end = self.buffer.len().min(offset + count);
        &mut self.buffer[offset.min(end)..end]
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) {
        let room = self.room(offset, bytes.len());
        room.copy_from_slice(&bytes[..room.len()]);
    }

    pub fn put(&mut self, data: &(impl IntoBytes + Immutable + ?Sized)) {
        self.write(self.len, data.as_bytes());
        self.len += size_of_val(data);
    }

    pub fn zeroes(&mut self, count: usize) {
        self.room(self.len, count).fill(0);
        self.len += count;
    }

    /// Ends a string of `len` bytes with one to four zeroes, so that the whole is a multiple of four.
    pub fn terminate_and_pad(&mut self, len: usize) {
        self.zeroes(4 - len % 4);
    }

    pub fn reserve<H>(&mut self) -> Reserved<H> {
        let offset = self.len;
        self.zeroes(size_of::<H>());
        Reserved { offset, header: PhantomData }
    }

    /// `header` is given the number of bytes that have been put behind it.
    pub fn fill_in<H: IntoBytes + Immutable>(&mut self, place: Reserved<H>, header: impl FnOnce(usize) -> H) {
        let following = self.len - place.offset - size_of::<H>();
        self.write(place.offset, header(following).as_bytes());
    }
}
