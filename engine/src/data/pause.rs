//! A data core in the pause of an upgrade.
//!
//! Each connection finishes its open commands and takes no new one. A TCP connection then leaves its socket alone, so
//! that it can go on in this process or the next. One over RDMA stays connected until the next process serves.

use std::time::Duration;

use tiderace_bdev::Storage;
use tiderace_rdma::Verbs;
use tiderace_reactor::{Cause, Ring, Time};
use tiderace_tcp::Spares;

use super::{Connection, DataCore, Detached, FromCore, Link, Obstacle};

/// All hosts wait for the slowest, so one whose transfer has not moved for this long is dropped.
const STALLED_AFTER: Duration = Duration::from_secs(1);

pub(super) struct CorePause {
    /// The round that has yet to be answered, and by when.
    question: Option<(u64, Time)>,
}

impl CorePause {
    pub fn deadline(&self) -> Time {
        self.question.map_or(Time::NEVER, |(_, until)| until)
    }
}

#[derive(Clone, Copy)]
pub(super) struct ConnectionPause {
    since: Time,
    /// As of its last poll.
    is_at_rest: bool,
}

impl<V: Verbs> Connection<V> {
    /// It takes no new command from then on. For one that another process has had, `since` is when that paused it.
    pub fn pause(&mut self, since: Time) {
        self.pause = Some(ConnectionPause { since, is_at_rest: false });
        match &mut self.link {
            Link::Tcp(stream) => stream.pause(),
            Link::Rdma(endpoint) => endpoint.inbound.withhold(!self.protocol.needs_input()),
        }
    }

    pub(super) fn end_pause(&mut self, storage: &Storage, ring: &mut impl Ring, spares: &mut Spares) {
        let Some(ConnectionPause { since, .. }) = self.pause.take() else { return };
        if self.is_closing() {
            return;
        }
        match &mut self.link {
            Link::Tcp(stream) => stream.end_pause(ring, spares),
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
                is_done && stream.outbound.is_idle() && stream.stop_receiving(ring, spares),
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
        needs_poll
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
        let Some(ConnectionPause { since, is_at_rest: false }) = self.pause else { return Ok(false) };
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
    pub(super) fn begin_pause(&mut self, round: u64, until: Time) {
        let is_first = self.pause.replace(CorePause { question: Some((round, until)) }).is_none();
        if !is_first {
            return;
        }
        if let Some(volume) = self.storage.slowest_disk().filter(|&volume| self.storage.is_stuck(volume)) {
            self.answer(FromCore::Restless(round, Obstacle { connection: None, volume: Some(volume) }));
            return;
        }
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
        let Some(CorePause { question: Some((round, until)) }) = self.pause else { return };
        let is_idle = self.storage.is_idle() && !self.connections.has_work();
        if is_idle && self.connections.iter_mut().all(|(_, connection)| connection.is_at_rest()) {
            self.answer(FromCore::AtRest(round));
        } else if self.storage.now() >= until {
            let obstacle = self.obstacle();
            self.answer(FromCore::Restless(round, obstacle));
        }
    }

    fn answer(&mut self, answer: FromCore<V>) {
        self.pause = Some(CorePause { question: None });
        self.mail.outbox.send(answer);
    }

    /// A stuck disk also takes buffers from the commands of other volumes, so it comes first.
    fn obstacle(&mut self) -> Obstacle {
        let slowest = self.storage.slowest_disk();
        let restless = self.connections.iter_mut().find(|(_, connection)| !connection.is_at_rest());
        match restless {
            Some((slot, connection)) if !slowest.is_some_and(|volume| self.storage.is_stuck(volume)) => {
                Obstacle { connection: Some(slot), volume: connection.protocol.volume_in_use() }
            }
            _ => Obstacle { connection: None, volume: slowest },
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
        self.connections
            .wake_all(|_, connection| connection.end_pause(&self.storage, &mut self.ring, &mut self.eager.spares));
    }
}
