//! One deadline for each of a fixed set of keys.

use crate::Time;

/// A table with a cached minimum. Checking it costs one comparison, and it never allocates.
pub struct Timers {
    deadlines: Vec<Time>,
    /// Nothing is due before this.
    earliest: Time,
    /// Where a scan for due keys goes on, so that a turn may stop half way.
    cursor: usize,
    /// The earliest deadline among the keys that the scan has passed.
    earliest_passed: Time,
    limit: usize,
}

impl Timers {
    pub fn new(keys: usize) -> Self {
        let deadlines = crate::resident(keys);
        Self { deadlines, earliest: Time::NEVER, cursor: 0, earliest_passed: Time::NEVER, limit: keys }
    }

    /// Replaces the deadline of `key`. [`Time::NEVER`] clears it.
    pub fn set(&mut self, key: usize, deadline: Time) {
        assert!(key < self.limit);
        if key >= self.deadlines.len() {
            self.deadlines.resize(key + 1, Time::NEVER);
        }
        self.deadlines[key] = deadline;
        self.earliest = self.earliest.min(deadline);
        self.earliest_passed = self.earliest_passed.min(deadline);
    }

    /// May be early, after a deadline was put off, but is never late.
    pub fn next_deadline(&self) -> Time {
        self.earliest
    }

    /// Clears and returns a key that is due.
    #[inline]
    pub fn pop_due(&mut self, now: Time) -> Option<usize> {
        while self.earliest <= now {
            while let Some(deadline) = self.deadlines.get_mut(self.cursor) {
                self.cursor += 1;
                if *deadline <= now {
                    *deadline = Time::NEVER;
                    return Some(self.cursor - 1);
                }
                self.earliest_passed = self.earliest_passed.min(*deadline);
            }
            self.earliest = self.earliest_passed;
            self.earliest_passed = Time::NEVER;
            self.cursor = 0;
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_key_fires_once_and_only_when_due(steps in prop::collection::vec((0..8usize, 0..20u64, 0..3usize), 1..200)) {
            let (mut timers, mut model, mut now) = (Timers::new(8), [Time::NEVER; 8], Time::ZERO);
            for (key, delay, pops) in steps {
                model[key] = now + Duration::from_millis(delay);
                timers.set(key, model[key]);
                now = now + Duration::from_millis(2);
                for _ in 0..pops {
                    match timers.pop_due(now) {
                        Some(key) => prop_assert!(std::mem::replace(&mut model[key], Time::NEVER) <= now),
                        None => prop_assert!(model.iter().all(|&deadline| deadline > now)),
                    }
                }
                prop_assert!(model.iter().all(|&deadline| deadline >= timers.next_deadline()));
            }
        }
    }
}
