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
pub(crate) struct Known {
    pub settings: config::Volume,
    pub uuid: Uuid,
    /// Its file has never been seen, so the state folder does not have its uuid yet.
    pub is_awaited: bool,
    /// From when it was last open.
    pub presence: Option<Presence>,
}

struct Served {
    config: Arc<Config>,
    /// By slot.
    known: BTreeMap<u16, Known>,
}

/// The lock of what is served is never held while a disk is asked anything.
#[derive(Clone)]
pub struct KernelDisks {
    /// Whether the cores have rings for polled disks, which only the start makes.
    pub(crate) polls: bool,
    state: Arc<Mutex<State>>,
    reservations: Arc<Mutex<ReservationFiles>>,
    served: Arc<Mutex<Served>>,
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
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
    pub(super) fn new(config: &Config, state: State, known: Vec<Known>, polls: bool) -> Self {
        Self {
            polls,
            reservations: Arc::new(Mutex::new(state.reservation_files())),
            state: Arc::new(Mutex::new(state)),
            served: Arc::new(Mutex::new(Served { config: config.clone().into(), known: (0..).zip(known).collect() })),
        }
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// `volumes` has the slot of each of the config's, and what is known of it if it is new.
    pub(crate) fn revise(&self, config: Arc<Config>, volumes: Vec<(u16, Option<Known>)>) {
        let mut served = lock(&self.served);
        let mut old = std::mem::take(&mut served.known);
        for ((slot, new), settings) in volumes.into_iter().zip(&config.volumes) {
            served
                .known
                .extend(new.or_else(|| old.remove(&slot)).map(|it| (slot, Known { settings: settings.clone(), ..it })));
        }
        served.config = config;
    }

    /// Lets the next process have the state folder, even if a stuck disk keeps this one's descriptors open.
    pub(super) fn give_up_state(&self) {
        if let (Ok(state), Ok(reservations)) = (self.state.try_lock(), self.reservations.try_lock()) {
            state.unlock();
            // No worker may write to the folder after this.
            std::mem::forget((state, reservations));
        }
    }

    fn check_identity(&self, known: &Known, found: Found) -> Result<(), String> {
        let (mut state, mut volume) = (self.state(), known.settings.clone());
        let config = lock(&self.served).config.clone();
        if known.is_awaited && state.remembered(&volume, found.clone()).is_none() {
            volume.uuid = Some(known.uuid);
        }
        match state.identify(&config, &volume, found) {
            state::Identity::Serve(same) if same == known.uuid => state.save().map_err(|error| error.to_string()),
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
        let served = lock(&self.served);
        for &volume in volumes {
            if let Some(presence) = served.known.get(&volume).and_then(|known| known.presence.as_ref()) {
                by_device.entry(presence.clone()).or_default().push(volume);
            }
        }
        drop(served);
        by_device.into_iter().filter(|(presence, _)| presence.is_gone()).flat_map(|(_, volumes)| volumes).collect()
    }

    fn save_reservations(&self, volume: Identity, reservations: &Reservations) -> Result<(), String> {
        lock(&self.reservations).save(volume, reservations).map_err(|error| error.to_string())
    }

    fn reopen(&self, index: u16) -> Result<Volume, String> {
        let known = lock(&self.served).known.get(&index).ok_or("it has been removed")?.clone();
        let options = open_options(&known.settings, false).ok_or("it has no disk")?;
        // Looking first keeps us from locking a stranger's disk every second.
        self.check_identity(&known, Origin::of(&options.path).map_or(Found::Missing, found))?;
        let mut disk = tiderace_bdev::open(&options).map_err(|error: OpenError| error.to_string())?;
        if known.presence.is_some() && disk.presence.as_ref().is_none_or(Presence::is_gone) {
            return Err("its file system is still mounted from the disk that has gone; mount it afresh".into());
        }
        self.check_identity(&known, found(disk.origin))?;
        let mut served = lock(&self.served);
        served.known.entry(index).and_modify(|it| (it.presence, it.is_awaited) = (disk.presence, false));
        disk.traits.pollable &= self.polls;
        Ok(Volume::disk(Identity(known.uuid.into_bytes()), disk.handle, disk.traits, served.config.runtime.cores.len()))
    }
}
