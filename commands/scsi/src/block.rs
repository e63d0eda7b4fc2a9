//! Commands that read, write, verify and flush blocks (SBC-3).

use tiderace_bdev::{MAX_COMPARE_AND_WRITE_BYTES, Op, VolumeInfo};
use tiderace_reactor::CHUNK_BYTES;

use crate::command::{Direction, Work};
use crate::{Cdb, MAX_TRANSFER_BYTES, Sense};

const PROTECTION: u8 = 0xe0;
const FORCE_UNIT_ACCESS: u8 = 0x08;
const BYTE_CHECK: u8 = 0x02;
/// Compare one block with the whole range.
const BYTE_CHECK_ONE_BLOCK: u8 = 0x04;

/// The command's offset and length in bytes, for at most `limit` of them.
#[inline(always)]
pub(crate) fn range(cdb: &Cdb, info: &VolumeInfo, limit: u32) -> Result<(u64, u32), Sense> {
    if cdb.len() > 6 {
        cdb.forbid(1, PROTECTION)?;
    }
    let (first, count, count_byte) = cdb.blocks();
    let (offset, len) = info.geometry.range(first, count.into()).ok_or(Sense::BLOCK_OUT_OF_RANGE)?;
    let len = u32::try_from(len).ok().filter(|&len| len <= limit).ok_or(Sense::invalid_field(count_byte))?;
    Ok((offset, len))
}

#[inline]
fn forces_unit_access(cdb: &Cdb) -> bool {
    cdb.len() > 6 && cdb.flag(1, FORCE_UNIT_ACCESS)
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
    let op = Op::Read { offset, len: len.min(room), flush_first: forces_unit_access(cdb) };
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
    with_blocks(cdb, info, offered, |offset, len| Op::Write { offset, len, fua: forces_unit_access(cdb) })
}

/// Compares the bytes whether or not the host asks: reading them back is the costly part.
pub(crate) fn write_and_verify(cdb: &Cdb, info: &VolumeInfo, offered: u32) -> Result<Work, Sense> {
    cdb.forbid(1, BYTE_CHECK_ONE_BLOCK)?;
    with_blocks(cdb, info, offered, |offset, len| Op::Compare { offset, len, write_first: true })
}

pub(crate) fn or_write(cdb: &Cdb, info: &VolumeInfo, offered: u32) -> Result<Work, Sense> {
    with_blocks(cdb, info, offered, |offset, len| Op::Or { offset, len, fua: forces_unit_access(cdb) })
}

pub(crate) fn compare_and_write(cdb: &Cdb, info: &VolumeInfo, offered: u32) -> Result<Work, Sense> {
    match range(cdb, info, MAX_COMPARE_AND_WRITE_BYTES)? {
        // With any other length there is no telling where the data to be written begins.
        (_, len) if offered != 2 * len => Err(Sense::invalid_field(13)),
        (_, 0) => Ok(Work::without_data(None)),
        _ => Ok(Work::parameters(offered, CHUNK_BYTES, offered)),
    }
}

/// What COMPARE AND WRITE does once its data has come.
pub(crate) fn swap(cdb: &Cdb, info: &VolumeInfo) -> Result<Op, Sense> {
    range(cdb, info, MAX_COMPARE_AND_WRITE_BYTES).map(|(offset, len)| Op::CompareAndWrite {
        offset,
        len,
        fua: forces_unit_access(cdb),
    })
}

fn check_range(cdb: &Cdb, info: &VolumeInfo) -> Result<(), Sense> {
    let (first, count, _) = cdb.blocks();
    info.geometry.range(first, count.into()).map(drop).ok_or(Sense::BLOCK_OUT_OF_RANGE)
}

/// GOOD says that the blocks did not fit a cache, which is so: we have none.
pub(crate) fn pre_fetch(cdb: &Cdb, info: &VolumeInfo) -> Result<Work, Sense> {
    check_range(cdb, info).map(|()| Work::without_data(None))
}

pub(crate) fn verify(cdb: &Cdb, info: &VolumeInfo, offered: u32) -> Result<Work, Sense> {
    cdb.forbid(1, BYTE_CHECK_ONE_BLOCK)?;
    if cdb.flag(1, BYTE_CHECK) {
        return with_blocks(cdb, info, offered, |offset, len| Op::Compare { offset, len, write_first: false });
    }
    let (offset, len) = range(cdb, info, MAX_TRANSFER_BYTES)?;
    Ok(Work::without_data(Some(Op::Verify { offset, len })))
}

/// Flushes the whole volume, and answers afterwards even if the host would not wait.
pub(crate) fn synchronize_cache(cdb: &Cdb, info: &VolumeInfo) -> Result<Work, Sense> {
    check_range(cdb, info).map(|()| Work::without_data(Some(Op::Flush)))
}

/// A volume is shared with other hosts, so stopping it only flushes it.
pub(crate) fn start_stop_unit(cdb: &Cdb) -> Result<Work, Sense> {
    const POWER_CONDITION_OR_EJECT: u8 = 0xf2;
    const NO_FLUSH_OR_START: u8 = 0x05;
    cdb.forbid(4, POWER_CONDITION_OR_EJECT)?;
    Ok(Work::without_data((!cdb.flag(4, NO_FLUSH_OR_START)).then_some(Op::Flush)))
}
