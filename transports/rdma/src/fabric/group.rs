//! Queue groups: made when a core's others are full, and destroyed with their last queue pair.

use std::sync::Arc;
use std::time::Duration;

use tiderace_reactor::{Cause, Errno, Pages, Region, Time, on_numa_node};

use super::calls::Call;
use super::device::{DeviceDone, Opened, shared_or_new_domain};
use super::{Fabric, Output};
use crate::shared_receives::{Shape, SharedReceives};
use crate::{Plan, QueueGroup, QueueId, Registered, Verbs};

/// Room for about thirty queue pairs of the default depth that have their own receives.
const UNSHARED_ENTRIES: u32 = 8192;
/// Room for the default shared receives, and for all the queue pairs that may join them. Broadcom's provider looks at
/// every entry whenever a queue pair is destroyed, with a lock that the core needs.
const MAX_SHARED_ENTRIES: u32 = 65535;
/// Groups of one core and device that take no new queue pair. One connection keeps such a group alive, so past this,
/// connections get receives of their own.
const MAX_CLOSED_SHARED: usize = 8;
/// After a shared receive queue could not be made.
const UNSHARED_FOR: Duration = Duration::from_secs(60);

/// Fields are dropped in order.
struct ReceiveMemory<V: Verbs> {
    registration: V::Memory,
    region: Region,
}

/// What the card has of a group.
pub(super) struct Made<V: Verbs> {
    pub cq: Arc<V::Cq>,
    pub srq: Option<Arc<V::Srq>>,
    /// For its queue pairs, where the card has such.
    pub thread_domain: Option<Arc<V::Domain>>,
    memory: Option<ReceiveMemory<V>>,
}

impl<V: Verbs> Made<V> {
    fn destroy(self) {
        drop((self.cq, self.srq, self.thread_domain));
        // A queue pair that could not be destroyed keeps the queue alive, and may fill its receives while they are registered.
        if let Some(ReceiveMemory { registration, region }) = self.memory
            && V::deregister(registration).is_err()
        {
            std::mem::forget(region);
        }
    }
}

pub(super) struct Group<V: Verbs> {
    core: usize,
    /// Of its shared receive queue, if it has one.
    pub shape: Option<Shape>,
    /// `None` while it is being made.
    pub made: Option<Made<V>>,
    /// Entries of its completion queue that nothing has reserved.
    room: u32,
    /// The same of its shared receives.
    receives: u32,
    links: u32,
    max_links: u32,
    /// It takes no new queue pair.
    retired: bool,
    /// Nor does it while its core says this.
    is_worn: bool,
    detaching: bool,
}

/// A link's place in a group.
#[derive(Clone, Copy)]
pub(super) struct Reservation {
    pub group: QueueId,
    entries: u32,
    receives: u32,
}

impl<V: Verbs> Group<V> {
    fn takes(&self, core: usize, shape: Option<Shape>, wanted: Reservation) -> bool {
        let has_room = self.room >= wanted.entries && self.receives >= wanted.receives && self.links < self.max_links;
        self.core == core && self.shape == shape && has_room && !self.is_closed()
    }

    fn take(&mut self, reservation: Reservation) {
        self.room -= reservation.entries;
        self.receives -= reservation.receives;
        self.links += 1;
    }

    fn is_closed(&self) -> bool {
        self.retired || self.is_worn
    }

    /// A queue pair that lives on may still complete into its entries.
    pub fn release(&mut self, reservation: Reservation, is_destroyed: bool) {
        self.links -= 1;
        if is_destroyed {
            self.room += reservation.entries;
            self.receives += reservation.receives;
        }
    }

    /// Its core, the first time that this is asked of a group without links. No core polls what nothing uses.
    pub fn begin_detaching(&mut self) -> Option<usize> {
        if self.links > 0 || self.made.is_none() || self.detaching {
            return None;
        }
        self.retired = true;
        self.detaching = true;
        Some(self.core)
    }
}

pub(super) enum GroupFailure {
    CompletionQueue(Errno),
    SharedReceives(Cause),
}

pub(super) type MadeGroup<V> = Result<(Made<V>, Box<QueueGroup<V>>), GroupFailure>;

/// Adds the queue and its memory to `made`, and gives what the core needs of them.
fn make_shared_receives<V: Verbs>(
    made: &mut Made<V>,
    device: &V::Device,
    shared_domain: Option<Arc<V::Domain>>,
    shape: Shape,
    id: QueueId,
) -> Result<SharedReceives<V>, Cause> {
    // Software iWARP checks a shared receive against its queue's domain, and not its queue pair's.
    let domain = shared_or_new_domain::<V>(device, shared_domain)?;
    let srq = V::create_srq(&domain, shape.receives.into(), id)
        .map_err(|errno| Cause::Call("create a shared receive queue", errno))?;
    // Reserved hugepages are left to the pools and volumes, for which they were counted.
    let bytes = shape.bytes_of(shape.receives);
    let pages = if bytes < Pages::HUGE_BYTES { Pages::Plain } else { Pages::Transparent };
    let region = Region::reserve(bytes, pages, Pages::Plain)
        .map_err(|_| Cause::Call("allocate shared receives", Errno::NOMEM))?;
    let (registration, key) = V::register(&domain, Registered::Local(region.whole()))
        .map_err(|errno| Cause::Call("register shared receives", errno))?;
    let shared = SharedReceives::new(made.srq.insert(Arc::new(srq)).clone(), shape, region.whole(), key);
    made.memory = Some(ReceiveMemory { registration, region });
    Ok(shared)
}

fn maker<V: Verbs>(
    opened: &Opened<V>,
    id: QueueId,
    entries: u32,
    shape: Option<Shape>,
) -> impl FnOnce() -> MadeGroup<V> + use<V> {
    let device = opened.device.clone();
    let domain = opened.shared_domain.clone();
    move || {
        let cq = Arc::new(V::create_cq(&device, entries, id).map_err(GroupFailure::CompletionQueue)?);
        let mut made = Made { cq: cq.clone(), srq: None, thread_domain: None, memory: None };
        let shared = shape.map(|shape| make_shared_receives::<V>(&mut made, &device, domain.clone(), shape, id));
        let shared = shared.transpose().map_err(GroupFailure::SharedReceives)?;
        made.thread_domain = domain.and_then(|domain| V::create_thread_domain(&domain).ok()).map(Arc::new);
        Ok((made, QueueGroup::new(id, cq, shared)))
    }
}

impl<V: Verbs> Fabric<V> {
    /// The shared receive queue, if any, that a new connection on this device gets: on this core, or else on any.
    pub(super) fn shape_for(&self, index: u32, core: Option<usize>, plan: &Plan) -> Option<Shape> {
        let device = self.devices.get(&index)?;
        let closed = || device.groups.values().filter(|group| group.shape.is_some() && group.is_closed());
        let has_too_many = |core: usize| closed().filter(|group| group.core == core).count() >= MAX_CLOSED_SHARED;
        let may_share = self.now >= device.unshared_until
            && !core.map_or_else(|| closed().any(|group| has_too_many(group.core)), has_too_many);
        device.ready()?.shapes.for_plan(plan).filter(|_| may_share)
    }

    /// Finds a group of that core's with room for this plan, and has a new one made if there is none.
    pub(super) fn reserve(
        &mut self,
        index: u32,
        core: usize,
        plan: &Plan,
        shape: Option<Shape>,
    ) -> Option<Reservation> {
        let device = self.devices.get_mut(&index)?;
        let mut reservation = Reservation {
            group: self.last_group + 1,
            entries: if shape.is_some() { plan.sends } else { plan.sends + plan.receives },
            receives: shape.map_or(0, |shape| shape.reserved_by(plan)),
        };
        if let Some((&id, group)) = device.groups.iter_mut().find(|(_, it)| it.takes(core, shape, reservation)) {
            reservation.group = id;
            group.take(reservation);
            return Some(reservation);
        }
        let opened = device.ready()?;
        let receives = shape.map_or(0, |shape| u32::from(shape.receives));
        let wanted = match shape {
            Some(shape) => (receives + shape.queue_pairs_like(plan) * Plan::MAX_SENDS).min(MAX_SHARED_ENTRIES),
            None => UNSHARED_ENTRIES,
        };
        let size = wanted.min(opened.max_completions);
        let mut group = Group {
            core,
            shape,
            made: None,
            room: size.checked_sub(receives).filter(|&room| room >= reservation.entries)?,
            receives: shape.map_or(0, Shape::reservable),
            links: 0,
            max_links: shape.map_or(u32::MAX, Shape::max_queue_pairs),
            retired: false,
            is_worn: false,
            detaching: false,
        };
        group.take(reservation);
        let id = reservation.group;
        self.last_group = id;
        let make = maker(opened, id, size, shape);
        device.groups.insert(id, group);
        let node = self.cores[core].numa_node;
        self.call_device(index, Call::Make(core), move || DeviceDone::GroupMade(id, on_numa_node(node, make)));
        Some(reservation)
    }

    pub(super) fn group_made(&mut self, index: u32, id: QueueId, result: MadeGroup<V>, now: Time) {
        let Some(device) = self.devices.get_mut(&index) else { return };
        let waiting = Vec::from_iter(self.links.iter().filter(|(_, link)| link.group() == Some(id)).map(|(&id, _)| id));
        match result {
            Ok((made, on_core)) => {
                let group = device.groups.get_mut(&id).expect("a group goes only once it has been made");
                group.made = Some(made);
                self.outputs.push_back(Output::AttachGroup(group.core, on_core));
                self.changed.extend(waiting);
            }
            Err(GroupFailure::CompletionQueue(errno)) => {
                device.groups.remove(&id);
                for link in waiting {
                    self.close(link, Cause::Call("create a completion queue", errno));
                }
            }
            Err(GroupFailure::SharedReceives(cause)) => {
                device.groups.remove(&id);
                let is_news = now >= device.unshared_until && !device.is_leaving();
                device.unshared_until = now + UNSHARED_FOR;
                if is_news {
                    let line = format!(
                        "RDMA device {} gives its connections receives of their own for a minute, which take more memory: {cause}",
                        device.name
                    );
                    self.notice(line, true);
                }
                for link in waiting {
                    self.find_group(link);
                }
            }
        }
    }

    fn group(&mut self, id: QueueId) -> Option<&mut Group<V>> {
        self.devices.values_mut().find_map(|device| device.groups.get_mut(&id))
    }

    /// No further queue pair joins the group.
    pub(super) fn retire_group(&mut self, id: QueueId) {
        if let Some(group) = self.group(id) {
            group.retired = true;
        }
    }

    pub fn note_wear(&mut self, id: QueueId, is_worn: bool) {
        if let Some(group) = self.group(id) {
            group.is_worn = is_worn;
        }
    }

    /// Ends the group's connections, and nothing else.
    pub fn group_failed(&mut self, id: QueueId) {
        self.retire_group(id);
        self.end_links(Cause::Card("its completion queue or shared receive queue failed"), |link| {
            link.group() == Some(id)
        });
    }

    pub fn group_detached(&mut self, on_core: Box<QueueGroup<V>>) {
        let id = on_core.id;
        drop(on_core);
        let removed =
            self.devices.iter_mut().find_map(|(&index, device)| Some((index, device.groups.remove(&id)?.made?)));
        if let Some((index, made)) = removed {
            self.call_device(index, Call::Destroy, move || {
                made.destroy();
                DeviceDone::GroupDestroyed
            });
        }
    }
}
