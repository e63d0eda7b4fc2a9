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
            "volume \"{0}\" is not in Ceph, so the other gateways could not serve it; put it in a pool in Ceph, as `tiderace volume \
             move {0} --pool POOL` does for one that has data",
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
        Some(port) => Err(group
            .error(format!("port \"{port}\" is no gateway's; add it to ports under [gateways.NAME] (--gateway NAME)"))),
        None => Ok(gateways),
    }
}

/// A host's name may have its domain behind it.
fn this_gateway(group: &Node, name: &str, gateways: &[Gateway]) -> Result<usize> {
    let position = |name: &str| gateways.iter().position(|gateway| gateway.name.eq_ignore_ascii_case(name));
    position(name).or_else(|| position(name.split_once('.')?.0)).ok_or_else(|| {
        let names = Vec::from_iter(gateways.iter().map(|gateway| gateway.name.as_str())).join(", ");
        group.error(format!(
            "this target is gateway {}, and the group has only {names}; serve with --gateway NAME, or add it with `tiderace port add --gateway`. To remove a gateway, stop it and ask another",
            quoted(name)
        ))
    })
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::RbdImage;

    const GROUP: &str = "
        pools.ceph = { rbd = 'rbd/east/', user = 'client.gw' }
        volumes.Db = { pool = 'CEPH', size = '1g', paths = { a1 = 'non-optimized' } }
        targets.t = { luns = { 0 = 'db', 1 = 'db@Monday' }, allow = 'any' }
        ports.a0.listen = 'iscsi://192.0.2.1'
        ports.a1.listen = 'iscsi://192.0.2.2'
        ports.b0.listen = 'iscsi://192.0.2.3'
        group = { name = 'East', pool = 'ceph' }
        gateways.A.ports = ['a0', 'A1']
        gateways.b.ports = 'b0'
    ";

    fn as_gateway(name: &str, text: &str) -> Result<Config> {
        crate::parse(text, Path::new("/"), &Overrides { gateway: Some(name.into()), ..Overrides::default() }, &[0])
    }

    #[test]
    fn a_gateway_is_found_by_its_machines_name_and_has_only_its_own_ports() {
        let config = as_gateway("B.example.com", GROUP).unwrap();
        assert_eq!([0, 1, 2].map(|port| config.is_own_port(port)), [false, false, true]);
        assert_eq!(
            (config.ceph_pools[0].access.spec(), config.ceph_pools[0].access.user.as_deref()),
            ("rbd/east".into(), Some("gw"))
        );
        let image =
            RbdImage { pool: "ceph".into(), image: "db".into(), is_named: false, snapshot: None, bytes: Some(1 << 30) };
        assert_eq!([0, 1].map(|index| config.volumes[index].rbd()), [Some(&image), Some(&image.at("Monday"))]);
    }

    #[test]
    fn only_the_owners_ports_have_their_configured_states() {
        use PathState::{NonOptimized, Optimized, Standby};
        let config = as_gateway("a", GROUP).unwrap();
        let paths = |owner| config.group.as_ref().unwrap().paths(&config.volumes[0].paths, owner);
        assert_eq!(paths(Some(0)), [Optimized, NonOptimized, Standby]);
        assert_eq!(paths(Some(1)), [Standby, Standby, Optimized]);
        assert_eq!(paths(None), [Standby; 3]);
    }

    #[test]
    fn each_mistake_is_refused_with_its_fix() {
        for (right, wrong, words) in [
            ("'b0'", "['b0', 'a0']", "has this port already"),
            ("['a0', 'A1']", "'a0'", "is no gateway's"),
            ("'b0'", "[]", "has no port"),
            ("192.0.2.3", "0.0.0.0:3261", "an address and a port number"),
            ("name = 'East', ", "", "needs a name"),
            ("'East', pool = 'ceph'", "'East', pool = 'rbd'", "is not a pool in Ceph"),
            ("group = {", "# {", "gateways need a group"),
            ("gateways.A", "volumes.local.ram = '1m'\ngateways.A", "is not in Ceph"),
            ("gateways.A", "pools.fast.dir = '/fast'\ngateways.A", "a folder of one machine"),
            ("gateways.A", "pools.again.rbd = 'rbd/east'\ngateways.A", "the same pool of Ceph"),
            ("gateways.A", "volumes.x = { pool = 'ceph', image = 'db' }\ngateways.A", "the same image"),
            ("gateways.A", "volumes.x = { ram = '1m', image = 'db' }\ngateways.A", "whose pool is in Ceph"),
            ("size = '1g'", "image = 'rbd/db'", "leave out its pool"),
            ("size = '1g'", "reserve = true", "reserves no space"),
            ("user = 'client.gw'", "dir = '/fast'", "remove one of them"),
            ("gateways.A", "gateways.c", "--gateway NAME"),
        ] {
            let error = as_gateway("a", &GROUP.replace(right, wrong)).expect_err(wrong).to_string();
            assert!(error.contains(words) && error.contains("; "), "{wrong}: {error}");
        }
    }
}
