//! Routes what each protocol passes on from a data core: logins, NVMe admin commands and task management.

use std::collections::BTreeSet;

use tiderace_iscsi::Negotiation;
use tiderace_reactor::{Cause, Time};

use super::access::Access;
use super::event_log::Event;
use super::holds::LunMap;
use super::ids::{ConnectionId, Round};
use super::iscsi::{self, IscsiLogins, Negotiated};
use super::nvme::{AdminCommand, Controllers, LoginCommand, PendingConnect, View};
use super::sessions::SessionKey;
use super::srp::SrpLogins;
use super::{Control, Platform, refusals};
use crate::data::Notice;

/// `None` until a connection has logged in, and for an NVMe I/O queue, since the admin queue stands for all.
fn lun_map<'a>(
    id: ConnectionId,
    iscsi: &'a IscsiLogins,
    srp: &'a SrpLogins,
    controllers: &'a Controllers,
) -> Option<LunMap<'a>> {
    match iscsi.nexus(id).or(srp.nexus(id)) {
        Some(nexus) => Some(LunMap::Scsi(nexus)),
        None => controllers.controller(id).map(LunMap::Nvme),
    }
}

impl<P: Platform> Control<P> {
    pub(super) fn lun_map(&self, id: ConnectionId) -> Option<LunMap<'_>> {
        lun_map(id, &self.iscsi, &self.srp, &self.controllers)
    }

    /// A host has been admitted, and cannot send a command yet. `joins` is a connection whose nexus this one shares.
    pub(super) fn begin_holds(&mut self, id: ConnectionId, host_path: String, joins: Option<ConnectionId>) {
        self.holds.begin_session(self.connections.get(id), host_path, joins, self.now);
        if let Some(controller) = self.controllers.controller_mut(id) {
            self.holds.hold_namespaces(id, controller, &self.volumes);
        } else if let Some(LunMap::Scsi(nexus)) = self.lun_map(id)
            && joins.is_none()
        {
            self.holds.hold_first_units(id, nexus, &self.volumes, self.now);
        }
        self.update_known(id);
        self.holds.delay_login(id);
    }

    /// Takes every disk that a connection may use as known to its host.
    pub(super) fn update_known(&mut self, id: ConnectionId) {
        if let Some(map) = lun_map(id, &self.iscsi, &self.srp, &self.controllers) {
            self.holds.update_known(self.connections.get(id), map, &self.volumes, &mut self.event_log, self.now);
        }
    }

    pub(super) fn close_replaced_session(&mut self, key: &SessionKey) {
        for id in self.sessions.open_connections(key, &self.connections) {
            self.close(id, Cause::Replaced);
        }
    }

    pub(super) fn logged_in(&mut self, id: ConnectionId) {
        self.connections.note_logged_in(id, self.controllers.controller(id).is_some());
        let session = self.controllers.io_queues_beside(id).chain(self.sessions.same_session(id));
        self.connections.share_buffers(id, session, &mut self.cores);
        let connection = self.connections.get(id);
        let text = format!("{connection} logged in on core {}", connection.placement().core);
        self.event_log.log(&Event::info("logged_in", text), self.now);
    }

    fn discovery_began(&mut self, id: ConnectionId) {
        self.connections.note_discovery(id);
        let connection = self.connections.get(id);
        let access = Access::new(&self.catalog, connection.arrival());
        if let Some(initiator) = connection.initiator()
            && let Some(why) = refusals::explain_empty_discovery(access, initiator)
        {
            let text = format!("{connection} discovers nothing: {why}");
            self.event_log.record(Event::warning("empty_discovery", text), self.now);
        }
    }

    pub(super) fn iscsi_request(&mut self, id: ConnectionId, request: tiderace_iscsi::Request) {
        use tiderace_iscsi::Request;
        match request {
            Request::Negotiation(negotiation) => self.negotiate(id, negotiation),
            Request::Reset(volume) => self.iscsi_reset(id, volume),
            Request::ColdReset => self.cold_reset(id),
            Request::Rediscovered => self.update_known(id),
        }
    }

    fn negotiate(&mut self, id: ConnectionId, negotiation: Negotiation) {
        let connection = self.connections.get_mut(id);
        if connection.is_closing() {
            return;
        }
        match self.iscsi.negotiate(connection, negotiation, &self.catalog) {
            Negotiated::Reply(reply) => self.notify(id, Notice::Iscsi(reply)),
            Negotiated::Discovery(reply) => {
                self.discovery_began(id);
                self.notify(id, Notice::Iscsi(reply));
            }
            Negotiated::Session(session) => {
                self.begin_holds(id, iscsi::host_path(&session), None);
                let key = SessionKey::Iscsi(session);
                self.close_replaced_session(&key);
                self.sessions.join(id, key, Time::ZERO, &self.connections);
            }
        }
    }

    /// Of one volume, or of all that the session reaches.
    fn iscsi_reset(&mut self, id: ConnectionId, volume: Option<u16>) {
        let Some(login) = self.iscsi.login(id) else { return };
        let volumes = login.volumes().filter(|&other| volume.is_none_or(|volume| volume == other)).collect();
        self.reset(id, volumes, BTreeSet::new());
    }

    /// Closes the target's other iSCSI sessions. The asking one ends by itself, once it has been answered.
    fn cold_reset(&mut self, id: ConnectionId) {
        let target_of = |id| self.iscsi.login(id)?.id()?.target.as_ref();
        let target = target_of(id);
        for other in self.connections.ids(|other| other.id() != id && target_of(other.id()) == target) {
            self.close(other, Cause::ColdReset);
        }
        self.iscsi_reset(id, None);
    }

    pub(super) fn srp_request(&mut self, id: ConnectionId, request: tiderace_srp::Request) {
        use tiderace_srp::Request;
        match request {
            Request::Cleared(round) => self.connection_cleared(id, round),
            Request::Rediscovered => self.update_known(id),
            Request::Clear { unit, reset } => {
                let mut channels = self.sessions.same_session(id);
                channels.retain(|&channel| self.connections.get(channel).is_on_core());
                let volumes = if reset { BTreeSet::from([unit.volume]) } else { BTreeSet::new() };
                let round = self.reset(id, volumes, channels.iter().copied().collect());
                for channel in channels {
                    self.notify(channel, Notice::Clear { round, unit });
                }
            }
        }
    }

    /// Resets `volumes`, which may be none, for every host. Gives the round that `uncleared` must be told to answer.
    fn reset(&mut self, by: ConnectionId, volumes: BTreeSet<u16>, uncleared: BTreeSet<ConnectionId>) -> Round {
        for &volume in &volumes {
            self.volumes.reset(volume, &mut self.cores);
        }
        let by = self.connections.get(by);
        if let Some(&volume) = volumes.first() {
            let text = match volumes.len() {
                1 => format!("{by} reset volume {}", self.volumes.get(volume).settings().name),
                _ => format!("{by} reset all its volumes"),
            };
            self.event_log.record(Event::warning("reset", text), self.now);
        }
        self.resets.begin(by, volumes, uncleared, &mut self.cores)
    }

    pub(super) fn reset_acknowledged(&mut self, round: Round) {
        self.resets.acknowledge(round);
        self.answer_resets();
    }

    /// The connection has answered every round up to this one.
    pub(super) fn connection_cleared(&mut self, id: ConnectionId, round: Round) {
        self.resets.note_cleared(id, round);
        self.answer_resets();
    }

    fn answer_resets(&mut self) {
        for by in self.resets.take_finished() {
            self.notify(by, Notice::ResetDone);
        }
    }

    pub(super) fn nvme_request(&mut self, id: ConnectionId, request: tiderace_nvmf::Request) {
        use tiderace_nvmf::Request;
        let connection = self.connections.get_mut(id);
        match request {
            Request::Command { handle, command, data, .. } if command.authenticates() => {
                let command = LoginCommand { handle, command, data };
                let pending = self.nvme.authenticate(connection, command, &self.catalog, &mut self.controllers);
                self.open_queue_when_free(pending);
            }
            Request::Command { handle, command, host_bytes, .. } if self.controllers.is_member(id) => {
                self.admin_command(AdminCommand { from: id, handle, command, host_bytes });
            }
            // Its controller has gone, and it is about to.
            Request::Command { .. } if connection.is_closing() => {}
            Request::Command { handle, command, data, .. } => {
                let command = LoginCommand { handle, command, data };
                let pending = self.nvme.connect(connection, command, &self.catalog, &mut self.controllers);
                self.open_queue_when_free(pending);
            }
            Request::Aborted(handle, has_aborted) => self.controllers.abort_ended(id, handle, has_aborted),
            Request::Flushed { round, durable } => self.controllers.flushed(id, round, durable),
            Request::WritesAborted(admin) => self.controllers.old_writes_aborted(id, admin),
            Request::Digests { header, data } => connection.note_digests(header, data),
        }
    }

    /// `None` is for a command that has not ended the login.
    fn open_queue_when_free(&mut self, pending: Option<PendingConnect>) {
        if let Some(pending) = pending
            && let Some(pending) = self.nvme.wait_for_queue_id(pending, &self.controllers, self.now)
        {
            self.open_queue(pending);
        }
    }

    fn open_queue(&mut self, PendingConnect { connection: id, handle, reply }: PendingConnect) {
        if !self.nvme.admit(self.connections.get_mut(id), handle, &self.catalog, &mut self.controllers) {
            return;
        }
        if let Some(host_path) = self.nvme.host_path(self.connections.get(id)) {
            // It is an admin queue.
            self.connections.unload(id);
            self.begin_holds(id, host_path, None);
        }
        self.nvme.open(self.connections.get_mut(id), &mut self.controllers);
        if self.connections.get(id).target().is_some() {
            self.logged_in(id);
        } else {
            self.discovery_began(id);
        }
        self.controllers.answer_connect(id, handle, reply);
    }

    fn admin_command(&mut self, admin: AdminCommand) {
        if self.controllers.needs_counters(&admin) {
            self.controllers.wait_for_counters(admin, self.now);
            self.request_reports();
        } else {
            self.execute(&admin);
        }
    }

    fn execute(&mut self, admin: &AdminCommand) {
        let Some(connection) = self.connections.find(admin.from) else { return };
        let Some(initiator) = connection.initiator() else { return };
        let view = View {
            admin: admin.from,
            access: Access::new(&self.catalog, connection.arrival()),
            host: &initiator.name,
            volumes: &self.volumes,
            reports: &self.reports,
            fabric: &self.fabric,
            grants: &self.grants,
            placements: self.connections.placements(),
            spare_sockets: self
                .listeners
                .max_connections()
                .map(|most| most.saturating_sub(self.connections.count_over_tcp())),
            discovery_generation: self.discovery.generation(),
            now: self.now,
        };
        self.controllers.execute(admin, &view);
    }

    pub(super) fn queues_granted(&mut self, admin: ConnectionId, wanted: u16, granted: u16) {
        let connection = self.connections.get(admin);
        let access = Access::new(&self.catalog, connection.arrival());
        self.grants.promise(admin, access, granted, self.connections.placements(), self.now);
        if granted < wanted {
            let text = format!(
                "{connection} gets {granted} I/O queues of {wanted}, to leave room for other hosts; more data cores give \
                 more, and over TCP a higher limit on open files (ulimit -n)"
            );
            self.event_log.record(Event::info("fewer_queues", text), self.now);
        }
    }

    pub(super) fn listings_changed(&mut self) {
        self.discovery.note_change();
        self.controllers.listings_changed();
    }

    /// Says when to call again if nothing else happens.
    pub(super) fn advance_nvme(&mut self) -> Time {
        if self.discovery.poll_listeners(self.catalog.listeners(), &self.fabric) {
            self.listings_changed();
        }
        for admin in self.controllers.take_health_requests(self.reports.are_all_in(), self.now) {
            self.execute(&admin);
        }
        while let Some(pending) = self.nvme.next_released(&self.connections, &self.controllers, self.now) {
            self.open_queue(pending);
        }
        self.controllers.release_connects(|admin| self.holds.delays_login(admin));
        self.route_outputs();
        self.nvme.next_deadline().min(self.controllers.next_deadline())
    }
}
