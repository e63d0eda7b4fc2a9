//! What is compared with what.

use tiderace_bench::{Load, Sizes};

use crate::Bench;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    Iscsi,
    Nvme,
    NvmeTls,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Backing {
    Ram,
    /// A sparse file. A read of it reaches no disk, and so shows the target's own cost.
    Holes,
    /// A file of which every block is written.
    Disk,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Client {
    /// `tiderace bench`.
    Ours,
    /// The same, with 32 busy connections among 1,000.
    Crowd,
    /// The same, with one connection beside 1,000 that have stalled in their TLS handshakes.
    BesideStalled,
    /// `spdk_nvme_perf`.
    Perf,
    /// The same, with header and data digests.
    PerfWithDigests,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Tiderace,
    Spdk,
    /// The program that `--before` names.
    Before,
    Tgt,
    Limit,
    Fio,
    Uncrowded,
    Unstalled,
}

/// What the rows of one group have in common.
#[derive(Clone, Copy)]
pub struct Setup {
    pub protocol: Protocol,
    pub backing: Backing,
    pub client: Client,
    peers: &'static [Side],
}

const PERF: Setup =
    Setup { protocol: Protocol::Nvme, backing: Backing::Ram, client: Client::Perf, peers: &[Side::Spdk] };
const HOLES: Setup = Setup { backing: Backing::Holes, ..PERF };
const DISK: Setup = Setup { backing: Backing::Disk, ..PERF };
const DIGESTS: Setup = Setup { client: Client::PerfWithDigests, ..PERF };
const NVME: Setup = Setup { client: Client::Ours, peers: &[Side::Spdk, Side::Limit], ..PERF };
const TLS: Setup = Setup { protocol: Protocol::NvmeTls, ..PERF };
const OUR_TLS: Setup = Setup { client: Client::Ours, ..TLS };
const STALLED: Setup = Setup { client: Client::BesideStalled, peers: &[Side::Unstalled], ..TLS };
const ISCSI: Setup = Setup { protocol: Protocol::Iscsi, peers: &[Side::Spdk, Side::Tgt, Side::Limit], ..NVME };
const BESIDE_FIO: Setup = Setup { backing: Backing::Disk, peers: &[Side::Fio], ..NVME };
const CROWD: Setup = Setup { client: Client::Crowd, peers: &[Side::Uncrowded], ..NVME };

/// The share of writes, in percent.
const READ: u8 = 0;
const WRITE: u8 = 100;
const MIX: u8 = 30;

pub struct Row {
    pub name: &'static str,
    pub setup: Setup,
    pub size: u32,
    pub depth: u16,
    pub write_percent: u8,
}

const fn row(name: &'static str, setup: Setup, kib: u32, depth: u16, write_percent: u8) -> Row {
    Row { name, setup, size: kib << 10, depth, write_percent }
}

/// Neighbours on RAM with one protocol share their targets.
pub const ROWS: &[Row] = &[
    row("File of holes, 4 KiB read, depth 128", HOLES, 4, 128, READ),
    row("File of holes, 16 KiB read, depth 128", HOLES, 16, 128, READ),
    row("File on disk, 1 MiB read, depth 1", DISK, 1024, 1, READ),
    row("File on disk, 1 MiB write, depth 1", DISK, 1024, 1, WRITE),
    row("RAM, 1 MiB write, depth 1", PERF, 1024, 1, WRITE),
    row("RAM, 128 KiB write, depth 16", PERF, 128, 16, WRITE),
    row("RAM, 128 KiB read, depth 16", PERF, 128, 16, READ),
    row("RAM, 4 KiB read, depth 128", PERF, 4, 128, READ),
    row("RAM, 4 KiB write, depth 128", PERF, 4, 128, WRITE),
    row("RAM, 4 KiB 70/30 mix, depth 128", PERF, 4, 128, MIX),
    row("RAM, 4 KiB read, one at a time", PERF, 4, 1, READ),
    row("RAM with digests, 4 KiB read, depth 128", DIGESTS, 4, 128, READ),
    row("RAM with digests, 128 KiB read, depth 16", DIGESTS, 128, 16, READ),
    row("RAM with digests, 128 KiB write, depth 16", DIGESTS, 128, 16, WRITE),
    row("RAM with our client, 4 KiB read, depth 128", NVME, 4, 128, READ),
    row("TLS, 4 KiB read, depth 128", TLS, 4, 128, READ),
    row("TLS, 4 KiB write, depth 128", TLS, 4, 128, WRITE),
    row("TLS, 128 KiB read, depth 16", TLS, 128, 16, READ),
    row("TLS, 128 KiB write, depth 16", TLS, 128, 16, WRITE),
    row("TLS with our client, 4 KiB read, depth 128", OUR_TLS, 4, 128, READ),
    row("TLS with our client, 4 KiB write, depth 128", OUR_TLS, 4, 128, WRITE),
    row("TLS with our client, 128 KiB read, depth 16", OUR_TLS, 128, 16, READ),
    row("TLS with our client, 128 KiB write, depth 16", OUR_TLS, 128, 16, WRITE),
    row("TLS beside 1,000 stalled handshakes, 4 KiB read, depth 128", STALLED, 4, 128, READ),
    row("iSCSI, 128 KiB read, depth 16", ISCSI, 128, 16, READ),
    row("iSCSI, 4 KiB read, depth 128", ISCSI, 4, 128, READ),
    row("iSCSI, 4 KiB write, depth 128", ISCSI, 4, 128, WRITE),
    row("iSCSI, 4 KiB read, one at a time", ISCSI, 4, 1, READ),
    row("File on disk with our client, 4 KiB read, depth 128", BESIDE_FIO, 4, 128, READ),
    row("1,000 connections with our client, 32 busy at depth 4", CROWD, 4, 4, READ),
];

/// Makes a target allocate what it allocates lazily, before its footprint is measured.
pub const SMALL_READS: Row = row("footprint", NVME, 4, 128, READ);

impl Row {
    /// Tiderace first. Empty if the row cannot run.
    pub fn sides(&self, bench: &Bench) -> Vec<Side> {
        if bench.spdk.is_none() && matches!(self.setup.client, Client::Perf | Client::PerfWithDigests) {
            return Vec::new();
        }
        let is_installed = |side: &Side| match side {
            Side::Spdk => bench.spdk.is_some(),
            Side::Before => bench.before.is_some(),
            _ => true,
        };
        [Side::Tiderace, Side::Before].iter().chain(self.setup.peers).copied().filter(is_installed).collect()
    }

    pub fn load(&self, bench: &Bench) -> Load {
        Load { write_percent: self.write_percent, ..Load::new(Sizes::one(self.size), self.depth, bench.time) }
    }
}

impl Side {
    pub fn name(self) -> &'static str {
        match self {
            Self::Tiderace => "Tiderace",
            Self::Spdk => "SPDK",
            Self::Before => "before",
            Self::Tgt => "tgt",
            Self::Limit => "the limit",
            Self::Fio => "local fio",
            Self::Uncrowded => "those 32 alone",
            Self::Unstalled => "that host alone",
        }
    }
}
