//! Makes, clones and deletes images. What may wait for the cluster is done before the config is changed.

use std::thread;
use std::time::{Duration, Instant};

use serde_json::json;
use tiderace_config::edit::Kind;
use tiderace_config::{self as config, CephPool, RbdImage};
use tiderace_group::Record;
use uuid::Uuid;

use super::{CephVolume, wait_for_ceph};
use crate::ceph::{CephError, Found, cannot};
use crate::runtime::error::{CallError, CallErrorKind};
use crate::runtime::jobs::volumes::{check_clone, check_is_allowed, settings_of};
use crate::runtime::jobs::{AddVolume, Job, Jobs, Result, SharedEdit, exists, in_use};
use crate::runtime::manage::{Options, Outcome, adoption_in_pool, creation_in_pool};

/// For its holder to close it, on whichever gateway.
const CLOSED_WITHIN: Duration = Duration::from_secs(5);
const CLOSED_POLL: Duration = Duration::from_millis(20);

fn with_fate(mut outcome: Outcome, name: &str, fate: &str) -> Outcome {
    let plain = format!("volume {name}");
    if let Some(step) = outcome.steps.iter_mut().find(|step| step.action == "add" && step.text == plain) {
        step.text = format!("{plain}: {fate}");
    }
    outcome
}

impl Jobs {
    /// The pool that a new volume is to be in, if that is in Ceph.
    pub(in crate::runtime::jobs) fn ceph_pool_for(&self, add: &AddVolume) -> Result<Option<CephPool>> {
        let config = self.config();
        let origin = add.from.as_deref().and_then(|from| self.in_ceph(from));
        let asked = add.settings.get("pool").and_then(|pool| pool.as_str());
        let pool = asked.or(origin.as_ref().map(|it| it.rbd.pool.as_str())).and_then(|name| config.ceph_pool(name));
        match &add.from {
            Some(from) if pool.is_some() && origin.is_none() => Err(CallError::refused(format!(
                "{from} is no snapshot of a volume in Ceph; see `tiderace snapshot list`, or clone it in its own pool and move the clone"
            ))),
            Some(from) if pool.is_none() && origin.is_some() => Err(CallError::refused(format!(
                "{from} is in Ceph, and so must its clone be; leave out --pool, or copy it with `rbd export`"
            ))),
            _ => Ok(pool.cloned()),
        }
    }

    pub(in crate::runtime::jobs) fn add_in_ceph(
        &self,
        job: &Job,
        pool: &CephPool,
        mut add: AddVolume,
        options: Options,
    ) -> Result<Outcome> {
        let name = add.name.clone();
        add.settings.entry("pool").and_modify(|it| *it = pool.name.clone().into()).or_insert(pool.name.clone().into());
        let edit = self.edit_to_add(&add);
        let planned = self.edit(&edit, None, Options { dry_run: true, ..options })?;
        let config = self.config();
        let is_configured = config.volume(&name).is_some();
        if !is_configured && self.pools().find(&name, None)?.is_some() {
            return Err(exists(format!(
                "another pool has a volume {name}; choose another name, or add that one and move it"
            )));
        }
        check_is_allowed(&planned, options)?;
        let settings = settings_of(&add, &pool.name, &json!({ "rbd": "rbd" }))?;
        let volume = CephVolume::of(&config, &settings).expect("its pool is in Ceph");
        if volume.rbd.is_named && add.from.is_some() {
            return Err(CallError::refused("a clone is a new image; leave out --image"));
        }

        wait_for_ceph(job);
        let present = self.ceph().find(&config, &volume.rbd, settings.block_size)?;
        let from = add.from.as_ref().map(|from| from.to_ascii_lowercase());
        let fate = match (&present, &add.from, settings.bytes()) {
            (Some(found), Some(_), _) if found.record.cloned_from != from => {
                return Err(exists(format!("there is a volume {name} already, with other data; choose another name")));
            }
            (Some(found), ..) => adoption_in_pool(&pool.name, found.record.bytes),
            (None, Some(from), _) => format!("clones {from} in pool {}", pool.name),
            (None, None, Some(bytes)) if !volume.rbd.is_named && !is_configured => creation_in_pool(&pool.name, bytes),
            (None, None, _) => return self.image_of(&volume).map(|_| planned),
        };
        let made = match (&present, &add.from) {
            (Some(_), _) => None,
            (None, Some(from)) => self.clone_in_ceph(&volume, from, options.dry_run)?,
            (None, None) if options.dry_run => None,
            (None, None) => Some(self.ceph().find_or_create(&config, &settings, None, true)?),
        };
        job.set_waits_for(Some("the config to be saved"));
        let outcome = if options.dry_run { Ok(planned) } else { self.edit(&edit, None, options) };
        // Another gateway may have added the same, if its change was first.
        let is_undone = |error: &CallError| !matches!(error.kind, CallErrorKind::Unfinished | CallErrorKind::Stale);
        if let Some(made) =
            made.filter(|_| outcome.as_ref().is_err_and(is_undone) && self.config().volume(&name).is_none())
        {
            _ = self.delete_image(made, &volume.rbd);
        }
        Ok(with_fate(outcome?, &name, &fate))
    }

    fn clone_in_ceph(&self, clone: &CephVolume, from: &str, is_dry_run: bool) -> Result<Option<Found>> {
        let parent = self.in_ceph(from).ok_or_else(|| CallError::no_such("snapshot", from))?;
        let source = self.snapshot_in_ceph(&parent, from)?;
        let Record { block_size, physical_block_size, bytes, .. } = source.record;
        check_clone(&clone.settings, from, block_size, bytes)?;
        if self.ceph().client(&clone.config, &clone.rbd.pool)?.fsid != source.client.fsid {
            return Err(CallError::refused(format!(
                "{from} is in another cluster; leave out --pool, or copy it with `rbd export`"
            )));
        }
        if is_dry_run {
            return Ok(None);
        }
        let cloned_from = Some(from.to_ascii_lowercase());
        let record = Record { physical_block_size, cloned_from, ..Record::new(Uuid::new_v4(), block_size, bytes) };
        let access = &parent.pool().access;
        let label = source.snapshot.as_ref().map_or("", |snapshot| &snapshot.name);
        let made = self.ceph().create(&clone.config, &clone.rbd, record, |client| {
            client.clone_image(
                &clone.rbd.image,
                &*client.cluster.pool(&access.pool, &access.namespace)?,
                &parent.rbd.image,
                label,
            )
        })?;
        let name = &clone.settings.name;
        made.map(Some).ok_or_else(|| exists(format!("an image {name} has been made meanwhile; choose another name")))
    }

    /// Waits a little for its holder to let go.
    pub(super) fn delete_image(&self, found: Found, rbd: &RbdImage) -> Result<()> {
        self.ceph().fence_earlier_self(&found)?;
        let deadline = Instant::now() + CLOSED_WITHIN;
        while !found.image.watchers().map_err(cannot("ask who has its image"))?.is_empty() {
            if Instant::now() >= deadline {
                let image = &rbd.image;
                return Err(in_use(format!(
                    "image {image} is still open, so it is kept; see `rbd status`, and try again"
                )));
            }
            thread::sleep(CLOSED_POLL);
        }

        Ok(found.delete(&rbd.image)?)
    }

    /// The image of a volume in Ceph, or one that we have made for a volume which has left the config.
    pub(in crate::runtime::jobs) fn image_to_delete(&self, name: &str) -> Result<Option<(RbdImage, Found)>> {
        let config = self.config();
        if let Some(volume) = config.volume(name) {
            let Some(rbd) = volume.rbd() else { return Ok(None) };
            return Ok(self.ceph().find(&config, rbd, volume.block_size)?.map(|found| (rbd.clone(), found)));
        }
        let image = name.to_ascii_lowercase();
        let mut all = Vec::new();
        for pool in config.ceph_pools.iter().filter(|_| self.pools().all_open().iter().all(|it| !it.may_have(name))) {
            let rbd = RbdImage {
                pool: pool.name.clone(),
                image: image.clone(),
                is_named: false,
                snapshot: None,
                bytes: None,
            };
            let is_it = |other: &RbdImage| other.pool == rbd.pool && other.image == rbd.image;
            if let Some(other) = config.volumes.iter().find(|volume| volume.rbd().is_some_and(is_it)) {
                return Err(in_use(format!("image {image} is served as volume {}; name that one", other.name)));
            }
            match self.ceph().find(&config, &rbd, 512) {
                Err(CephError::Exists(_)) => {}
                found => all.extend(found?.map(|found| (rbd, found))),
            }
        }
        if let [(one, _), (other, _), ..] = &all[..] {
            let (one, other) = (&one.pool, &other.pool);
            return Err(exists(format!(
                "pools {one} and {other} each have a volume {name}; add the one that is to go, and remove it"
            )));
        }
        Ok(all.pop())
    }

    pub(in crate::runtime::jobs) fn delete_in_ceph(
        &self,
        name: &str,
        (rbd, found): (RbdImage, Found),
        options: Options,
    ) -> Result<Outcome> {
        if let Some(snapshot) = found.image.snapshots().map_err(cannot("list its snapshots"))?.first() {
            return Err(in_use(format!(
                "volume {name} has snapshots, such as {name}@{}; remove them with `tiderace snapshot remove` first",
                snapshot.name
            )));
        }
        if let Some(clone) = found.image.clones().map_err(cannot("list its clones"))?.first() {
            return Err(in_use(format!(
                "its clone {clone} shares blocks with volume {name}; delete that, or run `rbd flatten` on it"
            )));
        }
        if !found.record.is_ours && !options.force && !options.dry_run {
            return Err(CallError::needs_force(format!(
                "tiderace has not made image {}, which may be another program's; add --force if you mean that",
                rbd.image
            )));
        }
        let was_configured = self.config().volume(name).is_some();
        if !was_configured {
            if let Some(holder) = found.record.holder.as_ref().filter(|holder| holder.seat != self.ceph().seat()) {
                return Err(in_use(format!(
                    "a tiderace on {} serves volume {name}, or has died with it; delete it there",
                    holder.machine
                )));
            }
            if !options.force && !options.dry_run {
                return Err(CallError::needs_force(format!(
                    "volume {name} is not in this config, and may be that of another target which uses pool {}; add --force if you mean that",
                    rbd.pool
                )));
            }
        }
        let wanted = name.to_owned();
        let edit: SharedEdit = std::sync::Arc::new(move |document| document.remove(Kind::Volume, &wanted));
        let mut outcome = self.edit(&edit, None, options)?;
        if !was_configured {
            outcome.notes.clear();
        }
        let text = format!("the data of volume {name} from pool {}", rbd.pool);
        if !options.dry_run {
            self.delete_image(found, &rbd)?;
            self.handle.note_event("job", false, format!("deleted {text}"));
        }
        outcome.changed = true;
        outcome.steps.push(config::Step { action: "remove", text, needs_force: None, needs_restart: false });
        Ok(outcome)
    }
}
