//! What one connection may see and use of the configuration.

use std::net::SocketAddr;

use tiderace_iscsi::{Admission, Advert, Directory, Refusal};
use tiderace_scsi::Unit;

use super::connections::Arrival;
use super::listeners::Entry;
use super::{Control, Platform};
use crate::config::{Lun, Target};

pub(super) struct Catalog<'a, P: Platform> {
    pub control: &'a Control<P>,
    pub arrival: &'a Arrival,
}

impl<P: Platform> Catalog<'_, P> {
    /// The targets of the port that the connection came to, with their indices.
    fn targets(&self) -> impl Iterator<Item = (u16, &Target)> {
        let port = self.control.listeners.entries[self.arrival.listener].port;
        (0..).zip(&self.control.config.targets).filter(move |(_, target)| target.ports.contains(&port))
    }

    /// Where this host can reach a listener, if it can.
    fn address(&self, entry: &Entry) -> Option<SocketAddr> {
        let (mut address, local) = (entry.listener.address, self.arrival.local.ip());
        if address.ip().is_unspecified() && address.is_ipv4() == local.is_ipv4() {
            address.set_ip(local);
        }
        // A host that discovers over TCP may go on to log in over iSER, but not the other way round.
        let usable = entry.rdma.is_some() || self.arrival.rdma.is_none();
        (usable && !address.ip().is_unspecified() && (local.is_loopback() || !address.ip().is_loopback()))
            .then_some(address)
    }
}

impl<P: Platform> Directory for Catalog<'_, P> {
    fn admit(&self, initiator: &str, name: &str) -> Result<Admission, Refusal> {
        let (index, target) = self.targets().find(|(_, target)| target.iqn == name).ok_or(Refusal::NoSuchTarget)?;
        let peer = self.arrival.peer.ip();
        if !target.allow.admits(initiator, peer) {
            return Err(Refusal::NotAllowed);
        }
        let visible = |lun: &&Lun| lun.allow.as_ref().is_none_or(|allow| allow.admits(initiator, peer));
        let unit = |lun: &Lun| {
            Some(Unit { number: lun.number, volume: lun.volume.try_into().ok()?, read_only: lun.read_only })
        };
        Ok(Admission { target: index, units: target.luns.iter().filter(visible).filter_map(unit).collect() })
    }

    fn discover(&self, initiator: &str) -> Vec<Advert> {
        let advert = |(_, target): (u16, &Target)| {
            let mut addresses = Vec::new();
            for entry in self.control.listeners.entries.iter().filter(|entry| target.ports.contains(&entry.port)) {
                let portal = self.address(entry).map(|address| (address, self.control.port_ids[entry.port]));
                addresses.extend(portal.filter(|portal| !addresses.contains(portal)));
            }
            Advert { name: target.iqn.clone(), addresses }
        };
        self.targets()
            .filter(|(_, target)| target.allow.admits(initiator, self.arrival.peer.ip()))
            .map(advert)
            .collect()
    }

    fn has_session(&self, handle: u16) -> bool {
        self.control
            .connections
            .values()
            .any(|record| record.login.is_complete() && record.login.session_handle() == handle)
    }
}
