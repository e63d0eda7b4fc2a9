//! A back end in memory. Cores use it while it grows, so it grows by a further segment and never moves.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use tiderace_reactor::{Loan, Pages, SharedMemory, wide};

use super::{Backend, BlockCompletion, BlockRequest, Capabilities, Channel, DiskOp, Disks, Settings};
use crate::stripes::Stripes;

/// Clones share the memory. Nothing here keeps a read from seeing half of a write: the block layer's locks do.
#[derive(Clone)]
pub(crate) struct Ram {
    first: Arc<SharedMemory>,
    further: Vec<Arc<SharedMemory>>,
    worst_allowed: Pages,
}

pub(super) fn open(settings: Settings) -> io::Result<Ram> {
    Ram::new(settings.bytes, settings.worst_pages)
}

/// A huge page would be mostly wasted on a segment that is smaller.
fn best_pages(bytes: u64, worst: Pages) -> Pages {
    if bytes < Pages::HUGE_BYTES as u64 { worst } else { Pages::Hugetlb }
}

/// The memory that a RAM volume of this size takes at most, or growing one by this much.
pub fn ram_footprint(bytes: u64, worst: Pages) -> u64 {
    /// Its locks, and about what the config and the cores keep for any volume.
    const OVERHEAD_BYTES: usize = size_of::<Stripes>() + (8 << 10);
    let mapped = usize::try_from(bytes).ok().and_then(|len| best_pages(bytes, worst).round_up(len).ok());
    mapped.map_or(u64::MAX, |mapped| mapped.saturating_add(OVERHEAD_BYTES) as u64)
}

fn reserve(bytes: u64, worst: Pages) -> io::Result<Arc<SharedMemory>> {
    let len = usize::try_from(bytes).map_err(|_| io::ErrorKind::OutOfMemory)?;
    SharedMemory::reserve_in_file(len, best_pages(bytes, worst), worst).map(Arc::new)
}

#[inline]
pub(crate) fn range(offset: u64, len: usize) -> Range<usize> {
    let start = usize::try_from(offset).expect("a RAM volume fits the address space");
    start..start + len
}

impl Ram {
    pub fn new(bytes: u64, worst_allowed: Pages) -> io::Result<Self> {
        Ok(Self { first: reserve(bytes, worst_allowed)?, further: Vec::new(), worst_allowed })
    }

    /// `None` if there is no segment.
    pub fn of_segments(segments: Vec<SharedMemory>, worst_allowed: Pages) -> Option<Self> {
        let mut segments = segments.into_iter().map(Arc::new);
        Some(Self { first: segments.next()?, further: segments.collect(), worst_allowed })
    }

    pub fn segments(&self) -> impl Iterator<Item = &Arc<SharedMemory>> {
        std::iter::once(&self.first).chain(&self.further)
    }

    /// Of the segments that are large enough for a huge page.
    pub fn worst_pages(&self) -> Option<Pages> {
        self.segments().filter(|segment| segment.bytes() >= Pages::HUGE_BYTES).map(|segment| segment.pages()).max()
    }

    /// Calls `visit` with each segment that holds some of `bytes`, the offset in it, and which part of `bytes` that is.
    #[inline(always)]
    fn for_each_part(&self, bytes: Range<usize>, mut visit: impl FnMut(&SharedMemory, usize, Range<usize>)) {
        if bytes.end <= self.first.bytes() {
            visit(&self.first, bytes.start, 0..bytes.len());
        } else {
            self.for_each_far_part(bytes, &mut visit);
        }
    }

    #[inline(never)]
    fn for_each_far_part(&self, bytes: Range<usize>, visit: &mut dyn FnMut(&SharedMemory, usize, Range<usize>)) {
        let mut start = 0;
        for segment in self.segments() {
            let from = bytes.start.max(start);
            let to = bytes.end.min(start + segment.bytes());
            if from < to {
                visit(segment, from - start, from - bytes.start..to - bytes.start);
            }
            start += segment.bytes();
        }
    }

    #[inline(always)]
    pub fn read(&self, offset: u64, to: &mut [u8]) {
        self.for_each_part(
            range(offset, to.len()),
            #[inline(always)]
            |segment, at, part| segment.read(at, &mut to[part]),
        );
    }

    #[inline]
    pub fn write(&self, offset: u64, bytes: &[u8]) {
        self.for_each_part(range(offset, bytes.len()), |segment, at, part| segment.write(at, &bytes[part]));
    }

    pub fn zero(&self, offset: u64, len: usize) {
        self.for_each_part(range(offset, len), |segment, at, part| segment.zero(at, part.len()));
    }

    /// `None` if the bytes lie in two segments.
    pub fn lend(&self, bytes: Range<usize>) -> Option<Loan> {
        let mut offset = bytes.start;
        for segment in self.segments() {
            if offset < segment.bytes() {
                return (bytes.len() <= segment.bytes() - offset).then(|| segment.lend(offset));
            }
            offset -= segment.bytes();
        }
        None
    }

    /// Whether anything is lent from the segments that hold these bytes.
    #[inline]
    pub fn is_lent(&self, bytes: Range<usize>) -> bool {
        let mut is_lent = false;
        self.for_each_part(bytes, |segment, _, _| is_lent |= segment.is_lent());
        is_lent
    }

    #[inline]
    pub fn prefetch(&self, offset: u64, len: usize) {
        self.for_each_part(range(offset, len), |segment, at, part| segment.prefetch(at, part.len()));
    }

    #[inline]
    pub fn find_page(&self, offset: u64) {
        self.for_each_part(range(offset, 1), |segment, at, _| segment.find_page(at));
    }
}

impl Backend for Ram {
    fn bytes(&self) -> u64 {
        self.segments().map(|segment| segment.bytes() as u64).sum()
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { fua: true, discard: true, write_zeroes: true, ..Capabilities::default() }
    }

    fn channel(self: Arc<Self>) -> io::Result<Box<dyn Channel>> {
        Ok(Box::new(RamChannel { ram: self, ended: VecDeque::with_capacity(BlockRequest::MAX_IN_FLIGHT) }))
    }

    /// Gives a new back end, so that a change which is given up frees the memory that it has added.
    fn grow(self: Arc<Self>, bytes: u64) -> io::Result<Arc<dyn Backend>> {
        let mut grown = Self::clone(&self);
        if bytes > self.bytes() {
            grown.further.push(reserve(bytes - self.bytes(), self.worst_allowed)?);
        }
        Ok(Arc::new(grown))
    }
}

/// For a back end that is stacked on RAM. A RAM volume itself takes the shorter way of [`crate::memory`].
struct RamChannel {
    ram: Arc<Ram>,
    ended: VecDeque<BlockCompletion>,
}

impl Channel for RamChannel {
    fn submit(&mut self, mut request: BlockRequest, _: &mut dyn Disks) {
        match request.op() {
            DiskOp::Read { offset, .. } => self.ram.read(offset, request.data()),
            DiskOp::Write { offset, .. } => self.ram.write(offset, request.data()),
            DiskOp::Zero { offset, len, .. } => self.ram.zero(offset, wide(len)),
            DiskOp::Flush => {}
        }
        self.ended.push_back(request.end(Ok(())));
    }

    fn poll(&mut self) -> Option<BlockCompletion> {
        self.ended.pop_front()
    }
}
