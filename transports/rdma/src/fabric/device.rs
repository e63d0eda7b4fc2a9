//! Devices: opening → ready → going → closing → absent, and opened afresh when they return.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Serialize;
use tiderace_reactor::{CHUNK_BYTES, Cause, Errno, Lane, Time, wide};

use super::calls::Call;
use super::group::{Group, MadeGroup};
use super::quarantine::{Freed, Quarantine};
use super::shapes::Shapes;
use super::{Core, Fabric, Finished, LinkId, Output};
use crate::endpoint::PoolKey;
use crate::{AsyncEvent, DeviceInfo, QueueId, Registered, Verbs};

/// The last resort for learning that a device has gone.
const SCAN: Duration = Duration::from_secs(1);
/// The kernel's announcement may come just before the device list changes, so it starts a few quick scans.
const QUICK_SCAN: Duration = Duration::from_millis(100);
const QUICK_SCANS: u8 = 5;
const REOPEN: Duration = Duration::from_secs(1);
const MIN_WORK_REQUESTS: u32 = 16;

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct DeviceStatus {
    pub name: String,
    pub state: &'static str,
    /// Why it cannot be used, or what its closing waits for.
    pub reason: Option<String>,
    pub ports_down: Vec<u8>,
    pub connections: usize,
    pub completion_queues: usize,
    pub shared_receive_queues: usize,
    pub quarantined_buffers: usize,
}

/// Fields are dropped in order: the registrations go before the device.
pub(super) struct Opened<V: Verbs> {
    registrations: Vec<V::Memory>,
    /// Has the pools. `None` on iWARP, where each connection has a domain of its own.
    pub shared_domain: Option<Arc<V::Domain>>,
    pub device: Arc<V::Device>,
    pub info: DeviceInfo,
    /// Of each core's pool.
    pub pool_keys: Vec<PoolKey>,
    pub max_work_requests: u32,
    max_reads: u8,
    pub max_completions: u32,
    pub max_queue_pairs: usize,
    pub shapes: Shapes,
}

impl<V: Verbs> Opened<V> {
    /// How many RDMA READs to have in flight, of those that the peer allows.
    pub fn read_depth(&self, allowed: u8) -> u8 {
        let most = allowed.min(self.max_reads);
        // Most InfiniBand and RoCE drivers round any other number up to a power of two, past what was agreed.
        if self.info.iwarp || most == 0 { most } else { 1 << most.ilog2() }
    }
}

pub(super) fn shared_or_new_domain<V: Verbs>(
    device: &V::Device,
    shared: Option<Arc<V::Domain>>,
) -> Result<Arc<V::Domain>, Cause> {
    match shared {
        Some(shared) => Ok(shared),
        None => {
            V::create_domain(device).map(Arc::new).map_err(|errno| Cause::Call("create a protection domain", errno))
        }
    }
}

enum State {
    Wanted,
    Opening,
    /// Could not be opened, for this reason. It is tried again at that time.
    Failed(Time),
    Ready,
    Going,
    Closing,
}

pub(super) struct Device<V: Verbs> {
    state: State,
    pub opened: Option<Opened<V>>,
    pub name: String,
    failure: Option<String>,
    pub groups: BTreeMap<QueueId, Group<V>>,
    /// Until then, new connections get receives of their own.
    pub unshared_until: Time,
    pub links: usize,
    /// Those of its links that wait for its driver.
    pub waiting: BTreeSet<LinkId>,
    /// The link of each queue pair, by its number.
    pub qp_links: BTreeMap<u32, LinkId>,
    /// Of queue pairs that could not be destroyed. They are freed as the device is closed.
    pub quarantine: Vec<Quarantine<V>>,
    pub quarantined_ring_bytes: usize,
    fetching_events: bool,
    /// It went while it was being opened.
    gone: bool,
}

pub(super) enum DeviceDone<V: Verbs> {
    Opened(Result<Opened<V>, String>),
    Events(Vec<AsyncEvent>),
    GroupMade(QueueId, MadeGroup<V>),
    GroupDestroyed,
    /// With the number of buffers that were quarantined.
    Closed(usize, Result<Freed, Errno>),
}

#[derive(Default)]
pub(super) struct Scanner {
    due: Time,
    quick_scans: u8,
    busy: bool,
    scanned: bool,
}

impl Scanner {
    pub fn hurry(&mut self, now: Time) {
        self.due = now;
        self.quick_scans = QUICK_SCANS;
    }

    pub fn has_scanned(&self) -> bool {
        self.scanned && !self.busy
    }
}

impl<V: Verbs> Device<V> {
    pub fn quarantined_buffers(&self) -> usize {
        self.quarantine.iter().map(Quarantine::buffers).sum()
    }

    pub fn is_opening(&self) -> bool {
        matches!(self.state, State::Wanted | State::Opening) && self.failure.is_none()
    }

    pub fn ready(&self) -> Option<&Opened<V>> {
        if matches!(self.state, State::Ready) { self.opened.as_ref() } else { None }
    }

    pub fn is_leaving(&self) -> bool {
        self.gone || matches!(self.state, State::Going | State::Closing)
    }

    pub fn failure(&self) -> Option<&str> {
        self.failure.as_deref()
    }

    pub fn event_source(&self) -> Option<&Arc<V::Device>> {
        if self.fetching_events {
            return None;
        }
        self.ready().map(|opened| &opened.device)
    }

    fn status(&self) -> DeviceStatus {
        let (state, waits_for) = match self.state {
            _ if self.failure.is_some() => ("failed", None),
            State::Wanted | State::Opening | State::Failed(_) => ("opening", None),
            State::Ready => ("ready", None),
            State::Going if self.links > 0 => ("going", Some("its connections to close")),
            State::Going => ("going", Some("the data cores to let go of its completion queues")),
            State::Closing => ("closing", Some("the driver to close it")),
        };
        DeviceStatus {
            name: self.name.clone(),
            state,
            reason: self.failure.clone().or(waits_for.map(|what| format!("waiting for {what}"))),
            ports_down: self.opened.as_ref().map(|opened| opened.info.ports_down.clone()).unwrap_or_default(),
            connections: self.links,
            completion_queues: self.groups.len(),
            shared_receive_queues: self.groups.values().filter(|group| group.shape.is_some()).count(),
            quarantined_buffers: self.quarantined_buffers(),
        }
    }
}

fn open<V: Verbs>(verbs: &V, index: u32, cores: &[Core], wanted_receives: Option<u16>) -> Result<Opened<V>, String> {
    let (device, info) = verbs.open_device(index).map_err(|errno| match errno {
        Errno::NODEV => {
            "libibverbs does not list its device; install ibverbs-providers, and check /dev/infiniband/uverbs*".into()
        }
        _ => Cause::Call("open the RDMA device", errno).to_string(),
    })?;
    let name = &info.name;
    let limit = |stated: i32| u32::try_from(stated).unwrap_or(0);
    let max_completions = limit(info.max_completions);
    let max_work_requests = limit(info.max_work_requests).min(max_completions / 2);
    let max_reads = u8::try_from(limit(info.max_reads)).unwrap_or(u8::MAX);
    if max_work_requests < MIN_WORK_REQUESTS || max_reads == 0 {
        return Err(format!(
            "RDMA device {name} allows too few work requests, completions or reads; check its firmware"
        ));
    }
    if let Some(bytes @ ..CHUNK_BYTES) = info.max_message_bytes {
        return Err(format!(
            "RDMA device {name} takes messages of at most {bytes} bytes, and {CHUNK_BYTES} are needed; check its firmware"
        ));
    }
    let most_receives = u16::try_from(limit(info.max_shared_receives).min(max_completions / 2)).unwrap_or(u16::MAX);
    let shapes = Shapes::choose(&info, wanted_receives, most_receives);
    let max_queue_pairs = wide(limit(info.max_queue_pairs));
    let failed = |call, errno| format!("RDMA device {name}: {}", Cause::Call(call, errno));
    let mut shared_domain = None;
    let mut registrations = Vec::new();
    let mut pool_keys = Vec::new();
    if !info.iwarp {
        let domain = V::create_domain(&device).map_err(|errno| failed("create a protection domain", errno))?;
        for &Core { pool, .. } in cores {
            let registered = V::register(&domain, Registered::Local(pool));
            let (registration, key) = registered.map_err(|errno| failed("register the buffer pools", errno))?;
            registrations.push(registration);
            pool_keys.push(PoolKey { region: pool.region(), key });
        }
        shared_domain = Some(Arc::new(domain));
    }
    let device = Arc::new(device);
    Ok(Opened {
        registrations,
        shared_domain,
        device,
        info,
        pool_keys,
        max_work_requests,
        max_reads,
        max_completions,
        max_queue_pairs,
        shapes,
    })
}

impl<V: Verbs> Fabric<V> {
    pub fn devices(&self) -> Vec<DeviceStatus> {
        self.devices.values().map(Device::status).collect()
    }

    pub(super) fn need_device(&mut self, index: u32) {
        self.devices.entry(index).or_insert_with(|| Device {
            state: State::Wanted,
            opened: None,
            name: format!("#{index}"),
            failure: None,
            groups: BTreeMap::new(),
            unshared_until: Time::ZERO,
            links: 0,
            waiting: BTreeSet::new(),
            qp_links: BTreeMap::new(),
            quarantine: Vec::new(),
            quarantined_ring_bytes: 0,
            fetching_events: false,
            gone: false,
        });
    }

    /// Every sign of removal ends here, and any of them may come first, twice, or not at all.
    pub(super) fn device_gone(&mut self, index: u32) {
        let was_open = self.devices.get(&index).is_some_and(|device| device.opened.is_some());
        for listener in &mut self.listeners {
            listener.device_gone(index, was_open);
        }
        let Some(device) = self.devices.get_mut(&index).filter(|device| !device.gone) else { return };
        device.gone = true;
        if device.ready().is_some() {
            device.state = State::Going;
            let line = format!("RDMA device {} was removed or has failed; letting go of it", device.name);
            self.notice(line, true);
        }
        self.end_links(Cause::DeviceRemoved, |link| link.device() == Some(index));
    }

    pub(super) fn advance_scanner(&mut self, now: Time) -> Time {
        if self.listeners.is_empty() || self.scanner.busy || (self.stopping && self.devices.is_empty()) {
            return Time::NEVER;
        }
        if now < self.scanner.due {
            return self.scanner.due;
        }
        self.scanner.due = now + if self.scanner.quick_scans > 0 { QUICK_SCAN } else { SCAN };
        self.scanner.busy = true;
        self.scanner.quick_scans = self.scanner.quick_scans.saturating_sub(1);
        // A device that we learn of while the scan runs may rightly be missing from it.
        let verbs = self.verbs.clone();
        let known = self.devices.keys().copied().collect();
        self.work(Lane("rdma-scan", 0), move || Finished::Scan(known, verbs.list_devices()));
        Time::NEVER
    }

    pub(super) fn scanned(&mut self, known_before: &BTreeSet<u32>, present: Result<Vec<u32>, Errno>) {
        self.scanner.busy = false;
        self.scanner.scanned = true;
        let Ok(present) = present else { return };
        for &index in known_before.iter().filter(|index| !present.contains(index)) {
            // A listener can be bound to a device that libibverbs does not list. It then waits, and says why.
            let never_opened = self.devices.get(&index).is_some_and(|device| device.opened.is_none());
            if !(never_opened && self.listeners.iter().any(|listener| listener.is_bound_to(index))) {
                self.device_gone(index);
            }
        }
        for index in present {
            if self.listeners.iter().any(|listener| listener.needs_device(index)) {
                self.need_device(index);
            }
        }
    }

    pub(super) fn poll_async_events(&mut self) {
        let pending = |(&index, device): (&u32, &Device<V>)| {
            device.event_source().filter(|source| V::has_async_event(source)).map(|source| (index, source.clone()))
        };
        for (index, source) in self.devices.iter().filter_map(pending).collect::<Vec<_>>() {
            self.devices.entry(index).and_modify(|device| device.fetching_events = true);
            self.call_device(index, Call::Destroy, move || DeviceDone::Events(V::take_async_events(&source)));
        }
    }

    pub(super) fn advance_devices(&mut self, now: Time) -> Time {
        let indices: Vec<u32> = self.devices.keys().copied().collect();
        indices.into_iter().map(|index| self.advance_device(index, now)).min().unwrap_or(Time::NEVER)
    }

    fn advance_device(&mut self, index: u32, now: Time) -> Time {
        let Some(device) = self.devices.get_mut(&index) else { return Time::NEVER };
        let unwanted = device.gone || self.stopping;
        match device.state {
            State::Wanted | State::Failed(_) if unwanted && device.links == 0 => {
                self.devices.remove(&index);
            }
            State::Wanted | State::Failed(_) if unwanted => {}
            State::Failed(retry_at) if now < retry_at => return retry_at,
            State::Wanted | State::Failed(_) => {
                device.state = State::Opening;
                let verbs = self.verbs.clone();
                let cores = self.cores.clone();
                let receives = self.settings.shared_receives;
                self.call_device(index, Call::Open, move || DeviceDone::Opened(open(&verbs, index, &cores, receives)));
            }
            State::Ready | State::Going => {
                if unwanted && device.links == 0 {
                    device.state = State::Going;
                }
                let going = matches!(device.state, State::Going);
                for (&id, group) in &mut device.groups {
                    if let Some(core) = group.begin_detaching() {
                        self.outputs.push_back(Output::DetachGroup(core, id));
                    }
                }
                if going && device.links == 0 && device.groups.is_empty() {
                    device.state = State::Closing;
                    let held = device.quarantined_buffers();
                    let mut opened = device.opened.take();
                    let quarantine = std::mem::take(&mut device.quarantine);
                    self.call_device(index, Call::Destroy, move || {
                        let shared = opened.as_mut().map(|opened| std::mem::take(&mut opened.registrations));
                        let freed = Quarantine::free_by_deregistering(quarantine, shared.unwrap_or_default());
                        drop(opened);
                        DeviceDone::Closed(held, freed)
                    });
                }
            }
            State::Opening | State::Closing => {}
        }
        Time::NEVER
    }

    pub(super) fn device_done(&mut self, index: u32, done: DeviceDone<V>, now: Time) {
        let Some(device) = self.devices.get_mut(&index) else { return };
        match done {
            DeviceDone::Opened(Ok(opened)) => {
                device.name.clone_from(&opened.info.name);
                device.opened = Some(opened);
                device.failure = None;
                device.state = if device.gone { State::Going } else { State::Ready };
                let line = format!("RDMA device {} is open", device.name);
                self.notice(line, false);
            }
            DeviceDone::Opened(Err(reason)) => {
                device.state = State::Failed(now + REOPEN);
                let is_new_reason = device.failure.as_ref() != Some(&reason);
                device.failure = Some(reason.clone());
                if is_new_reason && !device.gone {
                    self.notice(reason, true);
                }
            }
            DeviceDone::Events(events) => {
                device.fetching_events = false;
                for event in events {
                    self.async_event(index, event);
                }
                return;
            }
            DeviceDone::GroupMade(id, result) => {
                self.group_made(index, id, result, now);
                return;
            }
            DeviceDone::GroupDestroyed => return,
            DeviceDone::Closed(held, Err(errno)) => {
                let line = format!(
                    "RDMA device {} would neither destroy a queue pair nor give up its memory: {errno}. {held} buffers \
                     stay out of use, and its driver may wait for this process; restart the target",
                    device.name
                );
                self.lost_buffers += held;
                self.devices.remove(&index);
                self.notice(line, true);
                self.scanner.hurry(now);
                return;
            }
            DeviceDone::Closed(_, Ok(freed)) => {
                let line = format!("RDMA device {} is closed", device.name);
                self.ring_bytes -= device.quarantined_ring_bytes;
                self.devices.remove(&index);
                self.notice(line, false);
                self.outputs.extend(freed.into_iter().map(|(core, buffers)| Output::Release(core, buffers)));
                self.scanner.hurry(now);
                return;
            }
        }
        self.changed.extend(self.links.iter().filter(|(_, link)| link.device() == Some(index)).map(|(&id, _)| id));
    }

    fn async_event(&mut self, index: u32, event: AsyncEvent) {
        match event {
            AsyncEvent::DeviceFatal => self.device_gone(index),
            AsyncEvent::QueueError(id) => self.group_failed(id),
            AsyncEvent::QpError(number) => {
                if let Some(link) = self.link_of_qp(index, number) {
                    self.close(link, Cause::Card("the card put the queue pair in error"));
                }
            }
            AsyncEvent::CommEstablished(number) => self.received_before_established(index, number),
            AsyncEvent::Port { number, up } => {
                let Some(info) =
                    self.devices.get_mut(&index).and_then(|device| Some(&mut device.opened.as_mut()?.info))
                else {
                    return;
                };
                if info.ports_down.contains(&number) == up {
                    info.ports_down.retain(|&down| down != number);
                    if !up {
                        info.ports_down.push(number);
                    }
                    let line = format!("RDMA device {} port {number} is {}", info.name, if up { "up" } else { "down" });
                    self.notice(line, !up);
                }
            }
        }
    }

    pub(super) fn link_of_qp(&self, index: u32, number: u32) -> Option<LinkId> {
        self.devices.get(&index)?.qp_links.get(&number).copied()
    }
}
