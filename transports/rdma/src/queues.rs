//! A data core's queue groups: each a completion queue, with any shared receive queue of its queue pairs.

use std::sync::Arc;

use tiderace_reactor::{Cause, Errno, Ring, Time, Watched, resident};

use crate::shared_receives::{ReceiveId, SharedReceives};
use crate::{Endpoint, Verbs, WorkCompletion, WorkId};

/// Completions taken from a queue in one call.
const BATCH: usize = 64;

/// Of a queue group. Never used twice.
pub type QueueId = u32;

/// A core's RDMA connections, by slot.
pub trait Endpoints<V: Verbs> {
    /// Also has the connection polled.
    fn wake(&mut self, slot: u16) -> Option<&mut Endpoint<V>>;
    /// Has the connection closed, if it is there.
    fn fail(&mut self, slot: u16, cause: Cause);
}

/// The control core makes it and frees it. It keeps references of its own, so no queue is destroyed with this.
pub struct QueueGroup<V: Verbs> {
    pub(crate) id: QueueId,
    cq: Arc<V::Cq>,
    shared: Option<SharedReceives<V>>,
    armed: bool,
    /// The ring holds the queue's descriptor, and through it the device.
    watched: bool,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Working,
    /// A call on it failed, and the control core has yet to be told.
    Failed,
    Broken,
    Leaving,
}

impl<V: Verbs> QueueGroup<V> {
    pub(crate) fn new(id: QueueId, cq: Arc<V::Cq>, shared: Option<SharedReceives<V>>) -> Box<Self> {
        Box::new(Self { id, cq, shared, armed: false, watched: false, state: State::Working })
    }

    /// Empties the completion queue, and says whether it had anything. Nothing is posted meanwhile, so that ends.
    ///
    /// Messages so wait with their connections, which take turns, and not in the card, where the busiest host would
    /// have all the receives.
    #[inline]
    fn poll(
        &mut self,
        batch: &mut [WorkCompletion],
        endpoints: &mut impl Endpoints<V>,
        now: Time,
    ) -> Result<bool, Errno> {
        let mut busy = false;
        loop {
            let count = V::poll(&self.cq, batch)?;
            busy |= count > 0;
            let mut rest = &batch[..count];
            while !rest.is_empty() {
                rest = &rest[self.complete(rest, endpoints, now)..];
            }
            if count < batch.len() {
                return self.post().map(|()| busy);
            }
        }
    }

    /// Hands out the first of these, with the messages of the same connection that follow it. Says how many that was.
    #[inline]
    fn complete(&mut self, completions: &[WorkCompletion], endpoints: &mut impl Endpoints<V>, now: Time) -> usize {
        let completion = &completions[0];
        if let Some(shared) = &mut self.shared
            && ReceiveId::of(completion).is_some()
        {
            let slot = shared.connection_of(completion.qp_number);
            let mut inbound = slot.and_then(|slot| endpoints.wake(slot)).map(|endpoint| &mut endpoint.inbound);
            let mut count = 0;
            let mut failure = None;
            while failure.is_none()
                && let Some(next) = completions.get(count).filter(|next| next.qp_number == completion.qp_number)
                && let Some(id) = ReceiveId::of(next)
            {
                failure = shared.deliver(id, next, inbound.as_deref_mut()).err();
                count += 1;
            }
            if let Some((slot, cause)) = slot.zip(failure) {
                endpoints.fail(slot, cause);
            }
            return count;
        }
        let slot = WorkId(completion.id).slot();
        if let Some(endpoint) = endpoints.wake(slot)
            && let Err(cause) = endpoint.complete(*completion, now)
        {
            endpoints.fail(slot, cause);
        }
        1
    }

    #[inline]
    fn post(&mut self) -> Result<(), Errno> {
        self.shared.as_mut().map_or(Ok(()), SharedReceives::post)
    }
}

pub struct Queues<V: Verbs> {
    #[expect(clippy::vec_box, reason = "a data core must not free the box")]
    groups: Vec<Box<QueueGroup<V>>>,
    batch: [WorkCompletion; BATCH],
}

impl<V: Verbs> Queues<V> {
    /// Room for `expected` groups is set aside.
    pub fn new(expected: usize) -> Self {
        Self { groups: resident(expected), batch: [WorkCompletion::default(); BATCH] }
    }

    #[inline]
    fn group(&mut self, id: QueueId) -> Option<&mut QueueGroup<V>> {
        self.groups.iter_mut().find(|group| group.id == id).map(Box::as_mut)
    }

    #[inline]
    fn shared_receives_of(&mut self, endpoint: &Endpoint<V>) -> Option<&mut SharedReceives<V>> {
        self.group(endpoint.group)?.shared.as_mut()
    }

    pub fn attach(&mut self, group: Box<QueueGroup<V>>) {
        self.groups.push(group);
    }

    pub fn detach(&mut self, id: QueueId, ring: &mut impl Ring) {
        if let Some(group) = self.group(id) {
            group.state = State::Leaving;
            if group.watched {
                ring.cancel(V::cq_descriptor(&group.cq));
            }
        }
    }

    /// A group that this core has wholly let go of.
    #[inline]
    pub fn take_detached(&mut self) -> Option<Box<QueueGroup<V>>> {
        let position = self.groups.iter().position(|group| group.state == State::Leaving && !group.watched)?;
        Some(self.groups.swap_remove(position))
    }

    /// A group that can no longer be polled, posted to or slept on.
    #[inline]
    pub fn take_failed(&mut self) -> Option<QueueId> {
        let group = self.groups.iter_mut().find(|group| group.state == State::Failed)?;
        group.state = State::Broken;
        Some(group.id)
    }

    /// Lets a new connection's host send. Poll first: an earlier queue pair of the same number may have left a message.
    pub fn join(&mut self, endpoint: &mut Endpoint<V>, now: Time) -> Result<(), Cause> {
        if let Some(shared) = self.shared_receives_of(endpoint) {
            shared.join(endpoint.qp_number, endpoint.begin_sharing());
        }
        endpoint.flush(now)
    }

    /// Call after each poll of a connection.
    #[inline]
    pub fn take_back_receives(&mut self, endpoint: &mut Endpoint<V>) {
        if endpoint.inbound.has_consumed()
            && let Some(shared) = self.shared_receives_of(endpoint)
        {
            shared.take_back(&mut endpoint.inbound);
        }
    }

    /// The core is done with a connection.
    pub fn leave(&mut self, endpoint: &mut Endpoint<V>) {
        if let Some(shared) = self.shared_receives_of(endpoint) {
            shared.leave(endpoint.qp_number, &mut endpoint.inbound);
        }
    }

    /// A group that may have lost so many receives that no queue pair should join it, or that has not after all.
    #[inline]
    pub fn take_change_of_wear(&mut self) -> Option<(QueueId, bool)> {
        self.groups.iter_mut().find_map(|group| Some((group.id, group.shared.as_mut()?.take_change_of_wear()?)))
    }

    /// Hands out every completion, and says whether there was any.
    #[inline]
    pub fn poll(&mut self, endpoints: &mut impl Endpoints<V>, now: Time) -> bool {
        let mut busy = false;
        for group in self.groups.iter_mut().filter(|group| group.state == State::Working) {
            busy |= group.poll(&mut self.batch, endpoints, now).unwrap_or_else(|_| {
                group.state = State::Failed;
                true
            });
        }
        busy
    }

    /// Posts the shared receives that have been taken back. Call at the end of each turn that has polled a connection.
    #[inline]
    pub fn post_receives(&mut self) {
        for group in self.groups.iter_mut().filter(|group| group.state == State::Working) {
            if group.post().is_err() {
                group.state = State::Failed;
            }
        }
    }

    /// Makes the next completion of any queue wake the ring. Poll once more before sleeping.
    pub fn arm(&mut self, ring: &mut impl Ring) {
        for group in self.groups.iter_mut().filter(|group| group.state == State::Working) {
            if !group.armed {
                group.armed = true;
                if V::arm(&group.cq).is_err() {
                    group.state = State::Failed;
                    continue;
                }
            }
            if !group.watched {
                group.watched = true;
                ring.watch(V::cq_descriptor(&group.cq), Watched::Queue(group.id));
            }
        }
    }

    /// Takes the completion of a watch.
    pub fn notified(&mut self, id: QueueId) {
        if let Some(group) = self.group(id) {
            group.armed = false;
            group.watched = false;
            if group.state == State::Working && V::take_notification(&group.cq).is_err() {
                group.state = State::Failed;
            }
        }
    }
}
