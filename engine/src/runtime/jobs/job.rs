//! One job, as its own thread and those that follow it see it.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use schemars::JsonSchema;
use serde::Serialize;

use super::Result;
use super::diff::Differences;
use crate::runtime::error::{CallError, CallErrorKind};
use crate::runtime::manage::Outcome;
use crate::{lock, status};

#[derive(Clone, Serialize, JsonSchema)]
#[serde(untagged)]
pub enum JobResult {
    Change(Outcome),
    Snapshots(Snapshots),
    Differences(Arc<Differences>),
}

#[derive(Clone, Serialize, JsonSchema)]
pub struct Snapshots {
    /// Those that have been taken, or removed.
    pub snapshots: Vec<status::Snapshot>,
    pub notes: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum JobState {
    Running,
    Done,
    Failed,
    Cancelled,
}

#[derive(Clone, Serialize, JsonSchema)]
pub struct JobStatus {
    pub id: u64,
    /// `snapshot`, `clone`, `restore`, `move` or `diff`.
    pub kind: &'static str,
    /// What it makes, moves or compares.
    pub subject: String,
    pub state: JobState,
    pub done_bytes: u64,
    pub total_bytes: u64,
    pub seconds: f64,
    pub waits_for: Option<&'static str>,
    /// Why it has failed.
    pub reason: Option<String>,
}

#[derive(Default)]
struct Stage {
    /// Its request has passed every check, and the long work has begun.
    has_begun: bool,
    waits_for: Option<&'static str>,
    ended: Option<(Result<JobResult>, Duration)>,
}

pub struct Job {
    pub id: u64,
    pub(super) kind: &'static str,
    pub(super) subject: String,
    began: Instant,
    done_bytes: AtomicU64,
    total_bytes: AtomicU64,
    is_cancelled: AtomicBool,
    stage: Mutex<Stage>,
    changed: Condvar,
}

impl Job {
    pub(super) fn new(id: u64, kind: &'static str, subject: String) -> Self {
        Self {
            id,
            kind,
            subject,
            began: Instant::now(),
            done_bytes: 0.into(),
            total_bytes: 0.into(),
            is_cancelled: false.into(),
            stage: Mutex::default(),
            changed: Condvar::new(),
        }
    }

    pub fn status(&self) -> JobStatus {
        let stage = lock(&self.stage);
        let total_bytes = self.total_bytes.load(Ordering::Relaxed);
        let (state, error) = match stage.ended.as_ref().map(|(outcome, _)| outcome) {
            None => (JobState::Running, None),
            Some(Ok(_)) => (JobState::Done, None),
            Some(Err(error)) if error.kind == CallErrorKind::Cancelled => (JobState::Cancelled, None),
            Some(Err(error)) => (JobState::Failed, Some(error.to_string())),
        };
        JobStatus {
            id: self.id,
            kind: self.kind,
            subject: self.subject.clone(),
            state,
            done_bytes: if state == JobState::Done { total_bytes } else { self.done_bytes.load(Ordering::Relaxed) },
            total_bytes,
            seconds: stage.ended.as_ref().map_or_else(|| self.began.elapsed(), |(_, took)| *took).as_secs_f64(),
            waits_for: stage.waits_for.filter(|_| state == JobState::Running),
            reason: error,
        }
    }

    /// `None` if it is still running after this time.
    pub fn wait(&self, within: Duration) -> Option<Result<JobResult>> {
        self.wait_until(within, |stage| stage.ended.is_some())
    }

    /// The same, but only until its request has been checked.
    pub fn wait_for_checks(&self, within: Duration) -> Option<Result<JobResult>> {
        self.wait_until(within, |stage| stage.has_begun || stage.ended.is_some())
    }

    fn wait_until(&self, within: Duration, is_reached: fn(&Stage) -> bool) -> Option<Result<JobResult>> {
        let waited = self.changed.wait_timeout_while(lock(&self.stage), within, |stage| !is_reached(stage));
        let (stage, _) = waited.unwrap_or_else(PoisonError::into_inner);
        stage.ended.as_ref().map(|(outcome, _)| outcome.clone())
    }

    /// It is undone, unless it is past the step that makes it stay.
    pub fn cancel(&self) {
        self.is_cancelled.store(true, Ordering::SeqCst);
    }

    pub(super) fn check_not_cancelled(&self) -> Result<()> {
        if self.is_cancelled.load(Ordering::SeqCst) {
            return Err(CallError::new(CallErrorKind::Cancelled, format!("job {} was cancelled", self.id)));
        }
        Ok(())
    }

    pub(super) fn begin(&self, total_bytes: u64) {
        self.total_bytes.store(total_bytes, Ordering::Relaxed);
        lock(&self.stage).has_begun = true;
        self.changed.notify_all();
    }

    pub(super) fn has_begun(&self) -> bool {
        lock(&self.stage).has_begun
    }

    pub(super) fn has_ended(&self) -> bool {
        lock(&self.stage).ended.is_some()
    }

    pub(super) fn set_done(&self, bytes: u64) {
        self.done_bytes.store(bytes, Ordering::Relaxed);
    }

    pub(super) fn set_waits_for(&self, what: Option<&'static str>) {
        lock(&self.stage).waits_for = what;
    }

    pub(super) fn end(&self, outcome: Result<JobResult>) {
        lock(&self.stage).ended = Some((outcome, self.began.elapsed()));
        self.changed.notify_all();
    }
}
