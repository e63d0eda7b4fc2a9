//! Flushes a pool's file system often while a copy is made there, so that no one flush has much to do.
//!
//! A disk may take no write while it empties its cache, nor XFS while it commits its journal. One flush at the end would
//! hold the hosts up for all that they and the copier have written meanwhile.

use std::io;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use super::Result;
use super::table::no_thread;
use crate::pools::Draft;

/// It rests for as long as the last flush took, so that a slow disk has time for its hosts, within these bounds.
const SHORTEST_REST: Duration = Duration::from_millis(20);
const LONGEST_REST: Duration = Duration::from_millis(200);

/// Its thread ends when this is dropped. Nothing waits for that, as the disk may hang.
pub(super) struct Flusher {
    _running: Sender<()>,
    /// A disk that has failed a flush may have lost its cache, and a later flush would not say so.
    pub error: Arc<OnceLock<io::Error>>,
}

impl Flusher {
    pub fn start(draft: &Draft) -> Result<Self> {
        // Not the copy's own file, of which btrfs would log every extent each time.
        let folder = draft.open_folder()?;
        let (running, ended) = mpsc::channel();
        let error = Arc::new(OnceLock::new());
        let first_error = error.clone();
        let flush_often = move || {
            let mut rest = SHORTEST_REST;
            while ended.recv_timeout(rest) == Err(RecvTimeoutError::Timeout) {
                let began = Instant::now();
                // A file system skips the flush of a folder that has not changed.
                _ = folder.set_modified(SystemTime::now());
                if let Err(error) = folder.sync_all() {
                    _ = first_error.set(error);
                    return;
                }
                rest = began.elapsed().clamp(SHORTEST_REST, LONGEST_REST);
            }
        };
        thread::Builder::new().name("flusher".into()).spawn(flush_often).map_err(|error| no_thread(&error))?;
        Ok(Self { _running: running, error })
    }
}
