//! [`Verbs`] on libibverbs.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::ptr;
use std::sync::Arc;

use rdma_sys as sys;
use sys::ibv_event_type as Event;
use tiderace_reactor::Errno;

use super::objects::{Context, Cq, Domain, Memory, Qp, Srq, check, last_errno, with_devices};
use super::{KernelCm, hotplug};
use crate::{
    AsyncEvent, DeviceInfo, Local, Operation, QpShape, Receive, Registered, Remote, SendRequest, Verbs, WorkCompletion,
};

const CHAIN: usize = <Kernel as Verbs>::CHAIN;
const EVENTS_PER_CALL: usize = 256;

/// Lets libibverbs free its objects after a driver has pulled their context away. Call before starting any thread.
///
/// Its manual then forbids fetching an event while anything is destroyed. Only the event's own object matters: a
/// completion queue goes after its core has let go of it, and async events are fetched in the lane that destroys.
pub fn prepare_environment() {
    if std::fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() == 1) {
        // SAFETY: this is the only thread, so nothing else reads the environment.
        unsafe { std::env::set_var("RDMAV_ALLOW_DISASSOC_DESTROY", "1") }
    }
}

#[derive(Clone, Default)]
pub struct Kernel {
    hotplug: Option<Arc<OwnedFd>>,
}

impl Kernel {
    /// Listens for the kernel's device announcements too, where that is allowed.
    pub fn with_hotplug() -> Self {
        Self { hotplug: hotplug::subscribe().ok().map(Arc::new) }
    }
}

#[inline]
fn element(local: Local) -> sys::ibv_sge {
    sys::ibv_sge { addr: local.address, length: local.len, lkey: local.key }
}

/// `ibv_async_event`, with its type as an integer: the binding's enum lacks values that newer kernels send.
#[repr(C)]
struct RawEvent {
    element: sys::ibv_async_event_element_t,
    kind: u32,
}

const _: () = assert!(size_of::<RawEvent>() == size_of::<sys::ibv_async_event>());

impl RawEvent {
    /// # Safety
    /// The event must have been fetched and not yet acknowledged, which keeps its object alive.
    unsafe fn decode(&self) -> Option<AsyncEvent> {
        let is = |kind: Event| self.kind == kind as u32;
        // SAFETY: the kind says which member of the union is set, and the caller keeps that object alive.
        unsafe {
            if is(Event::IBV_EVENT_DEVICE_FATAL) {
                Some(AsyncEvent::DeviceFatal)
            } else if is(Event::IBV_EVENT_CQ_ERR) {
                u32::try_from((*self.element.cq).cq_context.addr()).ok().map(AsyncEvent::QueueError)
            } else if is(Event::IBV_EVENT_SRQ_ERR) {
                u32::try_from((*self.element.srq).srq_context.addr()).ok().map(AsyncEvent::QueueError)
            } else if is(Event::IBV_EVENT_QP_FATAL)
                || is(Event::IBV_EVENT_QP_REQ_ERR)
                || is(Event::IBV_EVENT_QP_ACCESS_ERR)
            {
                Some(AsyncEvent::QpError((*self.element.qp).qp_num))
            } else if is(Event::IBV_EVENT_COMM_EST) {
                Some(AsyncEvent::CommEstablished((*self.element.qp).qp_num))
            } else if is(Event::IBV_EVENT_PORT_ACTIVE) || is(Event::IBV_EVENT_PORT_ERR) {
                let up = is(Event::IBV_EVENT_PORT_ACTIVE);
                u8::try_from(self.element.port_num).ok().map(|number| AsyncEvent::Port { number, up })
            } else {
                None
            }
        }
    }
}

impl Verbs for Kernel {
    type Cm = KernelCm;
    type Device = Arc<Context>;
    type Domain = Arc<Domain>;
    type Memory = Memory;
    type Cq = Arc<Cq>;
    type Srq = Arc<Srq>;
    type Qp = Qp;

    fn open_cm(&self) -> Result<KernelCm, Errno> {
        KernelCm::open()
    }

    fn list_devices(&self) -> Result<Vec<u32>, Errno> {
        with_devices(|devices| devices.iter().map(|(index, _)| *index).collect())
    }

    fn take_hotplug_event(&self) -> bool {
        self.hotplug.as_deref().is_some_and(hotplug::take_event)
    }

    fn hotplug_descriptor(&self) -> Option<RawFd> {
        self.hotplug.as_deref().map(OwnedFd::as_raw_fd)
    }

    fn open_device(&self, index: u32) -> Result<(Arc<Context>, DeviceInfo), Errno> {
        Context::open(index)
    }

    fn has_async_event(device: &Arc<Context>) -> bool {
        let mut wanted = libc::pollfd { fd: device.async_descriptor(), events: libc::POLLIN, revents: 0 };
        // SAFETY: the call is given exactly the one entry.
        unsafe { libc::poll(&mut wanted, 1, 0) > 0 }
    }

    fn async_descriptor(device: &Arc<Context>) -> RawFd {
        device.async_descriptor()
    }

    fn take_async_events(device: &Arc<Context>) -> Vec<AsyncEvent> {
        let mut events = Vec::new();
        for _ in 0..EVENTS_PER_CALL {
            let mut raw = RawEvent { element: sys::ibv_async_event_element_t { cq: ptr::null_mut() }, kind: 0 };
            // SAFETY: the context is open, and `RawEvent` has the layout of the library's event.
            if unsafe { sys::ibv_get_async_event(device.context.as_ptr(), ptr::from_mut(&mut raw).cast()) } != 0 {
                // A context that has been pulled away stays readable, and fails every read.
                if last_errno() == Errno::IO {
                    events.push(AsyncEvent::DeviceFatal);
                }
                break;
            }
            // SAFETY: the event was just fetched, and is acknowledged once, after it has been read.
            unsafe {
                if let Some(event) = raw.decode() {
                    events.push(event);
                }
                sys::ibv_ack_async_event(ptr::from_mut(&mut raw).cast());
            }
        }
        events
    }

    fn create_domain(device: &Arc<Context>) -> Result<Arc<Domain>, Errno> {
        Domain::create(device)
    }

    fn create_thread_domain(domain: &Arc<Domain>) -> Result<Arc<Domain>, Errno> {
        domain.with_thread_domain()
    }

    fn register(domain: &Arc<Domain>, memory: Registered) -> Result<(Memory, u32), Errno> {
        Memory::register(domain, memory)
    }

    fn deregister(memory: Memory) -> Result<(), Errno> {
        memory.deregister()
    }

    fn create_cq(device: &Arc<Context>, entries: u32, tag: u32) -> Result<Arc<Cq>, Errno> {
        Cq::create(device, entries, tag)
    }

    #[inline]
    fn poll(cq: &Arc<Cq>, into: &mut [WorkCompletion]) -> Result<usize, Errno> {
        let mut raw = [const { MaybeUninit::<sys::ibv_wc>::uninit() }; CHAIN];
        let room = i32::try_from(into.len().min(CHAIN)).unwrap_or(0);
        // SAFETY: the queue is alive, and `raw` has at least `room` entries.
        let count = unsafe { sys::ibv_poll_cq(cq.queue.as_ptr(), room, raw.as_mut_ptr().cast()) };
        let count = usize::try_from(count).map_err(|_| Errno::IO)?;
        for (to, raw) in into.iter_mut().zip(&raw[..count]) {
            let raw = raw.as_ptr();
            // SAFETY: the provider sets the id, status and queue pair of each entry that it counts.
            let (id, status, qp_number) = unsafe { ((*raw).wr_id, (*raw).status, (*raw).qp_num) };
            // SAFETY: and, on success, the opcode, and the length of a receive.
            let bytes = unsafe {
                if status == 0 && (*raw).opcode & sys::ibv_wc_opcode::IBV_WC_RECV != 0 { (*raw).byte_len } else { 0 }
            };
            *to = WorkCompletion { id, status, bytes, qp_number };
        }
        Ok(count)
    }

    fn arm(cq: &Arc<Cq>) -> Result<(), Errno> {
        // SAFETY: the queue is alive.
        check(unsafe { sys::ibv_req_notify_cq(cq.queue.as_ptr(), 0) })
    }

    fn take_notification(cq: &Arc<Cq>) -> Result<(), Errno> {
        let mut queue = ptr::null_mut();
        let mut tag = ptr::null_mut();
        // SAFETY: the channel is alive, and so is its only queue.
        if unsafe { sys::ibv_get_cq_event(cq.channel.as_ptr(), &mut queue, &mut tag) } != 0 {
            return match last_errno() {
                Errno::AGAIN | Errno::INTR => Ok(()),
                errno => Err(errno),
            };
        }
        // SAFETY: one event of this queue was just fetched.
        unsafe { sys::ibv_ack_cq_events(queue, 1) };
        Ok(())
    }

    fn cq_descriptor(cq: &Arc<Cq>) -> RawFd {
        cq.descriptor()
    }

    fn create_srq(domain: &Arc<Domain>, entries: u32, tag: u32) -> Result<Arc<Srq>, Errno> {
        Srq::create(domain, entries, tag)
    }

    fn create_qp(domain: &Arc<Domain>, shape: &QpShape<Self>) -> Result<(Qp, u32), Errno> {
        Qp::create(domain, shape)
    }

    fn completes_in_order(qp: &Qp) -> bool {
        qp.completes_in_order()
    }

    fn stop_qp(qp: &Qp) -> Result<(), Errno> {
        qp.stop(false)
    }

    fn close_qp(qp: &Qp) -> Result<(), Errno> {
        qp.stop(true)
    }

    fn destroy_qp(qp: Qp) -> Result<(), Errno> {
        qp.destroy()
    }

    #[inline]
    unsafe fn post_sends(qp: &Qp, requests: &[SendRequest]) -> Result<(), Errno> {
        assert!((1..=CHAIN).contains(&requests.len()));
        let mut chain = [const { MaybeUninit::<(sys::ibv_send_wr, sys::ibv_sge)>::uninit() }; CHAIN];
        let mut next: *mut sys::ibv_send_wr = ptr::null_mut();
        for (place, request) in chain.iter_mut().zip(requests).rev() {
            let (opcode, remote) = match request.operation {
                Operation::Send => (sys::ibv_wr_opcode::IBV_WR_SEND, Remote::default()),
                // Software iWARP takes the key from where an RDMA WRITE has it.
                Operation::SendInvalidating(key) => {
                    (sys::ibv_wr_opcode::IBV_WR_SEND_WITH_INV, Remote { address: 0, key })
                }
                // No key is checked for an empty write, but some iWARP cards give key 0 a meaning of its own.
                Operation::Probe => (sys::ibv_wr_opcode::IBV_WR_RDMA_WRITE, Remote { address: 0, key: 1 }),
                Operation::Write(remote) => (sys::ibv_wr_opcode::IBV_WR_RDMA_WRITE, remote),
                Operation::Read(remote) => (sys::ibv_wr_opcode::IBV_WR_RDMA_READ, remote),
            };
            let signalled = if next.is_null() { sys::ibv_send_flags::IBV_SEND_SIGNALED.0 } else { 0 };
            let inline = if request.is_inline { sys::ibv_send_flags::IBV_SEND_INLINE.0 } else { 0 };
            let wr = sys::ibv_send_wr {
                wr_id: request.id,
                next,
                sg_list: ptr::null_mut(),
                // To some cards an element of no length is one of 2 GiB.
                num_sge: (request.local.len > 0).into(),
                opcode,
                send_flags: signalled | inline,
                imm_data_invalidated_rkey_union: sys::imm_data_invalidated_rkey_union_t {
                    invalidated_rkey: remote.key,
                },
                wr: sys::wr_t { rdma: sys::rdma_t { remote_addr: remote.address, rkey: remote.key } },
                qp_type: sys::qp_type_t { xrc: sys::xrc_t { remote_srqn: 0 } },
                bind_mw_tso_union: sys::bind_mw_tso_union_t {
                    tso: sys::tso_t { hdr: ptr::null_mut(), hdr_sz: 0, mss: 0 },
                },
            };
            let (wr, element) = place.write((wr, element(request.local)));
            wr.sg_list = element;
            next = wr;
        }
        // SAFETY: the pair is alive, the chain is read only during the call, and the caller guards the memory.
        check(unsafe { sys::ibv_post_send(qp.pair.as_ptr(), next, &mut ptr::null_mut()) })
    }

    #[inline]
    unsafe fn post_receives(qp: &Qp, receives: impl ExactSizeIterator<Item = Receive>) -> Result<(), Errno> {
        // SAFETY: the pair is alive, the chain is read only during the call, and the caller guards the memory.
        post_chain(receives, |first| unsafe { sys::ibv_post_recv(qp.pair.as_ptr(), first, &mut ptr::null_mut()) })
    }

    #[inline]
    unsafe fn post_shared_receives(
        srq: &Arc<Srq>,
        receives: impl ExactSizeIterator<Item = Receive>,
    ) -> Result<(), Errno> {
        // SAFETY: the queue is alive, the chain is read only during the call, and the caller guards the memory.
        post_chain(receives, |first| unsafe { sys::ibv_post_srq_recv(srq.queue.as_ptr(), first, &mut ptr::null_mut()) })
    }
}

/// Links the receives up, and gives `post` the first.
#[inline]
fn post_chain(
    receives: impl ExactSizeIterator<Item = Receive>,
    post: impl FnOnce(*mut sys::ibv_recv_wr) -> i32,
) -> Result<(), Errno> {
    let count = receives.len();
    assert!((1..=CHAIN).contains(&count));
    let mut chain = [const { MaybeUninit::<sys::ibv_recv_wr>::uninit() }; CHAIN];
    let mut elements = [const { MaybeUninit::<sys::ibv_sge>::uninit() }; CHAIN];
    let first = chain.as_mut_ptr().cast::<sys::ibv_recv_wr>();
    for (index, (receive, place)) in receives.zip(&mut elements).enumerate() {
        let next = if index + 1 < count { first.wrapping_add(index + 1) } else { ptr::null_mut() };
        let wr = sys::ibv_recv_wr { wr_id: receive.id, next, sg_list: place.write(element(receive.local)), num_sge: 1 };
        // SAFETY: zipping with `elements` keeps the index inside `chain`, which is as long.
        unsafe { first.add(index).write(wr) };
    }
    check(post(first))
}
