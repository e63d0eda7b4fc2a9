//! The half of a connection that runs on its data core.
//!
//! A mover calls [`Session::open`] for each PDU, [`Session::payload`] for its data if asked, and [`Session::run`] to
//! let tasks move on. The core calls the rest, and polls the mover again after any of them.

mod backlog;
mod command;
mod data_out;
mod management;
mod window;

use std::time::Duration;

use tiderace_bdev::{CommandHandle, Event, Storage};
use tiderace_reactor::{Cause, Time, Timeouts, wide};
use tiderace_scsi::{Nexus, TaskSet};

pub(crate) use self::command::Transfer;
use self::data_out::Sink;
pub(crate) use self::data_out::Tails;
use self::management::Pending;
use self::window::Window;
pub use self::window::max_tasks;
use crate::login::Parameters;
use crate::message::{Negotiation, Then};
use crate::mover::{Mover, RemoteBuffers};
use crate::pdu::{self, HEADER_BYTES, Header, LOGIN_SEGMENT_BYTES, NO_TAG, flag, opcode};
use crate::{Reply, Request};

/// Sense data, or the header that a Reject returns.
const SMALL_DATA_BYTES: usize = HEADER_BYTES;

mod reject {
    pub const SNACK: u8 = 0x03;
    pub const PROTOCOL_ERROR: u8 = 0x04;
    pub const NOT_SUPPORTED: u8 = 0x05;
    pub const TOO_MANY_IMMEDIATE: u8 = 0x06;
    pub const INVALID_FIELD: u8 = 0x09;
}

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// The connection's slot on its core.
    pub slot: u16,
    pub window: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    AwaitingLogin,
    Login,
    FullFeature,
    /// Takes no new command, and ends once the open ones have.
    Stopping,
    /// Has sent its last PDU.
    Ended(Cause),
}

pub(crate) enum Opened {
    /// Nothing was taken. Offer the PDU again at the next poll.
    Later,
    /// Any data that is still to come may be passed to [`Session::payload`], and is dropped.
    Done,
    /// Pass all of its data to [`Session::payload`], from the start.
    Payload,
}

pub struct Session {
    settings: Settings,
    phase: Phase,
    window: Window,
    backlog: backlog::Backlog,
    parameters: Parameters,
    /// `None` during login and discovery.
    target: Option<u16>,
    nexus: Nexus,
    tasks: TaskSet<Transfer>,
    tails: Tails,
    connection_id: [u8; 2],
    sink: Sink,
    /// Task management and logout responses that must wait.
    pending: Pending,
    /// RDMA READs of aborted tasks. The initiator may not reuse their buffers until they have ended.
    orphan_fetches: u16,
    request: Option<Request>,
    negotiating: bool,
    reply: Option<Reply>,
    began_at: Time,
    heard_at: Time,
    /// When data that we asked for last arrived, or none was outstanding.
    data_at: Time,
    ping: Ping,
    /// We have put the next PDU off, so the peer's silence says nothing.
    input_put_off: bool,
    /// Arriving data has waited for a buffer in vain, so what is behind it does not wait again.
    starved: bool,
    /// The host's silence up to here is in the backlog.
    silence_noted_at: Time,
    /// For lack of room to answer it, which tasks must then leave to it.
    input_needs_room: bool,
    /// The window has opened with no response to say so.
    announce_window: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Ping {
    None,
    Due,
    /// An iSER initiator keeps a receive for only one.
    Unanswered,
}

impl Session {
    pub fn new(settings: Settings, now: Time) -> Self {
        Self {
            settings,
            phase: Phase::AwaitingLogin,
            window: Window::new(settings.window, 0, 0),
            backlog: backlog::Backlog::default(),
            parameters: Parameters::default(),
            target: None,
            nexus: Nexus::default(),
            tasks: TaskSet::new(0),
            tails: Tails::default(),
            connection_id: [0; 2],
            sink: Sink::Discard,
            pending: Pending::default(),
            orphan_fetches: 0,
            request: None,
            negotiating: false,
            reply: None,
            began_at: now,
            heard_at: now,
            data_at: now,
            ping: Ping::None,
            input_put_off: false,
            starved: false,
            silence_noted_at: now,
            input_needs_room: false,
            announce_window: false,
        }
    }

    /// Refuses a stranger on its first bytes, without waiting for the rest of what they seem to promise.
    #[inline]
    pub(crate) fn screen(&self, header: &Header) -> Result<(), Cause> {
        match self.phase {
            Phase::AwaitingLogin | Phase::Login if self.negotiating => Ok(()),
            Phase::AwaitingLogin | Phase::Login if header.opcode() != opcode::LOGIN_REQUEST => {
                Err(Cause::Protocol("something other than an iSCSI login arrived before the login had ended"))
            }
            Phase::AwaitingLogin | Phase::Login if header.data_len() > LOGIN_SEGMENT_BYTES => {
                Err(Cause::Protocol("a login request is longer than 8192 bytes"))
            }
            _ => Ok(()),
        }
    }

    /// Takes a PDU. Unless `whole`, `data` is an unchecked start of its data, at least a login segment long.
    #[inline]
    pub(crate) fn open<M: Mover>(
        &mut self,
        header: &Header,
        data: &[u8],
        whole: bool,
        remote: RemoteBuffers,
        mover: &mut M,
        storage: &mut Storage,
    ) -> Result<Opened, Cause> {
        self.sink = Sink::Discard;
        let opened = match (self.phase, header.opcode()) {
            (Phase::FullFeature, opcode::COMMAND) if self.target.is_some() => {
                self.command(header, whole.then_some(data), remote, mover, storage)?
            }
            (Phase::FullFeature | Phase::Stopping, opcode::DATA_OUT) if M::SOLICITS_IN_BAND => {
                self.data_out(header, storage)?
            }
            // The host sends it again when it has logged in to the next process.
            (Phase::Stopping, opcode::COMMAND) | (Phase::Ended(_), _) => Opened::Done,
            (Phase::AwaitingLogin | Phase::Login, _) => self.negotiate(header, data),
            (_, _) => self.other(header, data, whole, mover, storage)?,
        };
        self.heard_at = storage.now();
        self.input_put_off = matches!(opened, Opened::Later);
        // Data that finds no buffer is noted by `payload`.
        self.backlog.note_input(self.input_put_off, self.window.numbers().stat_sn, storage.now());
        self.input_needs_room = self.input_put_off && !mover.has_room(wide(M::LONGEST_ECHO));
        Ok(opened)
    }

    fn other<M: Mover>(
        &mut self,
        header: &Header,
        data: &[u8],
        whole: bool,
        mover: &mut M,
        storage: &mut Storage,
    ) -> Result<Opened, Cause> {
        let echo = &data[..data.len().min(wide(M::LONGEST_ECHO.min(self.parameters.max_send_segment)))];
        let must_wait = match header.opcode() {
            opcode::NOP_OUT => header.get(pdu::TASK_TAG) != NO_TAG && !mover.has_room(echo.len()),
            opcode::TEXT_REQUEST if self.negotiating => true,
            opcode::TASK_REQUEST | opcode::LOGOUT_REQUEST if self.pending.is_full() => true,
            _ => !mover.has_room(SMALL_DATA_BYTES),
        };
        if must_wait || (self.request.is_some() && header.opcode() != opcode::NOP_OUT) {
            return Ok(Opened::Later);
        }
        let numbered = matches!(
            header.opcode(),
            opcode::NOP_OUT | opcode::COMMAND | opcode::TASK_REQUEST | opcode::TEXT_REQUEST | opcode::LOGOUT_REQUEST
        );
        // The answer to a ping uses up no number, whether or not it says so.
        let answers_ping = header.opcode() == opcode::NOP_OUT && header.get(pdu::TASK_TAG) == NO_TAG;
        if numbered && !answers_ping && !header.is_immediate() && !self.window.accept(header.get(pdu::CMD_SN)) {
            return Ok(Opened::Done);
        }
        match header.opcode() {
            opcode::NOP_OUT if answers_ping => self.ping = Ping::None,
            opcode::NOP_OUT => {
                let pong = Header::new(opcode::NOP_IN, flag::FINAL, header.get(pdu::TASK_TAG));
                mover.send(self.window.next_status().stamp(pong.with(pdu::TRANSFER_TAG, NO_TAG)), echo);
            }
            opcode::TEXT_REQUEST if whole && header.data_len() <= LOGIN_SEGMENT_BYTES => {
                return Ok(self.negotiate(header, data));
            }
            opcode::TEXT_REQUEST => self.reject(header, reject::INVALID_FIELD, mover),
            opcode::TASK_REQUEST if self.target.is_some() => self.manage_tasks(header, storage),
            opcode::LOGOUT_REQUEST => self.logout(header, storage),
            opcode::LOGIN_REQUEST => return Err(Cause::Protocol("a login request arrived after the login had ended")),
            opcode::SNACK => self.reject(header, reject::SNACK, mover),
            opcode::COMMAND | opcode::TASK_REQUEST | opcode::DATA_OUT => {
                self.reject(header, reject::PROTOCOL_ERROR, mover)
            }
            _ => self.reject(header, reject::NOT_SUPPORTED, mover),
        }
        Ok(Opened::Done)
    }

    fn reject(&mut self, header: &Header, reason: u8, mover: &mut impl Mover) {
        let reject = Header::new(opcode::REJECT, flag::FINAL, NO_TAG).with_code(reason);
        mover.send(self.window.next_status().stamp(reject), &header.0);
    }

    fn negotiate(&mut self, header: &Header, data: &[u8]) -> Opened {
        if self.negotiating {
            return Opened::Later;
        }
        if self.phase == Phase::AwaitingLogin {
            self.window = Window::new(self.settings.window, header.get(pdu::CMD_SN), header.get(pdu::EXP_STAT_SN));
            (self.phase, self.connection_id) = (Phase::Login, header.connection_id());
        }
        self.negotiating = true;
        self.request = Some(Request::Negotiation(Negotiation { header: *header, data: data.to_vec() }));
        Opened::Done
    }

    /// Sends what is due, as far as there is room.
    #[inline]
    pub(crate) fn run(&mut self, mover: &mut impl Mover, storage: &mut Storage) {
        if self.reply.is_some() || self.ping == Ping::Due || self.announce_window || !self.pending.is_empty() {
            self.run_control(mover);
        }
        if !self.input_needs_room {
            self.run_tasks(mover, storage);
        }
        if self.phase == Phase::Stopping && self.tasks.is_empty() && self.pending.is_empty() && mover.has_room(0) {
            const DROPPING_CONNECTION: u8 = 2;
            let goodbye =
                Header::new(opcode::ASYNC_MESSAGE, flag::FINAL, NO_TAG).with_bytes(36, &[DROPPING_CONNECTION]);
            mover.send(self.window.next_status().stamp(goodbye.with_bytes(38, &self.connection_id)), &[]);
            self.phase = Phase::Ended(Cause::Shutdown);
        }
    }

    fn run_control(&mut self, mover: &mut impl Mover) {
        let fits = |reply: &mut Reply| mover.has_room(reply.data.len().min(wide(LOGIN_SEGMENT_BYTES)));
        if let Some(Reply { header, data, then }) = self.reply.take_if(fits).filter(|_| self.ended().is_none()) {
            self.negotiating = false;
            mover.send_text(self.window.next_status().stamp(header), data);
            match then {
                Then::Continue => {}
                Then::Close(cause) => self.phase = Phase::Ended(cause),
                Then::LimitSegments(bytes) => self.parameters.max_send_segment = bytes,
                Then::Begin(begun) => {
                    (self.parameters, self.target, self.nexus, self.tasks) =
                        (begun.parameters, begun.target, begun.nexus, begun.tasks);
                    (self.tails, self.phase) = (begun.tails, Phase::FullFeature);
                }
            }
            if self.phase == Phase::FullFeature {
                mover.configure(&self.parameters);
            }
        }
        self.send_pending(mover);
        if self.ping == Ping::Due && self.ended().is_none() && mover.has_room(0) {
            self.ping = Ping::Unanswered;
            let ping = Header::new(opcode::NOP_IN, flag::FINAL, NO_TAG).with(pdu::TRANSFER_TAG, 0);
            mover.send(self.window.numbers().stamp(ping), &[]);
        }
        if self.announce_window && self.ended().is_none() && mover.has_room(0) {
            self.announce_window = false;
            let event = Header::new(opcode::NOP_IN, flag::FINAL, NO_TAG).with(pdu::TRANSFER_TAG, NO_TAG);
            mover.send(self.window.numbers().stamp(event), &[]);
        }
    }

    /// What the session wants of the control core. Ask after each poll.
    #[inline]
    pub fn take_request(&mut self) -> Option<Request> {
        self.request.take().or_else(|| self.nexus.take_rediscovery().then_some(Request::Rediscovered))
    }

    pub fn reply(&mut self, reply: Reply, now: Time) {
        (self.reply, self.heard_at) = (Some(reply), now);
    }

    /// Takes a buffer or a disk's answer for one of the session's tasks.
    #[inline]
    pub fn handle(&mut self, handle: CommandHandle, event: Event, storage: &mut Storage) {
        let Some(entry) = self.tasks.by_handle(handle) else { return event.discard(&mut storage.pool) };
        match (event, &mut entry.transport.incoming, entry.task.job()) {
            (Event::Granted(buffer), Some(incoming), Some(_)) => incoming.buffer = Some(buffer),
            (event, _, Some(job)) => {
                job.handle(storage, event);
                self.tasks.wake(handle.task);
            }
            (event, _, None) => event.discard(&mut storage.pool),
        }
    }

    /// The peer has shown that it is alive, in some other way than by a PDU.
    pub fn heard_peer(&mut self, now: Time) {
        self.heard_at = now;
    }

    pub fn is_logged_in(&self) -> bool {
        self.phase == Phase::FullFeature
    }

    /// As of the last tick.
    pub fn data_overdue(&self, now: Time) -> Duration {
        now.since(self.data_at)
    }

    /// See [`Time::excuse`].
    pub fn excuse(&mut self, stall: Duration, now: Time) {
        for since in [&mut self.began_at, &mut self.heard_at, &mut self.data_at, &mut self.silence_noted_at] {
            since.excuse(stall, now);
        }
    }

    /// What the host sends next may have been on its way for so much longer.
    pub fn input_is_delayed(&mut self, delay: Duration) {
        self.backlog.note_delay(delay, self.window.numbers().stat_sn);
    }

    /// Checks the deadlines. An error ends the connection; `true` asks for a poll.
    pub fn tick(&mut self, timeouts: Timeouts, now: Time) -> Result<bool, Cause> {
        let was_stalled = self.is_stalled();
        if !self.tasks.iter().any(|entry| entry.transport.incoming.is_some()) || was_stalled || self.input_put_off {
            self.data_at = now;
        }
        if matches!(self.phase, Phase::AwaitingLogin | Phase::Login) {
            return match (now.since(self.began_at) >= timeouts.login, now.since(self.heard_at) >= timeouts.silence) {
                (true, _) => Err(Cause::LoginTimeout),
                (_, true) if !self.negotiating => Err(Cause::PeerSilent),
                _ => Ok(false),
            };
        }
        if self.input_put_off {
            self.heard_at = now;
        }
        let silence = now.since(self.heard_at);
        if silence >= timeouts.quiet {
            return Err(Cause::PeerQuiet);
        }
        // The host may have given this path up, with commands stuck on it in a proxy or a paused machine.
        if silence >= timeouts.silence {
            self.input_is_delayed(now.since(self.heard_at.max(self.silence_noted_at)));
            self.silence_noted_at = now;
        }
        self.park_slow_tasks(now);
        // A discovering iSER host has no receive posted for a ping.
        if silence >= timeouts.silence / 2 && self.ping == Ping::None && self.target.is_some() {
            self.ping = Ping::Due;
        }
        Ok(was_stalled || self.ping == Ping::Due || self.announce_window)
    }

    /// Finishes the open commands, tells the initiator, and ends.
    pub fn stop(&mut self) {
        self.phase = match self.phase {
            Phase::FullFeature if self.target.is_some() => Phase::Stopping,
            Phase::Stopping | Phase::Ended(_) => self.phase,
            _ => Phase::Ended(Cause::Shutdown),
        };
    }

    /// Its mover has said the last word.
    pub(crate) fn end(&mut self, cause: Cause) {
        self.phase = Phase::Ended(cause);
    }

    /// Why the session has said its last. Close the connection once that has been sent.
    #[inline]
    pub fn ended(&self) -> Option<Cause> {
        if let Phase::Ended(cause) = self.phase { Some(cause) } else { None }
    }
}
