//! What changes while hosts are served, as it is in the pause. No command is open then, and no request is in a disk.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::is_default;
use crate::{Bytes, CopyProgress, Descriptor, IscsiConnection, NvmeConnection};

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Checkpoint {
    pub paused_at_ns: u64,
    /// Those that have succeeded before this one.
    pub upgrades: u64,
    /// Oldest first.
    pub connections: Vec<Connection>,
    /// They are closed, and their hosts connect again.
    pub rdma_connections: usize,
    pub last_connection_id: u64,
    pub last_controller_id: u16,
    pub discovery_generation: u64,
    /// One for each of the offer's.
    pub volumes: Vec<VolumeState>,
    /// The disks that hosts know, in the format of `numbers.json`.
    pub numbers: String,
    pub cores: Vec<CoreCounters>,
    /// How many of SRP's data descriptors have been of each kind.
    pub srp_descriptors: SrpDescriptors,
    /// By cause.
    pub closed_connections: BTreeMap<String, u64>,
    /// Oldest first.
    pub events: Vec<Event>,
    /// For each draft of the offer's running jobs, in their order.
    pub copies: Vec<CopyProgress>,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Connection {
    pub id: u64,
    pub socket: Descriptor,
    /// Its listener's URL, with the port number that was bound.
    pub listener: String,
    pub peer: SocketAddr,
    pub local: SocketAddr,
    /// Who owns the peer's socket, if that is on this machine.
    pub user: Option<u32>,
    /// Taken from the socket, and not acted on. It starts with a PDU, and may end inside one.
    pub unread: Bytes,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tls: Option<super::Tls>,
    pub initiator: Option<Initiator>,
    pub known_as: Option<KnownAs>,
    pub traffic: Traffic,
    pub protocol: Protocol,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Protocol {
    Iscsi(Box<IscsiConnection>),
    Nvme(Box<NvmeConnection>),
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Initiator {
    pub name: String,
    /// `None` for discovery.
    pub target: Option<String>,
    /// The owners of the secrets that it has shown.
    pub proven: Vec<String>,
}

/// A session's entry in [`Checkpoint::numbers`].
#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct KnownAs {
    pub path: String,
    /// The entry is taken from other paths of its host.
    pub is_guessed: bool,
    /// The held numbers that the log has named.
    pub logged: Vec<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Traffic {
    pub reads: u64,
    pub writes: u64,
    pub read_bytes: u64,
    pub written_bytes: u64,
    pub latency_ns: u64,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct VolumeState {
    /// In the format of a reservation file.
    #[serde(skip_serializing_if = "is_default")]
    pub reservations: Option<String>,
    /// Their file could not be read.
    #[serde(skip_serializing_if = "is_default")]
    pub reservations_lost: bool,
    /// Their last save has failed.
    #[serde(skip_serializing_if = "is_default")]
    pub reservations_in_doubt: bool,
    /// The connection that holds it by SCSI's RESERVE.
    #[serde(skip_serializing_if = "is_default")]
    pub reserved_by: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub write_protected: bool,
    /// Its file has been deleted or replaced.
    #[serde(skip_serializing_if = "is_default")]
    pub is_stale: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub offline_reason: Option<String>,
    /// While it is offline and hosts wait for it.
    #[serde(skip_serializing_if = "is_default")]
    pub awaited_since_at_ns: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub failed_flushes: u32,
    /// No write has ended since its last flush began.
    #[serde(skip_serializing_if = "is_default")]
    pub is_flushed: bool,
    /// A write has reached its last byte since its length was last checked.
    #[serde(skip_serializing_if = "is_default")]
    pub wrote_end: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub written_at_ns: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub counters: Counters,
    #[serde(skip_serializing_if = "is_default")]
    pub read_latency: Histogram,
    #[serde(skip_serializing_if = "is_default")]
    pub write_latency: Histogram,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Counters {
    pub traffic: Traffic,
    pub flushes: u64,
    pub disk_errors: u64,
    pub fenced_writes: u64,
}

#[derive(Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Histogram {
    /// The first ends at 4 µs, and each further one at twice as much. Empty ones at the end are left out.
    pub buckets: Vec<u64>,
    pub sum_ns: u64,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct CoreCounters {
    pub counters: Counters,
    pub buffer_waits: u64,
    pub turns: u64,
    pub busy_ns: u64,
    pub sleeps: u64,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Event {
    pub at_ns: u64,
    pub kind: String,
    pub text: String,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct SrpDescriptors {
    pub direct: u64,
    pub indirect: u64,
    pub partial_list: u64,
    pub immediate: u64,
}
