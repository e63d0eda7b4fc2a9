//! A host's end of a connection: its receives, its messages and its registered memory. It knows no storage protocol.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;

use tiderace_rdma::{CmId, Remote};
use tiderace_reactor::wide;

use super::{Fault, Rdma, RdmaEvent, status};
use crate::env::{Env, Event};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PeerId(pub(super) usize);

pub(crate) struct Connect {
    /// Who is stepped when something arrives.
    pub host: usize,
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub private_data: Vec<u8>,
    /// RDMA READs that the host can answer at once.
    pub reads: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PeerState {
    Connecting,
    /// To the target's queue pair with this number.
    Connected(u32),
    Closed,
}

/// What the target may do with a host's buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Allows {
    Read,
    Write,
}

struct Exposed {
    address: u64,
    bytes: Vec<u8>,
    allows: Allows,
    written: usize,
    /// By the target.
    revoked: bool,
}

pub(crate) struct Peer {
    pub(super) connect: Connect,
    pub state: PeerState,
    /// Its host has lost power: nothing comes from it, not even a refusal.
    pub silent: bool,
    /// It sends only the first packet of a long message.
    pub stops_mid_message: bool,
    /// The target's id for it, once that has accepted it.
    pub(super) accepted_as: Option<CmId>,
    /// The private data of the target's accept or reject.
    pub reply: Vec<u8>,
    /// The sizes of the posted receives.
    receives: VecDeque<usize>,
    /// Each message with the size of the receive that it used.
    received: VecDeque<(Vec<u8>, usize)>,
    outgoing: VecDeque<Vec<u8>>,
    exposed: BTreeMap<u32, Exposed>,
    last_key: u32,
}

/// The host's calls.
impl Peer {
    pub fn post_receive(&mut self, bytes: usize) {
        self.receives.push_back(bytes);
    }

    /// The oldest message, and the size of the receive that it used.
    pub fn take_message(&mut self) -> Option<(Vec<u8>, usize)> {
        self.received.pop_front()
    }

    pub fn expose(&mut self, env: &mut Env, bytes: Vec<u8>, allows: Allows) -> Remote {
        let address = env.random.below(1 << 54) << 9;
        self.last_key += 1;
        self.exposed.insert(self.last_key, Exposed { address, bytes, allows, written: 0, revoked: false });
        Remote { address, key: self.last_key }
    }

    pub fn placed(&self) -> Vec<Vec<u8>> {
        self.exposed.values().filter(|exposed| exposed.written > 0).map(|exposed| exposed.bytes.clone()).collect()
    }

    /// Takes a buffer back, cut to as many bytes as the target has written.
    pub fn invalidate(&mut self, key: u32) -> Vec<u8> {
        let Exposed { mut bytes, written, .. } = self.exposed.remove(&key).expect("a key is invalidated once");
        bytes.truncate(written);
        bytes
    }
}

/// What the target's requests do here.
impl Peer {
    pub(super) fn new(connect: Connect) -> Self {
        Self {
            connect,
            state: PeerState::Connecting,
            silent: false,
            stops_mid_message: false,
            accepted_as: None,
            reply: Vec::new(),
            receives: VecDeque::new(),
            received: VecDeque::new(),
            outgoing: VecDeque::new(),
            exposed: BTreeMap::new(),
            last_key: 0,
        }
    }

    pub(super) fn set_state(&mut self, env: &mut Env, state: PeerState) {
        if self.state != PeerState::Closed {
            self.state = state;
            env.soon(Event::Host(self.connect.host));
        }
    }

    pub(super) fn revoke(&mut self, key: u32) -> Result<(), Fault> {
        self.answers()?;
        let exposed = self.exposed.get_mut(&key).filter(|exposed| !exposed.revoked);
        let refusal = || Fault::blame(status::REMOTE_ACCESS, format!("remote key {key} cannot be invalidated"));
        exposed.map(|exposed| exposed.revoked = true).ok_or_else(refusal)
    }

    pub(super) fn answers(&self) -> Result<(), Fault> {
        match self.state {
            PeerState::Connected(_) => Ok(()),
            PeerState::Connecting => Err(Fault::blame(status::RETRIES_EXCEEDED, "the target sent before it accepted")),
            PeerState::Closed => Err(Fault { status: status::RETRIES_EXCEEDED, violation: None }),
        }
    }

    pub(super) fn deliver(&mut self, env: &mut Env, message: Vec<u8>) -> Result<(), Fault> {
        self.answers()?;
        let room = self.receives.pop_front();
        let room = room.ok_or_else(|| Fault::blame(status::RECEIVER_NOT_READY, "the host had no receive posted"))?;
        if message.len() > room {
            let violation = format!("{} bytes were sent to a host's receive of {room}", message.len());
            return Err(Fault::blame(status::REMOTE_INVALID_REQUEST, violation));
        }
        self.received.push_back((message, room));
        env.soon(Event::Host(self.connect.host));
        Ok(())
    }

    fn reach(&mut self, remote: Remote, len: usize, access: Allows) -> Result<&mut [u8], Fault> {
        self.answers()?;
        let refuse = |why| Fault::blame(status::REMOTE_ACCESS, format!("remote key {} {why}", remote.key));
        let exposed = self
            .exposed
            .get_mut(&remote.key)
            .filter(|exposed| !exposed.revoked)
            .ok_or_else(|| refuse("is not valid"))?;
        if exposed.allows != access {
            return Err(refuse("is for the other direction"));
        }
        exposed.written += if access == Allows::Write { len } else { 0 };
        let offset = remote.address.checked_sub(exposed.address).and_then(|offset| usize::try_from(offset).ok());
        let part = offset.and_then(|offset| exposed.bytes.get_mut(offset..)?.get_mut(..len));
        part.ok_or_else(|| refuse("does not cover the request"))
    }

    pub(super) fn write(&mut self, to: Remote, bytes: &[u8]) -> Result<(), Fault> {
        self.reach(to, bytes.len(), Allows::Write).map(|part| part.copy_from_slice(bytes))
    }

    pub(super) fn read(&mut self, from: Remote, len: u32) -> Result<Vec<u8>, Fault> {
        self.reach(from, wide(len), Allows::Read).map(|part| part.to_vec())
    }

    /// The queue pair that the oldest message on the wire is for, and its length.
    pub(super) fn peek_outgoing(&self) -> Option<(u32, usize)> {
        let (PeerState::Connected(qp), false) = (self.state, self.silent) else { return None };
        Some((qp, self.outgoing.front()?.len()))
    }

    pub(super) fn take_outgoing(&mut self, env: &mut Env, id: PeerId) -> Vec<u8> {
        if self.outgoing.len() > 1 {
            env.soon(Event::Rdma(RdmaEvent::Arrive(id)));
        }
        self.outgoing.pop_front().unwrap_or_default()
    }
}

impl Rdma {
    pub fn peer(&mut self, id: PeerId) -> &mut Peer {
        &mut self.peers[id.0]
    }

    pub fn send(&mut self, env: &mut Env, id: PeerId, message: Vec<u8>) {
        self.peer(id).outgoing.push_back(message);
        env.soon(Event::Rdma(RdmaEvent::Arrive(id)));
    }
}
