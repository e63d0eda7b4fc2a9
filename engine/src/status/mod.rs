//! The result of the `status` method. Its field names are promised to users.

mod pools;
mod reservation;

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize, Serializer};
use tiderace_bdev::{Histogram, Kind, PathState, Traffic, VolumeCounters};
use tiderace_config::Config;
use tiderace_rdma::DeviceStatus;
use tiderace_reactor::{LatencySummary, LoopStats, PoolStats};
use tiderace_srp::DescriptorCounts;
use uuid::Uuid;

pub use self::pools::{Snapshot, StoragePool};
pub use self::reservation::{Registration, Reservation};

/// How many items each list of a status may have. Those that need attention are the last to be left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AtMost {
    pub listeners: usize,
    pub volumes: usize,
    pub targets: usize,
    /// Of each target.
    pub luns: usize,
    pub connections: usize,
}

impl AtMost {
    pub const ALL: Self = Self::of_each(usize::MAX);
    pub const NONE: Self = Self::of_each(0);
    pub const SUMMARY: Self = Self { luns: 8, ..Self::of_each(20) };

    const fn of_each(most: usize) -> Self {
        Self { listeners: most, volumes: most, targets: most, luns: most, connections: most }
    }
}

impl Default for AtMost {
    fn default() -> Self {
        Self::ALL
    }
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Status {
    pub version: &'static str,
    pub pid: u32,
    /// Since the last start. Counters and `uptime_seconds` go on through them.
    pub upgrades: u64,
    pub last_upgrade: Option<LastUpgrade>,
    /// While one is under way, and changes wait for it.
    pub upgrade_waits_for: Option<&'static str>,
    pub node: String,
    pub uptime_seconds: u64,
    pub totals: Totals,
    pub listeners: Vec<Listener>,
    pub devices: Vec<DeviceStatus>,
    pub pools: Vec<StoragePool>,
    /// Those of this target's group.
    pub gateways: Vec<Gateway>,
    pub volumes: Vec<Volume>,
    pub targets: Vec<Target>,
    pub connections: Vec<Connection>,
    pub cores: Vec<Core>,
    pub srp_descriptors: DescriptorCounts,
    pub quarantined_buffers: usize,
    /// By cause.
    pub closed_connections: BTreeMap<&'static str, u64>,
    pub events: Vec<Event>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct LastUpgrade {
    pub from_version: String,
    pub seconds_ago: f64,
    /// From when the old process took no new command until this one took over.
    pub pause_ms: f64,
    /// Over TCP, which have gone on.
    pub connections: usize,
    /// Whose hosts have had to connect again.
    pub rdma_connections: usize,
}

impl fmt::Display for LastUpgrade {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { from_version, pause_ms, connections, rdma_connections, .. } = self;
        let plural = if *connections == 1 { "" } else { "s" };
        write!(
            f,
            "from version {from_version} in a pause of {pause_ms:.0} ms, keeping {connections} TCP connection{plural}"
        )?;
        if *rdma_connections > 0 {
            write!(f, " and closing {rdma_connections} over RDMA")?;
        }
        Ok(())
    }
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Gateway {
    pub name: String,
    /// It is the one that answers.
    pub this: bool,
    /// `up`, `new` until its `failback_delay` has passed, `silent`, `down`, or `unknown` to a gateway that is cut off.
    pub state: &'static str,
    pub drain: bool,
    pub ports: Vec<String>,
    /// How many it is to serve, and how many it has open.
    pub volumes: usize,
    pub open_volumes: usize,
    /// Of the config that it has in force.
    pub generation: Option<u64>,
    /// Why it should serve no volume.
    pub reason: Option<String>,
}

/// Of everything, whether or not the lists have it.
#[derive(Clone, Debug, Default, Serialize, JsonSchema)]
pub struct Totals {
    pub listeners: usize,
    pub volumes: usize,
    pub targets: usize,
    pub connections: usize,
    pub volume_states: BTreeMap<&'static str, usize>,
    pub connection_states: BTreeMap<&'static str, usize>,
    /// Volumes with commands that wait for a limit.
    pub limited_volumes: usize,
    pub drained_volumes: usize,
    /// Those of drained ports.
    pub drained_listeners: usize,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Listener {
    pub url: String,
    pub port: String,
    pub port_id: u16,
    pub state: &'static str,
    pub reason: Option<String>,
    /// Of its port.
    pub drain: bool,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Volume {
    pub name: String,
    pub kind: Kind,
    pub pool: Option<String>,
    /// The gateway that serves it, in a group.
    pub owner: Option<String>,
    pub path: Option<String>,
    pub bytes: u64,
    /// What its file takes up, with the blocks that it shares.
    pub allocated_bytes: Option<u64>,
    pub block_size: u32,
    pub read_only: bool,
    pub uuid: Uuid,
    pub state: &'static str,
    pub reason: Option<String>,
    pub drain: bool,
    pub waits_for: Option<&'static str>,
    pub max_iops: Option<u64>,
    pub max_bytes_per_second: Option<u64>,
    /// The limit that its commands wait for at this moment.
    pub limited_by: Option<String>,
    pub direct: bool,
    pub polled: bool,
    /// By port.
    #[schemars(with = "BTreeMap<String, PathState>")]
    pub paths: Paths,
    /// By a host.
    pub write_protected: bool,
    /// Whether hosts must flush.
    pub write_cache: bool,
    pub reservation: Reservation,
    #[serde(flatten)]
    pub counters: VolumeCounters,
    /// Estimated from the buckets.
    pub read_latency_us: LatencySummary,
    pub write_latency_us: LatencySummary,
    #[serde(serialize_with = "used_buckets")]
    #[schemars(with = "Vec<u64>")]
    pub read_latency_buckets: Histogram,
    #[serde(serialize_with = "used_buckets")]
    #[schemars(with = "Vec<u64>")]
    pub write_latency_buckets: Histogram,
}

/// The counts, without the zeroes at their end.
fn used_buckets<S: Serializer>(histogram: &Histogram, serializer: S) -> Result<S::Ok, S::Error> {
    let used = histogram.buckets.iter().rposition(|&count| count > 0).map_or(0, |last| last + 1);
    serializer.collect_seq(&histogram.buckets[..used])
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Target {
    pub name: String,
    pub iqn: String,
    pub nqn: String,
    /// One line for each of its SRP listeners.
    pub add_target: Vec<String>,
    pub drain: bool,
    pub max_iops: Option<u64>,
    pub max_bytes_per_second: Option<u64>,
    pub lun_count: usize,
    #[schemars(with = "Vec<Lun>")]
    pub luns: Luns,
}

/// A volume's state on each of the config's ports.
#[derive(Clone)]
pub struct Paths {
    pub config: Arc<Config>,
    /// Empty if all are optimized.
    pub states: Vec<PathState>,
}

impl Serialize for Paths {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let states = self.states.iter().copied().chain(std::iter::repeat(PathState::Optimized));
        serializer.collect_map(self.config.ports.iter().map(|port| &port.name).zip(states))
    }
}

impl std::fmt::Debug for Paths {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.states.fmt(f)
    }
}

/// The first LUNs of a target. They are read from the config as they are sent.
#[derive(Clone)]
pub struct Luns {
    pub config: Arc<Config>,
    pub target: usize,
    pub at_most: usize,
}

#[derive(Debug, Serialize, JsonSchema)]
struct Lun<'a> {
    lun: u16,
    nsid: u32,
    volume: &'a str,
    read_only: bool,
}

impl Luns {
    fn iter(&self) -> impl Iterator<Item = Lun<'_>> {
        self.config.targets[self.target].luns.iter().take(self.at_most).map(|lun| Lun {
            lun: lun.number,
            nsid: lun.nsid,
            volume: &self.config.volumes[lun.volume].name,
            read_only: lun.read_only,
        })
    }
}

impl Serialize for Luns {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter())
    }
}

impl std::fmt::Debug for Luns {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Connection {
    pub id: u64,
    pub listener: String,
    pub peer: SocketAddr,
    pub device: Option<String>,
    pub core: usize,
    pub state: &'static str,
    pub initiator: Option<String>,
    pub target: Option<String>,
    pub waits_for: Option<&'static str>,
    /// The LUNs or NSIDs that its host knows as other disks, and has yet to rediscover.
    pub held: Vec<u32>,
    pub cause: Option<String>,
    pub closing_seconds: Option<f64>,
    #[serde(flatten)]
    pub traffic: Traffic,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct ConnectionDetail {
    #[serde(flatten)]
    pub connection: Connection,
    pub negotiated: BTreeMap<&'static str, String>,
    /// Newest first.
    pub slow_commands: Vec<SlowCommand>,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct SlowCommand {
    pub seconds_ago: f64,
    pub command: &'static str,
    pub volume: String,
    pub offset: Option<u64>,
    pub bytes: Option<u64>,
    pub aborted: bool,
    pub buffer_us: u32,
    pub fence_or_limit_us: u32,
    pub disk_us: u32,
    pub fabric_us: u32,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Core {
    pub index: usize,
    pub cpu: usize,
    /// If not, the figures are from its last answer.
    pub responding: bool,
    #[serde(flatten)]
    pub counters: VolumeCounters,
    #[serde(flatten)]
    pub turns: LoopStats,
    pub read_latency_us: LatencySummary,
    pub write_latency_us: LatencySummary,
    pub pool: Option<Pool>,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
#[schemars(rename = "BufferPool")]
pub struct Pool {
    #[serde(flatten)]
    pub stats: PoolStats,
    pub waits: u64,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Event {
    pub seconds_ago: f64,
    pub kind: &'static str,
    pub text: String,
}
