//! The real cores, wired to the simulated machine and paced as their threads would be.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tiderace_bdev::{DiscardLimits, DiskTraits, Geometry, Identity, Kind, LateWrites, Volume};
use tiderace_config::{self as config, Backing, Config};
use tiderace_engine::control::{Control, CoreSetup, DiskFinder, Done, Listeners, Platform, Setup, VolumeSetup};
use tiderace_engine::data::{self, DataCore};
use tiderace_reactor::{Doorbell, Pages, Region, Time, Turn};

use super::Options;
use crate::disk::SimFinder;
use crate::env::Event;
use crate::machine::Shared;
use crate::meter;
use crate::network::SimNetwork;
use crate::rdma::SimVerbs;
use crate::ring::SimRing;
use crate::workers::SimWorkers;

/// The chance that a core which has found nothing to do stops spinning.
const SLEEP_PERCENT: u8 = 50;
/// The control core asks for its next turn after just this long only when a mailbox is full.
const MAILBOX_RETRY: Duration = Duration::from_millis(1);

pub(super) struct Simulated;

impl Platform for Simulated {
    type Verbs = SimVerbs;
    type Network = SimNetwork;
    type Disks = SimFinder;
    type Workers = SimWorkers<Done<SimVerbs>>;
}

struct Core {
    core: DataCore<SimRing, SimVerbs>,
    bell: Arc<Doorbell>,
    /// Sleeping is a step of its own, so that work can arrive between the last turn and the arming.
    sleeps_next: bool,
}

pub(super) struct Target {
    machine: Shared,
    pub control: Control<Simulated>,
    control_bell: Arc<Doorbell>,
    /// What the control core sleeps on.
    control_waits_for: Vec<RawFd>,
    cores: Vec<Core>,
    pub workers: SimWorkers<Done<SimVerbs>>,
    /// By volume name.
    pub disks: BTreeMap<String, RawFd>,
    pub heap_calls: u64,
    pub late_writes: Arc<LateWrites>,
    maker: VolumeMaker,
}

/// What a target opens at its start, or is handed in an upgrade.
pub(super) struct Possessions {
    pub volumes: Vec<Arc<Volume>>,
    pub disks: BTreeMap<String, RawFd>,
    pub listeners: Listeners<SimNetwork>,
}

pub(super) fn volume_bytes(volume: &config::Volume) -> u64 {
    match volume.backing {
        Backing::Ram { bytes } | Backing::File { bytes: Some(bytes), .. } => bytes,
        _ => panic!("volume {} needs `ram`, or `file` and `size`", volume.name),
    }
}

pub(super) fn port_ids(config: &Config) -> Vec<u16> {
    (1..).zip(&config.ports).map(|(number, port)| port.id.unwrap_or(number)).collect()
}

struct VolumeMaker {
    finder: SimFinder,
    direct: bool,
}

impl VolumeMaker {
    fn new(machine: &Shared, config: &Config, options: &Options) -> Self {
        Self {
            finder: SimFinder { machine: machine.clone(), cores: config.runtime.cores.len() },
            direct: options.direct,
        }
    }

    /// A `file` becomes a simulated disk, which is entered in `disks`. `number` gives it its identity.
    fn make(&self, slot: u16, number: usize, volume: &config::Volume, disks: &mut BTreeMap<String, RawFd>) -> Volume {
        let identity = Identity((number as u128 + 1).to_be_bytes());
        let (geometry, read_only) = (Geometry::new(volume_bytes(volume), volume.block_size), volume.read_only);
        if volume.path().is_none() {
            return Volume::ram(identity, geometry, read_only, Pages::Plain).expect("memory");
        }
        let traits = DiskTraits {
            kind: Kind::File,
            geometry,
            read_only,
            direct: self.direct,
            caches_short_writes: false,
            device: 0,
            never_blocks: false,
            pollable: false,
            in_ram: false,
            can_discard: true,
            discard_limits: DiscardLimits::default(),
            zeroes_in_place: true,
            rotational: false,
        };
        let descriptor = self.finder.machine.with(|machine| {
            let descriptor = machine.disks.add(&mut machine.env, geometry);
            machine.disks.volumes.insert(slot, (descriptor, identity, traits));
            descriptor
        });
        disks.insert(volume.name.clone(), descriptor);
        self.finder.reopen(slot).expect("a new disk can be opened").volume
    }
}

impl Target {
    pub fn new(machine: &Shared, config: Config, options: &Options) -> Self {
        let (maker, mut disks) = (VolumeMaker::new(machine, &config, options), BTreeMap::new());

        let make = |(slot, volume)| Arc::new(maker.make(slot, slot.into(), volume, &mut disks));
        let volumes = (0..).zip(&config.volumes).map(make).collect();
        let listeners = Listeners::bind(SimNetwork(machine.clone()), &config).expect("the listeners do not clash");
        Self::with(machine, config, options, Possessions { volumes, disks, listeners })
    }

    pub fn with(machine: &Shared, config: Config, options: &Options, possessions: Possessions) -> Self {
        let Possessions { volumes, disks, listeners } = possessions;
        let control_bell = Doorbell::new().expect("an eventfd");
        let maker = VolumeMaker::new(machine, &config, options);

        let late_writes = LateWrites::new(config.runtime.cores.len());
        let start_core = |index| {
            let (handle, mail) = data::connect(options.mailbox_messages, control_bell.clone()).expect("an eventfd");
            let pool = data::new_pool(Region::on_demand(config.runtime.pool_bytes).expect("a pool"));
            let numa_node = u32::try_from(index * options.numa_nodes / config.runtime.cores.len()).ok();
            let (setup, bell) = (CoreSetup { handle, numa_node, pool: pool.span() }, mail.bell().clone());
            let core = DataCore::new(
                index,
                &config,
                SimRing::new(machine, bell.clone()),
                pool,
                &volumes,
                mail,
                late_writes.clone(),
            );
            machine.with(|machine| machine.env.soon(Event::Core(index)));
            (Core { core, bell, sleeps_next: false }, setup)
        };
        let (cores, core_setups) = (0..config.runtime.cores.len()).map(start_core).unzip();
        let [workers, controls_workers] = SimWorkers::pair(machine, &control_bell);
        let setup = |volume: Arc<Volume>| {
            let reservations = machine.with(|machine| machine.disks.state.load(volume.info.identity));
            VolumeSetup { reservations, ..VolumeSetup::new(volume) }
        };
        let control = Control::new(Setup {
            port_ids: port_ids(&config),
            volumes: volumes.into_iter().map(setup).collect(),
            listeners,
            cores: core_setups,
            verbs: SimVerbs(machine.clone()),
            disks: maker.finder.clone(),
            workers: controls_workers,
            config: config.into(),
        });
        machine.with(|machine| machine.env.soon(Event::Control));
        let machine = machine.clone();
        Self {
            machine,
            control,
            control_bell,
            control_waits_for: Vec::new(),
            cores,
            workers,
            disks,
            heap_calls: 0,
            late_writes,
            maker,
        }
    }

    pub fn add_volume(&mut self, slot: u16, number: usize, settings: &config::Volume) -> Arc<Volume> {
        Arc::new(self.maker.make(slot, number, settings, &mut self.disks))
    }

    pub fn step_control(&mut self, now: Time) {
        self.control_bell.silence();
        self.control_bell.set_asleep(true);
        let next = self.control.turn(now);
        self.control_waits_for = self.control.descriptors().chain([self.control_bell.as_fd().as_raw_fd()]).collect();
        self.machine.with(|machine| {
            if next == now + MAILBOX_RETRY {
                machine.env.note("full mailbox");
            }
            machine.env.after(next, Event::Control);
        });
    }

    /// Every core polls adaptively, whatever the config says: one that never slept would keep time from jumping.
    pub fn step_core(&mut self, index: usize, now: Time) {
        let Core { core, bell, sleeps_next } = &mut self.cores[index];
        if self.machine.with(|machine| machine.rings[index].sleep.take()).is_some() {
            bell.set_asleep(false);
        }
        let (idle, heap_calls) = meter::counted(|| {
            if *sleeps_next {
                core.sleep(now);
                return false;
            }
            !core.turn(now)
        });
        self.heap_calls += heap_calls;
        self.machine.with(|machine| {
            *sleeps_next = idle && machine.env.random.percent(SLEEP_PERCENT);
            let sleep = machine.rings[index].sleep;
            // The core has already done what follows its sleep, which includes marking the bell awake.
            sleep.into_iter().for_each(|sleep| bell.set_asleep(sleep.wakes_on_bell));
            machine.env.after(sleep.map_or(now, |sleep| sleep.until), Event::Core(index));
        });
    }

    /// Doorbells are real eventfds. Call after any of the target's code has run.
    pub fn listen_for_bells(&self) {
        let bells = self.cores.iter().map(|core| &core.bell).chain([&self.control_bell]);
        let mut entries: Vec<_> = bells.map(|bell| PollFd::new(bell, PollFlags::IN)).collect();
        rustix::io::retry_on_intr(|| poll(&mut entries, Some(&Timespec::default()))).expect("eventfds can be polled");
        self.machine.with(|machine| {
            for entry in &entries {
                machine.env.set_readable(entry.as_fd().as_raw_fd(), !entry.revents().is_empty());
            }
        });
    }

    /// Puts each core on the agenda whose sleep would end now.
    pub fn wake(&self) {
        self.machine.with(|machine| {
            machine.wake_cores();
            if self.control_waits_for.iter().any(|&descriptor| machine.env.is_readable(descriptor)) {
                machine.env.soon(Event::Control);
            }
        });
    }
}
