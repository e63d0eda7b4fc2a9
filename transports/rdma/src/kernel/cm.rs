//! [`Cm`] on `/dev/infiniband/rdma_cm`.

#![allow(unsafe_code)]

use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::ptr;

use rustix::fs::{Mode, OFlags};
use tiderace_reactor::{Errno, narrow};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::objects::{Qp, last_errno};
use super::{Kernel, abi};
use crate::{Acceptance, Cm, CmEvent, CmEventKind, CmId, ConnectRequest, QpState, Route};

/// The kernel's own limit by default.
const BACKLOG: u32 = 1024;
/// The peer's card retries for ever when we have no receive posted.
const RNR_RETRY_FOR_EVER: u8 = 7;
/// How long it waits before that: 0.64 ms, in which a core serves a whole shared receive queue. The default is 655 ms.
const RNR_TIMER_CODE: u8 = 12;

pub struct KernelCm(OwnedFd);

impl KernelCm {
    pub(super) fn open() -> Result<Self, Errno> {
        rustix::fs::open("/dev/infiniband/rdma_cm", OFlags::RDWR | OFlags::CLOEXEC | OFlags::NONBLOCK, Mode::empty())
            .map(Self)
    }

    fn write(&self, command: u32, request: &[u8], response_bytes: usize) -> Result<(), Errno> {
        let size = |bytes: usize| u16::try_from(bytes).map_err(|_| Errno::INVAL);
        let header = abi::Header { command, bytes_in: size(request.len())?, bytes_out: size(response_bytes)? };
        let message = [header.as_bytes(), request].concat();
        // SAFETY: the kernel reads the message, and follows only the addresses that `ask` and `set_option` put in it,
        // within the sizes that they state. A safe wrapper would tell the compiler that a write changes no memory.
        let write = || unsafe { libc::write(self.0.as_raw_fd(), message.as_ptr().cast(), message.len()) };
        rustix::io::retry_on_intr(|| if write() < 0 { Err(last_errno()) } else { Ok(()) })
    }

    fn tell(&self, command: u32, request: impl IntoBytes + Immutable) -> Result<(), Errno> {
        self.write(command, request.as_bytes(), 0)
    }

    /// The kernel writes at most the stated size to the address that `request` is given, before the call returns.
    fn ask<Q: IntoBytes + Immutable, R: FromBytes>(
        &self,
        command: u32,
        request: impl FnOnce(u64) -> Q,
    ) -> Result<R, Errno> {
        let mut response = R::new_zeroed();
        let request = request(ptr::from_mut(&mut response).expose_provenance() as u64);
        self.write(command, request.as_bytes(), size_of::<R>())?;
        Ok(response)
    }

    fn set_option(&self, CmId(id): CmId, name: u32, value: &[u8]) -> Result<(), Errno> {
        let address = value.as_ptr().expose_provenance() as u64;
        self.tell(abi::SET_OPTION, abi::SetOption { value: address, id, level: 0, name, bytes: narrow(value.len()) })
    }

    fn bind_id(&self, id: CmId, address: SocketAddr, tos: Option<u8>) -> Result<(), Errno> {
        // Without this an IPv6 wildcard takes IPv4 too, unlike our TCP listeners.
        self.set_option(id, abi::OPTION_AF_ONLY, 1i32.as_bytes())?;
        if let Some(tos) = tos {
            self.set_option(id, abi::OPTION_TOS, &[tos])?;
        }
        let (address, address_bytes) = abi::Address::new(address);
        self.tell(abi::BIND, abi::Bind { id: id.0, address_bytes, reserved: 0, address })
    }
}

fn padded(private_data: &[u8]) -> Result<([u8; 256], u8), Errno> {
    let len = u8::try_from(private_data.len()).map_err(|_| Errno::INVAL)?;
    Ok((std::array::from_fn(|index| private_data.get(index).copied().unwrap_or(0)), len))
}

impl Cm<Kernel> for KernelCm {
    fn next_event(&self) -> Option<CmEvent> {
        let event: abi::Event = self.ask(abi::GET_EVENT, |response| response).ok()?;
        let kind = match event.event {
            abi::EVENT_CONNECT_REQUEST => CmEventKind::Request(ConnectRequest {
                id: CmId(event.id),
                private_data: event.param.private_data[..event.param.private_bytes.into()].to_vec(),
                reads: event.param.initiator_depth,
            }),
            abi::EVENT_ESTABLISHED => CmEventKind::Established,
            abi::EVENT_DISCONNECTED => CmEventKind::Disconnected,
            abi::EVENT_CONNECT_ERROR | abi::EVENT_UNREACHABLE | abi::EVENT_REJECTED => CmEventKind::HandshakeFailed,
            abi::EVENT_DEVICE_REMOVAL => CmEventKind::DeviceRemoved,
            abi::EVENT_ADDR_CHANGE => CmEventKind::AddressChanged,
            _ => CmEventKind::Other,
        };
        Some(CmEvent { uid: event.uid, kind })
    }

    fn descriptor(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    fn bind(&self, address: SocketAddr, tos: Option<u8>, uid: u64) -> Result<CmId, Errno> {
        let port_space = abi::PORT_SPACE_TCP;
        let qp_type = abi::QP_TYPE_RC;
        let id = CmId(self.ask(abi::CREATE_ID, |response| abi::CreateId {
            uid,
            response,
            port_space,
            qp_type,
            reserved: [0; 5],
        })?);
        self.bind_id(id, address, tos).inspect_err(|_| self.destroy(id))?;
        Ok(id)
    }

    fn listen(&self, CmId(id): CmId) -> Result<(), Errno> {
        self.tell(abi::LISTEN, abi::Tell { id, argument: BACKLOG })
    }

    fn route(&self, CmId(id): CmId) -> Result<Route, Errno> {
        let found: abi::Addresses =
            self.ask(abi::QUERY, |response| abi::Ask { response, id, argument: abi::QUERY_ADDRESS })?;
        let device = (found.port != 0).then_some((found.device_index, found.port));
        Ok(Route { device, local: found.local.socket_address(), peer: found.peer.socket_address() })
    }

    fn advance_qp(&self, CmId(id): CmId, qp: &Qp, state: QpState) -> Result<(), Errno> {
        let argument = match state {
            QpState::Init => rdma_sys::ibv_qp_state::IBV_QPS_INIT,
            QpState::ReadyToReceive(_) => rdma_sys::ibv_qp_state::IBV_QPS_RTR,
            QpState::ReadyToSend(_) => rdma_sys::ibv_qp_state::IBV_QPS_RTS,
        };
        let mut attributes: abi::QpAttributes =
            self.ask(abi::INIT_QP_ATTR, |response| abi::Ask { response, id, argument })?;
        // The kernel offers the read depths that the peer asked for, which may be more than the device has. No peer
        // reads our memory.
        attributes.peer_reads = 0;
        attributes.min_rnr_timer = RNR_TIMER_CODE;
        attributes.reads = if let QpState::ReadyToSend(reads) = state { reads } else { 0 };
        if let QpState::ReadyToReceive(Some(tos)) = state {
            attributes.path.traffic_class = tos;
        }
        qp.modify(&attributes)
    }

    fn accept(&self, CmId(id): CmId, acceptance: Acceptance) -> Result<(), Errno> {
        let Acceptance { uid, qp_number, reads, shares_receives, private_data } = acceptance;
        let (private_data, private_bytes) = padded(private_data)?;
        let param = abi::ConnParam {
            qp_number,
            private_data,
            private_bytes,
            srq: shares_receives.into(),
            initiator_depth: reads,
            rnr_retry_count: RNR_RETRY_FOR_EVER,
            valid: 1,
            ..FromZeros::new_zeroed()
        };
        self.tell(abi::ACCEPT, abi::Accept { uid, param, id, reserved: 0, ece: [0; 2] })
    }

    fn reject(&self, CmId(id): CmId, private_data: &[u8]) -> Result<(), Errno> {
        let (private_data, private_bytes) = padded(private_data)?;
        self.tell(abi::REJECT, abi::Reject { id, private_bytes, reason: 0, reserved: [0; 2], private_data })
    }

    fn notify_established(&self, CmId(id): CmId) -> Result<(), Errno> {
        self.tell(abi::NOTIFY, abi::Tell { id, argument: rdma_sys::ibv_event_type::IBV_EVENT_COMM_EST as u32 })
    }

    fn disconnect(&self, CmId(id): CmId) -> Result<(), Errno> {
        self.tell(abi::DISCONNECT, id)
    }

    fn destroy(&self, CmId(id): CmId) {
        // This fails only for an id that does not exist.
        let _: Result<u32, Errno> = self.ask(abi::DESTROY_ID, |response| abi::Ask { response, id, argument: 0 });
    }
}
