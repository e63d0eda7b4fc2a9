//! Takes and removes snapshots.

use std::collections::HashSet;
use std::fs::{File, TryLockError};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use tiderace_bdev::copier::Goal;
use tiderace_handover::JobCall;
use uuid::Uuid;

use super::copying::{Copy, Destination, Original, WRITES_WAIT_AT_MOST, await_receipt, complete_all};
use super::job::Snapshots;
use super::table::{Claim, Request};
use super::{Job, JobResult, Jobs, Result, all_in_ceph, check_snapshot_name, exists, in_use};
use crate::pools::{Draft, Image, Pending, Placed, Pool, Record, SnapshotRecord, describe_snapshot};
use crate::runtime::disks::pooled::likeliest_dir;
use crate::runtime::error::CallError;
use crate::status;

/// Each has a thread.
const MAX_IN_AN_INSTANT: usize = 64;
const CLOSED_WITHIN: Duration = Duration::from_secs(3);
const CLOSED_POLL: Duration = Duration::from_millis(10);

impl Jobs {
    /// Of one instant for all, and all of them or none.
    pub fn add_snapshots(&self, names: Vec<String>, bytes_per_second: Option<u64>) -> Result<Arc<Job>> {
        check_count(&names)?;
        let mut volumes = HashSet::new();
        let mut claims = Vec::new();
        for name in &names {
            let volume = check_snapshot_name(name)?;
            if !volumes.insert(volume.to_ascii_lowercase()) {
                return Err(CallError::refused(format!("volume {volume} is named twice; give each volume once")));
            }
            claims.extend([Claim::exclusive(volume), Claim::shared(name)]);
        }
        let pool = self.pool_name_of(&names[0]);
        let call = Some((JobCall::Snapshot { names: names.clone() }, bytes_per_second));
        let request =
            Request { kind: "snapshot", subject: names.join(" "), details: String::new(), pool, claims, call };
        self.start(request, move |jobs, job| {
            if let Some(wanted) = all_in_ceph(jobs, &names)? {
                return jobs.take_in_ceph(job, &wanted).map(JobResult::Snapshots);
            }
            if !jobs.are_taken(&names)? {
                jobs.take(job, &names, bytes_per_second)?;
            }
            let snapshots =
                names.iter().map(|name| jobs.describe(&jobs.snapshot_named(name)?)).collect::<Result<Vec<_>>>()?;
            if let Some((name, reason)) = snapshots.iter().find_map(|it| Some((&it.name, it.reason?))) {
                return Err(exists(format!("there is a snapshot {name} already, and {reason}; remove it first")));
            }
            let copied = snapshots.iter().filter(|it| !it.shares_blocks);
            let notes = copied
                .map(|it| format!("{} is a whole copy, and takes up room of its own in pool {}", it.name, it.pool))
                .collect();
            Ok(JobResult::Snapshots(Snapshots { snapshots, notes }))
        })
    }

    pub fn remove_snapshots(&self, names: Vec<String>) -> Result<Arc<Job>> {
        check_count(&names)?;
        for name in &names {
            check_snapshot_name(name)?;
        }
        let claims = names.iter().map(|name| Claim::exclusive(name)).collect();
        let pool = self.pool_name_of(&names[0]);
        let request =
            Request { kind: "remove", subject: names.join(" "), details: String::new(), pool, claims, call: None };
        self.start(request, move |jobs, job| {
            if let Some(name) = names.iter().find(|name| jobs.config().volume(name).is_some()) {
                return Err(in_use(format!("snapshot {name} is a LUN; run `tiderace lun remove TARGET {name}` first")));
            }
            let mut removed = Snapshots { snapshots: Vec::new(), notes: Vec::new() };
            for name in &names {
                let was = match jobs.in_ceph(name) {
                    Some(volume) => jobs.remove_in_ceph(job, &volume, name)?,
                    None => jobs.remove_from_folder(name)?,
                };
                let Some(was) = was else {
                    removed.notes.push(CallError::no_such("snapshot", name).message);
                    continue;
                };
                removed.snapshots.push(was);
                jobs.handle.note_event("job", false, format!("snapshot {name} has been removed"));
            }
            Ok(JobResult::Snapshots(removed))
        })
    }

    /// Gives what it was, if there was one.
    fn remove_from_folder(&self, name: &str) -> Result<Option<status::Snapshot>> {
        let Some(found) = self.find(name)? else { return Ok(None) };
        let was = self.describe(&found)?;
        delete(&found.0, &found.1, name)?;
        Ok(Some(was))
    }

    fn describe(&self, (pool, image): &(Arc<Pool>, Image)) -> Result<status::Snapshot> {
        describe_snapshot(image, &self.settings_of(pool)?.name).ok_or_else(|| CallError::refused("it is no snapshot"))
    }

    /// Whether an earlier call has taken these very snapshots.
    fn are_taken(&self, names: &[String]) -> Result<bool> {
        let config = self.config();
        let mut instants = Vec::new();
        for name in names {
            let found = self.pools().find(name, likeliest_dir(&config, name))?;
            instants.push(found.and_then(|(_, image)| image.record.snapshot).map(|snapshot| snapshot.instant));
        }
        let Some(taken) = instants.iter().position(Option::is_some) else { return Ok(false) };
        if instants.iter().all(|instant| *instant == instants[taken]) {
            return Ok(true);
        }
        Err(exists(format!("there is a snapshot {} already, of another instant; choose another name", names[taken])))
    }

    fn take(&self, job: &Job, names: &[String], bytes_per_second: Option<u64>) -> Result<()> {
        let mut copies = Vec::new();
        let mut gates = Vec::new();
        let mut geometries = Vec::new();
        for name in names {
            let (settings, pool_settings, pool) = self.pooled_volume(check_snapshot_name(name)?)?;
            let volume = self.open_disk(&settings.name)?;
            let to =
                Destination { settings: &pool_settings, pool: &pool, bytes: 0, is_reserved: false, bytes_per_second };
            let copy = Copy::new(job, Original::of_volume(&settings, &volume)?, &to, Goal::Instant)?;
            geometries.push(volume.info.geometry);
            gates.push((volume, copy.gate().clone()));
            copies.push(copy);
        }
        job.begin(geometries.iter().map(|geometry| geometry.bytes()).sum());

        // No write ends that has come after any gate, until all gates are in force. That makes it one instant.
        job.set_waits_for(Some("the writes in its disks to end"));
        let installed = self.install(gates)?;
        let deadline = Instant::now() + WRITES_WAIT_AT_MOST;
        for (gate, name) in installed.iter().zip(names) {
            await_receipt(&gate.receipt, check_snapshot_name(name)?, deadline)?;
        }
        let created = job.instant();
        complete_all(job, &mut copies)?;
        drop(installed);

        job.set_waits_for(Some("its pool to store it"));
        let instant = Uuid::new_v4();
        for (index, (copy, geometry)) in copies.iter_mut().zip(geometries).enumerate() {
            let snapshot = SnapshotRecord {
                name: names[index].clone(),
                bytes: geometry.bytes(),
                instant,
                shares_blocks: copy.shares_blocks(),
            };
            let record = Record {
                created: created.clone(),
                snapshot: Some(snapshot),
                ..Record::of_geometry(Uuid::new_v4(), geometry)
            };
            // The last is not pending, so placing it decides for all.
            copy.draft.describe(&record, (index + 1 < names.len()).then_some(Pending::Grouped { instant }))?;
        }
        let mut placed = Vec::new();
        for (copy, name) in copies.into_iter().zip(names) {
            placed.push(copy.draft.place(name)?);
        }
        // If they are taken out again, the last must be the first to go.
        placed.reverse();
        Placed::confirm(placed.iter())?;
        for snapshot in placed {
            snapshot.keep();
        }
        Ok(())
    }
}

fn check_count(names: &[String]) -> Result<()> {
    if (1..=MAX_IN_AN_INSTANT).contains(&names.len()) {
        return Ok(());
    }
    Err(CallError::refused(format!("name 1 to {MAX_IN_AN_INSTANT} snapshots, each as VOLUME@NAME")))
}

/// Deletes a volume or snapshot that the config does not have, once nobody serves it.
pub(super) fn delete(pool: &Arc<Pool>, image: &Image, name: &str) -> Result<()> {
    let disk = File::open(image.disk_path()).ok();
    let deadline = Instant::now() + CLOSED_WITHIN;
    // The lock is kept until it has left the pool, so that nobody opens it meanwhile.
    while disk.as_ref().is_some_and(|disk| matches!(disk.try_lock_shared(), Err(TryLockError::WouldBlock))) {
        if Instant::now() >= deadline {
            return Err(in_use(format!(
                "the file of {name} is still open, so it is kept; see `tiderace status`, and try again"
            )));
        }
        thread::sleep(CLOSED_POLL);
    }
    let retired = Draft::retire(pool, name)?;
    drop((disk, retired));
    Ok(())
}
