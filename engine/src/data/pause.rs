//! A data core in the pause of an upgrade.
//!
//! Each connection finishes its open commands and takes no new one. A TCP connection then leaves its socket alone, so
//! that it can go on in this process or the next. One over RDMA stays connected until the next process serves.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tiderace_bdev::{GIVEN_UP_AFTER, Storage};
use tiderace_rdma::Verbs;
use tiderace_reactor::{Cause, Ring, Time};
use tiderace_tcp::Spares;

use super::connection::check_kept_input;
use super::{Connection, DataCore, Detached, FromCore, Link, Obstacle, Protocol};

/// All hosts wait for the slowest, so one whose transfer has not moved for this long is dropped.
const STALLED_AFTER: Duration = Duration::from_secs(1);

/// The input that all cores' connections may keep for after the pause.
pub struct UnreadBudget {
    most_bytes: u64,
    kept_bytes: AtomicU64,
}

impl UnreadBudget {
    pub fn new(most_bytes: u64) -> Arc<Self> {
        Arc::new(Self { most_bytes, kept_bytes: AtomicU64::new(0) })
    }
}

pub(super) struct CorePause {
    /// The round that has yet to be answered, and by when.
    question: Option<(u64, Time)>,
    budget: Arc<UnreadBudget>,
    /// One of this core's connections has gone beyond the budget.
    has_overdrawn: bool,
}

impl CorePause {
    /// Follows each poll in the pause. A connection that closes gives its part back.
    #[cold]
    pub fn charge<V: Verbs>(&mut self, connection: &mut Connection<V>) {
        let bytes = connection.unread_bytes();
        let Some(ConnectionPause { charged_bytes, .. }) = &mut connection.pause else { return };
        let before = std::mem::replace(charged_bytes, bytes);
        let UnreadBudget { most_bytes, kept_bytes } = &*self.budget;
        if bytes > before {
            let more = bytes - before;
            self.has_overdrawn |= kept_bytes.fetch_add(more, Relaxed) + more > *most_bytes;
        } else {
            kept_bytes.fetch_sub(before - bytes, Relaxed);
        }
    }

    pub fn deadline(&self) -> Time {
        self.question.map_or(Time::NEVER, |(_, until)| until)
    }
}

#[derive(Clone, Copy)]
pub(super) struct ConnectionPause {
    since: Time,
    /// As of its last poll.
    is_at_rest: bool,
    /// What the [`UnreadBudget`] counts for it.
    charged_bytes: u64,
}

/// The host may have sent those commands again by another path meanwhile.
#[cold]
pub(super) fn note_set_aside_wait(since: Option<Time>, protocol: &mut Protocol, now: Time) {
    if let Some(wait) = since.map(|since| now.since(since)).filter(|&wait| wait >= GIVEN_UP_AFTER) {
        protocol.input_is_delayed(wait, now);
    }
}

impl<V: Verbs> Connection<V> {
    /// It takes no new command from then on. For one that another process has had, `since` is when that paused it.
    pub fn pause(&mut self, since: Time) {
        note_set_aside_wait(self.set_aside_since.take(), &mut self.protocol, since);
        self.pause = Some(ConnectionPause { since, is_at_rest: false, charged_bytes: 0 });
        match &mut self.link {
            Link::Tcp(stream) => stream.pause(),
            Link::Rdma(endpoint) => endpoint.inbound.withhold(!self.protocol.needs_input()),
        }
    }

    pub(super) fn end_pause(&mut self, storage: &Storage, ring: &mut impl Ring) {
        let Some(ConnectionPause { since, .. }) = self.pause.take() else { return };
        if self.is_closing() {
            return;
        }
        match &mut self.link {
            Link::Tcp(stream) => {
                stream.end_pause();
                self.set_aside_since = stream.inbound.is_pause_ending().then_some(since);
            }
            Link::Rdma(endpoint) => endpoint.inbound.withhold(false),
        }
        self.resume(storage.now().since(since), storage, ring);
    }

    /// Follows each poll in the pause. Says whether another must come in the next turn.
    #[cold]
    pub(super) fn come_to_rest(&mut self, ring: &mut impl Ring, spares: &mut Spares) -> bool {
        let is_done = self.is_open() && self.protocol.is_at_rest();
        // The poll may have asked the host for data after it had left the input alone.
        let needs_input = self.protocol.needs_input();
        let (is_at_rest, needs_poll) = match &mut self.link {
            Link::Tcp(stream) => (
                is_done && stream.has_sent_all() && stream.stop_receiving(ring, spares),
                needs_input && stream.is_receive_buffer_home(),
            ),
            Link::Rdma(endpoint) => {
                endpoint.inbound.withhold(!needs_input);
                (is_done && endpoint.outbound.is_idle(), needs_input && endpoint.inbound.waiting() > 0)
            }
        };
        if let Some(pause) = &mut self.pause {
            pause.is_at_rest = is_at_rest;
        }
        if let Link::Tcp(stream) = &self.link {
            self.note(check_kept_input(stream.inbound.left_over_bytes(), &self.protocol));
        }
        needs_poll
    }

    fn unread_bytes(&self) -> u64 {
        match &self.link {
            Link::Tcp(stream) if !self.is_closing() => stream.inbound.left_over_bytes() as u64,
            _ => 0,
        }
    }

    fn is_at_rest(&self) -> bool {
        match self.link {
            // Its commands have been dropped, and its card may take long.
            Link::Rdma(_) if self.is_closing() => true,
            _ => self.is_open() && self.pause.is_some_and(|pause| pause.is_at_rest),
        }
    }

    /// The host's silence is our own doing now, so only a transfer that does not move counts against it.
    pub(super) fn watch_host_in_pause(&mut self, now: Time) -> Result<bool, Cause> {
        let Some(ConnectionPause { since, is_at_rest: false, .. }) = self.pause else { return Ok(false) };
        // For it to know which data is overdue.
        _ = self.protocol.tick(self.deadlines.host, now);
        let standstill = match &self.link {
            Link::Tcp(stream) => stream.stalled_for(now).max(self.protocol.data_overdue(now)),
            Link::Rdma(endpoint) if endpoint.outbound.is_idle() => Duration::ZERO,
            // It would be closed in a moment anyway.
            Link::Rdma(_) => now.since(since),
        };
        if standstill >= STALLED_AFTER { Err(Cause::StalledInUpgrade) } else { Ok(true) }
    }
}

impl<R: Ring, V: Verbs> DataCore<R, V> {
    pub(super) fn begin_pause(&mut self, round: u64, until: Time, budget: Arc<UnreadBudget>) {
        let question = Some((round, until));
        if let Some(pause) = &mut self.pause {
            pause.question = question;
            return;
        }
        if let Some(volume) = self.storage.slowest_disk().filter(|&volume| self.storage.is_stuck(volume)) {
            self.mail.outbox.send(FromCore::Restless(round, Obstacle::Disk { volume: Some(volume) }));
            return;
        }
        self.pause = Some(CorePause { question, budget, has_overdrawn: false });
        let now = self.storage.now();
        self.connections.wake_all(|_, connection| {
            connection.pause(now);
            let result = connection.watch_host_in_pause(now);
            connection.note(result.map(drop));
        });
    }

    /// At the end of each turn in the pause.
    #[cold]
    pub(super) fn answer_pause(&mut self) {
        let Some(pause) = &mut self.pause else { return };
        let Some((round, until)) = pause.question else { return };
        let is_idle = self.storage.is_idle() && !self.connections.has_work();
        let obstacle = if pause.has_overdrawn {
            let most_bytes = pause.budget.most_bytes;
            let largest = self.connections.iter_mut().map(|(slot, it)| (it.unread_bytes(), slot)).max();
            // It may only have added the last bytes to those of other cores.
            let culprit = largest.filter(|&(bytes, _)| bytes > most_bytes / 8).map(|(_, slot)| slot);
            Obstacle::Unread { most_bytes, culprit }
        } else if is_idle && self.connections.iter_mut().all(|(_, connection)| connection.is_at_rest()) {
            pause.question = None;
            self.mail.outbox.send(FromCore::AtRest(round));
            return;
        } else if self.storage.now() >= until {
            self.slowest()
        } else {
            return;
        };
        self.mail.outbox.send(FromCore::Restless(round, obstacle));
        // The upgrade is off. To wait for word of that would only let more input pile up.
        self.end_pause(Vec::new());
    }

    /// A stuck disk also takes buffers from the commands of other volumes, so it comes first.
    fn slowest(&mut self) -> Obstacle {
        let slowest = self.storage.slowest_disk();
        let restless = self.connections.iter_mut().find(|(_, connection)| !connection.is_at_rest());
        match restless {
            Some((slot, connection)) if !slowest.is_some_and(|volume| self.storage.is_stuck(volume)) => {
                Obstacle::Commands { connection: slot, volume: connection.protocol.volume_in_use() }
            }
            _ => Obstacle::Disk { volume: slowest },
        }
    }

    pub(super) fn detach(&mut self, mut list: Detached<V>) {
        self.connections.take(|connection| matches!(connection.link, Link::Tcp(_)), &mut list);
        self.mail.outbox.send(FromCore::Detached(list));
    }

    pub(super) fn end_pause(&mut self, detached: Detached<V>) {
        self.pause = None;
        for (slot, connection) in detached {
            self.connections.insert(slot, connection);
        }
        self.connections.wake_all(|_, connection| connection.end_pause(&self.storage, &mut self.ring));
    }
}
