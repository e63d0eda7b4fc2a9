//! Time as a plain number, so that state machines can be handed any clock's reading.

use std::ops::{Add, Sub};
use std::time::{Duration, Instant};

/// Nanoseconds since a clock's start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(u64);

impl Time {
    pub const ZERO: Self = Self(0);
    pub const NEVER: Self = Self(u64::MAX);

    pub fn from_nanos(nanos: u64) -> Self {
        Self(nanos)
    }

    pub fn as_nanos(self) -> u64 {
        self.0
    }

    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.nanos_since(earlier))
    }

    #[inline]
    pub fn nanos_since(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }

    /// Moves the start of a wait for a peer past a time in which we did not run ourselves.
    pub fn excuse(&mut self, stall: Duration, now: Self) {
        *self = (*self + stall).min(now);
    }

    /// The next multiple of `period`. Timers rounded this way fire together, and cost one wake-up.
    pub fn next_multiple(self, period: Duration) -> Self {
        let period = nanos(period).max(1);
        Self((self.0 / period).saturating_add(1).saturating_mul(period))
    }
}

impl Sub<Duration> for Time {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(nanos(duration)))
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    #[inline]
    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(nanos(duration)))
    }
}

#[inline]
fn nanos(duration: Duration) -> u64 {
    u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX)
}

/// How long a connection waits for its host.
#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    pub login: Duration,
    /// For the host's machine: its TCP stack, or its card. It is asked for a sign of life after half of this.
    pub silence: Duration,
    /// For the software on a machine that still answers. Never shorter than `silence`.
    pub quiet: Duration,
}

pub trait Clock {
    fn now(&self) -> Time;
}

/// The system's monotonic clock. Copies share their start, so their readings compare.
#[derive(Clone, Copy)]
pub struct MonotonicClock(Instant);

impl MonotonicClock {
    pub fn start() -> Self {
        Self(Instant::now())
    }

    /// What `CLOCK_MONOTONIC` read at its start.
    pub fn start_ns(&self) -> u64 {
        system_ns().saturating_sub(self.now().0)
    }

    /// Goes on with the clock of another process, so that times which that has noted stay true.
    pub fn started_at(start_ns: u64) -> Self {
        let age = Duration::from_nanos(system_ns().saturating_sub(start_ns));
        Self(Instant::now() - age)
    }
}

impl Clock for MonotonicClock {
    #[inline]
    fn now(&self) -> Time {
        Time(nanos(self.0.elapsed()))
    }
}

fn system_ns() -> u64 {
    nanos(rustix::time::clock_gettime(rustix::time::ClockId::Monotonic).try_into().unwrap_or_default())
}
