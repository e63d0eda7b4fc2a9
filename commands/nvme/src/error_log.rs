//! A controller's failed commands. Its queues record them from their own cores, without a lock or a message.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64};

use tiderace_handover::NvmeError;
use zerocopy::{FromZeros, IntoBytes};

use crate::Status;
use crate::wire::logs::ErrorEntry;

#[derive(Default)]
struct Slot {
    /// Zero while the rest is being written.
    error_count: AtomicU64,
    sqid: AtomicU16,
    cid: AtomicU16,
    status: AtomicU16,
    nsid: AtomicU32,
}

impl Slot {
    /// `None` if the slot does not hold that error from the start of the read to its end.
    fn read(&self, error_count: u64) -> Option<ErrorEntry> {
        let before = self.error_count.load(SeqCst);
        let mut entry = ErrorEntry::new_zeroed();
        entry.error_count.set(error_count);
        entry.sqid.set(self.sqid.load(SeqCst));
        entry.cid.set(self.cid.load(SeqCst));
        entry.status.set(self.status.load(SeqCst));
        entry.parameter_error_location.set(ErrorEntry::NO_PARAMETER);
        entry.nsid.set(self.nsid.load(SeqCst));
        let after = self.error_count.load(SeqCst);
        (before == error_count && after == error_count).then_some(entry)
    }
}

#[derive(Default)]
pub struct ErrorLog {
    count: AtomicU64,
    slots: [Slot; Self::ENTRIES as usize],
}

impl ErrorLog {
    pub(crate) const ENTRIES: u8 = 16;

    fn slot(&self, error_count: u64) -> &Slot {
        let [low_byte, ..] = error_count.to_le_bytes();
        &self.slots[usize::from(low_byte % Self::ENTRIES)]
    }

    #[cold]
    pub fn record(&self, sqid: u16, cid: u16, nsid: u32, status: Status) {
        let error_count = self.count.fetch_add(1, SeqCst) + 1;
        self.store(&NvmeError { error_count, sqid, cid, status: status.field(), nsid });
    }

    fn store(&self, &NvmeError { error_count, sqid, cid, status, nsid }: &NvmeError) {
        let slot = self.slot(error_count);
        slot.error_count.store(0, SeqCst);
        slot.sqid.store(sqid, SeqCst);
        slot.cid.store(cid, SeqCst);
        slot.status.store(status, SeqCst);
        slot.nsid.store(nsid, SeqCst);
        slot.error_count.store(error_count, SeqCst);
    }

    pub(crate) fn count(&self) -> u64 {
        self.count.load(SeqCst)
    }

    pub(crate) fn save(&self) -> Vec<NvmeError> {
        let counts = (1..=self.count()).rev().take(Self::ENTRIES.into());
        let describe = |entry: ErrorEntry| NvmeError {
            error_count: entry.error_count.get(),
            sqid: entry.sqid.get(),
            cid: entry.cid.get(),
            status: entry.status.get(),
            nsid: entry.nsid.get(),
        };
        counts.filter_map(|error_count| self.slot(error_count).read(error_count)).map(describe).collect()
    }

    pub(crate) fn restore(&self, count: u64, errors: &[NvmeError]) {
        self.count.store(count, SeqCst);
        for error in errors {
            self.store(error);
        }
    }

    /// Newest first. An entry that is being overwritten is left blank.
    pub(crate) fn page(&self) -> Vec<u8> {
        let mut page = vec![ErrorEntry::new_zeroed(); usize::from(Self::ENTRIES)];
        for (place, error_count) in page.iter_mut().zip((1..=self.count()).rev()) {
            if let Some(entry) = self.slot(error_count).read(error_count) {
                *place = entry;
            }
        }
        page.as_slice().as_bytes().to_vec()
    }
}
