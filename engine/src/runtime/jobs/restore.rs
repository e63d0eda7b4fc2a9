//! Puts a clone of a snapshot in its volume's place. That is other data, so it has another identity.

use std::sync::Arc;
use std::time::Instant;

use tiderace_bdev::backends::file::Diff;
use tiderace_bdev::copier::{Gate, Goal};
use tiderace_config as config;
use tiderace_handover::JobCall;
use tiderace_reactor::Doorbell;
use uuid::Uuid;

use super::copying::{Destination, Installed, Original, WRITES_WAIT_AT_MOST, cannot_read, pause};
use super::table::{Claim, Request};
use super::volumes::copy_snapshot;
use super::{Job, JobResult, Jobs, Result, check_snapshot_name};
use crate::lock;
use crate::pools::Image;
use crate::runtime::error::{CallError, CallErrorKind};
use crate::runtime::manage::{Outcome, Submitted};

/// For a snapshot with blocks of `size` bytes.
pub(super) fn check_block_size(volume: &config::Volume, snapshot: &str, size: u32) -> Result<()> {
    if volume.sets_block_size && volume.block_size != size {
        return Err(CallError::refused(format!(
            "{snapshot} has blocks of {size} bytes; set the volume's block_size to that first"
        )));
    }
    Ok(())
}

impl Jobs {
    pub fn restore(&self, snapshot: &str, force: bool, bytes_per_second: Option<u64>) -> Result<Arc<Job>> {
        let volume = check_snapshot_name(snapshot)?.to_owned();
        let snapshot = snapshot.to_owned();
        let request = Request {
            kind: "restore",
            subject: snapshot.clone(),
            details: force.to_string(),
            pool: self.pool_name_of(&volume),
            claims: vec![Claim::exclusive(&volume), Claim::shared(&snapshot)],
            call: Some((JobCall::Restore { snapshot: snapshot.clone(), force }, bytes_per_second)),
        };
        self.start(request, move |jobs, job| {
            jobs.put_back(job, &snapshot, &volume, force, bytes_per_second).map(JobResult::Change)
        })
    }

    fn put_back(
        &self,
        job: &Job,
        name: &str,
        volume: &str,
        force: bool,
        bytes_per_second: Option<u64>,
    ) -> Result<Outcome> {
        if let Some(volume) = self.in_ceph(volume) {
            return self.restore_in_ceph(job, &volume, name, force);
        }
        let (_, snapshot) = self.snapshot_named(name)?;
        let (settings, pool_settings, pool) = self.pooled_volume(volume)?;
        self.manager.check_can_change()?;
        let (identity, bytes) = self.check_detached(volume, true)?;
        let has_changed = || CallError::refused(format!("volume {volume} was changed meanwhile; restore it again"));
        if job.replaced_disk(identity) != identity {
            return Err(has_changed());
        }
        // It may be missing or damaged, which is a reason to restore it.
        let present = pool.image(volume).ok().flatten();
        let is_its_restore =
            |image: &Image| image.record.uuid == identity && image.record.restored_from == Some(snapshot.record.uuid);
        if present.as_ref().is_some_and(is_its_restore) && self.holds(job, &settings, name, &snapshot)? {
            return Ok(self.unchanged(format!("volume {volume} holds {name}, and has not been changed since")));
        }
        self.check_detached(volume, force)?;
        pool.check_has_only_our_files(volume)?;
        check_block_size(&settings, name, snapshot.record.block_size)?;

        let to = Destination {
            settings: &pool_settings,
            pool: &pool,
            bytes: bytes.max(settings.bytes().unwrap_or(0)).next_multiple_of(snapshot.record.block_size.into()),
            is_reserved: settings.is_reserved(),
            bytes_per_second,
        };
        let mut copy = copy_snapshot(job, name, &snapshot, &to)?;
        let note = copy.note();
        let mut record = snapshot.record.for_another_disk();
        record.restored_from = Some(snapshot.record.uuid);
        record.cloned_from = present.and_then(|image| image.record.cloned_from);
        copy.draft.describe(&record, None)?;
        let draft = copy.into_draft();

        job.set_waits_for(Some("the volume to be replaced"));
        if self.check_detached(volume, force)?.0 != identity || self.volume_named(volume)?.path() != settings.path() {
            return Err(has_changed());
        }
        // So that no write is acknowledged which has gone to the file that is discarded.
        let gate = Gate::new(Goal::Latest, 0, 0, Doorbell::new().map_err(CallError::refused)?);
        let mut installed = Vec::new();
        if let Ok(open) = self.open_disk(volume) {
            installed = self.install(vec![(open, gate.clone())])?;
            pause(&self.handle, &gate, volume, Instant::now() + WRITES_WAIT_AT_MOST)?;
        }
        job.check_not_cancelled()?;
        draft.exchange(volume)?;
        let synced = draft.sync_pool();
        lock(&self.disks.replaced).insert(identity);
        let mut outcome = self.manager.refresh().and_then(Submitted::wait).map_err(|error| {
            // The pools' watch tries again.
            installed.into_iter().for_each(Installed::close_volume);
            CallError::new(
                CallErrorKind::Unfinished,
                format!("{volume} has been restored, and is served as soon as it can be: {error}"),
            )
        })?;
        outcome.notes.extend(synced.err().map(|error| format!("a loss of power could still undo this: {error}")));
        outcome.changed = true;
        let text = format!("volume {volume}: holds {name}, as a new disk with uuid {}", record.uuid);
        outcome.steps = vec![config::Step { action: "change", text, needs_force: None, needs_restart: false }];
        outcome.notes.extend(note);
        Ok(outcome)
    }

    /// Gives the identity and the size that the volume is served with.
    pub(super) fn check_detached(&self, name: &str, force: bool) -> Result<(Uuid, u64)> {
        let wanted = name.to_owned();
        let found = self.handle.visit(move |control, _| {
            let index = control.config().volume_index(&wanted)?;
            let inventory = control.inventory().ok()?;
            Some((inventory.volumes[index].1.info, inventory.in_use.iter().any(|&(_, volume)| volume == index)))
        })?;
        let (info, is_attached) = found.ok_or_else(|| CallError::no_such("volume", name))?;
        let is_attached_elsewhere = || {
            let config = self.config();
            self.handle
                .group
                .in_use(&self.pools().ceph, &config)
                .iter()
                .any(|&(_, volume)| Some(volume) == config.volume_index(name))
        };
        if !force && (is_attached || is_attached_elsewhere()) {
            return Err(CallError::needs_force(format!(
                "a host is attached to volume {name}, and would lose it until it rediscovers the disk; detach it, or \
                 add --force if you mean that"
            )));
        }
        Ok((Uuid::from_bytes(info.identity.0), info.geometry.bytes()))
    }

    /// Whether the volume holds just what the snapshot does. That takes no reading where they share their blocks.
    fn holds(&self, job: &Job, settings: &config::Volume, name: &str, snapshot: &Image) -> Result<bool> {
        let Ok(volume) = self.open_disk(&settings.name) else { return Ok(false) };
        let now = Original::of_volume(settings, &volume)?;
        let may_share = now.may_share && snapshot.record.snapshot.as_ref().is_some_and(|it| it.shares_blocks);
        let failed = |error| cannot_read(&settings.name, &error);
        let mut diff =
            Diff::new(Original::of_snapshot(name, snapshot)?.source, now.source, may_share).map_err(failed)?;
        // A volume that cannot be read is one to restore.
        while let Ok(step) = diff.step() {
            job.check_not_cancelled()?;
            if step.is_none() || diff.has_found_any() {
                return Ok(!diff.has_found_any());
            }
        }
        Ok(false)
    }
}
