//! The connection manager, with one event channel.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::RawFd;

use tiderace_rdma::{Acceptance, AsyncEvent, CmEvent, CmEventKind, CmId, ConnectRequest, QpState, Route};
use tiderace_reactor::{Errno, narrow};

use super::notices::Notice;
use super::peer::Peer;
use super::queue_pair::State;
use super::{Connect, PeerId, PeerState, Rdma, RdmaEvent};
use crate::env::{Env, Event};
use crate::network::covers;

/// InfiniBand and RoCE pad a request's private data to this.
const REQUEST_BYTES: usize = 56;
pub(super) const PORT: u8 = 1;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Bound,
    Listening,
    Requested(PeerId),
    Accepted(PeerId),
}

pub(super) struct Id {
    role: Role,
    uid: u64,
    route: Route,
    /// Its device has been removed, so it can only be destroyed.
    dead: bool,
}

pub(super) struct Manager {
    pub ids: BTreeMap<CmId, Id>,
    /// Numbers that have been used, and are free again.
    freed: BTreeSet<CmId>,
    listening: BTreeSet<CmId>,
    /// How many of the events count against each id.
    unread: BTreeMap<CmId, usize>,
    pub descriptor: RawFd,
    /// Each event with the id that it counts against, oldest first. The first `announced` are in the channel.
    events: VecDeque<(CmId, CmEventKind)>,
    announced: usize,
}

impl Manager {
    pub fn new(env: &mut Env) -> Self {
        Self {
            ids: BTreeMap::new(),
            freed: BTreeSet::new(),
            listening: BTreeSet::new(),
            unread: BTreeMap::new(),
            descriptor: env.new_descriptor(),
            events: VecDeque::new(),
            announced: 0,
        }
    }

    /// Like the kernel, takes the lowest free number.
    fn insert(&mut self, entry: Id) -> CmId {
        let id = self.freed.pop_first().unwrap_or(CmId(narrow(self.ids.len())));
        self.ids.insert(id, entry);
        id
    }

    fn get(&mut self, env: &mut Env, id: CmId) -> Result<&mut Id, Errno> {
        let entry = self.ids.get_mut(&id).ok_or_else(|| {
            env.flag(format!("{id:?} was used after it was destroyed"));
            Errno::NOENT
        })?;
        if entry.dead { Err(Errno::INVAL) } else { Ok(entry) }
    }

    fn raise(&mut self, env: &mut Env, id: CmId, kind: CmEventKind) {
        if matches!(kind, CmEventKind::Request(_)) || !env.event_faults.loses(env, "CM") {
            self.events.push_back((id, kind));
            *self.unread.entry(id).or_default() += 1;
            self.update(env);
        }
    }

    fn update(&self, env: &mut Env) {
        env.set_readable(self.descriptor, self.announced > 0);
        if self.announced < self.events.len() {
            env.soon(Event::Rdma(RdmaEvent::Announce));
        }
    }

    pub fn announce(&mut self, env: &mut Env) {
        let chosen = self.announced + env.event_faults.choose(env, self.events.len() - self.announced);
        if chosen < self.events.len() {
            (self.announced..chosen).rev().for_each(|position| self.events.swap(position, position + 1));
            self.announced += 1;
        }
        self.update(env);
    }

    pub fn next_event(&mut self, env: &mut Env) -> Option<CmEvent> {
        self.announced = self.announced.checked_sub(1)?;
        let (id, kind) = self.events.pop_front()?;
        self.unread.entry(id).and_modify(|unread| *unread -= 1);
        self.update(env);
        Some(CmEvent { uid: self.ids[&id].uid, kind })
    }

    /// Takes an id's unread events out of the channel.
    fn withdraw(&mut self, env: &mut Env, id: CmId) -> Vec<CmEventKind> {
        if self.unread.remove(&id).unwrap_or(0) == 0 {
            return Vec::new();
        }
        self.announced -= self.events.iter().take(self.announced).filter(|(other, _)| *other == id).count();
        let (withdrawn, kept): (VecDeque<_>, _) = self.events.drain(..).partition(|(other, _)| *other == id);
        self.events = kept;
        self.update(env);
        withdrawn.into_iter().map(|(_, kind)| kind).collect()
    }
}

/// The target's calls.
impl Rdma {
    pub(super) fn bind(&mut self, address: SocketAddr, uid: u64) -> Result<CmId, Errno> {
        let device = self.device_at(address.ip());
        if device.is_none() && !address.ip().is_unspecified() {
            return Err(Errno::NODEV);
        }
        let clashes = |Id { role, route, dead, .. }: &Id| {
            !dead
                && matches!(role, Role::Bound | Role::Listening)
                && (covers(route.local, address) || covers(address, route.local))
        };
        if address.port() != 0 && self.cm.ids.values().any(clashes) {
            return Err(Errno::ADDRINUSE);
        }
        let (device, peer) = (device.map(|index| (index, PORT)), (Ipv4Addr::UNSPECIFIED, 0).into());
        Ok(self.cm.insert(Id { role: Role::Bound, dead: false, uid, route: Route { device, local: address, peer } }))
    }

    pub(super) fn listen(&mut self, env: &mut Env, id: CmId) -> Result<(), Errno> {
        let entry = self.cm.get(env, id)?;
        (entry.role == Role::Bound).then(|| entry.role = Role::Listening).ok_or(Errno::INVAL)?;
        self.cm.listening.insert(id);
        Ok(())
    }

    pub(super) fn route(&mut self, env: &mut Env, id: CmId) -> Result<Route, Errno> {
        Ok(self.cm.get(env, id)?.route)
    }

    /// The host behind a request that has not been answered.
    pub(super) fn requester(&mut self, env: &mut Env, id: CmId) -> Result<PeerId, Errno> {
        if let Role::Requested(peer) = self.cm.get(env, id)?.role { Ok(peer) } else { Err(Errno::INVAL) }
    }

    pub(super) fn accept(&mut self, env: &mut Env, id: CmId, accept: Acceptance) -> Result<(), Errno> {
        let peer = self.requester(env, id)?;
        match self.qps.get(&accept.qp_number).map(|qp| qp.state) {
            Some(State::Error) => return Err(Errno::INVAL),
            Some(State::In(QpState::ReadyToSend(reads))) if reads == accept.reads => {}
            state => env.flag(format!("accepted with a read depth of {} and a queue pair in {state:?}", accept.reads)),
        }
        if self.qps[&accept.qp_number].srq.is_some() != accept.shares_receives {
            env.flag("the accept tells the host wrongly whether receives are shared");
        }
        let entry = self.cm.get(env, id)?;
        (entry.role, entry.uid) = (Role::Accepted(peer), accept.uid);
        let peer = self.peer(peer);
        let kind =
            if peer.state == PeerState::Closed { CmEventKind::HandshakeFailed } else { CmEventKind::Established };
        peer.accepted_as = Some(id);
        peer.reply = accept.private_data.to_vec();
        peer.set_state(env, PeerState::Connected(accept.qp_number));
        let (silent, device) = (peer.silent, self.qps[&accept.qp_number].device);
        if matches!(kind, CmEventKind::Established)
            && self.profile(device).reports_early_data()
            && env.random.percent(10)
        {
            self.notify(env, Notice::Async(device, AsyncEvent::CommEstablished(accept.qp_number)));
        } else if !silent {
            self.cm.raise(env, id, kind);
        }
        Ok(())
    }

    pub(super) fn reject(&mut self, env: &mut Env, id: CmId, private_data: &[u8]) -> Result<(), Errno> {
        let peer = self.requester(env, id)?;
        self.peer(peer).reply = private_data.to_vec();
        self.peer(peer).set_state(env, PeerState::Closed);
        Ok(())
    }

    pub(super) fn disconnect(&mut self, env: &mut Env, id: CmId) -> Result<(), Errno> {
        let Role::Accepted(peer) = self.cm.get(env, id)?.role else { return Err(Errno::INVAL) };
        self.hang_up(env, peer);
        Ok(())
    }

    /// A device has gone, or its address has. Either ends its connections. A request that is not accepted hears nothing.
    pub(super) fn tell_ids(&mut self, env: &mut Env, device: u32, kind: &CmEventKind) {
        let on_device = self.cm.ids.iter_mut().filter(|(_, entry)| entry.route.device == Some((device, PORT)));
        let mark = |(&id, entry): (&CmId, &mut Id)| {
            entry.dead |= matches!(kind, CmEventKind::DeviceRemoved);
            (id, entry.role)
        };
        for (id, role) in on_device.map(mark).collect::<Vec<_>>() {
            if let Role::Requested(peer) | Role::Accepted(peer) = role {
                self.peer(peer).set_state(env, PeerState::Closed);
            }
            if !matches!(role, Role::Requested(_)) {
                self.cm.raise(env, id, kind.clone());
            }
        }
    }

    pub(super) fn destroy_id(&mut self, env: &mut Env, id: CmId) {
        self.cm.freed.insert(id);
        self.cm.listening.remove(&id);
        match self.cm.ids.remove(&id).map(|entry| entry.role) {
            Some(Role::Requested(peer) | Role::Accepted(peer)) => self.peer(peer).set_state(env, PeerState::Closed),
            Some(Role::Bound | Role::Listening) => {}
            None => env.flag(format!("{id:?} was destroyed twice")),
        }
        for kind in self.cm.withdraw(env, id) {
            if let CmEventKind::Request(unread) = kind {
                self.destroy_id(env, unread.id);
            }
        }
    }
}

/// A host's calls.
impl Rdma {
    pub fn connect(&mut self, env: &mut Env, connect: Connect) -> PeerId {
        let (peer, Connect { from, to, reads, .. }) = (PeerId(self.peers.len()), &connect);
        let device = self.device_at(to.ip()).filter(|&index| self.port_is_up(index) && !self.devices[&index].is_dead());
        let listens = |id: &CmId| {
            let route = self.cm.ids[id].route;
            covers(route.local, *to) && route.device.is_none_or(|(index, _)| Some(index) == device)
        };
        let found = self.cm.listening.iter().copied().find(listens).zip(device);
        if let Some((listener, device)) = found
            && !env.event_faults.loses(env, "CM")
        {
            let route = Route { device: Some((device, PORT)), local: *to, peer: *from };
            let id = self.cm.insert(Id { role: Role::Requested(peer), dead: false, uid: 0, route });
            let mut private_data = connect.private_data.clone();
            if !self.info(device).iwarp {
                private_data.resize(REQUEST_BYTES, 0);
            }
            self.cm.raise(env, listener, CmEventKind::Request(ConnectRequest { id, private_data, reads: *reads }));
        }
        self.peers.push(Peer::new(connect));
        if found.is_none() {
            self.peer(peer).set_state(env, PeerState::Closed);
        }
        peer
    }

    /// The target hears of it. Its queue pair stays as it is, except on iWARP.
    pub fn hang_up(&mut self, env: &mut Env, peer: PeerId) {
        let accepted = self.peer(peer).accepted_as;
        let accepted =
            accepted.filter(|id| self.cm.ids.get(id).is_some_and(|entry| entry.role == Role::Accepted(peer)));
        if let Some(id) = accepted.filter(|_| self.peer(peer).state != PeerState::Closed && !self.peer(peer).silent) {
            self.cm.raise(env, id, CmEventKind::Disconnected);
            if let PeerState::Connected(number) = self.peer(peer).state
                && self.qps.get(&number).is_some_and(|qp| self.info(qp.device).iwarp)
            {
                self.stop_qp(env, number);
            }
        }
        self.peer(peer).set_state(env, PeerState::Closed);
    }
}
