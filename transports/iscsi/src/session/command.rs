//! SCSI commands, from their PDU to their status.

use tiderace_bdev::{AtOnce, CommandHandle, LATE_AFTER, Op, Owner, Storage};
use tiderace_reactor::{Cause, Payer, Time};
use tiderace_scsi::{Action, Attribute, Buffers, Entry, Lun, Outcome, Sense, Status, Task};

use super::data_out::{Incoming, Sink};
use super::window::Place;
use super::{Opened, SMALL_DATA_BYTES, Session, reject};
use crate::mover::{DataIn, Mover, RemoteBuffers, with_outcome};
use crate::pdu::{self, Header, flag, opcode};

/// What iSCSI keeps for a task.
pub(crate) struct Transfer {
    pub(super) tag: u32,
    pub(super) lun: Lun,
    pub(super) place: Place,
    /// The next DataSN or R2TSN.
    pub(super) data_sn: u32,
    pub(super) remote: RemoteBuffers,
    /// Bytes that came without being asked for.
    pub(super) unsolicited: u32,
    /// The end of those is in the session's tails.
    pub(super) has_tail: bool,
    pub(super) incoming: Option<Incoming>,
    /// The length of the job's fetch that an RDMA READ is completing.
    pub(super) fetching: Option<u32>,
}

impl Session {
    #[inline]
    fn payer(&self) -> Payer {
        Payer { connection: self.settings.slot, target: self.target.unwrap_or(0), volume: None }
    }

    #[inline]
    pub(super) fn owner(&self, handle: CommandHandle) -> Owner {
        Owner { handle, payer: self.payer() }
    }

    /// See [`Storage::expect`]. The header has not been checked.
    #[inline]
    pub(crate) fn expect(&self, header: &Header, storage: &Storage) {
        if header.opcode() == opcode::COMMAND && header.has(flag::READ) {
            let buffers = Buffers { data_in: header.get(pdu::EXPECTED_LENGTH), data_out: 0 };
            if let Some((volume, op)) = self.nexus.plain_io(header.lun(), &header.cdb(), buffers, storage) {
                storage.expect(volume, op);
            }
        }
    }

    /// `data` is the immediate data, if all of it is here and has been checked.
    #[inline]
    pub(super) fn command<M: Mover>(
        &mut self,
        header: &Header,
        data: Option<&[u8]>,
        remote: RemoteBuffers,
        mover: &mut M,
        storage: &mut Storage,
    ) -> Result<Opened, Cause> {
        let numbered = !header.is_immediate();
        if numbered && !self.window.accept(header.get(pdu::CMD_SN)) {
            return Ok(Opened::Done);
        }
        if !numbered && !self.window.has_room(Place::Immediate) {
            if !mover.has_room(SMALL_DATA_BYTES) {
                return Ok(Opened::Later);
            }
            self.reject(header, reject::TOO_MANY_IMMEDIATE, mover);
            return Ok(Opened::Done);
        }
        let (tag, expected, immediate) =
            (header.get(pdu::TASK_TAG), header.get(pdu::EXPECTED_LENGTH), header.data_len());
        let length_if = |flag| if header.has(flag) { expected } else { 0 };
        let buffers = Buffers { data_in: length_if(flag::READ), data_out: length_if(flag::WRITE) };
        let first_burst = buffers.data_out.min(self.parameters.first_burst);
        if immediate > first_burst || (immediate > 0 && !self.parameters.immediate_data) {
            return Err(Cause::Protocol("a command carries more immediate data than was negotiated or expected"));
        }
        if !M::SOLICITS_IN_BAND
            && ((buffers.data_in > 0 && remote.data_in.is_none())
                || (buffers.data_out > immediate && remote.data_out.is_none()))
        {
            return Err(Cause::Protocol("an iSER command names no buffer for its data"));
        }
        let (lun, cdb, attribute) = (header.lun(), header.cdb(), header.0[1] & 0x07);
        let unread_for = self.backlog.longest_wait(header.get(pdu::EXP_STAT_SN), self.window.numbers().stat_sn);
        let late_by = unread_for.filter(|&wait| wait >= LATE_AFTER);
        if attribute <= 1
            && late_by.is_none()
            && let Some(io) = self.nexus.plain_io(lun, &cdb, buffers, storage)
            && self.answer_at_once(tag, io, data, remote, mover, storage)
        {
            return Ok(Opened::Done);
        }
        let mut command = self.nexus.decode(lun, cdb, buffers, storage);
        let attribute = match attribute {
            0 | 1 => Attribute::Simple,
            2 => Attribute::Ordered,
            3 => Attribute::HeadOfQueue,
            _ => {
                command.refuse(Sense::INVALID_TASK_ATTRIBUTE);
                Attribute::Simple
            }
        };
        let place = if numbered { Place::Window } else { Place::Immediate };
        let more_follows = !header.has(flag::FINAL) && !self.parameters.initial_r2t;
        let unsolicited = if more_follows { first_burst } else { immediate };
        let incoming = (unsolicited > 0).then(|| Incoming::unsolicited(unsolicited));
        let transfer = Transfer {
            tag,
            lun: header.lun(),
            place,
            data_sn: 0,
            remote,
            unsolicited: 0,
            has_tail: false,
            incoming,
            fetching: None,
        };
        let (mut task, connection) = (Task::new(command, storage.now()), self.settings.slot);
        if !self.window.has_room(Place::Parked) && command.disk_volume().is_some_and(|volume| storage.is_stuck(volume))
        {
            task.refuse(Status::TaskSetFull);
        }
        let handle = self.tasks.insert(task, attribute, transfer, |slot| storage.handle(connection, slot));
        if let Some(wait) = late_by {
            self.tasks.note_late_arrival(handle, storage.now() - wait, storage);
        }
        self.window.hold(place);
        if unsolicited == 0 {
            self.tasks.wake(handle.task);
        }
        if immediate == 0 {
            return Ok(Opened::Done);
        }
        self.sink = Sink::Task { handle, ends_burst: immediate == unsolicited };
        Ok(Opened::Payload)
    }

    /// Serves a read or write of memory without making a task of it.
    #[inline]
    fn answer_at_once(
        &mut self,
        task_tag: u32,
        (volume, op): (u16, Op),
        data: Option<&[u8]>,
        remote: RemoteBuffers,
        mover: &mut impl Mover,
        storage: &mut Storage,
    ) -> bool {
        if self.tasks.has_barrier() || !mover.has_room(0) {
            return false;
        }
        match storage.at_once(self.payer(), volume, op, data) {
            Some(AtOnce::Read(data)) => {
                let (remote, numbers) = (remote.data_in.unwrap_or_default(), self.window.next_status());
                let data_in = DataIn { task_tag, offset: 0, data_sn: 0, remote, numbers, outcome: Some(Outcome::GOOD) };
                mover.send_data(data_in, data);
            }
            Some(AtOnce::Written) => self.respond(task_tag, 0, Outcome::GOOD, mover),
            None => return false,
        }
        true
    }

    #[inline]
    fn respond(&mut self, task_tag: u32, data_sn: u32, outcome: Outcome, mover: &mut impl Mover) {
        let header =
            with_outcome(Header::new(opcode::RESPONSE, flag::FINAL, task_tag), outcome).with(pdu::DATA_SN, data_sn);
        let header = self.window.next_status().stamp(header);
        if let Status::CheckCondition(sense) = outcome.status {
            let mut data = [0, 18, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
            data[2..].copy_from_slice(&sense.fixed_format());
            mover.send(header, &data);
        } else {
            mover.send(header, &[]);
        }
    }

    #[inline]
    pub(super) fn run_tasks(&mut self, mover: &mut impl Mover, storage: &mut Storage) {
        loop {
            self.tasks.enable_dormant();
            if !self.tasks.has_ready() {
                return;
            }
            while self.tasks.has_ready() {
                if !mover.has_room(SMALL_DATA_BYTES) {
                    return;
                }
                self.step_next(mover, storage);
            }
        }
    }

    /// Sends at most one thing for the task whose turn it is.
    fn step_next(&mut self, mover: &mut impl Mover, storage: &mut Storage) {
        let Some(handle) = self.tasks.next_ready() else { return };
        let owner = self.owner(handle);
        let Some(Entry { task, transport, .. }) = self.tasks.get(handle.task) else { return };
        if transport.incoming.is_some() {
            return self.solicit(handle, mover);
        }
        if transport.fetching.is_some() {
            return;
        }
        let (task_tag, data_sn) = (transport.tag, transport.data_sn);
        match task.step(&mut self.nexus, storage, owner) {
            Action::Wait => {}
            Action::Fetch { offset, len, buffer } => self.fetch(handle, offset, len, buffer, mover, storage),
            Action::Send { offset, data, outcome } => {
                let remote = transport.remote.data_in.unwrap_or_default();
                if outcome.is_some() {
                    self.remove(handle.task);
                }
                let numbers = if outcome.is_some() { self.window.next_status() } else { self.window.numbers() };
                let pdus = mover.send_data(DataIn { task_tag, offset, data_sn, remote, numbers, outcome }, data);
                if let Some(entry) = self.tasks.by_handle(handle) {
                    entry.transport.data_sn += pdus;
                    self.tasks.wake(handle.task);
                }
            }
            Action::Done(outcome) => {
                self.remove(handle.task);
                self.respond(task_tag, data_sn, outcome, mover);
            }
        }
    }

    pub fn review_tasks(&mut self, storage: &mut Storage) -> bool {
        self.tasks.review(storage)
    }

    /// Keeps one slow volume from filling the window that the host's other volumes share.
    pub(super) fn park_slow_tasks(&mut self, now: Time) {
        if !self.window.is_nearly_closed() || !self.nexus.has_several_units() {
            return;
        }
        for slot in self.tasks.slots() {
            let Some(Entry { task, transport, .. }) = self.tasks.get(slot) else { continue };
            if task.is_slow(now) && transport.place == Place::Window && self.window.has_room(Place::Parked) {
                self.window.release(Place::Window);
                self.window.hold(Place::Parked);
                (transport.place, self.announce_window) = (Place::Parked, true);
            }
        }
    }

    pub(super) fn remove(&mut self, slot: u16) {
        if let Some(entry) = self.tasks.remove(slot) {
            self.orphan_fetches += u16::from(entry.transport.fetching.is_some());
            self.window.release(entry.transport.place);
        }
    }
}
