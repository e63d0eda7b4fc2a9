//! A pool in Ceph, and the volumes in one.

use std::path::{Path, PathBuf};

use super::error::quoted;
use super::node::{Fields, Node};
use super::{Backing, Result, volumes};

pub(super) const KEYS: [&str; 4] = ["rbd", "conf", "user", "keyring"];
const MAX_NAME_BYTES: usize = 255;

/// A pool of RBD images.
#[derive(Clone, Debug, PartialEq)]
pub struct CephPool {
    pub name: String,
    pub access: CephAccess,
    /// An event warns when so much of it is used.
    pub warn_percent: u8,
    /// For a move into it that names no rate of its own.
    pub copy_bytes_per_second: Option<u64>,
}

/// Where a pool is, and as whom it is reached. `None` is what Ceph's own tools take.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CephAccess {
    pub pool: String,
    /// The default one is empty.
    pub namespace: String,
    pub conf: Option<PathBuf>,
    /// Without `client.`.
    pub user: Option<String>,
    pub keyring: Option<PathBuf>,
}

impl CephAccess {
    /// As `rbd` takes it.
    pub fn spec(&self) -> String {
        if self.namespace.is_empty() { self.pool.clone() } else { format!("{}/{}", self.pool, self.namespace) }
    }

    /// What stands for its folder where the state notes a volume's pool. No folder has a relative path.
    pub fn as_dir(&self) -> PathBuf {
        format!("rbd:{}", self.spec()).into()
    }
}

fn is_ceph_name(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains(|it: char| it.is_control() || "/@".contains(it))
}

fn pool_and_namespace(node: &Node) -> Result<(String, String)> {
    node.parse(|text| match Vec::from_iter(text.strip_suffix('/').unwrap_or(text).split('/'))[..] {
        [pool] if is_ceph_name(pool) => Ok((pool.into(), String::new())),
        [pool, namespace] if is_ceph_name(pool) && is_ceph_name(namespace) => Ok((pool.into(), namespace.into())),
        _ => Err("is not a pool of Ceph; write POOL or POOL/NAMESPACE"),
    })
}

fn user(node: &Node) -> Result<String> {
    node.parse(|text| {
        let id = text.strip_prefix("client.").unwrap_or(text);
        if is_ceph_name(id) { Ok(id.to_owned()) } else { Err("is not a user of Ceph; write its id, such as admin") }
    })
}

pub(super) fn access(rbd: &Node, fields: Fields, base_dir: &Path, earlier: &[CephPool]) -> Result<CephAccess> {
    let (pool, namespace) = pool_and_namespace(rbd)?;
    let access = CephAccess {
        pool,
        namespace,
        conf: fields.read("conf", |node| volumes::path(node, base_dir))?,
        user: fields.read("user", user)?,
        keyring: fields.read("keyring", |node| volumes::path(node, base_dir))?,
    };
    match earlier.iter().find(|other| other.access.spec() == access.spec() && other.access.conf == access.conf) {
        Some(other) => Err(rbd.error(format!("pool \"{}\" is the same pool of Ceph; keep only one", other.name))),
        None => Ok(access),
    }
}

pub(super) fn backing(table: &Node, fields: Fields, pool: &CephPool, bytes: Option<u64>) -> Result<Backing> {
    if let Some(reserve) = fields.get("reserve") {
        return Err(reserve.error("Ceph reserves no space for an image; remove it"));
    }
    let named = fields.read("image", |node| {
        let name = node.text()?;
        if is_ceph_name(name) {
            return Ok(name.to_owned());
        }
        Err(node.error(format!("{} is not an image's name; leave out its pool and any snapshot", quoted(name))))
    })?;
    Ok(Backing::Rbd(RbdImage {
        pool: pool.name.clone(),
        is_named: named.is_some(),
        image: named.unwrap_or_else(|| table.key().to_ascii_lowercase()),
        snapshot: None,
        bytes,
    }))
}

/// A volume or snapshot in Ceph.
#[derive(Clone, Debug, PartialEq)]
pub struct RbdImage {
    /// The name of one of [`crate::Config::ceph_pools`].
    pub pool: String,
    pub image: String,
    /// By `image`, so it is one that exists, and is never created.
    pub is_named: bool,
    pub snapshot: Option<String>,
    /// Creates or grows it.
    pub bytes: Option<u64>,
}

impl RbdImage {
    pub fn at(&self, snapshot: &str) -> Self {
        Self { snapshot: Some(snapshot.into()), bytes: None, ..self.clone() }
    }
}
