//! Property Get and Property Set, by which a host enables, resets and shuts down a controller.

use super::features::Settings;
use super::{Change, Controller, State, VERSION};
use crate::wire::fabrics::{Property, cap, cc, csts, property};
use crate::{MAX_IO_QUEUES, Status};

impl Controller {
    pub(super) fn get_property(&self, command: Property) -> Result<u64, Status> {
        const READY_WITHIN_15_SECONDS: u64 = 30 << cap::TO_SHIFT;
        match (command.ofst.get(), command.size()) {
            (property::CAP, Property::EIGHT_BYTES) => {
                let mqes = u64::from(self.fabric.max_entries - 1);
                Ok(mqes | cap::CQR | READY_WITHIN_15_SECONDS | cap::CSS_NVM)
            }
            (property::VS, Property::FOUR_BYTES) => Ok(u64::from(VERSION)),
            (property::CC, Property::FOUR_BYTES) => Ok(u64::from(self.configuration)),
            (property::CSTS, Property::FOUR_BYTES) => Ok(u64::from(self.controller_status())),
            _ => Err(Status::INVALID_FIELD),
        }
    }

    fn controller_status(&self) -> u32 {
        match self.state {
            // A reset is over once no command of the old queues can reach a disk.
            State::Disabled if self.open_queues > 0 => csts::RDY,
            State::Disabled => 0,
            State::Ready => csts::RDY,
            State::ShuttingDown => csts::RDY | csts::SHST_OCCURRING,
            State::ShutDown => csts::RDY | csts::SHST_COMPLETE,
            State::Failed => csts::RDY | csts::SHST_OCCURRING | csts::CFS,
        }
    }

    pub(super) fn set_property(&mut self, command: Property) -> Status {
        if command.ofst.get() != property::CC || command.size() != Property::FOUR_BYTES {
            return Status::INVALID_FIELD;
        }
        let wanted = command.value.get();
        let was_enabled = self.configuration & cc::EN != 0;
        let is_enabled = wanted & cc::EN != 0;
        if was_enabled && !is_enabled {
            self.reset();
        } else if wanted & cc::SHN != 0 && matches!(self.state, State::Ready | State::Disabled) {
            self.state = State::ShuttingDown;
            self.changes.push(Change::Shutdown);
        } else if is_enabled && !was_enabled {
            self.state = State::Ready;
        }
        self.configuration = wanted;
        Status::SUCCESS
    }

    fn reset(&mut self) {
        let events = std::mem::take(&mut self.events);
        for (handle, _) in events.requests {
            self.changes.push(Change::Answer(handle, None));
        }
        self.changes.push(Change::Reset);
        self.state = State::Disabled;
        self.granted_queues = MAX_IO_QUEUES;
        self.settings = Settings::default();
        self.reservation_log.masks.clear();
        self.namespaces.set_write_through(false);
    }
}
