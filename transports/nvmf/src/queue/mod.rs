//! One connection's queue, on its data core.

mod abort;
mod admin;
mod command;
mod data;
mod flush;
mod fused;
mod handover;
mod tasks;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tiderace_bdev::{CommandHandle, CommandTable, PolicyEvent, Storage};
use tiderace_nvme::{ADMIN_QUEUE_ENTRIES, Command, ErrorLog, MAX_CAPSULE_DATA_BYTES, Namespaces, Reply, Status, Task};
use tiderace_reactor::{Cause, StagingBuffers, Time, Timeouts, wide};

use self::flush::Flush;
use self::tasks::Entry;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// The connection's slot on its core.
    pub slot: u16,
    /// The target account that pays for buffers until the queue is opened.
    pub first_target: u16,
    /// Of an I/O queue.
    pub max_entries: u16,
}

/// The most tasks that a connection has at once, before it is known which kind of queue it is.
pub fn max_tasks(max_entries: u16) -> u16 {
    max_entries.max(ADMIN_QUEUE_ENTRIES) + 1
}

/// What a Connect has settled.
#[derive(Clone)]
pub struct QueueParameters {
    pub queue: u16,
    pub entries: u16,
    pub flow_control: bool,
    /// The target's index.
    pub target: u16,
    pub namespaces: Namespaces,
    pub errors: Option<Arc<ErrorLog>>,
}

/// What a queue wants of the control core, or has to tell it.
pub enum Request {
    /// To be answered with [`Notice::Reply`].
    Command { handle: CommandHandle, command: Command, host_bytes: u32, data: Vec<u8> },
    /// Answers [`Notice::Abort`].
    Aborted(CommandHandle, bool),
    /// Answers [`Notice::Flush`].
    Flushed { round: u64, durable: bool },
    /// Answers [`Notice::AbortWrites`].
    WritesAborted(u64),
    /// What a TCP connection's ICReq and ICResp have settled.
    Digests { header: bool, data: bool },
}

pub enum Notice {
    /// Comes before the reply to a Connect that has succeeded.
    Open(QueueParameters),
    /// The same, for a queue that takes nothing but authentication until it is opened.
    Challenge(QueueParameters),
    /// Comes before the reply with which the connection ends.
    Refused(Cause),
    /// `None` drops the command without a completion.
    Reply(CommandHandle, Option<Reply>),
    /// The controller's keep-alive timeout, or zero for none. An admin queue starts its timer afresh.
    KeepAlive(Duration),
    /// Its host is still opening the other connections of its controller, and sends no Connect before it has all.
    RestartLoginTimer,
    /// Of the command with this id. The handle is the Abort command's.
    Abort(CommandHandle, u16),
    /// Of every namespace. The number, here and below, comes back with the answer.
    Flush(u64),
    /// Its host has connected again, and may have given this queue up. Its open writes end, to be sent again if not.
    AbortWrites(u64),
    /// The config has changed what the host sees.
    Namespaces(Namespaces),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
// Each command tests it, which is quicker with a tag of its own.
#[repr(u8)]
enum Phase {
    /// Takes nothing but a Connect.
    New,
    /// The control core has its Connect.
    Connecting,
    /// Takes nothing but Authentication Send and Receive.
    Authenticating,
    /// Takes the commands of its kind of queue.
    Open,
    /// Takes no new command, and ends once the open ones have.
    Stopping,
    /// The connection is to close, once what has been sent has left.
    Ended(Cause),
}

pub struct Queue {
    settings: Settings,
    parameters: QueueParameters,
    phase: Phase,
    /// Why the connection ends, once the command that was refused has been answered.
    refusal: Option<Cause>,
    /// Of the host's submission queue.
    head: u16,
    tasks: CommandTable<Entry>,
    staging: StagingBuffers,
    /// The last command, if it began a fused pair.
    fusing: Option<CommandHandle>,
    /// The slot of the one long log that is being read. Its data waits on the heap, outside the pool's shares.
    long_log: Option<u16>,
    /// Each belongs to a command of some admin queue, which bounds them.
    pub(crate) requests: VecDeque<Request>,
    flush: Option<Flush>,
    keep_alive: Duration,
    began_at: Time,
    kept_alive_at: Time,
    /// When data last came that was asked for, or none was due.
    data_at: Time,
}

impl Queue {
    pub fn new(settings: Settings, now: Time) -> std::io::Result<Self> {
        let tasks = max_tasks(settings.max_entries);
        Ok(Self {
            settings,
            parameters: QueueParameters {
                queue: 0,
                entries: ADMIN_QUEUE_ENTRIES,
                flow_control: true,
                target: settings.first_target,
                namespaces: Namespaces::default(),
                errors: None,
            },
            phase: Phase::New,
            refusal: None,
            head: 0,
            tasks: CommandTable::new(tasks)?,
            staging: StagingBuffers::new(tasks, wide(MAX_CAPSULE_DATA_BYTES))?,
            fusing: None,
            long_log: None,
            requests: VecDeque::new(),
            flush: None,
            keep_alive: Duration::ZERO,
            began_at: now,
            kept_alive_at: now,
            data_at: now,
        })
    }

    #[inline]
    pub(crate) fn slot(&self) -> u16 {
        self.settings.slot
    }

    /// What the queue wants of the control core. Ask after each poll, until there is nothing.
    #[inline]
    pub fn take_request(&mut self) -> Option<Request> {
        self.requests.pop_front()
    }

    pub fn notify(&mut self, notice: Notice, storage: &mut Storage) {
        match notice {
            Notice::Challenge(parameters) if self.phase == Phase::Connecting => {
                self.head %= parameters.entries;
                self.parameters = parameters;
                self.phase = Phase::Authenticating;
            }
            Notice::Open(parameters) if matches!(self.phase, Phase::Connecting | Phase::Authenticating) => {
                self.head %= parameters.entries;
                self.parameters = parameters;
                self.phase = Phase::Open;
            }
            Notice::Open(_) | Notice::Challenge(_) => {}
            Notice::Refused(cause) => self.refusal = Some(cause),
            Notice::Reply(handle, reply) => self.reply(handle, reply),
            Notice::KeepAlive(timeout) => {
                self.keep_alive = timeout;
                self.kept_alive_at = storage.now();
            }
            Notice::RestartLoginTimer if self.phase == Phase::New => {
                self.began_at = storage.now();
                self.kept_alive_at = storage.now();
            }
            Notice::RestartLoginTimer => {}
            Notice::Abort(handle, cid) => {
                let aborted = self.abort_by_cid(cid, storage);
                self.requests.push_back(Request::Aborted(handle, aborted));
            }
            Notice::Namespaces(new) => self.set_namespaces(new, storage),
            Notice::Flush(round) => self.begin_flush(round, storage),
            Notice::AbortWrites(round) => {
                self.fail_all_io(Task::writes, Status::INTERNAL_PATH_ERROR, storage);
                self.requests.push_back(Request::WritesAborted(round));
            }
        }
    }

    /// The volume's policy has changed. The controller tells the host.
    pub fn notify_event(&mut self, volume: u16, event: &PolicyEvent, storage: &mut Storage) {
        if self.parameters.queue != 0 && self.parameters.namespaces.loses_commands(event) {
            self.fail_all_io(|task| task.volume() == Some(volume), Status::PREEMPTED, storage);
        }
    }

    pub fn has_target(&self) -> bool {
        self.parameters.target != self.settings.first_target
    }

    pub fn is_logged_in(&self) -> bool {
        self.phase == Phase::Open
    }

    /// How long the host has said that it may be silent.
    pub fn keep_alive(&self) -> Duration {
        self.keep_alive
    }

    /// As of the last tick.
    pub fn data_overdue(&self, now: Time) -> Duration {
        now.since(self.data_at)
    }

    /// See [`Time::excuse`].
    pub fn excuse(&mut self, stall: Duration, now: Time) {
        for since in [&mut self.began_at, &mut self.kept_alive_at, &mut self.data_at] {
            since.excuse(stall, now);
        }
    }

    /// Checks the deadlines. An error ends the connection; `true` asks for a poll.
    pub fn tick(&mut self, timeouts: Timeouts, now: Time) -> Result<bool, Cause> {
        if !self.tasks.iter().any(|entry| entry.owed.is_some()) {
            self.data_at = now;
        }
        // Only the admin queue gets keep-alives: the I/O queues go with it.
        let expects_keep_alives = self.parameters.queue == 0 && !self.keep_alive.is_zero();
        match self.phase {
            Phase::New | Phase::Connecting | Phase::Authenticating if now.since(self.began_at) >= timeouts.login => {
                Err(Cause::LoginTimeout)
            }
            Phase::New if now.since(self.kept_alive_at) >= timeouts.silence => Err(Cause::PeerSilent),
            _ if expects_keep_alives && now.since(self.kept_alive_at) >= self.keep_alive => {
                Err(Cause::KeepAliveExpired)
            }
            _ => Ok(false),
        }
    }

    /// Finishes the open commands, and ends. An admin queue stays, or its host would give up the others at once.
    pub fn stop(&mut self) {
        self.phase = match self.phase {
            Phase::Open if self.parameters.queue == 0 => Phase::Open,
            Phase::Open | Phase::Stopping => Phase::Stopping,
            Phase::New | Phase::Connecting | Phase::Authenticating => Phase::Ended(Cause::Shutdown),
            Phase::Ended(_) => self.phase,
        };
    }

    pub(crate) fn end(&mut self, cause: Cause, storage: &mut Storage) {
        self.close(storage);
        self.phase = Phase::Ended(cause);
    }

    /// Why the queue has ended. Close the connection once its last output has been sent.
    #[inline]
    pub fn ended(&self) -> Option<Cause> {
        if let Phase::Ended(cause) = self.phase { Some(cause) } else { None }
    }

    /// The connection is closing: nothing of the queue's enters a disk after this.
    pub fn close(&mut self, storage: &mut Storage) {
        for slot in self.tasks.slots() {
            self.abort(slot, Status::ABORTED, storage);
            self.tasks.remove(slot);
        }
        self.cancel_flush(storage);
    }
}
