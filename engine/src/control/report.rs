//! Turns what the control core knows into the lists of a `status`. Counters are as the cores last reported them.

use std::cmp::Reverse;

use tiderace_bdev::BindingLimit;
use tiderace_config::{Scheme, Target};
use tiderace_rdma::{Fabric, ListenerState, Verbs};
use tiderace_reactor::Time;

use super::catalog::Catalog;
use super::connections::{Connection, Connections, SlowEntry, Stage};
use super::core_reports::CoreReports;
use super::holds::Holds;
use super::listener_table::ListenerEntry;
use super::sessions::Sessions;
use super::volumes::Volumes;
use crate::status::{self, AtMost};

/// Decides which items a list keeps when it is cut short.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Urgency {
    Normal,
    Notable,
    Fault,
}

impl Urgency {
    fn notable_if(is_notable: bool) -> Self {
        if is_notable { Self::Notable } else { Self::Normal }
    }
}

/// The `most` items of the highest urgency, in the order that they came in.
fn most_urgent<T>(items: impl Iterator<Item = T>, most: usize, urgency: impl Fn(&T) -> Urgency) -> Vec<T> {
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

/// About how much memory a status takes.
pub(super) fn estimate_bytes(catalog: &Catalog, connections: &Connections, at_most: AtMost) -> u64 {
    const BYTES_PER_ITEM: usize = 1536;
    let items = catalog.config().volumes.len().min(at_most.volumes)
        + catalog.config().targets.len().min(at_most.targets)
        + connections.count().min(at_most.connections);
    (items * BYTES_PER_ITEM) as u64
}

pub(super) fn totals(
    catalog: &Catalog,
    volumes: &Volumes,
    connections: &Connections,
    reports: &CoreReports,
) -> status::Totals {
    let config = catalog.config();
    let mut totals = status::Totals {
        listeners: catalog.listeners().open().count(),
        drained_listeners: catalog.listeners().open().filter(|entry| config.ports[entry.port()].drain).count(),
        targets: config.targets.len(),
        connections: connections.count(),
        ..status::Totals::default()
    };
    for slot in listed_volumes(catalog, volumes) {
        totals.volumes += 1;
        totals.drained_volumes += usize::from(volumes.get(slot).settings().drain);
        totals.limited_volumes += usize::from(reports.volume_counters(slot).limited_commands > 0);
        *totals.volume_states.entry(volumes.get(slot).state().0).or_default() += 1;
    }
    for connection in connections.iter() {
        *totals.connection_states.entry(connection_state(connection)).or_default() += 1;
    }
    totals
}

pub(super) fn listeners<V: Verbs>(catalog: &Catalog, fabric: &Fabric<V>, at_most: usize) -> Vec<status::Listener> {
    let describe = |entry: &ListenerEntry| {
        let (state, reason) = match entry.state(fabric) {
            ListenerState::Listening => ("listening", None),
            ListenerState::Waiting(reason) | ListenerState::Blocked(reason) => ("waiting", Some(reason)),
        };
        let port = &catalog.config().ports[entry.port()];
        status::Listener {
            url: entry.url().to_string(),
            port: port.name.clone(),
            port_id: catalog.port_ids()[entry.port()],
            state,
            reason,
            drain: port.drain,
        }
    };
    let urgency = |listener: &status::Listener| {
        if listener.state == "listening" { Urgency::notable_if(listener.drain) } else { Urgency::Fault }
    };
    most_urgent(catalog.listeners().open().map(describe), at_most, urgency)
}

/// The slots of the config's volumes, and then of those that have been removed and are not yet closed.
fn listed_volumes(catalog: &Catalog, volumes: &Volumes) -> impl Iterator<Item = u16> {
    let leaving = volumes.iter().filter(|(_, state)| state.is_removed() && !state.is_vacant()).map(|(slot, _)| slot);
    catalog.volume_slots().iter().copied().chain(leaving)
}

pub(super) fn volumes(
    catalog: &Catalog,
    volumes: &Volumes,
    reports: &CoreReports,
    at_most: usize,
) -> Vec<status::Volume> {
    let urgency = |&slot: &u16| {
        let state = volumes.get(slot);
        let counters = reports.volume_counters(slot);
        if counters.stuck || !matches!(state.state().0, "online" | "standby") {
            return Urgency::Fault;
        }
        Urgency::notable_if(state.settings().drain || counters.limited_commands > 0 || counters.disk_errors > 0)
    };
    let slots = most_urgent(listed_volumes(catalog, volumes), at_most, urgency);
    slots.into_iter().map(|slot| volume(slot, catalog, volumes, reports)).collect()
}

fn describe_limit(BindingLimit { key, target }: BindingLimit, catalog: &Catalog) -> String {
    match catalog.targets().find(|&(slot, _)| Some(slot) == target) {
        Some((_, target)) => format!("{key} of target {}", target.name),
        None => key.to_owned(),
    }
}

pub(super) fn volume(slot: u16, catalog: &Catalog, volumes: &Volumes, reports: &CoreReports) -> status::Volume {
    let volume = volumes.get(slot);
    let settings = volume.settings();
    let info = volume.info();
    let policy = volumes.policy(slot);
    let counters = reports.volume_counters(slot);
    let latency = reports.volume_latency(slot);
    let (state, reason) = volume.state();
    let path_states = if policy.paths.is_empty() {
        Vec::new()
    } else {
        catalog.port_ids().iter().map(|&port_id| policy.path(port_id)).collect()
    };
    status::Volume {
        name: settings.name.clone(),
        kind: info.kind,
        pool: settings.pool().map(str::to_owned),
        owner: volumes.owner(slot).map(str::to_owned),
        allocated_bytes: volume.volume().allocated_bytes(),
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
        waits_for: volume.waits_for(),
        limited_by: counters.binding_limit.map(|limit| describe_limit(limit, catalog)),
        direct: volume.volume().is_direct(),
        polled: volume.volume().is_polled(),
        paths: status::Paths { config: catalog.config().clone(), states: path_states },
        write_protected: policy.write_protected,
        write_cache: info.has_write_cache() && !policy.writes_through(),
        reservation: status::Reservation::of(policy),
        counters,
        read_latency_us: latency.reads.summary(),
        write_latency_us: latency.writes.summary(),
        read_latency_buckets: latency.reads,
        write_latency_buckets: latency.writes,
    }
}

pub(super) fn targets(catalog: &Catalog, at_most: AtMost) -> Vec<status::Target> {
    let config = catalog.config();
    let srp: Vec<_> = catalog.listeners().open().filter(|entry| entry.url().scheme == Scheme::Srp).collect();
    let describe = |(index, target): (usize, &Target)| status::Target {
        name: target.name.clone(),
        iqn: target.iqn.clone(),
        nqn: target.nqn.clone(),
        add_target: srp
            .iter()
            .filter(|entry| target.ports.binary_search(&entry.port()).is_ok())
            .take(at_most.listeners)
            .map(|entry| target.add_target_line(entry.url().address, &config.ports[entry.port()]))
            .collect(),
        drain: target.drain,
        max_iops: target.rates.iops,
        max_bytes_per_second: target.rates.bytes_per_second,
        lun_count: target.luns.len(),
        luns: status::Luns { config: config.clone(), target: index, at_most: at_most.luns },
    };
    let all = config.targets.iter().enumerate();
    let targets = most_urgent(all, at_most.targets, |(_, target)| Urgency::notable_if(target.drain));
    targets.into_iter().map(describe).collect()
}

fn connection_state(connection: &Connection) -> &'static str {
    if connection.is_closing() {
        "closing"
    } else if connection.is_active() {
        "active"
    } else {
        "login"
    }
}

/// The connections that a status lists. `is_held` says whether one is held off a LUN or NSID.
pub(super) fn listed_connections(
    connections: &Connections,
    at_most: usize,
    is_held: impl Fn(&Connection) -> bool,
) -> Vec<&Connection> {
    most_urgent(connections.iter(), at_most, |connection| {
        Urgency::notable_if(connection_state(connection) != "active" || is_held(connection))
    })
}

/// `held` are the LUNs or NSIDs that it is held off.
pub(super) fn connection<V: Verbs>(
    connection: &Connection,
    held: Vec<u32>,
    sessions: &Sessions,
    holds: &Holds,
    fabric: &Fabric<V>,
    now: Time,
) -> status::Connection {
    let id = connection.id();
    let arrival = connection.arrival();
    let driver_call = arrival.link().and_then(|link| fabric.waits_for(link));
    let waits_for = match connection.stage() {
        Stage::OnCore if connection.is_closing() => Some("its core to drop its commands"),
        Stage::OnCore if holds.delays_login(id) => Some("the state folder"),
        Stage::OnCore if sessions.is_held(id) => Some("the session that it replaces to close"),
        Stage::OnCore if !held.is_empty() => Some("its host to rediscover a LUN or NSID that is another disk now"),
        Stage::Draining if arrival.rdma.is_some() => driver_call.or(Some("its work requests to be flushed")),
        Stage::Draining => Some("its socket operations to be cancelled"),
        Stage::Placed if arrival.rdma.is_none() => Some("its TLS handshake"),
        Stage::Placed | Stage::OnCore | Stage::OffCore => driver_call,
    };
    status::Connection {
        id,
        listener: arrival.url.to_string(),
        peer: arrival.peer,
        device: arrival.rdma.as_ref().map(|link| link.device.clone()),
        core: connection.placement().core,
        state: connection_state(connection),
        initiator: connection.initiator().map(|initiator| initiator.name.clone()),
        target: connection.initiator().and_then(|initiator| initiator.target.clone()),
        waits_for,
        held,
        cause: connection.closing().map(|closing| closing.cause.to_string()),
        traffic: connection.traffic(),
        closing_seconds: connection.closing().map(|closing| now.since(closing.since).as_secs_f64()),
    }
}

pub(super) fn slow_command(SlowEntry { ended, volume, command: slow }: &SlowEntry, now: Time) -> status::SlowCommand {
    let (command, range) = slow.op.describe();
    status::SlowCommand {
        seconds_ago: now.since(*ended).as_secs_f64(),
        command,
        volume: volume.clone(),
        offset: range.map(|(offset, _)| offset),
        bytes: range.map(|(_, bytes)| bytes),
        aborted: slow.aborted,
        buffer_us: slow.buffer_us,
        fence_or_limit_us: slow.held_us,
        disk_us: slow.disk_us,
        fabric_us: slow.fabric_us,
    }
}
