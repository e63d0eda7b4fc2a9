//! What other hosts have done to this one's reservations, until it has read that.

use std::collections::{BTreeMap, VecDeque};

use tiderace_bdev::{Notice, PolicyEvent};
use zerocopy::{FromZeros, IntoBytes};

use super::Controller;
use crate::wire::logs::ReservationNotification;

/// As many as the log can say that it has.
const MAX_ENTRIES: usize = 256;

#[derive(Default)]
pub(super) struct ReservationLog {
    pub entries: VecDeque<ReservationNotification>,
    pub count: u64,
    /// By namespace: a bit for each type that is not wanted.
    pub masks: BTreeMap<u32, u32>,
}

impl ReservationLog {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn take_page(&mut self) -> Vec<u8> {
        let mut page = self.entries.pop_front().unwrap_or_else(ReservationNotification::new_zeroed);
        page.available_log_pages = u8::try_from(self.entries.len()).unwrap_or(u8::MAX);
        page.as_bytes().to_vec()
    }

    /// One that finds the log full is still counted, so that the host can see that some were lost.
    fn add(&mut self, log_page_type: u8, nsid: u32) {
        let mask = self.masks.get(&nsid).copied().unwrap_or(0);
        if mask & (1 << log_page_type) != 0 {
            return;
        }
        self.count += 1;
        if self.entries.len() < MAX_ENTRIES {
            let mut page = ReservationNotification::new_zeroed();
            page.log_page_count.set(self.count);
            page.log_page_type = log_page_type;
            page.nsid.set(nsid);
            self.entries.push_back(page);
        }
    }
}

impl Controller {
    /// The volume's policy has changed.
    pub fn notify_event(&mut self, volume: u16, event: &PolicyEvent) {
        match event.notice_for(&self.namespaces.caller().registrant) {
            Some(Notice::RegistrationPreempted) => {
                self.log_reservation(volume, ReservationNotification::REGISTRATION_PREEMPTED);
            }
            Some(Notice::ReservationReleased) => {
                self.log_reservation(volume, ReservationNotification::RESERVATION_RELEASED);
            }
            Some(Notice::ReservationPreempted) => {
                self.log_reservation(volume, ReservationNotification::RESERVATION_PREEMPTED);
            }
            Some(Notice::Resized) => self.volume_changed(volume),
            Some(Notice::PathsChanged) => self.paths_changed(volume),
            Some(Notice::SettingsChanged) | None => {}
        }
    }

    fn log_reservation(&mut self, volume: u16, log_page_type: u8) {
        for namespace in self.namespaces.iter().filter(|namespace| namespace.volume == volume) {
            self.reservation_log.add(log_page_type, namespace.id);
        }
        self.report_events();
    }
}
