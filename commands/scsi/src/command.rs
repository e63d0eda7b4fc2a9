//! A command that has been checked, and what it asks for.

use tiderace_bdev::{Access, Failure, Op};
use zerocopy::{FromBytes, Immutable, KnownLayout, Unaligned};

use crate::cdb::Cdb;
use crate::lun::Unit;
use crate::opcodes::{self, Kind};
use crate::sense::{Sense, Status};

/// The sizes of the host's buffers, as the transport states them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Buffers {
    pub data_in: u32,
    pub data_out: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    In,
    Out,
}

/// What a CDB asks for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Work {
    /// `None` succeeds at once.
    pub op: Result<Option<Op>, Status>,
    pub direction: Direction,
    /// The bytes that the command would move if the host's buffer allowed.
    pub wanted: u32,
}

impl Work {
    pub fn without_data(op: Option<Op>) -> Self {
        Self { op: Ok(op), direction: Direction::In, wanted: 0 }
    }

    /// At most `allocation` bytes of a reply that is built in `room`.
    pub fn reply(allocation: u32, room: u32) -> Self {
        Self { op: Ok(Some(Op::Reply { room })), direction: Direction::In, wanted: allocation }
    }

    /// A parameter list of `len` bytes, in a buffer of `room`. The host has `offered` so many.
    pub fn parameters(len: u32, room: u32, offered: u32) -> Self {
        let op = Some(Op::Parameters { len, room });
        let op = if offered < len { Err(Sense::INVALID_FIELD_IN_COMMAND_UNIT.into()) } else { Ok(op) };
        Self { op, direction: Direction::Out, wanted: len }
    }

    pub fn refused(status: Status) -> Self {
        Self { op: Err(status), ..Self::without_data(None) }
    }
}

/// The struct that part of a parameter list starts with, and the bytes behind it.
pub(crate) fn split_list<T: FromBytes + KnownLayout + Immutable + Unaligned>(
    list: &[u8],
) -> Result<(&T, &[u8]), Sense> {
    T::ref_from_prefix(list).map_err(|_| Sense::PARAMETER_LIST_LENGTH_ERROR)
}

/// A checked command that has not begun.
#[derive(Clone, Copy, Debug)]
pub struct Command {
    pub(crate) cdb: Cdb,
    pub(crate) unit: Option<Unit>,
    pub(crate) buffers: Buffers,
    pub(crate) work: Work,
}

impl Command {
    /// What tasks are told apart by, since a unit may become read-only or writable while a command is open.
    pub(crate) fn lun(&self) -> Option<u16> {
        self.unit.map(|unit| unit.number)
    }

    pub(crate) fn is_for(&self, unit: Unit) -> bool {
        self.lun() == Some(unit.number)
    }

    /// Whether the buffer that counts is the host's data-out buffer.
    #[inline]
    pub fn writes(&self) -> bool {
        match self.work.wanted {
            0 => self.buffers.data_out > self.buffers.data_in,
            _ => self.work.direction == Direction::Out,
        }
    }

    /// The size of the buffer that residuals are counted against.
    #[inline]
    pub(crate) fn host_buffer(&self) -> u32 {
        if self.writes() { self.buffers.data_out } else { self.buffers.data_in }
    }

    /// The volume whose disk can hold the command up, if any can.
    pub(crate) fn disk_volume(&self) -> Option<u16> {
        match self.work.op {
            Err(_) | Ok(None | Some(Op::Reply { .. })) => None,
            Ok(Some(_)) => self.unit.map(|unit| unit.volume),
        }
    }

    pub(crate) fn is_copy(&self) -> bool {
        opcodes::kind(&self.cdb) == Ok(Kind::ExtendedCopy)
    }

    /// Whether it may read or write one of these volumes. A copy may reach any.
    pub(crate) fn may_reach(&self, chosen: impl Fn(u16) -> bool) -> bool {
        self.unit.is_some_and(|unit| chosen(unit.volume)) || self.is_copy()
    }

    /// Whether it changes the volume's blocks.
    pub(crate) fn changes_blocks(&self) -> bool {
        opcodes::kind(&self.cdb).is_ok_and(|kind| kind.access(&self.cdb) == Access::Write)
    }

    /// The status that tells its host of a failure.
    pub(crate) fn status_for(&self, failure: Failure) -> Status {
        match (opcodes::kind(&self.cdb), failure) {
            (Ok(Kind::TestUnitReady), Failure::Awaited) => Sense::BECOMING_READY.into(),
            (Ok(Kind::SendDiagnostic), Failure::Read) => Sense::SELF_TEST_FAILED.into(),
            _ => failure.into(),
        }
    }

    /// For a fault that the transport has found.
    pub fn refuse(&mut self, sense: Sense) {
        self.work = Work::refused(sense.into());
    }
}
