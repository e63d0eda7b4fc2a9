//! What cannot change until the upgrade has ended, and so is passed on while hosts are still served.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{Descriptor, Jobs};

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Offer {
    /// Of this message and all that follow.
    pub format: u32,
    /// Of the old program.
    pub version: String,
    /// What `CLOCK_MONOTONIC` read when the first process of this line started.
    pub clock_start_ns: u64,
    pub config: ConfigInForce,
    /// The state folder's lock file, with its lock. All that the folder should hold has been saved.
    pub state_lock: Descriptor,
    /// Those that are open.
    pub pools: Vec<Pool>,
    /// TCP's.
    pub listeners: Vec<Listener>,
    /// In the config's order.
    pub volumes: Vec<Volume>,
    pub jobs: Jobs,
    /// About how many descriptors the checkpoint will have.
    pub connections: usize,
    /// The kernel's index of each that is open, so that the new process can open them before their hosts come.
    pub rdma_devices: Vec<u32>,
    pub daemon: Daemon,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct ConfigInForce {
    pub text: String,
    pub generation: u64,
    /// Those that the first process was allowed. The new one inherits only the control CPUs.
    pub cpus: Vec<usize>,
}

/// What belongs to the program, and not to its engine.
#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Daemon {
    pub control_socket: Descriptor,
    pub metrics: Option<Metrics>,
    pub log_level: String,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Metrics {
    /// As the config had it.
    pub address: SocketAddr,
    pub socket: Descriptor,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Pool {
    pub name: String,
    /// `pool.json`, with its lock.
    pub lock: Descriptor,
    pub shares_blocks: bool,
    /// Of its volumes and snapshots.
    pub names: Vec<String>,
    /// Those that a crash has left pending.
    pub undecided: Vec<String>,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Listener {
    pub port: String,
    /// As the config has it.
    pub url: String,
    pub only_discovery: bool,
    pub socket: Descriptor,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Volume {
    pub name: String,
    pub uuid: Uuid,
    pub blocks: u64,
    pub block_size: u32,
    pub physical_block_size: u32,
    pub write_granularity: u32,
    pub read_only: bool,
    pub rotational: bool,
    pub can_discard: bool,
    pub discard_granularity: u32,
    pub discard_alignment: u32,
    pub discard_max_bytes: u64,
    pub backend: Backend,
    pub place: Place,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Backend {
    Null,
    Ram {
        segments: Vec<RamSegment>,
    },
    Disk(OpenDisk),
    Offline {
        is_device: bool,
    },
    /// The new process opens the image once it serves, and has Ceph blocklist the old one for that.
    Rbd,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct RamSegment {
    /// A memfd.
    pub memory: Descriptor,
    pub bytes: usize,
    pub pages: Pages,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Pages {
    Hugetlb,
    Transparent,
    Plain,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct OpenDisk {
    /// With its locks.
    pub file: Descriptor,
    pub is_device: bool,
    /// The device's number, or that of a file's file system.
    pub device: u64,
    pub direct: bool,
    pub caches_short_writes: bool,
    pub never_blocks: bool,
    pub pollable: bool,
    pub on_tmpfs: bool,
    pub zeroes_in_place: bool,
}

/// Where a volume's disk was when it was last open.
#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Place {
    /// Its file has never been there.
    pub is_new: bool,
    /// By name.
    pub pool: Option<String>,
    pub file_system: u64,
    pub block_device: Option<BlockDevice>,
    /// It is a device without a WWID.
    pub has_only_a_name: bool,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct BlockDevice {
    pub number: u64,
    pub diskseq: Option<String>,
}
