//! Gathers the answer to `status`.

use std::cmp::Reverse;
use std::time::Duration;

use tiderace_bdev::{BindingLimit, SlowCommand, VolumeCounters};
use tiderace_config::{Listener, Scheme, Target};
use tiderace_rdma::ListenerState;
use tiderace_reactor::Time;
use tiderace_srp::DescriptorCounts;

use super::connections::{ConnectionId, Login, Record, Stage};
use super::{Control, Platform};
use crate::data::Report;
use crate::status::{self, AtMost, Status};

/// After this, a core that has not answered is shown with its last figures.
pub(super) const CORES_ANSWER_WITHIN: Duration = Duration::from_secs(1);

/// The `most` items of the highest urgency, in the order that they came in.
fn most_urgent<T>(items: impl Iterator<Item = T>, most: usize, urgency: impl Fn(&T) -> u8) -> Vec<T> {
    if most == 0 {
        return Vec::new();
    }
    let mut items = Vec::from_iter(items.enumerate());
    if items.len() > most {
        items.sort_by_cached_key(|(_, item)| Reverse(urgency(item)));
        items.truncate(most);
        items.sort_by_key(|(place, _)| *place);
    }
    items.into_iter().map(|(_, item)| item).collect()
}

fn connection_state(record: &Record) -> &'static str {
    match (record.ending, record.active) {
        (Some(_), _) => "closing",
        (None, true) => "active",
        (None, false) => "login",
    }
}

impl<P: Platform> Control<P> {
    /// Asks the cores for their figures. [`Self::take_status`] has the answer after some later turn.
    pub fn ask_for_status(&mut self, now: Time) {
        self.status_due.get_or_insert(now + CORES_ANSWER_WITHIN);
        self.ask_for_reports();
    }

    pub(super) fn ask_for_reports(&mut self) {
        let volumes = self.volumes.len();
        self.cores.iter_mut().for_each(|core| core.ask_for_report(volumes));
    }

    pub(super) fn take_report(&mut self, core: usize, report: Box<Report>) {
        for &(slot, traffic) in &report.connections {
            self.record(self.cores[core].occupant(slot)).traffic = traffic;
        }
        self.cores[core].take_report(report);
    }

    pub(super) fn note_slow(&mut self, id: ConnectionId, command: SlowCommand) {
        const KEPT: usize = 16;
        let volume = self.volumes.get(usize::from(command.volume)).map(|it| it.settings.name.clone());
        let entry = (self.now, volume.unwrap_or_default(), command);
        let slow = &mut self.record(id).slow;
        slow.push_front(entry);
        slow.truncate(KEPT);
    }

    /// Its traffic is as of the last status.
    pub fn connection_detail(&self, id: u64, now: Time) -> Option<status::ConnectionDetail> {
        let record = self.connections.get(&id)?;
        let slow = |(at, volume, it): &(Time, String, SlowCommand)| {
            let (command, range) = it.op.describe();
            status::SlowCommand {
                seconds_ago: now.since(*at).as_secs_f64(),
                command,
                volume: volume.clone(),
                offset: range.map(|(offset, _)| offset),
                bytes: range.map(|(_, bytes)| bytes),
                aborted: it.aborted,
                buffer_us: it.buffer_us,
                fence_or_limit_us: it.held_us,
                disk_us: it.disk_us,
                fabric_us: it.fabric_us,
            }
        };
        let negotiated =
            if let Login::Iscsi(it) = &record.login { it.login.negotiated() } else { record.negotiated.clone() };
        Some(status::ConnectionDetail {
            connection: self.connection_status(id, record),
            negotiated: negotiated.into_iter().collect(),
            slow_commands: record.slow.iter().map(slow).collect(),
        })
    }

    /// Whether the figures that were asked for are in, or are no longer waited for. It says so once.
    pub fn take_figures(&mut self) -> bool {
        self.status_due.take_if(|due| self.now >= *due || self.cores.iter().all(|core| !core.report_pending)).is_some()
    }

    pub fn take_status(&mut self) -> Option<Status> {
        self.take_figures().then(|| self.status(AtMost::ALL))
    }

    /// About how much memory [`Self::status`] takes.
    pub fn status_bytes(&self, at_most: AtMost) -> u64 {
        const BYTES_PER_ITEM: usize = 1024;
        let items = self.volume_slots.len().min(at_most.volumes)
            + self.config.targets.len().min(at_most.targets)
            + self.connections.len().min(at_most.connections);
        (items * BYTES_PER_ITEM) as u64
    }

    /// The slots of the config's volumes, and then of those that have been removed and are not yet closed.
    fn listed_volumes(&self) -> impl Iterator<Item = u16> + Clone {
        let leaving = (0..).zip(&self.volumes).filter(|(_, it)| it.removed && !it.is_vacant()).map(|(slot, _)| slot);
        self.volume_slots.iter().copied().chain(leaving)
    }

    /// Its counters are as of the last status.
    pub fn volume_named(&self, name: &str) -> Option<status::Volume> {
        let index = self.config.volumes.iter().position(|it| it.name.eq_ignore_ascii_case(name))?;
        Some(self.volume_status(self.volume_slots[index]))
    }

    fn totals(&self) -> status::Totals {
        let mut totals = status::Totals {
            listeners: self.listeners.open().count(),
            drained_listeners: self.listeners.open().filter(|entry| self.config.ports[entry.port].drain).count(),
            targets: self.config.targets.len(),
            connections: self.connections.len(),
            ..status::Totals::default()
        };
        for slot in self.listed_volumes() {
            totals.volumes += 1;
            totals.drained_volumes += usize::from(self.volumes[usize::from(slot)].settings.drain);
            totals.limited_volumes += usize::from(self.volume_counters(slot.into()).limited_commands > 0);
            *totals.volume_states.entry(self.volume_state(slot)).or_default() += 1;
        }
        for record in self.connections.values() {
            *totals.connection_states.entry(connection_state(record)).or_default() += 1;
        }
        totals
    }

    /// With the figures that the cores last gave.
    pub fn status(&self, at_most: AtMost) -> Status {
        let event = |event: &super::journal::Event| status::Event {
            seconds_ago: self.now.since(event.at).as_secs_f64(),
            kind: event.kind,
            text: event.text.clone(),
        };
        let mut srp_descriptors = DescriptorCounts::default();
        self.cores.iter().for_each(|core| srp_descriptors += core.report.descriptors);
        let volumes = most_urgent(self.listed_volumes(), at_most.volumes, |&slot| self.volume_urgency(slot));
        let connections = most_urgent(self.connections.iter(), at_most.connections, |&(&id, record)| {
            u8::from(connection_state(record) != "active" || !self.held_numbers(id).is_empty())
        });
        let listeners = self.listeners.open().map(|entry| self.describe_listener(entry));
        let listeners = most_urgent(listeners, at_most.listeners, |(_, port, state)| match state {
            ListenerState::Listening => self.config.ports[*port].drain.into(),
            _ => 2,
        });
        Status {
            version: env!("CARGO_PKG_VERSION"),
            node: self.config.node.clone(),
            uptime_seconds: self.now.since(Time::ZERO).as_secs(),
            totals: self.totals(),
            listeners: listeners.into_iter().map(|listener| self.listener_status(listener)).collect(),
            devices: self.fabric.devices(),
            volumes: volumes.into_iter().map(|slot| self.volume_status(slot)).collect(),
            targets: self.target_statuses(at_most),
            connections: connections.into_iter().map(|(&id, record)| self.connection_status(id, record)).collect(),
            cores: (0..self.cores.len()).map(|index| self.core_status(index)).collect(),
            srp_descriptors,
            quarantined_buffers: self.fabric.quarantined_buffers(),
            closed_connections: self.journal.closed_by_cause.clone(),
            events: self.journal.events.iter().map(event).collect(),
        }
    }

    fn listener_status(&self, (listener, port, state): (Listener, usize, ListenerState)) -> status::Listener {
        let (state, reason) = match state {
            ListenerState::Listening => ("listening", None),
            ListenerState::Waiting(reason) | ListenerState::Blocked(reason) => ("waiting", Some(reason)),
        };
        let drain = self.config.ports[port].drain;
        let (port, port_id) = (self.config.ports[port].name.clone(), self.port_ids[port]);
        status::Listener { url: listener.to_string(), port, port_id, state, reason, drain }
    }

    /// As the cores last reported them.
    pub(super) fn volume_counters(&self, index: usize) -> VolumeCounters {
        let mut counters = VolumeCounters::default();
        self.cores.iter().filter_map(|core| core.report.volumes.get(index)).for_each(|of_core| counters += *of_core);
        counters
    }

    fn volume_state(&self, slot: u16) -> &'static str {
        self.volumes[usize::from(slot)].state().0
    }

    fn volume_urgency(&self, slot: u16) -> u8 {
        let counters = self.volume_counters(slot.into());
        if counters.stuck || self.volume_state(slot) != "online" {
            return 2;
        }
        u8::from(
            self.volumes[usize::from(slot)].settings.drain || counters.limited_commands > 0 || counters.disk_errors > 0,
        )
    }

    fn describe_limit(&self, BindingLimit { key, target }: BindingLimit) -> String {
        let index = target.and_then(|slot| self.target_slots.iter().position(|&it| it == slot));
        match index {
            Some(index) => format!("{key} of target {}", self.config.targets[index].name),
            None => key.to_owned(),
        }
    }

    fn volume_status(&self, slot: u16) -> status::Volume {
        let (setup, policy) = (&self.volumes[usize::from(slot)], self.policies.of(slot));
        let (settings, info, counters) = (&setup.settings, setup.volume.info, self.volume_counters(slot.into()));
        let (state, reason) = setup.state();
        status::Volume {
            name: settings.name.clone(),
            kind: info.kind,
            path: settings.path().map(|path| path.to_string_lossy().into_owned()),
            bytes: info.geometry.bytes(),
            block_size: info.geometry.block_size,
            read_only: info.read_only,
            uuid: uuid::Uuid::from_bytes(info.identity.0),
            state,
            max_iops: settings.rates.iops,
            max_bytes_per_second: settings.rates.bytes_per_second,
            reason,
            drain: settings.drain,
            waits_for: setup.waits_for(),
            limited_by: counters.binding_limit.map(|limit| self.describe_limit(limit)),
            direct: setup.volume.is_direct(),
            polled: setup.volume.is_polled(),
            paths: status::Paths {
                config: self.config.clone(),
                states: match policy.paths.is_empty() {
                    true => Vec::new(),
                    false => self.port_ids.iter().map(|&id| policy.path(id)).collect(),
                },
            },
            write_protected: policy.write_protected,
            write_cache: info.has_write_cache() && !policy.writes_through(),
            reservation: status::Reservation::of(policy),
            counters,
        }
    }

    fn target_statuses(&self, at_most: AtMost) -> Vec<status::Target> {
        let srp = Vec::from_iter(self.listeners().filter(|(listener, ..)| listener.scheme == Scheme::Srp));
        let status = |(index, target): (usize, &Target)| status::Target {
            name: target.name.clone(),
            iqn: target.iqn.clone(),
            nqn: target.nqn.clone(),
            add_target: srp
                .iter()
                .filter(|(_, port, _)| target.ports.binary_search(port).is_ok())
                .take(at_most.listeners)
                .map(|(listener, port, _)| target.add_target_line(listener.address, &self.config.ports[*port]))
                .collect(),
            drain: target.drain,
            max_iops: target.rates.iops,
            max_bytes_per_second: target.rates.bytes_per_second,
            lun_count: target.luns.len(),
            luns: status::Luns { config: self.config.clone(), target: index, at_most: at_most.luns },
        };
        let targets = most_urgent(self.config.targets.iter().enumerate(), at_most.targets, |(_, it)| it.drain.into());
        targets.into_iter().map(status).collect()
    }

    fn connection_status(&self, id: u64, record: &Record) -> status::Connection {
        let Record { arrival, who, ending, .. } = record;
        let in_call = arrival.rdma.as_ref().and_then(|(link, _)| self.fabric.waits_for(*link));
        let held = self.held_numbers(id);
        let waits_for = match record.stage {
            Stage::OnCore if ending.is_some() => Some("its core to drop its commands"),
            Stage::OnCore if self.holds.delays_login(id) => Some("the state folder"),
            Stage::OnCore if self.sessions.is_held(id) => Some("the session that it replaces to close"),
            Stage::OnCore if !held.is_empty() => Some("its host to rediscover a LUN or NSID that is another disk now"),
            Stage::Draining if arrival.rdma.is_some() => in_call.or(Some("its work requests to be flushed")),
            Stage::Draining => Some("its socket operations to be cancelled"),
            Stage::Placed | Stage::OnCore | Stage::OffCore => in_call,
        };
        status::Connection {
            id,
            listener: self.listeners.entries[arrival.listener].listener.to_string(),
            peer: arrival.peer,
            device: arrival.rdma.as_ref().map(|(_, device)| device.clone()),
            core: record.placement.core,
            state: connection_state(record),
            initiator: who.as_ref().map(|who| who.initiator.clone()),
            target: who.as_ref().and_then(|who| who.target.clone()),
            waits_for,
            held,
            cause: ending.map(|(cause, _)| cause.to_string()),
            traffic: record.traffic,
            closing_seconds: ending.map(|(_, since)| self.now.since(since).as_secs_f64()),
        }
    }

    fn core_status(&self, index: usize) -> status::Core {
        let (core, mut counters) = (&self.cores[index], VolumeCounters::default());
        core.report.volumes.iter().for_each(|of_volume| counters += *of_volume);
        let storage = core.report.storage;
        counters.traffic = storage.map(|storage| storage.traffic).unwrap_or_default();
        status::Core {
            index,
            cpu: self.config.runtime.cores[index],
            responding: !core.report_pending,
            counters,
            turns: core.report.turns,
            read_latency_us: storage.map(|storage| storage.read_latency).unwrap_or_default(),
            write_latency_us: storage.map(|storage| storage.write_latency).unwrap_or_default(),
            pool: storage.map(|storage| status::Pool { stats: storage.pool, waits: storage.buffer_waits }),
        }
    }
}
