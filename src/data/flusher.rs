//! Flushes that the control core asks for, as at shutdown.

use tiderace_bdev::{Event, Job, Op, Owner, Step, Storage, Ticket};
use tiderace_reactor::Payer;

use super::MAX_CONNECTIONS;

/// The slot after the connections', whose tasks are the volumes.
pub(super) const FLUSHER: u16 = MAX_CONNECTIONS;

/// At most one job for each volume.
pub(super) struct Flusher(Vec<(u16, Job)>);

impl Flusher {
    pub fn new(volumes: usize) -> Self {
        Self(Vec::with_capacity(volumes))
    }

    /// Starts a volume's flush, or gives it an event. Once it has ended, says whether it succeeded.
    pub fn advance(&mut self, volume: u16, event: Option<Event>, storage: &mut Storage) -> Option<bool> {
        let found = self.0.iter().position(|(other, _)| *other == volume);
        let mut job =
            found.map_or_else(|| Job::new(Op::Flush, volume, None), |position| self.0.swap_remove(position).1);
        event.into_iter().for_each(|event| job.handle(storage, event));
        let ticket = Ticket { connection: FLUSHER, task: volume, generation: 0 };
        let payer = Payer { connection: FLUSHER, ..Payer::default() };
        match job.step(storage, Owner { ticket, payer }, |_| false) {
            Step::Done(result) => Some(result.is_ok()),
            _ => {
                self.0.push((volume, job));
                None
            }
        }
    }
}
