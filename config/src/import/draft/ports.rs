//! The `[ports]` tables. Portals that offer the same targets in the same way become one port.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::net::Ipv6Addr;

use serde_json::{Map, Value, json};

use super::{Draft, check, fresh_name};
use crate::import::exports::Portal;

/// A path that is not optimized, from the best to the worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub(in crate::import) enum PathState {
    NonOptimized,
    Standby,
    Unavailable,
}

/// What a portal is used for.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Use {
    /// The targets, each with its tag there.
    tags: BTreeMap<String, Option<u16>>,
    /// By the volume.
    paths: BTreeMap<String, PathState>,
}

impl Draft {
    /// `None` if we cannot listen there.
    pub fn portal(&mut self, scheme: &str, address: &str, port: impl Display, tag: Option<u16>) -> Option<Portal> {
        let is_bare_ipv6 = address.contains(':') && !address.starts_with('[');
        let url = if is_bare_ipv6 {
            format!("{scheme}://[{address}]:{port}")
        } else {
            format!("{scheme}://{address}:{port}")
        };
        match check(&json!({ "listen": url })) {
            Ok(config) => Some(Portal { url: config.ports[0].listeners[0].to_string(), tag }),
            Err(why) => {
                self.leave_out(&url, why);
                None
            }
        }
    }

    /// For a TCP socket of the kernel's, which takes IPv4 hosts too when it is bound to `::`.
    pub fn dual_stack(&mut self, scheme: &str, address: &str, port: &str, tag: Option<u16>) -> Vec<Portal> {
        let is_any = address.trim_matches(['[', ']']).parse::<Ipv6Addr>().is_ok_and(|it| it.is_unspecified());
        let addresses = if is_any { vec!["0.0.0.0", address] } else { vec![address] };
        addresses.into_iter().filter_map(|address| self.portal(scheme, address, port, tag)).collect()
    }

    /// A volume has one state on a port, so the worst stands.
    pub fn set_path(&mut self, volume: &str, portal: &Portal, state: PathState) {
        let known = self.portals.entry(portal.url.clone()).or_default().paths.entry(volume.into()).or_insert(state);
        *known = state.max(*known);
    }

    fn portals_in_use(&self) -> impl Iterator<Item = (&String, &Use)> {
        self.portals.iter().filter(|(_, it)| !it.tags.is_empty())
    }

    pub(super) fn offer(&mut self, target: &str, Portal { url, tag }: &Portal) {
        if self.portals.get(url).is_none_or(|it| it.tags.is_empty()) {
            let urls = Vec::from_iter(self.portals_in_use().map(|(url, _)| url).chain([url]));
            if let Err(why) = check(&json!({ "listen": urls })) {
                self.leave_out(format!("target {target} at {url}"), why);
                return;
            }
        }
        self.portals.entry(url.clone()).or_default().tags.entry(target.into()).or_insert(*tag);
    }

    /// Also gives the targets their ports and tags, and the volumes their paths.
    pub(super) fn ports(&mut self) -> Map<String, Value> {
        // NVMe comes first, since it has no `tags` to fall back on where two ports want one id.
        let mut groups: BTreeMap<(bool, Use), Vec<String>> = BTreeMap::new();
        for (url, its_use) in self.portals_in_use() {
            groups.entry((!url.starts_with("nvme"), its_use.clone())).or_default().push(url.clone());
        }
        let mut ports = Map::new();
        let mut ids = BTreeSet::new();
        for ((is_iscsi, Use { tags, paths }), urls) in groups {
            let name = fresh_name(urls[0].split(':').next().unwrap_or_default(), &ports);
            let id = tags.values().flatten().copied().find(|&tag| tag != 0 && ids.insert(tag));
            for (target, tag) in tags {
                let target = &mut self.targets[&target];
                if let Value::Array(its_ports) = &mut target["ports"] {
                    its_ports.push(json!(name));
                }
                if is_iscsi && tag.is_some() && tag != id {
                    target["tags"][&name] = json!(tag);
                }
            }
            for (volume, state) in paths {
                self.volumes[&volume]["paths"][&name] = json!(state);
            }
            ports.insert(name, json!({ "listen": urls, "id": id }));
        }
        ports
    }
}
