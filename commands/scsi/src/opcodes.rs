//! The one list of the commands that we serve: it drives both decoding and REPORT SUPPORTED OPERATION CODES.

use std::mem::offset_of;

use tiderace_bdev::{Access, VolumeInfo};
use tiderace_reactor::narrow;
use zerocopy::FromZeros;

use crate::cdb::Cdb;
use crate::reply::{Reply, length};
use crate::sense::Sense;
use crate::wire::cdb::{Common, ReportSupportedOpcodes, StartStopUnit};
use crate::wire::opcode::*;
use crate::wire::reports::{CommandDescriptor, CommandTimeouts, ListHeader, OneCommandHeader};

/// A command, whatever the length of its CDB.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    TestUnitReady,
    RequestSense,
    FormatUnit,
    SendDiagnostic,
    Inquiry,
    ModeSense,
    StartStopUnit,
    ReadCapacity,
    Read,
    Write,
    WriteAndVerify,
    Verify,
    SynchronizeCache,
    WriteSame,
    Unmap,
    ReportLuns,
    ReportSupportedOpcodes,
    ReportTargetPortGroups,
    ModeSelect,
    CompareAndWrite,
    OrWrite,
    PreFetch,
    ReadDefectData,
    GetLbaStatus,
    Reserve,
    Release,
    PersistentReserveIn,
    PersistentReserveOut,
    ExtendedCopy,
    CopyStatus,
    CopyParameters,
}

impl Kind {
    pub fn access(self, cdb: &Cdb) -> Access {
        match self {
            Self::Inquiry | Self::RequestSense | Self::ReportLuns | Self::ReportTargetPortGroups => Access::Inspect,
            Self::ReadCapacity | Self::Reserve | Self::Release | Self::PersistentReserveOut => Access::Inspect,
            Self::TestUnitReady => Access::Probe,
            Self::StartStopUnit if cdb.view::<StartStopUnit>().flags & StartStopUnit::START != 0 => Access::Probe,
            Self::PersistentReserveIn => Access::ReadReservations,
            Self::ModeSense | Self::ReportSupportedOpcodes => Access::ReadSettings,
            Self::ModeSelect | Self::SendDiagnostic => Access::ChangeSettings,
            Self::Read | Self::Verify | Self::PreFetch | Self::ReadDefectData | Self::GetLbaStatus => Access::Read,
            // Each unit that a copy names is checked as well.
            Self::ExtendedCopy | Self::CopyStatus | Self::CopyParameters => Access::Read,
            Self::SynchronizeCache | Self::StartStopUnit => Access::Flush,
            Self::Write
            | Self::WriteAndVerify
            | Self::CompareAndWrite
            | Self::OrWrite
            | Self::WriteSame
            | Self::FormatUnit
            | Self::Unmap => Access::Write,
        }
    }
}

/// One opcode, or one service action of an opcode.
struct Supported {
    kind: Kind,
    opcode: u8,
    service_action: Option<u16>,
    /// Its CDB usage data: the opcode, any service action, and the bits of the CDB that we look at.
    usage: &'static [u8],
}

const fn supported(kind: Kind, usage: &'static [u8]) -> Supported {
    let &[opcode, service_action, ..] = usage else { panic!("a CDB has six bytes or more") };
    let service_action = if has_service_actions(opcode) { Some(service_action as u16) } else { None };
    Supported { kind, opcode, service_action, usage }
}

/// A byte whose bits all count.
const F: u8 = 0xff;

const COMMANDS: &[Supported] = &[
    supported(Kind::TestUnitReady, &[TEST_UNIT_READY, 0, 0, 0, 0, 0]),
    supported(Kind::RequestSense, &[REQUEST_SENSE, 0x01, 0, 0, F, 0]),
    supported(Kind::FormatUnit, &[FORMAT_UNIT, 0x30, 0, 0, 0, 0]),
    supported(Kind::Read, &[READ_6, 0x1f, F, F, F, 0]),
    supported(Kind::Write, &[WRITE_6, 0x1f, F, F, F, 0]),
    supported(Kind::Inquiry, &[INQUIRY, 0x01, F, F, F, 0]),
    supported(Kind::ModeSelect, &[MODE_SELECT_6, 0x10, 0, 0, F, 0]),
    supported(Kind::Reserve, &[RESERVE_6, 0, 0, 0, 0, 0]),
    supported(Kind::Release, &[RELEASE_6, 0, 0, 0, 0, 0]),
    supported(Kind::ModeSense, &[MODE_SENSE_6, 0x08, F, F, F, 0]),
    supported(Kind::StartStopUnit, &[START_STOP_UNIT, 0x01, 0, 0, 0x05, 0]),
    supported(Kind::SendDiagnostic, &[SEND_DIAGNOSTIC, 0x04, 0, 0, 0, 0]),
    supported(Kind::ReadCapacity, &[READ_CAPACITY_10, 0, 0, 0, 0, 0, 0, 0, 0, 0]),
    supported(Kind::Read, &[READ_10, 0x18, F, F, F, F, 0, F, F, 0]),
    supported(Kind::Write, &[WRITE_10, 0x18, F, F, F, F, 0, F, F, 0]),
    supported(Kind::WriteAndVerify, &[WRITE_AND_VERIFY_10, 0x12, F, F, F, F, 0, F, F, 0]),
    supported(Kind::Verify, &[VERIFY_10, 0x12, F, F, F, F, 0, F, F, 0]),
    supported(Kind::PreFetch, &[PRE_FETCH_10, 0x02, F, F, F, F, 0, F, F, 0]),
    supported(Kind::SynchronizeCache, &[SYNCHRONIZE_CACHE_10, 0, F, F, F, F, 0, F, F, 0]),
    supported(Kind::ReadDefectData, &[READ_DEFECT_DATA_10, 0, 0x1f, 0, 0, 0, 0, F, F, 0]),
    supported(Kind::WriteSame, &[WRITE_SAME_10, 0x08, F, F, F, F, 0, F, F, 0]),
    supported(Kind::Unmap, &[UNMAP, 0, 0, 0, 0, 0, 0, F, F, 0]),
    supported(Kind::ModeSelect, &[MODE_SELECT_10, 0x10, 0, 0, 0, 0, 0, F, F, 0]),
    supported(Kind::Reserve, &[RESERVE_10, 0, 0, 0, 0, 0, 0, 0, 0, 0]),
    supported(Kind::Release, &[RELEASE_10, 0, 0, 0, 0, 0, 0, 0, 0, 0]),
    supported(Kind::ModeSense, &[MODE_SENSE_10, 0x18, F, F, 0, 0, 0, F, F, 0]),
    supported(Kind::PersistentReserveIn, &[PERSISTENT_RESERVE_IN, READ_KEYS, 0, 0, 0, 0, 0, F, F, 0]),
    supported(Kind::PersistentReserveIn, &[PERSISTENT_RESERVE_IN, READ_RESERVATION, 0, 0, 0, 0, 0, F, F, 0]),
    supported(Kind::PersistentReserveIn, &[PERSISTENT_RESERVE_IN, REPORT_CAPABILITIES, 0, 0, 0, 0, 0, F, F, 0]),
    supported(Kind::PersistentReserveIn, &[PERSISTENT_RESERVE_IN, READ_FULL_STATUS, 0, 0, 0, 0, 0, F, F, 0]),
    supported(Kind::PersistentReserveOut, &[PERSISTENT_RESERVE_OUT, REGISTER, 0, 0, 0, F, F, F, F, 0]),
    supported(Kind::PersistentReserveOut, &[PERSISTENT_RESERVE_OUT, RESERVE, F, 0, 0, F, F, F, F, 0]),
    supported(Kind::PersistentReserveOut, &[PERSISTENT_RESERVE_OUT, RELEASE, F, 0, 0, F, F, F, F, 0]),
    supported(Kind::PersistentReserveOut, &[PERSISTENT_RESERVE_OUT, CLEAR, 0, 0, 0, F, F, F, F, 0]),
    supported(Kind::PersistentReserveOut, &[PERSISTENT_RESERVE_OUT, PREEMPT, F, 0, 0, F, F, F, F, 0]),
    supported(Kind::PersistentReserveOut, &[PERSISTENT_RESERVE_OUT, PREEMPT_AND_ABORT, F, 0, 0, F, F, F, F, 0]),
    supported(Kind::PersistentReserveOut, &[PERSISTENT_RESERVE_OUT, REGISTER_AND_IGNORE, 0, 0, 0, F, F, F, F, 0]),
    supported(Kind::PersistentReserveOut, &[PERSISTENT_RESERVE_OUT, REGISTER_AND_MOVE, 0, 0, 0, F, F, F, F, 0]),
    supported(Kind::PersistentReserveOut, &[PERSISTENT_RESERVE_OUT, REPLACE_LOST_RESERVATION, F, 0, 0, F, F, F, F, 0]),
    supported(Kind::ExtendedCopy, &[THIRD_PARTY_COPY_OUT, EXTENDED_COPY, 0, 0, 0, 0, 0, 0, 0, 0, F, F, F, F, 0, 0]),
    supported(Kind::CopyStatus, &[THIRD_PARTY_COPY_IN, COPY_STATUS, F, 0, 0, 0, 0, 0, 0, 0, F, F, F, F, 0, 0]),
    supported(
        Kind::CopyParameters,
        &[THIRD_PARTY_COPY_IN, COPY_OPERATING_PARAMETERS, 0, 0, 0, 0, 0, 0, 0, 0, F, F, F, F, 0, 0],
    ),
    supported(Kind::Read, &[READ_16, 0x18, F, F, F, F, F, F, F, F, F, F, F, F, 0, 0]),
    supported(Kind::CompareAndWrite, &[COMPARE_AND_WRITE, 0x18, F, F, F, F, F, F, F, F, 0, 0, 0, F, 0, 0]),
    supported(Kind::Write, &[WRITE_16, 0x18, F, F, F, F, F, F, F, F, F, F, F, F, 0, 0]),
    supported(Kind::OrWrite, &[ORWRITE_16, 0x18, F, F, F, F, F, F, F, F, F, F, F, F, 0, 0]),
    supported(Kind::WriteAndVerify, &[WRITE_AND_VERIFY_16, 0x12, F, F, F, F, F, F, F, F, F, F, F, F, 0, 0]),
    supported(Kind::Verify, &[VERIFY_16, 0x12, F, F, F, F, F, F, F, F, F, F, F, F, 0, 0]),
    supported(Kind::PreFetch, &[PRE_FETCH_16, 0x02, F, F, F, F, F, F, F, F, F, F, F, F, 0, 0]),
    supported(Kind::SynchronizeCache, &[SYNCHRONIZE_CACHE_16, 0, F, F, F, F, F, F, F, F, F, F, F, F, 0, 0]),
    supported(Kind::WriteSame, &[WRITE_SAME_16, 0x09, F, F, F, F, F, F, F, F, F, F, F, F, 0, 0]),
    supported(Kind::ReadCapacity, &[SERVICE_ACTION_IN_16, READ_CAPACITY_16, 0, 0, 0, 0, 0, 0, 0, 0, F, F, F, F, 0, 0]),
    supported(Kind::GetLbaStatus, &[SERVICE_ACTION_IN_16, GET_LBA_STATUS, F, F, F, F, F, F, F, F, F, F, F, F, 0, 0]),
    supported(Kind::ReportLuns, &[REPORT_LUNS, 0, F, 0, 0, 0, F, F, F, F, 0, 0]),
    supported(Kind::ReportTargetPortGroups, &[MAINTENANCE_IN, REPORT_TARGET_PORT_GROUPS, 0, 0, 0, 0, F, F, F, F, 0, 0]),
    supported(
        Kind::ReportSupportedOpcodes,
        &[MAINTENANCE_IN, REPORT_SUPPORTED_OPCODES, 0x87, F, F, F, F, F, F, F, 0, 0],
    ),
    supported(Kind::Read, &[READ_12, 0x18, F, F, F, F, F, F, F, F, 0, 0]),
    supported(Kind::Write, &[WRITE_12, 0x18, F, F, F, F, F, F, F, F, 0, 0]),
    supported(Kind::WriteAndVerify, &[WRITE_AND_VERIFY_12, 0x12, F, F, F, F, F, F, F, F, 0, 0]),
    supported(Kind::Verify, &[VERIFY_12, 0x12, F, F, F, F, F, F, F, F, 0, 0]),
    supported(Kind::ReadDefectData, &[READ_DEFECT_DATA_12, 0x1f, 0, 0, 0, 0, F, F, F, F, 0, 0]),
];

const fn has_service_actions(opcode: u8) -> bool {
    matches!(
        opcode,
        PERSISTENT_RESERVE_IN
            | PERSISTENT_RESERVE_OUT
            | THIRD_PARTY_COPY_OUT
            | THIRD_PARTY_COPY_IN
            | SERVICE_ACTION_IN_16
            | MAINTENANCE_IN
    )
}

/// The commands that their opcode alone names.
const BY_OPCODE: [Option<Kind>; 256] = {
    let mut table = [None; 256];
    let mut index = 0;
    while index < COMMANDS.len() {
        let command = &COMMANDS[index];
        if command.service_action.is_none() {
            table[command.opcode as usize] = Some(command.kind);
        }
        index += 1;
    }
    table
};

fn find(opcode: u8, service_action: Option<u16>) -> Option<&'static Supported> {
    COMMANDS.iter().find(|command| command.opcode == opcode && command.service_action == service_action)
}

#[inline]
pub(crate) fn kind(cdb: &Cdb) -> Result<Kind, Sense> {
    BY_OPCODE[usize::from(cdb.opcode())].map_or_else(|| kind_by_service_action(cdb), Ok)
}

#[inline(never)]
fn kind_by_service_action(cdb: &Cdb) -> Result<Kind, Sense> {
    if !has_service_actions(cdb.opcode()) {
        return Err(Sense::INVALID_OPCODE);
    }
    match find(cdb.opcode(), Some(cdb.service_action().into())) {
        Some(command) => Ok(command.kind),
        None => Err(Sense::invalid_field(offset_of!(Common, service_action))),
    }
}

impl Supported {
    fn is_served_by(&self, info: &VolumeInfo) -> bool {
        self.kind != Kind::Unmap || info.can_discard
    }
}

/// REPORT SUPPORTED OPERATION CODES (SPC-4, 6.35).
pub(crate) fn report(cdb: &Cdb, info: &VolumeInfo, reply: &mut Reply) -> Result<(), Sense> {
    type Request = ReportSupportedOpcodes;
    let request = cdb.view::<Request>();
    let with_timeouts = request.options & Request::RCTD != 0;
    let opcode = request.requested_opcode;
    let command = match (request.options & Request::REPORTING_OPTIONS, has_service_actions(opcode)) {
        (Request::ALL_COMMANDS, _) => {
            report_all(info, with_timeouts, reply);
            return Ok(());
        }
        (Request::BY_OPCODE | Request::BY_EITHER, false) => find(opcode, None),
        (Request::BY_SERVICE_ACTION | Request::BY_EITHER, true) => {
            find(opcode, Some(request.requested_service_action.get()))
        }
        (Request::BY_SERVICE_ACTION, false) if find(opcode, None).is_none() => None,
        _ => return Err(Sense::invalid_field(offset_of!(Request, options))),
    };
    let Some(command) = command.filter(|command| command.is_served_by(info)) else {
        reply.put(&OneCommandHeader { support: OneCommandHeader::NOT_SUPPORTED, ..OneCommandHeader::new_zeroed() });
        return Ok(());
    };
    let support = OneCommandHeader::SUPPORTED | if with_timeouts { OneCommandHeader::CTDP } else { 0 };
    reply.put(&OneCommandHeader { reserved: 0, support, cdb_size: length(command.usage.len()) });
    reply.put(command.usage);
    if with_timeouts {
        reply.put(&unstated_timeouts());
    }
    Ok(())
}

fn report_all(info: &VolumeInfo, with_timeouts: bool, reply: &mut Reply) {
    let header = reply.reserve();
    for command in COMMANDS.iter().filter(|command| command.is_served_by(info)) {
        let mut descriptor = CommandDescriptor {
            opcode: command.opcode,
            flags: if with_timeouts { CommandDescriptor::CTDP } else { 0 },
            cdb_length: length(command.usage.len()),
            ..CommandDescriptor::new_zeroed()
        };
        if let Some(service_action) = command.service_action {
            descriptor.service_action.set(service_action);
            descriptor.flags |= CommandDescriptor::SERVACTV;
        }
        reply.put(&descriptor);
        if with_timeouts {
            reply.put(&unstated_timeouts());
        }
    }
    reply.fill_in(header, |len| ListHeader { data_length: narrow(len).into() });
}

fn unstated_timeouts() -> CommandTimeouts {
    CommandTimeouts { descriptor_length: length(CommandTimeouts::COUNTED_BYTES), ..CommandTimeouts::new_zeroed() }
}
