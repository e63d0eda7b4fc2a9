//! The volumes by slot, and each one's way from online to offline and back.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tiderace_bdev::backends::rbd::RbdBackend;
use tiderace_bdev::{DiskFault, Finding, Identity, Policy, Volume};
use tiderace_config as config;
use tiderace_rdma::Verbs;
use tiderace_reactor::Time;

use super::disks::{DiskDone, DiskJob, Reopened};
use super::output::{Output, VolumeChange};
use super::owners::Owners;
use super::policies::{ChangeRequest, Policies};
use super::state::{Outage, REOPEN_EVERY, Stage, VolumeSetup, VolumeState};
use super::watch::DiskWatch;
use crate::control::broadcast::Broadcasts;
use crate::control::cores::Cores;
use crate::control::event_log::Event;
use crate::control::ids::{ConnectionId, Round};
use crate::data::ToCore;

pub(in crate::control) struct Volumes {
    slots: Vec<VolumeState>,
    pub(super) policies: Policies,
    pub(super) watch: DiskWatch,
    /// By slot, each with what the volume was.
    replacements: Broadcasts<u16, Arc<Volume>>,
    is_stopping: bool,
    /// While an upgrade has them: what each slot had then. No disk is opened meanwhile.
    pub(super) offered: Option<Vec<Weak<Volume>>>,
    pub(super) group: Option<config::Group>,
    pub(super) owners: Owners,
    outputs: VecDeque<Output>,
}

impl Volumes {
    pub fn new() -> Self {
        Self {
            slots: Vec::new(),
            policies: Policies::default(),
            watch: DiskWatch::new(),
            replacements: Broadcasts::default(),
            is_stopping: false,
            offered: None,
            group: None,
            owners: Owners::new(),
            outputs: VecDeque::new(),
        }
    }

    /// `None` for a slot that has never been used.
    pub fn find(&self, slot: u16) -> Option<&VolumeState> {
        self.slots.get(usize::from(slot))
    }

    pub fn get(&self, slot: u16) -> &VolumeState {
        &self.slots[usize::from(slot)]
    }

    pub(super) fn get_mut(&mut self, slot: u16) -> &mut VolumeState {
        &mut self.slots[usize::from(slot)]
    }

    /// Every slot that has ever been used.
    pub fn iter(&self) -> impl Iterator<Item = (u16, &VolumeState)> {
        (0..).zip(&self.slots)
    }

    pub fn slot_count(&self) -> usize {
        self.slots.len()
    }

    pub(super) fn all_slots(&self) -> impl Iterator<Item = u16> + use<> {
        (0..).take(self.slots.len())
    }

    /// Whether a new volume may have this slot.
    pub fn is_slot_free(&self, slot: u16) -> bool {
        self.find(slot).is_none_or(|state| state.is_vacant() && self.policies.is_idle(slot))
    }

    pub fn policy(&self, slot: u16) -> &Policy {
        self.policies.of(slot)
    }

    pub fn next_output(&mut self) -> Option<Output> {
        if let Some((slot, swap)) = self.policies.next_save(|slot| self.slots[usize::from(slot)].info().identity) {
            let is_pooled = self.get(slot).settings.is_pooled();
            return Some(Output::Work(DiskJob::SaveReservations { slot, swap: swap.into(), is_pooled }));
        }
        self.outputs.pop_front().or_else(|| self.policies.next_output())
    }

    /// Behind all that the policies have put out so far, so that outputs leave in the order in which they came about.
    fn emit(&mut self, output: Output) {
        while let Some(earlier) = self.policies.next_output() {
            self.outputs.push_back(earlier);
        }
        self.outputs.push_back(output);
    }

    /// Gives a volume a free slot, before any host is shown it. The cores must have it already.
    pub fn add<V: Verbs>(
        &mut self,
        slot: u16,
        setup: VolumeSetup,
        settings: config::Volume,
        port_ids: &[u16],
        cores: &mut Cores<V>,
        now: Time,
    ) {
        let route = self.route(&settings);
        let mut state = VolumeState::new(setup.volume, setup.offline_reason, settings, now);
        state.is_elsewhere = route.elsewhere;
        let policy =
            Policy { reservations: setup.reservations, awaited: state.awaited_since.is_some(), ..Policy::default() };
        self.policies.start(slot, policy, &state.settings, &route, port_ids, cores);
        match self.slots.get_mut(usize::from(slot)) {
            Some(vacant) => *vacant = state,
            None => self.slots.push(state),
        }
    }

    /// Gives a volume new settings, and perhaps another size. Returns a volume that is now unused, to be freed.
    pub fn reconfigure<V: Verbs>(
        &mut self,
        slot: u16,
        settings: config::Volume,
        reshaped: Option<Arc<Volume>>,
        port_ids: &[u16],
        cores: &mut Cores<V>,
        now: Time,
    ) -> Option<Arc<Volume>> {
        let state = &mut self.slots[usize::from(slot)];
        let old_geometry = state.info().geometry;
        let unused = match reshaped {
            Some(new) if new.shares_data_with(&state.volume) => {
                cores.send_to_all(|| ToCore::Reshape(slot, new.clone()));
                Some(std::mem::replace(&mut state.volume, new))
            }
            // Its disk may have gone since, and is then measured when it returns.
            other => other,
        };
        state.settings = settings;
        let is_resized = state.info().geometry != old_geometry;
        self.reroute(slot, port_ids, is_resized, cores, now);
        unused
    }

    /// A volume has been given another file. It stays paused until its gate is removed.
    pub fn moved<V: Verbs>(&mut self, slot: u16, cores: &mut Cores<V>) {
        let state = self.get_mut(slot);
        if state.has_open_disk() {
            state.finding = Finding::Intact;
            state.offline_reason = None;
        }
        self.publish_state(slot, cores);
    }

    /// [`Self::cycle`] must follow, once no host can reach it.
    pub fn mark_removed(&mut self, slot: u16) {
        self.get_mut(slot).is_removed = true;
    }

    /// Has all volumes looked at in the next turn.
    pub fn look_again(&mut self, now: Time) {
        self.watch.check_soon(now);
        self.watch.reopen.set_by(now);
        self.watch.give_up.set_by(now);
    }

    /// Says when to call again if nothing else happens.
    pub fn advance<V: Verbs>(&mut self, offline_timeout: Duration, cores: &mut Cores<V>, now: Time) -> Time {
        if self.is_stopping {
            return self.policies.advance(cores, now);
        }
        if self.watch.begin_check(now) {
            self.check_disks();
        }
        if self.watch.end_pause.take_due(now) {
            self.close_overdue(cores, now);
        }
        if self.watch.reopen.take_due(now) && self.offered.is_none() {
            self.reopen_disks(now);
        }
        if self.watch.give_up.take_due(now) {
            self.give_up_on_disks(offline_timeout, cores, now);
        }
        self.watch.next_deadline().min(self.policies.advance(cores, now))
    }

    fn check_disks(&mut self) {
        if !self.slots.iter().any(|state| !state.is_vacant() && state.is_on_disk()) {
            self.watch.suspend_checks();
            return;
        }
        let open = self.all_slots().filter(|&slot| self.get(slot).has_open_disk()).collect();
        self.emit(Output::Work(DiskJob::CheckDisks(open)));
    }

    fn check_files(&mut self, file_system: u64, slots: Vec<u16>) {
        let has_begun = self.watch.begin_file_check(file_system);
        for &slot in &slots {
            self.get_mut(slot).is_unchecked = !has_begun;
        }
        if has_begun {
            let volumes = slots.into_iter().map(|slot| (slot, Arc::downgrade(&self.get(slot).volume))).collect();
            self.emit(Output::Work(DiskJob::CheckFiles { file_system, volumes }));
        }
    }

    fn reopen_disks(&mut self, now: Time) {
        for slot in self.all_slots() {
            let VolumeState { stage: Stage::Offline { retry_at }, pause: None, is_elsewhere: false, .. } =
                *self.get(slot)
            else {
                continue;
            };
            if now < retry_at {
                self.watch.reopen.set_by(retry_at);
            } else {
                self.get_mut(slot).stage = Stage::Opening;
                self.emit(Output::Work(DiskJob::Reopen(slot)));
            }
        }
    }

    fn give_up_on_disks<V: Verbs>(&mut self, offline_timeout: Duration, cores: &mut Cores<V>, now: Time) {
        for slot in self.all_slots() {
            let Some(deadline) = self.get(slot).give_up_at(offline_timeout) else { continue };
            if now < deadline {
                self.watch.give_up.set_by(deadline);
                continue;
            }
            let name = &self.get(slot).settings.name;
            let text = format!("volume {name} is still offline after offline_timeout; hosts now get errors");
            self.emit(Output::Event(Event::warning("volume_offline", text)));
            self.set_awaited(slot, false, cores, now);
        }
    }

    pub(super) fn set_awaited<V: Verbs>(&mut self, slot: u16, is_awaited: bool, cores: &mut Cores<V>, now: Time) {
        self.get_mut(slot).awaited_since = is_awaited.then_some(now);
        if is_awaited {
            self.watch.give_up.set_by(now);
        }
        self.publish_state(slot, cores);
    }

    fn publish_state<V: Verbs>(&mut self, slot: u16, cores: &mut Cores<V>) {
        let state = &self.slots[usize::from(slot)];
        self.policies.set_state(slot, state.is_stale(), state.awaited_since.is_some(), cores);
    }

    /// A worker has ended a job.
    pub fn job_done<V: Verbs>(&mut self, done: DiskDone, cores: &mut Cores<V>, now: Time) {
        match done {
            DiskDone::DisksChecked { gone, by_file_system } => {
                self.watch.end_check(now);
                for slot in gone {
                    let outage = if self.get(slot).settings.rbd().is_some() { Outage::Lost } else { Outage::Pulled };
                    self.close_disk(slot, outage, cores, now);
                }
                for (file_system, slots) in by_file_system {
                    self.check_files(file_system, slots);
                }
            }
            DiskDone::FilesChecked { file_system, findings } => {
                self.watch.end_file_check(file_system);
                for (slot, volume, finding) in findings {
                    self.act_on_finding(slot, &volume, finding, cores, now);
                }
            }
            DiskDone::Reopened(slot, Ok(Reopened { volume, reservations }))
                if !self.is_stopping && self.get(slot).wants(&volume) =>
            {
                if let Some(reservations) = reservations {
                    self.policies.take_over(slot, *reservations, cores);
                }
                self.replace(slot, volume, None, cores);
                self.set_awaited(slot, false, cores, now);
            }
            DiskDone::Reopened(slot, Ok(unwanted)) => self.have_closed(slot, unwanted.volume.into()),
            DiskDone::Reopened(slot, Err(reason)) => {
                let state = self.get(slot);
                // Nothing else would tell the log why a takeover does not end.
                if state.offline_reason.as_deref() == Some(Outage::Released.reason()) && !state.is_elsewhere {
                    let text = format!("volume {} is offline: {reason}", state.settings.name);
                    self.emit(Output::Event(Event::warning("volume_offline", text)));
                }
                self.get_mut(slot).offline_reason = Some(reason);
                self.wait_to_reopen(slot, now.next_multiple(REOPEN_EVERY));
            }
            DiskDone::Closed(slot) => {
                self.get_mut(slot).finding = Finding::Intact;
                self.publish_state(slot, cores);
                // Hosts' commands are held during a reopening, so that does not wait.
                let is_reopening = self.get(slot).outage.is_some_and(Outage::is_seamless);
                self.wait_to_reopen(slot, if is_reopening { now } else { now.next_multiple(REOPEN_EVERY) });
            }
            DiskDone::ExtentMapped { core, number, extent } => {
                cores.send(core, ToCore::ControlReply(number, Ok(Some(extent))));
            }
            DiskDone::ReservationsSaved(slot, outcome) => {
                self.policies.saved(slot, &self.slots[usize::from(slot)].settings.name, outcome, cores, now);
            }
        }
    }

    fn act_on_finding<V: Verbs>(
        &mut self,
        slot: u16,
        checked: &Weak<Volume>,
        finding: Finding,
        cores: &mut Cores<V>,
        now: Time,
    ) {
        // Its file is being put away on purpose.
        if self.policy(slot).paused && finding != Finding::Cut {
            return;
        }
        let state = self.get_mut(slot);
        let is_current = checked.as_ptr() == Arc::as_ptr(&state.volume) && state.has_open_disk();
        if !is_current || state.is_removed || state.finding == finding {
            return;
        }
        if finding == Finding::Cut {
            self.close_disk(slot, Outage::Truncated, cores, now);
        } else {
            let event = state.note_finding(finding);
            self.emit(Output::Event(event));
            self.publish_state(slot, cores);
        }
    }

    pub fn note_fault(&mut self, fault: DiskFault, now: Time) {
        self.emit(Output::Event(self.get(fault.volume).describe_fault(fault)));
        // The disk may have been pulled.
        self.watch.check_soon(now);
    }

    /// Closes a volume that is stale or has a failed flush, for what is at its path to be opened.
    pub fn reopen<V: Verbs>(&mut self, identity: Identity, cores: &mut Cores<V>, now: Time) {
        let is_it = |&slot: &u16| self.get(slot).info().identity == identity && self.get(slot).needs_reopening();
        if let Some(slot) = self.all_slots().find(is_it) {
            self.cycle(slot, cores, now);
        }
    }

    /// Flushes and closes a volume's disk, to be opened afresh. A removed volume is let go of instead.
    pub fn cycle<V: Verbs>(&mut self, slot: u16, cores: &mut Cores<V>, now: Time) {
        // A paused volume that stays must acknowledge no write meanwhile. Its new file takes the flush.
        if self.get(slot).is_removed || !self.policy(slot).paused {
            self.end_copy(slot, cores);
        }
        let state = self.get(slot);
        match state.stage {
            Stage::Online if state.is_on_disk() && state.info().read_only => {
                self.close_disk(slot, Outage::Reopening, cores, now);
            }
            Stage::Online if state.is_on_disk() => flush(slot, cores),
            Stage::Online if state.is_removed => {
                self.replace(slot, state.stand_in(), Some(Outage::Reopening), cores);
            }
            Stage::Offline { .. } => {
                self.reshape_stand_in(slot, state.info().geometry, cores);
                self.wait_to_reopen(slot, now.next_multiple(REOPEN_EVERY));
            }
            _ => {}
        }
    }

    /// The flush before a disk's closing has ended.
    pub fn flushed<V: Verbs>(&mut self, slot: u16, cores: &mut Cores<V>, now: Time) {
        let outage = if self.is_stopping { Outage::Stopping } else { Outage::Reopening };
        self.close_disk(slot, outage, cores, now);
    }

    /// From now on, no disk is checked or opened.
    pub fn stop(&mut self) {
        self.is_stopping = true;
    }

    /// For a stop. Gives the volumes that are flushed first.
    pub fn close_all<V: Verbs>(&mut self, cores: &mut Cores<V>, now: Time) -> Vec<u16> {
        let mut flushing = Vec::new();
        for slot in self.all_slots() {
            if self.get(slot).needs_flush() {
                self.end_copy(slot, cores);
                flush(slot, cores);
                flushing.push(slot);
            } else {
                self.close_disk(slot, Outage::Stopping, cores, now);
            }
        }
        flushing
    }

    /// Takes a volume offline, if it has an open disk.
    pub(super) fn close_disk<V: Verbs>(&mut self, slot: u16, outage: Outage, cores: &mut Cores<V>, now: Time) {
        let state = self.get_mut(slot);
        if !state.has_open_disk() {
            return;
        }
        state.outage = Some(outage);
        if outage == Outage::Stopping
            && let Some(image) = RbdBackend::of(&state.volume)
        {
            // No host waits for them any more, and the next holder fences them.
            image.abandon();
        }
        let stand_in = state.stand_in();
        let is_awaited = outage.keeps_data_of(&state.volume) && !state.is_stale() && !state.is_removed;
        self.set_awaited(slot, is_awaited, cores, now);
        self.replace(slot, stand_in, Some(outage), cores);
        // Afterwards, so that no request which a pause has held enters the disk.
        self.end_copy(slot, cores);
    }

    /// Gives the cores a stand-in for an outage, or else the disk that has come back.
    fn replace<V: Verbs>(&mut self, slot: u16, volume: Volume, outage: Option<Outage>, cores: &mut Cores<V>) {
        let state = &mut self.slots[usize::from(slot)];
        state.offline_reason = outage.map(|outage| outage.reason().into());
        if !state.is_removed && !self.is_stopping {
            let name = &state.settings.name;
            let event = match &state.offline_reason {
                Some(_) if outage == Some(Outage::Released) => {
                    Event::info("volume_standby", format!("volume {name} is no longer served by this gateway"))
                }
                Some(reason) => Event::warning("volume_offline", format!("volume {name} is offline: {reason}")),
                None => Event::info("volume_online", format!("volume {name} is online")),
            };
            self.emit(Output::Event(event));
        }
        let state = &mut self.slots[usize::from(slot)];
        let is_takeover = volume.info.online && std::mem::take(&mut state.was_elsewhere);
        let is_seamless = state.outage.is_some_and(Outage::is_seamless)
            && !is_takeover
            && state.awaited_since.is_some()
            && volume.info.geometry == state.info().geometry;
        let old = std::mem::replace(&mut state.volume, Arc::new(volume));
        state.stage = Stage::Replacing { was_online: old.info.online };
        let message = |_| ToCore::Replace { index: slot, volume: state.volume.clone(), is_seamless };
        self.replacements.send(cores.all(), slot, old, message);
        if state.info().online {
            self.emit(Output::Changed(VolumeChange::Returned(slot)));
        }
    }

    /// One core has let go of what the volume was.
    pub fn replaced<V: Verbs>(&mut self, slot: u16, cores: &mut Cores<V>, now: Time) {
        let Some(old) = self.replacements.acknowledge(&slot) else { return };
        let state = self.get_mut(slot);
        state.stage = Stage::Online;
        if old.info.online {
            // Its last requests have ended only now.
            if state.outage.is_some_and(|outage| !outage.keeps_data_of(&old)) {
                self.set_awaited(slot, false, cores, now);
            }
            self.have_closed(slot, old);
        } else if state.is_removed {
            self.cycle(slot, cores, now);
        } else if state.is_elsewhere {
            self.close_disk(slot, Outage::Released, cores, now);
        }
    }

    fn have_closed(&mut self, slot: u16, disk: Arc<Volume>) {
        self.get_mut(slot).stage = Stage::Closing;
        self.emit(Output::Work(DiskJob::Close(slot, disk)));
    }

    /// Retries are at multiples of [`REOPEN_EVERY`], so that many offline volumes cost one pass over the list.
    pub(super) fn wait_to_reopen(&mut self, slot: u16, retry_at: Time) {
        let state = self.get_mut(slot);
        if state.is_removed {
            state.stage = Stage::Vacant;
        } else {
            state.stage = Stage::Offline { retry_at };
            self.watch.reopen.set_by(retry_at);
        }
    }

    /// Answers the control request with this number, once a worker has asked the disk.
    pub fn map_extent(&mut self, slot: u16, offset: u64, core: usize, number: u32) {
        let volume = self.get(slot).volume.clone();
        self.emit(Output::Work(DiskJob::MapExtent { slot, volume, offset, core, number }));
    }

    pub fn change_policy<V: Verbs>(&mut self, slot: u16, request: ChangeRequest, cores: &mut Cores<V>, now: Time) {
        self.policies.request_change(slot, request, cores, now);
    }

    /// One core has the policy of this round.
    pub fn policy_in_force<V: Verbs>(&mut self, round: Round, cores: &mut Cores<V>) {
        self.policies.acknowledge(round, cores);
    }

    /// Ends what a reset of the volume ends.
    pub fn reset<V: Verbs>(&mut self, slot: u16, cores: &mut Cores<V>) {
        self.policies.reset(slot, cores);
    }

    /// A connection's core has dropped its commands.
    pub fn connection_left<V: Verbs>(&mut self, id: ConnectionId, cores: &mut Cores<V>) {
        self.policies.connection_left(id, cores);
    }
}

/// One core's flush covers the writes of all.
fn flush<V: Verbs>(slot: u16, cores: &mut Cores<V>) {
    cores.send(0, ToCore::Flush(slot));
}
