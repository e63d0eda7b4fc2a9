//! Devices, registered memory and completion queues.

use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::RawFd;

use tiderace_rdma::{AsyncEvent, DeviceInfo, Local, Registered, WorkCompletion};
use tiderace_reactor::{Errno, wide};

use super::{CardSpec, Fault, Profile, Rdma, status};
use crate::env::{Env, Event};
use crate::raw::Lent;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Health {
    Working,
    /// Still listed.
    Failed,
    /// Its verbs work until it is closed.
    Removing,
    Pulled,
}

pub(super) struct Device {
    pub health: Health,
    pub spec: CardSpec,
    pub contexts: usize,
    pub async_descriptor: RawFd,
    pub async_events: Vec<AsyncEvent>,
}

impl Device {
    pub fn new(env: &mut Env, spec: CardSpec) -> Self {
        Self {
            health: Health::Working,
            spec,
            contexts: 0,
            async_descriptor: env.new_descriptor(),
            async_events: Vec::new(),
        }
    }

    pub fn is_listed(&self) -> bool {
        matches!(self.health, Health::Working | Health::Failed)
    }

    pub fn is_dead(&self) -> bool {
        matches!(self.health, Health::Failed | Health::Pulled)
    }
}

#[derive(Default)]
pub(super) struct Domain {
    /// How many it has ever had.
    queue_pairs: usize,
    /// Of the memory that peers may write.
    open_keys: Vec<u32>,
}

pub(super) struct ThreadDomain {
    pub protection_domain: u32,
    /// The only one that may post to its queue pairs, since they have no lock.
    pub poster: Option<Event>,
}

pub(super) struct Registration {
    domain: u32,
    addresses: Range<u64>,
    access: Access,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    Local,
    RemoteWrite,
}

/// A completion, and the places in its queue pair that polling it frees.
pub(super) struct Entry {
    pub completion: WorkCompletion,
    pub sends: u32,
    pub receives: u32,
    /// Where the receive was from, if it was shared.
    pub srq: Option<u32>,
}

pub(super) struct Cq {
    pub device: u32,
    pub tag: u32,
    /// It takes no more completions.
    pub broken: bool,
    pub poll_fails: bool,
    capacity: usize,
    entries: VecDeque<Entry>,
    armed: bool,
}

/// Whether an amount that the target asks for is within a limit that the device has stated.
pub(super) fn within(amount: u32, limit: i32) -> bool {
    i64::from(amount) <= i64::from(limit)
}

impl Rdma {
    pub(super) fn device(&mut self, index: u32) -> &mut Device {
        self.devices.get_mut(&index).expect("devices are never forgotten")
    }

    pub(super) fn profile(&self, device: u32) -> Profile {
        self.devices[&device].spec.profile
    }

    pub(super) fn list_devices(&self) -> Vec<u32> {
        self.devices.iter().filter(|(_, device)| device.is_listed()).map(|(&index, _)| index).collect()
    }

    pub(super) fn info(&self, device: u32) -> &DeviceInfo {
        &self.devices[&device].spec.info
    }

    pub(super) fn open_device(&mut self, index: u32) -> Result<(RawFd, DeviceInfo), Errno> {
        let device = self.devices.get_mut(&index).filter(|device| device.is_listed()).ok_or(Errno::NODEV)?;
        device.contexts += 1;
        Ok((device.async_descriptor, device.spec.info.clone()))
    }

    pub(super) fn close_device(&mut self, env: &mut Env, index: u32) {
        self.device(index).contexts -= 1;
        if self.device(index).contexts == 0 {
            self.take_async_events(env, index);
            self.qps.retain(|_, qp| qp.device != index);
            self.plug_in(env);
        }
    }

    pub(super) fn take_async_events(&mut self, env: &mut Env, index: u32) -> Vec<AsyncEvent> {
        let Some(device) = self.devices.get_mut(&index) else { return Vec::new() };
        env.set_readable(device.async_descriptor, false);
        std::mem::take(&mut device.async_events)
    }

    pub(super) fn create_domain(&mut self) -> u32 {
        let domain = self.new_number();
        self.domains.insert(domain, Domain::default());
        domain
    }

    pub(super) fn create_thread_domain(&mut self, device: u32, protection_domain: u32) -> Result<u32, Errno> {
        if !self.profile(device).has_thread_domains() {
            return Err(Errno::OPNOTSUPP);
        }
        let number = self.new_number();
        self.thread_domains.insert(number, ThreadDomain { protection_domain, poster: None });
        Ok(number)
    }

    pub(super) fn register(&mut self, env: &mut Env, domain: u32, memory: Registered) -> u32 {
        let (start, len) = memory.start_and_len();
        let address = start.expose_provenance() as u64;
        let access = if let Registered::RemoteWrite(_) = memory { Access::RemoteWrite } else { Access::Local };
        let registration = Registration { domain, addresses: address..address + len as u64, access };
        let key = self.new_number();
        self.registrations.insert(key, registration);
        if access == Access::RemoteWrite {
            self.domains.entry(domain).or_default().open_keys.push(key);
            self.check_exposure(env, key);
        }
        key
    }

    /// A peer can guess keys, so it can write to all that is open in its domain. That must be for its data alone.
    pub(super) fn check_exposure(&self, env: &mut Env, key: u32) {
        let Some(open) = self.registrations.get(&key) else { return };
        let aliases = |(&other_key, other): (&u32, &Registration)| {
            other_key != key && other.addresses.start < open.addresses.end && open.addresses.start < other.addresses.end
        };
        if self.domains[&open.domain].queue_pairs > 1 || self.registrations.iter().any(aliases) {
            env.flag("a host can write to memory that other hosts' data passes through");
        }
    }

    pub(super) fn join_domain(&mut self, env: &mut Env, domain: u32) {
        self.domains.entry(domain).or_default().queue_pairs += 1;
        for &key in &self.domains[&domain].open_keys {
            self.check_exposure(env, key);
        }
    }

    pub(super) fn deregister(&mut self, key: u32) {
        self.registrations.remove(&key);
    }

    /// The memory that a work request names, if its key allows that access.
    pub(super) fn resolve(&self, domain: u32, local: Local, access: Access) -> Result<Lent, Fault> {
        let refuse = |why| Fault::blame(status::LOCAL_PROTECTION, format!("local key {} {why}", local.key));
        let registration = self.registrations.get(&local.key).filter(|registration| registration.domain == domain);
        let Registration { addresses, access: granted, .. } =
            registration.ok_or_else(|| refuse("is not registered"))?;
        if access == Access::RemoteWrite && *granted != access {
            return Err(refuse("lacks the remote write access that an iWARP read needs"));
        }
        if local.address < addresses.start || local.address.saturating_add(local.len.into()) > addresses.end {
            return Err(refuse("does not cover the request"));
        }
        Ok(Lent::new(local.address, wide(local.len)))
    }

    pub(super) fn create_cq(&mut self, env: &mut Env, device: u32, entries: u32, tag: u32) -> Result<RawFd, Errno> {
        if entries == 0 || !within(entries, self.info(device).max_completions) {
            env.flag(format!("a completion queue of {entries} is beyond the device's limits"));
            return Err(Errno::INVAL);
        }
        let descriptor = env.new_descriptor();
        self.cqs.insert(
            descriptor,
            Cq {
                device,
                tag,
                broken: false,
                poll_fails: false,
                capacity: wide(entries),
                entries: VecDeque::new(),
                armed: false,
            },
        );
        Ok(descriptor)
    }

    pub(super) fn destroy_cq(&mut self, env: &mut Env, cq: RawFd) {
        if self.qps.values().any(|qp| qp.cq == cq && !qp.abandoned) {
            env.flag("a completion queue was destroyed before its queue pairs");
        }
        self.cqs.remove(&cq);
    }

    pub(super) fn push_completion(&mut self, env: &mut Env, descriptor: RawFd, entry: Entry) {
        let Some(cq) = self.cqs.get_mut(&descriptor).filter(|cq| !cq.broken) else { return };
        if cq.entries.len() == cq.capacity {
            return env.flag(format!("a completion queue of {} overflowed", cq.capacity));
        }
        cq.entries.push_back(entry);
        if std::mem::take(&mut cq.armed) {
            env.set_readable(descriptor, true);
        }
    }

    pub(super) fn poll(&mut self, cq: RawFd, into: &mut [WorkCompletion]) -> Result<usize, Errno> {
        let Cq { entries, .. } = self.cqs.get_mut(&cq).filter(|cq| !cq.poll_fails).ok_or(Errno::IO)?;
        let count = entries.len().min(into.len());
        for (slot, entry) in into.iter_mut().zip(entries.drain(..count).collect::<Vec<_>>()) {
            *slot = entry.completion;
            self.free_places(&entry);
        }
        Ok(count)
    }

    pub(super) fn free_places(&mut self, entry: &Entry) {
        if let Some(srq) = entry.srq {
            self.srqs.entry(srq).and_modify(|srq| srq.free_places += entry.receives);
        } else if let Some(qp) = self.qps.get_mut(&entry.completion.qp_number) {
            qp.free_sends += entry.sends;
            qp.free_receives += entry.receives;
        }
    }

    pub(super) fn purge_completions(&mut self, env: &mut Env, cq: RawFd, qp: u32) {
        self.damage.delayed.remove(&qp);
        let Some(Cq { entries, .. }) = self.cqs.get_mut(&cq) else { return };
        let (purged, kept): (VecDeque<_>, _) = entries.drain(..).partition(|entry| entry.completion.qp_number == qp);
        *entries = kept;
        for entry in purged.iter().filter(|entry| entry.srq.is_some()) {
            env.note("shared receive purged");
            self.free_places(entry);
        }
    }

    /// Completions that are in the queue already notify nobody.
    pub(super) fn arm(&mut self, cq: RawFd) -> Result<(), Errno> {
        if self.devices[&self.cqs[&cq].device].is_dead() && !self.profile(self.cqs[&cq].device).pulls_context() {
            self.damage.queue_broke = true;
            return Err(Errno::IO);
        }
        self.cqs.get_mut(&cq).map(|cq| cq.armed = true).ok_or(Errno::BADF)
    }
}
