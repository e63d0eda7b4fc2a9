//! The counters that each data core has last reported, for `status` and for NVMe's health log.

use std::time::Duration;

use tiderace_bdev::{VolumeCounters, VolumeLatency};
use tiderace_rdma::Verbs;
use tiderace_reactor::Time;
use tiderace_srp::DescriptorCounts;

use super::cores::Cores;
use crate::data::{Report, ToCore};
use crate::status;

/// After this, a core that has not answered is shown with its last figures.
pub(super) const CORES_ANSWER_WITHIN: Duration = Duration::from_secs(1);

struct CoreReport {
    last: Box<Report>,
    is_requested: bool,
}

pub(super) struct CoreReports {
    cores: Vec<CoreReport>,
    /// While a `status` waits for reports: until when.
    status_deadline: Option<Time>,
}

impl CoreReports {
    pub fn new(cores: usize) -> Self {
        let blank = |_| CoreReport { last: Report::blank(0, 0), is_requested: false };
        Self { cores: (0..cores).map(blank).collect(), status_deadline: None }
    }

    /// A data core must not allocate, so its report has room for every volume slot and each of its connection slots.
    ///
    /// This is no broadcast: a core that has not answered the last request is not sent another.
    pub fn request<V: Verbs>(
        &mut self,
        volume_slots: usize,
        connection_slots: impl Fn(usize) -> usize,
        cores: &mut Cores<V>,
    ) {
        for (index, core) in self.cores.iter_mut().enumerate() {
            if !core.is_requested {
                core.is_requested = true;
                cores.send(index, ToCore::Report(Report::blank(volume_slots, connection_slots(index))));
            }
        }
    }

    pub fn receive(&mut self, core: usize, mut report: Box<Report>) {
        report.latencies.shrink_to_fit();
        self.cores[core] = CoreReport { last: report, is_requested: false };
    }

    pub fn are_all_in(&self) -> bool {
        self.cores.iter().all(|core| !core.is_requested)
    }

    pub fn begin_status(&mut self, now: Time) {
        self.status_deadline.get_or_insert(now + CORES_ANSWER_WITHIN);
    }

    pub fn status_deadline(&self) -> Time {
        self.status_deadline.unwrap_or(Time::NEVER)
    }

    /// Whether a `status` has its reports, or waits for them no longer. It says so once.
    pub fn finish_status(&mut self, now: Time) -> bool {
        let is_ready = self.status_deadline.is_some_and(|deadline| now >= deadline || self.are_all_in());
        if is_ready {
            self.status_deadline = None;
        }
        is_ready
    }

    /// The sum over all cores.
    pub fn volume_counters(&self, slot: u16) -> VolumeCounters {
        let mut sum = VolumeCounters::default();
        for counters in self.cores.iter().filter_map(|core| core.last.volumes.get(usize::from(slot))) {
            sum += *counters;
        }
        sum
    }

    /// The sum over all cores.
    pub fn volume_latency(&self, slot: u16) -> VolumeLatency {
        let mut sum = VolumeLatency::default();
        for latencies in self.cores.iter().map(|core| &core.last.latencies) {
            if let Ok(index) = latencies.binary_search_by_key(&slot, |(slot, _)| *slot) {
                let (_, latency) = &latencies[index];
                sum.reads += &latency.reads;
                sum.writes += &latency.writes;
            }
        }
        sum
    }

    pub fn srp_descriptors(&self) -> DescriptorCounts {
        let mut sum = DescriptorCounts::default();
        for core in &self.cores {
            sum += core.last.descriptors;
        }
        sum
    }

    pub fn core_status(&self, index: usize, cpu: usize) -> status::Core {
        let CoreReport { last: report, is_requested } = &self.cores[index];
        let mut counters = VolumeCounters::default();
        for of_volume in &report.volumes {
            counters += *of_volume;
        }
        let storage = report.storage;
        counters.traffic = storage.map(|storage| storage.traffic).unwrap_or_default();
        status::Core {
            index,
            cpu,
            responding: !is_requested,
            counters,
            turns: report.turns,
            read_latency_us: storage.map(|storage| storage.read_latency).unwrap_or_default(),
            write_latency_us: storage.map(|storage| storage.write_latency).unwrap_or_default(),
            pool: storage.map(|storage| status::Pool { stats: storage.pool, waits: storage.buffer_waits }),
        }
    }
}
