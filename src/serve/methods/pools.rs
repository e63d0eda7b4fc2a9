//! The methods for pools, snapshots and moves.

use schemars::JsonSchema;
use serde::Deserialize;
use tiderace_engine::status::{Snapshot, StoragePool};

use super::jobs::{JobAnswer, JobParams};
use super::params::NoParams;
use super::{Methods, Result};

pub(super) fn list(methods: &Methods, _: NoParams) -> Result<Vec<StoragePool>> {
    Ok(methods.jobs.pool_list())
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct ListSnapshots {
    /// Only those of this volume.
    volume: Option<String>,
}

pub(super) fn list_snapshots(methods: &Methods, ListSnapshots { volume }: ListSnapshots) -> Result<Vec<Snapshot>> {
    Ok(methods.jobs.snapshot_list(volume.as_deref()))
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct SnapshotNames {
    /// 1 to 64 snapshots, each as `VOLUME@NAME`.
    names: Vec<String>,
}

pub(super) fn add_snapshots(
    methods: &Methods,
    SnapshotNames { names }: SnapshotNames,
    job: JobParams,
) -> Result<JobAnswer> {
    methods.follow(methods.jobs.add_snapshots(names, job.bytes_per_second()?), job.no_wait)
}

pub(super) fn remove_snapshots(methods: &Methods, SnapshotNames { names }: SnapshotNames) -> Result<JobAnswer> {
    methods.follow(methods.jobs.remove_snapshots(names), false)
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Restore {
    /// The snapshot, as `VOLUME@NAME`.
    name: String,
    /// Go ahead even if a host is attached to the volume.
    #[serde(default)]
    force: bool,
}

pub(super) fn restore(methods: &Methods, Restore { name, force }: Restore, job: JobParams) -> Result<JobAnswer> {
    methods.follow(methods.jobs.restore(&name, force, job.bytes_per_second()?), job.no_wait)
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Diff {
    /// The snapshot that a backup holds.
    from: String,
    /// The snapshot that it is to hold.
    to: String,
}

pub(super) fn diff(methods: &Methods, Diff { from, to }: Diff, job: JobParams) -> Result<JobAnswer> {
    methods.follow(methods.jobs.diff(&from, &to, job.bytes_per_second()?), job.no_wait)
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Move {
    /// The volume's name.
    name: String,
    /// The pool to move it into.
    pool: String,
}

pub(super) fn move_volume(methods: &Methods, Move { name, pool }: Move, job: JobParams) -> Result<JobAnswer> {
    methods.follow(methods.jobs.move_volume(&name, &pool, job.bytes_per_second()?), job.no_wait)
}
