//! Makes, clones, grows and deletes volumes in pools. What may wait for a pool is done before the config is changed.

use std::path::Path;
use std::sync::Arc;

use serde_json::{Map, Value};
use tiderace_bdev::copier::Goal;
use tiderace_config::edit::{Document, EditError, Kind};
use tiderace_config::{self as config, check_name_in_pool, format_size};
use tiderace_handover::JobCall;
use uuid::Uuid;

use super::copying::{Copy, Destination, Original, check_room, complete_all};
use super::snapshots::delete;
use super::table::{Claim, Request};
use super::{Job, JobResult, Jobs, Result, check_snapshot_name, exists, in_use};
use crate::pools::{Image, Pending, Placed, Record};
use crate::runtime::disks::pooled::{PooledOpening, create, reserve_blocks};
use crate::runtime::error::{CallError, CallErrorKind};
use crate::runtime::manage::{Change, JobPart, Options, Outcome, creation_in_pool};
use crate::state::PooledDisks;

/// An edit that is tried before the long work, and made after it.
pub type SharedEdit = Arc<dyn Fn(&mut Document) -> std::result::Result<(), EditError> + Send + Sync>;

pub struct AddVolume {
    pub name: String,
    /// The keys of its table. A clone needs no `pool`.
    pub settings: Map<String, Value>,
    /// The snapshot to clone.
    pub from: Option<String>,
    pub bytes_per_second: Option<u64>,
    /// The target to make it a LUN of, and that LUN.
    pub lun: Option<(String, Option<u16>)>,
}

impl AddVolume {
    fn call_to_clone(&self, from: String, Options { force, generation, .. }: Options) -> JobCall {
        let (target, lun) = self.lun.clone().unzip();
        JobCall::Clone {
            name: self.name.clone(),
            from,
            settings: self.settings.clone(),
            target,
            lun: lun.flatten(),
            force,
            generation,
        }
    }
}

impl Jobs {
    /// The edit that adds any volume.
    pub fn edit_to_add(&self, AddVolume { name, settings, lun, .. }: &AddVolume) -> SharedEdit {
        let (name, settings, lun, handle) = (name.clone(), settings.clone(), lun.clone(), self.handle.clone());
        Arc::new(move |document| {
            let is_new = document.add(Kind::Volume, &name, &settings)?;
            let Some((target, number)) = &lun else { return Ok(()) };
            let unused = handle.unused_lun(target).map_err(|error| EditError::Invalid(error.message))?;
            if document.add_lun(target, &name, *number, unused)? && !is_new {
                return Err(EditError::exists(Kind::Volume, &name));
            }
            Ok(())
        })
    }

    pub fn add_volume(&self, add: AddVolume, options: Options) -> Result<Arc<Job>> {
        check_name_in_pool(&add.name).map_err(CallError::refused)?;
        let mut claims = vec![Claim::exclusive(&add.name)];
        if let Some(from) = &add.from {
            check_snapshot_name(from)?;
            claims.push(Claim::shared(from));
        }
        let request = Request {
            kind: if add.from.is_some() { "clone" } else { "add" },
            subject: add.name.clone(),
            details: format!("{:?} {:?} {:?} {options:?}", add.settings, add.from, add.lun),
            pool: pool_key(&add).map_or_else(|| self.pool_name_of(add.from.as_deref().unwrap_or("")), str::to_owned),
            claims,
            call: add.from.clone().map(|from| (add.call_to_clone(from, options), add.bytes_per_second)),
        };
        self.start(request, move |jobs, job| jobs.add(job, add, options).map(JobResult::Change))
    }

    fn add(&self, job: &Job, mut add: AddVolume, options: Options) -> Result<Outcome> {
        if let Some(pool) = self.ceph_pool_for(&add)? {
            return self.add_in_ceph(job, &pool, add, options);
        }
        let name = add.name.clone();
        let present = self.pools().find(&name, None)?;
        let is_its_clone =
            |image: &Image| image.record.cloned_from == add.from.as_ref().map(|it| it.to_ascii_lowercase());
        let snapshot = match (&add.from, &present) {
            (Some(_), Some((_, image))) if !is_its_clone(image) => {
                return Err(exists(format!("there is a volume {name} already, with other data; choose another name")));
            }
            (Some(from), None) => Some((from.clone(), self.snapshot_named(from)?)),
            _ => None,
        };
        if pool_key(&add).is_none()
            && let Some((pool, _)) = present.as_ref().or(snapshot.as_ref().map(|(_, found)| found))
        {
            add.settings.insert("pool".into(), self.settings_of(pool)?.name.into());
        }
        let (pool_settings, pool) = self.pool_named(pool_key(&add).unwrap_or_default())?;
        let edit = self.edit_to_add(&add);
        let mut planned = if job.is_resumed() {
            self.unchanged(String::new())
        } else {
            self.edit(&edit, None, Options { dry_run: true, ..options })?
        };
        if self.config().volume(&name).is_some() || pool.image(&name)?.is_some() {
            return if options.dry_run { Ok(planned) } else { self.edit(&edit, None, options) };
        }
        check_is_allowed(&planned, options)?;

        let volume = settings_of(&add, &pool_settings.name, &serde_json::json!({ "dir": "/" }))?;
        let mut notes = Vec::new();
        let (fate, placed) = match snapshot {
            Some((from, (_, image))) => {
                let fate = format!("clones {from} in pool {}", pool_settings.name);
                let bytes = image.record.snapshot.as_ref().map_or(0, |it| it.bytes);
                check_clone(&volume, &from, image.record.block_size, bytes)?;
                if options.dry_run {
                    planned.steps.iter_mut().take(1).for_each(|step| step.text = format!("volume {name}: {fate}"));
                    return Ok(planned);
                }
                let to = Destination {
                    settings: &pool_settings,
                    pool: &pool,
                    bytes: volume.bytes().unwrap_or(0),
                    is_reserved: volume.is_reserved(),
                    bytes_per_second: add.bytes_per_second,
                };
                let mut copy = copy_snapshot(job, &from, &image, &to)?;
                notes.extend(copy.note());
                let record = Record { cloned_from: Some(from.to_ascii_lowercase()), ..image.record.for_another_disk() };
                copy.draft.describe(&record, Some(Pending::Added))?;
                (fate, copy.into_draft().place(&name)?)
            }
            None => {
                let config = self.config();
                let opening = PooledOpening {
                    config: &config,
                    volume: &volume,
                    pools: self.pools(),
                    remembered: &PooledDisks::default(),
                    is_offered: false,
                };
                let kind = if present.is_some() { CallErrorKind::Exists } else { CallErrorKind::NotFound };
                let bytes = opening
                    .bytes_to_create(&pool_settings)
                    .map_err(|why| CallError::new(kind, format!("volume {name}: {why}")))?;
                check_room(&pool_settings, &pool, if volume.is_reserved() { bytes } else { 0 })?;
                if options.dry_run {
                    return Ok(planned);
                }
                (creation_in_pool(&pool_settings.name, bytes), create(&pool, &volume, bytes, Uuid::new_v4())?)
            }
        };
        // This thread keeps it, and so is the one to delete it if the change fails.
        let placed: Arc<Placed> = Arc::new(placed);
        job.set_waits_for(Some("the config to be saved"));
        let mut outcome = self.edit(&edit, Some(JobPart::Made { placed: placed.clone(), fate }), options)?;
        outcome.notes.append(&mut notes);
        Ok(outcome)
    }

    pub(super) fn edit(&self, edit: &SharedEdit, part: Option<JobPart>, options: Options) -> Result<Outcome> {
        let edit = edit.clone();
        self.manager.submit(Some(Change::Edit(Box::new(move |document| edit(document)))), part, options)?.wait()
    }

    /// For a volume in a pool. `edit` gives it a size of `bytes`.
    pub fn grow_volume(&self, name: &str, bytes: u64, edit: SharedEdit, options: Options) -> Result<Arc<Job>> {
        let name = name.to_owned();
        let pool = self.pool_name_of(&name);
        let claims = vec![Claim::exclusive(&name)];
        let request = Request {
            kind: "resize",
            subject: name.clone(),
            details: format!("{bytes} {options:?}"),
            pool,
            claims,
            call: None,
        };
        self.start(request, move |jobs, _| {
            let planned = jobs.edit(&edit, None, Options { dry_run: true, ..options })?;
            let is_allowed = options.force || planned.steps.iter().all(|step| step.needs_force.is_none());
            // An image grows within the change, which a group may yet refuse.
            if let Ok(volume) = jobs.open_disk(&name)
                && is_allowed
                && !options.dry_run
                && jobs.in_ceph(&name).is_none()
            {
                let settings = jobs.volume_named(&name)?;
                if let Some(path) = settings.path().filter(|_| settings.is_reserved()) {
                    reserve_blocks(path, bytes)?;
                }
                volume.grown(bytes).map_err(|error| CallError::refused(format!("volume {name}: {error}")))?;
            }
            jobs.edit(&edit, None, options).map(JobResult::Change)
        })
    }

    /// Takes a volume out of the config if it is there, and deletes its data from its pool.
    pub fn delete_volume(&self, name: &str, options: Options) -> Result<Arc<Job>> {
        check_name_in_pool(name).map_err(CallError::refused)?;
        let name = name.to_owned();
        let pool = self.pool_name_of(&name);
        let claims = vec![Claim::exclusive(&name)];
        let request = Request {
            kind: "delete",
            subject: name.clone(),
            details: format!("{options:?}"),
            pool,
            claims,
            call: None,
        };
        self.start(request, move |jobs, _| jobs.delete(&name, options).map(JobResult::Change))
    }

    fn delete(&self, name: &str, options: Options) -> Result<Outcome> {
        if let Some(image) = self.image_to_delete(name)? {
            return self.delete_in_ceph(name, image, options);
        }
        let found = match self.config().volume(name) {
            Some(volume) if volume.plain_path().is_some() => {
                return Err(CallError::refused(format!(
                    "volume {name} is in no pool, and only what is in a pool is ever deleted; leave out --delete"
                )));
            }
            Some(volume) if volume.is_pooled() && volume.rbd().is_none() => {
                let (_, _, pool) = self.pooled_volume(name)?;
                pool.image(name)?.map(|image| (pool, image))
            }
            Some(_) => None,
            None => self.find(name)?,
        };
        if found.is_none() && self.pools().find(name, None)?.is_some() {
            // A repetition of this call would find that one.
            return Err(exists(format!("a pool has other data under the name {name}; leave out --delete")));
        }
        if let Some((pool, _)) = &found {
            pool.check_has_only_our_files(name)?;
            pool.list()?;
            self.check_has_no_snapshots(name)?;
        }
        let wanted = name.to_owned();
        let edit: SharedEdit = Arc::new(move |document| document.remove(Kind::Volume, &wanted));
        let was_configured = self.config().volume(name).is_some();
        let mut outcome = self.edit(&edit, None, options)?;
        let Some((pool, image)) = found else { return Ok(outcome) };

        if !was_configured {
            outcome.notes.clear();
        }
        let text = format!("the data of volume {name} from pool {}", self.settings_of(&pool)?.name);
        if !options.dry_run {
            delete(&pool, &image, name)?;
            self.handle.note_event("job", false, format!("deleted {text}"));
        }
        outcome.changed = true;
        outcome.steps.push(config::Step { action: "remove", text, needs_force: None, needs_restart: false });
        Ok(outcome)
    }

    /// They would pass for those of the next volume with this name.
    pub(super) fn check_has_no_snapshots(&self, volume: &str) -> Result<()> {
        for pool in self.pools().all_open() {
            for snapshot in pool.snapshots_of(volume) {
                if pool.image(&snapshot)?.is_some() {
                    return Err(in_use(format!(
                        "volume {volume} has snapshots, such as {snapshot}; remove them with `tiderace snapshot remove` first"
                    )));
                }
            }
        }
        Ok(())
    }
}

fn pool_key(add: &AddVolume) -> Option<&str> {
    add.settings.get("pool")?.as_str()
}

/// So that no work is done for a change that will be refused.
pub(super) fn check_is_allowed(planned: &Outcome, options: Options) -> Result<()> {
    match planned.steps.iter().find(|step| step.needs_force.is_some() && !options.force && !options.dry_run) {
        Some(step) => Err(CallError::for_lack_of_force(step, false)),
        None => Ok(()),
    }
}

/// What the config will make of the volume's keys, as far as its data goes. `place` stands for its pool's table.
pub(super) fn settings_of(add: &AddVolume, pool: &str, place: &Value) -> Result<config::Volume> {
    let keys = ["pool", "image", "size", "block_size", "reserve"];
    let table: Map<_, _> =
        keys.into_iter().filter_map(|key| Some((key.to_owned(), add.settings.get(key)?.clone()))).collect();
    let document = serde_json::json!({ "pools": { pool: place }, "volumes": { &add.name: table } });
    let config = config::parse(&config::edit::render(&document), Path::new("/"), &config::Overrides::default(), &[0]);
    Ok(config.map_err(|error| CallError::refused(error.without_place()))?.volumes.remove(0))
}

/// For a snapshot of this block size and size.
pub(super) fn check_clone(volume: &config::Volume, from: &str, block_size: u32, bytes: u64) -> Result<()> {
    if volume.bytes().is_some_and(|asked| asked < bytes) {
        return Err(CallError::refused(format!(
            "{from} has {}, and a clone cannot be smaller; leave out the size",
            format_size(bytes)
        )));
    }
    if volume.sets_block_size && volume.block_size != block_size {
        return Err(CallError::refused(format!(
            "{from} has blocks of {block_size} bytes, and so has a clone; leave out the block size"
        )));
    }
    Ok(())
}

/// Gives a copy that is complete and durable.
pub(super) fn copy_snapshot(job: &Job, name: &str, snapshot: &Image, to: &Destination) -> Result<Copy> {
    let mut copy = Copy::new(job, Original::of_snapshot(name, snapshot)?, to, Goal::Instant)?;
    job.begin(copy.gate().bytes());
    complete_all(job, std::slice::from_mut(&mut copy))?;
    Ok(copy)
}
