//! Logs, written by a thread of their own: a standard error that nobody reads must not stop the control core.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;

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
}

impl Log {
    /// Sends `tracing`'s events to standard error from here on.
    pub fn start(level: tracing::Level) -> io::Result<Self> {
        let (queue, items) = mpsc::sync_channel(QUEUED_LINES);
        let log = Self { queue, dropped: Arc::default() };
        let dropped = log.dropped.clone();
        std::thread::Builder::new().name("log".into()).spawn(move || {
            // There is nowhere to report that standard error has failed.
            for item in items {
                if let count @ 1.. = dropped.swap(0, Ordering::Relaxed) {
                    let _ = writeln!(
                        io::stderr(),
                        "{count} log lines were dropped because standard error was not being read"
                    );
                }
                match item {
                    Item::Line(line) => drop(io::stderr().write_all(&line)),
                    Item::Flush(done) => drop(done.try_send(())),
                }
            }
        })?;
        let writer = log.clone();
        tracing_subscriber::fmt().with_max_level(level).with_target(false).with_writer(move || writer.clone()).init();
        Ok(log)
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
