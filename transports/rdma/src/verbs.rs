//! What we need of a card, as a trait.

#![allow(unsafe_code)]

use std::os::fd::RawFd;

use tiderace_reactor::{Cause, Errno, SharedMemory, Span};

use crate::Cm;

/// Limits are as the driver states them: any of them may be zero, negative or absurd.
#[derive(Clone, Debug)]
pub struct DeviceInfo {
    pub name: String,
    pub iwarp: bool,
    pub can_invalidate: bool,
    /// A Linux host with such a device fails its queue pair when it must send a command again.
    pub resending_fails: bool,
    pub numa_node: Option<u32>,
    pub max_work_requests: i32,
    pub max_completions: i32,
    /// RDMA READs that one queue pair may have in flight.
    pub max_reads: i32,
    pub max_queue_pairs: i32,
    /// In one shared receive queue. 0 where it has none that can be relied on.
    pub max_shared_receives: i32,
    /// The least of its ports', if any states one.
    pub max_message_bytes: Option<u32>,
    pub ports_down: Vec<u8>,
}

/// Memory for a card, and who may use it.
#[derive(Clone, Copy)]
pub enum Registered<'a> {
    /// Only our own work requests.
    Local(Span),
    /// Any peer in the protection domain may write it too. iWARP demands this of the memory that an RDMA READ lands in.
    RemoteWrite(&'a SharedMemory),
}

impl Registered<'_> {
    pub fn start_and_len(self) -> (*mut u8, usize) {
        match self {
            Self::Local(span) => (span.as_ptr(), span.len()),
            Self::RemoteWrite(memory) => (memory.pointer(0, 0).cast(), memory.bytes()),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpState {
    Init,
    /// With this traffic class, or else the one that the peer has asked for.
    ReadyToReceive(Option<u8>),
    /// With this many RDMA READs in flight at most.
    ReadyToSend(u8),
}

/// Registered memory of ours.
#[derive(Clone, Copy, Debug)]
pub struct Local {
    pub address: u64,
    pub len: u32,
    pub key: u32,
}

/// A peer's memory, as the peer named it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Remote {
    pub address: u64,
    pub key: u32,
}

impl Remote {
    /// The peer's card checks the result, so a wild address harms only the peer's connection.
    #[inline]
    pub fn at(self, offset: u32) -> Self {
        Self { address: self.address.wrapping_add(offset.into()), ..self }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Operation {
    Send,
    /// Also ends our access to the peer's memory with this key.
    SendInvalidating(u32),
    /// An RDMA WRITE of nothing, which only a living peer acknowledges. Its memory is not looked at.
    Probe,
    Write(Remote),
    Read(Remote),
}

#[derive(Clone, Copy, Debug)]
pub struct SendRequest {
    pub id: u64,
    pub local: Local,
    pub operation: Operation,
    /// Its bytes travel in the work request, which saves the card a read of our memory.
    pub is_inline: bool,
}

/// Where a queue pair gets its receives.
pub enum Receives<'a, V: Verbs> {
    /// From a queue of its own, of this length.
    Own(u32),
    Shared(&'a V::Srq),
}

pub struct QpShape<'a, V: Verbs> {
    pub cq: &'a V::Cq,
    pub sends: u32,
    pub receives: Receives<'a, V>,
    /// The longest Send that may be inline. No card states its limit: it refuses the queue pair.
    pub inline_bytes: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Receive {
    pub id: u64,
    pub local: Local,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct WorkCompletion {
    pub id: u64,
    /// 0 is success.
    pub status: u32,
    /// Of a receive that succeeded.
    pub bytes: u32,
    pub qp_number: u32,
}

impl WorkCompletion {
    #[inline]
    pub(crate) fn result(self) -> Result<(), Cause> {
        if self.status == 0 { Ok(()) } else { Err(Cause::Completion(self.status)) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AsyncEvent {
    DeviceFatal,
    /// The completion queue or shared receive queue with this tag is broken.
    QueueError(u32),
    /// The queue pair with this number is broken.
    QpError(u32),
    /// The queue pair with this number has received data before its handshake ended.
    CommEstablished(u32),
    Port {
        number: u8,
        up: bool,
    },
}

/// Dropping an object destroys it, and may block. Each keeps its device open.
///
/// Calls marked "data core" or "control core" never block. All others run on workers.
pub trait Verbs: Clone + Send + Sync + 'static {
    type Cm: Cm<Self>;
    type Device: Send + Sync;
    /// A protection domain: a queue pair reaches only the memory that is registered in its own.
    type Domain: Send + Sync;
    type Memory: Send + Sync;
    type Cq: Send + Sync;
    /// A shared receive queue.
    type Srq: Send + Sync;
    type Qp: Send + Sync;

    /// The most requests in one call to post.
    const CHAIN: usize = 64;

    fn open_cm(&self) -> Result<Self::Cm, Errno>;
    /// The kernel's indices of the devices that are present. A device that returns has a new index.
    fn list_devices(&self) -> Result<Vec<u32>, Errno>;
    /// Control core: whether the kernel has announced a device's coming or going since the last call.
    fn take_hotplug_event(&self) -> bool;
    fn hotplug_descriptor(&self) -> Option<RawFd>;

    fn open_device(&self, index: u32) -> Result<(Self::Device, DeviceInfo), Errno>;
    /// Control core.
    fn has_async_event(device: &Self::Device) -> bool;
    fn async_descriptor(device: &Self::Device) -> RawFd;
    /// Must not run while something of the device is being destroyed.
    fn take_async_events(device: &Self::Device) -> Vec<AsyncEvent>;

    /// What is made in it keeps it alive.
    fn create_domain(device: &Self::Device) -> Result<Self::Domain, Errno>;
    /// The same protection domain, for queue pairs on which only one thread posts. They need no lock, and get a doorbell
    /// of their own. Most cards have no such thing.
    fn create_thread_domain(domain: &Self::Domain) -> Result<Self::Domain, Errno>;
    /// Also gives the local key. The card may fill the memory in any order, so only a completion says what is there.
    fn register(domain: &Self::Domain, memory: Registered) -> Result<(Self::Memory, u32), Errno>;
    /// Like dropping it, but says whether the card has lost its access.
    fn deregister(memory: Self::Memory) -> Result<(), Errno>;

    fn create_cq(device: &Self::Device, entries: u32, tag: u32) -> Result<Self::Cq, Errno>;
    /// Data core: fills the start of `into`, and says how much.
    fn poll(cq: &Self::Cq, into: &mut [WorkCompletion]) -> Result<usize, Errno>;
    /// Data core: makes the next completion turn the queue's descriptor readable.
    fn arm(cq: &Self::Cq) -> Result<(), Errno>;
    /// Data core: makes it unreadable again.
    fn take_notification(cq: &Self::Cq) -> Result<(), Errno>;
    fn cq_descriptor(cq: &Self::Cq) -> RawFd;

    /// Not in a thread domain: the worker that destroys a queue pair takes this queue's lock.
    fn create_srq(domain: &Self::Domain, entries: u32, tag: u32) -> Result<Self::Srq, Errno>;

    /// A reliable connected queue pair, and its number.
    fn create_qp(domain: &Self::Domain, shape: &QpShape<Self>) -> Result<(Self::Qp, u32), Errno>;
    /// Whether a send queue's completion also ends every earlier request. If not, each request has its own.
    fn completes_in_order(_qp: &Self::Qp) -> bool {
        true
    }
    /// Flushes its work requests, if the card still can.
    fn stop_qp(qp: &Self::Qp) -> Result<(), Errno>;
    /// The same for a connected queue pair, but iWARP first delivers what was sent, and waits for the peer to close.
    fn close_qp(qp: &Self::Qp) -> Result<(), Errno> {
        Self::stop_qp(qp)
    }
    /// After success the card touches none of the queue pair's memory. After failure it may, while that is registered.
    fn destroy_qp(qp: Self::Qp) -> Result<(), Errno>;

    /// Data core: posts one chain, of which only the last request is signalled if the queue pair completes in order.
    ///
    /// # Safety
    /// Each request's memory must be left alone until a completion has ended it, or the queue pair is destroyed.
    unsafe fn post_sends(qp: &Self::Qp, requests: &[SendRequest]) -> Result<(), Errno>;

    /// Data core.
    ///
    /// # Safety
    /// Each receive's memory must be left alone until it completes, or the queue pair is destroyed.
    unsafe fn post_receives(qp: &Self::Qp, receives: impl ExactSizeIterator<Item = Receive>) -> Result<(), Errno>;

    /// Data core.
    ///
    /// # Safety
    /// Each receive's memory must be left alone until it completes, or its registration has ended.
    unsafe fn post_shared_receives(
        srq: &Self::Srq,
        receives: impl ExactSizeIterator<Item = Receive>,
    ) -> Result<(), Errno>;
}
