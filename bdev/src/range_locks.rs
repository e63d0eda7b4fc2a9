//! Range locks that keep a write out of a disk while an overlapping read or write is there, across cores and without
//! waiting.
//!
//! A write publishes its range, then draws a number. It may enter the disk once no overlapping range with a lower
//! number is published. So overlapping writes land in the order in which they asked for their locks, and a write that a host has
//! given up on cannot land on the one that it sent in its place.
//!
//! A read takes its place between two writes in the same way, so it never sees half of one: neither the page cache nor
//! a disk with smaller sectors promises that. It only looks at the counter, and never waits for another read, so cores
//! that only read share no written cache line.
//!
//! A core that has run out of slots for writes still draws numbers, and publishes one range that spans all its waiting
//! writes, under the lowest of them.
//!
//! A core may see a slot while another is reusing it. That can only make it wait a little longer: a lock that it
//! must wait for was published before our number was drawn and stays unchanged until it is released, and a slot's
//! number is zero until it has been drawn.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use crossbeam_utils::CachePadded;
use tiderace_reactor::wide;

/// The writes that one core may have in one disk, or waiting for a lock on it.
pub(crate) const WRITES_PER_CORE: usize = 128;
/// The same for reads. Enough to keep a fast disk busy from one core.
pub(crate) const READS_PER_CORE: usize = 256;
/// The most that one core has in one disk: a full set of locks and a flush, and as many reads whose commands are gone.
pub(crate) const MAX_REQUESTS_PER_CORE: usize = 2 * (READS_PER_CORE + WRITES_PER_CORE + 1);
const GROUP_SLOTS: usize = 64;
/// Marks the end of a [`Footprint`] that syncs. No disk is that long.
const SYNCS: u64 = 1 << 63;

/// What a request needs to itself.
#[derive(Clone, Debug)]
pub(crate) struct Footprint {
    pub bytes: Range<u64>,
    /// It syncs the page cache, which reports a lost write to only the first sync that follows. So all of these take
    /// turns, and each sees what the one before it has learnt.
    pub syncs: bool,
}

impl From<Range<u64>> for Footprint {
    fn from(bytes: Range<u64>) -> Self {
        Self { bytes, syncs: false }
    }
}

#[derive(Default)]
struct Slot {
    start: AtomicU64,
    end: AtomicU64,
    /// Even for a write, and odd for a read.
    number: AtomicU64,
}

impl Slot {
    /// Released, so that whoever sees the new range also sees that the slot's last request has ended.
    fn cover(&self, Footprint { bytes, syncs }: Footprint) {
        self.start.store(bytes.start, Release);
        self.end.store(bytes.end | if syncs { SYNCS } else { 0 }, Release);
    }

    fn footprint(&self) -> Footprint {
        let start = self.start.load(Acquire);
        let end = self.end.load(Acquire);
        Footprint { bytes: start..end & !SYNCS, syncs: end & SYNCS != 0 }
    }

    fn precedes(&self, ours: &Footprint, number: u64) -> bool {
        let its = self.footprint();
        let overlaps = its.bytes.start < ours.bytes.end && its.bytes.end > ours.bytes.start;
        (overlaps || (its.syncs && ours.syncs)) && self.number.load(Acquire) < number
    }
}

/// Written by one core only.
struct Group {
    published: AtomicU64,
    slots: [Slot; GROUP_SLOTS],
}

/// The slots of all cores, for reads or for writes.
struct Table {
    groups: Box<[CachePadded<Group>]>,
    groups_per_core: usize,
}

impl Table {
    fn new(cores: usize, slots_per_core: usize) -> Self {
        let group = |_| Group { published: AtomicU64::new(0), slots: std::array::from_fn(|_| Slot::default()) }.into();
        let groups_per_core = slots_per_core / GROUP_SLOTS;
        Self { groups: (0..cores * groups_per_core).map(group).collect(), groups_per_core }
    }

    /// Publishes the footprint in a free slot of that core's, and only then asks for its number. Gives the group and slot.
    fn publish(&self, core: usize, footprint: Footprint, number: impl FnOnce() -> u64) -> Option<(usize, u32)> {
        let mut own = core * self.groups_per_core..(core + 1) * self.groups_per_core;
        let index = own.find(|&at| self.groups[at].published.load(Relaxed) != !0)?;
        let group = &self.groups[index];
        let published = group.published.load(Relaxed);
        let free = published.trailing_ones();
        let slot = &group.slots[wide(free)];
        slot.cover(footprint);
        slot.number.store(0, Release);
        group.published.store(published | 1 << free, Release);
        slot.number.store(number(), Release);
        Some((index, free))
    }

    fn any_precedes(&self, footprint: &Footprint, number: u64) -> bool {
        self.groups.iter().any(|group| {
            let mut published = group.published.load(Acquire);
            while published != 0 && !group.slots[wide(published.trailing_zeros())].precedes(footprint, number) {
                published &= published - 1;
            }
            published != 0
        })
    }
}

pub(crate) struct RangeLocks {
    /// For each core. Its number is `u64::MAX` while no write waits for a slot.
    overflows: Box<[CachePadded<Slot>]>,
    last_write: CachePadded<AtomicU64>,
    writes: Table,
    reads: Table,
}

#[derive(Debug)]
pub(crate) struct RangeLock {
    is_read: bool,
    group: usize,
    slot: u32,
}

impl RangeLocks {
    pub fn new(cores: usize) -> Self {
        Self {
            overflows: (0..cores).map(|_| Slot { number: u64::MAX.into(), ..Slot::default() }.into()).collect(),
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
        let (group, slot) = self.writes.publish(core, footprint, || drawn.unwrap_or_else(|| self.draw()))?;
        Some(RangeLock { is_read: false, group, slot })
    }

    pub fn lock_for_read(&self, core: usize, footprint: Footprint) -> Option<RangeLock> {
        let (group, slot) = self.reads.publish(core, footprint, || {
            fence(SeqCst);
            self.last_write.load(SeqCst) + 1
        })?;
        Some(RangeLock { is_read: true, group, slot })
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
        let number = self.draw();
        slot.number.store(number, Release);
        number
    }

    /// Says which is now the oldest write without a slot. Call after the older ones have taken theirs.
    pub fn set_oldest_overflow(&self, core: usize, number: Option<u64>) {
        self.overflows[core].number.store(number.unwrap_or(u64::MAX), Release);
    }

    fn group(&self, lock: &RangeLock) -> &Group {
        &if lock.is_read { &self.reads } else { &self.writes }.groups[lock.group]
    }

    /// Whether the request may enter the disk. Once true, it stays safe to act on.
    pub fn is_granted(&self, lock: &RangeLock) -> bool {
        let ours = &self.group(lock).slots[wide(lock.slot)];
        let footprint = ours.footprint();
        let number = ours.number.load(Relaxed);
        // Overflows first: a write leaves one only after it has been published in a group.
        !self.overflows.iter().any(|overflow| overflow.precedes(&footprint, number))
            && !self.writes.any_precedes(&footprint, number)
            && (lock.is_read || !self.reads.any_precedes(&footprint, number))
    }

    pub fn release(&self, lock: RangeLock) {
        let published = &self.group(&lock).published;
        published.store(published.load(Relaxed) & !(1 << lock.slot), Release);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;

    use super::*;

    #[test]
    fn only_overlapping_writes_wait_and_they_go_in_order() {
        let locks = RangeLocks::new(3);
        let stuck = locks.lock_for_write(0, (0..4096).into(), None).unwrap();
        let older = locks.lock_for_write(1, (3584..8192).into(), None).unwrap();
        let newer = locks.lock_for_write(2, (7680..8704).into(), None).unwrap();
        let beside = locks.lock_for_write(2, (8704..9216).into(), None).unwrap();
        assert_eq!([&stuck, &older, &newer, &beside].map(|lock| locks.is_granted(lock)), [true, false, false, true]);
        locks.release(stuck);
        assert!(locks.is_granted(&older) && !locks.is_granted(&newer));
        locks.release(older);
        assert!(locks.is_granted(&newer));
    }

    #[test]
    fn reads_share_their_blocks_and_take_their_turn_among_writes() {
        let locks = RangeLocks::new(2);
        let [first, second] = [0, 1].map(|core| locks.lock_for_read(core, (0..4096).into()).unwrap());
        let write = locks.lock_for_write(1, (512..1024).into(), None).unwrap();
        let [after, beside] = [0..4096, 1024..4096].map(|bytes| locks.lock_for_read(0, bytes.into()).unwrap());
        let all = [&first, &second, &write, &after, &beside];
        assert_eq!(all.map(|lock| locks.is_granted(lock)), [true, true, false, false, true]);
        locks.release(first);
        locks.release(second);
        assert!(locks.is_granted(&write) && !locks.is_granted(&after));
        locks.release(write);
        assert!(locks.is_granted(&after));
    }

    #[test]
    fn a_core_that_has_used_its_slots_takes_none_of_anothers() {
        let locks = RangeLocks::new(2);
        assert_eq!((0..).map_while(|n| locks.lock_for_write(0, (n..n + 1).into(), None)).count(), 128);
        assert!(locks.lock_for_write(1, (500..501).into(), None).is_some());
    }

    #[test]
    fn a_write_that_waits_for_a_slot_keeps_its_place_in_the_order() {
        let locks = RangeLocks::new(2);
        let mut full: Vec<RangeLock> = (0..).map_while(|n| locks.lock_for_write(0, (n..n + 1).into(), None)).collect();
        let number = locks.overflow(0, (1000..1001).into());
        let retry = locks.lock_for_write(1, (1000..1001).into(), None).unwrap();
        assert!(!locks.is_granted(&retry) && full.iter().all(|lock| locks.is_granted(lock)));
        locks.release(full.remove(0));
        let old = locks.lock_for_write(0, (1000..1001).into(), Some(number)).unwrap();
        locks.set_oldest_overflow(0, None);
        assert!(locks.is_granted(&old) && !locks.is_granted(&retry));
        locks.release(old);
        assert!(locks.is_granted(&retry));
    }

    #[test]
    fn racing_cores_never_hold_a_block_together() {
        let locks = RangeLocks::new(4);
        let in_disk: [AtomicBool; 8] = Default::default();
        std::thread::scope(|scope| {
            for core in 0..4 {
                let (locks, in_disk) = (&locks, &in_disk);
                scope.spawn(move || {
                    for round in 0..5_000 {
                        let first = (round * (2 * core + 1)) % 6;
                        let lock = locks.lock_for_write(core, (first as u64..first as u64 + 3).into(), None).unwrap();
                        while !locks.is_granted(&lock) {
                            std::thread::sleep(std::time::Duration::from_micros(1));
                        }
                        let blocks = &in_disk[first..first + 3];
                        let alone = blocks.iter().all(|block| !block.swap(true, SeqCst));
                        blocks.iter().for_each(|block| block.store(false, SeqCst));
                        locks.release(lock);
                        assert!(alone);
                    }
                });
            }
        });
    }
}
