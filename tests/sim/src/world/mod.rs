//! One run: a target, its machine and its hosts, stepped by one thread.

mod audit;
mod changes;
mod copies;
mod faults;
mod hosts;
mod lines;
mod power;
mod target;
mod upgrades;

use std::path::Path;
use std::time::Duration;

use tiderace_config::{self as config, Overrides};
use tiderace_engine::status::Status;
use tiderace_reactor::Time;

pub use self::copies::Copy;
pub use self::hosts::HostId;
pub use self::lines::Line;
use self::target::{Target, volume_bytes};
use crate::disk::StateFolder;
use crate::env::Event;
use crate::host::{Host, Ledger};
use crate::machine::Shared;
use crate::random::mix;
use crate::{CardSpec, Disk, Random, Resources, TLS_KEY, Timing};

/// The CPUs that a config may name.
const CPUS: usize = 64;
/// Bounds a wait in which things keep moving and never get anywhere.
const LONGEST_WAIT: Duration = Duration::from_secs(120);
/// Whatever has gone wrong.
const STATUS_WITHIN: Duration = Duration::from_millis(1100);
const STOP_WITHIN: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub struct Options {
    pub cards: Vec<CardSpec>,
    /// `None` leaves it to the seed.
    pub timing: Option<Timing>,
    /// The capacity of the rings between the control core and each data core.
    pub mailbox_messages: usize,
    /// Whether disks are opened for direct I/O.
    pub direct: bool,
    /// The data cores are on so many NUMA nodes, the first ones on node 0.
    pub numa_nodes: usize,
}

impl Default for Options {
    fn default() -> Self {
        Self { cards: vec![CardSpec::default()], timing: None, mailbox_messages: 256, direct: true, numa_nodes: 1 }
    }
}

/// Methods that take time panic on a violation or a hang, and a panic prints the seed.
pub struct World {
    /// A wait is a hang once no host or device has taken a step for this long. The default is well below the period
    /// of the cores' own timers, which would otherwise hide a lost wake-up.
    pub patience: Duration,
    /// The memory that an upgrade may take.
    pub spare_bytes: u64,
    seed: u64,
    options: Options,
    machine: Shared,
    target: Target,
    hosts: Vec<Host>,
    /// One for each disk that the run has had.
    ledgers: Vec<Ledger>,
    /// For each of the config's volumes, the number of its ledger.
    volume_disks: Vec<usize>,
    moved_at: Time,
    fingerprint: u64,
    /// A violation that has one of these in its text is not the target's.
    excuses: &'static [&'static str],
    /// The faults and changes, for the report of a failure.
    history: Vec<(Time, String)>,
}

/// A config with a TLS listener and no key gets that of the simulated hosts.
fn parse(text: &str) -> config::Config {
    let cpus: Vec<usize> = (0..CPUS).collect();
    let host = format!("\n[hosts.simulated]\ntls_key = '{TLS_KEY}'\n");
    let needs_key = text.contains("nvme+tls") && !text.contains("tls_key");
    config::parse(
        &format!("{text}{}", if needs_key { &host } else { "" }),
        Path::new("/simulated"),
        &Overrides::default(),
        &cpus,
    )
    .unwrap_or_else(|error| panic!("{error}"))
}

fn new_ledger(disk: usize, volume: &config::Volume) -> Ledger {
    Ledger::new(u8::try_from(disk).expect("a run has few disks"), volume_bytes(volume), volume.block_size)
}

impl World {
    /// Starts a target from the text of a config. Each `file` volume needs a `size`, and becomes a simulated disk.
    pub fn new(seed: u64, config: &str) -> Self {
        Self::with_options(seed, config, Options::default())
    }

    pub fn with_options(seed: u64, config: &str, options: Options) -> Self {
        Self::start(seed, config, &options, StateFolder::default())
    }

    fn start(seed: u64, config: &str, options: &Options, state: StateFolder) -> Self {
        let (config, machine) = (parse(config), Shared::new(seed));
        machine.with(|machine| {
            machine.disks.state = state;
            machine.env.timing = options.timing.unwrap_or(machine.env.timing);
            for card in &options.cards {
                machine.rdma.add_card(&mut machine.env, card.clone());
            }
        });
        let mut world = Self {
            patience: Duration::from_millis(50),
            spare_bytes: u64::MAX,
            seed,
            options: options.clone(),
            ledgers: config.volumes.iter().enumerate().map(|(disk, volume)| new_ledger(disk, volume)).collect(),
            volume_disks: (0..config.volumes.len()).collect(),
            target: Target::new(&machine, config, options),
            machine,
            hosts: Vec::new(),
            moved_at: Time::ZERO,
            fingerprint: 0,
            excuses: &[],
            history: Vec::new(),
        };
        world.run_until("the start", |world| world.target.control.has_started());
        world
    }

    pub fn config(&self) -> &config::Config {
        self.target.control.config()
    }

    pub fn now(&self) -> Time {
        self.machine.with(|machine| machine.env.now)
    }

    /// Takes the next step, unless that comes after `limit`.
    fn step(&mut self, limit: Time) -> bool {
        let next = self.machine.with(|machine| Some((machine.env.next_event(limit)?, machine.env.now)));
        let Some((event, now)) = next else { return false };
        self.fingerprint = mix(self.fingerprint ^ now.nanos_since(Time::ZERO));
        match event {
            Event::Control => self.target.step_control(now),
            Event::Core(index) => self.target.step_core(index, now),
            Event::Job(lane) => self.target.workers.step(lane),
            Event::Host(index) => self.step_host(index),
            _ => self.machine.with(|machine| machine.run(event)),
        }
        match event {
            Event::Control | Event::Core(_) | Event::Job(_) => self.target.listen_for_bells(),
            _ => self.moved_at = now,
        }
        self.target.wake();
        let violation = self.machine.with(|machine| {
            machine.env.end_step();
            machine.env.violation.take()
        });
        if let Some(violation) = violation.filter(|text| !self.excuses.iter().any(|excuse| text.contains(excuse))) {
            panic!("{:?} into the run, in {event:?}: {violation}", now.since(Time::ZERO));
        }
        true
    }

    pub fn run_for(&mut self, duration: Duration) {
        let limit = self.now() + duration;
        while self.step(limit) {}
    }

    /// `done` is asked after every step. `what` names the wait, for the report of a hang.
    pub fn run_until(&mut self, what: &str, mut done: impl FnMut(&mut Self) -> bool) {
        let began = self.now();
        while !done(self) {
            let limit = (self.moved_at.max(began) + self.patience).min(began + LONGEST_WAIT);
            assert!(self.step(limit), "hung for {:?} while waiting for {what}", self.now().since(began));
        }
    }

    /// Like [`Self::run_until`], for what must happen within `limit` however quiet things are meanwhile.
    pub fn run_within(&mut self, limit: Duration, what: &str, mut done: impl FnMut(&mut Self) -> bool) {
        let deadline = self.now() + limit;
        while !done(self) {
            assert!(self.step(deadline), "{what} took more than {limit:?}");
        }
    }

    /// Stops early once `limit` has passed.
    pub fn run_steps(&mut self, steps: u64, limit: Duration) {
        let deadline = self.now() + limit;
        for _ in 0..steps {
            if !self.step(deadline) {
                return;
            }
        }
    }

    /// Runs until no host or device has taken a step for [`Self::patience`].
    pub fn settle(&mut self) {
        let began = self.now();
        while self.step(self.moved_at.max(began) + self.patience) {
            assert!(self.now() < began + LONGEST_WAIT, "the world does not come to rest");
        }
    }

    /// Lets the control core see what a call from outside has changed.
    fn nudge_control(&mut self) {
        self.target.listen_for_bells();
        self.target.wake();
        self.machine.with(|machine| machine.env.soon(Event::Control));
    }

    /// What `tiderace status` would show.
    pub fn status(&mut self) -> Status {
        let (now, mut status) = (self.now(), None);
        self.target.control.ask_for_status(now);
        self.nudge_control();
        self.run_within(STATUS_WITHIN, "the status", |world| {
            status = world.target.control.take_status();
            status.is_some()
        });
        status.expect("the wait has ended")
    }

    /// Does what SIGTERM does, and runs until the process could exit.
    pub fn stop(&mut self) -> Result<(), String> {
        let now = self.now();
        self.target.control.stop(now);
        self.nudge_control();
        self.run_within(STOP_WITHIN, "the stop", |world| world.target.control.stopped().is_some());
        self.target.control.stopped().expect("the wait has ended")
    }

    /// Looks at the disk behind a volume, or changes how it behaves.
    pub fn disk<T>(&mut self, volume: &str, visit: impl FnOnce(&mut Disk) -> T) -> T {
        let descriptor = self.target.disks[volume];
        self.machine.with(|machine| machine.disks.visit(&mut machine.env, descriptor, visit))
    }

    /// For a test's own choices, which then follow from the seed too.
    pub fn random<T>(&mut self, draw: impl FnOnce(&mut Random) -> T) -> T {
        self.machine.with(|machine| draw(&mut machine.env.random))
    }

    pub fn resources(&self) -> Resources {
        self.machine.with(|machine| machine.resources())
    }

    /// How many receives the cards have in each shared queue.
    pub fn posted_shared_receives(&self) -> Vec<usize> {
        self.machine.with(|machine| machine.rdma.posted_shared_receives())
    }

    /// How often the data cores' own code has used the heap. See [`crate::meter`].
    pub fn data_core_heap_calls(&self) -> u64 {
        self.target.heap_calls
    }

    /// Differs between two runs unless all their steps came at the same times.
    pub fn fingerprint(&self) -> u64 {
        self.fingerprint
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for (time, what) in &self.history {
                eprintln!("{:>14?} {what}", time.since(Time::ZERO));
            }
            eprintln!("replay this with TIDERACE_SEED={}", self.seed);
        }
    }
}
