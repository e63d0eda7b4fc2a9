//! What a test can choose about a host.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use tiderace_test_initiator::keys::Keys;

use super::Recovery;
use crate::CardSpec;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Iser,
    IscsiTcp,
    Srp,
}

impl Protocol {
    pub const ALL: [Self; 3] = [Self::Iser, Self::IscsiTcp, Self::Srp];
    pub const RDMA: [Self; 2] = [Self::Iser, Self::Srp];

    fn scheme_and_port(self) -> (&'static str, u16) {
        match self {
            Self::Iser => ("iser", 3260),
            Self::IscsiTcp => ("iscsi", 3260),
            Self::Srp => ("srp", 5555),
        }
    }

    /// The protocols by which a host's new login replaces its old one.
    pub fn kin(self) -> &'static [Self] {
        match self {
            Self::Iser | Self::IscsiTcp => &[Self::Iser, Self::IscsiTcp],
            Self::Srp => &[Self::Srp],
        }
    }
}

/// A value for `listen`: each RDMA protocol at each of these addresses, and then TCP's at all addresses.
pub fn listeners(rdma_addresses: &[IpAddr]) -> String {
    let url = |protocol: Protocol, address| {
        let (scheme, port) = protocol.scheme_and_port();
        format!("{scheme}://{address}:{port}")
    };
    let rdma = rdma_addresses.iter().flat_map(|&address| Protocol::RDMA.map(|protocol| url(protocol, address)));
    let tcp = Protocol::ALL.into_iter().filter(|protocol| !Protocol::RDMA.contains(protocol));
    format!("{:?}", rdma.chain(tcp.map(|protocol| url(protocol, [0; 4].into()))).collect::<Vec<_>>())
}

/// Damage to an SRP message before it is sent.
#[derive(Clone, Copy, Debug)]
pub enum Garble {
    Login(fn(&mut Vec<u8>)),
    Command(fn(&mut Vec<u8>)),
}

#[derive(Clone, Debug)]
pub struct HostSpec {
    pub protocol: Protocol,
    pub address: IpAddr,
    /// The target's name in the config. `None` is for discovery.
    pub target: Option<String>,
    /// Commands in flight, if the target has room for them.
    pub depth: usize,
    /// Connections that carry I/O, where the protocol can have several.
    pub channels: usize,
    /// Whether a write's data may travel with its command.
    pub immediate_data: bool,
    /// iSCSI login keys that differ from what Linux offers.
    pub keys: Keys,
    /// Without this it waits for ever, and stays away once its connection has ended.
    pub recovery: Option<Recovery>,
    /// It keeps its iSCSI login going, and never ends it.
    pub dawdles: bool,
    pub garble: Option<Garble>,
}

impl HostSpec {
    /// Goes to the usual card's address.
    pub fn discovery(protocol: Protocol) -> Self {
        Self {
            protocol,
            address: CardSpec::USUAL_ADDRESS,
            target: None,
            depth: 32,
            channels: 1,
            immediate_data: true,
            keys: Keys::default(),
            recovery: None,
            dawdles: false,
            garble: None,
        }
    }

    pub fn new(protocol: Protocol, target: &str) -> Self {
        Self { target: Some(target.into()), ..Self::discovery(protocol) }
    }

    pub fn iser(target: &str) -> Self {
        Self::new(Protocol::Iser, target)
    }

    pub fn tcp(target: &str) -> Self {
        Self::new(Protocol::IscsiTcp, target)
    }

    pub fn srp(target: &str) -> Self {
        Self::new(Protocol::Srp, target)
    }

    /// It reconnects by the same path.
    pub fn recovering(self, timeout: Duration) -> Self {
        Self { recovery: Some(Recovery { timeout, paths: vec![(self.protocol, self.address)] }), ..self }
    }

    pub fn depth(self, depth: usize) -> Self {
        Self { depth, ..self }
    }

    pub fn channels(self, channels: usize) -> Self {
        Self { channels, ..self }
    }

    pub fn without_immediate_data(self) -> Self {
        Self { immediate_data: false, ..self }.key("ImmediateData", "No")
    }

    pub fn key(mut self, name: &str, value: impl ToString) -> Self {
        self.keys.set(name, value);
        self
    }

    /// How many it makes.
    pub fn connections(&self) -> u64 {
        if self.protocol == Protocol::Srp { self.channels as u64 } else { 1 }
    }

    pub(super) fn to(&self) -> SocketAddr {
        (self.address, self.protocol.scheme_and_port().1).into()
    }
}
