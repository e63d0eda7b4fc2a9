//! I/O commands, from their checks to their status.

use std::sync::Arc;

use tiderace_bdev::{DiscardRange, Job, Op, Owner, Step, Storage, Ticket};
use tiderace_reactor::{Buffer, Data, Span, Time, wide};

use crate::{Command, MAX_TRANSFER_BYTES, Status, opcode};

const FORCE_UNIT_ACCESS: u16 = 0x4000;
const ZEROES_MAY_DEALLOCATE: u16 = 0x0200;
const RANGES_ARE_TO_BE_DEALLOCATED: u8 = 0x04;
const RANGE_BYTES: u32 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Namespace {
    pub id: u32,
    pub volume: u16,
    pub read_only: bool,
}

/// Those that one host sees, in the order of their ids.
#[derive(Clone, Debug, Default)]
pub struct Namespaces(Arc<[Namespace]>);

/// A command that has passed its checks.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    pub volume: u16,
    /// `None` if there is nothing to do.
    pub op: Option<Op>,
    then_flush: bool,
}

impl Work {
    pub fn flush(volume: u16) -> Self {
        Self { volume, op: Some(Op::Flush), then_flush: false }
    }
}

impl Namespaces {
    pub fn new(mut all: Vec<Namespace>) -> Self {
        all.sort_by_key(|namespace| namespace.id);
        Self(all.into())
    }

    pub fn iter(&self) -> impl Iterator<Item = Namespace> + Clone {
        self.0.iter().copied()
    }

    #[inline]
    pub fn get(&self, id: u32) -> Option<Namespace> {
        self.0.binary_search_by_key(&id, |namespace| namespace.id).ok().map(|index| self.0[index])
    }

    /// `host_bytes` is the length of the command's SGL.
    #[inline]
    pub fn decode(&self, command: &Command, host_bytes: u32, storage: &Storage) -> Result<Work, Status> {
        use opcode::{COMPARE, DATASET_MANAGEMENT, FLUSH, READ, WRITE, WRITE_ZEROES};
        let writes = match command.opcode() {
            READ | COMPARE | FLUSH => false,
            WRITE | WRITE_ZEROES | DATASET_MANAGEMENT => true,
            _ => return Err(Status::INVALID_OPCODE),
        };
        let namespace = self.get(command.nsid()).ok_or(Status::INVALID_NAMESPACE)?;
        let (info, control) = (&storage.volume(namespace.volume).info, command.u16(50));
        let durable = control & FORCE_UNIT_ACCESS != 0;
        let range = || info.geometry.range(command.u64(40), u64::from(command.u16(48)) + 1).ok_or(Status::OUT_OF_RANGE);
        let transfer = || match range()? {
            (_, len) if len > MAX_TRANSFER_BYTES.into() => Err(Status::INVALID_FIELD),
            (_, len) if len != host_bytes.into() => Err(Status::SGL_LENGTH_INVALID),
            (offset, _) => Ok(offset),
        };
        let (len, list_bytes) = (host_bytes, (u32::from(command.0[40]) + 1) * RANGE_BYTES);
        let op = match command.opcode() {
            _ if command.is_fused() => return Err(Status::INVALID_FIELD),
            _ if !info.online => return Err(Status::NOT_READY),
            _ if writes && namespace.read_only => return Err(Status::WRITE_PROTECTED),
            READ => Some(Op::Read { offset: transfer()?, len, flush_first: durable }),
            WRITE => Some(Op::Write { offset: transfer()?, len, durable }),
            COMPARE => Some(Op::Compare { offset: transfer()?, len, write_first: false }),
            WRITE_ZEROES => {
                let ((offset, len), deallocate) = (range()?, control & ZEROES_MAY_DEALLOCATE != 0 && info.can_discard);
                Some(Op::Zero { offset, len, deallocate })
            }
            // Some hosts describe a buffer for all 256 ranges.
            DATASET_MANAGEMENT if !(list_bytes..=256 * RANGE_BYTES).contains(&host_bytes) => {
                return Err(Status::SGL_LENGTH_INVALID);
            }
            // All of its attributes are advice.
            DATASET_MANAGEMENT => (command.0[44] & RANGES_ARE_TO_BE_DEALLOCATED != 0 && info.can_discard)
                .then_some(Op::Parameters { len: list_bytes, room: list_bytes }),
            _ => Some(Op::Flush),
        };
        Ok(Work { volume: namespace.volume, op, then_flush: durable && command.opcode() == WRITE_ZEROES })
    }
}

/// What the transport must do next.
#[must_use]
pub enum Action {
    Wait,
    /// After the `last`, the command has succeeded.
    Send {
        offset: u32,
        data: Data,
        last: bool,
    },
    /// Fill the start of `buffer` with these bytes of the host's data, and hand it to the task's job.
    Fetch {
        offset: u32,
        len: u32,
        buffer: Buffer,
    },
    Done(Status),
}

pub struct Task {
    /// The job, or the status that the task ends with in its place.
    state: Result<Job, Status>,
    work: Option<Work>,
    arrived: Time,
}

impl Task {
    #[inline]
    pub fn new(work: Result<Work, Status>, arrived: Time) -> Self {
        let state = work.and_then(|work| work.op.map(|op| Job::new(op, work.volume, None)).ok_or(Status::SUCCESS));
        Self { state, work: work.ok(), arrived }
    }

    /// `None` if the task's status is settled.
    #[inline]
    pub fn job(&mut self) -> Option<&mut Job> {
        self.state.as_mut().ok()
    }

    pub fn writes(&self) -> bool {
        matches!(self.op(), Some(Op::Write { .. } | Op::Zero { .. } | Op::Parameters { .. }))
    }

    /// Drops the task's work. If it is stepped again, it ends with `status`.
    pub fn abort(&mut self, status: Status, storage: &mut Storage, ticket: Ticket) {
        if let Ok(job) = std::mem::replace(&mut self.state, Err(status)) {
            job.abort(storage, ticket);
        }
    }

    /// `reaches` says whether the transport can send straight from a volume's memory.
    #[inline]
    pub fn step(&mut self, storage: &mut Storage, owner: Owner, reaches: impl Fn(Span) -> bool) -> Action {
        loop {
            let job = match &mut self.state {
                Ok(job) => job,
                Err(status) => return Action::Done(*status),
            };
            let (volume, activity) = (job.volume(), job.activity());
            let action = match job.step(storage, owner, &reaches) {
                Step::Wait => return Action::Wait,
                Step::Fetch { offset, len, buffer } => return Action::Fetch { offset, len, buffer },
                Step::Send { offset, data, last: false } => return Action::Send { offset, data, last: false },
                Step::Send { offset, data, last } => Action::Send { offset, data, last },
                Step::Done(Err(failure)) => return Action::Done(failure.into()),
                Step::Done(Ok(())) if self.work.take_if(|work| work.then_flush).is_some() => {
                    self.state = Ok(Job::new(Op::Flush, volume, None));
                    continue;
                }
                Step::Done(Ok(())) => Action::Done(Status::SUCCESS),
                Step::Buffer(list) => {
                    self.state = self.deallocation(volume, list, storage);
                    continue;
                }
            };
            if let (Some(activity), Some(Op::Read { len, .. } | Op::Write { len, .. })) = (activity, self.op()) {
                storage.count(volume, activity, len, self.arrived);
            }
            return action;
        }
    }

    fn op(&self) -> Option<Op> {
        self.work?.op
    }

    /// Checks every range before any is deallocated.
    fn deallocation(&self, volume: u16, mut list: Buffer, storage: &mut Storage) -> Result<Job, Status> {
        let ranges = if let Some(Op::Parameters { len, .. }) = self.op() { len / RANGE_BYTES } else { 0 };
        let geometry = storage.volume(volume).info.geometry;
        for index in 0..wide(ranges) {
            let entry = u128::from_le_bytes(list.bytes().as_chunks().0[index]);
            let Some((offset, len)) = geometry.range((entry >> 64) as u64, (entry >> 32 & 0xffff_ffff) as u64) else {
                storage.pool.give(list);
                return Err(Status::OUT_OF_RANGE);
            };
            DiscardRange { offset, len }.store(list.bytes_mut(), index);
        }
        Ok(Job::new(Op::Discard { ranges }, volume, Some(list)))
    }
}
