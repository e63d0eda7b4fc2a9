//! [`Verbs`] and [`Cm`] on the simulated cards. Every call of the target's passes through here.

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::Arc;

use tiderace_rdma::{
    Acceptance, AsyncEvent, Cm, CmEvent, CmId, DeviceInfo, QpShape, QpState, Receive, Receives, Registered, Route,
    SendRequest, Verbs, WorkCompletion,
};
use tiderace_reactor::{Errno, wide};

use super::Rdma;
use super::queue_pair::Shape;
use crate::Call;
use crate::env::Env;
use crate::machine::{Machine, Owned, Shared};

#[derive(Clone)]
pub(crate) struct SimVerbs(pub Shared);

pub(crate) struct SimCm(Shared);

/// Fields are dropped in order, so an object is destroyed before it lets go of its device.
pub(crate) struct Object<Name> {
    name: Name,
    device: u32,
    owned: Owned,
    context: Arc<Owned>,
}

pub(crate) struct SimDevice {
    index: u32,
    async_descriptor: RawFd,
    context: Arc<Owned>,
}

/// A call that never blocks.
fn quick<T>(machine: &Shared, call: impl FnOnce(&mut Rdma, &mut Env) -> T) -> T {
    machine.with(|machine| call(&mut machine.rdma, &mut machine.env))
}

/// A call that may block, and so is for workers.
fn slow<T>(machine: &Shared, name: &str, call: impl FnOnce(&mut Rdma, &mut Env) -> T) -> T {
    quick(machine, |rdma, env| {
        env.may_block(name);
        call(rdma, env)
    })
}

/// A call that may block, and that a fault may fail or delay.
fn risky<T>(
    machine: &Shared,
    kind: Call,
    device: Option<u32>,
    call: impl FnOnce(&mut Rdma, &mut Env) -> Result<T, Errno>,
) -> Result<T, Errno> {
    slow(machine, &format!("a verb of the kind {kind:?}"), |rdma, env| {
        rdma.attempt(env, kind, device).and_then(|()| call(rdma, env))
    })
}

/// The iterator is the target's code, and so runs before the machine is entered.
fn post_each(
    machine: &Shared,
    receives: impl ExactSizeIterator<Item = Receive>,
    mut post: impl FnMut(&mut Rdma, &mut Env, Receive) -> Result<(), Errno>,
) -> Result<(), Errno> {
    assert!(receives.len() <= SimVerbs::CHAIN);
    let mut chain = crate::meter::exempt(|| Vec::with_capacity(receives.len()));
    chain.extend(receives);
    quick(machine, |rdma, env| chain.into_iter().try_for_each(|receive| post(rdma, env, receive)))
}

impl<Name: Copy + Send + Sync + 'static> Object<Name> {
    fn new(context: &Arc<Owned>, device: u32, name: Name, destroy: fn(&mut Rdma, &mut Env, Name)) -> Self {
        let owned = context.machine.on_drop(move |machine| {
            machine.env.may_block("a verb that destroys");
            destroy(&mut machine.rdma, &mut machine.env, name);
        });
        Self { name, device, owned, context: context.clone() }
    }

    fn machine(&self) -> &Shared {
        &self.owned.machine
    }
}

impl Verbs for SimVerbs {
    type Cm = SimCm;
    type Device = SimDevice;
    type Domain = Object<u32>;
    type Memory = Object<u32>;
    type Cq = Object<RawFd>;
    type Srq = Object<u32>;
    type Qp = Object<u32>;

    fn open_cm(&self) -> Result<SimCm, Errno> {
        slow(&self.0, "open_cm", |_, _| Ok(SimCm(self.0.clone())))
    }

    fn list_devices(&self) -> Result<Vec<u32>, Errno> {
        slow(&self.0, "list_devices", |rdma, _| Ok(rdma.list_devices()))
    }

    fn take_hotplug_event(&self) -> bool {
        quick(&self.0, |rdma, env| {
            let announced = env.is_readable(rdma.notices.hotplug_descriptor);
            env.set_readable(rdma.notices.hotplug_descriptor, false);
            announced
        })
    }

    fn hotplug_descriptor(&self) -> Option<RawFd> {
        Some(quick(&self.0, |rdma, _| rdma.notices.hotplug_descriptor))
    }

    fn open_device(&self, index: u32) -> Result<(SimDevice, DeviceInfo), Errno> {
        let (async_descriptor, info) = risky(&self.0, Call::Open, Some(index), |rdma, _| rdma.open_device(index))?;
        let context = Arc::new(self.0.on_drop(move |machine| {
            machine.env.may_block("close_device");
            machine.rdma.close_device(&mut machine.env, index);
        }));
        Ok((SimDevice { index, async_descriptor, context }, info))
    }

    fn has_async_event(device: &SimDevice) -> bool {
        quick(&device.context.machine, |_, env| env.is_readable(device.async_descriptor))
    }

    fn async_descriptor(device: &SimDevice) -> RawFd {
        device.async_descriptor
    }

    fn take_async_events(device: &SimDevice) -> Vec<AsyncEvent> {
        slow(&device.context.machine, "take_async_events", |rdma, env| rdma.take_async_events(env, device.index))
    }

    fn create_domain(device: &SimDevice) -> Result<Self::Domain, Errno> {
        let domain =
            risky(&device.context.machine, Call::Create, Some(device.index), |rdma, _| Ok(rdma.create_domain()))?;
        Ok(Object::new(&device.context, device.index, domain, |_, _, _| {}))
    }

    fn create_thread_domain(domain: &Self::Domain) -> Result<Self::Domain, Errno> {
        let number = risky(domain.machine(), Call::Create, Some(domain.device), |rdma, _| {
            rdma.create_thread_domain(domain.device, domain.name)
        })?;
        Ok(Object::new(&domain.context, domain.device, number, |rdma, _, number| {
            _ = rdma.thread_domains.remove(&number)
        }))
    }

    fn register(domain: &Self::Domain, memory: Registered) -> Result<(Self::Memory, u32), Errno> {
        let register = |rdma: &mut Rdma, env: &mut Env| Ok(rdma.register(env, domain.name, memory));
        let key = risky(domain.machine(), Call::Register, Some(domain.device), register)?;
        Ok((Object::new(&domain.context, domain.device, key, |rdma, _, key| rdma.deregister(key)), key))
    }

    fn deregister(memory: Self::Memory) -> Result<(), Errno> {
        risky(memory.machine(), Call::Deregister, None, |_, _| Ok(()))
    }

    fn create_cq(device: &SimDevice, entries: u32, tag: u32) -> Result<Self::Cq, Errno> {
        let cq = risky(&device.context.machine, Call::Create, Some(device.index), |rdma, env| {
            rdma.create_cq(env, device.index, entries, tag)
        })?;
        Ok(Object::new(&device.context, device.index, cq, Rdma::destroy_cq))
    }

    fn poll(cq: &Self::Cq, into: &mut [WorkCompletion]) -> Result<usize, Errno> {
        quick(cq.machine(), |rdma, _| rdma.poll(cq.name, into))
    }

    fn arm(cq: &Self::Cq) -> Result<(), Errno> {
        quick(cq.machine(), |rdma, _| rdma.arm(cq.name))
    }

    fn take_notification(cq: &Self::Cq) -> Result<(), Errno> {
        quick(cq.machine(), |_, env| env.set_readable(cq.name, false));
        Ok(())
    }

    fn cq_descriptor(cq: &Self::Cq) -> RawFd {
        cq.name
    }

    fn create_srq(domain: &Self::Domain, entries: u32, _tag: u32) -> Result<Self::Srq, Errno> {
        let number = risky(domain.machine(), Call::Create, Some(domain.device), |rdma, env| {
            rdma.create_srq(env, domain.device, domain.name, entries)
        })?;
        Ok(Object::new(&domain.context, domain.device, number, Rdma::destroy_srq))
    }

    fn create_qp(domain: &Self::Domain, shape: &QpShape<Self>) -> Result<(Self::Qp, u32), Errno> {
        let QpShape { cq, sends, inline_bytes, .. } = *shape;
        let (receives, srq) = match shape.receives {
            Receives::Own(receives) => (receives, None),
            Receives::Shared(srq) => (0, Some(srq.name)),
        };
        let shape = Shape { domain: domain.name, cq: cq.name, srq, sends, receives, inline_bytes };
        let number = risky(cq.machine(), Call::Create, Some(cq.device), |rdma, env| rdma.create_qp(env, shape))?;
        let forget = |rdma: &mut Rdma, _: &mut Env, number| {
            if rdma.qps.get(&number).is_some_and(|qp| !qp.abandoned) {
                rdma.qps.remove(&number);
            }
        };
        Ok((Object::new(&cq.context, cq.device, number, forget), number))
    }

    fn completes_in_order(qp: &Self::Qp) -> bool {
        quick(qp.machine(), |rdma, _| rdma.profile(qp.device).completes_in_order())
    }

    fn stop_qp(qp: &Self::Qp) -> Result<(), Errno> {
        risky(qp.machine(), Call::Modify, Some(qp.device), |rdma, env| {
            rdma.stop_qp(env, qp.name);
            Ok(())
        })
    }

    fn close_qp(qp: &Self::Qp) -> Result<(), Errno> {
        quick(qp.machine(), |_, env| env.note("graceful close"));
        Self::stop_qp(qp)
    }

    fn destroy_qp(qp: Self::Qp) -> Result<(), Errno> {
        slow(qp.machine(), "destroy_qp", |rdma, env| rdma.destroy_qp(env, qp.name))
    }

    #[expect(unsafe_code, reason = "the trait's signature; `raw::Lent` relies on the caller's promise")]
    unsafe fn post_sends(qp: &Self::Qp, requests: &[SendRequest]) -> Result<(), Errno> {
        assert!(requests.len() <= Self::CHAIN);
        qp.machine().with(|Machine { rdma, env, disks, .. }| {
            for SendRequest { local, .. } in requests {
                disks.check_unheld(env, local.address, wide(local.len));
            }
            rdma.attempt(env, Call::Post, Some(qp.device)).and_then(|()| rdma.post_sends(env, qp.name, requests))
        })
    }

    #[expect(unsafe_code, reason = "as for `post_sends`")]
    unsafe fn post_receives(qp: &Self::Qp, receives: impl ExactSizeIterator<Item = Receive>) -> Result<(), Errno> {
        quick(qp.machine(), |rdma, env| rdma.attempt(env, Call::Post, Some(qp.device)))?;
        post_each(qp.machine(), receives, |rdma, env, receive| rdma.post_receive(env, qp.name, receive))
    }

    #[expect(unsafe_code, reason = "as for `post_sends`")]
    unsafe fn post_shared_receives(
        srq: &Self::Srq,
        receives: impl ExactSizeIterator<Item = Receive>,
    ) -> Result<(), Errno> {
        let machine = srq.machine();
        quick(machine, |rdma, env| {
            rdma.attempt(env, Call::Post, Some(srq.device)).inspect_err(|_| rdma.damage.queue_broke = true)
        })?;
        post_each(machine, receives, |rdma, env, receive| rdma.post_shared_receive(env, srq.name, receive))
    }
}

impl Cm<SimVerbs> for SimCm {
    fn next_event(&self) -> Option<CmEvent> {
        quick(&self.0, |rdma, env| rdma.cm.next_event(env))
    }

    fn descriptor(&self) -> RawFd {
        quick(&self.0, |rdma, _| rdma.cm.descriptor)
    }

    fn bind(&self, address: SocketAddr, _tos: Option<u8>, uid: u64) -> Result<CmId, Errno> {
        risky(&self.0, Call::Connect, None, |rdma, _| rdma.bind(address, uid))
    }

    fn listen(&self, id: CmId) -> Result<(), Errno> {
        risky(&self.0, Call::Connect, None, |rdma, env| rdma.listen(env, id))
    }

    fn route(&self, id: CmId) -> Result<Route, Errno> {
        risky(&self.0, Call::Connect, None, |rdma, env| rdma.route(env, id))
    }

    fn advance_qp(&self, id: CmId, qp: &Object<u32>, state: QpState) -> Result<(), Errno> {
        risky(&self.0, Call::Modify, Some(qp.device), |rdma, env| {
            let peer = rdma.requester(env, id)?;
            rdma.advance_qp(env, qp.name, peer, state)
        })
    }

    fn accept(&self, id: CmId, acceptance: Acceptance) -> Result<(), Errno> {
        risky(&self.0, Call::Connect, None, |rdma, env| rdma.accept(env, id, acceptance))
    }

    fn reject(&self, id: CmId, private_data: &[u8]) -> Result<(), Errno> {
        slow(&self.0, "reject", |rdma, env| rdma.reject(env, id, private_data))
    }

    /// Data flows whether or not the handshake has ended.
    fn notify_established(&self, id: CmId) -> Result<(), Errno> {
        slow(&self.0, "notify_established", |rdma, env| rdma.route(env, id).and(Err(Errno::ISCONN)))
    }

    fn disconnect(&self, id: CmId) -> Result<(), Errno> {
        slow(&self.0, "disconnect", |rdma, env| rdma.disconnect(env, id))
    }

    fn destroy(&self, id: CmId) {
        slow(&self.0, "destroy", |rdma, env| rdma.destroy_id(env, id));
    }
}
