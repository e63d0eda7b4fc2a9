//! One request's range and number, as other cores see them.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

/// Marks the end of a [`Footprint`] that syncs. No disk is that long.
const SYNCS: u64 = 1 << 63;

/// What a request needs to itself.
#[derive(Clone, Debug)]
pub(crate) struct Footprint {
    pub bytes: Range<u64>,
    /// It syncs the page cache, which reports a lost write to only the first sync that follows. So all of these take
    /// turns, and each sees what the one before it has learnt. Its `bytes` are `0..0`.
    pub syncs: bool,
}

impl From<Range<u64>> for Footprint {
    fn from(bytes: Range<u64>) -> Self {
        Self { bytes, syncs: false }
    }
}

#[derive(Default)]
pub(super) struct Slot {
    start: AtomicU64,
    end: AtomicU64,
    /// Even for a write, and odd for a read.
    pub number: AtomicU64,
}

impl Slot {
    /// It precedes nothing.
    pub fn unused() -> Self {
        Self { number: u64::MAX.into(), ..Self::default() }
    }

    /// Released, so that whoever sees the new range also sees that the slot's last request has ended.
    pub fn cover(&self, Footprint { bytes, syncs }: Footprint) {
        self.start.store(bytes.start, Release);
        self.end.store(bytes.end | if syncs { SYNCS } else { 0 }, Release);
    }

    pub fn footprint(&self) -> Footprint {
        let start = self.start.load(Acquire);
        let end = self.end.load(Acquire);
        Footprint { bytes: start..end & !SYNCS, syncs: end & SYNCS != 0 }
    }

    #[inline]
    pub fn precedes(&self, ours: &Footprint, number: u64) -> bool {
        let its = self.footprint();
        let overlaps = its.bytes.start < ours.bytes.end && its.bytes.end > ours.bytes.start;
        (overlaps || (its.syncs && ours.syncs)) && self.number.load(Acquire) < number
    }
}
