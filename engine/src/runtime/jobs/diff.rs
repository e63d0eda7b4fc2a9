//! Compares two snapshots.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;
use tiderace_bdev::backends::file::Diff;
use tiderace_bdev::copier::time_for;
use tiderace_handover::JobCall;

use super::copying::{Original, WATCH_EVERY, cannot_read};
use super::table::{Claim, Request};
use super::{Job, JobResult, Jobs, Result, all_in_ceph, check_snapshot_name};
use crate::CallError;
use crate::pools::Image;

#[derive(Serialize, JsonSchema)]
pub struct Differences {
    /// The size of the second snapshot.
    pub bytes: u64,
    /// In ascending order. Outside them, the second snapshot holds what the first does, or zeroes past its end.
    pub ranges: Vec<ByteRange>,
}

#[derive(Serialize, JsonSchema)]
pub struct ByteRange {
    pub offset: u64,
    pub length: u64,
}

impl Jobs {
    pub fn diff(&self, older: &str, newer: &str, bytes_per_second: Option<u64>) -> Result<Arc<Job>> {
        check_snapshot_name(older)?;
        check_snapshot_name(newer)?;
        let request = Request {
            kind: "diff",
            subject: format!("{older} {newer}"),
            details: String::new(),
            pool: self.pool_name_of(newer),
            claims: vec![Claim::shared(older), Claim::shared(newer)],
            call: Some((JobCall::Diff { older: older.into(), newer: newer.into() }, bytes_per_second)),
        };
        let names = [older, newer].map(str::to_owned);
        self.start(request, move |jobs, job| {
            let differences = match all_in_ceph(jobs, &names)?.and_then(|both| both.try_into().ok()) {
                Some(both) => jobs.compare_in_ceph(job, both)?,
                None => jobs.compare(job, &names, bytes_per_second)?,
            };
            Ok(JobResult::Differences(differences.into()))
        })
    }

    fn compare(&self, job: &Job, [older, newer]: &[String; 2], bytes_per_second: Option<u64>) -> Result<Differences> {
        let (older_pool, older_image) = self.snapshot_named(older)?;
        let (newer_pool, newer_image) = self.snapshot_named(newer)?;
        let shares_blocks = |image: &Image| image.record.snapshot.as_ref().is_some_and(|it| it.shares_blocks);
        let may_share = older_pool.dir == newer_pool.dir && shares_blocks(&older_image) && shares_blocks(&newer_image);
        let rate = bytes_per_second.or(self.settings_of(&newer_pool)?.copy_bytes_per_second);
        let older_source = Original::of_snapshot(older, &older_image)?.source;
        let newer_source = Original::of_snapshot(newer, &newer_image)?.source;
        let bytes = newer_source.bytes();
        let failed = |error| cannot_read(&job.subject, &error);

        let mut diff = Diff::new(older_source, newer_source, may_share).map_err(failed)?;
        job.begin(bytes);
        job.steadily(&[], || {
            loop {
                let began = std::time::Instant::now();
                let Some(read_bytes) = diff.step().map_err(failed)? else { return Ok::<_, CallError>(()) };
                job.set_done(diff.position());
                let due = began + time_for(read_bytes, rate);
                job.check_not_cancelled()?;
                while let Some(left) = due.checked_duration_since(std::time::Instant::now()) {
                    std::thread::sleep(left.min(WATCH_EVERY));
                    job.check_not_cancelled()?;
                }
            }
        })?;
        let ranges = diff.into_ranges().into_iter().map(|it| ByteRange { offset: it.start, length: it.end - it.start });
        Ok(Differences { bytes, ranges: ranges.collect() })
    }
}
