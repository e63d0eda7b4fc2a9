//! Keeps connections that have not logged in to a target from crowding out those that would. The rule:
//!
//! 1. Unauthenticated connections may take half of the slots of a port's cores, and fewer when memory is short. Each
//!    address from which a host is logged in adds 128, or that many for each of its NVMe controllers.
//! 2. When they pass that limit or anything else runs out, an eighth of them are closed, the oldest from the addresses
//!    that have the most beyond what they add, and then no more until those are gone or a second has passed.
//! 3. If one of those addresses has had unauthenticated connections for under half a second, the closing first waits
//!    half a second, but only once a minute.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::net::IpAddr;
use std::time::Duration;

use tiderace_reactor::{Cause, Time};

use super::ids::ConnectionId;
use crate::data::MAX_CONNECTIONS;

/// Leaves the other half to hosts that have logged in.
const LIMIT_PER_CORE: usize = MAX_CONNECTIONS as usize / 2;
/// An NVMe controller's I/O queues. Linux logs the admin queue in, and may open all of these before it logs one in.
const QUEUES_PER_HOST: usize = 128;
/// With less left, the limit is what memory has held so far.
const AMPLE_MEMORY: usize = 128 << 20;
/// However short memory is. So many may be hosts that are logging in at one time.
const LOWEST_LIMIT: usize = 64;
/// For the small allocations whose failure would end the process.
const MEMORY_RESERVE: usize = 16 << 20;
/// Enough for a burst of hosts to log in.
const GRACE: Duration = Duration::from_millis(500);
/// A flood could otherwise put off every closing, by keeping one of its addresses new. It is far longer than a refused
/// host takes to try again.
const GRACE_EVERY: Duration = Duration::from_secs(60);
/// For closed connections to be gone. Without it, one stalled core would keep hosts from the others.
const GONE_WITHIN: Duration = Duration::from_secs(1);

pub(super) const EVICTED: Cause = Cause::Refused(
    "too many connections have not logged in to a target, and this was the oldest; find what floods the port",
);

/// What has run out.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Shortage {
    /// The limit on unauthenticated connections itself.
    Limit,
    Descriptors,
    /// RDMA connections, or memory for their rings.
    Rdma,
    /// On each of these cores.
    Slots(Vec<usize>),
}

/// What the rule knows of a connection.
pub(super) struct Footprint {
    pub address: IpAddr,
    pub core: usize,
    pub is_rdma: bool,
}

impl Footprint {
    fn uses(&self, shortage: &Shortage) -> bool {
        match shortage {
            Shortage::Limit => true,
            Shortage::Descriptors => !self.is_rdma,
            Shortage::Rdma => self.is_rdma,
            Shortage::Slots(cores) => cores.contains(&self.core),
        }
    }
}

/// The connections of one peer address.
struct Address {
    unauthenticated: usize,
    /// When there was last none of those.
    since: Time,
    logged_in: usize,
    admin_queues: usize,
}

impl Address {
    /// What it adds to the limit. Only its own connections count, so no other address gains by it.
    fn allowance(&self) -> usize {
        if self.logged_in > 0 { self.unauthenticated.min(QUEUES_PER_HOST * self.admin_queues.max(1)) } else { 0 }
    }
}

/// While this lasts, no more connections are closed for its shortage, or one burst of arrivals would close them all.
struct Eviction {
    /// Closed, and not yet gone. Empty if it only waits for the grace to end.
    closing: BTreeSet<ConnectionId>,
    until: Time,
}

#[derive(Default)]
pub(super) struct Unauthenticated {
    connections: BTreeMap<ConnectionId, Footprint>,
    /// Each with whether it is an admin queue.
    logged_in: BTreeMap<ConnectionId, (IpAddr, bool)>,
    addresses: BTreeMap<IpAddr, Address>,
    /// The sum over the addresses.
    allowance: usize,
    /// How many there were when memory was last ample. The allocator keeps what they free, so no trial sees it return.
    affordable: usize,
    /// As the last arrival found it.
    current_limit: usize,
    evictions: BTreeMap<Shortage, Eviction>,
    last_grace_began: Option<Time>,
}

impl Unauthenticated {
    /// Call before a connection is given one of so many cores. It is refused only if memory has all but run out.
    pub fn note_arrival(&mut self, cores: usize) -> Result<(), Cause> {
        let limit = self.limit(cores, could_allocate);
        // One arrival closes an eighth at most, however low its port's limit is.
        self.current_limit = limit.max(self.count());
        if limit > LOWEST_LIMIT || could_allocate(MEMORY_RESERVE) { Ok(()) } else { Err(Cause::OUT_OF_MEMORY) }
    }

    /// `has_memory` says whether so many bytes are left.
    fn limit(&mut self, cores: usize, has_memory: impl Fn(usize) -> bool) -> usize {
        let limit = LIMIT_PER_CORE * cores + self.allowance;
        if has_memory(AMPLE_MEMORY) {
            self.affordable = self.count();
            return limit;
        }
        // As hosts take what is left, unauthenticated connections give up theirs.
        let affordable = if has_memory(AMPLE_MEMORY / 2) {
            self.affordable
        } else if has_memory(AMPLE_MEMORY / 4) {
            self.affordable / 2
        } else {
            0
        };
        affordable.min(limit).max(LOWEST_LIMIT)
    }

    /// With those that the limit has closed and that still hold their memory.
    fn count(&self) -> usize {
        self.connections.len() + self.evictions.get(&Shortage::Limit).map_or(0, |eviction| eviction.closing.len())
    }

    pub fn is_over_limit(&mut self, now: Time) -> bool {
        self.end_evictions(now);
        self.count() > self.current_limit
    }

    pub fn insert(&mut self, id: ConnectionId, footprint: Footprint, now: Time) {
        let unknown = Address { unauthenticated: 0, since: now, logged_in: 0, admin_queues: 0 };
        let address = self.addresses.entry(footprint.address).or_insert(unknown);
        if address.unauthenticated == 0 {
            address.since = now;
        }
        self.update_address(footprint.address, |address| address.unauthenticated += 1);
        self.connections.insert(id, footprint);
    }

    pub fn log_in(&mut self, id: ConnectionId, is_admin_queue: bool) {
        let Some(footprint) = self.connections.remove(&id) else { return };
        self.logged_in.insert(id, (footprint.address, is_admin_queue));
        self.update_address(footprint.address, |address| {
            address.unauthenticated -= 1;
            address.logged_in += 1;
            address.admin_queues += usize::from(is_admin_queue);
        });
    }

    /// A connection has begun to close, whether or not it had logged in.
    pub fn remove(&mut self, id: ConnectionId) {
        if let Some(footprint) = self.connections.remove(&id) {
            self.update_address(footprint.address, |address| address.unauthenticated -= 1);
        } else if let Some((address, is_admin_queue)) = self.logged_in.remove(&id) {
            self.update_address(address, |address| {
                address.logged_in -= 1;
                address.admin_queues -= usize::from(is_admin_queue);
            });
        }
    }

    /// A connection has given back all that it held.
    pub fn forget(&mut self, id: ConnectionId) {
        self.remove(id);
        self.evictions.retain(|_, eviction| {
            let was_the_last = eviction.closing.remove(&id) && eviction.closing.is_empty();
            !was_the_last
        });
    }

    fn update_address(&mut self, key: IpAddr, update: impl FnOnce(&mut Address)) {
        let address = self.addresses.get_mut(&key).expect("an address is kept while it has a connection");
        self.allowance -= address.allowance();
        update(address);
        self.allowance += address.allowance();
        if address.unauthenticated == 0 && address.logged_in == 0 {
            self.addresses.remove(&key);
        }
    }

    fn end_evictions(&mut self, now: Time) {
        self.evictions.retain(|_, eviction| now < eviction.until);
    }

    /// The connections to close now, with [`EVICTED`]. Their room comes free only later.
    pub fn evict(&mut self, shortage: Shortage, now: Time) -> Vec<ConnectionId> {
        self.end_evictions(now);
        if self.evictions.contains_key(&shortage) {
            return Vec::new();
        }
        let chosen = self.choose(&shortage);
        if chosen.is_empty() {
            return chosen;
        }
        let has_new_address = chosen.iter().any(|id| now < self.addresses[&self.connections[id].address].since + GRACE);
        if has_new_address && let Some(until) = self.grace_until(now) {
            self.evictions.insert(shortage, Eviction { closing: BTreeSet::new(), until });
            return Vec::new();
        }
        for &id in &chosen {
            self.remove(id);
        }
        let closing = chosen.iter().copied().collect();
        self.evictions.insert(shortage, Eviction { closing, until: now + GONE_WITHIN });
        chosen
    }

    /// The end of the grace that is under way or begins now. `None` if the last one is too recent for another.
    fn grace_until(&mut self, now: Time) -> Option<Time> {
        if self.last_grace_began.is_none_or(|began| now >= began + GRACE_EVERY) {
            self.last_grace_began = Some(now);
        }
        self.last_grace_began.map(|began| began + GRACE).filter(|&until| now < until)
    }

    /// An eighth, so that one search serves many arrivals.
    ///
    /// Each is the oldest from the address that then has the most beyond what it adds to the limit, so that a flood closes only its own.
    fn choose(&self, shortage: &Shortage) -> Vec<ConnectionId> {
        let mut counts = BTreeMap::<IpAddr, usize>::new();
        let mut ranked = BinaryHeap::new();
        // Newest first, so that a connection's rank is how many its address has when it is the oldest there.
        for (&id, footprint) in self.connections.iter().rev().filter(|(_, footprint)| footprint.uses(shortage)) {
            let rank = counts.entry(footprint.address).or_default();
            *rank += 1;
            ranked.push((rank.saturating_sub(self.addresses[&footprint.address].allowance()), Reverse(id)));
        }
        let eighth = ranked.len().div_ceil(8);
        let mut chosen = Vec::with_capacity(eighth);
        while chosen.len() < eighth
            && let Some((_, Reverse(id))) = ranked.pop()
        {
            chosen.push(id);
        }
        chosen
    }
}

fn could_allocate(bytes: usize) -> bool {
    let mut trial = Vec::<u8>::new();
    let is_granted = trial.try_reserve_exact(bytes).is_ok();
    std::hint::black_box(trial);
    is_granted
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    fn at(milliseconds: u64) -> Time {
        Time::ZERO + Duration::from_millis(milliseconds)
    }

    /// From the address with this last byte, to a port with one core.
    fn connect(all: &mut Unauthenticated, ids: Range<ConnectionId>, host: u8, now: Time) {
        for id in ids {
            all.note_arrival(1).unwrap();
            all.insert(id, Footprint { address: [192, 0, 2, host].into(), core: 0, is_rdma: false }, now);
        }
    }

    #[test]
    fn the_limit_stays_at_what_memory_has_held_until_hosts_need_that_too() {
        let mut all = Unauthenticated::default();
        connect(&mut all, 0..700, 1, at(0));
        let limits = [200, 100, 50, 20, 200].map(|mib_left| all.limit(2, |bytes| bytes <= mib_left << 20));
        assert_eq!(limits, [4096, 700, 350, 64, 4096]);
    }

    #[test]
    fn hosts_that_open_all_their_queues_at_once_are_no_flood_and_leave_no_room_for_one() {
        let mut all = Unauthenticated::default();
        // Five hosts have twenty controllers each.
        for (controller, host) in (0..100).zip((0..5).cycle()) {
            let admin_queue = controller * 1000;
            connect(&mut all, admin_queue..admin_queue + 1, host, at(0));
            all.log_in(admin_queue, true);
            connect(&mut all, admin_queue + 1..admin_queue + 129, host, at(0));
            assert!(!all.is_over_limit(at(0)));
        }
        connect(&mut all, 100_000..102_048, 200, at(0));
        assert!(!all.is_over_limit(at(0)));
        connect(&mut all, 102_048..102_049, 200, at(0));
        assert!(all.is_over_limit(at(0)));
        assert!(all.evict(Shortage::Limit, at(500)).iter().all(|&id| id >= 100_000));
    }

    #[test]
    fn the_oldest_of_the_busiest_address_go_first_and_the_next_when_they_are_gone_or_overdue() {
        let mut all = Unauthenticated::default();
        connect(&mut all, 0..2, 1, at(0));
        connect(&mut all, 2..16, 2, at(0));
        assert_eq!(all.evict(Shortage::Descriptors, at(500)), [2, 3]);
        all.forget(2);
        assert!(all.evict(Shortage::Descriptors, at(501)).is_empty());
        all.forget(3);
        assert_eq!(all.evict(Shortage::Descriptors, at(502)), [4, 5]);
        assert!(all.evict(Shortage::Descriptors, at(1501)).is_empty());
        assert_eq!(all.evict(Shortage::Descriptors, at(1502)), [6, 7]);
    }

    #[test]
    fn a_flood_cannot_put_off_the_closing_by_keeping_its_busiest_address_new() {
        let mut all = Unauthenticated::default();
        for host in 0..6 {
            connect(&mut all, host.into()..u64::from(host) + 1, host, at(0));
        }
        let mut redial = |now: Time| {
            all.forget(100);
            all.forget(101);
            connect(&mut all, 100..102, 100, now);
            all.evict(Shortage::Limit, now)
        };
        // Each grace lasts half a second, and the next is due a minute after the start of the last.
        let closed = [1000, 1400, 1500, 11_000, 60_999, 61_000, 61_500].map(|now| redial(at(now)).len());
        assert_eq!(closed, [0, 0, 1, 1, 1, 0, 1]);
    }
}
