//! SCSI commands, from their information unit to their response.

use tiderace_bdev::{AtOnce, CommandHandle, Event, Fetch, Owner, Storage};
use tiderace_rdma::Outbound;
use tiderace_reactor::{Buffer, Cause, Payer, StagingBuffers, Time, Want, wide};
use tiderace_scsi::{Action, Attribute, Buffers, Entry, FlowControl, Outcome, Place, Sense, TaskManager};

use super::credits::Credits;
use super::transfer::{HostBuffer, Transfer};
use crate::descriptor::{Cursor, Descriptor, Segment, check_table};
use crate::iu::{self, Command};

/// A chunk whose segments are being put in the send queue, which may lack room for all. No other data moves meanwhile.
#[derive(Clone, Copy)]
struct OpenChunk {
    handle: CommandHandle,
    /// If the chunk ends its task.
    outcome: Option<Outcome>,
}

/// A channel's open commands, and the movement of their data.
pub(super) struct Commands {
    payer: Payer,
    tasks: TaskManager<Transfer>,
    /// For each task: its table of memory descriptors, or its immediate data.
    staging: StagingBuffers,
    open_chunk: Option<OpenChunk>,
}

impl Commands {
    pub fn new(payer: Payer, tasks: TaskManager<Transfer>, staging: StagingBuffers) -> Self {
        Self { payer, tasks, staging, open_chunk: None }
    }

    #[inline]
    pub fn tasks(&mut self) -> &mut TaskManager<Transfer> {
        &mut self.tasks
    }

    /// Whether some data and its response can be sent.
    #[inline]
    fn has_room(&self, outbound: &Outbound) -> bool {
        self.open_chunk.is_none() && outbound.has_room(2, 0)
    }

    /// Takes a command that has spent its credit.
    #[inline]
    pub fn receive(
        &mut self,
        request: Command,
        unread_since: Option<Time>,
        credits: &mut Credits,
        outbound: &mut Outbound,
        storage: &mut Storage,
    ) {
        let buffers = Buffers { data_in: request.data_in.len(), data_out: request.data_out.len() };
        let attribute = request.attribute.unwrap_or(Attribute::Simple);
        let runs_now = attribute == Attribute::Simple && !self.tasks.has_barrier() && self.has_room(outbound);
        let is_usual = runs_now && request.attribute.is_some() && unread_since.is_none();
        if is_usual && self.serve_at_once(&request, buffers, outbound, storage) {
            credits.release(Place::Window);
            iu::send_response(outbound, request.tag, credits.grant(), Outcome::GOOD, false);
            return;
        }
        let mut command = self.tasks.nexus_mut().decode(request.lun, request.cdb, buffers, storage);
        if request.attribute.is_none() {
            command.refuse(Sense::INVALID_TASK_ATTRIBUTE);
        }
        let descriptor = if command.writes() { request.data_out } else { request.data_in };
        let host = match descriptor {
            Descriptor::None | Descriptor::Table { .. } => HostBuffer::Remote(Cursor::default()),
            Descriptor::Direct(segment) => HostBuffer::Remote(Cursor::direct(segment)),
            Descriptor::RemoteTable { table, total } => {
                HostBuffer::AwaitingTable { table, total, has_requested_buffer: false, buffer: None }
            }
            Descriptor::Immediate(_) => HostBuffer::Immediate,
        };
        let transfer = Transfer { tag: request.tag, host, open_fetches: 0 };
        let entry = self.tasks.start(command, attribute, transfer, self.payer.connection, credits, storage);
        if let Some(arrived) = unread_since {
            entry.note_late_arrival(arrived, storage);
        }
        let handle = entry.handle;
        match descriptor {
            Descriptor::Table { table, .. } => self.stage(handle, table),
            Descriptor::Immediate(data) => {
                // Data that finds a buffer at once is copied only once.
                let is_used = runs_now && self.step(handle, Some(data), credits, outbound, storage);
                if !is_used {
                    self.stage(handle, data);
                }
            }
            Descriptor::None | Descriptor::Direct(_) | Descriptor::RemoteTable { .. } => {}
        }
        self.tasks.wake(handle);
    }

    /// Moves the data of a read or write of memory without making a task of it. Says whether it could.
    #[inline]
    fn serve_at_once(
        &mut self,
        request: &Command,
        buffers: Buffers,
        outbound: &mut Outbound,
        storage: &mut Storage,
    ) -> bool {
        let read_to = if let Descriptor::Direct(segment) = request.data_in { Some(segment.remote) } else { None };
        let immediate = if let Descriptor::Immediate(data) = request.data_out { Some(data) } else { None };
        if read_to.is_none() && buffers.data_in > 0 {
            return false;
        }
        let Some((volume, op)) = self.tasks.nexus().plain_io(request.lun, &request.cdb, buffers, storage) else {
            return false;
        };
        let Some(done) = storage.at_once(self.payer, volume, op, immediate) else { return false };
        if let AtOnce::Read(data) = done {
            outbound.write(data, read_to.expect("only a read into one segment is served at once"));
        }
        true
    }

    fn stage(&mut self, handle: CommandHandle, bytes: &[u8]) {
        self.staging.of(handle.task)[..bytes.len()].copy_from_slice(bytes);
    }

    /// Steps the tasks that are ready, as far as there is room to send.
    #[inline]
    pub fn run(&mut self, credits: &mut Credits, outbound: &mut Outbound, storage: &mut Storage) {
        self.tasks.enable_dormant();
        while self.tasks.has_ready() && self.has_room(outbound) {
            if let Some(handle) = self.tasks.next_ready() {
                self.step(handle, None, credits, outbound, storage);
            }
        }
    }

    /// Moves at most one chunk of a task. Says whether that used up `immediate`, its data that is not yet staged.
    fn step(
        &mut self,
        handle: CommandHandle,
        immediate: Option<&[u8]>,
        credits: &mut Credits,
        outbound: &mut Outbound,
        storage: &mut Storage,
    ) -> bool {
        let owner = Owner { handle, payer: self.payer };
        let Some(Entry { task, transport, .. }) = self.tasks.get(handle) else { return false };
        let awaits_table = matches!(transport.host, HostBuffer::AwaitingTable { .. });
        if transport.open_fetches > 0 && (awaits_table || !task.may_fetch_ahead()) {
            return false;
        }
        if let HostBuffer::AwaitingTable { table, has_requested_buffer, buffer, .. } = &mut transport.host
            && task.job().is_some()
        {
            if !*has_requested_buffer {
                *has_requested_buffer = true;
                *buffer =
                    storage.request_buffer(handle, Want { bytes: table.len, payer: owner.payer, arriving: false });
            }
            if let Some(buffer) = buffer.take() {
                transport.open_fetches += 1;
                outbound.read(buffer, 0, table.len, table.remote, handle.tag());
            }
            return false;
        }
        let Some((action, Entry { task, transport, .. })) = self.tasks.step(owner, storage) else { return false };
        match action {
            Action::Wait => {}
            Action::Fetch(Fetch { offset, len, mut buffer }) if matches!(transport.host, HostBuffer::Immediate) => {
                let data = immediate.unwrap_or_else(|| self.staging.of(handle.task));
                buffer.bytes_mut()[..wide(len)].copy_from_slice(&data[wide(offset)..][..wide(len)]);
                task.job().expect("only a job fetches").fetched(storage, owner, buffer);
                self.tasks.wake(handle);
                // Immediate data is shorter than any job's chunk.
                return true;
            }
            Action::Fetch(Fetch { len, buffer, .. }) => {
                transport.open_fetches += 1;
                outbound.begin_read(buffer, len, handle.tag());
                self.open_chunk = Some(OpenChunk { handle, outcome: None });
            }
            Action::Send { data, outcome, .. } => {
                outbound.begin_write(data);
                self.open_chunk = Some(OpenChunk { handle, outcome });
            }
            Action::Done(outcome) => self.respond(handle, outcome, credits, outbound),
        }
        self.continue_chunk(credits, outbound);
        false
    }

    /// Stages as much as fits of the open chunk, or gives it up if its task has been aborted.
    #[inline]
    pub fn continue_chunk(&mut self, credits: &mut Credits, outbound: &mut Outbound) {
        let Some(OpenChunk { handle, outcome }) = self.open_chunk else { return };
        let entry = self.tasks.get(handle).filter(|entry| !entry.is_aborted());
        let Some(HostBuffer::Remote(cursor)) = entry.map(|entry| &mut entry.transport.host) else {
            self.open_chunk = None;
            outbound.cut_short();
            return;
        };
        while let wanted @ 1.. = outbound.unplaced() {
            // The response goes right behind the data: the card keeps their order.
            if !outbound.has_room_to_place(2) {
                return;
            }
            let Segment { remote, len } = cursor.take(wanted, self.staging.of(handle.task));
            outbound.place(remote, len);
        }
        self.open_chunk = None;
        match outcome {
            Some(outcome) => self.respond(handle, outcome, credits, outbound),
            None => self.tasks.wake(handle),
        }
    }

    /// Takes the buffer of RDMA READs that have succeeded.
    pub fn fetched(&mut self, tag: u64, buffer: Buffer, storage: &mut Storage) -> Result<(), Cause> {
        let handle = CommandHandle::from_tag(self.payer.connection, tag);
        let Some(Entry { task, transport, .. }) = self.tasks.get(handle) else {
            self.tasks.orphaned_fetch_ended();
            storage.pool.give(buffer);
            return Ok(());
        };
        let mut checked = Ok(());
        transport.open_fetches -= 1;
        match (task.job(), &transport.host) {
            (Some(_), &HostBuffer::AwaitingTable { table: Segment { len, .. }, total, .. }) => {
                let table = &mut self.staging.of(handle.task)[..wide(len)];
                table.copy_from_slice(&buffer.bytes()[..wide(len)]);
                storage.pool.give(buffer);
                checked = check_table(table, total);
                transport.host = HostBuffer::Remote(Cursor::default());
            }
            (Some(job), _) => job.fetched(storage, Owner { handle, payer: self.payer }, buffer),
            (None, _) => storage.pool.give(buffer),
        }
        self.tasks.wake(handle);
        checked
    }

    /// Takes a buffer or a disk's answer for a task.
    #[inline]
    pub fn handle(&mut self, handle: CommandHandle, event: Event, storage: &mut Storage) {
        let Some(entry) = self.tasks.get(handle) else {
            event.discard(&mut storage.pool);
            return;
        };
        match (&mut entry.transport.host, entry.task.job(), event) {
            (HostBuffer::AwaitingTable { buffer, .. }, Some(_), Event::Granted(granted)) => *buffer = Some(granted),
            (_, Some(job), event) => job.handle(storage, event),
            (_, None, event) => event.discard(&mut storage.pool),
        }
        self.tasks.wake(handle);
    }

    #[inline]
    fn respond(&mut self, handle: CommandHandle, outcome: Outcome, credits: &mut Credits, outbound: &mut Outbound) {
        if let Some(Entry { task, transport, .. }) = self.tasks.remove(handle, credits) {
            iu::send_response(outbound, transport.tag, credits.grant(), outcome, task.command().writes());
        }
    }
}
