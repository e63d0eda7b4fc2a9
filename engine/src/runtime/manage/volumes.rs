//! Gets the volumes of a change ready, while the old ones serve.

use std::collections::HashMap;
use std::sync::Arc;

use tiderace_bdev::{Geometry, Volume, VolumeInfo};
use tiderace_config::{self as config, Config, Plan, Source};

use crate::ceph::Ceph;
use crate::control::{Inventory, NextVolume};
use crate::fan_out::fan_out;
use crate::room;
use crate::runtime::disks::Known;
use crate::runtime::disks::pooled::reserve_blocks;
use crate::runtime::error::CallError;
use crate::runtime::limits;
use crate::runtime::volumes::{NO_ANSWER, OPEN_WITHIN, Opener, explain_backend_error};
use crate::state::PooledDisk;

/// Each has an entry, with its slot, for each of the config's volumes.
#[derive(Default)]
pub(super) struct Prepared {
    pub volumes: Vec<(u16, NextVolume)>,
    pub known: Vec<(u16, Option<Known>)>,
}

fn reshape(old: &Volume, settings: &config::Volume, info: VolumeInfo, config: &Config) -> Result<Arc<Volume>, String> {
    old.reshaped(info).map(Arc::new).map_err(|error| explain_backend_error(settings, &error, config))
}

fn keep(old: &Volume, was: &config::Volume, settings: &config::Volume, config: &Config) -> Result<NextVolume, String> {
    // Hosts may not discard the blocks of a reserved volume.
    let differs = !settings.agrees_with(old.info.read_only, old.info.geometry.block_size)
        || was.is_reserved() != settings.is_reserved();
    let Some((_, bytes)) = settings.driver() else {
        // The disk is closed before it is opened afresh, and that must not fail.
        if old.info.online
            && old.info.read_only
            && !settings.read_only
            && let Some(path) = settings.path()
        {
            tiderace_bdev::check_writable(path).map_err(|error| format!("volume {}: {error}", settings.name))?;
        }
        let bytes = old.info.geometry.bytes();
        if differs && old.info.online && (settings.bytes() > Some(bytes) || bytes < settings.block_size.into()) {
            return Err(format!(
                "volume {}: grow it in a change of its own, before read_only, reserve or block_size",
                settings.name
            ));
        }
        if settings.rbd().is_some() && settings.read_only && settings.bytes() > was.bytes().max(Some(bytes)) {
            return Err(format!(
                "volume {}: a read-only volume in Ceph does not grow; turn read_only off first",
                settings.name
            ));
        }
        return Ok(NextVolume::Kept { reshaped: None, reopens: differs });
    };
    if !old.info.online {
        // It takes these settings when it is served again.
        return Ok(NextVolume::Kept { reshaped: None, reopens: false });
    }
    let info =
        VolumeInfo { geometry: Geometry::new(bytes, settings.block_size), read_only: settings.read_only, ..old.info };
    let is_changed = differs || bytes != old.info.geometry.bytes();
    let reshaped = if is_changed { Some(reshape(old, settings, info, config)?) } else { None };
    Ok(NextVolume::Kept { reshaped, reopens: false })
}

pub(super) fn open(
    opener: &mut Opener,
    old_config: &Config,
    plan: &Plan,
    inventory: &Inventory,
) -> Result<Prepared, CallError> {
    let config = opener.config;
    let old = |source: &Source| match *source {
        Source::Kept(index) | Source::Renumbered(index) => Some(&*inventory.volumes[index].1),
        Source::New => None,
    };
    let all = || config.volumes.iter().zip(&plan.volumes);
    let more_ram = all().filter(|(it, _)| it.is_ram()).map(|(it, source)| {
        it.bytes().unwrap_or(0).saturating_sub(old(source).map_or(0, |old| old.info.geometry.bytes()))
    });
    let more_ram = more_ram.filter(|&bytes| bytes > 0).map(|bytes| limits::ram_needed(bytes, config));
    limits::check_memory(more_ram.fold(0, u64::saturating_add), room::RESERVE_BYTES).map_err(CallError::refused)?;

    let fresh = all().filter(|(_, source)| !matches!(source, Source::Kept(_)));
    let mut opened = opener.open(&Vec::from_iter(fresh.map(|(it, source)| (it, old(source))))).into_iter();
    let mut vacant = inventory.vacant_slots.iter();
    let mut prepared = Prepared::default();
    let mut owners = HashMap::new();
    for (settings, source) in all() {
        let (slot, identity, next, known) = if let Source::Kept(index) = *source {
            let (slot, old) = &inventory.volumes[index];
            opener.state.note_name(uuid::Uuid::from_bytes(old.info.identity.0), &settings.name);
            (
                *slot,
                old.info.identity,
                keep(old, &old_config.volumes[index], settings, config).map_err(CallError::refused)?,
                None,
            )
        } else {
            let (setup, known) = opened.next().expect("each fresh volume has an outcome")?;
            let slot = vacant
                .next()
                .ok_or("too many removed volumes are still waiting for their disks; see `tiderace status`")
                .map_err(CallError::refused)?;
            (*slot, setup.volume.info.identity, NextVolume::New(setup), Some(known))
        };
        if let Some(other) = owners.insert(identity.0, &settings.name) {
            return Err(CallError::refused(format!(
                "volumes {other} and {} are the same disk, or have one uuid; keep only one",
                settings.name
            )));
        }
        prepared.volumes.push((slot, next));
        prepared.known.push((slot, known));
    }
    Ok(prepared)
}

/// Finds what would keep an image from growing, before a group has the change.
pub(super) fn check_images_can_grow(old: &Config, config: &Arc<Config>, ceph: &Ceph) -> Result<(), CallError> {
    let old_sizes = HashMap::<_, _>::from_iter(old.volumes.iter().map(|volume| (&volume.name, volume.bytes())));
    for volume in config.volumes.iter().filter(|it| old_sizes.get(&it.name).is_some_and(|&old| it.bytes() > old)) {
        let Some(rbd) = volume.rbd() else { continue };
        ceph.client_with_room(config, &rbd.pool)?;
        let find =
            |(ceph, config, volume): (Ceph, Arc<Config>, config::Volume)| ceph.find_volume(&config, &volume).map(drop);
        let answer =
            fan_out("grow", vec![(ceph.clone(), config.clone(), volume.clone())], OPEN_WITHIN, find).pop().flatten();
        answer.ok_or_else(|| CallError::refused(format!("volume {}: {NO_ANSWER}", volume.name)))??;
    }
    Ok(())
}

/// What a change does to an open disk.
struct Growth {
    volume: Arc<Volume>,
    settings: config::Volume,
    bytes: u64,
    grows: bool,
    reserves: bool,
    config: Arc<Config>,
    ceph: Ceph,
}

impl Growth {
    /// Gives the volume in its new size, if it has one.
    fn run(self) -> Result<Option<Volume>, CallError> {
        if let Some(path) = self.settings.path().filter(|_| self.reserves) {
            reserve_blocks(path, self.bytes)?;
        }
        if let Some(rbd) = self.settings.rbd() {
            self.ceph.client_with_room(&self.config, &rbd.pool)?;
        }

        let grown = self.grows.then(|| self.volume.grown(self.bytes)).transpose();
        let grown = grown.map_err(|error| CallError::refused(format!("volume {}: {error}", self.settings.name)))?;
        if let Some(grown) = grown.as_ref().filter(|_| self.settings.rbd().is_some()) {
            self.ceph.note_growth(&self.config, &self.settings, grown.info.geometry.bytes())?;
        }
        Ok(grown)
    }
}

/// Also reserves the blocks that reserved volumes lack. A disk that hangs fails the change, so that others go on.
pub(super) fn grow_disks(
    old_config: &Config,
    config: &Arc<Config>,
    plan: &Plan,
    inventory: &Inventory,
    prepared: &mut Prepared,
    Opener { state, pools, .. }: &mut Opener,
) -> Result<(), CallError> {
    for ((settings, source), (_, next)) in config.volumes.iter().zip(&plan.volumes).zip(&mut prepared.volumes) {
        let (&Source::Kept(index), NextVolume::Kept { reshaped, reopens }) = (source, next) else { continue };
        let old = &inventory.volumes[index].1;
        let bytes = settings.bytes().unwrap_or(0).max(old.info.geometry.bytes());
        let grows = bytes > old.info.geometry.bytes() && !*reopens;
        let reserves = settings.is_reserved() && (grows || !old_config.volumes[index].is_reserved());
        if (settings.path().is_none() && settings.rbd().is_none()) || !old.info.online || !(grows || reserves) {
            continue;
        }
        let growth = Growth {
            volume: old.clone(),
            settings: settings.clone(),
            bytes,
            grows,
            reserves,
            config: config.clone(),
            ceph: pools.ceph.clone(),
        };
        let answer = fan_out("grow", vec![growth], OPEN_WITHIN, Growth::run).pop().flatten();
        let no_answer = || CallError::refused(format!("volume {}: {NO_ANSWER}", settings.name));
        let Some(grown) = answer.ok_or_else(no_answer)?? else { continue };
        let uuid = uuid::Uuid::from_bytes(old.info.identity.0);
        match config.dir_of(settings) {
            Some(dir) => state.note_pooled(&settings.name, PooledDisk::new(uuid, grown.info.geometry, &dir)),
            None => state.set_geometry(uuid, grown.info.geometry),
        }
        *reshaped = Some(Arc::new(grown));
    }
    Ok(())
}
