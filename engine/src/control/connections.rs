//! Every connection's way from a listener to a data core, and back out, whatever its protocol.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;

use tiderace_bdev::{SlowCommand, Traffic};
use tiderace_config::Port;
use tiderace_rdma::{Fabric, LinkId, Placement, Verbs};
use tiderace_reactor::{Cause, Time};

use super::access::{Arrival, Initiator};
use super::cores::Cores;
use super::handshakes::TlsPeer;
use super::ids::ConnectionId;
use super::placement::Placements;
use super::unauthenticated::{EVICTED, Footprint, Shortage, Unauthenticated};
use crate::data::{self, Deadlines, Link, Notice, Protocol, ToCore};

const KEPT_SLOW_COMMANDS: usize = 16;
const IS_KEPT: &str = "a connection is forgotten only after its core and link are done with it";
const NO_SLOT: Cause =
    Cause::Refused("each of the port's cores has 4096 connections; give it more cores, or its hosts fewer queues");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// Has a slot, which its core knows nothing of yet.
    Placed,
    OnCore,
    /// Its core has dropped its commands.
    Draining,
    /// Only its queue pair is left.
    OffCore,
}

#[derive(Clone, Copy)]
pub(super) struct Closing {
    pub cause: Cause,
    pub since: Time,
}

pub(super) struct SlowEntry {
    pub ended: Time,
    /// Its name at that time.
    pub volume: String,
    pub command: SlowCommand,
}

/// The id and the slot that the next connection will have.
#[derive(Clone, Copy)]
pub(super) struct Vacancy {
    pub id: ConnectionId,
    pub placement: Placement,
}

pub(super) struct Connection {
    id: ConnectionId,
    arrival: Arrival,
    placement: Placement,
    stage: Stage,
    /// The half of its protocol that runs on the data core, until it goes there.
    protocol: Option<Box<Protocol>>,
    /// From the end of its handshake.
    tls: Option<TlsPeer>,
    initiator: Option<Initiator>,
    /// The slot of the target that has admitted it.
    target: Option<u16>,
    /// Its core has posted its RDMA receives.
    can_receive: bool,
    /// Its login has been answered.
    is_active: bool,
    closing: Option<Closing>,
    /// Whether it counts towards its core's load.
    loads_core: bool,
    /// For protocols other than iSCSI, whose login keeps this.
    negotiated: Vec<(&'static str, String)>,
    /// As its core last reported it.
    traffic: Traffic,
    /// In earlier processes.
    inherited_traffic: Traffic,
    /// Newest first.
    slow_commands: VecDeque<SlowEntry>,
}

impl Connection {
    pub fn id(&self) -> ConnectionId {
        self.id
    }

    pub fn arrival(&self) -> &Arrival {
        &self.arrival
    }

    pub fn placement(&self) -> Placement {
        self.placement
    }

    pub fn stage(&self) -> Stage {
        self.stage
    }

    /// Whether its core may still be moving its data.
    pub fn is_on_core(&self) -> bool {
        matches!(self.stage, Stage::OnCore | Stage::Draining)
    }

    pub fn tls(&self) -> Option<&TlsPeer> {
        self.tls.as_ref()
    }

    pub fn initiator(&self) -> Option<&Initiator> {
        self.initiator.as_ref()
    }

    /// The owners of the secrets that its host has shown.
    pub fn proven(&self) -> &[String] {
        self.initiator.as_ref().map_or(&[], |initiator| &initiator.proven)
    }

    pub fn target(&self) -> Option<u16> {
        self.target
    }

    pub fn can_receive(&self) -> bool {
        self.can_receive
    }

    pub fn is_active(&self) -> bool {
        self.is_active
    }

    pub fn closing(&self) -> Option<Closing> {
        self.closing
    }

    pub fn is_closing(&self) -> bool {
        self.closing.is_some()
    }

    pub fn negotiated(&self) -> &[(&'static str, String)] {
        &self.negotiated
    }

    pub fn traffic(&self) -> Traffic {
        let mut traffic = self.traffic;
        traffic += self.inherited_traffic;
        traffic
    }

    pub fn slow_commands(&self) -> impl Iterator<Item = &SlowEntry> {
        self.slow_commands.iter()
    }

    pub fn set_initiator(&mut self, initiator: Option<Initiator>) {
        self.initiator = initiator;
    }

    /// Beside any that its TLS key has proven.
    pub fn add_proven(&mut self, owners: Vec<String>) {
        let Some(Initiator { proven, .. }) = &mut self.initiator else { return };
        for owner in owners {
            if !proven.contains(&owner) {
                proven.push(owner);
            }
        }
    }

    pub fn set_tls(&mut self, peer: TlsPeer, is_in_kernel: bool) {
        self.note_negotiated([("tls", peer.suite.name().into()), ("kernel_tls", is_in_kernel.to_string())]);
        self.tls = Some(peer);
    }

    pub fn set_target(&mut self, slot: Option<u16>) {
        self.target = slot;
    }

    pub fn set_traffic(&mut self, traffic: Traffic) {
        self.traffic = traffic;
    }

    pub fn note_receives_posted(&mut self) {
        self.can_receive = true;
    }

    pub fn note_negotiated(&mut self, terms: impl IntoIterator<Item = (&'static str, String)>) {
        self.negotiated.extend(terms);
    }

    /// Of NVMe/TCP.
    pub fn note_digests(&mut self, header: bool, data: bool) {
        self.note_negotiated([("header_digest", header.to_string()), ("data_digest", data.to_string())]);
    }

    pub fn note_slow_command(&mut self, entry: SlowEntry) {
        self.slow_commands.push_front(entry);
        self.slow_commands.truncate(KEPT_SLOW_COMMANDS);
    }
}

/// As the log names it.
impl fmt::Display for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "connection {} from {}", self.id, self.arrival.peer)?;
        if let Some(initiator) = &self.initiator {
            write!(f, " ({initiator})")?;
        }
        write!(f, " at {}", self.arrival.url)?;
        if let Some(link) = &self.arrival.rdma {
            write!(f, " on {}", link.device)?;
        }
        Ok(())
    }
}

pub(super) struct Connections {
    all: BTreeMap<ConnectionId, Connection>,
    by_link: BTreeMap<LinkId, ConnectionId>,
    placements: Placements,
    unauthenticated: Unauthenticated,
    /// Those that have been closed in their TLS handshakes, which no core or link will report gone.
    closed_in_handshake: Vec<ConnectionId>,
    last_id: ConnectionId,
}

impl Connections {
    pub fn new(placements: Placements) -> Self {
        Self {
            all: BTreeMap::new(),
            by_link: BTreeMap::new(),
            placements,
            unauthenticated: Unauthenticated::default(),
            closed_in_handshake: Vec::new(),
            last_id: 0,
        }
    }

    /// For an id that may be out of date.
    pub fn find(&self, id: ConnectionId) -> Option<&Connection> {
        self.all.get(&id)
    }

    pub fn get(&self, id: ConnectionId) -> &Connection {
        self.all.get(&id).expect(IS_KEPT)
    }

    pub fn get_mut(&mut self, id: ConnectionId) -> &mut Connection {
        self.all.get_mut(&id).expect(IS_KEPT)
    }

    /// Oldest first.
    pub fn iter(&self) -> impl Iterator<Item = &Connection> {
        self.all.values()
    }

    /// The ids of those that are chosen.
    pub fn ids(&self, is_chosen: impl Fn(&Connection) -> bool) -> Vec<ConnectionId> {
        self.iter().filter(|connection| is_chosen(connection)).map(Connection::id).collect()
    }

    pub fn count(&self) -> usize {
        self.all.len()
    }

    pub fn count_over_tcp(&self) -> usize {
        self.all.len() - self.by_link.len()
    }

    pub fn of_link(&self, link: LinkId) -> ConnectionId {
        self.by_link[&link]
    }

    pub fn placements(&self) -> &Placements {
        &self.placements
    }

    /// Finds a slot for a connection to this port. If there is none, it makes room for the host's next try.
    pub fn find_vacancy<V: Verbs>(
        &mut self,
        port: &Port,
        arrival: &Arrival,
        cores: &mut Cores<V>,
        fabric: &mut Fabric<V>,
        now: Time,
    ) -> Result<Vacancy, Cause> {
        let candidates = self.placements.cores_of(port, arrival.numa_node());
        self.unauthenticated.note_arrival(candidates.len())?;
        let Some(placement) = self.placements.find(&candidates, arrival.peer.ip()) else {
            self.make_room(Shortage::Slots(candidates), cores, fabric, now);
            return Err(NO_SLOT);
        };
        Ok(Vacancy { id: self.last_id + 1, placement })
    }

    /// Whether there are too many unauthenticated connections for one more.
    pub fn is_flooded(&mut self, now: Time) -> bool {
        self.unauthenticated.is_over_limit(now)
    }

    /// Closes unauthenticated connections, as far as their rule allows it now.
    pub fn make_room<V: Verbs>(&mut self, shortage: Shortage, cores: &mut Cores<V>, fabric: &mut Fabric<V>, now: Time) {
        for id in self.unauthenticated.evict(shortage, now) {
            self.close(id, EVICTED, cores, fabric, now);
        }
    }

    /// Fills the vacancy that has just been found.
    pub fn insert(&mut self, vacancy: Vacancy, arrival: Arrival, protocol: Protocol, now: Time) {
        self.last_id = vacancy.id;
        self.occupy(vacancy, arrival, now).protocol = Some(Box::new(protocol));
    }

    fn occupy(&mut self, Vacancy { id, placement }: Vacancy, arrival: Arrival, now: Time) -> &mut Connection {
        self.placements.occupy(placement, id, arrival.peer.ip());
        let footprint = Footprint { address: arrival.peer.ip(), core: placement.core, is_rdma: arrival.rdma.is_some() };
        self.unauthenticated.insert(id, footprint, now);
        if let Some(link) = arrival.link() {
            self.by_link.insert(link, id);
        }
        let connection = Connection {
            id,
            arrival,
            placement,
            stage: Stage::Placed,
            protocol: None,
            tls: None,
            initiator: None,
            target: None,
            can_receive: false,
            is_active: false,
            closing: None,
            loads_core: true,
            negotiated: Vec::new(),
            traffic: Traffic::default(),
            inherited_traffic: Traffic::default(),
            slow_commands: VecDeque::new(),
        };
        self.all.entry(id).insert_entry(connection).into_mut()
    }

    pub fn last_id(&self) -> ConnectionId {
        self.last_id
    }

    /// Finds a slot for a connection that another process has had under this id.
    pub fn find_vacancy_for(&self, id: ConnectionId, port: &Port, arrival: &Arrival) -> Result<Vacancy, &'static str> {
        if self.all.contains_key(&id) {
            return Err("another has its id");
        }
        let placement = self.placements.find(&self.placements.cores_of(port, None), arrival.peer.ip());
        Ok(Vacancy { id, placement: placement.ok_or("each of its port's cores would have 4096 others")? })
    }

    /// Fills such a vacancy. The caller has the half that is to run on its core.
    pub fn adopt(&mut self, vacancy: Vacancy, arrival: Arrival, traffic: Traffic, now: Time) -> &mut Connection {
        let connection = self.occupy(vacancy, arrival, now);
        connection.stage = Stage::OnCore;
        connection.inherited_traffic = traffic;
        connection
    }

    /// Further connections get ids above `last_id`.
    pub fn end_adoption(&mut self, last_id: ConnectionId, cores: usize) {
        self.last_id = self.all.keys().next_back().map_or(last_id, |&highest| highest.max(last_id));
        // Until an arrival has set the limit on unauthenticated connections, any would count as too many.
        _ = self.unauthenticated.note_arrival(cores);
    }

    /// Hands a placed connection to its core.
    pub fn attach<V: Verbs>(&mut self, id: ConnectionId, link: Link<V>, deadlines: Deadlines, cores: &mut Cores<V>) {
        let connection = self.get_mut(id);
        connection.stage = Stage::OnCore;
        let Placement { core, slot } = connection.placement;
        let protocol = connection.protocol.take().expect("a connection is attached once");
        cores.send(core, ToCore::Attach(slot, data::Connection::new(*protocol, link, deadlines)));
        if let Some(closing) = connection.closing {
            cores.send(core, ToCore::Close(slot, closing.cause));
        }
    }

    /// Sends a notice to a connection, if its core is still serving it.
    pub fn notify<V: Verbs>(&self, id: ConnectionId, notice: Notice, cores: &mut Cores<V>) {
        if let Some(Connection { stage: Stage::OnCore, placement, .. }) = self.find(id) {
            cores.send(placement.core, ToCore::Notify(placement.slot, notice));
        }
    }

    /// Its login to a target has been answered.
    pub fn note_logged_in(&mut self, id: ConnectionId, is_admin_queue: bool) {
        self.unauthenticated.log_in(id, is_admin_queue);
        self.get_mut(id).is_active = true;
    }

    /// Has its core count its buffers together with those of its session's other connections there.
    pub fn share_buffers<V: Verbs>(
        &self,
        id: ConnectionId,
        session: impl Iterator<Item = ConnectionId>,
        cores: &mut Cores<V>,
    ) {
        let Connection { stage: Stage::OnCore, placement, .. } = self.get(id) else { return };
        let mut others = session.filter(|&other| other != id).map(|other| self.get(other));
        if let Some(other) =
            others.find(|other| other.is_active && other.is_on_core() && other.placement.core == placement.core)
        {
            cores.send(placement.core, ToCore::ShareBuffers { slot: placement.slot, with: other.placement.slot });
        }
    }

    /// Its queue pair has been put in error.
    pub fn note_stopped<V: Verbs>(&self, id: ConnectionId, cores: &mut Cores<V>) {
        if let Connection { stage: Stage::Draining, placement, .. } = self.get(id) {
            cores.send(placement.core, ToCore::Stopped(placement.slot));
        }
    }

    /// Its login for discovery has been answered. Anyone may discover, so it stays among the unauthenticated.
    pub fn note_discovery(&mut self, id: ConnectionId) {
        self.unload(id);
        self.get_mut(id).is_active = true;
    }

    /// Stops counting a connection that carries no I/O towards its core's load.
    pub fn unload(&mut self, id: ConnectionId) {
        let connection = self.all.get_mut(&id).expect(IS_KEPT);
        if connection.loads_core {
            connection.loads_core = false;
            self.placements.reduce_load(connection.placement.core, connection.arrival.peer.ip());
        }
    }

    /// Ends a connection from the control core's side. The first cause counts.
    pub fn close<V: Verbs>(
        &mut self,
        id: ConnectionId,
        cause: Cause,
        cores: &mut Cores<V>,
        fabric: &mut Fabric<V>,
        now: Time,
    ) {
        if self.get(id).is_closing() {
            return;
        }
        let connection = self.mark_closing(id, cause, now);
        if connection.stage == Stage::OnCore {
            cores.send(connection.placement.core, ToCore::Close(connection.placement.slot, cause));
        }
        if let Some(link) = connection.arrival.link() {
            fabric.close(link, cause);
        } else if connection.stage == Stage::Placed {
            self.closed_in_handshake.push(id);
        }
    }

    pub fn has_closed_in_handshake(&self) -> bool {
        !self.closed_in_handshake.is_empty()
    }

    /// They are to be removed now.
    pub fn take_closed_in_handshake(&mut self) -> Vec<ConnectionId> {
        std::mem::take(&mut self.closed_in_handshake)
    }

    /// Its core has dropped its commands.
    ///
    /// The core's cause replaces any other: the host's disconnect may follow its logout, or our own failure.
    pub fn note_draining(&mut self, id: ConnectionId, cause: Cause, now: Time) {
        self.mark_closing(id, cause, now).stage = Stage::Draining;
    }

    fn mark_closing(&mut self, id: ConnectionId, cause: Cause, now: Time) -> &mut Connection {
        self.unauthenticated.remove(id);
        self.unload(id);
        let connection = self.get_mut(id);
        let since = connection.closing.map_or(now, |closing| closing.since);
        connection.closing = Some(Closing { cause, since });
        connection
    }

    /// Its core has let go of it.
    pub fn note_off_core(&mut self, id: ConnectionId) {
        let connection = self.all.get_mut(&id).expect(IS_KEPT);
        connection.stage = Stage::OffCore;
        self.placements.vacate(connection.placement);
    }

    /// Nothing is left of it.
    pub fn remove(&mut self, id: ConnectionId) {
        self.unload(id);
        self.unauthenticated.forget(id);
        let connection = self.all.remove(&id).expect(IS_KEPT);
        if connection.stage == Stage::Placed {
            self.placements.vacate(connection.placement);
        }
        if let Some(link) = connection.arrival.link() {
            self.by_link.remove(&link);
        }
    }
}
