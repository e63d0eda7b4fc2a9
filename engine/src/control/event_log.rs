//! What has happened, for the log and for `status`.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use tiderace_handover::{self as handover, Checkpoint};
use tiderace_reactor::{Cause, Time};

use crate::status;

const KEPT_EVENTS: usize = 100;
/// For each kind of line, so that a storm of one kind hides no other.
const LINES_PER_PERIOD: u32 = 50;
/// Enough for each host of a rack that has been refused to find its own line.
const DENIALS_PER_PERIOD: u32 = 1000;
/// Their rate limit, which is apart from that of other refusals.
const DENIED: &str = "denied";
const PERIOD: Duration = Duration::from_secs(5);

pub(super) struct Event {
    /// Shown in `status`, so a kind is never renamed.
    pub kind: &'static str,
    pub is_warning: bool,
    pub text: String,
}

impl Event {
    pub fn info(kind: &'static str, text: String) -> Self {
        Self { kind, is_warning: false, text }
    }

    pub fn warning(kind: &'static str, text: String) -> Self {
        Self { kind, is_warning: true, text }
    }
}

struct RateLimit {
    lines: u32,
    max_lines: u32,
    until: Time,
}

#[derive(Default)]
pub(super) struct EventLog {
    /// Oldest first.
    events: VecDeque<(Time, Event)>,
    closed_by_cause: BTreeMap<&'static str, u64>,
    rate_limits: BTreeMap<&'static str, RateLimit>,
}

impl EventLog {
    /// Logs an event and keeps it for `status`.
    pub fn record(&mut self, event: Event, now: Time) {
        self.log(&event, now);
        self.keep(event, now);
    }

    /// The same for the end of a connection, which is also counted.
    pub fn record_closed(&mut self, cause: Cause, text: String, now: Time) {
        self.count_closed(cause, 1);
        let event = Event { kind: cause.label(), is_warning: !cause.is_routine(), text };
        let rate_limit = if matches!(cause, Cause::Denied(_)) { DENIED } else { event.kind };
        self.log_within(rate_limit, &event, now);
        self.keep(event, now);
    }

    pub fn count_closed(&mut self, cause: Cause, connections: usize) {
        if connections > 0 {
            *self.closed_by_cause.entry(cause.label()).or_default() += connections as u64;
        }
    }

    /// Logs an event that `status` does not show.
    pub fn log(&mut self, event: &Event, now: Time) {
        self.log_within(event.kind, event, now);
    }

    fn log_within(&mut self, rate_limit: &'static str, event: &Event, now: Time) {
        let max_lines = if rate_limit == DENIED { DENIALS_PER_PERIOD } else { LINES_PER_PERIOD };
        let limit =
            self.rate_limits.entry(rate_limit).or_insert(RateLimit { lines: 0, max_lines, until: now + PERIOD });
        limit.lines = limit.lines.saturating_add(1);
        if limit.lines > max_lines {
            return;
        }
        if event.is_warning {
            tracing::warn!("{}", event.text);
        } else {
            tracing::info!("{}", event.text);
        }
    }

    fn keep(&mut self, event: Event, now: Time) {
        if self.events.len() == KEPT_EVENTS {
            self.events.pop_front();
        }
        self.events.push_back((now, event));
    }

    /// Says how many lines were left out of each period that has ended, and when the next ends.
    pub fn advance(&mut self, now: Time) -> Time {
        for (kind, ended) in self.rate_limits.extract_if(.., |_, limit| now >= limit.until) {
            if ended.lines > ended.max_lines {
                tracing::warn!("{} more lines of the kind {kind} were not logged", ended.lines - ended.max_lines);
            }
        }
        self.rate_limits.values().map(|limit| limit.until).min().unwrap_or(Time::NEVER)
    }

    pub fn closed_by_cause(&self) -> &BTreeMap<&'static str, u64> {
        &self.closed_by_cause
    }

    pub fn recent(&self, now: Time) -> Vec<status::Event> {
        let describe = |(at, event): &(Time, Event)| status::Event {
            seconds_ago: now.since(*at).as_secs_f64(),
            kind: event.kind,
            text: event.text.clone(),
        };
        self.events.iter().map(describe).collect()
    }
}

/// The log goes on through an upgrade.
impl EventLog {
    pub fn save_counts(&self) -> BTreeMap<String, u64> {
        self.closed_by_cause.iter().map(|(&cause, &count)| (cause.to_owned(), count)).collect()
    }

    pub fn save_events(&self) -> Vec<handover::Event> {
        let save = |(at, event): &(Time, Event)| handover::Event {
            at_ns: at.as_nanos(),
            kind: event.kind.to_owned(),
            text: event.text.clone(),
        };
        self.events.iter().map(save).collect()
    }

    /// Once in the life of a process, which keeps the names of those kinds for good.
    pub fn inherit(&mut self, Checkpoint { closed_connections, events, .. }: &Checkpoint) {
        self.closed_by_cause =
            closed_connections.iter().map(|(cause, &count)| (&*cause.clone().leak(), count)).collect();
        for handover::Event { at_ns, kind, text } in events {
            self.keep(Event::info(kind.clone().leak(), text.clone()), Time::from_nanos(*at_ns));
        }
    }
}
