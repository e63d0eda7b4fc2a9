//! What one core keeps for one volume.

use std::sync::Arc;
use std::time::Duration;

use tiderace_reactor::{Disks, Ring, Time};

use crate::backends::{BlockCompletion, BlockRequest};
use crate::channels::Lease;
use crate::copier::{Gate, Goal};
use crate::disk_queue::{Context, DiskQueue};
use crate::requests::{List, Requests};
use crate::{Policy, Volume, VolumeCounters};

/// A disk that has answered nothing for this long is taken to be stuck, until it does.
pub(crate) const STUCK_AFTER: Duration = Duration::from_secs(1);

pub struct Slot {
    pub(crate) volume: Arc<Volume>,
    /// What the volume was, until this core's requests have left that disk.
    pub(crate) leaving: Option<Arc<Volume>>,
    pub(crate) offline_since: Time,
    /// How often hosts have been told to stop waiting for it while it was offline.
    pub(crate) waits_ended: u32,
    pub(crate) queue: DiskQueue,
    /// This core's channel, from the first request on, where the back end is reached through one.
    lease: Option<Lease>,
    /// Requests on RAM that have met another core in their stripes.
    pub(crate) parked: List,
    pub(crate) policy: Arc<Policy>,
    /// Whether the policy needs to be asked.
    pub(crate) restricted: bool,
    pub(crate) counters: VolumeCounters,
    /// Whether it is due for a dispatch.
    pub(crate) listed: bool,
    pub(crate) next_fault_report: Time,
}

impl Slot {
    pub fn new(volume: Arc<Volume>) -> Self {
        Self {
            queue: DiskQueue::default(),
            volume,
            leaving: None,
            offline_since: Time::ZERO,
            waits_ended: 0,
            lease: None,
            parked: List::default(),
            policy: Arc::default(),
            restricted: false,
            counters: VolumeCounters::default(),
            listed: false,
            next_fault_report: Time::ZERO,
        }
    }

    pub(crate) fn is_disk_stuck(&self, now: Time) -> bool {
        self.queue.silence(now) >= STUCK_AFTER
    }

    /// Whether the disk has no request left that the policy would have kept out.
    pub(crate) fn is_drained(&self, requests: &Requests) -> bool {
        if self.policy.paused {
            return !self.queue.has_requests_in_disk();
        }
        let keeps_writes_out = |gate: &Arc<Gate>| gate.goal() == Goal::Instant && !gate.is_abandoned();
        !(self.policy.gate.as_ref().is_some_and(keeps_writes_out) && self.queue.has_writes_under_way(requests))
    }

    /// `None` if the volume has no disk.
    pub(crate) fn queue<'a>(
        &'a mut self,
        requests: &'a mut Requests,
        core: usize,
        now: Time,
    ) -> Option<(&'a mut DiskQueue, Context<'a>)> {
        let volume = self.leaving.as_ref().unwrap_or(&self.volume);
        let cx = context(volume, &self.policy, requests, &mut self.counters, core, now)?;
        Some((&mut self.queue, cx))
    }

    /// Starts all requests that may start, and says when to call again if nothing else happens.
    pub(crate) fn dispatch(&mut self, requests: &mut Requests, core: usize, now: Time, ring: &mut impl Disks) -> Time {
        let must_return_channel = self.must_return_channel();
        let volume = self.leaving.as_ref().unwrap_or(&self.volume);
        let Some(mut cx) = context(volume, &self.policy, requests, &mut self.counters, core, now) else {
            return Time::NEVER;
        };
        cx.held |= must_return_channel;
        self.queue.dispatch(&mut cx, &mut |request: BlockRequest| {
            if let Some(file) = volume.dispatch.file() {
                file.submit(request, ring);
            } else {
                let channels = volume.dispatch.channels().expect("a disk is a file or has channels");
                let lease = self.lease.get_or_insert_with(|| Lease::take(channels, core));
                lease.channel().submit(request, ring);
            }
        })
    }

    /// Whether it has a channel of a back end that has been replaced, or has grown into another.
    #[inline]
    fn must_return_channel(&self) -> bool {
        let Some(lease) = &self.lease else { return false };
        let volume = match &self.leaving {
            Some(old) if !self.queue.is_empty() => old,
            _ => &self.volume,
        };
        !volume.dispatch.channels().is_some_and(|channels| lease.is_from(channels))
    }

    #[inline]
    pub(crate) fn has_channel_work(&self) -> bool {
        self.lease.is_some() && (self.queue.has_requests_in_disk() || self.must_return_channel())
    }

    pub(crate) fn poll_channel(&mut self) -> Option<BlockCompletion> {
        self.lease.as_mut()?.channel().poll()
    }

    /// Has the ring watch a channel that has requests, or gives back one that is no longer wanted. Says when the core is
    /// to have its next turn if nothing else happens.
    pub(crate) fn tend_channel(&mut self, volume: u16, ring: &mut impl Ring, now: Time) -> Time {
        let must_return = self.must_return_channel();
        let Some(lease) = &mut self.lease else { return Time::NEVER };
        if self.queue.has_requests_in_disk() {
            return lease.watch(volume, ring, now);
        }
        if must_return && lease.stop_watching(ring) {
            self.lease = None;
            return now;
        }
        Time::NEVER
    }

    pub(crate) fn watch_ended(&mut self) {
        if let Some(lease) = &mut self.lease {
            lease.watch_ended();
        }
    }

    /// Whether this core has no request in what the volume was, and no channel of it.
    pub(crate) fn has_let_go(&self) -> bool {
        self.leaving.is_none() || (self.queue.is_empty() && self.lease.is_none())
    }
}

fn context<'a>(
    volume: &'a Volume,
    policy: &'a Policy,
    requests: &'a mut Requests,
    counters: &'a mut VolumeCounters,
    core: usize,
    now: Time,
) -> Option<Context<'a>> {
    let disk = volume.disk.as_deref()?;
    let held = policy.unsettled || policy.paused;
    Some(Context {
        disk,
        capabilities: volume.capabilities,
        held,
        gate: policy.gate.as_deref(),
        core,
        requests,
        counters,
        now,
    })
}
