//! The room in a file system, and a file's share of it.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{FallocateFlags, IFlags};
use rustix::io::Errno;

pub(super) const STAT_BLOCK_BYTES: u64 = 512;
const MAX_MARGIN_BYTES: u64 = 1 << 30;
/// A file system keeps writes out of a file while it allocates for it.
const RESERVED_IN_A_CALL_BYTES: u64 = 64 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Space {
    pub total_bytes: u64,
    /// To a user who is not root.
    pub free_bytes: u64,
}

impl Space {
    /// Of the file system that this file is on.
    pub fn of(file: impl AsFd) -> io::Result<Self> {
        let found = rustix::fs::fstatvfs(file)?;
        let bytes = |blocks: u64| blocks.saturating_mul(found.f_frsize);
        Ok(Self { total_bytes: bytes(found.f_blocks), free_bytes: bytes(found.f_bavail) })
    }

    /// Whether a copy or a reserved volume may take so much. They leave a fiftieth to the hosts' writes.
    pub fn can_spare(&self, bytes: u64) -> bool {
        // A file system that has no size, such as ramfs, reports none.
        self.total_bytes == 0 || self.spare_bytes() >= bytes.max(1)
    }

    pub fn spare_bytes(&self) -> u64 {
        self.free_bytes.saturating_sub((self.total_bytes / 50).min(MAX_MARGIN_BYTES))
    }
}

/// Blocks that it shares with other files count too.
pub fn allocated_bytes(metadata: &Metadata) -> u64 {
    metadata.blocks() * STAT_BLOCK_BYTES
}

/// Gives a file blocks for its first `bytes`, so that no write needs any more. Its length and its data stay.
pub fn reserve(file: &File, bytes: u64) -> io::Result<()> {
    let metadata = file.metadata()?;
    let missing = bytes.saturating_sub(allocated_bytes(&metadata));
    if missing == 0 {
        return Ok(());
    }
    if !Space::of(file)?.can_spare(missing) {
        return Err(Errno::NOSPC.into());
    }
    // btrfs otherwise takes new blocks for each write. It accepts this only for an empty file, and others have no need.
    if metadata.len() == 0
        && let Ok(flags) = rustix::fs::ioctl_getflags(file)
    {
        _ = rustix::fs::ioctl_setflags(file, flags | IFlags::NOCOW);
    }
    let mut offset = 0;
    while offset < bytes {
        let len = (bytes - offset).min(RESERVED_IN_A_CALL_BYTES);
        rustix::fs::fallocate(file, FallocateFlags::KEEP_SIZE, offset, len)?;
        offset += len;
    }
    Ok(())
}
