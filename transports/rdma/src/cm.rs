//! What we need of RDMA connection management, as a trait.

use std::net::SocketAddr;
use std::os::fd::RawFd;

use tiderace_reactor::Errno;

use crate::{QpState, Verbs};

/// The kernel's number for a listener or connection. It is reused at once, so events go by a `uid` of ours instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CmId(pub u32);

#[derive(Clone, Debug)]
pub struct ConnectRequest {
    pub id: CmId,
    /// May be padded with zeroes.
    pub private_data: Vec<u8>,
    /// RDMA READs that the peer lets us have in flight.
    pub reads: u8,
}

#[derive(Clone, Debug)]
pub enum CmEventKind {
    /// Its `uid` is the listener's.
    Request(ConnectRequest),
    Established,
    Disconnected,
    /// Rejected, unreachable or in error, after our accept.
    HandshakeFailed,
    DeviceRemoved,
    AddressChanged,
    Other,
}

#[derive(Clone, Debug)]
pub struct CmEvent {
    pub uid: u64,
    pub kind: CmEventKind,
}

#[derive(Clone, Copy, Debug)]
pub struct Route {
    /// The device's index and port. A wildcard listener has none.
    pub device: Option<(u32, u8)>,
    pub local: SocketAddr,
    /// Unspecified for a listener.
    pub peer: SocketAddr,
}

#[derive(Clone, Copy, Debug)]
pub struct Acceptance<'a> {
    /// For the connection's events.
    pub uid: u64,
    pub qp_number: u32,
    /// RDMA READs that we will have in flight at most.
    pub reads: u8,
    /// The peer's card then expects no credits for its Sends.
    pub shares_receives: bool,
    pub private_data: &'a [u8],
}

/// One event channel. Only [`Self::next_event`] is for the control core; the other calls may block.
pub trait Cm<V: Verbs>: Send + Sync + 'static {
    fn next_event(&self) -> Option<CmEvent>;
    fn descriptor(&self) -> RawFd;

    /// A new id, bound to `address`.
    fn bind(&self, address: SocketAddr, tos: Option<u8>, uid: u64) -> Result<CmId, Errno>;
    fn listen(&self, id: CmId) -> Result<(), Errno>;
    fn route(&self, id: CmId) -> Result<Route, Errno>;
    /// Moves the queue pair to `state`, with the attributes that the connection calls for.
    fn advance_qp(&self, id: CmId, qp: &V::Qp, state: QpState) -> Result<(), Errno>;
    fn accept(&self, id: CmId, acceptance: Acceptance) -> Result<(), Errno>;
    fn reject(&self, id: CmId, private_data: &[u8]) -> Result<(), Errno>;
    /// Ends a handshake whose last packet was lost.
    fn notify_established(&self, id: CmId) -> Result<(), Errno>;
    fn disconnect(&self, id: CmId) -> Result<(), Errno>;
    fn destroy(&self, id: CmId);
}
