//! The threads that pass the cores' requests to librbd. No call of theirs waits for the cluster.

use std::io;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use crossbeam_queue::ArrayQueue;
use rustix::event::{PollFd, PollFlags, poll};
use tiderace_reactor::{CHUNK_BYTES, Doorbell, wide};

use super::channel::Port;
use crate::WRITE_WINDOW_BYTES;
use crate::backends::{BlockRequest, DiskOp};

const QUEUED_AT_MOST: usize = 1024;
/// That of an RBD object, unless the image says otherwise.
const LONGEST_RUN_BYTES: u64 = 4 << 20;
/// A chunk takes 100 µs over 10 GbE.
const NEXT_CHUNK_WITHIN: Duration = Duration::from_micros(300);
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
        while Arc::strong_count(self) > 1 {
            self.submit_waiting();
            self.sleep(LONGEST_SLEEP);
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

    /// The chunks of a long write come as its host sends them, so a run that ends in a whole one waits a moment.
    fn next_after(&self, run: &[BlockRequest]) -> Option<Submission> {
        let may_go_on = matches!(run.last()?.op(), DiskOp::Write { len: CHUNK_BYTES, .. });
        if may_go_on && run.len() < wide(WRITE_WINDOW_BYTES / CHUNK_BYTES) && self.queue.is_empty() {
            self.sleep(NEXT_CHUNK_WITHIN);
        }
        self.queue.pop()
    }

    /// An OSD takes nearly as long for one chunk as for several, so the chunks of a long command go as one request.
    fn submit_waiting(&self) {
        let mut next = self.queue.pop();
        while let Some(Submission { port, request }) = next {
            let mut run = vec![request];
            next = self.next_after(&run);
            while let Some(it) = next.take_if(|it| Arc::ptr_eq(&it.port, &port) && continues(&run, it.request.op())) {
                run.push(it.request);
                next = self.next_after(&run);
            }
            port.served.start(run, &port.ended);
        }
    }
}

fn continues(run: &[BlockRequest], op: DiskOp) -> bool {
    let (first, last) = (run[0].op(), run[run.len() - 1].op());
    let is_alike = matches!(
        (first, op),
        (DiskOp::Read { .. }, DiskOp::Read { .. }) | (DiskOp::Write { .. }, DiskOp::Write { .. })
    );
    is_alike && op.bytes().start == last.bytes().end && op.bytes().end - first.bytes().start <= LONGEST_RUN_BYTES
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
