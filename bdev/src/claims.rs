//! Keeps overlapping writes out of a disk, across cores and without a lock.
//!
//! A write publishes its range, then draws a number. It may enter the disk once no overlapping range with a lower
//! number is published. So overlapping writes land in the order in which they claimed, and a write that a host has
//! given up on cannot land on the one that it sent in its place.
//!
//! A core that has run out of slots still draws numbers, and publishes one range that spans all its waiting writes,
//! under the lowest of them.
//!
//! A reader may see a slot while its core is reusing it. That can only make it wait a little longer: a claim that it
//! must wait for was published before our number was drawn and stays unchanged until it is released, and a slot's
//! number is zero until it has been drawn.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crossbeam_utils::CachePadded;
use tiderace_reactor::wide;

/// The writes that one core may have in, or fenced from, one disk.
pub(crate) const CLAIMS_PER_CORE: usize = 128;
const WORDS: usize = CLAIMS_PER_CORE / 64;

#[derive(Default)]
struct Slot {
    start: AtomicU64,
    end: AtomicU64,
    number: AtomicU64,
}

impl Slot {
    /// Released, so that whoever sees the new range also sees that the slot's last write has ended.
    fn cover(&self, range: Range<u64>) {
        self.start.store(range.start, Release);
        self.end.store(range.end, Release);
    }

    fn precedes(&self, range: &Range<u64>, number: u64) -> bool {
        self.start.load(Acquire) < range.end
            && self.end.load(Acquire) > range.start
            && self.number.load(Acquire) < number
    }
}

/// Written by one core only.
struct Group {
    published: AtomicU64,
    slots: [Slot; 64],
}

pub(crate) struct Claims {
    /// For each core. Its number is `u64::MAX` while no write waits for a slot.
    overflows: Box<[CachePadded<Slot>]>,
    next_number: CachePadded<AtomicU64>,
    groups: Box<[CachePadded<Group>]>,
}

#[derive(Debug)]
pub(crate) struct Claim {
    group: usize,
    slot: u32,
}

impl Claims {
    pub fn new(cores: usize) -> Self {
        let group = || Group { published: AtomicU64::new(0), slots: std::array::from_fn(|_| Slot::default()) };
        let overflows = (0..cores).map(|_| Slot { number: u64::MAX.into(), ..Slot::default() }.into()).collect();
        Self {
            overflows,
            next_number: CachePadded::default(),
            groups: (0..cores * WORDS).map(|_| group().into()).collect(),
        }
    }

    fn draw(&self) -> u64 {
        self.next_number.fetch_add(1, SeqCst) + 1
    }

    /// `None` when all of this core's slots are taken. Only that core may call this and the two that follow.
    ///
    /// `drawn` is the number that the write got from [`Self::overflow`], if it had to wait.
    pub fn claim(&self, core: usize, range: Range<u64>, drawn: Option<u64>) -> Option<Claim> {
        let index = (core * WORDS..(core + 1) * WORDS).find(|&at| self.groups[at].published.load(Relaxed) != !0)?;
        let group = &self.groups[index];
        let published = group.published.load(Relaxed);
        let free = published.trailing_ones();
        let slot = &group.slots[wide(free)];
        slot.cover(range);
        slot.number.store(0, Release);
        group.published.store(published | 1 << free, Release);
        slot.number.store(drawn.unwrap_or_else(|| self.draw()), Release);
        Some(Claim { group: index, slot: free })
    }

    /// Holds a place in the order for a write that has no slot, and gives its number.
    pub fn overflow(&self, core: usize, range: Range<u64>) -> u64 {
        let slot = &self.overflows[core];
        if slot.number.load(Relaxed) != u64::MAX {
            slot.cover(slot.start.load(Relaxed).min(range.start)..slot.end.load(Relaxed).max(range.end));
            return self.draw();
        }
        slot.cover(range);
        slot.number.store(0, Release);
        let number = self.draw();
        slot.number.store(number, Release);
        number
    }

    /// Says which is now the oldest write without a slot. Call after the older ones have claimed theirs.
    pub fn set_oldest_overflow(&self, core: usize, number: Option<u64>) {
        self.overflows[core].number.store(number.unwrap_or(u64::MAX), Release);
    }

    /// Whether the write may enter the disk. Once true, it stays safe to act on.
    pub fn is_clear(&self, claim: &Claim) -> bool {
        let ours = &self.groups[claim.group].slots[wide(claim.slot)];
        let (range, number) = (ours.start.load(Relaxed)..ours.end.load(Relaxed), ours.number.load(Relaxed));
        // Overflows first: a write leaves one only after it has been published in a group.
        !self.overflows.iter().any(|overflow| overflow.precedes(&range, number))
            && self.groups.iter().all(|group| {
                let mut published = group.published.load(Acquire);
                while published != 0 && !group.slots[wide(published.trailing_zeros())].precedes(&range, number) {
                    published &= published - 1;
                }
                published == 0
            })
    }

    pub fn release(&self, claim: Claim) {
        let published = &self.groups[claim.group].published;
        published.store(published.load(Relaxed) & !(1 << claim.slot), Release);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;

    use super::*;

    #[test]
    fn only_overlapping_writes_wait_and_they_go_in_order() {
        let claims = Claims::new(3);
        let stuck = claims.claim(0, 0..4096, None).unwrap();
        let older = claims.claim(1, 3584..8192, None).unwrap();
        let newer = claims.claim(2, 7680..8704, None).unwrap();
        let beside = claims.claim(2, 8704..9216, None).unwrap();
        assert_eq!([&stuck, &older, &newer, &beside].map(|claim| claims.is_clear(claim)), [true, false, false, true]);
        claims.release(stuck);
        assert!(claims.is_clear(&older) && !claims.is_clear(&newer));
        claims.release(older);
        assert!(claims.is_clear(&newer));
    }

    #[test]
    fn a_core_that_has_used_its_slots_takes_none_of_anothers() {
        let claims = Claims::new(2);
        assert_eq!((0..).map_while(|n| claims.claim(0, n..n + 1, None)).count(), 128);
        assert!(claims.claim(1, 500..501, None).is_some());
    }

    #[test]
    fn a_write_that_waits_for_a_slot_keeps_its_place_in_the_order() {
        let claims = Claims::new(2);
        let mut full: Vec<Claim> = (0..).map_while(|n| claims.claim(0, n..n + 1, None)).collect();
        let number = claims.overflow(0, 1000..1001);
        let retry = claims.claim(1, 1000..1001, None).unwrap();
        assert!(!claims.is_clear(&retry) && full.iter().all(|claim| claims.is_clear(claim)));
        claims.release(full.remove(0));
        let old = claims.claim(0, 1000..1001, Some(number)).unwrap();
        claims.set_oldest_overflow(0, None);
        assert!(claims.is_clear(&old) && !claims.is_clear(&retry));
        claims.release(old);
        assert!(claims.is_clear(&retry));
    }

    #[test]
    fn racing_cores_never_hold_a_block_together() {
        let claims = Claims::new(4);
        let in_disk: [AtomicBool; 8] = Default::default();
        std::thread::scope(|scope| {
            for core in 0..4 {
                let (claims, in_disk) = (&claims, &in_disk);
                scope.spawn(move || {
                    for round in 0..5_000 {
                        let first = (round * (2 * core + 1)) % 6;
                        let claim = claims.claim(core, first as u64..first as u64 + 3, None).unwrap();
                        while !claims.is_clear(&claim) {
                            std::thread::sleep(std::time::Duration::from_micros(1));
                        }
                        let blocks = &in_disk[first..first + 3];
                        let alone = blocks.iter().all(|block| !block.swap(true, SeqCst));
                        blocks.iter().for_each(|block| block.store(false, SeqCst));
                        claims.release(claim);
                        assert!(alone);
                    }
                });
            }
        });
    }
}
