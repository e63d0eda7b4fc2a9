//! What a command does once it has its buffer: build its reply there, or act on the parameter list in it.

use tiderace_bdev::{Access, Change, ControlOp, ModeSettings, Op, Storage};
use tiderace_reactor::narrow;

use crate::command::Command;
use crate::decode::{may_bind_others, readiness};
use crate::lun::Unit;
use crate::nexus::Nexus;
use crate::opcodes::{self, Kind};
use crate::reply::Reply;
use crate::sense::{Sense, Status};
use crate::wire::cdb::RequestSense;
use crate::{block, copy, inquiry, maintenance, mode, provisioning, reports, reservations};

pub(crate) enum Next {
    /// Sends this much of the buffer.
    Reply(u32),
    Run(Op, Option<copy::Record>),
    ControlRequest(ControlOp),
}

pub(crate) fn execute(
    command: &Command,
    nexus: &mut Nexus,
    storage: &Storage,
    buffer: &mut [u8],
) -> Result<Next, Status> {
    let cdb = &command.cdb;
    let kind = opcodes::kind(cdb)?;
    let Some(unit) = command.unit else { return Ok(Next::Reply(reply(kind, command, nexus, storage, buffer)?)) };
    let info = &storage.volume(unit.volume).info;
    let change = |change| Next::ControlRequest(ControlOp::Change(nexus.shared_caller(), change));
    Ok(match kind {
        Kind::Unmap => Next::Run(provisioning::unmap_list(cdb, info, buffer)?, None),
        Kind::WriteSame => Next::Run(provisioning::write_same_block(cdb, info, buffer)?, None),
        Kind::FormatUnit => Next::Run(maintenance::format_with_header(cdb, info, buffer)?, None),
        Kind::CompareAndWrite => Next::Run(block::compare_and_write_op(cdb, info)?, None),
        Kind::ExtendedCopy => {
            let (op, record) = copy::plan(cdb, nexus, storage, buffer)?;
            Next::Run(op, record)
        }
        Kind::GetLbaStatus => Next::ControlRequest(ControlOp::Extent(provisioning::status_offset(cdb, info)?)),
        Kind::Reserve => change(Change::ReserveUnit),
        Kind::Release => change(Change::ReleaseUnit),
        Kind::PersistentReserveOut => {
            change(Change::Reservations(reservations::request(cdb, &nexus.caller().registrant, buffer)?))
        }
        Kind::ModeSelect => match mode::selected(cdb, info, storage.policy(unit.volume), buffer)? {
            asked if asked == ModeSettings::default() => Next::Reply(0),
            asked => {
                may_bind_others(unit, info)?;
                change(Change::ModeSettings(asked))
            }
        },
        _ => Next::Reply(reply(kind, command, nexus, storage, buffer)?),
    })
}

/// Writes the reply, as far as it fits, and gives its length.
fn reply(kind: Kind, command: &Command, nexus: &mut Nexus, storage: &Storage, buffer: &mut [u8]) -> Result<u32, Sense> {
    let cdb = &command.cdb;
    let reply = &mut Reply::new(buffer);
    let found = command.unit.map(|unit| (unit, &storage.volume(unit.volume).info, storage.policy(unit.volume)));
    match (kind, found) {
        (Kind::Inquiry, _) => {
            let facts = found.map(|(_, info, policy)| inquiry::Facts {
                info,
                labels: &policy.labels,
                port: nexus.port(),
                path: policy.path(nexus.caller().port),
            });
            inquiry::inquiry(cdb, facts, nexus.port(), reply)?
        }
        (Kind::ReportLuns, _) => {
            nexus.clear_luns_changed();
            reports::luns(cdb, nexus.units().map(|unit| unit.number), reply)?
        }
        (Kind::RequestSense, _) => {
            let sense = command.unit.map_or(Sense::LUN_NOT_SUPPORTED, |unit| current_sense(unit, nexus, storage));
            if cdb.view::<RequestSense>().flags & RequestSense::DESC != 0 {
                reply.put(&sense.descriptor_format());
            } else {
                reply.put(&sense.fixed_format());
            }
        }
        (Kind::ModeSense, Some((unit, info, policy))) => {
            mode::sense(cdb, info, unit.read_only || info.read_only, policy, reply)?
        }
        (Kind::ReadCapacity, Some((_, info, policy))) => reports::capacity(cdb, info, policy, reply),
        (Kind::ReadDefectData, _) => reports::defects(cdb, reply),
        (Kind::ReportSupportedOpcodes, Some((_, info, _))) => opcodes::report(cdb, info, reply)?,
        (Kind::ReportTargetPortGroups, Some((.., policy))) => {
            reports::port_groups(cdb, &nexus.caller().ports, policy, reply)?
        }
        (Kind::PersistentReserveIn, Some((.., policy))) => reservations::report(cdb, &policy.reservations, reply),
        (Kind::CopyStatus, _) => copy::status(cdb, nexus.copies(), reply)?,
        (Kind::CopyParameters, Some((_, info, _))) => copy::parameters(info.geometry.block_size, reply),
        _ => return Err(Sense::INVALID_OPCODE),
    }
    Ok(narrow(reply.len()))
}

/// What REQUEST SENSE reports: a unit attention, or else the state of the path, or else that of the disk.
fn current_sense(unit: Unit, nexus: &mut Nexus, storage: &Storage) -> Sense {
    if let Some(position) = nexus.position(unit.number)
        && let Some(attention) = nexus.take_attention(position)
    {
        return attention;
    }
    match storage.admits(unit.volume, nexus.caller(), || Access::Probe).map_err(Status::from) {
        Err(Status::CheckCondition(sense)) => sense,
        _ => readiness(unit, storage),
    }
}
