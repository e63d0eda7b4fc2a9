//! Checks a command as it arrives, and finds out what it asks for.

use tiderace_bdev::{Access, Op, Storage, VolumeInfo};
use tiderace_reactor::CHUNK_BYTES;

use crate::cdb::Cdb;
use crate::command::{Buffers, Command, Direction, Work};
use crate::lun::{Lun, Unit};
use crate::nexus::Nexus;
use crate::opcodes::{self, Kind};
use crate::sense::{Sense, Status};
use crate::wire::cdb::{
    GetLbaStatus, Inquiry, PersistentReserveIn, ReceiveCopyResults, ReportLuns, ReportSupportedOpcodes,
    ReportTargetPortGroups, RequestSense,
};
use crate::{block, copy, maintenance, mode, provisioning, reports, reservations};

/// Holds any reply but a long list of LUNs, ports or registrants.
const REPLY_BYTES: u32 = 4096;

impl Nexus {
    /// The volume and operation of a read or write of memory that fills the host's buffer exactly, and that
    /// [`Self::decode`] would find nothing to say about.
    #[inline]
    pub fn plain_io(&self, lun: Lun, cdb: &Cdb, buffers: Buffers, storage: &Storage) -> Option<(u16, Op)> {
        let state = self.state(self.position(lun.number()?)?);
        let unit = &state.unit;
        let info = &storage.volume(unit.volume).info;
        if info.has_write_cache() || !info.online || state.has_flags() || cdb.check_control().is_err() {
            return None;
        }
        let (offset, len) = block::range(cdb, info, CHUNK_BYTES).ok()?;
        // Memory has no cache for FUA to get past.
        let (op, access) = match (opcodes::kind(cdb).ok()?, buffers.data_in, buffers.data_out) {
            (Kind::Read, room, 0) if room == len => (Op::Read { offset, len, flush_first: false }, Access::Read),
            (Kind::Write, 0, offered) if offered == len && !unit.read_only && !info.read_only => {
                (Op::Write { offset, len, fua: false }, Access::Write)
            }
            _ => return None,
        };
        storage.admits(unit.volume, self.caller(), || access).ok()?;
        Some((unit.volume, op))
    }

    /// Checks a command as it arrives. This uses up a pending unit attention.
    #[inline]
    pub fn decode(&mut self, lun: Lun, cdb: Cdb, buffers: Buffers, storage: &Storage) -> Command {
        let position = lun.number().and_then(|number| self.position(number));
        let mut work = self.work(position, &cdb, buffers, storage).unwrap_or_else(Work::refused);
        // A write that came with a read buffer must not pass for one with no data.
        if buffers.data_in > 0 && (buffers.data_out > 0 || (work.direction == Direction::Out && work.wanted > 0)) {
            work = Work::refused(Sense::INVALID_FIELD_IN_COMMAND_UNIT.into());
        }
        Command { cdb, unit: position.map(|position| self.state(position).unit), buffers, work }
    }

    #[inline]
    fn work(
        &mut self,
        position: Option<usize>,
        cdb: &Cdb,
        buffers: Buffers,
        storage: &Storage,
    ) -> Result<Work, Status> {
        let kind = opcodes::kind(cdb);
        // Every unit of a new nexus has a unit attention, so a session's first command is always checked.
        let has_flags = position.is_none_or(|position| self.state(position).has_flags());
        let needs_check = has_flags || kind == Ok(Kind::ReportLuns);
        let hold = if needs_check { self.check_hold(position, kind.ok(), cdb, storage.now()) } else { Ok(()) };
        // These three are how a host finds out what is there, so they work on any LUN in any state.
        match kind {
            Ok(Kind::Inquiry) => return Ok(reply(cdb.view::<Inquiry>().allocation_length.get().into())),
            Ok(Kind::RequestSense) => return Ok(reply(cdb.view::<RequestSense>().allocation_length.into())),
            Ok(Kind::ReportLuns) => {
                let allocation_length = cdb.view::<ReportLuns>().allocation_length.get();
                return Ok(Work::reply(allocation_length, reports::luns_bytes(self.units().len())));
            }
            _ => {}
        }
        let position = position.ok_or(Sense::LUN_NOT_SUPPORTED)?;
        if has_flags && let Some(attention) = self.take_attention(position) {
            return Err(attention.into());
        }
        hold?;
        let kind = kind?;
        let unit = self.state(position).unit;
        let info = &storage.volume(unit.volume).info;
        cdb.check_control()?;
        if kind == Kind::ReportTargetPortGroups {
            let allocation_length = cdb.view::<ReportTargetPortGroups>().allocation_length.get();
            return Ok(Work::reply(allocation_length, reports::port_groups_bytes(self.caller().ports.len())));
        }
        storage.admits(unit.volume, self.caller(), || kind.access(cdb))?;
        Ok(match kind {
            Kind::Read if info.online => block::read(cdb, info, buffers.data_in)?,
            Kind::Write if info.online && !unit.read_only && !info.read_only => {
                block::write(cdb, info, buffers.data_out)?
            }
            _ => other_work(kind, cdb, unit, buffers, storage)?,
        })
    }
}

fn reply(allocation_length: u32) -> Work {
    Work::reply(allocation_length, REPLY_BYTES)
}

pub(crate) fn readiness(unit: Unit, storage: &Storage) -> Sense {
    if storage.volume(unit.volume).info.online {
        Sense::NONE
    } else if storage.is_awaited(unit.volume) {
        Sense::BECOMING_READY
    } else {
        Sense::OFFLINE
    }
}

/// Whether the unit's host may make reservations or settings, which bind the volume's other hosts.
pub(crate) fn may_bind_others(unit: Unit, info: &VolumeInfo) -> Result<(), Sense> {
    if info.may_be_bound_by(unit.read_only) { Ok(()) } else { Err(Sense::WRITE_PROTECTED) }
}

/// All but a read or write that may go ahead.
#[inline(never)]
fn other_work(kind: Kind, cdb: &Cdb, unit: Unit, buffers: Buffers, storage: &Storage) -> Result<Work, Sense> {
    let info = &storage.volume(unit.volume).info;
    let offered = buffers.data_out;
    // Commands are checked against what the disk was when it was last seen, and their jobs then wait for it.
    let may_wait = storage.is_awaited(unit.volume) && info.geometry.blocks > 0;
    match kind {
        Kind::ModeSense => Ok(reply(mode::allocation_length(cdb))),
        Kind::ModeSelect => mode::select(cdb, offered),
        Kind::ReportSupportedOpcodes => Ok(reply(cdb.view::<ReportSupportedOpcodes>().allocation_length.get())),
        Kind::PersistentReserveIn => {
            let allocation_length = cdb.view::<PersistentReserveIn>().allocation_length.get().into();
            Ok(Work::reply(allocation_length, allocation_length))
        }
        Kind::PersistentReserveOut => {
            may_bind_others(unit, info)?;
            reservations::out(cdb, offered)
        }
        Kind::Reserve | Kind::Release => {
            may_bind_others(unit, info)?;
            reservations::reserve_or_release(cdb)
        }
        _ if !info.online && !may_wait => Err(readiness(unit, storage)),
        _ if kind.access(cdb) == Access::Write && (unit.read_only || info.read_only) => Err(Sense::WRITE_PROTECTED),
        Kind::Read => block::read(cdb, info, buffers.data_in),
        Kind::Write => block::write(cdb, info, offered),
        Kind::FormatUnit => maintenance::format_unit(cdb, info, offered),
        Kind::SendDiagnostic => maintenance::send_diagnostic(cdb, info),
        Kind::WriteAndVerify => block::write_and_verify(cdb, info, offered),
        Kind::CompareAndWrite => block::compare_and_write(cdb, info, offered),
        Kind::OrWrite => block::or_write(cdb, info, offered),
        Kind::Verify => block::verify(cdb, info, offered),
        Kind::PreFetch => block::pre_fetch(cdb, info),
        Kind::SynchronizeCache => block::synchronize_cache(cdb, info),
        Kind::StartStopUnit => block::start_stop_unit(cdb),
        Kind::WriteSame => provisioning::write_same(cdb, info, offered),
        Kind::Unmap => provisioning::unmap(cdb, info, offered),
        Kind::GetLbaStatus => {
            let wanted = cdb.view::<GetLbaStatus>().allocation_length.get();
            Ok(Work { op: Ok(Some(Op::Scratch)), direction: Direction::In, wanted })
        }
        Kind::ExtendedCopy => copy::extended_copy(cdb, offered),
        Kind::CopyStatus | Kind::CopyParameters => Ok(reply(cdb.view::<ReceiveCopyResults>().allocation_length.get())),
        Kind::ReadCapacity => Ok(reply(reports::capacity_allocation_length(cdb))),
        Kind::ReadDefectData => Ok(reply(reports::defects_allocation_length(cdb))),
        Kind::TestUnitReady => Ok(Work::without_data((!info.online).then_some(Op::Ready))),
        Kind::Inquiry | Kind::RequestSense | Kind::ReportLuns | Kind::ReportTargetPortGroups => {
            unreachable!("`work` has dealt with these")
        }
    }
}
