//! Finds the volumes that one host reaches through two NVMe subsystems.
//!
//! A namespace's identifiers must be unique among a host's subsystems, so Linux ignores the second. Each rule that
//! admits hosts to such a volume gives hosts to try, and these are put to the same tests as a real one.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;

use super::report::listed;
use super::{Config, Lun, Peer, Rule, Target};

/// Rules to go through in all. It allows a volume in each of the most targets, with a host for each.
const MAX_STEPS: usize = 4 << 20;

/// One target's offer of a volume.
struct Offer<'a> {
    target: &'a Target,
    /// The choices for its LUN, which end with the volume's own.
    choices: &'a [Lun],
}

#[derive(Default)]
struct Host<'a> {
    /// Empty for one whose name is in no rule.
    name: &'a str,
    /// All that it may come from.
    peers: Vec<Peer>,
    proven: Vec<String>,
}

impl Offer<'_> {
    fn rules(&self) -> impl Iterator<Item = &Rule> {
        let of_luns = self.choices.iter().filter_map(|lun| lun.allow.as_ref());
        of_luns.chain([&self.target.allow]).flat_map(|allow| &allow.0)
    }

    fn is_seen_by(&self, Host { name, peers, proven }: &Host) -> bool {
        peers.iter().any(|&peer| {
            let admits = |lun: &Lun| lun.allow.as_ref().is_none_or(|allow| allow.lets_in(name, peer, proven));
            self.target.allow.lets_in(name, peer, proven)
                && self.choices.iter().position(admits) == Some(self.choices.len() - 1)
        })
    }
}

/// The hosts that may see more of these offers than any other.
fn hosts_to_try<'a>(offers: &'a [Offer], steps: &mut usize) -> Option<Vec<Host<'a>>> {
    let speaks_nvme = |rule: &&Rule| rule.secrets.as_ref().is_none_or(|it| it.dhchap.is_some() || it.tls.is_some());
    let rules = Vec::from_iter(offers.iter().flat_map(Offer::rules).filter(speaks_nvme));
    let open_subnets =
        rules.iter().filter(|rule| rule.names.is_none()).flat_map(|rule| rule.subnets.as_deref().unwrap_or_default());
    let open_addresses: BTreeSet<IpAddr> = open_subnets.map(IpNet::addr).chain([Ipv4Addr::LOCALHOST.into()]).collect();

    let mut named: BTreeMap<&str, Host> = BTreeMap::new();
    let mut unnamed: BTreeSet<(IpAddr, Option<&String>)> = BTreeSet::new();
    for rule in rules {
        let own = rule.subnets.as_deref();
        let names = rule.names.as_deref();
        let tries = (open_addresses.len() + 1) * own.map_or(1, <[_]>::len) * names.map_or(1, <[_]>::len);
        *steps = steps.checked_sub(tries + 1)?;
        let within = |address: &IpAddr| own.is_none_or(|own| own.iter().any(|subnet| subnet.contains(address)));
        let addresses = own.into_iter().flatten().map(IpNet::addr).chain(open_addresses.iter().copied().filter(within));
        let owner = rule.secrets.as_ref().map(|secrets| &secrets.owner);
        if names.is_none() {
            unnamed.extend(addresses.clone().map(|address| (address, owner)));
        }
        for name in names.into_iter().flatten().filter(|name| may_be_nqn(name)) {
            let host = named.entry(name).or_insert_with(|| Host { name, ..Host::default() });
            host.peers.extend(addresses.clone().map(peer));
            if let Some(owner) = owner {
                host.proven.push(owner.clone());
            }
        }
    }
    let unnamed = unnamed.into_iter().map(|(address, owner)| Host {
        name: "",
        peers: vec![peer(address)],
        proven: owner.into_iter().cloned().collect(),
    });
    Some(named.into_values().chain(unnamed).collect())
}

/// A pattern stands for itself, as a name that it matches.
fn may_be_nqn(name: &str) -> bool {
    name.starts_with("nqn.") || name.starts_with(['*', '?'])
}

fn peer(address: IpAddr) -> Peer {
    Peer { address, is_local: address.is_loopback() }
}

/// A warning, if some host sees two of these offers. `None` once the steps have run out.
fn clash(volume: &str, offers: &[Offer], steps: &mut usize) -> Option<Option<String>> {
    let size: usize = offers.iter().flat_map(Offer::rules).map(Rule::entries).sum();
    *steps = steps.checked_sub(size + offers.len())?;
    for host in hosts_to_try(offers, steps)? {
        *steps = steps.checked_sub(size * host.peers.len())?;
        let mut targets = offers.iter().filter(|offer| offer.is_seen_by(&host)).map(|offer| &offer.target.name);
        let Some(first) = targets.next() else { continue };
        let Some(second) = targets.find(|other| *other != first) else { continue };
        let who = if host.name.is_empty() { format!("a host at {}", host.peers[0].address) } else { host.name.into() };
        return Some(Some(format!(
            "volume \"{volume}\" is in the NVMe subsystems of targets \"{first}\" and \"{second}\", and {who} may reach \
             both; Linux ignores it in the second, so keep it in one, or narrow an allow list"
        )));
    }
    Some(None)
}

pub(super) fn warnings(config: &Config) -> Vec<String> {
    let has_nvme = Vec::from_iter(config.ports.iter().map(|port| port.listeners.iter().any(|it| it.scheme.is_nvme())));
    let mut offers = Vec::from_iter(config.volumes.iter().map(|_| Vec::new()));
    for target in config.targets.iter().filter(|target| target.ports.iter().any(|&port| has_nvme[port])) {
        for choices in target.luns.chunk_by(|one, other| one.number == other.number) {
            for (place, lun) in choices.iter().enumerate() {
                offers[lun.volume].push(Offer { target, choices: &choices[..=place] });
            }
        }
    }
    let mut steps = MAX_STEPS;
    let mut found = Vec::new();
    let mut unchecked = None;
    for (volume, offers) in config.volumes.iter().zip(&offers).filter(|(_, offers)| offers.len() > 1) {
        let Some(warning) = clash(&volume.name, offers, &mut steps) else {
            unchecked = Some(format!(
                "volume \"{}\" and those after it have too many allow entries to compare; see to it that no host reaches \
                 one of them through two NVMe subsystems",
                volume.name
            ));
            break;
        };
        if let Some(warning) = warning {
            found.push(warning);
        }
    }
    listed(found.into_iter(), "volumes that a host reaches through two NVMe subsystems").chain(unchecked).collect()
}
