//! Jobs pass to the next process in an upgrade.
//!
//! Only a job that is *steady* can: it is in the middle of its copy or comparison. The next process starts it again under
//! its id, and where it would begin a copy, it finds the draft and the gate of the old one.

use std::collections::VecDeque;
use std::fs::File;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tiderace_bdev::copier::{Gate, Goal};
use tiderace_config::Config;
use tiderace_handover::{self as handover, CopyProgress, FailureKind, JobCall, RunningJob};
use tiderace_reactor::Doorbell;
use uuid::Uuid;

use super::copying::{Installed, WRITES_WAIT_AT_MOST};
use super::hold::Position;
use super::{AddVolume, Job, Jobs, Result};
use crate::control::HandoverRoom;
use crate::manage::Options;
use crate::pools::{Draft, Pool, Pools};
use crate::{CallError, CallErrorKind, lock};

const FAILURE_KINDS: [(CallErrorKind, FailureKind); 10] = [
    (CallErrorKind::Unavailable, FailureKind::Unavailable),
    (CallErrorKind::Refused, FailureKind::Refused),
    (CallErrorKind::NeedsForce, FailureKind::NeedsForce),
    (CallErrorKind::Stale, FailureKind::Stale),
    (CallErrorKind::Unfinished, FailureKind::Unfinished),
    (CallErrorKind::Exists, FailureKind::Exists),
    (CallErrorKind::NotFound, FailureKind::NotFound),
    (CallErrorKind::InUse, FailureKind::InUse),
    (CallErrorKind::NoSpace, FailureKind::NoSpace),
    (CallErrorKind::Cancelled, FailureKind::Cancelled),
];

pub(super) fn save_kind(kind: CallErrorKind) -> FailureKind {
    FAILURE_KINDS.iter().find(|it| it.0 == kind).map_or(FailureKind::Refused, |it| it.1)
}

pub(super) fn restore_kind(kind: FailureKind) -> CallErrorKind {
    FAILURE_KINDS.iter().find(|it| it.1 == kind).map_or(CallErrorKind::Refused, |it| it.0)
}

/// A copy that another process has begun.
pub(super) struct BegunCopy {
    pub draft: Draft,
    pub disk: File,
    pub gate: Arc<Gate>,
    pub bell: Arc<Doorbell>,
    pub position: Position,
}

/// What a job has from the process that began it.
pub(super) struct Resumed {
    pub id: u64,
    pub began: Instant,
    pub instant: Option<String>,
    pub replaced_disk: Option<Uuid>,
    /// Takes its gates out, however early it fails, and before a draft is deleted.
    _installed: Vec<Installed>,
    pub copies: VecDeque<BegunCopy>,
}

/// A draft that is still the old process's to delete.
struct OpenDraft {
    pool: Arc<Pool>,
    name: Uuid,
    disk: File,
    bell: Arc<Doorbell>,
    progress: Option<(Arc<Gate>, Position)>,
}

/// The jobs of an offer.
pub(crate) struct Inherited {
    jobs: handover::Jobs,
    received_at: Instant,
    /// Those of all running jobs, in their order.
    drafts: Vec<OpenDraft>,
}

/// The gate of such a job is in its volume's policy.
fn copies_served_volumes(call: &JobCall) -> bool {
    matches!(call, JobCall::Snapshot { .. } | JobCall::Move { .. })
}

impl Inherited {
    /// The drafts are opened this early so that no write to them can fail unseen: the old process gives the upgrade up for an
    /// earlier error, and our own flush reports a later one.
    pub fn open(jobs: handover::Jobs, config: &Config, pools: &Pools) -> std::result::Result<Self, String> {
        let mut drafts = Vec::new();
        for draft in jobs.running.iter().flat_map(|job| &job.copies) {
            let pool = pools.get(&config.pool(&draft.pool).ok_or("a job's pool is gone")?.dir)?;
            let disk = Draft::open_disk_of(&pool, draft.folder).map_err(|error| error.to_string())?;
            let bell = Doorbell::new().map_err(|error| error.to_string())?;
            drafts.push(OpenDraft { pool, name: draft.folder, disk, bell, progress: None });
        }
        Ok(Self { jobs, received_at: Instant::now(), drafts })
    }

    /// `install` puts a gate in a volume's policy, and says whether it could.
    pub fn adopt(
        &mut self,
        copies: &[CopyProgress],
        mut install: impl FnMut(&str, Arc<Gate>) -> bool,
    ) -> std::result::Result<(), String> {
        let mut copies = copies.iter().zip(&mut self.drafts);
        for job in &self.jobs.running {
            let goal = if matches!(job.call, JobCall::Move { .. }) { Goal::Latest } else { Goal::Instant };
            let senseless = || format!("the progress of job {} makes no sense", job.id);
            for handover::Draft { source, .. } in &job.copies {
                let (progress, draft) = copies.next().ok_or_else(senseless)?;
                let gate = Gate::resumed(goal, progress, draft.bell.clone()).ok_or_else(senseless)?;
                if copies_served_volumes(&job.call) && !install(source, gate.clone()) {
                    return Err(senseless());
                }
                draft.progress = Some((
                    gate,
                    Position { untouched_from: progress.untouched_from, shares_blocks: progress.shares_blocks },
                ));
            }
        }
        Ok(())
    }
}

/// The old process, while its moratorium is in force.
impl Jobs {
    /// Names a job that keeps a moratorium from beginning.
    pub(crate) fn unsteady(&self) -> Option<String> {
        let job = self.table.all().into_iter().find(|job| !job.has_ended() && job.steady_copies().is_none())?;
        Some(format!("job {} ({} {})", job.id, job.kind, job.subject))
    }

    pub(crate) fn offer(&self) -> handover::Jobs {
        let all = self.table.all();
        handover::Jobs {
            last_id: self.table.last_id(),
            running: all.iter().filter_map(|job| job.save_running()).collect(),
            ended: all.iter().filter_map(|job| job.save_ended()).collect(),
        }
    }

    /// Stops each copier, once no host writes any more.
    pub(crate) fn hold_copies(
        &self,
        deadline: Instant,
        room: &mut HandoverRoom,
    ) -> std::result::Result<Vec<CopyProgress>, String> {
        let mut all = Vec::new();
        for job in self.table.all() {
            let not_now = || {
                format!(
                    "job {} ({} {}) is waiting for a disk, or is being undone; see `tiderace job list`, and try again",
                    job.id, job.kind, job.subject
                )
            };
            let Some(copies) = job.steady_copies() else { continue };
            job.check_not_cancelled().map_err(|_| not_now())?;
            for copy in copies {
                all.push(room.admit(copy.hold(deadline).ok_or_else(not_now)?)?);
            }
        }
        Ok(all)
    }

    pub(crate) fn release_copies(&self) {
        for copy in self.table.all().iter().filter_map(|job| job.steady_copies()).flatten() {
            copy.release();
        }
    }

    /// The next process has the jobs, and whoever waits for one must ask that.
    pub(crate) fn end_waits(&self) {
        for job in self.table.all().iter().filter(|job| !job.has_ended()) {
            job.end(Err(CallError::new(CallErrorKind::Unavailable, "the target has been upgraded; ask again")));
        }
    }
}

/// The new process.
impl Jobs {
    pub(crate) fn resume(&self, Inherited { jobs, received_at, drafts }: Inherited) {
        self.table.inherit(
            jobs.last_id,
            jobs.ended.into_iter().map(|ended| Job::restore_ended(ended, &self.handle.moratorium)),
        );
        let mut drafts = drafts.into_iter();
        for job in jobs.running {
            let begin = |OpenDraft { pool, name, disk, bell, progress }| {
                let (gate, position) = progress.expect("every draft has been adopted");
                BegunCopy { draft: Draft::named(&pool, name), disk, gate, bell, position }
            };
            let copies = VecDeque::from_iter(drafts.by_ref().take(job.copies.len()).map(begin));
            let gates = Vec::from_iter(
                copies.iter().filter(|_| copies_served_volumes(&job.call)).map(|copy| copy.gate.clone()),
            );
            let resumed = Resumed {
                id: job.id,
                began: received_at.checked_sub(Duration::from_millis(job.running_for_ms)).unwrap_or(received_at),
                instant: job.instant.clone(),
                replaced_disk: job.replaced_disk,
                copies,
                _installed: gates.iter().map(|gate| Installed::new(gate, &self.handle)).collect(),
            };
            let id = job.id;
            match (Self { resumed: Arc::new(Mutex::new(Some(resumed))), ..self.clone() }).start_again(job) {
                Ok(job) => abandon_unless_copying(job, gates),
                Err(error) => self.handle.note_event("job_failed", true, format!("job {id} has failed: {error}")),
            }
        }
    }

    fn start_again(&self, RunningJob { call, bytes_per_second, .. }: RunningJob) -> Result<Arc<Job>> {
        let bytes_per_second = bytes_per_second.map(u64::from);
        match call {
            JobCall::Snapshot { names } => self.add_snapshots(names, bytes_per_second),
            JobCall::Clone { name, from, settings, target, lun, force, generation } => {
                let add = AddVolume {
                    name,
                    settings,
                    from: Some(from),
                    bytes_per_second,
                    lun: target.map(|target| (target, lun)),
                };
                self.add_volume(add, Options { dry_run: false, force, generation })
            }
            JobCall::Restore { snapshot, force } => self.restore(&snapshot, force, bytes_per_second),
            JobCall::Move { volume, pool } => self.move_volume(&volume, &pool, bytes_per_second),
            JobCall::Diff { older, newer } => self.diff(&older, &newer, bytes_per_second),
        }
    }

    pub(super) fn take_resumed(&self) -> Option<Resumed> {
        lock(&self.resumed).take()
    }
}

/// Hosts' writes wait at these gates, while the job's checks may be waiting for a pool.
fn abandon_unless_copying(job: Arc<Job>, gates: Vec<Arc<Gate>>) {
    if gates.is_empty() {
        return;
    }
    let watch = move || {
        std::thread::sleep(WRITES_WAIT_AT_MOST);
        if !job.has_been_steady() {
            gates.iter().for_each(|gate| gate.abandon());
        }
    };
    // The job has just got a thread, and without this one it only lacks a deadline.
    _ = std::thread::Builder::new().name("job-watch".into()).spawn(watch);
}
