//! UNMAP, WRITE SAME and GET LBA STATUS (SBC-3, 5.28, 5.41 and 5.6).

use std::mem::offset_of;

use tiderace_bdev::{DiscardRange, Extent, Op, VolumeInfo};
use tiderace_reactor::{CHUNK_BYTES, narrow, wide};
use zerocopy::FromZeros;

use crate::block::{self, MAX_TRANSFER_BYTES};
use crate::cdb::Cdb;
use crate::command::{Work, split_list};
use crate::reply::Reply;
use crate::sense::Sense;
use crate::wire::cdb::block_flags::{ANCHOR, LBDATA, NDOB, PBDATA, UNMAP};
use crate::wire::cdb::{GetLbaStatus, Unmap};
use crate::wire::provisioning::{LbaStatus, UnmapDescriptor, UnmapHeader};

/// These keep one command well inside a host's usual timeout.
pub(crate) const MAX_UNMAP_BLOCKS: u32 = 1 << 20;
pub(crate) const MAX_UNMAP_RANGES: u32 = 1024;
pub(crate) const MAX_WRITE_SAME_BYTES: u32 = MAX_TRANSFER_BYTES;

pub(crate) fn unmap(cdb: &Cdb, info: &VolumeInfo, offered: u32) -> Result<Work, Sense> {
    if !info.can_discard {
        return Err(Sense::INVALID_OPCODE);
    }
    cdb.forbid(offset_of!(Unmap, flags), Unmap::ANCHOR)?;
    match cdb.view::<Unmap>().parameter_list_length.get() {
        0 => Ok(Work::without_data(None)),
        len if usize::from(len) < size_of::<UnmapHeader>() => Err(Sense::PARAMETER_LIST_LENGTH_ERROR),
        len => Ok(Work::parameters(len.into(), len.into(), offered)),
    }
}

/// Checks every descriptor before any is acted on, and rewrites the list as the job reads it.
pub(crate) fn unmap_list(cdb: &Cdb, info: &VolumeInfo, buffer: &mut [u8]) -> Result<Op, Sense> {
    let list = &mut buffer[..cdb.view::<Unmap>().parameter_list_length.get().into()];
    let (header, descriptors) = split_list::<UnmapHeader>(list)?;
    let descriptor_bytes = usize::from(header.block_descriptor_data_length.get());
    if descriptor_bytes > descriptors.len() {
        return Err(Sense::PARAMETER_LIST_LENGTH_ERROR);
    }
    let ranges = descriptor_bytes / size_of::<UnmapDescriptor>();
    let mut blocks = 0;
    for index in 0..ranges {
        let at = size_of::<UnmapHeader>() + index * size_of::<UnmapDescriptor>();
        let (descriptor, _) = split_list::<UnmapDescriptor>(&list[at..])?;
        let count = u64::from(descriptor.number_of_blocks.get());
        let (offset, len) = info.geometry.range(descriptor.lba.get(), count).ok_or(Sense::LBA_OUT_OF_RANGE)?;
        blocks += count;
        DiscardRange { offset, len }.store(list, index);
    }
    if ranges > wide(MAX_UNMAP_RANGES) || blocks > MAX_UNMAP_BLOCKS.into() {
        return Err(Sense::INVALID_FIELD_IN_PARAMETER_LIST);
    }
    Ok(Op::Discard { ranges: narrow(ranges) })
}

fn zero(cdb: &Cdb, info: &VolumeInfo) -> Result<Op, Sense> {
    let (offset, len) = block::range(cdb, info, MAX_WRITE_SAME_BYTES)?;
    Ok(Op::Zero { offset, len: len.into(), deallocate: cdb.has_block_flag(UNMAP) && info.can_discard })
}

pub(crate) fn write_same(cdb: &Cdb, info: &VolumeInfo, offered: u32) -> Result<Work, Sense> {
    cdb.forbid_block_flags(ANCHOR | PBDATA | LBDATA)?;
    let blocks = cdb.blocks();
    if blocks.count == 0 {
        return Err(Sense::invalid_field(blocks.count_offset));
    }
    let zero = zero(cdb, info)?;
    let block_size = info.geometry.block_size;
    if cdb.len() == 16 && cdb.has_block_flag(NDOB) {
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
    for copy in rest.chunks_exact_mut(pattern.len()) {
        copy.copy_from_slice(pattern);
    }
    let (offset, len) = block::range(cdb, info, MAX_WRITE_SAME_BYTES)?;
    Ok(Op::Fill { offset, len: len.into() })
}

/// The offset of the block that a GET LBA STATUS asks about.
pub(crate) fn status_offset(cdb: &Cdb, info: &VolumeInfo) -> Result<u64, Sense> {
    let lba = cdb.view::<GetLbaStatus>().starting_lba.get();
    let (offset, _) = info.geometry.range(lba, 1).ok_or(Sense::LBA_OUT_OF_RANGE)?;
    Ok(offset)
}

/// Writes the reply of GET LBA STATUS, which has one descriptor, and gives its length.
pub(crate) fn status(cdb: &Cdb, extent: Extent, block_size: u32, buffer: &mut [u8]) -> u32 {
    let mut reply = Reply::new(buffer);
    reply.put(&LbaStatus {
        parameter_data_length: narrow(LbaStatus::COUNTED_BYTES).into(),
        lba: cdb.view::<GetLbaStatus>().starting_lba,
        number_of_blocks: u32::try_from(extent.bytes / u64::from(block_size)).unwrap_or(1 << 31).into(),
        provisioning_status: if extent.allocated { LbaStatus::MAPPED } else { LbaStatus::DEALLOCATED },
        ..LbaStatus::new_zeroed()
    });
    narrow(reply.len())
}
