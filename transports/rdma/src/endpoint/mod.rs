//! One connection's queue pair and messages, on the data core that owns it.
//!
//! A protocol reads from [`Inbound`] and writes to [`Outbound`] without calling the card. At the end of its poll
//! [`Endpoint::flush`] posts any receives of its own that it used, then all its sends as one chain.

mod inbound;
mod outbound;
mod overflow;
mod slots;
mod work_id;

use std::sync::Arc;

use tiderace_reactor::{Buffer, Cause, Region, Time};

pub use self::inbound::Inbound;
pub(crate) use self::outbound::{DataPath, PoolKey, SendQueue};
pub use self::outbound::{Outbound, Retired};
pub(crate) use self::slots::Slots;
pub use self::work_id::WorkId;
use crate::{QueueId, Verbs, WorkCompletion};

/// A queue pair that shares its receives has none of its own to be flushed. So one last request is posted once it has
/// been stopped. When that is flushed, the core has also seen the receives that the queue pair had completed, which some
/// drivers would otherwise throw away with it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum DrainMarker {
    /// It has been posted, or is not needed.
    Settled,
    AwaitsStop,
    Due,
}

pub struct Endpoint<V: Verbs> {
    qp: Arc<V::Qp>,
    pub(crate) qp_number: u32,
    pub(crate) group: QueueId,
    id: WorkId,
    marker: DrainMarker,
    pub inbound: Inbound,
    pub outbound: Outbound,
}

/// What is left of a connection until its queue pair has been destroyed.
pub(crate) struct Remains {
    pub _rings: [Region; 2],
    pub _path: DataPath,
    /// Those of requests that never completed.
    pub buffers: Vec<Buffer>,
}

impl<V: Verbs> Endpoint<V> {
    pub(crate) fn new(
        qp: Arc<V::Qp>,
        qp_number: u32,
        group: QueueId,
        id: WorkId,
        inbound: Inbound,
        send_queue: SendQueue,
    ) -> Self {
        let outbound = Outbound::new(id, send_queue);
        Self { qp, qp_number, group, id, marker: DrainMarker::Settled, inbound, outbound }
    }

    /// Its host may send from now on, into a shared receive queue. Gives the connection's slot on its core.
    pub(crate) fn begin_sharing(&mut self) -> u16 {
        self.marker = DrainMarker::AwaitsStop;
        self.id.slot()
    }

    /// Takes a completion that names this endpoint's slot. An error ends the connection.
    #[inline]
    pub(crate) fn complete(&mut self, completion: WorkCompletion, now: Time) -> Result<(), Cause> {
        let id = WorkId(completion.id);
        if id.0 & WorkId::RECEIVE == 0 {
            return if self.outbound.complete(id, now) { completion.result() } else { Ok(()) };
        }
        if id.0 & WorkId::CONNECTION == self.id.0 { self.inbound.complete_own(completion) } else { Ok(()) }
    }

    /// Posts what the protocol has staged. An error ends the connection.
    #[inline]
    pub fn flush(&mut self, now: Time) -> Result<(), Cause> {
        self.inbound.post_own::<V>(&self.qp, WorkId(self.id.0 | WorkId::RECEIVE))?;
        self.outbound.flush::<V>(&self.qp, now)
    }

    /// A worker has put its queue pair in error.
    pub fn note_stopped(&mut self) {
        if self.marker == DrainMarker::AwaitsStop {
            // Software iWARP flushes nothing that is posted now, and throws no receive away.
            self.marker = if self.outbound.can_probe() { DrainMarker::Due } else { DrainMarker::Settled };
        }
    }

    /// Call at each poll of a closing connection.
    pub fn advance_drain(&mut self, now: Time) {
        if self.marker == DrainMarker::Due && self.outbound.is_idle() {
            self.marker = DrainMarker::Settled;
            self.outbound.stage_probe();
            // If this fails, the drain ends at its deadline.
            let _ = self.outbound.flush::<V>(&self.qp, now);
        }
    }

    /// Whether every posted request has come back.
    pub fn is_drained(&self) -> bool {
        self.marker == DrainMarker::Settled && self.outbound.is_idle() && self.inbound.has_none_posted()
    }

    pub(crate) fn dismantle(self) -> Remains {
        let (send_ring, path, buffers) = self.outbound.dismantle();
        Remains { _rings: [self.inbound.dismantle(), send_ring], _path: path, buffers }
    }
}
