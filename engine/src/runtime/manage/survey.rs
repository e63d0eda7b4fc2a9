//! Looks at the files that a change would open or close, so that its plan can say what becomes of them.

use std::collections::HashMap;
use std::fs::{self, Metadata};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tiderace_bdev::{Finding, Origin, Volume};
use tiderace_config::files::disk_key;
use tiderace_config::text::printable_path;
use tiderace_config::{self as config, Config, Facts, format_size};
use uuid::Uuid;

use crate::control::Inventory;
use crate::fan_out::fan_out;
use crate::state::Disks;

/// A file system that takes longer does not hold up the change.
const ANSWERED_WITHIN: Duration = Duration::from_secs(2);

enum Question {
    /// About the old config's volume with this index.
    Open(usize, Arc<Volume>),
    /// About the path of the new config's.
    Path(usize),
}

enum Answer {
    Open { index: usize, metadata: Option<Metadata>, finding: Option<Finding> },
    Path(Found),
}

/// What is at the path of one of the new config's volumes.
struct Found {
    index: usize,
    metadata: Option<Metadata>,
    origin: Option<Origin>,
    fate: String,
    /// The remembered disk that it is in fact, and not as a copy or by a `uuid` in the config.
    disk: Option<Uuid>,
}

/// A volume whose disk has come to lie at its new path.
pub(super) struct Move {
    pub old_index: usize,
    pub new_index: usize,
    pub origin: Origin,
}

/// Whether the open disk of `old` would stay open for `new`.
fn stays_open(old: &config::Volume, new: &config::Volume) -> bool {
    let settings =
        |it: &config::Volume| (it.uuid, it.read_only, it.is_reserved(), it.sets_block_size.then_some(it.block_size));
    settings(old) == settings(new)
}

fn ask(question: Question, old: &Config, new: &Config, disks: &Disks) -> Answer {
    match question {
        Question::Open(index, volume) => {
            // Afresh, since the file may have been deleted after the last periodic check.
            let finding = old.volumes[index].path().and_then(|path| volume.check_disk(path, None));
            Answer::Open { index, metadata: volume.metadata(), finding }
        }
        Question::Path(index) => {
            let volume = &new.volumes[index];
            let metadata = volume.path().and_then(|path| fs::metadata(path).ok());
            if let Some(pool) = volume.pool() {
                let fate = fate_in_pool(volume, pool, metadata.as_ref());
                return Answer::Path(Found { index, metadata: None, fate, origin: None, disk: None });
            }
            let origin = volume.path().and_then(Origin::of);
            let disk = origin.as_ref().and_then(|origin| {
                let disk = disks.recall(new, volume, origin).ok()??;
                (!disk.is_restored && disks.last_uuid(new, volume, origin) == Some(disk.uuid)).then_some(disk.uuid)
            });
            Answer::Path(Found { index, metadata, fate: fate(new, volume, origin.as_ref(), disks), origin, disk })
        }
    }
}

/// Adds what it finds to `facts`. A volume that keeps its name, its path and how it is opened is not looked at.
pub(super) fn survey(
    old: &Arc<Config>,
    new: &Arc<Config>,
    inventory: &Inventory,
    disks: Arc<Disks>,
    facts: &mut Facts,
) -> Vec<Move> {
    let mut arriving = by_path(new);
    let mut served_paths = Vec::from_iter(new.volumes.iter().map(|_| None));
    let mut questions = Vec::new();
    // The offline volumes whose paths are given up, by their uuid.
    let mut awaited = HashMap::new();
    for (index, (settings, (_, volume))) in old.volumes.iter().zip(&inventory.volumes).enumerate() {
        let Some(path) = settings.path() else { continue };
        let successor = arriving.get(path).copied();
        if let Some(successor) = successor {
            served_paths[successor] = Some(index);
        }
        let namesake = successor.map(|it| &new.volumes[it]).filter(|it| it.name == settings.name);
        if namesake.is_some() {
            arriving.remove(path);
        }
        facts.block_sizes.insert(index, volume.info.geometry.block_size);
        if !volume.info.online {
            facts.offline.insert(index);
            if successor.is_none() {
                awaited.insert(facts.volumes[index].0, index);
            }
        } else if !namesake.is_some_and(|next| stays_open(settings, next)) {
            questions.push(Question::Open(index, volume.clone()));
        }
    }
    questions.extend(arriving.into_values().map(Question::Path));
    let configs = (old.clone(), new.clone());
    let answers = fan_out("survey", questions, ANSWERED_WITHIN, move |it| ask(it, &configs.0, &configs.1, &disks));

    // Those that may be about to close, by their key, and their time of modification by their uuid.
    let mut open_disks = HashMap::new();
    let mut last_writes = HashMap::new();
    let mut found = Vec::new();
    for answer in answers.into_iter().flatten() {
        match answer {
            Answer::Open { index, metadata, finding } => {
                match finding {
                    Some(Finding::Stale { .. }) => _ = facts.stale.insert(index),
                    Some(Finding::Moved) => _ = facts.astray.insert(index),
                    _ => {}
                }
                let Some(metadata) = metadata else { continue };
                // A file that is taken out of its pool leaves its identity there.
                if !old.volumes[index].is_pooled() {
                    open_disks.insert(disk_key(&metadata), index);
                }
                if let Some(at) = last_write(&metadata) {
                    last_writes.insert(facts.volumes[index].0, at);
                }
            }
            Answer::Path(it) => found.push(it),
        }
    }
    // A disk that is still served from its own path has not moved, whatever other paths lead to it.
    found.sort_by_key(|it| (served_paths[it.index].is_none(), it.index));
    let mut moves = Vec::new();
    for Found { index, metadata, origin, fate, disk } in found {
        let volume = &new.volumes[index];
        let open = metadata.as_ref().and_then(|it| open_disks.remove(&disk_key(it)));
        let closed = || if served_paths[index].is_none() { awaited.remove(&disk?) } else { None };
        match open.or_else(closed).filter(|&old| served_paths[index] != Some(old)).zip(origin) {
            Some((old_index, origin)) => {
                let path = volume.path().map(printable_path).unwrap_or_default();
                let fate = if open.is_some() { format!("its open disk is at {path} now") } else { fate };
                facts.new_files.insert(index, fate);
                facts.moved.insert(index, old_index);
                facts.stale.remove(&old_index);
                facts.astray.remove(&old_index);
                moves.push(Move { old_index, new_index: index, origin });
            }
            None if served_paths[index].is_some() => {}
            None => {
                facts.new_files.insert(index, fate);
                let original = volume.uuid.and_then(|uuid| last_writes.get(&uuid));
                if metadata.as_ref().and_then(last_write).is_some_and(|copied| original > Some(&copied)) {
                    facts.outdated_copies.insert(index);
                }
            }
        }
    }
    moves
}

/// A device does not tell.
fn last_write(metadata: &Metadata) -> Option<SystemTime> {
    if metadata.is_file() { metadata.modified().ok() } else { None }
}

fn by_path(config: &Config) -> HashMap<&Path, usize> {
    config.volumes.iter().enumerate().filter_map(|(index, volume)| Some((volume.path()?, index))).collect()
}

fn fate_in_pool(volume: &config::Volume, pool: &str, file: Option<&Metadata>) -> String {
    match (file, volume.bytes()) {
        (Some(file), _) => adoption_in_pool(pool, file.len()),
        (None, Some(bytes)) => creation_in_pool(pool, bytes),
        (None, None) => format!("it is not in pool {pool}"),
    }
}

pub fn adoption_in_pool(pool: &str, bytes: u64) -> String {
    format!("adopts the one in pool {pool} with its {} of data", format_size(bytes))
}

pub fn creation_in_pool(pool: &str, bytes: u64) -> String {
    format!("creates it in pool {pool} with {}", format_size(bytes))
}

/// What serving this volume would do with its path.
fn fate(config: &Config, volume: &config::Volume, origin: Option<&Origin>, disks: &Disks) -> String {
    let path = volume.path().unwrap_or(Path::new(""));
    let shown = printable_path(path);
    let Some(origin) = origin else {
        return match volume.bytes() {
            Some(bytes) if !volume.read_only && !disks.knows(config, volume) => {
                format!("creates {shown} with {}", format_size(bytes))
            }
            _ => format!("{shown} is missing"),
        };
    };
    let data = match origin {
        Origin::File(file) => format!("its {} of data", format_size(file.bytes)),
        Origin::Device(_) => "its data".to_owned(),
    };
    match disks.recall(config, volume, origin) {
        Ok(Some(disk)) if volume.uuid.is_none_or(|uuid| uuid == disk.uuid) => {
            format!("adopts {shown} with {data}, as the disk that it was")
        }
        Ok(_) => format!("adopts {shown} with {data}, as a new disk"),
        Err(offline) => format!("stays offline, as {}", offline.reason),
    }
}
