//! A file or device that is copied or compared. Any call here may wait on its disk.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::SeekFrom;
use tiderace_reactor::Region;

use super::holes;
use super::open::enable_direct;
use crate::copier::RUN_BYTES;
use crate::{Kind, Volume};

/// Holes are looked for in pieces of this size, which is that of most file systems' blocks.
pub(super) const PAGE_BYTES: usize = 4096;

pub struct Source {
    pub(super) file: File,
    pub(super) bytes: u64,
    pub(super) block_size: u32,
    /// Aligned for direct I/O.
    buffer: Region,
}

pub(super) fn length(bytes: &Range<u64>) -> usize {
    usize::try_from(bytes.end - bytes.start).expect("a run is short")
}

impl Source {
    /// A file that nothing writes to, and that has so many bytes.
    pub fn open(path: &Path, bytes: u64, block_size: u32) -> io::Result<Self> {
        let file = File::options().read(true).custom_flags(libc::O_NOFOLLOW).open(path)?;
        // Otherwise it is read through the page cache, which gives the same data.
        _ = enable_direct(&file, Kind::File, block_size);
        let source = Self::new(file, bytes, block_size)?;
        source.check_uncut()?;
        Ok(source)
    }

    /// A volume that is being served. It is read as the hosts read it, so no cache can give older data.
    pub fn of(volume: &Volume) -> io::Result<Self> {
        let backend = volume.dispatch.file().ok_or_else(|| io::Error::other("it has no open file or device"))?;
        let geometry = volume.info.geometry;
        Self::new(backend.handle.as_fd().try_clone_to_owned()?.into(), geometry.bytes(), geometry.block_size)
    }

    fn new(file: File, bytes: u64, block_size: u32) -> io::Result<Self> {
        Ok(Self { file, bytes, block_size, buffer: Region::on_demand(length(&(0..RUN_BYTES)))? })
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Whether it is a file in the same file system as this folder.
    pub fn is_beside(&self, folder: &Path) -> bool {
        matches!((self.file.metadata(), folder.metadata()), (Ok(file), Ok(folder)) if file.is_file() && file.dev() == folder.dev())
    }

    /// What is missing of a file that has been cut short looks like a hole.
    pub(crate) fn check_uncut(&self) -> io::Result<()> {
        if rustix::fs::seek(&self.file, SeekFrom::End(0))? < self.bytes {
            return Err(io::Error::other("its file has been cut short"));
        }
        Ok(())
    }

    /// The start of the first page with data from `offset` on, or else the end. A device is all data.
    pub(crate) fn next_data(&self, offset: u64) -> io::Result<u64> {
        let page = holes::next_data(&self.file, offset)?.map_or(self.bytes, |data| data - data % PAGE_BYTES as u64);
        Ok(page.min(self.bytes).max(offset))
    }

    /// At most [`RUN_BYTES`], in whole blocks. What lies past the end reads as zeroes.
    pub(crate) fn read(&mut self, bytes: &Range<u64>) -> io::Result<&[u8]> {
        let stored = length(&(bytes.start..self.bytes.clamp(bytes.start, bytes.end)));
        let data = self.buffer.slice(0, length(bytes));
        self.file.read_exact_at(&mut data[..stored], bytes.start)?;
        data[stored..].fill(0);
        Ok(data)
    }
}
