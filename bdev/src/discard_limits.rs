//! The sizes in which a back end frees space, which hosts are told.

use crate::Geometry;

/// In bytes. They are only advice to hosts: a back end must take a discard of any whole blocks, which then read as zeroes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DiscardLimits {
    /// Space is freed only in whole units of this size, which need not be a power of two. 0 if it is not known.
    pub granularity: u32,
    /// Where the first whole unit starts.
    pub alignment: u32,
    /// Of one discard. 0 for no limit.
    pub max_bytes: u64,
}

/// [`DiscardLimits`] in a volume's blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DiscardBlocks {
    /// At least 1.
    pub granularity: u32,
    /// Below `granularity`. `None` if it is not known, or no block starts there.
    pub alignment: Option<u32>,
    /// At least `granularity`.
    pub max: u32,
}

impl DiscardLimits {
    pub fn in_blocks(self, geometry: Geometry) -> DiscardBlocks {
        let block_size = geometry.block_size;
        // A discard leaves zeroes, so a smaller one would cost the disk a read, as a write does.
        let is_usable = self.granularity >= geometry.granularity && self.granularity.is_multiple_of(block_size);
        let unit_bytes = if is_usable { self.granularity } else { geometry.granularity };
        let granularity = unit_bytes / block_size;
        let is_aligned = is_usable && self.alignment.is_multiple_of(block_size);
        let max = match self.max_bytes {
            0 => u32::MAX,
            bytes => u32::try_from(bytes / u64::from(block_size)).unwrap_or(u32::MAX),
        };
        DiscardBlocks {
            granularity,
            alignment: is_aligned.then_some(self.alignment / block_size % granularity),
            max: max.max(granularity),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn in_blocks(granularity: u32, alignment: u32, max_bytes: u64) -> (u32, Option<u32>, u32) {
        let geometry = Geometry { granularity: 8192, ..Geometry::new(1 << 30, 4096) };
        let blocks = DiscardLimits { granularity, alignment, max_bytes }.in_blocks(geometry);
        (blocks.granularity, blocks.alignment, blocks.max)
    }

    #[test]
    fn a_back_ends_own_limits_are_kept() {
        assert_eq!(in_blocks(192 << 10, 128 << 10, 1920 << 10), (48, Some(32), 480));
        assert_eq!(in_blocks(8192, 0, u64::MAX), (2, Some(0), u32::MAX));
    }

    #[test]
    fn limits_that_are_missing_or_fit_no_blocks_give_way_to_the_granularity_of_writes() {
        assert_eq!(in_blocks(0, 0, 0), (2, None, u32::MAX));
        assert_eq!(in_blocks(4096, 0, 512), (2, None, 2));
        assert_eq!(in_blocks(65536 + 512, 0, 0), (2, None, u32::MAX));
        assert_eq!(in_blocks(65536, 63 * 512, 0), (16, None, u32::MAX));
    }
}
