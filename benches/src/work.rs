//! Chooses one connection's requests, and knows their data.

use std::ops::Range;

use tiderace_reactor::wide;

use super::pattern::{self, Ledger, Random};
use super::{Load, Sizes};

/// One read or write, as a program would ask for it. It is several commands if the target cannot move it at once.
#[derive(Clone, Copy, Debug)]
pub(super) struct Request {
    pub offset: u64,
    pub len: u32,
    pub writes: bool,
}

pub(super) struct Work {
    sizes: Sizes,
    piece_bytes: u64,
    write_percent: u8,
    sequential: bool,
    /// The bytes of the disk that it uses.
    part: Range<u64>,
    /// Where sequential work goes on.
    cursor: u64,
    /// What has yet to get its first write. Empty without a ledger.
    unfilled: Range<u64>,
    /// A request that waits for a free place. Drawing another would favour the small sizes.
    waiting: Option<Request>,
    random: Random,
    ledger: Option<Ledger>,
    /// What every write sends, or with a ledger, the contents at hand.
    data: Vec<u8>,
}

impl Work {
    pub fn new(load: &Load, part: Range<u64>) -> Self {
        let salt = uuid::Uuid::new_v4().as_u64_pair().1;
        let piece_bytes = load.sizes.piece_bytes();
        Self {
            sizes: load.sizes.clone(),
            piece_bytes: piece_bytes.into(),
            write_percent: load.write_percent,
            sequential: load.sequential,
            cursor: part.start,
            unfilled: if load.verify { part.clone() } else { 0..0 },
            waiting: None,
            random: Random(salt),
            ledger: load.verify.then(|| Ledger::new(&part, piece_bytes, salt)),
            part,
            data: Vec::new(),
        }
    }

    pub fn is_filling(&self) -> bool {
        !self.unfilled.is_empty()
    }

    #[inline]
    fn draw(&mut self) -> Request {
        if self.is_filling() {
            let left = u32::try_from(self.unfilled.end - self.unfilled.start).unwrap_or(u32::MAX);
            let request = Request { offset: self.unfilled.start, len: left.min(self.sizes.largest()), writes: true };
            self.unfilled.start += u64::from(request.len);
            return request;
        }
        let writes = self.random.below(100) < self.write_percent.into();
        let len = self.sizes.draw(&mut self.random);
        let last_offset = self.part.end - u64::from(len);
        if self.sequential {
            let offset = if self.cursor <= last_offset { self.cursor } else { self.part.start };
            self.cursor = offset + u64::from(len);
            return Request { offset, len, writes };
        }
        let places = (last_offset - self.part.start) / self.piece_bytes + 1;
        Request { offset: self.part.start + self.random.below(places) * self.piece_bytes, len, writes }
    }

    /// `None` while the next request would overlap one that is in flight, if that would spoil the verification.
    #[inline]
    pub fn begin(&mut self) -> Option<Request> {
        let request = self.waiting.take().unwrap_or_else(|| self.draw());
        let Some(ledger) = &mut self.ledger else { return Some(request) };
        let place = if self.sequential {
            ledger.is_free(request.offset, request.len).then_some(request.offset)
        } else {
            ledger.find_free(request.offset, request.len)
        };
        let Some(offset) = place else {
            self.waiting = Some(request);
            return None;
        };
        ledger.begin(offset, request.len, request.writes);
        Some(Request { offset, ..request })
    }

    #[inline]
    pub fn end(&mut self, request: Request) {
        if let Some(ledger) = &mut self.ledger {
            ledger.end(request.offset, request.len);
        }
    }

    /// What a write that has begun sends for these bytes of the disk.
    #[inline]
    pub fn data(&mut self, offset: u64, len: u32) -> &[u8] {
        let len = wide(len);
        if let Some(ledger) = &self.ledger {
            return ledger.contents(offset, len, &mut self.data);
        }
        if self.data.len() < len {
            self.data.resize(len, 0);
            pattern::fill(&mut self.data, self.random.0, 0, 0);
        }
        &self.data[..len]
    }

    /// The first byte of the disk at which `read` differs from what was written, if that is known.
    #[inline]
    pub fn first_difference(&mut self, offset: u64, read: &[u8]) -> Option<u64> {
        let written = self.ledger.as_ref()?.contents(offset, read.len(), &mut self.data);
        if written == read {
            return None;
        }
        let index = written.iter().zip(read).position(|(written, read)| written != read)?;
        Some(offset + index as u64)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn work(sizes: &str, verify: bool) -> Work {
        let load = Load::new(Sizes::parse(sizes).unwrap(), 4, Duration::ZERO);
        Work::new(&Load { sequential: true, verify, ..load }, 8192..18432)
    }

    #[test]
    fn sequential_work_leaves_no_gap_and_starts_over_at_the_end_of_its_part() {
        let mut work = work("1k,3k", false);
        let mut next = 8192;
        for _ in 0..100 {
            let request = work.begin().unwrap();
            let fits = next + u64::from(request.len) <= 18432;
            assert_eq!(request.offset, if fits { next } else { 8192 });
            next = request.offset + u64::from(request.len);
        }
    }

    #[test]
    fn a_verified_part_is_filled_to_its_end_and_nothing_overtakes_that() {
        let mut work = work("1k,4k", true);
        let fills = Vec::from_iter(std::iter::from_fn(|| work.begin()));
        let written = Vec::from_iter(fills.iter().map(|it| (it.offset, it.len, it.writes)));
        assert_eq!(written, [(8192, 4096, true), (12288, 4096, true), (16384, 2048, true)]);
        work.end(fills[0]);
        assert_eq!(work.begin().unwrap().offset, 8192);
    }
}
