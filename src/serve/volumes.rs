//! Opens volumes, each disk on a thread of its own, and gives them their identities.

use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use tiderace_bdev::{
    Geometry, Identity, Kind, OpenError, OpenOptions, OpenedDisk, Origin, Reservations, Volume, VolumeInfo,
};
use uuid::Uuid;

use super::Error;
use super::cores::{explain_no_memory, worst_pages};
use super::disks::{KernelDisks, Known, found, open_options};
use crate::config::{self, Backing, Config};
use crate::control::VolumeSetup;
use crate::state::{self, Found, State};
use crate::text::printable_path;

/// udev takes a lock for a moment, and so does a process that is exiting.
const HELD_FOR_AT_MOST: Duration = Duration::from_secs(2);
const HELD_RETRY: Duration = Duration::from_millis(50);
const OPEN_WITHIN: Duration = Duration::from_secs(10);

/// An error comes with what is at the path, if that is known.
type Opening = Result<OpenedDisk, (OpenError, Option<Origin>)>;

fn open_patiently(options: &OpenOptions) -> Opening {
    let deadline = Instant::now() + HELD_FOR_AT_MOST;
    loop {
        match tiderace_bdev::open(options) {
            Err(error) if error.is_held() && Instant::now() < deadline => std::thread::sleep(HELD_RETRY),
            outcome => return outcome.map_err(|error| (error, Origin::of(&options.path))),
        }
    }
}

fn offline(volume: &config::Volume, uuid: Uuid, reason: String) -> (VolumeSetup, Known) {
    let info = VolumeInfo {
        identity: Identity(uuid.into_bytes()),
        kind: Kind::File,
        geometry: Geometry::new(0, volume.block_size),
        read_only: volume.read_only,
        online: false,
        can_discard: false,
        rotational: false,
    };
    (
        VolumeSetup { offline_reason: Some(reason), ..VolumeSetup::new(Arc::new(Volume::offline(info))) },
        Known { settings: volume.clone(), uuid, is_awaited: false, presence: None },
    )
}

pub(crate) struct Opener<'a> {
    pub config: &'a Config,
    pub state: &'a mut State,
    pub notes: &'a mut Vec<String>,
    /// A missing file is then waited for. In a change it is taken for a mistake.
    pub is_start: bool,
    pub polls: bool,
    /// The files that it has made.
    pub created: Vec<PathBuf>,
}

type Outcome = Result<(VolumeSetup, Known), String>;

impl Opener<'_> {
    fn identify(
        &mut self,
        volume: &config::Volume,
        found: Found,
        make: impl FnOnce(Identity) -> Result<Volume, String>,
    ) -> Outcome {
        match self.state.identify(self.config, volume, found) {
            state::Identity::Serve(uuid) => {
                let setup = VolumeSetup::new(Arc::new(make(Identity(uuid.into_bytes()))?));
                Ok((setup, Known { settings: volume.clone(), uuid, is_awaited: false, presence: None }))
            }
            state::Identity::Offline { uuid, reason } => Ok(offline(volume, uuid, reason)),
        }
    }

    fn memory(&mut self, volume: &config::Volume, bytes: u64, old: Option<&Volume>) -> Outcome {
        let (config, geometry) = (self.config, Geometry::new(bytes, volume.block_size));
        self.identify(volume, Found::Memory, |identity| {
            let made = match old {
                Some(old) => old.reshaped(
                    VolumeInfo { identity, geometry, read_only: volume.read_only, ..old.info },
                    worst_pages(config),
                ),
                None if volume.is_ram() => {
                    Volume::ram(identity, geometry, volume.read_only, worst_pages(config), config.runtime.cores.len())
                }
                None => Volume::null(identity, geometry, volume.read_only),
            };
            made.map_err(|error| explain_no_memory(&format!("volume {}", volume.name), bytes, &error, config))
        })
    }

    fn disk(
        &mut self,
        volume: &config::Volume,
        OpenedDisk { handle, mut traits, origin, presence, notes }: OpenedDisk,
    ) -> Outcome {
        self.notes.extend(notes.into_iter().map(|note| format!("volume {}: {note}", volume.name)));
        if let Origin::File { canonical_path, created: true } = &origin {
            self.created.push(canonical_path.clone());
        }
        traits.pollable &= self.polls;
        let cores = self.config.runtime.cores.len();
        let (setup, known) =
            self.identify(volume, found(origin), |identity| Ok(Volume::disk(identity, handle, traits, cores)))?;
        Ok((setup, Known { presence, ..known }))
    }

    /// A volume that hosts know is offline, and the others do not wait for it. Any other is a mistake to be mended.
    fn unopened(&mut self, volume: &config::Volume, error: Option<OpenError>, origin: Option<Origin>) -> Outcome {
        let config = self.config;
        // We hold the state folder, so whoever served this disk from it is dead, and its writes hold the lock.
        let ours = origin
            .filter(|_| error.as_ref().is_some_and(OpenError::is_held))
            .and_then(|origin| self.state.remembered(volume, found(origin)));
        let why =
            error.as_ref().map_or("its disk does not answer; check it and the kernel log".into(), OpenError::to_string);
        if self.state.knows(config, volume) {
            return match self.state.identify(config, volume, Found::Missing) {
                state::Identity::Offline { uuid, reason } if matches!(error, Some(OpenError::Missing)) => {
                    Ok(offline(volume, uuid, reason))
                }
                state::Identity::Offline { uuid, .. } | state::Identity::Serve(uuid) => Ok(offline(volume, uuid, why)),
            };
        }
        if let Some(uuid) = ours {
            return Ok(offline(volume, volume.uuid.unwrap_or(uuid), why));
        }
        if self.is_start
            && !config.from_flags
            && matches!(error, Some(OpenError::Missing))
            && let state::Identity::Offline { uuid, reason } = self.state.identify(config, volume, Found::Missing)
        {
            let (setup, known) = offline(volume, uuid, reason);
            return Ok((setup, Known { is_awaited: true, ..known }));
        }
        let fix = match (error, config.from_flags) {
            (Some(OpenError::Missing), true) => "; check the path, or give --size to create a file",
            (Some(OpenError::Missing), false) => "; check the path, or set `size` to create a file",
            _ => "",
        };
        let which = if config.from_flags { String::new() } else { format!("volume {}: ", volume.name) };
        Err(format!("{which}cannot serve {}: {why}{fix}", volume.path().map(printable_path).unwrap_or_default()))
    }
}

impl Opener<'_> {
    /// Each of these comes with the RAM or null volume whose data it takes over, if any.
    pub fn open(&mut self, volumes: &[(&config::Volume, Option<&Volume>)]) -> Vec<Outcome> {
        let mut opening = Vec::new();
        for (volume, _) in volumes {
            let (report, outcome) = mpsc::sync_channel(1);
            if let Some(options) = open_options(volume, !self.state.knows(self.config, volume)) {
                // Without a thread, it is like a disk that does not answer.
                _ = std::thread::Builder::new()
                    .name("open".into())
                    .spawn(move || drop(report.send(open_patiently(&options))));
            }
            opening.push(outcome);
        }
        let (deadline, files) = (Instant::now() + OPEN_WITHIN, self.state.reservation_files());
        let open_one = |(&(volume, old), outcome): (&(&config::Volume, _), mpsc::Receiver<Opening>)| {
            let (mut setup, known) = match volume.backing {
                Backing::Ram { bytes } | Backing::Null { bytes } => self.memory(volume, bytes, old),
                Backing::File { .. } => {
                    match outcome.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                        Ok(Ok(disk)) => self.disk(volume, disk),
                        Ok(Err((error, origin))) => self.unopened(volume, Some(error), origin),
                        Err(_) => self.unopened(volume, None, None),
                    }
                }
            }?;
            setup.reservations = files.load(setup.volume.info.identity).unwrap_or_else(|error| {
                self.notes.push(format!("volume {}: {error}", volume.name));
                Reservations { lost: true, ..Reservations::default() }
            });
            self.notes.extend(
                setup.offline_reason.as_ref().map(|reason| format!("volume {} is offline: {reason}", volume.name)),
            );
            Ok((setup, known))
        };
        volumes.iter().zip(opening).map(open_one).collect()
    }
}

pub fn open_all(
    config: &Config,
    mut state: State,
    notes: &mut Vec<String>,
) -> Result<(Vec<VolumeSetup>, KernelDisks), Error> {
    let mut opener = Opener { config, state: &mut state, notes, is_start: true, polls: true, created: Vec::new() };
    let outcomes = opener.open(&Vec::from_iter(config.volumes.iter().map(|volume| (volume, None))));
    // Even if another volume has failed: a file that was just made must keep its identity.
    state.save()?;
    let (volumes, known): (Vec<VolumeSetup>, _) = outcomes.into_iter().collect::<Result<_, _>>()?;
    let polls = volumes.iter().any(|setup| setup.volume.is_polled());
    Ok((volumes, KernelDisks::new(config, state, known, polls)))
}
