//! Policies that are in force only once some requests have left the disk.

use tiderace_bdev::{MAX_VOLUME_SLOTS, PolicyEvent, Storage};

#[derive(Clone, Copy)]
pub(super) enum Wait {
    /// For a preempted host's writes, so that the winner reads what they leave there.
    Orphans,
    /// For what a snapshot or a pause would have kept out.
    Drain,
}

impl Wait {
    pub fn after(event: &PolicyEvent) -> Option<Self> {
        if event.aborts { Some(Self::Orphans) } else { event.drains.then_some(Self::Drain) }
    }
}

/// Each with its round and its volume. The control core bounds them, and acts if they take long.
pub(super) struct Settling(Vec<(u64, u16, Wait)>);

impl Settling {
    /// With room for a job on every volume at once.
    pub fn new() -> Self {
        Self(Vec::with_capacity(MAX_VOLUME_SLOTS))
    }

    pub fn add(&mut self, round: u64, volume: u16, wait: Wait) {
        self.0.push((round, volume, wait));
    }

    #[inline]
    pub fn take_settled(&mut self, storage: &Storage) -> Option<u64> {
        let position = self.0.iter().position(|&(_, volume, wait)| match wait {
            Wait::Orphans => !storage.has_orphaned_writes(volume),
            Wait::Drain => storage.is_drained(volume),
        })?;
        Some(self.0.remove(position).0)
    }
}
