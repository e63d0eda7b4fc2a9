//! The `[group]` and `[gateways]` tables.

use std::time::Duration;

use tiderace_settings::PathState;

use super::error::quoted;
use super::names::{Index, MAX_LABEL_BYTES, is_label, named_tables};
use super::node::{Fields, Node};
use super::{Config, Overrides, Port, Result, runtime};

/// Each has a sixteenth of NVMe's controller ids.
pub const MAX_GATEWAYS: u16 = 16;

/// Machines that serve the same volumes. Its names are in lower case.
#[derive(Clone, Debug, PartialEq)]
pub struct Group {
    pub name: String,
    /// The name of the one of [`Config::ceph_pools`] that holds the group's state.
    pub pool: String,
    pub failover_timeout: Duration,
    pub failback_delay: Duration,
    pub gateways: Vec<Gateway>,
    /// Which of them this process is. `None` where the config is only checked.
    pub this: Option<usize>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Gateway {
    pub name: String,
    /// Indices into [`Config::ports`]. Each port is one gateway's.
    pub ports: Vec<usize>,
    /// Its volumes go to the others.
    pub drain: bool,
}

impl Group {
    pub fn this_gateway(&self) -> Option<&Gateway> {
        self.gateways.get(self.this?)
    }

    /// A volume's state on each port, while this gateway owns it. `configured` is as in [`crate::Volume::paths`].
    pub fn paths(&self, configured: &[PathState], owner: Option<usize>) -> Vec<PathState> {
        let mut paths = vec![PathState::Standby; self.gateways.iter().map(|gateway| gateway.ports.len()).sum()];
        for &port in owner.and_then(|owner| self.gateways.get(owner)).map_or(&[][..], |owner| &owner.ports) {
            paths[port] = configured.get(port).copied().unwrap_or_default();
        }
        paths
    }
}

impl Config {
    /// Otherwise another gateway listens there.
    pub fn is_own_port(&self, port: usize) -> bool {
        self.group.as_ref().and_then(Group::this_gateway).is_none_or(|gateway| gateway.ports.contains(&port))
    }
}

/// For a config that has all else.
pub(super) fn read(root: Fields, config: &Config, overrides: &Overrides) -> Result<Option<Group>> {
    let Some(table) = root.get("group") else {
        return match root.get("gateways") {
            Some(gateways) => Err(gateways.error("gateways need a group; add [group] with a name and a pool")),
            None => Ok(None),
        };
    };
    let fields = table.fields(&["name", "pool", "failover_timeout", "failback_delay"])?;
    let required =
        |key: &str| fields.get(key).ok_or_else(|| table.error(format!("a group needs a {key}; add {key} = \"NAME\"")));
    let pool = required("pool")?.parse(|name| {
        config
            .ceph_pool(name)
            .map(|pool| pool.name.clone())
            .ok_or("is not a pool in Ceph; add one with rbd under [pools]")
    })?;
    check_all_is_in_ceph(table, config)?;
    let gateways = gateways(table, root.get("gateways"), &config.ports)?;
    Ok(Some(Group {
        name: required("name")?.parse(name)?,
        pool,
        failover_timeout: runtime::timeout(fields, "failover_timeout", 5_000, 2_000..=600_000)?,
        failback_delay: runtime::timeout(fields, "failback_delay", 30_000, 0..=86_400_000)?,
        this: overrides.gateway.as_deref().map(|name| this_gateway(table, name, &gateways)).transpose()?,
        gateways,
    }))
}

fn name(text: &str) -> std::result::Result<String, String> {
    if is_label(text, b"-._") {
        return Ok(text.to_ascii_lowercase());
    }
    Err(format!("is not a valid name; use 1 to {MAX_LABEL_BYTES} ASCII letters, digits, '-', '.' and '_'"))
}

/// Each machine would have other data under the same LUN.
fn check_all_is_in_ceph(group: &Node, config: &Config) -> Result<()> {
    if let Some(volume) = config.volumes.iter().find(|volume| volume.rbd().is_none()) {
        return Err(group.error(format!(
            "volume \"{0}\" is not in Ceph, so the other gateways could not serve it; remove it, or run `tiderace volume \
             move {0} --pool POOL` before you form the group",
            volume.name
        )));
    }
    match config.pools.first() {
        Some(pool) => Err(group.error(format!("pool \"{}\" is a folder of one machine; remove it", pool.name))),
        None => Ok(()),
    }
}

fn gateways(group: &Node, section: Option<&Node>, ports: &[Port]) -> Result<Vec<Gateway>> {
    let index = Index::new("port", ports.iter().map(|port| port.name.as_str()));
    let mut owners = vec![None; ports.len()];
    let mut gateways = Vec::new();
    for table in named_tables(section, "gateway", MAX_GATEWAYS.into())? {
        let fields = table.fields(&["ports", "drain"])?;
        let mut own = Vec::new();
        for item in fields.read("ports", Node::items)?.unwrap_or_default() {
            let port = index.resolve(item)?;
            if let Some(other) = owners[port].replace(table.key()) {
                return Err(item.error(format!("gateway \"{other}\" has this port already; give each its own")));
            }
            let mut addresses = ports[port].listeners.iter().map(|listener| listener.address);
            if addresses.any(|address| address.ip().is_unspecified() || address.port() == 0) {
                return Err(item.error(format!(
                    "the other gateways tell hosts where port \"{}\" is; give its listeners an address and a port number",
                    ports[port].name
                )));
            }
            own.push(port);
        }
        if own.is_empty() {
            return Err(table.error("this gateway has no port; add ports = [\"NAME\"], or remove the gateway"));
        }
        gateways.push(Gateway { name: table.key().to_ascii_lowercase(), ports: own, drain: fields.is_on("drain")? });
    }
    match owners.iter().position(Option::is_none).map(|port| &ports[port].name) {
        Some(port) => {
            Err(group.error(format!("port \"{port}\" is no gateway's; add it to ports under [gateways.NAME]")))
        }
        None => Ok(gateways),
    }
}

/// A host's name may have its domain behind it.
fn this_gateway(group: &Node, name: &str, gateways: &[Gateway]) -> Result<usize> {
    let position = |name: &str| gateways.iter().position(|gateway| gateway.name.eq_ignore_ascii_case(name));
    position(name).or_else(|| position(name.split_once('.')?.0)).ok_or_else(|| {
        let names = Vec::from_iter(gateways.iter().map(|gateway| gateway.name.as_str())).join(", ");
        group.error(format!(
            "this target is gateway {}, and the group has only {names}; add it under [gateways], or serve with --gateway NAME",
            quoted(name)
        ))
    })
}
