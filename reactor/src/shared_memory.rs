//! Memory that several threads, or a peer's card, may write at any time.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{io, ptr};

use crossbeam_utils::CachePadded;

use crate::Pages;
use crate::memory_file::MemoryFile;
use crate::pages::Mapping;

const CACHE_LINE: usize = 64;

/// A racing `ptr::copy` is undefined, because the compiler may take the bytes to be stable. A call that it cannot see
/// into is machine code, whose loads and stores are relaxed atomic ones, and libc picks the fastest for the CPU.
static COPY: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void = libc::memcpy;
static FILL: unsafe extern "C" fn(*mut c_void, c_int, usize) -> *mut c_void = libc::memset;

/// The compiler may assume nothing about a value that is read as volatile.
#[inline]
fn opaque<T: Copy>(function: &'static T) -> T {
    // SAFETY: a reference is valid for reads.
    unsafe { ptr::read_volatile(function) }
}

/// Does nothing on a CPU for which it has not been measured.
#[inline]
fn prefetch_line(_address: *const c_void) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has this instruction, and it touches no memory that a program can see.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(_address.cast());
    }
}

/// Zeroed memory whose bytes are only copied in and out. Racing copies may mix, so its user orders them.
///
/// ```
/// use tiderace_reactor::{Pages, SharedMemory};
/// SharedMemory::reserve(4096, Pages::Plain, Pages::Plain).unwrap().read(0, &mut [0; 4096]);
/// ```
///
/// It lends no slice, so only the kernel can read it in place:
///
/// ```compile_fail,E0599
/// use tiderace_reactor::{Pages, SharedMemory};
/// SharedMemory::reserve(4096, Pages::Plain, Pages::Plain).unwrap().slice(0, 4096);
/// ```
pub struct SharedMemory {
    mapping: Mapping,
    file: Option<MemoryFile>,
    len: usize,
    loans: CachePadded<AtomicUsize>,
}

/// Bytes of a [`SharedMemory`] that a socket may copy from where they are. Its writers can see that there is a loan.
pub struct Loan {
    memory: Arc<SharedMemory>,
    offset: usize,
}

impl Loan {
    /// # Panics
    /// If so many bytes do not lie inside the memory.
    pub(crate) fn pointer(&self, len: usize) -> *mut c_void {
        self.memory.pointer(self.offset, len)
    }

    pub(crate) fn read(&self, to: &mut [u8]) {
        self.read_from(0, to);
    }

    pub(crate) fn read_from(&self, skip: usize, to: &mut [u8]) {
        self.memory.read(self.offset + skip, to);
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.memory.loans.fetch_sub(1, Ordering::Release);
    }
}

impl SharedMemory {
    /// Takes the best pages from `best` to `worst` that can be had, and faults them in on this thread's NUMA node.
    pub fn reserve(len: usize, best: Pages, worst: Pages) -> io::Result<Self> {
        Pages::first_that_works(best, worst, |pages| {
            let mapping = Mapping::new(len, pages)?;
            mapping.populate()?;
            Ok(Self { mapping, file: None, len, loans: CachePadded::default() })
        })
    }

    /// The same, with a [file](Self::file) if the limits on the number and the size of files allow one.
    pub fn reserve_in_file(len: usize, best: Pages, worst: Pages) -> io::Result<Self> {
        if !MemoryFile::is_affordable(len) {
            return Self::reserve(len, best, worst);
        }
        Pages::first_that_works(best, worst, |pages| {
            let (file, mapping) = MemoryFile::create(len, pages)?;
            Ok(Self { mapping, file: Some(file), len, loans: CachePadded::default() })
        })
    }

    /// The memory that another process has, with what that has written to it.
    pub fn of_file(file: OwnedFd, len: usize, pages: Pages) -> io::Result<Self> {
        let (file, mapping) = MemoryFile::open(file, len, pages)?;
        Ok(Self { mapping, file: Some(file), len, loans: CachePadded::default() })
    }

    /// For [`Self::of_file`].
    pub fn file(&self) -> Option<BorrowedFd<'_>> {
        self.file.as_ref().map(AsFd::as_fd)
    }

    pub fn pages(&self) -> Pages {
        self.mapping.pages
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.len
    }

    /// Where a range starts, for a card.
    ///
    /// # Panics
    /// If the range does not lie inside the memory.
    #[inline]
    pub fn pointer(&self, offset: usize, len: usize) -> *mut c_void {
        assert!(offset <= self.len && len <= self.len - offset);
        self.mapping.start().wrapping_add(offset).cast()
    }

    /// The caller's side must keep the memory until the loan has ended, or that would unmap it.
    pub fn lend(self: &Arc<Self>, offset: usize) -> Loan {
        self.loans.fetch_add(1, Ordering::SeqCst);
        Loan { memory: self.clone(), offset }
    }

    #[inline]
    pub fn is_lent(&self) -> bool {
        self.loans.load(Ordering::SeqCst) > 0
    }

    /// Starts to bring these bytes into this CPU's cache, and does not wait for them.
    #[inline]
    pub fn prefetch(&self, offset: usize, len: usize) {
        /// The least that any disk reads, so that the loop needs few branches.
        const STEP: usize = 512;
        let start = self.pointer(offset, len);
        for step in 0..len / STEP {
            for line in 0..STEP / CACHE_LINE {
                prefetch_line(start.wrapping_byte_add(step * STEP + line * CACHE_LINE));
            }
        }
    }

    /// Looks up this byte's page, which in a virtual machine can take as long as fetching all of it.
    #[inline]
    pub fn find_page(&self, offset: usize) {
        prefetch_line(self.pointer(offset, 1));
    }

    #[inline(always)]
    pub fn read(&self, offset: usize, to: &mut [u8]) {
        // SAFETY: `pointer` checked the range, and no slice points into this memory, so `to` lies elsewhere.
        unsafe { opaque(&COPY)(to.as_mut_ptr().cast(), self.pointer(offset, to.len()), to.len()) };
    }

    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: as in `read`.
        unsafe { opaque(&COPY)(self.pointer(offset, bytes.len()), bytes.as_ptr().cast(), bytes.len()) };
    }

    pub fn zero(&self, offset: usize, len: usize) {
        // SAFETY: `pointer` checked the range, and no slice points into this memory.
        unsafe { opaque(&FILL)(self.pointer(offset, len), 0, len) };
    }
}
