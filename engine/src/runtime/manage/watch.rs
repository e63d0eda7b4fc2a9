//! Tells whether the config's file holds what is in force. It looks on a thread of its own, as that disk may hang.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, UNIX_EPOCH};
use std::{io, thread};

use schemars::JsonSchema;
use serde::Serialize;
use tiderace_config as config;

use super::request::{Current, bare_text};
use crate::lock;

const ANSWERED_WITHIN: Duration = Duration::from_millis(500);
const WAITING_CALLERS: usize = 32;
/// File times are coarse, so a file that was changed more recently may change again and keep its times.
const SETTLED_AFTER: Duration = Duration::from_secs(2);

#[derive(Clone, Default, Serialize, JsonSchema)]
#[serde(tag = "state", content = "reason", rename_all = "snake_case")]
pub enum FileState {
    #[default]
    Applied,
    Edited,
    /// We are writing it.
    Changing,
    Unknown(String),
}

/// While this stays the same, so does the answer.
#[derive(PartialEq)]
struct Version {
    generation: u64,
    inode: u64,
    bytes: u64,
    changed: Duration,
}

impl Version {
    /// `None` if the file has not settled.
    fn of(file: &Metadata, generation: u64) -> Option<Self> {
        let changed = Duration::new(file.ctime().try_into().ok()?, file.ctime_nsec().try_into().ok()?);
        let is_settled = UNIX_EPOCH.elapsed().is_ok_and(|now| now > changed + SETTLED_AFTER);
        is_settled.then_some(Self { generation, inode: file.ino(), bytes: file.len(), changed })
    }
}

pub(super) struct FileWatch {
    callers: SyncSender<SyncSender<FileState>>,
    /// Odd while a change is between its save and being in force.
    changes: AtomicU64,
}

impl FileWatch {
    pub fn start(file: PathBuf, current: Arc<Mutex<Arc<Current>>>) -> io::Result<Arc<Self>> {
        let (callers, calls) = mpsc::sync_channel::<SyncSender<FileState>>(WAITING_CALLERS);
        thread::Builder::new().name("config-watch".into()).spawn(move || {
            let mut last = (None, FileState::Applied);
            for caller in calls {
                let current = lock(&current).clone();
                let version = fs::metadata(&file).ok().and_then(|it| Version::of(&it, current.generation));
                if version.is_none() || version != last.0 {
                    last = (version, compare(&file, &current));
                }
                _ = caller.try_send(last.1.clone());
            }
        })?;
        Ok(Arc::new(Self { callers, changes: AtomicU64::new(0) }))
    }

    /// Runs what saves a change and puts it in force. Meanwhile the file's new text is no edit.
    pub fn while_changing<T>(&self, change: impl FnOnce() -> T) -> T {
        self.changes.fetch_add(1, Ordering::SeqCst);
        let outcome = change();
        self.changes.fetch_add(1, Ordering::SeqCst);
        outcome
    }

    pub fn look(&self) -> FileState {
        let before = self.changes.load(Ordering::SeqCst);
        let (reply, answer) = mpsc::sync_channel(1);
        _ = self.callers.try_send(reply);
        match answer.recv_timeout(ANSWERED_WITHIN) {
            Ok(FileState::Edited) if before % 2 == 1 || self.changes.load(Ordering::SeqCst) != before => {
                FileState::Changing
            }
            Ok(state) => state,
            Err(_) => FileState::Unknown("it cannot be read in time; check its disk".into()),
        }
    }
}

fn compare(file: &Path, current: &Current) -> FileState {
    match config::read_text(file).map(bare_text) {
        Ok(text) if text == current.text => FileState::Applied,
        Ok(_) => FileState::Edited,
        Err(error) => FileState::Unknown(error.without_place().into()),
    }
}
