//! A host's namespaces, and the checks of its I/O commands.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tiderace_bdev::{Access, Caller, Op, PolicyEvent, Storage, VolumeInfo};
use tiderace_reactor::{CHUNK_BYTES, narrow, wide};

use crate::wire::io::{CopyCommand, DatasetManagement, DsmRange, ReadWrite, SourceRange, control};
use crate::wire::reservations::{ReservationCommand, ReservationReport};
use crate::{Command, MAX_FUSED_BYTES, MAX_TRANSFER_BYTES, Status, opcode, ranges, reservations};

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
    /// It asks for no buffer of its own.
    Nothing,
    /// Deallocates the ranges that the buffer lists.
    Deallocate,
    /// Copies the ranges that the buffer lists to this block.
    CopyTo(u64),
    /// Joins the other half of its fused pair, which works at this byte offset.
    Fuse(u64),
    /// Builds a reservation report in it.
    Report,
    /// Asks the control core to change the reservations, with the keys in the buffer.
    Reserve { opcode: u8, fields: ReservationCommand },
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
        let in_its_place = self.all.get(wide(id.wrapping_sub(1))).filter(|it| it.id == id).copied();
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

    /// The volume and operation of what looks like a read or write, for a [`tiderace_bdev::Lookahead`].
    #[inline]
    pub fn peek(&self, command: &Command, storage: &Storage) -> Option<(u16, Op)> {
        let volume = self.get(command.nsid.get())?.volume;
        let (offset, len) = range(command, &storage.volume(volume).info).ok()?;
        let len = len.try_into().ok()?;
        match command.opcode {
            opcode::READ => Some((volume, Op::Read { offset, len, flush_first: false })),
            opcode::WRITE => Some((volume, Op::Write { offset, len, fua: false })),
            _ => None,
        }
    }

    /// `host_bytes` is the length of the command's SGL.
    #[inline]
    pub fn decode(&self, command: &Command, host_bytes: u32, storage: &Storage) -> Result<Work, Status> {
        use opcode::*;
        let access = match command.opcode {
            READ | COMPARE => Access::Read,
            WRITE | WRITE_ZEROES | DATASET_MANAGEMENT | COPY => Access::Write,
            FLUSH => Access::Flush,
            RESERVATION_REPORT => Access::ReadReservations,
            RESERVATION_REGISTER | RESERVATION_ACQUIRE | RESERVATION_RELEASE => Access::Inspect,
            _ => return Err(Status::INVALID_OPCODE),
        };
        let namespace = self.get(command.nsid.get()).ok_or(Status::INVALID_NAMESPACE)?;
        let volume = namespace.volume;
        let info = &storage.volume(volume).info;
        storage.admits(volume, &self.caller, || access)?;
        // An awaited volume's commands are checked against what its disk last was, and their jobs wait for it.
        let has_geometry = info.online || (storage.is_awaited(volume) && info.geometry.blocks > 0);
        if !has_geometry && !matches!(access, Access::Inspect | Access::ReadReservations) {
            return Err(Status::NOT_READY);
        }
        if access == Access::Write && namespace.read_only {
            return Err(Status::WRITE_PROTECTED);
        }
        let len = host_bytes;
        let fua = command.dwords::<ReadWrite>().control.get() & control::FUA != 0;
        let op = match command.opcode {
            READ if !command.is_fused() => Op::Read { offset: transfer(command, info, len)?, len, flush_first: fua },
            WRITE if !command.is_fused() => {
                Op::Write { offset: transfer(command, info, len)?, len, fua: fua || self.writes_through() }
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

/// The offset and length in bytes of the blocks that a command names.
#[inline]
fn range(command: &Command, info: &VolumeInfo) -> Result<(u64, u64), Status> {
    let fields: ReadWrite = command.dwords();
    info.geometry.range(fields.slba.get(), u64::from(fields.nlb.get()) + 1).ok_or(Status::OUT_OF_RANGE)
}

/// The offset of a command whose data is its blocks.
#[inline]
fn transfer(command: &Command, info: &VolumeInfo, host_bytes: u32) -> Result<u64, Status> {
    let (offset, len) = range(command, info)?;
    if len > u64::from(MAX_TRANSFER_BYTES) {
        return Err(Status::INVALID_FIELD);
    }
    if len != u64::from(host_bytes) {
        return Err(Status::SGL_LENGTH_INVALID);
    }
    Ok(offset)
}

/// A command's first operation, if it has anything to do, and what follows that.
type Steps = (Option<Op>, Then);

/// All but a plain read or write. Here and below, `len` is the length of the command's SGL.
#[inline(never)]
fn other_work(command: &Command, namespace: Namespace, info: &VolumeInfo, len: u32) -> Result<Work, Status> {
    use opcode::*;
    let control_bits = match command.opcode {
        WRITE | WRITE_ZEROES => command.dwords::<ReadWrite>().control.get(),
        COPY => command.dwords::<CopyCommand>().control.get(),
        _ => 0,
    };
    let (op, then) = match command.opcode {
        _ if command.is_fused() => fused_half(command, info, len)?,
        COMPARE => {
            let offset = transfer(command, info, len)?;
            (Some(Op::Compare { offset, len, write_first: false }), Then::Nothing)
        }
        WRITE_ZEROES => {
            let (offset, len) = range(command, info)?;
            let deallocate = control_bits & control::DEAC != 0 && info.can_discard;
            (Some(Op::Zero { offset, len, deallocate }), Then::Nothing)
        }
        DATASET_MANAGEMENT => dataset_management(command.dwords(), info, len)?,
        COPY => copy(command.dwords(), len)?,
        FLUSH => (Some(Op::Flush), Then::Nothing),
        RESERVATION_REPORT => reservation_report(command.dwords(), len)?,
        _ => reservation_change(command, namespace, info, len)?,
    };
    Ok(Work { volume: namespace.volume, op, then, then_flush: control_bits & control::FUA != 0 })
}

fn fused_half(command: &Command, info: &VolumeInfo, len: u32) -> Result<Steps, Status> {
    let room = match (command.opcode, command.fuse()) {
        (opcode::COMPARE, Command::FUSE_FIRST) => len,
        // The Write's buffer also takes the Compare's data.
        (opcode::WRITE, Command::FUSE_SECOND) => CHUNK_BYTES,
        _ => return Err(Status::INVALID_FIELD),
    };
    let offset = transfer(command, info, len)?;
    if len > MAX_FUSED_BYTES {
        return Err(Status::ATOMIC_UNIT_EXCEEDED);
    }
    Ok((Some(Op::Parameters { len, room }), Then::Fuse(offset)))
}

/// The length of a list of `nr` + 1 ranges of type `T`.
fn list_bytes<T>(nr: u8, len: u32) -> Result<u32, Status> {
    const MOST_RANGES: u32 = 256;
    let range_bytes = narrow(size_of::<T>());
    let needed = (u32::from(nr) + 1) * range_bytes;
    // Some hosts describe a buffer for the most ranges that there can be.
    if (needed..=MOST_RANGES * range_bytes).contains(&len) { Ok(needed) } else { Err(Status::SGL_LENGTH_INVALID) }
}

fn dataset_management(fields: DatasetManagement, info: &VolumeInfo, len: u32) -> Result<Steps, Status> {
    let needed = list_bytes::<DsmRange>(fields.nr, len)?;
    // All of its attributes are advice, so it succeeds even if nothing is done.
    let deallocates = fields.attributes.get() & DatasetManagement::DEALLOCATE != 0 && info.can_discard;
    Ok((deallocates.then_some(Op::Parameters { len: needed, room: len }), Then::Deallocate))
}

fn copy(fields: CopyCommand, len: u32) -> Result<Steps, Status> {
    if fields.format & CopyCommand::FORMAT_MASK != 0 {
        return Err(Status::INVALID_FIELD);
    }
    if fields.nr >= ranges::MAX_SOURCES {
        return Err(Status::SIZE_LIMIT_EXCEEDED);
    }
    let needed = list_bytes::<SourceRange>(fields.nr, len)?;
    Ok((Some(Op::Parameters { len: needed, room: CHUNK_BYTES }), Then::CopyTo(fields.sdlba.get())))
}

fn reservation_report(fields: ReservationReport, len: u32) -> Result<Steps, Status> {
    if fields.flags.get() & ReservationReport::EDS == 0 {
        return Err(Status::HOST_ID_FORMAT);
    }
    if (u64::from(fields.numd.get()) + 1) * 4 != u64::from(len) {
        return Err(Status::SGL_LENGTH_INVALID);
    }
    if len > CHUNK_BYTES {
        return Err(Status::INVALID_FIELD);
    }
    Ok((Some(Op::Reply { room: len }), Then::Report))
}

/// Reservation Register, Acquire or Release.
fn reservation_change(command: &Command, namespace: Namespace, info: &VolumeInfo, len: u32) -> Result<Steps, Status> {
    if !info.may_be_bound_by(namespace.read_only) {
        return Err(Status::WRITE_PROTECTED);
    }
    if wide(len) != reservations::data_bytes(command.opcode) {
        return Err(Status::SGL_LENGTH_INVALID);
    }
    Ok((Some(Op::Parameters { len, room: len }), Then::Reserve { opcode: command.opcode, fields: command.dwords() }))
}
