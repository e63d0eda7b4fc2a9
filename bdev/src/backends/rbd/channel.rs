//! One data core's way to an image, and back.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use tiderace_reactor::Doorbell;

use super::served::{Served, lock};
use super::submitter::{Lane, Submission};
use crate::backends::{BlockCompletion, BlockRequest, Channel, Disks};

/// The half of a channel that other threads reach.
pub(super) struct Port {
    pub served: Arc<Served>,
    pub ended: Arc<Ended>,
}

/// The requests that have ended. The core only ever tries the lock, and frees no memory.
pub(super) struct Ended {
    completions: Mutex<VecDeque<BlockCompletion>>,
    /// Changed only under the lock.
    is_ringing: AtomicBool,
    bell: Arc<Doorbell>,
}

impl Ended {
    pub fn extend(&self, completions: impl Iterator<Item = BlockCompletion>) {
        let mut waiting = lock(&self.completions);
        waiting.extend(completions);
        self.ring();
    }

    fn ring(&self) {
        if !self.is_ringing.swap(true, Ordering::SeqCst) {
            self.bell.ring();
        }
    }
}

pub(super) struct RbdChannel {
    port: Arc<Port>,
    lane: Arc<Lane>,
    /// Those of this turn, which go together so that neighbours can be merged, and those that found the lane full.
    unsent: VecDeque<BlockRequest>,
}

impl RbdChannel {
    pub fn new(served: Arc<Served>, lane: Arc<Lane>) -> io::Result<Self> {
        let bell = Doorbell::new()?;
        bell.set_asleep(true);
        let ended = Arc::new(Ended { completions: Mutex::default(), is_ringing: false.into(), bell });
        let unsent = VecDeque::with_capacity(BlockRequest::MAX_IN_FLIGHT);
        Ok(Self { port: Arc::new(Port { served, ended }), lane, unsent })
    }

    fn send(&mut self) {
        while let Some(request) = self.unsent.pop_front() {
            if let Err(Submission { request, .. }) = self.lane.push(Submission { port: self.port.clone(), request }) {
                self.unsent.push_front(request);
                break;
            }
        }
        self.lane.wake();
    }
}

impl Channel for RbdChannel {
    fn submit(&mut self, request: BlockRequest, _: &mut dyn Disks) {
        self.unsent.push_back(request);
    }

    fn poll(&mut self) -> Option<BlockCompletion> {
        if !self.unsent.is_empty() {
            self.send();
        }
        let ended = &*self.port.ended;
        if self.unsent.is_empty() && !ended.is_ringing.load(Ordering::SeqCst) {
            return None;
        }
        // Whoever has the lock leaves the bell ringing, so the core comes again.
        let mut waiting = ended.completions.try_lock().ok()?;
        let completion = waiting.pop_front();
        if !self.unsent.is_empty() {
            ended.ring();
        } else if completion.is_none() {
            ended.bell.silence();
            ended.is_ringing.store(false, Ordering::SeqCst);
        }
        completion
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.port.ended.bell.as_fd())
    }
}
