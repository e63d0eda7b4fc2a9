//! The longest turn of a busy data core, on real threads, while another RDMA device is torn down and made again.
//!
//! The cards are made up, and each of their open, register and destroy calls sleeps for two seconds.

mod host;
mod verbs;

use std::net::SocketAddr;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use tiderace_bdev::{Geometry, Identity, Volume};
use tiderace_config::{self as config, Config, Overrides};
use tiderace_engine::control::{
    Control, CoreSetup, DiskFinder, Done, Listeners, Platform, Reopened, ReservationSwap, Setup, Swapped, VolumeSetup,
};
use tiderace_engine::data::{self, DataCore, Mailboxes};
use tiderace_rdma::ListenerState;
use tiderace_reactor::{
    Clock, Doorbell, Latency, MonotonicClock, Pages, Region, Span, ThreadWorkers, Turn, Uring, cpu,
};
use tiderace_tcp::KernelNetwork;

use self::verbs::SlowVerbs;

const CYCLES: u32 = 2;
const LIMIT: Duration = Duration::from_millis(1);
const CONFIG: &str = r#"
    listen = ["iser://192.0.2.1:3260", "iser://192.0.2.2:3260"]
    volumes.a.ram = "16MiB"
    targets.t = { luns = { 0 = "a" }, allow = ["any"] }
"#;

struct Bench;

impl Platform for Bench {
    type Verbs = SlowVerbs;
    type Network = KernelNetwork;
    type Disks = NoDisks;
    type Workers = ThreadWorkers<Done<SlowVerbs>>;
}

#[derive(Clone)]
struct NoDisks;

impl DiskFinder for NoDisks {
    fn gone(&self, _: &[u16]) -> Vec<u16> {
        Vec::new()
    }

    fn save_reservations(&self, _: &ReservationSwap) -> Result<Swapped, String> {
        unreachable!("its hosts only read")
    }

    fn reopen(&self, _: u16) -> Result<Reopened, String> {
        unreachable!("a RAM volume is never offline")
    }
}

struct Measured {
    turns: u64,
    cpu_time: Latency,
    longest: Duration,
    /// Times that the thread gave up its CPU of its own accord.
    blocked: u64,
    page_faults: u64,
}

fn thread_cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap()
}

/// The thread's voluntary switches and page faults. Reading them from /proc would itself allocate, and so could block.
#[allow(unsafe_code)]
fn switches_and_faults() -> (u64, u64) {
    // SAFETY: `rusage` is plain data, and the call only fills it in.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        assert_eq!(libc::getrusage(libc::RUSAGE_THREAD, &mut usage), 0);
        usage
    };
    (usage.ru_nvcsw.cast_unsigned(), (usage.ru_minflt + usage.ru_majflt).cast_unsigned())
}

/// By the kernel's compaction, in any process. A thread that touches such a page waits until it has arrived.
fn pages_moved() -> u64 {
    let counters = std::fs::read_to_string("/proc/vmstat").unwrap();
    counters.lines().find_map(|line| line.strip_prefix("pgmigrate_success ")?.parse().ok()).unwrap_or(0)
}

/// Runs the core, and measures each of its turns for as long as `measuring` is set.
fn data_core(
    config: &Config,
    volume: Arc<Volume>,
    mail: Mailboxes<SlowVerbs>,
    clock: MonotonicClock,
    started: &mpsc::Sender<Span>,
    measuring: &AtomicBool,
) -> Measured {
    cpu::pin(&config.runtime.cores).unwrap();
    let pool = data::new_pool(Region::reserve(config.runtime.pool_bytes, Pages::Hugetlb, Pages::Plain).unwrap());
    started.send(pool.span()).unwrap();
    let ring = Uring::new(data::ring_operations(&pool)).unwrap();
    let mut core = DataCore::new(0, config, ring, pool, &[volume], mail, tiderace_bdev::LateWrites::new(1));
    let mut measured =
        Measured { turns: 0, cpu_time: Latency::default(), longest: Duration::ZERO, blocked: 0, page_faults: 0 };
    while !measuring.load(Ordering::Relaxed) {
        core.turn(clock.now());
    }
    let before = switches_and_faults();
    while measuring.load(Ordering::Relaxed) {
        let began = thread_cpu_time();
        core.turn(clock.now());
        let took = thread_cpu_time() - began;
        measured.cpu_time.record(took.as_nanos().try_into().unwrap(), 1);
        (measured.turns, measured.longest) = (measured.turns + 1, measured.longest.max(took));
    }
    let after = switches_and_faults();
    Measured { blocked: after.0 - before.0, page_faults: after.1 - before.1, ..measured }
}

struct Rig {
    control: Control<Bench>,
    verbs: SlowVerbs,
    clock: MonotonicClock,
}

impl Rig {
    fn run_until(&mut self, what: &str, done: impl Fn(&Self) -> bool) {
        let deadline = Instant::now() + Duration::from_secs(120);
        while !done(self) {
            assert!(Instant::now() < deadline, "gave up waiting for {what}");
            self.control.turn(self.clock.now());
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    fn reads(&self, card: usize) -> u64 {
        self.verbs.0.reads[card].load(Ordering::Relaxed)
    }

    fn attach_host(&mut self, card: usize) {
        let listener = |rig: &Self| rig.control.listeners().nth(card).unwrap();
        self.run_until("a listener", |rig| listener(rig).2 == ListenerState::Listening);
        let (address, before): (SocketAddr, _) = (listener(self).0.address, self.reads(card));
        self.verbs.connect(address);
        self.run_until("a new host's reads", |rig| rig.reads(card) > before + 100_000);
    }

    fn churn(&mut self) {
        for cycle in 0..CYCLES {
            let (began, before) = (Instant::now(), self.reads(0));
            self.verbs.unplug();
            self.run_until("the device to be closed", |rig| rig.verbs.0.open_devices.load(Ordering::SeqCst) == 1);
            let closed_after = began.elapsed().as_secs_f64();
            self.verbs.plug_in(3 + cycle);
            self.attach_host(1);
            let (seconds, reads) = (began.elapsed().as_secs_f64(), self.reads(0) - before);
            println!(
                "closed after {closed_after:.1} s, serving again after {seconds:.1} s; meanwhile {reads} reads on the other device"
            );
            let now = self.reads(0);
            self.run_until("the other device's host to go on", |rig| rig.reads(0) > now + 100_000);
            assert!(reads > 100_000, "the core was not kept busy");
        }
    }
}

#[global_allocator]
static HEAP: tiderace_reactor::CachePaddedAllocator = tiderace_reactor::CachePaddedAllocator;

fn main() -> ExitCode {
    tiderace_reactor::lock_code();
    let config = config::parse(CONFIG, ".".as_ref(), &Overrides::default(), &config::allowed_cpus().unwrap()).unwrap();
    let volume = Arc::new(Volume::ram(Identity([1; 16]), Geometry::new(16 << 20, 512), false, Pages::Plain).unwrap());
    let (clock, bell, verbs) = (MonotonicClock::start(), Doorbell::new().unwrap(), SlowVerbs::default());
    let (handle, mail) = data::connect(256, bell.clone()).unwrap();
    let (measuring, (started, pool)) = (Arc::new(AtomicBool::new(false)), mpsc::channel());
    let core = std::thread::spawn({
        let (config, volume, measuring) = (config.clone(), volume.clone(), measuring.clone());
        move || data_core(&config, volume, mail, clock, &started, &measuring)
    });
    cpu::pin(&config.runtime.control_cores).unwrap();
    verbs.plug_in(2);
    let control = Control::new(Setup {
        port_ids: vec![1],
        volumes: vec![VolumeSetup::new(volume)],
        listeners: Listeners::bind(KernelNetwork::default(), &config).unwrap(),
        cores: vec![CoreSetup { handle, numa_node: None, pool: pool.recv().unwrap() }],
        verbs: verbs.clone(),
        disks: NoDisks,
        workers: ThreadWorkers::new(bell),
        config: config.into(),
    });
    // Dropping it would take the slow calls' time once more.
    let mut rig = std::mem::ManuallyDrop::new(Rig { control, verbs, clock });
    (0..2).for_each(|card| rig.attach_host(card));
    let moved_before = pages_moved();
    measuring.store(true, Ordering::Relaxed);
    rig.churn();
    measuring.store(false, Ordering::Relaxed);
    let moved = pages_moved() - moved_before;

    let Measured { turns, cpu_time, longest, blocked, page_faults } = core.join().unwrap();
    let summary = cpu_time.summary();
    println!(
        "{turns} turns, in the thread's CPU time: median {:.1} us, p99.9 {:.1} us, longest {} us",
        summary.p50,
        summary.p999,
        longest.as_micros()
    );
    println!("the thread blocked {blocked} times, and took {page_faults} page faults");
    if moved > 0 {
        println!("meanwhile the kernel moved {moved} pages; set vm.compaction_proactiveness to 0, or run this again");
    }
    if longest < LIMIT && blocked == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
