//! A session's deadlines, and the pings that show whether a silent host is still there.

use std::time::Duration;

use tiderace_reactor::{Cause, Time, Timeouts};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Ping {
    None,
    Due,
    /// An iSER initiator keeps a receive for only one.
    Unanswered,
}

pub(crate) struct Timers {
    connected_at: Time,
    received_at: Time,
    /// When write data last arrived, or the host owed none.
    data_at: Time,
    /// The host's silence up to here has been given by [`Self::take_silence`].
    silence_taken_at: Time,
    ping: Ping,
}

impl Timers {
    pub fn new(now: Time) -> Self {
        Self { connected_at: now, received_at: now, data_at: now, silence_taken_at: now, ping: Ping::None }
    }

    /// For a session that another process has had. The host's silence goes on counting.
    pub fn resumed(received_at: Time, has_unanswered_ping: bool, now: Time) -> Self {
        let ping = if has_unanswered_ping { Ping::Unanswered } else { Ping::None };
        Self { received_at, silence_taken_at: received_at, ping, ..Self::new(now) }
    }

    pub fn received_at(&self) -> Time {
        self.received_at
    }

    pub fn has_unanswered_ping(&self) -> bool {
        self.ping == Ping::Unanswered
    }

    /// The host is alive, or its silence is our own doing.
    #[inline]
    pub fn note_peer_activity(&mut self, now: Time) {
        self.received_at = now;
    }

    /// Write data has arrived, or the host owes none.
    #[inline]
    pub fn data_is_on_time(&mut self, now: Time) {
        self.data_at = now;
    }

    pub fn data_overdue(&self, now: Time) -> Duration {
        now.since(self.data_at)
    }

    /// See [`Time::excuse`].
    pub fn excuse(&mut self, stall: Duration, now: Time) {
        for since in [&mut self.connected_at, &mut self.received_at, &mut self.data_at, &mut self.silence_taken_at] {
            since.excuse(stall, now);
        }
    }

    /// `is_our_turn` says that the host is waiting for our answer.
    pub fn check_login(&self, is_our_turn: bool, timeouts: Timeouts, now: Time) -> Result<(), Cause> {
        if now.since(self.connected_at) >= timeouts.login {
            return Err(Cause::LoginTimeout);
        }
        if now.since(self.received_at) >= timeouts.silence && !is_our_turn {
            return Err(Cause::PeerSilent);
        }
        Ok(())
    }

    pub fn check_session(&self, timeouts: Timeouts, now: Time) -> Result<(), Cause> {
        if now.since(self.received_at) >= timeouts.quiet { Err(Cause::PeerQuiet) } else { Ok(()) }
    }

    /// Once the host has been silent for too long: the part of that silence which no earlier call has given.
    pub fn take_silence(&mut self, timeouts: Timeouts, now: Time) -> Option<Duration> {
        if now.since(self.received_at) < timeouts.silence {
            return None;
        }
        let silence = now.since(self.received_at.max(self.silence_taken_at));
        self.silence_taken_at = now;
        Some(silence)
    }

    pub fn ping_if_silent(&mut self, timeouts: Timeouts, now: Time) {
        if now.since(self.received_at) >= timeouts.silence / 2 && self.ping == Ping::None {
            self.ping = Ping::Due;
        }
    }

    #[inline]
    pub fn is_ping_due(&self) -> bool {
        self.ping == Ping::Due
    }

    pub fn ping_sent(&mut self) {
        self.ping = Ping::Unanswered;
    }

    pub fn ping_answered(&mut self) {
        self.ping = Ping::None;
    }
}
