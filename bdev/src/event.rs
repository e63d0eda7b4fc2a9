//! What a core's storage tells a command, and how it names the command.

use std::time::Duration;

use tiderace_reactor::{Buffer, DiskOp, Errno, Pool};

use crate::ControlReply;

/// Names one command. No two commands on a core have the same, so a late event finds nobody.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CommandHandle {
    pub connection: u16,
    pub task: u16,
    pub generation: u32,
}

impl CommandHandle {
    /// Names the command among its connection's, for a card to give back.
    #[inline]
    pub fn tag(self) -> u64 {
        u64::from(self.generation) << 16 | u64::from(self.task)
    }

    #[inline]
    pub fn from_tag(connection: u16, tag: u64) -> Self {
        Self { connection, task: (tag & 0xffff) as u16, generation: (tag >> 16 & 0xffff_ffff) as u32 }
    }
}

pub enum Event {
    /// The buffer that a command was waiting for.
    Granted(Buffer),
    /// A request has left its volume.
    Done(Ended),
    /// The control core has answered.
    Decided(Buffer, ControlReply),
    /// A limit has let the command go.
    Admitted,
}

pub struct Ended {
    pub(crate) op: DiskOp,
    pub(crate) result: Result<(), Errno>,
    pub(crate) buffer: Buffer,
    /// How long it waited to enter its disk.
    pub(crate) queued_for: Duration,
}

impl Event {
    /// For one whose command is gone.
    pub fn discard(self, pool: &mut Pool) {
        match self {
            Self::Granted(buffer) | Self::Done(Ended { buffer, .. }) | Self::Decided(buffer, _) => pool.give(buffer),
            Self::Admitted => {}
        }
    }
}
