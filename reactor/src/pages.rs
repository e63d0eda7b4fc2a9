//! Anonymous mappings, on the best pages that can be had.

use std::io;

use memmap2::{Advice, MmapOptions, MmapRaw};
use schemars::JsonSchema;
use serde::Serialize;

const HUGE_PAGE_SHIFT: u8 = 21;
/// A multiple of every base page size in use.
pub(crate) const PLAIN_PAGE_BYTES: usize = 64 << 10;

/// What backs memory, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Pages {
    Hugetlb,
    Transparent,
    Plain,
}

impl Pages {
    pub const HUGE_BYTES: usize = 2 << 20;

    /// The first that `make` succeeds with, from `best` to `worst`, or its last error.
    pub(crate) fn first_that_works<T>(best: Self, worst: Self, make: impl Fn(Self) -> io::Result<T>) -> io::Result<T> {
        let mut outcome = Err(io::ErrorKind::InvalidInput.into());
        for pages in [Self::Hugetlb, Self::Transparent, Self::Plain] {
            if outcome.is_err() && (best..=worst).contains(&pages) {
                outcome = make(pages);
            }
        }
        outcome
    }

    /// How much is mapped for `len` bytes.
    pub fn round_up(self, len: usize) -> io::Result<usize> {
        let unit = if self == Self::Plain { PLAIN_PAGE_BYTES } else { Self::HUGE_BYTES };
        len.max(1).checked_next_multiple_of(unit).ok_or(io::ErrorKind::OutOfMemory.into())
    }
}

pub(crate) fn check_transparent_pages() -> io::Result<()> {
    let setting = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled")?;
    if setting.contains("[never]") { Err(io::ErrorKind::Unsupported.into()) } else { Ok(()) }
}

/// Zeroed and page-aligned. Dropping it unmaps it.
pub(crate) struct Mapping {
    pub map: MmapRaw,
    /// Slack at the start, which lets the rest begin on a huge page.
    pub skip: usize,
    pub bytes: usize,
    pub pages: Pages,
}

impl Mapping {
    pub fn new(len: usize, pages: Pages) -> io::Result<Self> {
        let bytes = pages.round_up(len)?;
        let mut options = MmapOptions::new();
        let map = match pages {
            Pages::Hugetlb => options.len(bytes).huge(Some(HUGE_PAGE_SHIFT)).map_anon()?,
            Pages::Transparent => {
                check_transparent_pages()?;
                let map = options.len(bytes.saturating_add(Pages::HUGE_BYTES)).map_anon()?;
                map.advise(Advice::HugePage)?;
                map
            }
            Pages::Plain => {
                let map = options.len(bytes).map_anon()?;
                // Or a kernel that always uses hugepages would fault in 2 MiB for a byte. One without them refuses this.
                let _ = map.advise(Advice::NoHugePage);
                map
            }
        };
        let skip = if pages == Pages::Transparent { map.as_ptr().align_offset(Pages::HUGE_BYTES) } else { 0 };
        Ok(Self { map: map.into(), skip, bytes, pages })
    }

    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.map.as_mut_ptr().wrapping_add(self.skip)
    }

    /// Faults it in on this thread's NUMA node. Unlike touching it, this reports capped hugepages as an error and not as
    /// SIGBUS.
    pub fn populate(&self) -> io::Result<()> {
        self.map.advise_range(Advice::PopulateWrite, self.skip, self.bytes)
    }
}
