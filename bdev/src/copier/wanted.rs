//! The runs of slices that writes wait for. Data cores put them here without a lock, and the copier takes the oldest.
//!
//! A write asks each time that it looks again. So a run is filed by its start, where it is found and not added twice.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

const PLACES: u64 = 1024;
/// A write that finds all of these taken loses its turn, and asks again.
const PLACES_TRIED: u64 = 8;

#[derive(Default)]
pub(super) struct Place {
    /// The run's start and its end, in 32 bits each. Zero is none.
    run: AtomicU64,
    /// It is set a moment after the run, which may so be taken a little early.
    turn: AtomicU64,
    /// Its first turn.
    arrival: AtomicU64,
}

impl Place {
    pub fn free(&self) {
        self.run.store(0, SeqCst);
    }
}

pub(super) struct Wanted {
    places: Box<[Place]>,
    next_turn: AtomicU64,
}

impl Wanted {
    pub fn new() -> Self {
        Self { places: (0..PLACES).map(|_| Place::default()).collect(), next_turn: 0.into() }
    }

    /// Says whether it has been added.
    pub fn ask(&self, slices: Range<u64>) -> bool {
        let run = slices.start << 32 | slices.end;
        let places = (slices.start..slices.start + PLACES_TRIED).map(|at| &self.places[(at % PLACES) as usize]);
        if places.clone().any(|place| place.run.load(SeqCst) == run) {
            return false;
        }
        let taken = places.into_iter().find(|place| place.run.compare_exchange(0, run, SeqCst, SeqCst).is_ok());
        let Some(place) = taken else { return false };
        self.send_to_back(place);
        place.arrival.store(place.turn.load(Relaxed), Relaxed);
        true
    }

    pub fn send_to_back(&self, place: &Place) {
        place.turn.store(self.next_turn.fetch_add(1, Relaxed), Relaxed);
    }

    pub fn first_arrival(&self) -> Option<u64> {
        self.places.iter().filter(|place| place.run.load(SeqCst) != 0).map(|place| place.arrival.load(Relaxed)).min()
    }

    pub fn oldest(&self) -> Option<(&Place, Range<u64>)> {
        let runs = self.places.iter().map(|place| (place, place.run.load(SeqCst))).filter(|&(_, run)| run != 0);
        let (place, run) = runs.min_by_key(|(place, _)| place.turn.load(Relaxed))?;
        Some((place, run >> 32..run & u64::from(u32::MAX)))
    }
}
