//! [`Ring`] on the kernel's io_uring.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

use io_uring::types::{CancelBuilder, Fd, FsyncFlags, SubmitArgs, Timespec};
use io_uring::{IoUring, opcode, squeue};

use crate::{Buffer, Completion, DiskOp, Disks, Errno, Gather, Handle, Ring, Sockets, Span, Watched, narrow, wide};

const SUBMISSION_ENTRIES: u32 = 256;
/// More completions than this wait in the kernel's overflow list; none is lost.
const COMPLETION_ENTRIES: u32 = 4096;
/// The kernel's limit for one registered buffer. Pool buffers never straddle a multiple of it.
const REGISTERED_PIECE_BYTES: usize = 1 << 30;
/// Marks a cancellation, whose own completion says nothing that its targets' will not.
const UNTRACKED: u64 = u64::MAX;

/// Belongs to the thread that made it.
pub struct Uring {
    ring: IoUring,
    /// What each operation in flight holds, by its user data.
    pending: Vec<Option<Completion>>,
    vacant: Vec<usize>,
    /// Entries that found the submission queue full.
    backlog: VecDeque<squeue::Entry>,
    registered: Option<Span>,
}

impl Uring {
    /// `operations` is the most that will be in flight at once.
    pub fn new(operations: usize) -> io::Result<Self> {
        let ring = IoUring::builder()
            .setup_cqsize(COMPLETION_ENTRIES)
            .setup_submit_all()
            .setup_single_issuer()
            .setup_defer_taskrun()
            .setup_taskrun_flag()
            .build(SUBMISSION_ENTRIES)?;
        Ok(Self {
            ring,
            pending: Vec::with_capacity(operations),
            vacant: Vec::with_capacity(operations),
            backlog: VecDeque::with_capacity(operations),
            registered: None,
        })
    }

    /// Pins the pool for disk I/O once, instead of for each operation. Counts against the memlock limit.
    pub fn register_pool(&mut self, pool: Span) -> io::Result<()> {
        let piece = |offset| pool.part(offset, REGISTERED_PIECE_BYTES.min(pool.len() - offset));
        let pieces: Vec<libc::iovec> = (0..pool.len())
            .step_by(REGISTERED_PIECE_BYTES)
            .map(piece)
            .map(|span| libc::iovec { iov_base: span.as_ptr().cast(), iov_len: span.len() })
            .collect();
        // SAFETY: a span stays mapped for ever, so it outlives the registration.
        unsafe { self.ring.submitter().register_buffers(&pieces) }?;
        self.registered = Some(pool);
        Ok(())
    }

    /// Lets the kernel start `count` threads for blocking disk work, and keeps them on `cpus` if any are given.
    pub fn size_kernel_workers(&self, count: u32, cpus: &[usize]) -> io::Result<()> {
        self.ring.submitter().register_iowq_max_workers(&mut [count, 0])?;
        if cpus.is_empty() {
            return Ok(());
        }
        // SAFETY: `cpu_set_t` is a plain bit mask, and all zeroes is the empty set.
        let mut set: libc::cpu_set_t = unsafe { std::mem::zeroed() };
        for &cpu in cpus.iter().filter(|&&cpu| cpu < 8 * size_of::<libc::cpu_set_t>()) {
            // SAFETY: the filter keeps the bit inside the set.
            unsafe { libc::CPU_SET(cpu, &mut set) };
        }
        self.ring.submitter().register_iowq_aff(&set)
    }

    /// # Safety
    /// `entry` may point only at memory that `holds` owns on the heap or in a region, or that is never unmapped.
    #[inline]
    unsafe fn push(&mut self, entry: squeue::Entry, holds: Option<Completion>) {
        let user_data = holds.map_or(UNTRACKED, |holds| {
            let index = self.vacant.pop().unwrap_or_else(|| {
                self.pending.push(None);
                self.pending.len() - 1
            });
            self.pending[index] = Some(holds);
            index as u64
        });
        let entry = entry.user_data(user_data);
        // SAFETY: `pending` keeps the entry's memory until its completion is reaped, and `drop` leaks it.
        if !self.backlog.is_empty() || unsafe { self.ring.submission().push(&entry) }.is_err() {
            self.backlog.push_back(entry);
        }
    }

    fn refill(&mut self) {
        let mut queue = self.ring.submission();
        while let Some(entry) = self.backlog.front() {
            // SAFETY: the entry came through `push`, so `pending` keeps its memory.
            if unsafe { queue.push(entry) }.is_err() {
                break;
            }
            self.backlog.pop_front();
        }
    }

    fn registered_piece(&self, span: Span) -> Option<u16> {
        let pool = self.registered.filter(|pool| pool.region() == span.region())?;
        u16::try_from((span.as_ptr().addr() - pool.as_ptr().addr()) / REGISTERED_PIECE_BYTES).ok()
    }
}

impl Disks for Uring {
    fn start(&mut self, disk: &Handle, op: DiskOp, may_block: bool, buffer: Buffer) {
        let fd = Fd(disk.descriptor());
        let piece = self.registered_piece(buffer.span());
        let part = |skip, len| buffer.span().part(wide(skip), wide(len)).as_ptr();
        let entry = match op {
            DiskOp::Read { offset, skip, len } => match piece {
                Some(piece) => opcode::ReadFixed::new(fd, part(skip, len), len, piece).offset(offset).build(),
                None => opcode::Read::new(fd, part(skip, len), len).offset(offset).build(),
            },
            DiskOp::Write { offset, skip, len, durable } => {
                let (from, flags) = (part(skip, len), if durable { libc::RWF_DSYNC } else { 0 });
                match piece {
                    Some(piece) => opcode::WriteFixed::new(fd, from, len, piece).offset(offset).rw_flags(flags).build(),
                    None => opcode::Write::new(fd, from, len).offset(offset).rw_flags(flags).build(),
                }
            }
            DiskOp::Flush => opcode::Fsync::new(fd).flags(FsyncFlags::DATASYNC).build(),
            DiskOp::Zero { offset, len, deallocate } => {
                let how = if deallocate { libc::FALLOC_FL_PUNCH_HOLE } else { libc::FALLOC_FL_ZERO_RANGE };
                opcode::Fallocate::new(fd, len.into()).offset(offset).mode(how | libc::FALLOC_FL_KEEP_SIZE).build()
            }
        };
        let entry = if may_block { entry.flags(squeue::Flags::ASYNC) } else { entry };
        // SAFETY: the entry points at most at a checked part of `buffer`.
        unsafe { self.push(entry, Some(Completion::Disk(buffer))) }
    }
}

impl Sockets for Uring {
    fn receive(&mut self, socket: &Handle, owner: u16, mut inbox: Box<[u8]>, skip: usize) {
        let room = &mut inbox[skip..];
        let entry = opcode::Recv::new(Fd(socket.descriptor()), room.as_mut_ptr(), narrow(room.len())).build();
        // SAFETY: the entry points into `inbox`, whose bytes stay where they are when the box moves.
        unsafe { self.push(entry, Some(Completion::Received { owner, inbox })) }
    }

    fn send(&mut self, socket: &Handle, owner: u16, mut batch: Box<Gather>) {
        let send = opcode::SendMsg::new(Fd(socket.descriptor()), batch.message());
        // SAFETY: the message points into the boxed `batch` and at spans, and the kernel only reads it.
        unsafe {
            self.push(send.flags(libc::MSG_NOSIGNAL.cast_unsigned()).build(), Some(Completion::Sent { owner, batch }))
        }
    }
}

impl Ring for Uring {
    fn watch(&mut self, descriptor: RawFd, watched: Watched) {
        let entry = opcode::PollAdd::new(Fd(descriptor), libc::POLLIN.cast_unsigned().into()).build();
        // SAFETY: the entry points at no memory.
        unsafe { self.push(entry, Some(Completion::Readable(watched))) }
    }

    fn cancel(&mut self, descriptor: RawFd) {
        // SAFETY: the entry points at no memory.
        unsafe { self.push(opcode::AsyncCancel2::new(CancelBuilder::fd(Fd(descriptor)).all()).build(), None) }
    }

    #[inline]
    fn submit(&mut self) {
        self.refill();
        let queue = self.ring.submission();
        let needed = !queue.is_empty() || queue.taskrun() || queue.cq_overflow();
        drop(queue);
        if needed {
            // Every failure here is passing (a signal, no memory), and leaves the entries queued for the next turn.
            let _ = self.ring.submit();
        }
    }

    fn sleep(&mut self, at_most: Duration) {
        self.refill();
        if !self.backlog.is_empty() {
            return self.submit();
        }
        let timeout = Timespec::from(at_most);
        // The timeout is reported as an error too.
        let _ = self.ring.submitter().submit_with_args(1, &SubmitArgs::new().timespec(&timeout));
    }

    #[inline]
    fn next_completion(&mut self) -> Option<(Completion, Result<u32, Errno>)> {
        loop {
            let entry = self.ring.completion().next()?;
            let index = usize::try_from(entry.user_data()).unwrap_or(usize::MAX);
            if let Some(held) = self.pending.get_mut(index).and_then(Option::take) {
                self.vacant.push(index);
                let result = u32::try_from(entry.result()).map_err(|_| Errno::from_raw_os_error(-entry.result()));
                return Some((held, result));
            }
        }
    }
}

impl Drop for Uring {
    fn drop(&mut self) {
        // The kernel ends operations in its own time after the ring is closed.
        self.pending.drain(..).flatten().for_each(std::mem::forget);
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::fd::OwnedFd;
    use std::os::unix::net::UnixStream;

    use super::*;
    use crate::{Data, Region};

    fn wait(ring: &mut Uring) -> (Completion, Result<u32, Errno>) {
        (0..1000)
            .find_map(|_| {
                ring.next_completion().or_else(|| {
                    ring.sleep(Duration::from_millis(30));
                    None
                })
            })
            .expect("a completion")
    }

    #[test]
    fn a_partly_sent_batch_goes_on_where_it_stopped() {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        let socket = Handle::from(OwnedFd::from(ours));
        let region = Region::on_demand(4).unwrap();
        region.write(0, b"data");
        let mut ring = Uring::new(4).unwrap();
        for skip in 0..12 {
            let mut batch = Box::new(Gather::new(64, 8));
            batch.push_bytes(b"he");
            batch.push_bytes(b"ad");
            batch.push_data(Data::in_place(region.whole()));
            batch.push_bytes(b"tail");
            batch.mark_sent(skip);
            assert_eq!(batch.unsent_bytes(), b"headdatatail"[skip..]);
            ring.send(&socket, 0, batch);
            assert_eq!(wait(&mut ring).1, Ok(narrow(12 - skip)));
            let mut received = vec![0; 12 - skip];
            theirs.read_exact(&mut received).unwrap();
            assert_eq!(received, b"headdatatail"[skip..]);
        }
    }

    #[test]
    fn more_operations_than_the_queue_holds_all_end_when_cancelled() {
        let (ours, _theirs) = UnixStream::pair().unwrap();
        let socket = Handle::from(OwnedFd::from(ours));
        let mut ring = Uring::new(1000).unwrap();
        (0..1000).for_each(|owner| ring.receive(&socket, owner, Box::new([0; 8]), 0));
        ring.cancel(socket.descriptor());
        assert!((0..1000).all(|_| wait(&mut ring).1 == Err(Errno::CANCELED)));
    }
}
