//! Where each command goes, and what a verified disk holds there.

/// SplitMix64's output function.
#[inline]
fn mix(mut value: u64) -> u64 {
    value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

pub(super) struct Random(pub u64);

impl Random {
    #[inline]
    pub fn below(&mut self, limit: u64) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        ((u128::from(mix(self.0)) * u128::from(limit)) >> 64) as u64
    }
}

/// Data that differs for every place, write and run.
pub(super) fn fill(data: &mut [u8], salt: u64, offset: u64, version: u32) {
    let first = mix(salt ^ mix(offset) ^ u64::from(version));
    for (word, index) in data.as_chunks_mut().0.iter_mut().zip(0..) {
        *word = mix(first.wrapping_add(index)).to_le_bytes();
    }
}

/// One connection's own part of the disk, in pieces of one command's size.
pub(super) struct Ledger {
    pub first: u64,
    /// How often each piece has been written.
    pub versions: Vec<u32>,
    /// No two commands for one piece are in flight, since the target may reorder them.
    pub busy: Vec<bool>,
    /// Those before this one have had their first write sent.
    pub filled: usize,
}

impl Ledger {
    pub fn new(first: u64, pieces: usize) -> Self {
        Self { first, versions: vec![0; pieces], busy: vec![false; pieces], filled: 0 }
    }

    /// Gives a piece, and whether this has to be a write. `None` if all are busy.
    pub fn reserve_piece(&mut self, random: &mut Random) -> Option<(usize, bool)> {
        let count = self.busy.len();
        let is_filling = self.filled < self.busy.len();
        let start = if is_filling { self.filled } else { usize::try_from(random.below(count as u64)).ok()? };
        let piece = (start..count).chain(0..start).find(|&piece| !self.busy[piece])?;
        self.busy[piece] = true;
        if is_filling {
            self.filled += 1;
        }
        Some((piece, is_filling))
    }
}
