//! How a method follows the job that it has started, and the methods that follow any job.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tiderace_config::parse_bandwidth;
use tiderace_engine::CallError;
use tiderace_engine::jobs::{Job, JobResult, JobStatus};

use super::params::NoParams;
use super::{Methods, Result};
use crate::rpc::RpcError;

const LONGEST_WAIT: Duration = Duration::from_secs(20);
/// Calls that wait for longer may take only half of the socket's clients.
const SHORT_WAIT: Duration = Duration::from_secs(2);
const MAX_LONG_WAITS: usize = 8;

#[derive(Deserialize, JsonSchema)]
pub(super) struct JobParams {
    /// Answer with the job's id as soon as the call has been checked.
    #[serde(default)]
    pub no_wait: bool,
    /// The most to copy in a second, such as `100MiB/s`. By default, the pool's `copy_rate`.
    pub rate: Option<String>,
}

impl JobParams {
    pub fn bytes_per_second(&self) -> Result<Option<u64>> {
        let parse =
            |text: &String| parse_bandwidth(text.trim()).map_err(|problem| format!("the rate \"{text}\" {problem}"));
        self.rate.as_ref().map(parse).transpose().map_err(|message| RpcError::invalid_params(&message))
    }
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
pub(super) enum JobAnswer {
    Started { job: u64 },
    Ended(JobResult),
}

impl Methods {
    pub(super) fn follow(&self, job: std::result::Result<Arc<Job>, CallError>, no_wait: bool) -> Result<JobAnswer> {
        let job = job?;
        if no_wait {
            job.wait_for_checks(SHORT_WAIT).transpose()?;
            return Ok(JobAnswer::Started { job: job.id });
        }
        let still_runs = || {
            RpcError::unfinished(&format!(
                "job {0} is still running; repeat the call, or use `tiderace job wait {0}`",
                job.id
            ))
        };
        Ok(JobAnswer::Ended(self.wait(&job, LONGEST_WAIT).ok_or_else(still_runs)??))
    }

    fn wait(&self, job: &Job, within: Duration) -> Option<std::result::Result<JobResult, CallError>> {
        job.wait(within.min(SHORT_WAIT)).or_else(|| {
            let may_wait = self.long_waits.fetch_add(1, Ordering::Relaxed) < MAX_LONG_WAITS;
            let outcome = if may_wait { job.wait(within.saturating_sub(SHORT_WAIT)) } else { None };
            self.long_waits.fetch_sub(1, Ordering::Relaxed);
            outcome
        })
    }
}

pub(super) fn list(methods: &Methods, _: NoParams) -> Result<Vec<JobStatus>> {
    Ok(methods.jobs.list())
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Wait {
    /// The job.
    id: u64,
    /// How long to wait at most. The default and the limit are 20,000.
    milliseconds: Option<u64>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Waited {
    #[serde(flatten)]
    status: JobStatus,
    /// Once it is done: what the call that started it gives.
    result: Option<JobResult>,
}

pub(super) fn wait(methods: &Methods, Wait { id, milliseconds }: Wait) -> Result<Waited> {
    let job = methods.jobs.get(id)?;
    methods.wait(&job, milliseconds.map_or(LONGEST_WAIT, Duration::from_millis).min(LONGEST_WAIT));
    // In this order, so that a job which is said to have ended comes with its outcome.
    let status = job.status();
    Ok(Waited { status, result: job.wait(Duration::ZERO).transpose()? })
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Cancel {
    /// The job.
    id: u64,
}

pub(super) fn cancel(methods: &Methods, Cancel { id }: Cancel) -> Result<JobStatus> {
    let job = methods.jobs.cancel(id)?;
    job.wait(SHORT_WAIT);
    Ok(job.status())
}
