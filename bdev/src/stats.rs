//! What one core has done with its volumes.

use std::ops::AddAssign;

use serde::Serialize;
use tiderace_reactor::{Latency, LatencySummary, PoolStats, Time};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    Read,
    Write,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct VolumeCounters {
    pub reads: u64,
    pub writes: u64,
    pub read_bytes: u64,
    pub written_bytes: u64,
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
}

impl AddAssign for VolumeCounters {
    fn add_assign(&mut self, other: Self) {
        self.reads += other.reads;
        self.writes += other.writes;
        self.read_bytes += other.read_bytes;
        self.written_bytes += other.written_bytes;
        self.flushes += other.flushes;
        self.disk_errors += other.disk_errors;
        self.fenced_writes += other.fenced_writes;
        self.held_writes += other.held_writes;
        self.requests_in_disk += other.requests_in_disk;
        self.orphaned_writes += other.orphaned_writes;
        self.stuck |= other.stuck;
    }
}

#[derive(Clone, Copy, Debug)]
pub struct StorageStats {
    pub pool: PoolStats,
    /// Times that a command had to wait for a buffer.
    pub buffer_waits: u64,
    pub read_latency: LatencySummary,
    pub write_latency: LatencySummary,
}

/// From the turn in which a command came to the turn in which its answer was queued.
#[derive(Default)]
pub(crate) struct Latencies {
    histograms: [Latency; 2],
    /// Commands that came and went in this turn. They share one latency, known when the turn ends.
    within_turn: [u64; 2],
}

impl Latencies {
    #[inline]
    pub fn record(&mut self, activity: Activity, arrived: Time, turn_began: Time) {
        match turn_began.nanos_since(arrived) {
            0 => self.within_turn[activity as usize] += 1,
            nanos => self.histograms[activity as usize].record(nanos, 1),
        }
    }

    #[inline]
    pub fn end_turn(&mut self, nanos: u64) {
        for (histogram, count) in self.histograms.iter_mut().zip(&mut self.within_turn) {
            if *count > 0 {
                histogram.record(nanos, std::mem::take(count));
            }
        }
    }

    pub fn summary(&self, activity: Activity) -> LatencySummary {
        self.histograms[activity as usize].summary()
    }
}
