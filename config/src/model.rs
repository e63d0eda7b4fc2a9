//! A checked configuration: every default is filled in and every reference resolved.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tiderace_settings::PortId;
use tiderace_settings::SubsystemLabels;
use tiderace_settings::{Labels, PathState, Rates, TlsKey};
use uuid::Uuid;

use super::{Allow, CephPool, Group, Peer, RbdImage, Rule, Secrets};

/// How often a connection's deadlines are checked.
pub const TICK: Duration = Duration::from_millis(250);

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub node: String,
    pub runtime: Runtime,
    pub ports: Vec<Port>,
    pub hosts: Vec<Host>,
    pub discovery: Option<Secrets>,
    /// Those of `[pools]` that are folders.
    pub pools: Vec<Pool>,
    pub ceph_pools: Vec<CephPool>,
    pub group: Option<Group>,
    /// Those of `[volumes]`, and then the snapshots that LUNs name.
    pub volumes: Vec<Volume>,
    /// The index of the volume that sets each uuid.
    pub uuid_owners: HashMap<Uuid, usize>,
    pub targets: Vec<Target>,
    /// Whether its text has a secret in it, and not just the name of a file with one.
    pub holds_secret: bool,
    pub secret_files: Vec<PathBuf>,
    /// Whether this came from `serve`'s flags, which decides how errors word their fix.
    pub from_flags: bool,
    /// One line each, for `serve` and `check` to show.
    pub warnings: Vec<String>,
}

impl Config {
    pub fn volume_index(&self, name: &str) -> Option<usize> {
        self.volumes.iter().position(|volume| volume.name.eq_ignore_ascii_case(name))
    }

    pub fn volume(&self, name: &str) -> Option<&Volume> {
        Some(&self.volumes[self.volume_index(name)?])
    }

    /// The hosts whose TLS keys count for a peer of this name, each as the owner of its secrets.
    ///
    /// Where one lists the name, no other counts. Or any host with a key could take that name.
    pub fn tls_keys(&self, name: &str, peer: Peer) -> Vec<(&String, &TlsKey)> {
        let with_keys = self.hosts.iter().filter_map(|Host { rule, .. }| {
            let secrets = rule.secrets.as_deref()?;
            Some((rule, (&secrets.owner, secrets.tls.as_ref()?)))
        });
        let is_guarded = with_keys.clone().any(|(rule, _)| rule.lists(name));
        let counts = |rule: &Rule| rule.matches(name, peer) && (!is_guarded || rule.lists(name));
        with_keys.filter(|(rule, _)| counts(rule)).map(|(_, key)| key).collect()
    }

    pub fn pool(&self, name: &str) -> Option<&Pool> {
        self.pools.iter().find(|pool| pool.name.eq_ignore_ascii_case(name))
    }

    pub fn ceph_pool(&self, name: &str) -> Option<&CephPool> {
        self.ceph_pools.iter().find(|pool| pool.name.eq_ignore_ascii_case(name))
    }

    /// Its folder. `None` for a snapshot too, since the config does not say where that is.
    pub fn pool_of(&self, volume: &Volume) -> Option<&Pool> {
        self.pool(volume.pool()?)
    }

    /// That of its pool, or what stands for one in Ceph.
    pub fn dir_of(&self, volume: &Volume) -> Option<PathBuf> {
        let in_ceph = || Some(self.ceph_pool(volume.pool()?)?.access.as_dir());
        self.pool_of(volume).map(|pool| pool.dir.clone()).or_else(in_ceph)
    }
}

/// A folder of volumes and snapshots. It has nothing to do with [`Runtime::pool_bytes`].
#[derive(Clone, Debug, PartialEq)]
pub struct Pool {
    pub name: String,
    /// Absolute.
    pub dir: PathBuf,
    /// An event warns when so much of its file system is used.
    pub warn_percent: u8,
    /// For a job that copies into it, and names no rate of its own.
    pub copy_bytes_per_second: Option<u64>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Runtime {
    /// The CPU of each data core. Never empty; a CPU may repeat.
    pub cores: Vec<usize>,
    /// What has kept the default `cores` fewer than the machine's size calls for.
    pub cores_limited_by: Option<&'static str>,
    /// The CPUs of the control core and its workers. Never empty.
    pub control_cores: Vec<usize>,
    pub poll: Poll,
    pub pool_bytes: usize,
    pub hugepages: Hugepages,
    /// The length of each shared receive queue. With 0, each RDMA connection has receives of its own. `None` is the default.
    pub shared_receives: Option<u16>,
    /// The connections of a machine that does not answer are gone within this time.
    pub peer_timeout: Duration,
    /// How long an initiator may be silent on a machine that answers.
    pub quiet_timeout: Duration,
    /// From accepting a connection to the end of its login.
    pub login_timeout: Duration,
    /// How long a closing connection waits for its flushed work requests.
    pub drain_timeout: Duration,
    /// How long hosts are kept waiting for a volume that is offline.
    pub offline_timeout: Duration,
    /// Where Prometheus is answered.
    pub metrics: Option<SocketAddr>,
}

impl Runtime {
    /// How long a peer may be silent, so that closing and draining still end within `peer_timeout`.
    pub fn silence_limit(&self) -> Duration {
        let limit = self.peer_timeout;
        let closing = self.drain_timeout + 2 * TICK;
        limit.saturating_sub(closing).clamp(limit / 2, limit * 4 / 5)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Poll {
    Adaptive,
    Always,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hugepages {
    Try,
    Require,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Port {
    pub name: String,
    /// The portal group tag. Where it is left out, the state folder gives one and keeps it.
    pub id: Option<u16>,
    pub listeners: Vec<Listener>,
    /// Indices into [`Runtime::cores`]. `None` leaves the choice to the card's NUMA node.
    pub cores: Option<Vec<usize>>,
    pub tos: Option<u8>,
    /// Commands that one connection may have in flight.
    pub queue_depth: u16,
    /// The TCP port on which each NVMe/TCP address also answers discovery.
    pub discovery_port: Option<u16>,
    /// New connections leave their TLS records to the kernel, if it can make them.
    pub kernel_tls: bool,
    /// It takes no new login.
    pub drain: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Host {
    pub name: String,
    pub rule: Rule,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listener {
    pub scheme: Scheme,
    pub address: SocketAddr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    Iscsi,
    Iser,
    Srp,
    NvmeTcp,
    /// NVMe/TCP in TLS.
    NvmeTls,
    NvmeRdma,
}

impl Scheme {
    pub const ALL: [Self; 6] = [Self::Iscsi, Self::Iser, Self::Srp, Self::NvmeTcp, Self::NvmeTls, Self::NvmeRdma];

    pub fn name(self) -> &'static str {
        match self {
            Self::Iscsi => "iscsi",
            Self::Iser => "iser",
            Self::Srp => "srp",
            Self::NvmeTcp => "nvme+tcp",
            Self::NvmeTls => "nvme+tls",
            Self::NvmeRdma => "nvme+rdma",
        }
    }

    /// RDMA has port numbers of its own, apart from TCP's.
    pub fn is_rdma(self) -> bool {
        !matches!(self, Self::Iscsi | Self::NvmeTcp | Self::NvmeTls)
    }

    pub fn is_nvme(self) -> bool {
        matches!(self, Self::NvmeTcp | Self::NvmeTls | Self::NvmeRdma)
    }

    /// With TLS or without.
    pub fn is_nvme_over_tcp(self) -> bool {
        self.is_nvme() && !self.is_rdma()
    }

    /// SRP has no registered port.
    pub fn default_port(self) -> u16 {
        match self {
            Self::Iscsi | Self::Iser => 3260,
            Self::Srp => 5555,
            Self::NvmeTcp | Self::NvmeTls | Self::NvmeRdma => 4420,
        }
    }
}

impl std::fmt::Display for Listener {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}://{}", self.scheme.name(), self.address)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Volume {
    pub name: String,
    pub backing: Backing,
    /// Unless `sets_block_size`, a file or device may have another: the one that it was served with, or the device's.
    pub block_size: u32,
    pub sets_block_size: bool,
    /// What SCSI hosts are told in place of the disk's own.
    pub physical_block_size: Option<u32>,
    /// Its file is to be served byte for byte, even if it looks like an image in another format.
    pub is_raw: bool,
    pub read_only: bool,
    /// Without it every write is durable when it is acknowledged.
    pub write_cache: bool,
    pub uuid: Option<Uuid>,
    /// One for each of the config's ports, or none if all are optimized.
    pub paths: Vec<PathState>,
    /// `paths` has its effect.
    pub drain: bool,
    pub labels: Labels,
    pub rates: Rates,
}

impl Volume {
    /// The file or block device behind this volume, if the config says where that is.
    pub fn path(&self) -> Option<&Path> {
        match &self.backing {
            Backing::File { path, .. } | Backing::Pooled { path, .. } => Some(path),
            Backing::Ram { .. }
            | Backing::Null { .. }
            | Backing::Other { .. }
            | Backing::Rbd(_)
            | Backing::Snapshot => None,
        }
    }

    /// The path of a volume that the config names by `file`. The state folder keeps the identity of such a one.
    pub fn plain_path(&self) -> Option<&Path> {
        self.path().filter(|_| !self.is_pooled())
    }

    /// The name of its pool. `None` for a snapshot in a folder too.
    pub fn pool(&self) -> Option<&str> {
        match &self.backing {
            Backing::Pooled { pool, .. } | Backing::Rbd(RbdImage { pool, .. }) => Some(pool),
            _ => None,
        }
    }

    pub fn rbd(&self) -> Option<&RbdImage> {
        if let Backing::Rbd(image) = &self.backing { Some(image) } else { None }
    }

    /// Whether it is a volume or a snapshot in a pool, which keeps its identity and reservations.
    pub fn is_pooled(&self) -> bool {
        matches!(self.backing, Backing::Pooled { .. } | Backing::Rbd(_) | Backing::Snapshot)
    }

    pub fn is_reserved(&self) -> bool {
        matches!(self.backing, Backing::Pooled { reserve: true, .. })
    }

    /// As the config asks for it.
    pub fn bytes(&self) -> Option<u64> {
        match self.backing {
            Backing::Ram { bytes } | Backing::Null { bytes } | Backing::Other { bytes, .. } => Some(bytes),
            Backing::File { bytes, .. } | Backing::Pooled { bytes, .. } | Backing::Rbd(RbdImage { bytes, .. }) => bytes,
            Backing::Snapshot => None,
        }
    }

    /// Whether a disk that is open like this need not be opened afresh for these settings.
    pub fn agrees_with(&self, read_only: bool, block_size: u32) -> bool {
        let takes_any_block_size = self.driver().is_none() && !self.sets_block_size;
        read_only == self.read_only && (takes_any_block_size || block_size == self.block_size)
    }

    /// The name of its back end's driver, and its size. `None` for a file or device.
    pub fn driver(&self) -> Option<(&'static str, u64)> {
        match self.backing {
            Backing::Ram { bytes } => Some(("ram", bytes)),
            Backing::Null { bytes } => Some(("null", bytes)),
            Backing::Other { driver, bytes } => Some((driver, bytes)),
            Backing::File { .. } | Backing::Pooled { .. } | Backing::Rbd(_) | Backing::Snapshot => None,
        }
    }

    /// Whether it may hold other data each time that it is opened, and so keeps its identity only by a `uuid`.
    pub fn starts_blank(&self) -> bool {
        matches!(self.backing, Backing::Ram { .. } | Backing::Other { .. })
    }

    pub fn may_have_write_cache(&self) -> bool {
        matches!(self.backing, Backing::File { .. } | Backing::Pooled { .. } | Backing::Other { .. })
    }

    pub fn is_ram(&self) -> bool {
        matches!(self.backing, Backing::Ram { .. })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Backing {
    Ram {
        bytes: u64,
    },
    Null {
        bytes: u64,
    },
    /// One of [`crate::Overrides::drivers`], of which nothing more is known here.
    Other {
        driver: &'static str,
        bytes: u64,
    },
    /// A file or block device, by absolute path. `bytes` creates or grows a file.
    File {
        path: PathBuf,
        bytes: Option<u64>,
    },
    /// A file in the pool of this name. `bytes` creates or grows it.
    Pooled {
        pool: String,
        path: PathBuf,
        bytes: Option<u64>,
        reserve: bool,
    },
    Rbd(RbdImage),
    /// The snapshot that has the volume's name, in whichever folder that is.
    Snapshot,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub name: String,
    /// In lower case.
    pub iqn: String,
    pub nqn: String,
    pub srp_id: PortId,
    /// Indices into [`Config::ports`].
    pub ports: Vec<usize>,
    /// Its portal group tag on those of the ports where that is not the port's id.
    pub tags: BTreeMap<usize, u16>,
    pub allow: Allow,
    /// In ascending order of number. Of several with one number, a host sees the first that admits it.
    pub luns: Vec<Lun>,
    pub subsystem_labels: SubsystemLabels,
    pub rates: Rates,
    /// It takes no new login.
    pub drain: bool,
}

impl Target {
    /// What Linux's SRP initiator takes to attach it. That needs an address, which a wildcard leaves to the user.
    ///
    /// Linux would let one stuck LUN take all of a channel's commands.
    pub fn add_target_line(&self, listener: SocketAddr, port: &Port) -> String {
        const LINUX_QUEUE_SIZE: u16 = 62;
        let half = port.queue_depth.min(LINUX_QUEUE_SIZE).div_ceil(2);
        let share = if self.luns.len() > 1 { format!(",max_cmd_per_lun={half}") } else { String::new() };
        let dest = match listener {
            SocketAddr::V4(v4) if v4.ip().is_unspecified() => format!("ADDRESS:{}", v4.port()),
            SocketAddr::V6(v6) if v6.ip().is_unspecified() => format!("[ADDRESS]:{}", v6.port()),
            _ => SocketAddr::new(listener.ip(), listener.port()).to_string(),
        };
        format!("id_ext={:016x},ioc_guid={:016x},dest={dest}{share}", self.srp_id.extension(), self.srp_id.guid())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Lun {
    pub number: u16,
    pub nsid: u32,
    /// An index into [`Config::volumes`].
    pub volume: usize,
    /// `None` admits whoever the target admits.
    pub allow: Option<Allow>,
    pub read_only: bool,
}
