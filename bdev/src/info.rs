//! A volume as hosts see it.

use schemars::JsonSchema;
use serde::Serialize;

use crate::{DiscardLimits, Identity};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    /// 512 or 4096.
    pub block_size: u32,
    /// A power of two from `block_size` to 4096. Windows, ESXi and SQL Server refuse a disk with larger ones.
    pub physical_block_size: u32,
    /// The granularity in bytes at which writes cost the disk no read. A power of two, from `physical_block_size`.
    pub granularity: u32,
    pub blocks: u64,
}

impl Geometry {
    /// As many whole blocks as `bytes` holds.
    pub fn new(bytes: u64, block_size: u32) -> Self {
        Self {
            block_size,
            physical_block_size: block_size,
            granularity: block_size,
            blocks: bytes / u64::from(block_size),
        }
    }

    pub fn bytes(&self) -> u64 {
        self.blocks * u64::from(self.block_size)
    }

    /// The offset and length in bytes of a range of blocks, if it lies inside the volume.
    #[inline]
    pub fn range(&self, first: u64, count: u64) -> Option<(u64, u64)> {
        let size = u64::from(self.block_size);
        (first.checked_add(count)? <= self.blocks).then(|| (first * size, count * size))
    }
}

/// Its back end, as `status` shows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "VolumeKind")]
pub enum Kind {
    Ram,
    Null,
    File,
    Device,
    /// By the name of its driver.
    #[serde(untagged)]
    Other(&'static str),
}

/// All that a command set needs to know about a volume.
#[derive(Clone, Copy, Debug)]
pub struct VolumeInfo {
    pub identity: Identity,
    pub kind: Kind,
    pub geometry: Geometry,
    pub read_only: bool,
    pub online: bool,
    /// Discarded blocks read as zeroes.
    pub can_discard: bool,
    pub discard_limits: DiscardLimits,
    pub rotational: bool,
}

impl VolumeInfo {
    /// Whether a write is safe only after a flush.
    pub fn has_write_cache(&self) -> bool {
        !matches!(self.kind, Kind::Ram | Kind::Null)
    }

    /// A host that may only read a volume must not be able to keep its writers out.
    pub fn may_be_bound_by(&self, host_only_reads: bool) -> bool {
        !host_only_reads || self.read_only
    }
}
