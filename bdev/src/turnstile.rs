//! Makes a read, comparison and write of a RAM volume atomic against every core, without making any of them wait.
//!
//! A core raises its flag, and then writes unless someone holds the turnstile. The holder goes ahead once it has seen
//! all flags down. Whoever cannot go on tries again in its next turn.

use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crossbeam_utils::CachePadded;

const NOBODY: usize = usize::MAX;

pub(crate) struct Turnstile {
    holder: CachePadded<AtomicUsize>,
    writing: Box<[CachePadded<AtomicBool>]>,
}

impl Turnstile {
    pub fn new(cores: usize) -> Self {
        Self { holder: AtomicUsize::new(NOBODY).into(), writing: (0..cores).map(|_| CachePadded::default()).collect() }
    }

    /// Runs a plain write, unless an atomic one is under way.
    #[inline]
    pub fn alongside(&self, core: usize, write: impl FnOnce()) -> bool {
        // Or a core that kept trying would keep its flag up.
        if self.holder.load(Relaxed) != NOBODY {
            return false;
        }
        let flag = &self.writing[core];
        flag.store(true, SeqCst);
        let is_free = self.holder.load(SeqCst) == NOBODY;
        if is_free {
            write();
        }
        flag.store(false, Release);
        is_free
    }

    /// After `false` the core may hold the turnstile, and must try again or [`Self::let_go`].
    pub fn alone(&self, core: usize, work: impl FnOnce()) -> bool {
        let holds = self.holder.compare_exchange(NOBODY, core, SeqCst, SeqCst).err().is_none_or(|other| other == core);
        let is_alone = holds && !self.writing.iter().any(|flag| flag.load(SeqCst));
        if is_alone {
            work();
            self.holder.store(NOBODY, Release);
        }
        is_alone
    }

    pub fn let_go(&self, core: usize) {
        _ = self.holder.compare_exchange(core, NOBODY, Release, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU64;

    use super::*;

    #[test]
    fn a_write_under_way_keeps_an_atomic_one_out_and_then_the_other_way_round() {
        let turnstile = Turnstile::new(3);
        assert!(turnstile.alongside(0, || assert!(!turnstile.alone(1, || unreachable!()))));
        assert!(!turnstile.alongside(2, || unreachable!()) && !turnstile.alone(2, || unreachable!()));
        turnstile.let_go(2);
        assert!(turnstile.alone(1, || assert!(!turnstile.alongside(0, || unreachable!()))));
        assert!(turnstile.alongside(2, || ()));
    }

    #[test]
    fn racing_plain_writes_are_never_lost_under_an_atomic_one() {
        let (turnstile, counter) = (&Turnstile::new(4), &AtomicU64::new(0));
        let attempt = move |core| match core {
            0 | 1 => turnstile.alongside(core, || _ = counter.fetch_add(1, Relaxed)),
            _ => turnstile.alone(core, || counter.store(std::hint::black_box(counter.load(Relaxed)) + 1, Relaxed)),
        };
        std::thread::scope(|scope| {
            for core in 0..4 {
                scope.spawn(move || {
                    for _ in 0..100_000 {
                        while !attempt(core) {
                            std::thread::yield_now();
                        }
                    }
                });
            }
        });
        assert_eq!(counter.load(Relaxed), 400_000);
    }
}
