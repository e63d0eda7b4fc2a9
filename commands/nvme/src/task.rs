//! An I/O command from its start to its status.

use tiderace_bdev::{Change, CommandHandle, ControlOp, Fetch, Job, Op, Owner, Step, Storage};
use tiderace_reactor::{Buffer, Data, Time, wide};

use crate::io::Then;
use crate::{Namespaces, Status, Work, ranges, reservations};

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
    /// Fill its buffer with the host's data, and hand that to the task's job.
    Fetch(Fetch),
    /// The data of one half of a fused pair. Keep the first's, and give both to the second's
    /// [`Task::compare_and_write`].
    Fused {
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
        let state = work.and_then(|work| {
            work.op.map(|op| Job::new(op, work.volume, None).timed_from(arrived)).ok_or(Status::SUCCESS)
        });
        Self { state, work: work.ok(), arrived }
    }

    /// `None` if the task's status is settled.
    #[inline]
    pub fn job(&mut self) -> Option<&mut Job> {
        self.state.as_mut().ok()
    }

    pub fn volume(&self) -> Option<u16> {
        Some(self.work?.volume)
    }

    pub fn writes(&self) -> bool {
        matches!(self.work.and_then(|work| work.op), Some(Op::Write { .. } | Op::Zero { .. } | Op::Parameters { .. }))
    }

    /// The volume, offset and length of one half of a fused pair, unless it has failed.
    pub fn fused_range(&self) -> Option<(u16, u64, u32)> {
        match (self.work?, &self.state) {
            (Work { volume, op: Some(Op::Parameters { len, .. }), then: Then::Fuse(offset), .. }, Ok(_)) => {
                Some((volume, offset, len))
            }
            _ => None,
        }
    }

    /// Writes what `buffer` starts with, if the volume holds `expected`.
    pub fn compare_and_write(&mut self, expected: &[u8], mut buffer: Buffer) {
        let (volume, offset, len) = self.fused_range().expect("only a fused command compares and writes");
        // The job honours FUA itself, so no flush need follow it.
        let mut fua = false;
        if let Some(work) = &mut self.work {
            fua = work.then_flush;
            work.then_flush = false;
        }
        buffer.bytes_mut().copy_within(..wide(len), wide(len));
        buffer.bytes_mut()[..wide(len)].copy_from_slice(expected);
        self.state =
            Ok(Job::new(Op::CompareAndWrite { offset, len, fua }, volume, Some(buffer)).timed_from(self.arrived));
    }

    /// Drops the task's work. If it is stepped again, it ends with `status`.
    pub fn abort(&mut self, status: Status, storage: &mut Storage, handle: CommandHandle) {
        let before = std::mem::replace(&mut self.state, Err(status));
        if let Ok(job) = before {
            job.abort(storage, handle);
        }
    }

    #[inline]
    pub fn step(&mut self, host: &Namespaces, storage: &mut Storage, owner: Owner) -> Action {
        loop {
            let job = match &mut self.state {
                Ok(job) => job,
                Err(status) => return Action::Done(*status),
            };
            let volume = job.volume();
            let activity = job.activity();
            let action = match job.step(storage, owner) {
                Step::Wait => return Action::Wait,
                Step::Fetch(fetch) => return Action::Fetch(fetch),
                Step::Send { offset, data, last: false } => return Action::Send { offset, data, last: false },
                Step::Send { offset, data, last } => Action::Send { offset, data, last },
                Step::Done(Err(failure)) => return Action::Done(failure.into()),
                Step::Done(Ok(())) if self.work.as_ref().is_some_and(|work| work.then_flush) => {
                    self.work = None;
                    self.state = Ok(Job::new(Op::Flush, volume, None));
                    continue;
                }
                Step::Done(Ok(())) => Action::Done(Status::SUCCESS),
                Step::Buffer(buffer) | Step::Extent(buffer, _) => {
                    match self.use_buffer(host, storage, owner.handle, buffer) {
                        Some(action) => return action,
                        None => continue,
                    }
                }
            };
            if let Some(activity) = activity
                && let Some(Op::Read { len, .. } | Op::Write { len, .. }) = self.work.and_then(|work| work.op)
            {
                storage.count(volume, activity, len, self.arrived);
            }
            return action;
        }
    }

    /// Builds the reply in the buffer, or acts on the parameters in it.
    #[inline(never)]
    fn use_buffer(
        &mut self,
        host: &Namespaces,
        storage: &mut Storage,
        handle: CommandHandle,
        mut buffer: Buffer,
    ) -> Option<Action> {
        let Some(Work { volume, op: Some(Op::Parameters { len, .. } | Op::Reply { room: len }), then, .. }) = self.work
        else {
            unreachable!("only these ask for a buffer")
        };
        let geometry = storage.volume(volume).info.geometry;
        let planned = match then {
            Then::Fuse(_) => return Some(Action::Fused { len, buffer }),
            Then::Report => {
                reservations::report(&storage.policy(volume).reservations, &mut buffer.bytes_mut()[..wide(len)]);
                return Some(Action::Send { offset: 0, data: Data::new(buffer, len), last: true });
            }
            Then::Reserve { opcode, fields } => match reservations::request(opcode, fields, buffer.bytes()) {
                Ok(request) => {
                    let control_op = ControlOp::Change(host.caller().clone(), Change::Reservations(request));
                    self.state = Ok(Job::control_request(storage, handle, volume, buffer, control_op));
                    return None;
                }
                Err(status) => Err(status),
            },
            Then::CopyTo(first_block) => ranges::copy(volume, geometry, first_block, len, buffer.bytes_mut()),
            Then::Deallocate | Then::Nothing => ranges::deallocation(geometry, len, buffer.bytes_mut()),
        };
        self.state = match planned {
            Ok(op) => Ok(Job::new(op, volume, Some(buffer)).timed_from(self.arrived)),
            Err(status) => {
                storage.pool.give(buffer);
                Err(status)
            }
        };
        None
    }
}
