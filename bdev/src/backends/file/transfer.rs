//! Copies a file or device into a new file, by sharing its blocks where that can be done.

use std::fs::File;
use std::io;
use std::num::NonZero;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{Advice, FallocateFlags};
use rustix::io::Errno;

use super::holes::is_on_btrfs;
use super::sharing::share;
use super::source::{PAGE_BYTES, Source};
use super::space::Space;
use crate::copier::{RUN_BYTES, Transfer};

const CACHED_BYTES: u64 = 16 << 20;

pub struct FileTransfer {
    source: Source,
    copy: File,
    /// The copy has all its blocks already, and is to keep them.
    is_reserved: bool,
    shares_blocks: bool,
}

impl FileTransfer {
    /// `copy` holds zeroes where nothing has been copied to it, and is at least as long as the source.
    pub fn new(source: Source, copy: File, is_reserved: bool, may_share: bool) -> Self {
        Self { source, copy, is_reserved, shares_blocks: may_share && !is_reserved }
    }

    /// Blocks can be shared with such a file only in multiples of this.
    pub fn block_bytes(copy: &File) -> u64 {
        rustix::fs::fstatvfs(copy).map_or(0, |system| system.f_bsize).min(RUN_BYTES)
    }

    /// False once the file system has refused that.
    pub fn shares_blocks(&self) -> bool {
        self.shares_blocks
    }

    /// Leaves little for [`Self::sync`] on btrfs, which would log every shared extent while no other flush gets through.
    ///
    /// It waits for the cached data of other files too.
    pub fn commit_shared_extents(&self) {
        if self.shares_blocks && is_on_btrfs(&self.copy).unwrap_or(false) {
            // Its error may be another file's.
            _ = rustix::fs::syncfs(&self.copy);
        }
    }

    /// Makes what has been copied durable.
    pub fn sync(&self) -> io::Result<()> {
        self.source.check_uncut()?;
        self.copy.sync_all()?;
        _ = rustix::fs::fadvise(&self.copy, 0, None, Advice::DontNeed);
        Ok(())
    }

    /// Says whether the blocks are shared now.
    fn try_to_share(&mut self, bytes: &Range<u64>) -> io::Result<bool> {
        let Err(error) = share(&self.source.file, &self.copy, bytes) else { return Ok(true) };
        match Errno::from_io_error(&error) {
            // The end of a volume need not fill a block of the file system.
            Some(Errno::INVAL) if bytes.end == self.source.bytes => {}
            Some(Errno::INVAL | Errno::XDEV | Errno::OPNOTSUPP | Errno::NOTTY) => self.shares_blocks = false,
            _ => return Err(error),
        }
        Ok(false)
    }

    /// Pages of zeroes become holes, so that a device or a file that was once full makes a thin copy.
    fn copy_data(&mut self, bytes: &Range<u64>, is_again: bool) -> io::Result<()> {
        let data = self.source.read(bytes)?;
        let is_zero = Vec::from_iter(data.chunks(PAGE_BYTES).map(|page| page == &[0; PAGE_BYTES][..page.len()]));
        let mut start = 0;
        for pages in is_zero.chunk_by(|one, next| one == next) {
            let end = (start + pages.len() * PAGE_BYTES).min(data.len());
            let offset = bytes.start + start as u64;
            if !pages[0] {
                self.copy.write_all_at(&data[start..end], offset)?;
            } else if is_again {
                zero(&self.copy, offset..bytes.start + end as u64, self.is_reserved)?;
            }
            start = end;
        }
        // This starts the writes without waiting for each, and drops from the page cache what has been written.
        let behind = bytes.start.saturating_sub(CACHED_BYTES);
        _ = rustix::fs::fadvise(&self.copy, behind, NonZero::new(bytes.end - behind), Advice::DontNeed);
        Ok(())
    }
}

fn zero(file: &File, bytes: Range<u64>, is_reserved: bool) -> io::Result<()> {
    let len = bytes.end - bytes.start;
    rustix::fs::fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, bytes.start, len)?;
    if is_reserved {
        rustix::fs::fallocate(file, FallocateFlags::KEEP_SIZE, bytes.start, len)?;
    }
    Ok(())
}

impl Transfer for FileTransfer {
    fn keeps_writes_out(&self) -> bool {
        self.shares_blocks
    }

    fn next_data(&mut self, offset: u64) -> io::Result<u64> {
        self.source.next_data(offset)
    }

    fn copy(&mut self, bytes: Range<u64>, is_again: bool) -> io::Result<u64> {
        let mut data_bytes = 0;
        let mut position = bytes.start;
        loop {
            let start = self.source.next_data(position)?.min(bytes.end);
            if is_again && start > position {
                zero(&self.copy, position..start, self.is_reserved)?;
            }
            if start == bytes.end {
                return Ok(data_bytes);
            }
            let piece = start..bytes.end.min(start + RUN_BYTES);
            if !self.is_reserved && !Space::of(&self.copy)?.can_spare(0) {
                return Err(Errno::NOSPC.into());
            }
            if !(self.shares_blocks && self.try_to_share(&piece)?) {
                self.copy_data(&piece, is_again)?;
            }
            data_bytes += piece.end - piece.start;
            position = piece.end;
        }
    }
}
