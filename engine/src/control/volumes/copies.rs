//! Gates and pauses, by which a job copies or replaces a volume's file while it is served.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tiderace_bdev::copier::Gate;
use tiderace_bdev::{Identity, Volume};
use tiderace_rdma::Verbs;
use tiderace_reactor::Time;

use super::state::{Outage, Pause};
use super::table::Volumes;
use crate::control::cores::Cores;

/// Hosts give a command 30 s. While a volume is offline they are told to try again, or take another path.
const PAUSED_AT_MOST: Duration = Duration::from_secs(10);

/// Tells another thread when every core has a gate or a pause in force, and the disk has drained for it.
#[derive(Clone, Default)]
pub struct Receipt(Arc<AtomicBool>);

impl Receipt {
    pub fn is_signed(&self) -> bool {
        self.0.load(Ordering::SeqCst)
    }

    pub(super) fn sign(&self) {
        self.0.store(true, Ordering::SeqCst);
    }
}

impl Volumes {
    /// The slot of the volume with this identity, if its disk is open.
    pub fn open_slot(&self, identity: Identity) -> Option<u16> {
        let mut open = self.iter().filter(|(_, state)| state.has_open_disk() && !state.is_removed());
        open.find(|(_, state)| state.info().identity == identity).map(|(slot, _)| slot)
    }

    fn slot_with(&self, gate: &Arc<Gate>) -> Option<u16> {
        self.iter().map(|(slot, _)| slot).find(|&slot| self.policy(slot).gate.as_ref() == Some(gate))
    }

    /// `None` if that disk is no longer open, or has a gate already.
    pub fn add_gate<V: Verbs>(&mut self, volume: &Volume, gate: Arc<Gate>, cores: &mut Cores<V>) -> Option<Receipt> {
        let slot = self.open_slot(volume.info.identity)?;
        // A job that goes on after an upgrade has had it since before any host was served.
        if self.policy(slot).gate.as_ref() == Some(&gate) {
            return Some(Receipt(Arc::new(true.into())));
        }
        let is_free = self.get(slot).volume().shares_data_with(volume) && self.policy(slot).gate.is_none();
        is_free.then(|| self.policies.set_copying(slot, Some(gate), false, cores))
    }

    /// Keeps all requests out of the disk that has this gate. `None` if none has.
    pub fn pause<V: Verbs>(&mut self, gate: &Arc<Gate>, cores: &mut Cores<V>, now: Time) -> Option<Receipt> {
        let slot = self.slot_with(gate)?;
        let deadline = now + PAUSED_AT_MOST;
        self.get_mut(slot).pause = Some(Pause { gate: gate.clone(), deadline });
        self.watch.end_pause.set_by(deadline);
        Some(self.policies.set_copying(slot, Some(gate.clone()), true, cores))
    }

    pub(super) fn close_overdue<V: Verbs>(&mut self, cores: &mut Cores<V>, now: Time) {
        for slot in self.all_slots() {
            match self.get(slot).pause.as_ref().map(|pause| pause.deadline) {
                Some(deadline) if now < deadline => self.watch.end_pause.set_by(deadline),
                Some(_) if self.policy(slot).paused => self.close_disk(slot, Outage::Overdue, cores, now),
                _ => {}
            }
        }
    }

    /// For a job that leaves the disk with this gate unfit to be served. It is opened afresh once the gate is removed.
    pub fn close_paused<V: Verbs>(&mut self, gate: &Arc<Gate>, cores: &mut Cores<V>, now: Time) {
        if let Some(slot) = self.slot_with(gate) {
            self.close_disk(slot, Outage::Overdue, cores, now);
        }
    }

    /// Also ends a pause.
    pub fn remove_gate<V: Verbs>(&mut self, gate: &Arc<Gate>, cores: &mut Cores<V>, now: Time) {
        if let Some(slot) = self.slot_with(gate) {
            self.end_copy(slot, cores);
        }
        for slot in self.all_slots() {
            if self.get_mut(slot).pause.take_if(|pause| pause.gate == *gate).is_some() {
                self.watch.reopen.set_by(now);
            }
        }
    }

    /// For a disk that is being closed. A copy that is not complete by now fails.
    pub(super) fn end_copy<V: Verbs>(&mut self, slot: u16, cores: &mut Cores<V>) {
        if let Some(gate) = &self.policy(slot).gate {
            gate.abandon();
            self.policies.set_copying(slot, None, false, cores);
        }
    }
}
