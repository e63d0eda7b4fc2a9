//! A command's data on its way from the host: by RDMA READ, or in the data PDUs that answer an R2T.

use tiderace_bdev::{CommandHandle, Storage};
use tiderace_nvme::Status;
use tiderace_reactor::{Buffer, Time, narrow, wide};

use super::Queue;
use super::tasks::{Entry, Fetch, Work};

impl Queue {
    /// Hands a task the data that it has asked for.
    #[inline]
    pub(super) fn deliver(&mut self, handle: CommandHandle, buffer: Buffer, len: u32, storage: &mut Storage) {
        let owner = self.owner(handle);
        match self.tasks.by_handle(handle).map(|entry| &mut entry.work) {
            Some(Work::Io(task)) => match task.job() {
                Some(job) => job.fetched(storage, owner, buffer, len),
                None => storage.pool.give(buffer),
            },
            Some(Work::Admin(task)) => {
                task.take_data(&buffer.bytes()[..wide(len)]);
                task.fetched();
                storage.pool.give(buffer);
            }
            None => storage.pool.give(buffer),
        }
        self.tasks.wake(handle.task);
    }

    /// Takes the buffer of a fetch whose data has all come.
    pub(crate) fn fetched(&mut self, handle: CommandHandle, buffer: Buffer, storage: &mut Storage) {
        self.data_at = storage.now();
        match self.tasks.by_handle(handle).and_then(|entry| entry.fetch.take()) {
            Some(Fetch { len, failure: None, .. }) => self.deliver(handle, buffer, len, storage),
            Some(Fetch { failure: Some(status), .. }) => {
                storage.pool.give(buffer);
                self.abort(handle.task, status, storage);
            }
            None => storage.pool.give(buffer),
        }
    }

    /// The offset and length of what the host has yet to send in the stream for this task.
    pub(crate) fn expected_data(&mut self, slot: u16, cid: u16) -> Option<(u32, u32)> {
        let fetch = self.tasks.get(slot).filter(|entry| entry.cid == cid)?.fetch.as_ref()?;
        Some((fetch.offset + fetch.received, fetch.len - fetch.received))
    }

    /// `data` is no more than [`Self::expected_data`] has said.
    pub(crate) fn take_data(&mut self, slot: u16, data: &[u8], now: Time) {
        if data.is_empty() {
            return;
        }
        let Some(Entry { work, fetch: Some(fetch), .. }) = self.tasks.get(slot) else { return };
        match (&mut fetch.buffer, work) {
            (Some(buffer), _) => buffer.bytes_mut()[wide(fetch.received)..][..data.len()].copy_from_slice(data),
            (None, Work::Admin(task)) => task.take_data(data),
            (None, Work::Io(_)) => return,
        }
        fetch.received += narrow(data.len());
        self.data_at = now;
    }

    /// The end of one data PDU.
    pub(crate) fn end_data(&mut self, slot: u16, intact: bool, storage: &mut Storage) {
        let Some(entry) = self.tasks.get(slot) else { return };
        let handle = entry.handle;
        let Some(fetch) = &mut entry.fetch else { return };
        if !intact && fetch.failure.is_none() {
            fetch.failure = Some(Status::TRANSIENT_TRANSPORT_ERROR);
        }
        if fetch.received < fetch.len {
            return;
        }
        if let Some(buffer) = fetch.buffer.take() {
            self.fetched(handle, buffer, storage);
        } else if let Some(status) = fetch.failure {
            self.abort(slot, status, storage);
        } else if let Work::Admin(task) = &mut entry.work {
            task.fetched();
            entry.fetch = None;
            self.tasks.wake(slot);
        }
    }
}
