//! A core's I/O buffers: one region, cut into two sizes.

#![allow(unsafe_code)]

use std::mem::ManuallyDrop;

use schemars::JsonSchema;
use serde::Serialize;

use crate::shares::{Charge, Shares, column_of};
use crate::{Accounts, Pages, Payer, Region, RegionId, Span, narrow, resident, wide};

/// The large buffer, and so the piece in which long transfers move.
pub const CHUNK_BYTES: u32 = 128 << 10;
const SMALL_BYTES: u32 = 8 << 10;
/// Indices of a pool's classes.
const SMALL: usize = 0;
const LARGE: usize = 1;
/// A send queue of reads.
const MOST_ASIDE: usize = 64;

/// A request for a buffer.
#[derive(Clone, Copy, Debug)]
pub struct Want {
    /// At most [`CHUNK_BYTES`].
    pub bytes: u32,
    pub payer: Payer,
    /// The data is already arriving, and holds up its connection until it has a buffer. Data that others have asked
    /// for may be behind it, so it has a reserve of its own, which those others cannot use up.
    pub arriving: bool,
}

/// The sole right to one buffer. Whoever starts I/O on it gives it up until that I/O has ended.
#[must_use = "a buffer that is not given back is lost to its pool"]
#[derive(Debug)]
pub struct Buffer {
    span: Span,
    index: u32,
}

impl Buffer {
    /// Unique among its pool's buffers, and below their count.
    #[inline]
    pub fn index(&self) -> u32 {
        self.index
    }

    #[inline]
    pub fn span(&self) -> Span {
        self.span
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the pool makes one `Buffer` for each range, and leaks its region if it dies before them.
        unsafe { std::slice::from_raw_parts(self.span.as_ptr(), self.span.len()) }
    }

    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`, and `&mut self` makes this the only slice.
        unsafe { std::slice::from_raw_parts_mut(self.span.as_ptr(), self.span.len()) }
    }
}

/// The right to so many large buffers. They count as taken, but stay in the pool until they are needed, so that each is
/// then the one that is still in the cache.
#[derive(Default)]
pub struct Claims {
    charge: Charge,
    count: u32,
}

impl Claims {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }
}

#[derive(Clone, Copy, Debug, Serialize, JsonSchema)]
pub struct PoolStats {
    pub bytes: usize,
    pub pages: Pages,
    pub buffers: u32,
    pub in_use: u32,
}

struct Class {
    /// A stack, so that the buffer used next is the one still in the cache.
    free: Vec<u32>,
    /// So many of those are spoken for by [`Claims`].
    claimed: u32,
    first_index: u32,
    first_offset: usize,
    count: u32,
    bytes: u32,
}

impl Class {
    fn new(first_index: u32, first_offset: usize, count: u32, bytes: u32) -> Self {
        let free = (first_index..first_index + count).rev().collect();
        Self { free, claimed: 0, first_index, first_offset, count, bytes }
    }

    #[inline]
    fn available(&self) -> u32 {
        narrow(self.free.len()) - self.claimed
    }
}

pub struct Pool {
    region: ManuallyDrop<Region>,
    /// Small, then large.
    classes: [Class; 2],
    charges: Vec<Charge>,
    shares: Shares,
    /// Small buffers that have been [set aside](Self::set_aside), and still count against their payers.
    aside: Vec<Buffer>,
    refilled: bool,
}

impl Pool {
    pub const MIN_BYTES: usize = 1 << 20;

    /// Gives three quarters of `region` to large buffers and the rest to small ones.
    pub fn new(region: Region, accounts: Accounts) -> Self {
        let len = region.whole().len();
        assert!(len >= Self::MIN_BYTES);
        let large = narrow(len / 4 * 3 / wide(CHUNK_BYTES));
        let large_bytes = wide(large) * wide(CHUNK_BYTES);
        let small = narrow((len - large_bytes) / wide(SMALL_BYTES));
        Self {
            region: ManuallyDrop::new(region),
            classes: [Class::new(large, large_bytes, small, SMALL_BYTES), Class::new(0, 0, large, CHUNK_BYTES)],
            charges: vec![Charge::default(); wide(small + large)],
            shares: Shares::new(accounts),
            aside: resident(MOST_ASIDE),
            refilled: false,
        }
    }

    /// All of the pool's memory, for registering it.
    pub fn span(&self) -> Span {
        self.region.whole()
    }

    /// Which of the sizes of buffer a request for so many bytes gets.
    #[inline]
    pub fn size_for(bytes: u32) -> usize {
        if bytes > SMALL_BYTES { LARGE } else { SMALL }
    }

    /// The buffer holds whatever its last user left in it.
    #[inline(always)]
    pub fn take(&mut self, want: Want) -> Option<Buffer> {
        let column = column_of(Self::size_for(want.bytes), want.arriving);
        match self.aside.last() {
            Some(buffer) if self.charges[wide(buffer.index)].is_for(want.payer, column) => self.aside.pop(),
            _ => self.take_free(want),
        }
    }

    #[inline]
    fn take_free(&mut self, want: Want) -> Option<Buffer> {
        assert!(want.bytes <= CHUNK_BYTES);
        let size = Self::size_for(want.bytes);
        let charge = self.charge(size, want.payer, want.arriving)?;
        self.pop(size, charge)
    }

    #[inline]
    fn charge(&mut self, size: usize, payer: Payer, arriving: bool) -> Option<Charge> {
        self.put_away();
        let class = &self.classes[size];
        let reserve = if arriving { 0 } else { class.count.div_ceil(8) };
        if class.available() <= reserve {
            return None;
        }
        self.shares.charge(payer, column_of(size, arriving), class.available(), class.count)
    }

    #[inline]
    fn pop(&mut self, size: usize, charge: Charge) -> Option<Buffer> {
        let class = &mut self.classes[size];
        let index = class.free.pop()?;
        self.charges[wide(index)] = charge;
        let offset = class.first_offset + wide(index - class.first_index) * wide(class.bytes);
        Some(Buffer { span: self.region.span(offset, wide(class.bytes)), index })
    }

    /// Adds a claim, if `payer` could take a large buffer now. All of `claims` must have the same payer.
    pub fn claim(&mut self, claims: &mut Claims, payer: Payer) -> bool {
        let Some(charge) = self.charge(LARGE, payer, false) else { return false };
        self.classes[LARGE].claimed += 1;
        *claims = Claims { charge, count: claims.count + 1 };
        true
    }

    /// `None` only if no claim is left.
    #[inline]
    pub fn redeem(&mut self, claims: &mut Claims) -> Option<Buffer> {
        claims.count = claims.count.checked_sub(1)?;
        self.classes[LARGE].claimed -= 1;
        self.pop(LARGE, claims.charge)
    }

    #[inline]
    pub fn release(&mut self, claims: &mut Claims) {
        while let Some(buffer) = self.redeem(claims) {
            self.give(buffer);
        }
    }

    /// Only its fields are passed on, so that callers can keep a buffer in registers.
    #[inline(always)]
    pub fn give(&mut self, buffer: Buffer) {
        self.free(buffer.span.region(), buffer.span.len(), buffer.index);
    }

    #[inline]
    fn free(&mut self, region: RegionId, bytes: usize, index: u32) {
        assert_eq!(region, self.span().region(), "a buffer returns to the pool that it came from");
        self.shares.refund(self.charges[wide(index)]);
        let size = if bytes > wide(SMALL_BYTES) { LARGE } else { SMALL };
        self.classes[size].free.push(index);
        self.refilled = true;
    }

    /// Like [`Self::give`], but the same payer may take it again without any accounting, since its share stays as it is.
    /// Call [`Self::put_away`] before another connection is served.
    #[inline(always)]
    pub fn set_aside(&mut self, buffer: Buffer) {
        let is_ours = buffer.span.region() == self.span().region();
        if is_ours && buffer.span.len() == wide(SMALL_BYTES) && self.aside.len() < self.aside.capacity() {
            self.aside.push(buffer);
            self.refilled = true;
        } else {
            self.give(buffer);
        }
    }

    /// Gives back what was set aside and not taken again.
    #[inline]
    pub fn put_away(&mut self) {
        while let Some(buffer) = self.aside.pop() {
            self.give(buffer);
        }
    }

    /// Whether a buffer has come back since [`Self::clear_refilled`].
    #[inline]
    pub fn refilled(&self) -> bool {
        self.refilled
    }

    pub fn clear_refilled(&mut self) {
        self.refilled = false;
    }

    /// How many connections it tells apart.
    pub fn connections(&self) -> usize {
        self.shares.connections()
    }

    pub fn is_held_by(&self, connection: u16) -> bool {
        self.shares.holds_any(connection)
    }

    /// Starts a connection slot's account afresh, whatever its last connection left in a disk.
    pub fn forget_connection(&mut self, connection: u16) {
        self.shares.forget_connection(connection);
    }

    /// From now on, the two connections have one share between them.
    pub fn share_account(&mut self, connection: u16, with: u16) {
        self.shares.share_account(connection, with);
    }

    pub fn stats(&self) -> PoolStats {
        let buffers = narrow(self.charges.len());
        let available: u32 = self.classes.iter().map(Class::available).sum();
        PoolStats { bytes: self.span().len(), pages: self.region.pages(), buffers, in_use: buffers - available }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if self.stats().in_use == 0 {
            // SAFETY: this is the field's only drop, and no `Buffer` is left to point into it.
            unsafe { ManuallyDrop::drop(&mut self.region) }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pool(bytes: usize) -> Pool {
        Pool::new(Region::on_demand(bytes).unwrap(), Accounts { connections: 64, volumes: 64, targets: 64 })
    }

    fn want(connection: u16, volume: u16, target: u16) -> Want {
        Want { bytes: CHUNK_BYTES, payer: Payer { connection, target, volume: Some(volume) }, arriving: false }
    }

    fn hoard(pool: &mut Pool, want: Want) -> Vec<Buffer> {
        std::iter::from_fn(|| pool.take(want)).collect()
    }

    #[test]
    fn a_buffer_that_is_set_aside_goes_only_to_its_own_payer_and_counts_until_it_is_put_away() {
        let mut pool = pool(Pool::MIN_BYTES);
        let small = |connection| Want { bytes: 512, ..want(connection, 0, 0) };
        let buffer = pool.take(small(1)).unwrap();
        pool.set_aside(buffer);
        let buffer = pool.take(small(1)).unwrap();
        assert!(pool.is_held_by(1) && pool.stats().in_use == 1);
        pool.set_aside(buffer);
        let buffer = pool.take(small(2)).unwrap();
        assert!(!pool.is_held_by(1) && pool.is_held_by(2) && pool.stats().in_use == 1);
        pool.set_aside(buffer);
        let large = pool.take(want(2, 0, 0)).unwrap();
        assert_eq!(large.bytes().len(), wide(CHUNK_BYTES));
        pool.set_aside(large);
        pool.put_away();
        assert!(!pool.is_held_by(2) && pool.stats().in_use == 0);
    }

    #[test]
    fn buffers_do_not_overlap_and_all_come_back() {
        let mut pool = pool(Pool::MIN_BYTES);
        let mut all = Vec::new();
        for owner in 0..64 {
            for bytes in [1, CHUNK_BYTES] {
                all.extend(hoard(&mut pool, Want { bytes, arriving: true, ..want(owner, owner, owner) }));
            }
        }
        all.sort_by_key(|buffer| buffer.span().address());
        assert_eq!(all.iter().map(|buffer| buffer.bytes().len()).sum::<usize>(), Pool::MIN_BYTES);
        assert!(all.windows(2).all(|pair| pair[0].bytes().as_ptr_range().end == pair[1].bytes().as_ptr()));
        all.into_iter().for_each(|buffer| pool.give(buffer));
        assert_eq!(pool.stats().in_use, 0);
    }

    #[test]
    fn claims_count_as_taken_and_give_the_buffer_that_came_back_last() {
        let mut pool = pool(32 << 20);
        let first = pool.take(want(0, 0, 0)).unwrap();
        let mut claims = Claims::default();
        while pool.claim(&mut claims, want(0, 0, 0).payer) {}
        assert_eq!(pool.stats().in_use, 96);
        assert!(pool.take(want(0, 0, 0)).is_none());
        let index = first.index();
        pool.give(first);
        let second = pool.redeem(&mut claims).unwrap();
        assert_eq!(second.index(), index);
        pool.give(second);
        pool.release(&mut claims);
        assert!(pool.redeem(&mut claims).is_none() && !pool.is_held_by(0));
        assert_eq!(pool.stats().in_use, 0);
    }

    #[test]
    fn a_stuck_volume_leaves_buffers_for_its_hosts_other_volumes() {
        let mut pool = pool(32 << 20);
        assert_eq!(hoard(&mut pool, want(0, 0, 0)).len(), 96);
        let of_further_hosts: usize = (1..64).map(|host| hoard(&mut pool, want(host, 0, 0)).len()).sum();
        assert_eq!(of_further_hosts, 24);
        assert!(hoard(&mut pool, want(0, 1, 0)).len() >= 12);
    }

    #[test]
    fn a_dozen_stuck_volumes_leave_a_buffer_for_a_healthy_one() {
        let owners: [fn(u16) -> Want; 3] = [|n| want(0, n, 0), |n| want(n, n, 0), |n| want(n, n, n)];
        for owner in owners {
            let mut pool = pool(32 << 20);
            let _stuck: Vec<_> = (0..12).map(|n| hoard(&mut pool, owner(n))).collect();
            assert!(pool.take(owner(12)).is_some());
        }
    }

    #[test]
    fn no_connection_volume_or_target_takes_the_whole_pool() {
        let greedy: [fn(u16) -> Want; 3] = [|n| want(0, n, n), |n| want(n, 0, n), |n| want(n, n, 0)];
        for owner in greedy {
            let mut pool = pool(32 << 20);
            let held: usize = (0..63).map(|n| hoard(&mut pool, owner(n)).len()).sum();
            assert!(held <= 156, "{held}");
            assert!(pool.take(want(63, 63, 63)).is_some());
        }
    }

    #[test]
    fn replies_that_are_never_taken_leave_buffers_for_volumes_and_other_targets() {
        let mut pool = pool(32 << 20);
        let reply = |connection, target| Want { payer: Payer { connection, target, volume: None }, ..want(0, 0, 0) };
        let untaken: Vec<_> = (0..63).flat_map(|host| hoard(&mut pool, reply(host, 0))).collect();
        assert_eq!(untaken.len(), 120);
        assert_eq!(hoard(&mut pool, want(63, 0, 1)).len(), 24);
        assert!(pool.take(reply(63, 1)).is_some());
        untaken.into_iter().for_each(|buffer| pool.give(buffer));
        assert!(pool.take(reply(0, 0)).is_some());
    }

    #[test]
    fn arriving_data_finds_a_buffer_when_commands_have_taken_all_that_they_may() {
        let mut pool = pool(Pool::MIN_BYTES);
        let held: usize = (0..64).map(|owner| hoard(&mut pool, want(owner, owner, owner)).len()).sum();
        assert_eq!(held, 5);
        assert!(pool.take(Want { arriving: true, ..want(0, 0, 0) }).is_some());
    }

    #[test]
    fn a_new_connection_does_not_inherit_the_debts_of_its_slot() {
        let mut pool = pool(32 << 20);
        let stuck = hoard(&mut pool, want(0, 0, 0));
        pool.forget_connection(0);
        assert_eq!(hoard(&mut pool, want(0, 1, 1)).len(), 48);
        stuck.into_iter().for_each(|buffer| pool.give(buffer));
        assert_eq!(pool.stats().in_use, 48);
    }
}
