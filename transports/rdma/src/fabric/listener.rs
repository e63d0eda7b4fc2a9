//! Listeners: waiting → listening, and made afresh whenever their device or address goes.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tiderace_reactor::{Errno, Lane, Time};

use super::{Fabric, Finished};
use crate::{Cm, CmEventKind, CmId, Verbs};

/// Nothing announces that an address has appeared, so a waiting listener keeps trying.
const RETRY: Duration = Duration::from_millis(250);
/// Nor that it has moved to another device.
const RECHECK: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ListenerSpec {
    pub address: SocketAddr,
    pub tos: Option<u8>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ListenerState {
    Listening,
    /// With the cause and the fix.
    Waiting(String),
    /// Waiting too, but for something that will not pass by itself.
    Blocked(String),
}

#[derive(Clone, Copy)]
pub(super) struct Bound {
    id: CmId,
    /// `None` for a wildcard, which covers devices as they come.
    device: Option<u32>,
}

pub(super) struct Listener {
    pub spec: ListenerSpec,
    bound: Option<Bound>,
    /// The `uid` of the id that is bound or being bound.
    uid: u64,
    /// That id is useless, and must be replaced.
    stale: bool,
    /// It is no longer in the config.
    removed: bool,
    busy: bool,
    due: Time,
    state: Option<ListenerState>,
    /// The last state that a try has ended in, which is what the log knows.
    announced: Option<ListenerState>,
    /// A device that served it and has gone. The kernel binds to that until all its other users have let go.
    dying: Option<u32>,
}

pub(super) enum ListenerDone<V: Verbs> {
    Bound(Option<Arc<V::Cm>>, Result<Bound, ListenerState>),
    Checked { moved: bool },
    Destroyed,
}

impl Listener {
    pub fn new(spec: ListenerSpec) -> Self {
        Self {
            spec,
            bound: None,
            uid: 0,
            stale: false,
            removed: false,
            busy: false,
            due: Time::ZERO,
            state: None,
            announced: None,
            dying: None,
        }
    }

    pub fn is_closed(&self) -> bool {
        self.bound.is_none() && !self.busy
    }

    pub fn has_been_tried(&self) -> bool {
        self.state.is_some() || self.removed
    }

    pub fn needs_device(&self, index: u32) -> bool {
        self.bound.is_some_and(|bound| !self.stale && bound.device.is_none_or(|device| device == index))
    }

    pub fn is_bound_to(&self, index: u32) -> bool {
        !self.stale && self.bound.is_some_and(|bound| bound.device == Some(index))
    }

    pub fn device_gone(&mut self, index: u32, was_open: bool) {
        if was_open && self.bound.is_some_and(|bound| bound.device == Some(index)) {
            self.dying = Some(index);
        }
        self.stale |= self.is_bound_to(index);
    }
}

fn unanswered() -> ListenerState {
    ListenerState::Waiting("the kernel has not answered yet".into())
}

fn explain(address: SocketAddr, errno: Errno) -> ListenerState {
    match errno {
        Errno::ADDRINUSE => {
            ListenerState::Blocked("the port is in use; stop what listens there, or choose another".into())
        }
        Errno::ACCESS => ListenerState::Blocked("ports below 1024 need root; choose a higher one".into()),
        Errno::NODEV | Errno::ADDRNOTAVAIL => ListenerState::Waiting(format!(
            "no RDMA device has the address {}; see `rdma link` and `ip address`",
            address.ip()
        )),
        _ => ListenerState::Waiting(format!("cannot listen: {errno}; check the kernel log")),
    }
}

fn open_cm<V: Verbs>(verbs: &V) -> Result<Arc<V::Cm>, ListenerState> {
    verbs.open_cm().map(Arc::new).map_err(|errno| {
        let fix = if errno == Errno::NOENT {
            "load the driver, and run `modprobe rdma_ucm`"
        } else {
            "check its permissions"
        };
        ListenerState::Waiting(format!("cannot open /dev/infiniband/rdma_cm: {errno}; {fix}"))
    })
}

fn listen<V: Verbs>(verbs: &V, cm: &V::Cm, spec: ListenerSpec, uid: u64, dying: Option<u32>) -> Result<Bound, Errno> {
    let id = cm.bind(spec.address, spec.tos, uid)?;
    let start = || {
        let device = cm.route(id)?.device.map(|(index, _)| index);
        // One that has only failed stays listed, and is opened afresh.
        if device == dying
            && let Some(device) = device
            && !verbs.list_devices()?.contains(&device)
        {
            return Err(Errno::NODEV);
        }
        cm.listen(id)?;
        Ok(Bound { id, device })
    };
    start().inspect_err(|_| cm.destroy(id))
}

/// Whether the address now leads to another device, or to none.
fn has_moved<V: Verbs>(cm: &V::Cm, mut address: SocketAddr, device: u32, uid: u64) -> bool {
    address.set_port(0);
    match cm.bind(address, None, uid) {
        Ok(probe) => {
            let route = cm.route(probe);
            cm.destroy(probe);
            route.is_ok_and(|route| route.device.is_some_and(|(index, _)| index != device))
        }
        Err(errno) => matches!(errno, Errno::NODEV | Errno::ADDRNOTAVAIL),
    }
}

impl<V: Verbs> Fabric<V> {
    /// Changes a listener, or makes one at the next index or at a [free](Self::is_listener_free) one.
    pub fn set_listener(&mut self, index: usize, spec: ListenerSpec) {
        // One that comes after the start has its first answer logged, as a change.
        let state = self.running.then(unanswered);
        let new = Listener { announced: state.clone(), state, ..Listener::new(spec) };
        match self.listeners.get_mut(index) {
            None => self.listeners.push(new),
            Some(listener) if listener.removed => *listener = new,
            Some(listener) => {
                listener.stale |= listener.spec != spec;
                listener.spec = spec;
            }
        }
    }

    /// Its links are left to their owner to close.
    pub fn remove_listener(&mut self, index: usize) {
        self.listeners[index].removed = true;
    }

    pub fn is_listener_free(&self, index: usize) -> bool {
        let listener = &self.listeners[index];
        listener.removed && listener.is_closed() && !self.links.values().any(|link| link.listener == Some(index))
    }

    pub fn listener_state(&self, index: usize) -> ListenerState {
        let listener = &self.listeners[index];
        let device = listener.bound.and_then(|bound| self.devices.get(&bound.device?));
        match (device.and_then(|device| device.failure()), &listener.state) {
            (Some(reason), _) => ListenerState::Waiting(reason.into()),
            (None, Some(state)) => state.clone(),
            (None, None) => unanswered(),
        }
    }

    pub(super) fn listener_with_uid(&self, uid: u64) -> Option<usize> {
        self.listeners.iter().position(|listener| listener.uid == uid)
    }

    pub(super) fn listener_event(&mut self, uid: u64, kind: &CmEventKind) {
        let Some(index) = self.listener_with_uid(uid) else { return };
        let listener = &mut self.listeners[index];
        listener.stale |= matches!(kind, CmEventKind::DeviceRemoved | CmEventKind::AddressChanged);
        if let (CmEventKind::DeviceRemoved, Some(Bound { device: Some(device), .. })) = (kind, listener.bound) {
            self.device_gone(device);
        }
    }

    pub(super) fn advance_listeners(&mut self, now: Time) -> Time {
        let mut next = Time::NEVER;
        for index in 0..self.listeners.len() {
            // One at a time until there is a channel, which they all share.
            if !self.listeners[index].busy
                && (self.cm.is_some() || self.listeners.iter().all(|listener| !listener.busy))
            {
                next = next.min(self.advance_listener(index, now));
            }
        }
        next
    }

    fn advance_listener(&mut self, index: usize, now: Time) -> Time {
        let Listener { spec, bound, stale, due, removed, dying, .. } = self.listeners[index];
        let lane = Lane("rdma-listen", index as u64);
        let cm = self.cm.clone();
        match (bound, cm.clone()) {
            (Some(bound), Some(cm)) if stale || removed || self.stopping => {
                self.listeners[index].bound = None;
                let reason = if stale { "its device or address has gone" } else { "the target is stopping" };
                self.listeners[index].state = Some(ListenerState::Waiting(reason.into()));
                self.work(lane, move || {
                    cm.destroy(bound.id);
                    Finished::Listener(index, ListenerDone::Destroyed)
                });
            }
            _ if removed || self.stopping || self.are_listeners_held => return Time::NEVER,
            (Some(Bound { device: None, .. }), Some(_)) => return Time::NEVER,
            _ if now < due => return due,
            (Some(Bound { device: Some(device), .. }), Some(cm)) => {
                let uid = self.new_uid();
                self.work(lane, move || {
                    Finished::Listener(
                        index,
                        ListenerDone::Checked { moved: has_moved::<V>(&cm, spec.address, device, uid) },
                    )
                });
            }
            (None, _) | (_, None) => {
                let verbs = self.verbs.clone();
                let uid = self.new_uid();
                self.listeners[index].uid = uid;
                self.listeners[index].stale = false;
                self.work(lane, move || {
                    let cm = cm.map_or_else(|| open_cm(&verbs), Ok);
                    let bound = cm.clone().and_then(|cm| {
                        listen(&verbs, &cm, spec, uid, dying).map_err(|errno| explain(spec.address, errno))
                    });
                    Finished::Listener(index, ListenerDone::Bound(cm.ok(), bound))
                });
            }
        }
        self.listeners[index].busy = true;
        Time::NEVER
    }

    pub(super) fn listener_done(&mut self, index: usize, done: ListenerDone<V>, now: Time) {
        let listener = &mut self.listeners[index];
        listener.busy = false;
        match done {
            ListenerDone::Destroyed => listener.due = now,
            ListenerDone::Checked { moved } => {
                listener.stale |= moved;
                listener.due = now + RECHECK;
            }
            ListenerDone::Bound(cm, result) => {
                if self.cm.is_none() {
                    self.cm = cm;
                }
                listener.bound = result.as_ref().ok().copied();
                listener.due = now + if result.is_ok() { RECHECK } else { RETRY };
                if let Some(Bound { device, .. }) = listener.bound {
                    self.scanner.hurry(now);
                    if let Some(device) = device {
                        self.need_device(device);
                    }
                }
                let state = match result {
                    Ok(_) => ListenerState::Listening,
                    Err(state) => state,
                };
                self.set_listener_state(index, state);
            }
        }
    }

    fn set_listener_state(&mut self, index: usize, state: ListenerState) {
        let listener = &mut self.listeners[index];
        let address = listener.spec.address;
        listener.state = Some(state.clone());
        // The first state is reported with the start.
        let has_changed = listener.announced.as_ref().is_some_and(|before| *before != state);
        listener.announced = Some(state.clone());
        if has_changed && !listener.removed && !self.stopping {
            match state {
                ListenerState::Listening => self.notice(format!("RDMA listener {address} is listening"), false),
                ListenerState::Waiting(why) | ListenerState::Blocked(why) => {
                    self.notice(format!("RDMA listener {address} is waiting: {why}"), true);
                }
            }
        }
    }
}
