//! Random numbers, and what a verified disk holds.

use std::ops::Range;

use tiderace_reactor::wide;

const WORD_BYTES: usize = size_of::<u64>();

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

/// Data that differs for every place, write and run. `first_word` is its place, in words from the start of the disk.
pub(super) fn fill(data: &mut [u8], salt: u64, first_word: u64, version: u32) {
    let first = mix(salt ^ u64::from(version)).wrapping_add(first_word);
    for (word, index) in data.as_chunks_mut().0.iter_mut().zip(0..) {
        *word = mix(first.wrapping_add(index)).to_le_bytes();
    }
}

/// One connection's own part of the disk, in pieces. A request reads or writes whole pieces.
pub(super) struct Ledger {
    /// Where the part starts on the disk.
    start: u64,
    piece_bytes: usize,
    salt: u64,
    /// How often each piece has been written.
    versions: Vec<u32>,
    /// No two requests for one piece are in flight, since the target may reorder them.
    busy: Vec<bool>,
}

impl Ledger {
    pub fn new(part: &Range<u64>, piece_bytes: u32, salt: u64) -> Self {
        let mut ledger =
            Self { start: part.start, piece_bytes: wide(piece_bytes), salt, versions: Vec::new(), busy: Vec::new() };
        let pieces = ledger.place(part.end) / ledger.piece_bytes;
        ledger.versions = vec![0; pieces];
        ledger.busy = vec![false; pieces];
        ledger
    }

    /// Of a byte of the disk, within the part.
    fn place(&self, offset: u64) -> usize {
        usize::try_from(offset - self.start).expect("addresses have 64 bits")
    }

    fn pieces(&self, offset: u64, len: u32) -> Range<usize> {
        let first = self.place(offset) / self.piece_bytes;
        first..first + wide(len) / self.piece_bytes
    }

    pub fn is_free(&self, offset: u64, len: u32) -> bool {
        !self.busy[self.pieces(offset, len)].contains(&true)
    }

    /// The first place from `offset` on where `len` bytes are free, or else the first of all.
    pub fn find_free(&self, offset: u64, len: u32) -> Option<u64> {
        let wanted = self.pieces(offset, len);
        let search_from = |mut first: usize| {
            while let Some(last_busy) = self.busy.get(first..first + wanted.len())?.iter().rposition(|&busy| busy) {
                first += last_busy + 1;
            }
            Some(first)
        };
        let first = search_from(wanted.start).or_else(|| search_from(0))?;
        Some(self.start + (first * self.piece_bytes) as u64)
    }

    pub fn begin(&mut self, offset: u64, len: u32, writes: bool) {
        let pieces = self.pieces(offset, len);
        self.busy[pieces.clone()].fill(true);
        if writes {
            for version in &mut self.versions[pieces] {
                *version = version.wrapping_add(1);
            }
        }
    }

    pub fn end(&mut self, offset: u64, len: u32) {
        let pieces = self.pieces(offset, len);
        self.busy[pieces].fill(false);
    }

    /// What the disk holds there after the writes that have begun. A target may cut its PDUs at any byte.
    pub fn contents<'a>(&self, offset: u64, len: usize, buffer: &'a mut Vec<u8>) -> &'a [u8] {
        let skipped = self.place(offset) % WORD_BYTES;
        let padded = (skipped + len).next_multiple_of(WORD_BYTES);
        if buffer.len() < padded {
            buffer.resize(padded, 0);
        }
        let mut place = self.place(offset) - skipped;
        let mut unfilled = &mut buffer[..padded];
        while !unfilled.is_empty() {
            let in_piece = unfilled.len().min(self.piece_bytes - place % self.piece_bytes);
            let (data, rest) = unfilled.split_at_mut(in_piece);
            let first_word = (self.start + place as u64) / WORD_BYTES as u64;
            fill(data, self.salt, first_word, self.versions[place / self.piece_bytes]);
            place += in_piece;
            unfilled = rest;
        }
        &buffer[skipped..skipped + len]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn contents_do_not_depend_on_how_they_are_cut_and_change_only_where_written() {
        let mut ledger = Ledger::new(&(4096..8192), 512, 7);
        let before = ledger.contents(4096, 4096, &mut Vec::new()).to_vec();
        ledger.begin(4096 + 512, 1024, true);
        let after = ledger.contents(4096, 4096, &mut Vec::new()).to_vec();
        let changed = Vec::from_iter(before.chunks(512).zip(after.chunks(512)).map(|(old, new)| old != new));
        assert_eq!(changed, [false, true, true, false, false, false, false, false]);
        for (start, len) in [(0, 0), (3, 1), (509, 1030), (4091, 5), (4096, 0)] {
            assert_eq!(ledger.contents(4096 + start as u64, len, &mut Vec::new()), &after[start..start + len]);
        }
    }

    #[test]
    fn a_free_place_overlaps_no_request() {
        let mut ledger = Ledger::new(&(0..4096), 512, 7);
        ledger.begin(1024, 512, false);
        ledger.begin(3072, 512, false);
        assert_eq!(ledger.find_free(512, 1024), Some(1536));
        assert_eq!(ledger.find_free(2560, 1024), Some(0));
        assert_eq!(ledger.find_free(0, 2048), None);
        ledger.end(1024, 512);
        assert_eq!(ledger.find_free(0, 2048), Some(0));
    }
}
