//! The pool commands for volumes in Ceph, which RBD carries out itself.

mod moves;
mod pauses;
mod restore;
mod snapshots;
mod volumes;

use std::sync::Arc;

use tiderace_config::{self as config, CephPool, Config, RbdImage, volume_of_snapshot};

pub(super) use self::pauses::Pauses;
use super::{Job, Jobs, Result};
use crate::ceph::{Ceph, Found};
use crate::runtime::error::CallError;

/// A volume of the config that is in Ceph.
pub(super) struct CephVolume {
    config: Arc<Config>,
    settings: config::Volume,
    rbd: RbdImage,
}

impl CephVolume {
    fn of(config: &Arc<Config>, settings: &config::Volume) -> Option<Self> {
        Some(Self { config: config.clone(), rbd: settings.rbd()?.clone(), settings: settings.clone() })
    }

    fn pool(&self) -> &CephPool {
        self.config.ceph_pool(&self.rbd.pool).expect("a config has the pools of its volumes")
    }
}

/// The part behind the `@`.
fn label_of(snapshot: &str) -> &str {
    snapshot.split_once('@').map_or(snapshot, |(_, label)| label)
}

fn wait_for_ceph(job: &Job) {
    job.set_waits_for(Some("Ceph to answer"));
}

impl Jobs {
    fn ceph(&self) -> &Ceph {
        &self.pools().ceph
    }

    /// The volume that this is, or is a snapshot of, if that is in Ceph.
    pub(super) fn in_ceph(&self, name: &str) -> Option<CephVolume> {
        let config = self.config();
        CephVolume::of(&config, config.volume(volume_of_snapshot(name).unwrap_or(name))?)
    }

    fn image_of(&self, volume: &CephVolume) -> Result<Found> {
        Ok(self.ceph().find_volume(&volume.config, &volume.settings)?)
    }

    /// The same, for what would wait for as long as its pool is full.
    fn image_with_room(&self, volume: &CephVolume) -> Result<Found> {
        self.ceph().client_with_room(&volume.config, &volume.rbd.pool)?;
        self.image_of(volume)
    }

    fn snapshot_in_ceph(&self, volume: &CephVolume, name: &str) -> Result<Found> {
        self.image_of(volume)?.into_snapshot(label_of(name), None)?.ok_or_else(|| CallError::no_such("snapshot", name))
    }
}
