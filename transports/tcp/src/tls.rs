//! A stream whose TLS records are made in user space.
//!
//! All else in a stream deals in plaintext. This stands between that and the socket, with one buffer of ciphertext for
//! each direction.

use std::time::Duration;

use tiderace_reactor::{Cause, Errno, Gather, Handle, Pool, Sockets, TcpPeer, narrow, wide};
use tiderace_tls::{HEADER_BYTES, MAX_PLAINTEXT_BYTES, OVERHEAD_BYTES, RecordError, Records};

use crate::judge_errno;

/// For one send. It just fills one of the kernel's 64 KiB packets, which the host decrypts while we encrypt the next.
const SEALED_BYTES: usize = 63 << 10;
/// Enough to fill the widest room, and a bound where a host sends records without data.
const RECEIVES_IN_A_CALL: usize = 2;

pub(crate) struct Tls {
    pub records: Records,
    /// Records to send. `None` while the kernel has them.
    sealed: Option<Box<Gather>>,
    /// The batch that they came from, meanwhile.
    waiting_batch: Option<Box<Gather>>,
    /// The stream's receive buffer and where its room starts, from [`Sockets::receive`] until there is plaintext for it.
    waiting_buffer: Option<(Vec<u8>, usize)>,
    /// That receive has not gone to the ring, since what it waits for has come already.
    has_input_ready: bool,
}

/// As kernel TLS would fail a receive.
fn as_receive(read: Result<usize, RecordError>) -> Result<u32, Errno> {
    match read {
        Ok(0) => Err(Errno::AGAIN),
        Ok(len) => Ok(narrow(len)),
        Err(RecordError::Closed) => Ok(0),
        Err(RecordError::Forged) => Err(Errno::BADMSG),
        Err(RecordError::Unexpected) => Err(Errno::PROTO),
    }
}

impl Tls {
    pub fn new(records: Records) -> Box<Self> {
        let sealed = Some(Box::new(Gather::new(SEALED_BYTES, 1)));
        Box::new(Self { records, sealed, waiting_batch: None, waiting_buffer: None, has_input_ready: false })
    }

    /// Whether records wait for the socket.
    pub fn has_unsent(&self) -> bool {
        self.sealed.as_ref().is_none_or(|sealed| sealed.unsent() > 0)
    }

    /// Sends what the socket takes at once. Gives the batch back if that was all of it, or the socket has failed. Otherwise
    /// a send is in the ring, and [`Self::sent`] gives the batch back.
    pub fn send(
        &mut self,
        sockets: &mut impl Sockets,
        socket: &Handle,
        owner: u16,
        mut batch: Box<Gather>,
        pool: &mut Pool,
    ) -> Option<(Box<Gather>, Result<(), Cause>)> {
        let mut sealed = self.sealed.take().expect("a stream has its batch only while no send is in the ring");
        let mut outcome = Ok(());
        while outcome.is_ok() && sealed.unsent() + batch.unsent() > 0 {
            if sealed.unsent() == 0 {
                sealed.clear(pool);
                self.seal(&mut batch, &mut sealed);
            }
            let sent = sockets.send_now(socket, &mut sealed);
            outcome = sent.map(|bytes| sealed.mark_sent(wide(bytes))).or_else(judge_errno);
            if outcome.is_ok() && sealed.unsent() > 0 {
                batch.settle();
                self.waiting_batch = Some(batch);
                sockets.send(socket, owner, sealed);
                return None;
            }
        }
        self.sealed = Some(sealed);
        Some((batch, outcome))
    }

    fn seal(&mut self, batch: &mut Gather, sealed: &mut Gather) {
        if let Some(record) = self.records.key_update() {
            sealed.push_bytes(&record);
        }
        loop {
            let room = sealed.room_for_copies().saturating_sub(OVERHEAD_BYTES);
            let len = batch.unsent().min(MAX_PLAINTEXT_BYTES).min(room);
            if len == 0 {
                return;
            }
            let record = sealed.push_zeroes(len + OVERHEAD_BYTES);
            batch.copy_unsent(&mut record[HEADER_BYTES..][..len]);
            batch.mark_sent(len);
            self.records.seal(record);
        }
    }

    /// A send in the ring has ended. Gives the batch that has waited for it.
    pub fn sent(&mut self, mut sealed: Box<Gather>, bytes: usize) -> Box<Gather> {
        sealed.mark_sent(bytes);
        self.sealed = Some(sealed);
        self.waiting_batch.take().expect("a batch waits for each send in the ring")
    }

    /// A receive in the ring has ended. Gives what it would have given without TLS.
    pub fn received(&mut self, ciphertext: Vec<u8>, result: Result<u32, Errno>) -> (Vec<u8>, Result<u32, Errno>) {
        self.records.take_buffer_back(ciphertext);
        self.records.received(wide(result.unwrap_or(0)));
        let (receive_buffer, decrypted) = self.fill_waiting_buffer();
        (receive_buffer, if matches!(result, Ok(1..)) { decrypted } else { result })
    }

    /// The same for a receive that has not had to go to the ring.
    pub fn take_ready_input(&mut self) -> Option<(Vec<u8>, Result<u32, Errno>)> {
        std::mem::take(&mut self.has_input_ready).then(|| self.fill_waiting_buffer())
    }

    fn fill_waiting_buffer(&mut self) -> (Vec<u8>, Result<u32, Errno>) {
        let (mut receive_buffer, skip) = self.waiting_buffer.take().expect("a buffer waits for each receive");
        let result = as_receive(self.records.read(&mut receive_buffer[skip..]));
        (receive_buffer, result)
    }
}

/// The sockets as a stream's input sees them: each receive gives plaintext.
pub(crate) struct Decrypting<'a, S> {
    pub sockets: &'a mut S,
    pub tls: &'a mut Tls,
}

impl<S: Sockets> Sockets for Decrypting<'_, S> {
    const SPIN: Duration = S::SPIN;

    fn receive_now(&mut self, socket: &Handle, into: &mut [u8]) -> Result<u32, Errno> {
        let records = &mut self.tls.records;
        let mut filled = match records.read(into) {
            Ok(len) => len,
            error => return as_receive(error),
        };
        for _ in 0..RECEIVES_IN_A_CALL {
            if filled == into.len() || records.is_readable() {
                break;
            }
            let room = records.room();
            let room_bytes = room.len();
            let len = match self.sockets.receive_now(socket, room) {
                Ok(len @ 1..) => wide(len),
                // The next call learns of the end again.
                _ if filled > 0 => break,
                end => return end,
            };
            records.received(len);
            match records.read(&mut into[filled..]) {
                Ok(more) => filled += more,
                Err(_) if filled > 0 => break,
                error => return as_receive(error),
            }
            if len < room_bytes {
                break;
            }
        }
        as_receive(Ok(filled))
    }

    fn receive_now_in_two(&mut self, socket: &Handle, first: &mut [u8], rest: &mut [u8]) -> Result<u32, Errno> {
        let len = self.receive_now(socket, first)?;
        let more = if wide(len) == first.len() { self.tls.records.read(rest).unwrap_or(0) } else { 0 };
        Ok(len + narrow(more))
    }

    fn receive(&mut self, socket: &Handle, owner: u16, receive_buffer: Vec<u8>, skip: usize) {
        self.tls.waiting_buffer = Some((receive_buffer, skip));
        self.tls.has_input_ready = self.tls.records.is_readable();
        if !self.tls.has_input_ready {
            let (ciphertext, skip) = self.tls.records.lend_buffer();
            self.sockets.receive(socket, owner, ciphertext, skip);
        }
    }

    fn send(&mut self, _: &Handle, _: u16, _: Box<Gather>) {
        unreachable!("input sends nothing")
    }

    fn send_now(&mut self, _: &Handle, _: &mut Gather) -> Result<u32, Errno> {
        unreachable!("input sends nothing")
    }

    fn acknowledge_at_once(&mut self, socket: &Handle) {
        self.sockets.acknowledge_at_once(socket);
    }

    fn peer(&mut self, socket: &Handle) -> TcpPeer {
        self.sockets.peer(socket)
    }
}
