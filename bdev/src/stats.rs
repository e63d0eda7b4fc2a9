//! What one core has done with its volumes.

use std::ops::AddAssign;

use schemars::JsonSchema;
use serde::Serialize;
use tiderace_reactor::{Latency, LatencySummary, PoolStats, resident};

use crate::histogram::VolumeLatency;
use crate::limits::BindingLimit;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    Read,
    Write,
}

#[derive(Clone, Copy, Debug, Default, Serialize, JsonSchema)]
pub struct VolumeCounters {
    #[serde(flatten)]
    pub traffic: Traffic,
    /// Flushes that a disk has completed.
    pub flushes: u64,
    pub disk_errors: u64,
    /// Writes that had to wait for an earlier, overlapping one.
    pub fenced_writes: u64,
    /// The rest are of this moment. Writes that are waiting for one.
    pub held_writes: u64,
    pub requests_in_disk: u64,
    /// Writes in the disk whose commands have been aborted, or whose connections have closed.
    pub orphaned_writes: u64,
    /// The disk has answered nothing for a second.
    pub stuck: bool,
    /// Commands that wait for a limit on I/O.
    pub limited_commands: u64,
    #[serde(skip)]
    pub binding_limit: Option<BindingLimit>,
}

impl AddAssign for VolumeCounters {
    fn add_assign(&mut self, other: Self) {
        self.traffic += other.traffic;
        self.flushes += other.flushes;
        self.disk_errors += other.disk_errors;
        self.fenced_writes += other.fenced_writes;
        self.held_writes += other.held_writes;
        self.requests_in_disk += other.requests_in_disk;
        self.orphaned_writes += other.orphaned_writes;
        self.stuck |= other.stuck;
        self.limited_commands += other.limited_commands;
        self.binding_limit = self.binding_limit.or(other.binding_limit);
    }
}

#[derive(Clone, Copy, Debug)]
pub struct StorageStats {
    pub pool: PoolStats,
    pub traffic: Traffic,
    /// Times that a command had to wait for a buffer.
    pub buffer_waits: u64,
    pub read_latency: LatencySummary,
    pub write_latency: LatencySummary,
}

/// Reads and writes that have succeeded.
#[derive(Clone, Copy, Debug, Default, Serialize, JsonSchema)]
pub struct Traffic {
    pub reads: u64,
    pub writes: u64,
    pub read_bytes: u64,
    pub written_bytes: u64,
    /// Of all of them together.
    pub latency_ns: u64,
}

impl AddAssign for Traffic {
    fn add_assign(&mut self, other: Self) {
        self.reads += other.reads;
        self.writes += other.writes;
        self.read_bytes = self.read_bytes.wrapping_add(other.read_bytes);
        self.written_bytes = self.written_bytes.wrapping_add(other.written_bytes);
        self.latency_ns = self.latency_ns.wrapping_add(other.latency_ns);
    }
}

/// Commands in a row of one connection and one volume.
#[derive(Clone, Copy, Default)]
struct Run {
    volume: u16,
    connection: u16,
    traffic: Traffic,
    /// Reads and writes that came and went in this turn. They share one latency, known when the turn ends.
    within_turn: [u64; 2],
}

/// Counts commands by volume and by connection. A latency runs from the turn in which a command came to the turn in
/// which its answer was queued.
pub(crate) struct Meter {
    pub volumes: Vec<Traffic>,
    /// By volume, as `volumes` is.
    pub latencies: Vec<VolumeLatency>,
    pub connections: Vec<Traffic>,
    /// Also has what volumes did that are gone.
    pub total: Traffic,
    histograms: [Latency; 2],
    run: Run,
    /// Those of this turn that have ended.
    runs: Vec<Run>,
}

impl Meter {
    const RUNS: usize = 256;

    pub fn new(volumes: usize, connections: usize) -> Self {
        Self {
            volumes: Vec::with_capacity(volumes),
            latencies: Vec::with_capacity(volumes),
            connections: vec![Traffic::default(); connections],
            total: Traffic::default(),
            histograms: Default::default(),
            run: Run::default(),
            runs: resident(Self::RUNS),
        }
    }

    /// Starts a volume slot's accounts afresh, or those of the next slot.
    pub fn begin_volume(&mut self, volume: u16) {
        let index = usize::from(volume);
        if index == self.volumes.len() {
            self.volumes.push(Traffic::default());
            self.latencies.push(VolumeLatency::default());
        }
        self.volumes[index] = Traffic::default();
        self.latencies[index] = VolumeLatency::default();
    }

    #[inline(always)]
    pub fn record(&mut self, volume: u16, activity: Activity, bytes: u32, nanos: u64) {
        if volume != self.run.volume {
            self.begin_run(volume, self.run.connection);
        }
        let Run { traffic, within_turn, .. } = &mut self.run;
        let (commands, total) = match activity {
            Activity::Read => (&mut traffic.reads, &mut traffic.read_bytes),
            Activity::Write => (&mut traffic.writes, &mut traffic.written_bytes),
        };
        *commands += 1;
        *total += u64::from(bytes);
        if nanos == 0 {
            within_turn[activity as usize] += 1;
        } else {
            traffic.latency_ns += nanos;
            self.record_latency(volume, activity, nanos, 1);
        }
    }

    fn record_latency(&mut self, volume: u16, activity: Activity, nanos: u64, count: u64) {
        self.histograms[activity as usize].record(nanos, count);
        let of_volume = &mut self.latencies[usize::from(volume)];
        let histogram = match activity {
            Activity::Read => &mut of_volume.reads,
            Activity::Write => &mut of_volume.writes,
        };
        histogram.record(nanos, count);
    }

    /// What is recorded from here on is this connection's.
    #[inline]
    pub fn serve(&mut self, connection: u16) {
        self.begin_run(self.run.volume, connection);
    }

    fn begin_run(&mut self, volume: u16, connection: u16) {
        let run = std::mem::replace(&mut self.run, Run { volume, connection, ..Run::default() });
        match run.traffic.reads + run.traffic.writes {
            0 => {}
            _ if self.runs.len() < Self::RUNS => self.runs.push(run),
            _ => self.add(run, 0),
        }
    }

    fn add(&mut self, Run { volume, connection, mut traffic, within_turn }: Run, turn_nanos: u64) {
        for activity in [Activity::Read, Activity::Write] {
            let count = within_turn[activity as usize];
            if count > 0 {
                self.record_latency(volume, activity, turn_nanos, count);
                traffic.latency_ns += turn_nanos * count;
            }
        }
        self.volumes[usize::from(volume)] += traffic;
        self.connections[usize::from(connection)] += traffic;
        self.total += traffic;
    }

    #[inline]
    pub fn end_turn(&mut self, nanos: u64) {
        if self.run.traffic.reads + self.run.traffic.writes > 0 {
            let run = self.run;
            self.run = Run { volume: run.volume, ..Run::default() };
            self.add(run, nanos);
        }
        while let Some(run) = self.runs.pop() {
            self.add(run, nanos);
        }
    }

    pub fn summary(&self, activity: Activity) -> LatencySummary {
        self.histograms[activity as usize].summary()
    }
}
