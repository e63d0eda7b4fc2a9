//! Makes a link's rings and queue pair, on a worker.

use std::sync::Arc;

use tiderace_reactor::{Cause, Errno, Pages, Region, SharedMemory};

use super::device::{Opened, shared_or_new_domain};
use super::group::Made;
use crate::bounce::{BOUNCE_BYTES, Bounce};
use crate::endpoint::{DataPath, PoolKey, SendQueue, Slots};
use crate::{Endpoint, Inbound, Plan, QpShape, QueueId, Receives, Registered, Verbs, WorkId};

pub(super) struct Built<V: Verbs> {
    pub qp: Arc<V::Qp>,
    pub number: u32,
    pub shares_receives: bool,
    pub registrations: Vec<V::Memory>,
}

pub(super) struct Builder<V: Verbs> {
    device: Arc<V::Device>,
    /// `None` where each connection has a domain of its own.
    shared_domain: Option<Arc<V::Domain>>,
    thread_domain: Option<Arc<V::Domain>>,
    pool_key: Option<PoolKey>,
    group: QueueId,
    cq: Arc<V::Cq>,
    srq: Option<Arc<V::Srq>>,
    plan: Plan,
    id: WorkId,
}

fn no_memory(_: std::io::Error) -> Cause {
    Cause::Call("allocate message rings", Errno::NOMEM)
}

impl<V: Verbs> Builder<V> {
    pub fn new(opened: &Opened<V>, core: usize, group: QueueId, made: &Made<V>, plan: Plan, id: WorkId) -> Self {
        Self {
            device: opened.device.clone(),
            shared_domain: opened.shared_domain.clone(),
            thread_domain: made.thread_domain.clone(),
            pool_key: opened.pool_keys.get(core).copied(),
            group,
            cq: made.cq.clone(),
            srq: made.srq.clone(),
            plan,
            id,
        }
    }

    /// Also gives its number, and the longest Send that may be inline.
    fn create_qp(&self, domain: &V::Domain) -> Result<(V::Qp, u32, u32), Errno> {
        let create = |inline_bytes| {
            let receives = self.srq.as_deref().map_or(Receives::Own(self.plan.receives), Receives::Shared);
            let shape = QpShape { cq: &*self.cq, sends: self.plan.sends, receives, inline_bytes };
            let (qp, number) = V::create_qp(self.thread_domain.as_deref().unwrap_or(domain), &shape)?;
            Ok((qp, number, inline_bytes))
        };
        match create(self.plan.response_bytes) {
            Err(Errno::INVAL) => create(0),
            created => created,
        }
    }

    pub fn build(self) -> Result<(Built<V>, Box<Endpoint<V>>), Cause> {
        let plan = &self.plan;
        let domain = shared_or_new_domain::<V>(&self.device, self.shared_domain.clone())?;
        let own_receives = self.srq.is_none().then(|| Region::on_demand(plan.receive_ring_bytes()));
        let own_receives = own_receives.transpose().map_err(no_memory)?;
        let sends = Region::on_demand(plan.send_ring_bytes()).map_err(no_memory)?;
        let open_memory =
            self.shared_domain.is_none().then(|| SharedMemory::reserve(BOUNCE_BYTES, Pages::Plain, Pages::Plain));
        let open_memory = open_memory.transpose().map_err(no_memory)?;
        let sharing = self.srq.is_some().then(|| Inbound::with_shared_receives(plan)).transpose().map_err(no_memory)?;

        // Declared after the memory, so that a failure ends the registrations first.
        let mut registrations = Vec::new();
        let mut register = |memory| {
            let registered = V::register(&domain, memory);
            let (registration, key) = registered.map_err(|errno| Cause::Call("register message rings", errno))?;
            registrations.push(registration);
            Ok(key)
        };
        let receive_key = own_receives.as_ref().map(|ring| register(Registered::Local(ring.whole()))).transpose()?;
        let send_key = register(Registered::Local(sends.whole()))?;
        let open_key = open_memory.as_ref().map(|memory| register(Registered::RemoteWrite(memory))).transpose()?;
        let (qp, number, inline_bytes) =
            self.create_qp(&domain).map_err(|errno| Cause::Call("create a queue pair", errno))?;

        let own = own_receives.zip(receive_key).map(|(ring, key)| {
            Inbound::with_own_receives(plan, Slots::new(ring, key, plan.receives, plan.receive_bytes))
        });
        let inbound = own.or(sharing).expect("its receives are its own or shared");
        let path = match open_memory.zip(open_key) {
            Some((memory, key)) => DataPath::Bounced(Bounce::new(memory, key, plan.sends)),
            None => DataPath::Direct(self.pool_key.expect("a shared domain has every pool")),
        };
        let completes_in_order = V::completes_in_order(&qp);
        let send_queue = SendQueue {
            slots: Slots::new(sends, send_key, plan.sends, plan.send_bytes),
            long_bytes: plan.long_send_bytes,
            // Only software iWARP completes out of order, and it fails a Send with Invalidate that is inline.
            inline_bytes: if completes_in_order { inline_bytes } else { 0 },
            completes_in_order,
            path,
        };
        let qp = Arc::new(qp);
        let endpoint = Box::new(Endpoint::new(qp.clone(), number, self.group, self.id, inbound, send_queue));
        Ok((Built { qp, number, shares_receives: self.srq.is_some(), registrations }, endpoint))
    }
}
