//! Opens the volumes at the start, each on a thread of its own, and gives them their identities.

use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use tiderace_bdev::{Geometry, Identity, Kind, OpenError, OpenOptions, OpenedDisk, Origin, Volume, VolumeInfo};

use super::Error;
use super::cores::{explain_no_memory, worst_pages};
use crate::config::{self, Backing, Config};
use crate::control::VolumeSetup;
use crate::state::{self, Found, State};
use crate::text::printable_path;

/// udev takes a lock for a moment, and so does a process that is exiting.
const HELD_FOR_AT_MOST: Duration = Duration::from_secs(2);
const HELD_RETRY: Duration = Duration::from_millis(50);
const OPEN_WITHIN: Duration = Duration::from_secs(10);

fn open_patiently(options: &OpenOptions) -> Result<OpenedDisk, OpenError> {
    let deadline = Instant::now() + HELD_FOR_AT_MOST;
    loop {
        match tiderace_bdev::open(options) {
            Err(error) if error.is_held() && Instant::now() < deadline => std::thread::sleep(HELD_RETRY),
            outcome => return outcome,
        }
    }
}

fn explain(config: &Config, volume: &config::Volume, path: &Path, why: &str) -> String {
    let which = if config.from_flags { String::new() } else { format!("volume {}: ", volume.name) };
    format!("{which}cannot serve {}: {why}", printable_path(path))
}

fn with_fix(config: &Config, error: &OpenError) -> String {
    match (error, config.from_flags) {
        (OpenError::Missing, true) => format!("{error}; check the path, or give --size to create a file"),
        (OpenError::Missing, false) => format!("{error}; check the path, or set `size` to create a file"),
        _ => error.to_string(),
    }
}

fn offline(volume: &config::Volume, uuid: uuid::Uuid, reason: String) -> VolumeSetup {
    let info = VolumeInfo {
        identity: Identity(uuid.into_bytes()),
        kind: Kind::File,
        geometry: Geometry::new(0, volume.block_size),
        read_only: volume.read_only,
        online: false,
        can_discard: false,
        rotational: false,
    };
    VolumeSetup { volume: Arc::new(Volume::offline(info)), offline_reason: Some(reason) }
}

fn identify(
    config: &Config,
    state: &mut State,
    volume: &config::Volume,
    found: Found,
    make: impl FnOnce(Identity) -> Result<Volume, String>,
) -> Result<VolumeSetup, String> {
    match state.identify(config, volume, found) {
        state::Identity::Serve(uuid) => {
            Ok(VolumeSetup { volume: Arc::new(make(Identity(uuid.into_bytes()))?), offline_reason: None })
        }
        state::Identity::Offline { uuid, reason } => Ok(offline(volume, uuid, reason)),
    }
}

fn disk(
    config: &Config,
    state: &mut State,
    volume: &config::Volume,
    opened: Result<OpenedDisk, String>,
    notes: &mut Vec<String>,
) -> Result<VolumeSetup, String> {
    match opened {
        Ok(OpenedDisk { handle, traits, origin, notes: about_disk }) => {
            notes.extend(about_disk.into_iter().map(|note| format!("volume {}: {note}", volume.name)));
            let found = match origin {
                Origin::File { canonical_path, created } => Found::File { canonical_path, created },
                Origin::Device { canonical_path, wwid } => Found::Device { canonical_path, wwid },
            };
            identify(config, state, volume, found, |identity| {
                Ok(Volume::disk(identity, handle, traits, config.runtime.cores.len()))
            })
        }
        // Hosts know this volume, and the others must not wait for it.
        Err(reason) if state.knows(config, volume) => {
            let (state::Identity::Serve(uuid) | state::Identity::Offline { uuid, .. }) =
                state.identify(config, volume, Found::Missing);
            Ok(offline(volume, uuid, reason))
        }
        Err(reason) => Err(explain(config, volume, volume.path().unwrap_or(Path::new("")), &reason)),
    }
}

pub fn open_all(config: &Config, state: &mut State, notes: &mut Vec<String>) -> Result<Vec<VolumeSetup>, Error> {
    let mut opening = Vec::new();
    for volume in &config.volumes {
        let (report, outcome) = mpsc::sync_channel(1);
        if let Backing::File { path, bytes } = volume.backing.clone() {
            let create = !state.knows(config, volume);
            let options =
                OpenOptions { path, block_size: volume.block_size, read_only: volume.read_only, bytes, create };
            std::thread::Builder::new()
                .name("open".into())
                .spawn(move || drop(report.send(open_patiently(&options))))?;
        }
        opening.push(outcome);
    }
    let deadline = Instant::now() + OPEN_WITHIN;
    let open_one = |(volume, outcome): (&config::Volume, mpsc::Receiver<Result<OpenedDisk, OpenError>>)| {
        let in_memory = |state: &mut State, bytes, make: &dyn Fn(Identity, Geometry) -> std::io::Result<Volume>| {
            identify(config, state, volume, Found::Memory, |identity| {
                let made = make(identity, Geometry::new(bytes, volume.block_size));
                made.map_err(|error| explain_no_memory(&format!("volume {}", volume.name), bytes, &error, config))
            })
        };
        match volume.backing {
            Backing::Ram { bytes } => {
                in_memory(state, bytes, &|id, shape| Volume::ram(id, shape, volume.read_only, worst_pages(config)))
            }
            Backing::Null { bytes } => in_memory(state, bytes, &|id, shape| Volume::null(id, shape, volume.read_only)),
            Backing::File { .. } => {
                let opened = match outcome.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                    Ok(opened) => opened.map_err(|error| match error {
                        OpenError::Missing if state.knows(config, volume) => format!("{error}; put it back"),
                        _ => with_fix(config, &error),
                    }),
                    Err(_) => Err("its disk does not answer; check it and the kernel log".into()),
                };
                disk(config, state, volume, opened, notes)
            }
        }
    };
    let volumes: Vec<_> = config.volumes.iter().zip(opening).map(open_one).collect();
    // Even if another volume has failed: a file that was just made must keep its identity.
    state.save()?;
    let volumes: Vec<VolumeSetup> = volumes.into_iter().collect::<Result<_, _>>()?;
    for (setup, volume) in volumes.iter().zip(&config.volumes) {
        notes
            .extend(setup.offline_reason.as_ref().map(|reason| format!("volume {} is offline: {reason}", volume.name)));
    }
    Ok(volumes)
}
