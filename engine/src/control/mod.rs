//! The control core: listeners, logins, devices and everything else that involves more than one data core.
//!
//! It never waits. Each handler records what has happened and returns, and whatever may block goes to a worker.

mod catalog;
mod connections;
mod cores;
mod holds;
mod iscsi;
mod journal;
mod listeners;
mod nvme;
mod nvme_authenticate;
mod nvme_connect;
mod nvme_view;
mod policies;
mod random;
mod rdma;
mod refusals;
mod report;
mod resets;
mod review;
mod revision;
mod sessions;
mod shutdown;
mod srp;
mod strangers;
mod volumes;

use std::collections::BTreeMap;
use std::os::fd::RawFd;
use std::sync::Arc;

use tiderace_bdev::Limits;
use tiderace_config::Config;
use tiderace_rdma::{Fabric, LinkId, Verbs};
use tiderace_reactor::{Time, Workers};
use tiderace_tcp::Network;

use self::connections::{ConnectionId, Record};
use self::cores::Core;
pub use self::cores::CoreSetup;
use self::holds::Holds;
pub use self::holds::{HistorySaved, SaveHistory};
use self::journal::Journal;
pub use self::listeners::Listeners;
use self::nvme::Controllers;
use self::policies::Policies;
use self::resets::Reset;
use self::revision::Unconfirmed;
pub use self::revision::{Inventory, NextVolume, Revision};
use self::sessions::Sessions;
use self::shutdown::Shutdown;
use self::strangers::Strangers;
pub use self::volumes::{DiskDone, DiskFinder, VolumeSetup};
use self::volumes::{DiskWatch, VolumeState};
use crate::data::{FromCore, MAILBOX_RETRY, Request};

/// Results of workers, and messages of each data core, taken in one turn.
const BUDGET: usize = 256;

/// The world that a control core runs in.
pub trait Platform {
    type Verbs: Verbs;
    type Network: Network;
    type Disks: DiskFinder;
    type Workers: Workers<Done<Self::Verbs>>;
}

/// What a worker's job gives.
pub enum Done<V: Verbs> {
    Fabric(tiderace_rdma::Done<V>),
    Disk(DiskDone),
    HistorySaved(HistorySaved),
}

pub struct Setup<P: Platform> {
    pub config: Arc<Config>,
    /// For each of the config's ports.
    pub port_ids: Vec<u16>,
    pub volumes: Vec<VolumeSetup>,
    pub listeners: Listeners<P::Network>,
    pub cores: Vec<CoreSetup<P::Verbs>>,
    pub verbs: P::Verbs,
    pub disks: P::Disks,
    pub workers: P::Workers,
}

pub struct Control<P: Platform> {
    config: Arc<Config>,
    port_ids: Vec<u16>,
    /// By slot.
    volumes: Vec<VolumeState>,
    /// For each of the config's volumes, and targets.
    volume_slots: Vec<u16>,
    target_slots: Vec<u16>,
    limits: Arc<Limits>,
    unconfirmed: BTreeMap<u64, Unconfirmed>,
    disks: P::Disks,
    disk_watch: DiskWatch,
    listeners: Listeners<P::Network>,
    cores: Vec<Core<P::Verbs>>,
    fabric: Fabric<P::Verbs>,
    workers: P::Workers,
    connections: BTreeMap<ConnectionId, Record>,
    strangers: Strangers,
    by_link: BTreeMap<LinkId, ConnectionId>,
    sessions: Sessions,
    controllers: Controllers,
    resets: BTreeMap<u64, Reset>,
    policies: Policies,
    holds: Holds,
    /// Numbers connections, resets and rounds of policy.
    last_id: u64,
    journal: Journal,
    status_due: Option<Time>,
    shutdown: Option<Shutdown>,
    now: Time,
}

impl<P: Platform> Control<P> {
    pub fn new(Setup { config, port_ids, volumes, listeners, cores, verbs, disks, workers }: Setup<P>) -> Self {
        let pools = cores.iter().map(|core| core.pool).collect();
        let mut control = Self {
            policies: Policies::default(),
            holds: Holds::default(),
            fabric: Fabric::new(verbs, pools),
            cores: cores.into_iter().map(Core::new).collect(),
            volume_slots: (0..).take(volumes.len()).collect(),
            target_slots: (0..).take(config.targets.len()).collect(),
            limits: Arc::default(),
            unconfirmed: BTreeMap::new(),
            config,
            port_ids,
            volumes: Vec::new(),
            disks,
            disk_watch: DiskWatch::new(),
            listeners,
            workers,
            connections: BTreeMap::new(),
            strangers: Strangers::new(),
            by_link: BTreeMap::new(),
            sessions: Sessions::default(),
            controllers: Controllers::default(),
            resets: BTreeMap::new(),
            last_id: 0,
            journal: Journal::default(),
            status_due: None,
            shutdown: None,
            now: Time::ZERO,
        };
        for (slot, setup) in (0..).zip(volumes) {
            control.add_volume(slot, setup, control.config.volumes[usize::from(slot)].clone());
        }
        control.note_numbers();
        control.revise_limits(&Default::default());
        control.listeners.commit(&mut control.fabric, &Default::default());
        control
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Whether every RDMA listener has been tried once.
    pub fn has_started(&self) -> bool {
        self.fabric.has_started()
    }

    /// Handles a bounded amount of all that has happened, and says when to call again if nothing else does.
    ///
    /// Before sleeping until then, mark the doorbell asleep and call once more.
    pub fn turn(&mut self, now: Time) -> Time {
        self.now = now;
        let mut more = self.poll_workers();
        for core in 0..self.cores.len() {
            more |= self.poll_core(core);
        }
        let next =
            self.accept_tcp().min(self.advance_shutdown()).min(self.advance_volumes()).min(self.advance_policies());
        self.fabric.poll_events(now);
        let next = next.min(self.advance_fabric()).min(self.advance_controllers()).min(self.advance_holds());
        let next = next.min(self.journal.advance(now)).min(self.status_due.unwrap_or(Time::NEVER));
        self.cores.iter_mut().for_each(|core| core.handle.to_core.flush());
        match (more, self.cores.iter().any(|core| core.handle.to_core.is_pushed_back())) {
            (true, _) => now,
            (false, true) => next.min(now + MAILBOX_RETRY),
            (false, false) => next,
        }
    }

    /// What to wait on, beside the doorbell that cores and workers ring.
    pub fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        self.listeners.descriptors(self.now).chain(self.fabric.descriptors())
    }

    fn poll_workers(&mut self) -> bool {
        for _ in 0..BUDGET {
            match self.workers.next_result() {
                Some(Done::Fabric(done)) => self.fabric.done(done, self.now),
                Some(Done::Disk(done)) => self.disk_done(done),
                Some(Done::HistorySaved(outcome)) => self.history_saved(outcome),
                None => return false,
            }
        }
        true
    }

    fn poll_core(&mut self, core: usize) -> bool {
        for _ in 0..BUDGET {
            let Some(message) = self.cores[core].handle.from_core.receive() else { return false };
            let id = |control: &Self, slot| control.cores[core].occupant(slot);
            match message {
                FromCore::Attached(slot) => self.receives_posted(id(self, slot)),
                FromCore::Request(slot, Request::Iscsi(request)) => self.iscsi_request(id(self, slot), request),
                FromCore::Request(slot, Request::Srp(request)) => self.srp_request(id(self, slot), request),
                FromCore::Request(slot, Request::Nvme(request)) => self.nvme_request(id(self, slot), request),
                FromCore::ControlRequest(slot, control_request) => {
                    self.control_request(core, id(self, slot), control_request)
                }
                FromCore::InForce(round) if self.unconfirmed.contains_key(&round) => self.confirmed(round),
                FromCore::InForce(round) => self.in_force(round),
                FromCore::Slow(slot, command) => self.note_slow(id(self, slot), command),
                FromCore::Closing(slot, cause) => self.closing(id(self, slot), cause),
                FromCore::Closed(slot, connection) => self.closed(id(self, slot), connection.link),
                FromCore::Reset { round } => self.reset_acknowledged(round),
                FromCore::QueueFailed(queue) => self.fabric.queue_failed(queue),
                FromCore::QueueDetached(queue) => self.fabric.queue_detached(queue),
                FromCore::Replaced(volume) => self.replaced(volume),
                FromCore::DiskFault(fault) => self.disk_fault(fault),
                FromCore::Flushed { volume, durable } => self.flushed(volume, durable),
                FromCore::Report(report) => self.take_report(core, report),
            }
        }
        true
    }
}
