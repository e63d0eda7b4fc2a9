//! What there is to say about a valid configuration: its warnings, and the summary that `check` prints.

use std::collections::HashMap;
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use super::Gateway;
use super::error::Place;
use super::wire_names::default_iqn;
use super::{
    Allow, Backing, Config, ConfigError, Poll, Pool, Result, Rule, Scheme, Target, Volume, cpus, format_size, volumes,
};
use crate::files::{DiskKey, disk_key};
use crate::text::printable;

pub(super) fn default_node_warning(config: &Config) -> Option<String> {
    let is_exposed = |target: &&Target| {
        target.ports.iter().flat_map(|&port| &config.ports[port].listeners).any(|listener| !listener.is_loopback())
    };
    let has_default_name = |target: &&Target| target.iqn == default_iqn(&config.node, &target.name);
    let target = config.targets.iter().filter(has_default_name).find(is_exposed)?;
    let fix = if config.from_flags { "add --node NAME" } else { "set node = \"NAME\"" };
    Some(format!("{} has the default node name, so hosts could confuse it with another machine's; {fix}", target.iqn))
}

pub(super) fn unused_warnings(config: &Config) -> Vec<String> {
    let mut warnings = Vec::new();
    if config.targets.is_empty() {
        warnings.push("there is no target, so nothing is served; add a [targets.NAME] table".to_owned());
    }
    let empty = config.targets.iter().filter(|target| target.luns.is_empty());
    let empty = empty.map(|it| format!("target \"{}\" has no LUN; add luns = {{ 0 = \"VOLUME\" }}", it.name));
    warnings.extend(listed(empty, "targets with no LUN"));
    let unreachable = config.targets.iter().filter(|target| target.ports.is_empty());
    let unreachable = unreachable
        .map(|it| format!("target \"{}\" is on no port; name one in its ports, or remove that key", it.name));
    warnings.extend(listed(unreachable, "targets on no port"));
    let mut is_used = vec![false; config.volumes.len()];
    for lun in config.targets.iter().flat_map(|target| &target.luns) {
        is_used[lun.volume] = true;
    }
    let unused = config.volumes.iter().zip(is_used).filter(|(_, is_used)| !is_used);
    let unused =
        unused.map(|(it, _)| format!("volume \"{}\" is in no LUN, so no host sees it; add it to a target", it.name));
    warnings.extend(listed(unused, "volumes in no LUN"));
    let has_key = config.hosts.iter().any(|host| host.rule.secrets.as_ref().is_some_and(|it| it.tls.is_some()));
    let mut listeners = config.ports.iter().flat_map(|port| &port.listeners);
    if let Some(listener) = listeners.find(|listener| listener.scheme == Scheme::NvmeTls && !has_key) {
        warnings.push(format!(
            "no host has a TLS key, so none gets in at {listener}; give a config's [hosts.NAME] table a tls_key_file"
        ));
    }
    warnings
}

/// The first warnings of one kind, and a count of the rest.
pub(super) fn listed(mut warnings: impl Iterator<Item = String>, kind: &str) -> impl Iterator<Item = String> {
    const MAX_OF_A_KIND: usize = 20;
    let first = Vec::from_iter(warnings.by_ref().take(MAX_OF_A_KIND));
    let more = warnings.count();
    first.into_iter().chain((more > 0).then(|| format!("there are {more} more {kind}")))
}

/// Sums up what would be served, in lines that each end in a line feed. [`Config::warnings`] are not among them.
///
/// This looks at the volumes' files, but opens and changes nothing.
pub fn check_report(config: &Config) -> Result<String> {
    let runtime = &config.runtime;
    let poll = match runtime.poll {
        Poll::Adaptive => "adaptive",
        Poll::Always => "always",
    };
    let mut lines = vec![format!(
        "node {}: data cores {}, control cores {}, poll {poll}, pool {} a core",
        config.node,
        cpus::format(&runtime.cores),
        cpus::format(&runtime.control_cores),
        format_size(u64::try_from(runtime.pool_bytes).unwrap_or(u64::MAX)),
    )];
    lines.extend(config.ports.iter().map(|port| format!("port {}: {}", port.name, joined(&port.listeners, ", "))));
    for Pool { name, dir, .. } in &config.pools {
        let state = if dir.is_dir() { "" } else { ", which does not exist; create or mount it" };
        lines.push(format!("pool {name}: {}{state}", dir.display()));
    }
    lines.extend(config.ceph_pools.iter().map(|pool| format!("pool {}: {} in Ceph", pool.name, pool.access.spec())));
    if let Some(group) = &config.group {
        let gateway = |it: &Gateway| {
            format!("{} on [{}]", it.name, joined(it.ports.iter().map(|&port| &config.ports[port].name), ", "))
        };
        lines.push(format!("group {}: {}", group.name, joined(group.gateways.iter().map(gateway), ", ")));
    }
    let mut file_owners = HashMap::new();
    for volume in &config.volumes {
        let Volume { name, block_size, .. } = volume;
        let backing = describe_backing(volume, &mut file_owners)
            .map_err(|problem| ConfigError::new(Place::Document, format!("volume \"{name}\": {problem}")))?;
        let blocks = match volume.driver() {
            None if !volume.sets_block_size => "its own block size".to_owned(),
            _ => format!("{block_size}-byte blocks"),
        };
        lines.push(format!("volume {name}: {backing}, {blocks}{}", read_only_note(volume.read_only)));
    }
    for target in &config.targets {
        let ports = joined(target.ports.iter().map(|&port| &config.ports[port].name), ", ");
        let has_nvme =
            target.ports.iter().flat_map(|&port| &config.ports[port].listeners).any(|it| it.scheme.is_nvme());
        let for_nvme = |text: String| if has_nvme { text } else { String::new() };
        let nqn = for_nvme(format!(" and {}", target.nqn));
        lines.push(format!("target {}{nqn} on [{ports}], for {}", target.iqn, describe_allow(&target.allow)));
        for lun in &target.luns {
            let mask = lun.allow.as_ref().map(|allow| format!(", for {}", describe_allow(allow))).unwrap_or_default();
            let volume = &config.volumes[lun.volume].name;
            let nsid = for_nvme(format!(" and NSID {}", lun.nsid));
            lines.push(format!("  LUN {}{nsid}: {volume}{}{mask}", lun.number, read_only_note(lun.read_only)));
        }
    }
    Ok(lines.iter().map(|line| format!("{}\n", printable(line))).collect())
}

fn describe_backing<'a>(
    volume: &'a Volume,
    file_owners: &mut HashMap<DiskKey, &'a str>,
) -> std::result::Result<String, String> {
    let (path, wanted_bytes) = match &volume.backing {
        Backing::Ram { bytes } => return Ok(format!("{} of RAM", format_size(*bytes))),
        Backing::Null { bytes } => return Ok(format!("{} that stores nothing", format_size(*bytes))),
        Backing::Other { driver, bytes } => return Ok(format!("{} of {driver}", format_size(*bytes))),
        Backing::Snapshot => return Ok("a snapshot".into()),
        Backing::Rbd(rbd) if rbd.snapshot.is_some() => return Ok("a snapshot".into()),
        Backing::Rbd(rbd) => return Ok(format!("image {} in pool {}", rbd.image, rbd.pool)),
        Backing::Pooled { pool, path, bytes, reserve } => return describe_pooled(pool, path, *bytes, *reserve),
        Backing::File { path, bytes } => (path, *bytes),
    };
    let shown = path.display();
    let metadata = match fs::metadata(path) {
        Ok(metadata) => metadata,
        Err(error) if error.kind() == io::ErrorKind::NotFound => return describe_missing(path, wanted_bytes),
        Err(error) => return Err(format!("cannot look at {shown}: {error}; check its path and permissions")),
    };
    let description = if metadata.file_type().is_block_device() {
        format!("block device {shown}")
    } else {
        describe_file(path, &metadata, wanted_bytes, volume.block_size)?
    };
    match file_owners.insert(disk_key(&metadata), &volume.name) {
        Some(other) => Err(volumes::same_file(other)),
        None => Ok(description),
    }
}

fn describe_pooled(
    pool: &str,
    path: &Path,
    wanted_bytes: Option<u64>,
    reserve: bool,
) -> std::result::Result<String, String> {
    let kind = if reserve { "reserved" } else { "thin" };
    let size = match (fs::metadata(path), wanted_bytes) {
        (Ok(metadata), _) => format_size(metadata.len().max(wanted_bytes.unwrap_or(0))),
        (Err(_), Some(bytes)) => format!("missing (created with {} unless it was served before)", format_size(bytes)),
        (Err(_), None) => return Err(format!("it is not in pool {pool}; mount that, or set size to create it")),
    };
    Ok(format!("{kind} in pool {pool}, {size}"))
}

fn describe_missing(path: &Path, wanted_bytes: Option<u64>) -> std::result::Result<String, String> {
    let shown = path.display();
    let bytes = wanted_bytes.ok_or(format!("{shown} does not exist; correct the path, or set size to create it"))?;
    if !path.parent().is_some_and(Path::is_dir) {
        return Err(format!("the folder of {shown} does not exist; create or mount it"));
    }
    Ok(format!("file {shown}, missing (created with {} unless it was served before)", format_size(bytes)))
}

fn describe_file(
    path: &Path,
    metadata: &Metadata,
    wanted_bytes: Option<u64>,
    block_size: u32,
) -> std::result::Result<String, String> {
    let shown = path.display();
    if !metadata.is_file() {
        return Err(format!("{shown} is neither a file nor a block device; correct the path"));
    }
    let size = format_size(metadata.len());
    match wanted_bytes {
        Some(bytes) if bytes > metadata.len() => Ok(format!("file {shown}, {size} growing to {}", format_size(bytes))),
        _ if metadata.len() < block_size.into() => Err(format!("{shown} is under one block long; set size to grow it")),
        _ => Ok(format!("file {shown}, {size}")),
    }
}

fn describe_names(names: &[String]) -> String {
    let admitted = joined(names.iter().filter(|name| !name.starts_with('!')), " or ");
    let excluded = Vec::from_iter(names.iter().filter_map(|name| name.strip_prefix('!')));
    if excluded.is_empty() { admitted } else { format!("{admitted} but not {}", joined(excluded, " or ")) }
}

fn describe_allow(allow: &Allow) -> String {
    let who = |rule: &Rule| match (rule.names.as_deref(), rule.subnets.as_deref()) {
        _ if rule.only_local => "the kernel, root and the serving user of this machine".to_owned(),
        (None, None) => "any host".to_owned(),
        (Some(names), None) => describe_names(names),
        (None, Some(subnets)) => joined(subnets, " or "),
        (Some(names), Some(subnets)) => format!("({}) from ({})", describe_names(names), joined(subnets, " or ")),
    };
    let describe = |rule: &Rule| match &rule.secrets {
        Some(secrets) => format!("{} with the secret of {}", who(rule), secrets.owner),
        None => who(rule),
    };
    joined(allow.0.iter().map(describe), ", ")
}

fn read_only_note(read_only: bool) -> &'static str {
    if read_only { ", read-only" } else { "" }
}

fn joined(items: impl IntoIterator<Item = impl ToString>, separator: &str) -> String {
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() { "none".to_owned() } else { items.join(separator) }
}
