//! Looks at the pools each second: opens those that have become free, and warns of those that are filling.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;
use std::{io, thread};

use tiderace_bdev::backends::file::Space;
use tiderace_config::{self as config, format_size_roughly};

use super::disks::KernelDisks;
use super::error::CallError;
use super::handle::Handle;
use super::manage::{Manager, Submitted};
use crate::lock;
use crate::status::StoragePool;

const LOOK_EVERY: Duration = Duration::from_secs(1);
const ANSWERED_WITHIN: Duration = Duration::from_secs(2);
/// A pool that hovers at its mark is warned of once.
const PERCENT_BELOW_TO_CLEAR: u8 = 2;

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Level {
    #[default]
    Fine,
    Filling,
    /// It has no room for copies, and little for writes.
    Full,
    Offline,
}

/// Its thread ends when this is dropped.
pub(super) struct PoolWatch {
    _alive: Sender<()>,
}

impl PoolWatch {
    pub fn start(handle: Handle, manager: Manager, disks: KernelDisks) -> io::Result<Self> {
        let (alive, ended) = mpsc::channel();
        thread::Builder::new().name("pool-watch".into()).spawn(move || {
            let mut levels = HashMap::new();
            let mut ceph_levels = HashMap::new();
            let mut wait = Duration::ZERO;
            let mut refresh = None;
            while ended.recv_timeout(wait) == Err(RecvTimeoutError::Timeout) {
                wait = LOOK_EVERY;
                let Some(_pass) = handle.moratorium.pass_within(Duration::ZERO) else { continue };
                disks.pools.tend(ANSWERED_WITHIN);
                report_levels(&mut levels, &handle);
                report_ceph_levels(&mut ceph_levels, &handle);
                if let Err(error) = serve_replaced(&mut refresh, &manager, &disks) {
                    tracing::warn!("a volume cannot be served as its pool has it now: {error}");
                }
                disks.save_overdue(ANSWERED_WITHIN);
            }
        })?;
        Ok(Self { _alive: alive })
    }
}

/// One change is asked for at a time, and never waited for, since the config's disk may hang.
fn serve_replaced(refresh: &mut Option<Submitted>, manager: &Manager, disks: &KernelDisks) -> Result<(), CallError> {
    if let Some(made) = refresh.as_ref().and_then(|submitted| submitted.made(Duration::ZERO)) {
        *refresh = None;
        made?;
    }
    if refresh.is_none() && !lock(&disks.replaced).is_empty() {
        *refresh = Some(manager.refresh()?);
    }
    Ok(())
}

fn report_levels(levels: &mut HashMap<PathBuf, Level>, handle: &Handle) {
    let Some(config) = handle.pools.config() else { return };
    let spaces = handle.pools.ask_each(ANSWERED_WITHIN, |pool| pool.space().map_err(|error| error.to_string()));
    levels.retain(|dir, _| spaces.contains_key(dir));
    for pool in &config.pools {
        let Some(space) = spaces.get(&pool.dir).cloned().map(Result::flatten) else { continue };
        let before = levels.get(&pool.dir).copied().unwrap_or_default();
        let level = space.as_ref().map_or(Level::Offline, |space| level_of(space, pool, before));
        levels.insert(pool.dir.clone(), level);
        if level == before {
            continue;
        }
        let name = &pool.name;
        let space = match space {
            Ok(space) => space,
            Err(why) => {
                handle.note_event("pool_offline", true, format!("pool {name} is offline: {why}"));
                continue;
            }
        };
        let [free, total] = [space.free_bytes, space.total_bytes].map(format_size_roughly);
        let has = format!("pool {name} has {free} of {total} free");
        let fix = "remove snapshots or volumes, move a volume away, or grow its file system";
        match level {
            Level::Full => {
                handle.note_event("pool_full", true, format!("{has}, so writes to thin volumes may fail; {fix}"))
            }
            Level::Filling => handle.note_event("pool_filling", true, format!("{has}; before it is full, {fix}")),
            Level::Fine | Level::Offline => handle.note_event("pool_online", false, format!("{has}, and is online")),
        }
    }
}

/// `levels` is by the pool's name.
fn report_ceph_levels(levels: &mut HashMap<String, Level>, handle: &Handle) {
    let Some(config) = handle.pools.config() else { return };
    let before = std::mem::take(levels);
    for StoragePool { name, state, reason, total_bytes, free_bytes, .. } in handle.pools.ceph.pools() {
        let before = before.get(&name).copied().unwrap_or_default();
        let slack = if before == Level::Filling { PERCENT_BELOW_TO_CLEAR } else { 0 };
        let free_percent = config.ceph_pool(&name).map_or(0, |pool| 100 - pool.warn_percent) + slack;
        let [free, total] = [free_bytes, total_bytes].map(format_size_roughly);
        let (level, kind, text) = match reason {
            Some(why) if state == "offline" => {
                (Level::Offline, "pool_offline", format!("pool {name} is offline: {why}"))
            }
            Some(why) => (Level::Full, "pool_full", format!("pool {name}: {why}")),
            None if free_bytes < total_bytes / 100 * u64::from(free_percent) => (
                Level::Filling,
                "pool_filling",
                format!("pool {name} has {free} of {total} free; before it is full, add OSDs or delete data"),
            ),
            None => (Level::Fine, "pool_online", format!("pool {name} is online")),
        };
        if level != before {
            handle.note_event(kind, level != Level::Fine, text);
        }
        levels.insert(name, level);
    }
}

fn level_of(space: &Space, pool: &config::Pool, before: Level) -> Level {
    let of_total = |percent: u8| space.total_bytes / 100 * u64::from(percent);
    let slack = |level: Level| if before == level { of_total(PERCENT_BELOW_TO_CLEAR) } else { 0 };
    if !space.can_spare(slack(Level::Full)) {
        Level::Full
    } else if space.free_bytes < of_total(100 - pool.warn_percent) + slack(Level::Filling) {
        Level::Filling
    } else {
        Level::Fine
    }
}
