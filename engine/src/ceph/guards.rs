//! Keeps Tiderace off an image that it could not serve safely, and other programs off one that it serves.

use tiderace_ceph::{Image, Locker, Watcher};
use tiderace_config as config;
use tiderace_group::{Rados, Record, finish, load};

use super::images::has_gone;
use super::{CephError, Found, cannot};

impl Found {
    /// Looks for what would keep any gateway from serving it.
    pub fn check_can_serve(&self, volume: &config::Volume) -> Result<(), CephError> {
        let name = &volume.rbd().ok_or_else(has_gone)?.image;
        let failed = || cannot(format!("read the settings of image {name}"));
        if let Some(option) = self.image.unsafe_setting().map_err(failed())? {
            return Err(CephError::Refused(format!(
                "image {name} or its pool sets {option}, under which hosts could hang, lose writes or read old data; \
                 undo that with `rbd config image remove` or `rbd config pool remove`"
            )));
        }
        if self.image.has_journal().map_err(failed())? {
            return Err(CephError::Refused(format!(
                "image {name} has the feature journaling, with which it cannot be served; mirror it by snapshots, and \
                 run `rbd feature disable` for that"
            )));
        }
        if self.image.has_dirty_cache().map_err(failed())? {
            return Err(CephError::Refused(format!(
                "image {name} may lack writes that are in another client's persistent cache; stop that client, or if it \
                 has crashed, run `rbd persistent-cache flush` on its machine"
            )));
        }
        if !volume.read_only {
            return self.check_is_unused(name);
        }
        if volume.bytes() > Some(self.record.bytes) {
            return Err(CephError::Refused(format!(
                "image {name} is smaller than its size, and a read-only volume does not grow; leave out size"
            )));
        }
        Ok(())
    }

    /// Refuses an image that a program other than tiderace is writing, as a virtual machine would be.
    fn check_is_unused(&self, name: &str) -> Result<(), CephError> {
        let Self { image, client, record, .. } = self;
        let look = || Ok((image.watchers()?, image.lockers()?, image.has_lock()?, image.snapshots()?));
        let (mut others, lockers, has_lock, snapshots) = look().map_err(cannot(format!("ask who has image {name}")))?;
        let is_holder = |record: &Record, watcher: &Watcher| {
            record.holder.as_ref().is_some_and(|it| it.client_id == watcher.client_id)
        };
        others.retain(|it| it.client_id != client.cluster.client_id() && !is_holder(record, it));
        others.retain(|watcher| !has_lock || lockers.iter().any(|locker| locker.is(watcher)));
        // Those that serve its snapshots watch it too.
        for snapshot in &snapshots {
            if !others.is_empty()
                && let Some(stored) = finish(load::<Record>(&**client, &self.object_of(snapshot)?))?
            {
                others.retain(|watcher| !is_holder(&stored.value, watcher));
            }
        }
        match others.first() {
            Some(Watcher { address, .. }) => Err(CephError::InUse(format!(
                "another client of Ceph, at {address}, is using image {name}; stop that, or set read_only = true"
            ))),
            None => Ok(()),
        }
    }

    /// Call before anything that takes the image's lock. librbd would break a dead client's lock itself, and shorten
    /// its blocklisting to an hour.
    pub(super) fn break_dead_locks(&self) -> Result<(), CephError> {
        let Self { image, client, .. } = self;
        let failed = || cannot("ask who has its image's lock");
        let lockers = || image.look_again(None).and_then(|fresh| fresh.lockers()).map_err(failed());
        if !image.has_lock().map_err(failed())? {
            return Ok(());
        }
        for locker in lockers()? {
            // One that closes the image gives the lock up before its watch.
            let is_dead = |locker: &Locker| {
                let is_watching = image.watchers().map_err(failed())?.iter().any(|watcher| locker.is(watcher));
                Ok::<_, CephError>(!is_watching && lockers()?.contains(locker))
            };
            if client.has_blocklisted(&locker.address) || is_dead(&locker)? {
                finish(client.blocklist(&locker.address))?;
                finish(client.catch_up())?;
                image.break_lock(&locker).map_err(cannot("break its last holder's lock"))?;
            }
        }
        Ok(())
    }

    /// For a job that changes the image or its snapshots.
    pub fn open_for_job(&self) -> Result<Image, CephError> {
        self.break_dead_locks()?;
        self.image.open_again(None).map_err(cannot("open its image"))
    }
}
