//! Opens volumes, so that no disk waits for another, and gives them their identities.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tiderace_bdev::backends::{Driver, Settings, rbd};
use tiderace_bdev::{
    DiscardLimits, FileOrigin, Geometry, Identity, Kind, OpenError, OpenedDisk, Origin, QUIET_TIME, Reservations,
    Volume, VolumeInfo, VolumeSpec,
};
use tiderace_config::text::printable_path;
use tiderace_config::{self as config, Config};
use uuid::Uuid;

use super::cores::explain_no_memory;
use super::disks::in_ceph::{self, CephOpening, note_image};
use super::disks::opening::{Opening, Refusal};
use super::disks::pooled::{OpenedImage, PooledOpening, load_reservations};
use super::disks::{KernelDisks, Known};
use super::error::{CallError, CallErrorKind, Error};
use super::limits::worst_pages;
use super::polled_rings::PolledRings;
use crate::ceph::{geometry_of, stored_reservations};
use crate::control::VolumeSetup;
use crate::fan_out::fan_out;
use crate::lock;
use crate::pools::{Create, Placed, Pools};
use crate::state::{Disks, Offline, PooledDisks, State};

/// udev takes a lock for a moment, and so does a process that is exiting. Its last writes must also have aged.
const HELD_FOR_AT_MOST: Duration = QUIET_TIME.saturating_add(Duration::from_millis(100));
const HELD_RETRY: Duration = Duration::from_millis(50);
pub(super) const NO_ANSWER: &str = "its disk does not answer; check it and the kernel log";
pub(super) const OPEN_WITHIN: Duration = Duration::from_secs(10);

fn patiently<T>(open: impl Fn() -> Result<T, Refusal>) -> Result<T, Refusal> {
    let deadline = Instant::now() + HELD_FOR_AT_MOST;
    loop {
        match open() {
            Err(Refusal::Open(error)) if error.is_held() && Instant::now() < deadline => std::thread::sleep(HELD_RETRY),
            outcome => return outcome,
        }
    }
}

/// What has been found for a volume that has no driver.
enum Found {
    /// An error comes with what is at the path, if that is known.
    Plain(Result<OpenedDisk, (Refusal, Option<Origin>)>),
    Pooled(Box<OpenedImage>, Reservations),
    InCeph(Box<in_ceph::Image>),
    /// It is in a pool, or has been moved to one. With what it looks like to hosts, if that is known.
    Unavailable(Refusal, Option<(Uuid, Geometry)>),
}

/// What the threads that open disks need.
struct Finder {
    config: Arc<Config>,
    disks: Arc<Disks>,
    pooled: Arc<PooledDisks>,
    pools: Pools,
    offered: Option<String>,
    is_start: bool,
}

impl Finder {
    fn find(&self, volume: &config::Volume) -> Found {
        let Self { config, disks, pooled, pools, offered, is_start } = self;
        if volume.rbd().is_some() {
            return match (CephOpening {
                config,
                volume,
                ceph: &pools.ceph,
                remembered: pooled,
                is_asked_for: !is_start,
            })
            .open()
            {
                Ok(image) => Found::InCeph(image.into()),
                Err(error) => Found::Unavailable(Refusal::Unavailable(error.to_string()), None),
            };
        }
        if !volume.is_pooled() {
            if let Some(moved) = pooled.moved_from_file(config, volume) {
                let looks = (moved.now.uuid, moved.now.geometry());
                return Found::Unavailable(Refusal::Unavailable(moved.refusal(volume)), Some(looks));
            }
            let uuid = disks.expected_uuid(config, volume);
            if let Some((uuid, Err(error))) =
                uuid.map(|uuid| (uuid, pools.check_is_latest(&volume.name, uuid, 0, None)))
            {
                return Found::Plain(Err((Refusal::Offline(Offline::new(uuid, &error.to_string())), None)));
            }
            let opened = patiently(|| Opening { config, volume, disks, is_awaited: false }.open());
            return Found::Plain(opened.map_err(|error| (error, volume.path().and_then(Origin::of))));
        }
        let is_offered = offered.as_ref() == Some(&volume.name);
        let opening = PooledOpening { config, volume, pools, remembered: pooled, is_offered };
        match patiently(|| opening.open(Uuid::new_v4())) {
            Ok(mut image) => {
                let reservations = load_reservations(&image.dir, &volume.name, image.uuid, &mut image.disk.notes);
                Found::Pooled(Box::new(image), reservations)
            }
            Err(refusal) => Found::Unavailable(refusal, opening.appearance()),
        }
    }
}

/// Hosts that come meanwhile are told what the disk was when it was last served.
fn offline(volume: &config::Volume, why: Offline, disks: &Disks) -> (VolumeSetup, Known) {
    let geometry = disks.last_geometry(volume, why.uuid);
    stand_in(volume, why, geometry)
}

fn stand_in(
    volume: &config::Volume,
    Offline { uuid, reason }: Offline,
    geometry: Option<Geometry>,
) -> (VolumeSetup, Known) {
    let mut info = VolumeInfo {
        identity: Identity(uuid.into_bytes()),
        kind: if volume.rbd().is_some() { Kind::Other(rbd::DRIVER) } else { Kind::File },
        geometry: Geometry::new(0, volume.block_size),
        read_only: volume.read_only,
        online: false,
        // A host that is refused one discard sends no more.
        can_discard: true,
        discard_limits: DiscardLimits::default(),
        rotational: false,
    };
    if let Some(geometry) = geometry
        && volume.agrees_with(info.read_only, geometry.block_size)
    {
        info.geometry = geometry;
    }
    (
        VolumeSetup { offline_reason: Some(reason), ..VolumeSetup::new(Arc::new(Volume::offline(info))) },
        Known::new(volume, uuid),
    )
}

/// For a back end that a driver could not open, or that could not grow.
pub(super) fn explain_backend_error(volume: &config::Volume, error: &io::Error, config: &Config) -> String {
    let what = format!("volume {}", volume.name);
    match volume.bytes() {
        Some(bytes) if volume.is_ram() => explain_no_memory(&what, bytes, error, config),
        _ => format!("{what}: {error}"),
    }
}

pub(crate) struct Opener<'a> {
    pub config: &'a Arc<Config>,
    pub drivers: &'a [Driver],
    pub state: &'a mut State,
    pub notes: &'a mut Vec<String>,
    /// A missing file is then waited for. In a change it is taken for a mistake.
    pub is_start: bool,
    /// `None` at the start, when there are no cores yet.
    pub polled_rings: Option<&'a PolledRings>,
    /// The files that it has made.
    pub created: Vec<PathBuf>,
    pub pools: &'a Pools,
    /// The volumes in pools that have been made for this config, by a job or by itself. They are pending.
    pub placed: Vec<Arc<Placed>>,
}

type Outcome = Result<(VolumeSetup, Known), CallError>;

impl Opener<'_> {
    /// For a volume that is named by a driver and a size. `old` is the one whose data it takes over.
    fn by_driver(&mut self, volume: &config::Volume, name: &str, bytes: u64, old: Option<&Volume>) -> Outcome {
        let driver = self.drivers.iter().find(|driver| driver.name == name);
        let driver = driver.ok_or_else(|| {
            CallError::refused(format!(
                "volume {}: there is no back end \"{name}\"; give the engine its driver",
                volume.name
            ))
        })?;
        let uuid = self.state.identify_memory(self.config, volume);
        let identity = Identity(uuid.into_bytes());
        let geometry = Geometry::new(bytes, volume.block_size);
        let read_only = volume.read_only;
        let opened = match old {
            Some(old) => old.reshaped(VolumeInfo { identity, geometry, read_only, ..old.info }),
            None => {
                let settings = Settings { volume: &volume.name, bytes, worst_pages: worst_pages(self.config) };
                let spec = VolumeSpec { identity, geometry, read_only, cores: self.config.runtime.cores.len() };
                driver.open(settings).and_then(|backend| Volume::new(driver.name, backend, spec))
            }
        };
        let opened = opened.map_err(|error| CallError::refused(explain_backend_error(volume, &error, self.config)))?;
        Ok((VolumeSetup::new(Arc::new(opened)), Known::new(volume, uuid)))
    }

    fn disk(&mut self, volume: &config::Volume, mut disk: OpenedDisk) -> (VolumeSetup, Known) {
        self.notes.extend(disk.notes.iter().map(|note| format!("volume {}: {note}", volume.name)));
        if let Origin::File(FileOrigin { canonical_path, created: true, .. }) = &disk.origin {
            self.created.push(canonical_path.clone());
        }
        let uuid = match self.state.identify(self.config, volume, &disk.origin, disk.traits.geometry) {
            Ok(uuid) => uuid,
            Err(why) => return offline(volume, why, &self.state.disks()),
        };
        let mut known = Known::new(volume, uuid);
        known.opened(&mut disk);
        let opened =
            Volume::disk(Identity(uuid.into_bytes()), disk.handle, disk.traits, self.config.runtime.cores.len());
        if let Some(note) = self.polled_rings.and_then(|rings| rings.provide_for(&opened)) {
            self.notes.push(format!("volume {}: {note}", volume.name));
        }
        (VolumeSetup::new(Arc::new(opened)), known)
    }

    /// A volume that hosts know is offline, and the others do not wait for it. Any other is a mistake to be mended.
    ///
    /// With no refusal, its disk has not answered.
    fn unopened(&self, volume: &config::Volume, refusal: Option<Refusal>, origin: Option<&Origin>) -> Outcome {
        let config = self.config;
        let disks = self.state.disks();
        let why = refusal.as_ref().map_or(NO_ANSWER.into(), Refusal::to_string);
        let error = match refusal {
            Some(Refusal::Offline(why)) => return Ok(offline(volume, why, &disks)),
            Some(Refusal::Open(error)) => Some(error),
            Some(_) | None => None,
        };
        let is_missing = matches!(error, Some(OpenError::Missing));
        let mut waiting = disks.missing(config, volume);
        if !is_missing {
            waiting.reason.clone_from(&why);
        }
        if disks.knows(config, volume) {
            return Ok(offline(volume, waiting, &disks));
        }
        // We hold the state folder, so whoever served this disk from it is dead, and its writes hold the lock.
        let is_held = error.as_ref().is_some_and(OpenError::is_held);
        if is_held && let Some(uuid) = origin.and_then(|origin| disks.last_uuid(config, volume, origin)) {
            return Ok(offline(volume, Offline { uuid: volume.uuid.unwrap_or(uuid), ..waiting }, &disks));
        }
        if self.is_start && !config.from_flags && matches!(error, Some(OpenError::Missing | OpenError::Written)) {
            let (setup, mut known) = offline(volume, waiting, &disks);
            known.is_new = true;
            return Ok((setup, known));
        }
        let fix = match (is_missing, config.from_flags) {
            (true, true) => "; check the path, or give --size to create a file",
            (true, false) => "; check the path, or set `size` to create a file",
            (false, _) => "",
        };
        let which = if config.from_flags { String::new() } else { format!("volume {}: ", volume.name) };
        Err(CallError::refused(format!(
            "{which}cannot serve {}: {why}{fix}",
            volume.path().map(printable_path).unwrap_or_default()
        )))
    }

    fn pooled(
        &mut self,
        volume: &config::Volume,
        mut image: OpenedImage,
        reservations: Reservations,
    ) -> (VolumeSetup, Known) {
        self.notes.extend(image.disk.notes.iter().map(|note| format!("volume {}: {note}", volume.name)));
        self.placed.extend(image.created.take().map(Arc::new));
        let mut known = Known::new(volume, image.uuid);
        let home = known.opened_in_pool(&mut image.disk, &image.dir);
        *lock(&known.home) = home;
        let OpenedDisk { handle, traits, .. } = image.disk;
        let opened = Volume::disk(Identity(image.uuid.into_bytes()), handle, traits, self.config.runtime.cores.len());
        (VolumeSetup { reservations, ..VolumeSetup::new(Arc::new(opened)) }, known)
    }

    fn in_ceph(
        &mut self,
        volume: &config::Volume,
        in_ceph::Image { record, volume: opened }: in_ceph::Image,
    ) -> Outcome {
        let stand_in = |why: &str| stand_in(volume, Offline::new(record.uuid, why), Some(geometry_of(&record)));
        let (setup, known) = match opened {
            Some(Ok(opened)) => (VolumeSetup::new(Arc::new(opened)), Known::new(volume, record.uuid)),
            Some(Err(error)) if self.is_start => stand_in(&error.to_string()),
            Some(Err(error)) => {
                let CallError { kind, message } = error.into();
                return Err(CallError::new(kind, format!("volume {}: {message}", volume.name)));
            }
            None => {
                let (setup, known) = stand_in("");
                (VolumeSetup { offline_reason: None, ..setup }, known)
            }
        };
        note_image(self.state, self.config, volume, &record);
        Ok((VolumeSetup { reservations: stored_reservations(&record).reservations, ..setup }, known))
    }

    /// For a volume that is in a pool, or has been moved to one. With no refusal, that pool has not answered.
    fn unavailable(
        &self,
        volume: &config::Volume,
        refusal: Option<Refusal>,
        looks: Option<(Uuid, Geometry)>,
    ) -> Outcome {
        let why = refusal.as_ref().map_or(NO_ANSWER.into(), Refusal::to_string);
        if !self.is_start {
            let is_missing = matches!(refusal, Some(Refusal::NoSnapshot));
            let kind = if is_missing { CallErrorKind::NotFound } else { CallErrorKind::Refused };
            return Err(CallError::new(kind, format!("volume {}: {why}", volume.name)));
        }
        let last_served = || self.state.pooled().get(&volume.name).map(|it| (it.uuid, it.geometry()));
        let (uuid, geometry) = looks.or_else(last_served).unzip();
        Ok(stand_in(volume, Offline::new(uuid.unwrap_or_else(Uuid::new_v4), &why), geometry))
    }

    /// Each of these comes with the RAM or null volume whose data it takes over, if any.
    pub fn open(&mut self, volumes: &[(&config::Volume, Option<&Volume>)]) -> Vec<Outcome> {
        let on_disk = Vec::from_iter(volumes.iter().map(|&(volume, _)| volume).filter(|it| it.driver().is_none()));
        self.state.release_moved(|dir, name| self.pools.lacks(dir, name));
        for pool in self.pools.all_open().iter().filter(|pool| pool.is_empty()) {
            self.state.release_pool(&pool.dir);
        }
        let finder = Finder {
            config: self.config.clone(),
            disks: self.state.disks(),
            pooled: self.state.pooled(),
            pools: self.pools.clone(),
            offered: self.placed.first().map(|placed| placed.name.clone()),
            is_start: self.is_start,
        };
        let questions = on_disk.iter().copied().cloned().collect();
        let found = fan_out("open", questions, OPEN_WITHIN, move |volume| finder.find(&volume));
        // First, so that no file is taken for a disk that has been moved into a pool.
        for (volume, found) in on_disk.iter().zip(&found) {
            if let Some(Found::Pooled(image, _)) = found {
                image.note_in(self.state, &volume.name);
            }
        }

        let mut found = found.into_iter();
        let files = self.state.reservation_files();
        let open_one = |&(volume, old): &(&config::Volume, _)| {
            let (mut setup, known) = match volume.driver() {
                Some((driver, bytes)) => self.by_driver(volume, driver, bytes, old),
                None => match found.next().flatten() {
                    Some(Found::Plain(Ok(disk))) => Ok(self.disk(volume, disk)),
                    Some(Found::Plain(Err((error, origin)))) => self.unopened(volume, Some(error), origin.as_ref()),
                    Some(Found::Pooled(image, reservations)) => Ok(self.pooled(volume, *image, reservations)),
                    Some(Found::InCeph(image)) => self.in_ceph(volume, *image),
                    Some(Found::Unavailable(refusal, looks)) => self.unavailable(volume, Some(refusal), looks),
                    None if volume.is_pooled() => self.unavailable(volume, None, None),
                    None => self.unopened(volume, None, None),
                },
            }?;
            if !volume.is_pooled() {
                let mut notes = Vec::new();
                setup.reservations = files.load_or_lose(known.uuid, &mut notes);
                self.notes.extend(notes.iter().map(|note| format!("volume {}: {note}", volume.name)));
            }
            if let Some(reason) = &setup.offline_reason {
                self.notes.push(format!("volume {} is offline: {reason}", volume.name));
            }
            Ok((setup, known))
        };
        volumes.iter().map(open_one).collect()
    }
}

pub(super) fn create_at_start(pooled: &PooledDisks, dir: &Path) -> Create {
    if pooled.has_served_from(dir) { Create::Nothing } else { Create::InItsFolder }
}

pub fn open_all(
    config: &Arc<Config>,
    drivers: &[Driver],
    mut state: State,
    pools: &Pools,
    notes: &mut Vec<String>,
) -> Result<(Vec<VolumeSetup>, KernelDisks), Error> {
    let former_disks = state.disks().former_disks(config);
    state.release_absent(config);
    let pooled = state.pooled();
    pools.ceph.connect_new(config);
    pools.open_new(config, |dir| create_at_start(&pooled, dir), OPEN_WITHIN);
    pools.put_in_force(config);
    let mut opener = Opener {
        config,
        drivers,
        state: &mut state,
        notes,
        is_start: true,
        polled_rings: None,
        created: Vec::new(),
        pools,
        placed: Vec::new(),
    };
    let outcomes = opener.open(&Vec::from_iter(config.volumes.iter().map(|volume| (volume, None))));
    Placed::confirm(opener.placed.iter().map(Arc::as_ref))?;
    for placed in opener.placed {
        placed.keep();
    }
    for (setup, known) in outcomes.iter().flatten() {
        let name = known.settings.name.as_str();
        if let Some(former) = former_disks.get(name).filter(|it| setup.volume.info.online && it.uuid != known.uuid) {
            // At once, since the next start cannot tell, even if this one fails.
            let (cause, fix) = former.warning(&known.settings);
            tracing::warn!("volume {name}: {cause}; {fix}");
        }
    }
    if !config.from_flags && outcomes.iter().all(Result::is_ok) {
        state.release_unclaimed();
    }
    // Even if another volume has failed: a file that was just made must keep its identity.
    state.save()?;
    let (volumes, known): (Vec<VolumeSetup>, _) = outcomes.into_iter().collect::<Result<_, _>>()?;
    Ok((volumes, KernelDisks::new(config, state, pools.clone(), known)))
}
