//! Finds out that a disk has gone or changed, and opens it again when it is back.

mod handover;
mod homes;
pub(super) mod in_ceph;
mod in_pools;
pub(super) mod opening;
pub(super) mod pooled;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tiderace_bdev::backends::Backend;
use tiderace_bdev::{Finding, Geometry, Identity, Kind, OpenedDisk, Origin, Presence, Tripwire, Volume, VolumeSpec};
use tiderace_config::{self as config, Config};
use uuid::Uuid;

pub(crate) use self::homes::Home;
use self::opening::Opening;
use super::polled_rings::PolledRings;
use crate::control::{DiskFinder, Reopened, ReservationSwap, Swapped};
use crate::fan_out::fan_out;
use crate::lock;
use crate::pools::Pools;
use crate::state::{Disks, ReservationFiles, State};

const ANOTHER_DISK: &str = "another disk is in its place; put the right one back, or restart to serve this one";

/// What is known of one volume's disk.
#[derive(Clone)]
pub(crate) struct Known {
    pub settings: config::Volume,
    pub uuid: Uuid,
    /// Its file has never been served, so the state folder does not have its uuid yet.
    pub is_new: bool,
    /// Locked for as long as its reservations are being saved or moved.
    pub home: Arc<Mutex<Home>>,
    /// These are from when it was last open.
    pool_dir: Option<PathBuf>,
    presence: Option<Presence>,
    file_system: u64,
    has_only_a_name: bool,
    tripwire: Option<Arc<Tripwire>>,
    /// A driver's, while its volume is offline. Opening it again could give other data under the same identity.
    backend: Option<Arc<dyn Backend>>,
}

impl Known {
    pub fn new(settings: &config::Volume, uuid: Uuid) -> Self {
        let home = match settings.rbd() {
            Some(_) => Home::Ceph,
            None if settings.is_pooled() => Home::Closed,
            None => Home::StateFolder,
        };
        Self {
            settings: settings.clone(),
            uuid,
            is_new: false,
            home: Arc::new(Mutex::new(home)),
            pool_dir: None,
            presence: None,
            file_system: 0,
            has_only_a_name: false,
            tripwire: None,
            backend: None,
        }
    }

    /// Where its file or device is to be found.
    fn path(&self) -> Option<PathBuf> {
        let in_pool = |dir: &PathBuf| config::folder_in_pool(dir, &self.settings.name).join(config::DISK_FILE);
        self.pool_dir.as_ref().map(in_pool).or_else(|| self.settings.path().map(Path::to_owned))
    }

    /// Gives where its reservations are to be stored from now on.
    pub fn opened_in_pool(&mut self, disk: &mut OpenedDisk, dir: &Path) -> Home {
        self.opened(disk);
        self.pool_dir = Some(dir.into());
        Home::Pool { dir: dir.into(), volume: self.settings.name.clone() }
    }

    pub fn opened(&mut self, disk: &mut OpenedDisk) {
        self.is_new = false;
        self.presence = disk.presence.take();
        self.file_system = disk.file_system;
        self.has_only_a_name = matches!(&disk.origin, Origin::Device(device) if device.attachment.is_some());
        self.tripwire = disk.tripwire.take().map(Arc::new);
    }
}

struct Served {
    config: Arc<Config>,
    /// By slot.
    known: BTreeMap<u16, Known>,
    /// The identities that end with this process, so that their reservations need no file.
    passing: HashSet<Uuid>,
    homes: HashMap<Uuid, Arc<Mutex<Home>>>,
    /// Removed volumes whose disks have yet to be closed, by slot.
    leaving: BTreeMap<u16, Known>,
}

impl Served {
    fn new(config: Arc<Config>, known: BTreeMap<u16, Known>, leaving: BTreeMap<u16, Known>) -> Self {
        let is_passing = |known: &&Known| known.settings.starts_blank() && known.settings.uuid.is_none();
        let homes = leaving.values().chain(known.values()).map(|known| (known.uuid, known.home.clone())).collect();
        Self {
            homes,
            passing: known.values().filter(is_passing).map(|known| known.uuid).collect(),
            config,
            known,
            leaving,
        }
    }
}

/// The lock of what is served is never held while a disk is asked anything.
#[derive(Clone)]
pub struct KernelDisks {
    pub(crate) polled_rings: Arc<PolledRings>,
    pub(crate) pools: Pools,
    /// Volumes for which their pools have other disks now. A change of the config puts those in their place.
    pub(crate) replaced: Arc<Mutex<HashSet<Uuid>>>,
    state: Arc<Mutex<State>>,
    reservations: Arc<Mutex<ReservationFiles>>,
    served: Arc<Mutex<Served>>,
    /// What the state has yet to be told of disks that are being closed.
    closed: Arc<Mutex<Vec<Closed>>>,
    /// It has been told, and not saved since.
    has_unsaved: Arc<AtomicBool>,
    /// How many closed or opened disks the thread that is saving has yet to see to.
    saves_owed: Arc<AtomicUsize>,
}

struct Closed {
    uuid: Uuid,
    origin: Origin,
    is_padded: bool,
}

impl KernelDisks {
    pub(super) fn new(config: &Arc<Config>, state: State, pools: Pools, known: Vec<Known>) -> Self {
        Self {
            pools,
            replaced: Arc::default(),
            polled_rings: Arc::default(),
            closed: Arc::default(),
            has_unsaved: Arc::default(),
            saves_owed: Arc::default(),
            reservations: Arc::new(Mutex::new(state.reservation_files())),
            state: Arc::new(Mutex::new(state)),
            served: Arc::new(Mutex::new(Served::new(config.clone(), (0..).zip(known).collect(), BTreeMap::new()))),
        }
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        let mut state = lock(&self.state);
        let closed = std::mem::take(&mut *lock(&self.closed));
        for Closed { uuid, origin, is_padded } in closed {
            state.closed(uuid, &origin, is_padded);
            self.has_unsaved.store(true, Ordering::Relaxed);
        }
        state
    }

    /// `volumes` has the slot of each of the config's, and what is known of it if it is new.
    pub(crate) fn revise(&self, config: Arc<Config>, volumes: Vec<(u16, Option<Known>)>) {
        let mut served = lock(&self.served);
        let mut old = std::mem::take(&mut served.known);
        let mut known = BTreeMap::new();
        for ((slot, new), settings) in volumes.into_iter().zip(&config.volumes) {
            let Some(mut it) = new.or_else(|| old.remove(&slot)) else { continue };
            if it.settings != *settings {
                it.settings = settings.clone();
            }
            known.insert(slot, it);
        }
        let mut leaving = std::mem::take(&mut served.leaving);
        leaving.append(&mut old);
        leaving.retain(|slot, _| !known.contains_key(slot));
        let uuids: HashSet<Uuid> = known.values().map(|known| known.uuid).collect();
        lock(&self.replaced).retain(|uuid| uuids.contains(uuid));
        *served = Served::new(config, known, leaving);
    }

    /// Locks the state, unless a change has removed or moved the volume meanwhile. None can until it is unlocked.
    fn state_if_unchanged(&self, index: u16, known: &Known) -> Result<(MutexGuard<'_, State>, Arc<Config>), String> {
        let state = self.state();
        let served = lock(&self.served);
        match served.known.get(&index) {
            None => Err("it has been removed".into()),
            Some(now) if now.settings.path() != known.settings.path() => Err("its path has changed".into()),
            Some(_) => Ok((state, served.config.clone())),
        }
    }

    /// See [`State::accept_disk`].
    pub(crate) fn accept_disk(&self, uuid: Uuid) -> Result<(), String> {
        let mut state = self.state();
        state.accept_disk(uuid);
        state.save().map_err(|error| error.to_string())
    }

    /// One thread saves for all that come meanwhile. A change may remove thousands of volumes, and their threads
    /// must not pile up here.
    fn save_noted(&self) {
        let is_another_saving = self.saves_owed.fetch_add(1, Ordering::SeqCst) > 0;
        if is_another_saving {
            return;
        }
        let mut owed = 1;
        while owed > 0 {
            let mut state = self.state();
            if self.has_unsaved.swap(false, Ordering::Relaxed) {
                let had_failed = state.has_failed_save();
                if let Err(error) = state.save() {
                    self.save_later();
                    if !had_failed {
                        tracing::warn!("{error}");
                    }
                }
            }
            owed = self.saves_owed.fetch_sub(owed, Ordering::SeqCst) - owed;
        }
    }

    /// For a save that has failed, when what it holds is in force all the same.
    pub(crate) fn save_later(&self) {
        self.has_unsaved.store(true, Ordering::Relaxed);
    }

    pub(crate) fn save_overdue(&self, within: Duration) {
        if self.has_unsaved.load(Ordering::Relaxed) {
            fan_out("state", vec![self.clone()], within, |disks| disks.save_noted());
        }
    }

    /// For an engine that has stopped. This may wait.
    pub(super) fn close_backends(&self) {
        let backends: Vec<_> = lock(&self.served).known.values_mut().map(|known| known.backend.take()).collect();
        drop(backends);
    }

    /// Lets the next process have the state folder and the pools, even if a stuck disk keeps this one's descriptors open.
    pub(super) fn give_up_state(&self) {
        self.pools.give_up();
        if let (Ok(state), Ok(reservations)) = (self.state.try_lock(), self.reservations.try_lock()) {
            state.unlock();
            // No worker may write to the folder after this.
            std::mem::forget((state, reservations));
        }
    }
}

/// Gives the settings under which what is at the volume's path has the volume's identity.
fn check_identity(disks: &Disks, config: &Config, known: &Known, origin: &Origin) -> Result<config::Volume, String> {
    let mut settings = known.settings.clone();
    let remembered = disks.recall(config, &settings, origin).map_err(|offline| offline.reason)?;
    if known.is_new && remembered.is_none() {
        settings.uuid = Some(known.uuid);
    }
    let is_same = settings.uuid.or(remembered.map(|disk| disk.uuid)) == Some(known.uuid);
    if is_same { Ok(settings) } else { Err(ANOTHER_DISK.into()) }
}

fn check_presence(known: &Known, disk: &OpenedDisk) -> Result<(), String> {
    if known.presence.is_some() && disk.presence.as_ref().is_none_or(Presence::is_gone) {
        return Err("its file system is still mounted from the disk that has gone; mount it afresh".into());
    }
    Ok(())
}

/// A new volume on the back end that a driver's volume has kept.
fn serve_again(known: &Known, driver: &'static str, bytes: u64, config: &Config) -> Result<Volume, String> {
    let mut backend = known.backend.clone().ok_or("its back end has been closed; restart the target")?;
    if backend.bytes() < bytes {
        backend = backend.grow(bytes).map_err(|error| error.to_string())?;
    }
    let spec = VolumeSpec {
        identity: Identity(known.uuid.into_bytes()),
        geometry: Geometry::new(bytes, known.settings.block_size),
        read_only: known.settings.read_only,
        cores: config.runtime.cores.len(),
    };
    Volume::new(driver, backend, spec).map_err(|error| error.to_string())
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
        let pulled = by_device.into_iter().filter(|(presence, _)| presence.is_gone()).flat_map(|(_, volumes)| volumes);
        pulled.chain(self.lost_in_ceph(volumes)).collect()
    }

    fn by_file_system(&self, volumes: &[u16]) -> BTreeMap<u64, Vec<u16>> {
        let served = lock(&self.served);
        let mut groups: BTreeMap<u64, Vec<u16>> = BTreeMap::new();
        for &volume in volumes {
            if let Some(known) = served.known.get(&volume).filter(|known| known.settings.rbd().is_none()) {
                groups.entry(known.file_system).or_default().push(volume);
            }
        }
        groups
    }

    fn check(&self, index: u16, volume: &Volume) -> Option<Finding> {
        let served = lock(&self.served);
        let known = served.known.get(&index)?;
        let path = known.path()?;
        let tripwire = known.tripwire.clone();
        drop(served);
        volume.check_disk(&path, tripwire.as_deref())
    }

    fn close(&self, index: u16, volume: Arc<Volume>) {
        let mut served = lock(&self.served);
        let known = served.leaving.remove(&index).or_else(|| {
            let known = served.known.get_mut(&index)?;
            if known.settings.driver().is_some() {
                known.backend = volume.backend().cloned();
            }
            Some(Known { tripwire: known.tripwire.take(), ..known.clone() })
        });
        drop(served);
        let Some(known) = known else { return };
        if known.settings.rbd().is_some() {
            drop(volume);
            self.pools.ceph.await_closing(known.uuid);
            return;
        }
        if known.settings.is_pooled() {
            *lock(&known.home) = Home::Closed;
            return;
        }
        let is_worth_noting = match volume.info.kind {
            Kind::File => true,
            _ => known.has_only_a_name && !known.presence.as_ref().is_some_and(Presence::is_gone),
        };
        if is_worth_noting && let Some(origin) = known.settings.path().and_then(|path| volume.origin(path)) {
            let is_padded = known.tripwire.as_ref().is_some_and(|tripwire| volume.may_be_padded(tripwire));
            lock(&self.closed).push(Closed { uuid: known.uuid, origin, is_padded });
            // Before the save, since the state folder may hang.
            drop((volume, known));
            self.save_noted();
        }
    }

    fn save_reservations(&self, swap: &ReservationSwap) -> Result<Swapped, String> {
        let uuid = Uuid::from_bytes(swap.identity.0);
        if lock(&self.served).passing.contains(&uuid) {
            return Ok(Swapped::MADE);
        }
        let home = self.home_of(uuid).ok_or("the volume has been removed")?;
        let home = lock(&home);
        if *home == Home::Ceph {
            return self.swap_in_ceph(swap);
        }
        self.with_reservation_files(&home, |files| files.save(swap.identity, &swap.after)).map(|()| Swapped::MADE)
    }

    fn reopen(&self, index: u16) -> Result<Reopened, String> {
        let served = lock(&self.served);
        let known = served.known.get(&index).ok_or("it has been removed")?.clone();
        let config = served.config.clone();
        drop(served);
        if let Some((driver, bytes)) = known.settings.driver() {
            let volume = serve_again(&known, driver, bytes, &config)?;
            lock(&self.served).known.entry(index).and_modify(|it| it.backend = None);
            return Ok(volume.into());
        }
        if known.settings.rbd().is_some() {
            return self.reopen_in_ceph(index, &known, &config);
        }
        if known.settings.is_pooled() {
            return self.reopen_in_pool(index, &known, &config);
        }
        if let Some(moved) = self.remembered_of_pools().moved_from_file(&config, &known.settings) {
            return Err(moved.refusal(&known.settings));
        }
        self.pools.check_is_latest(&known.settings.name, known.uuid, 0, None).map_err(|error| error.to_string())?;
        let disks = self.state().disks();
        // Looking first keeps us from locking somebody else's disk every second.
        let origin = known.settings.path().and_then(Origin::of);
        check_identity(
            &disks,
            &config,
            &known,
            &origin.ok_or_else(|| disks.missing(&config, &known.settings).reason)?,
        )?;
        let opening = Opening { config: &config, volume: &known.settings, disks: &disks, is_awaited: true };
        let mut disk = opening.open().map_err(|refusal| refusal.to_string())?;
        check_presence(&known, &disk)?;

        let (mut state, config) = self.state_if_unchanged(index, &known)?;
        let settings = check_identity(&state.disks(), &config, &known, &disk.origin)?;
        match state.identify(&config, &settings, &disk.origin, disk.traits.geometry) {
            Ok(uuid) if uuid == known.uuid => state.save().map_err(|error| error.to_string())?,
            Ok(_) => return Err(ANOTHER_DISK.into()),
            Err(offline) => return Err(offline.reason),
        }
        lock(&self.served).known.entry(index).and_modify(|it| it.opened(&mut disk));
        drop(state);
        let identity = Identity(known.uuid.into_bytes());
        let volume = Volume::disk(identity, disk.handle, disk.traits, config.runtime.cores.len());
        for note in disk.notes.into_iter().chain(self.polled_rings.provide_for(&volume)) {
            tracing::warn!("volume {}: {note}", settings.name);
        }
        Ok(volume.into())
    }
}
