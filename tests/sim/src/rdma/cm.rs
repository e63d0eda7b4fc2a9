//! The connection manager, with one event channel.

use std::collections::{BTreeMap, VecDeque};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::RawFd;

use tiderace_rdma::{CmEvent, CmEventKind, CmId, ConnectRequest, QpState, Route};
use tiderace_reactor::Errno;

use super::peer::Peer;
use super::queue_pair::State;
use super::{Connect, PeerId, PeerState, Rdma, RdmaEvent};
use crate::env::{Env, Event};
use crate::network::covers;

/// InfiniBand and RoCE pad a request's private data to this.
const REQUEST_BYTES: usize = 56;
const PORT: u8 = 1;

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
}

pub(super) struct Manager {
    pub ids: BTreeMap<CmId, Id>,
    pub descriptor: RawFd,
    /// Each event with the id that it counts against, oldest first. The first `announced` are in the channel.
    events: VecDeque<(CmId, CmEventKind)>,
    announced: usize,
}

impl Manager {
    pub fn new(env: &mut Env) -> Self {
        Self { ids: BTreeMap::new(), descriptor: env.new_descriptor(), events: VecDeque::new(), announced: 0 }
    }

    /// Like the kernel, takes the lowest free number.
    fn insert(&mut self, entry: Id) -> CmId {
        let id = (0..).map(CmId).find(|id| !self.ids.contains_key(id)).expect("ids are few");
        self.ids.insert(id, entry);
        id
    }

    fn get(&mut self, env: &mut Env, id: CmId) -> Result<&mut Id, Errno> {
        self.ids.get_mut(&id).ok_or_else(|| {
            env.flag(format!("{id:?} was used after it was destroyed"));
            Errno::NOENT
        })
    }

    fn raise(&mut self, env: &mut Env, id: CmId, kind: CmEventKind) {
        self.events.push_back((id, kind));
        self.update(env);
    }

    fn update(&self, env: &mut Env) {
        env.set_readable(self.descriptor, self.announced > 0);
        if self.announced < self.events.len() {
            env.soon(Event::Rdma(RdmaEvent::Announce));
        }
    }

    pub fn announce(&mut self, env: &mut Env) {
        self.announced = self.events.len().min(self.announced + 1);
        self.update(env);
    }

    pub fn next_event(&mut self, env: &mut Env) -> Option<CmEvent> {
        self.announced = self.announced.checked_sub(1)?;
        let (id, kind) = self.events.pop_front()?;
        self.update(env);
        Some(CmEvent { uid: self.ids[&id].uid, kind })
    }

    /// Takes an id's unread events out of the channel.
    fn withdraw(&mut self, env: &mut Env, id: CmId) -> Vec<CmEventKind> {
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
        let clashes = |Id { role, route, .. }: &Id| {
            matches!(role, Role::Bound | Role::Listening)
                && (covers(route.local, address) || covers(address, route.local))
        };
        if address.port() != 0 && self.cm.ids.values().any(clashes) {
            return Err(Errno::ADDRINUSE);
        }
        let (device, peer) = (device.map(|index| (index, PORT)), (Ipv4Addr::UNSPECIFIED, 0).into());
        Ok(self.cm.insert(Id { role: Role::Bound, uid, route: Route { device, local: address, peer } }))
    }

    pub(super) fn listen(&mut self, env: &mut Env, id: CmId) -> Result<(), Errno> {
        let entry = self.cm.get(env, id)?;
        (entry.role == Role::Bound).then(|| entry.role = Role::Listening).ok_or(Errno::INVAL)
    }

    pub(super) fn route(&mut self, env: &mut Env, id: CmId) -> Result<Route, Errno> {
        Ok(self.cm.get(env, id)?.route)
    }

    /// The host behind a request that has not been answered.
    pub(super) fn requester(&mut self, env: &mut Env, id: CmId) -> Result<PeerId, Errno> {
        if let Role::Requested(peer) = self.cm.get(env, id)?.role { Ok(peer) } else { Err(Errno::INVAL) }
    }

    pub(super) fn accept(&mut self, env: &mut Env, id: CmId, accept: Accept) -> Result<(), Errno> {
        let peer = self.requester(env, id)?;
        match self.qps.get(&accept.qp).map(|qp| qp.state) {
            Some(State::Error) => return Err(Errno::INVAL),
            Some(State::In(QpState::ReadyToSend(reads))) if reads == accept.reads => {}
            state => env.flag(format!("accepted with a read depth of {} and a queue pair in {state:?}", accept.reads)),
        }
        let entry = self.cm.get(env, id)?;
        (entry.role, entry.uid) = (Role::Accepted(peer), accept.uid);
        let peer = self.peer(peer);
        let kind =
            if peer.state == PeerState::Closed { CmEventKind::HandshakeFailed } else { CmEventKind::Established };
        peer.reply = accept.private_data.to_vec();
        peer.set_state(env, PeerState::Connected(accept.qp));
        self.cm.raise(env, id, kind);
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

    pub(super) fn destroy_id(&mut self, env: &mut Env, id: CmId) {
        if let Ok(&mut Id { role: Role::Requested(peer) | Role::Accepted(peer), .. }) = self.cm.get(env, id) {
            self.peer(peer).set_state(env, PeerState::Closed);
        }
        self.cm.ids.remove(&id);
        for kind in self.cm.withdraw(env, id) {
            if let CmEventKind::Request(unread) = kind {
                self.destroy_id(env, unread.id);
            }
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Accept<'a> {
    pub uid: u64,
    pub qp: u32,
    pub reads: u8,
    pub private_data: &'a [u8],
}

/// A host's calls.
impl Rdma {
    pub fn connect(&mut self, env: &mut Env, connect: Connect) -> PeerId {
        let (peer, Connect { from, to, reads, .. }) = (PeerId(self.peers.len()), &connect);
        let listens = |(_, entry): &(&CmId, &Id)| entry.role == Role::Listening && covers(entry.route.local, *to);
        let found = self.cm.ids.iter().find(listens).map(|(&id, _)| id).zip(self.device_at(to.ip()));
        if let Some((listener, device)) = found {
            let route = Route { device: Some((device, PORT)), local: *to, peer: *from };
            let id = self.cm.insert(Id { role: Role::Requested(peer), uid: 0, route });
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

    /// The target hears of it, but its queue pair stays as it is.
    pub fn hang_up(&mut self, env: &mut Env, peer: PeerId) {
        let accepted = self.cm.ids.iter().find(|(_, entry)| entry.role == Role::Accepted(peer)).map(|(&id, _)| id);
        if let Some(id) = accepted.filter(|_| self.peer(peer).state != PeerState::Closed) {
            self.cm.raise(env, id, CmEventKind::Disconnected);
        }
        self.peer(peer).set_state(env, PeerState::Closed);
    }
}
