//! One block operation, moved in chunks between a peer and a volume.
//!
//! A long read or write keeps a window of chunks with the disk and the peer. Only the first of those waits for its buffer:
//! the others are asked for as far as buffers can be had at once. So a job never waits for a buffer while it has one.

mod fetches;
mod offline;
mod reads;
mod shelf;
mod slices;
mod state;
#[cfg(test)]
pub(crate) mod tests;
mod writes;

use std::time::Duration;

use tiderace_reactor::{Buffer, Claims, Data, DiskOp, Errno, Payer, Time, Want, wide};

pub use self::fetches::{Fetch, WRITE_WINDOW_BYTES};
use self::shelf::Shelf;
use self::state::{Next, State};
use crate::event::Ended;
use crate::failure::{failure, is_declined};
use crate::late::{Lateness, Scope};
use crate::limits::Demand;
use crate::merge::{STORED_AT, first_difference, read_stored};
use crate::stopwatch::{Stopwatch, Wait};
use crate::{Activity, Change, CommandHandle, ControlOp, CopySegment, Event, Extent, Failure, Op, Storage};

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
    /// Fill its buffer, then call [`Job::fetched`]. Step again meanwhile while [`Job::may_fetch_ahead`] says so.
    Fetch(Fetch),
    /// The end of [`Op::Parameters`], [`Op::Reply`] and [`Op::Scratch`].
    Buffer(Buffer),
    /// The answer to [`ControlOp::Extent`].
    Extent(Buffer, Extent),
    Done(Result<(), Failure>),
}

pub struct Job {
    op: Op,
    volume: u16,
    state: State,
    /// Bytes that have been sent, fetched or zeroed.
    position: u64,
    /// Bytes past `position` that the disk has been asked to read, or the peer to send.
    ahead: u32,
    /// Those of them that the peer has yet to send.
    owed: u32,
    /// Those of them that have come before their turn.
    shelf: Shelf,
    /// For bytes past those, which the peer has been asked to send in a stream.
    claims: Claims,
    /// The range of a discard, or the segment of a copy, that `position` is in.
    range: u32,
    /// Its requests that have yet to end.
    in_disk: u16,
    buffer: Option<Buffer>,
    /// The first. The job ends with it once its requests have.
    failure: Option<Failure>,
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
            state: State::New,
            position: 0,
            ahead: 0,
            owed: 0,
            shelf: Shelf::default(),
            claims: Claims::default(),
            range: 0,
            in_disk: 0,
            listed: buffer.as_ref().and_then(|list| writes::listed_scope(op, volume, list)),
            buffer,
            failure: None,
            lateness: Lateness::OnTime,
            unflushed: false,
            ends_in_flush: None,
            stopwatch: Stopwatch::new(Time::NEVER),
        }
    }

    /// For a host's command, which is reported if it is slow.
    #[inline]
    pub fn timed_from(self, arrived: Time) -> Self {
        Self { stopwatch: Stopwatch::new(arrived), ..self }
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
        let unflushed = match &control_op {
            ControlOp::Change(_, Change::ModeSettings(asked)) => asked.write_through == Some(true),
            _ => false,
        };
        storage.control_request(handle, volume, buffer, control_op);
        Self { state: State::WaitingForControl, unflushed, ..Self::new(Op::ControlRequest, volume, None) }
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

    /// Gives the job the buffer for its first fetch.
    pub fn provide(&mut self, buffer: Buffer) {
        assert!(self.buffer.is_none(), "a job has one buffer in hand at most");
        self.buffer = Some(buffer);
        if let State::WaitingForBuffer = self.state {
            self.state = State::Ready(Next::Slice);
        }
    }

    /// Its transport has had to wait for the buffer that it provides.
    pub fn waited_for_buffer(&mut self, time: Duration) {
        self.stopwatch.add(Wait::Buffer, time);
    }

    #[inline]
    pub fn step(&mut self, storage: &mut Storage, owner: Owner) -> Step {
        self.lap(storage.now());
        if let State::New = self.state {
            self.meet_limits(storage, owner);
        }
        let Some(next) = self.state.next() else { return Step::Wait };
        let step = self.advance(next, storage, owner);
        if matches!(step, Step::Done(_) | Step::Send { last: true, .. }) && self.stopwatch.is_slow(storage.now()) {
            storage.note_slow(owner.handle.connection, self.stopwatch.result(self.op, self.volume, false));
        }
        step
    }

    pub fn handle(&mut self, storage: &mut Storage, event: Event) {
        self.lap(storage.now());
        match event {
            Event::Admitted => self.state = State::Ready(Next::Slice),
            Event::Granted(buffer) => self.provide(buffer),
            Event::Decided(buffer, Ok(Some(extent))) => self.keep(buffer, Next::GiveExtent(extent)),
            Event::Decided(buffer, reply) => {
                self.failure = reply.err();
                self.keep(buffer, Next::Slice);
            }
            Event::Done(ended) => self.request_ended(storage, ended),
        }
    }

    /// Ends the job early. Nothing of it enters a disk after this, and what is in one is left to finish.
    pub fn abort(mut self, storage: &mut Storage, handle: CommandHandle) {
        if self.stopwatch.is_slow(storage.now()) {
            self.lap(storage.now());
            storage.note_slow(handle.connection, self.stopwatch.result(self.op, self.volume, true));
        }
        storage.late.forget(&mut self.lateness);
        match self.state {
            State::Throttled => storage.throttle.cancel(handle),
            State::WaitingForBuffer => storage.cancel_waits(|other| other == handle),
            _ => {}
        }
        if self.in_disk > 0 {
            storage.cancel_requests(self.volume, |other| other == handle);
        }
        self.give_back(storage);
    }

    /// Returns all buffers that are not with a disk or a peer.
    #[inline]
    fn give_back(&mut self, storage: &mut Storage) {
        if let Some(buffer) = self.buffer.take() {
            storage.pool.give(buffer);
        }
        while let Some((buffer, _)) = self.shelf.take_first(&mut storage.requests) {
            storage.pool.give(buffer);
        }
        storage.pool.release(&mut self.claims);
    }

    #[inline]
    fn lap(&mut self, now: Time) {
        self.stopwatch.lap(now, || self.state.wait());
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
    fn meet_limits(&mut self, storage: &mut Storage, owner: Owner) {
        // One that follows its command's parameters may be late from its start.
        self.watch_if_late(storage, owner.handle);
        self.state = State::Ready(Next::Slice);
        let target = owner.payer.target;
        if storage.throttle.applies(self.volume, target)
            && let Some(bytes) = self.demand()
            && !storage.pass_limits(owner.handle, Demand { volume: self.volume, target, bytes })
        {
            self.state = State::Throttled;
        }
    }

    fn advance(&mut self, next: Next, storage: &mut Storage, owner: Owner) -> Step {
        if self.owed > 0 {
            return self.fetch_ahead(storage, owner);
        }
        if self.failure.is_some() {
            return self.finish(storage, owner);
        }
        match next {
            Next::Slice | Next::UseRead => self.advance_slice(matches!(next, Next::UseRead), storage, owner),
            Next::WriteFetched => self.write_fetched(storage, owner),
            Next::Compare(op) => {
                self.with_buffer(storage, owner, 0, |job, storage, buffer| job.run(storage, owner, op, buffer))
            }
            Next::GiveParameters => self.give_parameters(storage, owner),
            Next::GiveExtent(extent) => {
                self.with_buffer(storage, owner, 0, |_, _, buffer| Step::Extent(buffer, extent))
            }
            Next::Finish => self.finish(storage, owner),
        }
    }

    fn give_parameters(&mut self, storage: &mut Storage, owner: Owner) -> Step {
        if !self.may_write(storage) {
            return self.finish(storage, owner);
        }
        // The job that acts on the parameters is watched in its place.
        storage.late.forget(&mut self.lateness);
        self.stopwatch = Stopwatch::new(Time::NEVER);
        self.with_buffer(storage, owner, 0, |_, _, buffer| Step::Buffer(buffer))
    }

    fn request_ended(&mut self, storage: &mut Storage, ended: Ended) {
        let Ended { op: request, result, mut buffer, queued_for } = ended;
        self.in_disk -= 1;
        self.stopwatch.was_held(queued_for);
        if let State::WaitingForDisk = self.state {
            self.state = State::Ready(Next::Slice);
        }
        match (self.op, request, result) {
            (Op::Zero { offset, len, .. }, DiskOp::Zero { len: slice, .. }, Err(errno)) if is_declined(errno) => {
                buffer.bytes_mut().fill(0);
                self.op = Op::Fill { offset, len };
                self.position -= u64::from(slice);
            }
            (_, DiskOp::Flush, Err(Errno::IO)) if self.has_met_only_an_older_loss(storage) => {}
            (_, _, Err(errno)) => {
                self.failure.get_or_insert(match failure(request, errno) {
                    Failure::Offline if storage.policy(self.volume).awaited => Failure::Awaited,
                    failure => failure,
                });
            }
            (Op::Read { offset, len, .. }, DiskOp::Flush, _) => {
                self.op = Op::Read { offset, len, flush_first: false };
                // The read may need a larger one.
                storage.pool.give(buffer);
                return;
            }
            (Op::Flush, ..) => self.state = State::Ready(Next::Finish),
            (Op::Read { offset, .. }, ..) => {
                self.chunk_read(storage, offset, request, buffer);
                return;
            }
            (Op::Copy { .. }, DiskOp::Read { .. }, _) => self.state = State::Ready(Next::UseRead),
            (_, DiskOp::Flush, _) => {}
            (Op::Compare { .. }, DiskOp::Write { offset, len, .. }, _) => {
                self.state = State::Ready(Next::Compare(read_stored(offset, len)));
            }
            (Op::Compare { .. }, DiskOp::Read { len, .. }, _) | (Op::CompareAndWrite { len, .. }, ..) => {
                let first = self.offset_in_command() - len;
                self.failure = first_difference(buffer.bytes(), len).map(|at| Failure::Miscompare { at: first + at });
                storage.pool.give(buffer);
                return;
            }
            _ => {}
        }
        match self.op {
            // These have several requests at once, each with a buffer of its own.
            Op::Read { .. } | Op::Write { .. } | Op::Or { .. } => storage.pool.give(buffer),
            _ => self.buffer = Some(buffer),
        }
    }

    fn keep(&mut self, buffer: Buffer, next: Next) {
        self.buffer = Some(buffer);
        self.state = State::Ready(next);
    }

    fn offset_in_command(&self) -> u32 {
        u32::try_from(self.position).expect("a transfer's length is 32 bits")
    }

    /// Calls `then` with the buffer in hand, or else with a new one of at least `bytes`, unless the job must wait.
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
        let volume = if let Op::Reply { .. } = self.op { None } else { Some(self.volume) };
        let want = Want { bytes, payer: Payer { volume, ..owner.payer }, arriving: false };
        let Some(buffer) = self.buffer.take().or_else(|| storage.request_buffer(owner.handle, want)) else {
            return self.wait(State::WaitingForBuffer);
        };
        self.state = State::Ready(Next::Slice);
        then(self, storage, buffer)
    }

    fn wait(&mut self, state: State) -> Step {
        self.state = state;
        Step::Wait
    }

    /// Submits a request, and waits for it.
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
        if self.failure.is_some() { self.finish(storage, owner) } else { self.wait(State::WaitingForDisk) }
    }

    fn finish(&mut self, storage: &mut Storage, owner: Owner) -> Step {
        storage.late.forget(&mut self.lateness);
        // Asked last, so that it also holds for a write that was under way when the cache was turned off.
        let must_flush = self.unflushed && (self.ends_in_flush.is_some() || storage.writes_through(self.volume));
        if must_flush && self.in_disk == 0 && self.failure.is_none() {
            return self.flush_own_writes(storage, owner);
        }
        self.give_back(storage);
        if self.in_disk > 0 { self.wait(State::WaitingForDisk) } else { Step::Done(self.failure.map_or(Ok(()), Err)) }
    }
}
