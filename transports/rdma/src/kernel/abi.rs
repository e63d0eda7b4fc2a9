//! The structures of `<rdma/rdma_user_cm.h>`, version 4. Addresses of responses are filled in when a call is made.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const CREATE_ID: u32 = 0;
pub const DESTROY_ID: u32 = 1;
pub const LISTEN: u32 = 7;
pub const ACCEPT: u32 = 8;
pub const REJECT: u32 = 9;
pub const DISCONNECT: u32 = 10;
pub const INIT_QP_ATTR: u32 = 11;
pub const GET_EVENT: u32 = 12;
pub const SET_OPTION: u32 = 14;
pub const NOTIFY: u32 = 15;
pub const QUERY: u32 = 19;
pub const BIND: u32 = 20;

pub const PORT_SPACE_TCP: u16 = 0x0106;
pub const QP_TYPE_RC: u8 = 2;
pub const OPTION_TOS: u32 = 0;
pub const OPTION_AF_ONLY: u32 = 2;
pub const QUERY_ADDRESS: u32 = 0;

pub const EVENT_CONNECT_REQUEST: u32 = 4;
pub const EVENT_CONNECT_ERROR: u32 = 6;
pub const EVENT_UNREACHABLE: u32 = 7;
pub const EVENT_REJECTED: u32 = 8;
pub const EVENT_ESTABLISHED: u32 = 9;
pub const EVENT_DISCONNECTED: u32 = 10;
pub const EVENT_DEVICE_REMOVAL: u32 = 11;
pub const EVENT_ADDR_CHANGE: u32 = 14;

/// Deriving `IntoBytes` proves that a structure has no hidden padding, and each size is checked against the header's.
macro_rules! structures {
    ($($name:ident = $size:literal { $($field:ident: $type:ty),* $(,)? })*) => {$(
        #[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        pub struct $name { $(pub $field: $type),* }
        const _: () = assert!(size_of::<$name>() == $size);
    )*};
}

structures! {
    Header = 8 { command: u32, bytes_in: u16, bytes_out: u16 }
    CreateId = 24 { uid: u64, response: u64, port_space: u16, qp_type: u8, reserved: [u8; 5] }
    // Destroying an id, getting a queue pair's attributes and querying all have this shape.
    Ask = 16 { response: u64, id: u32, argument: u32 }
    // So do listening and notifying.
    Tell = 8 { id: u32, argument: u32 }
    Address = 128 { family: u16, port: [u8; 2], v4_or_flow: [u8; 4], v6: [u8; 16], scope: u32, rest: [u8; 100] }
    Bind = 136 { id: u32, address_bytes: u16, reserved: u16, address: Address }
    Addresses = 280 {
        node_guid: u64, port: u8, reserved: u8, pkey: u16, local_bytes: u16, peer_bytes: u16,
        local: Address, peer: Address, device_index: u32, reserved1: u32,
    }
    SetOption = 24 { value: u64, id: u32, level: u32, name: u32, bytes: u32 }
    ConnParam = 272 {
        qp_number: u32, qkey: u32, private_data: [u8; 256], private_bytes: u8, srq: u8, responder_resources: u8,
        initiator_depth: u8, flow_control: u8, retry_count: u8, rnr_retry_count: u8, valid: u8,
    }
    Accept = 296 { uid: u64, param: ConnParam, id: u32, reserved: u32, ece: [u32; 2] }
    Reject = 264 { id: u32, private_bytes: u8, reason: u8, reserved: [u8; 2], private_data: [u8; 256] }
    Event = 336 { uid: u64, id: u32, event: u32, status: u32, param: ConnParam, rest: [u8; 44] }
    Path = 32 {
        gid: [u8; 16], flow_label: u32, gid_index: u8, hop_limit: u8, traffic_class: u8, reserved: u8,
        lid: u16, service_level: u8, path_bits: u8, static_rate: u8, is_global: u8, port: u8, reserved1: u8,
    }
    QpAttributes = 144 {
        mask: u32, state: u32, current_state: u32, path_mtu: u32, migration_state: u32, qkey: u32, receive_psn: u32,
        send_psn: u32, peer_qp_number: u32, access: u32, path: Path, alternate_path: Path, capacities: [u32; 5],
        pkey_index: u16, alternate_pkey_index: u16, notify_drained: u8, draining: u8, reads: u8, peer_reads: u8,
        min_rnr_timer: u8, port: u8, timeout: u8, retry_count: u8, rnr_retry: u8, alternate_port: u8,
        alternate_timeout: u8, reserved: [u8; 5],
    }
}

const IPV4: u16 = 2;
const IPV6: u16 = 10;

impl Address {
    /// With the size of its `sockaddr`.
    pub fn new(address: SocketAddr) -> (Self, u16) {
        let blank = Self { port: address.port().to_be_bytes(), ..zerocopy::FromZeros::new_zeroed() };
        match address {
            SocketAddr::V4(v4) => (Self { family: IPV4, v4_or_flow: v4.ip().octets(), ..blank }, 16),
            SocketAddr::V6(v6) => (Self { family: IPV6, v6: v6.ip().octets(), scope: v6.scope_id(), ..blank }, 28),
        }
    }

    /// Unspecified for any other family.
    pub fn socket_address(&self) -> SocketAddr {
        let port = u16::from_be_bytes(self.port);
        match self.family {
            IPV4 => (self.v4_or_flow, port).into(),
            IPV6 => SocketAddrV6::new(Ipv6Addr::from(self.v6), port, 0, self.scope).into(),
            _ => (Ipv4Addr::UNSPECIFIED, 0).into(),
        }
    }
}
