//! One job, as its own thread and those that follow it see it.

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::value::RawValue;
use tiderace_handover::{EndedJob, JobCall, JobOutcome, RunningJob};
use uuid::Uuid;

use super::Result;
use super::copying::{Progress, WATCH_EVERY, abandon, watch};
use super::diff::Differences;
use super::handover::{BegunCopy, Resumed, restore_kind, save_kind};
use super::table::Request;
use crate::pools::Record;
use crate::runtime::error::{CallError, CallErrorKind};
use crate::runtime::manage::Outcome;
use crate::runtime::upgrade::{Moratorium, Pass};
use crate::{lock, status};

#[derive(Clone, Serialize, JsonSchema)]
#[serde(untagged)]
pub enum JobResult {
    Change(Outcome),
    Snapshots(Snapshots),
    Differences(Arc<Differences>),
    /// One of those, from before an upgrade.
    #[schemars(skip)]
    Inherited(Arc<RawValue>),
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
    /// While it could not be handed over, and so keeps upgrades out.
    pass: Option<Pass>,
    /// While it could: its copies.
    steady: Option<Vec<Arc<Progress>>>,
    has_been_steady: bool,
    /// Of a snapshot, once its gates are in force.
    instant: Option<String>,
    /// Of a restore.
    replaced_disk: Option<Uuid>,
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
    /// What would start it again, with its rate. `None` if it has no long work.
    call: Option<(JobCall, Option<u64>)>,
    moratorium: Moratorium,
    /// Until it ends.
    resumed: Mutex<Option<Resumed>>,
}

impl Job {
    fn blank(id: u64, kind: &'static str, subject: String, moratorium: &Moratorium) -> Self {
        Self {
            call: None,
            moratorium: moratorium.clone(),
            resumed: Mutex::default(),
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

    pub(super) fn new(id: u64, request: &Request, pass: Pass, resumed: Option<Resumed>) -> Self {
        let blank = Self::blank(id, request.kind, request.subject.clone(), pass.moratorium());
        let stage = Stage {
            pass: Some(pass),
            has_begun: resumed.is_some(),
            instant: resumed.as_ref().and_then(|resumed| resumed.instant.clone()),
            replaced_disk: resumed.as_ref().and_then(|resumed| resumed.replaced_disk),
            ..Stage::default()
        };
        Self {
            began: resumed.as_ref().map_or(blank.began, |resumed| resumed.began),
            stage: Mutex::new(stage),
            call: request.call.clone(),
            resumed: Mutex::new(resumed),
            ..blank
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

    pub(super) fn cancel(&self) {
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
        let mut stage = lock(&self.stage);
        stage.ended = Some((outcome, self.began.elapsed()));
        stage.pass = None;
        drop(stage);
        self.changed.notify_all();
    }
}

/// Its part in an upgrade.
impl Job {
    /// Runs the long part of its work, in which it can be handed over. If it is, this never returns.
    pub(super) fn steadily<T>(&self, copies: &[Arc<Progress>], work: impl FnOnce() -> T) -> T {
        let mut stage = lock(&self.stage);
        stage.steady = Some(copies.to_vec());
        stage.has_been_steady = true;
        stage.pass = None;
        drop(stage);
        let outcome = work();
        let pass = loop {
            match self.moratorium.pass_within(WATCH_EVERY) {
                Some(pass) => break pass,
                None if self.moratorium.is_final() => std::thread::park(),
                // Hosts' writes still pass through its gates.
                None => _ = watch(self, copies).inspect_err(|_| abandon(copies)),
            }
        };
        let mut stage = lock(&self.stage);
        stage.pass = Some(pass);
        stage.steady = None;
        outcome
    }

    pub(super) fn steady_copies(&self) -> Option<Vec<Arc<Progress>>> {
        lock(&self.stage).steady.clone()
    }

    pub(super) fn has_been_steady(&self) -> bool {
        lock(&self.stage).has_been_steady
    }

    /// The time that its snapshots are of: that of the first call, in this process or an earlier one.
    pub(super) fn instant(&self) -> String {
        lock(&self.stage).instant.get_or_insert_with(Record::now).clone()
    }

    /// The identity that its volume had at the first call, in this process or an earlier one.
    pub(super) fn replaced_disk(&self, present: Uuid) -> Uuid {
        *lock(&self.stage).replaced_disk.get_or_insert(present)
    }

    /// Its request was checked against the config's file when it began. Edits since then matter only at its end.
    pub(super) fn is_resumed(&self) -> bool {
        lock(&self.resumed).is_some()
    }

    /// The next of the copies that an earlier process has begun for it.
    pub(super) fn take_begun_copy(&self) -> Option<BegunCopy> {
        lock(&self.resumed).as_mut()?.copies.pop_front()
    }

    /// Undoes those that it has not taken. This may wait.
    pub(super) fn drop_begun_copies(&self) {
        let _resumed = lock(&self.resumed).take();
    }

    pub(super) fn save_running(&self) -> Option<RunningJob> {
        let (call, bytes_per_second) = self.call.clone()?;
        let stage = lock(&self.stage);
        let copies = stage.steady.as_ref()?.iter().map(|copy| copy.draft.clone()).collect::<Option<_>>()?;
        Some(RunningJob {
            id: self.id,
            call,
            bytes_per_second: bytes_per_second.and_then(NonZeroU64::new),
            replaced_disk: stage.replaced_disk,
            running_for_ms: millis(self.began.elapsed()),
            instant: stage.instant.clone(),
            copies,
        })
    }

    pub(super) fn save_ended(&self) -> Option<EndedJob> {
        let stage = lock(&self.stage);
        let (outcome, took) = stage.ended.as_ref()?;
        let outcome = match outcome {
            Ok(result) => JobOutcome::Done { result: serde_json::value::to_raw_value(result).ok()? },
            Err(CallError { kind, message }) => JobOutcome::Failed { kind: save_kind(*kind), message: message.clone() },
        };
        Some(EndedJob {
            id: self.id,
            kind: self.kind.into(),
            subject: self.subject.clone(),
            total_bytes: stage.has_begun.then(|| self.total_bytes.load(Ordering::Relaxed)),
            done_bytes: self.done_bytes.load(Ordering::Relaxed),
            took_ms: millis(*took),
            outcome,
        })
    }

    /// For a few jobs, once in the life of a process, which keeps the names of their kinds for good.
    pub(super) fn restore_ended(saved: EndedJob, moratorium: &Moratorium) -> Self {
        let outcome = match saved.outcome {
            JobOutcome::Done { result } => Ok(JobResult::Inherited(result.into())),
            JobOutcome::Failed { kind, message } => Err(CallError::new(restore_kind(kind), message)),
        };
        let ended = Some((outcome, Duration::from_millis(saved.took_ms)));
        Self {
            done_bytes: saved.done_bytes.into(),
            total_bytes: saved.total_bytes.unwrap_or(0).into(),
            stage: Mutex::new(Stage { has_begun: saved.total_bytes.is_some(), ended, ..Stage::default() }),
            ..Self::blank(saved.id, saved.kind.leak(), saved.subject, moratorium)
        }
    }
}

fn millis(time: Duration) -> u64 {
    u64::try_from(time.as_millis()).unwrap_or(u64::MAX)
}
