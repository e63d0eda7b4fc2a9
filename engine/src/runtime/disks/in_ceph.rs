//! Opens a volume or snapshot in Ceph.

use std::collections::HashSet;
use std::sync::atomic::Ordering;

use tiderace_bdev::Volume;
use tiderace_config::{self as config, Config};
use tiderace_group::{Pending, Record};
use uuid::Uuid;

use super::{KernelDisks, Known};
use crate::ceph::{Ceph, CephError, Found, geometry_of, stored_reservations, unfinished_move};
use crate::control::{Reopened, ReservationSwap, Swapped};
use crate::lock;
use crate::state::{PooledDisk, PooledDisks, State};

pub struct CephOpening<'a> {
    pub config: &'a Config,
    pub volume: &'a config::Volume,
    pub ceph: &'a Ceph,
    pub remembered: &'a PooledDisks,
    /// A command is adding it here and now.
    pub is_asked_for: bool,
}

/// What a start or a change has found.
pub struct Image {
    pub record: Record,
    /// `None` if it is opened later. An error says why it cannot be served.
    pub volume: Option<Result<Volume, CephError>>,
}

/// For a volume in Ceph that hosts are about to be shown.
pub fn note_image(state: &mut State, config: &Config, volume: &config::Volume, record: &Record) {
    if let Some(dir) = config.dir_of(volume) {
        let disk = PooledDisk::new(record.uuid, geometry_of(record), &dir);
        state.note_arrival(&volume.name, disk, record.moves);
    }
}

impl CephOpening<'_> {
    fn find(&self) -> Result<Found, CephError> {
        let Self { config, volume, ceph, remembered, is_asked_for } = *self;
        let last_served = remembered.get(&volume.name);
        // An old config may have a volume that has been deleted since.
        let mut found = if config.group.is_none() || ceph.is_up_to_date() {
            ceph.find_or_create(config, volume, last_served, is_asked_for)?
        } else {
            ceph.find_volume(config, volume)?
        };
        let dir = config.dir_of(volume);
        // Otherwise the volume may have been served on from where it was.
        let has_arrived =
            last_served.is_some_and(|it| it.uuid == found.record.uuid && Some(it.dir()) == dir.as_deref());
        match found.record.pending {
            Some(Pending::Moved) if has_arrived => found.confirm_move()?,
            Some(Pending::Moved | Pending::Copying) => return Err(unfinished_move()),
            Some(Pending::Restore(_)) | None => {}
        }
        Ok(found)
    }

    /// In a group only its owner opens it, and a restore takes too long to be waited for here.
    pub fn open(&self) -> Result<Image, CephError> {
        let found = self.find()?;
        let record = found.record.clone();
        if self.config.group.is_some() || record.pending.is_some() {
            return Ok(Image { record, volume: found.check_can_serve(self.volume).err().map(Err) });
        }
        Ok(match self.ceph.serve(self.config, self.volume, found) {
            Ok((volume, record)) => Image { record, volume: Some(Ok(volume)) },
            Err(error) => Image { record, volume: Some(Err(error)) },
        })
    }
}

impl KernelDisks {
    pub(super) fn reopen_in_ceph(&self, index: u16, known: &Known, config: &Config) -> Result<Reopened, String> {
        let ceph = &self.pools.ceph;
        let opening = CephOpening {
            config,
            volume: &known.settings,
            ceph,
            remembered: &self.remembered_of_pools(),
            is_asked_for: false,
        };
        let check_identity = |record: &Record| {
            if record.uuid == known.uuid {
                return Ok(());
            }
            lock(&self.replaced).insert(known.uuid);
            Err("its pool has a disk of another identity, which is about to take its place".to_owned())
        };
        let found = opening.find().map_err(|error| error.to_string())?;
        check_identity(&found.record)?;
        let (volume, record) = ceph.serve(config, &known.settings, found).map_err(|error| error.to_string())?;
        check_identity(&record)?;
        note_image(&mut self.state_if_unchanged(index, known)?.0, config, &known.settings, &record);
        self.has_unsaved.store(true, Ordering::Relaxed);
        Ok(Reopened { volume, reservations: Some(stored_reservations(&record).into()) })
    }

    /// Those of these open volumes that are in Ceph, and have lost their hold there.
    pub(super) fn lost_in_ceph(&self, volumes: &[u16]) -> Vec<u16> {
        let served = lock(&self.served);
        let in_ceph =
            |&slot: &u16| served.known.get(&slot).filter(|it| it.settings.rbd().is_some()).map(|it| (slot, it.uuid));
        let open = Vec::from_iter(volumes.iter().filter_map(in_ceph));
        drop(served);
        let lost = self.pools.ceph.lost(&HashSet::from_iter(open.iter().map(|&(_, uuid)| uuid)));
        open.into_iter().filter(|(_, uuid)| lost.contains(uuid)).map(|(slot, _)| slot).collect()
    }

    pub(super) fn swap_in_ceph(&self, swap: &ReservationSwap) -> Result<Swapped, String> {
        let uuid = Uuid::from_bytes(swap.identity.0);
        let served = lock(&self.served);
        let known = served.known.values().find(|known| known.uuid == uuid).ok_or("the volume has been removed")?;
        let (config, volume) = (served.config.clone(), known.settings.clone());
        drop(served);
        self.pools.ceph.swap_reservations(&config, &volume, swap).map_err(|error| error.to_string())
    }

    /// Has a change of the config put the volume's image in its place, if that is another disk by now.
    pub(crate) fn check_is_served_as(&self, volume: &str, uuid: Uuid) -> bool {
        let served = lock(&self.served);
        let Some(known) = served.known.values().find(|it| it.settings.name.eq_ignore_ascii_case(volume)) else {
            return false;
        };
        if known.uuid != uuid {
            lock(&self.replaced).insert(known.uuid);
        }
        known.uuid == uuid
    }
}
