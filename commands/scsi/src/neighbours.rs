//! When a command gets TASK SET FULL, so that its slow volume leaves room for the connection's other volumes.
//!
//! A host then holds back that logical unit alone, and sends the command again when another has ended.

use tiderace_bdev::{Op, Storage};

use crate::command::Command;
use crate::task_set::TaskSet;
use crate::transport::FlowControl;

/// A limited volume may always have one in so many places, which keeps it at its limit.
const LEAST_SHARE: usize = 16;

/// Which volumes a connection's host has addressed. Its first command for each becomes a task, to take the unit attention.
#[derive(Clone, Copy, Default)]
pub(crate) enum Neighbours {
    #[default]
    None,
    /// Such a host has no other volume to lose by waiting. It may be QEMU, which gives up after a few refusals.
    OnlyVolume(u16),
    Several,
}

impl Neighbours {
    #[inline]
    pub fn note(&mut self, command: &Command) {
        match (*self, command.unit) {
            (Self::None, Some(unit)) => *self = Self::OnlyVolume(unit.volume),
            (Self::OnlyVolume(volume), Some(unit)) if unit.volume != volume => *self = Self::Several,
            _ => {}
        }
    }

    /// Whether a new command would keep a place in the window that other volumes need.
    #[inline]
    pub fn need_place<T>(
        self,
        command: &Command,
        tasks: &TaskSet<T>,
        flow: &impl FlowControl,
        storage: &Storage,
    ) -> bool {
        let size = flow.size();
        if tasks.len() < size / 2 {
            return false;
        }
        let Some(volume) = command.disk_volume() else { return false };
        let is_shared = matches!(self, Self::Several);
        if !flow.can_park() && (storage.is_stuck(volume) || (is_shared && storage.is_stalled(volume))) {
            return true;
        }
        // As with buffers, the first limited volume keeps half at most, and the next half of the rest.
        let share = size.saturating_sub(tasks.len()).max(size.div_ceil(LEAST_SHARE));
        is_shared && is_limited(command, size / 2, storage) && count(tasks, volume) >= share
    }

    /// Whether a task whose data has no buffer would keep other volumes' commands waiting behind that data.
    pub fn need_input<T>(self, command: &Command, tasks: &TaskSet<T>, storage: &Storage) -> bool {
        let (Self::Several, Some(volume)) = (self, command.disk_volume()) else { return false };
        // A host's only command must wait its turn, since the host has none whose end would have it try again.
        let open = count(tasks, volume);
        open > 1 && (storage.is_stalled(volume) || is_limited(command, open, storage))
    }
}

fn count<T>(tasks: &TaskSet<T>, volume: u16) -> usize {
    tasks.iter().filter(|entry| entry.task.command().disk_volume() == Some(volume)).count()
}

/// Whether it is a read or write, and its volume's limit would hold back some of so many like it.
#[inline]
fn is_limited(command: &Command, commands: usize, storage: &Storage) -> bool {
    match (command.unit, command.work.op) {
        (Some(unit), Ok(Some(Op::Read { len, .. } | Op::Write { len, .. }))) => {
            storage.limit_would_hold(unit.volume, commands as u64, len)
        }
        _ => false,
    }
}
