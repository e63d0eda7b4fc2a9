//! One controller: its properties, and the admin commands that read and change its state.

mod discovery;
mod events;
mod features;
mod holds;
mod identify;
mod logs;
mod paths;
mod reservation_log;
mod temperature;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tiderace_bdev::{CommandHandle, Policy, VolumeCounters, VolumeInfo};

pub use self::discovery::Listing;
use self::events::Events;
use self::features::Settings;
use self::holds::Hold;
use self::reservation_log::ReservationLog;
use crate::{Command, Connect, DISCOVERY_NQN, ErrorLog, MAX_IO_QUEUES, Namespaces, Status, fabrics, opcode};

const VERSION: u32 = 0x0001_0400;
const ENABLE: u32 = 1;
const SHUTDOWN_BITS: u32 = 0b11 << 14;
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
}

/// The rest of the target, as far as this controller's host may see it.
pub trait Subsystem {
    fn volume(&self, index: u16) -> VolumeInfo;
    fn policy(&self, index: u16) -> &Policy;
    fn counters(&self, index: u16) -> VolumeCounters;
    fn uptime(&self) -> Duration;
    /// The discovery log's generation and entries.
    fn listings(&self) -> (u64, Vec<Listing<'_>>);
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
    /// Close the I/O queues.
    Reset,
    /// Close the I/O queues, then flush the namespaces and call [`Controller::flushed`].
    Shutdown,
    /// These NSIDs are no longer held. Tell the queues of [`Controller::usable_namespaces`].
    Rediscovered(Vec<u32>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Disabled,
    Ready,
    ShuttingDown,
    ShutDown,
    /// The shutdown's flush has failed.
    Failed,
}

/// What a subsystem calls itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Nameplate {
    pub serial: String,
    pub model: String,
}

pub struct Controller {
    id: u16,
    nqn: String,
    nameplate: Nameplate,
    host_id: [u8; 16],
    fabric: Fabric,
    namespaces: Namespaces,
    /// By NSID.
    holds: BTreeMap<u32, Hold>,
    most_namespaces: u32,
    path_changes: u32,
    errors: Arc<ErrorLog>,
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

    pub fn new(id: u16, connect: &Connect, nameplate: Nameplate, fabric: Fabric, namespaces: Namespaces) -> Self {
        Self {
            id,
            nqn: connect.subsystem.clone(),
            nameplate,
            most_namespaces: paths::most_namespaces(&namespaces),
            path_changes: 0,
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

    fn is_shutting_down(&self) -> bool {
        self.state == State::ShuttingDown
    }

    /// Whether its host has asked for a shutdown, as it does when it detaches.
    pub fn was_shut_down(&self) -> bool {
        self.configuration & SHUTDOWN_BITS != 0
    }

    pub fn flushed(&mut self, durable: bool) {
        if self.is_shutting_down() {
            self.state = if durable { State::ShutDown } else { State::Failed };
        }
    }

    pub fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.changes)
    }

    /// Whether the command should wait for fresh [`Subsystem::counters`].
    pub fn needs_counters(&self, command: &Command) -> bool {
        !self.is_discovery() && command.opcode() == opcode::GET_LOG_PAGE && command.0[40] == logs::HEALTH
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
        Answer::Now(match (command.fabrics_kind(), command.opcode()) {
            (Some(fabrics::PROPERTY_GET), _) => self.property(command).map_or_else(Reply::from, Reply::value),
            (Some(fabrics::PROPERTY_SET), _) => self.set_property(command).into(),
            (Some(fabrics::CONNECT), _) => Status::SEQUENCE_ERROR.into(),
            (Some(_), _) => Status::INVALID_OPCODE.into(),
            _ if self.state != State::Ready => Status::SEQUENCE_ERROR.into(),
            _ if command.is_fused() => Status::INVALID_FIELD.into(),
            (_, opcode::IDENTIFY) => self.identify(command, host_bytes, all).map_or_else(Reply::from, Reply::data),
            (_, opcode::GET_LOG_PAGE) => self.log(command, host_bytes, all).map_or_else(Reply::from, Reply::data),
            (_, opcode::GET_FEATURES) => self.feature(command, host_bytes, all).unwrap_or_else(Reply::from),
            (_, opcode::SET_FEATURES) if command.0[40] == features::PERSISTENCE => {
                return self.set_persistence(command, all).unwrap_or_else(|status| Answer::Now(status.into()));
            }
            (_, opcode::SET_FEATURES) => self.set_feature(command).map_or_else(Reply::from, Reply::value),
            (_, opcode::EVENT_REQUEST) => return self.request_event(handle, command.id()),
            (_, opcode::ABORT) if !self.is_discovery() => match (command.u16(40), command.u16(42)) {
                (0, id) => Self::abort_reply(self.abort_event_request(id)),
                (queue, id) => return Answer::Abort { queue, id },
            },
            _ => Status::INVALID_OPCODE.into(),
        })
    }

    fn property(&self, command: &Command) -> Result<u64, Status> {
        const CONTIGUOUS_QUEUES: u64 = 1 << 16;
        const READY_WITHIN_15_SECONDS: u64 = 30 << 24;
        const NVM_COMMAND_SET: u64 = 1 << 37;
        match (command.u32(44), command.0[40] & 0x07) {
            (0x00, 1) => Ok(u64::from(self.fabric.max_entries - 1)
                | CONTIGUOUS_QUEUES
                | READY_WITHIN_15_SECONDS
                | NVM_COMMAND_SET),
            (0x08, 0) => Ok(VERSION.into()),
            (0x14, 0) => Ok(self.configuration.into()),
            (0x1c, 0) => Ok(match self.state {
                // A reset is over once no command of the old queues can reach a disk.
                State::Disabled => (self.open_queues > 0).into(),
                State::Ready => 0b0001,
                State::ShuttingDown => 0b0101,
                State::ShutDown => 0b1001,
                State::Failed => 0b0111,
            }),
            _ => Err(Status::INVALID_FIELD),
        }
    }

    fn set_property(&mut self, command: &Command) -> Status {
        if (command.u32(44), command.0[40] & 0x07) != (0x14, 0) {
            return Status::INVALID_FIELD;
        }
        let (wanted, was_enabled) = (command.u32(48), self.configuration & ENABLE != 0);
        match self.state {
            _ if was_enabled && wanted & ENABLE == 0 => self.reset(),
            State::Ready | State::Disabled if wanted & SHUTDOWN_BITS != 0 => {
                self.state = State::ShuttingDown;
                self.changes.push(Change::Shutdown);
            }
            _ if !was_enabled && wanted & ENABLE != 0 => self.state = State::Ready,
            _ => {}
        }
        self.configuration = wanted;
        Status::SUCCESS
    }

    fn reset(&mut self) {
        let dropped = std::mem::take(&mut self.events).requests.into_iter();
        self.changes.extend(dropped.map(|(handle, _)| Change::Answer(handle, None)).chain([Change::Reset]));
        (self.state, self.granted_queues) = (State::Disabled, MAX_IO_QUEUES);
        self.settings = Settings::default();
        self.reservation_log.masks.clear();
        self.namespaces.set_write_through(false);
    }
}
