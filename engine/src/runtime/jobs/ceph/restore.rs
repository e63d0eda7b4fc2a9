//! Rolls an image back to its snapshot.
//!
//! The job only gives the image's record a new identity and a note. Whoever opens the image next does the rest first, so
//! no host sees half of it, whichever gateway owns the volume and whichever dies.

use std::thread;
use std::time::{Duration, Instant};

use tiderace_config as config;
use tiderace_group::{Pending, Record};
use uuid::Uuid;

use super::{CephVolume, wait_for_ceph};
use crate::runtime::error::{CallError, CallErrorKind};
use crate::runtime::jobs::restore::check_block_size;
use crate::runtime::jobs::{Job, Jobs, Result};
use crate::runtime::manage::{Outcome, Submitted};

const POLL: Duration = Duration::from_millis(50);
/// For a holder to begin.
const BEGUN_WITHIN: Duration = Duration::from_secs(30);

impl Jobs {
    pub(in crate::runtime::jobs) fn restore_in_ceph(
        &self,
        job: &Job,
        volume: &CephVolume,
        name: &str,
        force: bool,
    ) -> Result<Outcome> {
        let CephVolume { config, settings, .. } = volume;
        if settings.read_only {
            return Err(CallError::refused(format!(
                "volume {} is read-only, and its image may be another program's; turn read_only off first, or clone the snapshot",
                settings.name
            )));
        }
        wait_for_ceph(job);
        let source = self.snapshot_in_ceph(volume, name)?;
        self.manager.check_can_change()?;
        self.check_detached(&settings.name, force)?;
        check_block_size(settings, name, source.record.block_size)?;
        let mut found = self.image_with_room(volume)?;
        found.check_can_serve(settings)?;
        job.check_not_cancelled()?;
        // It cannot be cancelled from here on.
        job.begin(source.record.bytes);
        let uuid = Uuid::new_v4();
        found.update(|record| {
            record.uuid = uuid;
            record.pending = source.snapshot.as_ref().map(|snapshot| Pending::Restore(snapshot.name.clone()));
            record.reservations = None;
            record.block_size = source.record.block_size;
            record.bytes = record.bytes.max(source.record.bytes).next_multiple_of(record.block_size.into());
        })?;

        let unfinished = |why: String| {
            let text = format!("{} is restored before it is served again, which has yet to end: {why}", settings.name);
            CallError::new(CallErrorKind::Unfinished, text)
        };
        self.disks.check_is_served_as(&settings.name, uuid);
        self.ceph().announce(config, settings);
        let mut outcome =
            self.manager.refresh().and_then(Submitted::wait).map_err(|error| unfinished(error.message))?;
        job.set_waits_for(Some("Ceph to roll its image back"));
        let mut deadline = Instant::now() + BEGUN_WITHIN;
        loop {
            let Record { pending, holder, .. } =
                self.image_of(volume).map_err(|error| unfinished(error.message))?.record;
            if pending.is_none() {
                break;
            } else if holder.is_some() {
                deadline = Instant::now() + BEGUN_WITHIN;
            } else if Instant::now() >= deadline {
                return Err(unfinished("see `tiderace status` where it is served".into()));
            }
            thread::sleep(POLL);
        }
        outcome.changed = true;
        let text = format!("volume {}: holds {name}, as a new disk with uuid {uuid}", settings.name);
        outcome.steps = vec![config::Step { action: "change", text, needs_force: None, needs_restart: false }];
        Ok(outcome)
    }
}
