//! Stores what hosts know of LUNs and NSIDs, one save at a time.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tiderace_reactor::{Lane, Time};

use crate::numbers::{History, HostPort, SIBLING_WINDOW, Update};

/// A login waits until what its host is about to learn has been stored, but not for a save that takes longer.
const SAVED_WITHIN: Duration = Duration::from_secs(1);
const SAVE_AGAIN_AFTER: Duration = Duration::from_secs(10);

/// Returns once the history would survive a loss of power. It runs on a worker.
pub type SaveHistory = Arc<dyn Fn(&History) -> Result<(), String> + Send + Sync>;

/// The workers' copy of the history, and what stores it.
struct Backing {
    history: Mutex<History>,
    save: SaveHistory,
}

/// For a worker.
pub(super) struct SaveJob {
    backing: Arc<Backing>,
    update: Update,
}

pub struct HistorySaved {
    outcome: Result<(), String>,
    /// To keep within the history's limits.
    forgotten: Vec<Arc<HostPort>>,
}

impl SaveJob {
    pub const LANE: Lane = Lane("numbers", 0);

    pub fn run(self) -> HistorySaved {
        let mut history = self.backing.history.lock().unwrap_or_else(PoisonError::into_inner);
        let forgotten = history.update(self.update);
        HistorySaved { outcome: (self.backing.save)(&history), forgotten }
    }
}

struct Saving {
    version: u64,
    /// `None` once it has passed.
    deadline: Option<Time>,
}

#[derive(Default)]
pub(super) struct HistoryStore {
    /// Without it, the history lasts as long as the process.
    backing: Option<Arc<Backing>>,
    /// Counts the changes of the history.
    version: u64,
    /// That of the last save, whether or not it succeeded.
    saved_version: u64,
    saving: Option<Saving>,
    /// After a save that has failed.
    retry_at: Option<Time>,
    /// When a save would show a later process that the hosts that have left are no siblings of those that stay.
    refresh_at: Option<Time>,
}

impl HistoryStore {
    pub fn new(history: History, save: SaveHistory) -> Self {
        Self { backing: Some(Arc::new(Backing { history: Mutex::new(history), save })), ..Self::default() }
    }

    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn is_saving(&self) -> bool {
        self.saving.is_some()
    }

    pub fn note_change(&mut self) {
        self.version += 1;
    }

    pub fn host_came_or_went(&mut self, now: Time) {
        if self.backing.is_some() {
            self.refresh_at = Some(now + SIBLING_WINDOW + SAVED_WITHIN);
        }
    }

    /// Whether this version has yet to be stored, and that is worth waiting for.
    pub fn is_awaited(&self, version: u64) -> bool {
        let is_overdue = self.saving.as_ref().is_some_and(|saving| saving.deadline.is_none());
        self.backing.is_some() && version > self.saved_version && !is_overdue
    }

    /// Runs the timers, and says whether [`Self::begin_save`] is due.
    pub fn is_save_due(&mut self, now: Time) -> bool {
        for timer in [&mut self.retry_at, &mut self.refresh_at] {
            if timer.is_some_and(|at| at <= now) {
                *timer = None;
                self.version += 1;
            }
        }
        self.saving.is_none() && self.version > self.saved_version
    }

    /// `connected` has the ports with sessions. Gives no job if there is nowhere to store the history. It is then only trimmed.
    pub fn begin_save(
        &mut self,
        history: &mut History,
        connected: &HashMap<Arc<HostPort>, usize>,
        now: Time,
    ) -> Option<SaveJob> {
        let Some(backing) = self.backing.clone() else {
            history.trim(|port| connected.contains_key(port));
            self.saved_version = self.version;
            return None;
        };
        self.saving = Some(Saving { version: self.version, deadline: Some(now + SAVED_WITHIN) });
        Some(SaveJob { backing, update: history.take_update(connected.keys().cloned().collect()) })
    }

    /// Says when to call again if nothing else happens.
    pub fn advance(&mut self, now: Time) -> Time {
        let Some(saving) = &mut self.saving else { return self.retry_at.or(self.refresh_at).unwrap_or(Time::NEVER) };
        if saving.deadline.is_some_and(|deadline| deadline <= now) {
            saving.deadline = None;
            // For the logins that have waited.
            return now;
        }
        saving.deadline.unwrap_or(Time::NEVER)
    }

    pub fn end_save(&mut self, saved: HistorySaved, history: &mut History, now: Time) -> Result<(), String> {
        history.follow_trim(&saved.forgotten);
        if let Some(saving) = self.saving.take() {
            self.saved_version = saving.version;
        }
        self.retry_at = saved.outcome.is_err().then(|| now + SAVE_AGAIN_AFTER);
        saved.outcome
    }
}
