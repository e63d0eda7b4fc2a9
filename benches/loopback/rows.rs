//! What is compared with what.

use tiderace_bench::Load;

use crate::clients::{self, Sample};
use crate::targets::Target;
use crate::{Bench, Result, limit, spdk};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    Iscsi,
    Nvme,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// From RAM, against the other targets.
    Peers,
    /// The same, with SPDK's own client.
    SpdkClient,
    /// From a file, against fio on that file.
    File,
    /// 32 busy connections among 1,000, against those 32 alone.
    Crowd,
}

pub struct Row {
    pub name: &'static str,
    pub kind: Kind,
    pub protocol: Protocol,
    pub size: u32,
    pub depth: u16,
    pub writes: bool,
}

const fn row(name: &'static str, kind: Kind, protocol: Protocol, kib: u32, depth: u16, writes: bool) -> Row {
    Row { name, kind, protocol, size: kib << 10, depth, writes }
}

#[rustfmt::skip]
pub const ROWS: &[Row] = &[
    row("iSCSI 4 KiB read, depth 128", Kind::Peers, Protocol::Iscsi, 4, 128, false),
    row("iSCSI 4 KiB write, depth 128", Kind::Peers, Protocol::Iscsi, 4, 128, true),
    row("iSCSI 128 KiB read, depth 16", Kind::Peers, Protocol::Iscsi, 128, 16, false),
    row("iSCSI 4 KiB read, one at a time", Kind::Peers, Protocol::Iscsi, 4, 1, false),
    row("NVMe/TCP 4 KiB read, depth 128", Kind::Peers, Protocol::Nvme, 4, 128, false),
    row("NVMe/TCP 4 KiB write, depth 128", Kind::Peers, Protocol::Nvme, 4, 128, true),
    row("NVMe/TCP 128 KiB read, depth 16", Kind::Peers, Protocol::Nvme, 128, 16, false),
    row("NVMe/TCP 4 KiB read, one at a time", Kind::Peers, Protocol::Nvme, 4, 1, false),
    row("spdk_nvme_perf 4 KiB read, depth 128", Kind::SpdkClient, Protocol::Nvme, 4, 128, false),
    row("spdk_nvme_perf 4 KiB write, depth 128", Kind::SpdkClient, Protocol::Nvme, 4, 128, true),
    row("File 4 KiB read, depth 128", Kind::File, Protocol::Nvme, 4, 128, false),
    row("1,000 connections, 32 busy at depth 4", Kind::Crowd, Protocol::Nvme, 4, 4, false),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Tiderace,
    Spdk,
    Tgt,
    Limit,
    Fio,
    Uncrowded,
}

impl Row {
    /// Tiderace first. None if the row cannot run.
    pub fn sides(&self, bench: &Bench) -> Vec<Side> {
        let sides = match (self.kind, self.protocol) {
            (Kind::Peers, Protocol::Iscsi) => vec![Side::Tiderace, Side::Spdk, Side::Tgt, Side::Limit],
            (Kind::Peers, Protocol::Nvme) => vec![Side::Tiderace, Side::Spdk, Side::Limit],
            (Kind::SpdkClient, _) if bench.spdk.is_none() => Vec::new(),
            (Kind::SpdkClient, _) => vec![Side::Tiderace, Side::Spdk],
            (Kind::File, _) => vec![Side::Tiderace, Side::Fio],
            (Kind::Crowd, _) => vec![Side::Tiderace, Side::Uncrowded],
        };
        sides.into_iter().filter(|&side| side != Side::Spdk || bench.spdk.is_some()).collect()
    }

    pub fn load(&self, bench: &Bench) -> Load {
        let (&Self { size, depth, writes, .. }, time) = (self, bench.time);
        let write_percent = if writes { 100 } else { 0 };
        Load { depth, size, write_percent, idle: 0, time, span: None, verify: false, shows_progress: false }
    }
}

impl Side {
    pub fn name(self) -> &'static str {
        match self {
            Self::Tiderace => "Tiderace",
            Self::Spdk => "SPDK",
            Self::Tgt => "tgt",
            Self::Limit => "the limit",
            Self::Fio => "local fio",
            Self::Uncrowded => "those 32 alone",
        }
    }

    pub fn run(self, bench: &Bench, row: &Row) -> Result<Sample> {
        let target = match self {
            Self::Tiderace | Self::Uncrowded => Target::tiderace(bench, row.protocol, row.kind == Kind::File)?,
            Self::Spdk => spdk::start(bench, row.protocol)?,
            Self::Tgt => Target::tgt(bench)?,
            Self::Limit => return limit::run(bench, row),
            Self::Fio => return clients::fio(bench, row),
        };
        // Pages that were never written would all be one page, or be faulted in during the run.
        if row.kind != Kind::File {
            clients::fill(&target)?;
        }
        match (row.kind, self) {
            (Kind::SpdkClient, _) => spdk::perf(bench, row, &target),
            (Kind::Crowd, Self::Tiderace) => clients::bench(bench, row, &target, "--connections 32 --idle 968"),
            (Kind::Crowd, _) => clients::bench(bench, row, &target, "--connections 32"),
            _ => clients::bench(bench, row, &target, ""),
        }
    }
}
