//! What a measurement has found. Its JSON field names are promised to users.

use std::fmt;
use std::time::Duration;

use serde::Serialize;
use tiderace_config::format_size;
use tiderace_reactor::{Latency, LatencySummary};

use super::Load;

#[derive(Default)]
pub(super) struct Tally {
    reads: u64,
    writes: u64,
    waited: Duration,
    latency: Latency,
}

impl Tally {
    #[inline]
    pub fn count(&mut self, writes: bool, latency: Duration) {
        if writes {
            self.writes += 1;
        } else {
            self.reads += 1;
        }
        self.waited += latency;
        self.latency.record(latency.as_nanos().try_into().unwrap_or(u64::MAX), 1);
    }

    pub fn commands(&self) -> u64 {
        self.reads + self.writes
    }

    pub fn merged(mut self, other: Self) -> Self {
        self.latency.add(&other.latency);
        Self {
            reads: self.reads + other.reads,
            writes: self.writes + other.writes,
            waited: self.waited + other.waited,
            ..self
        }
    }
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Report {
    pub size: u32,
    /// As far as the target's queues are known to allow it.
    pub depth: u16,
    pub connections: u16,
    pub idle_connections: u16,
    pub verified: bool,
    pub seconds: f64,
    pub reads: u64,
    pub writes: u64,
    pub iops: f64,
    pub bytes_per_second: f64,
    pub mean_latency_us: f64,
    pub latency_us: LatencySummary,
}

impl Report {
    pub(super) fn new(load: &Load, connections: u16, tally: &Tally) -> Self {
        let seconds = load.time.as_secs_f64();
        let commands = tally.commands() as f64;
        Self {
            size: load.size,
            depth: load.depth,
            connections,
            idle_connections: load.idle,
            verified: load.verify,
            seconds,
            reads: tally.reads,
            writes: tally.writes,
            iops: commands / seconds,
            bytes_per_second: commands / seconds * f64::from(load.size),
            mean_latency_us: tally.waited.as_secs_f64() * 1e6 / commands.max(1.0),
            latency_us: tally.latency.summary(),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { depth, connections, reads, writes, iops, mean_latency_us: mean, .. } = self;
        let LatencySummary { p50, p99, p999, max } = self.latency_us;
        let size = format_size(self.size.into());
        let checked = if self.verified { ", verified" } else { "" };
        writeln!(
            f,
            "{reads} reads and {writes} writes of {size}{checked}; connections: {connections}, depth: {depth}"
        )?;
        writeln!(f, "{iops:.0} IOPS, {:.1} MiB/s", self.bytes_per_second / f64::from(1 << 20))?;
        writeln!(f, "latency in µs: mean {mean:.1}, p50 {p50:.1}, p99 {p99:.1}, p99.9 {p999:.1}, max {max:.1}")
    }
}
