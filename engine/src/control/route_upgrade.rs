//! Routes the steps of an upgrade in the process that is to be replaced: its offer, its pause, and its leaving.

use std::sync::Arc;

use tiderace_bdev::Volume;
use tiderace_config::format_size;
use tiderace_reactor::{Cause, Time, Workers};
use tiderace_tcp::Network;

use super::handshakes::Handshakes;
use super::holds::Holds;
use super::ids::Round;
use super::listener_table::ListenerSettings;
use super::pause::{AT_REST_WITHIN, Pause, PauseOutcome, Step};
use super::{Control, Done, Platform};
use crate::data::{Detached, Obstacle, ToCore, UnreadBudget};

const STOPPING: &str = "the target is stopping";

impl<P: Platform> Control<P> {
    /// The config's volumes, which must stay as they are until [`Self::leave`] or [`Self::resume`]. No disk is opened meanwhile.
    ///
    /// An error says what is changing now.
    pub fn offer_volumes(&mut self) -> Result<Vec<Arc<Volume>>, String> {
        if self.shutdown.is_some() {
            return Err(STOPPING.into());
        }
        if !self.revisions.are_all_confirmed() {
            return Err("a data core has not taken the last change; see `tiderace status`".into());
        }
        if let Some((slot, _)) = self.volumes.iter().find(|&(slot, _)| self.reports.volume_counters(slot).stuck) {
            return Err(self.describe(0, Obstacle::Disk { volume: Some(slot) }));
        }
        self.volumes.offer()?;
        Ok(self.catalog.volume_slots().iter().map(|&slot| self.volumes.get(slot).volume().clone()).collect())
    }

    pub fn tcp_listeners(&self) -> impl Iterator<Item = (&ListenerSettings, &<P::Network as Network>::Listener)> {
        self.listeners.sockets().map(|(index, socket)| (self.catalog.listeners().get(index).settings(), socket))
    }

    pub fn tcp_connections(&self) -> usize {
        self.connections.count_over_tcp()
    }

    pub fn open_rdma_devices(&self) -> Vec<u32> {
        self.fabric.open_devices()
    }

    /// An error names a volume that is no longer as it was offered.
    pub fn check_offer(&self) -> Result<(), String> {
        self.volumes.check_as_offered()
    }

    /// For `status`.
    pub(super) fn upgrade_waits_for(&self) -> Option<&'static str> {
        match self.pause.as_ref().map(|pause| pause.step) {
            None => self.volumes.is_offered().then_some("the new process to get ready"),
            Some(Step::Draining) => Some("open commands to end"),
            Some(Step::Detaching | Step::Still) => Some("the new process to take the connections"),
            Some(Step::Left) => None,
        }
    }

    /// Follows [`Self::offer_volumes`]. New connections wait in the kernel from now on.
    pub fn pause_hosts(&mut self, most_unread_bytes: u64, now: Time) -> Result<PauseOutcome, String> {
        if self.shutdown.is_some() {
            return Err(STOPPING.into());
        }
        self.volumes.check_as_offered()?;
        // Or a command could wait for seconds. Only those that are open get through, until a core gives the pause up.
        self.cores.send_to_all(|| ToCore::Limits(None));
        let (pause, outcome) = Pause::begin(UnreadBudget::new(most_unread_bytes), &mut self.cores, now);
        self.pause = Some(pause);
        Ok(outcome)
    }

    /// Takes everything back, from any step before [`Self::leave`].
    pub fn resume(&mut self, now: Time) {
        self.volumes.end_offer(now);
        let Some(pause) = self.pause.take_if(|pause| pause.step != Step::Left) else { return };
        self.io_limits.update(&self.catalog, &mut self.cores);
        for (core, connections) in pause.detached.into_iter().enumerate() {
            self.cores.send(core, ToCore::Resume(connections));
        }
        if pause.must_stop {
            self.stop(now);
        }
    }

    fn give_up_pause(&mut self, why: String) {
        if let Some(pause) = &mut self.pause {
            pause.report(Err(why));
        }
        self.resume(self.now);
    }

    /// Says whether the stop must wait, because the next process may be about to serve, or does.
    pub(super) fn defers_stop(&mut self) -> bool {
        match &mut self.pause {
            None => false,
            Some(Pause { step: Step::Draining, .. }) => {
                self.give_up_pause(STOPPING.into());
                false
            }
            Some(pause) => {
                pause.must_stop = true;
                true
            }
        }
    }

    /// Says when to call again if nothing else happens.
    pub(super) fn advance_pause(&mut self) -> Time {
        let Some(pause) = &mut self.pause else { return Time::NEVER };
        let deadline = pause.deadline();
        let are_cores_at_rest = pause.step == Step::Draining && pause.are_cores_at_rest(&mut self.cores);
        let is_saving = self.volumes.is_saving() || self.holds.is_saving();
        if are_cores_at_rest && !is_saving {
            self.detach();
        } else if self.now >= deadline {
            let why = if is_saving {
                "the state folder or a pool does not take a write; check its disk"
            } else {
                "a data core does not answer; see `tiderace status`"
            };
            self.give_up_pause(why.into());
        }
        self.pause.as_ref().map_or(Time::NEVER, Pause::deadline)
    }

    fn detach(&mut self) {
        if let Err(why) = self.volumes.check_as_offered() {
            self.give_up_pause(why);
            return;
        }
        self.request_reports();
        self.holds.note_all_seen(self.now);
        if let Some(pause) = &mut self.pause {
            pause.detach(|core| self.connections.placements().slot_count(core), &mut self.cores);
        }
    }

    pub(super) fn core_at_rest(&mut self, round: Round) {
        if let Some(pause) = &mut self.pause {
            pause.note_at_rest(round);
        }
    }

    pub(super) fn core_restless(&mut self, core: usize, round: Round, obstacle: Obstacle) {
        if self.pause.as_ref().is_some_and(|pause| pause.awaits(round)) {
            self.give_up_pause(self.describe(core, obstacle));
        }
    }

    fn describe(&self, core: usize, obstacle: Obstacle) -> String {
        let seconds = AT_REST_WITHIN.as_secs();
        let connection_in = |slot| self.connections.get(self.connections.placements().occupant(core, slot));
        let name_of = |slot| &self.volumes.get(slot).settings().name;
        let fix = |slot| format!("try again, or run `tiderace connection drop {}` first", connection_in(slot).id());
        match obstacle {
            Obstacle::Commands { connection: slot, volume } => {
                let on_volume = volume.map(|it| format!(" on volume {}", name_of(it))).unwrap_or_default();
                format!(
                    "{} has not finished its commands{on_volume} within {seconds} s; {}",
                    connection_in(slot),
                    fix(slot)
                )
            }
            Obstacle::Unread { most_bytes, culprit } => {
                let most = format_size(most_bytes >> 10 << 10);
                let rest = culprit.map_or("; try again when they are less busy".into(), |slot| {
                    format!(", many of them on {}; {}", connection_in(slot), fix(slot))
                });
                format!("hosts have sent more new commands in the pause than the {most} that can be kept{rest}")
            }
            Obstacle::Disk { volume: Some(slot) } => {
                format!("the disk of volume {} does not answer; mend it, and try again", name_of(slot))
            }
            Obstacle::Disk { volume: None } => {
                format!("data core {core} has not finished its work within {seconds} s; try again")
            }
        }
    }

    pub(super) fn core_detached(&mut self, core: usize, connections: Detached<P::Verbs>) {
        if let Some(pause) = self.pause.as_mut().filter(|pause| pause.step == Step::Detaching) {
            pause.note_detached(core, connections);
            return;
        }
        // The pause was given up meanwhile, so they may have missed a notice.
        let ids =
            Vec::from_iter(connections.iter().map(|(slot, _)| self.connections.placements().occupant(core, *slot)));
        self.cores.send(core, ToCore::Resume(connections));
        for id in ids {
            self.close(id, Cause::Refused("its core did not answer during an upgrade"));
        }
    }

    /// The next process serves. This one closes its listeners, and never touches a disk or a TCP connection again.
    pub fn leave(&mut self) {
        if let Some(pause) = &mut self.pause {
            pause.step = Step::Left;
            pause.detached.clear();
        }
        self.listeners.close_sockets();
        self.handshakes = Handshakes::default();
        self.holds = Holds::default();
        self.fabric.stop();
    }

    pub fn has_released_rdma_ports(&self) -> bool {
        self.fabric.are_listeners_closed()
    }

    /// Follows [`Self::leave`], once the next process listens.
    pub fn close_rdma_connections(&mut self) {
        for id in self.connections.ids(|connection| connection.arrival().rdma.is_some()) {
            self.close(id, Cause::Upgraded);
        }
    }

    pub fn has_closed_rdma(&self) -> bool {
        self.fabric.is_stopped()
    }

    /// A turn from [`Step::Detaching`] on. Whatever workers and timers have to say of volumes and hosts waits.
    pub(super) fn turn_while_still(&mut self) -> Time {
        let mut next = if self.poll_cores() { self.now } else { Time::NEVER };
        let is_standing_by = self.fabric.are_listeners_held() && self.upgraded.is_none();
        if is_standing_by || self.pause.as_ref().is_some_and(|pause| pause.step == Step::Left) {
            while let Some(done) = self.workers.next_result() {
                if let Done::Fabric(done) = done {
                    self.fabric.done(done, self.now);
                }
            }
            self.fabric.poll_events(self.now);
            next = next.min(self.advance_fabric());
        }
        next
    }
}
