//! Joins requests that follow one another in an image, since an OSD takes nearly as long for one chunk as for several.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tiderace_reactor::CHUNK_BYTES;

use crate::backends::{BlockRequest, DiskOp};

/// That of an RBD object, unless the image says otherwise.
const LONGEST_RUN_BYTES: u64 = 4 << 20;
/// How long the start of a command waits for its rest, which may be behind 8 MiB of writes on a link of 10 Gbit/s.
/// That command could not end any sooner, but one that overlaps it waits too.
const REST_WITHIN: Duration = Duration::from_millis(10);

struct Run<Image> {
    image: Arc<Image>,
    /// Never empty.
    requests: Vec<BlockRequest>,
    deadline: Instant,
}

impl<Image> Run<Image> {
    fn last(&self) -> &BlockRequest {
        &self.requests[self.requests.len() - 1]
    }

    fn may_end_at(&self, end: u64) -> bool {
        end - self.requests[0].op().bytes().start <= LONGEST_RUN_BYTES
    }

    fn is_followed_by(&self, op: DiskOp) -> bool {
        let last = self.last().op();
        let is_alike = matches!(
            (last, op),
            (DiskOp::Read { .. }, DiskOp::Read { .. }) | (DiskOp::Write { .. }, DiskOp::Write { .. })
        );
        is_alike && op.bytes().start == last.bytes().end && self.may_end_at(op.bytes().end)
    }

    fn awaits_more(&self) -> bool {
        self.last().is_continued() && self.may_end_at(self.last().op().bytes().end + u64::from(CHUNK_BYTES))
    }
}

/// The runs that have not been started, oldest first.
pub(super) struct Runs<Image>(Vec<Run<Image>>);

impl<Image> Runs<Image> {
    pub fn new() -> Self {
        Self(Vec::new())
    }

    pub fn add(&mut self, image: Arc<Image>, request: BlockRequest, now: Instant) {
        match self.0.iter_mut().rfind(|run| Arc::ptr_eq(&run.image, &image) && run.is_followed_by(request.op())) {
            Some(run) => run.requests.push(request),
            None => self.0.push(Run { image, requests: vec![request], deadline: now + REST_WITHIN }),
        }
    }

    pub fn take_ready(&mut self, now: Instant) -> impl Iterator<Item = (Arc<Image>, Vec<BlockRequest>)> {
        let ready = self.0.extract_if(.., move |run| !run.awaits_more() || now >= run.deadline);
        ready.map(|run| (run.image, run.requests))
    }

    /// When the next one stops waiting.
    pub fn deadline(&self) -> Option<Instant> {
        self.0.first().map(|run| run.deadline)
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use tiderace_reactor::{Accounts, Payer, Pool, Region, Want};

    use super::*;

    struct Submitter {
        runs: Runs<char>,
        images: [Arc<char>; 2],
        pool: Pool,
        now: Instant,
    }

    impl Submitter {
        fn new() -> Self {
            let accounts = Accounts { connections: 1, volumes: 1, targets: 1 };
            let pool = Pool::new(Region::on_demand(16 << 20).unwrap(), accounts);
            Self { runs: Runs::new(), images: ['a', 'b'].map(Arc::new), pool, now: Instant::now() }
        }

        fn add(&mut self, image: usize, op: DiskOp, is_continued: bool) {
            let buffer = self.pool.take(Want { bytes: 0, payer: Payer::default(), arriving: false }).unwrap();
            let request = BlockRequest { id: 0, op, buffer, retried_after: None, is_continued };
            self.runs.add(self.images[image].clone(), request, self.now);
        }

        /// The image and the chunks of each run that starts now.
        fn started(&mut self) -> Vec<(char, Range<u64>)> {
            let mut started = Vec::new();
            for (image, requests) in self.runs.take_ready(self.now) {
                let first = requests[0].op().bytes().start / u64::from(CHUNK_BYTES);
                started.push((*image, first..first + requests.len() as u64));
                requests.into_iter().for_each(|request| self.pool.give(request.buffer));
            }
            started
        }
    }

    fn write(chunk: u64) -> DiskOp {
        DiskOp::Write { offset: chunk * u64::from(CHUNK_BYTES), skip: 0, len: CHUNK_BYTES, fua: false }
    }

    fn read(chunk: u64) -> DiskOp {
        DiskOp::Read { offset: chunk * u64::from(CHUNK_BYTES), skip: 0, len: CHUNK_BYTES }
    }

    #[test]
    fn only_neighbours_of_one_kind_in_one_image_are_joined() {
        let mut submitter = Submitter::new();
        for (image, op) in [(0, read(0)), (1, read(1)), (0, read(1)), (0, write(2)), (0, write(4)), (0, write(3))] {
            submitter.add(image, op, false);
        }
        assert_eq!(submitter.started(), [('a', 0..2), ('b', 1..2), ('a', 2..4), ('a', 4..5)]);
    }

    #[test]
    fn writes_whose_parts_come_mixed_wait_for_their_own_and_hold_up_no_other() {
        let mut submitter = Submitter::new();
        submitter.add(0, write(0), true);
        submitter.add(0, write(8), true);
        submitter.add(0, read(20), false);
        assert_eq!(submitter.started(), [('a', 20..21)]);
        submitter.add(0, write(1), true);
        submitter.add(0, write(9), false);
        assert_eq!(submitter.started(), [('a', 8..10)]);
        submitter.add(0, write(2), false);
        assert_eq!(submitter.started(), [('a', 0..3)]);
        assert_eq!(submitter.runs.deadline(), None);
    }

    #[test]
    fn a_write_whose_rest_does_not_come_starts_at_its_first_deadline() {
        let mut submitter = Submitter::new();
        let deadline = submitter.now + REST_WITHIN;
        submitter.add(0, write(0), true);
        submitter.now += REST_WITHIN / 2;
        submitter.add(0, write(1), true);
        assert_eq!((submitter.started(), submitter.runs.deadline()), (vec![], Some(deadline)));
        submitter.now = deadline;
        assert_eq!(submitter.started(), [('a', 0..2)]);
    }

    #[test]
    fn a_run_that_is_as_long_as_an_object_waits_for_nothing() {
        let mut submitter = Submitter::new();
        (0..33).for_each(|chunk| submitter.add(0, write(chunk), true));
        assert_eq!(submitter.started(), [('a', 0..32)]);
    }
}
