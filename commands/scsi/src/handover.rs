//! What a nexus takes to the next process, in an upgrade.

use std::sync::atomic::Ordering::Relaxed;

use tiderace_handover::{self as handover, Bytes, UnitCondition, UnitRun};

use crate::hold::{HELD, INQUIRED, LISTED, MEASURED};
use crate::nexus::{UnitAttention, UnitState};
use crate::{Lineage, Nexus};

/// Each with its bit in a unit's flags.
const CONDITIONS: [(UnitCondition, u16); 13] = [
    (UnitCondition::PowerOn, UnitAttention::PowerOn.bit()),
    (UnitCondition::Reset, UnitAttention::Reset.bit()),
    (UnitCondition::RegistrationPreempted, UnitAttention::RegistrationPreempted.bit()),
    (UnitCondition::ReservationPreempted, UnitAttention::ReservationPreempted.bit()),
    (UnitCondition::ReservationReleased, UnitAttention::ReservationReleased.bit()),
    (UnitCondition::ModeParametersChanged, UnitAttention::SettingsChanged.bit()),
    (UnitCondition::CapacityChanged, UnitAttention::Resized.bit()),
    (UnitCondition::PathsChanged, UnitAttention::PathsChanged.bit()),
    (UnitCondition::LunsChanged, UnitAttention::LunsChanged.bit()),
    (UnitCondition::Held, HELD),
    (UnitCondition::Listed, LISTED),
    (UnitCondition::Inquired, INQUIRED),
    (UnitCondition::Measured, MEASURED),
];

fn describe(run: &[UnitState]) -> UnitRun {
    let flags = run[0].flags.load(Relaxed);
    let conditions = CONDITIONS.iter().filter(|(_, bit)| flags & bit != 0).map(|(condition, _)| *condition).collect();
    UnitRun { first_lun: run[0].unit.number, count: run.len(), conditions }
}

impl Nexus {
    /// It must have no open command.
    pub fn save(&self) -> handover::Nexus {
        let runs = self.units.chunk_by(|one, next| one.flags.load(Relaxed) == next.flags.load(Relaxed));
        let results = (0..=u8::MAX).map(|list_id| (list_id, self.copies().of(list_id).load(Relaxed)));
        handover::Nexus {
            units: runs.map(describe).collect(),
            lineage: match self.lineage() {
                Lineage::Resumed => handover::Lineage::Resumed,
                Lineage::Undecided => handover::Lineage::Undecided,
                Lineage::Fresh => handover::Lineage::Fresh,
            },
            scanned_at_ns: self.scan.last_step.load(Relaxed),
            copy_results: results
                .filter(|(_, result)| *result != 0)
                .map(|(list_id, result)| (list_id, Bytes(result.to_ne_bytes().into())))
                .collect(),
        }
    }

    /// For a new nexus of the same host, which must have the same units.
    pub fn restore(&self, saved: &handover::Nexus) -> Result<(), &'static str> {
        const OTHER_LUNS: &str = "its host would see other LUNs";
        let mut rest = &*self.units;
        for UnitRun { first_lun, count, conditions } in &saved.units {
            let run = rest.split_off(..*count).filter(|run| run.first().is_some_and(|it| it.unit.number == *first_lun));
            let flags =
                CONDITIONS.iter().filter(|(it, _)| conditions.contains(it)).fold(0, |flags, (_, bit)| flags | bit);
            for state in run.ok_or(OTHER_LUNS)? {
                state.flags.store(flags, Relaxed);
            }
        }
        if !rest.is_empty() {
            return Err(OTHER_LUNS);
        }
        self.set_lineage(match saved.lineage {
            handover::Lineage::Resumed => Lineage::Resumed,
            handover::Lineage::Undecided => Lineage::Undecided,
            handover::Lineage::Fresh => Lineage::Fresh,
        });
        self.scan.last_step.store(saved.scanned_at_ns, Relaxed);
        for (&list_id, Bytes(result)) in &saved.copy_results {
            let result = result[..].try_into().map_err(|_| "the result of a copy makes no sense")?;
            self.copies().of(list_id).store(u64::from_ne_bytes(result), Relaxed);
        }
        Ok(())
    }
}
