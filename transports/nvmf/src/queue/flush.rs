//! The flush of a controller's namespaces that its shutdown waits for. It runs beside the admin queue's commands.

use tiderace_bdev::backends::rbd;
use tiderace_bdev::{CommandHandle, Event, Kind, Storage};
use tiderace_nvme::{Action, Status, Task, Work};

use super::{Queue, Request};

pub(super) struct Flush {
    /// The volumes that are still to be flushed.
    waiting: Vec<u16>,
    running: Option<(CommandHandle, Task)>,
    failed: bool,
    round: u64,
}

impl Queue {
    pub(super) fn begin_flush(&mut self, round: u64, storage: &mut Storage) {
        self.cancel_flush(storage);
        // One without a size has had no disk since the start. One in Ceph has no cache, and may be another gateway's.
        let may_cache = |volume| {
            let info = &storage.volume(volume).info;
            info.geometry.blocks > 0 && info.kind != Kind::Other(rbd::DRIVER)
        };
        let written =
            self.parameters.namespaces.iter().filter(|namespace| !namespace.read_only && may_cache(namespace.volume));
        let waiting = written.map(|namespace| namespace.volume).collect();
        self.flush = Some(Flush { waiting, running: None, failed: false, round });
    }

    pub(super) fn cancel_flush(&mut self, storage: &mut Storage) {
        if let Some((handle, mut task)) = self.flush.take().and_then(|flush| flush.running) {
            task.abort(Status::ABORTED, storage, handle);
        }
    }

    #[inline]
    pub(super) fn advance_flush(&mut self, storage: &mut Storage) {
        while let Some(mut flush) = self.flush.take() {
            if let Some((handle, task)) = &mut flush.running {
                let Action::Done(status) = task.step(&self.parameters.namespaces, storage, self.owner(*handle)) else {
                    self.flush = Some(flush);
                    return;
                };
                flush.failed |= status != Status::SUCCESS;
            }
            let Some(volume) = flush.waiting.pop() else {
                self.requests.push_back(Request::Flushed { round: flush.round, durable: !flush.failed });
                return;
            };
            flush.running = None;
            // A change of the config may have taken it away since.
            if self.parameters.namespaces.iter().any(|namespace| namespace.volume == volume) {
                let task = Task::new(Ok(Work::flush(volume)), storage.now());
                flush.running = Some((storage.handle(self.settings.slot, u16::MAX), task));
            }
            self.flush = Some(flush);
        }
    }

    /// Takes an event that is none of a command's.
    pub(super) fn handle_flush(&mut self, handle: CommandHandle, event: Event, storage: &mut Storage) {
        let running = self.flush.as_mut().and_then(|flush| flush.running.as_mut());
        match running.filter(|(its, _)| *its == handle).and_then(|(_, task)| task.job()) {
            Some(job) => job.handle(storage, event),
            None => event.discard(&mut storage.pool),
        }
    }
}
