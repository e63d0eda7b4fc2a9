//! The configuration document, from text or flags to a checked [`Config`].
//!
//! TOML and `serve`'s flags both become a tree of `Node`s, each of which remembers the line or flag that it came
//! from. One reader checks that tree, a section to a file.

mod access;
mod ceph;
mod cpus;
mod default_cores;
pub mod edit;
mod encoding;
mod error;
pub mod files;
mod flags;
mod group;
pub mod import;
mod labels;
mod listen;
mod machine;
mod model;
mod names;
mod node;
mod plan;
mod pools;
mod ports;
mod report;
mod rules;
mod runtime;
mod secrets;
mod subsystems;
mod targets;
#[cfg(test)]
mod tests;
pub mod text;
mod toml;
mod units;
mod volumes;
mod weight;
mod wire_names;

use std::path::Path;

use access::Hosts;
pub use ceph::{CephAccess, CephPool, RbdImage};
pub use cpus::{allowed_cpus, format as format_cpus};
pub use default_cores::control_cores as default_control_cores;
pub(crate) use encoding::normalise;
pub use encoding::{decode_text, read_secret};
pub use error::ConfigError;
pub use flags::Flags;
pub use group::{Gateway, Group, MAX_GATEWAYS};
pub use labels::parse_bandwidth;
pub use listen::split_authority;
pub use machine::{Cpu, Machine, ProcessLimits};
pub use model::*;
use node::Node;
pub use plan::{Facts, Plan, Source, Step, plan};
pub use pools::{DISK_FILE, check_name_in_pool, folder_in_pool, volume_of_snapshot};
pub use ports::MAX_QUEUE_DEPTH;
pub use report::check_report;
pub use rules::{Allow, Peer, Rule};
pub use secrets::{Secrets, holds_secret};
pub use targets::{MAX_LUN_NUMBER, MAX_TARGETS};
pub use units::{format_size, format_size_roughly, parse_duration, parse_size};
pub use weight::weigh;
pub use wire_names::default_subsystem_labels;

const FORMAT_VERSION: u64 = 1;
const DEFAULT_NODE: &str = "tiderace";

type Result<T> = std::result::Result<T, ConfigError>;

/// What the program adds to a document: flags that win over it, as they were typed, its back ends and its machine.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Overrides {
    pub cores: Option<String>,
    pub poll: Option<String>,
    /// Which of a group's gateways this is. Without it, a group's config can be checked, and not served.
    pub gateway: Option<String>,
    /// Each is a key that gives a volume its back end and its size. `ram` and `null` always are.
    pub drivers: Vec<&'static str>,
    /// What the default cores are chosen for.
    pub machine: Machine,
}

/// Reads a config file, and gives its text too. Its relative paths start from its own folder.
///
/// `serve` starts on whatever an earlier release has taken, so this has no limit but that on the file's size.
pub fn load(path: &Path, overrides: &Overrides) -> Result<(Config, String)> {
    parse_file(path, read_text(path)?, overrides)
}

/// Like [`load`], within the limits of a config that is applied.
pub fn load_to_check(path: &Path, overrides: &Overrides) -> Result<Config> {
    let text = read_text(path)?;
    weigh(&text).map_err(|error| error.in_file(path))?;
    Ok(parse_file(path, text, overrides)?.0)
}

fn parse_file(path: &Path, text: String, overrides: &Overrides) -> Result<(Config, String)> {
    let config = parse(&text, path.parent().unwrap_or(path), overrides, &allowed_cpus()?);
    Ok((config.map_err(|error| error.in_file(path))?, text))
}

pub fn read_text(path: &Path) -> Result<String> {
    encoding::read(path).map_err(|error| error.in_file(path))
}

/// Reads a TOML document. `cpus` are those that the process may use.
///
/// This touches no volume, but waits a few seconds at most for host names to resolve.
pub fn parse(text: &str, base_dir: &Path, overrides: &Overrides, cpus: &[usize]) -> Result<Config> {
    read(&toml::parse(text)?, base_dir, overrides, cpus)
}

/// Reads the document that `serve`'s flags stand for. Relative paths start from the working directory.
pub fn from_flags(flags: &Flags, overrides: &Overrides, cpus: &[usize]) -> Result<Config> {
    read(&flags.document(), Path::new(""), overrides, cpus)
}

fn read(document: &Node, base_dir: &Path, overrides: &Overrides, cpus: &[usize]) -> Result<Config> {
    check_version(document)?;
    let root = document.fields(&[
        "version",
        "node",
        "listen",
        "runtime",
        "ports",
        "hosts",
        "discovery",
        "pools",
        "volumes",
        "targets",
        "group",
        "gateways",
    ])?;
    let node = root.read("node", names::node)?;
    let runtime = runtime::read(root.get("runtime"), overrides, cpus)?;

    let mut warnings = Vec::new();
    let ports = ports::read(&root, &runtime.cores, overrides, &mut warnings)?;
    let (pools, ceph_pools) = pools::read(root.get("pools"), base_dir)?;
    let mut volumes = volumes::read(root.get("volumes"), &ports, &pools, &ceph_pools, base_dir, &overrides.drivers)?;
    volumes::add_snapshots(&mut volumes, targets::lun_volumes(root.get("targets")), &ports)?;
    let mut secrets = secrets::Reader::new(base_dir);
    let mut hosts = Hosts::read(root.get("hosts"), &mut secrets)?;
    let discovery = root.read("discovery", |table| secrets.read_discovery(table))?.flatten();
    let targets = targets::Reader::new(node.as_deref(), &ports, &volumes, &mut hosts).read(root.get("targets"))?;

    let mut config = Config {
        node: node.unwrap_or_else(|| DEFAULT_NODE.to_owned()),
        runtime,
        ports,
        hosts: hosts.all,
        discovery,
        pools,
        ceph_pools,
        group: None,
        uuid_owners: volumes.iter().enumerate().filter_map(|(index, it)| Some((it.uuid?, index))).collect(),
        volumes,
        targets,
        holds_secret: secrets::is_in(document),
        secret_files: secrets::files_in(document, base_dir),
        from_flags: document.is_flag(),
        warnings,
    };
    config.group = group::read(root, &config, overrides)?;
    if root.get("node").is_none() {
        config.warnings.extend(report::default_node_warning(&config));
    }
    config.warnings.extend(report::unused_warnings(&config));
    config.warnings.extend(wire_names::unusual_name_warnings(&config));
    config.warnings.extend(subsystems::warnings(&config));
    Ok(config)
}

/// Comes before the check for unknown keys, which a later format would fail with a misleading message.
fn check_version(document: &Node) -> Result<()> {
    match document.entries()?.iter().find(|entry| entry.key() == "version") {
        Some(version) if version.integer(0..=u64::MAX).ok() != Some(FORMAT_VERSION) => Err(version.error(format!(
            "this tiderace reads only format {FORMAT_VERSION}; write version = {FORMAT_VERSION}, or upgrade tiderace"
        ))),
        _ => Ok(()),
    }
}
