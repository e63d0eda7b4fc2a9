//! The jobs that run, what each has claimed, and the last that have ended.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::thread;

use tiderace_handover::JobCall;

use super::handover::Resumed;
use super::job::{Job, JobResult};
use super::{Jobs, Result, in_use};
use crate::lock;
use crate::runtime::error::{CallError, CallErrorKind};
use crate::runtime::manage::generation_after;
use crate::runtime::upgrade::Pass;

/// So a pool that hangs uses up only its own.
const MAX_RUNNING_IN_A_POOL: usize = 64;
const KEPT_JOBS: usize = 256;
/// The result of each may have 4 MiB.
const KEPT_DIFFS: usize = 8;

/// A job's hold on a volume or snapshot, by its name.
pub(super) struct Claim {
    name: String,
    is_exclusive: bool,
}

impl Claim {
    pub fn exclusive(name: &str) -> Self {
        Self { name: name.to_ascii_lowercase(), is_exclusive: true }
    }

    /// For a snapshot that is read.
    pub fn shared(name: &str) -> Self {
        Self { is_exclusive: false, ..Self::exclusive(name) }
    }

    fn conflicts_with(&self, other: &Self) -> bool {
        self.name == other.name && (self.is_exclusive || other.is_exclusive)
    }
}

pub(super) struct Request {
    pub kind: &'static str,
    pub subject: String,
    /// What else tells it from another call of this kind and subject.
    pub details: String,
    pub pool: String,
    pub claims: Vec<Claim>,
    /// For a job with long work: what would start it again, with its rate.
    pub call: Option<(JobCall, Option<u64>)>,
}

struct Running {
    request: Request,
    job: Arc<Job>,
}

struct Lists {
    last_id: u64,
    running: Vec<Running>,
    /// Oldest first.
    ended: VecDeque<Arc<Job>>,
}

pub(super) struct Table(Mutex<Lists>);

/// The others take a moment, and are jobs only so that their callers need not wait for a disk.
fn is_listed(job: &Job) -> bool {
    matches!(job.kind, "snapshot" | "clone" | "restore" | "move" | "diff")
}

impl Table {
    pub fn new() -> Self {
        Self(Mutex::new(Lists { last_id: 0, running: Vec::new(), ended: VecDeque::new() }))
    }

    pub fn all(&self) -> Vec<Arc<Job>> {
        let lists = lock(&self.0);
        let mut all = Vec::from_iter(lists.ended.iter().chain(lists.running.iter().map(|it| &it.job)).cloned());
        all.sort_by_key(|job| job.id);
        all
    }

    pub fn listed(&self) -> Vec<Arc<Job>> {
        self.all().into_iter().filter(|job| !job.has_ended() || (is_listed(job) && job.has_begun())).collect()
    }

    pub fn get(&self, id: u64) -> Option<Arc<Job>> {
        self.all().into_iter().find(|job| job.id == id)
    }

    pub fn last_id(&self) -> u64 {
        lock(&self.0).last_id
    }

    /// Before any job of this process.
    pub fn inherit(&self, last_id: u64, ended: impl Iterator<Item = Job>) {
        *lock(&self.0) = Lists { last_id, running: Vec::new(), ended: ended.take(KEPT_JOBS).map(Arc::new).collect() };
    }

    pub fn cancel_all(&self) {
        for job in self.all() {
            job.cancel();
        }
    }

    /// Says too whether the job is new.
    fn admit(&self, request: Request, pass: Pass, resumed: Option<Resumed>) -> Result<(Arc<Job>, bool)> {
        let mut lists = lock(&self.0);
        for Running { request: other, job } in &lists.running {
            let is_same = (other.kind, &other.details) == (request.kind, &request.details)
                && other.subject.eq_ignore_ascii_case(&request.subject);
            if is_same && job.check_not_cancelled().is_ok() {
                return Ok((job.clone(), false));
            }
            if let Some(claim) =
                request.claims.iter().find(|ours| other.claims.iter().any(|it| it.conflicts_with(ours)))
            {
                return Err(in_use(format!(
                    "{} is in use by job {} ({} {}); wait for that with `tiderace job wait {}`, or cancel it",
                    claim.name, job.id, job.kind, job.subject, job.id
                )));
            }
        }
        if lists.running.iter().filter(|it| it.request.pool.eq_ignore_ascii_case(&request.pool)).count()
            >= MAX_RUNNING_IN_A_POOL
        {
            return Err(in_use(format!(
                "its pool has {MAX_RUNNING_IN_A_POOL} jobs already; wait for some, and try again"
            )));
        }
        // No id comes again after a restart.
        lists.last_id = generation_after(lists.last_id);
        let id = resumed.as_ref().map_or(lists.last_id, |resumed| resumed.id);
        let job = Arc::new(Job::new(id, &request, pass, resumed));
        lists.running.push(Running { request, job: job.clone() });
        Ok((job, true))
    }

    /// Its claims end before anyone learns that it has.
    fn end(&self, job: &Arc<Job>, outcome: Result<JobResult>) {
        let mut lists = lock(&self.0);
        lists.running.retain(|it| it.job.id != job.id);
        job.end(outcome);
        lists.ended.push_back(job.clone());
        let is_diff = |job: &Arc<Job>| job.kind == "diff";
        if lists.ended.iter().filter(|job| is_diff(job)).count() > KEPT_DIFFS {
            let oldest = lists.ended.iter().position(is_diff).unwrap_or_default();
            lists.ended.remove(oldest);
        } else if lists.ended.len() > KEPT_JOBS {
            lists.ended.pop_front();
        }
    }
}

impl Jobs {
    pub(super) fn start(
        &self,
        request: Request,
        work: impl FnOnce(&Self, &Job) -> Result<JobResult> + Send + 'static,
    ) -> Result<Arc<Job>> {
        let (job, is_new) = self.table.admit(request, self.handle.moratorium.pass()?, self.take_resumed())?;
        if !is_new {
            return Ok(job);
        }
        let jobs = self.clone();
        let its_job = job.clone();
        let run = move || {
            let outcome = work(&jobs, &its_job);
            its_job.drop_begun_copies();
            if is_listed(&its_job) && its_job.has_begun() {
                jobs.log_end(&its_job, outcome.as_ref().err());
            }
            jobs.table.end(&its_job, outcome);
        };
        if let Err(error) = thread::Builder::new().name("job".into()).spawn(run) {
            job.drop_begun_copies();
            self.table.end(&job, Err(no_thread(&error)));
        }
        Ok(job)
    }

    fn log_end(&self, Job { id, kind, subject, .. }: &Job, error: Option<&CallError>) {
        let what = format!("job {id} ({kind} {subject})");
        match error {
            None => self.handle.note_event("job", false, format!("{what} is done")),
            Some(error) if error.kind == CallErrorKind::Cancelled => {
                self.handle.note_event("job", false, format!("{what} was cancelled"))
            }
            Some(error) => self.handle.note_event("job_failed", true, format!("{what} has failed: {error}")),
        }
    }
}

pub(super) fn no_thread(error: &std::io::Error) -> CallError {
    CallError::refused(format!("cannot start a thread: {error}; raise the limit on threads, or wait for other jobs"))
}
