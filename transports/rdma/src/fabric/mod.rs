//! The control core's side of RDMA: listeners, devices and connections, as one state machine.
//!
//! Inputs only record what has happened. [`Fabric::advance`] then takes each object that has changed one step further,
//! and asks for whatever may block as a [`Job`]. Nothing here waits, and no step depends on an event arriving.

mod build;
mod calls;
mod device;
mod group;
mod link;
mod listener;
mod quarantine;
mod room;
mod shapes;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::Arc;

use tiderace_reactor::{Buffer, Cause, Errno, Lane, Span, Time};

use self::calls::{Call, Calls};
pub use self::device::DeviceStatus;
use self::device::{Device, DeviceDone, Scanner};
use self::link::{Link, LinkDone};
use self::listener::{Listener, ListenerDone};
pub use self::listener::{ListenerSpec, ListenerState};
pub use self::room::{NO_ROOM_FOR_RINGS, TOO_MANY_LINKS};
use crate::{Cm, CmEvent, CmEventKind, Endpoint, QueueGroup, QueueId, Verbs};

/// They fill four hugepages.
pub const DEFAULT_SHARED_RECEIVES: u16 = 1000;
const EVENTS_PER_TURN: usize = 64;

/// Never zero and never used twice, so it also serves as the connection's `uid`.
pub type LinkId = u64;

pub type Job<V> = Box<dyn FnOnce() -> Done<V> + Send>;

/// A job's result, for [`Fabric::done`].
pub struct Done<V: Verbs> {
    finished: Finished<V>,
    /// With the device whose driver it has called.
    call: Option<(u32, Call)>,
}

enum Finished<V: Verbs> {
    Scan(BTreeSet<u32>, Result<Vec<u32>, Errno>),
    Listener(usize, ListenerDone<V>),
    Device(u32, DeviceDone<V>),
    Link(LinkId, LinkDone<V>),
}

/// A connection request, to be answered with [`Fabric::accept`] or [`Fabric::reject`].
#[derive(Clone, Debug)]
pub struct Offer {
    pub link: LinkId,
    /// An index into the fabric's listeners.
    pub listener: usize,
    pub peer: SocketAddr,
    pub local: SocketAddr,
    pub private_data: Vec<u8>,
    pub device: String,
    pub numa_node: Option<u32>,
    /// The longest that each of the connection's two queues can be.
    pub max_work_requests: u32,
    pub can_invalidate: bool,
    /// A protocol that can should keep data out of its commands, so that each of those has a receive.
    pub wants_short_messages: bool,
    /// RDMA READs that the connection can have in flight.
    pub reads: u8,
}

/// What the fabric knows of a data core.
#[derive(Clone, Copy, Debug)]
pub struct Core {
    pub pool: Span,
    pub numa_node: Option<u32>,
}

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// The length of a shared receive queue, or 0 for none. `None` leaves it to the device.
    pub shared_receives: Option<u16>,
    /// Connections in any state. Past this, requests are rejected; past twice as many, they are left to the kernel.
    pub max_links: usize,
}

/// Where a connection will live.
#[derive(Clone, Copy, Debug)]
pub struct Placement {
    pub core: usize,
    pub slot: u16,
}

pub enum Output<V: Verbs> {
    Work(Lane, Job<V>),
    Offer(Offer),
    /// A request that never became an offer.
    Refused {
        listener: usize,
        peer: Option<SocketAddr>,
        cause: Cause,
    },
    /// Give it to its core, and call [`Fabric::attached`] once that has posted its receives.
    Built(LinkId, Box<Endpoint<V>>),
    /// The peer has been sent our answer, and the link may send.
    Accepted(LinkId),
    /// An accepted link must end. If it has been built, have its core close it and return the endpoint.
    Close(LinkId, Cause),
    /// Its queue pair is in error. Tell its core, if that still has it.
    Stopped(LinkId),
    /// The link is no more, though [`Output::Release`] may follow much later.
    Gone(LinkId),
    /// The card can no longer touch these buffers of that core's.
    Release(usize, Vec<Buffer>),
    AttachGroup(usize, Box<QueueGroup<V>>),
    /// Call [`Fabric::group_detached`] once that core has let go.
    DetachGroup(usize, QueueId),
    /// A line for the log about a listener or device, and whether it reports a fault.
    Notice(String, bool),
}

pub struct Fabric<V: Verbs> {
    verbs: V,
    cm: Option<Arc<V::Cm>>,
    cores: Vec<Core>,
    settings: Settings,
    listeners: Vec<Listener>,
    devices: BTreeMap<u32, Device<V>>,
    links: BTreeMap<LinkId, Link<V>>,
    /// Links to look at again.
    changed: BTreeSet<LinkId>,
    scanner: Scanner,
    calls: Calls,
    outputs: VecDeque<Output<V>>,
    ring_bytes: usize,
    /// Quarantined for good, by devices that have been closed.
    lost_buffers: usize,
    last_uid: u64,
    last_group: QueueId,
    /// As of the last call that was told the time.
    now: Time,
    running: bool,
    stopping: bool,
    /// Another process still has the ports.
    are_listeners_held: bool,
}

impl<V: Verbs> Fabric<V> {
    pub fn new(verbs: V, cores: Vec<Core>, settings: Settings) -> Self {
        Self {
            verbs,
            cm: None,
            cores,
            settings,
            listeners: Vec::new(),
            devices: BTreeMap::new(),
            links: BTreeMap::new(),
            changed: BTreeSet::new(),
            scanner: Scanner::default(),
            calls: Calls::default(),
            outputs: VecDeque::new(),
            ring_bytes: 0,
            lost_buffers: 0,
            last_uid: 0,
            last_group: 0,
            now: Time::ZERO,
            running: false,
            stopping: false,
            are_listeners_held: false,
        }
    }

    fn new_uid(&mut self) -> u64 {
        self.last_uid += 1;
        self.last_uid
    }

    fn work(&mut self, lane: Lane, job: impl FnOnce() -> Finished<V> + Send + 'static) {
        self.outputs.push_back(Output::Work(lane, Box::new(|| Done { finished: job(), call: None })));
    }

    fn call_driver(&mut self, device: u32, call: Call, job: impl FnOnce() -> Finished<V> + Send + 'static) {
        self.calls.begin(device, call, self.now);
        let job = Box::new(move || Done { finished: job(), call: Some((device, call)) });
        self.outputs.push_back(Output::Work(call.lane(device), job));
    }

    fn call_device(&mut self, device: u32, call: Call, job: impl FnOnce() -> DeviceDone<V> + Send + 'static) {
        self.call_driver(device, call, move || Finished::Device(device, job()));
    }

    fn notice(&mut self, line: String, is_fault: bool) {
        self.outputs.push_back(Output::Notice(line, is_fault));
    }

    fn event_source(&self) -> Option<&Arc<V::Cm>> {
        if self.links.len() < 2 * self.settings.max_links { self.cm.as_ref() } else { None }
    }

    /// What to wait on for [`Self::poll_events`] to find something.
    pub fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        let devices = self.devices.values().filter_map(Device::event_source).map(|device| V::async_descriptor(device));
        self.event_source().map(|cm| cm.descriptor()).into_iter().chain(self.verbs.hotplug_descriptor()).chain(devices)
    }

    /// Takes a bounded number of the kernel's events, without blocking.
    pub fn poll_events(&mut self, now: Time) {
        for _ in 0..EVENTS_PER_TURN {
            let Some(event) = self.event_source().and_then(|cm| cm.next_event()) else { break };
            self.cm_event(event);
        }
        if self.verbs.take_hotplug_event() {
            self.scanner.hurry(now);
        }
        self.poll_async_events();
    }

    fn cm_event(&mut self, CmEvent { uid, kind }: CmEvent) {
        match kind {
            CmEventKind::Request(request) => self.connect_request(uid, request),
            _ if self.links.contains_key(&uid) => self.link_event(uid, &kind),
            _ => self.listener_event(uid, &kind),
        }
    }

    pub fn done(&mut self, Done { finished, call }: Done<V>, now: Time) {
        self.now = now;
        if let Some((device, call)) = call {
            self.calls.end(device, call, now);
        }
        match finished {
            Finished::Scan(known_before, present) => self.scanned(&known_before, present),
            Finished::Listener(index, done) => self.listener_done(index, done, now),
            Finished::Device(index, done) => self.device_done(index, done, now),
            Finished::Link(id, done) => self.link_done(id, done),
        }
    }

    /// Moves everything on, and says when to call again if nothing else happens. Call after any input.
    pub fn advance(&mut self, now: Time) -> Time {
        self.running = true;
        self.now = now;
        while let Some(id) = self.changed.pop_first() {
            self.advance_link(id);
        }
        let next = self.advance_listeners(now).min(self.advance_scanner(now)).min(self.advance_devices(now));
        if self.changed.is_empty() { next } else { now }
    }

    pub fn next_output(&mut self) -> Option<Output<V>> {
        self.outputs.pop_front()
    }

    /// Closes the listeners now, and each device once its links have gone. Links are left to their owner to close.
    pub fn stop(&mut self) {
        self.stopping = true;
        self.changed.extend(self.links.keys());
    }

    pub fn is_stopped(&self) -> bool {
        self.links.is_empty() && self.devices.is_empty() && self.are_listeners_closed()
    }

    pub fn are_listeners_closed(&self) -> bool {
        self.listeners.iter().all(Listener::is_closed)
    }

    /// No listener is bound until this is undone.
    pub fn hold_listeners(&mut self, are_held: bool) {
        self.are_listeners_held = are_held;
    }

    pub fn are_listeners_held(&self) -> bool {
        self.are_listeners_held
    }

    pub fn open_devices(&self) -> Vec<u32> {
        self.devices.iter().filter(|(_, device)| device.ready().is_some()).map(|(&index, _)| index).collect()
    }

    /// Opens them before any listener needs them.
    pub fn expect_devices(&mut self, indices: &[u32]) {
        for &index in indices {
            self.need_device(index);
        }
    }

    pub fn is_opening_devices(&self) -> bool {
        self.devices.values().any(Device::is_opening)
    }

    /// Whether every listener has been tried once, and its devices too.
    pub fn has_started(&self) -> bool {
        self.listeners.iter().all(Listener::has_been_tried)
            && (self.listeners.is_empty() || self.scanner.has_scanned())
            && !self.is_opening_devices()
    }
}
