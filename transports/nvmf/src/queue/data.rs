//! A command's data on its way from the host: by RDMA READ, or in the data PDUs that answer an R2T.

use std::ops::Range;

use tiderace_bdev::{CommandHandle, Fetch, Intake, Storage};
use tiderace_nvme::Status;
use tiderace_reactor::{Buffer, wide};

use super::Queue;
use super::tasks::{Entry, Owed, Work};
use crate::mover::{Mover, Part};

impl Queue {
    /// Asks the host for what a task wants.
    #[inline]
    pub(super) fn fetch(&mut self, handle: CommandHandle, fetch: Fetch, mover: &mut impl Mover, storage: &mut Storage) {
        let owner = self.owner(handle);
        let entry = self.tasks.get(handle.task).expect("it has just been stepped");
        let part = Part { cid: entry.cid, host: entry.host, offset: fetch.offset };
        if let Some(stream) = mover.as_stream() {
            let Work::Io(task) = &mut entry.work else { unreachable!("an admin command takes no buffer in a stream") };
            let intake = Intake::new(fetch, 0, task.job().expect("only a job fetches"), owner, storage);
            stream.request_data(part, intake.missing().end - part.offset, handle);
            entry.owed = Some(Owed::Stream(intake));
            return;
        }
        mover.fetch(part, fetch.len, fetch.buffer, handle);
        match &mut entry.owed {
            Some(Owed::Card { open_fetches }) => *open_fetches += 1,
            owed => *owed = Some(Owed::Card { open_fetches: 1 }),
        }
        if !entry.waits_for_data() {
            self.tasks.wake(handle.task);
        }
    }

    /// Hands a task the buffer of its oldest fetch.
    #[inline]
    pub(super) fn deliver(&mut self, handle: CommandHandle, buffer: Buffer, storage: &mut Storage) {
        let owner = self.owner(handle);
        match self.tasks.by_handle(handle) {
            Some(Entry { work: Work::Io(task), .. }) => match task.job() {
                Some(job) => job.fetched(storage, owner, buffer),
                None => storage.pool.give(buffer),
            },
            Some(Entry { work: Work::Admin(task), host, .. }) => {
                task.take_data(&buffer.bytes()[..wide(host.len)]);
                task.fetched();
                storage.pool.give(buffer);
            }
            None => storage.pool.give(buffer),
        }
        self.tasks.wake(handle.task);
    }

    /// Takes the buffer of an RDMA READ that has succeeded.
    pub(crate) fn fetched(&mut self, handle: CommandHandle, buffer: Buffer, storage: &mut Storage) {
        self.data_at = storage.now();
        if let Some(entry) = self.tasks.by_handle(handle)
            && let Some(Owed::Card { open_fetches }) = &mut entry.owed
        {
            *open_fetches -= 1;
            if *open_fetches == 0 {
                entry.owed = None;
            }
            self.deliver(handle, buffer, storage);
        } else {
            storage.pool.give(buffer);
        }
    }

    /// What the host has yet to send in the stream for this task.
    pub(crate) fn expected_data(&mut self, slot: u16, cid: u16) -> Option<Range<u32>> {
        match &self.tasks.get(slot).filter(|entry| entry.cid == cid)?.owed {
            Some(Owed::Stream(intake)) => Some(intake.missing()),
            _ => None,
        }
    }

    /// `data` is no more than [`Self::expected_data`] has said.
    pub(crate) fn take_data(&mut self, slot: u16, data: &[u8], storage: &mut Storage) {
        if data.is_empty() {
            return;
        }
        let Some(Entry { work, owed: Some(Owed::Stream(intake)), .. }) = self.tasks.get(slot) else {
            return;
        };
        match work {
            Work::Io(task) => intake.store(data, task.job(), storage),
            Work::Admin(task) => {
                task.take_data(data);
                intake.store(data, None, storage);
            }
        }
        self.data_at = storage.now();
    }

    /// Like [`Self::take_data`], for data that `fill` writes in its place. Says how long that is.
    pub(crate) fn fill_data(
        &mut self,
        slot: u16,
        storage: &mut Storage,
        fill: impl FnOnce(&mut [u8]) -> usize,
    ) -> usize {
        let Some(Entry { work: Work::Io(task), owed: Some(owed), .. }) = self.tasks.get(slot) else { return 0 };
        let (Owed::Stream(intake), Some(job)) = (owed, task.job()) else { return 0 };
        let len = intake.fill_with(job, storage, fill);
        if len > 0 {
            self.data_at = storage.now();
        }
        len
    }

    /// Says whether the data that has come since the last call is intact.
    pub(crate) fn check_data(&mut self, slot: u16, intact: bool, storage: &mut Storage) {
        let Some(handle) = self.tasks.peek(slot).map(|entry| entry.handle) else { return };
        let owner = self.owner(handle);
        let Some(Entry { work, owed, .. }) = self.tasks.get(slot) else { return };
        let Some(Owed::Stream(intake)) = owed else { return };
        let is_complete = intake.missing().is_empty();
        match work {
            Work::Io(task) => match task.job() {
                Some(job) if intact => intake.hand_over(job, owner, storage),
                Some(_) => {
                    intake.release(&mut storage.pool);
                    task.abort(Status::TRANSIENT_TRANSPORT_ERROR, storage, handle);
                }
                None => {}
            },
            Work::Admin(task) if !intact => task.abort(Status::TRANSIENT_TRANSPORT_ERROR, storage, handle),
            Work::Admin(task) if is_complete => task.fetched(),
            Work::Admin(_) => {}
        }
        if is_complete {
            *owed = None;
            self.tasks.wake(slot);
        }
    }
}
