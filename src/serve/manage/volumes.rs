//! Gets the volumes of a change ready, while the old ones serve.

use std::collections::HashMap;
use std::sync::Arc;

use tiderace_bdev::{Geometry, Volume, VolumeInfo};
use tiderace_config::{self as config, Config, Plan, Source};
use tiderace_engine::control::{Inventory, NextVolume};
use tiderace_engine::room;
use tiderace_engine::state::State;

use crate::serve::cores::{explain_no_memory, worst_pages};
use crate::serve::disks::Known;
use crate::serve::limits;
use crate::serve::volumes::Opener;

/// Each has an entry, with its slot, for each of the config's volumes.
#[derive(Default)]
pub(super) struct Prepared {
    pub volumes: Vec<(u16, NextVolume)>,
    pub known: Vec<(u16, Option<Known>)>,
}

fn reshape(old: &Volume, settings: &config::Volume, info: VolumeInfo, config: &Config) -> Result<Arc<Volume>, String> {
    let explain =
        |error| explain_no_memory(&format!("volume {}", settings.name), info.geometry.bytes(), &error, config);
    old.reshaped(info, worst_pages(config)).map(Arc::new).map_err(explain)
}

fn keep(old: &Volume, settings: &config::Volume, config: &Config) -> Result<NextVolume, String> {
    let differs = !settings.agrees_with(&old.info);
    let Some(bytes) = settings.bytes().filter(|_| settings.path().is_none()) else {
        // The disk is closed before it is opened afresh, and that must not fail.
        if let Some(path) = settings.path().filter(|_| old.info.online && old.info.read_only && !settings.read_only) {
            tiderace_bdev::check_writable(path).map_err(|error| format!("volume {}: {error}", settings.name))?;
        }
        let bytes = old.info.geometry.bytes();
        if differs && old.info.online && (settings.bytes() > Some(bytes) || bytes < settings.block_size.into()) {
            return Err(format!(
                "volume {}: grow it in a change of its own, before read_only or block_size",
                settings.name
            ));
        }
        return Ok(NextVolume::Kept { reshaped: None, reopens: differs });
    };
    let info =
        VolumeInfo { geometry: Geometry::new(bytes, settings.block_size), read_only: settings.read_only, ..old.info };
    let reshaped = (differs || bytes != old.info.geometry.bytes()).then(|| reshape(old, settings, info, config));
    Ok(NextVolume::Kept { reshaped: reshaped.transpose()?, reopens: false })
}

pub(super) fn open(opener: &mut Opener, plan: &Plan, inventory: &Inventory) -> Result<Prepared, String> {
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
    limits::check_memory(more_ram.fold(0, u64::saturating_add), room::RESERVE_BYTES)?;

    let fresh = all().filter(|(_, source)| !matches!(source, Source::Kept(_)));
    let mut opened = opener.open(&Vec::from_iter(fresh.map(|(it, source)| (it, old(source))))).into_iter();
    let (mut vacant, mut prepared, mut owners) = (inventory.vacant_slots.iter(), Prepared::default(), HashMap::new());
    for (settings, source) in all() {
        let (slot, identity, next, known) = if let Source::Kept(index) = *source {
            let (slot, old) = &inventory.volumes[index];
            opener.state.note_name(uuid::Uuid::from_bytes(old.info.identity.0), &settings.name);
            (*slot, old.info.identity, keep(old, settings, config)?, None)
        } else {
            let (setup, known) = opened.next().expect("each fresh volume has an outcome")?;
            let slot = vacant
                .next()
                .ok_or("too many removed volumes are still waiting for their disks; see `tiderace status`")?;
            (*slot, setup.volume.info.identity, NextVolume::New(setup), Some(known))
        };
        if let Some(other) = owners.insert(identity.0, &settings.name) {
            return Err(format!(
                "volumes {other} and {} are the same disk, or have one uuid; keep only one",
                settings.name
            ));
        }
        prepared.volumes.push((slot, next));
        prepared.known.push((slot, known));
    }
    Ok(prepared)
}

pub(super) fn grow_disks(
    config: &Config,
    plan: &Plan,
    inventory: &Inventory,
    prepared: &mut Prepared,
    state: &mut State,
) -> Result<(), String> {
    for ((settings, source), (_, next)) in config.volumes.iter().zip(&plan.volumes).zip(&mut prepared.volumes) {
        let (&Source::Kept(index), NextVolume::Kept { reshaped, reopens: false }) = (source, next) else { continue };
        let old = &inventory.volumes[index].1;
        let VolumeInfo { geometry, online, .. } = old.info;
        if let Some(bytes) =
            settings.bytes().filter(|&bytes| online && old.info.has_write_cache() && bytes > geometry.bytes())
        {
            let bytes = old.grow_disk(bytes).map_err(|error| format!("volume {}: {error}", settings.name))?;
            let geometry = Geometry { blocks: bytes / u64::from(geometry.block_size), ..geometry };
            state.set_geometry(uuid::Uuid::from_bytes(old.info.identity.0), geometry);
            *reshaped = Some(reshape(old, settings, VolumeInfo { geometry, ..old.info }, config)?);
        }
    }
    Ok(())
}
