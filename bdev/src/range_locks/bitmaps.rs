//! Rows of bits that cores share. Each bit is changed by only one core.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use tiderace_reactor::wide;

const WORD_BITS: usize = 64;

/// The positions of the bits that are set.
#[inline]
pub(super) fn ones(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let position = (word != 0).then(|| wide(word.trailing_zeros()))?;
        word &= word - 1;
        Some(position)
    })
}

pub(super) struct Bitmaps {
    words: Box<[AtomicU64]>,
    words_per_row: usize,
}

impl Bitmaps {
    pub fn new(rows: usize, columns: usize) -> Self {
        let words_per_row = columns.div_ceil(WORD_BITS);
        Self { words: (0..rows * words_per_row).map(|_| AtomicU64::new(0)).collect(), words_per_row }
    }

    /// Writes the shared line only if that changes it.
    #[inline]
    pub fn set(&self, row: usize, column: usize, value: bool) {
        let word = &self.words[row * self.words_per_row + column / WORD_BITS];
        let bit = 1 << (column % WORD_BITS);
        if (word.load(Relaxed) & bit != 0) != value {
            word.fetch_xor(bit, Release);
        }
    }

    /// Whether any column that is set in this row is chosen.
    #[inline]
    pub fn any(&self, row: usize, chosen: impl Fn(usize) -> bool) -> bool {
        for index in 0..self.words_per_row {
            let word = self.words[row * self.words_per_row + index].load(Acquire);
            if ones(word).any(|position| chosen(index * WORD_BITS + position)) {
                return true;
            }
        }
        false
    }
}
