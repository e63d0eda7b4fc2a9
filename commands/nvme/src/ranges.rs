//! The range lists of Dataset Management and Copy. Each is checked whole, and rewritten in the form that a job reads.

use tiderace_bdev::{CopySegment, DiscardRange, Geometry, Op};
use tiderace_reactor::{narrow, wide};
use zerocopy::FromBytes;

use crate::Status;
use crate::wire::io::{DsmRange, SourceRange};

pub(crate) const MAX_SOURCES: u8 = 128;
/// Of all of a Copy's sources together. This keeps it well inside a host's usual timeout.
pub(crate) const MAX_COPY_BYTES: u32 = 32 << 20;

/// Reads one of the structures of which a command's data consists.
pub(crate) fn entry<T: FromBytes>(data: &[u8], index: usize) -> Result<T, Status> {
    let rest = data.get(index * size_of::<T>()..).unwrap_or_default();
    let (entry, _) = T::read_from_prefix(rest).map_err(|_| Status::SGL_LENGTH_INVALID)?;
    Ok(entry)
}

pub(crate) fn deallocation(geometry: Geometry, list_bytes: u32, list: &mut [u8]) -> Result<Op, Status> {
    let ranges = list_bytes / narrow(size_of::<DsmRange>());
    for index in 0..wide(ranges) {
        let range: DsmRange = entry(list, index)?;
        let blocks = u64::from(range.length.get());
        let (offset, len) = geometry.range(range.slba.get(), blocks).ok_or(Status::OUT_OF_RANGE)?;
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
    let segments = list_bytes / narrow(size_of::<SourceRange>());
    let most_blocks = u64::from(MAX_COPY_BYTES / geometry.block_size);
    let mut blocks_so_far: u64 = 0;
    for index in 0..wide(segments) {
        let source: SourceRange = entry(list, index)?;
        let blocks = u64::from(source.nlb.get()) + 1;
        let destination = first_block.saturating_add(blocks_so_far);
        blocks_so_far += blocks;
        if blocks > u64::from(longest_source(geometry)) || blocks_so_far > most_blocks {
            return Err(Status::SIZE_LIMIT_EXCEEDED);
        }
        let (from, len) = geometry.range(source.slba.get(), blocks).ok_or(Status::OUT_OF_RANGE)?;
        let (to, _) = geometry.range(destination, blocks).ok_or(Status::OUT_OF_RANGE)?;
        let len = len.try_into().map_err(|_| Status::SIZE_LIMIT_EXCEEDED)?;
        CopySegment { from: (volume, from), to: (volume, to), len }.store(list, index);
    }
    Ok(Op::Copy { segments })
}
