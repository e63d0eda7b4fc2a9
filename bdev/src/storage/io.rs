//! Takes requests to their volumes and back, and out of a volume that is being replaced.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tiderace_reactor::{Buffer, DiskOp, Disks, Errno, Pool, Ring, Time};

use super::{DiskFault, Storage};
use crate::backends::BlockCompletion;
use crate::backends::rbd::RbdBackend;
use crate::event::Ended;
use crate::failure::{LOST, OVERTAKEN, is_declined};
use crate::late::{Scope, Watcher};
use crate::merge::Merge;
use crate::requests::{Removed, Request, Requests};
use crate::{CommandHandle, Event, Volume};

const FAULT_REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// Gives a request's result to its command, or its buffer to the pool if the command is gone.
#[inline]
fn deliver(
    request: Removed,
    result: Result<(), Errno>,
    events: &mut VecDeque<(CommandHandle, Event)>,
    pool: &mut Pool,
) {
    let Removed { handle, op, buffer, queued_for } = request;
    match handle {
        Some(handle) => events.push_back((handle, Event::Done(Ended { op, result, buffer, queued_for }))),
        None => pool.give(buffer),
    }
}

/// Carries out a request on a volume that has no disk. `None` if it must be tried again in the next turn.
fn try_without_disk(volume: &Volume, requests: &mut Requests, id: u32) -> Option<Result<(), Errno>> {
    let Some(memory) = volume.dispatch.memory() else { return Some(Err(Errno::NODEV)) };
    let request = &mut requests[id];
    let buffer = request.buffer.as_mut().expect("a request outside the disk holds its buffer");
    memory.try_request(request.op, request.merge, buffer.bytes_mut()).then_some(Ok(()))
}

/// RAM has no queue that keeps waiting writes in order, so each looks for a newer one before it tries again.
fn is_overtaken(request: &Request, late: &Watcher, now: Time) -> bool {
    let scope = Scope { volume: request.volume, bytes: request.op.bytes(), is_approximate: false };
    now >= request.yields_from
        && request.handle.is_some_and(|own| late.has_another_written(own.connection, &scope, request.yields_from))
}

impl Storage {
    /// Queues a request. [`Event::Done`] follows, never from inside this call. Gives it back unless it has ended.
    pub(crate) fn submit(
        &mut self,
        handle: CommandHandle,
        volume: u16,
        op: DiskOp,
        merge: Option<Merge>,
        buffer: Buffer,
    ) -> Option<&mut Request> {
        let slot = &mut self.slots[usize::from(volume)];
        let id = self.requests.insert(handle, volume, op, merge, buffer);
        if slot.volume.disk.is_some() {
            self.requests[id].queued_at = self.now;
            slot.queue.push(&mut self.requests, id);
            self.list(volume);
            Some(&mut self.requests[id])
        } else if let Some(result) = try_without_disk(&slot.volume, &mut self.requests, id) {
            deliver(self.requests.remove(id), result, &mut self.events, &mut self.pool);
            None
        } else {
            slot.parked.push(&mut self.requests, id);
            self.list(volume);
            Some(&mut self.requests[id])
        }
    }

    /// Hands out returned buffers and starts queued requests. Says when to call again if nothing else happens.
    #[inline]
    pub fn dispatch(&mut self, ring: &mut impl Disks) -> Time {
        let grant_at = self.grant_buffers();
        let mut retry_at = grant_at.min(self.throttle.advance(&mut self.events, self.now));
        self.to_dispatch.retain(|&volume| {
            let slot = &mut self.slots[usize::from(volume)];
            slot.parked.retain(&mut self.requests, |requests, id| {
                let overtaken = is_overtaken(&requests[id], &self.late, self.now).then_some(Err(OVERTAKEN));
                let Some(result) = overtaken.or_else(|| try_without_disk(&slot.volume, requests, id)) else {
                    return true;
                };
                deliver(requests.remove(id), result, &mut self.events, &mut self.pool);
                false
            });
            let next = if slot.parked.is_empty() {
                slot.dispatch(&mut self.requests, self.core, self.now, ring)
            } else {
                self.now
            };
            retry_at = retry_at.min(next);
            slot.listed = next != Time::NEVER || slot.has_channel_work();
            slot.listed
        });
        retry_at
    }

    /// Takes the requests that have ended in channels. Says when to call again if nothing else happens.
    #[inline]
    pub fn poll_channels(&mut self, ring: &mut impl Ring) -> Time {
        let mut poll_at = Time::NEVER;
        for position in 0..self.to_dispatch.len() {
            let volume = self.to_dispatch[position];
            if self.slots[usize::from(volume)].has_channel_work() {
                poll_at = poll_at.min(self.poll_channel(volume, ring));
            }
        }
        poll_at
    }

    fn poll_channel(&mut self, volume: u16, ring: &mut impl Ring) -> Time {
        let mut has_ended_any = false;
        while let Some(completion) = self.slots[usize::from(volume)].poll_channel() {
            self.take_completion(completion);
            has_ended_any = true;
        }
        let poll_at = self.slots[usize::from(volume)].tend_channel(volume, ring, self.now);
        // What has ended may have let other requests go.
        if has_ended_any { self.now } else { poll_at }
    }

    /// The ring has ended its watch of this volume's channel.
    pub fn channel_notified(&mut self, volume: u16) {
        self.slots[usize::from(volume)].watch_ended();
        self.list(volume);
    }

    /// Takes a request that has ended in the core's ring.
    pub fn complete(&mut self, request: u32, buffer: Buffer, result: Result<u32, Errno>) {
        self.take_completion(BlockCompletion { id: request, buffer, result });
    }

    fn take_completion(&mut self, completion: BlockCompletion) {
        let volume = self.requests[completion.id].volume;
        let op = self.requests[completion.id].op;
        let slot = &mut self.slots[usize::from(volume)];
        // What was admitted before the volume turned stale is not acknowledged either.
        let lasts = if slot.policy.stale && !matches!(op, DiskOp::Read { .. }) { Err(Errno::ROFS) } else { Ok(()) };
        let writes_end = matches!(op, DiskOp::Write { .. }) && op.bytes().end >= slot.volume.info.geometry.bytes();
        let (queue, mut cx) = slot.queue(&mut self.requests, self.core, self.now).expect("a disk outlives its I/O");
        if writes_end {
            cx.disk.wrote_end.store(true, Ordering::SeqCst);
        }
        let outcome = queue.complete(&mut cx, completion, |requests, id, result| {
            deliver(requests.remove(id), result.and(lasts), &mut self.events, &mut self.pool);
        });
        match (op, outcome) {
            (DiskOp::Flush, Some(Ok(()))) => slot.counters.flushes += 1,
            // Not a fault: the job writes zeroes instead, or tells its host to send no more discards.
            (DiskOp::Zero { .. }, Some(Err(errno))) if is_declined(errno) => {}
            (_, Some(Err(LOST))) => {}
            (_, Some(Err(errno))) => {
                slot.counters.disk_errors += 1;
                if self.now >= slot.next_fault_report && self.fault.is_none() {
                    slot.next_fault_report = self.now + FAULT_REPORT_INTERVAL;
                    self.fault = Some(DiskFault { volume, op, errno });
                }
            }
            _ => {}
        }
        self.list(volume);
    }

    /// Drops what the chosen commands have queued for a volume. What is in the disk stays there, with its range lock.
    pub fn cancel_requests(&mut self, volume: u16, chosen: impl Fn(CommandHandle) -> bool) {
        let slot = &mut self.slots[usize::from(volume)];
        slot.parked.retain(&mut self.requests, |requests, id| {
            let is_chosen = requests[id].handle.is_some_and(&chosen);
            if is_chosen {
                self.pool.give(requests.remove(id).buffer);
            }
            !is_chosen
        });
        let Some((queue, mut cx)) = slot.queue(&mut self.requests, self.core, self.now) else { return };
        queue.orphan(&mut cx, &chosen);
        queue.withdraw(&mut cx, &chosen, |requests, id| self.pool.give(requests.remove(id).buffer));
        self.list(volume);
    }

    /// Takes a volume offline or online. [`Self::take_replaced`] follows, once its queued requests have failed or, with
    /// `drains`, have been through the old disk.
    ///
    /// The caller's side must keep the old volume until then, so that its disk is not closed on this core.
    pub fn replace(&mut self, index: u16, volume: Arc<Volume>, drains: bool) {
        let slot = &mut self.slots[usize::from(index)];
        assert!(slot.leaving.is_none(), "a volume is replaced once at a time");
        slot.offline_since = self.now;
        if RbdBackend::of(&volume).is_some() {
            self.late.overtake_all(index, self.now);
        }
        if !drains && let Some((queue, mut cx)) = slot.queue(&mut self.requests, self.core, self.now) {
            let fail = |requests: &mut Requests, id| {
                deliver(requests.remove(id), Err(Errno::NODEV), &mut self.events, &mut self.pool);
            };
            queue.withdraw(&mut cx, |_| true, fail);
        }
        let old = std::mem::replace(&mut slot.volume, volume);
        // Without a disk it has no request queued, and could start none of those that come for the new volume.
        slot.leaving = old.disk.is_some().then_some(old);
        self.leaving.push(index);
        self.list(index);
    }

    /// A volume whose old self this core has let go of.
    #[inline]
    pub fn take_replaced(&mut self) -> Option<u16> {
        let position = self.leaving.iter().position(|&index| self.slots[usize::from(index)].has_let_go())?;
        let index = self.leaving.swap_remove(position);
        self.slots[usize::from(index)].leaving = None;
        Some(index)
    }
}
