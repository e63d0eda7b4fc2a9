//! What is done to the pools. Each call runs as a job on a thread of its own, so that none waits for another's disk.
//!
//! A call that is repeated while its job runs gets that job. One that is repeated later finds its work done.

mod ceph;
mod copying;
mod diff;
mod flusher;
mod handover;
mod hold;
mod job;
mod moves;
mod restore;
mod snapshots;
mod table;
mod volumes;

use std::sync::{Arc, Mutex};

use tiderace_bdev::Volume;
use tiderace_config::{self as config, Config, volume_of_snapshot};

pub use self::diff::{ByteRange, Differences};
pub(crate) use self::handover::Inherited;
use self::handover::Resumed;
pub use self::job::{Job, JobResult, JobState, JobStatus, Snapshots};
use self::table::Table;
pub use self::volumes::{AddVolume, SharedEdit};
use super::disks::KernelDisks;
use super::disks::pooled::likeliest_dir;
use super::error::{CallError, CallErrorKind};
use super::handle::Handle;
use super::manage::{Manager, Outcome};
use crate::pools::{Image, Pool, Pools};
use crate::status;

type Result<T> = std::result::Result<T, CallError>;

/// Starts and follows an engine's jobs, from any thread. No method waits for a disk, except the lists, briefly.
#[derive(Clone)]
pub struct Jobs {
    table: Arc<Table>,
    handle: Handle,
    manager: Manager,
    disks: KernelDisks,
    /// For the one job that this starts, if another process has begun it.
    resumed: Arc<Mutex<Option<Resumed>>>,
    pauses: ceph::Pauses,
}

impl Jobs {
    pub(super) fn new(handle: Handle, manager: Manager, disks: KernelDisks) -> Self {
        Self { table: Arc::new(Table::new()), handle, manager, disks, resumed: Arc::default(), pauses: Arc::default() }
    }

    /// Those that copy or compare, oldest first.
    pub fn list(&self) -> Vec<JobStatus> {
        self.table.listed().iter().map(|job| job.status()).collect()
    }

    pub fn get(&self, id: u64) -> Result<Arc<Job>> {
        self.table.get(id).ok_or_else(|| CallError::no_such("job", &id.to_string()))
    }

    /// It is undone, unless it is past the step that makes it stay.
    pub fn cancel(&self, id: u64) -> Result<Arc<Job>> {
        let _pass = self.handle.moratorium.pass()?;
        self.get(id).inspect(|job| job.cancel())
    }

    pub(super) fn cancel_all(&self) {
        self.table.cancel_all();
    }

    pub fn pool_list(&self) -> Vec<status::StoragePool> {
        [self.pools().usage().map(|usage| usage.pools()).unwrap_or_default(), self.pools().ceph.pools()].concat()
    }

    pub fn snapshot_list(&self, volume: Option<&str>) -> Vec<status::Snapshot> {
        let mut all = [self.pools().snapshots(volume), self.snapshots_in_ceph(volume)].concat();
        all.sort_by(|one, other| (&one.created, &one.name).cmp(&(&other.created, &other.name)));
        all
    }

    fn pools(&self) -> &Pools {
        &self.disks.pools
    }

    fn config(&self) -> Arc<Config> {
        self.manager.current().config.clone()
    }

    /// For a call that finds its work done.
    fn unchanged(&self, note: String) -> Outcome {
        Outcome { changed: false, generation: self.manager.current().generation, steps: Vec::new(), notes: vec![note] }
    }

    /// For the limit on the jobs of one pool.
    fn pool_name_of(&self, volume_or_snapshot: &str) -> String {
        let volume = volume_of_snapshot(volume_or_snapshot).unwrap_or(volume_or_snapshot);
        self.config().volume(volume).and_then(config::Volume::pool).unwrap_or_default().to_owned()
    }

    fn pool_named(&self, name: &str) -> Result<(config::Pool, Arc<Pool>)> {
        let settings = self.config().pool(name).cloned().ok_or_else(|| CallError::no_such("pool", name))?;
        let pool = self
            .pools()
            .get(&settings.dir)
            .map_err(|why| CallError::refused(format!("pool {name} is offline: {why}")))?;
        Ok((settings, pool))
    }

    /// The settings of a pool that is open.
    fn settings_of(&self, pool: &Pool) -> Result<config::Pool> {
        let settings = self.config().pools.iter().find(|it| it.dir == pool.dir).cloned();
        settings.ok_or_else(|| CallError::refused("its pool has been removed; add that again"))
    }

    fn volume_named(&self, name: &str) -> Result<config::Volume> {
        self.config().volume(name).cloned().ok_or_else(|| CallError::no_such("volume", name))
    }

    /// A volume of the config that is in a pool, with that pool.
    fn pooled_volume(&self, name: &str) -> Result<(config::Volume, config::Pool, Arc<Pool>)> {
        let volume = self.volume_named(name)?;
        let Some(pool) = volume.pool() else {
            let fix = match volume.path() {
                Some(_) => format!("run `tiderace volume move {name} --pool POOL` first"),
                None => "add one with --pool, and copy the data to it".to_owned(),
            };
            return Err(CallError::refused(format!("volume {name} is in no pool; {fix}")));
        };
        let (settings, pool) = self.pool_named(pool)?;
        Ok((volume, settings, pool))
    }

    fn open_disk(&self, name: &str) -> Result<Arc<Volume>> {
        let wanted = name.to_owned();
        let volume = self.handle.visit(move |control, _| control.open_disk(&wanted))?;
        volume.ok_or_else(|| CallError::refused(format!("volume {name} is offline; see `tiderace volume list`")))
    }

    /// `None` only if it is certain that nothing has this name.
    fn find(&self, name: &str) -> Result<Option<(Arc<Pool>, Image)>> {
        let config = self.config();
        let found = self.pools().find(name, likeliest_dir(&config, name))?;
        if found.is_none() {
            for pool in &config.pools {
                self.pool_named(&pool.name)
                    .map_err(|error| CallError::refused(format!("{name} is in no pool that is online, and {error}")))?;
            }
        }
        Ok(found)
    }

    fn snapshot_named(&self, name: &str) -> Result<(Arc<Pool>, Image)> {
        self.find(name)?.ok_or_else(|| CallError::no_such("snapshot", name))
    }
}

/// Each name with its volume, if all of those are in Ceph.
fn all_in_ceph<'a>(jobs: &Jobs, names: &'a [String]) -> Result<Option<Vec<(&'a String, ceph::CephVolume)>>> {
    let found = Vec::from_iter(names.iter().filter_map(|name| Some((name, jobs.in_ceph(name)?))));
    match found.first() {
        None => Ok(None),
        Some(_) if found.len() == names.len() => Ok(Some(found)),
        Some((name, _)) => Err(CallError::refused(format!(
            "{name} is of a volume in Ceph, and not all the others are; check their names, or name each kind in a call of its own"
        ))),
    }
}

fn check_snapshot_name(name: &str) -> Result<&str> {
    volume_of_snapshot(name).map_err(CallError::refused)
}

fn in_use(message: String) -> CallError {
    CallError::new(CallErrorKind::InUse, message)
}

fn exists(message: String) -> CallError {
    CallError::new(CallErrorKind::Exists, message)
}
