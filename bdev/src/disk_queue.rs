//! One core's queue for one disk: what may enter the disk when, and what its answers mean.

use std::ops::Range;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tiderace_reactor::{Buffer, DiskOp, Disks, Errno, Route, Time};

use crate::claims::{Claim, Footprint, READS_PER_CORE, WRITES_PER_CORE};
use crate::merge::read_stored;
use crate::requests::{List, Request, Requests};
use crate::volume::Disk;
use crate::{CommandHandle, Failure, Kind, VolumeCounters};

/// Each of these occupies a kernel worker thread.
const MAX_ZEROINGS: u32 = 4;
/// Longer reads of a file in RAM are left to workers, which keeps a turn short.
const MAX_COPIED_BYTES: u32 = 8 << 10;
const MAX_RETRIES: u8 = 3;
const MAX_CLAIMED: usize = READS_PER_CORE + WRITES_PER_CORE + 1;
/// Another core's release wakes nobody, so a fenced request looks again: soon at first, then ever less often.
const FENCE_RETRY: Range<Duration> = Duration::from_micros(20)..Duration::from_millis(10);

#[derive(Default)]
pub(crate) struct DiskQueue {
    /// Reads that have no claim yet.
    reads: List,
    /// Writes that have come since the last dispatch.
    unclaimed: List,
    /// Writes that found every claim slot taken.
    overflow: List,
    /// Claimed, and waiting for an earlier request that overlaps.
    fenced: List,
    fenced_since: Time,
    /// Clear to enter the disk, but over [`MAX_ZEROINGS`].
    zeroings: List,
    /// Flushes that came after the running one began, and so need the next.
    flushes: List,
    /// Flushes that the running one answers too.
    riders: List,
    /// Partly done, or to be tried again. They still count as in the disk.
    again: List,
    /// In no order.
    in_disk: Vec<u32>,
    zeroings_in_disk: u32,
    flushing: bool,
    /// For the next flush, on a disk that has a page cache.
    flush_claim: Option<Claim>,
    /// When the disk last answered, or was given work while it had none.
    progress_at: Time,
}

/// What a queue works on.
pub(crate) struct Context<'a> {
    pub disk: &'a Disk,
    pub kind: Kind,
    /// Only what is in the disk already may go on.
    pub held: bool,
    pub core: usize,
    pub requests: &'a mut Requests,
    pub counters: &'a mut VolumeCounters,
    pub now: Time,
}

fn footprint(cx: &Context, index: u32) -> Footprint {
    let op = cx.requests[index].op;
    Footprint { bytes: op.bytes(), syncs: op == DiskOp::Flush }
}

impl DiskQueue {
    pub fn for_disk() -> Self {
        Self { in_disk: Vec::with_capacity(2 * MAX_CLAIMED), ..Self::default() }
    }

    pub fn push(&mut self, requests: &mut Requests, index: u32) {
        let list = match requests[index].op {
            DiskOp::Read { .. } => &mut self.reads,
            DiskOp::Write { .. } | DiskOp::Zero { .. } => &mut self.unclaimed,
            DiskOp::Flush => &mut self.flushes,
        };
        list.push(requests, index);
    }

    pub fn is_empty(&self) -> bool {
        let waiting = [&self.reads, &self.unclaimed, &self.overflow, &self.fenced, &self.zeroings, &self.flushes];
        self.in_disk.is_empty() && waiting.into_iter().all(List::is_empty)
    }

    pub fn orphaned_writes(&self, requests: &Requests) -> usize {
        let is_orphan = |&&index: &&u32| requests[index].handle.is_none() && requests[index].op.writes();
        self.in_disk.iter().filter(is_orphan).count()
    }

    /// `counters`, with the figures of this moment filled in.
    pub fn with_gauges(&self, counters: VolumeCounters, requests: &Requests) -> VolumeCounters {
        VolumeCounters {
            held_writes: self.fenced.iter(requests).filter(|request| request.op.writes()).count() as u64,
            requests_in_disk: self.in_disk.len() as u64,
            orphaned_writes: self.orphaned_writes(requests) as u64,
            ..counters
        }
    }

    /// How long the disk has had work of this core's without answering any.
    pub fn silence(&self, now: Time) -> Duration {
        if self.in_disk.is_empty() && self.fenced.is_empty() { Duration::ZERO } else { now.since(self.progress_at) }
    }

    /// Starts all that may start, and says when to call again if nothing else happens.
    pub fn dispatch(&mut self, cx: &mut Context, disks: &mut impl Disks) -> Time {
        if self.in_disk.is_empty() && self.fenced.is_empty() {
            self.progress_at = cx.now;
        }
        while let Some(index) = self.again.pop(cx.requests) {
            start(cx, disks, index);
        }
        if cx.held {
            // They keep their order all the same.
            self.claim_writes(cx, disks);
            return Time::NEVER;
        }
        // Before the writes, which could otherwise keep every claim slot from it.
        self.dispatch_flush(cx, disks);
        let mut fenced = std::mem::take(&mut self.fenced);
        while let Some(index) = fenced.pop(cx.requests) {
            self.enter_if_clear(cx, disks, index);
        }
        // Reads whose commands are gone have no claim, so the claims alone do not bound what is in the disk.
        while let Some(index) = self.reads.front().filter(|_| self.in_disk.len() < MAX_CLAIMED)
            && let Some(claim) = cx.disk.claims.claim_read(cx.core, footprint(cx, index))
        {
            self.reads.pop(cx.requests);
            self.claimed(cx, disks, index, claim);
        }
        self.claim_writes(cx, disks);
        while self.zeroings_in_disk < MAX_ZEROINGS
            && let Some(index) = self.zeroings.pop(cx.requests)
        {
            self.zeroings_in_disk += 1;
            self.enter(cx, disks, index);
        }
        if self.fenced.is_empty() && self.flush_claim.is_none() {
            return Time::NEVER;
        }
        cx.now + (cx.now.since(self.fenced_since.max(self.progress_at)) / 8).clamp(FENCE_RETRY.start, FENCE_RETRY.end)
    }

    fn dispatch_flush(&mut self, cx: &mut Context, disks: &mut impl Disks) {
        let Some(first) = self.flushes.front().filter(|_| !self.flushing) else { return };
        if !cx.disk.direct {
            if self.flush_claim.is_none() {
                self.flush_claim = cx.disk.claims.claim(cx.core, footprint(cx, first), None);
                self.fenced_since = cx.now;
            }
            if !self.flush_claim.as_ref().is_some_and(|claim| cx.disk.claims.is_clear(claim)) {
                return;
            }
        }
        if let Some(index) = self.flushes.pop(cx.requests) {
            (self.flushing, self.riders) = (true, std::mem::take(&mut self.flushes));
            cx.requests[index].claim = self.flush_claim.take();
            cx.disk.unflushed.store(false, Ordering::SeqCst);
            self.enter(cx, disks, index);
        }
    }

    fn publish_overflow(&self, cx: &Context) {
        cx.disk.claims.set_oldest_overflow(cx.core, self.overflow.front().map(|index| cx.requests[index].number));
    }

    fn claim_writes(&mut self, cx: &mut Context, disks: &mut impl Disks) {
        while let Some(index) = self.overflow.front()
            && let Some(claim) = cx.disk.claims.claim(cx.core, footprint(cx, index), Some(cx.requests[index].number))
        {
            self.overflow.pop(cx.requests);
            self.publish_overflow(cx);
            self.claimed(cx, disks, index, claim);
        }
        while let Some(index) = self.unclaimed.pop(cx.requests) {
            let range = footprint(cx, index);
            match self.overflow.is_empty().then(|| cx.disk.claims.claim(cx.core, range.clone(), None)).flatten() {
                Some(claim) => self.claimed(cx, disks, index, claim),
                None => {
                    cx.requests[index].number = cx.disk.claims.overflow(cx.core, range);
                    self.overflow.push(cx.requests, index);
                }
            }
        }
    }

    fn claimed(&mut self, cx: &mut Context, disks: &mut impl Disks, index: u32, claim: Claim) {
        cx.requests[index].claim = Some(claim);
        if !self.enter_if_clear(cx, disks, index) {
            cx.counters.fenced_writes += u64::from(cx.requests[index].op.writes());
            self.fenced_since = cx.now;
        }
    }

    fn enter_if_clear(&mut self, cx: &mut Context, disks: &mut impl Disks, index: u32) -> bool {
        let request = &cx.requests[index];
        let clear = !cx.held && request.claim.as_ref().is_some_and(|claim| cx.disk.claims.is_clear(claim));
        match request.op {
            _ if !clear => self.fenced.push(cx.requests, index),
            DiskOp::Zero { .. } => self.zeroings.push(cx.requests, index),
            _ => self.enter(cx, disks, index),
        }
        clear
    }

    fn enter(&mut self, cx: &mut Context, disks: &mut impl Disks, index: u32) {
        self.in_disk.push(index);
        cx.requests[index].queued.end = cx.now;
        start(cx, disks, index);
    }

    /// Takes a disk's answer, and calls `done` for each request that it ends.
    pub fn complete(
        &mut self,
        cx: &mut Context,
        buffer: Buffer,
        result: Result<u32, Errno>,
        mut done: impl FnMut(&mut Requests, u32, Result<(), Errno>),
    ) {
        let index = buffer.index();
        self.progress_at = cx.now;
        let Some(mut result) = advance(cx, buffer, result) else {
            return self.again.push(cx.requests, index);
        };
        let is_flush = cx.requests[index].op == DiskOp::Flush;
        // Writes that a failed sync has lost stay lost, whatever later flushes say.
        // A durable write may end in a flush of the disk's whole cache.
        let Request { op, merge, .. } = cx.requests[index];
        let is_fua = matches!(op, DiskOp::Write { fua: true, .. });
        let may_have_synced = is_fua && merge.is_none() && result == Err(Errno::IO);
        if op.writes() && !is_fua && result.is_ok() && !cx.disk.unflushed.load(Ordering::SeqCst) {
            cx.disk.unflushed.store(true, Ordering::SeqCst);
        }
        if result.is_err() && (is_flush || may_have_synced) {
            let one_more = |count: u32| Some(count.checked_add(1).unwrap_or(1));
            _ = cx.disk.failed_syncs.fetch_update(Ordering::SeqCst, Ordering::SeqCst, one_more);
        } else if is_flush && cx.disk.failed_syncs.load(Ordering::SeqCst) > 0 {
            result = Err(Errno::IO);
        }
        self.leave(cx, index);
        if is_flush {
            while let Some(rider) = self.riders.pop(cx.requests) {
                done(cx.requests, rider, result);
            }
        }
        done(cx.requests, index, result);
    }

    fn leave(&mut self, cx: &mut Context, index: u32) {
        if let Some(position) = self.in_disk.iter().position(|&other| other == index) {
            self.in_disk.swap_remove(position);
        }
        let request = &mut cx.requests[index];
        if let Some(claim) = request.claim.take() {
            cx.disk.claims.release(claim);
        }
        match request.op {
            DiskOp::Zero { .. } => self.zeroings_in_disk -= 1,
            DiskOp::Flush => self.flushing = false,
            DiskOp::Read { .. } | DiskOp::Write { .. } => {}
        }
    }

    /// Parts the chosen commands from what they have in the disk. Nobody will see what such a read finds, so only
    /// writes keep their claims.
    pub fn orphan(&self, cx: &mut Context, chosen: impl Fn(CommandHandle) -> bool) {
        for &index in &self.in_disk {
            let request = &mut cx.requests[index];
            let is_chosen = request.handle.take_if(|handle| chosen(*handle)).is_some();
            if let Some(claim) = request.claim.take_if(|_| is_chosen && matches!(request.op, DiskOp::Read { .. })) {
                cx.disk.claims.release(claim);
            }
        }
    }

    /// Offers `take` each request that is not in the disk, and lets go of those for which it says yes.
    pub fn withdraw(&mut self, cx: &mut Context, mut take: impl FnMut(&mut Requests, u32) -> bool) {
        let Self { reads, unclaimed, overflow, fenced, zeroings, flushes, riders, .. } = self;
        for list in [reads, unclaimed, overflow, fenced, zeroings, flushes, riders] {
            list.retain(cx.requests, |requests, index| {
                let taken = take(requests, index);
                if let Some(claim) = requests[index].claim.take_if(|_| taken) {
                    cx.disk.claims.release(claim);
                }
                !taken
            });
        }
        self.publish_overflow(cx);
        if let Some(claim) = self.flush_claim.take_if(|_| self.flushes.is_empty()) {
            cx.disk.claims.release(claim);
        }
    }
}

/// What the disk is asked next. A merging write keeps its claim from its read to its end.
fn present_op(request: &Request) -> DiskOp {
    match (request.op, request.merge) {
        (DiskOp::Write { offset, len, .. }, Some(_)) => read_stored(offset, len),
        (op, _) => op,
    }
}

fn start(cx: &mut Context, disks: &mut impl Disks, index: u32) {
    let request = &mut cx.requests[index];
    let mut rest = present_op(request);
    let route = match rest {
        DiskOp::Read { len: ..=MAX_COPIED_BYTES, .. } if cx.disk.in_ram => Route::Copied,
        // Whatever the no-wait flag says, a file system may wait for its journal, or read its map of the file's blocks.
        _ if request.retries > 0 || cx.kind == Kind::File => Route::Worker,
        DiskOp::Read { .. } | DiskOp::Write { fua: false, .. } if cx.disk.polled.load(Ordering::Relaxed) => {
            Route::Polled
        }
        _ => Route::Direct,
    };
    let buffer = request.buffer.take().expect("a request outside the disk holds its buffer");
    if let DiskOp::Read { offset, skip, len } | DiskOp::Write { offset, skip, len, .. } = &mut rest {
        (*offset, *skip, *len) = (*offset + u64::from(request.moved), *skip + request.moved, *len - request.moved);
    }
    disks.start(&cx.disk.handle, rest, route, buffer);
}

/// The request's result, or `None` if it must go to the disk again.
fn advance(cx: &mut Context, mut buffer: Buffer, result: Result<u32, Errno>) -> Option<Result<(), Errno>> {
    let request = &mut cx.requests[buffer.index()];
    let outcome = match (request.op, result) {
        (_, Err(Errno::AGAIN | Errno::INTR | Errno::CANCELED)) if request.retries < MAX_RETRIES => {
            request.retries += 1;
            None
        }
        // The device cannot be polled after all.
        (DiskOp::Read { .. } | DiskOp::Write { .. }, Err(Errno::OPNOTSUPP)) if request.retries == 0 => {
            cx.disk.polled.store(false, Ordering::Relaxed);
            request.retries += 1;
            None
        }
        (_, Err(errno)) => Some(Err(errno)),
        (DiskOp::Flush | DiskOp::Zero { .. }, Ok(_)) => Some(Ok(())),
        // The file has been cut short behind our back.
        (_, Ok(0)) => Some(Err(Errno::NODATA)),
        (DiskOp::Read { len, .. } | DiskOp::Write { len, .. }, Ok(moved)) => {
            request.moved += moved;
            match request.merge.take_if(|_| request.moved >= len) {
                // One whose command has gone meanwhile writes nothing.
                Some(merge) if request.handle.is_some() && merge.apply(buffer.bytes_mut(), len) => {
                    request.moved = 0;
                    None
                }
                _ => (request.moved >= len).then_some(Ok(())),
            }
        }
    };
    request.buffer = Some(buffer);
    // A read whose command is gone has given up its claim, and nobody wants the rest of it.
    let is_unwanted = request.handle.is_none() && matches!(request.op, DiskOp::Read { .. });
    outcome.or(is_unwanted.then_some(Ok(())))
}

/// Whether a disk has only said that it cannot zero blocks by itself. A SCSI disk that lacks WRITE SAME gives the last.
pub(crate) fn is_declined(errno: Errno) -> bool {
    matches!(errno, Errno::OPNOTSUPP | Errno::INVAL | Errno::REMOTEIO)
}

/// The one place where a disk's error gets its meaning.
pub(crate) fn failure(op: DiskOp, errno: Errno) -> Failure {
    match (op, errno) {
        (DiskOp::Zero { .. }, _) if is_declined(errno) => Failure::Unsupported,
        (_, Errno::NODEV | Errno::NXIO | Errno::NOMEDIUM) => Failure::Offline,
        (DiskOp::Read { .. }, _) => Failure::Read,
        (_, Errno::NOSPC | Errno::DQUOT | Errno::FBIG) => Failure::NoSpace,
        (_, Errno::ROFS | Errno::PERM) => Failure::WriteProtected,
        _ => Failure::Write,
    }
}
