//! Every connection's way from a listener to a core, and back out.

use std::collections::VecDeque;
use std::net::SocketAddr;

use tiderace_bdev::{SlowCommand, Traffic};
use tiderace_config::text::printable;
use tiderace_rdma::{LinkId, Placement};
use tiderace_reactor::{Cause, Time};

use super::iscsi::IscsiLogin;
use super::nvme::NvmeLogin;
use super::sessions::SessionKey;
use super::srp::SrpLogin;
use super::strangers::Shortage;
use super::{Control, Platform};
use crate::data::{Connection, Deadlines, Link, Notice, Protocol, ToCore};

/// Never used twice.
pub(super) type ConnectionId = u64;

pub(super) struct Arrival {
    pub listener: usize,
    pub port_id: u16,
    pub peer: SocketAddr,
    pub local: SocketAddr,
    /// Who owns the peer's socket, if that is on this machine and open. RDMA cannot tell.
    pub user: Option<u32>,
    /// As for [`tiderace_config::Peer`].
    pub is_local: bool,
    /// With its device's name.
    pub rdma: Option<(LinkId, String)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    /// Has a slot, which its core knows nothing of yet.
    Placed,
    OnCore,
    /// Its core has dropped its commands.
    Draining,
    /// Only its queue pair is left.
    OffCore,
}

/// The half of a protocol that runs on the control core.
pub(super) enum Login {
    Iscsi(Box<IscsiLogin>),
    Srp(SrpLogin),
    Nvme(Box<NvmeLogin>),
}

/// Who a host says that it is, and what it asks for.
#[derive(Clone)]
pub(super) struct Who {
    pub initiator: String,
    /// `None` for discovery.
    pub target: Option<String>,
    /// The owners of the secrets that it has shown.
    pub proven: Vec<String>,
}

fn introduce(who: Option<&Who>) -> String {
    let Some(Who { initiator, target, .. }) = who else { return String::new() };
    format!(" ({} to {})", printable(initiator), printable(target.as_deref().unwrap_or("discovery")))
}

pub(super) struct Record {
    pub arrival: Arrival,
    pub placement: Placement,
    pub stage: Stage,
    pub login: Login,
    /// The other half, until it goes to its core.
    protocol: Option<Box<Protocol>>,
    pub who: Option<Who>,
    /// With the first of the connections that serve its host together.
    pub session: Option<(SessionKey, ConnectionId)>,
    /// Its core has posted its RDMA receives.
    pub can_receive: bool,
    /// Its login has been answered.
    pub active: bool,
    /// Why it is closing, and since when.
    pub ending: Option<(Cause, Time)>,
    /// The slot of the target that has admitted it.
    pub target: Option<u16>,
    /// For protocols other than iSCSI, whose login keeps this.
    pub negotiated: Vec<(&'static str, String)>,
    /// As its core last reported it.
    pub traffic: Traffic,
    /// The last few, each with when it ended and its volume's name.
    pub slow: VecDeque<(Time, String, SlowCommand)>,
    /// Whether it counts towards its core's load.
    loads_core: bool,
}

impl<P: Platform> Control<P> {
    pub(super) fn record(&mut self, id: ConnectionId) -> &mut Record {
        self.connections.get_mut(&id).expect("a connection is forgotten only after its core and link are done with it")
    }

    /// By default, those on the card's NUMA node.
    fn cores_of(&self, port: usize, numa_node: Option<u32>) -> Vec<usize> {
        let near = |core: usize| numa_node.is_none_or(|node| self.cores[core].numa_node == Some(node));
        let any_near = (0..self.cores.len()).any(near);
        let allowed = |&core: &usize| match &self.config.ports[port].cores {
            Some(cores) => cores.contains(&core),
            None => near(core) || !any_near,
        };
        (0..self.cores.len()).filter(allowed).collect()
    }

    /// Gives a connection its core. `begin` is told its id and slot, and makes its protocol's two halves.
    pub(super) fn place(
        &mut self,
        arrival: Arrival,
        numa_node: Option<u32>,
        begin: impl FnOnce(&Self, ConnectionId, u16, &Arrival) -> Result<(Login, Protocol), Cause>,
    ) -> Result<(ConnectionId, Placement), Cause> {
        if self.shutdown.is_some() {
            return Err(Cause::Shutdown);
        }
        let port = self.listeners.entries[arrival.listener].port;
        let cores = self.cores_of(port, numa_node);
        self.keep_room(&arrival, cores.len())?;
        let with_room = cores.iter().copied().filter(|&core| self.cores[core].has_room());
        let Some(core) = with_room.min_by_key(|&core| self.cores[core].load) else {
            self.relieve(Shortage::Slots(port), |other| cores.contains(&other.placement.core));
            return Err(Cause::Refused(
                "each of the port's cores has 4096 connections; give it more cores, or its hosts fewer queues",
            ));
        };
        self.last_id += 1;
        let id = self.last_id;
        let placement = Placement { core, slot: self.cores[core].occupy(id) };
        let (login, protocol) =
            begin(self, id, placement.slot, &arrival).inspect_err(|_| self.cores[core].vacate(placement.slot))?;
        self.cores[core].load += 1;
        self.nvme_host_arrived(arrival.listener, arrival.peer.ip());
        let record = Record {
            arrival,
            placement,
            stage: Stage::Placed,
            login,
            protocol: Some(Box::new(protocol)),
            who: None,
            session: None,
            can_receive: false,
            active: false,
            ending: None,
            target: None,
            negotiated: Vec::new(),
            traffic: Traffic::default(),
            slow: VecDeque::new(),
            loads_core: true,
        };
        self.strangers.insert(id, record.arrival.peer.ip(), self.now);
        self.connections.insert(id, record);
        Ok((id, placement))
    }

    /// Hands a placed connection to its core.
    pub(super) fn attach(&mut self, id: ConnectionId, link: Link<P::Verbs>) {
        let deadlines = Deadlines::of(&self.config.runtime);
        let record = self.record(id);
        record.stage = Stage::OnCore;
        let (Placement { core, slot }, ending) = (record.placement, record.ending);
        let protocol = record.protocol.take().expect("a connection is attached once");
        self.cores[core].send(ToCore::Attach(slot, Connection::new(*protocol, link, deadlines)));
        if let Some((cause, _)) = ending {
            self.cores[core].send(ToCore::Close(slot, cause));
        }
    }

    /// Sends a message about a connection to its core, if that is still serving it.
    fn tell(&mut self, id: ConnectionId, message: impl FnOnce(u16) -> ToCore<P::Verbs>) {
        if let Some(record) = self.connections.get(&id).filter(|record| record.stage == Stage::OnCore) {
            self.cores[record.placement.core].send(message(record.placement.slot));
        }
    }

    pub(super) fn notify(&mut self, id: ConnectionId, notice: Notice) {
        self.tell(id, |slot| ToCore::Notify(slot, notice));
    }

    fn link_of(&mut self, id: ConnectionId) -> Option<LinkId> {
        self.record(id).arrival.rdma.as_ref().map(|(link, _)| *link)
    }

    /// Stops counting a connection that will carry no more I/O.
    pub(super) fn unload(&mut self, id: ConnectionId) {
        let record = self.record(id);
        let (core, counted) = (record.placement.core, std::mem::take(&mut record.loads_core));
        self.cores[core].load -= usize::from(counted);
    }

    /// Ends a connection from the control core's side. The first cause counts.
    pub(super) fn close(&mut self, id: ConnectionId, cause: Cause) {
        let now = self.now;
        if self.record(id).ending.is_none() {
            self.record(id).ending = Some((cause, now));
            self.strangers.end(id, &self.connections[&id].arrival, now);
            self.unload(id);
            self.tell(id, |slot| ToCore::Close(slot, cause));
            self.link_of(id).into_iter().for_each(|link| self.fabric.close(link, cause));
        }
    }

    /// Says whether there is such a connection.
    pub fn drop_connection(&mut self, id: u64, now: Time) -> bool {
        self.now = now;
        self.connections.contains_key(&id).then(|| self.close(id, Cause::Dropped)).is_some()
    }

    pub(super) fn closing(&mut self, id: ConnectionId, cause: Cause) {
        let link = self.link_of(id);
        let cause = link.map_or(cause, |link| self.fabric.explain(link, cause));
        link.into_iter().for_each(|link| self.fabric.quiesced(link, cause));
        let cause = self.explain_unfinished_login(id, cause);
        self.unload(id);
        let now = self.now;
        let record = self.record(id);
        // The core knows best why: the host's disconnect may follow its logout, or our own failure.
        (record.stage, record.ending) = (Stage::Draining, Some((cause, record.ending.map_or(now, |(_, since)| since))));
        self.strangers.end(id, &self.connections[&id].arrival, now);
        self.log_end(id);
        self.close_family(id, cause);
        self.part_with_host(id);
        self.leave_controller(id, cause);
        self.leave_policies(id);
    }

    pub(super) fn closed(&mut self, id: ConnectionId, link: Link<P::Verbs>) {
        let record = self.record(id);
        record.stage = Stage::OffCore;
        let placement = record.placement;
        self.cores[placement.core].vacate(placement.slot);
        self.cleared(id, u64::MAX);
        match (self.link_of(id), link) {
            (Some(link), Link::Rdma(endpoint)) => self.fabric.returned(link, *endpoint),
            _ => self.forget(id),
        }
    }

    pub(super) fn forget(&mut self, id: ConnectionId) {
        let Record { stage, placement, .. } = *self.record(id);
        if stage == Stage::Placed {
            self.unload(id);
            self.log_end(id);
            self.cores[placement.core].vacate(placement.slot);
        }
        self.part_with_host(id);
        self.leave_session(id);
        self.strangers.remove(id);
        self.connections.remove(&id);
    }

    pub(super) fn describe(&self, id: ConnectionId) -> String {
        let Some(Record { arrival, who, .. }) = self.connections.get(&id) else { return format!("connection {id}") };
        let device = arrival.rdma.as_ref().map(|(_, device)| format!(" on {device}")).unwrap_or_default();
        let listener = self.listeners.entries[arrival.listener].listener;
        format!("connection {id} from {}{} at {listener}{device}", arrival.peer, introduce(who.as_ref()))
    }

    fn log_end(&mut self, id: ConnectionId) {
        let Some((cause, _)) = self.record(id).ending else { return };
        let Record { arrival, who, .. } = &self.connections[&id];
        let advice = match cause {
            Cause::Denied(denial) => who.as_ref().map(|who| self.advice(arrival, who, denial)),
            _ => None,
        };
        let advice = advice.map(|advice| format!("; {advice}")).unwrap_or_default();
        self.journal.closed(cause, format!("{} closed: {cause}{advice}", self.describe(id)), self.now);
    }

    /// For a connection that never got a place.
    pub(super) fn refused(&mut self, listener: usize, peer: Option<SocketAddr>, who: Option<&Who>, cause: Cause) {
        let from = peer.map(|peer| format!(" from {peer}{}", introduce(who))).unwrap_or_default();
        let advice = match (cause, peer, who) {
            (Cause::Denied(denial), Some(peer), Some(who)) => {
                let local = self.listeners.entries[listener].listener.address;
                format!("; {}", self.advice(&self.arrival(listener, peer, local), who, denial))
            }
            _ => String::new(),
        };
        let listener = self.listeners.entries[listener].listener;
        let line = format!("a connection{from} at {listener} was not accepted: {cause}{advice}");
        self.journal.closed(cause, line, self.now);
    }
}
