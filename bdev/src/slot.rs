//! What one core keeps for one volume.

use std::collections::VecDeque;
use std::sync::Arc;

use tiderace_reactor::Time;

use crate::disk_queue::{Context, DiskQueue};
use crate::requests::{List, Requests};
use crate::volume::Backend;
use crate::{CommandHandle, Event, Policy, Volume, VolumeCounters, memory};

pub struct Slot {
    pub(crate) volume: Arc<Volume>,
    /// What the volume was, until this core's requests have left that disk.
    pub(crate) leaving: Option<Arc<Volume>>,
    pub(crate) offline_since: Time,
    /// How often hosts have been told to stop waiting for it while it was offline.
    pub(crate) waits_ended: u32,
    pub(crate) queue: DiskQueue,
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
            queue: if volume.info.has_write_cache() { DiskQueue::for_disk() } else { DiskQueue::default() },
            volume,
            leaving: None,
            offline_since: Time::ZERO,
            waits_ended: 0,
            parked: List::default(),
            policy: Arc::default(),
            restricted: false,
            counters: VolumeCounters::default(),
            listed: false,
            next_fault_report: Time::ZERO,
        }
    }

    /// Says whether none is left.
    pub(crate) fn retry_parked(
        &mut self,
        requests: &mut Requests,
        events: &mut VecDeque<(CommandHandle, Event)>,
    ) -> bool {
        self.parked.retain(requests, |requests, index| {
            let request = &mut requests[index];
            let (handle, mut buffer) = request.handle.zip(request.buffer.take()).expect("a parked request is whole");
            let result = memory::attempt(&self.volume, request.op, request.merge, buffer.bytes_mut());
            match result {
                Some(result) => events.push_back((handle, Event::Done(buffer, result, request.op))),
                None => request.buffer = Some(buffer),
            }
            result.is_none()
        });
        self.parked.is_empty()
    }

    pub(crate) fn queue<'a>(
        &'a mut self,
        requests: &'a mut Requests,
        core: usize,
        now: Time,
    ) -> Option<(&'a mut DiskQueue, Context<'a>)> {
        let volume = self.leaving.as_ref().unwrap_or(&self.volume);
        let Backend::Disk(disk) = &volume.backend else { return None };
        let (kind, held) = (volume.info.kind, self.policy.unsettled);
        Some((&mut self.queue, Context { disk, kind, held, core, requests, counters: &mut self.counters, now }))
    }
}
