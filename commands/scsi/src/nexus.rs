//! An I_T nexus, which is one host's view of a target: its logical units, and their unit attentions.

use std::sync::Arc;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;

use tiderace_bdev::{Caller, Notice, PolicyEvent};
use tiderace_reactor::wide;

use crate::command::Command;
use crate::copy;
use crate::hold::{self, HOLD_BITS, Scan};
use crate::lun::{Lun, Unit};
use crate::sense::Sense;

/// The port that a host reaches the target through.
#[derive(Clone, Debug, Default)]
pub struct TargetPort {
    /// SPC's protocol identifier.
    pub protocol: u8,
    pub version_descriptor: u16,
    pub relative_id: u16,
    /// Each under 252 bytes.
    pub port_name: String,
    pub device_name: String,
}

/// An event that a host gets in place of its next command's result, most important first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum UnitAttention {
    PowerOn,
    Reset,
    RegistrationPreempted,
    ReservationPreempted,
    ReservationReleased,
    SettingsChanged,
    Resized,
    PathsChanged,
    LunsChanged,
}

impl UnitAttention {
    /// In a unit's flags.
    pub const fn bit(self) -> u16 {
        1 << self as u8
    }
}

/// In the order of [`UnitAttention`].
const ATTENTIONS: [Sense; 9] = [
    Sense::POWER_ON_OR_RESET,
    Sense::DEVICE_RESET,
    Sense::REGISTRATIONS_PREEMPTED,
    Sense::RESERVATIONS_PREEMPTED,
    Sense::RESERVATIONS_RELEASED,
    Sense::MODE_PARAMETERS_CHANGED,
    Sense::CAPACITY_CHANGED,
    Sense::PATHS_CHANGED,
    Sense::LUNS_CHANGED,
];

pub(crate) struct UnitState {
    pub unit: Unit,
    /// A bit for every pending [`UnitAttention`], and its [`HOLD_BITS`].
    pub flags: AtomicU16,
}

impl UnitState {
    /// Whether it has a unit attention or a hold.
    #[inline]
    pub fn has_flags(&self) -> bool {
        self.flags.load(Relaxed) != 0
    }
}

/// Clones are for further connections of the same nexus, on any core: each unit attention is reported by only one.
#[derive(Clone)]
pub struct Nexus {
    port: TargetPort,
    caller: Arc<Caller>,
    copies: Arc<copy::Results>,
    /// In order of number.
    pub(crate) units: Arc<[UnitState]>,
    pub(crate) scan: Arc<Scan>,
    /// For [`Self::take_rediscovery`].
    pub(crate) has_rediscovered: bool,
}

impl Default for Nexus {
    /// One that reaches nothing.
    fn default() -> Self {
        Self::new(TargetPort::default(), Caller::default(), [])
    }
}

impl Nexus {
    /// `units` are those that the host may use, in order of number.
    pub fn new(port: TargetPort, caller: Caller, units: impl IntoIterator<Item = Unit>) -> Self {
        let powered_on = |unit| UnitState { unit, flags: AtomicU16::new(UnitAttention::PowerOn.bit()) };
        Self {
            port,
            caller: caller.into(),
            copies: Arc::default(),
            units: units.into_iter().map(powered_on).collect(),
            scan: Arc::default(),
            has_rediscovered: false,
        }
    }

    /// The same nexus with other units, or other ports of its target. `None` if they are the same.
    pub fn successor(&self, units: &[Unit], ports: &[u16]) -> Option<Self> {
        if self.units().eq(units.iter().copied()) && self.caller.ports == ports {
            return None;
        }
        let place = |unit: Unit| (unit.number, unit.volume);
        let is_other_list = !self.units().map(place).eq(units.iter().copied().map(place));
        let mut for_all = 0;
        if self.caller.ports != ports {
            for_all |= UnitAttention::PathsChanged.bit();
        }
        if is_other_list {
            for_all |= UnitAttention::LunsChanged.bit();
        }
        let new_state = |&unit: &Unit| {
            let own = match self.same_unit(unit) {
                None => UnitAttention::PowerOn.bit(),
                Some(before) if before.unit == unit => before.flags.load(Relaxed) & HOLD_BITS,
                Some(before) => before.flags.load(Relaxed) & HOLD_BITS | UnitAttention::SettingsChanged.bit(),
            };
            UnitState { unit, flags: AtomicU16::new(for_all | own) }
        };
        let caller = Caller { ports: ports.into(), ..Caller::clone(&self.caller) }.into();
        Some(Self { caller, units: units.iter().map(new_state).collect(), ..self.clone() })
    }

    /// Becomes its successor, and keeps its pending unit attentions. Gives the test for commands that must end.
    pub(crate) fn update_lun_map(&mut self, successor: Self) -> impl Fn(&Command) -> bool + use<> {
        let mut lost_any = false;
        let mut has_rediscovered = self.has_rediscovered;
        for old in self.units.iter() {
            let Some(new) = successor.same_unit(old.unit) else {
                lost_any = true;
                continue;
            };
            // The hold stays, for the connections that have yet to change over.
            let attentions = old.flags.fetch_and(HOLD_BITS, Relaxed) & !HOLD_BITS;
            new.flags.fetch_or(attentions, Relaxed);
            has_rediscovered |= hold::carry_over(&old.flags, &new.flags);
            lost_any |= new.unit.read_only && !old.unit.read_only;
        }
        let units = successor.units.clone();
        *self = Self { has_rediscovered, ..successor };
        move |command| {
            let writes = command.changes_blocks();
            let may_go_on = |its: Unit| {
                units.iter().any(|UnitState { unit, .. }| {
                    unit.number == its.number && unit.volume == its.volume && !(writes && unit.read_only)
                })
            };
            // A copy may have named any unit.
            lost_any && (command.is_copy() || command.unit.is_some_and(|unit| !may_go_on(unit)))
        }
    }

    /// Whether it has this volume under this number.
    pub fn has(&self, unit: Unit) -> bool {
        self.same_unit(unit).is_some()
    }

    fn same_unit(&self, unit: Unit) -> Option<&UnitState> {
        let state = self.state(self.position(unit.number)?);
        (state.unit.volume == unit.volume).then_some(state)
    }

    /// A host is told of a new list of LUNs once, whichever unit tells it.
    pub(crate) fn clear_luns_changed(&self) {
        for state in self.units.iter() {
            state.flags.fetch_and(!UnitAttention::LunsChanged.bit(), Relaxed);
        }
    }

    /// Where the unit with this number is in the list.
    #[inline]
    pub(crate) fn position(&self, number: u16) -> Option<usize> {
        match self.units.get(usize::from(number)) {
            Some(state) if state.unit.number == number => Some(number.into()),
            _ => self.units.binary_search_by_key(&number, |state| state.unit.number).ok(),
        }
    }

    #[inline]
    pub(crate) fn state(&self, position: usize) -> &UnitState {
        &self.units[position]
    }

    /// One that is held counts as absent, so that its host cannot reset it.
    pub(crate) fn unit(&self, lun: Lun) -> Option<Unit> {
        let state = self.state(self.position(lun.number()?)?);
        (!hold::is_held(&state.flags)).then_some(state.unit)
    }

    pub fn units(&self) -> impl ExactSizeIterator<Item = Unit> {
        self.units.iter().map(|state| state.unit)
    }

    pub(crate) fn has_several_units(&self) -> bool {
        self.units.len() > 1
    }

    pub(crate) fn port(&self) -> &TargetPort {
        &self.port
    }

    #[inline]
    pub fn caller(&self) -> &Caller {
        &self.caller
    }

    pub(crate) fn shared_caller(&self) -> Arc<Caller> {
        self.caller.clone()
    }

    pub(crate) fn copies(&self) -> &Arc<copy::Results> {
        &self.copies
    }

    /// Raises what a change of the volume's policy means for this host. Says whether its commands are to be aborted.
    pub(crate) fn notify_event(&mut self, volume: u16, event: &PolicyEvent) -> bool {
        let attention = match event.notice_for(&self.caller.registrant) {
            Some(Notice::RegistrationPreempted) => UnitAttention::RegistrationPreempted,
            Some(Notice::ReservationPreempted) => UnitAttention::ReservationPreempted,
            Some(Notice::ReservationReleased) => UnitAttention::ReservationReleased,
            Some(Notice::SettingsChanged) => UnitAttention::SettingsChanged,
            Some(Notice::Resized) => UnitAttention::Resized,
            Some(Notice::PathsChanged) => UnitAttention::PathsChanged,
            None => return false,
        };
        self.raise(attention, |other| other == volume);
        event.aborts_commands_of(&self.caller.registrant)
    }

    pub(crate) fn raise(&mut self, attention: UnitAttention, on_volume: impl Fn(u16) -> bool) {
        for state in self.units.iter().filter(|state| on_volume(state.unit.volume)) {
            // Power-on says all that a reset would.
            if attention != UnitAttention::Reset || state.flags.load(Relaxed) & UnitAttention::PowerOn.bit() == 0 {
                state.flags.fetch_or(attention.bit(), Relaxed);
            }
        }
    }

    /// Takes the unit's most important unit attention, which has the lowest bit.
    #[inline]
    pub(crate) fn take_attention(&mut self, position: usize) -> Option<Sense> {
        let without_lowest = |flags: u16| (flags & !HOLD_BITS != 0).then(|| flags & (flags - 1));
        let pending = self.state(position).flags.fetch_update(Relaxed, Relaxed, without_lowest).ok()? & !HOLD_BITS;
        if pending == UnitAttention::LunsChanged.bit() {
            self.clear_luns_changed();
        }
        ATTENTIONS.get(wide(pending.trailing_zeros())).copied()
    }
}
