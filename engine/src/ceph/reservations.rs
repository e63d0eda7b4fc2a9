//! A volume's reservations lie in its record, where any gateway changes them by compare-and-swap.

use std::thread;
use std::time::{Duration, Instant};

use tiderace_bdev::{Identity, Reservations};
use tiderace_config::{self as config, Config};
use tiderace_group::{Record, ReservationChange};

use super::{Ceph, CephError, Message};
use crate::control::{ReservationSwap, StoredReservations, Swapped};
use crate::state::{decode_reservations, encode_reservations};

/// They outlast a boot, since another gateway has another.
const ANY_BOOT: &str = "";
/// Long enough for a dead holder to be replaced, and shorter than the control core waits.
const CONFIRMED_WITHIN: Duration = Duration::from_secs(8);
const CONFIRM_RETRY: Duration = Duration::from_millis(100);

/// If they cannot be read, no host may use the volume.
pub fn stored_reservations(record: &Record) -> StoredReservations {
    let Some(ReservationChange { serial, state, by, aborts }) = &record.reservations else {
        return StoredReservations::default();
    };
    let decoded = decode_reservations(Identity(record.uuid.into_bytes()), state.as_bytes(), ANY_BOOT);
    let reservations = decoded.unwrap_or(Reservations { lost: true, ..Reservations::default() });
    StoredReservations { reservations, serial: *serial, by: by.clone(), aborts: *aborts }
}

/// For the record of the volume with this identity, as its first change.
pub fn change_to(identity: Identity, reservations: &Reservations) -> ReservationChange {
    let state = String::from_utf8(encode_reservations(identity, reservations, ANY_BOOT)).expect("JSON is text");
    ReservationChange { serial: 1, state, by: String::new(), aborts: false }
}

impl Ceph {
    /// A change is made only once the gateway that serves the volume has it in force.
    pub fn swap_reservations(
        &self,
        config: &Config,
        volume: &config::Volume,
        swap: &ReservationSwap,
    ) -> Result<Swapped, CephError> {
        let mut found = self.find_volume(config, volume)?;
        let address = found.client.address.clone();
        let mut outcome = None;
        found.update(|record| {
            let stored = stored_reservations(record);
            let serial = stored.serial.saturating_add(1);
            let is_held_here = record.holder.as_ref().is_some_and(|holder| holder.client == address);
            outcome = if record.uuid.into_bytes() != swap.identity.0 || !(is_held_here || config.group.is_some()) {
                None
            } else if stored.reservations != swap.before {
                Some(Swapped::Outdated(stored.into()))
            } else if swap.after == swap.before {
                Some(Swapped::Made { serial: stored.serial, is_confirmed: true })
            } else {
                record.reservations = Some(ReservationChange {
                    serial,
                    by: swap.by.clone(),
                    aborts: swap.aborts,
                    ..change_to(swap.identity, &swap.after)
                });
                Some(Swapped::Made { serial, is_confirmed: true })
            };
        })?;
        let outcome = outcome.ok_or_else(|| CephError::Refused("the volume is offline".into()))?;
        let (Swapped::Made { serial, .. }, Some(_)) = (&outcome, &config.group) else { return Ok(outcome) };

        // Any later holder has read it.
        let holder = found.record.holder.clone().filter(|holder| holder.seat != self.seat());
        let deadline = Instant::now() + CONFIRMED_WITHIN;
        loop {
            let seats = self.ask_group(config, &Message::Changed(volume.name.clone()));
            let is_confirmed = holder.as_ref().is_none_or(|holder| {
                seats.contains(&holder.seat)
                    || found.update(|_| {}).is_ok() && found.record.holder.as_ref() != Some(holder)
            });
            if is_confirmed || Instant::now() >= deadline {
                return Ok(Swapped::Made { serial: *serial, is_confirmed });
            }
            thread::sleep(CONFIRM_RETRY);
        }
    }
}
