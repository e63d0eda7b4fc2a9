//! One io_uring, and the memory that its operations hold.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

use io_uring::types::{Fd, FsyncFlags, SubmitArgs, Timespec};
use io_uring::{EnterFlags, IoUring, opcode, squeue};

use crate::{Buffer, Completion, DiskOp, Errno, Route, Span, narrow, wide};

pub(super) const SUBMISSION_ENTRIES: u32 = 256;
/// The kernel's limit for one registered buffer. Pool buffers never straddle a multiple of it.
const REGISTERED_PIECE_BYTES: usize = 1 << 30;
/// Marks an entry whose own completion says nothing, such as a cancellation.
const UNTRACKED: u64 = u64::MAX;
/// What an empty file slot holds.
pub(super) const NO_FILE: RawFd = -1;

pub(super) struct Operation {
    pub op: DiskOp,
    pub request: u32,
    pub buffer: Buffer,
}

/// The threads that the kernel may start for a thread's blocking disk work.
#[derive(Clone)]
pub struct KernelWorkers {
    pub count: u32,
    /// Any, if none is given.
    pub cpus: Vec<usize>,
}

struct Pending {
    holds: Completion,
    is_worker_write: bool,
}

/// Only the thread that calls this may enter the ring, and its operations end only when that thread does so.
pub(super) fn single_issuer_ring(completion_entries: u32) -> io::Result<IoUring> {
    IoUring::builder()
        .setup_cqsize(completion_entries)
        .setup_submit_all()
        .setup_single_issuer()
        .setup_defer_taskrun()
        .setup_taskrun_flag()
        .build(SUBMISSION_ENTRIES)
}

pub(super) struct Queue {
    ring: IoUring,
    /// What each operation in flight holds, by its user data.
    pending: Vec<Option<Pending>>,
    vacant: Vec<usize>,
    /// Entries that found the submission queue full.
    backlog: VecDeque<squeue::Entry>,
    registered: Option<Span>,
    worker_writes: usize,
    /// For a ring whose operations name their file by its one slot: what must be in that slot when the kernel takes them.
    slot_file: Option<RawFd>,
    /// Since this was last cleared.
    pub has_work_for_worker: bool,
}

impl Queue {
    /// `operations` is the most that will be in flight at once.
    pub fn new(ring: IoUring, operations: usize) -> Self {
        Self {
            ring,
            pending: Vec::with_capacity(operations),
            vacant: Vec::with_capacity(operations),
            backlog: VecDeque::with_capacity(operations),
            registered: None,
            worker_writes: 0,
            slot_file: None,
            has_work_for_worker: false,
        }
    }

    /// For the thread that enters the ring.
    pub fn size_kernel_workers(&self, KernelWorkers { count, cpus }: &KernelWorkers) -> io::Result<()> {
        self.ring.submitter().register_iowq_max_workers(&mut [*count, 0])?;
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

    /// For a ring that serves one file at a time. Naming that by a slot saves each operation a lookup and two atomics.
    pub fn use_file_slot(&mut self) -> io::Result<()> {
        // Linux 6.1 keeps a file, and so its lock, for a second after it has left its slot. This feature is of 6.10.
        if self.ring.params().is_feature_recvsend_bundle() {
            self.ring.submitter().register_files(&[NO_FILE])?;
            self.slot_file = Some(NO_FILE);
        }
        Ok(())
    }

    #[inline]
    pub fn slot_file(&self) -> Option<RawFd> {
        self.slot_file
    }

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

    #[inline]
    pub fn in_flight(&self) -> usize {
        self.pending.len() - self.vacant.len()
    }

    /// The writes and zeroings in flight that have taken [`Route::Worker`].
    #[inline]
    pub fn worker_writes(&self) -> usize {
        self.worker_writes
    }

    /// # Safety
    /// `entry` may point only at memory that `holds` owns on the heap or in a region, or that is never unmapped.
    #[inline]
    pub unsafe fn push(&mut self, entry: squeue::Entry, holds: Option<Completion>) {
        // SAFETY: the caller answers for the entry.
        unsafe { self.push_pending(entry, holds.map(|holds| Pending { holds, is_worker_write: false })) }
    }

    /// # Safety
    /// As for [`Self::push`].
    #[inline]
    unsafe fn push_pending(&mut self, entry: squeue::Entry, pending: Option<Pending>) {
        let user_data = pending.map_or(UNTRACKED, |pending| {
            let index = self.vacant.pop().unwrap_or_else(|| {
                self.pending.push(None);
                self.pending.len() - 1
            });
            self.pending[index] = Some(pending);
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

    /// `disk` must stay open until the completion has come.
    pub fn start(&mut self, disk: RawFd, Operation { op, request, buffer }: Operation, route: Route) {
        self.has_work_for_worker |= route == Route::Worker;
        let (fd, mut entry_flags) = match &mut self.slot_file {
            Some(file) => {
                *file = disk;
                (Fd(0), squeue::Flags::FIXED_FILE)
            }
            None => (Fd(disk), squeue::Flags::empty()),
        };
        entry_flags.set(squeue::Flags::ASYNC, route == Route::Worker);
        let piece = self.registered_piece(buffer.span());
        let part = |skip, len| buffer.span().part(wide(skip), wide(len)).as_ptr();
        // Otherwise this ring's kernel workers would get what must wait. They would spin on a polled device that is full.
        let flags = if matches!(route, Route::Polled | Route::Batched) { libc::RWF_NOWAIT } else { 0 };
        let entry = match op {
            DiskOp::Read { offset, skip, len } => {
                let to = part(skip, len);
                match piece {
                    Some(piece) => opcode::ReadFixed::new(fd, to, len, piece).offset(offset).rw_flags(flags).build(),
                    None => opcode::Read::new(fd, to, len).offset(offset).rw_flags(flags).build(),
                }
            }
            DiskOp::Write { offset, skip, len, fua } => {
                let from = part(skip, len);
                let flags = if fua { flags | libc::RWF_DSYNC } else { flags };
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
        let entry = entry.flags(entry_flags);
        let is_worker_write = route == Route::Worker && op.writes();
        self.worker_writes += usize::from(is_worker_write);
        // SAFETY: the entry points at most at a checked part of `buffer`.
        unsafe {
            self.push_pending(entry, Some(Pending { holds: Completion::Disk { request, buffer }, is_worker_write }))
        }
    }

    /// The kernel merges neighbouring requests only in a submission of three entries or more. This makes three of two.
    pub fn allow_merging(&mut self) {
        if self.ring.submission().len() == 2 {
            // SAFETY: the entry points at no memory.
            unsafe { self.push(opcode::Nop::new().build(), None) }
        }
    }

    /// `None` if the kernel has nothing to take or give.
    #[inline]
    pub fn entries_to_submit(&mut self) -> Option<u32> {
        self.refill();
        let queue = self.ring.submission();
        (!queue.is_empty() || queue.taskrun() || queue.cq_overflow()).then(|| narrow(queue.len()))
    }

    /// Enters the kernel if it has something to take or give, or else if `anyway`.
    #[inline]
    pub fn submit(&mut self, anyway: bool) {
        if self.entries_to_submit().is_some() || anyway {
            // Every failure here is passing (a signal, no memory), and leaves the entries queued for the next turn.
            let _ = self.ring.submit();
            self.check_nothing_was_dropped();
        }
    }

    /// Without memory for its overflow list, the kernel drops a completion and only counts it. Its command would never
    /// end, and nothing says which that is. Hosts can fail over from a dead process.
    pub fn check_nothing_was_dropped(&mut self) {
        let dropped = self.ring.completion().overflow();
        assert!(dropped == 0, "the kernel ran out of memory and dropped {dropped} io_uring completions; give it more");
    }

    pub fn sleep(&mut self, at_most: Duration) {
        self.refill();
        if !self.backlog.is_empty() {
            self.submit(false);
            return;
        }
        let timeout = Timespec::from(at_most);
        // A doorbell is always watched, so an idle core would count as waiting for a disk.
        let flags = if self.ring.params().is_feature_no_iowait() { EnterFlags::NO_IOWAIT } else { EnterFlags::empty() };
        // The timeout is reported as an error too.
        let _ = self.ring.submitter().submit_with_args_and_flags(1, &SubmitArgs::new().timespec(&timeout), flags);
        self.check_nothing_was_dropped();
    }

    #[inline]
    pub fn has_completions(&mut self) -> bool {
        self.in_flight() > 0 && !self.ring.completion().is_empty()
    }

    #[inline]
    pub fn next_completion(&mut self) -> Option<(Completion, Result<u32, Errno>)> {
        loop {
            let entry = self.ring.completion().next()?;
            let index = usize::try_from(entry.user_data()).unwrap_or(usize::MAX);
            if let Some(Pending { holds, is_worker_write }) = self.pending.get_mut(index).and_then(Option::take) {
                self.worker_writes -= usize::from(is_worker_write);
                self.vacant.push(index);
                let result = u32::try_from(entry.result()).map_err(|_| Errno::from_raw_os_error(-entry.result()));
                return Some((holds, result));
            }
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // The kernel ends operations in its own time after the ring is closed.
        for held in self.pending.drain(..).flatten() {
            std::mem::forget(held);
        }
    }
}
