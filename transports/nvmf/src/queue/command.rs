//! Commands, from their capsule to their completion.

use tiderace_bdev::{AtOnce, CommandHandle, Event, Fetch, Intake, Op, Owner, Storage};
use tiderace_nvme::wire::fabrics::fctype;
use tiderace_nvme::{Action, Command, Completion, MAX_TRANSFER_BYTES, Reply, Status, Task, opcode};
use tiderace_reactor::{Cause, Payer, Time, narrow, wide};
use zerocopy::byteorder::little_endian::{U16, U64};

use super::admin::{AdminTask, Due};
use super::fused::Fuse;
use super::tasks::{Entry, Owed, Work};
use super::{Phase, Queue, Request};
use crate::mover::{HostBuffer, Mover, Part, Place, StreamMover};

impl Queue {
    #[inline]
    fn payer(&self) -> Payer {
        Payer { connection: self.settings.slot, target: self.parameters.target, volume: None }
    }

    #[inline]
    pub(super) fn owner(&self, handle: CommandHandle) -> Owner {
        Owner { handle, payer: self.payer() }
    }

    /// The read or write that a command seems to be. It has not been checked.
    #[inline]
    pub(crate) fn peek(&self, command: &Command, storage: &Storage) -> Option<(u16, Op)> {
        self.parameters.namespaces.peek(command, storage)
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
        self.head = if self.head + 1 >= self.parameters.entries { 0 } else { self.head + 1 };
        if let Some(first) = self.fusing {
            self.check_fused_pair(first, command, storage);
        }
        let parsed = capsule.and_then(|capsule| HostBuffer::parse::<M>(command, capsule));
        let (host, data) = parsed.unwrap_or((HostBuffer::NONE, &[]));
        let work = match self.phase {
            // The host sends it again when it has connected to the next process.
            Phase::Stopping | Phase::Ended(_) => return Ok(()),
            _ if self.tasks.len() >= self.parameters.entries.into() => {
                return Err(Cause::Protocol("the host has more commands open than its queue has entries"));
            }
            Phase::Open if self.parameters.queue != 0 && command.opcode != opcode::FABRICS => {
                let work = parsed.and_then(|_| self.parameters.namespaces.decode(command, host.len, storage));
                if let Ok(work) = work
                    && self.serve_at_once(command.cid.get(), work, host, data, mover, storage)
                {
                    return Ok(());
                }
                Work::Io(Task::new(work, storage.now()))
            }
            _ => self.admin_work(command, parsed.map(|_| host), data, storage.now()),
        };
        let connection = self.settings.slot;
        let entry = |slot| Entry {
            handle: storage.handle(connection, slot),
            cid: command.cid.get(),
            nsid: command.nsid.get(),
            host,
            work,
            owed: None,
            fuse: Fuse::None,
        };
        let handle = self.tasks.insert(entry);
        if command.is_fused() && self.parameters.queue != 0 {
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

    /// Fails the first half of a fused pair, unless `next` will be taken as its second.
    #[cold]
    fn check_fused_pair(&mut self, first: CommandHandle, next: &Command, storage: &mut Storage) {
        let status = if self.phase == Phase::Stopping {
            Status::INTERNAL_PATH_ERROR
        } else if next.ends_fused_pair() {
            return;
        } else {
            Status::MISSING_FUSED
        };
        self.fusing = None;
        self.settle_half(first, status, storage);
    }

    /// Says whether it has served a read or write of memory, which needs no task.
    #[inline]
    fn serve_at_once(
        &mut self,
        cid: u16,
        work: tiderace_nvme::Work,
        host: HostBuffer,
        data: &[u8],
        mover: &mut impl Mover,
        storage: &mut Storage,
    ) -> bool {
        let data = (host.place == Place::Capsule).then_some(data);
        // Or new commands could take all room from those that wait for it.
        if !mover.has_room() || self.tasks.has_ready() {
            return false;
        }
        let Some(op) = work.op else { return false };
        let Some(done) = storage.at_once(self.payer(), work.volume, op, data) else { return false };
        let completion = self.completion(cid, Status::SUCCESS, 0);
        let implied = !self.parameters.flow_control;
        match done {
            AtOnce::Read(data) => mover.send(Part { cid, host, offset: 0 }, data, Some(completion), implied),
            AtOnce::Written => mover.complete(completion, host),
        }
        true
    }

    #[cold]
    fn admin_work(&mut self, command: &Command, host: Result<HostBuffer, Status>, data: &[u8], now: Time) -> Work {
        self.kept_alive_at = now;
        let is_connect = command.fctype() == Some(fctype::CONNECT);
        let is_open = self.phase == Phase::Open;
        let status = match host {
            Err(status) => status,
            Ok(host) if host.len > MAX_TRANSFER_BYTES => Status::INVALID_FIELD,
            Ok(host) if command.authenticates() && (is_open || self.phase == Phase::Authenticating) => {
                return Work::Admin(AdminTask::new(command, host.len, data));
            }
            Ok(_) if self.phase == Phase::Authenticating => Status::AUTHENTICATION_REQUIRED,
            Ok(_) if is_connect == is_open || self.phase == Phase::Connecting => Status::SEQUENCE_ERROR,
            Ok(_) if is_open && self.parameters.queue != 0 => Status::INVALID_OPCODE,
            Ok(_) if command.opcode == opcode::KEEP_ALIVE => Status::SUCCESS,
            Ok(host) => {
                if is_connect {
                    self.phase = Phase::Connecting;
                }
                return Work::Admin(AdminTask::new(command, host.len, data));
            }
        };
        Work::Io(Task::new(Err(status), now))
    }

    #[inline]
    fn completion(&self, cid: u16, status: Status, result: u64) -> Completion {
        let sqhd = if self.parameters.flow_control { self.head } else { Completion::NO_SQHD };
        Completion {
            result: U64::new(result),
            sqhd: U16::new(sqhd),
            sqid: U16::new(self.parameters.queue),
            cid: U16::new(cid),
            status: U16::new(status.field()),
        }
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
        let Some(entry) = self.tasks.get(slot) else { return false };
        if entry.waits_for_data() {
            return false;
        }
        let Entry { handle, fuse, .. } = *entry;
        if fuse != Fuse::None && self.waits_for_other_half(handle, fuse) {
            return false;
        }
        let owner = self.owner(handle);
        let Some(entry) = self.tasks.get(slot) else { return false };
        let cid = entry.cid;
        let host = entry.host;
        let action = match &mut entry.work {
            Work::Io(task) => task.step(&self.parameters.namespaces, storage, owner),
            Work::Admin(_) => self.step_admin(slot, owner, mover.as_stream(), storage),
        };
        match action {
            Action::Wait => {}
            Action::Fetch(Fetch { offset, len, mut buffer }) if host.place == Place::Capsule => {
                let data = capsule.unwrap_or_else(|| self.staging.of(slot));
                buffer.bytes_mut()[..wide(len)].copy_from_slice(&data[wide(offset)..][..wide(len)]);
                self.deliver(handle, buffer, storage);
                // A capsule's data is shorter than any job's chunk.
                return true;
            }
            Action::Fetch(fetch) => self.fetch(handle, fetch, mover, storage),
            Action::Send { offset, data, last } => {
                let completion = if last { self.finish(slot, Status::SUCCESS, storage) } else { None };
                mover.send(Part { cid, host, offset }, data, completion, self.is_implied(completion));
                self.tasks.wake(slot);
            }
            Action::Fused { len, buffer } => self.take_fused_data(slot, len, buffer, storage),
            Action::Done(status) => {
                if let Some(completion) = self.finish(slot, status, storage) {
                    mover.complete(completion, host);
                }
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
        let Some(entry) = self.tasks.get(slot) else { return Action::Wait };
        let handle = entry.handle;
        let cid = entry.cid;
        let host = entry.host;
        let Work::Admin(task) = &mut entry.work else { return Action::Wait };
        if task.reads_long_log(host.len) {
            if self.long_log.is_some_and(|reader| reader != slot) {
                return Action::Wait;
            }
            self.long_log = Some(slot);
        }
        if let Some(data) = task.forward() {
            let command = task.command;
            self.requests.push_back(Request::Command { handle, command, host_bytes: host.len, data });
        }
        match (task.due(host.len), stream) {
            (Due::Fetch, Some(stream)) => {
                stream.request_data(Part { cid, host, offset: 0 }, host.len, handle);
                entry.owed = Some(Owed::Stream(Intake::without_buffer(host.len)));
            }
            (Due::Send(offset), Some(stream)) => {
                let mut piece = [0; 8 << 10];
                let left = host.len - offset;
                let len = left.min(stream.room_for_copy()).min(narrow(piece.len()));
                let piece = &mut piece[..wide(len)];
                task.fill(piece);
                let completion = if len == left { self.finish(slot, Status::SUCCESS, storage) } else { None };
                stream.send_copy(Part { cid, host, offset }, piece, completion, self.is_implied(completion));
                self.tasks.wake(slot);
            }
            _ => return task.step(host.len, storage, owner),
        }
        Action::Wait
    }

    /// Whether the last data may stand for the completion, because that would tell the host nothing more.
    #[inline]
    fn is_implied(&self, completion: Option<Completion>) -> bool {
        !self.parameters.flow_control && completion.is_some_and(|completion| completion.result.get() == 0)
    }

    #[inline]
    fn finish(&mut self, slot: u16, status: Status, storage: &mut Storage) -> Option<Completion> {
        let Entry { cid, nsid, work, fuse, .. } = self.tasks.remove(slot)?;
        let status = if fuse == Fuse::None { status } else { self.end_half(fuse, status, storage) };
        let result = if let Work::Admin(task) = &work { task.result() } else { 0 };
        if status != Status::SUCCESS
            && let Some(log) = &self.parameters.errors
        {
            log.record(self.parameters.queue, cid, nsid, status);
        }
        match (work, self.refusal) {
            (Work::Admin(_), Some(cause)) => self.end(cause, storage),
            (Work::Admin(_), None) if self.phase == Phase::Connecting && status != Status::SUCCESS => {
                self.phase = Phase::New
            }
            (Work::Admin(_), None) if self.long_log == Some(slot) => {
                self.long_log = None;
                // In turn, or new commands in low slots could keep an old one waiting.
                for other in (slot..self.tasks.slots().end).chain(0..slot) {
                    self.tasks.wake(other);
                }
            }
            _ => {}
        }
        Some(self.completion(cid, status, result))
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

    pub(super) fn reply(&mut self, handle: CommandHandle, reply: Option<Reply>) {
        match (self.tasks.by_handle(handle), reply) {
            (Some(Entry { work: Work::Admin(task), .. }), Some(reply)) => task.reply(reply),
            (Some(_), None) => {
                self.tasks.remove(handle.task);
            }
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
            (Some(Work::Admin(task)), Event::Granted(buffer)) => task.granted(buffer),
            (_, event) => {
                self.handle_flush(handle, event, storage);
                return;
            }
        }
        self.tasks.wake(handle.task);
    }
}
