//! Whom an `allow` list admits.

use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use super::Secrets;

/// Where a connection comes from.
#[derive(Clone, Copy, Debug)]
pub struct Peer {
    pub address: IpAddr,
    /// It is a socket of this machine that belongs to the kernel, root or the serving user.
    pub is_local: bool,
}

impl From<IpAddr> for Peer {
    fn from(address: IpAddr) -> Self {
        Self { address, is_local: false }
    }
}

/// Admits a host that matches any of its rules.
#[derive(Clone, Debug, PartialEq)]
pub struct Allow(pub Vec<Rule>);

/// A host matches if it has one of the names and comes from one of the subnets. `None` is any.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rule {
    /// These two are shared by all mentions of a host.
    pub names: Option<Arc<[String]>>,
    pub subnets: Option<Arc<[IpNet]>>,
    /// It then admits only a host that has proven one of them.
    pub secrets: Option<Arc<Secrets>>,
    /// It matches only where [`Peer::is_local`].
    pub only_local: bool,
    /// It lets no new login in.
    pub drain: bool,
}

impl Allow {
    /// Whether it would, if the host had any secret that this takes. That is enough for discovery.
    pub fn admits(&self, name: &str, peer: Peer) -> bool {
        self.0.iter().any(|rule| rule.matches(name, peer))
    }

    /// `proven` are the owners of the secrets that the host has shown.
    pub fn lets_in(&self, name: &str, peer: Peer, proven: &[String]) -> bool {
        // Or any other admitted host could take that name, and with it the sessions and reservations of its owner.
        let is_guarded = self.0.iter().any(|rule| rule.secrets.is_some() && rule.lists(name));
        self.0
            .iter()
            .filter(|rule| !is_guarded || rule.lists(name))
            .any(|rule| rule.matches(name, peer) && rule.is_proven(proven))
    }
}

impl Rule {
    /// A measure of the work that matching it takes.
    pub(super) fn entries(&self) -> usize {
        let names = self.names.as_ref().map_or(0, |names| names.len());
        names.max(self.subnets.as_ref().map_or(0, |subnets| subnets.len())).max(1)
    }

    pub(super) fn lists(&self, name: &str) -> bool {
        self.names.as_deref().unwrap_or_default().iter().any(|known| known.eq_ignore_ascii_case(name))
    }

    /// Without names, only its secret tells its host from the others that it matches.
    pub fn drains(&self, name: &str, peer: Peer, proven: &[String]) -> bool {
        self.drain && self.matches(name, peer) && (self.names.is_some() || self.is_proven(proven))
    }

    fn is_proven(&self, proven: &[String]) -> bool {
        self.secrets.as_ref().is_none_or(|it| proven.contains(&it.owner))
    }

    pub fn matches(&self, name: &str, peer: Peer) -> bool {
        let address = peer.address.to_canonical();
        (peer.is_local || !self.only_local)
            && self.names.as_ref().is_none_or(|names| super::wire_names::selects(names, name))
            && self.subnets.as_ref().is_none_or(|subnets| subnets.iter().any(|subnet| subnet.contains(&address)))
    }
}
