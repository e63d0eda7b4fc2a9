//! The loop that drives a core.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use schemars::JsonSchema;
use serde::Serialize;

use crate::{Clock, Time};

/// How long an adaptive core spins after its last work. Longer than a host's turn-around at depth 1, so that such a
/// host never pays for a wake-up, and short enough that an idle host's pings cost next to nothing.
const SPIN: Duration = Duration::from_micros(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Polling {
    /// Spin while there is work and shortly after, then sleep. Gives way to other threads meanwhile.
    Adaptive,
    Always,
}

#[derive(Clone, Copy, Debug, Default, Serialize, JsonSchema)]
pub struct LoopStats {
    pub turns: u64,
    /// Time in turns that did some work.
    pub busy_ns: u64,
    pub sleeps: u64,
    /// By the wall clock, so it includes any time that the thread was kept off its CPU.
    pub longest_turn_us: u64,
}

/// A core, as its loop sees it. A test calls [`Self::turn`] itself instead.
pub trait Turn {
    /// Runs each poller once, for a bounded time, and says whether any found work.
    fn turn(&mut self, now: Time) -> bool;
    /// Arms every source of work, and sleeps unless one of them has some already.
    fn sleep(&mut self, now: Time);
    fn loop_stats(&mut self) -> &mut LoopStats;
}

/// Runs a core until `must_end` is set. Whoever sets it must also wake the core.
pub fn run(core: &mut impl Turn, clock: &impl Clock, polling: Polling, must_end: &AtomicBool) {
    let mut pace = Pace { polling, now: clock.now(), spin_until: Time::ZERO };
    while !must_end.load(Ordering::Relaxed) {
        pace.step(core, clock);
    }
}

struct Pace {
    polling: Polling,
    now: Time,
    spin_until: Time,
}

impl Pace {
    #[inline]
    fn step(&mut self, core: &mut impl Turn, clock: &impl Clock) {
        let busy = core.turn(self.now);
        let began = self.now;
        self.now = clock.now();
        let nanos = self.now.nanos_since(began);
        let stats = core.loop_stats();
        stats.turns += 1;
        stats.longest_turn_us = stats.longest_turn_us.max(nanos / 1000);
        if busy {
            stats.busy_ns += nanos;
            self.spin_until = self.now + SPIN;
        } else if self.polling == Polling::Adaptive && self.now >= self.spin_until {
            stats.sleeps += 1;
            core.sleep(self.now);
            self.now = clock.now();
        } else if self.polling == Polling::Adaptive {
            // Whatever else waits for this CPU may be what brings the next work: a software card, or a disk's worker.
            std::thread::yield_now();
        } else {
            std::hint::spin_loop();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    struct Ticking(Cell<Time>);

    impl Clock for Ticking {
        fn now(&self) -> Time {
            self.0.replace(self.0.get() + Duration::from_micros(100))
        }
    }

    /// Busy in its first turn only.
    #[derive(Default)]
    struct OneJob {
        stats: LoopStats,
        first_sleep: Option<u64>,
    }

    impl Turn for OneJob {
        fn turn(&mut self, _: Time) -> bool {
            self.stats.turns == 0
        }
        fn sleep(&mut self, _: Time) {
            self.first_sleep.get_or_insert(self.stats.turns);
        }
        fn loop_stats(&mut self) -> &mut LoopStats {
            &mut self.stats
        }
    }

    #[test]
    fn only_an_adaptive_core_sleeps_and_only_after_its_spin() {
        for (polling, first_sleep) in [(Polling::Adaptive, Some(6)), (Polling::Always, None)] {
            let mut core = OneJob::default();
            let clock = Ticking(Cell::default());
            let mut pace = Pace { polling, now: clock.now(), spin_until: Time::ZERO };
            (0..20).for_each(|_| pace.step(&mut core, &clock));
            assert_eq!(core.first_sleep, first_sleep);
            assert_eq!((core.stats.busy_ns, core.stats.longest_turn_us), (100_000, 100));
        }
    }
}
