//! Commands that read, write, verify and flush blocks (SBC-3).

use std::mem::offset_of;

use tiderace_bdev::{MAX_COMPARE_AND_WRITE_BYTES, Op, VolumeInfo};
use tiderace_reactor::CHUNK_BYTES;

use crate::cdb::Cdb;
use crate::command::{Direction, Work};
use crate::sense::Sense;
use crate::wire::cdb::block_flags::{BYTCHK_COMPARE, BYTCHK_ONE_BLOCK, FUA, PROTECT};
use crate::wire::cdb::{CompareAndWrite, StartStopUnit};

/// The longest read or write: twice the most that Linux's iSER initiator can be set to.
pub const MAX_TRANSFER_BYTES: u32 = 32 << 20;

/// The command's offset and length in bytes, for at most `limit` of them.
#[inline(always)]
pub(crate) fn range(cdb: &Cdb, info: &VolumeInfo, limit: u32) -> Result<(u64, u32), Sense> {
    cdb.forbid_block_flags(PROTECT)?;
    let blocks = cdb.blocks();
    let (offset, len) = info.geometry.range(blocks.lba, blocks.count.into()).ok_or(Sense::LBA_OUT_OF_RANGE)?;
    match u32::try_from(len) {
        Ok(len) if len <= limit => Ok((offset, len)),
        _ => Err(Sense::invalid_field(blocks.count_offset)),
    }
}

/// The range of a command that moves its blocks.
///
/// A host that has missed a change of the block size names other bytes than it means. Its buffer then fits the other size.
#[inline]
fn transfer(cdb: &Cdb, info: &VolumeInfo, host_bytes: u32) -> Result<(u64, u32), Sense> {
    let (offset, len) = range(cdb, info, MAX_TRANSFER_BYTES)?;
    let in_other_blocks = if info.geometry.block_size == 512 { len * 8 } else { len / 8 };
    if len > 0 && host_bytes == in_other_blocks { Err(Sense::INVALID_FIELD_IN_COMMAND_UNIT) } else { Ok((offset, len)) }
}

#[inline]
pub(crate) fn read(cdb: &Cdb, info: &VolumeInfo, room: u32) -> Result<Work, Sense> {
    let (offset, len) = transfer(cdb, info, room)?;
    let op = Op::Read { offset, len: len.min(room), flush_first: cdb.has_block_flag(FUA) };
    Ok(Work { op: Ok(Some(op)), direction: Direction::In, wanted: len })
}

/// A command whose data is blocks. Where the host offers fewer than the CDB names, only those are used.
#[inline]
fn with_blocks(cdb: &Cdb, info: &VolumeInfo, offered: u32, op: impl FnOnce(u64, u32) -> Op) -> Result<Work, Sense> {
    let (offset, len) = transfer(cdb, info, offered)?;
    let usable = len.min(offered);
    let whole_blocks = usable & (info.geometry.block_size - 1) == 0;
    let op = if whole_blocks { Ok(Some(op(offset, usable))) } else { Err(Sense::INVALID_FIELD_IN_COMMAND_UNIT.into()) };
    Ok(Work { op, direction: Direction::Out, wanted: len })
}

#[inline]
pub(crate) fn write(cdb: &Cdb, info: &VolumeInfo, offered: u32) -> Result<Work, Sense> {
    with_blocks(cdb, info, offered, |offset, len| Op::Write { offset, len, fua: cdb.has_block_flag(FUA) })
}

/// Compares the bytes whether or not the host asks: reading them back is the costly part.
pub(crate) fn write_and_verify(cdb: &Cdb, info: &VolumeInfo, offered: u32) -> Result<Work, Sense> {
    cdb.forbid_block_flags(BYTCHK_ONE_BLOCK)?;
    with_blocks(cdb, info, offered, |offset, len| Op::Compare { offset, len, write_first: true })
}

pub(crate) fn or_write(cdb: &Cdb, info: &VolumeInfo, offered: u32) -> Result<Work, Sense> {
    with_blocks(cdb, info, offered, |offset, len| Op::Or { offset, len, fua: cdb.has_block_flag(FUA) })
}

pub(crate) fn compare_and_write(cdb: &Cdb, info: &VolumeInfo, offered: u32) -> Result<Work, Sense> {
    match range(cdb, info, MAX_COMPARE_AND_WRITE_BYTES)? {
        // With any other length there is no telling where the data to be written begins.
        (_, len) if offered != 2 * len => Err(Sense::invalid_field(offset_of!(CompareAndWrite, number_of_blocks))),
        (_, 0) => Ok(Work::without_data(None)),
        _ => Ok(Work::parameters(offered, CHUNK_BYTES, offered)),
    }
}

/// What COMPARE AND WRITE does once its data has come.
pub(crate) fn compare_and_write_op(cdb: &Cdb, info: &VolumeInfo) -> Result<Op, Sense> {
    let (offset, len) = range(cdb, info, MAX_COMPARE_AND_WRITE_BYTES)?;
    Ok(Op::CompareAndWrite { offset, len, fua: cdb.has_block_flag(FUA) })
}

fn check_range(cdb: &Cdb, info: &VolumeInfo) -> Result<(), Sense> {
    let blocks = cdb.blocks();
    info.geometry.range(blocks.lba, blocks.count.into()).ok_or(Sense::LBA_OUT_OF_RANGE)?;
    Ok(())
}

/// GOOD says that the blocks did not fit a cache, which is so: we have none.
pub(crate) fn pre_fetch(cdb: &Cdb, info: &VolumeInfo) -> Result<Work, Sense> {
    check_range(cdb, info)?;
    Ok(Work::without_data(None))
}

pub(crate) fn verify(cdb: &Cdb, info: &VolumeInfo, offered: u32) -> Result<Work, Sense> {
    cdb.forbid_block_flags(BYTCHK_ONE_BLOCK)?;
    if cdb.has_block_flag(BYTCHK_COMPARE) {
        return with_blocks(cdb, info, offered, |offset, len| Op::Compare { offset, len, write_first: false });
    }
    let (offset, len) = range(cdb, info, MAX_TRANSFER_BYTES)?;
    Ok(Work::without_data(Some(Op::Verify { offset, len })))
}

/// Flushes the whole volume, and answers afterwards even if the host would not wait.
pub(crate) fn synchronize_cache(cdb: &Cdb, info: &VolumeInfo) -> Result<Work, Sense> {
    check_range(cdb, info)?;
    Ok(Work::without_data(Some(Op::Flush)))
}

/// A volume is shared with other hosts, so stopping it only flushes it.
pub(crate) fn start_stop_unit(cdb: &Cdb) -> Result<Work, Sense> {
    cdb.forbid(offset_of!(StartStopUnit, flags), StartStopUnit::POWER_CONDITION | StartStopUnit::LOEJ)?;
    let flushes = cdb.view::<StartStopUnit>().flags & (StartStopUnit::NO_FLUSH | StartStopUnit::START) == 0;
    Ok(Work::without_data(flushes.then_some(Op::Flush)))
}
