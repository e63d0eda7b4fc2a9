//! Whom an `allow` list admits.

use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use super::Secrets;

/// Admits a host that matches any of its rules.
#[derive(Clone, Debug, PartialEq)]
pub struct Allow(pub Vec<Rule>);

/// A host matches if it has one of the names and comes from one of the subnets. `None` is any.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rule {
    pub names: Option<Vec<String>>,
    pub subnets: Option<Vec<IpNet>>,
    /// It then admits only a host that has proven one of them.
    pub secrets: Option<Arc<Secrets>>,
    /// It lets no new login in.
    pub drain: bool,
}

impl Allow {
    /// Whether it would, if the host had any secret that this takes. That is enough for discovery.
    pub fn admits(&self, name: &str, address: IpAddr) -> bool {
        self.0.iter().any(|rule| rule.matches(name, address))
    }

    /// `proven` are the owners of the secrets that the host has shown.
    pub fn lets_in(&self, name: &str, address: IpAddr, proven: &[String]) -> bool {
        // Or any other admitted host could take that name, and with it the sessions and reservations of its owner.
        let is_guarded = self.0.iter().any(|rule| rule.secrets.is_some() && rule.lists(name));
        self.0
            .iter()
            .filter(|rule| !is_guarded || rule.lists(name))
            .any(|rule| rule.matches(name, address) && rule.is_proven(proven))
    }
}

impl Rule {
    fn lists(&self, name: &str) -> bool {
        self.names.iter().flatten().any(|known| known.eq_ignore_ascii_case(name))
    }

    /// Without names, only its secret tells its host from the others that it matches.
    pub fn drains(&self, name: &str, address: IpAddr, proven: &[String]) -> bool {
        self.drain && self.matches(name, address) && (self.names.is_some() || self.is_proven(proven))
    }

    fn is_proven(&self, proven: &[String]) -> bool {
        self.secrets.as_ref().is_none_or(|it| proven.contains(&it.owner))
    }

    pub fn matches(&self, name: &str, address: IpAddr) -> bool {
        let address = address.to_canonical();
        (self.names.is_none() || self.lists(name))
            && self.subnets.as_ref().is_none_or(|subnets| subnets.iter().any(|subnet| subnet.contains(&address)))
    }
}
