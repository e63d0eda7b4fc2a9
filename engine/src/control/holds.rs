//! Follows which disk each host knows under each LUN or NSID, and holds it off a number that now names another.
//!
//! The command sets decide when a host has rediscovered a number. What hosts know is stored, because they keep their
//! devices through a reconnect and a restart of the target.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tiderace_nvme::Controller;
use tiderace_reactor::{Cause, Lane, Time, Workers};
use tiderace_scsi::{Lineage, Nexus};
use uuid::Uuid;

use super::connections::{ConnectionId, Login};
use super::{Control, Done, Platform};
use crate::numbers::{DiskMap, History, HostPort, SIBLING_WINDOW};

/// A login waits until what its host is about to learn has been stored, but not for a save that takes longer.
const SAVED_WITHIN: Duration = Duration::from_secs(1);
const SAVE_AGAIN_AFTER: Duration = Duration::from_secs(10);
const LOGGED_NUMBERS: usize = 8;

/// Returns once the history would survive a loss of power. It runs on a worker.
pub type SaveHistory = Arc<dyn Fn(&History) -> Result<(), String> + Send + Sync>;

/// The workers' copy of the history, and what stores it.
struct Store {
    history: Mutex<History>,
    save: SaveHistory,
}

pub struct HistorySaved {
    outcome: Result<(), String>,
    /// To keep within the history's limits.
    forgotten: Vec<Arc<HostPort>>,
}

/// A SCSI connection, or the admin queue of an NVMe controller.
struct Session {
    port: Arc<HostPort>,
    known: Arc<DiskMap>,
    /// `known` is that of other ports of its host, and it may yet turn out to be new.
    is_guessed: bool,
    /// Its login waits for this many changes to be saved.
    needs_saved: u64,
    /// The held numbers that the log has named.
    logged: Vec<u32>,
}

/// A number that a session sees.
struct Seen {
    number: u32,
    volume: u16,
    is_held: bool,
}

struct Saving {
    changes: u64,
    /// `None` once it has passed.
    deadline: Option<Time>,
}

#[derive(Default)]
pub(super) struct Holds {
    history: History,
    /// Without it, the history lasts as long as the process.
    store: Option<Arc<Store>>,
    sessions: BTreeMap<ConnectionId, Session>,
    /// How many sessions each port has.
    connected: HashMap<Arc<HostPort>, usize>,
    /// During a revision: the old and the new identity of each disk that keeps its data under another.
    pub relabelled: HashSet<(Uuid, Uuid)>,
    /// Counts the changes of the history.
    changes: u64,
    /// How many of them the last save had, whether or not it succeeded.
    saved: u64,
    saving: Option<Saving>,
    /// After a save that has failed.
    retry_at: Option<Time>,
    /// When a save would show a later process that the hosts that have left are no siblings of those that stay.
    refresh_at: Option<Time>,
    /// How far the history's clock has been moved.
    caught_up_to: Time,
}

impl Holds {
    /// Call before the history is asked or told when a host was seen.
    fn catch_up(&mut self, now: Time) {
        self.history.pass_time(now.since(self.caught_up_to));
        self.caught_up_to = now;
    }

    fn host_came_or_went(&mut self, now: Time) {
        self.catch_up(now);
        self.refresh_at = self.store.is_some().then_some(now + SIBLING_WINDOW + SAVED_WITHIN);
    }

    fn next_timed_save(&self) -> Time {
        self.retry_at.or(self.refresh_at).unwrap_or(Time::NEVER)
    }

    fn awaits(&self, changes: u64) -> bool {
        let is_overdue = self.saving.as_ref().is_some_and(|saving| saving.deadline.is_none());
        self.store.is_some() && changes > self.saved && !is_overdue
    }

    pub fn delays_login(&self, id: ConnectionId) -> bool {
        self.sessions.get(&id).is_some_and(|session| self.awaits(session.needs_saved))
    }

    /// Whether there is no save that is worth waiting for.
    pub fn is_settled(&self) -> bool {
        !self.awaits(self.changes)
    }
}

impl<P: Platform> Control<P> {
    /// Takes over the history of an earlier run, and stores it from now on. Call before the first turn.
    pub fn keep_history(&mut self, history: History, save: SaveHistory) {
        let store = Store { history: history.clone().into(), save };
        self.holds = Holds { history, store: Some(store.into()), ..Holds::default() };
        self.note_numbers();
    }

    pub(super) fn history(&self) -> &History {
        &self.holds.history
    }

    /// The LUN for a volume that is added to this target without a number. `None` if all have been used.
    pub fn unused_lun(&self, target: &str) -> Option<u16> {
        self.holds.history.unused_lun(self.config.targets.iter().find(|it| it.name.eq_ignore_ascii_case(target))?)
    }

    /// The next revision gives these disks another identity and no other data, so their sessions go on.
    pub fn expect_relabelling(&mut self, old_and_new: HashSet<(Uuid, Uuid)>) {
        self.holds.relabelled = old_and_new;
    }

    fn disk(&self, volume: u16) -> Uuid {
        Uuid::from_bytes(self.volumes[usize::from(volume)].volume.info.identity.0)
    }

    /// A config has come into force.
    pub(super) fn note_numbers(&mut self) {
        let disks = Vec::from_iter(self.volume_slots.iter().map(|&slot| self.disk(slot)));
        if self.holds.history.note_config(&self.config, &disks) {
            self.holds.changes += 1;
        }
    }

    pub(super) fn nexus_of(&self, id: ConnectionId) -> Option<&Nexus> {
        match &self.connections.get(&id)?.login {
            Login::Iscsi(it) => it.login.nexus.as_ref(),
            Login::Srp(it) => Some(&it.nexus),
            Login::Nvme(_) => None,
        }
    }

    fn controller_of(&self, id: ConnectionId) -> Option<&Controller> {
        let (controller, _) = self.membership(id).filter(|(_, queue)| *queue == 0)?;
        Some(&self.controllers.all[&controller].controller)
    }

    fn seen_by(&self, id: ConnectionId) -> Vec<Seen> {
        let units = self.nexus_of(id).into_iter().flat_map(Nexus::holds);
        let units = units.map(|(unit, is_held)| Seen { number: unit.number.into(), volume: unit.volume, is_held });
        let namespaces = self.controller_of(id).into_iter().flat_map(Controller::holds);
        units.chain(namespaces.map(|(it, is_held)| Seen { number: it.id, volume: it.volume, is_held })).collect()
    }

    /// The LUNs or NSIDs that a connection is held off.
    pub(super) fn held_numbers(&self, id: ConnectionId) -> Vec<u32> {
        if self.holds.sessions.get(&id).is_none_or(|session| session.logged.is_empty() && !session.is_guessed) {
            return Vec::new();
        }
        self.seen_by(id).iter().filter(|seen| seen.is_held).map(|seen| seen.number).collect()
    }

    fn knows_another_disk(&self, id: ConnectionId, number: u32, volume: u16) -> bool {
        let known = self.holds.sessions.get(&id).and_then(|session| session.known.get(&number));
        let disk = self.disk(volume);
        known.is_some_and(|&known| known != disk && !self.holds.relabelled.contains(&(known, disk)))
    }

    /// Holds those units of a new nexus, or of the successor to `before`, that the host knows as other disks.
    pub(super) fn hold_units(&self, id: ConnectionId, nexus: &Nexus, before: Option<&Nexus>) {
        nexus.hold(|unit| {
            before.is_none_or(|before| !before.has(unit))
                && self.knows_another_disk(id, unit.number.into(), unit.volume)
        });
    }

    /// Holds those namespaces of an admin queue's controller that the host knows as other disks.
    pub(super) fn hold_namespaces(&mut self, admin: ConnectionId) {
        let Some((controller, 0)) = self.membership(admin) else { return };
        let mut stale = self.seen_by(admin);
        stale.retain(|seen| self.knows_another_disk(admin, seen.number, seen.volume));
        if let Some(it) = self.controllers.all.get_mut(&controller) {
            it.controller.hold(|namespace| stale.binary_search_by_key(&namespace.id, |seen| seen.number).is_ok());
        }
    }

    /// A host has been admitted, and cannot send a command yet. `joins` is a connection whose nexus this one shares.
    pub(super) fn meet_host(&mut self, id: ConnectionId, path: String, joins: Option<ConnectionId>) {
        let Some(who) = &self.connections[&id].who else { return };
        let Some(target) = who.target.clone() else { return };
        let port = Arc::new(HostPort { target, host: who.initiator.clone(), path });
        let holds = &mut self.holds;
        holds.host_came_or_went(self.now);
        let own = holds.history.known_to(&port);
        let is_connected = |other: &HostPort| holds.connected.contains_key(other);
        let guess = if own.is_none() { holds.history.known_to_siblings(&port, is_connected) } else { None };
        let is_guessed = guess.is_some();
        holds.changes += u64::from(own.is_none());
        let known = holds.history.remember(&port, own.or(guess).unwrap_or_default());
        let logged = joins.and_then(|other| holds.sessions.get(&other)).map(|other| other.logged.clone());
        *holds.connected.entry(port.clone()).or_default() += 1;
        holds
            .sessions
            .insert(id, Session { port, known, is_guessed, needs_saved: 0, logged: logged.unwrap_or_default() });

        if let Some(nexus) = self.nexus_of(id).filter(|_| joins.is_none()) {
            self.hold_units(id, nexus, None);
            nexus.begin_scan(self.now);
            nexus.set_lineage(if is_guessed { Lineage::Undecided } else { Lineage::Resumed });
        }
        self.hold_namespaces(id);
        self.update_known(id);
        let changes = self.holds.changes;
        self.holds.sessions.entry(id).and_modify(|session| session.needs_saved = changes);
    }

    /// Takes every disk that a session may use as known to its host, and logs any new hold.
    pub(super) fn update_known(&mut self, id: ConnectionId) {
        let Some(mut session) = self.holds.sessions.remove(&id) else { return };
        let lineage = self.nexus_of(id).map_or(Lineage::Resumed, Nexus::lineage);
        let mut known = session.known.clone();
        if session.is_guessed && lineage == Lineage::Fresh {
            session.is_guessed = false;
            known = Arc::default();
        }
        let mut held = Vec::new();
        for Seen { number, volume, is_held } in self.seen_by(id) {
            if is_held {
                held.push(number);
            } else if known.get(&number) != Some(&self.disk(volume)) {
                Arc::make_mut(&mut known).insert(number, self.disk(volume));
            }
        }
        if !Arc::ptr_eq(&known, &session.known) && known != session.known {
            session.known = self.holds.history.remember(&session.port, known);
            self.holds.changes += 1;
        }
        if lineage != Lineage::Undecided {
            self.log_holds(id, &session.logged, &held);
            session.logged = held;
        }
        self.holds.sessions.insert(id, session);
    }

    fn log_holds(&mut self, id: ConnectionId, before: &[u32], held: &[u32]) {
        if held.is_empty() && !before.is_empty() {
            self.journal.record("host_released", false, format!("{} is no longer held", self.describe(id)), self.now);
        }
        let new = Vec::from_iter(held.iter().filter(|number| before.binary_search(number).is_err()));
        if new.is_empty() {
            return;
        }
        let mut numbers = Vec::from_iter(new.iter().take(LOGGED_NUMBERS).map(ToString::to_string)).join(", ");
        if new.len() > LOGGED_NUMBERS {
            numbers += &format!(" and {} more", new.len() - LOGGED_NUMBERS);
        }
        let (kind, fix) = match self.connections[&id].login {
            Login::Nvme(_) => ("NSID", "Linux does so by itself, or after `nvme ns-rescan`"),
            _ => (
                "LUN",
                "on Linux, stop using the old device, run `echo 1 >/sys/block/sdX/device/delete`, and then \
                 `echo - - - >/sys/class/scsi_host/hostN/scan`",
            ),
        };
        let line = format!(
            "{} knows another disk as {kind} {numbers}, so its I/O there fails until it rediscovers that; {fix}",
            self.describe(id)
        );
        self.journal.record("host_held", true, line, self.now);
    }

    /// A connection takes no more commands. A host that has logged out or shut its controller down keeps no device.
    pub(super) fn part_with_host(&mut self, id: ConnectionId) {
        let Some(Session { port, .. }) = self.holds.sessions.remove(&id) else { return };
        self.holds.host_came_or_went(self.now);
        let has_detached = matches!(self.connections[&id].ending, Some((Cause::LoggedOut, _)))
            || self.controller_of(id).is_some_and(Controller::was_shut_down);
        let sessions = self.holds.connected.entry(port.clone()).or_insert(1);
        *sessions -= 1;
        if *sessions == 0 {
            self.holds.connected.remove(&port);
            if has_detached {
                self.holds.history.forget(&port);
                self.holds.changes += 1;
            } else {
                self.holds.history.note_seen(&port);
            }
        }
    }

    /// Saves what has changed, one save at a time. Says when to call again if nothing else happens.
    pub(super) fn advance_holds(&mut self) -> Time {
        let now = self.now;
        let holds = &mut self.holds;
        for timer in [&mut holds.retry_at, &mut holds.refresh_at] {
            holds.changes += u64::from(timer.take_if(|at| *at <= now).is_some());
        }
        if holds.saving.is_none() && holds.changes > holds.saved {
            holds.catch_up(now);
            match holds.store.clone() {
                Some(store) => {
                    holds.saving = Some(Saving { changes: holds.changes, deadline: Some(now + SAVED_WITHIN) });
                    let update = holds.history.take_update(holds.connected.keys().cloned().collect());
                    self.workers.run(Lane("numbers", 0), move || {
                        let mut history = store.history.lock().unwrap_or_else(PoisonError::into_inner);
                        let forgotten = history.update(update);
                        Done::HistorySaved(HistorySaved { outcome: (store.save)(&history), forgotten })
                    });
                }
                None => {
                    holds.history.trim(|port| holds.connected.contains_key(port));
                    holds.saved = holds.changes;
                }
            }
        }
        let Some(Saving { deadline, .. }) = &mut self.holds.saving else {
            return self.holds.next_timed_save();
        };
        if deadline.take_if(|at| *at <= now).is_none() {
            return deadline.unwrap_or(Time::NEVER);
        }
        self.answer_connects();
        // For the SCSI logins that have waited.
        now
    }

    pub(super) fn history_saved(&mut self, HistorySaved { outcome, forgotten }: HistorySaved) {
        self.holds.history.follow_trim(&forgotten);
        if let Some(saving) = self.holds.saving.take() {
            self.holds.saved = saving.changes;
        }
        self.holds.retry_at = outcome.is_err().then(|| self.now + SAVE_AGAIN_AFTER);
        if let Err(why) = outcome {
            let line = format!("a restart would forget which disks the hosts know: {why}");
            self.journal.record("state_error", true, line, self.now);
        }
        self.answer_connects();
    }
}
