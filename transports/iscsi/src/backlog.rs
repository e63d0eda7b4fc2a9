//! How long a command may have lain unread, behind input that we could not take or on a path that was quiet.
//!
//! A command that acknowledges a status was sent after it. So it has waited only for the delays since that status.

use std::time::Duration;

use tiderace_reactor::Time;

#[derive(Default)]
pub(crate) struct Backlog {
    /// Since when we have taken nothing more of the host's input.
    deferred_since: Option<Time>,
    /// `None` while the host has acknowledged a status from after every delay.
    delays: Option<Delays>,
}

struct Delays {
    /// The StatSN that parts the two sums.
    mark: u32,
    before_mark: Duration,
    since_mark: Duration,
}

impl Backlog {
    /// Call for each piece of input, with whether it had to be left where it is, and with the next StatSN.
    #[inline]
    pub fn note_input(&mut self, is_deferred: bool, stat_sn: u32, now: Time) {
        if is_deferred {
            self.deferred_since.get_or_insert(now);
        } else if let Some(since) = self.deferred_since.take() {
            match &mut self.delays {
                Some(delays) => delays.since_mark += now.since(since),
                None => {
                    self.delays =
                        Some(Delays { mark: stat_sn, before_mark: now.since(since), since_mark: Duration::ZERO })
                }
            }
        }
    }

    /// Every command that acknowledges no later status may have waited so much longer.
    pub fn note_delay(&mut self, delay: Duration, stat_sn: u32) {
        self.delays =
            Some(Delays { mark: stat_sn, before_mark: self.ended_delays() + delay, since_mark: Duration::ZERO });
    }

    fn ended_delays(&self) -> Duration {
        self.delays.as_ref().map_or(Duration::ZERO, |delays| delays.before_mark + delays.since_mark)
    }

    #[inline]
    pub fn has_delays(&self) -> bool {
        self.delays.is_some()
    }

    /// The longest that any command can have waited.
    pub fn all_delays(&self, now: Time) -> Duration {
        self.ended_delays() + self.deferred_since.map_or(Duration::ZERO, |since| now.since(since))
    }

    /// The longest that the next command can have waited, if it can have at all.
    #[cold]
    pub fn longest_wait(&mut self, exp_stat_sn: u32, stat_sn: u32) -> Option<Duration> {
        let delays = self.delays.as_mut()?;
        if exp_stat_sn.wrapping_sub(delays.mark).cast_signed() > 0 {
            *delays = Delays { mark: stat_sn, before_mark: delays.since_mark, since_mark: Duration::ZERO };
        }
        let wait = delays.before_mark + delays.since_mark;
        if wait.is_zero() {
            self.delays = None;
        }
        Some(wait)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: Duration = Duration::from_millis(100);

    /// Each command is deferred for a step and then answered. Its host had then seen all but the last `lag` statuses.
    fn waits(lag: u32) -> Vec<Duration> {
        let mut backlog = Backlog::default();
        let command = |stat_sn: u32| {
            backlog.note_input(true, stat_sn, Time::ZERO + STEP * stat_sn);
            backlog.note_input(false, stat_sn, Time::ZERO + STEP * (stat_sn + 1));
            backlog.longest_wait(stat_sn.saturating_sub(lag), stat_sn).unwrap()
        };
        (0..50).map(command).collect()
    }

    #[test]
    fn short_delays_add_up_for_a_command_that_was_sent_before_them_all() {
        assert_eq!(waits(100).last(), Some(&(50 * STEP)));
    }

    #[test]
    fn a_steady_backlog_is_never_underestimated_and_does_not_grow() {
        assert!(waits(5)[5..].iter().all(|wait| (6 * STEP..=12 * STEP).contains(wait)));
    }
}
