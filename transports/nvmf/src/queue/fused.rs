//! A Compare and the Write behind it, as one atomic command.
//!
//! The first keeps its data in its staging buffer and no buffer. The second then does the work, and settles both.

use tiderace_bdev::{CommandHandle, Storage};
use tiderace_nvme::{Command, Status};
use tiderace_reactor::{Buffer, wide};

use super::Queue;
use super::tasks::{Entry, Work};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fuse {
    /// The command is not fused.
    None,
    /// The Compare. `second` is known once the Write has come, and `has_data` says that its own data is staged.
    First { second: Option<CommandHandle>, has_data: bool },
    /// The Write.
    Second { first: CommandHandle },
}

impl Queue {
    fn fused_range(&mut self, handle: CommandHandle) -> Option<(u16, u64, u32)> {
        let Work::Io(task) = &self.tasks.by_handle(handle)?.work else { return None };
        task.fused_range()
    }

    fn set_fuse(&mut self, handle: CommandHandle, change: impl FnOnce(&mut Fuse)) {
        if let Some(entry) = self.tasks.by_handle(handle) {
            change(&mut entry.fuse);
        }
    }

    /// Gives one half its status, unless it has failed by itself.
    pub(super) fn settle_half(&mut self, handle: CommandHandle, status: Status, storage: &mut Storage) {
        if self.fused_range(handle).is_some() {
            self.fail_io(handle.task, status, storage);
        }
    }

    /// Takes a fused command that has just become a task.
    #[cold]
    pub(super) fn fuse(&mut self, command: &Command, handle: CommandHandle, storage: &mut Storage) {
        if !command.ends_fused_pair() {
            self.fusing = Some(handle);
            self.set_fuse(handle, |fuse| *fuse = Fuse::First { second: None, has_data: false });
            return;
        }
        let Some(first) = self.fusing.take() else {
            self.settle_half(handle, Status::MISSING_FUSED, storage);
            return;
        };
        self.set_fuse(handle, |fuse| *fuse = Fuse::Second { first });
        self.set_fuse(first, |fuse| {
            if let Fuse::First { second, .. } = fuse {
                *second = Some(handle);
            }
        });
        let range = self.fused_range(first);
        if range.is_none() {
            self.settle_half(handle, Status::FAILED_FUSED, storage);
        } else if range != self.fused_range(handle) {
            self.settle_half(handle, Status::INVALID_FIELD, storage);
        }
    }

    /// Whether a task has nothing to do until the other half has gone on.
    #[cold]
    pub(super) fn waits_for_other_half(&mut self, handle: CommandHandle, fuse: Fuse) -> bool {
        let lacks_data = |entry: &mut Entry| matches!(entry.fuse, Fuse::First { has_data: false, .. });
        self.fused_range(handle).is_some()
            && match fuse {
                Fuse::None => false,
                Fuse::First { has_data, .. } => has_data,
                Fuse::Second { first } => self.tasks.by_handle(first).is_some_and(lacks_data),
            }
    }

    #[cold]
    pub(super) fn take_fused_data(&mut self, slot: u16, len: u32, buffer: Buffer, storage: &mut Storage) {
        match self.tasks.get(slot) {
            Some(Entry { fuse: Fuse::Second { first }, work: Work::Io(task), .. }) => {
                task.compare_and_write(&self.staging.of(first.task)[..wide(len)], buffer);
                self.tasks.wake(slot);
                return;
            }
            Some(Entry { fuse: Fuse::First { second, has_data }, .. }) => {
                self.staging.of(slot)[..wide(len)].copy_from_slice(&buffer.bytes()[..wide(len)]);
                *has_data = true;
                if let Some(second) = *second {
                    self.tasks.wake(second.task);
                }
            }
            _ => {}
        }
        storage.pool.give(buffer);
    }

    /// One half has ended. Settles the other, and gives this one's status as the host is told it.
    #[cold]
    pub(super) fn end_half(&mut self, fuse: Fuse, status: Status, storage: &mut Storage) -> Status {
        let (other, its_status, own_status) = match (fuse, status) {
            (Fuse::Second { first }, Status::SUCCESS) => (Some(first), status, status),
            (Fuse::Second { first }, Status::COMPARE_FAILURE) => (Some(first), status, Status::FAILED_FUSED),
            (Fuse::Second { first }, _) => (Some(first), Status::FAILED_FUSED, status),
            (Fuse::First { second, .. }, _) => (second, Status::FAILED_FUSED, status),
            (Fuse::None, _) => (None, status, status),
        };
        if let Some(other) = other {
            self.settle_half(other, its_status, storage);
        }
        own_status
    }
}
