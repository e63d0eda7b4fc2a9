//! UNMAP, WRITE SAME and GET LBA STATUS (SBC-3, 5.28, 5.41 and 5.6).

use tiderace_bdev::{DiscardRange, Extent, Op, VolumeInfo};
use tiderace_reactor::{CHUNK_BYTES, narrow, wide};

use crate::command::Work;
use crate::reply::Reply;
use crate::{Cdb, Sense, block};

/// These keep one command well inside a host's usual timeout.
pub(crate) const MAX_UNMAP_BLOCKS: u32 = 1 << 20;
pub(crate) const MAX_UNMAP_RANGES: u32 = 1024;
pub(crate) const MAX_WRITE_SAME_BYTES: u32 = crate::MAX_TRANSFER_BYTES;

const UNMAP_HEADER_BYTES: usize = 8;
const UNMAP_DESCRIPTOR_BYTES: usize = 16;

pub(crate) fn unmap(cdb: &Cdb, info: &VolumeInfo, offered: u32) -> Result<Work, Sense> {
    const ANCHOR: u8 = 0x01;
    if !info.can_discard {
        return Err(Sense::INVALID_OPCODE);
    }
    cdb.forbid(1, ANCHOR)?;
    match cdb.u16(7) {
        0 => Ok(Work::without_data(None)),
        len if usize::from(len) < UNMAP_HEADER_BYTES => Err(Sense::PARAMETER_LIST_LENGTH),
        len => Ok(Work::parameters(len.into(), len.into(), offered)),
    }
}

/// Checks every descriptor before any is acted on, and rewrites the list as the job reads it.
pub(crate) fn unmap_list(cdb: &Cdb, info: &VolumeInfo, buffer: &mut [u8]) -> Result<Op, Sense> {
    let list = &mut buffer[..cdb.u16(7).into()];
    let claimed = usize::from(u16::from_be_bytes([list[2], list[3]]));
    if claimed > list.len() - UNMAP_HEADER_BYTES {
        return Err(Sense::PARAMETER_LIST_LENGTH);
    }
    let ranges = claimed / UNMAP_DESCRIPTOR_BYTES;
    let mut blocks = 0;
    for index in 0..ranges {
        let (words, _) = list[UNMAP_HEADER_BYTES + index * UNMAP_DESCRIPTOR_BYTES..].as_chunks();
        let (first, count) = (u64::from_be_bytes(words[0]), u64::from_be_bytes(words[1]) >> 32);
        let (offset, len) = info.geometry.range(first, count).ok_or(Sense::BLOCK_OUT_OF_RANGE)?;
        blocks += count;
        DiscardRange { offset, len }.store(list, index);
    }
    if ranges > wide(MAX_UNMAP_RANGES) || blocks > MAX_UNMAP_BLOCKS.into() {
        return Err(Sense::INVALID_PARAMETER);
    }
    Ok(Op::Discard { ranges: narrow(ranges) })
}

fn zero(cdb: &Cdb, info: &VolumeInfo) -> Result<Op, Sense> {
    const UNMAP: u8 = 0x08;
    let (offset, len) = block::range(cdb, info, MAX_WRITE_SAME_BYTES)?;
    Ok(Op::Zero { offset, len: len.into(), deallocate: cdb.flag(1, UNMAP) && info.can_discard })
}

pub(crate) fn write_same(cdb: &Cdb, info: &VolumeInfo, offered: u32) -> Result<Work, Sense> {
    const ANCHOR_OR_ADDRESS_DATA: u8 = 0x16;
    const NO_DATA: u8 = 0x01;
    cdb.forbid(1, ANCHOR_OR_ADDRESS_DATA)?;
    if let (_, 0, count_byte) = cdb.blocks() {
        return Err(Sense::invalid_field(count_byte));
    }
    let zero = zero(cdb, info)?;
    let block_size = info.geometry.block_size;
    if cdb.len() == 16 && cdb.flag(1, NO_DATA) {
        Ok(Work::without_data(Some(zero)))
    } else if offered > block_size {
        Err(Sense::INVALID_FIELD_IN_COMMAND_UNIT)
    } else {
        Ok(Work::parameters(block_size, CHUNK_BYTES, offered))
    }
}

/// `buffer` starts with the block to repeat.
pub(crate) fn write_same_block(cdb: &Cdb, info: &VolumeInfo, buffer: &mut [u8]) -> Result<Op, Sense> {
    let (pattern, rest) = buffer.split_at_mut(wide(info.geometry.block_size));
    if pattern.iter().all(|&byte| byte == 0) {
        return zero(cdb, info);
    }
    rest.chunks_exact_mut(pattern.len()).for_each(|copy| copy.copy_from_slice(pattern));
    block::range(cdb, info, MAX_WRITE_SAME_BYTES).map(|(offset, len)| Op::Fill { offset, len: len.into() })
}

pub(crate) fn status_offset(cdb: &Cdb, info: &VolumeInfo) -> Result<u64, Sense> {
    info.geometry.range(cdb.blocks().0, 1).map(|(offset, _)| offset).ok_or(Sense::BLOCK_OUT_OF_RANGE)
}

/// Writes the reply of GET LBA STATUS, which has one descriptor, and gives its length.
pub(crate) fn status(cdb: &Cdb, extent: Extent, block_size: u32, buffer: &mut [u8]) -> u32 {
    let blocks = u32::try_from(extent.bytes / u64::from(block_size)).unwrap_or(1 << 31);
    let mut reply = Reply::new(buffer);
    reply.counted::<4>(|reply| {
        _ = reply.zeroes(4).u64(cdb.blocks().0).u32(blocks).put(&[(!extent.allocated).into(), 0, 0, 0])
    });
    narrow(reply.len())
}
