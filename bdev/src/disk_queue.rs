//! One core's queue for one disk: what may enter the disk when, and what its answers mean.

use std::ops::Range;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tiderace_reactor::{DiskOp, Errno, Time};

use crate::backends::{BlockCompletion, BlockRequest, Capabilities};
use crate::copier::Gate;
use crate::in_disk::InDisk;
use crate::merge::read_stored;
use crate::range_locks::{Footprint, MAX_REQUESTS_PER_CORE, RangeLock};
use crate::requests::{List, Request, Requests};
use crate::volume::DiskState;
use crate::{CommandHandle, VolumeCounters};

/// On a file, each of these occupies a kernel worker thread.
const MAX_ZEROINGS: u32 = 4;
/// About one send, so that the answers to some reads leave while the next are submitted.
const READ_BYTES_IN_A_TURN: u64 = 484 << 10;
/// The answers to so many reads of 4 KiB just fill four of the kernel's 64 KiB packets.
const READS_IN_A_TURN: u32 = 63;
const MAX_RETRIES: u8 = 3;
/// Reads whose commands are gone have no lock, so the locks alone do not bound what is in the disk. No read enters it
/// while it has this many requests.
const READS_ENTER_BELOW: usize = MAX_REQUESTS_PER_CORE / 2;
/// Another core's release wakes nobody, so a blocked request looks again: soon at first, then ever less often.
const LOCK_RETRY: Range<Duration> = Duration::from_micros(20)..Duration::from_millis(10);

#[derive(Default)]
pub(crate) struct DiskQueue {
    /// Reads that have not asked for their range locks yet.
    reads: List,
    /// Writes that have come since the last dispatch.
    writes: List,
    /// Writes that found every slot for a lock taken.
    overflow: List,
    /// They have asked for their locks, and wait for an earlier request that overlaps, or for the copier.
    blocked: List,
    blocked_since: Time,
    /// When the blocked requests look again. That is at once after this core has released a lock, and not in every turn:
    /// they may be hundreds, behind a stuck one.
    retry_at: Time,
    /// They have their locks, but are over [`MAX_ZEROINGS`].
    zeroings: List,
    /// Flushes that came after the running one began, and so need the next.
    flushes: List,
    /// Flushes that the running one answers too.
    merged_flushes: List,
    /// Partly done, or to be tried again. They still count as in the disk.
    again: List,
    in_disk: InDisk,
    zeroings_in_disk: u32,
    flushing: bool,
    /// For the next flush, on a disk whose flushes must take turns.
    flush_lock: Option<RangeLock>,
    /// When the disk last answered, or was given work while it had none.
    progress_at: Time,
}

/// What a queue works on.
pub(crate) struct Context<'a> {
    pub disk: &'a DiskState,
    pub capabilities: Capabilities,
    /// Only what is in the disk already may go on.
    pub held: bool,
    pub gate: Option<&'a Gate>,
    pub core: usize,
    pub requests: &'a mut Requests,
    pub counters: &'a mut VolumeCounters,
    pub now: Time,
}

impl Context<'_> {
    fn footprint(&self, id: u32) -> Footprint {
        let op = self.requests[id].op;
        Footprint { bytes: op.bytes(), syncs: op == DiskOp::Flush }
    }

    fn release_lock(&mut self, id: u32) {
        if let Some(lock) = self.requests[id].lock.take() {
            self.disk.locks.release(lock);
        }
    }
}

impl DiskQueue {
    pub fn push(&mut self, requests: &mut Requests, id: u32) {
        let list = match requests[id].op {
            DiskOp::Read { .. } => &mut self.reads,
            DiskOp::Write { .. } | DiskOp::Zero { .. } => &mut self.writes,
            DiskOp::Flush => &mut self.flushes,
        };
        list.push(requests, id);
    }

    pub fn is_empty(&self) -> bool {
        let waiting = [&self.reads, &self.writes, &self.overflow, &self.blocked, &self.zeroings, &self.flushes];
        self.in_disk.is_empty() && waiting.into_iter().all(List::is_empty)
    }

    pub fn has_requests_in_disk(&self) -> bool {
        !self.in_disk.is_empty()
    }

    /// Those that only wait for their turn among the zeroings count too.
    pub fn has_writes_under_way(&self, requests: &Requests) -> bool {
        !self.zeroings.is_empty() || self.in_disk.ids(requests).any(|id| requests[id].op.writes())
    }

    pub fn orphaned_writes(&self, requests: &Requests) -> usize {
        let in_disk = self.in_disk.ids(requests).map(|id| &requests[id]);
        in_disk.filter(|request| request.handle.is_none() && request.op.writes()).count()
    }

    /// `counters`, with the figures of this moment filled in.
    pub fn with_gauges(&self, counters: VolumeCounters, requests: &Requests) -> VolumeCounters {
        VolumeCounters {
            held_writes: self.blocked.iter(requests).filter(|request| request.op.writes()).count() as u64,
            requests_in_disk: self.in_disk.len() as u64,
            orphaned_writes: self.orphaned_writes(requests) as u64,
            ..counters
        }
    }

    /// How long the disk has had work of this core's without answering any.
    pub fn silence(&self, now: Time) -> Duration {
        if self.in_disk.is_empty() && self.blocked.is_empty() { Duration::ZERO } else { now.since(self.progress_at) }
    }

    /// Gives `submit` all that may start, and says when to call again if nothing else happens.
    pub fn dispatch(&mut self, cx: &mut Context, submit: &mut impl FnMut(BlockRequest)) -> Time {
        if self.in_disk.is_empty() && self.blocked.is_empty() {
            self.progress_at = cx.now;
        }
        while let Some(id) = self.again.pop(cx.requests) {
            submit(next_part(&mut cx.requests[id], id));
        }
        if cx.held {
            // They keep their order all the same.
            self.lock_writes(cx, submit);
            self.retry_at = Time::ZERO;
            return Time::NEVER;
        }
        // Before the writes, which could otherwise keep every lock's slot from it.
        self.dispatch_flush(cx, submit);
        if cx.now >= self.retry_at {
            self.retry_at = Time::NEVER;
            let mut blocked = std::mem::take(&mut self.blocked);
            while let Some(id) = blocked.pop(cx.requests) {
                self.enter_if_granted(cx, submit, id);
            }
        }
        let has_left_reads = self.lock_reads(cx, submit);
        self.lock_writes(cx, submit);
        while self.zeroings_in_disk < MAX_ZEROINGS
            && let Some(id) = self.zeroings.pop(cx.requests)
        {
            self.zeroings_in_disk += 1;
            self.enter(cx, submit, id);
        }
        if self.blocked.is_empty() && self.flush_lock.is_none() {
            return if has_left_reads { cx.now } else { Time::NEVER };
        }
        let waited = cx.now.since(self.blocked_since.max(self.progress_at));
        self.retry_at = self.retry_at.min(cx.now + (waited / 8).clamp(LOCK_RETRY.start, LOCK_RETRY.end));
        if has_left_reads { cx.now } else { self.retry_at }
    }

    /// Says whether it has left reads for the next turn.
    fn lock_reads(&mut self, cx: &mut Context, submit: &mut impl FnMut(BlockRequest)) -> bool {
        let mut reads = 0;
        let mut bytes = 0;
        while self.in_disk.len() < READS_ENTER_BELOW
            && let Some(id) = self.reads.front()
        {
            if reads == READS_IN_A_TURN || bytes >= READ_BYTES_IN_A_TURN {
                return true;
            }
            let footprint = cx.footprint(id);
            reads += 1;
            bytes += footprint.bytes.end - footprint.bytes.start;
            let Some(lock) = cx.disk.locks.lock_for_read(cx.core, footprint) else { break };
            self.reads.pop(cx.requests);
            if let Some(next) = self.reads.front() {
                cx.requests[id].is_continued = cx.requests[next].handle == cx.requests[id].handle;
            }
            self.enter_or_block(cx, submit, id, lock);
        }
        false
    }

    fn dispatch_flush(&mut self, cx: &mut Context, submit: &mut impl FnMut(BlockRequest)) {
        if self.flushing {
            return;
        }
        let Some(id) = self.flushes.front() else { return };
        if !cx.capabilities.fua {
            if self.flush_lock.is_none() {
                self.flush_lock = cx.disk.locks.lock_for_write(cx.core, cx.footprint(id), None);
                self.blocked_since = cx.now;
            }
            if !self.flush_lock.as_ref().is_some_and(|lock| cx.disk.locks.is_granted(lock)) {
                return;
            }
        }
        self.flushes.pop(cx.requests);
        self.merged_flushes = std::mem::take(&mut self.flushes);
        self.flushing = true;
        cx.requests[id].lock = self.flush_lock.take();
        cx.disk.unflushed.store(false, Ordering::SeqCst);
        self.enter(cx, submit, id);
    }

    fn publish_overflow(&self, cx: &Context) {
        cx.disk.locks.set_oldest_overflow(cx.core, self.overflow.front().map(|id| cx.requests[id].number));
    }

    fn lock_writes(&mut self, cx: &mut Context, submit: &mut impl FnMut(BlockRequest)) {
        while let Some(id) = self.overflow.front()
            && let Some(lock) = cx.disk.locks.lock_for_write(cx.core, cx.footprint(id), Some(cx.requests[id].number))
        {
            self.overflow.pop(cx.requests);
            self.publish_overflow(cx);
            self.enter_or_block(cx, submit, id, lock);
        }
        while let Some(id) = self.writes.pop(cx.requests) {
            if self.overflow.is_empty()
                && let Some(lock) = cx.disk.locks.lock_for_write(cx.core, cx.footprint(id), None)
            {
                self.enter_or_block(cx, submit, id, lock);
            } else {
                cx.requests[id].number = cx.disk.locks.overflow(cx.core, cx.footprint(id));
                self.overflow.push(cx.requests, id);
            }
        }
    }

    /// For a request that has just asked for its lock.
    fn enter_or_block(&mut self, cx: &mut Context, submit: &mut impl FnMut(BlockRequest), id: u32, lock: RangeLock) {
        cx.requests[id].lock = Some(lock);
        if self.enter_if_granted(cx, submit, id) {
            return;
        }
        if cx.requests[id].op.writes() {
            cx.counters.fenced_writes += 1;
        }
        // Its next part will have gone ahead.
        cx.requests[id].is_continued = false;
        self.blocked_since = cx.now;
    }

    fn enter_if_granted(&mut self, cx: &mut Context, submit: &mut impl FnMut(BlockRequest), id: u32) -> bool {
        let request = &cx.requests[id];
        let granted = !cx.held
            && request.lock.as_ref().is_some_and(|lock| cx.disk.locks.is_granted(lock))
            && cx.gate.is_none_or(|gate| !request.op.writes() || gate.admits(request.op.bytes()));
        if !granted {
            self.blocked.push(cx.requests, id);
        } else if let DiskOp::Zero { .. } = request.op {
            self.zeroings.push(cx.requests, id);
        } else {
            self.enter(cx, submit, id);
        }
        granted
    }

    fn enter(&mut self, cx: &mut Context, submit: &mut impl FnMut(BlockRequest), id: u32) {
        self.in_disk.insert(cx.requests, id);
        let request = &mut cx.requests[id];
        request.queued_for = cx.now.since(request.queued_at);
        submit(next_part(request, id));
    }

    /// Takes a disk's answer. If that ends its request, this gives the result, and first calls `done` with that request
    /// and with each flush that was merged into it.
    pub fn complete(
        &mut self,
        cx: &mut Context,
        completion: BlockCompletion,
        mut done: impl FnMut(&mut Requests, u32, Result<(), Errno>),
    ) -> Option<Result<(), Errno>> {
        let id = completion.id;
        // That is the kernel's refusal to wait for the disk, and no sign of life.
        if completion.result != Err(Errno::AGAIN) {
            self.progress_at = cx.now;
        }
        let Some(result) = advance(&mut cx.requests[id], completion) else {
            self.again.push(cx.requests, id);
            return None;
        };
        let result = note_durability(cx.disk, &cx.requests[id], result);
        if let Some(gate) = cx.gate
            && cx.requests[id].op.writes()
        {
            gate.note_write(cx.requests[id].op.bytes());
        }
        self.in_disk.remove(cx.requests, id);
        self.retry_at = Time::ZERO;
        cx.release_lock(id);
        match cx.requests[id].op {
            DiskOp::Zero { .. } => self.zeroings_in_disk -= 1,
            DiskOp::Flush => {
                self.flushing = false;
                while let Some(merged) = self.merged_flushes.pop(cx.requests) {
                    done(cx.requests, merged, result);
                }
            }
            DiskOp::Read { .. } | DiskOp::Write { .. } => {}
        }
        done(cx.requests, id, result);
        Some(result)
    }

    /// Parts the chosen commands from what they have in the disk. Nobody will see what such a read finds, so only
    /// writes keep their locks.
    pub fn orphan(&mut self, cx: &mut Context, chosen: impl Fn(CommandHandle) -> bool) {
        self.retry_at = Time::ZERO;
        let mut next = self.in_disk.after(cx.requests, None);
        while let Some(id) = next {
            next = self.in_disk.after(cx.requests, next);
            let request = &mut cx.requests[id];
            if request.handle.is_some_and(&chosen) {
                request.handle = None;
                if let DiskOp::Read { .. } = request.op {
                    cx.release_lock(id);
                }
            }
        }
    }

    /// Takes the chosen commands' requests out of the queue, unless they are in the disk, and passes each to `taken`.
    pub fn withdraw(
        &mut self,
        cx: &mut Context,
        chosen: impl Fn(CommandHandle) -> bool,
        mut taken: impl FnMut(&mut Requests, u32),
    ) {
        let Self { reads, writes, overflow, blocked, zeroings, flushes, merged_flushes, .. } = self;
        for list in [reads, writes, overflow, blocked, zeroings, flushes, merged_flushes] {
            list.retain(cx.requests, |requests, id| {
                if !requests[id].handle.is_some_and(&chosen) {
                    return true;
                }
                if let Some(lock) = requests[id].lock.take() {
                    cx.disk.locks.release(lock);
                }
                taken(requests, id);
                false
            });
        }
        self.publish_overflow(cx);
        self.retry_at = Time::ZERO;
        if self.flushes.is_empty()
            && let Some(lock) = self.flush_lock.take()
        {
            cx.disk.locks.release(lock);
        }
    }
}

/// What the disk is asked next. A merging write first reads, and keeps its lock from that read to its end.
fn next_part(request: &mut Request, id: u32) -> BlockRequest {
    let mut op = match (request.op, request.merge) {
        (DiskOp::Write { offset, len, .. }, Some(_)) => read_stored(offset, len),
        (op, _) => op,
    };
    if let DiskOp::Read { offset, skip, len } | DiskOp::Write { offset, skip, len, .. } = &mut op {
        *offset += u64::from(request.moved);
        *skip += request.moved;
        *len -= request.moved;
    }
    let buffer = request.buffer.take().expect("a request outside the disk holds its buffer");
    BlockRequest { id, op, buffer, retried_after: request.retried_after, is_continued: request.is_continued }
}

fn may_retry(request: &Request, errno: Errno) -> bool {
    match errno {
        Errno::AGAIN | Errno::INTR | Errno::CANCELED => request.retries < MAX_RETRIES,
        // A device may find only now that it cannot be polled.
        Errno::OPNOTSUPP => request.retries == 0 && matches!(request.op, DiskOp::Read { .. } | DiskOp::Write { .. }),
        _ => false,
    }
}

/// The request's result, or `None` if it must go to the disk again.
fn advance(request: &mut Request, completion: BlockCompletion) -> Option<Result<(), Errno>> {
    let BlockCompletion { mut buffer, result, .. } = completion;
    let outcome = match (request.op, result) {
        (_, Err(errno)) if may_retry(request, errno) => {
            request.retries += 1;
            request.retried_after = Some(errno);
            None
        }
        (_, Err(errno)) => Some(Err(errno)),
        (DiskOp::Flush | DiskOp::Zero { .. }, Ok(_)) => Some(Ok(())),
        // The file has been cut short behind our back.
        (_, Ok(0)) => Some(Err(Errno::NODATA)),
        (DiskOp::Read { len, .. } | DiskOp::Write { len, .. }, Ok(moved)) => {
            request.moved += moved;
            if request.moved < len {
                None
            } else if let Some(merge) = request.merge.take()
                // One whose command has gone meanwhile writes nothing.
                && request.handle.is_some()
                && merge.apply(buffer.bytes_mut(), len)
            {
                request.moved = 0;
                None
            } else {
                Some(Ok(()))
            }
        }
    };
    request.buffer = Some(buffer);
    // A read whose command is gone has given up its lock, and nobody wants the rest of it.
    if outcome.is_none() && request.handle.is_none() && matches!(request.op, DiskOp::Read { .. }) {
        return Some(Ok(()));
    }
    outcome
}

/// Notes what a request that has ended says about the disk's cache, and gives the result that its command gets.
fn note_durability(disk: &DiskState, request: &Request, result: Result<(), Errno>) -> Result<(), Errno> {
    let is_flush = request.op == DiskOp::Flush;
    let is_fua = matches!(request.op, DiskOp::Write { fua: true, .. });
    if request.op.writes() && !is_fua && result.is_ok() && !disk.unflushed.load(Ordering::SeqCst) {
        disk.unflushed.store(true, Ordering::SeqCst);
    }
    // A write with FUA may end in a flush of the disk's whole cache.
    let may_have_synced = is_fua && request.merge.is_none() && result == Err(Errno::IO);
    if result.is_err() && (is_flush || may_have_synced) {
        let one_more = |count: u32| Some(count.checked_add(1).unwrap_or(1));
        _ = disk.failed_syncs.fetch_update(Ordering::SeqCst, Ordering::SeqCst, one_more);
    } else if is_flush && disk.failed_syncs.load(Ordering::SeqCst) > 0 {
        // Writes that a failed sync has lost stay lost, whatever later flushes say.
        return Err(Errno::IO);
    }
    result
}
