//! A queue's part in an upgrade: coming to rest, and going on in the next process.

use std::time::Duration;

use tiderace_bdev::CommandHandle;
use tiderace_nvme::{Command, opcode};
use zerocopy::FromZeros;

use super::admin::AdminTask;
use super::fused::Fuse;
use super::tasks::{Entry, Owed, Work};
use super::{Phase, Queue, QueueParameters};
use crate::mover::HostBuffer;

impl Queue {
    /// Whether it has no open command, other than Asynchronous Event Requests that the controller has.
    pub fn is_at_rest(&self) -> bool {
        let awaits_event = |entry: &Entry| matches!(&entry.work, Work::Admin(task) if task.awaits_event());
        matches!(self.phase, Phase::New | Phase::Authenticating | Phase::Open)
            && self.tasks.iter().all(awaits_event)
            && self.requests.is_empty()
            && self.flush.is_none()
            && self.refusal.is_none()
            && self.fusing.is_none()
    }

    /// Whether the next command is the second half of an open one.
    pub fn awaits_fused_command(&self) -> bool {
        self.fusing.is_some()
    }

    pub(crate) fn awaits_data_pdu(&self) -> bool {
        self.tasks.iter().any(|entry| matches!(entry.owed, Some(Owed::Stream(_))))
    }

    /// The volume of some open command.
    pub fn volume_in_use(&self) -> Option<u16> {
        self.tasks.iter().find_map(|entry| if let Work::Io(task) = &entry.work { task.volume() } else { None })
    }

    /// Of the host's submission queue.
    pub fn head(&self) -> u16 {
        self.head
    }

    /// For a new queue. `parameters` are `None` before its Connect.
    pub fn restore(&mut self, head: u16, parameters: Option<QueueParameters>, is_open: bool, keep_alive: Duration) {
        if let Some(parameters) = parameters {
            self.parameters = parameters;
            self.phase = if is_open { Phase::Open } else { Phase::Authenticating };
        }
        self.head = head % self.parameters.entries;
        self.keep_alive = keep_alive;
    }

    /// Makes a task of an Asynchronous Event Request that the last process has taken.
    pub fn reopen_event_request(&mut self, cid: u16) -> CommandHandle {
        let command = Command { opcode: opcode::ASYNC_EVENT_REQUEST, cid: cid.into(), ..Command::new_zeroed() };
        let mut task = AdminTask::new(&command, 0, &[]);
        task.forward();
        let connection = self.settings.slot;
        self.tasks.insert(|slot| Entry {
            handle: CommandHandle { connection, task: slot, generation: 0 },
            cid,
            nsid: 0,
            host: HostBuffer::NONE,
            work: Work::Admin(task),
            owed: None,
            fuse: Fuse::None,
        })
    }
}
