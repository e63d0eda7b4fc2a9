//! The TLS handshakes of connections that have a slot, and have not reached their cores.
//!
//! The control core receives each record, and a worker acts on it. So a host that stalls takes no thread, and one that
//! makes us calculate delays only other handshakes. They count among the unauthenticated, whose limit is theirs.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use tiderace_config::{Config, Peer, Runtime};
use tiderace_handover as handover;
use tiderace_reactor::{Cause, Denial, Errno, Handle, Time};
use tiderace_tcp::{Network, judge_errno};
use tiderace_tls::{Established, Failure, Handshake, Identity, Records, Secrets, Suite};

use super::access::Initiator;
use super::ids::ConnectionId;

/// Enough that a lane's thread always has the next. All others wait here, where closing takes them out.
const STEPS_IN_A_LANE: usize = 8;

/// What a handshake has proven.
#[derive(Clone)]
pub(super) struct TlsPeer {
    /// The NQNs of its key's identity.
    pub host: String,
    pub subsystem: String,
    /// The hosts of the config that have that key.
    pub owners: Vec<String>,
    pub suite: Suite,
}

impl TlsPeer {
    pub fn save(&self, records: Option<&Records>) -> handover::Tls {
        let Self { host, subsystem, owners, suite } = self.clone();
        handover::Tls { host, subsystem, owners, cipher: suite.name().into(), records: records.map(Records::save) }
    }

    pub fn restore(saved: &handover::Tls) -> Result<Self, &'static str> {
        let suite = Suite::named(&saved.cipher).ok_or("this program does not know its cipher")?;
        Ok(Self { host: saved.host.clone(), subsystem: saved.subsystem.clone(), owners: saved.owners.clone(), suite })
    }
}

pub(super) struct Secured {
    pub socket: Handle,
    pub peer: TlsPeer,
    /// `None` if the kernel makes them.
    pub records: Option<Records>,
}

pub(super) struct Refusal {
    pub cause: Cause,
    /// Who it has claimed to be.
    pub initiator: Option<Initiator>,
}

impl From<Cause> for Refusal {
    fn from(cause: Cause) -> Self {
        Self { cause, initiator: None }
    }
}

impl From<Errno> for Refusal {
    fn from(errno: Errno) -> Self {
        judge_errno(errno).err().unwrap_or(Cause::Socket(errno)).into()
    }
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        let denied = |denial, identity: Identity| Self {
            cause: Cause::Denied(denial),
            initiator: Some(Initiator::of_nvme(&identity.host, &identity.subsystem)),
        };
        match failure {
            Failure::NotTls => {
                Cause::Refused("this listener takes only TLS; connect with --tls, and with tlshd running").into()
            }
            Failure::TooLong => Cause::TlsHandshake("it is too long").into(),
            Failure::NoIdentity => Cause::TlsHandshake("the host offers no key with an NVMe identity").into(),
            Failure::NoKey(identity) => denied(Denial::NoTlsKey, identity),
            Failure::WrongKey(identity) => denied(Denial::WrongTlsKey, identity),
            Failure::Other(reason) => Cause::TlsHandshake(reason).into(),
        }
    }
}

pub(super) struct Pending {
    socket: Handle,
    handshake: Handshake,
}

type InstallTls = fn(&Handle, Secrets) -> Result<Option<Secrets>, Errno>;

/// What a worker needs to know of the connection.
pub(super) struct Circumstances {
    pub config: Arc<Config>,
    pub origin: Peer,
    /// [`Network::install_tls`], unless the port is to do without.
    pub install: Option<InstallTls>,
}

/// What a worker has made of one record.
pub struct HandshakeStep {
    id: ConnectionId,
    pending: Pending,
    outcome: Result<Option<(TlsPeer, Option<Records>)>, Refusal>,
}

impl Pending {
    /// For a worker.
    pub fn step(mut self, id: ConnectionId, given: &Circumstances) -> Box<HandshakeStep> {
        let outcome = self.advance(given);
        Box::new(HandshakeStep { id, pending: self, outcome })
    }

    fn advance(&mut self, given: &Circumstances) -> Result<Option<(TlsPeer, Option<Records>)>, Refusal> {
        let keys_of = |name: &str| given.config.tls_keys(name, given.origin);
        let established =
            self.handshake.advance(|name| keys_of(name).into_iter().map(|(_, key)| key.clone()).collect())?;
        let Some(Established { identity, key, secrets }) = established else { return Ok(None) };
        // The config may have changed since the ClientHello.
        let owners = keys_of(&identity.host).into_iter().filter(|(_, its_key)| **its_key == key);
        let owners = Vec::from_iter(owners.map(|(owner, _)| owner.clone()));
        if owners.is_empty() {
            return Err(Failure::WrongKey(identity).into());
        }
        let secrets = match given.install {
            Some(install) => install(&self.socket, secrets)?,
            None => Some(secrets),
        };
        let records = secrets.map(Records::new).transpose().map_err(Cause::TlsHandshake)?;
        let Identity { host, subsystem, suite, .. } = identity;
        Ok(Some((TlsPeer { host, subsystem, owners, suite }, records)))
    }
}

/// Each handshake is watched, ready, with a worker, or done with its step.
#[derive(Default)]
pub(super) struct Handshakes {
    /// Each with the cause that it would be closed for.
    deadlines: BTreeMap<ConnectionId, (Time, Cause)>,
    watched: BTreeMap<ConnectionId, Pending>,
    /// With a whole record.
    ready: BTreeMap<ConnectionId, Pending>,
    steps_with_workers: usize,
    done: VecDeque<HandshakeStep>,
    ended: VecDeque<(ConnectionId, Result<Secured, Refusal>)>,
}

impl Handshakes {
    pub fn begin(
        &mut self,
        id: ConnectionId,
        socket: Handle,
        runtime: &Runtime,
        network: &mut impl Network,
        now: Time,
    ) {
        // Nothing else would notice that the host's machine has gone.
        let deadline = if runtime.silence_limit() < runtime.login_timeout {
            (now + runtime.silence_limit(), Cause::PeerSilent)
        } else {
            (now + runtime.login_timeout, Cause::LoginTimeout)
        };
        self.deadlines.insert(id, deadline);
        self.receive(id, Pending { socket, handshake: Handshake::server() }, network);
    }

    /// Closes its socket, at once or when its worker is done.
    pub fn remove(&mut self, id: ConnectionId) {
        self.deadlines.remove(&id);
        self.watched.remove(&id);
        self.ready.remove(&id);
    }

    /// Reads the sockets, and sends what the workers have made.
    pub fn poll(&mut self, network: &mut impl Network, now: Time) {
        // Ids rise with time, so the first has the first deadline.
        while let Some((&id, &(deadline, cause))) = self.deadlines.first_key_value()
            && deadline <= now
        {
            self.end(id, Err(cause.into()));
        }
        if !self.watched.is_empty() {
            for id in network.take_ready() {
                if let Some(pending) = self.watched.remove(&id) {
                    network.unwatch(&pending.socket);
                    self.receive(id, pending, network);
                }
            }
        }
        while let Some(HandshakeStep { id, mut pending, outcome }) = self.done.pop_front() {
            if !self.deadlines.contains_key(&id) {
                continue;
            }
            let output = pending.handshake.take_output();
            let sent = if output.is_empty() { Ok(()) } else { network.send_all(&pending.socket, &output) };
            match (outcome, sent) {
                (Err(refusal), _) => self.end(id, Err(refusal)),
                (_, Err(errno)) => self.end(id, Err(errno.into())),
                (Ok(Some((peer, records))), _) => self.end(id, Ok(Secured { socket: pending.socket, peer, records })),
                (Ok(None), _) => self.receive(id, pending, network),
            }
        }
    }

    fn receive(&mut self, id: ConnectionId, mut pending: Pending, network: &mut impl Network) {
        let mut buffer = [0; 4096];
        let refusal = loop {
            let wanted = pending.handshake.wanted().min(buffer.len());
            if wanted == 0 {
                self.ready.insert(id, pending);
                return;
            }
            match network.receive(&pending.socket, &mut buffer[..wanted]) {
                Ok(0) => break Cause::PeerClosed.into(),
                Ok(len) => {
                    if let Err(failure) = pending.handshake.receive(&buffer[..len]) {
                        break failure.into();
                    }
                }
                Err(Errno::AGAIN | Errno::INTR) => {
                    if let Err(errno) = network.watch(&pending.socket, id) {
                        break errno.into();
                    }
                    self.watched.insert(id, pending);
                    return;
                }
                Err(errno) => break errno.into(),
            }
        };
        self.end(id, Err(refusal));
    }

    fn end(&mut self, id: ConnectionId, outcome: Result<Secured, Refusal>) {
        self.remove(id);
        self.ended.push_back((id, outcome));
    }

    pub fn next_ended(&mut self) -> Option<(ConnectionId, Result<Secured, Refusal>)> {
        self.ended.pop_front()
    }

    /// The oldest that waits for a worker, unless so many lanes are busy. [`Self::step_done`] must follow.
    pub fn next_ready(&mut self, lanes: usize) -> Option<(ConnectionId, Pending)> {
        if self.steps_with_workers >= lanes * STEPS_IN_A_LANE {
            return None;
        }
        self.ready.pop_first().inspect(|_| self.steps_with_workers += 1)
    }

    pub fn step_done(&mut self, step: HandshakeStep) {
        self.steps_with_workers -= 1;
        self.done.push_back(step);
    }

    pub fn next_deadline(&self) -> Time {
        self.deadlines.first_key_value().map_or(Time::NEVER, |(_, &(deadline, _))| deadline)
    }
}
