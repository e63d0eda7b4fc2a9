//! All cores' slots for reads, or for writes, and an index that finds those near a range.
//!
//! A disk is cut into regions, which hash to buckets. A request is filed under the bucket of each region that it touches.
//! A shared bitmap says which groups of slots have something in a bucket, and each group says which of its slots may. There
//! are more buckets with more cores, so a request looks at the same few slots however many cores are busy.
//!
//! A zeroing that is longer than a chunk has too many regions for that. It is filed under one further bucket, in which
//! every request looks, and itself looks at every slot.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crossbeam_utils::CachePadded;
use tiderace_reactor::{CHUNK_BYTES, wide};

use super::bitmaps::{Bitmaps, ones};
use super::slot::{Footprint, Slot};

/// A chunk touches five at most, and a run of 4 KiB requests has eight in each.
pub(super) const REGION_BYTES: u64 = 32 << 10;
const BUCKETS_PER_CORE: usize = 128;
/// Rows get longer with more cores, so this keeps the memory for each core from growing.
const MAX_BUCKETS: usize = 4096;
const GROUP_SLOTS: usize = 64;
/// A group tells only so many sets of buckets apart.
const BUCKET_SETS: usize = 32;

/// Written by one core only. Each mask has a bit for each slot.
struct Group {
    published: AtomicU64,
    /// The slots that are too long to be filed under their regions.
    long: AtomicU64,
    by_bucket: [AtomicU64; BUCKET_SETS],
    slots: [Slot; GROUP_SLOTS],
}

impl Group {
    fn new() -> Self {
        Self {
            published: AtomicU64::new(0),
            long: AtomicU64::new(0),
            by_bucket: Default::default(),
            slots: std::array::from_fn(|_| Slot::default()),
        }
    }

    #[inline]
    fn any_precedes(&self, mask: &AtomicU64, footprint: &Footprint, number: u64) -> bool {
        ones(mask.load(Acquire)).any(|slot| self.slots[slot].precedes(footprint, number))
    }
}

/// Gives the new mask.
#[inline]
fn set_bit(mask: &AtomicU64, slot: u32, value: bool) -> u64 {
    let new = mask.load(Relaxed) & !(1 << slot) | u64::from(value) << slot;
    mask.store(new, Release);
    new
}

/// `None` if it is long. A flush has no bytes, so all flushes meet in the first region.
#[inline]
fn regions(Footprint { bytes, .. }: &Footprint) -> Option<Range<u64>> {
    let last = bytes.end.saturating_sub(1) / REGION_BYTES;
    (bytes.end - bytes.start <= CHUNK_BYTES.into()).then_some(bytes.start / REGION_BYTES..last + 1)
}

/// Where a slot is in its table.
#[derive(Clone, Copy, Debug)]
pub(super) struct Place {
    group: usize,
    slot: u32,
}

pub(super) struct Table {
    groups: Box<[CachePadded<Group>]>,
    groups_per_core: usize,
    /// A power of two.
    buckets: usize,
    /// A row for each bucket, and a column for each group.
    groups_by_bucket: Bitmaps,
    /// One row. It stands apart because every request reads it, and few write it.
    groups_with_long: Bitmaps,
}

impl Table {
    pub fn new(cores: usize, slots_per_core: usize) -> Self {
        let groups_per_core = slots_per_core / GROUP_SLOTS;
        let groups = cores * groups_per_core;
        let buckets = (cores * BUCKETS_PER_CORE).next_power_of_two().min(MAX_BUCKETS);
        Self {
            groups: (0..groups).map(|_| Group::new().into()).collect(),
            groups_per_core,
            buckets,
            groups_by_bucket: Bitmaps::new(buckets, groups),
            groups_with_long: Bitmaps::new(1, groups),
        }
    }

    /// Fibonacci hashing, which also spreads regions that lie a power of two apart.
    #[inline]
    fn bucket(&self, region: u64) -> usize {
        let hash = (region.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32;
        (wide(hash) * self.buckets) >> 32
    }

    #[inline]
    pub fn slot(&self, place: Place) -> &Slot {
        &self.groups[place.group].slots[wide(place.slot)]
    }

    /// Publishes the footprint in a free slot of that core's, and only then asks for its number.
    #[inline]
    pub fn publish(&self, core: usize, footprint: Footprint, number: impl FnOnce() -> u64) -> Option<Place> {
        let mut own = core * self.groups_per_core..(core + 1) * self.groups_per_core;
        let index = own.find(|&at| self.groups[at].published.load(Relaxed) != !0)?;
        let group = &self.groups[index];
        let free = group.published.load(Relaxed).trailing_ones();
        let slot = &group.slots[wide(free)];
        let regions = regions(&footprint);
        slot.cover(footprint);
        slot.number.store(0, Release);
        set_bit(&group.published, free, true);
        if let Some(regions) = regions {
            for bucket in regions.map(|region| self.bucket(region)) {
                set_bit(&group.by_bucket[bucket % BUCKET_SETS], free, true);
                self.groups_by_bucket.set(bucket, index, true);
            }
        } else {
            set_bit(&group.long, free, true);
            self.groups_with_long.set(0, index, true);
        }
        slot.number.store(number(), Release);
        Some(Place { group: index, slot: free })
    }

    #[inline]
    pub fn withdraw(&self, place: Place) {
        let group = &self.groups[place.group];
        set_bit(&group.published, place.slot, false);
        let Some(own_regions) = regions(&self.slot(place).footprint()) else {
            let others = set_bit(&group.long, place.slot, false);
            self.groups_with_long.set(0, place.group, others != 0);
            return;
        };
        for bucket in own_regions.map(|region| self.bucket(region)) {
            let others = set_bit(&group.by_bucket[bucket % BUCKET_SETS], place.slot, false);
            let is_in_bucket = |slot: usize| {
                regions(&group.slots[slot].footprint()).is_some_and(|mut all| all.any(|it| self.bucket(it) == bucket))
            };
            if !ones(others).any(is_in_bucket) {
                self.groups_by_bucket.set(bucket, place.group, false);
            }
        }
    }

    /// Whether a slot that conflicts with this footprint has a lower number.
    #[inline]
    pub fn any_precedes(&self, footprint: &Footprint, number: u64) -> bool {
        let Some(regions) = regions(footprint) else {
            return self.groups.iter().any(|group| group.any_precedes(&group.published, footprint, number));
        };
        for bucket in regions.map(|region| self.bucket(region)) {
            let has_earlier = |index: usize| {
                let group = &self.groups[index];
                group.any_precedes(&group.by_bucket[bucket % BUCKET_SETS], footprint, number)
            };
            if self.groups_by_bucket.any(bucket, has_earlier) {
                return true;
            }
        }
        self.groups_with_long.any(0, |index| {
            let group = &self.groups[index];
            group.any_precedes(&group.long, footprint, number)
        })
    }

    /// Whether the index names no group.
    #[cfg(test)]
    pub fn is_clear(&self) -> bool {
        !self.groups_with_long.any(0, |_| true)
            && !(0..self.buckets).any(|row| self.groups_by_bucket.any(row, |_| true))
    }
}
