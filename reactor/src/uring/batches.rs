//! Gathers what a core starts on one file, and chooses who submits it.
//!
//! A submitter costs two switches of the CPU for a whole batch, and as many for the completions. One of the kernel's
//! workers costs less to wake, but more for each operation. So long batches and whole chunks go to the first, and the
//! rest to the second. Batches grow long just when the core has little time to spare.

use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;

use super::queue::{Operation, Queue};
use super::submitter::Submitter;
use super::workers::{Disk, Workers};
use crate::{CHUNK_BYTES, Completion, Doorbell, Errno, Route, resident};

/// So many files at a time can have long batches in their disks, or be stuck with them.
const SUBMITTERS: usize = 4;
const SHORTEST_BATCH: usize = 8;

/// It serves one file at a time, which is then the only one that it can hold up.
struct FileSubmitter {
    submitter: Submitter,
    file: RawFd,
}

pub(super) struct Batches {
    submitters: Vec<FileSubmitter>,
    /// Whose operations are being gathered.
    disk: Disk,
    gathered: Vec<Operation>,
    /// The submitter that has taken the start of this batch.
    chosen: Option<usize>,
    /// A whole chunk has been started since the last submission.
    has_chunks: bool,
}

impl Batches {
    pub fn new() -> Self {
        let disk = Disk { descriptor: -1, file_system: None };
        Self { submitters: Vec::new(), disk, gathered: resident(SHORTEST_BATCH), chosen: None, has_chunks: false }
    }

    pub fn start_submitters(&mut self, bell: &Arc<Doorbell>) -> io::Result<()> {
        for _ in 0..SUBMITTERS {
            self.submitters.push(FileSubmitter { submitter: Submitter::start(bell.clone(), None)?, file: -1 });
        }
        Ok(())
    }

    /// `workers` take what no submitter does. `own` is the core's own ring.
    #[inline]
    pub fn add(&mut self, disk: Disk, operation: Operation, workers: &mut Workers, own: &mut Queue) {
        if disk.descriptor != self.disk.descriptor {
            self.end_batch(workers, own);
        }
        // A descriptor's number may have gone to another file.
        self.disk = disk;
        if let Some(index) = self.chosen {
            self.submitters[index].submitter.queue.start(disk.descriptor, operation, Route::Batched);
            return;
        }
        let bytes = operation.op.bytes();
        self.gathered.push(operation);
        let is_chunk = bytes.end - bytes.start >= CHUNK_BYTES.into();
        self.has_chunks |= is_chunk;
        if is_chunk || self.gathered.len() == SHORTEST_BATCH {
            self.chosen = self.choose_submitter();
            self.pass_on(workers, own);
        }
    }

    /// A file never gets a second submitter, so a stuck one leaves the others free.
    fn choose_submitter(&mut self) -> Option<usize> {
        let serving = self.submitters.iter().position(|it| it.file == self.disk.descriptor);
        let index = serving.or_else(|| self.submitters.iter().position(|it| it.submitter.queue.in_flight() == 0))?;
        let chosen = &mut self.submitters[index];
        chosen.file = self.disk.descriptor;
        (!chosen.submitter.is_busy()).then_some(index)
    }

    fn pass_on(&mut self, workers: &mut Workers, own: &mut Queue) {
        for operation in self.gathered.drain(..) {
            match self.chosen {
                Some(index) => {
                    self.submitters[index].submitter.queue.start(self.disk.descriptor, operation, Route::Batched);
                }
                None => workers.start(self.disk, operation, own),
            }
        }
    }

    #[inline]
    pub fn end_batch(&mut self, workers: &mut Workers, own: &mut Queue) {
        if !self.gathered.is_empty() {
            self.pass_on(workers, own);
        }
        self.chosen = None;
    }

    #[inline]
    pub fn has_chunks(&self) -> bool {
        self.has_chunks
    }

    #[inline]
    pub fn submit(&mut self) {
        let has_chunks = std::mem::take(&mut self.has_chunks);
        for it in &mut self.submitters {
            if has_chunks && !it.submitter.is_busy() {
                it.submitter.queue.allow_merging();
            }
            it.submitter.submit();
        }
    }

    #[inline]
    pub fn has_completions(&mut self) -> bool {
        self.submitters.iter_mut().any(|it| it.submitter.queue.has_completions())
    }

    #[inline]
    pub fn next_completion(&mut self) -> Option<(Completion, Result<u32, Errno>)> {
        self.submitters.iter_mut().find_map(|it| it.submitter.next_completion())
    }
}
