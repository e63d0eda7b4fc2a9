//! Range locks that keep a write out of a disk while an overlapping read or write is there, across cores and without
//! waiting.
//!
//! A write publishes its range, then draws a number. It may enter the disk once no overlapping range with a lower
//! number is published. So overlapping writes land in the order in which they asked for their locks, and a write that a host has
//! given up on cannot land on the one that it sent in its place.
//!
//! A read takes its place between two writes in the same way, so it never sees half of one: neither the page cache nor
//! a disk with smaller sectors promises that. It only looks at the counter, and never waits for another read. Cores that
//! only read share the lines of the reads' index, in which each read sets and clears a bit, and no other written line.
//!
//! A core that has run out of slots for writes still draws numbers, and publishes one range that spans all its waiting
//! writes, under the lowest of them.
//!
//! # Memory ordering
//!
//! A request must find each lock that has a lower number. Everything that leads to a lock (its slot, its bits in its
//! group's masks, and its group's bits in the index) is written before its number is drawn, and stays until it is released.
//!
//! - A write draws by changing the counter. Whoever reads that value or a later one has acquired all that it published.
//! - A read changes nothing that a write must pass through. So it has a fence between publishing and looking at the counter,
//!   and a write has one between drawing and searching: either the read sees that number, or the write sees its range.
//! - Each bit is cleared with `Release` and read with `Acquire`, and the index changes only by read-modify-write, which keeps
//!   other cores' releases in force. So whoever misses a lock because it is gone also sees that its request has ended.
//!
//! A core may see a slot while another is reusing it. That can only make it wait a little longer, as a slot's number is
//! zero until it has been drawn.

mod bitmaps;
mod slot;
mod table;
#[cfg(test)]
mod tests;

use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use crossbeam_utils::CachePadded;

use self::bitmaps::Bitmaps;
pub(crate) use self::slot::Footprint;
use self::slot::Slot;
use self::table::{Place, Table};

/// The writes that one core may have in one disk, or waiting for a lock on it.
pub(crate) const WRITES_PER_CORE: usize = 128;
/// The same for reads. Enough to keep a fast disk busy from one core.
pub(crate) const READS_PER_CORE: usize = 256;
/// The most that one core has in one disk: a full set of locks and a flush, and as many reads whose commands are gone.
pub(crate) const MAX_REQUESTS_PER_CORE: usize = 2 * (READS_PER_CORE + WRITES_PER_CORE + 1);

pub(crate) struct RangeLocks {
    /// For each core. Its number is `u64::MAX` while no write waits for a slot.
    overflows: Box<[CachePadded<Slot>]>,
    /// One row, of the cores whose overflow is in use.
    overflowing: Bitmaps,
    last_write: CachePadded<AtomicU64>,
    writes: Table,
    reads: Table,
}

#[derive(Debug)]
pub(crate) struct RangeLock {
    is_read: bool,
    place: Place,
}

impl RangeLocks {
    pub fn new(cores: usize) -> Self {
        Self {
            overflows: (0..cores).map(|_| Slot::unused().into()).collect(),
            overflowing: Bitmaps::new(1, cores),
            last_write: CachePadded::default(),
            writes: Table::new(cores, WRITES_PER_CORE),
            reads: Table::new(cores, READS_PER_CORE),
        }
    }

    fn draw(&self) -> u64 {
        let number = self.last_write.fetch_add(2, SeqCst) + 2;
        // With the fence in `lock_for_read`: either that read sees this number, or this write sees its range.
        fence(SeqCst);
        number
    }

    /// `None` when all of this core's slots are taken. Only that core may call this and the three that follow.
    ///
    /// `drawn` is the number that the write got from [`Self::overflow`], if it had to wait.
    pub fn lock_for_write(&self, core: usize, footprint: Footprint, drawn: Option<u64>) -> Option<RangeLock> {
        let place = self.writes.publish(core, footprint, || drawn.unwrap_or_else(|| self.draw()))?;
        Some(RangeLock { is_read: false, place })
    }

    pub fn lock_for_read(&self, core: usize, footprint: Footprint) -> Option<RangeLock> {
        let place = self.reads.publish(core, footprint, || {
            fence(SeqCst);
            self.last_write.load(SeqCst) + 1
        })?;
        Some(RangeLock { is_read: true, place })
    }

    /// Holds a place in the order for a write that has no slot, and gives its number.
    pub fn overflow(&self, core: usize, footprint: Footprint) -> u64 {
        let slot = &self.overflows[core];
        if slot.number.load(Relaxed) != u64::MAX {
            let old = slot.footprint();
            let new = footprint;
            let bytes = old.bytes.start.min(new.bytes.start)..old.bytes.end.max(new.bytes.end);
            slot.cover(Footprint { bytes, syncs: old.syncs || new.syncs });
            return self.draw();
        }
        slot.cover(footprint);
        slot.number.store(0, Release);
        self.overflowing.set(0, core, true);
        let number = self.draw();
        slot.number.store(number, Release);
        number
    }

    /// Says which is now the oldest write without a slot. Call after the older ones have taken theirs.
    pub fn set_oldest_overflow(&self, core: usize, number: Option<u64>) {
        self.overflows[core].number.store(number.unwrap_or(u64::MAX), Release);
        self.overflowing.set(0, core, number.is_some());
    }

    fn table(&self, lock: &RangeLock) -> &Table {
        if lock.is_read { &self.reads } else { &self.writes }
    }

    /// Whether the request may enter the disk. Once true, it stays safe to act on.
    pub fn is_granted(&self, lock: &RangeLock) -> bool {
        let ours = self.table(lock).slot(lock.place);
        let footprint = ours.footprint();
        let number = ours.number.load(Relaxed);
        // Overflows first: a write leaves one only after it has been published in a group.
        !self.overflowing.any(0, |core| self.overflows[core].precedes(&footprint, number))
            && !self.writes.any_precedes(&footprint, number)
            && (lock.is_read || !self.reads.any_precedes(&footprint, number))
    }

    pub fn release(&self, lock: RangeLock) {
        self.table(&lock).withdraw(lock.place);
    }
}
