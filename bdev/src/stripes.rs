//! Makes each read and write of a RAM volume atomic against every core, without making any of them wait.
//!
//! Each stripe of the volume has a sequence lock: a version that is odd while somebody holds it. A write tries to lock
//! its stripes, and raises their versions. A read copies first and checks the versions afterwards, so cores that only
//! read share no written cache line. Whoever cannot go on tries again in its next turn, and holds nothing meanwhile.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

/// A chunk then takes five locks at most, and neighbouring small writes seldom meet.
const STRIPE_BYTES: usize = 32 << 10;
/// Stripes that are this far apart share a lock.
const LOCKS: usize = 1024;
const LOCKED: u64 = 1;

pub(crate) struct Stripes([AtomicU64; LOCKS]);

#[inline]
fn stripes_of(bytes: Range<usize>) -> Range<usize> {
    debug_assert!(bytes.len() < (LOCKS - 1) * STRIPE_BYTES, "the range would meet its own lock");
    bytes.start / STRIPE_BYTES..bytes.end.div_ceil(STRIPE_BYTES)
}

impl Stripes {
    pub fn new() -> Self {
        Self([const { AtomicU64::new(0) }; LOCKS])
    }

    #[inline]
    fn version(&self, stripe: usize) -> &AtomicU64 {
        &self.0[stripe % LOCKS]
    }

    /// Runs `change` alone in these bytes, unless another core is there.
    #[inline]
    pub fn try_write(&self, bytes: Range<usize>, change: impl FnOnce()) -> bool {
        let stripes = stripes_of(bytes);
        if !self.try_lock(stripes.clone()) {
            return false;
        }
        change();
        self.unlock(stripes, |version| version + 1);
        true
    }

    /// Says whether `copy` has seen these bytes with no write under way. It may be called twice.
    #[inline(always)]
    pub fn try_read(&self, bytes: Range<usize>, mut copy: impl FnMut()) -> bool {
        let stripes = stripes_of(bytes);
        if let Some(before) = self.sum_of_versions(stripes.clone()) {
            copy();
            fence(Acquire);
            if self.sum_of_versions(stripes.clone()) == Some(before) {
                return true;
            }
        }
        self.try_read_locked(stripes, copy)
    }

    /// Whether nobody holds any of these bytes. A write that starts later sees what this thread has done before.
    pub fn are_free(&self, bytes: Range<usize>) -> bool {
        self.sum_of_versions(stripes_of(bytes)).is_some()
    }

    /// Or a long read might never finish between two short writes.
    #[cold]
    #[inline(never)]
    fn try_read_locked(&self, stripes: Range<usize>, mut copy: impl FnMut()) -> bool {
        let is_locked = self.try_lock(stripes.clone());
        if is_locked {
            copy();
            self.unlock(stripes, |version| version - 1);
        }
        is_locked
    }

    /// `None` if one is locked. Unlocked versions only rise, so the sum changes if any of them does.
    #[inline(always)]
    fn sum_of_versions(&self, stripes: Range<usize>) -> Option<u64> {
        if stripes.start + 1 == stripes.end {
            return Some(self.version(stripes.start).load(SeqCst)).filter(|version| version & LOCKED == 0);
        }
        let mut sum: u64 = 0;
        for stripe in stripes {
            let version = self.version(stripe).load(SeqCst);
            if version & LOCKED != 0 {
                return None;
            }
            sum = sum.wrapping_add(version);
        }
        Some(sum)
    }

    #[inline]
    fn try_lock(&self, stripes: Range<usize>) -> bool {
        for stripe in stripes.clone() {
            if self.version(stripe).fetch_or(LOCKED, SeqCst) & LOCKED != 0 {
                self.unlock(stripes.start..stripe, |version| version - 1);
                return false;
            }
        }
        // A reader that sees any byte of the change also sees the locks.
        fence(Release);
        true
    }

    #[inline]
    fn unlock(&self, stripes: Range<usize>, next: impl Fn(u64) -> u64) {
        for version in stripes.map(|stripe| self.version(stripe)) {
            version.store(next(version.load(Relaxed)), Release);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ACROSS_TWO: Range<usize> = STRIPE_BYTES - 512..STRIPE_BYTES + 512;
    const IN_THE_SECOND: Range<usize> = STRIPE_BYTES..STRIPE_BYTES + 512;

    #[test]
    fn a_write_keeps_out_those_who_touch_its_stripes_and_they_keep_no_lock() {
        let stripes = Stripes::new();
        assert!(stripes.try_write(IN_THE_SECOND, || {
            assert!(!stripes.try_write(ACROSS_TWO, || unreachable!()));
            assert!(!stripes.try_read(ACROSS_TWO, || unreachable!()));
            assert!(stripes.try_write(0..512, || ()));
        }));
        assert!(stripes.try_write(ACROSS_TWO, || ()));
    }

    #[test]
    fn a_read_that_a_write_has_crossed_is_made_again_under_the_locks() {
        let (stripes, mut writes_got_in) = (Stripes::new(), Vec::new());
        assert!(stripes.try_read(ACROSS_TWO, || writes_got_in.push(stripes.try_write(IN_THE_SECOND, || ()))));
        assert_eq!(writes_got_in, [true, false]);
    }
}
