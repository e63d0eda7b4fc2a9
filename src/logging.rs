//! Logs, written by a thread of their own: a standard error that nobody reads must not stop the control core.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, fmt, reload};

const QUEUED_LINES: usize = 4096;
/// Short, because it comes after a shutdown that may have used up its time.
const FLUSH_WITHIN: Duration = Duration::from_millis(200);

enum Item {
    Line(Vec<u8>),
    Flush(SyncSender<()>),
}

#[derive(Clone)]
pub struct Log {
    queue: SyncSender<Item>,
    dropped: Arc<AtomicU64>,
    level: reload::Handle<LevelFilter, Registry>,
    json: bool,
}

impl Log {
    /// Sends `tracing`'s events to standard error from here on.
    pub fn start(level: tracing::Level, json: bool) -> io::Result<Self> {
        let (queue, items) = mpsc::sync_channel(QUEUED_LINES);
        let (filter, level) = reload::Layer::new(LevelFilter::from_level(level));
        let log = Self { queue, dropped: Arc::default(), level, json };
        let dropped = log.dropped.clone();
        std::thread::Builder::new().name("log".into()).spawn(move || {
            // There is nowhere to report that standard error has failed.
            for item in items {
                let count = dropped.swap(0, Ordering::Relaxed);
                if count > 0 {
                    tracing::warn!("{count} log lines were dropped because standard error was not being read");
                }
                match item {
                    Item::Line(line) => {
                        let _ = io::stderr().write_all(&line);
                    }
                    Item::Flush(done) => {
                        let _ = done.try_send(());
                    }
                }
            }
        })?;
        let writer = log.clone();
        let lines = fmt::layer().with_target(false).with_writer(move || writer.clone());
        let lines = if json { lines.json().flatten_event(true).boxed() } else { lines.boxed() };
        tracing_subscriber::registry().with(filter).with(lines).init();
        Ok(log)
    }

    /// Gives the level that is then in force.
    pub fn set_level(&self, level: Option<tracing::Level>) -> String {
        if let Some(level) = level {
            let _ = self.level.reload(level);
        }
        self.level.clone_current().map(|level| level.to_string()).unwrap_or_default()
    }

    /// The error that ends the process.
    pub fn last_words(&mut self, error: &dyn std::fmt::Display) {
        if self.json {
            tracing::error!("{error}");
        } else {
            let _ = self.write(format!("tiderace: {error}\n").as_bytes());
        }
    }

    /// Waits briefly for the lines so far to be written.
    pub fn settle(&self) {
        let (done, written) = mpsc::sync_channel(1);
        if self.queue.try_send(Item::Flush(done)).is_ok() {
            let _ = written.recv_timeout(FLUSH_WITHIN);
        }
    }
}

impl Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.queue.try_send(Item::Line(line.into())).is_err() {
            self.dropped.fetch_add(1, Ordering::Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
