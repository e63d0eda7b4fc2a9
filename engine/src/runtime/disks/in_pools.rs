//! What is done differently for the served disks that lie in pools.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use tiderace_bdev::{Identity, Volume};
use tiderace_config::Config;

use super::pooled::{PooledOpening, load_reservations};
use super::{Home, KernelDisks, Known, check_presence};
use crate::control::Reopened;
use crate::lock;
use crate::pools::Placed;
use crate::state::PooledDisks;

impl KernelDisks {
    /// A snapshot that is served from a pool which this config does not have.
    pub(crate) fn stranded_snapshot(&self, config: &Config) -> Option<String> {
        let is_stranded = |known: &&Known| {
            let has_no_pool = known.pool_dir.as_ref().is_some_and(|dir| config.pools.iter().all(|it| it.dir != *dir));
            has_no_pool && known.settings.path().is_none() && config.volume(&known.settings.name).is_some()
        };
        lock(&self.served).known.values().find(is_stranded).map(|known| known.settings.name.clone())
    }

    /// A pool that has been opened since the last change may show that a move was undone.
    pub(super) fn remembered_of_pools(&self) -> Arc<PooledDisks> {
        let mut state = self.state();
        state.release_moved(|dir, name| self.pools.lacks(dir, name));
        state.pooled()
    }

    pub(super) fn reopen_in_pool(&self, index: u16, known: &Known, config: &Config) -> Result<Reopened, String> {
        let volume = &known.settings;
        let remembered = &self.remembered_of_pools();
        let opening = PooledOpening { config, volume, pools: &self.pools, remembered, is_offered: false };
        let mut image = opening.open(known.uuid).map_err(|refusal| refusal.to_string())?;
        Placed::confirm(image.created.iter()).map_err(|error| error.to_string())?;
        image.created.iter().for_each(Placed::keep);
        if image.uuid != known.uuid {
            lock(&self.replaced).insert(known.uuid);
            return Err("its pool has a disk of another identity, which is about to take its place".into());
        }
        check_presence(known, &image.disk)?;
        let mut notes = std::mem::take(&mut image.disk.notes);
        let reservations = load_reservations(&image.dir, &volume.name, image.uuid, &mut notes);

        let (mut state, _) = self.state_if_unchanged(index, known)?;
        image.note_in(&mut state, &volume.name);
        self.has_unsaved.store(true, Ordering::Relaxed);
        let home = lock(&self.served).known.get_mut(&index).map(|it| it.opened_in_pool(&mut image.disk, &image.dir));
        drop(state);
        *lock(&known.home) = home.unwrap_or(Home::Closed);
        self.save_noted();
        for note in notes {
            tracing::warn!("volume {}: {note}", volume.name);
        }
        let identity = Identity(known.uuid.into_bytes());
        let volume = Volume::disk(identity, image.disk.handle, image.disk.traits, config.runtime.cores.len());
        Ok(Reopened { volume, reservations: Some(Box::new(reservations.into())) })
    }
}
