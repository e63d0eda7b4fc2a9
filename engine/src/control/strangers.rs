//! Closes connections that have not logged in to a target, when they crowd out those that would.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::net::IpAddr;
use std::time::Duration;

use tiderace_reactor::{Cause, Time};

use super::connections::{Arrival, ConnectionId, Record};
use super::{Control, Platform};
use crate::data::MAX_CONNECTIONS;

/// Half of a core's slots, which leaves the rest to hosts that have logged in.
const STRANGERS_FOR_EACH_CORE: usize = MAX_CONNECTIONS as usize / 2;
/// With less left, a stranger can only take another's place.
const AMPLE_MEMORY: usize = 128 << 20;
/// For the small allocations whose failure would end the process.
const MEMORY_RESERVE: usize = 16 << 20;
/// So many may be hosts that are logging in at one time.
const FEW_STRANGERS: usize = 64;
/// A host that shares a flood's address has this long to log in. Meanwhile the flood waits in the kernel's backlog.
const GRACE: Duration = Duration::from_millis(500);
/// Hosts from other addresses wait there too, so a flood that has lasted this long gets no grace.
const LONG_FLOOD: Duration = Duration::from_secs(10);
/// A flood is over when no room was wanted for so long.
const CALM: Duration = Duration::from_secs(1);
/// Between looks at whether closed strangers are gone.
const LEAVING_PAUSE: Duration = Duration::from_millis(2);
/// Then they count no longer, or one stalled core would keep hosts from the others.
const LEAVING_DEADLINE: Duration = Duration::from_secs(1);

/// What an arrival found none of.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Shortage {
    Descriptors,
    RdmaConnections,
    Rings,
    /// On the cores of this port.
    Slots(usize),
}

/// One search for strangers to close.
struct Round {
    /// None if they were too young.
    closed: Vec<ConnectionId>,
    /// When they are old enough, or no longer waited for.
    due: Time,
}

pub(super) struct Strangers {
    /// Each with its address, and when it came.
    living: BTreeMap<ConnectionId, (IpAddr, Time)>,
    /// Each with when it was closed. Their cores have yet to give back their memory and sockets.
    leaving: BTreeMap<ConnectionId, Time>,
    /// How many there were when memory was last ample. The allocator keeps what they free, so no trial sees it return.
    affordable: usize,
    /// With more, TCP connections wait. Each arrival sets it.
    room: usize,
    /// When room was first and last wanted.
    flood: Option<(Time, Time)>,
    last_rounds: BTreeMap<Shortage, Round>,
}

impl Strangers {
    pub fn new() -> Self {
        let (living, leaving, last_rounds) = Default::default();
        Self { living, leaving, affordable: 0, room: 0, flood: None, last_rounds }
    }

    pub fn insert(&mut self, id: ConnectionId, address: IpAddr, now: Time) {
        self.living.insert(id, (address, now));
    }

    /// One over RDMA counts no longer, or a device that hangs would hold up TCP's hosts.
    pub fn end(&mut self, id: ConnectionId, arrival: &Arrival, now: Time) {
        if self.living.remove(&id).is_some() && arrival.rdma.is_none() {
            self.leaving.insert(id, now);
        }
    }

    pub fn remove(&mut self, id: ConnectionId) {
        self.living.remove(&id);
        self.leaving.remove(&id);
    }

    fn count(&self) -> usize {
        self.living.len() + self.leaving.len()
    }

    /// Notes that room is wanted. The grace is shorter where few fit, so that the backlog keeps moving.
    fn grace(&mut self, now: Time) -> Duration {
        let since = self.flood.filter(|&(_, last)| now < last + CALM).map_or(now, |(since, _)| since);
        self.flood = Some((since, now));
        let each_a_millisecond = Duration::from_millis(self.count().try_into().unwrap_or(u64::MAX));
        if now < since + LONG_FLOOD { GRACE.min(each_a_millisecond) } else { Duration::ZERO }
    }

    /// For an arrival on one of so many cores. `has_memory` says whether so many bytes are left.
    fn limit(&mut self, cores: usize, has_memory: impl Fn(usize) -> bool) -> usize {
        let most = STRANGERS_FOR_EACH_CORE * cores;
        if has_memory(AMPLE_MEMORY) {
            self.affordable = self.count();
            return most;
        }
        // As hosts take what is left, strangers give up theirs.
        let share = [1, 2].into_iter().find(|share| has_memory(AMPLE_MEMORY / 2 / share));
        share.map_or(0, |share| self.affordable / share).min(most).max(FEW_STRANGERS)
    }

    /// An eighth of the chosen, so that one search serves many arrivals.
    ///
    /// Each is the oldest from the address that then has the most, so that a flood closes only its own.
    fn worst(&self, chosen: impl Fn(ConnectionId) -> bool) -> Vec<ConnectionId> {
        let mut by_address = BTreeMap::<_, Vec<_>>::new();
        for (&id, (address, _)) in self.living.iter().rev().filter(|&(&id, _)| chosen(id)) {
            by_address.entry(address).or_default().push(id);
        }
        let ranked = by_address.into_values().flat_map(|ids| (1usize..).zip(ids.into_iter().map(Reverse)));
        let mut worst_first = BinaryHeap::from_iter(ranked);
        let count = worst_first.len().div_ceil(8);
        std::iter::from_fn(|| worst_first.pop()).take(count).map(|(_, Reverse(id))| id).collect()
    }
}

fn could_allocate(bytes: usize) -> bool {
    let mut trial = Vec::<u8>::new();
    let is_granted = trial.try_reserve_exact(bytes).is_ok();
    std::hint::black_box(trial);
    is_granted
}

impl<P: Platform> Control<P> {
    /// Before one more connection is placed on one of so many cores.
    pub(super) fn keep_room(&mut self, arrival: &Arrival, cores: usize) -> Result<(), Cause> {
        let limit = self.strangers.limit(cores, could_allocate);
        // A connection request has no backlog to wait in. The margin keeps RDMA's hosts from ending the grace of TCP's.
        if arrival.rdma.is_some() && self.strangers.living.len() >= limit + limit / 8 {
            self.close_worst(|_| true, Duration::ZERO);
        }
        // One arrival closes an eighth at most, however low its port's limit is.
        self.strangers.room = limit.max(self.strangers.count());
        if limit > FEW_STRANGERS || could_allocate(MEMORY_RESERVE) { Ok(()) } else { Err(Cause::OUT_OF_MEMORY) }
    }

    /// Works towards room for one more TCP connection. While there is none, says when to call again.
    pub(super) fn wait_for_room(&mut self) -> Option<Time> {
        let (now, strangers) = (self.now, &mut self.strangers);
        if strangers.count() <= strangers.room {
            return None;
        }
        strangers.leaving.retain(|_, &mut closed| now < closed + LEAVING_DEADLINE);
        if strangers.living.len() > strangers.room {
            let grace = strangers.grace(now);
            if let Round { closed, due } = self.close_worst(|_| true, grace)
                && closed.is_empty()
            {
                return Some(due);
            }
        }
        Some(now + LEAVING_PAUSE)
    }

    /// Closes some of the chosen strangers, for an arrival's next try.
    ///
    /// Their room comes free only later. Until then no more are closed, or one burst would close them all.
    pub(super) fn relieve(&mut self, shortage: Shortage, chosen: impl Fn(&Record) -> bool) {
        let grace = self.strangers.grace(self.now);
        let is_pending = |Round { closed, due }: &Round| {
            self.now < *due && (closed.is_empty() || closed.iter().any(|id| self.connections.contains_key(id)))
        };
        if !self.strangers.last_rounds.get(&shortage).is_some_and(is_pending) {
            let round = self.close_worst(chosen, grace);
            self.strangers.last_rounds.insert(shortage, round);
        }
    }

    /// Closes none unless each of the worst has had its grace.
    fn close_worst(&mut self, chosen: impl Fn(&Record) -> bool, grace: Duration) -> Round {
        let worst = self.strangers.worst(|id| chosen(&self.connections[&id]));
        let due = worst.iter().map(|id| self.strangers.living[id].1 + grace).max().unwrap_or(self.now + LEAVING_PAUSE);
        if self.now < due {
            return Round { closed: Vec::new(), due };
        }
        let cause = Cause::Refused(
            "too many connections have not logged in to a target, and this was the oldest; find what floods the port",
        );
        worst.iter().for_each(|&id| self.close(id, cause));
        Round { closed: worst, due: self.now + LEAVING_DEADLINE }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn crowd(count: ConnectionId) -> Strangers {
        let mut strangers = Strangers::new();
        (0..count).for_each(|id| strangers.insert(id, [192, 0, 2, 1].into(), Time::ZERO));
        strangers
    }

    #[test]
    fn the_limit_stays_at_what_memory_has_held_until_hosts_need_that_too() {
        let mut strangers = crowd(700);
        let limits = [200, 100, 50, 20, 200].map(|mib_left| strangers.limit(2, |bytes| bytes <= mib_left << 20));
        assert_eq!(limits, [4096, 700, 350, 64, 4096]);
    }

    #[test]
    fn the_grace_is_short_where_few_fit_and_none_in_a_long_flood() {
        let at = |milliseconds| Time::ZERO + Duration::from_millis(milliseconds);
        assert_eq!(crowd(64).grace(at(0)), Duration::from_millis(64));
        let mut strangers = crowd(700);
        assert!((0..20).all(|step| strangers.grace(at(step * 500)) == GRACE));
        assert_eq!([10_000, 10_500, 11_500].map(|time| strangers.grace(at(time)).is_zero()), [true, true, false]);
    }
}
