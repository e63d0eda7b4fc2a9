//! One host's view of a target: its logical units, their unit attentions, and the decoding of its commands.

use std::sync::Arc;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;

use tiderace_bdev::{Access, Caller, Change, ControlOp, ModeSettings, Notice, Op, PolicyEvent, Storage, VolumeInfo};
use tiderace_reactor::{CHUNK_BYTES, narrow, wide};

use crate::command::{Direction, Work};
use crate::hold::{self, HOLD_BITS, Scan};
use crate::opcodes::{self, Kind};
use crate::reply::Reply;
use crate::{
    Buffers, Cdb, Command, Lun, Sense, Status, Unit, block, copy, inquiry, maintenance, mode, provisioning, reports,
    reservations,
};

/// Holds any reply but a long list of LUNs.
const REPLY_BYTES: u32 = 4096;

/// The port that a host reaches the target through.
#[derive(Clone, Debug, Default)]
pub struct TargetPort {
    /// SPC's protocol identifier.
    pub protocol: u8,
    pub version_descriptor: u16,
    pub relative_id: u16,
    /// Each under 252 bytes.
    pub port_name: String,
    pub device_name: String,
}

/// An event that a host gets in place of its next command's result, most important first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum UnitAttention {
    PowerOn,
    Reset,
    RegistrationPreempted,
    ReservationPreempted,
    ReservationReleased,
    SettingsChanged,
    Resized,
    PathsChanged,
    LunsChanged,
}

const ATTENTIONS: [Sense; 9] = [
    Sense::POWER_ON_OR_RESET,
    Sense::DEVICE_RESET,
    Sense::REGISTRATIONS_PREEMPTED,
    Sense::RESERVATIONS_PREEMPTED,
    Sense::RESERVATIONS_RELEASED,
    Sense::MODE_PARAMETERS_CHANGED,
    Sense::CAPACITY_CHANGED,
    Sense::PATHS_CHANGED,
    Sense::LUNS_CHANGED,
];

/// Clones are for further connections of the same nexus, on any core: each unit attention is reported by only one.
#[derive(Clone)]
pub struct Nexus {
    port: TargetPort,
    caller: Arc<Caller>,
    copies: Arc<copy::Results>,
    /// In order of number, each with a bit for every pending [`UnitAttention`], and its [`HOLD_BITS`].
    pub(crate) units: Arc<[(Unit, AtomicU16)]>,
    pub(crate) scan: Arc<Scan>,
    /// For [`Self::take_rediscovery`].
    pub(crate) has_rediscovered: bool,
}

impl Default for Nexus {
    /// One that reaches nothing.
    fn default() -> Self {
        Self::new(TargetPort::default(), Caller::default(), [])
    }
}

impl Nexus {
    /// `units` are those that the host may use, in order of number.
    pub fn new(port: TargetPort, caller: Caller, units: impl IntoIterator<Item = Unit>) -> Self {
        Self {
            port,
            caller: caller.into(),
            copies: Arc::default(),
            units: units.into_iter().map(|unit| (unit, AtomicU16::new(1 << UnitAttention::PowerOn as u8))).collect(),
            scan: Arc::default(),
            has_rediscovered: false,
        }
    }

    /// The same nexus with other units, or other ports of its target. `None` if they are the same.
    pub fn successor(&self, units: &[Unit], ports: &[u16]) -> Option<Self> {
        if self.units().eq(units.iter().copied()) && self.caller.ports == ports {
            return None;
        }
        let place = |unit: Unit| (unit.number, unit.volume);
        let is_other_list = !self.units().map(place).eq(units.iter().copied().map(place));
        let with_news = |&unit: &Unit| {
            let before = self.same_unit(unit).map(|position| &self.units[position]);
            let hold = before.map_or(0, |(_, state)| state.load(Relaxed) & HOLD_BITS);
            let event = [
                (UnitAttention::PowerOn, before.is_none()),
                (UnitAttention::SettingsChanged, before.is_some_and(|(before, _)| *before != unit)),
                (UnitAttention::PathsChanged, self.caller.ports != ports),
                (UnitAttention::LunsChanged, is_other_list),
            ];
            let event: u16 = event.into_iter().map(|(attention, is_due)| u16::from(is_due) << attention as u8).sum();
            (unit, AtomicU16::new(event | hold))
        };
        let caller = Caller { ports: ports.into(), ..Caller::clone(&self.caller) }.into();
        Some(Self { caller, units: units.iter().map(with_news).collect(), ..self.clone() })
    }

    /// Becomes its successor, and keeps what the host has yet to hear. Gives the test for commands that must end.
    pub(crate) fn update_lun_map(&mut self, successor: Self) -> impl Fn(&Command) -> bool + use<> {
        let mut lost_any = false;
        let mut has_rediscovered = self.has_rediscovered;
        for (unit, pending) in self.units.iter() {
            let same = successor.same_unit(*unit).map(|position| &successor.units[position]);
            if let Some((_, its)) = same {
                // The hold stays, for the connections that have yet to change over.
                its.fetch_or(pending.fetch_and(HOLD_BITS, Relaxed) & !HOLD_BITS, Relaxed);
                has_rediscovered |= hold::carry_over(pending, its);
            }
            lost_any |= same.is_none_or(|(now, _)| now.read_only && !unit.read_only);
        }
        let units = successor.units.clone();
        *self = Self { has_rediscovered, ..successor };
        move |command| {
            let writes = command.changes_blocks();
            let may_go_on = |its: Unit| {
                units.iter().any(|(unit, _)| {
                    (unit.number, unit.volume) == (its.number, its.volume) && !(writes && unit.read_only)
                })
            };
            lost_any && (command.may_reach(|_| false) || command.unit.is_some_and(|unit| !may_go_on(unit)))
        }
    }

    /// Whether it has this volume under this number.
    pub fn has(&self, unit: Unit) -> bool {
        self.same_unit(unit).is_some()
    }

    fn same_unit(&self, unit: Unit) -> Option<usize> {
        self.position(unit.number).filter(|&position| self.units[position].0.volume == unit.volume)
    }

    /// A host hears of a new list of LUNs once, whichever unit tells it.
    fn list_is_known(&self) {
        self.units
            .iter()
            .for_each(|(_, pending)| _ = pending.fetch_and(!(1 << UnitAttention::LunsChanged as u8), Relaxed));
    }

    #[inline]
    fn position(&self, number: u16) -> Option<usize> {
        match self.units.get(usize::from(number)) {
            Some((unit, _)) if unit.number == number => Some(number.into()),
            _ => self.units.binary_search_by_key(&number, |(unit, _)| unit.number).ok(),
        }
    }

    /// One that is held counts as absent, so that its host cannot reset it.
    pub fn unit(&self, lun: Lun) -> Option<Unit> {
        let (unit, state) = &self.units[self.position(lun.number()?)?];
        (!hold::is_held(state)).then_some(*unit)
    }

    pub fn units(&self) -> impl Iterator<Item = Unit> {
        self.units.iter().map(|(unit, _)| *unit)
    }

    pub(crate) fn caller(&self) -> &Caller {
        &self.caller
    }

    pub(crate) fn copies(&self) -> &Arc<copy::Results> {
        &self.copies
    }

    /// Raises what a change of the volume's policy means for this host. Says whether its commands are to be aborted.
    pub(crate) fn notify_event(&mut self, volume: u16, event: &PolicyEvent) -> bool {
        let attention = match event.notice_for(&self.caller.registrant) {
            Some(Notice::RegistrationPreempted) => UnitAttention::RegistrationPreempted,
            Some(Notice::ReservationPreempted) => UnitAttention::ReservationPreempted,
            Some(Notice::ReservationReleased) => UnitAttention::ReservationReleased,
            Some(Notice::SettingsChanged) => UnitAttention::SettingsChanged,
            Some(Notice::Resized) => UnitAttention::Resized,
            Some(Notice::PathsChanged) => UnitAttention::PathsChanged,
            None => return false,
        };
        self.raise(attention, |other| other == volume);
        event.aborts_commands_of(&self.caller.registrant)
    }

    pub(crate) fn has_several_units(&self) -> bool {
        self.units.len() > 1
    }

    pub(crate) fn raise(&mut self, attention: UnitAttention, on_volume: impl Fn(u16) -> bool) {
        for (_, pending) in self.units.iter().filter(|(unit, _)| on_volume(unit.volume)) {
            // Power-on says all that a reset would.
            if attention != UnitAttention::Reset || pending.load(Relaxed) & 1 << UnitAttention::PowerOn as u8 == 0 {
                pending.fetch_or(1 << attention as u8, Relaxed);
            }
        }
    }

    #[inline]
    fn take_attention(&mut self, position: usize) -> Option<Sense> {
        let without_first = |state: u16| (state & !HOLD_BITS != 0).then(|| state & (state - 1));
        let pending = self.units[position].1.fetch_update(Relaxed, Relaxed, without_first).ok()? & !HOLD_BITS;
        if pending == 1 << UnitAttention::LunsChanged as u8 {
            self.list_is_known();
        }
        ATTENTIONS.get(wide(pending.trailing_zeros())).copied()
    }

    /// The volume and operation of a read or write of memory that fills the host's buffer exactly, and that
    /// [`Self::decode`] would find nothing to say about.
    #[inline]
    pub fn plain_io(&self, lun: Lun, cdb: &Cdb, buffers: Buffers, storage: &Storage) -> Option<(u16, Op)> {
        let (unit, attentions) = &self.units[self.position(lun.number()?)?];
        let info = &storage.volume(unit.volume).info;
        if info.has_write_cache() || !info.online || attentions.load(Relaxed) != 0 || cdb.check_control().is_err() {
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
        storage.admits(unit.volume, &self.caller, || access).ok().map(|()| (unit.volume, op))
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
        Command { cdb, unit: position.map(|position| self.units[position].0), buffers, work }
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
        let has_news = position.is_none_or(|position| self.units[position].1.load(Relaxed) != 0);
        let needs_check = has_news || kind == Ok(Kind::ReportLuns);
        let hold = if needs_check { self.check_hold(position, kind.ok(), cdb, storage.now()) } else { Ok(()) };
        // These three are how a host finds out what is there, so they work on any LUN in any state.
        match kind {
            Ok(Kind::Inquiry) => return Ok(Work::reply(cdb.u16(3).into(), REPLY_BYTES)),
            Ok(Kind::RequestSense) => return Ok(Work::reply(cdb.0[4].into(), REPLY_BYTES)),
            Ok(Kind::ReportLuns) => return Ok(Work::reply(cdb.u32(6), 8 + 8 * narrow(self.units.len()))),
            _ => {}
        }
        let position = position.ok_or(Sense::LUN_NOT_SUPPORTED)?;
        if has_news && let Some(attention) = self.take_attention(position) {
            return Err(attention.into());
        }
        hold?;
        let (kind, unit) = (kind?, self.units[position].0);
        let info = &storage.volume(unit.volume).info;
        cdb.check_control()?;
        if kind == Kind::ReportPortGroups {
            return Ok(Work::reply(cdb.u32(6), 8 + 12 * narrow(self.caller.ports.len())));
        }
        storage.admits(unit.volume, &self.caller, || kind.access(cdb))?;
        Ok(match kind {
            Kind::Read if info.online => block::read(cdb, info, buffers.data_in)?,
            Kind::Write if info.online && !unit.read_only && !info.read_only => {
                block::write(cdb, info, buffers.data_out)?
            }
            _ => other_work(kind, cdb, unit, buffers, storage)?,
        })
    }

    /// Goes on with a command that has got its buffer, and any parameters in it.
    pub(crate) fn proceed(&mut self, command: &Command, storage: &Storage, buffer: &mut [u8]) -> Result<Next, Status> {
        let (cdb, kind) = (&command.cdb, opcodes::kind(&command.cdb)?);
        let Some(unit) = command.unit else { return Ok(Next::Reply(self.reply(kind, command, storage, buffer)?)) };
        let (info, policy) = (&storage.volume(unit.volume).info, storage.policy(unit.volume));
        let change = |change| Next::ControlRequest(ControlOp::Change(self.caller.clone(), change));
        Ok(match kind {
            Kind::Unmap => Next::Run(provisioning::unmap_list(cdb, info, buffer)?, None),
            Kind::WriteSame => Next::Run(provisioning::write_same_block(cdb, info, buffer)?, None),
            Kind::FormatUnit => Next::Run(maintenance::format_with_header(cdb, info, buffer)?, None),
            Kind::CompareAndWrite => Next::Run(block::swap(cdb, info)?, None),
            Kind::ExtendedCopy => copy::plan(cdb, self, storage, buffer).map(|(op, record)| Next::Run(op, record))?,
            Kind::GetBlockStatus => Next::ControlRequest(ControlOp::Extent(provisioning::status_offset(cdb, info)?)),
            Kind::ReserveUnit => change(Change::ReserveUnit),
            Kind::ReleaseUnit => change(Change::ReleaseUnit),
            Kind::ReserveOut => {
                change(Change::Reservations(reservations::request(cdb, &self.caller.registrant, buffer)?))
            }
            Kind::ModeSelect => match mode::selected(cdb, info, policy, buffer)? {
                asked if asked == ModeSettings::default() => Next::Reply(0),
                asked => {
                    may_bind_others(unit, info)?;
                    change(Change::ModeSettings(asked))
                }
            },
            _ => Next::Reply(self.reply(kind, command, storage, buffer)?),
        })
    }

    /// Writes the reply, as far as it fits, and gives its length.
    fn reply(&mut self, kind: Kind, command: &Command, storage: &Storage, buffer: &mut [u8]) -> Result<u32, Sense> {
        let (cdb, reply) = (&command.cdb, &mut Reply::new(buffer));
        let found = command.unit.map(|unit| (unit, &storage.volume(unit.volume).info, storage.policy(unit.volume)));
        match (kind, found) {
            (Kind::Inquiry, _) => {
                let unit = found.map(|(_, info, policy)| inquiry::Facts {
                    info,
                    labels: &policy.labels,
                    port: &self.port,
                    path: policy.path(self.caller.port),
                });
                inquiry::inquiry(cdb, unit, &self.port, reply)?
            }
            (Kind::ReportLuns, _) => {
                self.list_is_known();
                reports::luns(cdb, self.units.iter().map(|(unit, _)| unit.number), reply)?
            }
            (Kind::RequestSense, _) => {
                let sense = found.map_or(Sense::LUN_NOT_SUPPORTED, |(unit, ..)| {
                    let attention = self.position(unit.number).and_then(|position| self.take_attention(position));
                    let path = storage.admits(unit.volume, &self.caller, || Access::Probe).err().map(Status::from);
                    let path = if let Some(Status::CheckCondition(sense)) = path { Some(sense) } else { None };
                    attention.or(path).unwrap_or_else(|| readiness(unit, storage))
                });
                if cdb.flag(1, 0x01) {
                    reply.put(&sense.descriptor_format())
                } else {
                    reply.put(&sense.fixed_format())
                };
            }
            (Kind::ModeSense, Some((unit, info, policy))) => {
                mode::sense(cdb, info, unit.read_only || info.read_only, policy, reply)?
            }
            (Kind::ReadCapacity, Some((_, info, policy))) => reports::capacity(cdb, info, policy, reply),
            (Kind::ReadDefects, _) => reports::defects(cdb, reply),
            (Kind::ReportOpcodes, Some((_, info, _))) => opcodes::report(cdb, info, reply)?,
            (Kind::ReportPortGroups, Some((.., policy))) => {
                reports::port_groups(cdb, &self.caller.ports, policy, reply)?
            }
            (Kind::ReserveIn, Some((.., policy))) => reservations::report(cdb, &policy.reservations, reply),
            (Kind::CopyStatus, _) => copy::status(cdb, &self.copies, reply)?,
            (Kind::CopyParameters, Some((_, info, _))) => copy::parameters(info.geometry.block_size, reply),
            _ => return Err(Sense::INVALID_OPCODE),
        }
        Ok(narrow(reply.len()))
    }
}

/// What a command does once it has its buffer.
pub(crate) enum Next {
    /// Sends this much of the buffer.
    Reply(u32),
    Run(Op, Option<copy::Record>),
    ControlRequest(ControlOp),
}

fn readiness(unit: Unit, storage: &Storage) -> Sense {
    match storage.volume(unit.volume).info.online {
        true => Sense::NONE,
        false if storage.is_awaited(unit.volume) => Sense::BECOMING_READY,
        false => Sense::OFFLINE,
    }
}

fn may_bind_others(unit: Unit, info: &VolumeInfo) -> Result<(), Sense> {
    info.may_be_bound_by(unit.read_only).then_some(()).ok_or(Sense::WRITE_PROTECTED)
}

/// All but a read or write that may go ahead.
#[inline(never)]
fn other_work(kind: Kind, cdb: &Cdb, unit: Unit, buffers: Buffers, storage: &Storage) -> Result<Work, Sense> {
    let (info, offered) = (&storage.volume(unit.volume).info, buffers.data_out);
    // Commands are checked against what the disk was when it was last seen, and their jobs then wait for it.
    let may_wait = storage.is_awaited(unit.volume) && info.geometry.blocks > 0;
    let reply = |allocation: u32| Ok(Work::reply(allocation, REPLY_BYTES));
    match kind {
        Kind::ModeSense => reply(mode::list_length(cdb)),
        Kind::ModeSelect => mode::select(cdb, offered),
        Kind::ReportOpcodes => reply(cdb.u32(6)),
        Kind::ReserveIn => Ok(Work::reply(cdb.u16(7).into(), cdb.u16(7).into())),
        Kind::ReserveOut => may_bind_others(unit, info).and_then(|()| reservations::out(cdb, offered)),
        Kind::ReserveUnit | Kind::ReleaseUnit => may_bind_others(unit, info).and_then(|()| reservations::of_unit(cdb)),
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
        Kind::GetBlockStatus => Ok(Work { op: Ok(Some(Op::Scratch)), direction: Direction::In, wanted: cdb.u32(10) }),
        Kind::ExtendedCopy => copy::extended_copy(cdb, offered),
        Kind::CopyStatus | Kind::CopyParameters => reply(cdb.u32(10)),
        Kind::ReadCapacity => reply(if cdb.len() == 10 { 8 } else { cdb.u32(10) }),
        Kind::ReadDefects => reply(if cdb.len() == 10 { cdb.u16(7).into() } else { cdb.u32(6) }),
        Kind::TestUnitReady => Ok(Work::without_data((!info.online).then_some(Op::Ready))),
        Kind::Inquiry | Kind::RequestSense | Kind::ReportLuns | Kind::ReportPortGroups => {
            unreachable!("`work` has dealt with these")
        }
    }
}
