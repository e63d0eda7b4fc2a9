//! What has happened, for the log and for `status`.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use tiderace_reactor::{Cause, Time};

const KEPT_EVENTS: usize = 100;
/// For each kind of line, so that a storm of one kind hides no other.
const LINES_PER_PERIOD: u32 = 50;
/// Enough for each host of a rack that has been refused to find its own line.
const DENIALS_PER_PERIOD: u32 = 1000;
/// Their allowance, which is apart from that of other refusals.
const DENIED: &str = "denied";
const PERIOD: Duration = Duration::from_secs(5);

pub(super) struct Event {
    pub at: Time,
    pub kind: &'static str,
    pub text: String,
}

struct Allowance {
    lines: u32,
    most: u32,
    until: Time,
}

#[derive(Default)]
pub(super) struct Journal {
    /// Oldest first.
    pub events: VecDeque<Event>,
    pub closed_by_cause: BTreeMap<&'static str, u64>,
    allowances: BTreeMap<&'static str, Allowance>,
}

impl Journal {
    pub fn closed(&mut self, cause: Cause, line: String, now: Time) {
        *self.closed_by_cause.entry(cause.label()).or_default() += 1;
        let kind = if matches!(cause, Cause::Denied(_)) { DENIED } else { cause.label() };
        self.log(kind, !cause.is_routine(), &line, now);
        self.keep(cause.label(), line, now);
    }

    /// Logs a line and keeps it for `status`.
    pub fn record(&mut self, kind: &'static str, bad: bool, text: String, now: Time) {
        self.log(kind, bad, &text, now);
        self.keep(kind, text, now);
    }

    fn keep(&mut self, kind: &'static str, text: String, now: Time) {
        if self.events.len() == KEPT_EVENTS {
            self.events.pop_front();
        }
        self.events.push_back(Event { at: now, kind, text });
    }

    pub fn log(&mut self, kind: &'static str, bad: bool, line: &str, now: Time) {
        let most = if kind == DENIED { DENIALS_PER_PERIOD } else { LINES_PER_PERIOD };
        let allowance = self.allowances.entry(kind).or_insert(Allowance { lines: 0, most, until: now + PERIOD });
        allowance.lines = allowance.lines.saturating_add(1);
        match (allowance.lines <= most, bad) {
            (true, true) => tracing::warn!("{line}"),
            (true, false) => tracing::info!("{line}"),
            (false, _) => {}
        }
    }

    /// Says how many lines were left out of each period that has ended, and when the next ends.
    pub fn advance(&mut self, now: Time) -> Time {
        self.allowances.retain(|kind, allowance| {
            if now >= allowance.until && allowance.lines > allowance.most {
                tracing::warn!("{} more lines of the kind {kind} were not logged", allowance.lines - allowance.most);
            }
            now < allowance.until
        });
        self.allowances.values().map(|allowance| allowance.until).min().unwrap_or(Time::NEVER)
    }
}
