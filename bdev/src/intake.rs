//! Where a byte stream puts a command's write data.
//!
//! One request to the peer covers a window of chunks. Each goes to the job once it is full and its last PDU has been checked.

use std::ops::Range;

use tiderace_reactor::{Buffer, Pool, narrow, wide};

use crate::{Fetch, Job, Owner, Storage};

/// Offsets count from the start of the command's data. Call [`Self::hand_over`] at least once for each chunk's length.
pub struct Intake {
    /// What has yet to come.
    missing: Range<u32>,
    /// The chunk that is being filled. Data that has no place in one is dropped.
    chunk: Option<Fetch>,
    /// The chunk before that, if it has ended inside the PDU that is being read.
    unchecked: Option<Buffer>,
}

impl Intake {
    /// For the job's `first` fetch, whose first `here` bytes it has already, and as many more as have buffers.
    pub fn new(first: Fetch, here: u32, job: &mut Job, owner: Owner, storage: &mut Storage) -> Self {
        let end = first.offset + first.len + job.claim_ahead(storage, owner);
        Self { missing: first.offset + here..end, chunk: Some(first), unchecked: None }
    }

    /// For the first `len` bytes, which are only counted unless they are given a buffer.
    pub fn without_buffer(len: u32) -> Self {
        Self { missing: 0..len, chunk: None, unchecked: None }
    }

    /// Keeps the first `len` bytes in `buffer`.
    pub fn give_buffer(&mut self, buffer: Buffer, len: u32) {
        self.chunk = Some(Fetch { offset: 0, len, buffer });
    }

    pub fn has_buffer(&self) -> bool {
        self.chunk.is_some()
    }

    pub fn take_buffer(&mut self) -> Option<Buffer> {
        self.chunk.take().map(|chunk| chunk.buffer)
    }

    #[inline]
    pub fn missing(&self) -> Range<u32> {
        self.missing.clone()
    }

    fn is_chunk_full(&self) -> bool {
        self.chunk.as_ref().is_none_or(|chunk| self.missing.start >= chunk.offset + chunk.len)
    }

    /// Where the next bytes go. It is empty if they are to be dropped.
    fn room(&mut self, job: &mut Job, storage: &mut Storage) -> &mut [u8] {
        if self.is_chunk_full() {
            let Some(next) = job.claimed_fetch(storage) else { return &mut [] };
            assert!(self.unchecked.is_none(), "one chunk at most ends between two hand-overs");
            self.unchecked = self.chunk.replace(next).map(|chunk| chunk.buffer);
        }
        let Some(Fetch { offset, len, buffer }) = &mut self.chunk else { return &mut [] };
        &mut buffer.bytes_mut()[wide(self.missing.start - *offset)..wide(*len)]
    }

    /// Lets `fill` write the next bytes in their place. It says how many it has written, and so does this.
    pub fn fill_with(&mut self, job: &mut Job, storage: &mut Storage, fill: impl FnOnce(&mut [u8]) -> usize) -> usize {
        let room = self.room(job, storage);
        let len = if room.is_empty() { 0 } else { fill(room) };
        self.missing.start += narrow(len);
        len
    }

    /// Takes the next bytes. Without a job they are dropped.
    pub fn store(&mut self, mut data: &[u8], mut job: Option<&mut Job>, storage: &mut Storage) {
        while !data.is_empty()
            && let Some(job) = &mut job
        {
            let stored = self.fill_with(job, storage, |room| {
                let len = room.len().min(data.len());
                room[..len].copy_from_slice(&data[..len]);
                len
            });
            if stored == 0 {
                break;
            }
            data = &data[stored..];
        }
        self.missing.start += narrow(data.len());
    }

    /// Gives the job the chunks that are full. Call when all that has come is known to be intact.
    pub fn hand_over(&mut self, job: &mut Job, owner: Owner, storage: &mut Storage) {
        if let Some(buffer) = self.unchecked.take() {
            job.fetched(storage, owner, buffer);
        }
        if self.is_chunk_full()
            && let Some(buffer) = self.take_buffer()
        {
            job.fetched(storage, owner, buffer);
        }
    }

    /// Gives back the buffers that it has, for a job that has been or is about to be aborted.
    pub fn release(&mut self, pool: &mut Pool) {
        for buffer in [self.unchecked.take(), self.take_buffer()].into_iter().flatten() {
            pool.give(buffer);
        }
    }
}
