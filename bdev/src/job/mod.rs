//! One block operation, moved in chunks between a peer and a volume.
//!
//! A job never waits for a buffer while it has one in hand: what it has passed to a disk or a peer comes back by
//! itself. Reads go to the disk a chunk at a time, so that they reach the peer in order; a write fetches its next chunk
//! while earlier ones are in the disk.

mod offline;
mod writes;

use std::time::Duration;

use tiderace_reactor::{Buffer, CHUNK_BYTES, Data, DiskOp, Errno, Payer, Time, Want, narrow, wide};

use self::offline::Hold;
use crate::disk_queue::{failure, is_declined};
use crate::late::{Lateness, Scope};
use crate::limits::Demand;
use crate::merge::{Merge, STORED_AT, first_difference, read_stored};
use crate::stopwatch::{Stopwatch, Wait};
use crate::{
    Activity, Change, CommandHandle, ControlOp, CopySegment, DiscardRange, Event, Extent, Failure, Kind, Op, Storage,
};

/// How much one request zeroes. In RAM that is work for the core itself; on a disk it fences other writes.
const RAM_ZERO_SLICE: u32 = 64 << 10;
const DISK_ZERO_SLICE: u32 = 64 << 20;
/// For jobs that need the other half of their buffer for something else.
const HALF_SLICE: u32 = STORED_AT;
/// The most that a peer may send unasked, which must fit any job's first fetch.
pub const MAX_UNSOLICITED_BYTES: u32 = HALF_SLICE;

/// Whose job it is.
#[derive(Clone, Copy, Debug)]
pub struct Owner {
    pub handle: CommandHandle,
    pub payer: Payer,
}

/// What the protocol must do next. After `Send` and `Fetch`, step again when there is room for another message.
#[must_use]
pub enum Step {
    /// For [`Job::handle`] or [`Job::fetched`].
    Wait,
    /// After the `last`, the job is done and has succeeded.
    Send {
        offset: u32,
        data: Data,
        last: bool,
    },
    /// Fill the start of `buffer` with these bytes of the command's data, then call [`Job::fetched`].
    Fetch {
        offset: u32,
        len: u32,
        buffer: Buffer,
    },
    /// The end of [`Op::Parameters`], [`Op::Reply`] and [`Op::Scratch`].
    Buffer(Buffer),
    /// The answer to [`ControlOp::Extent`].
    Extent(Buffer, Extent),
    Done(Result<(), Failure>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Waiting {
    Nothing,
    Buffer,
    Peer,
    Disk,
    ControlReply,
}

/// Where a job stands with the limits of its volume and target.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Gate {
    Ahead,
    Shut,
    Passed,
}

#[derive(Clone, Copy)]
enum FollowUp {
    /// The next request of a comparison that has fetched its data.
    Request(DiskOp),
    Extent(Extent),
    /// So many bytes have been fetched into `buffer`, and wait for the volume to return.
    Fetched(u32),
}

pub struct Job {
    op: Op,
    volume: u16,
    /// Bytes that have been sent, fetched or zeroed.
    position: u64,
    /// The range of a discard, or the segment of a copy, that `position` is in.
    range: u32,
    in_disk: u16,
    waiting: Waiting,
    buffer: Option<Buffer>,
    /// The flush is over, or `buffer` holds the next chunk to send or copy, or the parameters.
    filled: bool,
    follow_up: Option<FollowUp>,
    failure: Option<Failure>,
    gate: Gate,
    hold: Option<Hold>,
    /// What the list in its buffer changes, since the buffer may be in the disk when that is needed.
    listed: Option<Scope>,
    lateness: Lateness,
    /// It has changed something that may be only in the disk's cache.
    unflushed: bool,
    /// A flush is to make its writes durable. This holds the volume's failed syncs from before the first of them.
    ends_in_flush: Option<u32>,
    stopwatch: Stopwatch,
}

impl Job {
    /// `volume` is not looked at for [`Op::Reply`].
    #[inline]
    pub fn new(op: Op, volume: u16, buffer: Option<Buffer>) -> Self {
        Self {
            op,
            volume,
            listed: buffer.as_ref().and_then(|list| writes::listed_scope(op, volume, list)),
            lateness: Lateness::OnTime,
            unflushed: false,
            ends_in_flush: None,
            hold: None,
            position: 0,
            range: 0,
            in_disk: 0,
            waiting: Waiting::Nothing,
            buffer,
            filled: false,
            follow_up: None,
            failure: None,
            gate: Gate::Ahead,
            stopwatch: Stopwatch::new(Time::NEVER),
        }
    }

    /// For a host's command, which is reported if it is slow.
    #[inline]
    pub fn timed_from(self, arrived: Time) -> Self {
        Self { stopwatch: Stopwatch::new(arrived), ..self }
    }

    /// Its transport has had to wait for the buffer that it provides.
    pub fn waited_for_buffer(&mut self, time: Duration) {
        self.stopwatch.add(Wait::Buffer, time);
    }

    #[inline]
    fn lap(&mut self, now: Time) {
        self.stopwatch.lap(now, || match self.waiting {
            _ if self.gate == Gate::Shut => Some(Wait::Held),
            Waiting::Buffer => Some(Wait::Buffer),
            Waiting::Disk | Waiting::ControlReply => Some(Wait::Disk),
            Waiting::Nothing | Waiting::Peer => None,
        });
    }

    /// The bytes that count against a limit. `None` if the job moves no blocks, and is not counted at all.
    fn demand(&self) -> Option<u64> {
        match (self.op, &self.buffer) {
            (Op::Copy { segments }, Some(list)) => {
                Some((0..wide(segments)).map(|index| u64::from(CopySegment::load(list.bytes(), index).len)).sum())
            }
            (Op::Zero { .. } | Op::Discard { .. }, _) => Some(0),
            (op, _) => op.describe().1.map(|(_, len)| len),
        }
    }

    #[inline]
    fn passes_gate(&mut self, storage: &mut Storage, owner: Owner) -> bool {
        if self.gate == Gate::Ahead {
            // One that follows its command's parameters may be late from its start.
            self.watch_if_late(storage, owner.handle);
            let (volume, target) = (self.volume, owner.payer.target);
            let demand = storage.throttle.applies(volume, target).then(|| self.demand()).flatten();
            let passes = demand.is_none_or(|bytes| storage.pass_limits(owner.handle, Demand { volume, target, bytes }));
            self.gate = if passes { Gate::Passed } else { Gate::Shut };
        }
        self.gate == Gate::Passed
    }

    /// A job that waits for the control core's reply.
    pub fn control_request(
        storage: &mut Storage,
        handle: CommandHandle,
        volume: u16,
        buffer: Buffer,
        control_op: ControlOp,
    ) -> Self {
        // A host that turns the cache off sends no more flushes, so what is in the cache must be flushed now.
        let unflushed = matches!(&control_op, ControlOp::Change(_, Change::ModeSettings(asked)) if asked.write_through == Some(true));
        storage.control_request(handle, volume, buffer, control_op);
        Self { waiting: Waiting::ControlReply, unflushed, ..Self::new(Op::ControlRequest, volume, None) }
    }

    pub fn volume(&self) -> u16 {
        self.volume
    }

    pub fn activity(&self) -> Option<Activity> {
        match self.op {
            Op::Read { .. } => Some(Activity::Read),
            Op::Write { .. } => Some(Activity::Write),
            _ => None,
        }
    }

    /// The length of the first fetch, and the size of buffer that it needs. For data that a peer sends unasked.
    pub fn first_fetch(&self) -> Option<(u32, u32)> {
        match self.op {
            Op::Write { len, .. } if len > 0 => Some((len.min(CHUNK_BYTES), len.min(CHUNK_BYTES))),
            Op::Compare { len, .. } | Op::Or { len, .. } if len > 0 => Some((len.min(HALF_SLICE), CHUNK_BYTES)),
            Op::Parameters { len, room } => Some((len, room)),
            _ => None,
        }
    }

    /// How much of a fetch's first `len` bytes the job can take now, leaving the rest to its next fetch.
    pub fn usable_part(&self, len: u32, storage: &Storage) -> Option<u32> {
        let block_size = storage.volume(self.volume).info.geometry.block_size;
        (!matches!(self.op, Op::Parameters { .. })).then_some(len - len % block_size)
    }

    /// Gives the job the buffer for its first fetch.
    pub fn provide(&mut self, buffer: Buffer) {
        self.waiting = Waiting::Nothing;
        assert!(self.buffer.replace(buffer).is_none());
    }

    #[inline]
    pub fn step(&mut self, storage: &mut Storage, owner: Owner) -> Step {
        self.lap(storage.now());
        if self.waiting != Waiting::Nothing || !self.passes_gate(storage, owner) {
            return Step::Wait;
        }
        let step = self.advance(storage, owner);
        if matches!(step, Step::Done(_) | Step::Send { last: true, .. }) && self.stopwatch.is_slow(storage.now()) {
            storage.note_slow(owner.handle.connection, self.stopwatch.result(self.op, self.volume, false));
        }
        step
    }

    fn advance(&mut self, storage: &mut Storage, owner: Owner) -> Step {
        if self.failure.is_some() {
            return self.finish(storage, owner);
        }
        if let Some(FollowUp::Fetched(len)) = self.follow_up {
            return self.write_fetched(storage, owner, len);
        }
        match self.op {
            Op::Read { flush_first: true, .. } | Op::Flush if self.needs_flush(storage) => {
                self.with_buffer(storage, owner, 0, |job, storage, buffer| {
                    job.run(storage, owner, DiskOp::Flush, buffer)
                })
            }
            Op::Flush => self.finish(storage, owner),
            Op::Read { offset, len, .. } => self.read(storage, owner, offset, len),
            Op::Write { len, .. } => match self.next_slice(len.into(), CHUNK_BYTES) {
                0 => self.finish(storage, owner),
                len => self.with_buffer(storage, owner, len, |job, _, buffer| job.fetch(len, buffer)),
            },
            Op::Verify { offset, len } => match self.next_slice(len.into(), CHUNK_BYTES) {
                0 => self.finish(storage, owner),
                len => self.with_buffer(storage, owner, CHUNK_BYTES, |job, storage, buffer| {
                    let read = DiskOp::Read { offset: offset + job.position, skip: 0, len };
                    job.position += u64::from(len);
                    job.run(storage, owner, read, buffer)
                }),
            },
            Op::Compare { len, .. } => match (self.follow_up.take(), self.next_slice(len.into(), HALF_SLICE)) {
                (Some(FollowUp::Request(op)), _) => {
                    self.with_buffer(storage, owner, 0, |job, storage, buffer| job.run(storage, owner, op, buffer))
                }
                (_, 0) => self.finish(storage, owner),
                (_, len) => self.with_buffer(storage, owner, CHUNK_BYTES, |job, _, buffer| job.fetch(len, buffer)),
            },
            Op::CompareAndWrite { .. } if self.position > 0 => self.finish(storage, owner),
            Op::CompareAndWrite { offset, len, fua } => {
                self.with_buffer(storage, owner, CHUNK_BYTES, |job, storage, buffer| {
                    job.position = len.into();
                    let write = DiskOp::Write { offset, skip: len, len, fua };
                    job.write(storage, owner, write, Some(Merge::IfEqual), buffer);
                    job.wait_for_disk(storage, owner)
                })
            }
            Op::Or { len, .. } => match self.next_slice(len.into(), HALF_SLICE) {
                0 => self.finish(storage, owner),
                len => self.with_buffer(storage, owner, CHUNK_BYTES, |job, _, buffer| job.fetch(len, buffer)),
            },
            Op::Copy { segments } => self.copy(storage, owner, segments),
            Op::Zero { .. } | Op::Fill { .. } | Op::Discard { .. } => self.overwrite(storage, owner),
            Op::Scratch => self.with_buffer(storage, owner, 0, |_, _, buffer| Step::Buffer(buffer)),
            Op::Ready => self.with_buffer(storage, owner, 0, |job, storage, buffer| {
                storage.pool.give(buffer);
                job.finish(storage, owner)
            }),
            Op::ControlRequest => match self.follow_up.take() {
                Some(FollowUp::Extent(extent)) => {
                    self.with_buffer(storage, owner, 0, |_, _, buffer| Step::Extent(buffer, extent))
                }
                _ => self.finish(storage, owner),
            },
            Op::Parameters { len, room } if !self.filled => {
                self.with_buffer(storage, owner, room, |job, _, buffer| job.fetch(len, buffer))
            }
            Op::Reply { room } => self.with_buffer(storage, owner, room, |_, _, buffer| Step::Buffer(buffer)),
            Op::Parameters { room, .. } => {
                if !self.may_write(storage) {
                    return self.finish(storage, owner);
                }
                // The job that acts on the parameters is watched in its place.
                storage.late.forget(&mut self.lateness);
                self.stopwatch = Stopwatch::new(Time::NEVER);
                self.with_buffer(storage, owner, room, |_, _, buffer| Step::Buffer(buffer))
            }
        }
    }

    /// The answer to [`Step::Fetch`]. It may be as short as [`Self::usable_part`] says.
    pub fn fetched(&mut self, storage: &mut Storage, owner: Owner, buffer: Buffer, len: u32) {
        self.waiting = Waiting::Nothing;
        if len == 0 {
            return storage.pool.give(buffer);
        }
        if !storage.volume(self.volume).info.online && matches!(self.op, Op::Write { .. } | Op::Or { .. }) {
            self.follow_up = Some(FollowUp::Fetched(len));
            self.buffer = Some(buffer);
            return;
        }
        let position = self.position;
        self.position += u64::from(len);
        let write = |start, fua| DiskOp::Write { offset: start + position, skip: 0, len, fua };
        match self.op {
            Op::Write { offset, fua, .. } | Op::Or { offset, fua, .. } => {
                let merge = matches!(self.op, Op::Or { .. }).then_some(Merge::Or);
                return self.write(storage, owner, write(offset, fua), merge, buffer);
            }
            Op::Compare { offset, write_first: true, .. } => {
                self.follow_up = Some(FollowUp::Request(write(offset, true)))
            }
            Op::Compare { offset, .. } => self.follow_up = Some(FollowUp::Request(read_stored(offset + position, len))),
            _ => self.filled = true,
        }
        self.buffer = Some(buffer);
    }

    pub fn handle(&mut self, storage: &mut Storage, event: Event) {
        self.lap(storage.now());
        let (mut buffer, result, op) = match event {
            Event::Admitted => return self.gate = Gate::Passed,
            Event::Granted(buffer) => return self.provide(buffer),
            Event::Decided(buffer, reply) => {
                (self.failure, self.follow_up) = (reply.err(), reply.ok().flatten().map(FollowUp::Extent));
                return self.provide(buffer);
            }
            Event::Done(buffer, result, op) => (buffer, result, op),
        };
        self.in_disk -= 1;
        self.stopwatch.was_held(storage.time_queued(&buffer));
        if self.waiting == Waiting::Disk {
            self.waiting = Waiting::Nothing;
        }
        match (self.op, op, result) {
            (Op::Zero { offset, len, .. }, DiskOp::Zero { len: slice, .. }, Err(errno)) if is_declined(errno) => {
                buffer.bytes_mut().fill(0);
                self.op = Op::Fill { offset, len };
                self.position -= u64::from(slice);
            }
            (_, DiskOp::Flush, Err(Errno::IO)) if self.has_met_only_an_older_loss(storage) => {}
            (_, _, Err(errno)) => {
                self.failure.get_or_insert(match failure(op, errno) {
                    Failure::Offline if storage.policy(self.volume).awaited => Failure::Awaited,
                    failure => failure,
                });
            }
            (Op::Read { offset, len, .. }, DiskOp::Flush, _) => {
                self.op = Op::Read { offset, len, flush_first: false };
                return storage.pool.give(buffer);
            }
            (Op::Read { .. } | Op::Flush, ..) | (Op::Copy { .. }, DiskOp::Read { .. }, _) => self.filled = true,
            (_, DiskOp::Flush, _) => {}
            (Op::Compare { .. }, DiskOp::Write { offset, len, .. }, _) => {
                self.follow_up = Some(FollowUp::Request(read_stored(offset, len)))
            }
            (Op::Compare { .. }, DiskOp::Read { len, .. }, _) | (Op::CompareAndWrite { len, .. }, ..) => {
                let first = self.offset_in_command() - len;
                self.failure = first_difference(buffer.bytes(), len).map(|at| Failure::Miscompare { at: first + at });
                return storage.pool.give(buffer);
            }
            _ => {}
        }
        match self.op {
            Op::Write { .. } | Op::Or { .. } => storage.pool.give(buffer),
            _ => self.buffer = Some(buffer),
        }
    }

    /// Ends the job early. Nothing of it enters a disk after this, and what is in one is left to finish.
    pub fn abort(mut self, storage: &mut Storage, handle: CommandHandle) {
        if self.stopwatch.is_slow(storage.now()) {
            self.lap(storage.now());
            storage.note_slow(handle.connection, self.stopwatch.result(self.op, self.volume, true));
        }
        storage.late.forget(&mut self.lateness);
        if self.gate == Gate::Shut {
            storage.throttle.cancel(handle);
        }
        if self.waiting == Waiting::Buffer {
            storage.cancel_waits(|other| other == handle);
        }
        if self.in_disk > 0 {
            storage.cancel_requests(self.volume, |other| other == handle);
        }
        if let Some(buffer) = self.buffer.take() {
            storage.pool.give(buffer);
        }
    }

    fn needs_flush(&self, storage: &Storage) -> bool {
        !self.filled && storage.volume(self.volume).info.has_write_cache()
    }

    fn next_slice(&self, len: u64, limit: u32) -> u32 {
        u32::try_from(len - self.position).map_or(limit, |left| left.min(limit))
    }

    fn offset_in_command(&self) -> u32 {
        u32::try_from(self.position).expect("a transfer's length is 32 bits")
    }

    fn with_buffer(
        &mut self,
        storage: &mut Storage,
        owner: Owner,
        bytes: u32,
        then: impl FnOnce(&mut Self, &mut Storage, Buffer) -> Step,
    ) -> Step {
        if self.may_be_held(storage)
            && let Some(step) = self.await_volume(storage, owner)
        {
            return step;
        }
        let volume = (!matches!(self.op, Op::Reply { .. })).then_some(self.volume);
        let want = Want { bytes, payer: Payer { volume, ..owner.payer }, arriving: false };
        match self.buffer.take().or_else(|| storage.request_buffer(owner.handle, want)) {
            Some(buffer) => then(self, storage, buffer),
            None => self.wait(Waiting::Buffer),
        }
    }

    fn wait(&mut self, waiting: Waiting) -> Step {
        self.waiting = waiting;
        Step::Wait
    }

    fn fetch(&mut self, len: u32, buffer: Buffer) -> Step {
        self.waiting = Waiting::Peer;
        Step::Fetch { offset: self.offset_in_command(), len, buffer }
    }

    fn run(&mut self, storage: &mut Storage, owner: Owner, op: DiskOp, buffer: Buffer) -> Step {
        if op.writes() {
            self.write(storage, owner, op, None, buffer);
        } else {
            self.in_disk += 1;
            storage.submit(owner.handle, self.volume, op, None, buffer);
        }
        self.wait_for_disk(storage, owner)
    }

    fn wait_for_disk(&mut self, storage: &mut Storage, owner: Owner) -> Step {
        if self.failure.is_some() { self.finish(storage, owner) } else { self.wait(Waiting::Disk) }
    }

    fn finish(&mut self, storage: &mut Storage, owner: Owner) -> Step {
        storage.late.forget(&mut self.lateness);
        // Asked last, so that it also holds for a write that was under way when the cache was turned off.
        let must_flush = self.unflushed && (self.ends_in_flush.is_some() || storage.writes_through(self.volume));
        if must_flush && self.in_disk == 0 && self.failure.is_none() {
            return self.flush_own_writes(storage, owner);
        }
        if let Some(buffer) = self.buffer.take() {
            storage.pool.give(buffer);
        }
        if self.in_disk > 0 { self.wait(Waiting::Disk) } else { Step::Done(self.failure.map_or(Ok(()), Err)) }
    }

    fn read(&mut self, storage: &mut Storage, owner: Owner, start: u64, total: u32) -> Step {
        let (offset, len) = (start + self.position, self.next_slice(total.into(), CHUNK_BYTES));
        if len == 0 {
            return self.finish(storage, owner);
        }
        let whole_blocks = len.next_multiple_of(storage.volume(self.volume).info.geometry.block_size);
        self.with_buffer(storage, owner, whole_blocks, |job, storage, mut buffer| {
            let is_filled = std::mem::take(&mut job.filled)
                || storage.volume(job.volume).read_at_once(offset, &mut buffer.bytes_mut()[..wide(len)]);
            if !is_filled {
                return job.run(storage, owner, DiskOp::Read { offset, skip: 0, len: whole_blocks }, buffer);
            }
            let offset = job.offset_in_command();
            job.position += u64::from(len);
            Step::Send { offset, data: Data::new(buffer, len), last: offset + len == total }
        })
    }

    /// Zeroes, fills and discards go a slice at a time, with the one buffer as their share of the disk queue.
    fn overwrite(&mut self, storage: &mut Storage, owner: Owner) -> Step {
        let in_ram = storage.volume(self.volume).info.kind == Kind::Ram;
        self.with_buffer(storage, owner, CHUNK_BYTES, |job, storage, mut buffer| {
            if let Op::Zero { offset, len, deallocate: false } = job.op
                && !storage.volume(job.volume).zeroes_in_place()
            {
                buffer.bytes_mut().fill(0);
                job.op = Op::Fill { offset, len };
            }
            let zero = |job: &Self, offset, len, deallocate| {
                let len = job.next_slice(len, if in_ram { RAM_ZERO_SLICE } else { DISK_ZERO_SLICE });
                (len, DiskOp::Zero { offset: offset + job.position, len, deallocate })
            };
            let (len, op) = match job.op {
                Op::Zero { offset, len, deallocate } => zero(job, offset, len, deallocate),
                Op::Fill { offset, len } => {
                    let len = job.next_slice(len, narrow(buffer.bytes().len()));
                    (len, DiskOp::Write { offset: offset + job.position, skip: 0, len, fua: false })
                }
                _ => match job.next_range(&buffer) {
                    Some(range) => zero(job, range.offset, range.len, true),
                    None => (0, DiskOp::Flush),
                },
            };
            if len == 0 {
                job.buffer = Some(buffer);
                return job.finish(storage, owner);
            }
            job.position += u64::from(len);
            job.run(storage, owner, op, buffer)
        })
    }

    /// Reads a slice and then writes it, with `volume` as whichever of the two is being asked.
    fn copy(&mut self, storage: &mut Storage, owner: Owner, segments: u32) -> Step {
        self.with_buffer(storage, owner, CHUNK_BYTES, |job, storage, buffer| {
            // The next step may be on another volume, which the closing flush would then go to.
            if job.ends_in_flush.is_some() && std::mem::take(&mut job.unflushed) {
                return job.run(storage, owner, DiskOp::Flush, buffer);
            }
            job.ends_in_flush = None;
            while job.range < segments {
                let segment = CopySegment::load(buffer.bytes(), wide(job.range));
                let len = job.next_slice(segment.len.into(), HALF_SLICE);
                if len == 0 {
                    (job.range, job.position) = (job.range + 1, 0);
                    continue;
                }
                let at = if segment.must_run_backwards() {
                    u64::from(segment.len - len) - job.position
                } else {
                    job.position
                };
                let op = if std::mem::take(&mut job.filled) {
                    (job.volume, job.position) = (segment.to.0, job.position + u64::from(len));
                    DiskOp::Write { offset: segment.to.1 + at, skip: 0, len, fua: false }
                } else {
                    job.volume = segment.from.0;
                    DiskOp::Read { offset: segment.from.1 + at, skip: 0, len }
                };
                return job.run(storage, owner, op, buffer);
            }
            job.buffer = Some(buffer);
            job.finish(storage, owner)
        })
    }

    fn next_range(&mut self, list: &Buffer) -> Option<DiscardRange> {
        let Op::Discard { ranges } = self.op else { return None };
        while self.range < ranges {
            let range = DiscardRange::load(list.bytes(), wide(self.range));
            if self.position < range.len {
                return Some(range);
            }
            (self.range, self.position) = (self.range + 1, 0);
        }
        None
    }
}
