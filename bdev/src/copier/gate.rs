//! What the data cores and a copier share: which slices of a volume have yet to be copied.
//!
//! # Memory ordering
//!
//! For a snapshot, a slice's bit is cleared after it has been read, and a write enters the disk only once it has seen
//! that. For a move, the bit is cleared before the slice is read, and a write sets it after it has left the disk. So
//! either the copier reads what the write left, or the slice is copied again.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64};

use tiderace_handover::{Bytes, CopyProgress};
use tiderace_reactor::Doorbell;

use super::wanted::Wanted;

/// A write waits for whole slices, so they are short. With 64 KiB, writes to a fragmented file waited twice as long.
const SHORTEST_SLICE_BYTES: u64 = 16 << 10;
/// Longer volumes get longer slices, so that the bitmap has 4 MiB at most.
const MAX_SLICES: u64 = 1 << 25;

/// Which state of the source the copy is to have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Goal {
    /// That of the moment when the gate came into force. A write to a slice waits until that slice has been copied.
    Instant,
    /// The latest. A write marks its slices to be copied again.
    Latest,
}

pub struct Gate {
    goal: Goal,
    bytes: u64,
    slice_bytes: u64,
    /// A bit for each slice that has yet to be copied.
    pending: Box<[AtomicU64]>,
    /// Follows the bits a moment later, and so may be below zero.
    pending_count: AtomicI64,
    /// For [`Goal::Latest`]: writes that would mark further slices wait while so many are pending.
    allowance: AtomicI64,
    /// For [`Goal::Instant`].
    pub(super) wanted: Wanted,
    /// A write has come since the copier last asked.
    has_writes: AtomicBool,
    is_abandoned: AtomicBool,
    copier: Arc<Doorbell>,
}

fn word_of(slice: u64) -> usize {
    usize::try_from(slice / 64).expect("the slices are limited")
}

/// The words that a run of slices touches, each with the bits that are in the run.
fn masks(slices: Range<u64>) -> impl Iterator<Item = (u64, u64)> {
    let words = if slices.is_empty() { 0..0 } else { slices.start / 64..slices.end.div_ceil(64) };
    words.map(move |word| {
        let first = word * 64;
        let from_start = u64::MAX << slices.start.saturating_sub(first);
        let up_to_end = u64::MAX >> (first + 64).saturating_sub(slices.end);
        (first, from_start & up_to_end)
    })
}

impl Gate {
    /// Every slice is pending, and has at least `block_bytes`. `copier` rings when a write has given it work.
    pub fn new(goal: Goal, bytes: u64, block_bytes: u64, copier: Arc<Doorbell>) -> Arc<Self> {
        let slice_bytes = bytes.div_ceil(MAX_SLICES).max(block_bytes).max(SHORTEST_SLICE_BYTES).next_power_of_two();
        let slices = bytes.div_ceil(slice_bytes);
        Arc::new(Self {
            goal,
            bytes,
            slice_bytes,
            pending: masks(0..slices).map(|(_, mask)| mask.into()).collect(),
            pending_count: slices.cast_signed().into(),
            allowance: i64::MAX.into(),
            wanted: Wanted::new(),
            has_writes: false.into(),
            is_abandoned: false.into(),
            copier,
        })
    }

    /// The gate of a copy that another process has begun. `None` if its figures do not fit together.
    pub fn resumed(goal: Goal, progress: &CopyProgress, copier: Arc<Doorbell>) -> Option<Arc<Self>> {
        let gate = Self::new(goal, progress.bytes, progress.slice_bytes.min(1 << 62), copier);
        let (words, rest) = progress.pending.0.as_chunks();
        if gate.slice_bytes != progress.slice_bytes || words.len() != gate.pending.len() || !rest.is_empty() {
            return None;
        }
        let mut pending_count = 0;
        for (word, &saved) in gate.pending.iter().zip(words) {
            word.fetch_and(u64::from_le_bytes(saved), SeqCst);
            pending_count += i64::from(word.load(SeqCst).count_ones());
        }
        gate.pending_count.store(pending_count, SeqCst);
        Some(gate)
    }

    /// Neither a write nor the copier may be at work. `untouched_from` is the copier's.
    pub fn progress(&self, untouched_from: Option<u64>, shares_blocks: bool) -> CopyProgress {
        let pending = Bytes(self.pending.iter().flat_map(|word| word.load(SeqCst).to_le_bytes()).collect());
        CopyProgress { bytes: self.bytes, slice_bytes: self.slice_bytes, pending, untouched_from, shares_blocks }
    }

    pub fn goal(&self) -> Goal {
        self.goal
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn pending_bytes(&self) -> u64 {
        (self.pending_slices() * self.slice_bytes).min(self.bytes)
    }

    /// Lets all writes through from now on, which makes the copy worthless.
    pub fn abandon(&self) {
        self.is_abandoned.store(true, SeqCst);
        self.copier.ring();
    }

    pub fn is_abandoned(&self) -> bool {
        self.is_abandoned.load(SeqCst)
    }

    /// A number that stays the same while the same write has waited longest for its slices. `None` if none waits.
    pub fn longest_waiting(&self) -> Option<u64> {
        self.wanted.first_arrival()
    }

    /// Lets writes mark as many slices as they like, until the copier's next step.
    pub fn lift_allowance(&self) {
        self.allowance.store(i64::MAX, SeqCst);
    }

    /// Whether a write of these bytes may enter the disk. If not, it is to ask again.
    pub(crate) fn admits(&self, bytes: Range<u64>) -> bool {
        if !self.has_writes.load(Relaxed) {
            self.has_writes.store(true, Relaxed);
        }
        let slices = self.slices_of(bytes);
        let is_admitted = match self.goal {
            Goal::Instant => match self.first_pending(slices.clone()) {
                Some(first) => {
                    if self.wanted.ask(first..slices.end) {
                        self.copier.ring();
                    }
                    false
                }
                None => true,
            },
            Goal::Latest => {
                self.pending_count.load(SeqCst) < self.allowance.load(SeqCst) || self.first_copied(slices).is_none()
            }
        };
        is_admitted || self.is_abandoned()
    }

    /// A write of these bytes has left the disk, even if it has failed.
    pub(crate) fn note_write(&self, bytes: Range<u64>) {
        if self.goal == Goal::Instant {
            return;
        }
        let mut marked = 0;
        for (first, mask) in masks(self.slices_of(bytes)) {
            marked += (!self.pending[word_of(first)].fetch_or(mask, SeqCst) & mask).count_ones();
        }
        if marked > 0 {
            self.pending_count.fetch_add(marked.into(), SeqCst);
            self.copier.ring();
        }
    }

    pub(super) fn take_has_writes(&self) -> bool {
        self.has_writes.swap(false, Relaxed)
    }

    pub(super) fn slice_bytes(&self) -> u64 {
        self.slice_bytes
    }

    pub(super) fn slice_count(&self) -> u64 {
        self.bytes.div_ceil(self.slice_bytes)
    }

    pub(super) fn pending_slices(&self) -> u64 {
        self.pending_count.load(SeqCst).max(0).cast_unsigned()
    }

    pub(super) fn is_allowance_lifted(&self) -> bool {
        self.allowance.load(SeqCst) == i64::MAX
    }

    pub(super) fn set_allowance(&self, slices: u64) {
        self.allowance.store(slices.cast_signed(), SeqCst);
    }

    /// What the volume has gained since the gate was made is in no slice.
    fn slices_of(&self, bytes: Range<u64>) -> Range<u64> {
        bytes.start / self.slice_bytes..bytes.end.min(self.bytes).div_ceil(self.slice_bytes)
    }

    pub(super) fn bytes_of(&self, slices: &Range<u64>) -> Range<u64> {
        slices.start * self.slice_bytes..(slices.end * self.slice_bytes).min(self.bytes)
    }

    pub(super) fn first_pending(&self, slices: Range<u64>) -> Option<u64> {
        self.first_set(slices, |word| word)
    }

    pub(super) fn first_copied(&self, slices: Range<u64>) -> Option<u64> {
        self.first_set(slices, |word| !word)
    }

    fn first_set(&self, slices: Range<u64>, view: impl Fn(u64) -> u64) -> Option<u64> {
        masks(slices).find_map(|(first, mask)| {
            let set = view(self.pending[word_of(first)].load(SeqCst)) & mask;
            (set != 0).then(|| first + u64::from(set.trailing_zeros()))
        })
    }

    /// For slices that are all pending. Only the copier clears bits.
    pub(super) fn clear(&self, slices: Range<u64>) {
        for (first, mask) in masks(slices.clone()) {
            self.pending[word_of(first)].fetch_and(!mask, SeqCst);
        }
        self.pending_count.fetch_sub((slices.end - slices.start).cast_signed(), SeqCst);
    }
}

/// Policies are compared, and a gate is equal only to itself.
impl PartialEq for Gate {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for Gate {}

impl std::fmt::Debug for Gate {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Gate({:?}, {} of {} bytes pending)", self.goal, self.pending_bytes(), self.bytes)
    }
}
