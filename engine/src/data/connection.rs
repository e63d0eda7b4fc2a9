//! A connection on its data core: a protocol on a link, and the one way in which all of them close.

use std::time::Duration;

use tiderace_bdev::{GIVEN_UP_AFTER, Storage};
use tiderace_config::Runtime;
use tiderace_rdma::{Endpoint, Verbs};
use tiderace_reactor::{CHUNK_BYTES, Cause, Ring, Sockets, Time, Timeouts, wide};
use tiderace_srp::DescriptorCounts;
use tiderace_tcp::Stream;

use super::Protocol;
use super::eager::Eager;
use super::pause::{ConnectionPause, note_set_aside_wait};

/// How long last words get to reach the peer.
const LINGER: Duration = Duration::from_secs(1);
/// A poll starts no further receive of bulk data once it has this much. Its chunks reach the disk as one request, which
/// costs far less than one for each. With more, the disk would be idle for too long.
const BULK_BYTES_IN_A_POLL: usize = 2 * wide(CHUNK_BYTES);

/// A login sends one message at a time. Anyone may begin one, so the flood limits count on its taking little memory.
const MOST_KEPT_WITHOUT_TARGET: usize = 64 << 10;

#[expect(clippy::large_enum_variant, reason = "its connection is in a box already")]
pub enum Link<V: Verbs> {
    Tcp(Stream),
    Rdma(Box<Endpoint<V>>),
}

#[derive(Clone, Copy, Debug)]
pub struct Deadlines {
    pub host: Timeouts,
    /// For flushed work requests.
    pub drain: Duration,
}

impl Deadlines {
    pub fn of(runtime: &Runtime) -> Self {
        let silence = runtime.silence_limit();
        let host = Timeouts { login: runtime.login_timeout, silence, quiet: runtime.quiet_timeout.max(silence) };
        Self { host, drain: runtime.drain_timeout }
    }
}

#[derive(Clone, Copy)]
enum Phase {
    Open,
    /// The protocol has ended, and its last message is on its way.
    Lingering(Time),
    Closing(Time),
}

pub struct Connection<V: Verbs> {
    pub protocol: Protocol,
    pub link: Link<V>,
    pub(super) deadlines: Deadlines,
    phase: Phase,
    /// The first reason to close that has not been acted on.
    failure: Option<Cause>,
    /// Whether it is in the core's list of connections to poll.
    pub(super) listed: bool,
    /// Slow commands that have been reported since the last tick.
    slow_reports: u8,
    /// For an upgrade.
    pub(super) pause: Option<ConnectionPause>,
    /// When the pause began, while input that it has set aside still waits for the end of a PDU.
    pub(super) set_aside_since: Option<Time>,
}

/// What has come of a poll.
#[derive(Clone, Copy, Default)]
pub(super) struct Progress {
    pub eager: bool,
    /// It has left input for the next turn.
    pub paused: bool,
    pub began_closing: Option<Cause>,
    pub closed: bool,
}

impl<V: Verbs> Connection<V> {
    pub fn new(protocol: Protocol, link: Link<V>, mut deadlines: Deadlines) -> Box<Self> {
        // Only its software can show that such a host's machine is there.
        if matches!(&link, Link::Rdma(endpoint) if !endpoint.outbound.can_probe()) {
            deadlines.host.quiet = deadlines.host.silence;
        }
        Box::new(Self {
            protocol,
            link,
            deadlines,
            phase: Phase::Open,
            failure: None,
            listed: false,
            slow_reports: 0,
            pause: None,
            set_aside_since: None,
        })
    }

    /// An error closes the connection at its next poll.
    #[inline]
    pub(super) fn note(&mut self, result: Result<(), Cause>) {
        if let Err(cause) = result {
            self.failure.get_or_insert(cause);
        }
    }

    pub(super) fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Open) && self.failure.is_none()
    }

    pub(super) fn is_closing(&self) -> bool {
        matches!(self.phase, Phase::Closing(_))
    }

    /// Keeps a connection on which all is slow from flooding the control core.
    pub(super) fn may_report_slow(&mut self) -> bool {
        const IN_A_TICK: u8 = 4;
        self.slow_reports = self.slow_reports.saturating_add(1);
        self.slow_reports <= IN_A_TICK
    }

    /// Checks the deadlines, and says whether the connection needs a poll.
    pub(super) fn tick(&mut self, slot: u16, storage: &mut Storage, sockets: &mut impl Sockets) -> bool {
        self.slow_reports = 0;
        if !matches!(self.phase, Phase::Open) {
            return true;
        }
        let has_held_tasks = self.protocol.review_tasks(storage);
        let result = match self.pause {
            None => self.watch_host(slot, storage, sockets),
            Some(_) => self.watch_host_in_pause(storage.now()),
        };
        self.note(result.map(drop));
        has_held_tasks || result.unwrap_or(true)
    }

    /// The link says whether the host's machine is there, and the protocol whether its software is.
    fn watch_host(&mut self, slot: u16, storage: &Storage, sockets: &mut impl Sockets) -> Result<bool, Cause> {
        let now = storage.now();
        let timeouts = self.deadlines.host;
        let is_gone = match &mut self.link {
            Link::Tcp(stream) => stream.is_peer_gone(sockets, timeouts.silence, now),
            Link::Rdma(endpoint) => endpoint.outbound.is_peer_gone(timeouts.silence, now),
        };
        if is_gone {
            return Err(Cause::PeerSilent);
        }
        let needs_poll = match (self.protocol.tick(timeouts, now), &self.link) {
            (Err(Cause::PeerQuiet), Link::Rdma(endpoint)) if !endpoint.outbound.can_probe() => {
                return Err(Cause::PeerSilent);
            }
            (result, _) => result?,
        };
        match &mut self.link {
            Link::Tcp(stream) => {
                let standstill = stream.stalled_for(now).max(self.protocol.data_overdue(now));
                if standstill >= timeouts.quiet.max(self.protocol.keep_alive()) {
                    Err(Cause::TransferStalled)
                } else if standstill >= timeouts.silence && storage.keeps_others_waiting(slot) {
                    Err(Cause::BuffersWithheld)
                } else {
                    Ok(needs_poll)
                }
            }
            Link::Rdma(endpoint) => {
                // A ping that is due serves as the probe.
                let may_probe = self.protocol.is_logged_in() && !needs_poll;
                Ok(needs_poll || (may_probe && endpoint.outbound.probe_if_idle(timeouts.silence / 2, now)))
            }
        }
    }

    /// Its core has not run for `stall`, which is no fault of the host's.
    pub(super) fn resume(&mut self, stall: Duration, storage: &Storage, sockets: &mut impl Sockets) {
        // The end of a pause accounts for all of it.
        if self.pause.is_some() {
            return;
        }
        let now = storage.now();
        self.protocol.excuse(stall, now);
        match &mut self.link {
            Link::Tcp(stream) => stream.excuse(stall, now),
            Link::Rdma(endpoint) => endpoint.outbound.excuse(stall, now),
        }
        // The host may have given this path up meanwhile, and go on by another before this one has been read.
        if stall >= GIVEN_UP_AFTER {
            self.protocol.input_is_delayed(stall, now);
            if matches!(&self.link, Link::Tcp(stream) if stream.has_peer_closed(sockets)) {
                self.note(Err(Cause::PeerClosed));
            }
        }
    }

    #[inline]
    pub(super) fn poll(
        &mut self,
        storage: &mut Storage,
        ring: &mut impl Ring,
        eager: &mut Eager,
        descriptors: &mut DescriptorCounts,
    ) -> Progress {
        let now = storage.now();
        let mut progress = Progress::default();
        if !matches!(self.phase, Phase::Closing(_)) {
            if self.failure.is_none() {
                let result = self.serve(storage, ring, eager, descriptors);
                self.note(result.map(|served| progress = served));
                if self.pause.is_some() {
                    progress.paused |= self.come_to_rest(ring, &mut eager.spares);
                }
            }
            let Some(cause) = self.reason_to_close(now) else { return progress };
            progress.began_closing = Some(match &self.link {
                Link::Tcp(stream) => stream.explain(cause),
                Link::Rdma(_) => cause,
            });
            self.phase = Phase::Closing(now + self.deadlines.drain);
            self.protocol.close(storage);
            match &mut self.link {
                Link::Tcp(stream) => stream.cancel(ring, &mut eager.spares),
                Link::Rdma(endpoint) => endpoint.outbound.unstage(),
            }
        }
        progress.closed = self.drain(storage);
        progress
    }

    #[inline]
    fn serve(
        &mut self,
        storage: &mut Storage,
        ring: &mut impl Ring,
        eager: &mut Eager,
        descriptors: &mut DescriptorCounts,
    ) -> Result<Progress, Cause> {
        match &mut self.link {
            Link::Tcp(stream) => {
                storage.allow_loans(stream.outbound.takes_loans());
                let served = serve_stream(&mut self.protocol, stream, storage, ring);
                storage.allow_loans(false);
                let now = storage.now();
                served.and(stream.send_at_once(ring, &mut storage.pool, now))?;
                let has_new_input = stream.inbound.is_pause_ending()
                    && !self.protocol.is_amid_pdu()
                    && stream.put_input_in_order(ring, &mut eager.spares);
                if has_new_input {
                    note_set_aside_wait(self.set_aside_since.take(), &mut self.protocol, now);
                }
                let admit = eager.admit();
                let eager = stream.flush(ring, &mut eager.spares, admit, now)?;
                Ok(Progress { eager, paused: stream.outbound.take_pause() || has_new_input, ..Progress::default() })
            }
            Link::Rdma(endpoint) => {
                check_kept_input(endpoint.inbound.copied_bytes(), &self.protocol)?;
                let served = self.protocol.poll_endpoint(endpoint, storage, descriptors);
                storage.pool.put_away();
                served?;
                endpoint.flush(storage.now()).map(|()| Progress::default())
            }
        }
    }

    #[inline]
    fn reason_to_close(&mut self, now: Time) -> Option<Cause> {
        let Some(ended) = self.protocol.ended() else { return self.failure };
        let deadline = if let Phase::Lingering(deadline) = self.phase { deadline } else { now + LINGER };
        self.phase = Phase::Lingering(deadline);
        let delivered = match &self.link {
            Link::Tcp(stream) => stream.has_sent_all() && self.protocol.is_idle(),
            // A disconnect can overtake our last message inside the host, so the host is left to go first.
            Link::Rdma(endpoint) => ended == Cause::Shutdown && endpoint.outbound.is_idle(),
        };
        (delivered || self.failure.is_some() || now >= deadline).then_some(ended)
    }

    /// Gives back the buffers that nothing else can touch, and says whether the core is done with the connection.
    fn drain(&mut self, storage: &mut Storage) -> bool {
        match &mut self.link {
            // A cancelled socket operation always ends, so this needs no deadline.
            Link::Tcp(stream) if !stream.is_drained() => false,
            Link::Tcp(stream) => {
                stream.discard_unsent(&mut storage.pool);
                if let Some(buffer) = self.protocol.take_buffer() {
                    storage.pool.give(buffer);
                }
                true
            }
            Link::Rdma(endpoint) => {
                while let Some(retired) = endpoint.outbound.next_retired() {
                    storage.pool.give(retired.buffer);
                }
                endpoint.advance_drain(storage.now());
                endpoint.is_drained() || matches!(self.phase, Phase::Closing(deadline) if storage.now() >= deadline)
            }
        }
    }
}

/// `bytes` are those that a connection has taken from its host, and keeps on the heap.
#[inline]
pub(super) fn check_kept_input(bytes: usize, protocol: &Protocol) -> Result<(), Cause> {
    if bytes > MOST_KEPT_WITHOUT_TARGET && !protocol.has_target() {
        return Err(Cause::Protocol("it sent over 64 KiB at once, and has not logged in to a target"));
    }
    Ok(())
}

/// Polls the protocol, and again after each piece of bulk data that the socket has ready for it.
#[inline]
fn serve_stream(
    protocol: &mut Protocol,
    stream: &mut Stream,
    storage: &mut Storage,
    sockets: &mut impl Sockets,
) -> Result<(), Cause> {
    let now = storage.now();
    let before_answering = protocol.bulk_bytes_before_answering();
    let mut taken = 0;
    loop {
        protocol.poll_stream(stream, storage)?;
        let mut received = Ok(0);
        let has_received = stream.inbound.is_exhausted()
            && protocol.receive_bulk(storage, |room| {
                if taken >= BULK_BYTES_IN_A_POLL || (taken >= before_answering && stream.outbound.has_answers()) {
                    stream.inbound.expect_bulk();
                } else {
                    received = stream.receive_bulk(sockets, room, now);
                }
                received.unwrap_or(0)
            });
        if !has_received {
            return received.map(drop);
        }
        taken += received.unwrap_or(0);
    }
}
