//! Shows that a file has been cut short, even if it has its length again, as after `cp backup FILE`.
//!
//! Times and inotify cannot tell another program's writes from ours. But the kernel drops a process's private copy of
//! a file's page when the file is truncated below it, and on no write or discard.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::AsFd;
use std::ptr;

use rustix::fs::{FallocateFlags, SeekFrom};
use rustix::io::Errno;
use rustix::mm::{Advice, MapFlags, ProtFlags};

use super::origin::own_path_of;

const MARK: [u8; 17] = *b"tiderace tripwire";

/// A private copy of a file's last page, with a mark in it. It keeps the file in existence, but holds none of its locks.
#[derive(Debug)]
pub struct Tripwire {
    /// Of a mapping that only this value knows. Only the kernel touches it, so a missing page is an error and no SIGBUS.
    address: usize,
}

impl Tripwire {
    /// `None` where the file cannot be mapped.
    ///
    /// Unless another process `may_write` to the file, a hole that the mapping has filled is punched again.
    pub(super) fn set(file: impl AsFd + Copy, bytes: u64, may_write: bool) -> Option<Self> {
        let page_size = rustix::param::page_size() as u64;
        let offset = bytes.checked_sub(1)? / page_size * page_size;
        // A mapping of `file` itself would keep its locks.
        let unlocked = File::open(own_path_of(file)).ok()?;
        let fills_a_hole =
            !may_write && is_on_tmpfs(file) && rustix::fs::seek(file, SeekFrom::Data(offset)) == Err(Errno::NXIO);
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing.
        let page =
            unsafe { rustix::mm::mmap(ptr::null_mut(), MARK.len(), access, MapFlags::PRIVATE, unlocked, offset) }
                .ok()?;
        let wire = Self { address: page.expose_provenance() };
        // SAFETY: this only turns off read-ahead for the mapping above.
        let _ = unsafe { rustix::mm::madvise(page, MARK.len(), Advice::Random) };
        let mut mark = MARK;
        let is_marked = wire.transfer(libc::process_vm_writev, &mut mark).is_ok();
        super::contents::forget_cached(file.as_fd(), offset, MARK.len());
        if fills_a_hole {
            let _ =
                rustix::fs::fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, page_size);
        }
        is_marked.then_some(wire)
    }

    pub fn is_tripped(&self) -> bool {
        let mut found = [0; MARK.len()];
        self.transfer(libc::process_vm_readv, &mut found).is_ok() && found != MARK
    }

    fn transfer(&self, call: Transfer, bytes: &mut [u8; MARK.len()]) -> std::io::Result<()> {
        let ours = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
        let mapped = libc::iovec { iov_base: ptr::with_exposed_provenance_mut(self.address), iov_len: bytes.len() };
        // SAFETY: the kernel copies between `bytes`, which is borrowed exclusively, and the start of our own mapping.
        match unsafe { call(libc::getpid(), &raw const ours, 1, &raw const mapped, 1, 0) } {
            -1 => Err(std::io::Error::last_os_error()),
            _ => Ok(()),
        }
    }
}

type Transfer = unsafe extern "C" fn(
    libc::pid_t,
    *const libc::iovec,
    libc::c_ulong,
    *const libc::iovec,
    libc::c_ulong,
    libc::c_ulong,
) -> isize;

impl Drop for Tripwire {
    fn drop(&mut self) {
        // SAFETY: nothing else refers to this mapping.
        let _ = unsafe { rustix::mm::munmap(ptr::with_exposed_provenance_mut(self.address), MARK.len()) };
    }
}

pub(super) fn is_on_tmpfs(file: impl AsFd) -> bool {
    rustix::fs::fstatfs(file).is_ok_and(|system| system.f_type == libc::TMPFS_MAGIC)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn it_leaves_a_hole_on_tmpfs_as_it_was() {
        let file = File::from(rustix::fs::memfd_create("disk", rustix::fs::MemfdFlags::CLOEXEC).unwrap());
        file.set_len(1 << 20).unwrap();
        let wire = Tripwire::set(&file, 1 << 20, false).unwrap();
        assert_eq!(rustix::fs::seek(&file, SeekFrom::Data(0)), Err(Errno::NXIO));
        assert!(!wire.is_tripped());
    }

    #[test]
    fn only_a_truncation_trips_it_and_its_mark_never_reaches_the_file() {
        const BYTES: u64 = 1 << 20;
        let file = tempfile::tempfile().unwrap();
        file.set_len(BYTES).unwrap();
        let wire = Tripwire::set(&file, BYTES, false).unwrap();
        let mut contents = vec![1; 1 << 20];
        file.sync_all().and_then(|()| file.read_exact_at(&mut contents, 0)).unwrap();
        assert!(contents.iter().all(|&byte| byte == 0));
        file.write_all_at(&contents, 0).unwrap();
        rustix::fs::fallocate(&file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, BYTES).unwrap();
        file.set_len(2 * BYTES).unwrap();
        assert!(!wire.is_tripped());
        file.set_len(0).and_then(|()| file.set_len(BYTES)).unwrap();
        assert!(wire.is_tripped());
    }
}
