//! When to look at the disks next.

use std::collections::BTreeSet;
use std::time::Duration;

use tiderace_reactor::Time;

/// So that a change is acted on within a second.
const CHECK_EVERY: Duration = Duration::from_millis(500);

/// The time of the next pass over all volumes, for something that each has its own time for.
pub(super) struct Timer(Time);

impl Timer {
    pub fn set_by(&mut self, time: Time) {
        self.0 = self.0.min(time);
    }

    /// Whether it is due. The pass must then set it again.
    pub fn take_due(&mut self, now: Time) -> bool {
        let is_due = self.0 <= now;
        if is_due {
            self.0 = Time::NEVER;
        }
        is_due
    }
}

pub(super) struct DiskWatch {
    /// `None` while a check runs.
    check_at: Option<Time>,
    /// The file systems that a worker is looking at.
    checking: BTreeSet<u64>,
    pub reopen: Timer,
    /// For hosts to stop waiting for a volume.
    pub give_up: Timer,
    /// For a paused volume to go offline.
    pub end_pause: Timer,
}

impl DiskWatch {
    pub fn new() -> Self {
        Self {
            check_at: Some(Time::ZERO),
            checking: BTreeSet::new(),
            reopen: Timer(Time::ZERO),
            give_up: Timer(Time::ZERO),
            end_pause: Timer(Time::NEVER),
        }
    }

    pub fn next_deadline(&self) -> Time {
        self.check_at.unwrap_or(Time::NEVER).min(self.reopen.0).min(self.give_up.0).min(self.end_pause.0)
    }

    /// Whether a check is due. It then counts as running.
    pub fn begin_check(&mut self, now: Time) -> bool {
        self.check_at.take_if(|at| *at <= now).is_some()
    }

    pub fn end_check(&mut self, now: Time) {
        self.check_at = Some(now + CHECK_EVERY);
    }

    /// There is no disk to check, until [`Self::check_soon`].
    pub fn suspend_checks(&mut self) {
        self.check_at = Some(Time::NEVER);
    }

    /// Unless a check is running.
    pub fn check_soon(&mut self, now: Time) {
        if let Some(at) = &mut self.check_at {
            *at = now;
        }
    }

    /// `false` if the file system has yet to answer an earlier check.
    pub fn begin_file_check(&mut self, file_system: u64) -> bool {
        self.checking.insert(file_system)
    }

    pub fn end_file_check(&mut self, file_system: u64) {
        self.checking.remove(&file_system);
    }
}
