//! A core's asynchronous I/O, as traits.
//!
//! Starting an operation takes the memory that it uses, and its completion gives that back. So nothing can be reused
//! while the kernel holds it. Starting never fails: an error comes back as the completion.

use std::ops::Range;
use std::os::fd::RawFd;
use std::time::Duration;

pub use rustix::io::Errno;

use crate::{Buffer, Gather, Handle};

/// A block operation. Offsets and lengths are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DiskOp {
    /// Into the buffer, from its byte `skip`.
    Read {
        offset: u64,
        skip: u32,
        len: u32,
    },
    /// From the buffer's byte `skip`. With `fua` it completes once it is on stable storage.
    Write {
        offset: u64,
        skip: u32,
        len: u32,
        fua: bool,
    },
    Flush,
    /// Makes the range read as zeroes, and frees its space if `deallocate`.
    Zero {
        offset: u64,
        len: u32,
        deallocate: bool,
    },
}

impl DiskOp {
    /// The part of the disk that it reads or changes.
    #[inline]
    pub fn bytes(self) -> Range<u64> {
        match self {
            Self::Read { offset, len, .. } | Self::Write { offset, len, .. } | Self::Zero { offset, len, .. } => {
                offset..offset + u64::from(len)
            }
            Self::Flush => 0..0,
        }
    }

    #[inline]
    pub fn writes(self) -> bool {
        matches!(self, Self::Write { .. } | Self::Zero { .. })
    }
}

/// A descriptor that a sleeping core waits on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Watched {
    Doorbell,
    /// The channel of the RDMA completion queue with this id.
    Queue(u32),
    /// The back end of the volume with this index.
    Volume(u16),
}

pub enum Completion {
    Disk { request: u32, buffer: Buffer },
    Received { owner: u16, receive_buffer: Vec<u8> },
    Sent { owner: u16, batch: Box<Gather> },
    Readable(Watched),
}

/// How an operation gets into its disk, and how its end is learnt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// From the core, and by an interrupt.
    Direct,
    /// From another thread, because starting it can itself wait.
    Worker,
    /// The same, from a thread on the core's CPU, together with the others that are started on that disk in a row. Only
    /// for a plain direct read or write, which may fail with `AGAIN`.
    Batched,
    /// From the core, which then asks the device. Only for a plain read or write, which may fail with `AGAIN`.
    Polled,
    /// A short read of a file in RAM, which the core makes itself. io_uring would wake a worker for it.
    Copied,
}

pub trait Disks {
    /// `request` comes back with the completion.
    fn start(&mut self, disk: &Handle, op: DiskOp, route: Route, request: u32, buffer: Buffer);
}

/// What TCP knows of the other end of a socket.
#[derive(Clone, Copy, Debug, Default)]
pub struct TcpPeer {
    /// Since anything last came from it, even a bare acknowledgement.
    pub silent_for: Duration,
    /// Data or probes of ours have been sent more than once in that time.
    pub is_overdue: bool,
    /// It has closed or reset the connection, though what it sent before may still be unread.
    pub has_closed: bool,
}

pub trait Sockets {
    /// For how long after a socket's last data it pays to go on trying [`Self::receive_now`].
    const SPIN: Duration;

    /// Fails with `AGAIN` instead of waiting. No other receive may be in flight.
    fn receive_now(&mut self, socket: &Handle, into: &mut [u8]) -> Result<u32, Errno>;
    /// The same, for bytes that go on in `rest` once `first` is full.
    fn receive_now_in_two(&mut self, socket: &Handle, first: &mut [u8], rest: &mut [u8]) -> Result<u32, Errno>;
    /// Receives into `receive_buffer` from its byte `skip`.
    fn receive(&mut self, socket: &Handle, owner: u16, receive_buffer: Vec<u8>, skip: usize);
    /// Sends some or all of the batch's unsent bytes.
    fn send(&mut self, socket: &Handle, owner: u16, batch: Box<Gather>);
    /// The same, but it has copied them when it returns. Fails with `AGAIN` instead of waiting. No other send may be in flight.
    fn send_now(&mut self, socket: &Handle, batch: &mut Gather) -> Result<u32, Errno>;
    /// TCP sends the acknowledgement that it has held back for an answer to carry, and holds back none until its next send.
    fn acknowledge_at_once(&mut self, socket: &Handle);
    fn peer(&mut self, socket: &Handle) -> TcpPeer;
}

pub trait Ring: Disks + Sockets {
    /// Completes once, when the descriptor is readable.
    fn watch(&mut self, descriptor: RawFd, watched: Watched);
    /// Ends all that waits on a socket or watched descriptor. Keep it open until those completions have come.
    fn cancel(&mut self, descriptor: RawFd);
    /// Hands over all that was started, and does not wait.
    fn submit(&mut self);
    /// Like [`Self::submit`], then waits for a completion.
    fn sleep(&mut self, at_most: Duration);
    /// Whether [`Self::submit`] has left completions to take. Only speed depends on it.
    fn has_completions(&mut self) -> bool;
    fn next_completion(&mut self) -> Option<(Completion, Result<u32, Errno>)>;
}
