//! The `[hosts]` tables and `allow` lists. Whatever could be read in two ways is refused, never guessed at.

use std::net::IpAddr;

use ipnet::{IpNet, Ipv4Net};

use super::names::{Index, named_tables};
use super::node::Node;
use super::wire_names::{has_initiator_prefix, initiator_name, name_pattern};
use super::{Allow, Host, Result, Rule, secrets};

const ANY: &str = "any";
/// A `[hosts]` table may have this name too, and then wins.
pub(super) const LOCAL: &str = "local";
const MAX_HOSTS: usize = 16_384;
/// A login goes through the names and subnets of each mention of a host, so a small document could otherwise stall it.
const MAX_EXPANDED_ENTRIES: usize = 1_000_000;

impl Rule {
    /// What a target without `allow` admits.
    pub(super) fn local() -> Self {
        Self { only_local: true, ..Self::default() }
    }
}

pub(super) struct Hosts<'a> {
    index: Index<'a>,
    pub all: Vec<Host>,
    expanded_entries: usize,
}

impl<'a> Hosts<'a> {
    pub fn read(section: Option<&'a Node>, secrets: &mut secrets::Reader) -> Result<Self> {
        let tables = named_tables(section, "host", MAX_HOSTS)?;
        Ok(Self {
            index: Index::new("host", tables.iter().map(Node::key)),
            all: tables
                .iter()
                .map(|table| Ok(Host { name: table.key().into(), rule: host(table, secrets)? }))
                .collect::<Result<_>>()?,
            expanded_entries: 0,
        })
    }

    pub fn allow(&mut self, list: &Node) -> Result<Allow> {
        let mut rules = Vec::new();
        for entry in list.items()? {
            let rule = entry.parse(|text| self.rule(text, entry.is_flag()))?;
            self.expanded_entries +=
                rule.names.as_deref().map_or(0, <[_]>::len) + rule.subnets.as_deref().map_or(0, <[_]>::len);
            if self.expanded_entries > MAX_EXPANDED_ENTRIES {
                return Err(entry.error(format!(
                    "the allow lists stand for over {MAX_EXPANDED_ENTRIES} names and subnets; use fewer, wider entries"
                )));
            }
            rules.push(rule);
        }
        Ok(Allow(rules))
    }

    fn rule(&self, text: &str, is_flag: bool) -> std::result::Result<Rule, String> {
        if let Some(position) = self.index.position(text) {
            Ok(self.all[position].rule.clone())
        } else if text.eq_ignore_ascii_case(ANY) {
            Ok(Rule::default())
        } else if text.eq_ignore_ascii_case(LOCAL) {
            Ok(Rule::local())
        } else if has_initiator_prefix(text) {
            Ok(Rule { names: Some([initiator_name(text)?].into()), ..Rule::default() })
        } else if looks_like_address(text) {
            Ok(Rule { subnets: Some([subnet(text)?].into()), ..Rule::default() })
        } else if let Some(nearest) = self.index.nearest(text) {
            Err(format!("is not a [hosts] key, an iqn. name, a subnet or \"{ANY}\"; the nearest host is \"{nearest}\""))
        } else {
            let or_host = if is_flag { "" } else { "a [hosts] key, " };
            Err(format!("names no host; write {or_host}an iqn. name, a subnet such as 192.0.2.0/24, or \"{ANY}\""))
        }
    }
}

fn host(table: &Node, secrets: &mut secrets::Reader) -> Result<Rule> {
    let key = table.key();
    if key.eq_ignore_ascii_case(ANY) || has_initiator_prefix(key) || looks_like_address(key) {
        return Err(table.error("in an allow list this would read as a name, an address or \"any\"; rename the host"));
    }
    let fields = table.fields(&[&["names", "from", "drain"][..], &secrets::KEYS].concat())?;
    let rule = Rule {
        names: fields.read("names", names)?.map(Into::into),
        subnets: fields.read("from", |list| list.items()?.iter().map(|item| item.parse(subnet)).collect())?,
        secrets: secrets.read(table, fields)?.map(Into::into),
        only_local: false,
        drain: fields.is_on("drain")?,
    };
    if rule.names.is_none() && rule.subnets.is_none() && rule.secrets.is_none() {
        return Err(table.error("this host would match everyone; give it names, from, or a secret"));
    }
    Ok(rule)
}

fn names(list: &Node) -> Result<Vec<String>> {
    let names = list.items()?.iter().map(|item| item.parse(name_pattern)).collect::<Result<Vec<_>>>()?;
    if !names.is_empty() && names.iter().all(|name| name.starts_with('!')) {
        return Err(list.error("these only exclude, so nobody would match; add \"*\" for all other hosts"));
    }
    Ok(names)
}

fn looks_like_address(text: &str) -> bool {
    let is_dotted_number = text.contains('.') && text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    is_dotted_number || text.contains([':', '/'])
}

fn subnet(text: &str) -> std::result::Result<IpNet, String> {
    let parse = || match text.split_once('/') {
        Some((address, prefix)) => IpNet::new(address.parse().ok()?, prefix.parse().ok()?).ok(),
        None => text.parse::<IpAddr>().ok().map(IpNet::from),
    };
    let subnet = parse().ok_or("is not an address or a subnet; write one such as 192.0.2.7 or 192.0.2.0/24")?;
    if subnet != subnet.trunc() {
        let address = subnet.addr();
        let whole = subnet.trunc();
        return Err(format!("is ambiguous; write {address} for that one host, or {whole} for its whole subnet"));
    }
    // Peers are matched by their IPv4 address, which an IPv4-mapped subnet would never contain.
    Ok(match (subnet, subnet.addr().to_canonical()) {
        (IpNet::V6(_), IpAddr::V4(v4)) => {
            let host_bits = subnet.max_prefix_len() - subnet.prefix_len();
            Ipv4Net::new_assert(v4, 32u8.saturating_sub(host_bits)).into()
        }
        _ => subnet,
    })
}
