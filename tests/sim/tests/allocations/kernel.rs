//! The same count with nothing simulated: a data core on its own thread and io_uring, a file, and loopback TCP.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tiderace_bdev::{Geometry, Identity, OpenOptions, Volume};
use tiderace_config::{self as config, Config, Overrides};
use tiderace_engine::control::{Control, CoreSetup, Done, Listeners, Platform, Setup, VolumeSetup};
use tiderace_engine::data::{self, DataCore};
use tiderace_rdma::kernel::Kernel;
use tiderace_reactor::{
    Clock, Doorbell, LoopStats, MonotonicClock, Pages, Polling, Region, ThreadWorkers, Time, Turn, Uring,
    wait_until_readable, wide,
};
use tiderace_sim::{FixedDisks, Io, Random, Workload, meter};
use tiderace_tcp::KernelNetwork;
use tiderace_test_initiator::{Command, Login, Session, cdb};

const VOLUME_BYTES: u64 = 8 << 20;
const BLOCK_BYTES: u32 = 4096;
const DEPTH: usize = 32;
const CONFIG: &str = r#"
    listen = ["iscsi://127.0.0.1:0"]
    runtime.pool = "1MiB"
    volumes.a = { ram = "8MiB", block_size = 4096 }
    volumes.b = { file = "disk.img", size = "8MiB", block_size = 4096 }
    targets.t.luns = { 0 = "a", 1 = "b" }
"#;

static HEAP_CALLS: AtomicU64 = AtomicU64::new(0);
/// Turns and sleeps whose calls are in [`HEAP_CALLS`].
static STEPS: AtomicU64 = AtomicU64::new(0);

struct Linux;

impl Platform for Linux {
    type Verbs = Kernel;
    type Network = KernelNetwork;
    type Disks = FixedDisks;
    type Workers = ThreadWorkers<Done<Kernel>>;
}

struct Metered(DataCore<Uring, Kernel>);

fn metered<T>(step: impl FnOnce() -> T) -> T {
    let (result, calls) = meter::counted(step);
    HEAP_CALLS.fetch_add(calls, Ordering::SeqCst);
    STEPS.fetch_add(1, Ordering::SeqCst);
    result
}

impl Turn for Metered {
    fn turn(&mut self, now: Time) -> bool {
        metered(|| self.0.turn(now))
    }

    fn sleep(&mut self, now: Time) {
        metered(|| self.0.sleep(now));
    }

    fn loop_stats(&mut self) -> &mut LoopStats {
        self.0.loop_stats()
    }
}

/// An answer can reach the host before the turn that sent it has ended, so this waits for that.
fn heap_calls() -> u64 {
    let steps = STEPS.load(Ordering::SeqCst);
    let stepped = (0..60_000).any(|_| {
        std::thread::sleep(Duration::from_millis(1));
        STEPS.load(Ordering::SeqCst) > steps
    });
    assert!(stepped, "the data core has stopped");
    HEAP_CALLS.load(Ordering::SeqCst)
}

fn open_volumes(config: &Config) -> Vec<Arc<Volume>> {
    let open = |(number, volume): (u8, &config::Volume)| {
        let identity = Identity([number; 16]);
        let Some(path) = volume.path().map(Path::to_owned) else {
            return Volume::ram(identity, Geometry::new(VOLUME_BYTES, BLOCK_BYTES), false, Pages::Plain).unwrap();
        };
        let options =
            OpenOptions { path, block_size: BLOCK_BYTES, read_only: false, bytes: Some(VOLUME_BYTES), create: true };
        let disk = tiderace_bdev::open(&options).unwrap();
        Volume::disk(identity, disk.handle, disk.traits, 1)
    };
    (1..).zip(&config.volumes).map(open).map(Arc::new).collect()
}

/// As in the program, the cores run until the process exits.
fn serve(config: Config) -> SocketAddr {
    let (clock, bell, volumes) = (MonotonicClock::start(), Doorbell::new().unwrap(), open_volumes(&config));
    let (handle, mail) = data::connect(256, bell.clone()).unwrap();
    let pool = data::new_pool(Region::on_demand(config.runtime.pool_bytes).unwrap());
    let mut control = Control::<Linux>::new(Setup {
        config: config.clone().into(),
        port_ids: vec![1],
        volumes: volumes.iter().cloned().map(VolumeSetup::new).collect(),
        listeners: Listeners::bind(KernelNetwork::default(), &config).unwrap(),
        cores: vec![CoreSetup { handle, numa_node: None, pool: pool.span() }],
        verbs: Kernel::default(),
        disks: FixedDisks,
        workers: ThreadWorkers::new(bell.clone()),
    });
    let address = control.listeners().next().unwrap().0.address;
    std::thread::spawn(move || {
        let mut ring = Uring::new(data::ring_operations(&pool)).unwrap();
        ring.register_pool(pool.span()).unwrap();
        let mut core =
            Metered(DataCore::new(0, &config, ring, pool, &volumes, mail, tiderace_bdev::LateWrites::new(1)));
        tiderace_reactor::run(&mut core, &clock, Polling::Adaptive, &false.into())
    });
    std::thread::spawn(move || {
        bell.set_asleep(true);
        loop {
            let next = control.turn(clock.now());
            wait_until_readable(control.descriptors().chain([bell.as_fd().as_raw_fd()]), next.since(clock.now()));
            bell.silence();
        }
    });
    address
}

fn run(session: &mut Session, ios: Vec<Io>) {
    let mut in_flight = VecDeque::new();
    for io in ios {
        let lba = io.bytes().start / u64::from(BLOCK_BYTES);
        let command = match io {
            Io::Read { lun, len, .. } => Command::read(lun, cdb::read16(lba, len / BLOCK_BYTES), wide(len)),
            Io::Write { lun, len, .. } => Command::write(lun, cdb::write16(lba, len / BLOCK_BYTES), vec![7; wide(len)]),
            Io::Flush { lun } => Command::plain(lun, cdb::synchronize_cache10()),
            Io::TurnCacheOff { lun } => Command::select_write_cache(lun, false),
        };
        in_flight.push_back(session.submit(command).unwrap());
        if in_flight.len() == DEPTH {
            session.wait(in_flight.pop_front().unwrap()).unwrap().good().unwrap();
        }
    }
    in_flight.into_iter().for_each(|tag| drop(session.wait(tag).unwrap().good().unwrap()));
}

#[test]
fn reads_and_writes_on_a_real_io_uring_leave_the_heap_alone() {
    let folder = tempfile::tempdir().unwrap();
    let config = config::parse(CONFIG, folder.path(), &Overrides::default(), &[0]).unwrap();
    let (target, mut random) = (config.targets[0].iqn.clone(), Random::new(0));
    let address = serve(config);
    let small = Workload { luns: vec![0, 1], span: VOLUME_BYTES, unit: BLOCK_BYTES, longest: 16 << 10, count: 2000 };
    let large = Workload { longest: 2 << 20, count: 200, ..small.clone() };
    for digest in ["None", "CRC32C"] {
        let before_login = HEAP_CALLS.load(Ordering::SeqCst);
        let login = Login::normal("iqn.2026-12.local.test:host", &target);
        let mut session = login.key("HeaderDigest", digest).key("DataDigest", digest).connect(address).unwrap();
        for lun in [0, 1] {
            session.clear_attention(lun).unwrap();
        }
        let at_login = heap_calls();
        assert!(at_login > before_login, "a core copies each login request, so nothing is being counted");
        run(&mut session, [small.draw(&mut random), large.draw(&mut random)].concat());
        assert_eq!(heap_calls(), at_login, "with digests of {digest}");
        session.logout().unwrap();
    }
}
