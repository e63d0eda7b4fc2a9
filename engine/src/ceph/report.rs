//! What the pools in Ceph hold, for the lists and the status. It is as last heard, so nothing here waits.

use std::collections::HashSet;

use tiderace_config::{CephPool, Config};

use super::error::FULL;
use super::{Ceph, CephError};
use crate::status::{Status, StoragePool};

/// Other programs may have thousands of images in the pool.
const LISTED_UNSERVED: usize = 32;

impl Ceph {
    pub fn pools(&self) -> Vec<StoragePool> {
        let Some(config) = self.config() else { return Vec::new() };
        config.ceph_pools.iter().map(|pool| self.describe(&config, pool)).collect()
    }

    fn describe(&self, config: &Config, pool: &CephPool) -> StoragePool {
        let mut described = StoragePool {
            name: pool.name.clone(),
            dir: pool.access.as_dir().to_string_lossy().into_owned(),
            rbd: Some(pool.access.spec()),
            state: "offline",
            ..StoragePool::default()
        };
        let link = match self.client(config, &pool.name).and_then(|_| self.link(config, &pool.name)) {
            Ok(link) => link,
            Err(CephError::Offline { why, .. }) => return StoragePool { reason: Some(why), ..described },
            Err(error) => return StoragePool { reason: Some(error.to_string()), ..described },
        };
        let in_pool = config.volumes.iter().filter_map(|volume| volume.rbd()).filter(|rbd| rbd.pool == pool.name);
        let served: HashSet<&String> = in_pool.map(|rbd| &rbd.image).collect();
        link.with_figures(|figures| {
            figures.sizes.retain(|image, _| served.contains(image));
            described.promised_bytes = figures.sizes.values().fold(0, |sum, (bytes, _)| sum.saturating_add(*bytes));
            described.snapshots = figures.sizes.values().map(|(_, snapshots)| snapshots).sum();
            let unserved = figures.images.iter().filter(|image| !served.contains(image));
            StoragePool {
                state: "online",
                reason: figures.is_full.then(|| FULL.into()),
                shares_blocks: Some(true),
                total_bytes: figures.stored_bytes.saturating_add(figures.free_bytes),
                free_bytes: if figures.is_full { 0 } else { figures.free_bytes },
                allocated_bytes: figures.stored_bytes,
                volumes: served.len(),
                unserved: unserved.take(LISTED_UNSERVED).cloned().collect(),
                ..described
            }
        })
    }

    /// Adds what the control core does not know.
    pub fn complete(&self, status: &mut Status) {
        let pools = self.pools();
        for volume in status.volumes.iter_mut().filter(|it| it.counters.stuck && it.waits_for.is_none()) {
            let Some(pool) = pools.iter().find(|pool| Some(&pool.name) == volume.pool.as_ref()) else { continue };
            let is_full = pool.reason.as_deref() == Some(FULL);
            volume.waits_for = Some(if is_full { "room in its Ceph pool" } else { "its Ceph cluster to answer" });
        }
        status.pools.extend(pools);
    }
}
