//! A back end that is stacked on another, notes its requests, and fails or holds those that a test names.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tiderace_bdev::backends::{
    Backend, BlockCompletion, BlockRequest, Capabilities, Channel, DiskOp, Disks, Errno, Extent,
};

#[derive(Default)]
pub(crate) struct Plan {
    /// The next requests fail with these, and do not reach the back end.
    pub errors: VecDeque<Errno>,
    /// The next request does not end. It goes on with the first that follows [`Self::releases`] on its core.
    pub holds_next: bool,
    pub releases: bool,
    /// Whether the descriptor was readable after the last poll that gave nothing.
    pub stays_readable: bool,
    /// How many channels have been dropped.
    pub closed_channels: usize,
    /// Every request so far.
    pub seen: Vec<DiskOp>,
}

#[derive(Clone, Default)]
pub(crate) struct Faults(Arc<Mutex<Plan>>);

impl Faults {
    pub fn plan(&self) -> MutexGuard<'_, Plan> {
        self.0.lock().expect("no test has failed while it held the plan")
    }
}

pub(crate) struct Faulty {
    pub inner: Arc<dyn Backend>,
    pub faults: Faults,
}

impl Backend for Faulty {
    fn bytes(&self) -> u64 {
        self.inner.bytes()
    }

    fn capabilities(&self) -> Capabilities {
        self.inner.capabilities()
    }

    fn channel(self: Arc<Self>) -> io::Result<Box<dyn Channel>> {
        let inner = self.inner.clone().channel()?;
        Ok(Box::new(FaultyChannel { inner, faults: self.faults.clone(), failed: Vec::new(), held: None }))
    }

    fn grow(self: Arc<Self>, bytes: u64) -> io::Result<Arc<dyn Backend>> {
        Ok(Arc::new(Self { inner: self.inner.clone().grow(bytes)?, faults: self.faults.clone() }))
    }

    fn extent(&self, offset: u64) -> Option<Extent> {
        self.inner.extent(offset)
    }
}

struct FaultyChannel {
    inner: Box<dyn Channel>,
    faults: Faults,
    failed: Vec<BlockCompletion>,
    held: Option<BlockRequest>,
}

impl Drop for FaultyChannel {
    fn drop(&mut self) {
        if let Ok(mut plan) = self.faults.0.lock() {
            plan.closed_channels += 1;
        }
    }
}

impl Channel for FaultyChannel {
    fn submit(&mut self, request: BlockRequest, ring: &mut dyn Disks) {
        let mut plan = self.faults.plan();
        plan.seen.push(request.op());
        if plan.releases
            && let Some(held) = self.held.take()
        {
            self.inner.submit(held, ring);
        }
        if let Some(errno) = plan.errors.pop_front() {
            self.failed.push(request.end(Err(errno)));
        } else if plan.holds_next {
            plan.holds_next = false;
            self.held = Some(request);
        } else {
            drop(plan);
            self.inner.submit(request, ring);
        }
    }

    fn poll(&mut self) -> Option<BlockCompletion> {
        let completion = self.failed.pop().or_else(|| self.inner.poll());
        if completion.is_none()
            && let Some(descriptor) = self.inner.descriptor()
        {
            let ready = poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&Timespec::default()));
            self.faults.plan().stays_readable = ready != Ok(0);
        }
        completion
    }
}
