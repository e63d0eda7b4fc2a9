//! The `[targets]` tables and their LUNs.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use tiderace_settings::{MAX_NSID, SubsystemLabels};

use super::access::Hosts;
use super::error::quoted;
use super::names::{Index, named_tables};
use super::node::{Fields, Node, Value};
use super::wire_names::{
    default_iqn, default_nqn, default_subsystem_labels, srp_id, standard_iscsi_name, subsystem_name, target_name,
};
use super::{Allow, DEFAULT_NODE, Lun, Port, Result, Rule, Target, Volume, labels};

pub const MAX_TARGETS: usize = 1024;
const MAX_LUNS_PER_TARGET: usize = 4096;
/// The most that SAM's flat addressing can express.
pub const MAX_LUN_NUMBER: u16 = 16_383;

/// Each value that names a LUN's volume. What is wrong around them is left for [`Reader`] to say.
pub(super) fn lun_volumes(section: Option<&Node>) -> impl Iterator<Item = &Node> {
    fn entries(node: &Node) -> &[Node] {
        node.entries().unwrap_or_default()
    }
    fn field<'a>(node: &'a Node, key: &str) -> Option<&'a Node> {
        entries(node).iter().find(|entry| entry.key() == key)
    }
    let luns = section.into_iter().flat_map(entries).filter_map(|target| field(target, "luns")).flat_map(entries);
    let choices = luns.flat_map(|lun| lun.items().unwrap_or(std::slice::from_ref(lun)));
    choices.map(|choice| field(choice, "volume").unwrap_or(choice))
}

pub(super) struct Reader<'a, 'b> {
    node: &'a str,
    ports: &'a [Port],
    port_index: Index<'a>,
    volumes: &'a [Volume],
    volume_index: Index<'a>,
    hosts: &'a mut Hosts<'b>,
}

impl<'a, 'b> Reader<'a, 'b> {
    pub fn new(node: Option<&'a str>, ports: &'a [Port], volumes: &'a [Volume], hosts: &'a mut Hosts<'b>) -> Self {
        Self {
            node: node.unwrap_or(DEFAULT_NODE),
            ports,
            port_index: Index::new("port", ports.iter().map(|port| port.name.as_str())),
            volumes,
            volume_index: Index::new("volume", volumes.iter().map(|volume| volume.name.as_str())),
            hosts,
        }
    }

    pub fn read(mut self, section: Option<&Node>) -> Result<Vec<Target>> {
        let mut targets = Vec::new();
        let mut name_owners = HashMap::new();
        for table in named_tables(section, "target", MAX_TARGETS)? {
            let fields = table.fields(&[
                "luns",
                "allow",
                "ports",
                "tags",
                "iqn",
                "nqn",
                "drain",
                "max_iops",
                "max_bandwidth",
                "serial",
                "model",
            ])?;
            let iqn = self.iqn(table, fields)?;
            let nqn = fields.read("nqn", |nqn| nqn.parse(subsystem_name))?;
            let nqn = nqn.unwrap_or_else(|| default_nqn(self.node, table.key()));
            for (key, name) in [("iqn", &iqn), ("nqn", &nqn)] {
                if let Some(other) = name_owners.insert(name.clone(), table.key()).filter(|&other| other != table.key())
                {
                    let at = fields.get(key).unwrap_or(table);
                    return Err(at.error(format!("target \"{other}\" is also {name}; give each its own {key}")));
                }
            }
            let ports = match fields.get("ports") {
                Some(list) => self.port_indices(list)?,
                None => (0..self.ports.len()).collect(),
            };
            let tags = fields.read("tags", |table| self.tags(table))?.unwrap_or_default();
            let allow = match fields.get("allow") {
                Some(list) => self.hosts.allow(list)?,
                None => self.default_allow(table, &ports)?,
            };
            let luns = fields.read("luns", |luns| self.luns(luns))?.unwrap_or_default();
            let usual = default_subsystem_labels(&nqn);
            let subsystem_labels = SubsystemLabels {
                serial: fields.read("serial", |node| labels::text(node, 20))?.unwrap_or(usual.serial),
                model: fields.read("model", |node| labels::text(node, 40))?.unwrap_or(usual.model),
            };
            let name = table.key().to_owned();
            let rates = labels::rates(fields)?;
            let drain = fields.is_on("drain")?;
            targets.push(Target {
                name,
                srp_id: srp_id(&iqn),
                iqn,
                nqn,
                ports,
                tags,
                allow,
                luns,
                subsystem_labels,
                rates,
                drain,
            });
        }
        Ok(targets)
    }

    fn iqn(&self, table: &Node, fields: Fields) -> Result<String> {
        if let Some(iqn) = fields.get("iqn") {
            return iqn.parse(target_name);
        }
        let iqn = default_iqn(self.node, table.key());
        standard_iscsi_name(&iqn).map_err(|problem| {
            table.error(format!("the iSCSI name {iqn} {problem}{}", table.wording(", or set iqn", "")))
        })
    }

    fn port_indices(&self, list: &Node) -> Result<Vec<usize>> {
        let indices = list.items()?.iter().map(|name| self.port_index.resolve(name));
        Ok(indices.collect::<Result<BTreeSet<_>>>()?.into_iter().collect())
    }

    fn tags(&self, table: &Node) -> Result<BTreeMap<usize, u16>> {
        let entries = table.entries().map_err(|_| table.error("each tag needs its port; write { PORT = 1 }"))?;
        entries.iter().map(|entry| Ok((self.port_index.resolve_key(entry)?, entry.integer(0..=u16::MAX)?))).collect()
    }

    fn default_allow(&self, table: &Node, ports: &[usize]) -> Result<Allow> {
        let mut listeners = ports.iter().flat_map(|&port| &self.ports[port].listeners);
        let Some(exposed) = listeners.find(|listener| !listener.is_loopback()) else {
            return Ok(Allow(vec![Rule::local()]));
        };
        let cause = format!("{exposed} is beyond loopback, so say who may connect");
        Err(if table.is_flag() {
            Node::flag("listen", "--listen", "")
                .error(format!("{cause}; add --allow with an iqn. name or a subnet, or --allow any"))
        } else {
            table.error(format!("{cause}; give this target allow = [\"HOST, NAME or SUBNET\"], or allow = [\"any\"]"))
        })
    }

    fn luns(&mut self, table: &Node) -> Result<Vec<Lun>> {
        let entries =
            table.entries().map_err(|_| table.error("each LUN needs its number; write { 0 = \"VOLUME\" }"))?;
        if let Some(extra) = entries.get(MAX_LUNS_PER_TARGET) {
            return Err(extra.key_error(format!("too many LUNs; keep at most {MAX_LUNS_PER_TARGET} in a target")));
        }
        let mut luns = BTreeMap::new();
        let mut nsid_owners = HashMap::new();
        for entry in entries {
            let items = if let Value::List(items) = entry.value() { items } else { std::slice::from_ref(entry) };
            let choices = items.iter().map(|item| self.lun(item)).collect::<Result<Vec<_>>>()?;
            for lun in &choices {
                if let Some(other) = nsid_owners.insert(lun.nsid, lun.number).filter(|&other| other != lun.number) {
                    return Err(entry
                        .key_error(format!("LUN {other} also has NSID {}; give one of them another nsid", lun.nsid)));
                }
            }
            let Some((&Lun { number, .. }, earlier)) = choices.split_last() else { continue };
            if earlier.iter().any(|lun| lun.allow.is_none()) {
                return Err(
                    entry.key_error(format!("LUN {number} has several volumes; give each but the last an allow list"))
                );
            }
            if luns.insert(number, choices).is_some() {
                return Err(entry.key_error(format!("LUN {number} is given twice; renumber one")));
            }
        }
        Ok(luns.into_values().flatten().collect())
    }

    fn lun(&mut self, entry: &Node) -> Result<Lun> {
        let number = entry.key().parse().ok().filter(|&number| number <= MAX_LUN_NUMBER).ok_or_else(|| {
            entry.key_error(format!(
                "{} is not a LUN number; write 0 to {MAX_LUN_NUMBER}, and put the target's own keys above its LUNs",
                quoted(entry.key())
            ))
        })?;
        let (volume, fields) = match entry.value() {
            Value::Table(_) => {
                let fields = entry.fields(&["volume", "allow", "read_only", "nsid"])?;
                let missing = || entry.key_error(format!("LUN {number} has no volume; add volume = \"NAME\""));
                (fields.get("volume").ok_or_else(missing)?, fields)
            }
            _ => (entry, Fields::default()),
        };
        let volume = self.volume_index.resolve(volume)?;
        Ok(Lun {
            number,
            nsid: fields.read("nsid", |nsid| nsid.integer(1..=MAX_NSID))?.unwrap_or(u32::from(number) + 1),
            volume,
            allow: fields.read("allow", |list| self.hosts.allow(list))?,
            read_only: fields.is_on("read_only")? || self.volumes[volume].read_only,
        })
    }
}
