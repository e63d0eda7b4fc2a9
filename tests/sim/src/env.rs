//! What all simulated parties share: the clock, the agenda, the generator and the descriptors.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::RawFd;
use std::time::Duration;

use tiderace_reactor::{Lane, Time};

use crate::rdma::{EventFaults, RdmaEvent};
use crate::{Effects, Random};

/// Above every real descriptor, because doorbells have real ones.
const FIRST_DESCRIPTOR: RawFd = 1 << 30;
/// In a hold: every lane of that name.
pub(crate) const ANY_LANE: u64 = u64::MAX;

/// One party's next step. Each is on the agenda at most once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Event {
    Control,
    Core(usize),
    Job(Lane),
    Host(usize),
    Rdma(RdmaEvent),
    SocketReceive(RawFd),
    SocketSend(RawFd),
    /// The operation with this number ends.
    Disk(u64),
}

/// The longest that each party takes over a step. Most steps are far quicker.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub control: Duration,
    pub core: Duration,
    pub job: Duration,
    pub host: Duration,
    pub wire: Duration,
    pub disk: Duration,
}

impl Timing {
    /// Each seed has its own slow and quick parties, which brings out orders that equal speeds would make rare.
    fn draw(random: &mut Random) -> Self {
        let mut up_to = |micros| Duration::from_micros(random.scaled(micros));
        Self {
            control: up_to(500),
            core: up_to(200),
            job: up_to(1000),
            host: up_to(500),
            wire: up_to(200),
            disk: up_to(4000),
        }
    }

    fn of(&self, event: Event) -> Duration {
        match event {
            Event::Control => self.control,
            Event::Core(_) => self.core,
            Event::Job(_) => self.job,
            Event::Host(_) => self.host,
            Event::Rdma(_) | Event::SocketReceive(_) | Event::SocketSend(_) => self.wire,
            Event::Disk(_) => self.disk,
        }
    }
}

pub(crate) struct Env {
    pub now: Time,
    pub random: Random,
    pub timing: Timing,
    /// The step that is being taken.
    running: Option<Event>,
    agenda: BTreeSet<(Time, Event)>,
    due: BTreeMap<Event, Time>,
    /// These parties take no step before that time.
    holds: BTreeMap<Event, Time>,
    pub event_faults: EventFaults,
    pub effects: Effects,
    readable: BTreeSet<RawFd>,
    last_descriptor: RawFd,
    /// The first thing that the target did wrong. Later ones tend to follow from it.
    pub violation: Option<String>,
}

impl Env {
    pub fn new(seed: u64) -> Self {
        let mut random = Random::new(seed);
        Self {
            now: Time::ZERO,
            timing: Timing::draw(&mut random),
            random,
            running: None,
            agenda: BTreeSet::new(),
            due: BTreeMap::new(),
            holds: BTreeMap::new(),
            event_faults: EventFaults::default(),
            effects: Effects::new(),
            readable: BTreeSet::new(),
            last_descriptor: FIRST_DESCRIPTOR,
            violation: None,
        }
    }

    /// Has the event happen within its party's usual time, if it would not already.
    pub fn soon(&mut self, event: Event) {
        if self.due.get(&event).is_none_or(|&due| due > self.now + self.timing.of(event)) {
            self.after(self.now, event);
        }
    }

    /// Has the event happen by a little after `time`, if it would not already.
    pub fn by(&mut self, time: Time, event: Event) {
        if self.due.get(&event).is_none_or(|&due| due > time + self.timing.of(event)) {
            self.after(time, event);
        }
    }

    /// Never shortens a hold: a step that was put off to its end would be missed by [`Self::end_holds`].
    pub fn hold(&mut self, event: Event, time: Duration) {
        let until = self.holds.entry(event).or_insert(Time::ZERO);
        *until = (self.now + time).max(*until);
    }

    pub fn hold_running_job(&mut self, time: Duration) {
        if let Some(job @ Event::Job(_)) = self.running {
            self.hold(job, time);
        }
    }

    fn held_until(&self, event: Event) -> Time {
        let all = if let Event::Job(Lane(name, _)) = event { Event::Job(Lane(name, ANY_LANE)) } else { event };
        self.holds.get(&event).max(self.holds.get(&all)).copied().unwrap_or(Time::ZERO)
    }

    pub fn end_holds(&mut self) {
        let held: Vec<Event> = self.due.keys().copied().filter(|&event| self.held_until(event) > self.now).collect();
        self.holds.clear();
        held.into_iter().for_each(|event| self.soon(event));
    }

    /// Records that a fault has taken effect.
    pub fn note(&mut self, effect: impl Into<String>) {
        self.effects.insert(effect.into());
    }

    /// Moves the event to a little after `time`.
    pub fn after(&mut self, time: Time, event: Event) {
        if let Some(due) = self.due.remove(&event) {
            self.agenda.remove(&(due, event));
        }
        if time != Time::NEVER {
            let longest = u64::try_from(self.timing.of(event).as_nanos()).unwrap_or(u64::MAX);
            let due = time.max(self.now) + Duration::from_nanos(self.random.scaled(longest.max(1)));
            self.due.insert(event, due);
            self.agenda.insert((due, event));
        }
    }

    /// Moves the clock to the next event, or to `limit` if that comes first.
    pub fn next_event(&mut self, limit: Time) -> Option<Event> {
        while let Some(&(due, event)) = self.agenda.first()
            && due < self.held_until(event)
        {
            self.note(match event {
                Event::Control | Event::Core(_) => "core stalled",
                Event::Host(_) => "host stalled",
                Event::Job(_) => "worker stalled",
                _ => "event late",
            });
            self.after(self.held_until(event), event);
        }
        let Some(&(due, event)) = self.agenda.first().filter(|(due, _)| *due <= limit) else {
            self.now = self.now.max(limit);
            return None;
        };
        self.agenda.pop_first();
        self.due.remove(&event);
        (self.now, self.running) = (due, Some(event));
        Some(event)
    }

    /// Between steps, the test stands in for the control core.
    pub fn running(&self) -> Event {
        self.running.unwrap_or(Event::Control)
    }

    pub fn end_step(&mut self) {
        self.running = None;
    }

    /// Notes a call that can take seconds, which no core may make.
    pub fn may_block(&mut self, call: &str) {
        if let Some(party @ (Event::Control | Event::Core(_))) = self.running {
            self.flag(format!("{party:?} called {call}, which may block"));
        }
    }

    pub fn new_descriptor(&mut self) -> RawFd {
        self.last_descriptor += 1;
        self.last_descriptor
    }

    pub fn is_readable(&self, descriptor: RawFd) -> bool {
        self.readable.contains(&descriptor)
    }

    pub fn set_readable(&mut self, descriptor: RawFd, readable: bool) {
        if readable {
            self.readable.insert(descriptor);
        } else {
            self.readable.remove(&descriptor);
        }
    }

    /// Fails the run, once the current step has ended.
    pub fn flag(&mut self, violation: impl Into<String>) {
        self.violation.get_or_insert_with(|| violation.into());
    }
}
