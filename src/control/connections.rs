//! Every connection's way from a listener to a core, and back out.

use std::net::SocketAddr;
use std::time::Duration;

use tiderace_iscsi::{Login, Portal, Reply, Session, Settings, Transport};
use tiderace_rdma::{LinkId, Placement};
use tiderace_reactor::{Cause, Time};

use super::{Control, Platform};
use crate::config::Runtime;
use crate::data::{Connection, Deadlines, Link, TICK, ToCore};
use crate::text::printable;

/// Never used twice.
pub(super) type ConnectionId = u64;

pub(super) struct Arrival {
    pub listener: usize,
    pub peer: SocketAddr,
    pub local: SocketAddr,
    pub window: u16,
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

pub(super) struct Record {
    pub arrival: Arrival,
    pub placement: Placement,
    pub stage: Stage,
    pub login: Login,
    /// The end of its login, while the session that it replaces is still closing.
    pub held_reply: Option<Reply>,
    /// Why it is closing, and since when.
    pub ending: Option<(Cause, Time)>,
    /// Whether it counts towards its core's load.
    loads_core: bool,
}

/// How long a peer may be silent, so that closing and draining still end within `peer_timeout`.
fn silence_limit(runtime: &Runtime) -> Duration {
    let (limit, closing) = (runtime.peer_timeout, runtime.drain_timeout + 2 * TICK);
    limit.saturating_sub(closing).clamp(limit / 2, limit * 4 / 5)
}

impl<P: Platform> Control<P> {
    pub(super) fn record(&mut self, id: ConnectionId) -> &mut Record {
        self.connections.get_mut(&id).expect("a connection is forgotten only after its core and link are done with it")
    }

    /// The port's core with the fewest connections. By default those are the cores on the card's NUMA node.
    fn choose_core(&self, port: usize, numa_node: Option<u32>) -> Option<usize> {
        let near = |core: usize| numa_node.is_none_or(|node| self.cores[core].numa_node == Some(node));
        let any_near = (0..self.cores.len()).any(near);
        let allowed = |&core: &usize| match &self.config.ports[port].cores {
            Some(cores) => cores.contains(&core),
            None => near(core) || !any_near,
        };
        (0..self.cores.len())
            .filter(allowed)
            .filter(|&core| self.cores[core].has_room())
            .min_by_key(|&core| self.cores[core].load)
    }

    pub(super) fn place(
        &mut self,
        arrival: Arrival,
        numa_node: Option<u32>,
    ) -> Result<(ConnectionId, Placement), Cause> {
        if self.shutdown.is_some() {
            return Err(Cause::Shutdown);
        }
        let port = self.listeners.entries[arrival.listener].port;
        let core =
            self.choose_core(port, numa_node).ok_or(Cause::Refused("each of the port's cores has 4096 connections"))?;
        self.last_id += 1;
        let (id, transport) = (self.last_id, if arrival.rdma.is_some() { Transport::Iser } else { Transport::Tcp });
        let placement = Placement { core, slot: self.cores[core].occupy(id) };
        self.cores[core].load += 1;
        // A handle only has to tell apart one host's sessions with one target.
        let handle = u16::try_from(id % u64::from(u16::MAX)).unwrap_or(0) + 1;
        let login = Login::new(Portal { transport, group: self.port_ids[port], window: arrival.window }, handle);
        let record = Record {
            arrival,
            placement,
            stage: Stage::Placed,
            login,
            held_reply: None,
            ending: None,
            loads_core: true,
        };
        self.connections.insert(id, record);
        Ok((id, placement))
    }

    /// Hands a placed connection to its core.
    pub(super) fn attach(&mut self, id: ConnectionId, link: Link<P::Verbs>) {
        let (now, runtime) = (self.now, &self.config.runtime);
        let (login_timeout, silence_limit) = (runtime.login_timeout, silence_limit(runtime));
        let deadlines = Deadlines { stall: silence_limit, drain: runtime.drain_timeout };
        let record = self.record(id);
        record.stage = Stage::OnCore;
        let (Placement { core, slot }, window, ending) = (record.placement, record.arrival.window, record.ending);
        let session = Session::new(Settings { slot, window, login_timeout, silence_limit }, now);
        self.cores[core].send(ToCore::Attach(slot, Connection::new(session, link, deadlines)));
        if let Some((cause, _)) = ending {
            self.cores[core].send(ToCore::Close(slot, cause));
        }
    }

    /// Sends a message about a connection to its core, if that is still serving it.
    pub(super) fn tell(&mut self, id: ConnectionId, message: impl FnOnce(u16) -> ToCore<P::Verbs>) {
        if let Some(record) = self.connections.get(&id).filter(|record| record.stage == Stage::OnCore) {
            self.cores[record.placement.core].send(message(record.placement.slot));
        }
    }

    fn link_of(&mut self, id: ConnectionId) -> Option<LinkId> {
        self.record(id).arrival.rdma.as_ref().map(|(link, _)| *link)
    }

    pub(super) fn attached(&mut self, id: ConnectionId) {
        self.link_of(id).into_iter().for_each(|link| self.fabric.attached(link));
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
            self.unload(id);
            self.tell(id, |slot| ToCore::Close(slot, cause));
            self.link_of(id).into_iter().for_each(|link| self.fabric.close(link, cause));
        }
    }

    pub(super) fn closing(&mut self, id: ConnectionId, cause: Cause) {
        let link = self.link_of(id);
        let cause = link.map_or(cause, |link| self.fabric.explain(link, cause));
        link.into_iter().for_each(|link| self.fabric.quiesced(link, cause));
        self.unload(id);
        let now = self.now;
        let record = self.record(id);
        // The core knows best why: the host's disconnect may follow its logout, or our own failure.
        (record.stage, record.ending) = (Stage::Draining, Some((cause, record.ending.map_or(now, |(_, since)| since))));
        self.log_end(id);
    }

    pub(super) fn closed(&mut self, id: ConnectionId, link: Link<P::Verbs>) {
        let record = self.record(id);
        record.stage = Stage::OffCore;
        let placement = record.placement;
        self.cores[placement.core].vacate(placement.slot);
        self.leave_session(id);
        match (self.link_of(id), link) {
            (Some(link), Link::Rdma(endpoint, _)) => self.fabric.returned(link, *endpoint),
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
        self.connections.remove(&id);
    }

    pub(super) fn describe(&self, id: ConnectionId) -> String {
        let Some(Record { arrival, login, .. }) = self.connections.get(&id) else { return format!("connection {id}") };
        let device = arrival.rdma.as_ref().map(|(_, device)| format!(" on {device}")).unwrap_or_default();
        let who = login.id().map(|id| {
            format!(" ({} to {})", printable(&id.initiator), printable(id.target.as_deref().unwrap_or("discovery")))
        });
        let listener = self.listeners.entries[arrival.listener].listener;
        format!("connection {id} from {}{} at {listener}{device}", arrival.peer, who.unwrap_or_default())
    }

    fn log_end(&mut self, id: ConnectionId) {
        let Some((cause, _)) = self.record(id).ending else { return };
        self.journal.closed(cause, format!("{} closed: {cause}", self.describe(id)), self.now);
    }

    /// For a connection that never got a place.
    pub(super) fn refused(&mut self, listener: usize, peer: Option<SocketAddr>, cause: Cause) {
        let from = peer.map(|peer| format!(" from {peer}")).unwrap_or_default();
        let line =
            format!("a connection{from} at {} was not accepted: {cause}", self.listeners.entries[listener].listener);
        self.journal.closed(cause, line, self.now);
    }
}
