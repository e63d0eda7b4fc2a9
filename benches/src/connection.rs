//! Keeps one connection's queue full, with many messages to a system call in both directions.

use std::collections::VecDeque;
use std::io::{ErrorKind, Read, Write};
use std::time::Instant;

use tiderace_reactor::{narrow, wide};

use super::report::Tally;
use super::wire::lost;
use super::work::{Request, Work};
use super::{Attached, DataPdu, Event, Io, LARGEST_BYTES, PATIENCE, Result, Socket, Wire};

/// Small enough to stay in the cache, and to send new commands while the target still has some. It grows if it must.
const RECEIVE_BUFFER_BYTES: usize = 256 << 10;
/// No further PDUs are queued behind this much that is unsent.
const OUTBOX_BYTES: usize = 128 << 10;
const STRAY: &str = "the target sent a message that fits none of our commands; check its log";

#[derive(Clone, Copy)]
struct OpenRequest {
    request: Request,
    /// Of its commands that have yet to succeed.
    bytes_left: u32,
    began_at: Instant,
}

/// All of a request, or as much of it as the target moves at once.
#[derive(Clone, Copy)]
struct Command {
    /// Its request's index.
    request: usize,
    offset: u64,
    len: u32,
    writes: bool,
    /// The bytes that the target has sent, or has been sent or asked for.
    moved: u32,
}

/// What is left to send of the data that an R2T has asked for.
struct Transfer {
    next: DataPdu,
    /// Within the command's data.
    end: u32,
    command_offset: u64,
}

pub(super) struct Connection {
    pub stream: Socket,
    wire: Box<dyn Wire>,
    work: Work,
    largest_command: u32,
    requests: Vec<Option<OpenRequest>>,
    free_requests: Vec<usize>,
    /// They wait for a tag, or for room in the target's window.
    unsent_commands: VecDeque<Command>,
    /// By tag.
    commands: Vec<Option<Command>>,
    free_tags: Vec<u16>,
    transfers: VecDeque<Transfer>,
    outbox: Vec<u8>,
    sent: usize,
    receive_buffer: Vec<u8>,
    filled: usize,
    received_at: Instant,
}

impl Connection {
    /// It keeps `depth` requests in flight, and stays idle if that is zero.
    pub fn new(attached: Attached, depth: u16, work: Work) -> Result<Self> {
        attached.stream.set_nonblocking()?;
        let tags = if depth == 0 { 0 } else { attached.commands };
        Ok(Self {
            stream: attached.stream,
            wire: attached.wire,
            work,
            largest_command: attached.disk.largest_bytes,
            requests: vec![None; depth.into()],
            free_requests: (0..depth.into()).rev().collect(),
            unsent_commands: VecDeque::new(),
            commands: vec![None; tags.into()],
            free_tags: (0..tags).rev().collect(),
            transfers: VecDeque::new(),
            outbox: Vec::new(),
            sent: 0,
            receive_buffer: vec![0; if depth == 0 { 1024 } else { RECEIVE_BUFFER_BYTES }],
            filled: 0,
            received_at: Instant::now(),
        })
    }

    pub fn is_filling(&self) -> bool {
        self.work.is_filling()
    }

    pub fn is_busy(&self) -> bool {
        self.free_requests.len() < self.requests.len()
    }

    pub fn has_unsent(&self) -> bool {
        self.sent < self.outbox.len() || self.stream.has_unsent()
    }

    /// Says whether anything has come or gone. Requests that have begun go on even without `begins_requests`.
    pub fn turn(&mut self, begins_requests: bool, tally: &mut Tally) -> Result<bool> {
        if begins_requests && !self.is_busy() && self.wire.has_room() {
            self.received_at = Instant::now();
        }
        self.send_data();
        self.send_commands(begins_requests);
        let sent = match &self.outbox[self.sent..] {
            [] => self.stream.flush().or_else(|error| moved(Err(error)).map(drop)).map(|()| 0)?,
            unsent => moved(self.stream.write(unsent))?,
        };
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
        } else if (begins_requests || self.is_busy()) && self.received_at.elapsed() > PATIENCE {
            return Err(lost(&ErrorKind::TimedOut.into()).into());
        }
        Ok(sent + received > 0)
    }

    fn outbox_has_room(&self) -> bool {
        self.outbox.len() - self.sent < OUTBOX_BYTES
    }

    /// One PDU at a time, since the R2Ts of a deep queue can ask for gigabytes together.
    fn send_data(&mut self) {
        while self.outbox_has_room()
            && let Some(Transfer { next, end, command_offset }) = self.transfers.front_mut()
        {
            let len = self.wire.largest_data_pdu().min(*end - next.offset);
            next.is_last = next.offset + len == *end;
            let data = self.work.data(*command_offset + u64::from(next.offset), len);
            self.wire.send_data(*next, data, &mut self.outbox);
            next.offset += len;
            next.number += 1;
            if next.is_last {
                self.transfers.pop_front();
            }
        }
    }

    fn send_commands(&mut self, begins_requests: bool) {
        let now = Instant::now();
        while self.outbox_has_room()
            && self.wire.has_room()
            && let Some(&tag) = self.free_tags.last()
        {
            if begins_requests && self.unsent_commands.is_empty() {
                self.begin_request(now);
            }
            let Some(command) = self.unsent_commands.pop_front() else { return };
            let Command { offset, len, writes, .. } = command;
            let immediate = if writes { self.wire.immediate_bytes(len) } else { 0 };
            let data = self.work.data(offset, immediate);
            self.wire.submit(Io { tag, offset, len, writes, data }, &mut self.outbox);
            self.free_tags.pop();
            self.commands[usize::from(tag)] = Some(Command { moved: immediate, ..command });
        }
    }

    fn begin_request(&mut self, now: Instant) {
        let Some(&index) = self.free_requests.last() else { return };
        let Some(request) = self.work.begin() else { return };
        self.free_requests.pop();
        self.requests[index] = Some(OpenRequest { request, bytes_left: request.len, began_at: now });
        let mut start = 0;
        while start < request.len {
            let len = self.largest_command.min(request.len - start);
            let offset = request.offset + u64::from(start);
            self.unsent_commands.push_back(Command { request: index, offset, len, writes: request.writes, moved: 0 });
            start += len;
        }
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

    fn command(&mut self, tag: u16) -> Result<&mut Command> {
        Ok(self.commands.get_mut(usize::from(tag)).and_then(Option::as_mut).ok_or(STRAY)?)
    }

    fn handle(&mut self, event: &Event, tally: &mut Tally) -> Result<()> {
        match *event {
            Event::Data { tag, offset, bytes, last } => {
                self.take_data(tag, offset, bytes)?;
                if last { self.finish(tag, tally) } else { Ok(()) }
            }
            Event::WantsData { tag, offset, len, token } => {
                let command = self.command(tag)?;
                let fits = |start: u32| start.checked_add(len).is_some_and(|end| end <= command.len);
                if !command.writes || len == 0 || !fits(offset) || !fits(command.moved) {
                    return Err(STRAY.into());
                }
                command.moved += len;
                let command_offset = command.offset;
                let next = DataPdu { tag, token, offset, number: 0, is_last: false };
                self.transfers.push_back(Transfer { next, end: offset + len, command_offset });
                Ok(())
            }
            Event::Succeeded { tag } => self.finish(tag, tally),
            Event::Retry { tag } => {
                let command = self.release(tag)?;
                if self.requests[command.request].is_some_and(|open| open.began_at + PATIENCE < self.received_at) {
                    return Err("the target stays busy; lower --depth, and check its log".into());
                }
                self.unsent_commands.push_front(command);
                Ok(())
            }
            Event::Nothing => Ok(()),
        }
    }

    fn take_data(&mut self, tag: u16, offset: u32, bytes: &[u8]) -> Result<()> {
        let command = self.command(tag)?;
        if command.writes || offset != command.moved || bytes.len() > wide(command.len - offset) {
            return Err(STRAY.into());
        }
        command.moved += narrow(bytes.len());
        let on_disk = command.offset + u64::from(offset);
        match self.work.first_difference(on_disk, bytes) {
            Some(at) => {
                Err(format!("the read at byte {at} differs from what was written; check the target and its disk")
                    .into())
            }
            None => Ok(()),
        }
    }

    /// Frees the tag of a command that the target has ended.
    fn release(&mut self, tag: u16) -> Result<Command> {
        let command = *self.command(tag)?;
        self.commands[usize::from(tag)] = None;
        self.free_tags.push(tag);
        if !self.transfers.is_empty() {
            self.transfers.retain(|transfer| transfer.next.tag != tag);
        }
        Ok(command)
    }

    fn finish(&mut self, tag: u16, tally: &mut Tally) -> Result<()> {
        let command = self.release(tag)?;
        if command.moved != command.len {
            let kind = if command.writes { "write" } else { "read" };
            return Err(format!("a {kind} succeeded after only {} bytes; check the target", command.moved).into());
        }
        let slot = &mut self.requests[command.request];
        let open = slot.as_mut().ok_or(STRAY)?;
        open.bytes_left -= command.len;
        if open.bytes_left == 0 {
            tally.count(open.request, self.received_at.saturating_duration_since(open.began_at));
            self.work.end(open.request);
            self.free_requests.push(command.request);
            *slot = None;
        }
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
