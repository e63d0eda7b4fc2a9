//! Limits on the commands and bytes a second of a volume or a target, which hold across all cores.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tiderace_reactor::Time;

use crate::wait_queues::WaitQueues;
use crate::{CommandHandle, Event, Rates, VolumeCounters};

/// How far a limit may be overdrawn. It covers a core's being late.
const BURST_NANOS: u64 = 20_000_000;
/// Bounds how often a core looks at the commands that wait.
const LEAST_WAIT: Duration = Duration::from_micros(200);
/// Commands that are let go in one turn.
pub(crate) const BATCH: usize = 64;

/// The limit that a command waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BindingLimit {
    /// The config's name for it.
    pub key: &'static str,
    /// The index of the target that has it. `None` is the command's volume.
    pub target: Option<u16>,
}

#[derive(Debug)]
pub struct Limiter {
    rates: Rates,
    /// For each of the two rates, when all that has been let through is paid for.
    paid_at: [AtomicU64; 2],
}

impl Limiter {
    /// `None` if no rate is set.
    pub fn new(rates: Rates) -> Option<Arc<Self>> {
        (rates != Rates::default()).then(|| Arc::new(Self { rates, paid_at: Default::default() }))
    }

    fn opens_at(&self) -> Time {
        let paid_at = self.paid_at[0].load(Relaxed).max(self.paid_at[1].load(Relaxed));
        Time::ZERO + Duration::from_nanos(paid_at.saturating_sub(BURST_NANOS))
    }

    /// The key of the rate that is used up, if one is. A core that lets commands go keeps it within half a burst of that.
    fn used_up(&self, now: Time) -> Option<&'static str> {
        let [commands, bytes] = [0, 1].map(|rate| self.paid_at[rate].load(Relaxed));
        let is_used_up = commands.max(bytes) > now.nanos_since(Time::ZERO) + BURST_NANOS / 2;
        is_used_up.then_some(if commands >= bytes { "max_iops" } else { "max_bandwidth" })
    }

    /// For each rate that is set: when it is paid for, and the nanoseconds that these commands and bytes add to that.
    fn costs(&self, commands: u64, bytes: u64) -> impl Iterator<Item = (&AtomicU64, u64)> {
        let amounts = [(self.rates.iops, commands), (self.rates.bytes_per_second, bytes)];
        self.paid_at.iter().zip(amounts).filter_map(|(paid_at, (rate, amount))| {
            Some((paid_at, amount.saturating_mul(1_000_000_000).div_ceil(rate?)))
        })
    }

    fn charge(&self, bytes: u64, now: Time) {
        for (paid_at, nanos) in self.costs(1, bytes) {
            _ = paid_at
                .fetch_update(Relaxed, Relaxed, |at| Some(at.max(now.nanos_since(Time::ZERO)).saturating_add(nanos)));
        }
    }

    fn would_hold(&self, commands: u64, bytes: u64, now: Time) -> bool {
        let debt = |paid_at: &AtomicU64| paid_at.load(Relaxed).saturating_sub(now.nanos_since(Time::ZERO));
        self.costs(commands, bytes).any(|(paid_at, nanos)| debt(paid_at).saturating_add(nanos) > BURST_NANOS)
    }
}

/// By the index of a volume, and of a target.
#[derive(Debug, Default)]
pub struct Limits {
    pub volumes: Vec<Option<Arc<Limiter>>>,
    pub targets: Vec<Option<Arc<Limiter>>>,
}

/// What a command counts against.
#[derive(Clone, Copy)]
pub(crate) struct Demand {
    pub volume: u16,
    pub target: u16,
    pub bytes: u64,
}

impl Limits {
    fn of(&self, volume: u16, target: u16) -> impl Iterator<Item = &Arc<Limiter>> {
        [self.volumes.get(usize::from(volume)), self.targets.get(usize::from(target))].into_iter().flatten().flatten()
    }

    fn binding(&self, Demand { volume, target, .. }: Demand, now: Time) -> Option<BindingLimit> {
        let used_up = |all: &[Option<Arc<Limiter>>], index: u16| all.get(usize::from(index))?.as_ref()?.used_up(now);
        let of_volume = used_up(&self.volumes, volume).map(|key| BindingLimit { key, target: None });
        of_volume.or_else(|| used_up(&self.targets, target).map(|key| BindingLimit { key, target: Some(target) }))
    }

    /// Charges the demand, or says when to ask again.
    fn take(&self, Demand { volume, target, bytes }: Demand, now: Time) -> Result<(), Time> {
        if let Some(opens_at) = self.of(volume, target).map(|limiter| limiter.opens_at()).max().filter(|&at| at > now) {
            return Err(opens_at);
        }
        for limiter in self.of(volume, target) {
            limiter.charge(bytes, now);
        }
        Ok(())
    }
}

/// One core's commands that wait for a limit.
pub(crate) struct Throttle {
    limits: Option<Arc<Limits>>,
    /// By volume and target, so that a command waits only behind those that meet the same limits.
    waiting: WaitQueues<(u16, u16), (CommandHandle, Demand)>,
    due: Time,
}

impl Throttle {
    pub fn new(commands: usize) -> Self {
        Self { limits: None, waiting: WaitQueues::new(commands), due: Time::NEVER }
    }

    pub fn set(&mut self, limits: Option<Arc<Limits>>) {
        self.limits = limits;
        self.due = Time::ZERO;
    }

    #[inline]
    pub fn applies(&self, volume: u16, target: u16) -> bool {
        self.limits.as_ref().is_some_and(|limits| limits.of(volume, target).next().is_some())
    }

    /// Whether the volume's own limit would make some of these commands wait.
    #[inline]
    pub fn would_hold(&self, volume: u16, commands: u64, bytes: u64, now: Time) -> bool {
        let limiter = self.limits.as_ref().and_then(|limits| limits.volumes.get(usize::from(volume))?.as_ref());
        limiter.is_some_and(|limiter| limiter.would_hold(commands, bytes, now))
    }

    /// After `false`, [`Event::Admitted`] follows.
    pub fn admit(&mut self, handle: CommandHandle, demand: Demand, now: Time) -> bool {
        let queue = (demand.volume, demand.target);
        let is_admitted =
            !self.waiting.has_queue(queue) && self.limits.as_ref().is_none_or(|it| it.take(demand, now).is_ok());
        if !is_admitted {
            self.waiting.push(queue, (handle, demand));
            self.due = self.due.min(now + LEAST_WAIT);
        }
        is_admitted
    }

    /// Adds the commands that wait to the counters of their volumes.
    pub fn count_waiting(&self, volumes: &mut [VolumeCounters], now: Time) {
        let Some(limits) = &self.limits else { return };
        for (_, demand) in self.waiting.iter() {
            if let Some(limit) = limits.binding(demand, now)
                && let Some(counters) = volumes.get_mut(usize::from(demand.volume))
            {
                counters.limited_commands += 1;
                counters.binding_limit = Some(limit);
            }
        }
    }

    pub fn cancel(&mut self, handle: CommandHandle) {
        self.waiting.remove(|(other, _)| other == handle);
    }

    /// Says when to call again.
    #[inline]
    pub fn advance(&mut self, events: &mut VecDeque<(CommandHandle, Event)>, now: Time) -> Time {
        if now >= self.due {
            self.release(events, now);
        }
        self.due
    }

    #[inline(never)]
    fn release(&mut self, events: &mut VecDeque<(CommandHandle, Event)>, now: Time) {
        let mut room = BATCH.saturating_sub(events.len());
        self.due = Time::NEVER;
        self.waiting.serve(|(handle, demand)| {
            let take = || {
                self.limits
                    .as_ref()
                    .map_or(Ok(()), |limits| limits.take(demand, now).map_err(|at| at.max(now + LEAST_WAIT)))
            };
            let outcome = if room == 0 { Err(now) } else { take() };
            match outcome {
                Ok(()) => {
                    room -= 1;
                    events.push_back((handle, Event::Admitted));
                }
                Err(at) => self.due = self.due.min(at),
            }
            outcome.is_ok()
        });
    }
}
