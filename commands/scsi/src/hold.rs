//! Keeps a host off a LUN that it knows as another disk, until it has rediscovered that LUN.
//!
//! SCSI has no command for "I have dropped the old device", and hosts retry a unit attention. But a host makes a new
//! device only in a scan: a login or REPORT LUNS, a standard INQUIRY, and then READ CAPACITY. No part of that is enough.
//! Linux rescans a device that it keeps with REPORT LUNS and READ CAPACITY, and tools send it INQUIRY at any time.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU64};
use std::time::Duration;

use tiderace_bdev::Access;
use tiderace_reactor::Time;

use crate::cdb::Cdb;
use crate::lun::Unit;
use crate::nexus::{Nexus, UnitState};
use crate::opcodes::Kind;
use crate::sense::{Sense, Status};
use crate::wire::cdb::Inquiry;

// These share a word with the unit attentions, so that a read or write tests for both at once.
pub(crate) const HELD: u16 = 1 << 15;
pub(crate) const LISTED: u16 = 1 << 14;
pub(crate) const INQUIRED: u16 = 1 << 13;
pub(crate) const MEASURED: u16 = 1 << 12;
const SCANNED: u16 = LISTED | INQUIRED | MEASURED;
pub(crate) const HOLD_BITS: u16 = HELD | SCANNED;

/// Steps that are further apart do not belong to one scan.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// The allocation length of udev's `scsi_id`, which runs whenever a device that was open for writing is closed.
const UDEV_INQUIRY_BYTES: u16 = 254;

/// Whether a session goes on with the devices of an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lineage {
    /// It does, or it may.
    Resumed,
    /// Its first command will tell. libiscsi, and so QEMU, reconnects under a new ISID, and sends its reads and writes
    /// again at once. A host that is new looks at a disk first.
    Undecided,
    Fresh,
}

/// What all connections of a nexus share.
#[derive(Default)]
pub(crate) struct Scan {
    /// In nanoseconds.
    pub last_step: AtomicU64,
    lineage: AtomicU8,
}

pub(crate) fn is_held(flags: &AtomicU16) -> bool {
    flags.load(Relaxed) & HELD != 0
}

fn release(flags: &AtomicU16) {
    flags.fetch_and(!HOLD_BITS, Relaxed);
}

fn is_inquiry_of_a_scan(inquiry: &Inquiry) -> bool {
    inquiry.flags & Inquiry::EVPD == 0 && inquiry.allocation_length != UDEV_INQUIRY_BYTES
}

/// Gives a unit of a nexus's successor what has become of its hold since. Says whether that ends it.
pub(crate) fn carry_over(old: &AtomicU16, new: &AtomicU16) -> bool {
    let ends = is_held(new) && !is_held(old);
    if ends {
        release(new);
    } else if is_held(new) {
        new.fetch_or(old.load(Relaxed) & SCANNED, Relaxed);
    }
    ends
}

impl Nexus {
    /// Holds the chosen units. Call before the host can send a command to them.
    pub fn hold(&self, chosen: impl Fn(Unit) -> bool) {
        for UnitState { unit, flags } in self.units.iter() {
            if chosen(*unit) {
                flags.fetch_or(HELD, Relaxed);
            }
        }
    }

    /// Each unit, with whether it is held.
    pub fn holds(&self) -> impl Iterator<Item = (Unit, bool)> {
        self.units.iter().map(|UnitState { unit, flags }| (*unit, is_held(flags)))
    }

    pub fn lineage(&self) -> Lineage {
        [Lineage::Resumed, Lineage::Undecided, Lineage::Fresh][usize::from(self.scan.lineage.load(Relaxed))]
    }

    pub fn set_lineage(&self, lineage: Lineage) {
        self.scan.lineage.store(lineage as u8, Relaxed);
    }

    /// Whether a hold has ended or the lineage has been decided, since this was last asked.
    #[inline]
    pub fn take_rediscovery(&mut self) -> bool {
        if !self.has_rediscovered {
            return false;
        }
        self.has_rediscovered = false;
        true
    }

    /// A login counts as a look at the list of LUNs, because boot firmware knows its LUN and asks for no list.
    pub fn begin_scan(&self, now: Time) {
        self.note_step(now);
        for UnitState { flags, .. } in self.units.iter() {
            if is_held(flags) {
                flags.fetch_or(LISTED, Relaxed);
            }
        }
    }

    fn note_step(&self, now: Time) {
        let now = now.nanos_since(Time::ZERO);
        self.forget_old_steps(now);
        self.scan.last_step.store(now, Relaxed);
    }

    fn forget_old_steps(&self, now: u64) {
        if Duration::from_nanos(now.saturating_sub(self.scan.last_step.load(Relaxed))) > LONGEST_PAUSE {
            for UnitState { flags, .. } in self.units.iter() {
                if flags.load(Relaxed) & SCANNED != 0 {
                    flags.fetch_and(!SCANNED, Relaxed);
                }
            }
        }
    }

    /// Follows the host's scan, and refuses what a held unit does not take. A plain read or write need not come here.
    #[cold]
    pub(crate) fn check_hold(
        &mut self,
        position: Option<usize>,
        kind: Option<Kind>,
        cdb: &Cdb,
        now: Time,
    ) -> Result<(), Status> {
        let uses_data = kind.is_some_and(|it| matches!(it.access(cdb), Access::Read | Access::Write | Access::Flush));
        if self.lineage() == Lineage::Undecided {
            self.decide_lineage(uses_data);
        }
        if kind == Some(Kind::ReportLuns) {
            self.begin_scan(now);
            for position in 0..self.units.len() {
                self.release_if_scanned(position);
            }
            return Ok(());
        }
        let Some(position) = position.filter(|&position| is_held(&self.units[position].flags)) else { return Ok(()) };
        if self.units[position].flags.load(Relaxed) & SCANNED != 0 {
            self.forget_old_steps(now.nanos_since(Time::ZERO));
        }
        let flags = &self.units[position].flags;
        let steps = flags.load(Relaxed);
        // A scan probes only LUN 0 before it has the list.
        let may_probe = steps & LISTED != 0 || self.units[position].unit.number == 0;
        let step = match kind {
            Some(Kind::Inquiry) if may_probe && is_inquiry_of_a_scan(cdb.view()) => INQUIRED,
            Some(Kind::ReadCapacity) if steps & INQUIRED != 0 => MEASURED,
            Some(Kind::Inquiry | Kind::RequestSense) => return Ok(()),
            Some(
                Kind::TestUnitReady | Kind::ModeSense | Kind::ReportSupportedOpcodes | Kind::ReportTargetPortGroups,
            ) if steps & INQUIRED != 0 => {
                return Ok(());
            }
            // Linux probes LUN 0 before it asks for the list, and may get to the partition table first.
            Some(Kind::Read) if steps & MEASURED != 0 => return Err(Status::Busy),
            _ => {
                if uses_data {
                    // The old device is still in use.
                    flags.fetch_and(!SCANNED, Relaxed);
                }
                return Err(Sense::LUN_NOT_SUPPORTED.into());
            }
        };
        self.note_step(now);
        flags.fetch_or(step, Relaxed);
        self.release_if_scanned(position);
        Ok(())
    }

    fn decide_lineage(&mut self, uses_data: bool) {
        if !uses_data {
            for UnitState { flags, .. } in self.units.iter() {
                release(flags);
            }
        }
        self.set_lineage(if uses_data { Lineage::Resumed } else { Lineage::Fresh });
        self.has_rediscovered = true;
    }

    fn release_if_scanned(&mut self, position: usize) {
        let flags = &self.units[position].flags;
        if flags.load(Relaxed) & HOLD_BITS == HOLD_BITS {
            release(flags);
            self.has_rediscovered = true;
        }
    }
}

#[cfg(test)]
mod tests {
    use tiderace_bdev::Caller;

    use super::*;
    use crate::TargetPort;

    const UNIT: Unit = Unit { number: 0, volume: 0, read_only: false };

    fn held_since_its_login() -> Nexus {
        let nexus = Nexus::new(TargetPort::default(), Caller::default(), [UNIT]);
        nexus.hold(|_| true);
        nexus.begin_scan(Time::ZERO);
        nexus
    }

    fn probe(nexus: &mut Nexus, seconds: u64) {
        for kind in [Kind::Inquiry, Kind::ReadCapacity] {
            nexus.check_hold(Some(0), Some(kind), &Cdb([0; 16]), Time::ZERO + Duration::from_secs(seconds)).unwrap();
        }
    }

    fn is_first_held(nexus: &Nexus) -> bool {
        is_held(&nexus.units[0].flags)
    }

    #[test]
    fn a_probe_long_after_the_login_is_no_scan() {
        for (seconds, stays_held) in [(10, false), (11, true)] {
            let mut nexus = held_since_its_login();
            probe(&mut nexus, seconds);
            assert_eq!(is_first_held(&nexus), stays_held);
        }
    }

    #[test]
    fn a_change_of_other_luns_neither_ends_a_hold_nor_brings_one_back() {
        let mut channel = held_since_its_login();
        let mut slow_channel = channel.clone();
        let successor = channel.successor(&[UNIT, Unit { number: 1, volume: 1, ..UNIT }], &[]).unwrap();
        drop(channel.update_lun_map(successor.clone()));
        assert!(is_first_held(&channel) && is_first_held(&slow_channel));

        probe(&mut slow_channel, 0);
        assert!(slow_channel.take_rediscovery());
        drop(slow_channel.update_lun_map(successor));
        assert!(!is_first_held(&channel) && slow_channel.take_rediscovery());
    }
}
