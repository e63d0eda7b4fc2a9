//! Commands, from their capsule to their completion.

use tiderace_bdev::{AtOnce, CommandHandle, Event, Owner, Storage};
use tiderace_nvme::{Action, Command, Completion, MAX_TRANSFER_BYTES, Reply, Status, Task, fabrics, opcode};
use tiderace_reactor::{Buffer, Cause, Payer, Time, narrow, wide};

use super::admin::{Due, Exchange};
use super::fused::Fuse;
use super::tasks::{Entry, Fetch, Work};
use super::{Phase, Queue, Request};
use crate::mover::{HostBuffer, Mover, Part, Place, StreamMover};

impl Queue {
    #[inline]
    fn payer(&self) -> Payer {
        Payer { connection: self.settings.slot, target: self.opening.target, volume: None }
    }

    #[inline]
    pub(super) fn owner(&self, handle: CommandHandle) -> Owner {
        Owner { handle, payer: self.payer() }
    }

    /// See [`Storage::expect`].
    #[inline]
    pub(crate) fn expect(&self, command: &Command, storage: &Storage) {
        self.opening.namespaces.expect(command, storage);
    }

    /// `capsule` is what came behind the command, or the status for having come damaged.
    #[inline]
    pub(crate) fn command<M: Mover>(
        &mut self,
        command: &Command,
        capsule: Result<&[u8], Status>,
        mover: &mut M,
        storage: &mut Storage,
    ) -> Result<(), Cause> {
        self.head = if self.head + 1 >= self.opening.entries { 0 } else { self.head + 1 };
        if let Some(first) = self.fusing.take_if(|_| self.phase == Phase::Stopping) {
            self.settle_half(first, Status::INTERNAL_PATH_ERROR, storage);
        } else if let Some(first) = self.fusing.take_if(|_| !command.ends_fused_pair()) {
            self.settle_half(first, Status::MISSING_FUSED, storage);
        }
        let parsed = capsule.and_then(|capsule| HostBuffer::parse::<M>(command, capsule));
        let (host, data) = parsed.unwrap_or((HostBuffer::NONE, &[]));
        let work = match self.phase {
            // The host sends it again when it has connected to the next process.
            Phase::Stopping | Phase::Ended(_) => return Ok(()),
            _ if self.tasks.len() >= self.opening.entries.into() => {
                return Err(Cause::Protocol("the host has more commands open than its queue has entries"));
            }
            Phase::Open if self.opening.queue != 0 && command.opcode() != opcode::FABRICS => {
                let work = parsed.and_then(|_| self.opening.namespaces.decode(command, host.len, storage));
                if let Ok(work) = work
                    && self.serve_at_once(command.id(), work, host, data, mover, storage)
                {
                    return Ok(());
                }
                Work::Io(Task::new(work, storage.now()))
            }
            _ => self.admin_work(command, parsed.map(|_| host), data, storage.now()),
        };
        let (id, nsid, connection) = (command.id(), command.nsid(), self.settings.slot);
        let entry = |slot| Entry {
            handle: storage.handle(connection, slot),
            id,
            nsid,
            host,
            work,
            fetch: None,
            fuse: Fuse::None,
        };
        let handle = self.tasks.insert(entry);
        if command.is_fused() && self.opening.queue != 0 {
            self.fuse(command, handle, storage);
        }
        // Data that finds a buffer at once is copied only once.
        let is_used = !data.is_empty() && mover.has_room() && self.step(handle.task, Some(data), mover, storage);
        if !is_used {
            self.staging.of(handle.task)[..data.len()].copy_from_slice(data);
        }
        self.tasks.wake(handle.task);
        Ok(())
    }

    /// Says whether it has served a read or write of memory, which needs no task.
    #[inline]
    fn serve_at_once(
        &mut self,
        id: u16,
        work: tiderace_nvme::Work,
        host: HostBuffer,
        data: &[u8],
        mover: &mut impl Mover,
        storage: &mut Storage,
    ) -> bool {
        let data = (host.place == Place::Capsule).then_some(data);
        // Or new commands could take all room from those that wait for it.
        let op = work.op.filter(|_| mover.has_room() && !self.tasks.has_ready());
        let Some(done) = op.and_then(|op| storage.at_once(self.payer(), work.volume, op, data)) else {
            return false;
        };
        let (completion, implied) = (self.completion(id, Status::SUCCESS, 0), !self.opening.flow_control);
        match done {
            AtOnce::Read(data) => mover.send(Part { id, host, offset: 0 }, data, Some(completion), implied),
            AtOnce::Written => mover.complete(completion, host),
        }
        true
    }

    #[cold]
    fn admin_work(&mut self, command: &Command, host: Result<HostBuffer, Status>, data: &[u8], now: Time) -> Work {
        self.kept_alive_at = now;
        let (is_connect, is_open) = (command.fabrics_kind() == Some(fabrics::CONNECT), self.phase == Phase::Open);
        let status = match host {
            Err(status) => status,
            Ok(host) if host.len > MAX_TRANSFER_BYTES => Status::INVALID_FIELD,
            Ok(host) if command.authenticates() && (is_open || self.phase == Phase::Authenticating) => {
                return Work::Admin(Exchange::new(command, host.len, data));
            }
            Ok(_) if self.phase == Phase::Authenticating => Status::AUTHENTICATION_REQUIRED,
            Ok(_) if is_connect == is_open || self.phase == Phase::Connecting => Status::SEQUENCE_ERROR,
            Ok(_) if is_open && self.opening.queue != 0 => Status::INVALID_OPCODE,
            Ok(_) if command.opcode() == opcode::KEEP_ALIVE => Status::SUCCESS,
            Ok(host) => {
                self.phase = if is_connect { Phase::Connecting } else { self.phase };
                return Work::Admin(Exchange::new(command, host.len, data));
            }
        };
        Work::Io(Task::new(Err(status), now))
    }

    #[inline]
    fn completion(&self, id: u16, status: Status, result: u64) -> Completion {
        let head = if self.opening.flow_control { self.head } else { u16::MAX };
        Completion { result, head, queue: self.opening.queue, id, status }
    }

    /// Steps the tasks that can go on, as far as there is room.
    #[inline]
    pub(crate) fn run(&mut self, mover: &mut impl Mover, storage: &mut Storage) {
        while mover.has_room()
            && let Some(slot) = self.tasks.next_ready()
        {
            self.step(slot, None, mover, storage);
        }
        self.advance_flush(storage);
        if self.phase == Phase::Stopping && self.tasks.is_empty() {
            self.phase = Phase::Ended(Cause::Shutdown);
        }
    }

    /// Moves at most one chunk of a task. Says whether that used up `capsule`, its data that is not yet staged.
    #[inline]
    fn step(&mut self, slot: u16, capsule: Option<&[u8]>, mover: &mut impl Mover, storage: &mut Storage) -> bool {
        let Some(&mut Entry { handle, fuse, fetch: None, .. }) = self.tasks.get(slot) else { return false };
        if fuse != Fuse::None && self.waits_for_other_half(handle, fuse) {
            return false;
        }
        let owner = self.owner(handle);
        let Some(Entry { id, host, work, .. }) = self.tasks.get(slot) else { return false };
        let (id, host) = (*id, *host);
        let action = match work {
            Work::Io(task) => task.step(&self.opening.namespaces, storage, owner),
            Work::Admin(_) => self.step_admin(slot, owner, mover.as_stream(), storage),
        };
        let Some(Entry { fetch, .. }) = self.tasks.get(slot) else { return false };
        match action {
            Action::Wait => {}
            Action::Fetch { offset, len, mut buffer } if host.place == Place::Capsule => {
                let data = capsule.unwrap_or_else(|| self.staging.of(slot));
                buffer.bytes_mut()[..wide(len)].copy_from_slice(&data[wide(offset)..][..wide(len)]);
                self.deliver(handle, buffer, len, storage);
                // A capsule's data is shorter than any job's chunk.
                return true;
            }
            Action::Fetch { offset, len, buffer } => {
                let buffer = mover.fetch(Part { id, host, offset }, len, buffer, handle);
                *fetch = Some(Fetch { offset, len, buffer, received: 0, failure: None });
            }
            Action::Send { offset, data, last } => {
                let completion = last.then(|| self.finish(slot, Status::SUCCESS, storage)).flatten();
                mover.send(Part { id, host, offset }, data, completion, self.is_implied(completion));
                self.tasks.wake(slot);
            }
            Action::Fused { len, buffer } => self.take_fused_data(slot, len, buffer, storage),
            Action::Done(status) => {
                self.finish(slot, status, storage).into_iter().for_each(|it| mover.complete(it, host))
            }
        }
        false
    }

    /// In a stream it moves the data itself, as much as there is room for.
    #[cold]
    #[inline(never)]
    fn step_admin(
        &mut self,
        slot: u16,
        owner: Owner,
        stream: Option<&mut dyn StreamMover>,
        storage: &mut Storage,
    ) -> Action {
        let Some(Entry { handle, id, host, work: Work::Admin(exchange), fetch, .. }) = self.tasks.get(slot) else {
            return Action::Wait;
        };
        let (handle, id, host, command) = (*handle, *id, *host, exchange.command);
        if exchange.reads_long_log(host.len) && *self.long_log.get_or_insert(slot) != slot {
            return Action::Wait;
        }
        let request = |data| Request::Command { handle, command, host_bytes: host.len, data };
        self.requests.extend(exchange.forward().map(request));
        match (exchange.due(host.len), stream) {
            (Due::Fetch, Some(stream)) => {
                stream.ask(Part { id, host, offset: 0 }, host.len, handle);
                *fetch = Some(Fetch { offset: 0, len: host.len, buffer: None, received: 0, failure: None });
            }
            (Due::Send(offset), Some(stream)) => {
                let (mut piece, left) = ([0; 8 << 10], host.len - offset);
                let len = left.min(stream.room_for_copy()).min(narrow(piece.len()));
                let piece = &mut piece[..wide(len)];
                exchange.fill(piece);
                let completion = (len == left).then(|| self.finish(slot, Status::SUCCESS, storage)).flatten();
                stream.send_copy(Part { id, host, offset }, piece, completion, self.is_implied(completion));
                self.tasks.wake(slot);
            }
            _ => return exchange.step(host.len, storage, owner),
        }
        Action::Wait
    }

    #[inline]
    fn is_implied(&self, completion: Option<Completion>) -> bool {
        !self.opening.flow_control && completion.is_some_and(|completion| completion.result == 0)
    }

    #[inline]
    fn finish(&mut self, slot: u16, status: Status, storage: &mut Storage) -> Option<Completion> {
        let Entry { id, nsid, work, fuse, .. } = self.tasks.remove(slot)?;
        let status = if fuse == Fuse::None { status } else { self.end_half(fuse, status, storage) };
        let result = if let Work::Admin(exchange) = &work { exchange.result() } else { 0 };
        if status != Status::SUCCESS {
            self.opening.errors.iter().for_each(|log| log.record(self.opening.queue, id, nsid, status));
        }
        match (work, self.refusal) {
            (Work::Admin(_), Some(cause)) => self.end(cause, storage),
            (Work::Admin(_), None) if self.phase == Phase::Connecting && status != Status::SUCCESS => {
                self.phase = Phase::New
            }
            (Work::Admin(_), None) if self.long_log == Some(slot) => {
                self.long_log = None;
                // In turn, or new commands in low slots could keep an old one waiting.
                (slot..self.tasks.slots().end).chain(0..slot).for_each(|slot| self.tasks.wake(slot));
            }
            _ => {}
        }
        Some(self.completion(id, status, result))
    }

    /// Hands a task the data that it has asked for.
    #[inline]
    fn deliver(&mut self, handle: CommandHandle, buffer: Buffer, len: u32, storage: &mut Storage) {
        let owner = self.owner(handle);
        match self.tasks.by_handle(handle).map(|entry| &mut entry.work) {
            Some(Work::Io(task)) => match task.job() {
                Some(job) => job.fetched(storage, owner, buffer, len),
                None => storage.pool.give(buffer),
            },
            Some(Work::Admin(exchange)) => {
                exchange.take_data(&buffer.bytes()[..wide(len)]);
                exchange.fetched();
                storage.pool.give(buffer);
            }
            _ => storage.pool.give(buffer),
        }
        self.tasks.wake(handle.task);
    }

    /// Takes the buffer of a fetch whose data has all come.
    pub(crate) fn fetched(&mut self, handle: CommandHandle, buffer: Buffer, storage: &mut Storage) {
        self.data_at = storage.now();
        match self.tasks.by_handle(handle).and_then(|entry| entry.fetch.take()) {
            Some(Fetch { len, failure: None, .. }) => self.deliver(handle, buffer, len, storage),
            fetch => {
                storage.pool.give(buffer);
                fetch.and_then(|fetch| fetch.failure).into_iter().for_each(|it| self.abort(handle.task, it, storage));
            }
        }
    }

    /// The offset and length of what the host has yet to send in the stream for this task.
    pub(crate) fn expected_data(&mut self, task: u16, id: u16) -> Option<(u32, u32)> {
        let fetch = self.tasks.get(task).filter(|entry| entry.id == id)?.fetch.as_ref()?;
        Some((fetch.offset + fetch.received, fetch.len - fetch.received))
    }

    /// `data` is no more than [`Self::expected_data`] has said.
    pub(crate) fn take_data(&mut self, task: u16, data: &[u8], now: Time) {
        let Some(Entry { work, fetch: Some(fetch), .. }) = self.tasks.get(task).filter(|_| !data.is_empty()) else {
            return;
        };
        match (&mut fetch.buffer, work) {
            (Some(buffer), _) => buffer.bytes_mut()[wide(fetch.received)..][..data.len()].copy_from_slice(data),
            (None, Work::Admin(exchange)) => exchange.take_data(data),
            (None, Work::Io(_)) => return,
        }
        (fetch.received, self.data_at) = (fetch.received + narrow(data.len()), now);
    }

    /// The end of one data PDU.
    pub(crate) fn end_data(&mut self, task: u16, intact: bool, storage: &mut Storage) {
        let Some(entry) = self.tasks.get(task) else { return };
        let (handle, Some(fetch)) = (entry.handle, &mut entry.fetch) else { return };
        fetch.failure = fetch.failure.or((!intact).then_some(Status::TRANSIENT_TRANSPORT_ERROR));
        if fetch.received < fetch.len {
            return;
        }
        match (fetch.buffer.take(), fetch.failure, &mut entry.work) {
            (Some(buffer), ..) => self.fetched(handle, buffer, storage),
            (None, Some(status), _) => self.abort(task, status, storage),
            (None, None, Work::Admin(exchange)) => {
                exchange.fetched();
                entry.fetch = None;
                self.tasks.wake(task);
            }
            (None, None, Work::Io(_)) => {}
        }
    }

    /// Watches late writes, and wakes the tasks that are held for a volume. Says whether there are any of those.
    pub fn review_tasks(&mut self, storage: &mut Storage) -> bool {
        let mut has_woken = false;
        for slot in self.tasks.slots() {
            if let Some(Entry { work: Work::Io(task), handle, .. }) = self.tasks.get(slot)
                && let Some(job) = task.job()
            {
                job.watch_if_late(storage, *handle);
                if job.is_held() {
                    self.tasks.wake(slot);
                    has_woken = true;
                }
            }
        }
        has_woken
    }

    /// Nothing more of it enters a disk. If its data is on its way, it is answered when that has come.
    pub(super) fn give_up(&mut self, slot: u16, status: Status, storage: &mut Storage) {
        let Some(Entry { work: Work::Io(task), fetch, handle, .. }) = self.tasks.get(slot) else { return };
        task.abort(status, storage, *handle);
        fetch.iter_mut().for_each(|fetch| fetch.failure = Some(status));
        self.tasks.wake(slot);
    }

    pub(super) fn give_up_all(&mut self, chosen: impl Fn(&Task) -> bool, status: Status, storage: &mut Storage) {
        for slot in self.tasks.slots() {
            if self.tasks.get(slot).is_some_and(|entry| matches!(&entry.work, Work::Io(task) if chosen(task))) {
                self.give_up(slot, status, storage);
            }
        }
    }

    /// Stops a task's work, and has it end with `status`. A write that is in a disk keeps its claim.
    pub(super) fn abort(&mut self, slot: u16, status: Status, storage: &mut Storage) {
        let Some(owner) = self.tasks.get(slot).map(|entry| entry.handle).map(|handle| self.owner(handle)) else {
            return;
        };
        let Some(entry) = self.tasks.get(slot) else { return };
        entry.fetch.take().and_then(|fetch| fetch.buffer).into_iter().for_each(|buffer| storage.pool.give(buffer));
        match &mut entry.work {
            Work::Io(task) => task.abort(status, storage, owner.handle),
            Work::Admin(exchange) => exchange.abort(status, storage, owner),
        }
        self.tasks.wake(slot);
    }

    pub(super) fn reply(&mut self, handle: CommandHandle, reply: Option<Reply>) {
        match (self.tasks.by_handle(handle), reply) {
            (Some(Entry { work: Work::Admin(exchange), .. }), Some(reply)) => exchange.reply(reply),
            (Some(_), None) => drop(self.tasks.remove(handle.task)),
            _ => {}
        }
        self.tasks.wake(handle.task);
    }

    /// Takes a buffer or a disk's answer for one of the queue's tasks.
    #[inline]
    pub fn handle(&mut self, handle: CommandHandle, event: Event, storage: &mut Storage) {
        match (self.tasks.by_handle(handle).map(|entry| &mut entry.work), event) {
            (Some(Work::Io(task)), event) => match task.job() {
                Some(job) => job.handle(storage, event),
                None => event.discard(&mut storage.pool),
            },
            (Some(Work::Admin(exchange)), Event::Granted(buffer)) => exchange.granted(buffer),
            (_, event) => return self.handle_flush(handle, event, storage),
        }
        self.tasks.wake(handle.task);
    }
}
