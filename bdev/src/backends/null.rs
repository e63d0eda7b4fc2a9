//! A back end that stores nothing and reads as zeroes, for benchmarks. It is also the shortest one to learn from.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use super::{Backend, BlockCompletion, BlockRequest, Capabilities, Channel, DiskOp, Disks, Settings};

pub(crate) struct Null {
    pub bytes: u64,
}

pub(super) fn open(settings: Settings) -> io::Result<Null> {
    Ok(Null { bytes: settings.bytes })
}

impl Backend for Null {
    fn bytes(&self) -> u64 {
        self.bytes
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { fua: true, discard: true, write_zeroes: true, ..Capabilities::default() }
    }

    fn channel(self: Arc<Self>) -> io::Result<Box<dyn Channel>> {
        Ok(Box::new(NullChannel { ended: VecDeque::with_capacity(BlockRequest::MAX_IN_FLIGHT) }))
    }

    fn grow(self: Arc<Self>, bytes: u64) -> io::Result<Arc<dyn Backend>> {
        Ok(Arc::new(Self { bytes }))
    }
}

struct NullChannel {
    ended: VecDeque<BlockCompletion>,
}

impl Channel for NullChannel {
    fn submit(&mut self, mut request: BlockRequest, _: &mut dyn Disks) {
        if let DiskOp::Read { .. } = request.op() {
            request.data().fill(0);
        }
        self.ended.push_back(request.end(Ok(())));
    }

    fn poll(&mut self) -> Option<BlockCompletion> {
        self.ended.pop_front()
    }
}
