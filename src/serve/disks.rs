//! Finds out that a disk has gone, and opens it again when it is back.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tiderace_bdev::{Identity, OpenError, OpenOptions, Origin, Presence, Reservations, Volume};
use uuid::Uuid;

use crate::config::{self, Backing, Config};
use crate::control::DiskFinder;
use crate::state::{self, Found, ReservationFiles, State};

/// What is known of one volume's disk.
#[derive(Clone)]
pub(super) struct Known {
    pub uuid: Uuid,
    /// From when it was last open.
    pub presence: Option<Presence>,
}

/// Only the lock of the reservations is held while a disk is asked anything.
#[derive(Clone)]
pub struct KernelDisks {
    config: Arc<Config>,
    state: Arc<Mutex<State>>,
    reservations: Arc<Mutex<ReservationFiles>>,
    known: Arc<Mutex<Vec<Known>>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn found(origin: Origin) -> Found {
    match origin {
        Origin::File { canonical_path, created } => Found::File { canonical_path, created },
        Origin::Device { canonical_path, wwid } => Found::Device { canonical_path, wwid },
    }
}

pub(super) fn open_options(volume: &config::Volume, create: bool) -> Option<OpenOptions> {
    let Backing::File { path, bytes } = volume.backing.clone() else { return None };
    Some(OpenOptions { path, block_size: volume.block_size, read_only: volume.read_only, bytes, create })
}

impl KernelDisks {
    pub(super) fn new(config: &Config, state: State, known: Vec<Known>) -> Self {
        Self {
            config: Arc::new(config.clone()),
            reservations: Arc::new(Mutex::new(state.reservation_files())),
            state: Arc::new(Mutex::new(state)),
            known: Arc::new(Mutex::new(known)),
        }
    }

    /// Lets the next process have the state folder, even if a stuck disk keeps this one's descriptors open.
    pub(super) fn give_up_state(&self) {
        if let (Ok(state), Ok(reservations)) = (self.state.try_lock(), self.reservations.try_lock()) {
            state.unlock();
            // No worker may write to the folder after this.
            std::mem::forget((state, reservations));
        }
    }

    fn check_identity(&self, volume: &config::Volume, found: Found, uuid: Uuid) -> Result<(), String> {
        match lock(&self.state).identify(&self.config, volume, found) {
            state::Identity::Serve(same) if same == uuid => Ok(()),
            state::Identity::Serve(_) => {
                Err("another disk is in its place; put the right one back, or restart to serve this one".into())
            }
            state::Identity::Offline { reason, .. } => Err(reason),
        }
    }
}

impl DiskFinder for KernelDisks {
    fn gone(&self, volumes: &[u16]) -> Vec<u16> {
        // Many files share one device.
        let mut by_device: BTreeMap<Presence, Vec<u16>> = BTreeMap::new();
        let known = lock(&self.known);
        for &volume in volumes {
            if let Some(presence) = &known[usize::from(volume)].presence {
                by_device.entry(presence.clone()).or_default().push(volume);
            }
        }
        drop(known);
        by_device.into_iter().filter(|(presence, _)| presence.is_gone()).flat_map(|(_, volumes)| volumes).collect()
    }

    fn save_reservations(&self, volume: Identity, reservations: &Reservations) -> Result<(), String> {
        lock(&self.reservations).save(volume, reservations).map_err(|error| error.to_string())
    }

    fn reopen(&self, index: u16) -> Result<Volume, String> {
        let (volume, Known { uuid, presence }) =
            (&self.config.volumes[usize::from(index)], lock(&self.known)[usize::from(index)].clone());
        let options = open_options(volume, false).ok_or("it has no disk")?;
        // Looking first keeps us from locking a stranger's disk every second.
        self.check_identity(volume, Origin::of(&options.path).map_or(Found::Missing, found), uuid)?;
        let disk = tiderace_bdev::open(&options).map_err(|error: OpenError| error.to_string())?;
        if presence.is_some() && disk.presence.as_ref().is_none_or(Presence::is_gone) {
            return Err("its file system is still mounted from the disk that has gone; mount it afresh".into());
        }
        self.check_identity(volume, found(disk.origin), uuid)?;
        lock(&self.known)[usize::from(index)].presence = disk.presence;
        Ok(Volume::disk(Identity(uuid.into_bytes()), disk.handle, disk.traits, self.config.runtime.cores.len()))
    }
}
