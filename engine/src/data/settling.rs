//! Preemptions that wait for the loser's writes to leave the disk, so that the winner reads what they leave there.

use tiderace_bdev::Storage;

/// Each with its round and its volume. The control core bounds them, and answers the winner if they take long.
#[derive(Default)]
pub(super) struct Settling(Vec<(u64, u16)>);

impl Settling {
    pub fn add(&mut self, round: u64, volume: u16) {
        self.0.push((round, volume));
    }

    #[inline]
    pub fn take_settled(&mut self, storage: &Storage) -> Option<u64> {
        let position = self.0.iter().position(|&(_, volume)| !storage.has_orphaned_writes(volume))?;
        Some(self.0.remove(position).0)
    }
}
