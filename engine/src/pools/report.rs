//! What the pools hold, for the lists and the status.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tiderace_bdev::backends::file::{Space, allocated_bytes};
use tiderace_config::{self as config, Config, DISK_FILE, volume_of_snapshot};

use super::record::PENDING_FILE;
use super::{Image, Pool, PoolError, Pools};
use crate::status::{self, Status};

/// A status must not wait long for a disk.
const MEASURED_WITHIN: Duration = Duration::from_secs(1);
const LISTED_WITHIN: Duration = Duration::from_secs(8);

struct Sizes {
    bytes: u64,
    allocated_bytes: u64,
}

struct Measured {
    shares_blocks: bool,
    space: Space,
    /// By name, in lower case.
    images: BTreeMap<String, Sizes>,
}

/// The pools at one moment.
pub struct Usage {
    config: Arc<Config>,
    by_dir: BTreeMap<PathBuf, Result<Measured, String>>,
}

fn measure(pool: &Pool) -> Result<Measured, PoolError> {
    let sizes = |name: String| {
        let folder = pool.dir.join(&name);
        let found =
            fs::symlink_metadata(folder.join(DISK_FILE)).ok().filter(|_| !folder.join(PENDING_FILE).exists())?;
        Some((name, Sizes { bytes: found.len(), allocated_bytes: allocated_bytes(&found) }))
    };
    let images = pool.list()?.into_iter().filter_map(sizes).collect();
    Ok(Measured { shares_blocks: pool.shares_blocks, space: pool.space()?, images })
}

/// `None` if it is a volume.
pub fn describe_snapshot(image: &Image, pool: &str) -> Option<status::Snapshot> {
    let snapshot = image.record.snapshot.as_ref()?;
    // Its folder may have been renamed by hand.
    let folder_name = image.folder.file_name()?.to_str()?;
    let name = if snapshot.name.eq_ignore_ascii_case(folder_name) { &snapshot.name } else { folder_name };
    let file = image.disk_metadata();
    Some(status::Snapshot {
        name: name.to_owned(),
        volume: volume_of_snapshot(name).ok()?.to_owned(),
        pool: pool.to_owned(),
        path: image.disk_path().to_string_lossy().into_owned(),
        bytes: snapshot.bytes,
        allocated_bytes: file.as_ref().map_or(0, allocated_bytes),
        block_size: image.record.block_size,
        uuid: image.record.uuid,
        created: image.record.created.clone(),
        shares_blocks: snapshot.shares_blocks,
        reason: (!file.as_ref().is_ok_and(|it| it.len() >= snapshot.bytes))
            .then_some("its file is missing or cut short"),
    })
}

impl Pools {
    /// `None` if there is no pool.
    pub fn usage(&self) -> Option<Usage> {
        let config = self.config().filter(|config| !config.pools.is_empty())?;
        let answers = self.ask_each(MEASURED_WITHIN, |pool| measure(pool).map_err(|error| error.to_string()));
        Some(Usage { config, by_dir: answers.into_iter().map(|(dir, answer)| (dir, answer.flatten())).collect() })
    }

    /// From the folders that are open.
    pub fn snapshots(&self, volume: Option<&str>) -> Vec<status::Snapshot> {
        let Some(config) = self.config() else { return Vec::new() };
        let prefix = volume.map(|volume| format!("{}@", volume.to_ascii_lowercase())).unwrap_or_default();
        let answers = self.ask_each(LISTED_WITHIN, move |pool| {
            let Some(settings) = config.pools.iter().find(|it| it.dir == pool.dir) else { return Vec::new() };
            let names =
                pool.list().unwrap_or_default().into_iter().filter(|it| it.contains('@') && it.starts_with(&prefix));
            names.filter_map(|name| describe_snapshot(&pool.image(&name).ok()??, &settings.name)).collect()
        });
        answers.into_values().flatten().flatten().collect()
    }
}

impl Usage {
    pub fn pools(&self) -> Vec<status::StoragePool> {
        self.config.pools.iter().map(|pool| self.describe(pool)).collect()
    }

    fn measured(&self, pool: &config::Pool) -> Result<&Measured, &str> {
        self.by_dir.get(&pool.dir).ok_or("it has been removed")?.as_ref().map_err(String::as_str)
    }

    fn describe(&self, pool: &config::Pool) -> status::StoragePool {
        let measured = self.measured(pool);
        let mut described = status::StoragePool {
            name: pool.name.clone(),
            dir: pool.dir.to_string_lossy().into_owned(),
            state: if measured.is_ok() { "online" } else { "offline" },
            reason: measured.err().map(str::to_owned),
            ..status::StoragePool::default()
        };
        let Ok(Measured { shares_blocks, space, images }) = measured else { return described };
        let configured = self.config.volumes.iter().filter(|volume| volume.pool() == Some(&pool.name));
        let configured: HashSet<String> = configured.map(|volume| volume.name.to_ascii_lowercase()).collect();
        for (name, sizes) in images {
            described.allocated_bytes += sizes.allocated_bytes;
            if name.contains('@') {
                described.snapshots += 1;
                continue;
            }
            described.volumes += 1;
            described.promised_bytes = described.promised_bytes.saturating_add(sizes.bytes);
            if !configured.contains(name) {
                described.unserved.push(name.clone());
            }
        }
        // Blocks that files share have been counted for each of them.
        described.allocated_bytes = described.allocated_bytes.min(space.total_bytes.saturating_sub(space.free_bytes));
        status::StoragePool {
            shares_blocks: Some(*shares_blocks),
            total_bytes: space.total_bytes,
            free_bytes: space.free_bytes,
            ..described
        }
    }

    /// Adds what the control core does not know.
    pub fn complete(&self, status: &mut Status) {
        status.pools = self.pools();
        for volume in status.volumes.iter_mut().filter(|it| it.pool.is_some() || it.name.contains('@')) {
            let name = volume.name.to_ascii_lowercase();
            let pools = self.config.pools.iter().filter(|pool| volume.pool.as_ref().is_none_or(|it| *it == pool.name));
            let found = pools.into_iter().find_map(|pool| Some((pool, self.measured(pool).ok()?.images.get(&name)?)));
            if let Some((pool, sizes)) = found {
                volume.pool = Some(pool.name.clone());
                volume.path = Some(pool.dir.join(&name).join(DISK_FILE).to_string_lossy().into_owned());
                volume.allocated_bytes = Some(sizes.allocated_bytes);
            }
        }
    }
}
