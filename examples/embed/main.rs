//! Embeds the engine, and serves a back end of its own: a thin disk in memory, whose work a thread does.
//!
//!     cargo run --example embed -- STATE_DIR
//!
//! It prints where it listens, and stops when its standard input ends (Ctrl-D).

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, mpsc};

use rustix::event::{EventfdFlags, eventfd};
use tiderace_bdev::backends::{Backend, BlockCompletion, BlockRequest, Capabilities, Channel, DiskOp, Disks, Driver};
use tiderace_engine::{Engine, Error, Setup};

/// `thin` is the name of our driver.
const CONFIG: &str = r#"
node = "example"
listen = ["iscsi://127.0.0.1:0", "nvme+tcp://127.0.0.1:0"]

[volumes.scratch]
thin = "1TiB"

[targets.scratch]
luns = { 0 = "scratch" }
"#;

const SECTOR: usize = 512;

/// The sectors that have been written, by their offset.
type Sectors = BTreeMap<u64, Vec<u8>>;

struct Thin {
    bytes: AtomicU64,
    sectors: Arc<Mutex<Sectors>>,
}

fn driver() -> Driver {
    Driver::new("thin", |settings| Ok(Thin { bytes: settings.bytes.into(), sectors: Arc::default() }))
}

impl Backend for Thin {
    fn bytes(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed)
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { discard: true, write_zeroes: true, ..Capabilities::default() }
    }

    /// The map takes a lock and allocates, which a data core must not. So each channel has a thread.
    fn channel(self: Arc<Self>) -> io::Result<Box<dyn Channel>> {
        let (requests, incoming) = mpsc::sync_channel::<BlockRequest>(BlockRequest::MAX_IN_FLIGHT);
        let (outgoing, completions) = mpsc::sync_channel(BlockRequest::MAX_IN_FLIGHT);
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let thread_bell = bell.try_clone()?;
        let sectors = self.sectors.clone();
        std::thread::Builder::new().name("thin".into()).spawn(move || {
            // This ends when the channel is dropped.
            for mut request in incoming {
                carry_out(&mut request, &mut sectors.lock().expect("no thread has panicked"));
                _ = outgoing.send(request.end(Ok(())));
                _ = rustix::io::write(&thread_bell, &1u64.to_ne_bytes());
            }
        })?;
        Ok(Box::new(ThinChannel { requests, completions, bell }))
    }

    fn grow(self: Arc<Self>, bytes: u64) -> io::Result<Arc<dyn Backend>> {
        self.bytes.fetch_max(bytes, Ordering::Relaxed);
        Ok(self)
    }
}

fn carry_out(request: &mut BlockRequest, sectors: &mut Sectors) {
    let op = request.op();
    let offsets = (op.bytes().start..).step_by(SECTOR);
    let parts = offsets.zip(request.data().chunks_mut(SECTOR));
    match op {
        DiskOp::Read { .. } => {
            for (offset, part) in parts {
                match sectors.get(&offset) {
                    Some(sector) => part.copy_from_slice(sector),
                    None => part.fill(0),
                }
            }
        }
        DiskOp::Write { .. } => sectors.extend(parts.map(|(offset, part)| (offset, part.to_vec()))),
        DiskOp::Zero { .. } => sectors.extract_if(op.bytes(), |_, _| true).for_each(drop),
        // Like a RAM volume, it has nothing that could outlast the process.
        DiskOp::Flush => {}
    }
}

struct ThinChannel {
    requests: mpsc::SyncSender<BlockRequest>,
    completions: mpsc::Receiver<BlockCompletion>,
    bell: OwnedFd,
}

impl Channel for ThinChannel {
    fn submit(&mut self, request: BlockRequest, _: &mut dyn Disks) {
        self.requests.try_send(request).expect("the queue has room for all requests in flight");
    }

    fn poll(&mut self) -> Option<BlockCompletion> {
        if let Ok(completion) = self.completions.try_recv() {
            return Some(completion);
        }
        // The bell is silenced before the last look, so that a request which ends after that rings it again.
        _ = rustix::io::read(&self.bell, &mut [0; 8]);
        self.completions.try_recv().ok()
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.bell.as_fd())
    }
}

fn main() -> ExitCode {
    match serve() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}

fn serve() -> Result<(), Error> {
    let state_dir = std::env::args_os().nth(1).ok_or("name a folder for the target's state")?;
    let mut engine = Engine::start(Setup::from_text(CONFIG, vec![driver()])?, state_dir.as_ref())?;
    let handle = engine.handle();
    std::thread::spawn(move || {
        _ = io::copy(&mut io::stdin(), &mut io::sink());
        handle.stop();
    });
    engine.run(|ready| {
        for bound in &ready.listeners {
            println!("{}", bound.listener);
        }
        println!("ready: {}", ready.config.targets[0].iqn);
        Ok(())
    })
}

#[cfg(test)]
mod tests;
