//! One connection's bytes, on the data core that owns it.
//!
//! A protocol reads from [`Inbound`] and writes to [`Outbound`] without doing any I/O. After its poll, all of that goes in
//! one send: by [`Stream::send_at_once`], or else by [`Stream::flush`], which also starts a receive.

use std::cell::Cell;
use std::os::fd::AsFd;
use std::time::Duration;

use tiderace_reactor::{CHUNK_BYTES, Cause, Errno, Gather, Handle, Pool, Ring, Sockets, Time, wide};
use tiderace_tls::{Records, kernel};

use crate::inbound::Pause;
use crate::tls::{Decrypting, Tls};
use crate::{Admit, Inbound, Spares};

/// A batch's headers and small messages.
const COPIED_BYTES: usize = 12 << 10;
/// Enough for the answers to a full window of 128 reads.
const PIECES: usize = 260;
/// A send copies its batch on the core, so this bounds a turn. With one more short read it just fills eight packets.
const BATCH_BYTES: usize = 484 << 10;
/// Whole chunks go beyond that, since sends of only four can cost a tenth of their rate.
const LEAST_BUFFERS: usize = 8;
/// A batch of this much is sent while its buffers are still in the CPU's cache, and the host works on it meanwhile.
/// With one more small read it just fills two of the kernel's 64 KiB packets.
const WORTH_SENDING_BYTES: usize = 122 << 10;
/// A batch of this much goes through the ring at the end of the turn, so that a disk has its next chunks meanwhile.
const LONG_BATCH_BYTES: usize = wide(CHUNK_BYTES);
/// So that input always moves on. Long reads gain nothing from an early send.
const LEAST_TAKEN: usize = 8;
/// Longer than the gaps in a busy host's bulk data.
const BULK_GAP: Duration = Duration::from_millis(1);

pub struct Outbound {
    filling: Box<Gather>,
    /// The other batch; `None` while the kernel has it. It may be partly sent.
    draining: Option<Box<Gather>>,
    progress_at: Time,
    has_paused_input: bool,
    /// Something may be waiting for room.
    has_refused: Cell<bool>,
    /// The socket has taken all of the last send, which was a long one. Only then is a long batch worth the buffers that it holds.
    keeps_up: bool,
}

impl Outbound {
    /// The most that one message may copy.
    pub const LONGEST_COPY: usize = COPIED_BYTES;

    /// Whether a message of `copied_bytes`, around at most one piece of data, fits the batch.
    #[inline]
    pub fn has_room(&self, copied_bytes: usize) -> bool {
        let may_grow = self.keeps_up && self.filling.buffers() < LEAST_BUFFERS;
        let has_room = self.filling.has_room(copied_bytes) && (self.filling.unsent() < BATCH_BYTES || may_grow);
        if !has_room {
            self.has_refused.set(true);
        }
        has_room
    }

    /// Ask with how many messages this turn has taken. After `true`, leave the rest for the next, so that the batch goes
    /// first. A batch with lent data goes after `lent_reads` messages.
    ///
    /// Input never waits for a send that is under way, as the host may not read before it has written.
    #[inline]
    pub fn pauses_input(&mut self, taken: usize, lent_reads: usize) -> bool {
        let least_taken = if self.filling.has_loans() { lent_reads } else { LEAST_TAKEN };
        if self.filling.unsent() < WORTH_SENDING_BYTES || taken < least_taken {
            return false;
        }
        self.has_paused_input = self.is_drained();
        self.has_paused_input
    }

    /// Whether the connection needs a poll in the next turn.
    #[inline]
    pub fn take_pause(&mut self) -> bool {
        std::mem::take(&mut self.has_paused_input)
    }

    /// Whether the socket is likely to take the next batch at once, so that it pays to [lend](Stream::send_at_once) it data.
    #[inline]
    pub fn takes_loans(&self) -> bool {
        self.keeps_up && self.is_drained()
    }

    #[inline]
    fn is_drained(&self) -> bool {
        self.draining.as_ref().is_some_and(|batch| batch.unsent() == 0)
    }

    pub fn room_for_copies(&self) -> usize {
        self.filling.room_for_copies()
    }

    #[inline]
    pub fn batch(&mut self) -> &mut Gather {
        &mut self.filling
    }

    /// Whether this poll, or an earlier one, has left something to send.
    #[inline]
    pub fn has_answers(&self) -> bool {
        self.filling.unsent() > 0
    }

    /// The socket has just taken `sent` bytes of the batch.
    #[inline]
    fn take_back(&mut self, mut batch: Box<Gather>, sent: usize, pool: &mut Pool, now: Time) {
        self.keeps_up = sent >= WORTH_SENDING_BYTES && batch.unsent() == 0;
        if batch.unsent() == 0 {
            batch.clear(pool);
        } else {
            batch.settle();
        }
        self.draining = Some(batch);
        self.progress_at = now;
    }
}

pub struct Stream {
    socket: Handle,
    /// The slot that completions are addressed to.
    owner: u16,
    pub inbound: Inbound,
    pub outbound: Outbound,
    /// Only where we make the records. A socket with kernel TLS is used like any other.
    tls: Option<Box<Tls>>,
    /// The earliest time at which the peer can have been silent for too long.
    ask_at: Time,
    /// Until then the peer counts as sending bulk data.
    bulk_until: Time,
}

impl Stream {
    pub fn new(socket: Handle, owner: u16, records: Option<Records>) -> Self {
        let batch = || Box::new(Gather::new(COPIED_BYTES, PIECES));
        Self {
            socket,
            owner,
            inbound: Inbound::new(),
            outbound: Outbound {
                filling: batch(),
                draining: Some(batch()),
                progress_at: Time::ZERO,
                has_paused_input: false,
                has_refused: Cell::new(false),
                keeps_up: false,
            },
            tls: records.map(Tls::new),
            ask_at: Time::ZERO,
            bulk_until: Time::ZERO,
        }
    }

    pub fn received(&mut self, receive_buffer: Vec<u8>, result: Result<u32, Errno>, now: Time) -> Result<(), Cause> {
        let (receive_buffer, result) = match &mut self.tls {
            None => (receive_buffer, result),
            Some(tls) => tls.received(receive_buffer, result),
        };
        self.inbound.received(receive_buffer, result.unwrap_or(0), now);
        judge_receive(result)
    }

    /// Tries an eager connection's socket. `None` while it stays eager; otherwise it needs a poll.
    #[inline]
    pub fn try_socket(&mut self, sockets: &mut impl Sockets, may_spin: bool, now: Time) -> Option<Result<(), Cause>> {
        self.hasten_acks(sockets, now);
        let result = match &mut self.tls {
            None => self.inbound.try_socket(sockets, &self.socket, may_spin, now),
            Some(tls) => self.inbound.try_socket(&mut Decrypting { sockets, tls }, &self.socket, may_spin, now),
        };
        result.map(judge_receive)
    }

    /// Receives bulk data into `room` without waiting, and says how much. What is behind it becomes unread input.
    pub fn receive_bulk(&mut self, sockets: &mut impl Sockets, room: &mut [u8], now: Time) -> Result<usize, Cause> {
        self.bulk_until = now + BULK_GAP;
        self.hasten_acks(sockets, now);
        let result = match &mut self.tls {
            None => self.inbound.receive_bulk(sockets, &self.socket, room, now),
            Some(tls) => self.inbound.receive_bulk(&mut Decrypting { sockets, tls }, &self.socket, room, now),
        };
        judge_receive(result).map(|()| wide(result.unwrap_or(0)).min(room.len()))
    }

    /// A host that paces its bulk data, as with BBR, goes by how fast that is acknowledged. Short commands are better
    /// acknowledged by their answers.
    #[inline]
    fn hasten_acks(&self, sockets: &mut impl Sockets, now: Time) {
        if now < self.bulk_until {
            sockets.acknowledge_at_once(&self.socket);
        }
    }

    pub fn sent(
        &mut self,
        mut batch: Box<Gather>,
        result: Result<u32, Errno>,
        pool: &mut Pool,
        now: Time,
    ) -> Result<(), Cause> {
        let sent = wide(result.unwrap_or(0));
        match &mut self.tls {
            None => {
                batch.mark_sent(sent);
                self.outbound.take_back(batch, sent, pool, now);
            }
            Some(tls) => self.outbound.take_back(tls.sent(batch, sent), 0, pool, now),
        }
        match result {
            Ok(_) => Ok(()),
            Err(errno) => judge_errno(errno),
        }
    }

    /// Sends a short batch, or one that has lent data, without the ring. What the socket does not take of a loan is copied,
    /// so no write waits for the peer.
    #[inline]
    pub fn send_at_once(&mut self, sockets: &mut impl Sockets, pool: &mut Pool, now: Time) -> Result<(), Cause> {
        if self.tls.is_some() {
            return self.send_records(sockets, pool, now);
        }
        let outbound = &mut self.outbound;
        if !outbound.filling.has_loans() && !(1..LONG_BATCH_BYTES).contains(&outbound.filling.unsent()) {
            return Ok(());
        }
        let Some(empty) = outbound.draining.take_if(|batch| batch.unsent() == 0) else {
            outbound.filling.settle();
            return Ok(());
        };
        let mut batch = std::mem::replace(&mut outbound.filling, empty);
        let result = sockets.send_now(&self.socket, &mut batch);
        // No completion follows, to wake what has been waiting for room.
        outbound.has_paused_input |= outbound.has_refused.take();
        self.sent(batch, result, pool, now)
    }

    /// With our own TLS every batch goes like this, since it is encrypted in pieces that stay in the CPU's cache.
    #[inline(never)]
    fn send_records(&mut self, sockets: &mut impl Sockets, pool: &mut Pool, now: Time) -> Result<(), Cause> {
        let mut outcome = Ok(());
        if !self.has_sent_all()
            && let Some(tls) = &mut self.tls
            && let Some(mut batch) = self.outbound.draining.take()
        {
            let outbound = &mut self.outbound;
            if batch.unsent() == 0 {
                std::mem::swap(&mut batch, &mut outbound.filling);
            }
            let bytes = batch.unsent();
            outbound.progress_at = now;
            // No completion may follow, to wake what has been waiting for room.
            outbound.has_paused_input |= outbound.has_refused.take() || outbound.has_answers();
            if let Some((batch, result)) = tls.send(sockets, &self.socket, self.owner, batch, pool) {
                outcome = result;
                outbound.take_back(batch, bytes, pool, now);
            }
        }
        self.outbound.filling.settle();
        outcome
    }

    /// Whether the socket has all that the protocol has said.
    pub fn has_sent_all(&self) -> bool {
        !self.outbound.has_answers()
            && self.outbound.is_drained()
            && !self.tls.as_ref().is_some_and(|tls| tls.has_unsent())
    }

    /// Starts the send and the receive that are due. Says whether the connection has become eager instead.
    #[inline]
    pub fn flush(
        &mut self,
        sockets: &mut impl Sockets,
        spares: &mut Spares,
        admit: Admit,
        now: Time,
    ) -> Result<bool, Cause> {
        let outbound = &mut self.outbound;
        if self.tls.is_none()
            && let Some(mut batch) = outbound.draining.take_if(|batch| batch.unsent() + outbound.filling.unsent() > 0)
        {
            if batch.unsent() == 0 {
                std::mem::swap(&mut batch, &mut outbound.filling);
            }
            outbound.progress_at = now;
            sockets.send(&self.socket, self.owner, batch);
        }
        if self.inbound.must_replay() {
            self.inbound.replay();
            outbound.has_paused_input = true;
        }
        let Some(tls) = &mut self.tls else {
            return Ok(self.inbound.flush(sockets, &self.socket, self.owner, spares, admit, now));
        };
        let is_eager =
            self.inbound.flush(&mut Decrypting { sockets, tls }, &self.socket, self.owner, spares, admit, now);
        if let Some((receive_buffer, result)) = tls.take_ready_input() {
            self.inbound.received(receive_buffer, result.unwrap_or(0), now);
            outbound.has_paused_input = true;
            judge_receive(result)?;
        }
        Ok(is_eager)
    }

    /// Kernel TLS fails a receive in the same way for each record that is not data. This looks which it was.
    #[cold]
    pub fn explain(&self, cause: Cause) -> Cause {
        match cause {
            Cause::Socket(Errno::IO) if kernel::is_at_handshake_record(self.socket.as_fd()) => Cause::Refused(
                "the host has changed its TLS keys, which kernel TLS does not follow; set kernel_tls = false for the port",
            ),
            Cause::Socket(Errno::IO) => Cause::PeerClosed,
            _ => cause,
        }
    }

    /// How long a send has been waiting for the peer to take any of it.
    pub fn stalled_for(&self, now: Time) -> Duration {
        if self.outbound.draining.is_some() { Duration::ZERO } else { now.since(self.outbound.progress_at) }
    }

    /// Whether the peer's TCP has answered nothing for `limit`. Keep-alives see to it that it is asked.
    pub fn is_peer_gone(&mut self, sockets: &mut impl Sockets, limit: Duration, now: Time) -> bool {
        if now < self.ask_at {
            return false;
        }
        let peer = sockets.peer(&self.socket);
        self.ask_at = now + limit.saturating_sub(peer.silent_for);
        peer.silent_for >= limit && peer.is_overdue
    }

    pub fn has_peer_closed(&self, sockets: &mut impl Sockets) -> bool {
        sockets.peer(&self.socket).has_closed
    }

    /// See [`Time::excuse`].
    pub fn excuse(&mut self, stall: Duration, now: Time) {
        self.outbound.progress_at.excuse(stall, now);
    }

    /// Ends the receive and send in flight. Do not flush after this.
    pub fn cancel(&mut self, ring: &mut impl Ring, spares: &mut Spares) {
        self.inbound.discard(spares);
        ring.cancel(self.socket.descriptor());
    }

    /// Whether the kernel has given back all that it was lent.
    pub fn is_drained(&self) -> bool {
        self.inbound.is_home() && self.outbound.draining.is_some()
    }

    /// Gives back the buffers of messages that will never be sent.
    pub fn discard_unsent(&mut self, pool: &mut Pool) {
        self.outbound.filling.clear(pool);
        if let Some(batch) = &mut self.outbound.draining {
            batch.clear(pool);
        }
    }
}

/// The pause of an upgrade.
impl Stream {
    /// For a socket from which another process has read `input` already.
    pub fn taken_over(socket: Handle, owner: u16, records: Option<Records>, input: Vec<u8>) -> Self {
        let mut stream = Self::new(socket, owner, records);
        stream.inbound.begin_with(input);
        stream
    }

    pub fn pause(&mut self) {
        self.inbound.set_pause(Pause::On);
    }

    /// Whether no receive is in the ring.
    pub fn is_receive_buffer_home(&self) -> bool {
        self.inbound.is_home()
    }

    /// Ends the receive in flight, and leaves the socket alone until the protocol wants more. Says whether that is done.
    /// If not, a completion follows.
    pub fn stop_receiving(&mut self, ring: &mut impl Ring, spares: &mut Spares) -> bool {
        if self.inbound.is_home() {
            self.inbound.put_away(spares);
        } else {
            ring.cancel(self.socket.descriptor());
        }
        self.inbound.is_home()
    }

    /// If the pause [is still ending](Inbound::is_pause_ending) after this, [`Self::put_input_in_order`] must follow.
    pub fn end_pause(&mut self) {
        self.inbound.set_pause(if self.inbound.has_set_aside() { Pause::Ending } else { Pause::Off });
    }

    /// Puts what has been set aside in front of the input. The protocol must be between two PDUs, or it would take that
    /// for their data. Says whether that is done. If not, a completion follows.
    #[cold]
    pub fn put_input_in_order(&mut self, ring: &mut impl Ring, spares: &mut Spares) -> bool {
        let is_done = self.stop_receiving(ring, spares);
        if is_done {
            self.inbound.set_pause(Pause::Off);
        }
        is_done
    }

    /// The socket, and the input that has been taken from it and not acted on. Only after [`Self::stop_receiving`].
    pub fn to_hand_over(&self) -> (&Handle, Vec<u8>) {
        let mut input = self.inbound.left_over();
        input.extend_from_slice(self.records().map_or(&[], Records::decrypted));
        (&self.socket, input)
    }

    pub fn records(&self) -> Option<&Records> {
        self.tls.as_ref().map(|tls| &tls.records)
    }

    pub fn into_socket(self) -> Handle {
        self.socket
    }
}

fn judge_receive(result: Result<u32, Errno>) -> Result<(), Cause> {
    match result {
        Ok(0) => Err(Cause::PeerClosed),
        Ok(_) => Ok(()),
        Err(errno) => judge_errno(errno),
    }
}

/// `Ok` if the call is only to be made again.
pub fn judge_errno(errno: Errno) -> Result<(), Cause> {
    match errno {
        // We cancel only to close or to pause.
        Errno::INTR | Errno::AGAIN | Errno::CANCELED => Ok(()),
        Errno::CONNRESET | Errno::PIPE => Err(Cause::PeerClosed),
        Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::NETUNREACH => Err(Cause::PeerSilent),
        // A TCP socket in the clear gives none of these.
        Errno::BADMSG | Errno::MSGSIZE => {
            Err(Cause::Protocol("a TLS record does not decrypt; the network is corrupting or forging data"))
        }
        Errno::PROTO => Err(Cause::Protocol("a TLS record holds neither data nor a KeyUpdate")),
        _ => Err(Cause::Socket(errno)),
    }
}
