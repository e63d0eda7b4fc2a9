//! Preemptions that wait for the loser's writes to leave the disk, so that the winner reads what they leave there.
//!
//! A stuck disk is not waited for. The claims of those writes still keep them from landing on the winner's.

use std::time::Duration;

use tiderace_bdev::Storage;
use tiderace_reactor::Time;

const PATIENCE: Duration = Duration::from_secs(1);

/// Each with its round, its volume and its deadline. Each is for a petition, which bounds them.
#[derive(Default)]
pub(super) struct Settling(Vec<(u64, u16, Time)>);

impl Settling {
    pub fn add(&mut self, round: u64, volume: u16, now: Time) {
        self.0.push((round, volume, now + PATIENCE));
    }

    pub fn next_deadline(&self) -> Time {
        self.0.first().map_or(Time::NEVER, |&(.., deadline)| deadline)
    }

    #[inline]
    pub fn take_settled(&mut self, storage: &Storage) -> Option<u64> {
        let is_over = |&(_, volume, deadline): &_| storage.now() >= deadline || !storage.has_orphaned_writes(volume);
        self.0.iter().position(is_over).map(|position| self.0.remove(position).0)
    }
}
