//! Who may do what to a volume, by which path and name. The control core changes it, and each core has a copy.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::copier::Gate;
use crate::{Caller, Failure, Labels, PathState, Registrant, Request, Reservations, Sharing};

/// What a command does, as far as reservations and paths care (SPC-4, 5.13.1 and 5.15.2).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Reads the volume's size, or changes a reservation, which has rules of its own.
    Inspect,
    /// Asks whether the volume is ready.
    Probe,
    ReadReservations,
    ReadSettings,
    ChangeSettings,
    Read,
    Flush,
    Write,
}

#[derive(Clone, Debug)]
pub enum Change {
    Reservations(Request),
    /// SCSI's older kind of reservation, which lasts until its host leaves or anyone resets the volume.
    ReserveUnit,
    ReleaseUnit,
    ModeSettings(ModeSettings),
}

/// What a SCSI host sets for all hosts. `None` stays as it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ModeSettings {
    pub write_protected: Option<bool>,
    pub write_through: Option<bool>,
}

/// What a change has done to a registrant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    RegistrationPreempted,
    ReservationReleased,
    ReservationPreempted,
    SettingsChanged,
    Resized,
    PathsChanged,
}

/// What hosts are to be told of a change.
#[derive(Clone, Debug, Default)]
pub struct PolicyEvent {
    pub(crate) notices: BTreeMap<Registrant, Notice>,
    /// All others are told that settings have changed.
    settings_changed_by: Option<Registrant>,
    for_all: Option<Notice>,
    /// Those whose registration was preempted also lose their commands.
    pub aborts: bool,
    /// The policy is in force only once the requests that it would have kept out have left the disk.
    pub drains: bool,
}

impl PolicyEvent {
    pub fn for_all(notice: Notice) -> Self {
        Self { for_all: Some(notice), ..Self::default() }
    }

    /// For changes that another gateway has made, the last of them for the registrant that displays as `by`.
    pub fn between(old: &Reservations, new: &Reservations, by: &str, aborts: bool) -> Self {
        let mut event = Self::default();
        let is_released = old.reservation.as_ref().is_some_and(|it| {
            it.terms.sharing != Sharing::None && new.reservation.as_ref().is_none_or(|now| now.terms != it.terms)
        });
        for registrant in old.keys.keys().filter(|registrant| registrant.to_string() != by) {
            if !new.keys.contains_key(registrant) {
                event.notices.insert(registrant.clone(), Notice::RegistrationPreempted);
                event.aborts = aborts;
            } else if is_released {
                event.notices.insert(registrant.clone(), Notice::ReservationReleased);
            }
        }
        event.for_all = (old.write_through != new.write_through).then_some(Notice::SettingsChanged);
        event
    }

    pub fn draining() -> Self {
        Self { drains: true, ..Self::default() }
    }

    pub fn notice_for(&self, registrant: &Registrant) -> Option<Notice> {
        let settings = self.settings_changed_by.as_ref().is_some_and(|other| other != registrant);
        self.notices.get(registrant).copied().or(settings.then_some(Notice::SettingsChanged)).or(self.for_all)
    }

    pub fn aborts_commands_of(&self, registrant: &Registrant) -> bool {
        self.aborts && self.notice_for(registrant) == Some(Notice::RegistrationPreempted)
    }

    pub fn is_empty(&self) -> bool {
        self.notices.is_empty() && self.settings_changed_by.is_none() && self.for_all.is_none()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    pub reservations: Reservations,
    /// By [`Change::ReserveUnit`].
    pub reserved_by: Option<Registrant>,
    pub write_protected: bool,
    /// Its file has been deleted or replaced, so nothing that is written to it would last.
    pub stale: bool,
    /// It is offline, and hosts are to wait for it.
    pub awaited: bool,
    /// Another gateway may serve it.
    pub elsewhere: bool,
    /// By the config. No host can turn the cache on.
    pub write_cache_forbidden: bool,
    /// A preempted host's writes are still in the disk, so nothing else may enter it.
    pub unsettled: bool,
    /// Its file is about to be replaced, so no request may enter it.
    pub paused: bool,
    /// While it is being copied.
    pub gate: Option<Arc<Gate>>,
    /// By port id. Any other port is optimized.
    pub paths: BTreeMap<u16, PathState>,
    pub labels: Arc<Labels>,
    /// What SCSI hosts are told in place of the disk's own.
    pub physical_block_size: Option<u32>,
}

impl Policy {
    pub fn path(&self, port: u16) -> PathState {
        self.paths.get(&port).copied().unwrap_or_default()
    }

    #[inline]
    pub fn writes_through(&self) -> bool {
        self.write_cache_forbidden || self.reservations.write_through
    }

    /// Whether [`Self::admits`] can say no.
    pub(crate) fn restricts(&self) -> bool {
        self.reservations.reservation.is_some()
            || self.reservations.lost
            || self.reserved_by.is_some()
            || self.write_protected
            || self.stale
            || self.paths.values().any(|state| matches!(state, PathState::Standby | PathState::Unavailable))
    }

    pub fn admits(&self, caller: &Caller, access: Access) -> Result<(), Failure> {
        use Access::{ChangeSettings, Flush, Inspect, Probe, Read, ReadReservations, ReadSettings, Write};
        let is_shut_out = |writes: bool| {
            let reservation = self.reservations.reservation.as_ref();
            reservation.is_some_and(|it| writes || it.terms.exclusive) && !self.reservations.favours(&caller.registrant)
        };
        Err(match (self.path(caller.port), access) {
            (PathState::Unavailable, _) => Failure::PathUnavailable,
            (PathState::Standby, Probe | Read | Flush | Write) => Failure::PathStandby,
            (_, Inspect) => return Ok(()),
            (_, ReadReservations) if self.reserved_by.is_some() => Failure::Conflict,
            _ if self.reserved_by.as_ref().is_some_and(|holder| *holder != caller.registrant) => Failure::Conflict,
            (_, ReadReservations | ChangeSettings | Read | Flush | Write) if self.reservations.lost => {
                Failure::ReservationsLost
            }
            (_, ReadSettings | Read) if is_shut_out(false) => Failure::Conflict,
            (_, ChangeSettings | Flush | Write) if is_shut_out(true) => Failure::Conflict,
            (_, Flush | Write) if self.stale => Failure::WriteProtected,
            (_, Write) if self.write_protected => Failure::WriteProtected,
            _ => return Ok(()),
        })
    }

    /// The policy after a change.
    pub fn changed(&self, caller: &Caller, change: Change) -> Result<(Self, PolicyEvent), Failure> {
        let mut next = self.clone();
        let mut event = PolicyEvent::default();
        let registrant = &caller.registrant;
        let is_anothers = self.reserved_by.as_ref().is_some_and(|holder| holder != registrant);
        match change {
            // These end with the process that has them, and so must be made where the volume is served.
            Change::ReserveUnit if self.elsewhere => return Err(Failure::PathStandby),
            Change::ModeSettings(ModeSettings { write_protected: Some(true), .. }) if self.elsewhere => {
                return Err(Failure::PathStandby);
            }
            Change::Reservations(_) if self.reserved_by.is_some() => return Err(Failure::Conflict),
            Change::Reservations(request) => event = next.reservations.apply(caller, request)?,
            Change::ModeSettings(asked) => {
                self.admits(caller, Access::ChangeSettings)?;
                next.write_protected = asked.write_protected.unwrap_or(self.write_protected);
                next.reservations.write_through = asked.write_through.unwrap_or(self.reservations.write_through);
                let differs =
                    next.write_protected != self.write_protected || next.writes_through() != self.writes_through();
                event.settings_changed_by = differs.then(|| registrant.clone());
            }
            // These two succeed and do nothing for a host that a persistent reservation favours (SPC-4, 5.13.3).
            _ if self.reservations.favours(registrant) => {}
            _ if self.reservations.lost => return Err(Failure::ReservationsLost),
            _ if !self.reservations.keys.is_empty() => return Err(Failure::Conflict),
            Change::ReserveUnit if is_anothers => return Err(Failure::Conflict),
            Change::ReserveUnit => next.reserved_by = Some(registrant.clone()),
            Change::ReleaseUnit if is_anothers => {}
            Change::ReleaseUnit => next.reserved_by = None,
        }
        Ok((next, event))
    }
}
