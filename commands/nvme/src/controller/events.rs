//! Asynchronous events. They report a change of the namespaces or discovery log, of paths, reservations and health.

use std::collections::BTreeSet;

use tiderace_bdev::CommandHandle;
use tiderace_reactor::wide;

use super::{Answer, Change, Controller, Reply};
use crate::wire::admin::{event, event_config};
use crate::wire::logs::lid;
use crate::{Namespaces, Status};

pub(super) const MAX_REQUESTS: u8 = 4;

#[derive(Clone, Copy)]
struct EventKind {
    /// The bit by which a host enables it.
    config_bit: u32,
    /// The result of the request that reports it.
    result: u32,
}

const NAMESPACE_EVENT: EventKind =
    EventKind { config_bit: event_config::NAMESPACE_NOTICES, result: event::NAMESPACE_CHANGED };
const DISCOVERY_EVENT: EventKind =
    EventKind { config_bit: event_config::DISCOVERY_NOTICES, result: event::DISCOVERY_LOG_CHANGED };
const ANA_EVENT: EventKind = EventKind { config_bit: event_config::ANA_NOTICES, result: event::ANA_CHANGED };
const TEMPERATURE_EVENT: EventKind =
    EventKind { config_bit: event_config::TEMPERATURE_WARNING, result: event::TEMPERATURE_THRESHOLD };

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum EventState {
    /// Nothing has happened since the host read the log.
    #[default]
    Clear,
    /// It is reported once the host has enabled it and has a request open.
    Pending,
    /// It has been reported. Further changes go unreported until the host has read the log.
    Masked,
}

#[derive(Default)]
pub(super) struct Events {
    /// The open Asynchronous Event Requests, with their command identifiers.
    pub requests: Vec<(CommandHandle, u16)>,
    /// The bits of [`event_config`] that the host has set.
    pub enabled: u32,
    pub changed_namespaces: BTreeSet<u32>,
    /// For the list of namespaces, or on a discovery controller for that of subsystems.
    pub list: EventState,
    pub ana: EventState,
    pub health: EventState,
    /// Further changes of reservations go unreported until the host has read their log.
    pub reservations_masked: bool,
}

impl Controller {
    fn list_event(&self) -> EventKind {
        if self.is_discovery() { DISCOVERY_EVENT } else { NAMESPACE_EVENT }
    }

    pub(super) fn supported_notices(&self) -> u32 {
        if self.is_discovery() { DISCOVERY_EVENT.config_bit } else { NAMESPACE_EVENT.config_bit | ANA_EVENT.config_bit }
    }

    /// A host may enable the critical warnings of the health log, though only that of the temperature ever comes.
    pub(super) fn supported_warnings(&self) -> u32 {
        if self.is_discovery() { 0 } else { event_config::CRITICAL_WARNINGS }
    }

    pub(super) fn temperature_crossed(&mut self) {
        if self.events.health == EventState::Clear {
            self.events.health = EventState::Pending;
            self.report_events();
        }
    }

    pub(super) fn request_event(&mut self, handle: CommandHandle, cid: u16) -> Answer {
        if self.events.requests.len() == usize::from(MAX_REQUESTS) {
            return Answer::Now(Status::TOO_MANY_EVENT_REQUESTS.into());
        }
        self.events.requests.push((handle, cid));
        self.report_events();
        Answer::Later
    }

    /// Says whether there was such a request.
    pub(super) fn abort_event_request(&mut self, cid: u16) -> bool {
        let Some(index) = self.events.requests.iter().position(|&(_, open)| open == cid) else { return false };
        let (handle, _) = self.events.requests.remove(index);
        self.changes.push(Change::Answer(handle, Some(Status::ABORTED.into())));
        true
    }

    /// Completes an open request for each pending event, as far as there are requests.
    pub(super) fn report_events(&mut self) {
        let list_event = self.list_event();
        for (kind, state) in [
            (list_event, &mut self.events.list),
            (ANA_EVENT, &mut self.events.ana),
            (TEMPERATURE_EVENT, &mut self.events.health),
        ] {
            if *state == EventState::Pending
                && self.events.enabled & kind.config_bit != 0
                && let Some((handle, _)) = self.events.requests.pop()
            {
                *state = EventState::Masked;
                self.changes.push(Change::Answer(handle, Some(Reply::value(kind.result))));
            }
        }
        if !self.reservation_log.is_empty()
            && !self.events.reservations_masked
            && let Some((handle, _)) = self.events.requests.pop()
        {
            self.events.reservations_masked = true;
            self.changes.push(Change::Answer(handle, Some(Reply::value(event::RESERVATION_LOG_AVAILABLE))));
        }
    }

    /// The host has read this log page, and has not asked to retain its event.
    pub(super) fn clear_event(&mut self, log_page: u8) {
        match log_page {
            lid::DISCOVERY | lid::CHANGED_NAMESPACES => {
                self.events.list = EventState::Clear;
                self.events.changed_namespaces.clear();
            }
            lid::ANA => self.events.ana = EventState::Clear,
            lid::HEALTH => self.events.health = EventState::Clear,
            lid::RESERVATION_NOTIFICATION => {
                self.events.reservations_masked = false;
                self.report_events();
            }
            _ => {}
        }
    }

    fn raise_list_event(&mut self) {
        if self.events.list == EventState::Clear {
            self.events.list = EventState::Pending;
            self.report_events();
        }
    }

    /// The volume's size may have changed.
    pub fn volume_changed(&mut self, volume: u16) {
        let ids: Vec<u32> = self.namespaces.iter().filter(|it| it.volume == volume).map(|it| it.id).collect();
        self.announce(&ids);
    }

    pub(super) fn takes_namespace_notices(&self) -> bool {
        self.events.enabled & self.list_event().config_bit != 0
    }

    /// Has the host look at these namespaces again.
    pub fn announce(&mut self, ids: &[u32]) {
        if !ids.is_empty() {
            self.events.changed_namespaces.extend(ids);
            self.raise_list_event();
        }
    }

    pub fn paths_changed(&mut self, volume: u16) {
        if self.namespaces.iter().any(|namespace| namespace.volume == volume) {
            self.ana_changes += 1;
            if self.events.ana == EventState::Clear {
                self.events.ana = EventState::Pending;
            }
            self.report_events();
        }
    }

    /// Says whether the host can take them. It has sized its copy of the ANA log when it connected.
    pub fn set_namespaces(&mut self, new: Namespaces) -> bool {
        if new.iter().count() > wide(self.most_namespaces) {
            return false;
        }
        let old = self.namespaces.clone();
        for namespace in old.iter().chain(new.iter()) {
            if old.get(namespace.id) != new.get(namespace.id) {
                self.events.changed_namespaces.insert(namespace.id);
            }
        }
        self.holds.retain(|&id, _| old.get(id).map(|it| it.volume) == new.get(id).map(|it| it.volume));
        self.namespaces = new;
        self.ana_changes += 1;
        self.raise_list_event();
        true
    }

    pub fn listings_changed(&mut self) {
        if self.is_discovery() {
            self.raise_list_event();
        }
    }
}
