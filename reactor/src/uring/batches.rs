//! Gathers what a core starts on one file, and chooses who submits it.
//!
//! A submitter costs two switches of the CPU for a whole batch, and as many for the completions. One of the kernel's
//! workers costs less to wake, but more for each operation. So long batches and whole chunks go to the first, and the
//! rest to the second. Batches grow long just when the core has little time to spare.

use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;

use super::queue::Queue;
use super::submitter::Submitter;
use crate::{Buffer, CHUNK_BYTES, Completion, DiskOp, Doorbell, Errno, Route, resident};

/// So many files at a time can have long batches in their disks, or be stuck with them.
const SUBMITTERS: usize = 4;
const SHORTEST_BATCH: usize = 8;

pub(super) struct Batches {
    submitters: Vec<Submitter>,
    /// Whose operations are being gathered.
    disk: RawFd,
    gathered: Vec<(DiskOp, u32, Buffer)>,
    /// The submitter that has taken the start of this batch.
    chosen: Option<usize>,
    /// A whole chunk has been started since the last submission.
    has_chunks: bool,
}

impl Batches {
    pub fn new() -> Self {
        Self { submitters: Vec::new(), disk: -1, gathered: resident(SHORTEST_BATCH), chosen: None, has_chunks: false }
    }

    pub fn start_submitters(&mut self, bell: &Arc<Doorbell>) -> io::Result<()> {
        for _ in 0..SUBMITTERS {
            self.submitters.push(Submitter::start(bell.clone())?);
        }
        Ok(())
    }

    /// `workers` is the ring whose kernel workers take what no submitter does.
    #[inline]
    pub fn add(&mut self, disk: RawFd, op: DiskOp, request: u32, buffer: Buffer, workers: &mut Queue) {
        if disk != self.disk {
            self.end_batch(workers);
            self.disk = disk;
        }
        if let Some(index) = self.chosen {
            self.submitters[index].queue.start(disk, op, Route::Batched, request, buffer);
            return;
        }
        self.gathered.push((op, request, buffer));
        let is_chunk = op.bytes().end - op.bytes().start >= CHUNK_BYTES.into();
        self.has_chunks |= is_chunk;
        if is_chunk || self.gathered.len() == SHORTEST_BATCH {
            self.chosen = self.choose_submitter();
            self.pass_on(workers);
        }
    }

    /// A file never gets a second submitter, so a stuck one leaves the others free.
    fn choose_submitter(&mut self) -> Option<usize> {
        let serving = self.submitters.iter().position(|it| it.disk == self.disk);
        let index = serving.or_else(|| self.submitters.iter().position(|it| it.queue.in_flight() == 0))?;
        let submitter = &mut self.submitters[index];
        submitter.disk = self.disk;
        (!submitter.is_busy()).then_some(index)
    }

    fn pass_on(&mut self, workers: &mut Queue) {
        let (queue, route) = match self.chosen {
            Some(index) => (&mut self.submitters[index].queue, Route::Batched),
            None => (workers, Route::Worker),
        };
        for (op, request, buffer) in self.gathered.drain(..) {
            queue.start(self.disk, op, route, request, buffer);
        }
    }

    #[inline]
    pub fn end_batch(&mut self, workers: &mut Queue) {
        if !self.gathered.is_empty() {
            self.pass_on(workers);
        }
        self.chosen = None;
    }

    #[inline]
    pub fn has_chunks(&self) -> bool {
        self.has_chunks
    }

    #[inline]
    pub fn submit(&mut self) {
        self.has_chunks = false;
        for submitter in &mut self.submitters {
            submitter.submit();
        }
    }

    #[inline]
    pub fn next_completion(&mut self) -> Option<(Completion, Result<u32, Errno>)> {
        self.submitters.iter_mut().filter(|it| it.queue.in_flight() > 0).find_map(|it| it.queue.next_completion())
    }
}
