//! Pools: folders of raw files, each with all else that its volume or snapshot needs.
//!
//! ```text
//! pool.json               its format, and the lock of the process that serves it
//! db/disk.raw             a volume: its data, `volume.json` and its reservations
//! db@monday/disk.raw      a snapshot, with the same
//! .drafts/                what is being made or deleted
//! ```

mod draft;
mod error;
mod handover;
mod pool;
mod record;
mod recovery;
mod report;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tiderace_config::Config;
use tiderace_config::text::printable_path;
use uuid::Uuid;

pub use self::draft::{Draft, Placed};
pub use self::error::{PoolError, failed, is_full};
pub use self::pool::{Create, Image, Pool};
pub use self::record::{POOL_FILE, Pending, Record, SnapshotRecord};
use self::recovery::Recovery;
pub use self::report::{Usage, describe_snapshot};
use crate::ceph::Ceph;
use crate::fan_out::fan_out;
use crate::lock;

struct Entry {
    /// An error says why it is not open.
    pool: Result<Arc<Pool>, String>,
    create: Create,
    is_opening: bool,
    /// When each call that has yet to return was made.
    calls: Vec<Instant>,
}

#[derive(Default)]
struct Table {
    config: Option<Arc<Config>>,
    /// By folder, so that a pool stays open under another name.
    entries: BTreeMap<PathBuf, Entry>,
}

/// The pools of one engine. Its lock is never held while a disk is asked anything.
#[derive(Clone, Default)]
pub struct Pools {
    /// Those that are folders.
    table: Arc<Mutex<Table>>,
    pub(crate) ceph: Ceph,
}

fn no_answer(dir: &Path) -> String {
    PoolError::NoAnswer(dir.into()).to_string()
}

impl Pools {
    /// Opens those of a config's pools that are new. [`Self::put_in_force`] must follow, with this config or the old one.
    pub fn open_new(&self, config: &Arc<Config>, create: impl Fn(&Path) -> Create, within: Duration) -> Vec<PathBuf> {
        let mut table = lock(&self.table);
        let dirs = config.pools.iter().map(|pool| pool.dir.clone());
        let new = Vec::from_iter(dirs.filter(|dir| !table.entries.contains_key(dir)));
        for dir in &new {
            let entry = Entry { pool: Err(no_answer(dir)), create: create(dir), is_opening: false, calls: Vec::new() };
            table.entries.insert(dir.clone(), entry);
        }
        drop(table);
        self.open(new.clone(), config, within);
        new
    }

    /// Lets go of the pools that this config does not have.
    pub fn put_in_force(&self, config: &Arc<Config>) {
        self.ceph.put_in_force(config);
        let mut table = lock(&self.table);
        table.config = Some(config.clone());
        let is_absent = |dir: &PathBuf, _: &mut Entry| config.pools.iter().all(|pool| pool.dir != *dir);
        let closed = Vec::from_iter(table.entries.extract_if(.., is_absent));
        drop(table);
        drop(closed);
    }

    /// `None` before the start and after the stop.
    pub fn config(&self) -> Option<Arc<Config>> {
        lock(&self.table).config.clone()
    }

    /// Closes the pools whose folders have gone, and tries to open those that are closed.
    pub fn tend(&self, within: Duration) {
        let Some(config) = self.config() else { return };
        for (dir, is_in_place) in self.ask_each(within, |pool| pool.is_in_place()) {
            if is_in_place == Ok(false) {
                let why = format!("{} is no longer the folder that was opened; mount it again", printable_path(&dir));
                let _closed =
                    lock(&self.table).entries.get_mut(&dir).map(|it| std::mem::replace(&mut it.pool, Err(why)));
            }
        }
        let dirs = config.pools.iter().map(|pool| pool.dir.clone());
        self.open(dirs.filter(|dir| self.get(dir).is_err()).collect(), &config, within);
    }

    fn open(&self, dirs: Vec<PathBuf>, config: &Arc<Config>, within: Duration) {
        let pools = self.clone();
        fan_out("pool-open", dirs, within, move |dir| pools.open_one(&dir));
        let open = self.all_open();
        let unsettled = Vec::from_iter(open.iter().filter(|pool| !lock(&pool.undecided).is_empty()).cloned());
        let config = config.clone();
        fan_out("pool-open", unsettled, within, move |pool| Recovery { config: &config, open: &open }.run(&pool));
    }

    fn open_one(&self, dir: &Path) {
        let begin = |entry: &mut Entry| {
            let is_due = entry.pool.is_err() && !entry.is_opening;
            entry.is_opening |= is_due;
            is_due.then_some(entry.create)
        };
        let Some(create) = lock(&self.table).entries.get_mut(dir).and_then(begin) else { return };
        let pool = Pool::open(dir, create).map_err(|error| error.to_string()).map(|(pool, left)| {
            if !left.is_empty() {
                // A file of many extents takes seconds.
                let delete = move || left.iter().for_each(|folder| draft::delete_draft(folder));
                _ = std::thread::Builder::new().name("pool-drafts".into()).spawn(delete);
            }
            Arc::new(pool)
        });
        if let Some(entry) = lock(&self.table).entries.get_mut(dir) {
            entry.is_opening = false;
            if pool.is_ok() {
                entry.create = Create::Nothing;
            }
            entry.pool = pool;
        }
    }

    /// An error says why it is not open.
    pub fn get(&self, dir: &Path) -> Result<Arc<Pool>, String> {
        lock(&self.table).entries.get(dir).map_or_else(|| Err("it has been removed".into()), |entry| entry.pool.clone())
    }

    pub fn all_open(&self) -> Vec<Arc<Pool>> {
        lock(&self.table).entries.values().filter_map(|entry| entry.pool.clone().ok()).collect()
    }

    /// Whether the pool is open, and certain not to have this name. Does not wait.
    pub fn lacks(&self, dir: &Path, name: &str) -> bool {
        self.get(dir).is_ok_and(|pool| !pool.may_have(name))
    }

    fn find_all(&self, name: &str, likeliest: Option<&Path>) -> Result<Vec<(Arc<Pool>, Image)>, PoolError> {
        let mut found = Vec::new();
        for pool in
            self.all_open().into_iter().filter(|pool| pool.may_have(name) || Some(pool.dir.as_path()) == likeliest)
        {
            found.extend(pool.image(name)?.map(|image| (pool, image)));
        }
        Ok(found)
    }

    /// Looks in `likeliest`, and in the pools that have the name. It may wait for those.
    pub fn find(&self, name: &str, likeliest: Option<&Path>) -> Result<Option<(Arc<Pool>, Image)>, PoolError> {
        let mut found = self.find_all(name, likeliest)?;
        if let [(_, one), (_, other), ..] = &found[..] {
            return Err(PoolError::Twice(one.folder.clone(), other.folder.clone()));
        }
        Ok(found.pop())
    }

    /// Refuses a file with this name and identity that has been moved `moves` times, if a pool has a later one.
    pub fn check_is_latest(&self, name: &str, uuid: Uuid, moves: u64, own_dir: Option<&Path>) -> Result<(), PoolError> {
        let others =
            self.all_open().into_iter().filter(|pool| pool.may_have(name) && Some(pool.dir.as_path()) != own_dir);
        let mut images = others.filter_map(|pool| pool.image(name).ok()?);
        match images.find(|image| image.record.uuid == uuid && image.record.moves > moves) {
            Some(later) => Err(PoolError::Outdated(later.folder)),
            None => Ok(()),
        }
    }

    /// Asks all pools at once, by their folders. One that still owes an earlier answer is not asked.
    pub fn ask_each<T: Send + 'static>(
        &self,
        within: Duration,
        ask: impl Fn(&Pool) -> T + Send + Sync + 'static,
    ) -> BTreeMap<PathBuf, Result<T, String>> {
        let dirs = Vec::from_iter(lock(&self.table).entries.keys().cloned());
        let pools = self.clone();
        let answers = fan_out("pool-ask", dirs.clone(), within, move |dir| {
            let pool = pools.get(&dir)?;
            let began = Instant::now();
            pools.note_call(&dir, |calls| {
                let is_prompt = calls.iter().all(|earlier| earlier.elapsed() < within);
                calls.extend(is_prompt.then_some(began));
                is_prompt
            })?;
            let answer = ask(&pool);
            _ = pools.note_call(&dir, |calls| calls.extract_if(.., |call| *call == began).next().is_some());
            Ok(answer)
        });
        let with_dir = |(dir, answer): (PathBuf, Option<_>)| {
            let answer = answer.unwrap_or_else(|| Err(no_answer(&dir)));
            (dir, answer)
        };
        dirs.into_iter().zip(answers).map(with_dir).collect()
    }

    fn note_call(&self, dir: &Path, note: impl FnOnce(&mut Vec<Instant>) -> bool) -> Result<(), String> {
        let is_noted = lock(&self.table).entries.get_mut(dir).is_some_and(|entry| note(&mut entry.calls));
        if is_noted { Ok(()) } else { Err(no_answer(dir)) }
    }

    /// Lets the next process have the pools, even if a stuck disk keeps this one's descriptors open.
    pub fn give_up(&self) {
        self.ceph.give_up();
        let table = std::mem::take(&mut *lock(&self.table));
        for pool in table.entries.values().filter_map(|entry| entry.pool.as_ref().ok()) {
            pool.unlock();
        }
    }
}
