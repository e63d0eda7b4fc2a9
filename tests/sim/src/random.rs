//! The one source of choices.

use std::ops::Range;

/// SplitMix64. Ours, so that no update of a dependency changes what a seed means.
#[derive(Clone, Debug)]
pub struct Random(u64);

pub(crate) fn mix(mut value: u64) -> u64 {
    value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    /// `limit` must not be zero.
    pub fn below(&mut self, limit: u64) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        mix(self.0) % limit
    }

    pub fn index(&mut self, len: usize) -> usize {
        crate::index(self.below(len as u64))
    }

    pub fn percent(&mut self, chance: u8) -> bool {
        self.below(100) < chance.into()
    }

    pub fn pick<T>(&mut self, mut among: impl Iterator<Item = T> + Clone) -> Option<T> {
        let count = among.clone().count();
        among.nth(self.index(count.max(1)))
    }

    /// From 1 to `most`, with each order of magnitude as likely as any other.
    pub fn scaled(&mut self, most: u64) -> u64 {
        let low = 1 << self.below((most.ilog2() + 1).into());
        (low + self.below(low)).min(most)
    }
}

/// The seeds that a test runs: `usual` many, or `TIDERACE_SEEDS` many, from `TIDERACE_FIRST_SEED` on; or only
/// `TIDERACE_SEED`.
pub fn seeds(usual: u64) -> Range<u64> {
    let setting = |name| {
        let text = std::env::var(name).ok()?;
        Some(text.parse::<u64>().unwrap_or_else(|error| panic!("{name}={text}: {error}")))
    };
    let first = setting("TIDERACE_FIRST_SEED").unwrap_or(0);
    setting("TIDERACE_SEED")
        .map_or_else(|| first..first + setting("TIDERACE_SEEDS").unwrap_or(usual), |seed| seed..seed + 1)
}
