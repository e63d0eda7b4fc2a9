//! An open image, and the requests that librbd has for it.
//!
//! librbd works on copies of the cores' buffers, so a request can be ended while the cluster is silent.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;

use tiderace_ceph::{BLOCKLISTED, Image, Request, WatchedImage};
use tiderace_reactor::Errno;

use super::Handles;
use super::channel::Ended;
use crate::backends::{BlockRequest, DiskOp};
use crate::failure::LOST;

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Requests that follow one another in the image, and are one to librbd.
struct Run {
    requests: Vec<BlockRequest>,
    ended: Arc<Ended>,
}

impl Run {
    /// `outcome` has a read's data.
    fn end(mut self, outcome: Result<&[u8], Errno>) {
        if let Ok(mut data @ [_, ..]) = outcome {
            for request in &mut self.requests {
                let (own, rest) = data.split_at(request.data().len());
                request.data().copy_from_slice(own);
                data = rest;
            }
        }
        self.ended.extend(self.requests.into_iter().map(|request| request.end(outcome.map(drop))));
    }
}

#[derive(Default)]
struct Runs {
    /// `None` for one that has been abandoned, and that librbd still has.
    by_number: HashMap<u64, Option<Run>>,
    last_number: u64,
    is_lost: bool,
}

#[derive(Default)]
pub(super) struct InFlight {
    runs: Mutex<Runs>,
    emptied: Condvar,
}

impl InFlight {
    pub fn is_lost(&self) -> bool {
        lock(&self.runs).is_lost
    }

    pub fn abandon(&self) {
        let mut runs = lock(&self.runs);
        runs.is_lost = true;
        for run in runs.by_number.values_mut().filter_map(Option::take) {
            run.end(Err(LOST));
        }
    }

    /// Gives its number, unless it has been ended already.
    fn insert(&self, run: Run) -> Option<u64> {
        let mut runs = lock(&self.runs);
        if runs.is_lost {
            run.end(Err(LOST));
            return None;
        }
        runs.last_number += 1;
        let number = runs.last_number;
        runs.by_number.insert(number, Some(run));
        Some(number)
    }

    fn end(&self, number: u64, outcome: Result<&[u8], Errno>) {
        let mut runs = lock(&self.runs);
        // EROFS says that a handle needs the image's lock and lacks it. librbd never takes that again by itself.
        runs.is_lost |= matches!(outcome, Err(BLOCKLISTED | Errno::ROFS));
        let run = runs.by_number.remove(&number).flatten();
        // librbd gives other errors too while it finds out that it has lost its lock.
        let outcome = outcome.map_err(|errno| if runs.is_lost { LOST } else { errno });
        if runs.by_number.is_empty() {
            self.emptied.notify_all();
        }
        drop(runs);
        if let Some(run) = run {
            run.end(outcome);
        }
    }
}

struct Open {
    writer: Image,
    reader: WatchedImage,
    on_closed: Mutex<Box<dyn FnOnce() + Send>>,
}

pub(super) struct Served {
    /// `None` only while it is dropped.
    open: Option<Open>,
    pub in_flight: Arc<InFlight>,
}

impl Served {
    pub fn new(Handles { writer, reader }: Handles, on_closed: Box<dyn FnOnce() + Send>) -> Result<Arc<Self>, Errno> {
        let in_flight = Arc::<InFlight>::default();
        let (largest, its_requests) = (AtomicU64::new(reader.bytes()?), in_flight.clone());
        // librbd would read what another client has cut off as zeroes. Opening the image afresh reports it.
        let reader = WatchedImage::new(reader, move |bytes| {
            if largest.fetch_max(bytes, Ordering::SeqCst) > bytes {
                its_requests.abandon();
            }
        })?;
        let open = Open { writer, reader, on_closed: on_closed.into() };
        Ok(Arc::new(Self { open: Some(open), in_flight }))
    }

    fn open(&self) -> &Open {
        self.open.as_ref().expect("only a drop takes it")
    }

    pub fn writer(&self) -> &Image {
        &self.open().writer
    }

    pub fn start(&self, mut requests: Vec<BlockRequest>, ended: &Arc<Ended>) {
        let first = requests[0].op();
        let offset = first.bytes().start;
        let len = usize::try_from(requests[requests.len() - 1].op().bytes().end - offset).unwrap_or(usize::MAX);
        let request = match first {
            DiskOp::Read { .. } => Request::Read { offset, len },
            DiskOp::Zero { .. } => Request::Zero { offset, len },
            DiskOp::Write { .. } => {
                let mut data = Vec::with_capacity(len);
                for request in &mut requests {
                    data.extend_from_slice(request.data());
                }
                Request::Write { offset, data }
            }
            // Every write that has ended is on the OSDs' disks.
            DiskOp::Flush => return Run { requests, ended: ended.clone() }.end(Ok(&[])),
        };
        let Some(number) = self.in_flight.insert(Run { requests, ended: ended.clone() }) else { return };
        let in_flight = self.in_flight.clone();
        let on_end = move |outcome: Result<Vec<u8>, Errno>| in_flight.end(number, outcome.as_deref().map_err(|it| *it));
        if first.writes() {
            self.open().writer.start(request, on_end);
        } else {
            self.open().reader.image().start(request, on_end);
        }
    }
}

impl Drop for Served {
    /// Closing waits for the cluster, which the thread that drops it may not.
    fn drop(&mut self) {
        let in_flight = self.in_flight.clone();
        // If there is no thread to be had, the image stays open.
        let open = std::mem::ManuallyDrop::new(self.open.take());
        _ = thread::Builder::new().name("rbd-close".into()).spawn(move || {
            drop(in_flight.emptied.wait_while(lock(&in_flight.runs), |runs| !runs.by_number.is_empty()));
            if let Some(Open { writer, reader, on_closed }) = std::mem::ManuallyDrop::into_inner(open) {
                drop((writer, reader));
                on_closed.into_inner().unwrap_or_else(PoisonError::into_inner)();
            }
        });
    }
}
