//! A connection's received bytes.
//!
//! A receive normally waits in the core's ring, on the connection's own small receive buffer. A connection is *eager*
//! instead while more is likely to be there at once: the core then tries its socket in each turn, with a wide receive
//! buffer on loan.
//!
//! Bulk data passes through neither. It is received straight into its I/O buffer, with only the headers behind it.

use tiderace_reactor::{Cause, Errno, Handle, Sockets, Time, narrow, resident, wide};

use crate::unread::Unread;

const OWN_BYTES: usize = 20 << 10;
/// A receive buffer grows from this into its capacity, so that an idle connection touches little memory.
const FIRST_BYTES: usize = 2 << 10;
/// A wider one was no faster.
const WIDE_BYTES: usize = 128 << 10;
/// What is received at once where bulk data is likely to follow. It holds the commands of a busy host.
const HEADERS_BYTES: usize = FIRST_BYTES;

/// A core's wide receive buffers.
pub struct Spares(Vec<Vec<u8>>);

impl Spares {
    pub const COUNT: usize = 4;

    pub fn new() -> Self {
        let receive_buffer = |_| {
            let mut bytes = resident(WIDE_BYTES);
            bytes.resize(WIDE_BYTES, 0);
            bytes
        };
        Self((0..Self::COUNT).map(receive_buffer).collect())
    }
}

impl Default for Spares {
    fn default() -> Self {
        Self::new()
    }
}

/// Which connections the core has room to try in each turn.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Admit {
    None,
    /// Those whose last receive would have filled their own receive buffer.
    Backlogged,
    /// Also those that have only just received.
    Recent,
}

/// For an upgrade.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pause {
    Off,
    On,
    /// What has been set aside has yet to get back in front of the input, which it can only between two PDUs.
    Ending,
}

pub struct Inbound {
    /// `None` while the kernel has it.
    receive_buffer: Option<Vec<u8>>,
    /// The connection's own, while `receive_buffer` is on loan.
    own_buffer: Option<Vec<u8>>,
    start: usize,
    end: usize,
    wants_more: bool,
    eager: bool,
    backlogged: bool,
    /// Bulk data has come, and no run of small messages since.
    expects_bulk: bool,
    received_at: Time,
    pause: Pause,
    left_over: Unread,
}

impl Inbound {
    /// A protocol may wait for this many bytes to be unread at once, and no more.
    pub const LONGEST_WAIT: usize = OWN_BYTES / 2;
    /// A PDU with this much data is worth a system call of its own, to save a copy.
    pub const BULK_BYTES: usize = 32 << 10;

    pub(crate) fn new() -> Self {
        let mut receive_buffer = Vec::with_capacity(OWN_BYTES);
        receive_buffer.resize(FIRST_BYTES, 0);
        Self {
            receive_buffer: Some(receive_buffer),
            own_buffer: None,
            start: 0,
            end: 0,
            wants_more: false,
            eager: false,
            backlogged: false,
            expects_bulk: false,
            received_at: Time::ZERO,
            pause: Pause::Off,
            left_over: Unread::default(),
        }
    }

    #[inline]
    pub fn unread(&self) -> &[u8] {
        self.receive_buffer.as_ref().map_or(&[], |receive_buffer| &receive_buffer[self.start..self.end])
    }

    #[inline]
    pub fn consume(&mut self, bytes: usize) {
        assert!(bytes <= self.end - self.start);
        self.start += bytes;
    }

    /// Nothing is received until this is called, which is how a protocol pushes back.
    #[inline]
    pub fn want_more(&mut self) {
        self.wants_more = self.receive_buffer.is_some() && !self.eager;
    }

    #[inline]
    pub(crate) fn received(&mut self, receive_buffer: Vec<u8>, bytes: u32, now: Time) {
        self.receive_buffer = Some(receive_buffer);
        self.received_at = now;
        self.count(bytes);
    }

    #[inline]
    fn count(&mut self, bytes: u32) {
        self.end += wide(bytes);
        self.backlogged = self.end >= OWN_BYTES;
        if self.end >= FIRST_BYTES {
            let own = self.own_buffer.as_mut().or(self.receive_buffer.as_mut());
            if let Some(own) = own {
                own.resize(OWN_BYTES, 0);
            }
        }
    }

    /// Moves the unread bytes to the start of `other`, and gives the receive buffer that they were in.
    fn exchange(&mut self, mut other: Vec<u8>) -> Option<Vec<u8>> {
        let unread = self.unread();
        other[..unread.len()].copy_from_slice(unread);
        self.end = unread.len();
        self.start = 0;
        self.receive_buffer.replace(other)
    }

    fn end_loan(&mut self, spares: &mut Spares) {
        if let Some(own) = self.own_buffer.take()
            && let Some(loaned) = self.exchange(own)
        {
            spares.0.push(loaned);
        }
    }

    /// Starts the receive that is due, or says that the connection has become eager.
    #[inline]
    pub(crate) fn flush<S: Sockets>(
        &mut self,
        sockets: &mut S,
        socket: &Handle,
        owner: u16,
        spares: &mut Spares,
        admit: Admit,
        now: Time,
    ) -> bool {
        if !self.wants_more {
            return false;
        }
        self.wants_more = false;
        debug_assert!(self.end - self.start <= Self::LONGEST_WAIT);
        self.eager = match admit {
            Admit::None => false,
            Admit::Backlogged => self.backlogged,
            Admit::Recent => self.backlogged || now.since(self.received_at) < S::SPIN,
        };
        if !self.eager {
            self.end_loan(spares);
        } else if self.own_buffer.is_none() {
            self.own_buffer = spares.0.pop().and_then(|spare| self.exchange(spare));
        }
        if let Some(receive_buffer) = &mut self.receive_buffer {
            receive_buffer.copy_within(self.start..self.end, 0);
        }
        self.end -= self.start;
        self.start = 0;
        if !self.eager
            && let Some(receive_buffer) = self.receive_buffer.take()
        {
            sockets.receive(socket, owner, receive_buffer, self.end);
        }
        self.eager
    }

    /// `None` while the connection stays eager. Otherwise it needs a poll.
    #[inline]
    pub(crate) fn try_socket<S: Sockets>(
        &mut self,
        sockets: &mut S,
        socket: &Handle,
        may_spin: bool,
        now: Time,
    ) -> Option<Result<u32, Errno>> {
        let receive_buffer = match &mut self.receive_buffer {
            Some(receive_buffer) if self.eager => receive_buffer,
            _ => return Some(Err(Errno::AGAIN)),
        };
        let mut room = &mut receive_buffer[self.end..];
        if self.expects_bulk && room.len() > HEADERS_BYTES {
            room = &mut room[..HEADERS_BYTES];
        }
        let result = sockets.receive_now(socket, room);
        self.expects_bulk &= result != Ok(narrow(room.len()));
        if result == Err(Errno::AGAIN) && may_spin && now.since(self.received_at) < S::SPIN {
            return None;
        }
        self.count(result.unwrap_or(0));
        self.eager = false;
        self.received_at = if result.is_ok() { now } else { Time::ZERO };
        Some(result)
    }

    /// Whether the protocol has taken all that has come, and wants more.
    #[inline]
    pub fn is_exhausted(&self) -> bool {
        self.wants_more && self.start == self.end && self.left_over.to_replay.is_empty()
    }

    /// The protocol is in the middle of bulk data, and the socket is likely to have more of it.
    pub fn expect_bulk(&mut self) {
        self.expects_bulk = true;
        self.backlogged = true;
    }

    /// Receives into `room`, and on into the receive buffer. Only for a connection that [is exhausted](Self::is_exhausted).
    pub(crate) fn receive_bulk(
        &mut self,
        sockets: &mut impl Sockets,
        socket: &Handle,
        room: &mut [u8],
        now: Time,
    ) -> Result<u32, Errno> {
        let receive_buffer = self.receive_buffer.as_mut().ok_or(Errno::AGAIN)?;
        let result = sockets.receive_now_in_two(socket, room, &mut receive_buffer[..HEADERS_BYTES]);
        let len = wide(result.unwrap_or(0));
        self.start = 0;
        self.end = 0;
        self.count(narrow(len.saturating_sub(room.len())));
        self.backlogged = len >= room.len();
        self.expects_bulk = self.end < HEADERS_BYTES;
        if len > 0 {
            self.wants_more = false;
            self.received_at = now;
        }
        result
    }

    pub(crate) fn is_home(&self) -> bool {
        self.receive_buffer.is_some()
    }

    /// Nothing more is read.
    pub(crate) fn discard(&mut self, spares: &mut Spares) {
        self.start = self.end;
        self.eager = false;
        self.end_loan(spares);
    }
}

/// The pause of an upgrade.
impl Inbound {
    /// The protocol is then to finish its open commands, and to begin no other.
    #[inline]
    pub fn is_paused(&self) -> bool {
        self.pause != Pause::Off
    }

    /// The protocol is then to finish the PDU that it is in, and to begin no other.
    #[inline]
    pub fn is_pause_ending(&self) -> bool {
        self.pause == Pause::Ending
    }

    /// Whether the unread bytes start inside a PDU that is being set aside.
    pub fn is_setting_aside(&self) -> bool {
        self.left_over.missing > 0
    }

    /// Keeps the PDU of this length that the unread bytes start with, to be read after the pause. [`Self::set_more_aside`] must follow.
    pub fn set_aside(&mut self, pdu_bytes: usize) {
        self.left_over.missing = pdu_bytes;
    }

    /// Says how many bytes to consume.
    pub fn set_more_aside(&mut self) -> Result<usize, Cause> {
        let unread =
            self.receive_buffer.as_ref().map_or(&[][..], |receive_buffer| &receive_buffer[self.start..self.end]);
        self.left_over.set_more_aside(unread)
    }

    /// How much input it keeps outside its receive buffer.
    pub fn left_over_bytes(&self) -> usize {
        self.left_over.bytes()
    }

    pub(crate) fn set_pause(&mut self, pause: Pause) {
        self.pause = pause;
    }

    pub(crate) fn has_set_aside(&self) -> bool {
        !self.left_over.set_aside.is_empty()
    }

    /// Moves all that has not been acted on out of the receive buffer, which must be home.
    pub(crate) fn put_away(&mut self, spares: &mut Spares) {
        if let Some(receive_buffer) = &self.receive_buffer {
            self.left_over.gather(&receive_buffer[self.start..self.end]);
        }
        self.wants_more = false;
        self.discard(spares);
    }

    /// What has been [put away](Self::put_away).
    pub(crate) fn left_over(&self) -> Vec<u8> {
        self.left_over.to_replay.clone().into()
    }

    pub(crate) fn begin_with(&mut self, input: Vec<u8>) {
        self.left_over.to_replay = input.into();
    }

    /// Whether the next input is left over from a pause, and not in the socket.
    #[inline]
    pub(crate) fn must_replay(&self) -> bool {
        self.wants_more && !self.left_over.to_replay.is_empty()
    }

    #[cold]
    pub(crate) fn replay(&mut self) {
        let Some(receive_buffer) = &mut self.receive_buffer else { return };
        receive_buffer.resize(receive_buffer.len().max(OWN_BYTES), 0);
        receive_buffer.copy_within(self.start..self.end, 0);
        self.end -= self.start;
        self.start = 0;
        self.end += self.left_over.replay(&mut receive_buffer[self.end..]);
        self.wants_more = false;
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::fd::OwnedFd;
    use std::os::unix::net::UnixStream;

    use tiderace_reactor::Uring;

    use super::*;

    /// A receive without room would look like the end of the stream.
    #[test]
    fn what_comes_behind_bulk_data_leaves_room_for_the_next_receive() {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        let socket = Handle::from(OwnedFd::from(ours));
        theirs.write_all(&[[1; 4096], [2; 4096]].concat()).unwrap();
        let mut inbound = Inbound::new();
        let mut room = [0; 4096];
        let received = inbound.receive_bulk(&mut Uring::new(1).unwrap(), &socket, &mut room, Time::ZERO);
        assert_eq!(received, Ok(narrow(4096 + HEADERS_BYTES)));
        assert!(room == [1; 4096] && inbound.unread() == [2; HEADERS_BYTES]);
        assert!(inbound.receive_buffer.unwrap().len() > Inbound::LONGEST_WAIT);
    }
}
