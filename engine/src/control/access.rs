//! What one connection may see and use of the config, whatever its protocol.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;

use tiderace_config::text::printable;
use tiderace_config::{self as config, Host, Lun, Peer, Port, Secrets, Target};
use tiderace_nvme::{DISCOVERY_NQN, Namespace};
use tiderace_rdma::LinkId;
use tiderace_scsi::Unit;

use super::catalog::Catalog;
use super::listener_table::ListenerEntry;

/// Where a connection comes from, and where it has come in.
pub(super) struct Arrival {
    /// An index into the listener table.
    pub listener: usize,
    /// That listener's.
    pub url: config::Listener,
    pub port_id: u16,
    pub peer: SocketAddr,
    pub local: SocketAddr,
    /// Who owns the peer's socket, if that is on this machine and open. RDMA cannot tell.
    pub user: Option<u32>,
    /// As for [`Peer`].
    pub is_local: bool,
    pub rdma: Option<RdmaLink>,
}

pub(super) struct RdmaLink {
    pub id: LinkId,
    pub device: String,
    pub numa_node: Option<u32>,
    pub max_work_requests: u32,
    pub wants_short_messages: bool,
}

impl Arrival {
    pub fn new(catalog: &Catalog, listener: usize, peer: SocketAddr, local: SocketAddr) -> Self {
        let entry = catalog.listeners().get(listener);
        let port_id = catalog.port_ids()[entry.port()];
        Self { listener, url: entry.url(), port_id, peer, local, user: None, is_local: false, rdma: None }
    }

    pub fn with_user(self, user: Option<u32>) -> Self {
        // The kernel's initiators have sockets of root's.
        let is_local = user.is_some_and(|user| user == 0 || user == rustix::process::geteuid().as_raw());
        Self { user, is_local, ..self }
    }

    pub fn origin(&self) -> Peer {
        Peer { address: self.peer.ip(), is_local: self.is_local }
    }

    pub fn link(&self) -> Option<LinkId> {
        self.rdma.as_ref().map(|link| link.id)
    }

    /// That of its card, where that is known.
    pub fn numa_node(&self) -> Option<u32> {
        self.rdma.as_ref()?.numa_node
    }

    /// Where this host can reach a listener, if it can.
    pub fn reaches(&self, mut address: SocketAddr) -> Option<SocketAddr> {
        let local = self.local.ip();
        if address.ip().is_unspecified() && address.is_ipv4() == local.is_ipv4() {
            address.set_ip(local);
        }
        let is_reachable = !address.ip().is_unspecified() && (local.is_loopback() || !address.ip().is_loopback());
        is_reachable.then_some(address)
    }
}

/// Who a host says that it is, and what it asks for.
#[derive(Clone)]
pub(super) struct Initiator {
    pub name: String,
    /// `None` for discovery.
    pub target: Option<String>,
    /// The owners of the secrets that it has shown.
    pub proven: Vec<String>,
}

impl Initiator {
    pub fn of_nvme(host: &str, subsystem: &str) -> Self {
        Self { name: host.into(), target: (subsystem != DISCOVERY_NQN).then(|| subsystem.into()), proven: Vec::new() }
    }
}

impl fmt::Display for Initiator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} to {}", printable(&self.name), printable(self.target.as_deref().unwrap_or("discovery")))
    }
}

/// The catalog, as seen by one connection.
#[derive(Clone, Copy)]
pub(super) struct Access<'a> {
    pub catalog: &'a Catalog,
    pub arrival: &'a Arrival,
}

impl<'a> Access<'a> {
    pub fn new(catalog: &'a Catalog, arrival: &'a Arrival) -> Self {
        Self { catalog, arrival }
    }

    pub fn listener(self) -> &'a ListenerEntry {
        self.catalog.listeners().get(self.arrival.listener)
    }

    /// The port that the connection came to. Its listener must be open.
    pub fn port(self) -> &'a Port {
        &self.catalog.config().ports[self.listener().port()]
    }

    /// That port's targets, with their slots.
    pub fn targets(self) -> impl Iterator<Item = (u16, &'a Target)> {
        let port = self.listener().port();
        self.catalog.targets().filter(move |(_, target)| target.ports.contains(&port))
    }

    /// Those that discovery shows to a host of this name.
    pub fn discoverable_targets(self, name: &str) -> impl Iterator<Item = &'a Target> {
        self.targets().map(|(_, target)| target).filter(move |target| target.allow.admits(name, self.arrival.origin()))
    }

    /// Those that would count for a host of this name at a target, or for discovery.
    pub fn secrets(self, target: Option<&'a Target>, name: &str) -> Vec<&'a Secrets> {
        let Some(target) = target else { return self.catalog.config().discovery.iter().collect() };
        let lists = target.luns.iter().filter_map(|lun| lun.allow.as_ref()).chain([&target.allow]);
        let mut by_owner = BTreeMap::new();
        for rule in lists.flat_map(|allow| &allow.0) {
            if let Some(secrets) = rule.secrets.as_deref()
                && rule.matches(name, self.arrival.origin())
            {
                by_owner.insert(&secrets.owner, secrets);
            }
        }
        by_owner.into_values().collect()
    }

    pub fn drained_host(self, name: &str, proven: &[String]) -> Option<&'a Host> {
        self.catalog.config().hosts.iter().find(|host| host.rule.drains(name, self.arrival.origin(), proven))
    }

    /// Whether a login that would otherwise get in is to come back later.
    pub fn is_drained(self, target: &Target, name: &str, proven: &[String]) -> bool {
        target.drain || self.port().drain || self.drained_host(name, proven).is_some()
    }

    /// The LUNs that a host of this name sees, if the target admits it. Each comes with its volume's slot.
    fn luns<'t>(self, target: &'t Target, name: &str, proven: &[String]) -> Option<Vec<(&'t Lun, u16)>> {
        let peer = self.arrival.origin();
        if !target.allow.lets_in(name, peer, proven) {
            return None;
        }
        let is_visible = |lun: &&Lun| lun.allow.as_ref().is_none_or(|allow| allow.lets_in(name, peer, proven));
        let by_number = target.luns.chunk_by(|one, other| one.number == other.number);
        let luns = by_number.filter_map(|choices| choices.iter().find(is_visible));
        Some(luns.map(|lun| (lun, self.catalog.volume_slots()[lun.volume])).collect())
    }

    pub fn units(self, target: &Target, name: &str, proven: &[String]) -> Option<Vec<Unit>> {
        let unit = |(lun, volume): (&Lun, u16)| Unit { number: lun.number, volume, read_only: lun.read_only };
        Some(self.luns(target, name, proven)?.into_iter().map(unit).collect())
    }

    pub fn namespaces(self, target: &Target, name: &str, proven: &[String]) -> Option<Vec<Namespace>> {
        let namespace = |(lun, volume): (&Lun, u16)| Namespace { id: lun.nsid, volume, read_only: lun.read_only };
        Some(self.luns(target, name, proven)?.into_iter().map(namespace).collect())
    }
}
