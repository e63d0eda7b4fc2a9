//! The `[pools]` tables, and the names of what lies in a pool.

use std::path::{Path, PathBuf};

use super::error::quoted;
use super::names::{MAX_LABEL_BYTES, is_label, named_tables};
use super::node::Node;
use super::{CephPool, Pool, Result, ceph, labels, volumes};

const MAX_POOLS: usize = 64;
const DEFAULT_WARN_PERCENT: u8 = 80;
/// In the folder of a volume or snapshot.
pub const DISK_FILE: &str = "disk.raw";

/// Gives those that are folders, and those in Ceph.
pub(super) fn read(section: Option<&Node>, base_dir: &Path) -> Result<(Vec<Pool>, Vec<CephPool>)> {
    let mut pools: Vec<Pool> = Vec::new();
    let mut ceph_pools = Vec::new();
    for table in named_tables(section, "pool", MAX_POOLS)? {
        let fields = table.fields(&[&["dir", "warn_percent", "copy_rate"][..], &ceph::KEYS].concat())?;
        let name = table.key().to_owned();
        let warn_percent = fields.read("warn_percent", |node| node.integer(1..=100))?.unwrap_or(DEFAULT_WARN_PERCENT);
        let copy_bytes_per_second = fields.read("copy_rate", |node| node.parse(labels::parse_bandwidth))?;
        let Some(dir_node) = fields.get("dir") else {
            let missing =
                || table.error("a pool needs a folder or a pool of Ceph; add dir = \"/srv/NAME\", or rbd = \"POOL\"");
            let access = ceph::access(fields.get("rbd").ok_or_else(missing)?, fields, base_dir, &ceph_pools)?;
            ceph_pools.push(CephPool { name, access, warn_percent, copy_bytes_per_second });
            continue;
        };
        if let Some(key) = ceph::KEYS.into_iter().find_map(|key| fields.get(key)) {
            return Err(
                key.error("this applies only to a pool in Ceph, and dir makes this one a folder; remove one of them")
            );
        }
        let dir = volumes::path(dir_node, base_dir)?;
        if let Some(other) = pools.iter().find(|other| other.dir.starts_with(&dir) || dir.starts_with(&other.dir)) {
            return Err(dir_node.error(format!(
                "pool \"{}\" has this folder, or one lies in the other; give each its own",
                other.name
            )));
        }
        pools.push(Pool { name, dir, warn_percent, copy_bytes_per_second });
    }
    Ok((pools, ceph_pools))
}

/// Where a volume or snapshot with a valid name lies in a pool.
pub fn folder_in_pool(dir: &Path, name: &str) -> PathBuf {
    dir.join(name.to_ascii_lowercase())
}

/// The pool that has this as the file of a volume or snapshot.
pub(super) fn owner_of_file<'a>(pools: &'a [Pool], path: &Path) -> Option<&'a Pool> {
    let dir = path.parent()?.parent().filter(|_| path.ends_with(DISK_FILE))?;
    pools.iter().find(|pool| pool.dir == dir)
}

/// Such a name is a folder's, so it can be neither `..` nor one of the pool's own hidden ones.
fn is_name_in_pool(name: &str) -> bool {
    is_label(name, b"-._") && !name.starts_with('.')
}

fn name_rule() -> String {
    format!("1 to {MAX_LABEL_BYTES} ASCII letters, digits, '-', '.' and '_', and no '.' first")
}

pub fn check_name_in_pool(name: &str) -> std::result::Result<(), String> {
    if is_name_in_pool(name) {
        return Ok(());
    }
    Err(format!("{} cannot name a volume in a pool; use {}", quoted(name), name_rule()))
}

/// The volume of a snapshot, from a name such as `db@monday`.
pub fn volume_of_snapshot(name: &str) -> std::result::Result<&str, String> {
    match name.split_once('@') {
        Some((volume, label)) if is_name_in_pool(volume) && is_name_in_pool(label) => Ok(volume),
        _ => Err(format!("{} cannot name a snapshot; write VOLUME@NAME, each with {}", quoted(name), name_rule())),
    }
}
