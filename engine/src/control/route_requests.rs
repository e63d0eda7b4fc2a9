//! Routes what the program asks of the control core: a status, a change of the config, or a stop.

use std::collections::HashSet;
use std::sync::Arc;

use tiderace_bdev::copier::Gate;
use tiderace_bdev::{Geometry, Identity, SlowCommand, Volume};
use tiderace_config::{self as config, Config};
use tiderace_rdma::ListenerState;
use tiderace_reactor::{Cause, Lane, Time, Workers};
use uuid::Uuid;

use super::catalog::ConfigChange;
use super::connections::{Connection, SlowEntry, Stage};
use super::event_log::Event;
use super::history_store::SaveHistory;
use super::holds::{Holds, LunMap};
use super::ids::{ConnectionId, Round};
use super::review::{self, CHANGED_DURING_LOGIN, LunUpdate, Review};
use super::revision::{Inventory, NextVolume, Revision, Superseded, revise_volumes};
use super::route_checkpoint::Upgraded;
use super::shutdown::Shutdown;
use super::{Control, Done, Owners, Platform, Receipt, StoredReservations, report};
use crate::data::{Notice, Report, ToCore};
use crate::numbers::History;
use crate::status::{self, AtMost, Status};

const STOPPING: &str = "the target is stopping; apply this after its next start";

/// Status.
impl<P: Platform> Control<P> {
    /// Each listener of the config, with its port's index and its state.
    pub fn listeners(&self) -> impl Iterator<Item = (config::Listener, usize, ListenerState)> {
        let configured = self.catalog.listeners().open().filter(|entry| !entry.only_discovery());
        configured.map(|entry| (entry.url(), entry.port(), entry.state(&self.fabric)))
    }

    /// Asks the cores for their figures. [`Self::take_status`] has the answer after some later turn.
    pub fn ask_for_status(&mut self, now: Time) {
        self.reports.begin_status(now);
        self.request_reports();
    }

    pub(super) fn take_report(&mut self, core: usize, report: Box<Report>) {
        for &(slot, traffic) in &report.connections {
            let id = self.connections.placements().occupant(core, slot);
            self.connections.get_mut(id).set_traffic(traffic);
        }
        self.reports.receive(core, report);
    }

    pub(super) fn note_slow_command(&mut self, id: ConnectionId, command: SlowCommand) {
        let volume = self.volumes.find(command.volume).map(|state| state.settings().name.clone()).unwrap_or_default();
        self.connections.get_mut(id).note_slow_command(SlowEntry { ended: self.now, volume, command });
    }

    /// Whether the figures that were asked for are in, or are no longer waited for. It says so once.
    pub fn take_figures(&mut self) -> bool {
        self.reports.finish_status(self.now)
    }

    pub fn take_status(&mut self) -> Option<Status> {
        self.take_figures().then(|| self.status(AtMost::ALL))
    }

    /// About how much memory [`Self::status`] takes.
    pub fn status_bytes(&self, at_most: AtMost) -> u64 {
        report::estimate_bytes(&self.catalog, &self.connections, at_most)
    }

    /// With the figures that the cores last gave.
    pub fn status(&self, at_most: AtMost) -> Status {
        let config = self.config();
        let is_held = |connection: &Connection| !self.held_numbers(connection.id()).is_empty();
        let connections = report::listed_connections(&self.connections, at_most.connections, is_held);
        let core_status = |index| self.reports.core_status(index, config.runtime.cores[index]);
        Status {
            version: env!("CARGO_PKG_VERSION"),
            pid: std::process::id(),
            upgrade_waits_for: self.upgrade_waits_for(),
            upgrades: self.upgraded.as_ref().map_or(0, |upgraded| upgraded.count),
            last_upgrade: self.upgraded.as_ref().map(|Upgraded { at, last, .. }| status::LastUpgrade {
                seconds_ago: self.now.since(*at).as_secs_f64(),
                ..last.clone()
            }),
            node: config.node.clone(),
            uptime_seconds: self.now.since(Time::ZERO).as_secs(),
            totals: report::totals(&self.catalog, &self.volumes, &self.connections, &self.reports),
            listeners: report::listeners(&self.catalog, &self.fabric, at_most.listeners),
            devices: self.fabric.devices(),
            pools: Vec::new(),
            gateways: Vec::new(),
            volumes: report::volumes(&self.catalog, &self.volumes, &self.reports, at_most.volumes),
            targets: report::targets(&self.catalog, at_most),
            connections: connections.into_iter().map(|connection| self.connection_status(connection)).collect(),
            cores: (0..self.cores.count()).map(core_status).collect(),
            srp_descriptors: self.reports.srp_descriptors(),
            quarantined_buffers: self.fabric.quarantined_buffers(),
            closed_connections: self.event_log.closed_by_cause().clone(),
            events: self.event_log.recent(self.now),
        }
    }

    fn held_numbers(&self, id: ConnectionId) -> Vec<u32> {
        self.lun_map(id).map(|map| self.holds.held_numbers(id, map)).unwrap_or_default()
    }

    fn connection_status(&self, connection: &Connection) -> status::Connection {
        let held = self.held_numbers(connection.id());
        report::connection(connection, held, &self.sessions, &self.holds, &self.fabric, self.now)
    }

    /// Its traffic is as of the last status.
    pub fn connection_detail(&self, id: u64, now: Time) -> Option<status::ConnectionDetail> {
        let connection = self.connections.find(id)?;
        let negotiated = match self.iscsi.login(id) {
            Some(login) => login.negotiated(),
            None => connection.negotiated().to_vec(),
        };
        Some(status::ConnectionDetail {
            connection: self.connection_status(connection),
            negotiated: negotiated.into_iter().collect(),
            slow_commands: connection.slow_commands().map(|entry| report::slow_command(entry, now)).collect(),
        })
    }

    /// Its counters are as of the last status.
    pub fn volume_named(&self, name: &str) -> Option<status::Volume> {
        let index = self.config().volume_index(name)?;
        Some(report::volume(self.catalog.volume_slots()[index], &self.catalog, &self.volumes, &self.reports))
    }
}

/// Changes.
impl<P: Platform> Control<P> {
    /// Takes over the history of an earlier run, and stores it from now on. Call before the first turn.
    pub fn keep_history(&mut self, history: History, save: SaveHistory) {
        self.holds = Holds::with_history(history, save);
        self.holds.note_config(&self.catalog, &self.volumes);
    }

    /// Says whether there is such a connection.
    pub fn drop_connection(&mut self, id: u64, now: Time) -> bool {
        self.now = now;
        let exists = self.connections.find(id).is_some();
        if exists {
            self.close(id, Cause::Dropped);
        }
        exists
    }

    /// Closes a volume that is stale or has a failed flush, for what is at its path to be opened.
    pub fn reopen_volume(&mut self, uuid: Identity) {
        self.volumes.reopen(uuid, &mut self.cores, self.now);
        self.route_outputs();
    }

    /// The LUN for a volume that is added to this target without a number. `None` if all have been used.
    pub fn unused_lun(&self, target: &str) -> Option<u16> {
        let target = self.config().targets.iter().find(|other| other.name.eq_ignore_ascii_case(target))?;
        self.holds.history().unused_lun(target)
    }

    pub fn inventory(&self) -> Result<Inventory, &'static str> {
        if self.shutdown.is_some() {
            return Err(STOPPING);
        }
        let seen_by = |id| {
            let mappings = self.lun_map(id).map(LunMap::mappings).unwrap_or_default();
            mappings.iter().map(|mapping| mapping.volume).collect()
        };
        Ok(Inventory::take(&self.catalog, &self.volumes, &self.connections, self.holds.history().of_targets(), seen_by))
    }

    /// Binds the config's new listeners, and gives warnings. [`Self::revise`] or [`Self::abandon_revision`] must follow.
    pub fn prepare_revision(&mut self, config: &Config) -> Result<Vec<String>, String> {
        if self.shutdown.is_some() {
            return Err(STOPPING.into());
        }
        self.listeners.stage(config, self.catalog.listeners_mut())?;
        Ok(self.listeners.take_warnings())
    }

    pub fn abandon_revision(&mut self) {
        self.listeners.abandon(self.catalog.listeners_mut());
    }

    /// The next revision gives these disks another identity and no other data, so their sessions go on.
    pub fn expect_relabelling(&mut self, old_and_new: HashSet<(Uuid, Uuid)>) {
        self.holds.expect_relabelling(old_and_new);
    }

    pub fn revise(&mut self, revision: Revision, now: Time) {
        if self.shutdown.is_some() {
            self.free(revision);
            return;
        }
        self.now = now;
        let Revision { config, port_ids, volumes, targets } = revision;
        for (slot, _) in volumes.iter().filter(|(_, next)| matches!(next, NextVolume::New(_))) {
            self.reports.forget_volume(*slot);
        }
        let change = self.catalog.replace(config, port_ids, volumes.iter().map(|(slot, _)| *slot).collect(), targets);
        let volumes = revise_volumes(&mut self.volumes, volumes, &self.catalog, &change, &mut self.cores, now);
        self.route_outputs();
        let listeners_in_use = self.connections.iter().map(|connection| connection.arrival().listener).collect();
        self.listeners.commit(self.catalog.listeners_mut(), &mut self.fabric, &listeners_in_use);
        self.holds.note_config(&self.catalog, &self.volumes);
        self.review_connections(&change);
        self.holds.end_relabelling();
        self.listings_changed();
        self.route_outputs();
        // Last, so that a command which a lifted limit lets go meets the new access.
        let old_limits = self.io_limits.update(&self.catalog, &mut self.cores);
        let superseded = Superseded { volumes, _limits: old_limits, _config: change.old_config };
        self.revisions.ask_to_confirm(superseded, &mut self.cores);
    }

    fn review_connections(&mut self, change: &ConfigChange) {
        for id in review::without_tls_key(&self.connections, self.catalog.config()) {
            self.close(id, Cause::Reconfigured("this host no longer has a TLS key"));
        }
        let targets_in_use = self.connections.iter().filter_map(Connection::target).collect();
        let untouched = self.catalog.untouched_targets(change, &targets_in_use);
        let is_affected = |connection: &Connection| {
            !connection.is_closing() && connection.target().is_none_or(|slot| !untouched.contains(&slot))
        };
        let mut review = Review::new(&self.catalog);
        for id in self.connections.ids(is_affected) {
            // Its core may have ended a hold, and the message may still be on its way.
            self.update_known(id);
            let update = review.decide(self.connections.get(id), &self.catalog, &self.iscsi, &self.srp, &self.sessions);
            let outcome = update.and_then(|update| self.update_luns(id, update));
            self.route_outputs();
            match outcome {
                Ok(()) => self.update_known(id),
                Err(why) => self.close(id, Cause::Reconfigured(why)),
            }
        }
    }

    /// An error says why the connection must close.
    fn update_luns(&mut self, id: ConnectionId, update: LunUpdate) -> Result<(), &'static str> {
        match update {
            LunUpdate::Unchanged => Ok(()),
            LunUpdate::Namespaces(namespaces) => self.controllers.set_namespaces(id, namespaces, |controller| {
                self.holds.hold_namespaces(id, controller, &self.volumes);
            }),
            LunUpdate::Nexus(nexus) => {
                self.holds.hold_units(id, &nexus, self.iscsi.nexus(id).or(self.srp.nexus(id)), &self.volumes);
                if !self.connections.get(id).is_active() {
                    return Err(CHANGED_DURING_LOGIN);
                }
                self.iscsi.replace_nexus(id, &nexus);
                self.srp.replace_nexus(id, &nexus);
                self.notify(id, Notice::Nexus(nexus.into()));
                Ok(())
            }
        }
    }

    /// One core has the revision of this round in force.
    pub(super) fn revision_confirmed(&mut self, round: Round) {
        let Some(superseded) = self.revisions.acknowledge(round) else { return };
        for &slot in &superseded.volumes.to_cycle {
            self.volumes.cycle(slot, &mut self.cores, self.now);
        }
        self.free(superseded);
    }

    /// The last reference to a disk closes it, which may block. So each call has a lane of its own.
    fn free(&mut self, things: impl Send + 'static) {
        self.workers.run(Lane("free", self.cores.next_round()), move || {
            drop(things);
            Done::Freed
        });
    }

    /// Whether every core has the last revision in force, with its numbers saved, and whether
    /// the volumes that were removed from these slots are closed.
    pub fn revision_progress(&self, removed: &[u16]) -> (bool, bool) {
        let is_in_force = self.revisions.are_all_confirmed() && self.holds.is_settled();
        let are_closed =
            removed.iter().map(|&slot| self.volumes.get(slot)).all(|it| !it.is_removed() || it.is_vacant());
        (is_in_force, are_closed)
    }
}

/// Copies of volumes that are being served. `volumes/copies.rs` describes each.
impl<P: Platform> Control<P> {
    /// The volume of this name, if its disk is open.
    pub fn open_disk(&self, name: &str) -> Option<Arc<Volume>> {
        let volume = self.volumes.get(self.catalog.volume_slots()[self.config().volume_index(name)?]);
        Some(self.volumes.get(self.volumes.open_slot(volume.info().identity)?).volume().clone())
    }

    pub fn add_gate(&mut self, volume: &Volume, gate: Arc<Gate>) -> Option<Receipt> {
        self.volumes.add_gate(volume, gate, &mut self.cores)
    }

    pub fn pause(&mut self, gate: &Arc<Gate>, now: Time) -> Option<Receipt> {
        self.volumes.pause(gate, &mut self.cores, now)
    }

    pub fn close_paused(&mut self, gate: &Arc<Gate>, now: Time) {
        self.volumes.close_paused(gate, &mut self.cores, now);
    }

    pub fn remove_gate(&mut self, gate: &Arc<Gate>, now: Time) {
        self.volumes.remove_gate(gate, &mut self.cores, now);
    }

    /// Logs something that has happened outside the control core, and keeps it for `status`.
    pub fn note_event(&mut self, kind: &'static str, is_warning: bool, text: String, now: Time) {
        self.event_log.record(Event { kind, is_warning, text }, now);
    }
}

/// What a group decides. `volumes/owners.rs` describes each.
impl<P: Platform> Control<P> {
    pub fn set_owners(&mut self, owners: Owners, now: Time) {
        if self.shutdown.is_none() {
            self.volumes.set_owners(owners, self.catalog.port_ids(), &mut self.cores, now);
        }
    }

    pub fn take_record(
        &mut self,
        identity: Identity,
        geometry: Geometry,
        stored: StoredReservations,
        now: Time,
    ) -> Option<Receipt> {
        // The next process has the policies already, and must not be passed over.
        if self.pause.is_some() {
            return None;
        }
        self.volumes.take_record(identity, geometry, stored, self.catalog.port_ids(), &mut self.cores, now)
    }

    pub fn set_gateway_number(&mut self, number: u16) {
        self.controllers.set_gateway_number(Some(number));
    }
}

/// Stopping.
impl<P: Platform> Control<P> {
    pub fn stop(&mut self, now: Time) {
        if self.shutdown.is_some() || self.defers_stop() {
            return;
        }
        self.shutdown = Some(Shutdown::begin(now));
        self.listeners.close_sockets();
        self.fabric.stop();
        self.volumes.stop();
        self.cores.send_to_all(|| ToCore::Stop);
        for id in self.connections.ids(|connection| connection.stage() == Stage::Placed) {
            self.close(id, Cause::Shutdown);
        }
        self.controllers.stop();
        self.route_outputs();
    }

    /// `Some` once the process may exit. An error says which disks may not hold all that was written.
    pub fn stopped(&self) -> Option<Result<(), String>> {
        self.shutdown.as_ref()?.outcome(&self.volumes)
    }

    pub(super) fn advance_shutdown(&mut self) -> Time {
        let Self { shutdown: Some(shutdown), connections, volumes, holds, cores, fabric, now, .. } = self else {
            return Time::NEVER;
        };
        shutdown.advance(connections, volumes, holds, cores, fabric, *now)
    }

    /// The flush before a disk's closing has ended, for a stop or for a change.
    pub(super) fn volume_flushed(&mut self, slot: u16, is_durable: bool) {
        if let Some(shutdown) = &mut self.shutdown {
            shutdown.flushed(slot, is_durable, &self.volumes);
        }
        self.volumes.flushed(slot, &mut self.cores, self.now);
    }
}
