//! What other hosts have done to this one's reservations, until it has read that.

use std::collections::{BTreeMap, VecDeque};

use tiderace_bdev::{Notice, PolicyEvent};

use super::Controller;
use crate::put;

/// As many as the log can say that it has.
const MAX_ENTRIES: usize = 256;

#[derive(Default)]
pub(super) struct ReservationLog {
    /// Each with its number, its type and its namespace.
    entries: VecDeque<(u64, u8, u32)>,
    count: u64,
    /// By namespace: a bit for each type that is not wanted.
    pub masks: BTreeMap<u32, u32>,
}

impl ReservationLog {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn take_page(&mut self) -> Vec<u8> {
        let mut page = vec![0; 64];
        if let Some((number, kind, nsid)) = self.entries.pop_front() {
            put(&mut page, 0, &number.to_le_bytes());
            put(&mut page, 8, &[kind, self.entries.len().to_le_bytes()[0]]);
            put(&mut page, 12, &nsid.to_le_bytes());
        }
        page
    }
}

impl Controller {
    /// The volume's policy has changed.
    pub fn notify_event(&mut self, volume: u16, event: &PolicyEvent) {
        let kind = match event.notice_for(&self.namespaces.caller().registrant) {
            Some(Notice::RegistrationPreempted) => 1,
            Some(Notice::ReservationReleased) => 2,
            Some(Notice::ReservationPreempted) => 3,
            Some(Notice::Resized) => return self.volume_changed(volume),
            Some(Notice::PathsChanged) => return self.paths_changed(volume),
            Some(Notice::SettingsChanged) | None => return,
        };
        let log = &mut self.reservation_log;
        for namespace in self.namespaces.iter().filter(|namespace| namespace.volume == volume) {
            if log.masks.get(&namespace.id).is_none_or(|mask| mask & 1 << kind == 0) {
                log.count += 1;
                log.entries.extend((log.entries.len() < MAX_ENTRIES).then_some((log.count, kind, namespace.id)));
            }
        }
        self.report_event();
    }
}
