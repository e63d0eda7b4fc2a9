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
    NvmeRdma,
    NvmeTcp,
    NvmeTls,
}

impl Protocol {
    pub const ALL: [Self; 6] = [Self::Iser, Self::IscsiTcp, Self::Srp, Self::NvmeRdma, Self::NvmeTcp, Self::NvmeTls];
    pub const RDMA: [Self; 3] = [Self::Iser, Self::Srp, Self::NvmeRdma];
    pub const SCSI: [Self; 3] = [Self::Iser, Self::IscsiTcp, Self::Srp];
    /// Without TLS, which makes no difference to a command.
    pub const NVME: [Self; 2] = [Self::NvmeRdma, Self::NvmeTcp];

    pub fn is_nvme(self) -> bool {
        !Self::SCSI.contains(&self)
    }

    /// An NVMe host may have many controllers, so a new one leaves the old as it is.
    pub fn replaces_sessions(self) -> bool {
        Self::SCSI.contains(&self)
    }

    /// Those of a host with one channel.
    pub fn connections(self) -> u64 {
        HostSpec::discovery(self).connections()
    }

    fn scheme_and_port(self) -> (&'static str, u16) {
        match self {
            Self::Iser => ("iser", 3260),
            Self::IscsiTcp => ("iscsi", 3260),
            Self::Srp => ("srp", 5555),
            Self::NvmeRdma => ("nvme+rdma", 4420),
            Self::NvmeTcp => ("nvme+tcp", 4420),
            Self::NvmeTls => ("nvme+tls", 4421),
        }
    }

    /// The protocols between which a host can fail over.
    pub fn kin(self) -> &'static [Self] {
        match self {
            Self::Iser | Self::IscsiTcp => &[Self::Iser, Self::IscsiTcp],
            Self::Srp => &[Self::Srp],
            Self::NvmeRdma | Self::NvmeTcp | Self::NvmeTls => &[Self::NvmeRdma, Self::NvmeTcp, Self::NvmeTls],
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

/// Damage to what an SRP host, or an NVMe host's I/O queue, is about to send.
#[derive(Clone, Copy, Debug)]
pub enum Garble {
    Login(fn(&mut Vec<u8>)),
    Command(fn(&mut Vec<u8>)),
    /// A PDU of NVMe/TCP.
    Data(fn(&mut Vec<u8>)),
}

#[derive(Clone, Debug)]
pub struct HostSpec {
    pub protocol: Protocol,
    pub address: IpAddr,
    /// The target's name in the config. `None` is for discovery.
    pub target: Option<String>,
    /// Commands in flight, if the target has room for them.
    pub depth: usize,
    /// It never addresses another, as QEMU does not.
    pub only_lun: Option<u16>,
    /// Connections that carry I/O, where the protocol can have several. An NVMe host may be granted fewer.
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
    /// Whether an SRP host takes any descriptor format for any command, or only those that Linux usually does.
    pub scatters: bool,
    /// The rest are for NVMe.
    pub keep_alive: Duration,
    pub digests: bool,
    pub flow_control: bool,
    /// It opens each I/O queue's connection once the last is there, as Linux does, and not all at once.
    pub opens_in_turn: bool,
    /// iSER: it sends a Hello after its login.
    pub greets: bool,
}

impl HostSpec {
    /// Goes to the usual card's address.
    pub fn discovery(protocol: Protocol) -> Self {
        Self {
            protocol,
            address: CardSpec::USUAL_ADDRESS,
            target: None,
            depth: 32,
            only_lun: None,
            channels: 1,
            immediate_data: true,
            keys: Keys::default(),
            recovery: None,
            dawdles: false,
            garble: None,
            scatters: true,
            keep_alive: Duration::from_secs(5),
            digests: false,
            flow_control: true,
            opens_in_turn: false,
            greets: false,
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
        match self.protocol {
            Protocol::Iser | Protocol::IscsiTcp => 1,
            Protocol::Srp => self.channels as u64,
            Protocol::NvmeRdma | Protocol::NvmeTcp | Protocol::NvmeTls => self.channels as u64 + 1,
        }
    }

    pub(crate) fn to(&self) -> SocketAddr {
        (self.address, self.protocol.scheme_and_port().1).into()
    }
}
