//! Flushes that no host has asked for.

use tiderace_bdev::{CommandHandle, Event, Job, Op, Owner, Step, Storage};
use tiderace_reactor::Payer;

use super::MAX_CONNECTIONS;

/// The slot after the connections', whose tasks are the volumes.
pub(super) const FLUSHER: u16 = MAX_CONNECTIONS;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// The control core waits for its end.
    BeforeClosing,
    /// Hosts will stop sending flushes, for what is in the cache too.
    CacheTurnedOff,
}

struct Running {
    handle: CommandHandle,
    purpose: Purpose,
    job: Job,
}

/// A flush before closing that has ended.
pub(super) struct Flushed {
    pub volume: u16,
    pub durable: bool,
}

pub(super) struct Flusher(Vec<Running>);

impl Flusher {
    pub fn new(volumes: usize) -> Self {
        Self(Vec::with_capacity(volumes))
    }

    /// Unless the same is running already.
    pub fn start(&mut self, volume: u16, purpose: Purpose, storage: &mut Storage) -> Option<Flushed> {
        if self.0.iter().any(|other| other.handle.task == volume && other.purpose == purpose) {
            return None;
        }
        let handle = storage.handle(FLUSHER, volume);
        self.step(Running { handle, purpose, job: Job::new(Op::Flush, volume, None) }, storage)
    }

    pub fn handle(&mut self, handle: CommandHandle, event: Event, storage: &mut Storage) -> Option<Flushed> {
        let position = self.0.iter().position(|running| running.handle == handle).expect("no flush is aborted");
        let mut running = self.0.swap_remove(position);
        running.job.handle(storage, event);
        self.step(running, storage)
    }

    fn step(&mut self, mut running: Running, storage: &mut Storage) -> Option<Flushed> {
        let payer = Payer { connection: FLUSHER, ..Payer::default() };
        let Step::Done(result) = running.job.step(storage, Owner { handle: running.handle, payer }) else {
            self.0.push(running);
            return None;
        };
        (running.purpose == Purpose::BeforeClosing)
            .then_some(Flushed { volume: running.handle.task, durable: result.is_ok() })
    }
}
