//! The step at which a job's work enters the config: a volume that it has made, or the new file of one that it moves.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use tiderace_bdev::{OpenedDisk, Reservations, Volume};
use tiderace_config::{Config, Facts};
use uuid::Uuid;

use super::volumes::Prepared;
use crate::control::{Inventory, NextVolume};
use crate::pools::Placed;
use crate::runtime::disks::{Home, KernelDisks, Known};
use crate::runtime::error::CallError;
use crate::state::{PooledDisk, State};

const STORED_WITHIN: Duration = Duration::from_secs(2);
const LOCK_POLL: Duration = Duration::from_millis(1);

pub(crate) enum JobPart {
    /// The volume that the change adds, with the words for its plan.
    Made {
        placed: Arc<Placed>,
        fate: String,
    },
    Move(Switch),
}

/// Pauses the volume, and completes the copy with these reservations. It returns within seconds.
type Complete = Box<dyn FnOnce(Reservations) -> Result<Copied, CallError> + Send>;

pub(crate) struct Switch {
    pub name: String,
    /// Of the pool that it goes to.
    pub dir: PathBuf,
    pub complete: Complete,
}

/// A copy that is whole, durable and pending.
pub(crate) struct Copied {
    pub disk: NewDisk,
    /// What it is a copy of.
    pub original: Arc<Volume>,
    /// How often the volume has been moved, with this move.
    pub moves: u64,
}

pub(crate) enum NewDisk {
    File(Box<OpenedDisk>, Arc<Placed>),
    Image(Box<Volume>),
}

impl JobPart {
    pub(super) fn add_facts(&self, old: &Config, new: &Config, facts: &mut Facts) {
        match self {
            Self::Made { placed, fate } => {
                facts.new_files.extend(new.volume_index(&placed.name).map(|index| (index, fate.clone())));
            }
            Self::Move(Switch { name, .. }) => {
                let Some((old_index, new_index)) = old.volume_index(name).zip(new.volume_index(name)) else { return };
                facts.moved.insert(new_index, old_index);
                let pool = new.volumes[new_index].pool().unwrap_or_default();
                facts.new_files.insert(new_index, format!("is served from pool {pool} now"));
            }
        }
    }
}

pub(super) struct Arrival<'a> {
    pub disks: &'a KernelDisks,
    pub config: &'a Config,
    pub inventory: &'a Inventory,
}

impl Arrival<'_> {
    /// The volume is paused from the end of the copy until its job has seen this through. So whichever of the two files a
    /// start after a crash finds in the config, it has every acknowledged write.
    pub fn switch(
        &self,
        Switch { name, dir, complete }: Switch,
        prepared: &mut Prepared,
        state: &mut State,
        save: impl FnOnce(&mut State) -> Result<(), CallError>,
    ) -> Result<(), CallError> {
        let has_changed =
            || CallError::refused(format!("volume {name} or its pool was changed meanwhile; move it again"));
        let index = self.config.volume_index(&name).ok_or_else(has_changed)?;
        let settings = &self.config.volumes[index];
        let slot = prepared.volumes[index].0;
        let (_, served) = self.inventory.volumes.iter().find(|(its, _)| *its == slot).ok_or_else(has_changed)?;
        let uuid = Uuid::from_bytes(served.info.identity.0);
        let shared_home = self.disks.home_of(uuid).ok_or_else(has_changed)?;
        if self.config.dir_of(settings).as_ref() != Some(&dir) {
            return Err(has_changed());
        }

        let is_saving = || {
            CallError::refused(format!(
                "a reservation of volume {name} is being stored; check its disk, and move it again"
            ))
        };
        let mut home = lock_within(&shared_home, STORED_WITHIN).ok_or_else(is_saving)?;
        let reservations = self.disks.with_reservation_files(&home, |files| files.load(served.info.identity));
        let Copied { disk, original, moves } = complete(reservations.map_err(CallError::refused)?)?;
        if !original.shares_data_with(served) || original.info.geometry != served.info.geometry {
            return Err(has_changed());
        }
        state.note_arrival(&name, PooledDisk::new(uuid, served.info.geometry, &dir), moves);
        save(state)?;

        let mut known = Known::new(settings, uuid);
        let copy = match disk {
            NewDisk::File(mut disk, placed) => {
                placed.keep();
                *home = known.opened_in_pool(&mut disk, &dir);
                Volume::disk(served.info.identity, disk.handle, disk.traits, 1)
            }
            NewDisk::Image(image) => {
                *home = Home::Ceph;
                *image
            }
        };
        known.home = shared_home.clone();
        prepared.known[index].1 = Some(known);
        prepared.volumes[index].1 = NextVolume::Moved(Arc::new(served.moved_to(copy)));
        Ok(())
    }
}

fn lock_within<T>(mutex: &Mutex<T>, within: Duration) -> Option<MutexGuard<'_, T>> {
    let deadline = Instant::now() + within;
    loop {
        match mutex.try_lock() {
            Err(_) if Instant::now() < deadline => std::thread::sleep(LOCK_POLL),
            outcome => return outcome.ok(),
        }
    }
}
