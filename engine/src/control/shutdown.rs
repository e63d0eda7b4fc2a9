//! Stopping: listeners, then connections, then devices, and only then the disks. Each step has its deadline.
//!
//! Each disk is closed too, because one that is stuck keeps all of the process's descriptors open after its exit.

use std::collections::BTreeSet;
use std::time::Duration;

use tiderace_rdma::{Fabric, Verbs};
use tiderace_reactor::{Cause, Time};

use super::connections::{Connections, Stage};
use super::cores::Cores;
use super::holds::Holds;
use super::volumes::Volumes;

/// Each counts from the start of the shutdown, and leaves time to exit within five seconds.
const FINISH_COMMANDS_BY: Duration = Duration::from_millis(1000);
const CLOSE_BY: Duration = Duration::from_millis(2750);
const FLUSH_BY: Duration = Duration::from_millis(4500);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    /// The cores finish the open commands, and close each connection that has none left.
    FinishingCommands,
    /// The remaining connections close, and then the RDMA devices.
    ClosingConnections,
    /// The disks are flushed and closed, and what hosts know is stored.
    ClosingDisks,
    Stopped,
}

pub(super) struct Shutdown {
    step: Step,
    began: Time,
    /// The slots of the volumes whose last flush has not ended, and of those where it has failed.
    flushing: BTreeSet<u16>,
    failed: BTreeSet<u16>,
}

impl Shutdown {
    pub fn begin(now: Time) -> Self {
        Self { step: Step::FinishingCommands, began: now, flushing: BTreeSet::new(), failed: BTreeSet::new() }
    }

    /// Begins the next step if this one is done or overdue. Says when to call again if nothing else happens.
    pub fn advance<V: Verbs>(
        &mut self,
        connections: &mut Connections,
        volumes: &mut Volumes,
        holds: &Holds,
        cores: &mut Cores<V>,
        fabric: &mut Fabric<V>,
        now: Time,
    ) -> Time {
        match self.step {
            Step::FinishingCommands => {
                let deadline = self.began + FINISH_COMMANDS_BY;
                if now < deadline && connections.iter().any(|connection| connection.stage() == Stage::OnCore) {
                    return deadline;
                }
                for id in connections.ids(|_| true) {
                    connections.close(id, Cause::Shutdown, cores, fabric, now);
                }
                self.step = Step::ClosingConnections;
            }
            Step::ClosingConnections => {
                let is_fabric_busy = connections.count() > 0 || !fabric.is_stopped();
                // A disk can be closed only once every core has it.
                let is_disk_returning = || volumes.iter().any(|(_, state)| state.is_returning());
                if now < self.began + CLOSE_BY && (is_fabric_busy || is_disk_returning()) {
                    return self.began + CLOSE_BY;
                }
                if is_fabric_busy {
                    tracing::warn!(
                        "an RDMA driver has not finished closing its connections or device; stopping all the same"
                    );
                }
                self.flushing.extend(volumes.close_all(cores, now));
                self.step = Step::ClosingDisks;
            }
            Step::ClosingDisks => {
                let are_closed = self.flushing.is_empty() && !volumes.iter().any(|(_, state)| state.is_closing());
                if now < self.began + FLUSH_BY && !(are_closed && holds.is_settled()) {
                    return self.began + FLUSH_BY;
                }
                self.step = Step::Stopped;
            }
            Step::Stopped => return Time::NEVER,
        }
        now
    }

    pub fn flushed(&mut self, slot: u16, is_durable: bool, volumes: &Volumes) {
        self.flushing.remove(&slot);
        // A stale volume's flush is made, but never reported as durable.
        if !is_durable && !volumes.get(slot).is_stale() {
            self.failed.insert(slot);
        }
    }

    /// `Some` once the process may exit. An error says which disks may not hold all that was written.
    pub fn outcome(&self, volumes: &Volumes) -> Option<Result<(), String>> {
        if self.step != Step::Stopped {
            return None;
        }
        let name = |slot| {
            let state = volumes.get(slot);
            format!("volume {} ({})", state.settings().name, state.printable_path())
        };
        let mut problems = Vec::new();
        for (slot, state) in volumes.iter() {
            if self.flushing.contains(&slot) || state.is_leaving() {
                problems.push(format!("the kernel is still holding I/O of {}", name(slot)));
            }
        }
        for &slot in &self.failed {
            problems.push(format!("the last flush of {} failed", name(slot)));
        }
        if problems.is_empty() {
            return Some(Ok(()));
        }
        Some(Err(format!("{}; check the disk and the kernel log", problems.join("; "))))
    }
}
