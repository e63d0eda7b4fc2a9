//! Finds the ranges in which two files differ. It may name more, and never less.

use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;

use super::sharing::{Place, places};
use super::source::{PAGE_BYTES, Source};
use crate::copier::RUN_BYTES;

/// Beyond this, ranges that lie close together are joined.
const MAX_RANGES: usize = 1 << 18;

pub struct Diff {
    older: Source,
    newer: Source,
    uses_maps: bool,
    position: u64,
    ranges: Ranges,
}

impl Diff {
    /// `may_share` says that both were made by sharing blocks. Whatever they do not share then counts as changed.
    pub fn new(older: Source, newer: Source, may_share: bool) -> io::Result<Self> {
        let uses_maps = may_share && older.file.metadata()?.dev() == newer.file.metadata()?.dev();
        Ok(Self { older, newer, uses_maps, position: 0, ranges: Ranges::new(MAX_RANGES) })
    }

    /// How far it has come, up to the newer file's length.
    pub fn position(&self) -> u64 {
        self.position
    }

    pub fn has_found_any(&self) -> bool {
        !self.ranges.all.is_empty()
    }

    /// Compares one run, and says how many bytes it has read of each file for that. `None` is the end.
    pub fn step(&mut self) -> io::Result<Option<u64>> {
        let mut start = self.newer.next_data(self.position)?;
        let older_start = self.older.next_data(self.position)?;
        if older_start < self.older.bytes {
            start = start.min(older_start);
        }
        self.position = self.newer.bytes.min(start + RUN_BYTES);
        let run = start..self.position;
        if run.is_empty() {
            return Ok(None);
        }
        let maps =
            self.uses_maps.then(|| (places(&self.older.file, run.clone()), places(&self.newer.file, run.clone())));
        if let Some((Ok(older), Ok(newer))) = maps
            && let Some(changed) = compare_places(start, &older, &newer)
        {
            for range in changed {
                self.ranges.add(range);
            }
            return Ok(Some(0));
        }
        self.compare_data(&run)?;
        Ok(Some(run.end - run.start))
    }

    fn compare_data(&mut self, run: &Range<u64>) -> io::Result<()> {
        let pages = self.older.read(run)?.chunks(PAGE_BYTES).zip(self.newer.read(run)?.chunks(PAGE_BYTES));
        for (offset, (older, newer)) in run.clone().step_by(PAGE_BYTES).zip(pages) {
            if older != newer {
                self.ranges.add(offset..offset + newer.len() as u64);
            }
        }
        Ok(())
    }

    /// In ascending order. If the newer file is longer, its last block is among them, so that a copy gets that length.
    pub fn into_ranges(mut self) -> Vec<Range<u64>> {
        let Source { bytes, block_size, .. } = self.newer;
        if bytes > self.older.bytes {
            self.ranges.add(bytes - u64::from(block_size)..bytes);
        }
        self.ranges.all
    }
}

/// The parts of a run that lie in other places in the two files. `None` if a map is not clear.
fn compare_places(start: u64, older: &[(u64, Place)], newer: &[(u64, Place)]) -> Option<Vec<Range<u64>>> {
    let mut older = older.iter().peekable();
    let mut newer = newer.iter().peekable();
    let mut changed = Vec::new();
    let mut position = start;
    while let (Some(&&(older_end, was)), Some(&&(newer_end, is))) = (older.peek(), newer.peek()) {
        let end = older_end.min(newer_end);
        match (was, is) {
            (Place::Unclear, _) | (_, Place::Unclear) => return None,
            (Place::Hole | Place::Shared { .. }, _) if was == is => {}
            _ => changed.push(position..end),
        }
        older.next_if(|_| older_end == end);
        newer.next_if(|_| newer_end == end);
        position = end;
    }
    Some(changed)
}

struct Ranges {
    all: Vec<Range<u64>>,
    most: usize,
    /// Ranges that are no further apart are joined.
    gap_bytes: u64,
}

impl Ranges {
    fn new(most: usize) -> Self {
        Self { all: Vec::new(), most, gap_bytes: 0 }
    }

    /// It must not start before the last one.
    fn add(&mut self, range: Range<u64>) {
        self.push(range);
        while self.all.len() > self.most {
            self.gap_bytes = (self.gap_bytes * 2).max(PAGE_BYTES as u64);
            for range in std::mem::take(&mut self.all) {
                self.push(range);
            }
        }
    }

    fn push(&mut self, range: Range<u64>) {
        match self.all.last_mut() {
            Some(last) if range.start <= last.end + self.gap_bytes => last.end = last.end.max(range.end),
            _ => self.all.push(range),
        }
    }
}

#[test]
fn too_many_ranges_are_joined_and_none_is_lost() {
    let offsets = (0..1000).map(|number: u64| (number / 20) << 30 | (number % 20) << 16);
    let added = Vec::from_iter(offsets.map(|offset| offset..offset + 512));
    let mut ranges = Ranges::new(100);
    added.iter().for_each(|range| ranges.add(range.clone()));
    assert_eq!(ranges.all.len(), 50);
    assert!(added.iter().all(|it| ranges.all.iter().any(|range| range.start <= it.start && it.end <= range.end)));
}
