//! Asynchronous events. They report a change of the namespaces or discovery log, of paths, reservations and health.

use std::collections::BTreeSet;

use tiderace_bdev::CommandHandle;

use super::{Answer, Change, Controller, Reply};
use crate::{Namespaces, Status};

pub(super) const MAX_REQUESTS: u8 = 4;
const PATHS_EVENT: (u32, u32) = (1 << 11, 0x000c_0302);
const TEMPERATURE_EVENT: (u32, u32) = (1 << 1, 0x0002_0101);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Notice {
    #[default]
    None,
    Due,
    /// Further changes go unreported until the host has read the log.
    Sent,
}

#[derive(Default)]
pub(super) struct Events {
    /// With their command ids.
    pub requests: Vec<(CommandHandle, u16)>,
    pub enabled: u32,
    pub changed_namespaces: BTreeSet<u32>,
    notice: Notice,
    pub paths: Notice,
    pub health: Notice,
    /// Further changes of reservations go unreported until the host has read their log.
    pub reservations_reported: bool,
}

impl Events {
    pub fn log_was_read(&mut self) {
        self.notice = Notice::None;
        self.changed_namespaces.clear();
    }
}

impl Controller {
    /// The bit that enables this controller's event, and the result that reports it.
    fn event(&self) -> (u32, u32) {
        if self.is_discovery() { (1 << 31, 0x0070_f002) } else { (1 << 8, 0x0004_0002) }
    }

    pub(super) fn supported_events(&self) -> u32 {
        self.event().0 | if self.is_discovery() { 0 } else { PATHS_EVENT.0 }
    }

    /// A host may enable the critical warnings of the health log, though only that of the temperature ever comes.
    pub(super) fn health_events(&self) -> u32 {
        if self.is_discovery() { 0 } else { 0x3f }
    }

    pub(super) fn temperature_crossed(&mut self) {
        if self.events.health == Notice::None {
            self.events.health = Notice::Due;
            self.report_event();
        }
    }

    pub(super) fn request_event(&mut self, handle: CommandHandle, id: u16) -> Answer {
        if self.events.requests.len() == MAX_REQUESTS.into() {
            return Answer::Now(Status::TOO_MANY_EVENT_REQUESTS.into());
        }
        self.events.requests.push((handle, id));
        self.report_event();
        Answer::Later
    }

    pub(super) fn abort_event_request(&mut self, id: u16) -> bool {
        let aborted = self.events.requests.extract_if(.., |(_, its)| *its == id).next();
        self.changes.extend(aborted.map(|(handle, _)| Change::Answer(handle, Some(Status::ABORTED.into()))));
        aborted.is_some()
    }

    pub(super) fn report_event(&mut self) {
        for ((bit, result), notice) in [
            (self.event(), &mut self.events.notice),
            (PATHS_EVENT, &mut self.events.paths),
            (TEMPERATURE_EVENT, &mut self.events.health),
        ] {
            let is_due = *notice == Notice::Due && self.events.enabled & bit != 0;
            if let Some((handle, _)) = self.events.requests.pop_if(|_| is_due) {
                *notice = Notice::Sent;
                self.changes.push(Change::Answer(handle, Some(Reply::value(result))));
            }
        }
        const RESERVATION_LOG_HAS_NEWS: u32 = 0x0080_0006;
        let is_due = !self.reservation_log.is_empty() && !self.events.reservations_reported;
        if let Some((handle, _)) = self.events.requests.pop_if(|_| is_due) {
            self.events.reservations_reported = true;
            self.changes.push(Change::Answer(handle, Some(Reply::value(RESERVATION_LOG_HAS_NEWS))));
        }
    }

    fn raise_event(&mut self) {
        if self.events.notice == Notice::None {
            self.events.notice = Notice::Due;
            self.report_event();
        }
    }

    /// The volume's size may have changed.
    pub fn volume_changed(&mut self, volume: u16) {
        let ids: Vec<u32> = self.namespaces.iter().filter(|its| its.volume == volume).map(|its| its.id).collect();
        self.announce(&ids);
    }

    pub(super) fn takes_namespace_notices(&self) -> bool {
        self.events.enabled & self.event().0 != 0
    }

    /// Has the host look at these namespaces again.
    pub fn announce(&mut self, ids: &[u32]) {
        if !ids.is_empty() {
            self.events.changed_namespaces.extend(ids);
            self.raise_event();
        }
    }

    pub fn paths_changed(&mut self, volume: u16) {
        if self.namespaces.iter().any(|namespace| namespace.volume == volume) {
            self.path_changes += 1;
            self.events.paths = if self.events.paths == Notice::Sent { Notice::Sent } else { Notice::Due };
            self.report_event();
        }
    }

    /// Says whether the host can take them. It has sized its copy of the path log when it connected.
    pub fn set_namespaces(&mut self, new: Namespaces) -> bool {
        let (old, fits) = (self.namespaces.clone(), new.iter().count() <= tiderace_reactor::wide(self.most_namespaces));
        let changed = old.iter().chain(new.iter()).map(|it| it.id).filter(|&id| old.get(id) != new.get(id));
        if fits {
            self.events.changed_namespaces.extend(changed);
            self.holds.retain(|&id, _| old.get(id).map(|it| it.volume) == new.get(id).map(|it| it.volume));
            (self.namespaces, self.path_changes) = (new, self.path_changes + 1);
            self.raise_event();
        }
        fits
    }

    pub fn listings_changed(&mut self) {
        if self.is_discovery() {
            self.raise_event();
        }
    }
}
