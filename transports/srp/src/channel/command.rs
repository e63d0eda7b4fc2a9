//! SCSI commands, from their information unit to their response.

use tiderace_bdev::{AtOnce, CommandHandle, Owner, Storage};
use tiderace_rdma::Outbound;
use tiderace_reactor::{Buffer, Cause, Payer, Time, Want, wide};
use tiderace_scsi::{Action, Attribute, Buffers, Entry, Outcome, Sense, Status, Task};

use super::Channel;
use crate::descriptor::{Cursor, Descriptor, Segment, check_table};
use crate::unit::{self, Command, Tag};

/// Where a task's data comes from or goes.
pub(super) enum HostBuffer {
    /// Any table is in the task's staging buffer.
    Remote(Cursor),
    /// The data is in the task's staging buffer.
    Immediate,
    /// The host has the table. It is fetched through a pool buffer, before the task takes any other.
    AwaitingTable { table: Segment, total: u32, asked: bool, landing: Option<Buffer> },
}

/// What SRP keeps for a task.
pub(super) struct Transfer {
    pub tag: Tag,
    pub host: HostBuffer,
    /// The length that RDMA READs are fetching.
    pub fetching: Option<u32>,
    pub parked: bool,
    /// A task management function has aborted it, and waits for its response to leave.
    pub cleared: bool,
}

/// A chunk that has more segments than the send queue had room for. No other data moves until it has.
#[derive(Clone, Copy)]
pub(super) struct Moving {
    handle: CommandHandle,
    /// If the chunk ends its task.
    outcome: Option<Outcome>,
}

impl Channel {
    #[inline]
    fn payer(&self) -> Payer {
        Payer { connection: self.settings.slot, target: self.settings.target, volume: None }
    }

    #[inline]
    fn owner(&self, handle: CommandHandle) -> Owner {
        Owner { handle, payer: self.payer() }
    }

    /// Whether some data and its response can be sent.
    #[inline]
    fn has_room(&self, outbound: &Outbound) -> bool {
        self.moving.is_none() && outbound.has_room(2, 0)
    }

    #[inline]
    pub(super) fn command(
        &mut self,
        request: Command,
        unread_since: Option<Time>,
        outbound: &mut Outbound,
        storage: &mut Storage,
    ) {
        let buffers = Buffers { data_in: request.data_in.len(), data_out: request.data_out.len() };
        let (tag, attribute) = (request.tag, request.attribute.unwrap_or(Attribute::Simple));
        let runs_now = attribute == Attribute::Simple && !self.tasks.has_barrier() && self.has_room(outbound);
        let read_to = if let Descriptor::Direct(segment) = request.data_in { Some(segment.remote) } else { None };
        let immediate = if let Descriptor::Immediate(data) = request.data_out { Some(data) } else { None };
        if runs_now
            && request.attribute.is_some()
            && unread_since.is_none()
            && let Some((volume, op)) = self.nexus.plain_io(request.lun, &request.cdb, buffers, storage)
            && (read_to.is_some() || buffers.data_in == 0)
            && let Some(done) = storage.at_once(self.payer(), volume, op, immediate)
        {
            if let AtOnce::Read(data) = done {
                outbound.write(data, read_to.expect("only a read into one segment is served at once"));
            }
            self.credits.release(false);
            return unit::send_response(outbound, tag, self.credits.grant(), Outcome::GOOD, false);
        }
        let mut command = self.nexus.decode(request.lun, request.cdb, buffers, storage);
        if request.attribute.is_none() {
            command.refuse(Sense::INVALID_TASK_ATTRIBUTE);
        }
        let (descriptor, immediate) =
            if command.writes() { (request.data_out, immediate) } else { (request.data_in, None) };
        let (host, mut kept) = match descriptor {
            Descriptor::None => (HostBuffer::Remote(Cursor::default()), &[][..]),
            Descriptor::Direct(segment) => (HostBuffer::Remote(Cursor::direct(segment)), &[][..]),
            Descriptor::Table { table, .. } => (HostBuffer::Remote(Cursor::default()), table),
            Descriptor::RemoteTable { table, total } => {
                (HostBuffer::AwaitingTable { table, total, asked: false, landing: None }, &[][..])
            }
            Descriptor::Immediate(data) => (HostBuffer::Immediate, data),
        };
        let (mut task, connection) = (Task::new(command, storage.now()), self.settings.slot);
        if !self.credits.can_park() && command.disk_volume().is_some_and(|volume| storage.is_stuck(volume)) {
            task.refuse(Status::TaskSetFull);
        }
        let transfer = Transfer { tag, host, fetching: None, parked: false, cleared: false };
        let handle = self.tasks.insert(task, attribute, transfer, |slot| storage.handle(connection, slot));
        if let Some(arrived) = unread_since {
            self.tasks.note_late_arrival(handle, arrived, storage);
        }
        // Data that finds a buffer at once is copied only once.
        if runs_now && immediate.is_some() && self.step(handle, immediate, outbound, storage) {
            kept = &[];
        }
        self.staging.of(handle.task)[..kept.len()].copy_from_slice(kept);
        self.tasks.wake(handle.task);
    }

    #[inline]
    pub(super) fn run_tasks(&mut self, outbound: &mut Outbound, storage: &mut Storage) {
        loop {
            self.tasks.enable_dormant();
            if !self.tasks.has_ready() {
                return;
            }
            while self.tasks.has_ready() {
                if !self.has_room(outbound) {
                    return;
                }
                if let Some(handle) = self.tasks.next_ready() {
                    self.step(handle, None, outbound, storage);
                }
            }
        }
    }

    /// Moves at most one chunk of a task. Says whether that used up `immediate`, its data that is not yet staged.
    fn step(
        &mut self,
        handle: CommandHandle,
        immediate: Option<&[u8]>,
        outbound: &mut Outbound,
        storage: &mut Storage,
    ) -> bool {
        let owner = self.owner(handle);
        let Some(Entry { task, transport, .. }) = self.tasks.get(handle.task) else { return false };
        if transport.fetching.is_some() {
            return false;
        }
        if let (HostBuffer::AwaitingTable { table, asked, landing, .. }, Some(_)) = (&mut transport.host, task.job()) {
            if !std::mem::replace(asked, true) {
                *landing =
                    storage.request_buffer(handle, Want { bytes: table.len, payer: owner.payer, arriving: false });
            }
            if let Some(buffer) = landing.take() {
                transport.fetching = Some(table.len);
                outbound.read(buffer, 0, table.len, table.remote, handle.tag());
            }
            return false;
        }
        match task.step(&mut self.nexus, storage, owner) {
            Action::Wait => {}
            Action::Fetch { offset, len, mut buffer } if matches!(transport.host, HostBuffer::Immediate) => {
                let data = immediate.unwrap_or_else(|| self.staging.of(handle.task));
                buffer.bytes_mut()[..wide(len)].copy_from_slice(&data[wide(offset)..][..wide(len)]);
                task.job().expect("only a job fetches").fetched(storage, owner, buffer, len);
                self.tasks.wake(handle.task);
                // Immediate data is shorter than any job's chunk.
                return true;
            }
            Action::Fetch { len, buffer, .. } => {
                transport.fetching = Some(len);
                outbound.begin_read(buffer, len, handle.tag());
                self.moving = Some(Moving { handle, outcome: None });
            }
            Action::Send { data, outcome, .. } => {
                outbound.begin_write(data);
                self.moving = Some(Moving { handle, outcome });
            }
            Action::Done(outcome) => self.respond(handle.task, outcome, outbound),
        }
        self.move_on(outbound);
        false
    }

    /// Stages as much as fits of the chunk that is moving, or gives it up if its task has been aborted.
    #[inline]
    pub(super) fn move_on(&mut self, outbound: &mut Outbound) {
        let Some(Moving { handle, outcome }) = self.moving else { return };
        let Some(Entry { transport: Transfer { host: HostBuffer::Remote(cursor), cleared: false, .. }, .. }) =
            self.tasks.by_handle(handle)
        else {
            self.moving = None;
            return outbound.cut_short();
        };
        while let wanted @ 1.. = outbound.unplaced() {
            // The response goes right behind the data: the card keeps their order.
            if !outbound.has_room_to_place(2) {
                return;
            }
            let Segment { remote, len } = cursor.take(wanted, self.staging.of(handle.task));
            outbound.place(remote, len);
        }
        self.moving = None;
        match outcome {
            Some(outcome) => self.respond(handle.task, outcome, outbound),
            None => self.tasks.wake(handle.task),
        }
    }

    /// Takes the buffer of RDMA READs that have succeeded.
    pub(super) fn fetched(
        &mut self,
        handle: CommandHandle,
        buffer: Buffer,
        storage: &mut Storage,
    ) -> Result<(), Cause> {
        self.heard_at = storage.now();
        let owner = self.owner(handle);
        let Some(Entry { task, transport, .. }) = self.tasks.by_handle(handle) else {
            self.management.orphan_fetches -= 1;
            storage.pool.give(buffer);
            return Ok(());
        };
        let mut checked = Ok(());
        match (transport.fetching.take().zip(task.job()), &transport.host) {
            (Some((len, _)), &HostBuffer::AwaitingTable { total, .. }) => {
                let table = &mut self.staging.of(handle.task)[..wide(len)];
                table.copy_from_slice(&buffer.bytes()[..wide(len)]);
                storage.pool.give(buffer);
                (checked, transport.host) = (check_table(table, total), HostBuffer::Remote(Cursor::default()));
            }
            (Some((len, job)), _) => job.fetched(storage, owner, buffer, len),
            (None, _) => storage.pool.give(buffer),
        }
        self.tasks.wake(handle.task);
        checked
    }

    #[inline]
    fn respond(&mut self, slot: u16, outcome: Outcome, outbound: &mut Outbound) {
        if let Some(Entry { task, transport, .. }) = self.remove(slot) {
            unit::send_response(outbound, transport.tag, self.credits.grant(), outcome, task.command().writes());
        }
    }

    #[inline]
    pub(super) fn remove(&mut self, slot: u16) -> Option<Entry<Transfer>> {
        let entry = self.tasks.remove(slot)?;
        self.management.orphan_fetches += u16::from(entry.transport.fetching.is_some());
        self.credits.release(entry.transport.parked);
        Some(entry)
    }

    pub fn review_tasks(&mut self, storage: &mut Storage) -> bool {
        self.tasks.review(storage)
    }

    /// Keeps one slow volume from using up the credits that the host's other volumes share.
    pub(super) fn park_slow_tasks(&mut self, now: Time) {
        if !self.credits.are_running_out() || !self.nexus.has_several_units() {
            return;
        }
        for slot in self.tasks.slots() {
            let Some(Entry { task, transport, .. }) = self.tasks.get(slot) else { continue };
            if task.is_slow(now) && !transport.parked && self.credits.can_park() {
                self.credits.park();
                transport.parked = true;
            }
        }
    }
}
