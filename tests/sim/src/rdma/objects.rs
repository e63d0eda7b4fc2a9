//! Devices, registered memory and completion queues.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::os::fd::RawFd;

use tiderace_rdma::{Access, AsyncEvent, DeviceInfo, Local, WorkCompletion};
use tiderace_reactor::{Errno, Span, wide};

use super::{CardSpec, Fault, Rdma, status};
use crate::env::Env;

pub(super) struct Device {
    pub spec: CardSpec,
    pub contexts: usize,
    pub async_descriptor: RawFd,
    pub async_events: Vec<AsyncEvent>,
}

pub(super) struct Registration {
    device: u32,
    span: Span,
    access: Access,
}

/// A completion, and the places in its queue pair that polling it frees.
pub(super) struct Entry {
    pub completion: WorkCompletion,
    pub qp: u32,
    pub sends: u32,
    pub receives: u32,
}

pub(super) struct Cq {
    pub device: u32,
    capacity: usize,
    entries: VecDeque<Entry>,
    armed: bool,
}

/// Whether an amount that the target asks for is within a limit that the device has stated.
pub(super) fn within(amount: u32, limit: i32) -> bool {
    i64::from(amount) <= i64::from(limit)
}

impl Rdma {
    pub fn add_device(&mut self, env: &mut Env, spec: CardSpec) -> u32 {
        let (index, async_descriptor) = (self.new_number(), env.new_descriptor());
        self.devices.insert(index, Device { spec, contexts: 0, async_descriptor, async_events: Vec::new() });
        index
    }

    pub(super) fn device_at(&self, address: IpAddr) -> Option<u32> {
        self.devices.iter().find(|(_, device)| device.spec.address == address).map(|(&index, _)| index)
    }

    pub(super) fn info(&self, device: u32) -> &DeviceInfo {
        &self.devices[&device].spec.info
    }

    pub(super) fn open_device(&mut self, index: u32) -> Result<(RawFd, DeviceInfo), Errno> {
        let device = self.devices.get_mut(&index).ok_or(Errno::NODEV)?;
        device.contexts += 1;
        Ok((device.async_descriptor, device.spec.info.clone()))
    }

    pub(super) fn close_device(&mut self, index: u32) {
        self.devices.entry(index).and_modify(|device| device.contexts -= 1);
    }

    pub(super) fn take_async_events(&mut self, env: &mut Env, index: u32) -> Vec<AsyncEvent> {
        let Some(device) = self.devices.get_mut(&index) else { return Vec::new() };
        env.set_readable(device.async_descriptor, false);
        std::mem::take(&mut device.async_events)
    }

    pub(super) fn register(&mut self, device: u32, span: Span, access: Access) -> u32 {
        let key = self.new_number();
        self.registrations.insert(key, Registration { device, span, access });
        key
    }

    pub(super) fn deregister(&mut self, key: u32) {
        self.registrations.remove(&key);
    }

    /// The memory that a work request names, if its key allows that access.
    pub(super) fn resolve(&self, device: u32, local: Local, access: Access) -> Result<Span, Fault> {
        let refuse = |why| Fault::blame(status::LOCAL_PROTECTION, format!("local key {} {why}", local.key));
        let registration = self.registrations.get(&local.key).filter(|registration| registration.device == device);
        let Registration { span, access: granted, .. } = registration.ok_or_else(|| refuse("is not registered"))?;
        if access == Access::RemoteWrite && *granted != access {
            return Err(refuse("lacks the remote write access that an iWARP read needs"));
        }
        let offset = local.address.checked_sub(span.address()).and_then(|offset| usize::try_from(offset).ok());
        let offset = offset.filter(|&offset| offset.saturating_add(wide(local.len)) <= span.len());
        Ok(span.part(offset.ok_or_else(|| refuse("does not cover the request"))?, wide(local.len)))
    }

    pub(super) fn create_cq(&mut self, env: &mut Env, device: u32, entries: u32) -> Result<RawFd, Errno> {
        if entries == 0 || !within(entries, self.info(device).max_completions) {
            env.flag(format!("a completion queue of {entries} is beyond the device's limits"));
            return Err(Errno::INVAL);
        }
        let descriptor = env.new_descriptor();
        self.cqs.insert(descriptor, Cq { device, capacity: wide(entries), entries: VecDeque::new(), armed: false });
        Ok(descriptor)
    }

    pub(super) fn destroy_cq(&mut self, env: &mut Env, cq: RawFd) {
        if self.qps.values().any(|qp| qp.cq == cq) {
            env.flag("a completion queue was destroyed before its queue pairs");
        }
        self.cqs.remove(&cq);
    }

    pub(super) fn push_completion(&mut self, env: &mut Env, descriptor: RawFd, entry: Entry) {
        let Some(cq) = self.cqs.get_mut(&descriptor) else { return };
        if cq.entries.len() == cq.capacity {
            return env.flag(format!("a completion queue of {} overflowed", cq.capacity));
        }
        cq.entries.push_back(entry);
        if std::mem::take(&mut cq.armed) {
            env.set_readable(descriptor, true);
        }
    }

    pub(super) fn poll(&mut self, cq: RawFd, into: &mut [WorkCompletion]) -> Result<usize, Errno> {
        let entries = &mut self.cqs.get_mut(&cq).ok_or(Errno::BADF)?.entries;
        let count = entries.len().min(into.len());
        for (slot, entry) in into.iter_mut().zip(entries.drain(..count)) {
            *slot = entry.completion;
            // As on Soft-RoCE, a destroyed queue pair's completions stay in the queue.
            if let Some(qp) = self.qps.get_mut(&entry.qp) {
                qp.free_sends += entry.sends;
                qp.free_receives += entry.receives;
            }
        }
        Ok(count)
    }

    /// Completions that are in the queue already notify nobody.
    pub(super) fn arm(&mut self, cq: RawFd) -> Result<(), Errno> {
        self.cqs.get_mut(&cq).map(|cq| cq.armed = true).ok_or(Errno::BADF)
    }
}
