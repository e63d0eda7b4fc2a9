//! The threads that pass the cores' requests to librbd. No call of theirs waits for the cluster.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, iter, thread};

use crossbeam_queue::ArrayQueue;
use rustix::event::{PollFd, PollFlags, poll};
use tiderace_reactor::Doorbell;

use super::channel::Port;
use super::runs::Runs;
use crate::backends::BlockRequest;

const QUEUED_AT_MOST: usize = 1024;
/// How soon a thread sees that nobody needs it any more.
const LONGEST_SLEEP: Duration = Duration::from_secs(5);

pub(super) struct Submission {
    pub port: Arc<Port>,
    pub request: BlockRequest,
}

/// From one core to one thread.
pub(super) struct Lane {
    queue: ArrayQueue<Submission>,
    bell: Arc<Doorbell>,
}

impl Lane {
    pub fn push(&self, submission: Submission) -> Result<(), Submission> {
        self.queue.push(submission)
    }

    pub fn wake(&self) {
        self.bell.ring();
    }

    fn serve(self: &Arc<Self>) {
        let mut runs = Runs::new();
        while Arc::strong_count(self) > 1 {
            let now = Instant::now();
            for Submission { port, request } in iter::from_fn(|| self.queue.pop()).take(QUEUED_AT_MOST) {
                runs.add(port, request, now);
            }
            for (port, requests) in runs.take_ready(now) {
                port.served.start(requests, &port.ended);
            }
            self.sleep(runs.deadline().map_or(LONGEST_SLEEP, |at| at.saturating_duration_since(Instant::now())));
        }
    }

    fn sleep(&self, at_most: Duration) {
        self.bell.set_asleep(true);
        if self.queue.is_empty() {
            _ = poll(&mut [PollFd::new(&*self.bell, PollFlags::IN)], at_most.try_into().ok().as_ref());
            self.bell.silence();
        }
        self.bell.set_asleep(false);
    }
}

/// A thread for each data core, which serves all images. They end once this and their channels have been dropped.
pub struct Submitters {
    lanes: Vec<Arc<Lane>>,
}

impl Submitters {
    /// The threads run on the caller's CPUs.
    pub fn start(cores: usize) -> io::Result<Arc<Self>> {
        tiderace_reactor::keep_free_heap();
        let mut lanes = Vec::new();
        for _ in 0..cores.max(1) {
            let lane = Arc::new(Lane { queue: ArrayQueue::new(QUEUED_AT_MOST), bell: Doorbell::new()? });
            let its_lane = lane.clone();
            thread::Builder::new().name("rbd-submit".into()).spawn(move || its_lane.serve())?;
            lanes.push(lane);
        }
        Ok(Arc::new(Self { lanes }))
    }

    /// For a back end's channel with this number. Those are opened in the order of the cores.
    pub(super) fn lane(&self, channel: usize) -> Arc<Lane> {
        self.lanes[channel % self.lanes.len()].clone()
    }
}
