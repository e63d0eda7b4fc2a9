//! Ending commands before their work is done.

use tiderace_bdev::Storage;
use tiderace_nvme::{Namespaces, Status, Task};

use super::Queue;
use super::tasks::{Entry, Owed, Work};

impl Queue {
    /// Nothing more of this I/O command enters a disk. If its data is on its way, it is answered when that has come.
    pub(super) fn fail_io(&mut self, slot: u16, status: Status, storage: &mut Storage) {
        let Some(Entry { work: Work::Io(task), owed, handle, .. }) = self.tasks.get(slot) else { return };
        task.abort(status, storage, *handle);
        if let Some(Owed::Stream(intake)) = owed {
            intake.release(&mut storage.pool);
        }
        self.tasks.wake(slot);
    }

    pub(super) fn fail_all_io(&mut self, chosen: impl Fn(&Task) -> bool, status: Status, storage: &mut Storage) {
        for slot in self.tasks.slots() {
            if let Some(Entry { work: Work::Io(task), .. }) = self.tasks.peek(slot)
                && chosen(task)
            {
                self.fail_io(slot, status, storage);
            }
        }
    }

    /// Fails the commands whose namespace is gone, is another volume, or no longer takes their writes.
    pub(super) fn set_namespaces(&mut self, new: Namespaces, storage: &mut Storage) {
        for slot in self.tasks.slots() {
            let Some(Entry { work: Work::Io(task), nsid, .. }) = self.tasks.peek(slot) else { continue };
            let Some(volume) = task.volume() else { continue };
            let status = match new.get(*nsid).filter(|namespace| namespace.volume == volume) {
                None => Status::INVALID_NAMESPACE,
                Some(namespace) if namespace.read_only && task.writes() => Status::WRITE_PROTECTED,
                Some(_) => continue,
            };
            self.fail_io(slot, status, storage);
        }
        self.parameters.namespaces = new;
    }

    /// For an Abort command. Says whether the command with this identifier was aborted.
    pub(super) fn abort_by_cid(&mut self, cid: u16, storage: &mut Storage) -> bool {
        // One whose data is on its way must stay until that has come.
        let chosen = self.tasks.iter().find(|entry| entry.cid == cid && entry.owed.is_none());
        let Some(slot) = chosen.map(|entry| entry.handle.task) else { return false };
        self.abort(slot, Status::ABORTED, storage);
        true
    }

    /// Stops a task's work, and has it end with `status`. A write that is in a disk keeps its range lock.
    pub(super) fn abort(&mut self, slot: u16, status: Status, storage: &mut Storage) {
        let Some(entry) = self.tasks.get(slot) else { return };
        if let Some(Owed::Stream(mut intake)) = entry.owed.take() {
            intake.release(&mut storage.pool);
        }
        match &mut entry.work {
            Work::Io(task) => task.abort(status, storage, entry.handle),
            Work::Admin(task) => task.abort(status, storage, entry.handle),
        }
        self.tasks.wake(slot);
    }
}
