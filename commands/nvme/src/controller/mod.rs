//! One controller: its properties, and the admin commands that read and change its state.

mod ana;
mod discovery;
mod events;
mod features;
mod handover;
mod holds;
mod identify;
mod logs;
mod properties;
mod reservation_log;
mod temperature;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tiderace_bdev::{CommandHandle, Policy, VolumeCounters, VolumeInfo};

pub use self::discovery::DiscoveredPath;
use self::events::Events;
use self::features::Settings;
use self::holds::Hold;
use self::reservation_log::ReservationLog;
use crate::wire::admin::Abort;
use crate::wire::fabrics::{cc, fctype};
use crate::wire::features::{Features, fid};
use crate::wire::logs::{GetLogPage, lid};
use crate::{Command, Connect, DISCOVERY_NQN, ErrorLog, MAX_IO_QUEUES, Namespaces, Status, SubsystemLabels, opcode};

/// NVMe 1.4.0.
const VERSION: u32 = 0x0001_0400;
/// The standard's limit for a discovery controller without keep-alive.
const IDLE_DISCOVERY: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Rdma,
    Tcp,
}

/// What a controller's connections can do.
#[derive(Clone, Copy, Debug)]
pub struct Fabric {
    pub transport: Transport,
    /// Of an I/O queue.
    pub max_entries: u16,
    /// What may come behind a command.
    pub capsule_data_bytes: u32,
}

/// The rest of the target, as far as this controller's host may see it.
pub trait Subsystem {
    fn volume(&self, index: u16) -> VolumeInfo;
    fn policy(&self, index: u16) -> &Policy;
    fn counters(&self, index: u16) -> VolumeCounters;
    fn uptime(&self) -> Duration;
    /// How many I/O queues its host could be given now. At least one.
    fn io_queues_on_offer(&self) -> u16;
    /// The discovery log's generation and entries.
    fn listings(&self) -> (u64, Vec<DiscoveredPath<'_>>);
}

#[derive(Clone, Debug)]
pub struct Reply {
    pub status: Status,
    pub result: u64,
    /// Zeroes follow it, up to the length of the command's SGL.
    pub data: Vec<u8>,
}

impl From<Status> for Reply {
    fn from(status: Status) -> Self {
        Self { status, result: 0, data: Vec::new() }
    }
}

impl Reply {
    pub fn value(result: impl Into<u64>) -> Self {
        Self { result: result.into(), ..Status::SUCCESS.into() }
    }

    fn data(data: Vec<u8>) -> Self {
        Self { data, ..Status::SUCCESS.into() }
    }
}

pub enum Answer {
    Now(Reply),
    /// It comes as a [`Change::Answer`], if ever.
    Later,
    /// Try to abort this command of an I/O queue, and answer with [`Controller::abort_reply`].
    Abort {
        queue: u16,
        id: u16,
    },
    /// Set whether these volumes' reservations outlive a restart of the machine, and answer with the outcome.
    Persist {
        volumes: Vec<u16>,
        persists: bool,
    },
}

/// What a controller needs done beyond its own state.
pub enum Change {
    /// `None` drops the command without a completion.
    Answer(CommandHandle, Option<Reply>),
    KeepAlive(Duration),
    /// Its host has asked for so many I/O queues, of those that we have at all, and may open so many.
    QueuesGranted {
        wanted: u16,
        granted: u16,
    },
    /// Close the I/O queues.
    Reset,
    /// Close the I/O queues, then flush the namespaces and call [`Controller::flushed`].
    Shutdown,
    /// These NSIDs are no longer held. Tell the queues of [`Controller::usable_namespaces`].
    Rediscovered(Vec<u32>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// New or reset. It takes only Fabrics commands.
    Disabled,
    /// The host has enabled it.
    Ready,
    /// Its I/O queues are closing, or its namespaces are being flushed.
    ShuttingDown,
    /// The shutdown is complete.
    ShutDown,
    /// The shutdown's flush has failed.
    Failed,
}

pub struct Controller {
    id: u16,
    nqn: String,
    subsystem_labels: SubsystemLabels,
    host_id: [u8; 16],
    fabric: Fabric,
    namespaces: Namespaces,
    /// By NSID.
    holds: BTreeMap<u32, Hold>,
    most_namespaces: u32,
    ana_changes: u32,
    errors: Arc<ErrorLog>,
    /// The property CC, as the host last set it.
    configuration: u32,
    state: State,
    granted_queues: u16,
    /// Those that are connected, or still closing.
    open_queues: usize,
    keep_alive: Duration,
    settings: Settings,
    events: Events,
    reservation_log: ReservationLog,
    changes: Vec<Change>,
}

impl Controller {
    /// Aborts that may wait for their I/O queues at once.
    pub const MAX_ABORTS: u8 = 4;

    pub fn new(
        id: u16,
        connect: &Connect,
        subsystem_labels: SubsystemLabels,
        fabric: Fabric,
        namespaces: Namespaces,
    ) -> Self {
        Self {
            id,
            nqn: connect.subsystem.clone(),
            subsystem_labels,
            most_namespaces: ana::most_namespaces(&namespaces),
            ana_changes: 0,
            host_id: connect.host_id,
            fabric,
            namespaces,
            holds: BTreeMap::new(),
            errors: Arc::default(),
            configuration: 0,
            state: State::Disabled,
            granted_queues: MAX_IO_QUEUES,
            open_queues: 0,
            keep_alive: connect.keep_alive,
            settings: Settings::default(),
            events: Events::default(),
            reservation_log: ReservationLog::default(),
            changes: Vec::new(),
        }
    }

    fn is_discovery(&self) -> bool {
        self.nqn == DISCOVERY_NQN
    }

    pub fn namespaces(&self) -> &Namespaces {
        &self.namespaces
    }

    pub fn errors(&self) -> &Arc<ErrorLog> {
        &self.errors
    }

    /// How long its admin queue may be silent. Zero is for ever.
    pub fn keep_alive(&self) -> Duration {
        if self.keep_alive.is_zero() && self.is_discovery() { IDLE_DISCOVERY } else { self.keep_alive }
    }

    pub fn belongs_to(&self, connect: &Connect) -> bool {
        self.nqn == connect.subsystem && self.host_id == connect.host_id
    }

    pub fn shares_host_and_subsystem(&self, other: &Self) -> bool {
        self.nqn == other.nqn && self.host_id == other.host_id
    }

    pub fn takes_queue(&self, queue: u16) -> bool {
        self.state == State::Ready && !self.is_discovery() && (1..=self.granted_queues).contains(&queue)
    }

    pub fn set_open_queues(&mut self, count: usize) {
        self.open_queues = count;
    }

    /// Whether its host has asked for a shutdown, as it does when it detaches.
    pub fn was_shut_down(&self) -> bool {
        self.configuration & cc::SHN != 0
    }

    pub fn flushed(&mut self, succeeded: bool) {
        if self.state == State::ShuttingDown {
            self.state = if succeeded { State::ShutDown } else { State::Failed };
        }
    }

    pub fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.changes)
    }

    /// Whether the command should wait for fresh [`Subsystem::counters`].
    pub fn needs_counters(&self, command: &Command) -> bool {
        !self.is_discovery()
            && command.opcode == opcode::GET_LOG_PAGE
            && command.dwords::<GetLogPage>().lid == lid::HEALTH
    }

    pub fn abort_reply(aborted: bool) -> Reply {
        Reply::value(!aborted)
    }

    /// `host_bytes` is the length of the command's SGL.
    pub fn execute(
        &mut self,
        handle: CommandHandle,
        command: &Command,
        host_bytes: u32,
        all: &impl Subsystem,
    ) -> Answer {
        if let Some(kind) = command.fctype() {
            return Answer::Now(self.execute_fabrics(kind, command));
        }
        let reply: Reply = match command.opcode {
            _ if self.state != State::Ready => Status::SEQUENCE_ERROR.into(),
            _ if command.is_fused() => Status::INVALID_FIELD.into(),
            opcode::IDENTIFY => self.identify(command, host_bytes, all).map_or_else(Reply::from, Reply::data),
            opcode::GET_LOG_PAGE => self.log(command, host_bytes, all).map_or_else(Reply::from, Reply::data),
            opcode::GET_FEATURES => self.get_feature(command, host_bytes, all).unwrap_or_else(Reply::from),
            opcode::SET_FEATURES if command.dwords::<Features>().fid == fid::RESERVATION_PERSISTENCE => {
                return self.set_persistence(command, all).unwrap_or_else(|status| Answer::Now(status.into()));
            }
            opcode::SET_FEATURES => self.set_feature(command, all).map_or_else(Reply::from, Reply::value),
            opcode::ASYNC_EVENT_REQUEST => return self.request_event(handle, command.cid.get()),
            opcode::ABORT if !self.is_discovery() => return self.abort(command.dwords()),
            _ => Status::INVALID_OPCODE.into(),
        };
        Answer::Now(reply)
    }

    fn execute_fabrics(&mut self, kind: u8, command: &Command) -> Reply {
        match kind {
            fctype::PROPERTY_GET => self.get_property(command.dwords()).map_or_else(Reply::from, Reply::value),
            fctype::PROPERTY_SET => self.set_property(command.dwords()).into(),
            fctype::CONNECT => Status::SEQUENCE_ERROR.into(),
            _ => Status::INVALID_OPCODE.into(),
        }
    }

    fn abort(&mut self, fields: Abort) -> Answer {
        let queue = fields.sqid.get();
        let id = fields.cid.get();
        if queue != 0 {
            return Answer::Abort { queue, id };
        }
        let aborted = self.abort_event_request(id);
        Answer::Now(Self::abort_reply(aborted))
    }
}
