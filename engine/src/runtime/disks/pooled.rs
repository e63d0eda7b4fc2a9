//! Opens a volume or snapshot in its pool, and makes a volume that is new.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tiderace_bdev::backends::file::reserve;
use tiderace_bdev::{Geometry, LockedDisk, OpenOptions, OpenedDisk, Reservations};
use tiderace_config::text::printable_path;
use tiderace_config::{self as config, Config, format_size, volume_of_snapshot};
use uuid::Uuid;

use super::opening::{Refusal, check_length};
use crate::pools::{Draft, Image, Pending, Placed, Pool, PoolError, Pools, Record, failed};
use crate::state::{PooledDisk, PooledDisks, ReservationFiles, State};

pub struct PooledOpening<'a> {
    pub config: &'a Config,
    pub volume: &'a config::Volume,
    pub pools: &'a Pools,
    pub remembered: &'a PooledDisks,
    /// A job has put it there for this very change, so it is pending.
    pub is_offered: bool,
}

pub struct OpenedImage {
    pub disk: OpenedDisk,
    pub uuid: Uuid,
    /// Of its pool.
    pub dir: PathBuf,
    moves: u64,
    /// It has just been made, and is pending.
    pub created: Option<Placed>,
}

impl OpenedImage {
    pub fn note_in(&self, state: &mut State, name: &str) {
        state.note_arrival(name, PooledDisk::new(self.uuid, self.disk.traits.geometry, &self.dir), self.moves);
    }
}

impl From<PoolError> for Refusal {
    fn from(error: PoolError) -> Self {
        Self::Unavailable(error.to_string())
    }
}

/// Where a snapshot is most likely to be: with its volume.
pub fn likeliest_dir<'a>(config: &'a Config, name: &str) -> Option<&'a Path> {
    let volume = config.volume(volume_of_snapshot(name).unwrap_or(name))?;
    Some(&config.pool_of(volume)?.dir)
}

/// Makes an empty volume, which is pending.
pub fn create(pool: &Arc<Pool>, volume: &config::Volume, bytes: u64, uuid: Uuid) -> Result<Placed, PoolError> {
    let (mut draft, _) = Draft::new(pool, bytes, volume.is_reserved())?;
    draft.describe(&Record::new(uuid, volume.block_size), Some(Pending::Added))?;
    draft.place(&volume.name)
}

/// Gives a reserved volume the blocks that it lacks, up to `bytes`.
pub fn reserve_blocks(path: &Path, bytes: u64) -> Result<(), PoolError> {
    File::options()
        .write(true)
        .open(path)
        .and_then(|file| reserve(&file, bytes))
        .map_err(failed("reserve space for", path))
}

/// Measures a locked file, as the disk that its record and its settings describe.
pub fn prepare(
    locked: LockedDisk,
    options: &OpenOptions,
    physical_block_size: Option<u32>,
    is_reserved: bool,
) -> Result<OpenedDisk, Refusal> {
    let mut disk = locked.prepare(options)?;
    if let Some(physical) = physical_block_size {
        disk.traits.geometry.physical_block_size = physical.max(options.block_size);
    }
    // A hole would give its blocks back.
    disk.traits.can_discard &= !is_reserved;
    Ok(disk)
}

/// `notes` is told if they cannot be read. No host may then use the volume.
pub fn load_reservations(dir: &Path, name: &str, uuid: Uuid, notes: &mut Vec<String>) -> Reservations {
    ReservationFiles::in_pool(&config::folder_in_pool(dir, name)).load_or_lose(uuid, notes)
}

impl PooledOpening<'_> {
    fn last_served(&self) -> Option<&PooledDisk> {
        self.remembered.get(&self.volume.name)
    }

    /// A volume that it makes gets `new_uuid`.
    pub fn open(&self, new_uuid: Uuid) -> Result<OpenedImage, Refusal> {
        let (pool, mut image, created) = self.find_or_create(new_uuid)?;
        let volume = self.volume;
        let uuid = image.record.uuid;
        if let Some(moved) = self.remembered.moved_from_pool(&pool.dir, uuid, image.record.moves) {
            return Err(Refusal::Unavailable(moved.refusal(volume)));
        }
        self.pools.check_is_latest(&volume.name, uuid, image.record.moves, Some(&pool.dir))?;
        let options = OpenOptions {
            path: image.disk_path(),
            block_size: if volume.sets_block_size { volume.block_size } else { image.record.block_size },
            read_only: volume.read_only,
            bytes: volume.bytes(),
            create: false,
        };
        let is_new = created.is_some() || self.is_offered;
        let locked = if is_new { LockedDisk::open_own(&options) } else { LockedDisk::open(&options) }?;
        let least_bytes = match &image.record.snapshot {
            Some(snapshot) => snapshot.bytes,
            None => self.last_served().filter(|it| it.uuid == uuid).map_or(0, |it| it.bytes),
        };
        check_length(self.config, volume, locked.bytes, least_bytes, options.block_size)
            .map_err(Refusal::Unavailable)?;

        let mut notes = Vec::new();
        if volume.is_reserved()
            && !volume.read_only
            && let Err(error) = reserve_blocks(&options.path, locked.bytes.max(volume.bytes().unwrap_or(0)))
        {
            notes.push(format!("it is served, but not all of it is reserved: {error}"));
        }
        if image.record.block_size != options.block_size {
            image.record.block_size = options.block_size;
            image.save_record()?;
        }
        let mut disk = prepare(locked, &options, image.record.physical_block_size, volume.is_reserved())?;
        disk.notes.append(&mut notes);
        Ok(OpenedImage { disk, uuid, dir: pool.dir.clone(), moves: image.record.moves, created })
    }

    /// What hosts are to be told of a volume that cannot be opened. The pool need not be ours for that.
    pub fn appearance(&self) -> Option<(Uuid, Geometry)> {
        let in_pool = |pool: &config::Pool| {
            let image = Image::read(&pool.dir, &self.volume.name).ok()?.filter(|image| image.pending.is_none())?;
            Some((image.record.uuid, Geometry::new(image.disk_metadata().ok()?.len(), image.record.block_size)))
        };
        let mut pools = self.config.pools.iter().filter(|pool| self.volume.pool().is_none_or(|it| it == pool.name));
        let last_served = self.last_served().map(|it| (it.uuid, it.geometry()));
        match pools.find_map(in_pool) {
            // Its file may have been cut short.
            Some(found) => last_served.filter(|last| last.0 == found.0).or(Some(found)),
            None => last_served,
        }
    }

    fn find_or_create(&self, new_uuid: Uuid) -> Result<(Arc<Pool>, Image, Option<Placed>), Refusal> {
        let name = &self.volume.name;
        let Some(settings) = self.config.pool_of(self.volume) else {
            let (pool, image) = self.pools.find(name, likeliest_dir(self.config, name))?.ok_or(Refusal::NoSnapshot)?;
            return Ok((pool, image, None));
        };
        let pool = self
            .pools
            .get(&settings.dir)
            .map_err(|why| Refusal::Unavailable(format!("pool {} is offline: {why}", settings.name)))?;
        let created = match Image::read(&pool.dir, name)? {
            Some(image) if image.pending.is_none() || self.is_offered => return Ok((pool, image, None)),
            Some(_) => return Err(Refusal::Unavailable("a job is still making it, or one that was cut short has left it in doubt; see `tiderace job list`, and that its pool in the config is the right one".into())),
            None => create(&pool, self.volume, self.bytes_to_create(settings).map_err(Refusal::Unavailable)?, new_uuid)?,
        };
        let image = Image::read(&pool.dir, name)?.ok_or_else(|| Refusal::Unavailable("it has been deleted".into()))?;
        Ok((pool, image, Some(created)))
    }

    /// For a volume that is not in its pool. An empty one must never stand in for data that is elsewhere.
    pub fn bytes_to_create(&self, pool: &config::Pool) -> Result<u64, String> {
        let name = &self.volume.name;
        if let Some((other, _)) = self.pools.find(name, None).map_err(|error| error.to_string())? {
            let other = self.config.pools.iter().find(|it| it.dir == other.dir).map_or("another", |it| &it.name);
            return Err(format!(
                "it is in pool {other}, and not in {}; set pool = \"{other}\", and use `tiderace volume move` to move it",
                pool.name
            ));
        }
        if let Some(last) = self.last_served() {
            return Err(format!(
                "it is missing from {}, and its {} were last served from {}; put its folder back, or remove the \
                 volume and add it again to start afresh",
                printable_path(&pool.dir),
                format_size(last.bytes),
                printable_path(last.dir())
            ));
        }
        let bytes = self.volume.bytes();
        bytes.ok_or_else(|| {
            format!("pool {} has no such volume; leave it out, or give it a size to create an empty one", pool.name)
        })
    }
}
