//! Tests the back end, and what the engine promises to a program that embeds it.

use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::sync::Weak;
use std::sync::atomic::AtomicBool;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use tiderace_bdev::backends::Errno;
use tiderace_config::Overrides;
use tiderace_config::edit::{Document, EditError, Kind};
use tiderace_engine::manage::{Change, Manager, Options};
use tiderace_engine::status::AtMost;
use tiderace_engine::{CallError, CallErrorKind, Handle};
use tiderace_test_initiator::{Command, Login, Session, cdb};

use super::*;

const TIB_IN_BLOCKS: u64 = 1 << 31;

#[test]
fn the_back_end_passes_the_common_suite() {
    tiderace_backend_suite::check(&driver());
}

struct Running {
    address: SocketAddr,
    handle: Handle,
    manager: Manager,
    thread: JoinHandle<Result<(), Error>>,
}

impl Running {
    fn start(folder: &Path, driver: Driver) -> Self {
        let file = folder.join("config.toml");
        if !file.exists() {
            std::fs::write(&file, CONFIG).unwrap();
        }
        let state_dir = folder.join("state");
        let (started, outcome) = mpsc::channel();
        let thread = std::thread::spawn(move || {
            let mut engine = Engine::start(Setup::from_file(&file, Overrides::default(), vec![driver])?, &state_dir)?;
            let ends = (engine.handle(), engine.manager());
            engine.run(|ready| {
                started.send((ready.listeners[0].listener.address, ends)).map_err(|_| "the test has ended".into())
            })
        });
        let Ok((address, (handle, manager))) = outcome.recv() else { panic!("{:?}", thread.join()) };
        Self { address, handle, manager, thread }
    }

    fn log_in(&self) -> Session {
        let login = Login::normal("iqn.2026-12.local.test:host", "iqn.2026-12.local.example:scratch");
        let mut session = login.connect(self.address).unwrap();
        session.clear_attention(0).unwrap();
        session
    }

    fn edit(&self, force: bool, edit: fn(&mut Document) -> Result<(), EditError>) -> Result<(), CallError> {
        self.manager.change(Change::Edit(Box::new(edit)), Options { force, ..Options::default() }).map(drop)
    }

    fn stop(self) {
        self.handle.stop();
        self.thread.join().unwrap().unwrap();
    }
}

fn write(session: &mut Session, lba: u64, fill: u8) {
    session.run(Command::write(0, cdb::write16(lba, 8), [fill; 4096])).unwrap().good().unwrap();
}

fn read(session: &mut Session, lba: u64) -> Vec<u8> {
    session.run(Command::read(0, cdb::read16(lba, 8), 4096)).unwrap().good().unwrap()
}

fn await_that(condition: impl Fn() -> bool) {
    let deadline = Instant::now() + tiderace_test_initiator::PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline);
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// With a way to see whether the data of the back end that it has opened last is still there.
fn watched_driver() -> (Driver, Arc<Mutex<Weak<Mutex<Sectors>>>>) {
    let last = Arc::new(Mutex::new(Weak::new()));
    let noted = last.clone();
    let driver = Driver::new("thin", move |settings| {
        let thin = Thin { bytes: settings.bytes.into(), sectors: Arc::default() };
        *noted.lock().unwrap() = Arc::downgrade(&thin.sectors);
        Ok(thin)
    });
    (driver, last)
}

#[test]
fn an_engine_that_has_stopped_leaves_nothing_behind_and_another_can_start() {
    let folder = tempfile::tempdir().unwrap();
    let mut uuids = Vec::new();
    for _ in 0..2 {
        let (driver, data) = watched_driver();
        let running = Running::start(folder.path(), driver);
        let mut session = running.log_in();
        assert_eq!(read(&mut session, 0), [0; 4096]);
        write(&mut session, 0, 7);
        let status = running.handle.status(AtMost::ALL).unwrap();
        assert_eq!(serde_json::to_value(&status.volumes[0]).unwrap()["kind"], "thin");
        uuids.push(status.volumes[0].uuid);

        let (address, handle) = (running.address, running.handle.clone());
        running.stop();
        assert!(TcpStream::connect(address).is_err());
        assert_eq!(handle.status(AtMost::NONE).err().unwrap().kind, CallErrorKind::Unavailable);
        await_that(|| data.lock().unwrap().upgrade().is_none());
    }
    assert_ne!(uuids[0], uuids[1], "other data must not appear under the same identity");
}

#[test]
fn its_volume_grows_live_and_is_closed_only_by_force() {
    let folder = tempfile::tempdir().unwrap();
    let (driver, data) = watched_driver();
    let running = Running::start(folder.path(), driver);
    let mut session = running.log_in();
    write(&mut session, 0, 1);

    running.edit(false, |document| document.resize("scratch", &"2TiB".into())).unwrap();
    session.clear_attention(0).unwrap();
    write(&mut session, TIB_IN_BLOCKS, 2);
    assert_eq!([read(&mut session, 0), read(&mut session, TIB_IN_BLOCKS)], [[1; 4096], [2; 4096]]);
    session.logout().unwrap();

    let remove = |document: &mut Document| document.remove(Kind::Volume, "scratch");
    assert_eq!(running.edit(false, remove).unwrap_err().kind, CallErrorKind::NeedsForce);
    running.edit(true, remove).unwrap();
    await_that(|| data.lock().unwrap().upgrade().is_none());
    running.stop();
}

/// A thin disk whose first flush fails.
struct FailsOnce(Arc<Thin>, Arc<AtomicBool>);

struct FailsOnceChannel {
    inner: Box<dyn Channel>,
    has_failed: Arc<AtomicBool>,
    failed: Option<BlockCompletion>,
}

impl Backend for FailsOnce {
    fn bytes(&self) -> u64 {
        self.0.bytes()
    }

    fn capabilities(&self) -> Capabilities {
        self.0.capabilities()
    }

    fn channel(self: Arc<Self>) -> io::Result<Box<dyn Channel>> {
        Ok(Box::new(FailsOnceChannel { inner: self.0.clone().channel()?, has_failed: self.1.clone(), failed: None }))
    }

    fn grow(self: Arc<Self>, _: u64) -> io::Result<Arc<dyn Backend>> {
        Err(io::Error::other("it cannot grow"))
    }
}

impl Channel for FailsOnceChannel {
    fn submit(&mut self, request: BlockRequest, ring: &mut dyn Disks) {
        if request.op() == DiskOp::Flush && !self.has_failed.swap(true, Ordering::SeqCst) {
            self.failed = Some(request.end(Err(Errno::IO)));
        } else {
            self.inner.submit(request, ring);
        }
    }

    fn poll(&mut self) -> Option<BlockCompletion> {
        self.failed.take().or_else(|| self.inner.poll())
    }
}

#[test]
fn its_errors_reach_the_operator_and_a_reopening_keeps_its_data() {
    let folder = tempfile::tempdir().unwrap();
    let driver = Driver::new("thin", |settings| {
        Ok(FailsOnce(Arc::new(Thin { bytes: settings.bytes.into(), sectors: Arc::default() }), Arc::default()))
    });
    let running = Running::start(folder.path(), driver);
    let state = || running.handle.status(AtMost::ALL).unwrap().volumes[0].state;
    let flush = |session: &mut Session| session.run(Command::plain(0, cdb::synchronize_cache10())).unwrap().good();
    let refusal = running.edit(false, |document| document.resize("scratch", &"2TiB".into())).unwrap_err();
    assert_eq!(refusal.message, "volume scratch: it cannot grow");

    let mut session = running.log_in();
    write(&mut session, 0, 1);
    assert!(flush(&mut session).is_err() && flush(&mut session).is_err());
    assert_eq!(state(), "flush_failed");
    running.manager.reopen_volume("scratch", false).unwrap();
    await_that(|| state() == "online");
    session.clear_attention(0).unwrap();
    flush(&mut session).unwrap();
    assert_eq!(read(&mut session, 0), [1; 4096]);
    running.stop();
}
