//! The half of a connection that runs on its data core.
//!
//! A mover calls [`Session::receive`] for each PDU, [`Session::payload`] for its data if asked, and [`Session::run`] to
//! let tasks move on. The core calls the rest, and polls the mover again after any of them.

mod handover;

use std::time::Duration;

use tiderace_bdev::{CommandHandle, Event, Op, PolicyEvent, Storage};
use tiderace_reactor::{Buffer, Cause, Payer, Time, Timeouts, wide};
use tiderace_scsi::Nexus;

pub(crate) use self::handover::LoginProgress;
pub use self::handover::Resumed;
use crate::backlog::Backlog;
use crate::message::{AfterReply, FullFeature, Negotiation, Reply, Request};
use crate::mover::{Disposition, Mover, Received, SMALL_DATA_BYTES};
use crate::parameters::Parameters;
use crate::pdu::{
    AnyRequest, AnyResponse, AsyncMessage, Header, LOGIN_SEGMENT_BYTES, LoginRequest, NO_TAG, NopIn, Pdu, Reject,
    opcode,
};
use crate::task::management::{self, Management, Reset};
use crate::task::{Commands, Delivery, TaskResources};
use crate::timers::Timers;
use crate::window::Window;

/// A session has one ping unanswered at most, so all have the same tag.
const PING_TRANSFER_TAG: u32 = 0;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// The connection's slot on its core.
    pub slot: u16,
    pub window: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
// Each command tests it, which is quicker with a tag of its own.
#[repr(u8)]
enum Phase {
    AwaitingLogin,
    Login,
    FullFeature,
    /// Takes no new command, and ends once the open ones have.
    Stopping,
    /// Has sent its last PDU.
    Ended(Cause),
}

pub struct Session {
    settings: Settings,
    phase: Phase,
    parameters: Parameters,
    /// `None` during login and discovery.
    target: Option<u16>,
    /// The initiator's number for this connection.
    cid: u16,
    window: Window,
    backlog: Backlog,
    timers: Timers,
    commands: Commands,
    management: Management,
    /// For the control core, until the core takes it.
    request: Option<Request>,
    /// A login or text request has yet to be answered.
    negotiating: bool,
    /// From the control core, until there is room to send it.
    reply: Option<Reply>,
    /// We have deferred the next PDU, so the peer's silence says nothing.
    input_deferred: bool,
    /// For lack of room to answer it, which tasks must then leave to it.
    input_needs_room: bool,
}

/// What the data mover calls.
impl Session {
    /// Refuses a peer that is no initiator on its first header, without waiting for the data that it announces.
    #[inline]
    pub(crate) fn check_header(&self, header: &Header) -> Result<(), Cause> {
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

    /// See [`Commands::peek`].
    #[inline]
    pub(crate) fn peek(&self, header: &Header, storage: &Storage) -> Option<(u16, Op)> {
        self.commands.peek(header, storage)
    }

    /// Takes a PDU.
    #[inline]
    pub(crate) fn receive<M: Mover>(
        &mut self,
        pdu: &Received,
        mover: &mut M,
        storage: &mut Storage,
    ) -> Result<Disposition, Cause> {
        self.commands.begin_pdu();
        let disposition = match (self.phase, pdu.header.opcode()) {
            (Phase::FullFeature, opcode::SCSI_COMMAND) if self.target.is_some() => {
                self.commands.receive(pdu, &mut self.window, &mut self.backlog, mover, storage)?
            }
            (Phase::FullFeature | Phase::Stopping, opcode::DATA_OUT) if M::SOLICITS_IN_BAND => {
                self.commands.receive_data_out(pdu.header, storage)?
            }
            // The host sends it again when it has logged in to the next process.
            (Phase::Stopping, opcode::SCSI_COMMAND) | (Phase::Ended(_), _) => Disposition::Done,
            (Phase::AwaitingLogin | Phase::Login, _) => self.negotiate(pdu.header, pdu.data),
            (_, _) => self.receive_control(pdu.header, pdu.data, pdu.is_whole, mover, storage)?,
        };
        self.timers.note_peer_activity(storage.now());
        let is_deferred = matches!(disposition, Disposition::Deferred);
        // Data that finds no buffer is noted by `payload`.
        self.backlog.note_input(is_deferred, self.window.stat_sn(), storage.now());
        self.input_deferred = is_deferred;
        self.input_needs_room = is_deferred && !mover.has_room(wide(M::LONGEST_ECHO));
        Ok(disposition)
    }

    /// Takes any PDU after the login that is not part of a command.
    fn receive_control<M: Mover>(
        &mut self,
        header: &Header,
        data: &[u8],
        is_whole: bool,
        mover: &mut M,
        storage: &mut Storage,
    ) -> Result<Disposition, Cause> {
        let echo = &data[..data.len().min(wide(M::LONGEST_ECHO.min(self.parameters.max_send_segment)))];
        let answers_ping = header.opcode() == opcode::NOP_OUT && header.task_tag() == NO_TAG;
        let must_wait = match header.opcode() {
            opcode::NOP_OUT => !answers_ping && !mover.has_room(echo.len()),
            _ if self.request.is_some() => true,
            opcode::TEXT_REQUEST if self.negotiating => true,
            opcode::TASK_MANAGEMENT_REQUEST | opcode::LOGOUT_REQUEST if management::is_busy(self.commands.tasks()) => {
                true
            }
            _ => !mover.has_room(SMALL_DATA_BYTES),
        };
        if must_wait {
            return Ok(Disposition::Deferred);
        }
        let is_numbered = match header.opcode() {
            // The answer to a ping uses up no number, whether or not it says so.
            _ if header.is_immediate() || answers_ping => false,
            opcode::NOP_OUT | opcode::SCSI_COMMAND | opcode::TASK_MANAGEMENT_REQUEST => true,
            opcode::TEXT_REQUEST | opcode::LOGOUT_REQUEST => true,
            _ => false,
        };
        if is_numbered && !self.window.accept(header.view::<AnyRequest>().numbers.cmd_sn.get()) {
            return Ok(Disposition::Done);
        }
        let mut reject = |reason| mover.reject(header, reason, self.window.next_status());
        match header.opcode() {
            opcode::NOP_OUT if answers_ping => self.timers.ping_answered(),
            opcode::NOP_OUT => {
                mover.send(NopIn::new(header.task_tag(), NO_TAG, self.window.next_status()).header(), echo)
            }
            opcode::TEXT_REQUEST if is_whole && header.data_len() <= LOGIN_SEGMENT_BYTES => {
                return Ok(self.negotiate(header, data));
            }
            opcode::TEXT_REQUEST => reject(Reject::INVALID_PDU_FIELD),
            opcode::TASK_MANAGEMENT_REQUEST if self.target.is_some() => self.manage_tasks(header, storage),
            opcode::LOGOUT_REQUEST => {
                if management::logout(header.view(), self.cid, self.commands.tasks(), &mut self.window, storage) {
                    self.phase = Phase::Stopping;
                }
            }
            opcode::LOGIN_REQUEST => return Err(Cause::Protocol("a login request arrived after the login had ended")),
            opcode::SNACK => reject(Reject::SNACK_REJECT),
            opcode::SCSI_COMMAND | opcode::TASK_MANAGEMENT_REQUEST | opcode::DATA_OUT => reject(Reject::PROTOCOL_ERROR),
            _ => reject(Reject::COMMAND_NOT_SUPPORTED),
        }
        Ok(Disposition::Done)
    }

    fn manage_tasks(&mut self, header: &Header, storage: &mut Storage) {
        match self.management.receive(header.view(), self.commands.tasks(), &mut self.window, storage) {
            None => {}
            Some(Reset::Volume(volume)) => self.request = Some(Request::Reset(Some(volume))),
            Some(Reset::Warm) => self.request = Some(Request::Reset(None)),
            Some(Reset::Cold) => {
                self.request = Some(Request::ColdReset);
                self.phase = Phase::Stopping;
            }
        }
    }

    /// Passes a login or text request on to the control core.
    fn negotiate(&mut self, header: &Header, data: &[u8]) -> Disposition {
        if self.negotiating {
            return Disposition::Deferred;
        }
        if self.phase == Phase::AwaitingLogin {
            let LoginRequest { cid, numbers, .. } = header.view();
            self.window = Window::new(self.settings.window, numbers.cmd_sn.get(), numbers.exp_stat_sn.get());
            self.cid = cid.get();
            self.phase = Phase::Login;
        }
        self.negotiating = true;
        self.request = Some(Request::Negotiation(Negotiation { header: *header, data: data.to_vec() }));
        Disposition::Done
    }

    /// Takes the next part of a PDU's data. `last` also says that all of it has been checked.
    ///
    /// Returns false, having taken nothing, while there is no buffer for it.
    pub(crate) fn payload(&mut self, data: &[u8], last: bool, storage: &mut Storage) -> bool {
        self.timers.note_peer_activity(storage.now());
        let is_taken = match self.commands.payload(data, last, storage) {
            Delivery::Dropped => return true,
            Delivery::Taken => true,
            Delivery::Stalled => false,
        };
        self.backlog.note_input(!is_taken, self.window.stat_sn(), storage.now());
        if is_taken {
            self.timers.data_is_on_time(storage.now());
        }
        is_taken
    }

    /// Like [`Self::payload`] for a part that is not the last, which `fill` writes in its place. Says how long that is.
    pub(crate) fn fill_payload(&mut self, storage: &mut Storage, fill: impl FnOnce(&mut [u8]) -> usize) -> usize {
        let len = self.commands.fill_with(storage, fill);
        if len > 0 {
            self.timers.note_peer_activity(storage.now());
            self.timers.data_is_on_time(storage.now());
        }
        len
    }

    /// Takes the buffer of an RDMA READ that has succeeded.
    pub(crate) fn fetched(&mut self, tag: u64, buffer: Buffer, storage: &mut Storage) {
        self.timers.note_peer_activity(storage.now());
        self.commands.fetched(tag, buffer, storage);
    }

    /// Sends what is due, as far as there is room.
    #[inline]
    pub(crate) fn run(&mut self, mover: &mut impl Mover, storage: &mut Storage) {
        if self.reply.is_some()
            || self.timers.is_ping_due()
            || self.window.must_be_announced()
            || self.commands.tasks().queued_responses() > 0
        {
            self.send_control(mover);
        }
        if !self.input_needs_room {
            self.commands.run(&mut self.window, mover, storage);
        }
        let tasks = self.commands.tasks();
        if self.phase == Phase::Stopping && tasks.is_empty() && tasks.queued_responses() == 0 && mover.has_room(0) {
            mover.send(AsyncMessage::dropping_connection(self.cid, self.window.next_status()).header(), &[]);
            self.end(Cause::Shutdown);
        }
    }

    /// Sends what is not part of a command.
    fn send_control(&mut self, mover: &mut impl Mover) {
        let fits = |reply: &mut Reply| mover.has_room(reply.data.len().min(wide(LOGIN_SEGMENT_BYTES)));
        if let Some(reply) = self.reply.take_if(fits)
            && self.ended().is_none()
        {
            self.send_reply(reply, mover);
        }
        if self.ended().is_none()
            && let Some(cause) = self.management.send_responses(self.commands.tasks(), &mut self.window, mover)
        {
            self.end(cause);
        }
        if self.ended().is_some() {
            return;
        }
        if self.timers.is_ping_due() && mover.has_room(0) {
            self.timers.ping_sent();
            mover.send(NopIn::new(NO_TAG, PING_TRANSFER_TAG, self.window.numbers()).header(), &[]);
        }
        if self.window.must_be_announced() && mover.has_room(0) {
            mover.send(NopIn::new(NO_TAG, NO_TAG, self.window.announce()).header(), &[]);
        }
    }

    fn send_reply(&mut self, Reply { mut header, data, then }: Reply, mover: &mut impl Mover) {
        self.negotiating = false;
        header.view_mut::<AnyResponse>().numbers = self.window.next_status();
        mover.send_text(header, data);
        match then {
            AfterReply::Continue => {}
            AfterReply::Close(cause) => self.end(cause),
            AfterReply::LimitSegments(bytes) => self.parameters.max_send_segment = bytes,
            AfterReply::EnterFullFeature(full_feature) => self.enter_full_feature(*full_feature),
        }
        if self.phase == Phase::FullFeature {
            mover.configure(&self.parameters);
        }
    }

    fn enter_full_feature(&mut self, FullFeature { parameters, target, resources }: FullFeature) {
        self.commands = Commands::new(payer(self.settings, target), &parameters, resources);
        self.parameters = parameters;
        self.target = target;
        self.phase = Phase::FullFeature;
    }

    /// The last PDU has been sent.
    pub(crate) fn end(&mut self, cause: Cause) {
        self.phase = Phase::Ended(cause);
    }
}

fn payer(settings: Settings, target: Option<u16>) -> Payer {
    Payer { connection: settings.slot, target: target.unwrap_or(0), volume: None }
}

/// What the data core calls.
impl Session {
    pub fn new(settings: Settings, now: Time) -> Self {
        let parameters = Parameters::default();
        Self {
            settings,
            phase: Phase::AwaitingLogin,
            parameters,
            target: None,
            cid: 0,
            window: Window::new(settings.window, 0, 0),
            backlog: Backlog::default(),
            timers: Timers::new(now),
            commands: Commands::new(payer(settings, None), &parameters, TaskResources::without_tasks()),
            management: Management::default(),
            request: None,
            negotiating: false,
            reply: None,
            input_deferred: false,
            input_needs_room: false,
        }
    }

    /// What the session wants of the control core. Ask after each poll.
    #[inline]
    pub fn take_request(&mut self) -> Option<Request> {
        if self.request.is_some() {
            return self.request.take();
        }
        self.commands.tasks().nexus_mut().take_rediscovery().then_some(Request::Rediscovered)
    }

    pub fn reply(&mut self, reply: Reply, now: Time) {
        self.reply = Some(reply);
        self.timers.note_peer_activity(now);
    }

    /// Takes a buffer or a disk's answer for one of the session's tasks.
    #[inline]
    pub fn handle(&mut self, handle: CommandHandle, event: Event, storage: &mut Storage) {
        self.commands.handle(handle, event, storage);
    }

    /// The peer has shown that it is alive, in some other way than by a PDU.
    pub fn note_peer_activity(&mut self, now: Time) {
        self.timers.note_peer_activity(now);
    }

    pub fn has_target(&self) -> bool {
        self.target.is_some()
    }

    #[inline]
    pub fn is_logged_in(&self) -> bool {
        matches!(self.phase, Phase::FullFeature)
    }

    /// How long write data that the host owes has been at a standstill, as of the last tick.
    pub fn data_overdue(&self, now: Time) -> Duration {
        self.timers.data_overdue(now)
    }

    /// See [`Time::excuse`].
    pub fn excuse(&mut self, stall: Duration, now: Time) {
        self.timers.excuse(stall, now);
    }

    /// What the host sends next may have been on its way for so much longer.
    pub fn input_is_delayed(&mut self, delay: Duration) {
        self.backlog.note_delay(delay, self.window.stat_sn());
    }

    /// Checks the deadlines. An error ends the connection; `true` asks for a poll.
    pub fn tick(&mut self, timeouts: Timeouts, now: Time) -> Result<bool, Cause> {
        let is_stalled = self.commands.is_stalled();
        if !self.commands.awaits_data() || is_stalled || self.input_deferred {
            self.timers.data_is_on_time(now);
        }
        if matches!(self.phase, Phase::AwaitingLogin | Phase::Login) {
            self.timers.check_login(self.negotiating, timeouts, now)?;
            return Ok(false);
        }
        if self.input_deferred {
            self.timers.note_peer_activity(now);
        }
        self.timers.check_session(timeouts, now)?;
        // The host may have given this path up, with commands stuck on it in a proxy or a paused machine.
        if let Some(silence) = self.timers.take_silence(timeouts, now) {
            self.input_is_delayed(silence);
        }
        self.commands.tasks().park_slow_tasks(&mut self.window, now);
        // A discovering iSER host has no receive posted for a ping.
        if self.target.is_some() {
            self.timers.ping_if_silent(timeouts, now);
        }
        Ok(is_stalled || self.timers.is_ping_due() || self.window.must_be_announced())
    }

    /// See [`tiderace_scsi::TaskManager::review`].
    pub fn review_tasks(&mut self, storage: &mut Storage) -> bool {
        self.commands.tasks().review(storage)
    }

    /// Some host has reset these volumes. If it is another, this one's commands end with TASK ABORTED.
    pub fn reset(&mut self, is_reset: impl Fn(u16) -> bool, by_this_host: bool, storage: &mut Storage) {
        if by_this_host {
            self.commands.tasks().report_reset(is_reset);
        } else {
            self.commands.tasks().reset_volumes(is_reset, storage);
        }
    }

    /// Every core has carried out this session's [`Request::Reset`].
    pub fn reset_done(&mut self) {
        self.commands.tasks().broadcast_done();
    }

    /// See [`tiderace_scsi::TaskManager::notify_event`].
    pub fn notify_event(&mut self, volume: u16, event: &PolicyEvent, storage: &mut Storage) {
        self.commands.tasks().notify_event(volume, event, storage);
    }

    /// See [`tiderace_scsi::TaskManager::update_lun_map`].
    pub fn update_lun_map(&mut self, successor: Nexus, storage: &mut Storage) {
        let tasks = match &mut self.reply {
            // The last login response has yet to be sent.
            Some(Reply { then: AfterReply::EnterFullFeature(full_feature), .. }) => &mut full_feature.resources.tasks,
            _ => self.commands.tasks(),
        };
        tasks.update_lun_map(successor, storage);
    }

    /// See [`tiderace_scsi::TaskManager::volume_returned`].
    pub fn volume_returned(&mut self, volume: u16) {
        self.commands.tasks().volume_returned(volume);
    }

    /// Finishes the open commands, tells the initiator, and ends.
    pub fn stop(&mut self) {
        self.phase = match self.phase {
            Phase::FullFeature if self.target.is_some() => Phase::Stopping,
            Phase::Stopping | Phase::Ended(_) => self.phase,
            _ => Phase::Ended(Cause::Shutdown),
        };
    }

    /// Why the session has ended. Close the connection once its last PDU has been sent.
    #[inline]
    pub fn ended(&self) -> Option<Cause> {
        if let Phase::Ended(cause) = self.phase { Some(cause) } else { None }
    }

    /// The connection is closing: nothing of the session's enters a disk after this.
    pub fn close(&mut self, storage: &mut Storage) {
        self.commands.tasks().abort_all(&mut self.window, storage);
    }
}
