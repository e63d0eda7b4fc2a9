//! What one connection may see and use of the configuration, whatever its protocol.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use tiderace_config::{Host, Lun, Peer, Port, Secrets, Target};
use tiderace_nvme::Namespace;
use tiderace_scsi::Unit;

use super::connections::Arrival;
use super::{Control, Platform};

impl<P: Platform> Control<P> {
    fn port_index(&self, arrival: &Arrival) -> usize {
        self.listeners.entries[arrival.listener].port
    }

    /// The port that the connection came to.
    pub(super) fn port(&self, arrival: &Arrival) -> &Port {
        &self.config.ports[self.port_index(arrival)]
    }

    pub(super) fn arrival(&self, listener: usize, peer: SocketAddr, local: SocketAddr) -> Arrival {
        let port_id = self.port_ids[self.listeners.entries[listener].port];
        Arrival { listener, port_id, peer, local, user: None, is_local: false, rdma: None }
    }

    /// Those that would count for a host of this name at a target, or for discovery.
    pub(super) fn secrets<'a>(&'a self, arrival: &Arrival, target: Option<&'a Target>, name: &str) -> Vec<&'a Secrets> {
        let Some(target) = target else { return self.config.discovery.iter().collect() };
        let lists = target.luns.iter().filter_map(|lun| lun.allow.as_ref()).chain([&target.allow]);
        let rules = lists.flat_map(|allow| &allow.0).filter(|rule| rule.matches(name, arrival.origin()));
        let by_owner = BTreeMap::from_iter(rules.filter_map(|rule| rule.secrets.as_deref()).map(|it| (&it.owner, it)));
        by_owner.into_values().collect()
    }

    /// Whether a login that would otherwise get in is to come back later.
    pub(super) fn is_drained(&self, arrival: &Arrival, target: &Target, name: &str, proven: &[String]) -> bool {
        let is_its_own = |host: &Host| host.rule.drains(name, arrival.origin(), proven);
        target.drain || self.port(arrival).drain || self.config.hosts.iter().any(is_its_own)
    }

    /// The LUNs that a host of this name sees, if the target admits it. Each comes with its volume's slot.
    fn luns<'a>(
        &'a self,
        arrival: &Arrival,
        target: &'a Target,
        name: &str,
        proven: &[String],
    ) -> Option<Vec<(&'a Lun, u16)>> {
        let peer = arrival.origin();
        let choices = target.luns.chunk_by(|one, other| one.number == other.number);
        let visible = |lun: &&Lun| lun.allow.as_ref().is_none_or(|allow| allow.lets_in(name, peer, proven));
        let luns = choices.filter_map(|choices| choices.iter().find(visible));
        target.allow.lets_in(name, peer, proven).then(|| luns.map(|lun| (lun, self.volume_slots[lun.volume])).collect())
    }

    pub(super) fn units(&self, arrival: &Arrival, target: &Target, name: &str, proven: &[String]) -> Option<Vec<Unit>> {
        let unit = |(lun, volume): (&Lun, u16)| Unit { number: lun.number, volume, read_only: lun.read_only };
        Some(self.luns(arrival, target, name, proven)?.into_iter().map(unit).collect())
    }

    pub(super) fn namespaces(
        &self,
        arrival: &Arrival,
        target: &Target,
        name: &str,
        proven: &[String],
    ) -> Option<Vec<Namespace>> {
        let namespace = |(lun, volume): (&Lun, u16)| Namespace { id: lun.nsid, volume, read_only: lun.read_only };
        Some(self.luns(arrival, target, name, proven)?.into_iter().map(namespace).collect())
    }

    pub(super) fn port_ids_of(&self, target: &Target) -> Vec<u16> {
        target.ports.iter().map(|&port| self.port_ids[port]).collect()
    }

    /// That port's targets, with their slots.
    pub(super) fn targets_at(&self, arrival: &Arrival) -> impl Iterator<Item = (u16, &Target)> {
        let port = self.port_index(arrival);
        self.target_slots
            .iter()
            .copied()
            .zip(&self.config.targets)
            .filter(move |(_, target)| target.ports.contains(&port))
    }
}

fn is_trusted(user: Option<u32>) -> bool {
    // The kernel's initiators have sockets of root's.
    user.is_some_and(|user| user == 0 || user == rustix::process::geteuid().as_raw())
}

impl Arrival {
    pub fn origin(&self) -> Peer {
        Peer { address: self.peer.ip(), is_local: self.is_local }
    }

    pub fn with_user(self, user: Option<u32>) -> Self {
        Self { user, is_local: is_trusted(user), ..self }
    }

    /// Where this host can reach a listener, if it can.
    pub fn reaches(&self, mut address: SocketAddr) -> Option<SocketAddr> {
        let local = self.local.ip();
        if address.ip().is_unspecified() && address.is_ipv4() == local.is_ipv4() {
            address.set_ip(local);
        }
        (!address.ip().is_unspecified() && (local.is_loopback() || !address.ip().is_loopback())).then_some(address)
    }
}
