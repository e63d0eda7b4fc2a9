//! A read, which keeps a window of chunks in the disk and sends them in order.

use tiderace_reactor::{Buffer, CHUNK_BYTES, Data, DiskOp, Payer, Want};

use super::state::{Next, State};
use super::{Job, Owner, Step};
use crate::backends::rbd;
use crate::{Kind, Storage};

/// With more, a disk that answers all of them together would be idle while they are sent.
const READ_WINDOW_BYTES: u32 = 4 * CHUNK_BYTES;
/// The chunks of a window are one request to Ceph, whose OSDs take nearly as long for a short one.
const CEPH_READ_WINDOW_BYTES: u32 = 8 * CHUNK_BYTES;

fn widest_window(storage: &Storage, volume: u16) -> u32 {
    if storage.volume(volume).info.kind == Kind::Other(rbd::DRIVER) {
        CEPH_READ_WINDOW_BYTES
    } else {
        READ_WINDOW_BYTES
    }
}

impl Job {
    /// `start` and `total` are the read's offset and length. With `is_read`, the buffer in hand holds the next chunk.
    #[inline]
    pub(super) fn read(&mut self, storage: &mut Storage, owner: Owner, start: u64, total: u32, is_read: bool) -> Step {
        let len = self.next_slice(total.into(), CHUNK_BYTES);
        if len == 0 {
            return self.finish(storage, owner);
        }
        if self.ahead > 0 && !is_read {
            return self.read_ahead(storage, owner, start, total);
        }
        let offset = start + self.position;
        let bytes = self.whole_blocks(len, storage);
        self.with_buffer(storage, owner, bytes, |job, storage, buffer| {
            let read = if is_read {
                job.ahead -= len;
                Ok(Data::new(buffer, len))
            } else {
                storage.read_at_once(job.volume, offset, len, buffer)
            };
            let data = match read {
                Ok(data) => data,
                Err(buffer) => {
                    job.start_read(storage, owner, start, len, buffer);
                    return job.read_ahead(storage, owner, start, total);
                }
            };
            let sent = job.offset_in_command();
            job.position += u64::from(len);
            if job.ahead > 0
                && let Some(next) = job.shelf.take(&mut storage.requests, start + job.position)
            {
                job.keep(next, Next::UseRead);
            }
            Step::Send { offset: sent, data, last: sent + len == total }
        })
    }

    /// A peer may have no room for the end of a block, but the disk reads all of it.
    #[inline]
    fn whole_blocks(&self, len: u32, storage: &Storage) -> u32 {
        // A block's size is a power of two, which spares a division.
        let odd_bits = storage.volume(self.volume).info.geometry.block_size - 1;
        (len + odd_bits) & !odd_bits
    }

    #[inline]
    fn start_read(&mut self, storage: &mut Storage, owner: Owner, start: u64, len: u32, buffer: Buffer) {
        let offset = start + self.position + u64::from(self.ahead);
        let op = DiskOp::Read { offset, skip: 0, len: self.whole_blocks(len, storage) };
        self.ahead += len;
        self.in_disk += 1;
        storage.submit(owner.handle, self.volume, op, None, buffer);
    }

    /// Fills the window as far as buffers can be had at once, and waits for the next chunk.
    #[inline]
    fn read_ahead(&mut self, storage: &mut Storage, owner: Owner, start: u64, total: u32) -> Step {
        let left = total - self.offset_in_command();
        let window = if left <= READ_WINDOW_BYTES { left } else { left.min(widest_window(storage, self.volume)) };
        // Memory answers at once, and would only push its own chunks out of the cache.
        while self.ahead < window && storage.volume(self.volume).disk.is_some() {
            let len = (left - self.ahead).min(CHUNK_BYTES);
            let payer = Payer { volume: Some(self.volume), ..owner.payer };
            let want = Want { bytes: self.whole_blocks(len, storage), payer, arriving: false };
            let Some(buffer) = storage.take_buffer(want) else { break };
            self.start_read(storage, owner, start, len, buffer);
        }
        self.wait(State::WaitingForDisk)
    }

    /// Takes a chunk that the disk has read. One that is early waits on the shelf.
    #[inline]
    pub(super) fn chunk_read(&mut self, storage: &mut Storage, start: u64, chunk: DiskOp, buffer: Buffer) {
        if chunk.bytes().start == start + self.position {
            self.keep(buffer, Next::UseRead);
        } else {
            self.shelf.put(&mut storage.requests, chunk.bytes(), buffer);
        }
    }
}
