//! A command from its start to its status.

use std::time::Duration;

use tiderace_bdev::{Job, Op, Owner, Step, Storage, Ticket};
use tiderace_reactor::{Buffer, Data, Span, Time};

use crate::nexus::{Direction, with_parameters};
use crate::{Command, Nexus, Status};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Residual {
    None,
    /// This much of the host's buffer was not used.
    Under(u32),
    /// This much did not fit it.
    Over(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outcome {
    pub status: Status,
    pub residual: Residual,
}

impl Outcome {
    pub const GOOD: Self = Self { status: Status::Good, residual: Residual::None };
}

/// What the transport must do next.
#[must_use]
pub enum Action {
    Wait,
    /// The last data comes with the outcome, and ends the task.
    Send {
        offset: u32,
        data: Data,
        outcome: Option<Outcome>,
    },
    /// Fill the start of `buffer` with these bytes of the host's data, and hand it to the task's job.
    Fetch {
        offset: u32,
        len: u32,
        buffer: Buffer,
    },
    Done(Outcome),
}

pub struct Task {
    command: Command,
    /// The job, or the status that the task ends with in its place.
    state: Result<Job, Status>,
    sent: u32,
    arrived: Time,
}

impl Task {
    pub fn new(command: Command, arrived: Time) -> Self {
        let state = match command.work.op {
            Ok(Some(op)) => Ok(Job::new(op, command.unit.map_or(0, |unit| unit.volume), None)),
            Ok(None) => Err(Status::Good),
            Err(sense) => Err(Status::CheckCondition(sense)),
        };
        Self { command, state, sent: 0, arrived }
    }

    pub fn command(&self) -> &Command {
        &self.command
    }

    /// Whether a disk has kept it far longer than a working one would, and far shorter than a host waits.
    pub fn is_slow(&self, now: Time) -> bool {
        self.command.disk_volume().is_some() && now.since(self.arrived) >= Duration::from_secs(1)
    }

    /// Settles the status of a task that has not begun.
    pub fn refuse(&mut self, status: Status) {
        self.state = Err(status);
    }

    /// `None` if the task's status is settled.
    #[inline]
    pub fn job(&mut self) -> Option<&mut Job> {
        self.state.as_mut().ok()
    }

    /// Drops the task's work. If it is stepped again, it ends with `status`.
    pub fn abort(&mut self, status: Status, storage: &mut Storage, ticket: Ticket) {
        if let Ok(job) = std::mem::replace(&mut self.state, Err(status)) {
            job.abort(storage, ticket);
        }
    }

    /// `reaches` says whether the transport can send straight from a volume's memory.
    pub fn step(
        &mut self,
        nexus: &mut Nexus,
        storage: &mut Storage,
        owner: Owner,
        reaches: impl Fn(Span) -> bool,
    ) -> Action {
        loop {
            let job = match &mut self.state {
                Ok(job) => job,
                Err(status) => {
                    let status = *status;
                    return Action::Done(self.outcome(status));
                }
            };
            match job.step(storage, owner, &reaches) {
                Step::Wait => return Action::Wait,
                Step::Fetch { offset, len, buffer } => return Action::Fetch { offset, len, buffer },
                Step::Send { offset, data, last } => {
                    self.sent = offset + tiderace_reactor::narrow(data.span.len());
                    return Action::Send { offset, data, outcome: last.then(|| self.succeed(storage)) };
                }
                Step::Done(Ok(())) => return Action::Done(self.succeed(storage)),
                Step::Done(Err(failure)) => self.state = Err(Status::CheckCondition(failure.into())),
                Step::Buffer(buffer) => {
                    if let Some(data) = self.use_buffer(nexus, storage, buffer) {
                        return Action::Send { offset: 0, data, outcome: Some(self.outcome(Status::Good)) };
                    }
                }
            }
        }
    }

    /// Builds the reply in the buffer, or acts on the parameters in it. Gives the data to send, if there is any.
    fn use_buffer(&mut self, nexus: &mut Nexus, storage: &mut Storage, mut buffer: Buffer) -> Option<Data> {
        let command = &mut self.command;
        let volume = command.unit.map(|unit| (unit.volume, &storage.volume(unit.volume).info));
        let result = match (command.work.op, volume) {
            (Ok(Some(Op::Parameters { .. })), Some((volume, info))) => {
                match with_parameters(&command.cdb, info, buffer.bytes_mut()) {
                    Ok(op) => {
                        self.state = Ok(Job::new(op, volume, Some(buffer)));
                        return None;
                    }
                    Err(sense) => Err(sense),
                }
            }
            _ => nexus.reply(command, volume.map(|(_, info)| info), buffer.bytes_mut()),
        };
        self.state = Err(result.map_or_else(Status::CheckCondition, |_| Status::Good));
        command.work.wanted = command.work.wanted.min(result.unwrap_or(0));
        self.sent = command.work.wanted.min(command.buffers.data_in);
        if self.sent == 0 {
            storage.pool.give(buffer);
            return None;
        }
        Some(Data::pooled(buffer, self.sent))
    }

    fn succeed(&mut self, storage: &mut Storage) -> Outcome {
        if let Ok(job) = &self.state
            && let Some(activity) = job.activity()
        {
            storage.count(
                job.volume(),
                activity,
                self.command.work.wanted.min(self.command.host_buffer()),
                self.arrived,
            );
        }
        self.outcome(Status::Good)
    }

    fn outcome(&self, status: Status) -> Outcome {
        let (work, buffer) = (&self.command.work, self.command.host_buffer());
        let moved = match (status, work.direction) {
            (Status::Good, _) => work.wanted,
            (_, Direction::In) => self.sent,
            // Refused because the buffer was too short.
            (_, Direction::Out) if work.op.is_err() && work.wanted > buffer => work.wanted,
            (_, Direction::Out) => 0,
        };
        let residual = match moved.cmp(&buffer) {
            std::cmp::Ordering::Less => Residual::Under(buffer - moved),
            std::cmp::Ordering::Equal => Residual::None,
            std::cmp::Ordering::Greater => Residual::Over(moved - buffer),
        };
        Outcome { status, residual }
    }
}
