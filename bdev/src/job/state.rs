//! Where a job stands.

use tiderace_reactor::{DiskOp, Time};

use crate::Extent;
use crate::stopwatch::Wait;

#[derive(Clone, Copy)]
pub(super) enum State {
    /// It has not been stepped yet, and has still to pass the limits of its volume and target.
    New,
    /// A limit holds it back, until [`crate::Event::Admitted`].
    Throttled,
    /// Its next step does this.
    Ready(Next),
    /// It would do this, but its volume is offline and may return. No event ends this: its connection steps it again.
    Held(Next, Hold),
    /// The pool has no buffer for it, until [`crate::Event::Granted`].
    WaitingForBuffer,
    /// It can go on only after a request has left the volume, with [`crate::Event::Done`].
    WaitingForDisk,
    /// The control core has its request, until [`crate::Event::Decided`].
    WaitingForControl,
}

/// What a job that can run does next. To use, compare or give something, it has that buffer in hand.
#[derive(Clone, Copy)]
pub(super) enum Next {
    /// Starts on its next slice, or ends if none is left.
    Slice,
    /// Sends the slice that it has read, or writes it to the destination of a copy.
    UseRead,
    /// Writes the chunks on its shelf, which were fetched while the volume was offline.
    WriteFetched,
    /// Submits this request for the slice that it compares: the write of a write-and-verify, or the read.
    Compare(DiskOp),
    /// Gives its command the parameters that have been fetched.
    GiveParameters,
    /// Gives its command the control core's answer.
    GiveExtent(Extent),
    /// Ends, as its flush is over.
    Finish,
}

/// A wait for a volume that is offline.
#[derive(Clone, Copy)]
pub(super) struct Hold {
    pub until: Time,
    /// What the command was checked against.
    pub block_size: u32,
    pub blocks: u64,
    pub waits_ended: u32,
}

impl State {
    /// `None` while the job waits for an event.
    #[inline]
    pub fn next(&self) -> Option<Next> {
        match *self {
            Self::Ready(next) | Self::Held(next, _) => Some(next),
            _ => None,
        }
    }

    /// What a slow command's time in this state is put down to.
    pub fn wait(&self) -> Option<Wait> {
        match self {
            Self::Throttled => Some(Wait::Held),
            Self::WaitingForBuffer => Some(Wait::Buffer),
            Self::WaitingForDisk | Self::WaitingForControl => Some(Wait::Disk),
            Self::New | Self::Ready(_) | Self::Held(..) => None,
        }
    }
}
