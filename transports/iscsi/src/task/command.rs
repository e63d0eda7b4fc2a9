//! SCSI commands, from their PDU to their status.

use std::time::Duration;

use tiderace_bdev::{AtOnce, CommandHandle, Event, LATE_AFTER, Op, Owner, Storage};
use tiderace_reactor::{Buffer, Cause, Payer};
use tiderace_scsi::{Action, Attribute, Buffers, Nexus, Outcome, Place, Sense, Status, TaskManager};
use zerocopy::IntoBytes;

use super::data_out::{Delivery, PartialBlocks, WriteData, find_task};
use super::management::MAX_QUEUED_RESPONSES;
use super::sequence::Sequence;
use super::transfer::Transfer;
use crate::backlog::Backlog;
use crate::mover::{Disposition, Mover, ReadChunk, Received, SMALL_DATA_BYTES};
use crate::parameters::Parameters;
use crate::pdu::{FINAL, Header, Pdu, Reject, ScsiCommand, ScsiResponse, SenseSegment, opcode};
use crate::window::{Window, max_tasks};

/// The tables for a session's tasks, which are allocated off the data core.
pub(crate) struct TaskResources {
    pub tasks: TaskManager<Transfer>,
    partial_blocks: PartialBlocks,
}

impl TaskResources {
    pub fn new(nexus: Nexus, window: u16) -> std::io::Result<Self> {
        let partial_blocks = PartialBlocks::new(max_tasks(window))?;
        Ok(Self { tasks: TaskManager::new(nexus, max_tasks(window), MAX_QUEUED_RESPONSES)?, partial_blocks })
    }

    /// For login and discovery, which have no command.
    pub fn without_tasks() -> Self {
        let tasks = TaskManager::new(Nexus::default(), 0, MAX_QUEUED_RESPONSES).expect("no task needs no memory");
        Self { tasks, partial_blocks: PartialBlocks::default() }
    }
}

/// A session's open commands.
pub(crate) struct Commands {
    payer: Payer,
    first_burst: u32,
    immediate_data: bool,
    initial_r2t: bool,
    tasks: TaskManager<Transfer>,
    write_data: WriteData,
}

impl Commands {
    pub fn new(payer: Payer, parameters: &Parameters, resources: TaskResources) -> Self {
        Self {
            payer,
            first_burst: parameters.first_burst,
            immediate_data: parameters.immediate_data,
            initial_r2t: parameters.initial_r2t,
            tasks: resources.tasks,
            write_data: WriteData::new(payer, parameters, resources.partial_blocks),
        }
    }

    #[inline]
    pub fn tasks(&mut self) -> &mut TaskManager<Transfer> {
        &mut self.tasks
    }

    /// The read or write of memory that a header seems to ask for. It has not been checked.
    #[inline]
    pub fn peek(&self, header: &Header, storage: &Storage) -> Option<(u16, Op)> {
        let request = (header.opcode() == opcode::SCSI_COMMAND).then(|| header.view::<ScsiCommand>())?;
        self.tasks.nexus().plain_io(request.lun, &request.cdb, buffers_of(request), storage)
    }

    /// Takes a SCSI Command PDU.
    #[inline]
    pub fn receive<M: Mover>(
        &mut self,
        pdu: &Received,
        window: &mut Window,
        backlog: &mut Backlog,
        mover: &mut M,
        storage: &mut Storage,
    ) -> Result<Disposition, Cause> {
        let request = pdu.header.view::<ScsiCommand>();
        if !pdu.header.is_immediate() {
            if !window.accept(request.numbers.cmd_sn.get()) {
                return Ok(Disposition::Done);
            }
        } else if !window.has_room_for_immediate() {
            if !mover.has_room(SMALL_DATA_BYTES) {
                return Ok(Disposition::Deferred);
            }
            mover.reject(pdu.header, Reject::TOO_MANY_IMMEDIATE_COMMANDS, window.next_status());
            return Ok(Disposition::Done);
        }
        let buffers = self.check_buffers::<M>(pdu)?;
        let mut late_by = None;
        if backlog.has_delays() {
            let unread_for = backlog.longest_wait(request.numbers.exp_stat_sn.get(), window.stat_sn());
            late_by = unread_for.filter(|&wait| wait >= LATE_AFTER);
        }
        if attribute(request) == Some(Attribute::Simple)
            && late_by.is_none()
            && let Some(io) = self.tasks.nexus().plain_io(request.lun, &request.cdb, buffers, storage)
            && self.serve_at_once(pdu, io, window, mover, storage)
        {
            return Ok(Disposition::Done);
        }
        Ok(self.start_task(pdu, buffers, late_by, window, storage))
    }

    /// The sizes of a command's buffers, once its data is known to keep to what was negotiated.
    #[inline]
    fn check_buffers<M: Mover>(&self, pdu: &Received) -> Result<Buffers, Cause> {
        let request = pdu.header.view::<ScsiCommand>();
        let buffers = buffers_of(request);
        let immediate = pdu.header.data_len();
        if immediate > buffers.data_out.min(self.first_burst) || (immediate > 0 && !self.immediate_data) {
            return Err(Cause::Protocol("a command carries more immediate data than was negotiated or expected"));
        }
        let lacks_read_buffer = buffers.data_in > 0 && pdu.remote.data_in.is_none();
        let lacks_write_buffer = buffers.data_out > immediate && pdu.remote.data_out.is_none();
        if !M::SOLICITS_IN_BAND && (lacks_read_buffer || lacks_write_buffer) {
            return Err(Cause::Protocol("an iSER command names no buffer for its data"));
        }
        Ok(buffers)
    }

    /// Serves a read or write of memory without making a task of it. Says whether it could.
    #[inline]
    fn serve_at_once(
        &mut self,
        pdu: &Received,
        (volume, op): (u16, Op),
        window: &mut Window,
        mover: &mut impl Mover,
        storage: &mut Storage,
    ) -> bool {
        if self.tasks.has_barrier() || !mover.has_room(0) {
            return false;
        }
        let task_tag = pdu.header.task_tag();
        match storage.at_once(self.payer, volume, op, pdu.is_whole.then_some(pdu.data)) {
            Some(AtOnce::Read(data)) => {
                let remote = pdu.remote.data_in.unwrap_or_default();
                let numbers = window.next_status();
                let chunk =
                    ReadChunk { task_tag, offset: 0, data_sn: 0, remote, numbers, outcome: Some(Outcome::GOOD) };
                mover.send_data(chunk, data);
            }
            Some(AtOnce::Written) => respond(task_tag, 0, Outcome::GOOD, window, mover),
            None => return false,
        }
        true
    }

    /// `late_by` is how long the command may have lain unread, if that is long.
    #[inline]
    fn start_task(
        &mut self,
        pdu: &Received,
        buffers: Buffers,
        late_by: Option<Duration>,
        window: &mut Window,
        storage: &mut Storage,
    ) -> Disposition {
        let request = pdu.header.view::<ScsiCommand>();
        let mut command = self.tasks.nexus_mut().decode(request.lun, request.cdb, buffers, storage);
        if attribute(request).is_none() {
            command.refuse(Sense::INVALID_TASK_ATTRIBUTE);
        }
        let attribute = attribute(request).unwrap_or(Attribute::Simple);
        let immediate = pdu.header.data_len();
        let more_follows = request.flags & FINAL == 0 && !self.initial_r2t;
        let unsolicited = if more_follows { buffers.data_out.min(self.first_burst) } else { immediate };
        let transfer = Transfer {
            tag: request.initiator_task_tag.get(),
            lun: request.lun,
            data_sn: 0,
            remote: pdu.remote,
            unsolicited: 0,
            has_partial_block: false,
            sequence: (unsolicited > 0).then(|| Sequence::unsolicited(unsolicited)),
            open_fetches: 0,
        };
        let entry = self.tasks.start(command, attribute, transfer, self.payer.connection, window, storage);
        if let Some(wait) = late_by {
            entry.note_late_arrival(storage.now() - wait, storage);
        }
        if pdu.header.is_immediate() {
            entry.place = Place::Immediate;
        }
        window.hold(entry.place);
        let handle = entry.handle;
        if unsolicited == 0 {
            self.tasks.wake(handle);
        }
        if immediate == 0 {
            return Disposition::Done;
        }
        self.write_data.expect_immediate(handle, immediate == unsolicited);
        Disposition::WantsPayload
    }

    /// Steps the tasks that are ready, as far as there is room to send.
    #[inline]
    pub fn run(&mut self, window: &mut Window, mover: &mut impl Mover, storage: &mut Storage) {
        self.tasks.enable_dormant();
        while self.tasks.has_ready() && mover.has_room(SMALL_DATA_BYTES) {
            self.step_next(window, mover, storage);
        }
    }

    /// Sends at most one thing for the task whose turn it is.
    fn step_next(&mut self, window: &mut Window, mover: &mut impl Mover, storage: &mut Storage) {
        let Some(handle) = self.tasks.next_ready() else { return };
        let Some(entry) = self.tasks.get(handle) else { return };
        if entry.transport.sequence.is_some() {
            self.write_data.solicit(entry, window, mover);
            return;
        }
        if entry.transport.open_fetches > 0 && !entry.task.may_fetch_ahead() {
            return;
        }
        let Some((action, entry)) = self.tasks.step(Owner { handle, payer: self.payer }, storage) else { return };
        let task_tag = entry.transport.tag;
        let data_sn = entry.transport.data_sn;
        let remote = entry.transport.remote.data_in.unwrap_or_default();
        match action {
            Action::Wait => {}
            Action::Fetch(fetch) => {
                if self.write_data.fetch(entry, fetch, window, mover, storage) {
                    self.tasks.wake(handle);
                }
            }
            Action::Send { offset, data, outcome: None } => {
                let chunk = ReadChunk { task_tag, offset, data_sn, remote, numbers: window.numbers(), outcome: None };
                entry.transport.data_sn += mover.send_data(chunk, data);
                self.tasks.wake(handle);
            }
            Action::Send { offset, data, outcome } => {
                self.tasks.remove(handle, window);
                let chunk = ReadChunk { task_tag, offset, data_sn, remote, numbers: window.next_status(), outcome };
                mover.send_data(chunk, data);
            }
            Action::Done(outcome) => {
                self.tasks.remove(handle, window);
                respond(task_tag, data_sn, outcome, window, mover);
            }
        }
    }

    /// Takes a buffer or a disk's answer for a task.
    #[inline]
    pub fn handle(&mut self, handle: CommandHandle, event: Event, storage: &mut Storage) {
        let Some(entry) = self.tasks.get(handle) else {
            event.discard(&mut storage.pool);
            return;
        };
        match (event, &mut entry.transport.sequence, entry.task.job()) {
            (Event::Granted(buffer), Some(sequence), Some(_)) => sequence.grant(buffer),
            (event, _, Some(job)) => {
                job.handle(storage, event);
                self.tasks.wake(handle);
            }
            (event, _, None) => event.discard(&mut storage.pool),
        }
    }

    /// Whether the host is sending write data, or has been asked for some.
    pub fn awaits_data(&self) -> bool {
        self.tasks.iter().any(|entry| entry.transport.sequence.is_some())
    }

    /// Whether this Data-Out PDU belongs to an open sequence.
    pub fn awaits(&mut self, header: &Header) -> bool {
        find_task(header.view(), &mut self.tasks).is_some()
    }

    /// See [`WriteData::begin_pdu`].
    #[inline]
    pub fn begin_pdu(&mut self) {
        self.write_data.begin_pdu();
    }

    /// See [`WriteData::receive`].
    pub fn receive_data_out(&mut self, header: &Header, storage: &mut Storage) -> Result<Disposition, Cause> {
        self.write_data.receive(header, &mut self.tasks, storage)
    }

    /// See [`WriteData::payload`].
    pub fn payload(&mut self, data: &[u8], last: bool, storage: &mut Storage) -> Delivery {
        loop {
            let delivery = self.write_data.payload(data, last, &mut self.tasks, storage);
            // The data of a task that has given way is taken, and dropped.
            if !matches!(delivery, Delivery::Stalled) || !self.write_data.give_way(&mut self.tasks, storage) {
                return delivery;
            }
        }
    }

    /// See [`WriteData::fill_with`].
    pub fn fill_with(&mut self, storage: &mut Storage, fill: impl FnOnce(&mut [u8]) -> usize) -> usize {
        self.write_data.fill_with(&mut self.tasks, storage, fill)
    }

    /// See [`WriteData::fetched`].
    pub fn fetched(&mut self, tag: u64, buffer: Buffer, storage: &mut Storage) {
        self.write_data.fetched(tag, buffer, &mut self.tasks, storage);
    }

    /// See [`WriteData::is_stalled`].
    pub fn is_stalled(&mut self) -> bool {
        self.write_data.is_stalled(&mut self.tasks)
    }
}

/// `None` is one that we lack.
#[inline]
fn buffers_of(request: &ScsiCommand) -> Buffers {
    let length_if = |flag| if request.flags & flag != 0 { request.expected_data_transfer_length.get() } else { 0 };
    Buffers { data_in: length_if(ScsiCommand::READ), data_out: length_if(ScsiCommand::WRITE) }
}

#[inline]
fn attribute(request: &ScsiCommand) -> Option<Attribute> {
    match request.flags & ScsiCommand::ATTRIBUTE {
        ScsiCommand::UNTAGGED | ScsiCommand::SIMPLE => Some(Attribute::Simple),
        ScsiCommand::ORDERED => Some(Attribute::Ordered),
        ScsiCommand::HEAD_OF_QUEUE => Some(Attribute::HeadOfQueue),
        _ => None,
    }
}

#[inline]
fn respond(task_tag: u32, exp_data_sn: u32, outcome: Outcome, window: &mut Window, mover: &mut impl Mover) {
    let mut response = ScsiResponse::new(task_tag, outcome, window.next_status());
    response.exp_data_sn.set(exp_data_sn);
    if let Status::CheckCondition(sense) = outcome.status {
        mover.send(response.header(), SenseSegment::new(sense).as_bytes());
    } else {
        mover.send(response.header(), &[]);
    }
}
