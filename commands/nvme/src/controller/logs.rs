//! Get Log Page.

use tiderace_bdev::VolumeCounters;
use tiderace_reactor::wide;
use zerocopy::{FromZeros, IntoBytes};

use super::identify::FIRMWARE;
use super::{Controller, Subsystem, discovery, temperature};
use crate::wire::command::ALL_NAMESPACES;
use crate::wire::identify::NamespaceList;
use crate::wire::logs::{CommandEffectsLog, FirmwareSlotLog, GetLogPage, HealthLog, lid};
use crate::wire::space_padded;
use crate::{Command, MAX_TRANSFER_BYTES, Status, opcode};

fn firmware_slots() -> Vec<u8> {
    let mut page = FirmwareSlotLog::new_zeroed();
    page.afi = 1;
    page.frs1 = space_padded(FIRMWARE);
    page.as_bytes().to_vec()
}

fn command_effects() -> Vec<u8> {
    use opcode::*;
    let mut page = CommandEffectsLog::new_zeroed();
    for admin in [GET_LOG_PAGE, IDENTIFY, ABORT, SET_FEATURES, GET_FEATURES, ASYNC_EVENT_REQUEST, KEEP_ALIVE] {
        page.acs[usize::from(admin)].set(CommandEffectsLog::CSUPP);
    }
    for io in [FLUSH, READ, COMPARE, RESERVATION_REGISTER, RESERVATION_REPORT, RESERVATION_ACQUIRE, RESERVATION_RELEASE]
    {
        page.iocs[usize::from(io)].set(CommandEffectsLog::CSUPP);
    }
    for io in [WRITE, WRITE_ZEROES, DATASET_MANAGEMENT, COPY] {
        page.iocs[usize::from(io)].set(CommandEffectsLog::CSUPP | CommandEffectsLog::LBCC);
    }
    page.as_bytes().to_vec()
}

impl Controller {
    pub(super) fn log(&mut self, command: &Command, host_bytes: u32, all: &impl Subsystem) -> Result<Vec<u8>, Status> {
        let fields: GetLogPage = command.dwords();
        let len = (u64::from(fields.numd.get()) + 1) * 4;
        let offset = usize::try_from(fields.lpo.get()).map_err(|_| Status::INVALID_FIELD)?;
        if !offset.is_multiple_of(4) || len > u64::from(MAX_TRANSFER_BYTES) {
            return Err(Status::INVALID_FIELD);
        }
        if len != u64::from(host_bytes) {
            return Err(Status::SGL_LENGTH_INVALID);
        }
        let (page, start) = match (fields.lid, self.is_discovery()) {
            (lid::DISCOVERY, true) => discovery::part_of_page(all, offset, wide(host_bytes)),
            (lid::ERROR, false) => (self.errors.page(), 0),
            (lid::HEALTH, false) => (self.health(command.nsid.get(), all)?, 0),
            (lid::FIRMWARE_SLOTS, false) => (firmware_slots(), 0),
            (lid::CHANGED_NAMESPACES, false) => (self.changed_namespaces(), 0),
            (lid::COMMAND_EFFECTS, false) => (command_effects(), 0),
            (lid::ANA, false) => (self.ana_log(fields.flags & GetLogPage::RGO != 0, all), 0),
            (lid::RESERVATION_NOTIFICATION, false) => (self.reservation_log.take_page(), 0),
            _ => return Err(Status::INVALID_LOG_PAGE),
        };
        let rest = page.get(offset - start..).ok_or(Status::INVALID_FIELD)?;
        if fields.flags & GetLogPage::RAE == 0 {
            self.clear_event(fields.lid);
        }
        Ok(rest[..rest.len().min(wide(host_bytes))].to_vec())
    }

    /// The counters are the volumes' own since the start, so they include other hosts' I/O.
    fn health(&self, nsid: u32, all: &impl Subsystem) -> Result<Vec<u8>, Status> {
        let mut volumes: Vec<u16> = match nsid {
            0 | ALL_NAMESPACES => self.namespaces.iter().map(|namespace| namespace.volume).collect(),
            _ => vec![self.namespaces.get(nsid).ok_or(Status::INVALID_NAMESPACE)?.volume],
        };
        volumes.sort_unstable();
        volumes.dedup();
        let mut sum = VolumeCounters::default();
        for volume in volumes {
            sum += all.counters(volume);
        }

        let mut page = HealthLog::new_zeroed();
        if self.settings.temperature.is_crossed() {
            page.critical_warning = HealthLog::TEMPERATURE_WARNING;
        }
        page.composite_temperature.set(temperature::NOMINAL_KELVIN);
        // A spare capacity of nothing would read as a worn-out disk.
        page.available_spare = 100;
        page.data_units_read.set(u128::from(sum.traffic.read_bytes.div_ceil(HealthLog::DATA_UNIT_BYTES)));
        page.data_units_written.set(u128::from(sum.traffic.written_bytes.div_ceil(HealthLog::DATA_UNIT_BYTES)));
        page.host_read_commands.set(u128::from(sum.traffic.reads));
        page.host_write_commands.set(u128::from(sum.traffic.writes));
        page.power_on_hours.set(u128::from(all.uptime().as_secs() / 3600));
        page.media_errors.set(u128::from(sum.disk_errors));
        page.error_log_entries.set(u128::from(self.errors.count()));
        Ok(page.as_bytes().to_vec())
    }

    fn changed_namespaces(&self) -> Vec<u8> {
        let changed = &self.events.changed_namespaces;
        let list = if changed.len() > NamespaceList::CAPACITY {
            NamespaceList::new([ALL_NAMESPACES])
        } else {
            NamespaceList::new(changed.iter().copied())
        };
        list.as_bytes().to_vec()
    }
}
