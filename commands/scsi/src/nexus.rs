//! One host's view of a target: its logical units, their unit attentions, and the decoding of its commands.

use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use tiderace_bdev::{Op, Storage, VolumeInfo};
use tiderace_reactor::{narrow, wide};

use crate::opcodes::{self, Kind};
use crate::reply::Reply;
use crate::{Cdb, Sense, block, inquiry, mode, provisioning, reports};

/// Holds any reply but a long list of LUNs.
const REPLY_BYTES: u32 = 4096;

/// A logical unit number as it travels (SAM-5, 4.7).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Lun(pub [u8; 8]);

impl Lun {
    const FLAT: u16 = 0x4000;

    pub fn from_number(number: u16) -> Self {
        let first_level = if number < 256 { number } else { Self::FLAT | number };
        Self((u64::from(first_level) << 48).to_be_bytes())
    }

    /// Takes both the peripheral and the flat form of any number, as hosts differ.
    #[inline]
    pub fn number(self) -> Option<u16> {
        let first_level = u16::from_be_bytes([self.0[0], self.0[1]]);
        (first_level < 0x8000 && self.0[2..] == [0; 6]).then_some(first_level & !Self::FLAT)
    }
}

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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unit {
    pub number: u16,
    pub volume: u16,
    pub read_only: bool,
}

/// News that a host gets in place of its next command's result, most important first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attention {
    PowerOn,
    Reset,
}

const ATTENTIONS: [Sense; 2] = [Sense::POWER_ON_OR_RESET, Sense::DEVICE_RESET];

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
    pub op: Result<Option<Op>, Sense>,
    pub direction: Direction,
    /// The bytes that the command would move if the host's buffer allowed.
    pub wanted: u32,
}

impl Work {
    pub fn without_data(op: Option<Op>) -> Self {
        Self { op: Ok(op), direction: Direction::In, wanted: 0 }
    }

    fn refused(sense: Sense) -> Self {
        Self { op: Err(sense), ..Self::without_data(None) }
    }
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
    pub fn unit(&self) -> Option<Unit> {
        self.unit
    }

    /// The volume and operation of a read or write that fills the host's buffer exactly.
    #[inline]
    pub fn plain_io(&self) -> Option<(u16, Op)> {
        match self.work.op {
            Ok(Some(op @ (Op::Read { .. } | Op::Write { .. }))) if self.work.wanted == self.host_buffer() => {
                Some((self.unit?.volume, op))
            }
            _ => None,
        }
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
    pub fn disk_volume(&self) -> Option<u16> {
        self.unit
            .filter(|_| !matches!(self.work.op, Err(_) | Ok(None | Some(Op::Reply { .. }))))
            .map(|unit| unit.volume)
    }

    /// For a fault that the transport has found.
    pub fn refuse(&mut self, sense: Sense) {
        self.work = Work::refused(sense);
    }
}

/// Clones are for further connections of the same nexus, on any core: each unit attention is reported by only one.
#[derive(Clone)]
pub struct Nexus {
    port: TargetPort,
    /// In order of number, each with a bit for every pending [`Attention`].
    units: Arc<[(Unit, AtomicU8)]>,
}

impl Nexus {
    /// `units` are those that the host may use, in order of number.
    pub fn new(port: TargetPort, units: impl IntoIterator<Item = Unit>) -> Self {
        Self {
            port,
            units: units.into_iter().map(|unit| (unit, AtomicU8::new(1 << Attention::PowerOn as u8))).collect(),
        }
    }

    #[inline]
    fn position(&self, number: u16) -> Option<usize> {
        match self.units.get(usize::from(number)) {
            Some((unit, _)) if unit.number == number => Some(number.into()),
            _ => self.units.binary_search_by_key(&number, |(unit, _)| unit.number).ok(),
        }
    }

    pub fn unit(&self, lun: Lun) -> Option<Unit> {
        Some(self.units[self.position(lun.number()?)?].0)
    }

    pub fn units(&self) -> impl Iterator<Item = Unit> {
        self.units.iter().map(|(unit, _)| *unit)
    }

    pub fn has_several_units(&self) -> bool {
        self.units.len() > 1
    }

    pub fn raise(&mut self, attention: Attention, on_volume: impl Fn(u16) -> bool) {
        for (_, pending) in self.units.iter().filter(|(unit, _)| on_volume(unit.volume)) {
            // Power-on says all that a reset would.
            if attention != Attention::Reset || pending.load(Relaxed) & 1 << Attention::PowerOn as u8 == 0 {
                pending.fetch_or(1 << attention as u8, Relaxed);
            }
        }
    }

    #[inline]
    fn take_attention(&mut self, position: usize) -> Option<Sense> {
        let without_first = |pending: u8| Some(pending & pending.checked_sub(1)?);
        let pending = self.units[position].1.fetch_update(Relaxed, Relaxed, without_first).ok()?;
        ATTENTIONS.get(wide(pending.trailing_zeros())).copied()
    }

    /// Checks a command as it arrives. This uses up a pending unit attention.
    #[inline]
    pub fn decode(&mut self, lun: Lun, cdb: Cdb, buffers: Buffers, storage: &Storage) -> Command {
        let position = lun.number().and_then(|number| self.position(number));
        let mut work = self.work(position, &cdb, buffers, storage).unwrap_or_else(Work::refused);
        // A write that came with a read buffer must not pass for one with no data.
        if buffers.data_in > 0 && (buffers.data_out > 0 || (work.direction == Direction::Out && work.wanted > 0)) {
            work = Work::refused(Sense::INVALID_FIELD_IN_COMMAND_UNIT);
        }
        Command { cdb, unit: position.map(|position| self.units[position].0), buffers, work }
    }

    #[inline]
    fn work(&mut self, position: Option<usize>, cdb: &Cdb, buffers: Buffers, storage: &Storage) -> Result<Work, Sense> {
        const AUTO_CONTINGENT_ALLEGIANCE_OR_LINK: u8 = 0x05;
        let kind = opcodes::kind(cdb);
        let reply = |allocation: u32, room| Work {
            op: Ok(Some(Op::Reply { room })),
            direction: Direction::In,
            wanted: allocation,
        };
        // These three are how a host finds out what is there, so they work on any LUN in any state.
        match kind {
            Ok(Kind::Inquiry) => return Ok(reply(cdb.u16(3).into(), REPLY_BYTES)),
            Ok(Kind::RequestSense) => return Ok(reply(cdb.0[4].into(), REPLY_BYTES)),
            Ok(Kind::ReportLuns) => return Ok(reply(cdb.u32(6), 8 + 8 * narrow(self.units.len()))),
            _ => {}
        }
        let position = position.ok_or(Sense::LUN_NOT_SUPPORTED)?;
        if let Some(attention) = self.take_attention(position) {
            return Err(attention);
        }
        let (kind, unit) = (kind?, self.units[position].0);
        let info = &storage.volume(unit.volume).info;
        cdb.forbid(cdb.len() - 1, AUTO_CONTINGENT_ALLEGIANCE_OR_LINK)?;
        match kind {
            Kind::ModeSense => {
                return Ok(reply(if cdb.len() == 6 { cdb.0[4].into() } else { cdb.u16(7).into() }, REPLY_BYTES));
            }
            Kind::ReportOpcodes => return Ok(reply(cdb.u32(6), REPLY_BYTES)),
            _ if !info.online => return Err(Sense::OFFLINE),
            Kind::Write | Kind::WriteAndVerify | Kind::WriteSame | Kind::Unmap if unit.read_only || info.read_only => {
                return Err(Sense::WRITE_PROTECTED);
            }
            _ => {}
        }
        match kind {
            Kind::Read => block::read(cdb, info, buffers.data_in),
            Kind::Write => block::write(cdb, info, buffers.data_out),
            Kind::WriteAndVerify => block::write_and_verify(cdb, info, buffers.data_out),
            Kind::Verify => block::verify(cdb, info, buffers.data_out),
            Kind::SynchronizeCache => block::synchronize_cache(cdb, info),
            Kind::StartStopUnit => block::start_stop_unit(cdb),
            Kind::WriteSame => provisioning::write_same(cdb, info, buffers.data_out),
            Kind::Unmap => provisioning::unmap(cdb, info, buffers.data_out),
            Kind::ReadCapacity => Ok(reply(if cdb.len() == 10 { 8 } else { cdb.u32(10) }, REPLY_BYTES)),
            _ => Ok(Work::without_data(None)),
        }
    }

    /// Writes the whole reply of a command whose operation is [`Op::Reply`], and gives its length.
    pub(crate) fn reply(
        &mut self,
        command: &Command,
        info: Option<&VolumeInfo>,
        buffer: &mut [u8],
    ) -> Result<u32, Sense> {
        let (cdb, reply) = (&command.cdb, &mut Reply::new(buffer));
        match (opcodes::kind(cdb)?, command.unit.zip(info)) {
            (Kind::Inquiry, _) => inquiry::inquiry(cdb, info, &self.port, reply)?,
            (Kind::ReportLuns, _) => reports::luns(cdb, self.units.iter().map(|(unit, _)| unit.number), reply)?,
            (Kind::RequestSense, found) => {
                let sense = found.map_or(Sense::LUN_NOT_SUPPORTED, |(unit, info)| {
                    let attention = self.position(unit.number).and_then(|position| self.take_attention(position));
                    attention.unwrap_or(if info.online { Sense::NONE } else { Sense::OFFLINE })
                });
                if cdb.flag(1, 0x01) {
                    reply.put(&sense.descriptor_format())
                } else {
                    reply.put(&sense.fixed_format())
                };
            }
            (Kind::ModeSense, Some((unit, info))) => mode::sense(cdb, info, unit.read_only || info.read_only, reply)?,
            (Kind::ReadCapacity, Some((_, info))) => reports::capacity(cdb, info, reply),
            (Kind::ReportOpcodes, Some((_, info))) => opcodes::report(cdb, info, reply)?,
            _ => return Err(Sense::INVALID_OPCODE),
        }
        Ok(narrow(reply.len()))
    }
}

/// The operation of a command whose [`Op::Parameters`] have arrived in `buffer`.
pub(crate) fn with_parameters(cdb: &Cdb, info: &VolumeInfo, buffer: &mut [u8]) -> Result<Op, Sense> {
    match opcodes::kind(cdb)? {
        Kind::Unmap => provisioning::unmap_list(cdb, info, buffer),
        Kind::WriteSame => provisioning::write_same_block(cdb, info, buffer),
        _ => Err(Sense::INVALID_OPCODE),
    }
}
