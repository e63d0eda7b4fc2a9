//! The lists of Dataset Management and Copy. Each is checked whole, and stored as a job reads it.

use tiderace_bdev::{CopySegment, DiscardRange, Geometry, Op};
use tiderace_reactor::wide;

use crate::Status;

pub(crate) const DEALLOCATION_BYTES: u32 = 16;
pub(crate) const SOURCE_BYTES: u32 = 32;
pub(crate) const MAX_SOURCES: u8 = 128;
/// Of all of a Copy's sources together. This keeps it well inside a host's usual timeout.
pub(crate) const MAX_COPY_BYTES: u32 = 32 << 20;

pub(crate) fn deallocation(geometry: Geometry, list_bytes: u32, list: &mut [u8]) -> Result<Op, Status> {
    let ranges = list_bytes / DEALLOCATION_BYTES;
    for index in 0..wide(ranges) {
        let entry = u128::from_le_bytes(list.as_chunks().0[index]);
        let range = geometry.range((entry >> 64) as u64, (entry >> 32 & 0xffff_ffff) as u64);
        let (offset, len) = range.ok_or(Status::OUT_OF_RANGE)?;
        DiscardRange { offset, len }.store(list, index);
    }
    Ok(Op::Discard { ranges })
}

/// The most blocks of one source.
pub(crate) fn longest_source(geometry: Geometry) -> u16 {
    (MAX_COPY_BYTES / geometry.block_size).try_into().unwrap_or(u16::MAX)
}

/// The sources land one after another, from `first_block`.
pub(crate) fn copy(
    volume: u16,
    geometry: Geometry,
    first_block: u64,
    list_bytes: u32,
    list: &mut [u8],
) -> Result<Op, Status> {
    let (segments, mut blocks_so_far) = (list_bytes / SOURCE_BYTES, 0);
    for index in 0..wide(segments) {
        let (words, _) = list[index * wide(SOURCE_BYTES)..].as_chunks();
        let (source, blocks) = (u64::from_le_bytes(words[1]), (u64::from_le_bytes(words[2]) & 0xffff) + 1);
        let destination = first_block.saturating_add(blocks_so_far);
        blocks_so_far += blocks;
        if blocks > longest_source(geometry).into() || blocks_so_far > (MAX_COPY_BYTES / geometry.block_size).into() {
            return Err(Status::SIZE_LIMIT_EXCEEDED);
        }
        let ranges = geometry.range(source, blocks).zip(geometry.range(destination, blocks));
        let ((from, len), (to, _)) = ranges.ok_or(Status::OUT_OF_RANGE)?;
        let len = len.try_into().map_err(|_| Status::SIZE_LIMIT_EXCEEDED)?;
        CopySegment { from: (volume, from), to: (volume, to), len }.store(list, index);
    }
    Ok(Op::Copy { segments })
}
