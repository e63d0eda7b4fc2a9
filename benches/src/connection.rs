//! Keeps one connection's queue full, with many messages to a system call in both directions.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Instant;

use tiderace_reactor::{narrow, wide};

use super::pattern::{self, Ledger, Random};
use super::report::Tally;
use super::wire::lost;
use super::{Attached, Event, Io, LARGEST_BYTES, Load, PATIENCE, Result, Wire};

/// Small enough to stay in the cache, and to send new commands while the target still has some. It grows if it must.
const RECEIVE_BUFFER_BYTES: usize = 256 << 10;
/// No further commands are queued behind this much that is unsent.
const OUTBOX_BYTES: usize = 128 << 10;
const STRAY: &str = "the target sent a message that fits none of our commands; check its log";

struct Open {
    piece: u64,
    writes: bool,
    received: u32,
    sent_at: Instant,
}

pub(super) struct Connection {
    pub stream: TcpStream,
    wire: Box<dyn Wire>,
    load: Load,
    /// Of one command's size, in the span.
    pieces: u64,
    ledger: Option<Ledger>,
    salt: u64,
    random: Random,
    /// By tag.
    open: Vec<Option<Open>>,
    free: Vec<u16>,
    /// What is written, or with a ledger, the contents of the piece at hand.
    data: Vec<u8>,
    outbox: Vec<u8>,
    sent: usize,
    receive_buffer: Vec<u8>,
    filled: usize,
    received_at: Instant,
}

impl Connection {
    /// It stays idle if its depth is zero.
    pub fn new(
        Attached { stream, wire, depth, .. }: Attached,
        load: &Load,
        pieces: u64,
        ledger: Option<Ledger>,
    ) -> Result<Self> {
        stream.set_nonblocking(true)?;
        let salt = uuid::Uuid::new_v4().as_u64_pair().1;
        let room = |bytes| if depth == 0 { 1024 } else { bytes };
        let mut data = vec![0; room(wide(load.size))];
        pattern::fill(&mut data, salt, 0, 0);
        Ok(Self {
            stream,
            wire,
            load: *load,
            pieces,
            ledger,
            salt,
            random: Random(salt),
            open: (0..depth).map(|_| None).collect(),
            free: (0..depth).rev().collect(),
            data,
            outbox: Vec::new(),
            sent: 0,
            receive_buffer: vec![0; room(RECEIVE_BUFFER_BYTES)],
            filled: 0,
            received_at: Instant::now(),
        })
    }

    pub fn is_filling(&self) -> bool {
        self.ledger.as_ref().is_some_and(|ledger| ledger.filled < ledger.busy.len())
    }

    pub fn is_busy(&self) -> bool {
        self.free.len() < self.open.len()
    }

    pub fn has_unsent(&self) -> bool {
        self.sent < self.outbox.len()
    }

    /// Says whether anything has come or gone.
    pub fn turn(&mut self, submits: bool, tally: &mut Tally) -> Result<bool> {
        if submits {
            if !self.is_busy() && self.wire.has_room() {
                self.received_at = Instant::now();
            }
            self.submit();
        }
        let sent = if self.has_unsent() { moved(self.stream.write(&self.outbox[self.sent..]))? } else { 0 };
        self.sent += sent;
        if self.sent >= self.outbox.len() / 2 {
            self.outbox.drain(..self.sent);
            self.sent = 0;
        }
        let received = moved(self.stream.read(&mut self.receive_buffer[self.filled..]))?;
        if received > 0 {
            self.filled += received;
            self.received_at = Instant::now();
            self.take_messages(tally)?;
        } else if (submits || self.is_busy()) && self.received_at.elapsed() > PATIENCE {
            return Err(lost(&ErrorKind::TimedOut.into()).into());
        }
        Ok(sent + received > 0)
    }

    fn submit(&mut self) {
        let sent_at = Instant::now();
        while self.outbox.len() - self.sent < OUTBOX_BYTES
            && self.wire.has_room()
            && let Some(&tag) = self.free.last()
        {
            let mut writes = self.random.below(100) < self.load.write_percent.into();
            let piece = match &mut self.ledger {
                None => self.random.below(self.pieces),
                Some(ledger) => {
                    let Some((index, is_first)) = ledger.reserve_piece(&mut self.random) else { return };
                    writes |= is_first;
                    if writes {
                        ledger.versions[index] = ledger.versions[index].wrapping_add(1);
                    }
                    ledger.first + index as u64
                }
            };
            self.free.pop();
            self.send(tag, Open { piece, writes, received: 0, sent_at });
        }
    }

    fn send(&mut self, tag: u16, open: Open) {
        if open.writes {
            self.prepare_data(open.piece);
        }
        let len = self.load.size;
        let data = if open.writes { &self.data[..] } else { &[] };
        self.wire.submit(Io { tag, offset: open.piece * u64::from(len), len, data }, &mut self.outbox);
        self.open[usize::from(tag)] = Some(open);
    }

    /// Gives the piece's place in the ledger, if there is one.
    fn prepare_data(&mut self, piece: u64) -> Option<usize> {
        let ledger = self.ledger.as_ref()?;
        let index = usize::try_from(piece - ledger.first).ok()?;
        pattern::fill(&mut self.data, self.salt, piece, ledger.versions[index]);
        Some(index)
    }

    fn take_messages(&mut self, tally: &mut Tally) -> Result<()> {
        let mut receive_buffer = std::mem::take(&mut self.receive_buffer);
        let mut start = 0;
        while let Some((event, len)) = self.wire.parse(&receive_buffer[start..self.filled], &mut self.outbox)? {
            self.handle(&event, tally)?;
            start += len;
        }
        receive_buffer.copy_within(start..self.filled, 0);
        self.filled -= start;
        if self.filled == receive_buffer.len() {
            if self.filled > wide(LARGEST_BYTES) {
                return Err(STRAY.into());
            }
            receive_buffer.resize(2 * self.filled, 0);
        }
        self.receive_buffer = receive_buffer;
        Ok(())
    }

    fn handle(&mut self, event: &Event, tally: &mut Tally) -> Result<()> {
        let (Event::Data { tag, .. } | Event::WantsData { tag, .. } | Event::Succeeded { tag } | Event::Busy { tag }) =
            *event
        else {
            return Ok(());
        };
        let mut open = self.open.get_mut(usize::from(tag)).and_then(Option::take).ok_or(STRAY)?;
        match *event {
            Event::Data { offset, bytes, last, .. } => {
                let part = wide(offset)..wide(offset) + bytes.len();
                if part.end > self.data.len() || open.writes || offset != open.received {
                    return Err(STRAY.into());
                }
                open.received += narrow(bytes.len());
                if self.prepare_data(open.piece).is_some() && self.data[part] != *bytes {
                    let at = open.piece * u64::from(self.load.size);
                    return Err(format!(
                        "the read at byte {at} differs from what was written; check the target and its disk"
                    )
                    .into());
                }
                if last {
                    return self.finish(tag, &open, tally);
                }
            }
            Event::WantsData { offset, len, token, .. } => {
                let part = wide(offset)..wide(offset) + wide(len);
                if part.end > self.data.len() || !open.writes {
                    return Err(STRAY.into());
                }
                self.prepare_data(open.piece);
                self.wire.send_data(tag, token, offset, &self.data[part], &mut self.outbox);
            }
            Event::Busy { .. } if open.sent_at + PATIENCE < self.received_at => {
                return Err("the target stays busy; lower --depth".into());
            }
            Event::Busy { .. } => {
                self.send(tag, Open { received: 0, ..open });
                return Ok(());
            }
            Event::Succeeded { .. } | Event::Nothing => return self.finish(tag, &open, tally),
        }
        self.open[usize::from(tag)] = Some(open);
        Ok(())
    }

    fn finish(&mut self, tag: u16, open: &Open, tally: &mut Tally) -> Result<()> {
        if !open.writes && open.received != self.load.size {
            return Err(format!("a read succeeded after only {} bytes; check the target", open.received).into());
        }
        if let Some(ledger) = &mut self.ledger {
            ledger.busy[usize::try_from(open.piece - ledger.first)?] = false;
        }
        tally.count(open.writes, self.received_at - open.sent_at);
        self.free.push(tag);
        Ok(())
    }
}

/// The bytes that a call on a socket has moved.
fn moved(result: std::io::Result<usize>) -> Result<usize> {
    match result {
        Ok(0) => Err(lost(&ErrorKind::UnexpectedEof.into()).into()),
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(0),
        result => Ok(result.map_err(|error| lost(&error))?),
    }
}
