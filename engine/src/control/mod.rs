//! The control core: listeners, logins, devices and everything else that involves more than one data core.
//!
//! It never waits. Each handler records what has happened and returns, and whatever may block goes to a worker.
//!
//! Each concern is a struct that keeps its own state. It is given the lower ones that it needs as arguments, and
//! returns what it needs of higher ones as a value. Only this file and the `route_` files know [`Control`], and
//! they do nothing but pass each event to the concerns in the right order. From the bottom up:
//!
//! | Concern | Modules |
//! |---|---|
//! | The event log, and the rings to the data cores | `event_log`, `cores`, `broadcast`, `core_reports` |
//! | The config in force, its ports, and what a host may see of it | `catalog`, `listeners`, `access`, `refusals` |
//! | Volumes, with their policies and limits | `volumes`, `io_limits` |
//! | Connections and sessions | `connections`, `placement`, `unauthenticated`, `handshakes`, `sessions` |
//! | Logins, and NVMe controllers | `iscsi`, `srp`, `nvme` |
//! | The LUNs and NSIDs that hosts know | `holds`, `history_store` |
//! | Requests that span them | `resets`, `revision`, `review`, `report`, `shutdown`, `pause`, `handover_room` |
//!
//! RDMA devices are the [`Fabric`]'s, which works in the same way.

mod access;
mod broadcast;
mod catalog;
mod connections;
mod core_reports;
mod cores;
mod event_log;
mod handover_room;
mod handshakes;
mod history_store;
mod holds;
mod ids;
mod io_limits;
mod iscsi;
mod listener_table;
mod listeners;
mod nvme;
mod pause;
mod placement;
mod random;
mod refusals;
mod report;
mod resets;
mod review;
mod revision;
mod route_checkpoint;
mod route_connections;
mod route_handshakes;
mod route_logins;
mod route_requests;
mod route_upgrade;
mod sessions;
mod shutdown;
mod srp;
mod unauthenticated;
mod volumes;

use std::collections::BTreeSet;
use std::os::fd::RawFd;
use std::sync::Arc;

use tiderace_bdev::{ControlOp, ControlRequest};
use tiderace_config::Config;
use tiderace_rdma::{Core, Fabric, Settings, Verbs};
use tiderace_reactor::{Cause, Time, Workers};
use tiderace_tcp::Network;

use self::catalog::Catalog;
use self::connections::Connections;
use self::core_reports::CoreReports;
pub use self::cores::CoreSetup;
use self::cores::Cores;
use self::event_log::EventLog;
pub use self::handover_room::HandoverRoom;
pub use self::handshakes::HandshakeStep;
use self::handshakes::Handshakes;
use self::history_store::SaveJob;
pub use self::history_store::{HistorySaved, SaveHistory};
use self::holds::Holds;
use self::ids::ConnectionId;
use self::io_limits::IoLimits;
use self::iscsi::IscsiLogins;
pub use self::listener_table::ListenerSettings;
pub use self::listeners::Listeners;
use self::nvme::{Controllers, DiscoveryLog, Grants, NvmeLogins};
pub use self::pause::{AT_REST_WITHIN, PauseOutcome};
use self::pause::{Pause, Step};
use self::placement::Placements;
use self::resets::Resets;
use self::revision::Revisions;
pub use self::revision::{Inventory, NextVolume, Revision};
use self::route_checkpoint::Upgraded;
use self::sessions::Sessions;
use self::shutdown::Shutdown;
use self::srp::SrpLogins;
use self::volumes::{ChangeRequest, Requester, Volumes};
pub use self::volumes::{
    DiskDone, DiskFinder, Owners, Receipt, Reopened, ReservationSwap, StoredReservations, Swapped, VolumeSetup,
};
use crate::data::{FromCore, MAILBOX_RETRY, MAX_CONNECTIONS, Notice, Request};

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
    Handshake(Box<HandshakeStep>),
    Freed,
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
    catalog: Catalog,
    volumes: Volumes,
    io_limits: IoLimits,
    revisions: Revisions,
    disks: P::Disks,
    listeners: Listeners<P::Network>,
    cores: Cores<P::Verbs>,
    reports: CoreReports,
    fabric: Fabric<P::Verbs>,
    workers: P::Workers,
    connections: Connections,
    handshakes: Handshakes,
    sessions: Sessions,
    iscsi: IscsiLogins,
    srp: SrpLogins,
    nvme: NvmeLogins,
    controllers: Controllers,
    grants: Grants,
    discovery: DiscoveryLog,
    holds: Holds,
    resets: Resets,
    shutdown: Option<Shutdown>,
    pause: Option<Pause<P::Verbs>>,
    upgraded: Option<Upgraded>,
    event_log: EventLog,
    now: Time,
}

impl<P: Platform> Control<P> {
    pub fn new(Setup { config, port_ids, volumes, listeners, cores, verbs, disks, workers }: Setup<P>) -> Self {
        let fabric_cores = cores.iter().map(|core| Core { pool: core.pool, numa_node: core.numa_node }).collect();
        let max_links = cores.len() * usize::from(MAX_CONNECTIONS);
        let fabric_settings = Settings { shared_receives: config.runtime.shared_receives, max_links };
        let mut control = Self {
            catalog: Catalog::new(config.clone(), port_ids),
            volumes: Volumes::new(),
            io_limits: IoLimits::default(),
            revisions: Revisions::default(),
            disks,
            listeners,
            reports: CoreReports::new(cores.len()),
            fabric: Fabric::new(verbs, fabric_cores, fabric_settings),
            workers,
            connections: Connections::new(Placements::new(cores.iter().map(|core| core.numa_node))),
            cores: Cores::new(cores),
            handshakes: Handshakes::default(),
            sessions: Sessions::default(),
            iscsi: IscsiLogins::default(),
            srp: SrpLogins::default(),
            nvme: NvmeLogins::default(),
            controllers: Controllers::default(),
            grants: Grants::default(),
            discovery: DiscoveryLog::default(),
            holds: Holds::default(),
            resets: Resets::default(),
            shutdown: None,
            pause: None,
            upgraded: None,
            event_log: EventLog::default(),
            now: Time::ZERO,
        };
        control.volumes.set_group(&config.group);
        control.controllers.set_gateway_number(config.group.as_ref().and_then(|group| group.this?.try_into().ok()));
        for (slot, setup) in (0..).zip(volumes) {
            let settings = config.volumes[usize::from(slot)].clone();
            control.volumes.add(slot, setup, settings, control.catalog.port_ids(), &mut control.cores, Time::ZERO);
        }
        control.holds.note_config(&control.catalog, &control.volumes);
        control.io_limits.update(&control.catalog, &mut control.cores);
        control.listeners.commit(control.catalog.listeners_mut(), &mut control.fabric, &BTreeSet::new());
        control
    }

    pub fn config(&self) -> &Config {
        self.catalog.config()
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
        let is_still = self.pause.as_ref().is_some_and(|pause| pause.step != Step::Draining);
        let mut next = if is_still { self.turn_while_still() } else { self.serve() };
        let was_paused = self.pause.is_some();
        next = next.min(self.advance_pause());
        if was_paused && self.pause.is_none() {
            next = now;
        }
        next = next.min(self.reports.status_deadline());
        self.cores.flush();
        if self.cores.is_pushed_back() {
            next = next.min(now + MAILBOX_RETRY);
        }
        next
    }

    fn serve(&mut self) -> Time {
        let now = self.now;
        let has_more = self.poll_workers() | self.poll_cores();
        let mut next = if has_more { now } else { Time::NEVER };
        if self.pause.is_none() {
            next = next.min(self.accept_tcp());
            next = next.min(self.advance_handshakes());
        }
        next = next.min(self.advance_shutdown());
        next = next.min(self.volumes.advance(self.catalog.config().runtime.offline_timeout, &mut self.cores, now));
        self.route_outputs();
        if self.pause.is_none() {
            self.fabric.poll_events(now);
        }
        next = next.min(self.advance_fabric());
        next = next.min(self.advance_nvme());
        next = next.min(self.advance_holds());
        if self.pause.is_none() && self.connections.has_closed_in_handshake() {
            next = now;
        }
        next.min(self.event_log.advance(now))
    }

    /// What to wait on, beside the doorbell that cores and workers ring.
    pub fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        let is_watching = self.pause.as_ref().is_none_or(|pause| pause.step == Step::Left);
        self.listeners.descriptors(self.now).chain(self.fabric.descriptors()).filter(move |_| is_watching)
    }

    /// Says whether the budget has run out.
    fn poll_workers(&mut self) -> bool {
        for _ in 0..BUDGET {
            let Some(done) = self.workers.next_result() else { return false };
            match done {
                Done::Fabric(done) => self.fabric.done(done, self.now),
                Done::Disk(done) => self.volumes.job_done(done, &mut self.cores, self.now),
                Done::HistorySaved(saved) => self.holds.saved(saved, &mut self.event_log, self.now),
                Done::Handshake(step) => self.handshakes.step_done(*step),
                Done::Freed => {}
            }
            self.route_outputs();
        }
        true
    }

    /// Says whether some core's budget has run out.
    fn poll_cores(&mut self) -> bool {
        let mut has_more = false;
        for core in 0..self.cores.count() {
            has_more |= self.poll_core(core);
        }
        has_more
    }

    /// Says whether the budget has run out.
    fn poll_core(&mut self, core: usize) -> bool {
        for _ in 0..BUDGET {
            let Some(message) = self.cores.receive(core) else { return false };
            self.route_message(core, message);
            self.route_outputs();
        }
        true
    }

    fn route_message(&mut self, core: usize, message: FromCore<P::Verbs>) {
        let id = |slot| self.connections.placements().occupant(core, slot);
        match message {
            FromCore::Attached(slot) => self.receives_posted(id(slot)),
            FromCore::Request(slot, Request::Iscsi(request)) => self.iscsi_request(id(slot), request),
            FromCore::Request(slot, Request::Srp(request)) => self.srp_request(id(slot), request),
            FromCore::Request(slot, Request::Nvme(request)) => self.nvme_request(id(slot), request),
            FromCore::ControlRequest(slot, request) => self.control_request(core, id(slot), request),
            FromCore::Slow(slot, command) => self.note_slow_command(id(slot), command),
            FromCore::Closing(slot, cause) => self.commands_dropped(id(slot), cause),
            FromCore::Closed(slot, connection) => self.left_core(id(slot), connection.link),
            FromCore::InForce(round) if self.revisions.awaits(round) => self.revision_confirmed(round),
            FromCore::InForce(round) => self.volumes.policy_in_force(round, &mut self.cores),
            FromCore::Reset { round } => self.reset_acknowledged(round),
            FromCore::GroupFailed(group) => self.fabric.group_failed(group),
            FromCore::GroupWear(group, is_worn) => self.fabric.note_wear(group, is_worn),
            FromCore::GroupDetached(group) => self.fabric.group_detached(group),
            FromCore::Replaced(volume) => self.volumes.replaced(volume, &mut self.cores, self.now),
            FromCore::DiskFault(fault) => self.volumes.note_fault(fault, self.now),
            FromCore::Flushed { volume, durable } => self.volume_flushed(volume, durable),
            FromCore::Report(report) => self.take_report(core, report),
            FromCore::AtRest(round) => self.core_at_rest(round),
            FromCore::Restless(round, obstacle) => self.core_restless(core, round, obstacle),
            FromCore::Detached(connections) => self.core_detached(core, connections),
        }
    }

    fn control_request(&mut self, core: usize, from: ConnectionId, request: ControlRequest) {
        let ControlRequest { number, volume, control_op } = request;
        match control_op {
            ControlOp::Change(caller, change) => {
                let request = ChangeRequest { requester: Requester::Core { core, number }, from, caller, change };
                self.volumes.change_policy(volume, request, &mut self.cores, self.now);
            }
            ControlOp::Extent(offset) => self.volumes.map_extent(volume, offset, core, number),
        }
    }

    /// Carries out all that the volumes and the NVMe controllers have asked for. Either may lead to more of the other.
    fn route_outputs(&mut self) {
        loop {
            if let Some(output) = self.controllers.next_output() {
                self.route_nvme_output(output);
            } else if let Some(output) = self.volumes.next_output() {
                self.route_volume_output(output);
            } else {
                return;
            }
        }
    }

    fn route_volume_output(&mut self, output: volumes::Output) {
        match output {
            volumes::Output::Work(job) => {
                let disks = self.disks.clone();
                self.workers.run(job.lane(), move || Done::Disk(job.run(&disks)));
            }
            volumes::Output::Event(event) => self.event_log.record(event, self.now),
            volumes::Output::Changed(change) => self.controllers.volume_changed(&change),
            volumes::Output::AdminReply { queue, handle, reply } => {
                self.controllers.policy_changed(queue, handle, reply);
            }
        }
    }

    fn route_nvme_output(&mut self, output: nvme::Output) {
        match output {
            nvme::Output::Notify(id, notice) => self.notify(id, Notice::Nvme(notice)),
            nvme::Output::Close(id, cause) => self.close(id, cause),
            nvme::Output::ChangePolicy(volume, request) => {
                self.volumes.change_policy(volume, request, &mut self.cores, self.now);
            }
            nvme::Output::Rediscovered(admin) => self.update_known(admin),
            nvme::Output::QueuesGranted { admin, wanted, granted } => self.queues_granted(admin, wanted, granted),
        }
    }

    fn advance_holds(&mut self) -> Time {
        if let Some(job) = self.holds.next_save(self.now) {
            self.workers.run(SaveJob::LANE, move || Done::HistorySaved(job.run()));
        }
        self.holds.advance(self.now)
    }

    fn request_reports(&mut self) {
        let placements = self.connections.placements();
        self.reports.request(self.volumes.slot_count(), |core| placements.slot_count(core), &mut self.cores);
    }

    fn notify(&mut self, id: ConnectionId, notice: Notice) {
        self.connections.notify(id, notice, &mut self.cores);
    }

    fn close(&mut self, id: ConnectionId, cause: Cause) {
        self.connections.close(id, cause, &mut self.cores, &mut self.fabric, self.now);
    }
}
