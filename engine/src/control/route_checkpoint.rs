//! Routes the checkpoint of an upgrade: the old process writes it, and the new one goes on from it.

use std::collections::HashMap;
use std::sync::Arc;

use tiderace_bdev::LateWrites;
use tiderace_bdev::copier::Gate;
use tiderace_config::Scheme;
use tiderace_config::text::printable;
use tiderace_handover::{self as handover, Bytes, Checkpoint, Descriptor};
use tiderace_reactor::{Cause, Handle, Time};
use tiderace_tcp::Stream;
use tiderace_tls::Records;

use super::access::{Access, Arrival, Initiator};
use super::connections::Connection;
use super::event_log::Event;
use super::handshakes::TlsPeer;
use super::history_store::SaveHistory;
use super::holds::Holds;
use super::ids::ConnectionId;
use super::pause::{Pause, Step};
use super::sessions::SessionKey;
use super::{Control, HandoverRoom, Platform};
use crate::data::{self, Deadlines, Link, Protocol, ToCore};
use crate::numbers::History;
use crate::status::LastUpgrade;

const OTHER_PROTOCOL: &str = "its listener speaks another protocol";

/// The upgrades that have led to this process.
pub(super) struct Upgraded {
    pub count: u64,
    pub at: Time,
    pub last: LastUpgrade,
}

fn cannot_go_on(handover::Connection { id, peer, initiator, .. }: &handover::Connection, why: &str) -> String {
    let host = initiator.as_ref().map(|it| format!(" ({})", printable(&it.name))).unwrap_or_default();
    let fix = format!("to upgrade without it, run `tiderace connection drop {id}`");
    format!("connection {id} from {peer}{host} could not go on, since {why}; {fix}")
}

/// The old process.
impl<P: Platform> Control<P> {
    /// Once the pause has come to rest. Each connection's descriptor is the place of its socket in the list.
    pub fn checkpoint(
        &self,
        late_writes: &LateWrites,
        copies: Vec<handover::CopyProgress>,
        room: &mut HandoverRoom,
    ) -> Result<(Checkpoint, Vec<&Handle>), String> {
        let pause = self.pause.as_ref().filter(|pause| pause.step == Step::Still).ok_or("the pause has ended")?;
        let mut connections = Vec::new();
        let mut sockets = Vec::new();
        for (core, detached) in pause.detached.iter().enumerate() {
            for (slot, half) in detached {
                let connection = self.connections.get(self.connections.placements().occupant(core, *slot));
                if let Link::Tcp(stream) = &half.link
                    && let Some(protocol) = self.save_protocol(connection.id(), &half.protocol)
                {
                    let (socket, unread) = stream.to_hand_over();
                    let mut saved = self.save_connection(connection, Descriptor(sockets.len()), unread, protocol);
                    saved.tls = connection.tls().map(|peer| peer.save(stream.records()));
                    connections.push(room.admit(saved)?);
                    sockets.push(socket);
                }
            }
        }
        connections.sort_by_key(|connection| connection.id);
        let is_carried = |id| connections.binary_search_by_key(&id, |connection| connection.id).is_ok();
        let save_volume = |&slot: &u16| {
            let mut state = self.volumes.save(slot, self.now);
            state.reserved_by = state.reserved_by.filter(|&id| is_carried(id));
            state.written_at_ns = late_writes.last_write(slot).as_nanos();
            self.reports.save_volume(slot, &mut state);
            room.admit(state)
        };
        let checkpoint = Checkpoint {
            paused_at_ns: pause.began.as_nanos(),
            upgrades: self.upgraded.as_ref().map_or(0, |upgraded| upgraded.count),
            rdma_connections: self
                .connections
                .iter()
                .filter(|it| it.arrival().rdma.is_some() && !it.is_closing())
                .count(),
            last_connection_id: self.connections.last_id(),
            last_controller_id: self.controllers.last_id(),
            discovery_generation: self.discovery.generation(),
            volumes: self.catalog.volume_slots().iter().map(save_volume).collect::<Result<_, _>>()?,
            numbers: room.admit(String::from_utf8(self.holds.history().encode()).expect("JSON is text"))?,
            cores: self.reports.save_cores(),
            srp_descriptors: self.reports.save_srp_descriptors(),
            closed_connections: self.event_log.save_counts(),
            events: self.event_log.save_events(),
            copies,
            connections,
        };
        Ok((checkpoint, sockets))
    }

    /// `None` for a connection that has been refused.
    fn save_protocol(&self, id: ConnectionId, protocol: &Protocol) -> Option<handover::Protocol> {
        match protocol {
            Protocol::Iscsi(session, _) => {
                self.iscsi.save(id, session, self.now).map(|it| handover::Protocol::Iscsi(it.into()))
            }
            Protocol::NvmeTcp(queue, framing) => {
                self.nvme.save(id, queue, framing, &self.controllers).map(|it| handover::Protocol::Nvme(it.into()))
            }
            Protocol::Iser(..) | Protocol::Srp(_) | Protocol::NvmeRdma(..) => None,
        }
    }

    fn save_connection(
        &self,
        connection: &Connection,
        socket: Descriptor,
        unread: Vec<u8>,
        protocol: handover::Protocol,
    ) -> handover::Connection {
        let &Arrival { url, peer, local, user, .. } = connection.arrival();
        handover::Connection {
            id: connection.id(),
            socket,
            listener: url.to_string(),
            peer,
            local,
            user,
            unread: Bytes(unread),
            tls: None,
            initiator: connection.initiator().cloned().map(|Initiator { name, target, proven }| handover::Initiator {
                name,
                target,
                proven,
            }),
            known_as: self.holds.save_session(connection.id()),
            traffic: connection.traffic().into(),
            protocol,
        }
    }

    /// The sockets of [`Self::checkpoint`], for a next control core in the same process. [`Self::leave`] must follow.
    pub fn take_sockets(&mut self) -> Vec<Handle> {
        let detached = self.pause.iter_mut().flat_map(|pause| pause.detached.drain(..)).flatten();
        detached
            .filter_map(|(_, half)| if let Link::Tcp(stream) = half.link { Some(stream.into_socket()) } else { None })
            .collect()
    }
}

/// The new process.
impl<P: Platform> Control<P> {
    /// Call before the first turn. Until [`Self::take_over`], it only gives the cores their settings, and opens
    /// these RDMA devices.
    pub fn stand_by(&mut self, rdma_devices: &[u32], now: Time) {
        self.pause = Some(Pause::still(self.cores.count(), now));
        self.fabric.hold_listeners(true);
        self.fabric.expect_devices(rdma_devices);
    }

    /// Whether it has done that.
    pub fn is_prepared(&self) -> bool {
        !self.cores.is_pushed_back() && !self.fabric.is_opening_devices()
    }

    /// Makes all ready to go on from there, and touches no socket or disk. After an error it is of no further use.
    pub fn adopt(
        &mut self,
        checkpoint: &Checkpoint,
        mut socket: impl FnMut(Descriptor) -> Result<Handle, String>,
        late_writes: &LateWrites,
        save: SaveHistory,
        now: Time,
    ) -> Result<(), String> {
        self.now = now;
        self.holds = Holds::resumed(History::decode(checkpoint.numbers.as_bytes())?, save, now);
        let table = self.catalog.listeners().all().iter().enumerate();
        let listeners: HashMap<String, usize> = table.map(|(index, entry)| (entry.url().to_string(), index)).collect();
        // An I/O queue joins its controller, and its host may have opened its connection first.
        let mut connections = Vec::from_iter(&checkpoint.connections);
        connections
            .sort_by_key(|saved| !matches!(&saved.protocol, handover::Protocol::Nvme(it) if it.controller.is_some()));
        for saved in connections {
            let socket = socket(saved.socket)?;
            let listener = listeners.get(&saved.listener).ok_or("its listener is gone");
            let paused_at = Time::from_nanos(checkpoint.paused_at_ns);
            listener
                .and_then(|&listener| self.adopt_connection(saved, listener, socket, paused_at))
                .map_err(|why| cannot_go_on(saved, why))?;
        }
        if checkpoint.volumes.len() != self.volumes.slot_count() {
            return Err("the hand-over has other volumes than were offered".into());
        }
        for (slot, saved) in (0..).zip(&checkpoint.volumes) {
            let holder = saved.reserved_by.and_then(|id| Some((id, self.iscsi.nexus(id)?.caller().registrant.clone())));
            self.volumes.restore(slot, saved, holder, &mut self.cores)?;
            late_writes.inherit(slot, Time::from_nanos(saved.written_at_ns));
        }
        self.connections.end_adoption(checkpoint.last_connection_id, self.cores.count());
        self.controllers.skip_ids_to(checkpoint.last_controller_id);
        self.discovery.resume(checkpoint.discovery_generation, self.catalog.listeners(), &self.fabric);
        self.reports.inherit(checkpoint);
        self.event_log.inherit(checkpoint);
        Ok(())
    }

    fn adopt_connection(
        &mut self,
        saved: &handover::Connection,
        listener: usize,
        socket: Handle,
        paused_at: Time,
    ) -> Result<(), &'static str> {
        let id = saved.id;
        let arrival = Arrival::new(&self.catalog, listener, saved.peer, saved.local).with_user(saved.user);
        let port = Access::new(&self.catalog, &arrival).port();
        let vacancy = self.connections.find_vacancy_for(id, port, &arrival)?;
        let placement = vacancy.placement;
        let connection = self.connections.adopt(vacancy, arrival, saved.traffic.into(), self.now);
        connection.set_initiator(saved.initiator.as_ref().map(|it| Initiator {
            name: it.name.clone(),
            target: it.target.clone(),
            proven: it.proven.clone(),
        }));
        let scheme = connection.arrival().url.scheme;
        let records = match (&saved.tls, scheme == Scheme::NvmeTls) {
            (None, false) => None,
            (Some(tls), true) => {
                connection.set_tls(TlsPeer::restore(tls)?, tls.records.is_none());
                tls.records.as_ref().map(Records::restore).transpose()?
            }
            _ => return Err(OTHER_PROTOCOL),
        };
        let (protocol, is_logged_in) = match &saved.protocol {
            handover::Protocol::Iscsi(saved) if !scheme.is_nvme() && !scheme.is_rdma() => {
                self.iscsi.restore(connection, saved, &self.catalog, self.now)?
            }
            handover::Protocol::Nvme(saved) if scheme.is_nvme_over_tcp() => {
                (self.nvme.restore(connection, saved, &self.catalog, &mut self.controllers, self.now)?, saved.is_open)
            }
            _ => return Err(OTHER_PROTOCOL),
        };
        if let Some(known_as) = &saved.known_as {
            self.holds.resume_session(self.connections.get(id), known_as);
        }
        if is_logged_in {
            self.resume_session(id);
        }
        let link = Link::Tcp(Stream::taken_over(socket, placement.slot, records, saved.unread.0.clone()));
        let mut half = data::Connection::new(protocol, link, Deadlines::of(&self.catalog.config().runtime));
        half.pause(paused_at);
        let pause = self.pause.as_mut().expect("only a control core that stands by adopts");
        pause.detached[placement.core].push((placement.slot, half));
        Ok(())
    }

    fn resume_session(&mut self, id: ConnectionId) {
        if self.connections.get(id).target().is_none() {
            self.connections.note_discovery(id);
            return;
        }
        let is_admin_queue = self.controllers.controller(id).is_some();
        if is_admin_queue {
            self.connections.unload(id);
        }
        self.connections.note_logged_in(id, is_admin_queue);
        if let Some(session) = self.iscsi.login(id).and_then(|login| login.id()) {
            self.sessions.join(id, SessionKey::Iscsi(session.clone()), Time::ZERO, &self.connections);
        }
    }

    /// Puts the gate of a job that goes on in force, before any host is served. Says whether the volume could take it.
    pub fn resume_gate(&mut self, volume: &str, gate: Arc<Gate>) -> bool {
        self.open_disk(volume).and_then(|volume| self.add_gate(&volume, gate)).is_some()
    }

    /// Serves what it has [adopted](Self::adopt). `from_version` is that of the old program.
    pub fn take_over(&mut self, checkpoint: &Checkpoint, from_version: &str, now: Time) {
        self.now = now;
        let Some(pause) = self.pause.take() else { return };
        for (core, connections) in pause.detached.into_iter().enumerate() {
            for (slot, half) in connections {
                self.cores.send(core, ToCore::Attach(slot, half));
            }
        }
        for id in self.connections.ids(Connection::is_active) {
            self.connections.share_buffers(
                id,
                self.controllers.io_queues_beside(id).filter(|&other| other < id),
                &mut self.cores,
            );
        }
        self.cores.flush();
        self.volumes.look_again(now);
        self.event_log.count_closed(Cause::Upgraded, checkpoint.rdma_connections);
        let last = LastUpgrade {
            from_version: printable(from_version).into_owned(),
            seconds_ago: 0.0,
            pause_ms: now.since(Time::from_nanos(checkpoint.paused_at_ns)).as_micros() as f64 / 1000.0,
            connections: checkpoint.connections.len(),
            rdma_connections: checkpoint.rdma_connections,
        };
        self.event_log.record(Event::info("upgrade", format!("upgraded {last}")), now);
        self.upgraded = Some(Upgraded { count: checkpoint.upgrades.saturating_add(1), at: now, last });
    }

    /// Once the old process has closed its RDMA listeners.
    pub fn listen_on_rdma(&mut self) {
        self.fabric.hold_listeners(false);
    }
}
