//! Stopping: listeners, then connections, then devices, and only then the disks. Each step has its deadline.
//!
//! Each disk is closed too, because one that is stuck keeps all of the process's descriptors open after its exit.

use std::collections::BTreeSet;
use std::time::Duration;

use tiderace_reactor::{Cause, Time};

use super::connections::Stage;
use super::volumes::{Outage, VolumeState};
use super::{Control, Platform};
use crate::data::ToCore;

/// Each counts from the start of the shutdown, and leaves time to exit within five seconds.
const FINISH_COMMANDS_BY: Duration = Duration::from_millis(1000);
const CLOSE_BY: Duration = Duration::from_millis(2750);
const FLUSH_BY: Duration = Duration::from_millis(4500);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    Finishing,
    Closing,
    Flushing,
    Stopped,
}

pub(super) struct Shutdown {
    step: Step,
    began: Time,
    unanswered: BTreeSet<u16>,
    failed: BTreeSet<u16>,
}

impl<P: Platform> Control<P> {
    pub fn stop(&mut self, now: Time) {
        if self.shutdown.is_none() {
            self.shutdown = Some(Shutdown {
                step: Step::Finishing,
                began: now,
                unanswered: BTreeSet::new(),
                failed: BTreeSet::new(),
            });
            self.listeners.close_sockets();
            self.fabric.stop();
            self.cores.iter_mut().for_each(|core| core.send(ToCore::Stop));
            self.close_all(|stage| stage == Stage::Placed);
            self.stop_controllers();
        }
    }

    /// `Some` once the process may exit. An error says which disks may not hold all that was written.
    pub fn stopped(&self) -> Option<Result<(), String>> {
        let shutdown = self.shutdown.as_ref().filter(|shutdown| shutdown.step == Step::Stopped)?;
        let name = |&index: &u16| {
            let volume = &self.volumes[usize::from(index)].settings;
            format!(
                "volume {} ({})",
                volume.name,
                volume.path().map(tiderace_config::text::printable_path).unwrap_or_default()
            )
        };
        let leaving = (0..).zip(&self.volumes).filter(|(_, state)| state.is_leaving()).map(|(index, _)| index);
        let held: BTreeSet<u16> = shutdown.unanswered.iter().copied().chain(leaving).collect();
        let stuck = held.iter().map(|volume| format!("the kernel is still holding I/O of {}", name(volume)));
        let failed = shutdown.failed.iter().map(|volume| format!("the last flush of {} failed", name(volume)));
        let problems: Vec<String> = stuck.chain(failed).collect();
        Some(if problems.is_empty() {
            Ok(())
        } else {
            Err(format!("{}; check the disk and the kernel log", problems.join("; ")))
        })
    }

    fn close_all(&mut self, chosen: impl Fn(Stage) -> bool) {
        let ids: Vec<_> =
            self.connections.iter().filter(|(_, record)| chosen(record.stage)).map(|(&id, _)| id).collect();
        ids.into_iter().for_each(|id| self.close(id, Cause::Shutdown));
    }

    pub(super) fn advance_shutdown(&mut self) -> Time {
        let Some(Shutdown { step, began, ref unanswered, .. }) = self.shutdown else { return Time::NEVER };
        let (done, limit, next) = match step {
            Step::Finishing => (
                self.connections.values().all(|record| record.stage != Stage::OnCore),
                FINISH_COMMANDS_BY,
                Step::Closing,
            ),
            Step::Closing => (self.connections.is_empty() && self.fabric.is_stopped(), CLOSE_BY, Step::Flushing),
            Step::Flushing => {
                let are_closed = unanswered.is_empty() && !self.volumes.iter().any(VolumeState::is_closing);
                (are_closed && self.holds.is_settled(), FLUSH_BY, Step::Stopped)
            }
            Step::Stopped => return Time::NEVER,
        };
        if !done && self.now < began + limit {
            return began + limit;
        }
        let mut flushing = BTreeSet::new();
        match next {
            Step::Closing => self.close_all(|_| true),
            Step::Flushing => {
                if !done {
                    tracing::warn!(
                        "an RDMA driver has not finished closing its connections or device; stopping all the same"
                    );
                }
                let needs_flush =
                    |info: &tiderace_bdev::VolumeInfo| info.online && info.has_write_cache() && !info.read_only;
                flushing.extend(
                    (0..)
                        .zip(&self.volumes)
                        .filter(|(_, setup)| needs_flush(&setup.volume.info))
                        .map(|(index, _)| index),
                );
                // A flush covers the writes of all cores.
                for volume in (0..).take(self.volumes.len()) {
                    if flushing.contains(&volume) {
                        self.cores[0].send(ToCore::Flush(volume));
                    } else {
                        self.close_disk(volume, Outage::Stopping);
                    }
                }
            }
            Step::Finishing | Step::Stopped => {}
        }
        if let Some(shutdown) = &mut self.shutdown {
            shutdown.step = next;
            shutdown.unanswered.append(&mut flushing);
        }
        self.now
    }

    pub(super) fn flushed(&mut self, volume: u16, durable: bool) {
        if let Some(shutdown) = &mut self.shutdown {
            shutdown.unanswered.remove(&volume);
            // A stale volume's flush is made, but never reported as durable.
            shutdown.failed.extend((!durable && !self.volumes[usize::from(volume)].is_stale()).then_some(volume));
        }
        self.close_disk(volume, if self.shutdown.is_some() { Outage::Stopping } else { Outage::Reopening });
    }
}
