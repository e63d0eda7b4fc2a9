//! Memory that lies in a file without a name, so that another process can map the same pages.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::{Advice, MmapOptions};
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::mm::{MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use crate::Pages;
use crate::pages::{Mapping, check_transparent_pages};

/// From Linux 6.1. Unlike a fault, it gives a file huge pages whatever `shmem_enabled` says.
const MADV_COLLAPSE: i32 = 25;

static OPEN_FILES: AtomicU64 = AtomicU64::new(0);

pub(crate) struct MemoryFile(OwnedFd);

impl MemoryFile {
    /// Whether the process's limits allow one of this size. Three quarters of the descriptors are left to connections.
    pub fn is_affordable(len: usize) -> bool {
        let is_below = |resource, amount: u64| getrlimit(resource).current.is_none_or(|limit| amount < limit);
        is_below(Resource::Nofile, 4 * OPEN_FILES.load(Ordering::Relaxed))
            && is_below(Resource::Fsize, len.saturating_add(Pages::HUGE_BYTES) as u64)
    }

    /// Zeroed, and faulted in on this thread's NUMA node.
    pub fn create(len: usize, pages: Pages) -> io::Result<(Self, Mapping)> {
        let mut flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        match pages {
            Pages::Hugetlb => flags |= MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB,
            Pages::Transparent => check_transparent_pages()?,
            Pages::Plain => {}
        }
        let file = rustix::fs::memfd_create("tiderace", flags)?;
        rustix::fs::ftruncate(&file, pages.round_up(len)? as u64)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let file = Self::new(file);
        let mapping = file.map(len, pages)?;
        if pages == Pages::Transparent {
            gather_into_huge_pages(&mapping)?;
        }
        mapping.populate()?;
        Ok((file, mapping))
    }

    /// For one that another process has made, and may be using.
    pub fn open(file: OwnedFd, len: usize, pages: Pages) -> io::Result<(Self, Mapping)> {
        // A page that is not there would end the process when it is touched.
        let is_whole = rustix::fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK)
            && usize::try_from(rustix::fs::fstat(&file)?.st_size) == Ok(pages.round_up(len)?);
        if !is_whole {
            return Err(io::Error::other("its memory is not of the size that was stated"));
        }
        let file = Self::new(file);
        let mapping = file.map(len, pages)?;
        mapping.populate()?;
        Ok((file, mapping))
    }

    fn new(file: OwnedFd) -> Self {
        OPEN_FILES.fetch_add(1, Ordering::Relaxed);
        Self(file)
    }

    fn map(&self, len: usize, pages: Pages) -> io::Result<Mapping> {
        let bytes = pages.round_up(len)?;
        if pages != Pages::Transparent {
            return Ok(Mapping { map: MmapOptions::new().len(bytes).map_raw(&self.0)?, skip: 0, bytes, pages });
        }
        // A huge page of the file can be mapped only at an address that is a multiple of its size.
        let map = MmapOptions::new().len(bytes.saturating_add(Pages::HUGE_BYTES)).map_raw(&self.0)?;
        let mapping = Mapping { skip: map.as_ptr().align_offset(Pages::HUGE_BYTES), map, bytes, pages };
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: this replaces a part of the mapping above, which nothing has a pointer into yet.
        unsafe {
            rustix::mm::mmap(mapping.start().cast(), bytes, access, MapFlags::SHARED | MapFlags::FIXED, &self.0, 0)
        }?;
        mapping.map.advise_range(Advice::HugePage, mapping.skip, bytes)?;
        Ok(mapping)
    }
}

/// Where the kernel has no huge page to spare, small ones stay, as they would in anonymous memory.
fn gather_into_huge_pages(mapping: &Mapping) -> io::Result<()> {
    for offset in (0..mapping.bytes).step_by(Pages::HUGE_BYTES) {
        // The kernel passes over a range that has no page at all.
        mapping.map.advise_range(Advice::PopulateWrite, mapping.skip + offset, 1)?;
        // SAFETY: the range lies in the mapping, and this advice changes none of its bytes.
        unsafe { libc::madvise(mapping.start().wrapping_add(offset).cast(), Pages::HUGE_BYTES, MADV_COLLAPSE) };
    }
    Ok(())
}

impl AsFd for MemoryFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for MemoryFile {
    fn drop(&mut self) {
        OPEN_FILES.fetch_sub(1, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use crate::{Pages, SharedMemory};

    #[test]
    fn a_second_mapping_shares_the_bytes_and_outlives_the_first() {
        for best in [Pages::Transparent, Pages::Plain] {
            let len = (5 << 20) + 512;
            let first = SharedMemory::reserve_in_file(len, best, Pages::Plain).unwrap();
            let file = || first.file().unwrap().try_clone_to_owned().unwrap();
            assert!(SharedMemory::of_file(file(), 2 * len, first.pages()).is_err());
            let second = SharedMemory::of_file(file(), len, first.pages()).unwrap();
            first.write(len - 4, b"last");
            drop(first);
            let mut bytes = [1; 5];
            second.read(len - 5, &mut bytes);
            assert_eq!(&bytes, b"\0last");
        }
    }
}
