//! RDMA cards, their connection manager, and the hosts' ends of their connections.
//!
//! [`Rdma`] is the state. `objects`, `queue_pair`, `receives` and `cm` are the target's side of it, `peer` is a host's, and
//! `backend` dresses it as the traits that the target is written against. `cards`, `notices` and `injected_faults` are its faults.

mod backend;
mod cards;
mod cm;
mod injected_faults;
mod notices;
mod objects;
mod peer;
mod profile;
mod queue_pair;
mod receives;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::RawFd;

pub(crate) use self::backend::SimVerbs;
use self::cards::Card;
use self::cm::Manager;
use self::injected_faults::{Damage, InjectedFaults};
pub(crate) use self::notices::EventFaults;
use self::notices::Notices;
use self::objects::{Cq, Device, Domain, Registration, ThreadDomain};
use self::peer::Peer;
pub(crate) use self::peer::{Allows, Connect, PeerId, PeerState};
pub use self::profile::{CardSpec, Profile};
use self::queue_pair::QueuePair;
use self::receives::Srq;
use crate::Resources;
use crate::env::Env;

/// Statuses of work completions.
mod status {
    pub const SUCCESS: u32 = 0;
    pub const LOCAL_LENGTH: u32 = 1;
    pub const LOCAL_PROTECTION: u32 = 4;
    pub const FLUSHED: u32 = 5;
    pub const REMOTE_INVALID_REQUEST: u32 = 9;
    pub const REMOTE_ACCESS: u32 = 10;
    pub const RETRIES_EXCEEDED: u32 = 12;
    pub const RECEIVER_NOT_READY: u32 = 13;
}

/// Why a work request failed.
struct Fault {
    status: u32,
    /// What the target did wrong, if it is to blame.
    violation: Option<String>,
}

impl Fault {
    fn blame(status: u32, violation: impl Into<String>) -> Self {
        Self { status, violation: Some(violation.into()) }
    }

    fn report(self, env: &mut Env) -> u32 {
        self.violation.into_iter().for_each(|violation| env.flag(violation));
        self.status
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum RdmaEvent {
    /// This queue pair's oldest waiting request reaches its host.
    Execute(u32),
    /// Its oldest executed request ends, or some of its requests are flushed.
    Acknowledge(u32),
    /// This host's oldest message reaches the target.
    Arrive(PeerId),
    /// The oldest connection event reaches the channel.
    Announce,
    /// An async or hotplug event reaches its descriptor.
    Notify,
    /// This queue pair's delayed completions reach their queue.
    Release(u32),
}

pub(crate) struct Rdma {
    cards: Vec<Card>,
    /// Those that have gone too.
    devices: BTreeMap<u32, Device>,
    notices: Notices,
    pub injected_faults: InjectedFaults,
    pub damage: Damage,
    domains: BTreeMap<u32, Domain>,
    thread_domains: BTreeMap<u32, ThreadDomain>,
    /// By local key.
    registrations: BTreeMap<u32, Registration>,
    cqs: BTreeMap<RawFd, Cq>,
    srqs: BTreeMap<u32, Srq>,
    qps: BTreeMap<u32, QueuePair>,
    /// Where a queue pair holds memory, or once did: each request's address, and the queue pair's number.
    held_at: BTreeSet<(u64, u32)>,
    cm: Manager,
    peers: Vec<Peer>,
    /// Numbers devices, keys and queue pairs, so that one in the place of another is never valid.
    last_number: u32,
}

impl Rdma {
    pub fn new(env: &mut Env) -> Self {
        Self {
            cards: Vec::new(),
            devices: BTreeMap::new(),
            notices: Notices::new(env),
            injected_faults: InjectedFaults::default(),
            damage: Damage::default(),
            domains: BTreeMap::new(),
            registrations: BTreeMap::new(),
            cqs: BTreeMap::new(),
            thread_domains: BTreeMap::new(),
            srqs: BTreeMap::new(),
            qps: BTreeMap::new(),
            held_at: BTreeSet::new(),
            cm: Manager::new(env),
            peers: Vec::new(),
            last_number: 0,
        }
    }

    fn new_number(&mut self) -> u32 {
        self.last_number += 1;
        self.last_number
    }

    pub fn run(&mut self, env: &mut Env, event: RdmaEvent) {
        match event {
            RdmaEvent::Execute(qp) => self.execute(env, qp),
            RdmaEvent::Acknowledge(qp) => self.acknowledge(env, qp),
            RdmaEvent::Arrive(peer) => self.arrive(env, peer),
            RdmaEvent::Announce => self.cm.announce(env),
            RdmaEvent::Notify => self.deliver_notice(env),
            RdmaEvent::Release(qp) => self.release_completions(env, qp),
        }
    }

    pub fn resources(&self) -> Resources {
        Resources {
            open_devices: self.devices.values().map(|device| device.contexts).sum(),
            completion_queues: self.cqs.len(),
            shared_receive_queues: self.srqs.len(),
            queue_pairs: self.qps.len(),
            registrations: self.registrations.len(),
            cm_ids: self.cm.ids.len(),
            ..Resources::default()
        }
    }
}
