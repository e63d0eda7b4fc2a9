//! Follows which disk each host knows under each LUN or NSID, and holds it off a number that now names another.
//!
//! The command sets decide when a host has rediscovered a number. What hosts know is stored, because they keep their
//! devices through a reconnect and a restart of the target.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use tiderace_handover::KnownAs;
use tiderace_nvme::Controller;
use tiderace_reactor::{Cause, Time};
use tiderace_scsi::{Lineage, Nexus};
use uuid::Uuid;

use super::catalog::Catalog;
use super::connections::Connection;
use super::event_log::{Event, EventLog};
use super::history_store::{HistorySaved, HistoryStore, SaveHistory, SaveJob};
use super::ids::ConnectionId;
use super::volumes::Volumes;
use crate::numbers::{DiskMap, History, HostPort};

const LOGGED_NUMBERS: usize = 8;

/// What gives a host its LUNs or NSIDs.
#[derive(Clone, Copy)]
pub(super) enum LunMap<'a> {
    Scsi(&'a Nexus),
    Nvme(&'a Controller),
}

/// A LUN or NSID that a host sees.
pub(super) struct Mapping {
    pub number: u32,
    pub volume: u16,
    pub is_held: bool,
}

impl LunMap<'_> {
    /// In the order of their numbers.
    pub fn mappings(self) -> Vec<Mapping> {
        match self {
            Self::Scsi(nexus) => nexus
                .holds()
                .map(|(unit, is_held)| Mapping { number: unit.number.into(), volume: unit.volume, is_held })
                .collect(),
            Self::Nvme(controller) => controller
                .holds()
                .map(|(namespace, is_held)| Mapping { number: namespace.id, volume: namespace.volume, is_held })
                .collect(),
        }
    }

    fn lineage(self) -> Lineage {
        match self {
            Self::Scsi(nexus) => nexus.lineage(),
            Self::Nvme(_) => Lineage::Resumed,
        }
    }
}

/// A SCSI connection, or the admin queue of an NVMe controller.
struct Session {
    port: Arc<HostPort>,
    known: Arc<DiskMap>,
    /// `known` is that of other ports of its host, and it may yet turn out to be new.
    is_guessed: bool,
    /// Its login waits for this version of the history to be stored.
    awaited_version: u64,
    /// The held numbers that the log has named.
    logged: Vec<u32>,
}

#[derive(Default)]
pub(super) struct Holds {
    history: History,
    store: HistoryStore,
    sessions: BTreeMap<ConnectionId, Session>,
    /// How many sessions each port has.
    connected: HashMap<Arc<HostPort>, usize>,
    /// During a revision: the old and the new identity of each disk that keeps its data under another.
    relabelled: HashSet<(Uuid, Uuid)>,
    /// How far the history's clock has been moved.
    caught_up_to: Time,
}

fn disk_of(volumes: &Volumes, slot: u16) -> Uuid {
    Uuid::from_bytes(volumes.get(slot).info().identity.0)
}

impl Holds {
    /// Takes over the history of an earlier run, and stores it from now on.
    pub fn with_history(history: History, save: SaveHistory) -> Self {
        Self { store: HistoryStore::new(history.clone(), save), history, ..Self::default() }
    }

    pub fn history(&self) -> &History {
        &self.history
    }

    pub fn delays_login(&self, id: ConnectionId) -> bool {
        self.sessions.get(&id).is_some_and(|session| self.store.is_awaited(session.awaited_version))
    }

    /// Whether there is no save that is worth waiting for.
    pub fn is_settled(&self) -> bool {
        !self.store.is_awaited(self.store.version())
    }

    /// Call before the history is asked or told when a host was seen.
    fn catch_up(&mut self, now: Time) {
        self.history.pass_time(now.since(self.caught_up_to));
        self.caught_up_to = now;
    }

    fn host_came_or_went(&mut self, now: Time) {
        self.catch_up(now);
        self.store.host_came_or_went(now);
    }

    /// Until [`Self::end_relabelling`], these disks have another identity and no other data, so nobody is held.
    pub fn expect_relabelling(&mut self, old_and_new: HashSet<(Uuid, Uuid)>) {
        self.relabelled = old_and_new;
    }

    pub fn end_relabelling(&mut self) {
        self.relabelled.clear();
    }

    /// A config has come into force.
    pub fn note_config(&mut self, catalog: &Catalog, volumes: &Volumes) {
        let disks: Vec<Uuid> = catalog.volume_slots().iter().map(|&slot| disk_of(volumes, slot)).collect();
        if self.history.note_config(catalog.config(), &disks) {
            self.store.note_change();
        }
    }

    /// The LUNs or NSIDs that a connection is held off.
    pub fn held_numbers(&self, id: ConnectionId, map: LunMap) -> Vec<u32> {
        if self.sessions.get(&id).is_none_or(|session| session.logged.is_empty() && !session.is_guessed) {
            return Vec::new();
        }
        map.mappings().iter().filter(|mapping| mapping.is_held).map(|mapping| mapping.number).collect()
    }

    fn knows_another_disk(&self, id: ConnectionId, number: u32, disk: Uuid) -> bool {
        let known = self.sessions.get(&id).and_then(|session| session.known.get(&number));
        known.is_some_and(|&known| known != disk && !self.relabelled.contains(&(known, disk)))
    }

    /// A host has been admitted, and cannot send a command yet. `joins` is a connection whose nexus this one shares.
    pub fn begin_session(&mut self, connection: &Connection, path: String, joins: Option<ConnectionId>, now: Time) {
        let Some(port) = host_port(connection, path) else { return };
        self.host_came_or_went(now);
        let mut known = self.history.known_to(&port);
        let mut is_guessed = false;
        if known.is_none() {
            known = self.history.known_to_siblings(&port, |other| self.connected.contains_key(other));
            is_guessed = known.is_some();
            self.store.note_change();
        }
        let known = self.history.remember(&port, known.unwrap_or_default());
        let joined = joins.and_then(|other| self.sessions.get(&other));
        let logged = joined.map(|other| other.logged.clone()).unwrap_or_default();
        *self.connected.entry(port.clone()).or_default() += 1;
        self.sessions.insert(connection.id(), Session { port, known, is_guessed, awaited_version: 0, logged });
    }

    /// The session's login is to wait until all that its host knows by now has been stored.
    pub fn delay_login(&mut self, id: ConnectionId) {
        if let Some(session) = self.sessions.get_mut(&id) {
            session.awaited_version = self.store.version();
        }
    }

    /// Holds those units of a session's first nexus that its host knows as other disks.
    pub fn hold_first_units(&self, id: ConnectionId, nexus: &Nexus, volumes: &Volumes, now: Time) {
        let Some(session) = self.sessions.get(&id) else { return };
        self.hold_units(id, nexus, None, volumes);
        nexus.begin_scan(now);
        nexus.set_lineage(if session.is_guessed { Lineage::Undecided } else { Lineage::Resumed });
    }

    /// The same for the units that a nexus has gained since `before`.
    pub fn hold_units(&self, id: ConnectionId, nexus: &Nexus, before: Option<&Nexus>, volumes: &Volumes) {
        nexus.hold(|unit| {
            before.is_none_or(|before| !before.has(unit))
                && self.knows_another_disk(id, unit.number.into(), disk_of(volumes, unit.volume))
        });
    }

    /// Holds those namespaces of an admin queue's controller that the host knows as other disks.
    pub fn hold_namespaces(&self, admin: ConnectionId, controller: &mut Controller, volumes: &Volumes) {
        controller.hold(|namespace| self.knows_another_disk(admin, namespace.id, disk_of(volumes, namespace.volume)));
    }

    /// Takes every disk that a session may use as known to its host, and logs any new hold.
    pub fn update_known(
        &mut self,
        connection: &Connection,
        map: LunMap,
        volumes: &Volumes,
        log: &mut EventLog,
        now: Time,
    ) {
        let Some(session) = self.sessions.get_mut(&connection.id()) else { return };
        let lineage = map.lineage();
        let mut known = session.known.clone();
        if session.is_guessed && lineage == Lineage::Fresh {
            session.is_guessed = false;
            known = Arc::default();
        }
        let mut held = Vec::new();
        for Mapping { number, volume, is_held } in map.mappings() {
            let disk = disk_of(volumes, volume);
            if is_held {
                held.push(number);
            } else if known.get(&number) != Some(&disk) {
                Arc::make_mut(&mut known).insert(number, disk);
            }
        }
        if !Arc::ptr_eq(&known, &session.known) && known != session.known {
            session.known = self.history.remember(&session.port, known);
            self.store.note_change();
        }
        if lineage != Lineage::Undecided {
            if let Some(event) = describe_holds(connection, map, &session.logged, &held) {
                log.record(event, now);
            }
            session.logged = held;
        }
    }

    /// A connection takes no more commands. A host that has logged out or shut its controller down keeps no device.
    pub fn end_session(&mut self, connection: &Connection, controller: Option<&Controller>, now: Time) {
        let Some(Session { port, .. }) = self.sessions.remove(&connection.id()) else { return };
        self.host_came_or_went(now);
        if let Some(sessions) = self.connected.get_mut(&port)
            && *sessions > 1
        {
            *sessions -= 1;
            return;
        }
        self.connected.remove(&port);
        let has_logged_out = connection.closing().is_some_and(|closing| closing.cause == Cause::LoggedOut);
        if has_logged_out || controller.is_some_and(Controller::was_shut_down) {
            self.history.forget(&port);
            self.store.note_change();
        } else {
            self.history.note_seen(&port);
        }
    }

    /// A job that stores what has changed, if one is due.
    pub fn next_save(&mut self, now: Time) -> Option<SaveJob> {
        if !self.store.is_save_due(now) {
            return None;
        }
        self.catch_up(now);
        self.store.begin_save(&mut self.history, &self.connected, now)
    }

    /// Says when to call again if nothing else happens.
    pub fn advance(&mut self, now: Time) -> Time {
        self.store.advance(now)
    }

    pub fn saved(&mut self, saved: HistorySaved, log: &mut EventLog, now: Time) {
        if let Err(why) = self.store.end_save(saved, &mut self.history, now) {
            let text = format!("a restart would forget which disks the hosts know: {why}");
            log.record(Event::warning("state_error", text), now);
        }
    }
}

/// What hosts know goes on through an upgrade.
impl Holds {
    pub fn is_saving(&self) -> bool {
        self.store.is_saving()
    }

    /// Before the history is handed over, since some of the hosts that are connected will have to come back.
    pub fn note_all_seen(&mut self, now: Time) {
        self.catch_up(now);
        for port in self.connected.keys() {
            self.history.note_seen(port);
        }
    }

    pub fn save_session(&self, id: ConnectionId) -> Option<KnownAs> {
        let Session { port, is_guessed, logged, .. } = self.sessions.get(&id)?;
        Some(KnownAs { path: port.path.clone(), is_guessed: *is_guessed, logged: logged.clone() })
    }

    /// With the history of another process, which may not have stored all of it.
    pub fn resumed(history: History, save: SaveHistory, now: Time) -> Self {
        let mut holds = Self { caught_up_to: now, ..Self::with_history(history, save) };
        holds.store.host_came_or_went(now);
        holds.store.note_change();
        holds
    }

    pub fn resume_session(&mut self, connection: &Connection, KnownAs { path, is_guessed, logged }: &KnownAs) {
        let Some(port) = host_port(connection, path.clone()) else { return };
        let known = self.history.known_to(&port).unwrap_or_default();
        *self.connected.entry(port.clone()).or_default() += 1;
        let session = Session { port, known, is_guessed: *is_guessed, awaited_version: 0, logged: logged.clone() };
        self.sessions.insert(connection.id(), session);
    }
}

/// `None` for discovery.
fn host_port(connection: &Connection, path: String) -> Option<Arc<HostPort>> {
    let initiator = connection.initiator()?;
    Some(Arc::new(HostPort { target: initiator.target.clone()?, host: initiator.name.clone(), path }))
}

/// What the log is to say, when a host's held numbers go from `before` to `held`.
fn describe_holds(connection: &Connection, map: LunMap, before: &[u32], held: &[u32]) -> Option<Event> {
    if held.is_empty() && !before.is_empty() {
        return Some(Event::info("host_released", format!("{connection} is no longer held")));
    }
    let new: Vec<&u32> = held.iter().filter(|number| before.binary_search(number).is_err()).collect();
    if new.is_empty() {
        return None;
    }
    let mut numbers = Vec::from_iter(new.iter().take(LOGGED_NUMBERS).map(ToString::to_string)).join(", ");
    if new.len() > LOGGED_NUMBERS {
        numbers += &format!(" and {} more", new.len() - LOGGED_NUMBERS);
    }
    let (kind, fix) = match map {
        LunMap::Nvme(_) => ("NSID", "Linux does so by itself, or after `nvme ns-rescan`"),
        LunMap::Scsi(_) => (
            "LUN",
            "on Linux, stop using the old device, run `echo 1 >/sys/block/sdX/device/delete`, and then \
             `echo - - - >/sys/class/scsi_host/hostN/scan`",
        ),
    };
    let text = format!(
        "{connection} knows another disk as {kind} {numbers}, so its I/O there fails until it rediscovers that; {fix}"
    );
    Some(Event::warning("host_held", text))
}
