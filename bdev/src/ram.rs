//! A RAM volume's memory. Cards and sockets hold its addresses, so it grows by a further segment and never moves.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use tiderace_reactor::{Pages, Region, Span};

use crate::turnstile::Turnstile;

/// Clones share the memory.
#[derive(Clone)]
pub(crate) struct Ram {
    first: Arc<Region>,
    further: Vec<Arc<Region>>,
    pub turnstile: Arc<Turnstile>,
}

fn reserve(bytes: u64, worst: Pages) -> io::Result<Arc<Region>> {
    let bytes = usize::try_from(bytes).map_err(|_| io::ErrorKind::OutOfMemory)?;
    Region::reserve(bytes, Pages::Hugetlb, worst).map(Arc::new)
}

impl Ram {
    pub fn new(bytes: u64, worst: Pages, cores: usize) -> io::Result<Self> {
        Ok(Self { first: reserve(bytes, worst)?, further: Vec::new(), turnstile: Turnstile::new(cores).into() })
    }

    pub fn grown_by(&self, bytes: u64, worst: Pages) -> io::Result<Self> {
        let mut grown = self.clone();
        grown.further.push(reserve(bytes, worst)?);
        Ok(grown)
    }

    pub fn segments(&self) -> impl Iterator<Item = &Region> {
        std::iter::once(&self.first).chain(&self.further).map(Arc::as_ref)
    }

    /// Each segment that holds some of a range, with the offset in it, and which part of the range that is.
    fn parts(&self, offset: usize, len: usize) -> impl Iterator<Item = (&Region, usize, Range<usize>)> {
        let mut end = 0;
        self.segments().filter_map(move |segment| {
            let start = end;
            end += segment.whole().len();
            let (from, to) = (offset.max(start), (offset + len).min(end));
            (from < to).then(|| (segment, from - start, from - offset..to - offset))
        })
    }

    /// `None` for a range that lies in two segments.
    #[inline]
    pub fn span(&self, offset: usize, len: usize) -> Option<Span> {
        if offset + len <= self.first.whole().len() {
            Some(self.first.span(offset, len))
        } else {
            self.far_span(offset, len)
        }
    }

    #[inline(never)]
    fn far_span(&self, offset: usize, len: usize) -> Option<Span> {
        self.parts(offset, len)
            .next()
            .filter(|(.., part)| part.len() == len)
            .map(|(segment, at, _)| segment.span(at, len))
    }

    pub fn read(&self, offset: usize, to: &mut [u8]) {
        self.parts(offset, to.len())
            .for_each(|(segment, at, part)| segment.span(at, part.len()).copy_to(&mut to[part]));
    }

    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        if offset + bytes.len() <= self.first.whole().len() {
            self.first.write(offset, bytes)
        } else {
            self.write_far(offset, bytes)
        }
    }

    #[inline(never)]
    fn write_far(&self, offset: usize, bytes: &[u8]) {
        self.parts(offset, bytes.len()).for_each(|(segment, at, part)| segment.write(at, &bytes[part]));
    }

    pub fn zero(&self, offset: usize, len: usize) {
        self.parts(offset, len).for_each(|(segment, at, part)| segment.zero(at, part.len()));
    }
}
