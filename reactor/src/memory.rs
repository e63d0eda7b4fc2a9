//! Memory that has one owner, and that kernels and cards may be given pointers into.
//!
//! It is never unmapped. A dropped [`Region`] gives its pages back to the kernel and keeps its addresses for the next
//! region of that size, so a kernel or card that still has a [`Span`] of it never meets the heap there.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::io;
use std::sync::{Mutex, PoisonError};

use rustix::mm::{Advice, madvise};

use crate::Pages;
use crate::pages::Mapping;

/// A small number that names a region, for tables of registration keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RegionId(u32);

impl RegionId {
    #[inline]
    pub fn index(self) -> usize {
        crate::wide(self.0)
    }
}

struct Mappings {
    /// By size. Each of tens of thousands of connections has a few.
    spare: BTreeMap<(usize, Pages), Vec<(&'static Mapping, RegionId)>>,
    made: u32,
}

static MAPPINGS: Mutex<Mappings> = Mutex::new(Mappings { spare: BTreeMap::new(), made: 0 });

/// Zeroed, page-aligned memory that only its owner reads and writes. Threads share a [`crate::SharedMemory`] instead.
///
/// ```
/// let mut region = tiderace_reactor::Region::on_demand(4096).unwrap();
/// let span = region.whole();
/// assert_eq!(region.slice(0, 4096).len(), span.len());
/// ```
///
/// Nothing writes to it through a shared reference:
///
/// ```compile_fail,E0599
/// let region = tiderace_reactor::Region::on_demand(4096).unwrap();
/// std::thread::scope(|scope| {
///     scope.spawn(|| region.write(0, b"one"));
///     scope.spawn(|| region.write(0, b"two"));
/// });
/// ```
///
/// And safe code cannot read it through a [`Span`], which may outlive a borrow:
///
/// ```compile_fail,E0133
/// let mut region = tiderace_reactor::Region::on_demand(4096).unwrap();
/// let span = region.whole();
/// span.copy_to(region.slice(0, 4096));
/// ```
pub struct Region {
    mapping: &'static Mapping,
    whole: Span,
}

impl Region {
    fn obtain(len: usize, pages: Pages) -> io::Result<Self> {
        let bytes = pages.round_up(len)?;
        let mut all = MAPPINGS.lock().unwrap_or_else(PoisonError::into_inner);
        let (mapping, id) = match all.spare.get_mut(&(bytes, pages)).and_then(Vec::pop) {
            Some(found) => found,
            None => {
                let mapping = Box::leak(Box::new(Mapping::new(len, pages)?));
                all.made += 1;
                (&*mapping, RegionId(all.made - 1))
            }
        };
        Ok(Self { mapping, whole: Span { start: mapping.start(), len, region: id } })
    }

    /// Takes the best pages from `best` to `worst` that can be had, and faults them in on this thread's NUMA node.
    pub fn reserve(len: usize, best: Pages, worst: Pages) -> io::Result<Self> {
        Pages::first_that_works(best, worst, |pages| {
            let region = Self::obtain(len, pages)?;
            region.mapping.populate()?;
            Ok(region)
        })
    }

    /// Plain pages that are faulted in when first used.
    pub fn on_demand(len: usize) -> io::Result<Self> {
        let mut region = Self::obtain(len, Pages::Plain)?;
        // A mapping's first fault takes the process's memory lock, and so must not be left to a data core.
        region.slice(0, len.min(1)).fill(0);
        Ok(region)
    }

    pub fn pages(&self) -> Pages {
        self.mapping.pages
    }

    #[inline]
    pub fn whole(&self) -> Span {
        self.whole
    }

    #[inline]
    pub fn span(&self, offset: usize, len: usize) -> Span {
        self.whole.part(offset, len)
    }

    #[inline]
    pub fn slice(&mut self, offset: usize, len: usize) -> &mut [u8] {
        // SAFETY: `span` checked the range. `&mut self` shuts out other slices, and using a span takes `unsafe`.
        unsafe { std::slice::from_raw_parts_mut(self.span(offset, len).as_ptr(), len) }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: the mapping is this region's alone, and no slice of it outlives the region.
        let dropped = unsafe { madvise(self.mapping.start().cast(), self.mapping.bytes, Advice::LinuxDontNeed) };
        // Pages that could not be dropped still hold data, and must not be handed to another owner.
        if dropped.is_ok() {
            let mut all = MAPPINGS.lock().unwrap_or_else(PoisonError::into_inner);
            let size = (self.mapping.bytes, self.mapping.pages);
            all.spare.entry(size).or_default().push((self.mapping, self.whole.region));
        }
    }
}

/// Part of a region, by address: what a kernel or card is told to use. It gives no right to the bytes.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    start: *mut u8,
    len: usize,
    region: RegionId,
}

// SAFETY: no safe function reads or writes through the pointer, so a span is only a number.
unsafe impl Send for Span {}
// SAFETY: as for `Send`.
unsafe impl Sync for Span {}

impl Span {
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.start
    }

    #[inline]
    pub fn address(&self) -> u64 {
        self.start.expose_provenance() as u64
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
        Self { start: self.start.wrapping_add(offset), len, region: self.region }
    }

    /// Reads it as a socket or card would.
    ///
    /// # Safety
    /// The memory's owner must have lent it out: nothing writes it or borrows it mutably during the call.
    pub unsafe fn copy_to(&self, to: &mut [u8]) {
        // SAFETY: the memory stays mapped for ever, and the caller keeps writers away.
        to.copy_from_slice(unsafe { std::slice::from_raw_parts(self.start, self.len) });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reused_mapping_holds_nothing_of_its_last_owner() {
        let len = 7 * crate::pages::PLAIN_PAGE_BYTES;
        let mut first = Region::reserve(len, Pages::Plain, Pages::Plain).unwrap();
        first.slice(len - 6, 6).copy_from_slice(b"secret");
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
