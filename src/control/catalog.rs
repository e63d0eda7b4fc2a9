//! What one connection may see and use of the configuration, whatever its protocol.

use std::net::SocketAddr;

use tiderace_scsi::Unit;

use super::connections::Arrival;
use super::{Control, Platform};
use crate::config::{Lun, Port, Target};

impl<P: Platform> Control<P> {
    fn port_index(&self, arrival: &Arrival) -> usize {
        self.listeners.entries[arrival.listener].port
    }

    /// The port that the connection came to.
    pub(super) fn port(&self, arrival: &Arrival) -> &Port {
        &self.config.ports[self.port_index(arrival)]
    }

    pub(super) fn port_id(&self, arrival: &Arrival) -> u16 {
        self.port_ids[self.port_index(arrival)]
    }

    pub(super) fn port_ids_of(&self, target: &Target) -> Vec<u16> {
        target.ports.iter().map(|&port| self.port_ids[port]).collect()
    }

    /// That port's targets, with their indices.
    pub(super) fn targets_at(&self, arrival: &Arrival) -> impl Iterator<Item = (u16, &Target)> {
        let port = self.port_index(arrival);
        (0..).zip(&self.config.targets).filter(move |(_, target)| target.ports.contains(&port))
    }
}

impl Arrival {
    /// Where this host can reach a listener, if it can.
    pub fn reaches(&self, mut address: SocketAddr) -> Option<SocketAddr> {
        let local = self.local.ip();
        if address.ip().is_unspecified() && address.is_ipv4() == local.is_ipv4() {
            address.set_ip(local);
        }
        (!address.ip().is_unspecified() && (local.is_loopback() || !address.ip().is_loopback())).then_some(address)
    }

    /// The LUNs that a host of this name sees, if the target admits it.
    pub fn luns<'a>(&self, target: &'a Target, name: &'a str) -> Option<impl Iterator<Item = &'a Lun> + use<'a>> {
        let peer = self.peer.ip();
        let visible = move |lun: &&Lun| lun.allow.as_ref().is_none_or(|allow| allow.admits(name, peer));
        target.allow.admits(name, peer).then(|| target.luns.iter().filter(visible))
    }

    pub fn units(&self, target: &Target, name: &str) -> Option<Vec<Unit>> {
        let unit = |lun: &Lun| {
            Some(Unit { number: lun.number, volume: lun.volume.try_into().ok()?, read_only: lun.read_only })
        };
        Some(self.luns(target, name)?.filter_map(unit).collect())
    }
}
