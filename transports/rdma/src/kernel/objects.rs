//! Owners of libibverbs objects. Each holds its parents, so they are destroyed in the right order.

#![allow(unsafe_code)]

use std::ffi::CStr;
use std::mem::offset_of;
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rdma_sys as sys;
use tiderace_reactor::Errno;

use super::Kernel;
use super::abi;
use crate::{DeviceInfo, QpShape, Receives, Registered};

/// What software iWARP states as its vendor.
const SIW: u32 = 0x62_6d74;
/// And what Soft-RoCE does.
const RXE: u32 = 0xff_ffff;
/// Broadcom, Alibaba, Emulex and VMware. Their drivers claim Send with Invalidate, but their providers cannot post it:
/// Broadcom's before rdma-core 47, Alibaba's before 60, and the others' at all. Nothing tells the versions apart.
const CANNOT_INVALIDATE: [u32; 4] = [0x14e4, 0x1ded, 0x10df, 0x15ad];

pub fn last_errno() -> Errno {
    Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)
}

/// Providers differ in whether they return an error's number, its negative, or -1.
pub fn check(status: i32) -> Result<(), Errno> {
    match status.unsigned_abs() {
        0 => Ok(()),
        _ if status == -1 => Err(last_errno()),
        1..4096 => Err(Errno::from_raw_os_error(status.abs())),
        _ => Err(Errno::IO),
    }
}

/// A library object, with the function that destroys it.
pub struct Owned<T> {
    pointer: NonNull<T>,
    destroy: Option<unsafe extern "C" fn(*mut T) -> i32>,
}

// SAFETY: libibverbs objects may be used from any thread. Only a queue pair in a thread domain lacks its locks, and
// `Verbs::create_thread_domain` leaves the posting to one thread.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    fn new(pointer: *mut T, destroy: unsafe extern "C" fn(*mut T) -> i32) -> Result<Self, Errno> {
        NonNull::new(pointer).map(|pointer| Self { pointer, destroy: Some(destroy) }).ok_or_else(last_errno)
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut T {
        self.pointer.as_ptr()
    }

    fn destroy(mut self) -> Result<(), Errno> {
        // A driver that has pulled the context away has destroyed the object already.
        match self.destroy_once() {
            Err(Errno::IO) => Ok(()),
            result => result,
        }
    }

    fn destroy_once(&mut self) -> Result<(), Errno> {
        let Some(destroy) = self.destroy.take() else { return Ok(()) };
        // SAFETY: the object is alive until here, and its callers use `self` no further.
        check(unsafe { destroy(self.as_ptr()) })
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // What cannot be destroyed may last until the process ends. Where that matters, `destroy` is called.
        let _ = self.destroy_once();
    }
}

fn set_nonblocking(descriptor: RawFd) -> Result<(), Errno> {
    // SAFETY: callers pass the descriptor of an object that they own.
    rustix::io::ioctl_fionbio(unsafe { BorrowedFd::borrow_raw(descriptor) }, true)
}

/// Calls `visit` with each device that is present, and its index.
pub fn with_devices<R>(visit: impl FnOnce(&[(u32, NonNull<sys::ibv_device>)]) -> R) -> Result<R, Errno> {
    let mut count = 0;
    // SAFETY: the call only writes the count.
    let list = NonNull::new(unsafe { sys::ibv_get_device_list(&mut count) }).ok_or_else(last_errno)?;
    // SAFETY: the list has `count` entries, and it and its devices live until it is freed below.
    let devices = unsafe { std::slice::from_raw_parts(list.as_ptr(), usize::try_from(count).unwrap_or(0)) };
    // SAFETY: as above.
    let index = |device| u32::try_from(unsafe { sys::ibv_get_device_index(device) }).ok();
    let indexed: Vec<_> = devices.iter().filter_map(|&device| index(device).zip(NonNull::new(device))).collect();
    let result = visit(&indexed);
    // SAFETY: nothing uses the list after this. An opened context keeps its own device.
    unsafe { sys::ibv_free_device_list(list.as_ptr()) };
    Ok(result)
}

/// Software iWARP's provider takes this offset of a queue in the device's file for a sign of failure. The kernel gives
/// it out like any other, and again at each further try.
const SIW_BAD_OFFSET: i32 = 0x9_0000;
const SIW_COMPLETION_BYTES: i32 = 32;

/// Fields are dropped in order.
pub struct Context {
    /// An unused queue that lies across [`SIW_BAD_OFFSET`], so that no other starts there.
    _filler: Option<Owned<sys::ibv_cq>>,
    pub context: Owned<sys::ibv_context>,
    iwarp: bool,
    vendor: u32,
}

impl Context {
    pub fn open(index: u32) -> Result<(Arc<Self>, DeviceInfo), Errno> {
        let context = with_devices(|devices| {
            let (_, device) = devices.iter().find(|(found, _)| *found == index).ok_or(Errno::NODEV)?;
            // SAFETY: the list keeps the device alive during this call.
            Owned::new(unsafe { sys::ibv_open_device(device.as_ptr()) }, sys::ibv_close_device)
        })??;
        let mut opened = Self { _filler: None, context, iwarp: false, vendor: 0 };
        set_nonblocking(opened.async_descriptor())?;
        let (info, vendor) = opened.query()?;
        opened.iwarp = info.iwarp;
        opened.vendor = vendor;
        if vendor == SIW {
            let entries = SIW_BAD_OFFSET / SIW_COMPLETION_BYTES + 1;
            // SAFETY: the context is open, and outlives this field. The queue needs no tag or channel.
            let filler =
                unsafe { sys::ibv_create_cq(opened.context.as_ptr(), entries, ptr::null_mut(), ptr::null_mut(), 0) };
            opened._filler = Some(Owned::new(filler, sys::ibv_destroy_cq)?);
        }
        // Its provider has been loaded since the start.
        tiderace_reactor::lock_code();
        Ok((Arc::new(opened), info))
    }

    pub fn async_descriptor(&self) -> RawFd {
        // SAFETY: the context is open, and this field never changes.
        unsafe { (*self.context.as_ptr()).async_fd }
    }

    /// Software iWARP ends a Send or RDMA WRITE once TCP has it, even ahead of an earlier RDMA READ. And unless the
    /// request is signalled, TCP goes on reading its memory after that.
    fn completes_in_order(&self) -> bool {
        self.vendor != SIW
    }

    /// Also gives the vendor.
    fn query(&self) -> Result<(DeviceInfo, u32), Errno> {
        let context = self.context.as_ptr();
        // SAFETY: the attributes are plain data. An open context keeps its device, whose name ends in a zero byte.
        let (attributes, name, transport) = unsafe {
            let mut attributes: sys::ibv_device_attr = std::mem::zeroed();
            check(sys::ibv_query_device(context, &mut attributes))?;
            let device = (*context).device;
            (
                attributes,
                CStr::from_ptr((*device).name.as_ptr()).to_string_lossy().into_owned(),
                (*device).transport_type,
            )
        };
        let query_port = |port: u8| {
            // SAFETY: the attributes are plain data, and the context is open.
            unsafe {
                let mut attributes: sys::ibv_port_attr = std::mem::zeroed();
                (sys::___ibv_query_port(context, port, &mut attributes) == 0).then_some((port, attributes))
            }
        };
        let ports = Vec::from_iter((1..=attributes.phys_port_cnt).filter_map(query_port));
        let down = ports.iter().filter(|(_, port)| port.state != sys::ibv_port_state::IBV_PORT_ACTIVE);
        let numa_node = std::fs::read_to_string(format!("/sys/class/infiniband/{name}/device/numa_node"));
        let iwarp = transport == sys::ibv_transport_type::IBV_TRANSPORT_IWARP;
        // iWARP ends a connection that finds no receive. Chelsio's provider holds receives back while an older one is
        // being filled, so one slow host would end the others, and only the software driver is known not to.
        let can_share_receives = attributes.max_srq > 0 && (!iwarp || attributes.vendor_id == SIW);
        let info = DeviceInfo {
            name,
            iwarp,
            can_invalidate: attributes.device_cap_flags & sys::ibv_device_cap_flags::IBV_DEVICE_MEM_MGT_EXTENSIONS.0
                != 0
                && !CANNOT_INVALIDATE.contains(&attributes.vendor_id),
            resending_fails: attributes.vendor_id == RXE,
            numa_node: numa_node.ok().and_then(|text| text.trim().parse().ok()),
            max_work_requests: attributes.max_qp_wr,
            max_completions: attributes.max_cqe,
            max_reads: attributes.max_qp_init_rd_atom,
            max_queue_pairs: attributes.max_qp,
            max_shared_receives: if can_share_receives { attributes.max_srq_wr } else { 0 },
            max_message_bytes: ports.iter().map(|(_, port)| port.max_msg_sz).filter(|&bytes| bytes > 0).min(),
            ports_down: down.map(|(number, _)| *number).collect(),
        };
        Ok((info, attributes.vendor_id))
    }

    /// The table of newer verbs, which lies before the context. The binding's own look-up never finds it on a 64-bit
    /// machine.
    fn extension(&self) -> Option<*const sys::verbs_context> {
        let context = self.context.as_ptr();
        let table = context.wrapping_byte_sub(offset_of!(sys::verbs_context, context)).cast::<sys::verbs_context>();
        // The table grows at its start, and this is the first entry that we read.
        let needed = size_of::<sys::verbs_context>() - offset_of!(sys::verbs_context, alloc_parent_domain);
        // SAFETY: the context is open. With this mark it is the end of such a table, which has at least its size field.
        unsafe { ((*context).abi_compat.addr() == usize::MAX && (*table).sz >= needed).then_some(table.cast_const()) }
    }
}

/// Fields are dropped in order.
pub struct Domain {
    domain: Owned<sys::ibv_pd>,
    /// Of a parent domain: its thread domain, and the protection domain that it stands for.
    _parts: Option<(Owned<sys::ibv_td>, Arc<Self>)>,
    context: Arc<Context>,
}

impl Domain {
    pub fn create(context: &Arc<Context>) -> Result<Arc<Self>, Errno> {
        // SAFETY: the context is open, and the new owner keeps it so.
        let domain = Owned::new(unsafe { sys::ibv_alloc_pd(context.context.as_ptr()) }, sys::ibv_dealloc_pd)?;
        Ok(Arc::new(Self { domain, _parts: None, context: context.clone() }))
    }

    pub fn with_thread_domain(self: &Arc<Self>) -> Result<Arc<Self>, Errno> {
        let table = self.context.extension().ok_or(Errno::OPNOTSUPP)?;
        // SAFETY: `extension` has checked that the table has these entries.
        let calls = unsafe { ((*table).alloc_td, (*table).dealloc_td, (*table).alloc_parent_domain) };
        let (Some(alloc_td), Some(dealloc_td), Some(alloc_parent_domain)) = calls else { return Err(Errno::OPNOTSUPP) };
        let context = self.context.context.as_ptr();
        // SAFETY: the context is open, and the attributes are read only during the call.
        let thread = Owned::new(unsafe { alloc_td(context, &mut sys::ibv_td_init_attr { comp_mask: 0 }) }, dealloc_td)?;
        // SAFETY: the attributes are plain data.
        let blank: sys::ibv_parent_domain_init_attr = unsafe { std::mem::zeroed() };
        let mut wanted = sys::ibv_parent_domain_init_attr { pd: self.domain.as_ptr(), td: thread.as_ptr(), ..blank };
        // SAFETY: both domains are alive, and the new owner keeps them so.
        let domain = Owned::new(unsafe { alloc_parent_domain(context, &mut wanted) }, sys::ibv_dealloc_pd)?;
        Ok(Arc::new(Self { domain, _parts: Some((thread, self.clone())), context: self.context.clone() }))
    }
}

pub struct Memory {
    region: Owned<sys::ibv_mr>,
    _domain: Arc<Domain>,
}

impl Memory {
    pub fn register(domain: &Arc<Domain>, memory: Registered) -> Result<(Self, u32), Errno> {
        // libibverbs and the kernel drop relaxed ordering where a card lacks it.
        let mut flags =
            sys::ibv_access_flags::IBV_ACCESS_LOCAL_WRITE | sys::ibv_access_flags::IBV_ACCESS_RELAXED_ORDERING;
        if let Registered::RemoteWrite(_) = memory {
            flags |= sys::ibv_access_flags::IBV_ACCESS_REMOTE_WRITE;
        }
        let (start, len) = memory.start_and_len();
        // SAFETY: the domain is alive. The card pins the pages, so it never reaches what is mapped there later, and
        // without a posted request it writes only to shared memory.
        let region =
            unsafe { sys::ibv_reg_mr_iova2(domain.domain.as_ptr(), start.cast(), len, start.addr() as u64, flags.0) };
        let region = Owned::new(region, sys::ibv_dereg_mr)?;
        // SAFETY: the region was just made.
        let key = unsafe { (*region.as_ptr()).lkey };
        Ok((Self { region, _domain: domain.clone() }, key))
    }

    pub fn deregister(self) -> Result<(), Errno> {
        self.region.destroy()
    }
}

/// A completion queue with a channel of its own. Fields are dropped in order.
pub struct Cq {
    pub queue: Owned<sys::ibv_cq>,
    pub channel: Owned<sys::ibv_comp_channel>,
    context: Arc<Context>,
}

impl Cq {
    pub fn create(context: &Arc<Context>, entries: u32, tag: u32) -> Result<Arc<Self>, Errno> {
        let entries = i32::try_from(entries).map_err(|_| Errno::INVAL)?;
        let raw = context.context.as_ptr();
        // SAFETY: the context is open.
        let (channel, vectors) = unsafe { (sys::ibv_create_comp_channel(raw), (*raw).num_comp_vectors) };
        let channel = Owned::new(channel, sys::ibv_destroy_comp_channel)?;
        let vector = i32::try_from(tag).unwrap_or(0) % vectors.max(1);
        let tag = ptr::without_provenance_mut(tiderace_reactor::wide(tag));
        // SAFETY: the context and channel are alive. The tag is only ever read back as a number.
        let queue = Owned::new(
            unsafe { sys::ibv_create_cq(raw, entries, tag, channel.as_ptr(), vector) },
            sys::ibv_destroy_cq,
        )?;
        let cq = Self { queue, channel, context: context.clone() };
        set_nonblocking(cq.descriptor())?;
        Ok(Arc::new(cq))
    }

    pub fn descriptor(&self) -> RawFd {
        // SAFETY: the channel is alive, and this field never changes.
        unsafe { (*self.channel.as_ptr()).fd }
    }
}

/// A shared receive queue. Fields are dropped in order.
pub struct Srq {
    pub queue: Owned<sys::ibv_srq>,
    _domain: Arc<Domain>,
}

impl Srq {
    pub fn create(domain: &Arc<Domain>, entries: u32, tag: u32) -> Result<Arc<Self>, Errno> {
        let mut wanted = sys::ibv_srq_init_attr {
            srq_context: ptr::without_provenance_mut(tiderace_reactor::wide(tag)),
            attr: sys::ibv_srq_attr { max_wr: entries, max_sge: 1, srq_limit: 0 },
        };
        // SAFETY: the domain is alive, and the new owner keeps it so. The tag is only ever read back as a number.
        let queue =
            Owned::new(unsafe { sys::ibv_create_srq(domain.domain.as_ptr(), &mut wanted) }, sys::ibv_destroy_srq)?;
        Ok(Arc::new(Self { queue, _domain: domain.clone() }))
    }
}

/// Fields are dropped in order.
pub struct Qp {
    pub pair: Owned<sys::ibv_qp>,
    cq: Arc<Cq>,
    _srq: Option<Arc<Srq>>,
    _domain: Arc<Domain>,
}

impl Qp {
    pub fn create(domain: &Arc<Domain>, shape: &QpShape<Kernel>) -> Result<(Self, u32), Errno> {
        let cq = shape.cq;
        let (receives, srq) = match shape.receives {
            Receives::Own(receives) => (receives, None),
            Receives::Shared(srq) => (0, Some(srq.clone())),
        };
        let mut wanted = sys::ibv_qp_init_attr {
            qp_context: ptr::null_mut(),
            send_cq: cq.queue.as_ptr(),
            recv_cq: cq.queue.as_ptr(),
            srq: srq.as_ref().map_or(ptr::null_mut(), |srq| srq.queue.as_ptr()),
            cap: sys::ibv_qp_cap {
                max_send_wr: shape.sends,
                max_recv_wr: receives,
                max_send_sge: 1,
                max_recv_sge: srq.is_none().into(),
                max_inline_data: shape.inline_bytes,
            },
            qp_type: sys::ibv_qp_type::IBV_QPT_RC,
            sq_sig_all: (!cq.context.completes_in_order()).into(),
        };
        // SAFETY: the domain and queues are alive, and the new owner keeps them so.
        let pair = Owned::new(unsafe { sys::ibv_create_qp(domain.domain.as_ptr(), &mut wanted) }, sys::ibv_destroy_qp)?;
        // SAFETY: the pair was just made.
        let number = unsafe { (*pair.as_ptr()).qp_num };
        Ok((Self { pair, cq: cq.clone(), _srq: srq, _domain: domain.clone() }, number))
    }

    pub fn completes_in_order(&self) -> bool {
        self.cq.context.completes_in_order()
    }

    pub fn modify(&self, from: &abi::QpAttributes) -> Result<(), Errno> {
        /// Mask bits that mean something only inside the kernel.
        const KERNEL_ONLY: u32 = 0xf << 21;
        // SAFETY: the attributes are plain data.
        let blank: sys::ibv_qp_attr = unsafe { std::mem::zeroed() };
        let mut to = sys::ibv_qp_attr {
            qp_state: from.state,
            path_mtu: from.path_mtu,
            path_mig_state: from.migration_state,
            rq_psn: from.receive_psn,
            sq_psn: from.send_psn,
            dest_qp_num: from.peer_qp_number,
            qp_access_flags: from.access,
            ah_attr: path(&from.path),
            alt_ah_attr: path(&from.alternate_path),
            pkey_index: from.pkey_index,
            alt_pkey_index: from.alternate_pkey_index,
            max_rd_atomic: from.reads,
            max_dest_rd_atomic: from.peer_reads,
            min_rnr_timer: from.min_rnr_timer,
            port_num: from.port,
            timeout: from.timeout,
            retry_cnt: from.retry_count,
            rnr_retry: from.rnr_retry,
            alt_port_num: from.alternate_port,
            alt_timeout: from.alternate_timeout,
            ..blank
        };
        // SAFETY: the pair is alive, and the attributes hold no pointer.
        check(unsafe { sys::ibv_modify_qp(self.pair.as_ptr(), &mut to, (from.mask & !KERNEL_ONLY).cast_signed()) })
    }

    pub fn stop(&self, gracefully: bool) -> Result<(), Errno> {
        // iWARP closes its stream gracefully from the drained state, and goes to error from there.
        let state = if gracefully && self.cq.context.iwarp {
            sys::ibv_qp_state::IBV_QPS_SQD
        } else {
            sys::ibv_qp_state::IBV_QPS_ERR
        };
        let mask = sys::ibv_qp_attr_mask::IBV_QP_STATE.0;
        self.modify(&abi::QpAttributes { mask, state, ..zerocopy::FromZeros::new_zeroed() })
    }

    pub fn destroy(self) -> Result<(), Errno> {
        self.pair.destroy()
    }
}

fn path(from: &abi::Path) -> sys::ibv_ah_attr {
    sys::ibv_ah_attr {
        grh: sys::ibv_global_route {
            dgid: sys::ibv_gid { raw: from.gid },
            flow_label: from.flow_label,
            sgid_index: from.gid_index,
            hop_limit: from.hop_limit,
            traffic_class: from.traffic_class,
        },
        dlid: from.lid,
        sl: from.service_level,
        src_path_bits: from.path_bits,
        static_rate: from.static_rate,
        is_global: from.is_global,
        port_num: from.port,
    }
}
