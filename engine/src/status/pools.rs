//! Pools and their snapshots, as the lists show them.

use schemars::JsonSchema;
use serde::Serialize;
use uuid::Uuid;

/// All its figures are zero while it is offline.
#[derive(Clone, Debug, Default, Serialize, JsonSchema)]
pub struct StoragePool {
    pub name: String,
    /// For a pool in Ceph, `rbd:` and then `rbd`.
    pub dir: String,
    /// `POOL` or `POOL/NAMESPACE`, for one in Ceph.
    pub rbd: Option<String>,
    /// `online` or `offline`.
    pub state: &'static str,
    pub reason: Option<String>,
    /// Whether snapshots and clones share blocks there. Otherwise each is a whole copy.
    pub shares_blocks: Option<bool>,
    /// Of its file system.
    pub total_bytes: u64,
    pub free_bytes: u64,
    /// What its volumes and snapshots take up, at most.
    pub allocated_bytes: u64,
    /// The sizes of its volumes together.
    pub promised_bytes: u64,
    pub volumes: usize,
    pub snapshots: usize,
    /// Those of its volumes that the config does not have.
    pub unserved: Vec<String>,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Snapshot {
    /// `VOLUME@NAME`.
    pub name: String,
    pub volume: String,
    pub pool: String,
    /// Its raw file, or in Ceph `rbd:POOL/IMAGE@NAME`.
    pub path: String,
    pub bytes: u64,
    /// Blocks that it shares count too.
    pub allocated_bytes: u64,
    pub block_size: u32,
    pub uuid: Uuid,
    /// The instant that it holds, in RFC 3339.
    pub created: String,
    /// Whether it was made by sharing its volume's blocks, and not by copying them.
    pub shares_blocks: bool,
    /// What is wrong with its file.
    pub reason: Option<&'static str>,
}
