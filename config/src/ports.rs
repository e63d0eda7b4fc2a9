//! The `[ports]` tables, and the top-level `listen` that stands for `[ports.default]`.

use super::error::Place;
use super::listen::{DEFAULT_NVME_URL, DEFAULT_URL, UrlReader};
use super::names::named_tables;
use super::node::{Fields, Node, Value};
use super::{Listener, Overrides, Port, Result, cpus, report};

pub(super) const DEFAULT_PORT_NAME: &str = "default";
const DEFAULT_QUEUE_DEPTH: u16 = 128;
pub const MAX_QUEUE_DEPTH: u16 = 512;
/// Where `nvme discover` asks, unless it is given a port.
const DEFAULT_DISCOVERY_PORT: u16 = 8009;
const MAX_PORTS: usize = 256;
const MAX_LISTENERS: usize = 1024;

pub(super) fn read(
    root: &Fields,
    data_cores: &[usize],
    overrides: &Overrides,
    warnings: &mut Vec<String>,
) -> Result<Vec<Port>> {
    let tables = named_tables(root.get("ports"), "port", MAX_PORTS)?;
    let mut reader =
        Reader { data_cores, cores_overridden: overrides.cores.is_some(), urls: UrlReader::new(), ports: Vec::new() };

    let urls = [DEFAULT_URL, DEFAULT_NVME_URL].map(|url| Node::flag("listen", "--listen", url));
    let default_listen = Node::new("listen", Place::Flag("--listen"), Value::List(urls.into()));
    if let Some(listen) = root.get("listen").or(tables.is_empty().then_some(&default_listen)) {
        if tables.iter().any(|table| table.key().eq_ignore_ascii_case(DEFAULT_PORT_NAME)) {
            return Err(listen.error("this is short for [ports.default], which is also given; move it in there"));
        }
        reader.add_port(DEFAULT_PORT_NAME, listen, Fields::default())?;
    }
    for table in tables {
        let fields =
            table.fields(&["listen", "id", "cores", "tos", "queue_depth", "discovery_port", "kernel_tls", "drain"])?;
        let missing = || table.error(format!("this port has no listener; add listen = [\"{DEFAULT_URL}\"]"));
        reader.add_port(table.key(), fields.get("listen").ok_or_else(missing)?, fields)?;
    }
    warnings.append(&mut reader.urls.warnings);
    warnings.extend(report::listed(discovery_warnings(&reader.ports), "listeners whose discovery port is taken"));
    Ok(reader.ports)
}

/// An NVMe listener at the discovery port answers discovery itself, but one of another protocol does not.
fn discovery_warnings(ports: &[Port]) -> impl Iterator<Item = String> {
    let listeners = || ports.iter().flat_map(|port| port.listeners.iter().map(move |listener| (port, listener)));
    let with_discovery = listeners().filter(|(_, it)| it.scheme.is_nvme_over_tcp() && it.address.port() != 0);
    with_discovery.filter_map(move |(port, listener)| {
        let mut discovery = *listener;
        discovery.address.set_port(port.discovery_port?);
        let (_, other) = listeners().find(|(_, other)| !other.scheme.is_nvme() && other.overlaps(&discovery))?;
        Some(format!(
            "{other} takes the discovery port of {listener}, so NVMe hosts get no answer there; set discovery_port in \
             [ports.{}] to another number, or to false",
            port.name
        ))
    })
}

fn discovery_port(node: &Node) -> Result<Option<u16>> {
    if let Ok(is_on) = node.boolean() {
        return Ok(is_on.then_some(DEFAULT_DISCOVERY_PORT));
    }
    node.parse(|text| text.parse().map(Some).map_err(|_| "is not allowed; write a TCP port, or false for none"))
}

struct Reader<'a> {
    data_cores: &'a [usize],
    cores_overridden: bool,
    urls: UrlReader,
    ports: Vec<Port>,
}

impl Reader<'_> {
    fn add_port(&mut self, name: &str, listen: &Node, fields: Fields) -> Result<()> {
        let queue_depth = fields.read("queue_depth", |node| node.integer(1..=MAX_QUEUE_DEPTH))?;
        let port = Port {
            name: name.to_owned(),
            id: fields.read("id", |node| self.id(node))?,
            listeners: self.listeners(listen)?,
            cores: fields.read("cores", |node| self.core_indices(node))?,
            tos: fields.read("tos", |node| node.integer(0..=u8::MAX))?,
            queue_depth: queue_depth.unwrap_or(DEFAULT_QUEUE_DEPTH),
            discovery_port: fields.read("discovery_port", discovery_port)?.unwrap_or(Some(DEFAULT_DISCOVERY_PORT)),
            kernel_tls: fields.read("kernel_tls", Node::boolean)?.unwrap_or(true),
            drain: fields.is_on("drain")?,
        };
        self.ports.push(port);
        Ok(())
    }

    fn id(&self, node: &Node) -> Result<u16> {
        let id = node.integer(1..=u16::MAX)?;
        match self.ports.iter().find(|port| port.id == Some(id)) {
            Some(port) => Err(node.error(format!("port \"{}\" already has id {id}; give each its own", port.name))),
            None => Ok(id),
        }
    }

    fn listeners(&mut self, listen: &Node) -> Result<Vec<Listener>> {
        let mut listeners = Vec::new();
        for url in listen.items()? {
            let mut earlier = self.ports.iter().flat_map(|port| &port.listeners).chain(&listeners);
            if earlier.clone().count() == MAX_LISTENERS {
                return Err(url.error(format!("too many listeners; keep at most {MAX_LISTENERS}")));
            }
            let listener = url.parse(|text| self.urls.read(text))?;
            if let Some(other) = earlier.find(|other| listener.overlaps(other)) {
                return Err(url.error(format!("{listener} overlaps {other}; remove one, or change its port number")));
            }
            listeners.push(listener);
        }
        if listeners.is_empty() {
            return Err(listen.error(format!("the list is empty; add a URL such as \"{DEFAULT_URL}\"")));
        }
        Ok(listeners)
    }

    /// Every data core that runs on one of the listed CPUs. `--cores` may take some of them away, but not all.
    fn core_indices(&self, node: &Node) -> Result<Vec<usize>> {
        let listed = cpus::read(node)?;
        let data_cores = cpus::format(self.data_cores);
        if !self.cores_overridden
            && let Some(cpu) = listed.iter().find(|cpu| !self.data_cores.contains(cpu))
        {
            return Err(node.error(format!(
                "CPU {cpu} is not a data core; choose from {data_cores}, or add it to cores under [runtime]"
            )));
        }
        let indices: Vec<usize> =
            (0..self.data_cores.len()).filter(|&index| listed.contains(&self.data_cores[index])).collect();
        if indices.is_empty() {
            return Err(node.error(format!(
                "--cores {data_cores} leaves this port no data core; add one of {} to --cores, or remove this key",
                cpus::format(&listed)
            )));
        }
        Ok(indices)
    }
}
