//! What hosts last saw of the volumes in pools, for when a pool is not there to say.
//!
//! Any change to the types here needs a new version, and a reader for the old one.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use serde::{Deserialize, Serialize};
use tiderace_bdev::Geometry;
use tiderace_config::Config;
use uuid::Uuid;

use super::format::{self, StoredPath};
use super::{StateError, folder};

pub(super) const POOLED_FILE: &str = "pools.json";
const VERSION: u64 = 1;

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

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct PooledDisks {
    version: u64,
    /// By name, in lower case. Only those of the config are kept.
    volumes: BTreeMap<String, PooledDisk>,
}

impl Default for PooledDisks {
    fn default() -> Self {
        Self { version: VERSION, volumes: BTreeMap::new() }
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
        let disks: Self = serde_json::from_slice(&bytes).map_err(|error| damaged(error.to_string()))?;
        match disks.volumes.values().find(|disk| !format::BLOCK_SIZES.contains(&disk.block_size)) {
            Some(disk) => Err(damaged(format!("disk {} has no valid block size", disk.uuid))),
            None => Ok(disks),
        }
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        format::to_json(self)
    }

    pub fn get(&self, name: &str) -> Option<&PooledDisk> {
        self.volumes.get(&name.to_ascii_lowercase())
    }

    pub fn has_served_from(&self, dir: &Path) -> bool {
        self.volumes.values().any(|disk| disk.dir() == dir)
    }

    pub(super) fn insert(&mut self, name: &str, disk: PooledDisk) {
        self.volumes.insert(name.to_ascii_lowercase(), disk);
    }

    pub(super) fn release_absent(&mut self, config: &Config) {
        let pooled = config.volumes.iter().filter(|volume| volume.is_pooled());
        let names: HashSet<String> = pooled.map(|volume| volume.name.to_ascii_lowercase()).collect();
        self.volumes.retain(|name, _| names.contains(name));
    }
}
