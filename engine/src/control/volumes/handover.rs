//! The volumes' part in an upgrade. Their disks pass on while hosts are served, and so must not change until it ends.

use std::sync::Arc;

use tiderace_bdev::{Policy, Registrant, Reservations};
use tiderace_handover as handover;
use tiderace_rdma::Verbs;
use tiderace_reactor::Time;

use super::Volumes;
use super::state::{Outage, Stage, VolumeState};
use crate::control::cores::Cores;
use crate::control::ids::ConnectionId;
use crate::state::{decode_reservations, encode_reservations};

/// A hand-over never outlives its boot.
const ANY_BOOT: &str = "";

fn is_settled(state: &VolumeState) -> bool {
    match state.stage {
        Stage::Online => !state.is_removed && state.pause.is_none(),
        // Hosts would have to wait for the whole upgrade.
        Stage::Offline { .. } => {
            state.pause.is_none() && !(state.outage == Some(Outage::Reopening) && state.awaited_since.is_some())
        }
        Stage::Vacant => true,
        Stage::Replacing { .. } | Stage::Closing | Stage::Opening => false,
    }
}

impl Volumes {
    /// An error names a volume that is being opened or closed.
    pub fn offer(&mut self) -> Result<(), String> {
        if let Some((_, state)) = self.iter().find(|(_, state)| !is_settled(state)) {
            let what = state.waits_for().unwrap_or("its disk");
            return Err(format!(
                "volume {} is waiting for {what}; see `tiderace status`, and try again",
                state.settings.name
            ));
        }
        self.offered = Some(self.iter().map(|(_, state)| Arc::downgrade(&state.volume)).collect());
        Ok(())
    }

    pub fn check_as_offered(&self) -> Result<(), String> {
        let offered = self.offered.as_ref().ok_or("the upgrade has been given up")?;
        let has_changed = |(slot, state): &(u16, &VolumeState)| {
            offered.get(usize::from(*slot)).is_none_or(|volume| volume.as_ptr() != Arc::as_ptr(&state.volume))
        };
        match self.iter().find(has_changed) {
            Some((_, state)) => Err(format!("volume {} has gone offline meanwhile; try again", state.settings.name)),
            None => Ok(()),
        }
    }

    pub fn is_offered(&self) -> bool {
        self.offered.is_some()
    }

    pub fn end_offer(&mut self, now: Time) {
        if self.offered.take().is_some() {
            self.watch.reopen.set_by(now);
        }
    }

    /// Whether some reservations are being stored.
    pub fn is_saving(&self) -> bool {
        self.policies.is_saving()
    }

    /// Without what the cores know of it.
    pub fn save(&self, slot: u16, now: Time) -> handover::VolumeState {
        let state = self.get(slot);
        // The next process has to open it afresh.
        let is_open_image = state.info().online && state.settings.rbd().is_some();
        let policy = self.policy(slot);
        let encode = || {
            String::from_utf8(encode_reservations(state.info().identity, &policy.reservations, ANY_BOOT))
                .expect("JSON is text")
        };
        let mut saved = handover::VolumeState {
            reservations: (policy.reservations != Reservations::default()).then(encode),
            reservations_lost: policy.reservations.lost,
            reservations_in_doubt: self.policies.is_in_doubt(slot),
            reserved_by: self.policies.reserving_connection(slot),
            write_protected: policy.write_protected,
            is_stale: state.is_stale(),
            offline_reason: state.offline_reason.clone().filter(|_| !state.info().online),
            awaited_since_at_ns: state.awaited_since.or(is_open_image.then_some(now)).map(Time::as_nanos),
            ..handover::VolumeState::default()
        };
        state.volume.save_disk_state(&mut saved);
        saved
    }

    /// `holder` is the connection that has it by SCSI's RESERVE.
    pub fn restore<V: Verbs>(
        &mut self,
        slot: u16,
        saved: &handover::VolumeState,
        holder: Option<(ConnectionId, Registrant)>,
        cores: &mut Cores<V>,
    ) -> Result<(), String> {
        let state = self.get_mut(slot);
        state.volume.restore_disk_state(saved);
        if !state.info().online {
            state.offline_reason.clone_from(&saved.offline_reason);
            state.awaited_since = saved.awaited_since_at_ns.map(Time::from_nanos);
            if state.settings.rbd().is_some() {
                state.outage = Some(Outage::Released);
                state.was_elsewhere = false;
                state.stage = Stage::Offline { retry_at: Time::ZERO };
                state.offline_reason.get_or_insert(Outage::Released.reason().into());
            }
        }
        if saved.is_stale
            && let Some(finding) = state.volume.stale_finding()
        {
            state.note_finding(finding);
        }
        let decoded = saved
            .reservations
            .as_ref()
            .map(|text| decode_reservations(state.info().identity, text.as_bytes(), ANY_BOOT));
        let reservations = decoded
            .transpose()
            .map_err(|why| format!("cannot read the reservations of volume {}: {why}", state.settings.name))?;
        let (connection, reserved_by) = holder.unzip();
        let policy = Policy {
            reservations: Reservations { lost: saved.reservations_lost, ..reservations.unwrap_or_default() },
            reserved_by,
            write_protected: saved.write_protected,
            stale: state.is_stale(),
            awaited: state.awaited_since.is_some(),
            ..self.policy(slot).clone()
        };
        self.policies.resume(slot, policy, connection, saved.reservations_in_doubt, cores);
        Ok(())
    }
}
