//! Connections, from a request to the destruction of their queue pair.
//!
//! A link has at most one job running. Once it has a cause to end, its next step is always towards being gone.

use std::sync::Arc;

use tiderace_reactor::{Cause, Errno, Lane, on_numa_node};

use super::build::{Builder, Built};
use super::calls::Call;
use super::device::Device;
use super::group::Reservation;
use super::quarantine::{Freed, Quarantine};
use super::room::MAX_RING_BYTES;
use super::{Fabric, Finished, LinkId, NO_ROOM_FOR_RINGS, Offer, Output, Placement, TOO_MANY_LINKS};
use crate::endpoint::Remains;
use crate::{Acceptance, Cm, CmEventKind, ConnectRequest, Endpoint, Plan, QpState, QueueId, Route, Verbs, WorkId};

/// A call that hangs cannot be given up, so this keeps its device's links from using up what all devices share.
const MAX_WAITING_FOR_HUNG_DRIVER: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Requested,
    /// Waiting for its device to open.
    Routed,
    Offered,
    /// Waiting for its queue group, then being built.
    Planned,
    /// Its endpoint is with a core, which has yet to post the receives.
    Built,
    Attached,
    Accepted,
}

pub(super) struct Link<V: Verbs> {
    pub listener: Option<usize>,
    request: ConnectRequest,
    stage: Stage,
    route: Option<Route>,
    /// Whether its device's count includes it.
    counted: bool,
    plan: Option<(Plan, Placement)>,
    /// What it counts against [`MAX_RING_BYTES`].
    ring_bytes: usize,
    reservation: Option<Reservation>,
    built: Option<Built<V>>,
    /// The call that its running job is in.
    busy: Option<&'static str>,
    ending: Option<Cause>,
    reject_data: Vec<u8>,
    /// Its core posts nothing more.
    quiet: bool,
    stopped: bool,
    remains: Option<Remains>,
    /// Buffers in the hands of its last job.
    destroying_with: usize,
    /// Data has come before the end of the handshake, and the connection manager has yet to be told.
    must_notify_established: bool,
}

pub(super) enum LinkDone<V: Verbs> {
    Routed(Result<Route, Errno>),
    /// With whether it can take receives.
    Built(Built<V>, Box<Endpoint<V>>, Result<(), Cause>),
    Accepted,
    Failed(Cause),
    Stopped,
    Called,
    Destroyed(Result<Freed, Quarantine<V>>),
}

impl<V: Verbs> Link<V> {
    pub fn device(&self) -> Option<u32> {
        self.route?.device.map(|(index, _)| index)
    }

    pub fn group(&self) -> Option<QueueId> {
        self.reservation.map(|reservation| reservation.group)
    }

    fn core(&self) -> usize {
        self.plan.as_ref().map_or(0, |(_, placement)| placement.core)
    }

    fn waits_for_driver(&self) -> bool {
        self.counted && (self.busy.is_some() || matches!(self.stage, Stage::Routed | Stage::Planned))
    }
}

fn peer_may_be_gone(cause: Cause) -> bool {
    cause.is_silence()
        || matches!(cause, Cause::PortDown | Cause::AddressChanged | Cause::Replaced | Cause::SessionEnded)
        || matches!(cause, Cause::DeviceRemoved | Cause::Card(_) | Cause::HandshakeFailed)
}

impl<V: Verbs> Fabric<V> {
    pub(super) fn connect_request(&mut self, listener_uid: u64, request: ConnectRequest) {
        let id = self.new_uid();
        let listener = self.listener_with_uid(listener_uid);
        let link = Link {
            listener,
            request,
            stage: Stage::Requested,
            route: None,
            counted: false,
            plan: None,
            ring_bytes: 0,
            reservation: None,
            built: None,
            busy: None,
            ending: None,
            reject_data: Vec::new(),
            quiet: false,
            stopped: false,
            remains: None,
            destroying_with: 0,
            must_notify_established: false,
        };
        self.links.insert(id, link);
        self.changed.insert(id);
        if listener.is_none() {
            self.close(id, Cause::DeviceRemoved);
        } else if self.links.len() > self.settings.max_links {
            self.close(id, TOO_MANY_LINKS);
        }
    }

    fn link(&mut self, id: LinkId) -> Option<&mut Link<V>> {
        self.changed.insert(id);
        self.links.get_mut(&id)
    }

    pub fn accept(&mut self, id: LinkId, plan: Plan, placement: Placement) {
        assert!(plan.receive_bytes <= Plan::LONGEST_RECEIVE_BYTES && plan.sends <= Plan::MAX_SENDS);
        let Some(link) = self.link(id).filter(|link| link.stage == Stage::Offered) else { return };
        link.stage = Stage::Planned;
        link.plan = Some((plan, placement));
        self.find_group(id);
    }

    /// Gives a planned link its place in a queue group, or another if its group could not be made.
    pub(super) fn find_group(&mut self, id: LinkId) {
        let Some(link) = self.link(id) else { return };
        link.reservation = None;
        let (Some(device), Some((plan, placement)), None) = (link.device(), link.plan.clone(), link.ending) else {
            return;
        };
        let counted = link.ring_bytes;
        let shape = self.shape_for(device, Some(placement.core), &plan);
        let ring_bytes = self.ring_bytes_of(device, &plan, shape);
        if self.ring_bytes - counted + ring_bytes > MAX_RING_BYTES {
            self.close(id, NO_ROOM_FOR_RINGS);
            return;
        }
        let Some(reservation) = self.reserve(device, placement.core, &plan, shape) else {
            self.close(id, Cause::DeviceRemoved);
            return;
        };
        self.ring_bytes = self.ring_bytes - counted + ring_bytes;
        self.links.entry(id).and_modify(|link| {
            link.ring_bytes = ring_bytes;
            link.reservation = Some(reservation);
        });
    }

    /// Answers an offer, with no [`Output::Refused`]. `private_data` tells the peer why, in its protocol's terms.
    pub fn reject(&mut self, id: LinkId, cause: Cause, private_data: Vec<u8>) {
        if let Some(link) = self.link(id) {
            link.reject_data = private_data;
            link.ending = link.ending.or(Some(cause));
        }
    }

    /// The link's core has posted its receives.
    pub fn attached(&mut self, id: LinkId) {
        if let Some(link) = self.link(id).filter(|link| link.stage == Stage::Built) {
            link.stage = Stage::Attached;
        }
    }

    /// Ends a link. The first cause counts.
    pub fn close(&mut self, id: LinkId, cause: Cause) {
        let Some(link) = self.link(id).filter(|link| link.ending.is_none()) else { return };
        link.ending = Some(cause);
        if link.stage >= Stage::Planned {
            self.outputs.push_back(Output::Close(id, cause));
        } else if let Some(listener) = link.listener {
            let peer = link.route.map(|route| route.peer);
            self.outputs.push_back(Output::Refused { listener, peer, cause });
        }
    }

    /// The link's core has stopped using it, so its queue pair may be flushed.
    pub fn quiesced(&mut self, id: LinkId, cause: Cause) {
        if let Some(link) = self.link(id) {
            link.quiet = true;
            link.ending = link.ending.or(Some(cause));
        }
    }

    /// The link's core has let go of it, drained or not.
    pub fn returned(&mut self, id: LinkId, endpoint: Endpoint<V>) {
        let drained = endpoint.is_drained();
        let remains = endpoint.dismantle();
        let link = self.link(id).expect("a link outlives its endpoint");
        link.quiet = true;
        link.remains = Some(remains);
        // Its queue may have broken without a word, or may yet get completions that no reservation covers.
        if !drained && let Some(group) = link.group() {
            self.retire_group(group);
        }
    }

    /// A better cause than the one that the link's core saw, where the fabric knows one.
    pub fn explain(&self, id: LinkId, cause: Cause) -> Cause {
        let Some(link) = self.links.get(&id) else { return cause };
        let (index, port) = link.route.and_then(|route| route.device).unzip();
        let info = index.and_then(|index| Some(&self.devices.get(&index)?.opened.as_ref()?.info));
        let port_is_down = info.zip(port).is_some_and(|(info, port)| info.ports_down.contains(&port));
        match link.ending {
            Some(Cause::DeviceRemoved) => Cause::DeviceRemoved,
            // iWARP flushes a queue pair when its peer closes the stream, and often before the event says so.
            _ if cause == Cause::FLUSHED && info.is_some_and(|info| info.iwarp) => Cause::PeerClosed,
            _ if port_is_down && cause.is_silence() => Cause::PortDown,
            _ => cause,
        }
    }

    /// The call that the link is waiting in, if any.
    pub fn waits_for(&self, id: LinkId) -> Option<&'static str> {
        self.links.get(&id)?.busy
    }

    /// Buffers that a card may still touch, and that are therefore lost to their pools for now.
    pub fn quarantined_buffers(&self) -> usize {
        let of_links = self
            .links
            .values()
            .map(|link| link.destroying_with + link.remains.as_ref().map_or(0, |remains| remains.buffers.len()));
        self.lost_buffers + of_links.chain(self.devices.values().map(Device::quarantined_buffers)).sum::<usize>()
    }

    pub(super) fn end_links(&mut self, cause: Cause, chosen: impl Fn(&Link<V>) -> bool) {
        let ids: Vec<LinkId> = self.links.iter().filter(|(_, link)| chosen(link)).map(|(&id, _)| id).collect();
        for id in ids {
            self.close(id, cause);
        }
    }

    pub(super) fn received_before_established(&mut self, device: u32, number: u32) {
        if let Some(link) = self.link_of_qp(device, number).and_then(|id| self.link(id)) {
            link.must_notify_established = true;
        }
    }

    pub(super) fn link_event(&mut self, id: LinkId, kind: &CmEventKind) {
        match kind {
            CmEventKind::Disconnected => self.close(id, Cause::PeerClosed),
            CmEventKind::HandshakeFailed => self.close(id, Cause::HandshakeFailed),
            CmEventKind::AddressChanged => self.close(id, Cause::AddressChanged),
            CmEventKind::DeviceRemoved => {
                if let Some(device) = self.links.get(&id).and_then(Link::device) {
                    self.device_gone(device);
                }
            }
            // The first message may come before the handshake's end is reported, and is served either way.
            CmEventKind::Established | CmEventKind::Request(_) | CmEventKind::Other => {}
        }
    }

    /// `what` is for `status`.
    fn job<J>(&mut self, id: LinkId, what: &'static str, job: J) -> impl FnOnce() -> Finished<V> + use<V, J>
    where
        J: FnOnce(&V::Cm) -> LinkDone<V>,
    {
        let cm = self.cm.clone().expect("links come from the channel");
        self.links.entry(id).and_modify(|link| link.busy = Some(what));
        move || Finished::Link(id, job(&cm))
    }

    fn call(
        &mut self,
        id: LinkId,
        what: &'static str,
        call: Call,
        job: impl FnOnce(&V::Cm) -> LinkDone<V> + Send + 'static,
    ) {
        /// For a link whose device is not known.
        const NO_DEVICE: u32 = u32::MAX;
        let device = self.links.get(&id).and_then(Link::device).unwrap_or(NO_DEVICE);
        let job = self.job(id, what, job);
        self.call_driver(device, call, job);
    }

    pub(super) fn advance_link(&mut self, id: LinkId) {
        self.take_next_step(id);
        self.note_whether_waiting(id);
    }

    fn note_whether_waiting(&mut self, id: LinkId) {
        let Some(link) = self.links.get(&id) else { return };
        let Some(device) = link.device().and_then(|index| self.devices.get_mut(&index)) else { return };
        if link.waits_for_driver() {
            device.waiting.insert(id);
        } else {
            device.waiting.remove(&id);
        }
    }

    fn take_next_step(&mut self, id: LinkId) {
        let Some(link) = self.links.get_mut(&id).filter(|link| link.busy.is_none()) else { return };
        if link.ending.is_some() {
            self.advance_ending(id);
            return;
        }
        let cm_id = link.request.id;
        let core = link.core();
        let device = link.device().and_then(|index| self.devices.get(&index));
        match (link.stage, device.and_then(|device| Some((device, device.ready()?)))) {
            (Stage::Requested | Stage::Routed, _) if self.stopping => self.close(id, Cause::Shutdown),
            (Stage::Requested, _) => {
                let lane = Lane("rdma-route", link.listener.unwrap_or(0) as u64);
                let job = self.job(id, "finding its device", move |cm| LinkDone::Routed(cm.route(cm_id)));
                self.work(lane, job);
            }
            (Stage::Routed, None) if device.is_some_and(|device| device.is_opening()) => {}
            (Stage::Routed, None) => {
                self.close(id, Cause::Refused("its RDMA device cannot be used; see `tiderace status`"))
            }
            (Stage::Routed, Some((_, opened))) => {
                let (Some(listener), Some(Route { peer, local, .. })) = (link.listener, link.route) else { return };
                link.stage = Stage::Offered;
                let device = opened.info.name.clone();
                let numa_node = opened.info.numa_node;
                let private_data = link.request.private_data.clone();
                let max_work_requests = opened.max_work_requests;
                let offer = Offer {
                    link: id,
                    listener,
                    peer,
                    local,
                    private_data,
                    device,
                    numa_node,
                    max_work_requests,
                    can_invalidate: opened.info.can_invalidate,
                    wants_short_messages: opened.shapes.without_data.is_some(),
                    reads: opened.read_depth(link.request.reads),
                };
                self.outputs.push_back(Output::Offer(offer));
            }
            (Stage::Planned, Some((device, opened))) => {
                let Some(group) = link.group() else { return };
                let Some(made) = device.groups.get(&group).and_then(|group| group.made.as_ref()) else { return };
                let Some((plan, placement)) = link.plan.clone() else { return };
                let builder = Builder::new(opened, core, group, made, plan, WorkId::new(placement.slot, id));
                let node = self.cores[core].numa_node;
                self.call(id, "creating its queue pair", Call::Make(core), move |cm| {
                    match on_numa_node(node, || builder.build()) {
                        Ok((built, endpoint)) => {
                            let started = cm.advance_qp(cm_id, &built.qp, QpState::Init);
                            LinkDone::Built(
                                built,
                                endpoint,
                                started.map_err(|errno| Cause::Call("initialise a queue pair", errno)),
                            )
                        }
                        Err(cause) => LinkDone::Failed(cause),
                    }
                });
            }
            (Stage::Attached, Some((_, opened))) => {
                let Some(built) = &link.built else { return };
                let Some((plan, _)) = &link.plan else { return };
                let qp = built.qp.clone();
                let Built { number: qp_number, shares_receives, .. } = *built;
                let reply = plan.reply.clone();
                let tos = link.listener.and_then(|listener| self.listeners[listener].spec.tos);
                let reads = opened.read_depth(link.request.reads);
                self.call(id, "accepting", Call::Make(core), move |cm| {
                    let states = [QpState::Init, QpState::ReadyToReceive(tos), QpState::ReadyToSend(reads)];
                    let ready = states.into_iter().try_for_each(|state| cm.advance_qp(cm_id, &qp, state));
                    let acceptance = Acceptance { uid: id, qp_number, reads, shares_receives, private_data: &reply };
                    match ready.and_then(|()| cm.accept(cm_id, acceptance)) {
                        Ok(()) => LinkDone::Accepted,
                        Err(errno) => LinkDone::Failed(Cause::Call("accept the connection", errno)),
                    }
                });
            }
            (Stage::Accepted, _) if link.must_notify_established => {
                link.must_notify_established = false;
                self.call(id, "ending its handshake", Call::Make(core), move |cm| {
                    // Fails harmlessly if the handshake has ended by itself.
                    let _ = cm.notify_established(cm_id);
                    LinkDone::Called
                });
            }
            _ => {}
        }
    }

    fn advance_ending(&mut self, id: LinkId) {
        let Some(link) = self.links.get_mut(&id) else { return };
        let cm_id = link.request.id;
        let accepted = link.stage == Stage::Accepted;
        let core = link.core();
        if link.quiet
            && !link.stopped
            && let Some(built) = &link.built
        {
            let qp = built.qp.clone();
            link.stopped = true;
            // iWARP flushes nothing for a graceful close without a stream, and may wait a minute for a dead peer.
            let gracefully = accepted && !link.ending.is_some_and(peer_may_be_gone);
            self.call(id, "stopping its queue pair", Call::Stop(core), move |cm| {
                // If either fails, the drain's deadline passes and the pair is destroyed all the same.
                let stopped = if gracefully { V::close_qp(&qp) } else { V::stop_qp(&qp) };
                if accepted {
                    let _ = cm.disconnect(cm_id);
                }
                if stopped.is_ok() { LinkDone::Stopped } else { LinkDone::Called }
            });
            return;
        }
        if link.built.is_some() && link.remains.is_none() {
            return;
        }
        link.destroying_with = link.remains.as_ref().map_or(0, |remains| remains.buffers.len());
        let parts = link.built.take().zip(link.remains.take());
        let reject_data = std::mem::take(&mut link.reject_data);
        if let Some((built, _)) = &parts
            && let Some(device) = link.device().and_then(|index| self.devices.get_mut(&index))
        {
            device.qp_links.remove(&built.number);
        }
        let call = if parts.is_some() { Call::Destroy } else { Call::Reject };
        self.call(id, "destroying its queue pair", call, move |cm| {
            if !accepted {
                let _ = cm.reject(cm_id, &reject_data);
            }
            let outcome = parts.map(|(Built { qp, registrations, .. }, remains)| {
                let destroyed =
                    V::destroy_qp(Arc::into_inner(qp).expect("the endpoint and all other jobs have let go"));
                (destroyed, Quarantine { core, registrations, remains })
            });
            cm.destroy(cm_id);
            LinkDone::Destroyed(match outcome {
                Some((Err(_), held)) => Err(held),
                Some((Ok(()), held)) => Ok(held.free()),
                None => Ok(Vec::new()),
            })
        });
    }

    pub(super) fn link_done(&mut self, id: LinkId, done: LinkDone<V>) {
        let Some(link) = self.links.get_mut(&id) else { return };
        self.changed.insert(id);
        link.busy = None;
        match done {
            LinkDone::Routed(Ok(route)) => self.routed(id, route),
            LinkDone::Routed(Err(errno)) => self.close(id, Cause::Call("find the connection's device", errno)),
            LinkDone::Built(built, endpoint, started) => {
                link.stage = Stage::Built;
                if let Some(device) = link.device().and_then(|index| self.devices.get_mut(&index)) {
                    device.qp_links.insert(built.number, id);
                }
                link.built = Some(built);
                match link.ending.or(started.err()) {
                    Some(cause) => {
                        self.close(id, cause);
                        self.returned(id, *endpoint);
                    }
                    None => self.outputs.push_back(Output::Built(id, endpoint)),
                }
            }
            LinkDone::Accepted => {
                link.stage = Stage::Accepted;
                self.outputs.push_back(Output::Accepted(id));
            }
            LinkDone::Failed(cause) => self.close(id, cause),
            LinkDone::Stopped => self.outputs.push_back(Output::Stopped(id)),
            LinkDone::Called => {}
            LinkDone::Destroyed(outcome) => self.destroyed(id, outcome),
        }
    }

    /// However many wait for a driver that only has much to do, they all get their turn.
    fn is_clogged(&self, device: u32) -> bool {
        self.devices.get(&device).is_some_and(|device| device.waiting.len() >= MAX_WAITING_FOR_HUNG_DRIVER)
            && self.calls.is_hung(device, self.now)
    }

    fn routed(&mut self, id: LinkId, route: Route) {
        let is_clogged = route.device.is_some_and(|(index, _)| self.is_clogged(index));
        let Some(link) = self.links.get_mut(&id) else { return };
        link.stage = Stage::Routed;
        link.route = Some(route);
        // The kernel treats a loopback address as a wildcard.
        let bound = link.listener.map(|listener| self.listeners[listener].spec.address.ip());
        match route.device {
            _ if link.ending.is_some() => {}
            _ if bound.is_some_and(|bound| !bound.is_unspecified() && bound != route.local.ip()) => {
                self.close(id, Cause::Refused("it came to an address that the listener is not bound to"));
            }
            _ if link.request.reads == 0 => {
                self.close(id, Cause::Refused("the host allows no RDMA READ, which writes need"))
            }
            None => self.close(id, Cause::DeviceRemoved),
            Some((index, _)) if self.devices.get(&index).is_some_and(Device::is_leaving) => {
                self.close(id, Cause::DeviceRemoved)
            }
            Some(_) if is_clogged => self.close(
                id,
                Cause::Refused("its RDMA device's driver hangs, and 512 connections wait for it; check the kernel log"),
            ),
            Some((index, _)) => {
                link.counted = true;
                self.need_device(index);
                self.devices.entry(index).and_modify(|device| device.links += 1);
                self.note_whether_waiting(id);
            }
        }
    }

    fn destroyed(&mut self, id: LinkId, outcome: Result<Freed, Quarantine<V>>) {
        let Some(link) = self.links.remove(&id) else { return };
        let ring_bytes = link.ring_bytes;
        if outcome.is_ok() {
            self.ring_bytes -= ring_bytes;
        }
        if link.plan.is_some() {
            self.outputs.push_back(Output::Gone(id));
        }
        if !link.counted {
            return;
        }
        let Some(device) = link.device().and_then(|index| self.devices.get_mut(&index)) else { return };
        device.links -= 1;
        device.waiting.remove(&id);
        if let Some(reservation) = link.reservation
            && let Some(group) = device.groups.get_mut(&reservation.group)
        {
            group.release(reservation, outcome.is_ok());
        }
        match outcome {
            Ok(freed) => self.outputs.extend(freed.into_iter().map(|(core, buffers)| Output::Release(core, buffers))),
            Err(held) => {
                let line = format!(
                    "a queue pair could not be destroyed; its {} buffers are quarantined until its device is closed",
                    held.buffers()
                );
                device.quarantined_ring_bytes += ring_bytes;
                device.quarantine.push(held);
                self.notice(line, true);
            }
        }
    }
}
