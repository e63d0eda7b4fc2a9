//! What each operation does with its next slice.

use tiderace_reactor::{Buffer, CHUNK_BYTES, DiskOp, narrow, wide};

use super::{HALF_SLICE, Job, Owner, Step};
use crate::merge::Merge;
use crate::{CopySegment, DiscardRange, Kind, Op, Storage};

/// How much one request zeroes. In RAM that is work for the core itself; on a disk it locks out other writes.
const RAM_ZERO_SLICE: u32 = 64 << 10;
const DISK_ZERO_SLICE: u32 = 64 << 20;

impl Job {
    /// With `is_read`, the buffer in hand holds the slice as it has been read.
    #[inline]
    pub(super) fn advance_slice(&mut self, is_read: bool, storage: &mut Storage, owner: Owner) -> Step {
        match self.op {
            Op::Read { flush_first: true, .. } | Op::Flush if storage.volume(self.volume).info.has_write_cache() => {
                self.with_buffer(storage, owner, 0, |job, storage, buffer| {
                    job.run(storage, owner, DiskOp::Flush, buffer)
                })
            }
            Op::Flush | Op::ControlRequest => self.finish(storage, owner),
            Op::Read { offset, len, .. } => self.read(storage, owner, offset, len, is_read),
            Op::Write { len, .. } => {
                let len = self.next_slice(len.into(), CHUNK_BYTES);
                self.fetch_slice(storage, owner, len, len)
            }
            Op::Compare { len, .. } | Op::Or { len, .. } => {
                let len = self.next_slice(len.into(), HALF_SLICE);
                self.fetch_slice(storage, owner, len, CHUNK_BYTES)
            }
            Op::Verify { offset, len } => self.verify(storage, owner, offset, len),
            Op::CompareAndWrite { .. } if self.position > 0 => self.finish(storage, owner),
            Op::CompareAndWrite { offset, len, fua } => {
                self.with_buffer(storage, owner, CHUNK_BYTES, |job, storage, buffer| {
                    job.position = len.into();
                    let write = DiskOp::Write { offset, skip: len, len, fua };
                    job.write(storage, owner, write, Some(Merge::IfEqual), buffer);
                    job.wait_for_disk(storage, owner)
                })
            }
            Op::Copy { segments } => self.copy(storage, owner, segments, is_read),
            Op::Zero { .. } | Op::Fill { .. } | Op::Discard { .. } => self.overwrite(storage, owner),
            Op::Parameters { len, room } => {
                self.with_buffer(storage, owner, room, |job, _, buffer| Step::Fetch(job.fetch(len, buffer)))
            }
            Op::Reply { room } => self.with_buffer(storage, owner, room, |_, _, buffer| Step::Buffer(buffer)),
            Op::Scratch => self.with_buffer(storage, owner, 0, |_, _, buffer| Step::Buffer(buffer)),
            Op::Ready => self.with_buffer(storage, owner, 0, |job, storage, buffer| {
                storage.pool.give(buffer);
                job.finish(storage, owner)
            }),
        }
    }

    /// The length of the slice at `position`, which is 0 at the end of `len`.
    pub(super) fn next_slice(&self, len: u64, limit: u32) -> u32 {
        u32::try_from(len - self.position).map_or(limit, |left| left.min(limit))
    }

    fn fetch_slice(&mut self, storage: &mut Storage, owner: Owner, len: u32, buffer_bytes: u32) -> Step {
        if len == 0 {
            return self.finish(storage, owner);
        }
        self.with_buffer(storage, owner, buffer_bytes, |job, _, buffer| Step::Fetch(job.fetch(len, buffer)))
    }

    fn verify(&mut self, storage: &mut Storage, owner: Owner, start: u64, total: u32) -> Step {
        let len = self.next_slice(total.into(), CHUNK_BYTES);
        if len == 0 {
            return self.finish(storage, owner);
        }
        self.with_buffer(storage, owner, CHUNK_BYTES, |job, storage, buffer| {
            let read = DiskOp::Read { offset: start + job.position, skip: 0, len };
            job.position += u64::from(len);
            job.run(storage, owner, read, buffer)
        })
    }

    /// Zeroes, fills and discards go a slice at a time, with the one buffer as their share of the disk queue.
    fn overwrite(&mut self, storage: &mut Storage, owner: Owner) -> Step {
        self.with_buffer(storage, owner, CHUNK_BYTES, |job, storage, mut buffer| {
            let volume = storage.volume(job.volume);
            if let Op::Zero { offset, len, deallocate: false } = job.op
                && !volume.capabilities.write_zeroes
            {
                buffer.bytes_mut().fill(0);
                job.op = Op::Fill { offset, len };
            }
            let zero_slice = if volume.info.kind == Kind::Ram { RAM_ZERO_SLICE } else { DISK_ZERO_SLICE };
            let Some(op) = job.next_overwrite(&buffer, zero_slice) else {
                job.buffer = Some(buffer);
                return job.finish(storage, owner);
            };
            job.position += op.bytes().end - op.bytes().start;
            job.run(storage, owner, op, buffer)
        })
    }

    /// `None` at the end.
    fn next_overwrite(&mut self, buffer: &Buffer, zero_slice: u32) -> Option<DiskOp> {
        let zero = |job: &Self, offset, len, deallocate| DiskOp::Zero {
            offset: offset + job.position,
            len: job.next_slice(len, zero_slice),
            deallocate,
        };
        match self.op {
            Op::Zero { offset, len, deallocate } if self.position < len => Some(zero(self, offset, len, deallocate)),
            Op::Fill { offset, len } if self.position < len => {
                let len = self.next_slice(len, narrow(buffer.bytes().len()));
                Some(DiskOp::Write { offset: offset + self.position, skip: 0, len, fua: false })
            }
            Op::Discard { ranges } => {
                while self.range < ranges {
                    let range = DiscardRange::load(buffer.bytes(), wide(self.range));
                    if self.position < range.len {
                        return Some(zero(self, range.offset, range.len, true));
                    }
                    self.begin_next_range();
                }
                None
            }
            _ => None,
        }
    }

    /// Reads a slice and then writes it, with `volume` as whichever of the two is being asked.
    fn copy(&mut self, storage: &mut Storage, owner: Owner, segments: u32, is_read: bool) -> Step {
        self.with_buffer(storage, owner, CHUNK_BYTES, |job, storage, buffer| {
            // The next step may be on another volume, which the closing flush would then go to.
            if job.ends_in_flush.is_some() && job.unflushed {
                job.unflushed = false;
                return job.run(storage, owner, DiskOp::Flush, buffer);
            }
            job.ends_in_flush = None;
            while job.range < segments {
                let segment = CopySegment::load(buffer.bytes(), wide(job.range));
                let len = job.next_slice(segment.len.into(), HALF_SLICE);
                if len == 0 {
                    job.begin_next_range();
                    continue;
                }
                let at = if segment.must_run_backwards() {
                    u64::from(segment.len - len) - job.position
                } else {
                    job.position
                };
                let op = if is_read {
                    job.volume = segment.to.0;
                    job.position += u64::from(len);
                    DiskOp::Write { offset: segment.to.1 + at, skip: 0, len, fua: false }
                } else {
                    job.volume = segment.from.0;
                    DiskOp::Read { offset: segment.from.1 + at, skip: 0, len }
                };
                return job.run(storage, owner, op, buffer);
            }
            job.buffer = Some(buffer);
            job.finish(storage, owner)
        })
    }

    fn begin_next_range(&mut self) {
        self.range += 1;
        self.position = 0;
    }
}
