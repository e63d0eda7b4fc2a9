//! What hosts last saw of the volumes in pools, for when a pool is not there to say.
//!
//! Any change to the types here needs a new version, and a reader for the old one.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::Path;

use serde::{Deserialize, Serialize};
use tiderace_bdev::Geometry;
use tiderace_config::text::printable_path;
use tiderace_config::{Config, Volume};
use uuid::Uuid;

use super::format::{self, StoredPath};
use super::{StateError, folder};

pub(super) const POOLED_FILE: &str = "pools.json";
const VERSION: u64 = 3;

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct PooledDisk {
    pub uuid: Uuid,
    pub block_size: u32,
    pub bytes: u64,
    /// Of its pool.
    dir: StoredPath,
}

impl PooledDisk {
    pub fn new(uuid: Uuid, geometry: Geometry, dir: &Path) -> Self {
        Self { uuid, block_size: geometry.block_size, bytes: geometry.bytes(), dir: StoredPath(dir.into()) }
    }

    pub fn geometry(&self) -> Geometry {
        Geometry::new(self.bytes, self.block_size)
    }

    pub fn dir(&self) -> &Path {
        &self.dir.0
    }
}

/// A volume that has been moved. What it has left behind holds old data.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct MovedDisk {
    /// In lower case.
    name: String,
    pub now: PooledDisk,
    /// As its record counts them.
    moves: u64,
    /// It once was a file or device.
    was_plain: bool,
}

impl MovedDisk {
    /// The cause and the fix, for a volume that names what it has left behind.
    pub fn refusal(&self, volume: &Volume) -> String {
        let dir = printable_path(self.now.dir());
        let other_use = match volume.plain_path() {
            Some(_) => format!("set uuid = \"{}\" to serve this one as a new disk", Uuid::new_v4()),
            None => "copy this disk.raw out of its pool to serve it as a new disk".into(),
        };
        format!(
            "it has been moved to {dir}, and its data is there; set its pool to the one that is there, or {other_use}"
        )
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct PooledDisks {
    version: u64,
    /// By name, in lower case. Only those of the config are kept.
    volumes: BTreeMap<String, PooledDisk>,
    /// By identity. They are kept whatever the config has, since that may be an old one. Version 1 had none.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    moved: BTreeMap<Uuid, MovedDisk>,
    /// Of the pools that volumes have been served from, also whatever the config has. Versions 1 and 2 had none.
    #[serde(default)]
    dirs: BTreeSet<StoredPath>,
}

impl Default for PooledDisks {
    fn default() -> Self {
        Self { version: VERSION, volumes: BTreeMap::new(), moved: BTreeMap::new(), dirs: BTreeSet::new() }
    }
}

impl PooledDisks {
    /// Those of a state folder, which another process may hold.
    pub fn read(dir: &Path) -> Result<Self, StateError> {
        let path = dir.join(POOLED_FILE);
        let Some(bytes) = folder::read(&path).map_err(folder::failed("read", &path))? else {
            return Ok(Self::default());
        };
        format::check_version(&bytes, &path, VERSION)?;
        let damaged = |cause: String| StateError::Damaged { path: path.clone(), cause };
        let mut disks: Self = serde_json::from_slice(&bytes).map_err(|error| damaged(error.to_string()))?;
        for disk in disks.volumes.values().chain(disks.moved.values().map(|moved| &moved.now)) {
            if !format::BLOCK_SIZES.contains(&disk.block_size) {
                return Err(damaged(format!("disk {} has no valid block size", disk.uuid)));
            }
            disks.dirs.insert(disk.dir.clone());
        }
        Ok(Self { version: VERSION, ..disks })
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        format::to_json(self)
    }

    pub fn get(&self, name: &str) -> Option<&PooledDisk> {
        self.volumes.get(&name.to_ascii_lowercase())
    }

    pub fn has_served_from(&self, dir: &Path) -> bool {
        self.dirs.contains(&StoredPath(dir.into()))
    }

    pub(super) fn forget_dir(&mut self, dir: &Path) {
        self.dirs.remove(&StoredPath(dir.into()));
    }

    /// The volume that was moved out of a file or device, if this file or device would pass for it.
    pub fn moved_from_file(&self, config: &Config, volume: &Volume) -> Option<&MovedDisk> {
        volume.plain_path()?;
        let passes_for = |moved: &MovedDisk| match volume.uuid {
            Some(uuid) => uuid == moved.now.uuid,
            // Hosts would find its file system under the same LUN, and mount it.
            None => !config.from_flags && moved.name.eq_ignore_ascii_case(&volume.name),
        };
        self.moved.values().find(|moved| moved.was_plain && passes_for(moved))
    }

    /// The volume with this identity, if it has left the pool at `dir`, where its record counts `moves`.
    pub fn moved_from_pool(&self, dir: &Path, uuid: Uuid, moves: u64) -> Option<&MovedDisk> {
        self.moved.get(&uuid).filter(|moved| moved.moves > moves && moved.now.dir() != dir)
    }

    /// The identities of the moved volumes that `is_gone` says this of, by their pool's folder and their name.
    pub(super) fn moved_and_gone(&self, is_gone: impl Fn(&Path, &str) -> bool) -> Vec<Uuid> {
        self.moved.iter().filter(|(_, moved)| is_gone(moved.now.dir(), &moved.name)).map(|(&uuid, _)| uuid).collect()
    }

    pub(super) fn forget_move(&mut self, uuid: Uuid) {
        self.moved.remove(&uuid);
    }

    pub(super) fn note_move(&mut self, name: &str, now: PooledDisk, moves: u64, was_plain: bool) {
        let was_plain = was_plain || self.moved.get(&now.uuid).is_some_and(|earlier| earlier.was_plain);
        self.moved.insert(now.uuid, MovedDisk { name: name.to_ascii_lowercase(), now, moves, was_plain });
    }

    pub(super) fn insert(&mut self, name: &str, disk: PooledDisk) {
        self.dirs.insert(disk.dir.clone());
        self.volumes.insert(name.to_ascii_lowercase(), disk);
    }

    pub(super) fn release_absent(&mut self, config: &Config) {
        let pooled = config.volumes.iter().filter(|volume| volume.is_pooled());
        let names: HashSet<String> = pooled.map(|volume| volume.name.to_ascii_lowercase()).collect();
        self.volumes.retain(|name, _| names.contains(name));
    }
}
