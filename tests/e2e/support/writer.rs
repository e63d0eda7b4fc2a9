//! A host that writes numbered pages to two LUNs in turn, one at a time, so that every instant has a known state.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use tiderace_test_initiator::{Command, Session, cdb, status};

use super::{Random, eventually};

pub const PAGE: usize = 4096;

/// For each of the two LUNs, the number that each page is filled with.
pub type Pages = [Vec<u64>; 2];

/// Panics unless each page is whole.
#[track_caller]
pub fn numbers(bytes: &[u8]) -> Vec<u64> {
    let number = |page: &[u8]| {
        assert!(page[8..] == page[..PAGE - 8], "a page is torn");
        u64::from_le_bytes(page[..8].try_into().unwrap())
    };
    bytes.chunks(PAGE).map(number).collect()
}

pub fn read(host: &mut Session, lun: u16, pages: usize) -> Vec<u64> {
    let command = |first: usize| {
        let bytes = (pages - first).min(256) * PAGE;
        Command::read(lun, cdb::read16(first as u64 * 8, (bytes / 512).try_into().unwrap()), bytes)
    };
    (0..pages).step_by(256).flat_map(|first| numbers(&host.run(command(first)).unwrap().good().unwrap())).collect()
}

pub fn read_both(host: &mut Session, pages: usize) -> Pages {
    [0, 1].map(|lun| read(host, lun, pages))
}

/// Gives the first half of both LUNs data, and leaves the rest a hole.
pub fn fill(host: &mut Session, pages: usize) -> Pages {
    for lun in [0, 1] {
        for first in (0..pages / 2).step_by(128) {
            let write = Command::write(
                lun,
                cdb::write16(first as u64 * 8, 128 * 8),
                1_u64.to_le_bytes().repeat(128 * PAGE / 8),
            );
            host.run(write).unwrap().good().unwrap();
        }
    }
    read_both(host, pages)
}

struct Write {
    lun: usize,
    page: usize,
    /// Zero is a discard.
    number: u64,
}

pub struct History {
    before: Pages,
    /// All but the last were acknowledged.
    writes: Vec<Write>,
    /// How many had been when the action began.
    before_action: usize,
    pub has_failed: bool,
}

/// Writes from before `action` begins until after it has ended, or until a write fails.
pub fn write_during<T>(host: &mut Session, before: &Pages, action: impl FnOnce() -> T) -> (History, T) {
    let (acknowledged, is_over) = (AtomicUsize::new(0), AtomicBool::new(false));
    let write = || {
        let first = before.iter().flatten().max().unwrap() + 1;
        let (mut random, mut writes, mut after_action) = (Random::new(first), Vec::new(), 0);
        while after_action < 4 {
            let lun = writes.len() % 2;
            let page = random.below(before[lun].len());
            let number = if random.below(8) == 0 { 0 } else { first + writes.len() as u64 };
            writes.push(Write { lun, page, number });
            let (lun, block) = (lun.try_into().unwrap(), page as u64 * 8);
            let command = match number {
                0 => Command::write(lun, cdb::write_same16(block, 8, true), [0; 512]),
                _ => Command::write(lun, cdb::write16(block, 8), number.to_le_bytes().repeat(PAGE / 8)),
            };
            if !host.run(command).is_ok_and(|response| response.status == status::GOOD) {
                return (writes, true);
            }
            acknowledged.fetch_add(1, Ordering::SeqCst);
            after_action += usize::from(is_over.load(Ordering::SeqCst));
        }
        (writes, false)
    };
    std::thread::scope(|scope| {
        let writer = scope.spawn(write);
        let before_action =
            eventually("a write", || Some(acknowledged.load(Ordering::SeqCst)).filter(|&count| count > 0));
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(action));
        is_over.store(true, Ordering::SeqCst);
        let (writes, has_failed) = writer.join().unwrap();
        let outcome = outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        (History { before: before.clone(), writes, before_action, has_failed }, outcome)
    })
}

impl History {
    /// Whether these LUNs held this after some number of writes, from `least` on.
    fn has_state(&self, least: usize, is_it: impl Fn(&Pages) -> bool) -> bool {
        let mut state = self.before.clone();
        for (done, write) in self.writes.iter().enumerate() {
            if done >= least && is_it(&state) {
                return true;
            }
            state[write.lun][write.page] = write.number;
        }
        is_it(&state)
    }

    /// Whether this is the state of one instant during the action.
    pub fn had(&self, found: &Pages) -> bool {
        self.has_state(self.before_action, |state| state == found)
    }

    /// Whether this is what the LUN holds with every acknowledged write.
    pub fn ends_with(&self, lun: usize, found: &[u64]) -> bool {
        self.has_state(self.writes.len() - usize::from(self.has_failed), |state| state[lun] == found)
    }

    /// Demands that no write has failed or is lost. Gives what the LUNs hold.
    #[track_caller]
    pub fn check(&self, host: &mut Session) -> Pages {
        let found = read_both(host, self.before[0].len());
        assert!(!self.has_failed, "a write has failed");
        assert!(self.ends_with(0, &found[0]) && self.ends_with(1, &found[1]), "a write is lost");
        found
    }
}
