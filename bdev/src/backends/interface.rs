//! The two traits of a back end, and what passes through them.

use std::any::Any;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use tiderace_reactor::{Buffer, DiskOp, Disks, Errno, Handle, Pages, Route, wide};

use crate::DiscardLimits;

/// The half of a back end that all cores share.
///
/// Dropping it closes it. The engine first flushes it and waits for its requests to end. Except where a method says
/// otherwise, calls and the drop come on threads that may wait.
pub trait Backend: Any + Send + Sync {
    /// Its size in bytes. Must not wait.
    fn bytes(&self) -> u64;

    /// Must not wait, and must not change.
    fn capabilities(&self) -> Capabilities;

    /// Opens the channel of one data core. A write that has ended on one channel must be seen by reads on all of them.
    fn channel(self: Arc<Self>) -> io::Result<Box<dyn Channel>>;

    /// Makes it at least `bytes` long, while its channels are in use. The new blocks must read as zeroes.
    ///
    /// Return `self`, or another back end that shares its data. In the second case each core moves to a channel of the
    /// new one, once its requests in the old one have ended, and the old channels are dropped with the volume.
    /// After an error the old size and data must still be served.
    fn grow(self: Arc<Self>, bytes: u64) -> io::Result<Arc<dyn Backend>>;

    /// The run of data, or the hole, that starts at `offset`. It need not end at a block's edge.
    ///
    /// `None` means that the back end cannot tell, and hosts are then told that all is allocated.
    fn extent(&self, _offset: u64) -> Option<Extent> {
        None
    }
}

/// The half of a back end that belongs to one data core.
///
/// That core serves other volumes too, so no method may wait, allocate or log. Pass slow work to a thread of your own,
/// or to the core's io_uring.
pub trait Channel: Send {
    /// Starts a request, which must come back exactly once: from [`Self::poll`], or through `ring` if it is passed on
    /// with [`BlockRequest::start_on`]. Requests may end in any order.
    ///
    /// At most [`BlockRequest::MAX_IN_FLIGHT`] are in one channel. Each lies inside the back end, in whole sectors of 512
    /// bytes. No
    /// write overlaps another request that a host waits for, on any core.
    fn submit(&mut self, request: BlockRequest, ring: &mut dyn Disks);

    /// Gives a request that has ended. While the channel has requests, the core calls this in each of its turns until
    /// it gives `None`.
    fn poll(&mut self) -> Option<BlockCompletion>;

    /// A descriptor, such as an eventfd, that is readable from when a request ends until [`Self::poll`] gives `None`.
    /// So `poll` must clear it, and look for an ended request once more after that, or a wake-up may be lost.
    ///
    /// Without one, a core that has requests in the channel wakes every 100 µs to poll it.
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}

/// What a back end can do beyond reads, writes and flushes. The default, which is nothing, is always safe.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capabilities {
    /// It honours `fua` in [`DiskOp::Write`], and a failed flush is reported to every core that flushes. Otherwise a
    /// flush follows such a write, and only one flush runs at a time.
    pub fua: bool,
    /// It takes [`DiskOp::Zero`] with `deallocate`. Otherwise hosts are told that they cannot discard.
    pub discard: bool,
    pub discard_limits: DiscardLimits,
    /// It takes [`DiskOp::Zero`] without `deallocate`. Otherwise zeroes are written to it.
    pub write_zeroes: bool,
    pub rotational: bool,
}

/// A run of bytes that all take up space, or all take none and read as zeroes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub bytes: u64,
    pub allocated: bool,
}

/// One operation, with the buffer that it reads or fills. Its command waits until it has been ended.
#[must_use = "a request that is dropped never ends"]
#[derive(Debug)]
pub struct BlockRequest {
    /// Unique among its core's requests, whatever buffer it has.
    pub(crate) id: u32,
    pub(crate) op: DiskOp,
    pub(crate) buffer: Buffer,
    pub(crate) retried_after: Option<Errno>,
    pub(crate) is_continued: bool,
}

impl BlockRequest {
    /// In one channel. A queue with this much room never has to grow.
    pub const MAX_IN_FLIGHT: usize = crate::range_locks::MAX_REQUESTS_PER_CORE;

    /// A flush must make durable every write that had ended before it began, on whichever channel.
    #[inline]
    pub fn op(&self) -> DiskOp {
        self.op
    }

    /// What a write is to store, or where a read is to put its data: exactly the operation's `len` bytes, with its `skip`
    /// already applied. Other operations have none. A read must fill all of it, since it holds another command's data.
    #[inline]
    pub fn data(&mut self) -> &mut [u8] {
        match self.op {
            DiskOp::Read { skip, len, .. } | DiskOp::Write { skip, len, .. } => {
                &mut self.buffer.bytes_mut()[wide(skip)..][..wide(len)]
            }
            DiskOp::Flush | DiskOp::Zero { .. } => &mut [],
        }
    }

    /// The error that an earlier try has ended with. A request is tried again a few times after `AGAIN`, `INTR` or
    /// `CANCELED`, and a read or write once after `OPNOTSUPP`.
    #[inline]
    pub fn retried_after(&self) -> Option<Errno> {
        self.retried_after
    }

    /// It is part of a long command, whose next part may come only in a later turn. That part may be held up or called off,
    /// so a back end that joins them waits only briefly.
    #[inline]
    pub fn is_continued(&self) -> bool {
        self.is_continued
    }

    /// Ends the request. `Ok` says that all of it has been done.
    ///
    /// Hosts are told of `NOSPC` as a full disk, of `ROFS` as write protection, of `NODEV` as a disk that is not ready,
    /// and of any other error as a medium error. `OPNOTSUPP` declines a [`DiskOp::Zero`].
    #[inline]
    pub fn end(self, result: Result<(), Errno>) -> BlockCompletion {
        let len = match self.op {
            DiskOp::Read { len, .. } | DiskOp::Write { len, .. } => len,
            DiskOp::Flush | DiskOp::Zero { .. } => 0,
        };
        BlockCompletion { id: self.id, buffer: self.buffer, result: result.map(|()| len) }
    }

    /// Has the core's io_uring carry out the request on an open file. Its end goes straight to the block layer, so
    /// this suits a back end that stores the bytes as they are, at the same offset. `file/backend.rs` uses it.
    #[inline]
    pub fn start_on(self, file: &Handle, route: Route, ring: &mut (impl Disks + ?Sized)) {
        ring.start(file, self.op, route, self.id, self.buffer);
    }
}

/// A request that has ended, on its way back to the block layer.
#[must_use = "a request ends only when `Channel::poll` gives this"]
#[derive(Debug)]
pub struct BlockCompletion {
    pub(crate) id: u32,
    pub(crate) buffer: Buffer,
    /// The bytes that were read or written.
    pub(crate) result: Result<u32, Errno>,
}

/// What the config says of the volume that a back end is opened for. A driver that needs more, such as a path, has it
/// from the program that makes the driver.
#[derive(Clone, Copy, Debug)]
pub struct Settings<'a> {
    pub volume: &'a str,
    /// The back end must have at least this size, and no more than this is served.
    pub bytes: u64,
    /// The smallest pages that the config accepts for bulk memory.
    pub worst_pages: Pages,
}

type Open = dyn Fn(Settings) -> io::Result<Arc<dyn Backend>> + Send + Sync;

/// A kind of back end, and how to open one.
#[derive(Clone)]
pub struct Driver {
    /// Its key in a volume's table, and the `kind` that `status` shows.
    pub name: &'static str,
    open: Arc<Open>,
}

impl Driver {
    /// `open` may wait. It is called once for each volume, when the engine starts or the volume is added. Blocks that
    /// have never been written must read as zeroes.
    pub fn new<B: Backend>(
        name: &'static str,
        open: impl Fn(Settings) -> io::Result<B> + Send + Sync + 'static,
    ) -> Self {
        Self { name, open: Arc::new(move |settings| Ok(Arc::new(open(settings)?))) }
    }

    pub fn open(&self, settings: Settings) -> io::Result<Arc<dyn Backend>> {
        (self.open)(settings)
    }
}
