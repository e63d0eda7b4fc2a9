//! Closes connections that have not logged in to a target, when they crowd out those that would.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use tiderace_reactor::Cause;

use super::connections::Arrival;
use super::{Control, Platform};
use crate::data::MAX_CONNECTIONS;

/// Half of a core's slots, which leaves the rest to hosts that have logged in.
const STRANGERS_FOR_EACH_CORE: usize = MAX_CONNECTIONS as usize / 2;
/// With less left, strangers go. Theirs comes back a little later, so this is well above the reserve.
const AMPLE_MEMORY: usize = 128 << 20;
/// For the small allocations whose failure would end the process.
const MEMORY_RESERVE: usize = 16 << 20;
/// So many may be hosts that are logging in at one time.
const FEW_STRANGERS: usize = 64;

fn could_allocate(bytes: usize) -> bool {
    let mut trial = Vec::<u8>::new();
    let is_granted = trial.try_reserve_exact(bytes).is_ok();
    std::hint::black_box(trial);
    is_granted
}

impl<P: Platform> Control<P> {
    /// Before one more connection is placed on one of so many cores.
    pub(super) fn keep_room(&mut self, cores: usize) -> Result<(), Cause> {
        let is_short = !could_allocate(AMPLE_MEMORY);
        if self.strangers.len() >= if is_short { FEW_STRANGERS } else { STRANGERS_FOR_EACH_CORE * cores } {
            self.make_room(|_| true);
        }
        if is_short && !could_allocate(MEMORY_RESERVE) { Err(Cause::OUT_OF_MEMORY) } else { Ok(()) }
    }

    /// Closes an eighth of the chosen strangers, so that one search serves many arrivals.
    ///
    /// Each is the oldest from the address that then has the most, so that a flood costs only itself.
    pub(super) fn make_room(&mut self, chosen: impl Fn(&Arrival) -> bool) {
        let mut by_address = BTreeMap::<_, Vec<_>>::new();
        for (&id, address) in self.strangers.iter().rev().filter(|(id, _)| chosen(&self.connections[id].arrival)) {
            by_address.entry(address).or_default().push(id);
        }
        let ranked = by_address.into_values().flat_map(|ids| (1usize..).zip(ids.into_iter().map(Reverse)));
        let mut worst_first = BinaryHeap::from_iter(ranked);
        let count = worst_first.len().div_ceil(8);
        for (_, Reverse(id)) in std::iter::from_fn(|| worst_first.pop()).take(count) {
            self.close(
                id,
                Cause::Refused("too many connections have not logged in to a target, and this was the oldest"),
            );
        }
    }
}
