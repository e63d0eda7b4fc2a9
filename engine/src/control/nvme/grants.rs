//! How many I/O queues a host is granted, and what it is owed until it has opened them.
//!
//! Linux gives a controller up if one granted queue is refused or times out, and then starts over. So a grant is a promise:
//! its room is kept from other hosts, and its first connections wait for as long as further ones keep coming.

use std::collections::BTreeMap;
use std::time::Duration;

use tiderace_nvmf::rdma::plan_for;
use tiderace_rdma::{Fabric, Verbs};
use tiderace_reactor::Time;

use super::association::Origin;
use super::logins::{capsule_data_bytes, max_entries};
use crate::control::access::{Access, Arrival};
use crate::control::ids::ConnectionId;
use crate::control::placement::Placements;

/// A host gets at most this part of the room that is left, so that grants shrink long before a host finds none.
/// The first host of a single core still gets all 128.
const SHARE_OF_ROOM: usize = 32;
/// Login timers are far longer, and each restart is a message.
const RESTART_TIMERS_EVERY: Duration = Duration::from_secs(1);

struct Promise {
    /// Those that its connections may go to.
    cores: Vec<usize>,
    is_rdma: bool,
    unopened: usize,
    /// Connections that came from its origin since. No request says which controller they are for.
    arrived: Vec<ConnectionId>,
    timers_restarted_at: Time,
    /// When it was made, or a connection last came.
    moved_at: Time,
}

#[derive(Default)]
pub(in crate::control) struct Grants {
    /// By origin and admin queue.
    promises: BTreeMap<(Origin, ConnectionId), Promise>,
}

fn cores_of(access: Access, placements: &Placements) -> Vec<usize> {
    placements.cores_of(access.port(), access.arrival.numa_node())
}

impl Grants {
    /// How many I/O queues the host of this admin queue could be granted now.
    pub fn on_offer<V: Verbs>(
        &self,
        admin: ConnectionId,
        access: Access,
        placements: &Placements,
        spare_sockets: Option<usize>,
        fabric: &Fabric<V>,
        now: Time,
    ) -> u16 {
        let lapses_after = access.catalog.config().runtime.login_timeout;
        let promised = |competes: &dyn Fn(&Promise) -> bool| -> usize {
            let others = self.promises.iter().filter(|((_, other), _)| *other != admin).map(|(_, promise)| promise);
            others.filter(|it| now.since(it.moved_at) < lapses_after && competes(it)).map(|it| it.unopened).sum()
        };
        let cores = cores_of(access, placements);
        let shares_a_core = |promise: &Promise| promise.cores.iter().any(|core| cores.binary_search(core).is_ok());
        let mut room = placements.free_slots(&cores).saturating_sub(promised(&shares_a_core));
        if let Some(link) = &access.arrival.rdma {
            let plan =
                plan_for(max_entries(access), capsule_data_bytes(link.wants_short_messages), link.max_work_requests);
            room = room.min(fabric.room_beside(link.id, &plan).saturating_sub(promised(&|promise| promise.is_rdma)));
        } else if let Some(sockets) = spare_sockets {
            room = room.min(sockets.saturating_sub(promised(&|promise| !promise.is_rdma)));
        }
        u16::try_from(room.div_ceil(SHARE_OF_ROOM)).unwrap_or(u16::MAX).max(1)
    }

    pub fn promise(&mut self, admin: ConnectionId, access: Access, queues: u16, placements: &Placements, now: Time) {
        let promise = Promise {
            cores: cores_of(access, placements),
            is_rdma: access.arrival.rdma.is_some(),
            unopened: queues.into(),
            arrived: Vec::new(),
            timers_restarted_at: now,
            moved_at: now,
        };
        self.promises.insert((Origin::of(access.arrival), admin), promise);
    }

    /// Counts a new connection against a promise to its origin. Gives the earlier ones whose login timers start afresh.
    pub fn note_arrival(&mut self, id: ConnectionId, arrival: &Arrival, now: Time) -> Vec<ConnectionId> {
        let origin = Origin::of(arrival);
        let of_origin = (origin, ConnectionId::MIN)..=(origin, ConnectionId::MAX);
        let mut promises = self.promises.range_mut(of_origin.clone()).map(|(_, promise)| promise);
        let Some(promise) = promises.find(|promise| promise.unopened > 0) else { return Vec::new() };
        promise.unopened -= 1;
        promise.arrived.push(id);
        let mut waiting = Vec::new();
        for (_, promise) in self.promises.range_mut(of_origin.clone()) {
            promise.moved_at = now;
            if now.since(promise.timers_restarted_at) >= RESTART_TIMERS_EVERY {
                promise.timers_restarted_at = now;
                waiting.extend(&promise.arrived);
            }
        }
        if self.promises.range(of_origin.clone()).all(|(_, promise)| promise.unopened == 0) {
            self.promises.extract_if(of_origin, |_, _| true).for_each(drop);
        }
        waiting
    }

    /// For any connection that closes.
    pub fn withdraw(&mut self, admin: ConnectionId, arrival: &Arrival) {
        self.promises.remove(&(Origin::of(arrival), admin));
    }
}
