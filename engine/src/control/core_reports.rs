//! The counters that each data core has last reported, for `status` and for NVMe's health log.

use std::collections::HashMap;
use std::time::Duration;

use tiderace_bdev::{VolumeCounters, VolumeLatency};
use tiderace_handover::{self as handover, Checkpoint, CoreCounters};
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
    inherited: Inherited,
}

/// What earlier processes have counted.
#[derive(Default)]
struct Inherited {
    /// By slot. Only those that have been used.
    volumes: HashMap<u16, Box<(VolumeCounters, VolumeLatency)>>,
    cores: Vec<CoreCounters>,
    srp_descriptors: DescriptorCounts,
}

impl CoreReports {
    pub fn new(cores: usize) -> Self {
        let blank = |_| CoreReport { last: Report::blank(0, 0), is_requested: false };
        Self { cores: (0..cores).map(blank).collect(), status_deadline: None, inherited: Inherited::default() }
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
        let mut sum = self.inherited.volumes.get(&slot).map(|it| it.0).unwrap_or_default();
        for counters in self.cores.iter().filter_map(|core| core.last.volumes.get(usize::from(slot))) {
            sum += *counters;
        }
        sum
    }

    /// The sum over all cores.
    pub fn volume_latency(&self, slot: u16) -> VolumeLatency {
        let mut sum = self.inherited.volumes.get(&slot).map(|it| it.1).unwrap_or_default();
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
        let mut sum = self.inherited.srp_descriptors;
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
        let inherited = self.inherited.cores.get(index).copied().unwrap_or_default();
        counters += inherited.counters.into();
        let mut turns = report.turns;
        turns.turns += inherited.turns;
        turns.busy_ns += inherited.busy_ns;
        turns.sleeps += inherited.sleeps;
        status::Core {
            index,
            cpu,
            responding: !is_requested,
            counters,
            turns,
            read_latency_us: storage.map(|storage| storage.read_latency).unwrap_or_default(),
            write_latency_us: storage.map(|storage| storage.write_latency).unwrap_or_default(),
            pool: storage.map(|storage| status::Pool {
                stats: storage.pool,
                waits: storage.buffer_waits + inherited.buffer_waits,
            }),
        }
    }
}

/// Counters go on through an upgrade.
impl CoreReports {
    pub fn save_volume(&self, slot: u16, state: &mut handover::VolumeState) {
        let VolumeLatency { reads, writes } = &self.volume_latency(slot);
        state.counters = self.volume_counters(slot).into();
        state.read_latency = reads.into();
        state.write_latency = writes.into();
    }

    pub fn save_cores(&self) -> Vec<CoreCounters> {
        let save = |index| {
            let status::Core { counters, turns, pool, .. } = self.core_status(index, 0);
            CoreCounters {
                counters: counters.into(),
                buffer_waits: pool.map_or(0, |pool| pool.waits),
                turns: turns.turns,
                busy_ns: turns.busy_ns,
                sleeps: turns.sleeps,
            }
        };
        (0..self.cores.len()).map(save).collect()
    }

    pub fn save_srp_descriptors(&self) -> handover::SrpDescriptors {
        let DescriptorCounts { direct, indirect, partial_list, immediate } = self.srp_descriptors();
        handover::SrpDescriptors { direct, indirect, partial_list, immediate }
    }

    /// The checkpoint's volumes must have the slots from 0 on. A core that is gone takes its counters with it.
    pub fn inherit(&mut self, checkpoint: &Checkpoint) {
        let handover::SrpDescriptors { direct, indirect, partial_list, immediate } = checkpoint.srp_descriptors;
        self.inherited.srp_descriptors = DescriptorCounts { direct, indirect, partial_list, immediate };
        self.inherited.cores.clone_from(&checkpoint.cores);
        for (slot, state) in (0..).zip(&checkpoint.volumes).filter(|(_, it)| it.counters != Default::default()) {
            let latency = VolumeLatency { reads: (&state.read_latency).into(), writes: (&state.write_latency).into() };
            self.inherited.volumes.insert(slot, Box::new((state.counters.into(), latency)));
        }
    }

    /// Another volume gets this slot.
    pub fn forget_volume(&mut self, slot: u16) {
        self.inherited.volumes.remove(&slot);
    }
}
