//! Two cards whose every open, register and destroy call takes two seconds. One of them can be unplugged.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use tiderace_rdma::{
    Acceptance, AsyncEvent, Cm, CmEvent, CmEventKind, CmId, ConnectRequest, DeviceInfo, QpShape, QpState, Receive,
    Receives, Registered, Route, SendRequest, Verbs, WorkCompletion,
};
use tiderace_reactor::{Errno, resident, wide};

use crate::host::{Host, Srq};

const SLOW_CALL: Duration = Duration::from_secs(2);
/// The index of the card that stays. Its address is 192.0.2.1, and the other's 192.0.2.2.
const STEADY: u32 = 1;
/// The control core is stepped on a timer here, and the data core never sleeps.
const NO_DESCRIPTOR: RawFd = -1;

#[derive(Default)]
pub struct Cards {
    /// The second card's index, or 0 while it is out.
    second: AtomicU32,
    /// Reads that each card has carried.
    pub reads: [Arc<AtomicU64>; 2],
    pub open_devices: AtomicU32,
    last_number: AtomicU32,
    events: Mutex<VecDeque<CmEvent>>,
    /// By id: its `uid` and route.
    ids: Mutex<Vec<(u64, Route)>>,
}

#[derive(Clone, Default)]
pub struct SlowVerbs(pub Arc<Cards>);

/// Takes its time to be destroyed.
pub struct Slow;

impl Drop for Slow {
    fn drop(&mut self) {
        std::thread::sleep(SLOW_CALL);
    }
}

pub struct Device(Arc<Cards>, usize);

impl Drop for Device {
    fn drop(&mut self) {
        drop(Slow);
        self.0.open_devices.fetch_sub(1, Ordering::SeqCst);
    }
}

pub struct Cq {
    cards: Arc<Cards>,
    card: usize,
    /// One worker fills it, and the data core reads it without a lock.
    hosts: [OnceLock<Arc<Host>>; 16],
    _slow: Slow,
}

pub struct Qp {
    host: Arc<Host>,
}

impl SlowVerbs {
    pub fn plug_in(&self, index: u32) {
        self.0.second.store(index, Ordering::SeqCst);
    }

    pub fn unplug(&self) {
        self.plug_in(0);
    }

    /// A host asks for a connection to the newest listener on this address.
    pub fn connect(&self, address: SocketAddr) {
        let mut ids = self.0.ids.lock().unwrap();
        let listens = |(uid, route): &&(u64, Route)| *uid != 0 && route.local == address;
        let (uid, route) = *ids.iter().rfind(listens).expect("a listener");
        ids.push((0, Route { peer: ([192, 0, 2, 9], 9).into(), ..route }));
        let request =
            ConnectRequest { id: CmId((ids.len() - 1).try_into().unwrap()), private_data: vec![0x80], reads: 16 };
        self.0.events.lock().unwrap().push_back(CmEvent { uid, kind: CmEventKind::Request(request) });
    }
}

impl Cm<Self> for SlowVerbs {
    fn next_event(&self) -> Option<CmEvent> {
        self.0.events.lock().unwrap().pop_front()
    }

    fn descriptor(&self) -> RawFd {
        NO_DESCRIPTOR
    }

    fn bind(&self, local: SocketAddr, _: Option<u8>, uid: u64) -> Result<CmId, Errno> {
        let index = if local.ip().to_string().ends_with(".1") { STEADY } else { self.0.second.load(Ordering::SeqCst) };
        if index == 0 {
            return Err(Errno::NODEV);
        }
        let mut ids = self.0.ids.lock().unwrap();
        ids.push((uid, Route { device: Some((index, 1)), local, peer: local }));
        Ok(CmId((ids.len() - 1).try_into().unwrap()))
    }

    fn listen(&self, _: CmId) -> Result<(), Errno> {
        Ok(())
    }

    fn route(&self, CmId(id): CmId) -> Result<Route, Errno> {
        Ok(self.0.ids.lock().unwrap()[id as usize].1)
    }

    fn advance_qp(&self, _: CmId, qp: &Qp, state: QpState) -> Result<(), Errno> {
        qp.host.accepted.store(matches!(state, QpState::ReadyToSend(_)), Ordering::Release);
        Ok(())
    }

    fn accept(&self, _: CmId, _: Acceptance) -> Result<(), Errno> {
        Ok(())
    }

    fn reject(&self, _: CmId, _: &[u8]) -> Result<(), Errno> {
        Ok(())
    }

    fn notify_established(&self, _: CmId) -> Result<(), Errno> {
        Ok(())
    }

    fn disconnect(&self, _: CmId) -> Result<(), Errno> {
        Ok(())
    }

    fn destroy(&self, _: CmId) {
        drop(Slow);
    }
}

impl Verbs for SlowVerbs {
    type Cm = Self;
    type Device = Device;
    type Domain = ();
    type Memory = Slow;
    type Cq = Arc<Cq>;
    type Srq = Arc<Srq>;
    type Qp = Qp;

    fn open_cm(&self) -> Result<Self, Errno> {
        Ok(self.clone())
    }

    fn list_devices(&self) -> Result<Vec<u32>, Errno> {
        Ok([STEADY, self.0.second.load(Ordering::SeqCst)].into_iter().filter(|&index| index != 0).collect())
    }

    fn take_hotplug_event(&self) -> bool {
        false
    }

    fn hotplug_descriptor(&self) -> Option<RawFd> {
        None
    }

    fn open_device(&self, index: u32) -> Result<(Device, DeviceInfo), Errno> {
        std::thread::sleep(SLOW_CALL);
        self.0.open_devices.fetch_add(1, Ordering::SeqCst);
        let info = DeviceInfo {
            name: format!("slow{index}"),
            iwarp: false,
            can_invalidate: false,
            resending_fails: false,
            numa_node: None,
            max_work_requests: 1024,
            max_completions: 65536,
            max_reads: 16,
            max_queue_pairs: 1024,
            max_shared_receives: 1024,
            max_message_bytes: None,
            ports_down: Vec::new(),
        };
        Ok((Device(self.0.clone(), usize::from(index != STEADY)), info))
    }

    fn has_async_event(_: &Device) -> bool {
        false
    }

    fn async_descriptor(_: &Device) -> RawFd {
        NO_DESCRIPTOR
    }

    fn take_async_events(_: &Device) -> Vec<AsyncEvent> {
        Vec::new()
    }

    fn create_domain(_: &Device) -> Result<(), Errno> {
        Ok(())
    }

    fn create_thread_domain((): &()) -> Result<(), Errno> {
        Err(Errno::OPNOTSUPP)
    }

    fn register((): &(), memory: Registered) -> Result<(Slow, u32), Errno> {
        // A card pins what it registers, which faults it in.
        let (start, len) = memory.start_and_len();
        // SAFETY: the memory is mapped, and populating changes no byte.
        assert_eq!(unsafe { libc::madvise(start.cast(), len, libc::MADV_POPULATE_WRITE) }, 0);
        std::thread::sleep(SLOW_CALL);
        Ok((Slow, 1))
    }

    fn deregister(_: Slow) -> Result<(), Errno> {
        Ok(())
    }

    fn create_cq(Device(cards, card): &Device, _: u32, _: u32) -> Result<Arc<Cq>, Errno> {
        Ok(Arc::new(Cq { cards: cards.clone(), card: *card, hosts: Default::default(), _slow: Slow }))
    }

    fn poll(cq: &Arc<Cq>, into: &mut [WorkCompletion]) -> Result<usize, Errno> {
        let hosts = cq.hosts.iter().map_while(OnceLock::get);
        let completions = hosts.flat_map(|host| std::iter::from_fn(|| host.next_completion()));
        Ok(into.iter_mut().zip(completions).map(|(place, completion)| *place = completion).count())
    }

    fn arm(_: &Arc<Cq>) -> Result<(), Errno> {
        unreachable!("the core never sleeps")
    }

    fn take_notification(_: &Arc<Cq>) -> Result<(), Errno> {
        unreachable!("the core never sleeps")
    }

    fn cq_descriptor(_: &Arc<Cq>) -> RawFd {
        NO_DESCRIPTOR
    }

    fn create_srq((): &(), entries: u32, _: u32) -> Result<Arc<Srq>, Errno> {
        Ok(Arc::new(Mutex::new(resident(wide(entries)).into())))
    }

    fn create_qp((): &(), shape: &QpShape<Self>) -> Result<(Qp, u32), Errno> {
        let Receives::Shared(srq) = shape.receives else { return Err(Errno::OPNOTSUPP) };
        let cq = shape.cq;
        let number = cq.cards.last_number.fetch_add(1, Ordering::SeqCst);
        let host = Arc::new(Host::new(number, cq.cards.reads[cq.card].clone(), srq.clone()));
        let place = cq.hosts.iter().find(|place| place.get().is_none()).ok_or(Errno::NOMEM)?;
        place.get_or_init(|| host.clone());
        Ok((Qp { host }, number))
    }

    fn stop_qp(qp: &Qp) -> Result<(), Errno> {
        qp.host.stopped.store(true, Ordering::Release);
        Ok(())
    }

    fn destroy_qp(_: Qp) -> Result<(), Errno> {
        drop(Slow);
        Ok(())
    }

    unsafe fn post_sends(qp: &Qp, requests: &[SendRequest]) -> Result<(), Errno> {
        qp.host.post_sends(requests);
        Ok(())
    }

    unsafe fn post_receives(_: &Qp, _: impl ExactSizeIterator<Item = Receive>) -> Result<(), Errno> {
        unreachable!("all receives are shared")
    }

    unsafe fn post_shared_receives(
        srq: &Arc<Srq>,
        receives: impl ExactSizeIterator<Item = Receive>,
    ) -> Result<(), Errno> {
        srq.lock().unwrap().extend(receives);
        Ok(())
    }
}
