//! A host's namespaces, and the checks of its I/O commands.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tiderace_bdev::{Access, Caller, Op, PolicyEvent, Storage, VolumeInfo};
use tiderace_reactor::CHUNK_BYTES;

use crate::{Command, MAX_FUSED_BYTES, MAX_TRANSFER_BYTES, Status, opcode, ranges, reservations};

const FORCE_UNIT_ACCESS: u16 = 0x4000;
const ZEROES_MAY_DEALLOCATE: u16 = 0x0200;
const RANGES_ARE_TO_BE_DEALLOCATED: u8 = 0x04;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Namespace {
    pub id: u32,
    pub volume: u16,
    pub read_only: bool,
}

/// Those that one host sees, in the order of their ids.
#[derive(Clone, Debug, Default)]
pub struct Namespaces {
    all: Arc<[Namespace]>,
    caller: Arc<Caller>,
    /// The host has turned its controller's write cache off. All queues share it, so it holds once it is answered.
    write_through: Arc<AtomicBool>,
}

/// What a command does once it has its buffer.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Then {
    Nothing,
    Deallocate,
    /// At this block.
    CopyTo(u64),
    /// At this offset.
    Fuse(u64),
    Report,
    Reserve {
        opcode: u8,
        control: u32,
    },
}

/// A command that has passed its checks.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    pub volume: u16,
    /// `None` if there is nothing to do.
    pub op: Option<Op>,
    pub(crate) then: Then,
    pub(crate) then_flush: bool,
}

impl Work {
    pub fn flush(volume: u16) -> Self {
        Self { volume, op: Some(Op::Flush), then: Then::Nothing, then_flush: false }
    }
}

impl Namespaces {
    pub fn new(caller: Caller, mut all: Vec<Namespace>) -> Self {
        all.sort_by_key(|namespace| namespace.id);
        Self { all: all.into(), caller: caller.into(), write_through: Arc::default() }
    }

    /// The same host's, after a change of the config. `None` if they are the same.
    pub fn successor(&self, mut all: Vec<Namespace>) -> Option<Self> {
        all.sort_by_key(|namespace| namespace.id);
        (*self.all != all).then(|| Self { all: all.into(), ..self.clone() })
    }

    pub fn iter(&self) -> impl Iterator<Item = Namespace> + Clone {
        self.all.iter().copied()
    }

    #[inline]
    pub fn get(&self, id: u32) -> Option<Namespace> {
        let in_its_place = self.all.get(tiderace_reactor::wide(id.wrapping_sub(1))).filter(|it| it.id == id).copied();
        in_its_place.or_else(|| self.all.binary_search_by_key(&id, |it| it.id).ok().map(|index| self.all[index]))
    }

    pub fn caller(&self) -> &Arc<Caller> {
        &self.caller
    }

    #[inline]
    pub(crate) fn writes_through(&self) -> bool {
        self.write_through.load(Ordering::Acquire)
    }

    pub(crate) fn set_write_through(&self, is_on: bool) {
        self.write_through.store(is_on, Ordering::Release);
    }

    pub fn loses_commands(&self, event: &PolicyEvent) -> bool {
        event.aborts_commands_of(&self.caller.registrant)
    }

    /// See [`Storage::expect`]. The command has not been checked.
    #[inline]
    pub fn expect(&self, command: &Command, storage: &Storage) {
        if command.opcode() == opcode::READ
            && let Some(Namespace { volume, .. }) = self.get(command.nsid())
            && let Ok((offset, len)) = range(command, &storage.volume(volume).info)
            && let Ok(len) = len.try_into()
        {
            storage.expect(volume, Op::Read { offset, len, flush_first: false });
        }
    }

    /// `host_bytes` is the length of the command's SGL.
    #[inline]
    pub fn decode(&self, command: &Command, host_bytes: u32, storage: &Storage) -> Result<Work, Status> {
        use opcode::*;
        let access = match command.opcode() {
            READ | COMPARE => Access::Read,
            WRITE | WRITE_ZEROES | DATASET_MANAGEMENT | COPY => Access::Write,
            FLUSH => Access::Flush,
            RESERVATION_REPORT => Access::ReadReservations,
            RESERVATION_REGISTER | RESERVATION_ACQUIRE | RESERVATION_RELEASE => Access::Inspect,
            _ => return Err(Status::INVALID_OPCODE),
        };
        let namespace = self.get(command.nsid()).ok_or(Status::INVALID_NAMESPACE)?;
        let (volume, info) = (namespace.volume, &storage.volume(namespace.volume).info);
        storage.admits(volume, &self.caller, || access)?;
        let (len, forced) = (host_bytes, command.u16(50) & FORCE_UNIT_ACCESS != 0);
        // An awaited volume's commands are checked against what its disk last was, and their jobs wait for it.
        let has_geometry = info.online || (storage.is_awaited(volume) && info.geometry.blocks > 0);
        let op = match command.opcode() {
            _ if !has_geometry && !matches!(access, Access::Inspect | Access::ReadReservations) => {
                return Err(Status::NOT_READY);
            }
            _ if access == Access::Write && namespace.read_only => return Err(Status::WRITE_PROTECTED),
            READ if !command.is_fused() => Op::Read { offset: transfer(command, info, len)?, len, flush_first: forced },
            WRITE if !command.is_fused() => {
                Op::Write { offset: transfer(command, info, len)?, len, fua: forced || self.writes_through() }
            }
            _ => {
                let work = other_work(command, namespace, info, host_bytes)?;
                let then_flush = work.then_flush || (access == Access::Write && self.writes_through());
                return Ok(Work { then_flush, ..work });
            }
        };
        Ok(Work { volume, op: Some(op), then: Then::Nothing, then_flush: false })
    }
}

#[inline]
fn range(command: &Command, info: &VolumeInfo) -> Result<(u64, u64), Status> {
    info.geometry.range(command.u64(40), u64::from(command.u16(48)) + 1).ok_or(Status::OUT_OF_RANGE)
}

/// The offset of a command whose data is its blocks.
#[inline]
fn transfer(command: &Command, info: &VolumeInfo, host_bytes: u32) -> Result<u64, Status> {
    match range(command, info)? {
        (_, len) if len > MAX_TRANSFER_BYTES.into() => Err(Status::INVALID_FIELD),
        (_, len) if len != host_bytes.into() => Err(Status::SGL_LENGTH_INVALID),
        (offset, _) => Ok(offset),
    }
}

/// All but a plain read or write.
#[inline(never)]
fn other_work(command: &Command, namespace: Namespace, info: &VolumeInfo, len: u32) -> Result<Work, Status> {
    use opcode::*;
    const EXTENDED_REPORT: u8 = 0x01;
    // Some hosts describe a buffer for the most entries that there can be.
    let list = |last: u8, each: u32, room| match (u32::from(last) + 1) * each {
        needed if (needed..=256 * each).contains(&len) => Ok(Some(Op::Parameters { len: needed, room })),
        _ => Err(Status::SGL_LENGTH_INVALID),
    };
    let (opcode, control) = (command.opcode(), command.u16(50));
    let (op, then) = match (opcode, command.0[1] & 0x03) {
        (COMPARE, 1) | (WRITE, 2) => match transfer(command, info, len)? {
            _ if len > MAX_FUSED_BYTES => return Err(Status::ATOMIC_UNIT_EXCEEDED),
            offset => (
                Some(Op::Parameters { len, room: if opcode == WRITE { CHUNK_BYTES } else { len } }),
                Then::Fuse(offset),
            ),
        },
        (_, 1..) => return Err(Status::INVALID_FIELD),
        (COMPARE, _) => {
            (Some(Op::Compare { offset: transfer(command, info, len)?, len, write_first: false }), Then::Nothing)
        }
        (WRITE_ZEROES, _) => {
            let ((offset, len), deallocate) =
                (range(command, info)?, control & ZEROES_MAY_DEALLOCATE != 0 && info.can_discard);
            (Some(Op::Zero { offset, len, deallocate }), Then::Nothing)
        }
        // All of its attributes are advice.
        (DATASET_MANAGEMENT, _) => {
            let deallocates = command.0[44] & RANGES_ARE_TO_BE_DEALLOCATED != 0 && info.can_discard;
            (list(command.0[40], ranges::DEALLOCATION_BYTES, len)?.filter(|_| deallocates), Then::Deallocate)
        }
        (COPY, _) if command.0[49] & 0x0f != 0 => return Err(Status::INVALID_FIELD),
        (COPY, _) if command.0[48] >= ranges::MAX_SOURCES => return Err(Status::SIZE_LIMIT_EXCEEDED),
        (COPY, _) => (list(command.0[48], ranges::SOURCE_BYTES, CHUNK_BYTES)?, Then::CopyTo(command.u64(40))),
        (FLUSH, _) => (Some(Op::Flush), Then::Nothing),
        (RESERVATION_REPORT, _) => match (u64::from(command.u32(40)) + 1) * 4 {
            _ if command.0[44] & EXTENDED_REPORT == 0 => return Err(Status::HOST_ID_FORMAT),
            asked if asked != len.into() => return Err(Status::SGL_LENGTH_INVALID),
            _ if len > CHUNK_BYTES => return Err(Status::INVALID_FIELD),
            _ => (Some(Op::Reply { room: len }), Then::Report),
        },
        _ if !info.may_be_bound_by(namespace.read_only) => return Err(Status::WRITE_PROTECTED),
        _ if len != reservations::data_bytes(opcode) => return Err(Status::SGL_LENGTH_INVALID),
        _ => (Some(Op::Parameters { len, room: len }), Then::Reserve { opcode, control: command.u32(40) }),
    };
    let then_flush = control & FORCE_UNIT_ACCESS != 0 && matches!(opcode, WRITE | WRITE_ZEROES | COPY);
    Ok(Work { volume: namespace.volume, op, then, then_flush })
}
