//! Memory that kernels and cards may hold pointers into.
//!
//! A mapping is never unmapped. A dropped [`Region`] gives its pages back to the kernel and keeps its addresses for
//! the next region of that size, so a [`Span`] needs no lifetime: at worst it reads the wrong bytes.

#![allow(unsafe_code)]

use std::io;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};

use memmap2::MmapOptions;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous};
use serde::Serialize;

const HUGE_PAGE_BYTES: usize = 2 << 20;
const HUGE_PAGE_SHIFT: u8 = 21;
/// A multiple of every base page size in use.
const PLAIN_PAGE_BYTES: usize = 64 << 10;

/// What backs a region, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Pages {
    Hugetlb,
    Transparent,
    Plain,
}

/// A small number that names a region, for tables of registration keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RegionId(u32);

impl RegionId {
    #[inline]
    pub fn index(self) -> usize {
        crate::wide(self.0)
    }
}

#[derive(Clone, Copy)]
struct Mapping {
    start: NonNull<u8>,
    bytes: usize,
    pages: Pages,
    id: RegionId,
}

// SAFETY: a mapping is only an address range that stays valid for ever; `Region` governs access to it.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

struct Mappings {
    spare: Vec<Mapping>,
    made: u32,
}

static MAPPINGS: Mutex<Mappings> = Mutex::new(Mappings { spare: Vec::new(), made: 0 });

impl Mapping {
    fn obtain(bytes: usize, pages: Pages) -> io::Result<Self> {
        let unit = if pages == Pages::Plain { PLAIN_PAGE_BYTES } else { HUGE_PAGE_BYTES };
        let bytes = bytes.max(1).checked_next_multiple_of(unit).ok_or(io::ErrorKind::OutOfMemory)?;
        let mut all = MAPPINGS.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(found) = all.spare.iter().position(|spare| spare.bytes == bytes && spare.pages == pages) {
            return Ok(all.spare.swap_remove(found));
        }
        let start = Self::map(bytes, pages)?;
        all.made += 1;
        Ok(Self { start, bytes, pages, id: RegionId(all.made - 1) })
    }

    fn map(bytes: usize, pages: Pages) -> io::Result<NonNull<u8>> {
        let mut options = MmapOptions::new();
        let mut map = match pages {
            Pages::Hugetlb => options.len(bytes).huge(Some(HUGE_PAGE_SHIFT)).map_anon()?,
            Pages::Transparent => {
                let setting = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled")?;
                if setting.contains("[never]") {
                    return Err(io::ErrorKind::Unsupported.into());
                }
                // The slack lets the region start on a huge page.
                let map = options.len(bytes.saturating_add(HUGE_PAGE_BYTES)).map_anon()?;
                map.advise(memmap2::Advice::HugePage)?;
                map
            }
            Pages::Plain => options.len(bytes).map_anon()?,
        };
        let skip = if pages == Pages::Transparent { map.as_ptr().align_offset(HUGE_PAGE_BYTES) } else { 0 };
        let start = NonNull::from(&mut map[skip..]).cast();
        std::mem::forget(map);
        Ok(start)
    }

    fn advise(&self, advice: Advice) -> io::Result<()> {
        // SAFETY: the range is one of our mappings. Populating changes no byte, and pages are given back only by
        // `Region::drop`, when no slice of them is alive.
        Ok(unsafe { madvise(self.start.as_ptr().cast(), self.bytes, advice) }?)
    }
}

/// Zeroed, page-aligned memory.
///
/// Through `&self` bytes are only copied in and out, as a disk's are: racing copies may mix, and that is all.
pub struct Region {
    mapping: Mapping,
    len: usize,
    retired: AtomicBool,
}

impl Region {
    /// Takes the best pages from `best` to `worst` that can be had, and faults them in on this thread's NUMA node.
    pub fn reserve(len: usize, best: Pages, worst: Pages) -> io::Result<Self> {
        let mut outcome = Err(io::ErrorKind::InvalidInput.into());
        for pages in [Pages::Hugetlb, Pages::Transparent, Pages::Plain] {
            if outcome.is_err() && (best..=worst).contains(&pages) {
                outcome = Mapping::obtain(len, pages).and_then(|mapping| {
                    let region = Self { mapping, len, retired: false.into() };
                    // Unlike touching them, this reports capped hugepages as an error and not as SIGBUS.
                    mapping.advise(Advice::LinuxPopulateWrite).map(|()| region)
                });
            }
        }
        outcome
    }

    /// Plain pages that are faulted in when first used.
    pub fn on_demand(len: usize) -> io::Result<Self> {
        let region = Self { mapping: Mapping::obtain(len, Pages::Plain)?, len, retired: false.into() };
        // A mapping's first fault takes the process's memory lock, and so must not be left to a data core.
        region.zero(0, len.min(1));
        Ok(region)
    }

    /// Keeps its addresses from any later region, for memory that a card or socket may still read after the drop.
    pub fn retire(&self) {
        self.retired.store(true, Ordering::Relaxed);
    }

    pub fn pages(&self) -> Pages {
        self.mapping.pages
    }

    pub fn whole(&self) -> Span {
        self.span(0, self.len)
    }

    #[inline]
    pub fn span(&self, offset: usize, len: usize) -> Span {
        Span { start: self.mapping.start, len: self.len, region: self.mapping.id }.part(offset, len)
    }

    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        let to = self.span(offset, bytes.len());
        // SAFETY: `span` checked the range. No slice of this region is alive while it is shared (see `slice`).
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), to.as_ptr(), bytes.len()) }
    }

    pub fn zero(&self, offset: usize, len: usize) {
        // SAFETY: as in `write`.
        unsafe { ptr::write_bytes(self.span(offset, len).as_ptr(), 0, len) }
    }

    #[inline]
    pub fn slice(&mut self, offset: usize, len: usize) -> &mut [u8] {
        // SAFETY: `span` checked the range, and `&mut self` shuts out every other access through this region.
        unsafe { std::slice::from_raw_parts_mut(self.span(offset, len).as_ptr(), len) }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if *self.retired.get_mut() {
            let (Mapping { start, bytes, .. }, flags) =
                (self.mapping, MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE);
            // SAFETY: the range is this region's alone, no slice of it is alive, and it stays mapped, now as zeroes.
            // Unlike dropping the pages, this also ends a reservation of hugepages.
            _ = unsafe { mmap_anonymous(start.as_ptr().cast(), bytes, ProtFlags::READ, flags) };
            return;
        }
        // Pages that could not be dropped still hold data, and must not be handed to another owner.
        if self.mapping.advise(Advice::LinuxDontNeed).is_ok() {
            MAPPINGS.lock().unwrap_or_else(PoisonError::into_inner).spare.push(self.mapping);
        }
    }
}

/// Part of a region, by address: what a socket or card is told to send.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    start: NonNull<u8>,
    len: usize,
    region: RegionId,
}

// SAFETY: a span points into a mapping that is valid for ever, and only ever copies out of it.
unsafe impl Send for Span {}
// SAFETY: as for `Send`.
unsafe impl Sync for Span {}

impl Span {
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    #[inline]
    pub fn address(&self) -> u64 {
        self.start.as_ptr().expose_provenance() as u64
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub fn region(&self) -> RegionId {
        self.region
    }

    /// # Panics
    /// If the part does not lie inside the span.
    #[inline]
    pub fn part(&self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len && len <= self.len - offset);
        // SAFETY: the assertion keeps the offset inside the mapping.
        Self { start: unsafe { self.start.add(offset) }, len, region: self.region }
    }

    #[inline]
    pub fn copy_to(&self, to: &mut [u8]) {
        assert_eq!(to.len(), self.len);
        // SAFETY: the source stays mapped for ever and the lengths agree. `copy` allows an overlap.
        unsafe { ptr::copy(self.as_ptr(), to.as_mut_ptr(), self.len) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reused_mapping_holds_nothing_of_its_last_owner() {
        let len = 7 * PLAIN_PAGE_BYTES;
        let first = Region::reserve(len, Pages::Plain, Pages::Plain).unwrap();
        first.write(len - 6, b"secret");
        let address = first.whole().address();
        drop(first);
        let mut second = Region::on_demand(len).unwrap();
        assert_eq!(second.whole().address(), address);
        assert!(second.slice(0, len).iter().all(|&byte| byte == 0));
    }

    #[test]
    fn an_impossible_size_is_an_error() {
        assert!(Region::reserve(usize::MAX - 5, Pages::Hugetlb, Pages::Plain).is_err());
        assert!(Region::reserve(1 << 60, Pages::Hugetlb, Pages::Plain).is_err());
    }
}
