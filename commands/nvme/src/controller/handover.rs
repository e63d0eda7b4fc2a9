//! What a controller takes to the next process, in an upgrade.

use std::time::Duration;

use tiderace_bdev::CommandHandle;
use tiderace_handover::{self as handover, ControllerState, NamespaceHold, NvmeController, NvmeEvents, NvmeFeatures};
use zerocopy::FromZeros;

use super::events::{EventState, Events, MAX_REQUESTS};
use super::features::Settings;
use super::holds::Hold;
use super::reservation_log::ReservationLog;
use super::temperature::Thresholds;
use super::{Controller, State};
use crate::MAX_IO_QUEUES;
use crate::wire::logs::ReservationNotification;

impl From<EventState> for handover::EventState {
    fn from(state: EventState) -> Self {
        match state {
            EventState::Clear => Self::Clear,
            EventState::Pending => Self::Pending,
            EventState::Masked => Self::Masked,
        }
    }
}

impl From<handover::EventState> for EventState {
    fn from(state: handover::EventState) -> Self {
        match state {
            handover::EventState::Clear => Self::Clear,
            handover::EventState::Pending => Self::Pending,
            handover::EventState::Masked => Self::Masked,
        }
    }
}

impl Controller {
    /// It must have no open command but its Asynchronous Event Requests.
    pub fn save(&self) -> NvmeController {
        let save_hold = |(&nsid, hold): (&u32, &Hold)| match hold {
            Hold::Unaware => (nsid, NamespaceHold::Unaware),
            Hold::LeftOut => (nsid, NamespaceHold::LeftOut),
        };
        let save_notification = |entry: &ReservationNotification| handover::ReservationNotification {
            log_page_count: entry.log_page_count.get(),
            log_page_type: entry.log_page_type,
            nsid: entry.nsid.get(),
        };
        let events = &self.events;
        NvmeController {
            state: match self.state {
                State::Disabled => ControllerState::Disabled,
                State::Ready => ControllerState::Ready,
                State::ShuttingDown => ControllerState::ShuttingDown,
                State::ShutDown => ControllerState::ShutDown,
                State::Failed => ControllerState::Failed,
            },
            configuration: self.configuration,
            most_namespaces: self.most_namespaces,
            ana_changes: self.ana_changes,
            holds: self.holds.iter().map(save_hold).collect(),
            features: self.save_features(),
            events: NvmeEvents {
                requests: events.requests.iter().map(|&(_, cid)| cid).collect(),
                changed_namespaces: events.changed_namespaces.iter().copied().collect(),
                list: events.list.into(),
                ana: events.ana.into(),
                health: events.health.into(),
                reservations_masked: events.reservations_masked,
            },
            error_count: self.errors.count(),
            errors: self.errors.save(),
            reservation_notification_count: self.reservation_log.count,
            reservation_notifications: self.reservation_log.entries.iter().map(save_notification).collect(),
        }
    }

    fn save_features(&self) -> NvmeFeatures {
        let settings = &self.settings;
        NvmeFeatures {
            io_queues: self.granted_queues,
            keep_alive_ms: u32::try_from(self.keep_alive.as_millis()).unwrap_or(u32::MAX),
            volatile_write_cache: !self.namespaces.writes_through(),
            async_event_configuration: self.events.enabled,
            arbitration: settings.arbitration,
            power_management: settings.power_management,
            write_atomicity: settings.write_atomicity,
            over_temperature_kelvin: settings.temperature.over,
            under_temperature_kelvin: settings.temperature.under,
            error_recovery: settings.recovery_limits.clone(),
            reservation_notification_masks: self.reservation_log.masks.clone(),
        }
    }

    /// For a new controller of the same host. `reopen` makes a task of the Asynchronous Event Request with this
    /// command identifier, on the admin queue.
    pub fn restore(
        &mut self,
        saved: &NvmeController,
        mut reopen: impl FnMut(u16) -> CommandHandle,
    ) -> Result<(), &'static str> {
        let NvmeController { features, events, .. } = saved;
        if !(1..=MAX_IO_QUEUES).contains(&features.io_queues)
            || events.requests.len() > MAX_REQUESTS.into()
            || saved.most_namespaces > 2 * crate::MAX_NSID
        {
            return Err("its controller is beyond the limits of one");
        }
        self.state = match saved.state {
            ControllerState::Disabled => State::Disabled,
            ControllerState::Ready => State::Ready,
            ControllerState::ShuttingDown => State::ShuttingDown,
            ControllerState::ShutDown => State::ShutDown,
            ControllerState::Failed => State::Failed,
        };
        self.configuration = saved.configuration;
        self.most_namespaces = saved.most_namespaces;
        self.ana_changes = saved.ana_changes;
        let restore_hold = |(&nsid, hold): (&u32, &NamespaceHold)| match hold {
            NamespaceHold::Unaware => (nsid, Hold::Unaware),
            NamespaceHold::LeftOut => (nsid, Hold::LeftOut),
        };
        self.holds = saved.holds.iter().map(restore_hold).collect();
        self.granted_queues = features.io_queues;
        self.keep_alive = Duration::from_millis(features.keep_alive_ms.into());
        self.namespaces.set_write_through(!features.volatile_write_cache);
        self.settings = Settings {
            arbitration: features.arbitration,
            power_management: features.power_management,
            write_atomicity: features.write_atomicity,
            recovery_limits: features.error_recovery.clone(),
            temperature: Thresholds {
                over: features.over_temperature_kelvin,
                under: features.under_temperature_kelvin,
            },
        };
        self.events = Events {
            requests: events.requests.iter().map(|&cid| (reopen(cid), cid)).collect(),
            enabled: features.async_event_configuration,
            changed_namespaces: events.changed_namespaces.iter().copied().collect(),
            list: events.list.into(),
            ana: events.ana.into(),
            health: events.health.into(),
            reservations_masked: events.reservations_masked,
        };
        self.errors.restore(saved.error_count, &saved.errors);
        let restore_notification = |saved: &handover::ReservationNotification| ReservationNotification {
            log_page_count: saved.log_page_count.into(),
            log_page_type: saved.log_page_type,
            nsid: saved.nsid.into(),
            ..ReservationNotification::new_zeroed()
        };
        self.reservation_log = ReservationLog {
            entries: saved.reservation_notifications.iter().map(restore_notification).collect(),
            count: saved.reservation_notification_count,
            masks: features.reservation_notification_masks.clone(),
        };
        Ok(())
    }
}
