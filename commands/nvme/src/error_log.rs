//! A controller's failed commands. Its queues record them from their own cores, without a lock or a message.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::{Status, put};

const ENTRY_BYTES: usize = 64;

#[derive(Default)]
struct Entry {
    /// Zero while the rest is being written.
    number: AtomicU64,
    /// The queue, the command's id and the status, as they lie in the page.
    ids: AtomicU64,
    nsid: AtomicU64,
}

#[derive(Default)]
pub struct ErrorLog {
    count: AtomicU64,
    entries: [Entry; Self::ENTRIES as usize],
}

impl ErrorLog {
    pub(crate) const ENTRIES: u8 = 16;

    fn entry(&self, number: u64) -> &Entry {
        &self.entries[usize::from(number.to_le_bytes()[0] % Self::ENTRIES)]
    }

    #[cold]
    pub fn record(&self, queue: u16, id: u16, nsid: u32, status: Status) {
        const NO_PARAMETER: u64 = 0xffff << 48;
        let number = self.count.fetch_add(1, Ordering::SeqCst) + 1;
        let ids = u64::from(queue) | u64::from(id) << 16 | u64::from(status.field()) << 32 | NO_PARAMETER;
        let entry = self.entry(number);
        for (field, value) in
            [(&entry.number, 0), (&entry.ids, ids), (&entry.nsid, nsid.into()), (&entry.number, number)]
        {
            field.store(value, Ordering::SeqCst);
        }
    }

    pub(crate) fn count(&self) -> u64 {
        self.count.load(Ordering::SeqCst)
    }

    /// Newest first. An entry that is being overwritten is left blank.
    pub(crate) fn page(&self) -> Vec<u8> {
        let mut page = vec![0; usize::from(Self::ENTRIES) * ENTRY_BYTES];
        for (bytes, number) in page.chunks_mut(ENTRY_BYTES).zip((1..=self.count()).rev()) {
            let Entry { number: its, ids, nsid } = self.entry(number);
            let [before, ids, nsid, after] = [its, ids, nsid, its].map(|field| field.load(Ordering::SeqCst));
            if before == number && after == number {
                [(0, number), (8, ids), (24, nsid)].into_iter().for_each(|(at, it)| put(bytes, at, &it.to_le_bytes()));
            }
        }
        page
    }
}
