//! The short way to RAM and null volumes: a core carries out their requests itself, with no queue.
//!
//! Each range must lie inside the volume. A method that says `false` has met another core or a loan, and has done nothing.

use std::ops::Range;
use std::sync::Arc;

use tiderace_reactor::{DiskOp, Loan, Time, wide};

use crate::backends::ram::{Ram, range};
use crate::loans::Lending;
use crate::merge::{Merge, STORED_AT};
use crate::stripes::Stripes;

#[derive(Clone)]
pub(crate) enum Memory {
    Ram { ram: Ram, guard: Arc<Guard> },
    Null,
}

/// What keeps the cores' reads and writes of one RAM volume whole.
pub(crate) struct Guard {
    stripes: Stripes,
    lending: Lending,
}

impl Guard {
    /// A write locks and then looks for loans, and a loan is made and then looks for locks. So one sees the other.
    #[inline]
    fn try_change(&self, ram: &Ram, bytes: Range<usize>, change: impl FnOnce()) -> bool {
        let mut is_changed = false;
        self.stripes.try_write(bytes.clone(), || {
            if ram.is_lent(bytes) {
                self.lending.note_held_write();
            } else {
                change();
                is_changed = true;
            }
        });
        is_changed
    }
}

impl Memory {
    pub fn ram(ram: Ram) -> Self {
        Self::Ram { ram, guard: Arc::new(Guard { stripes: Stripes::new(), lending: Lending::default() }) }
    }

    #[inline]
    pub fn prefetch(&self, offset: u64, len: usize) {
        if let Self::Ram { ram, .. } = self {
            ram.prefetch(offset, len);
        }
    }

    #[inline]
    pub fn find_page(&self, offset: u64) {
        if let Self::Ram { ram, .. } = self {
            ram.find_page(offset);
        }
    }

    #[inline(always)]
    pub fn try_read(&self, offset: u64, to: &mut [u8]) -> bool {
        let Self::Ram { ram, guard } = self else {
            to.fill(0);
            return true;
        };
        guard.stripes.try_read(
            range(offset, to.len()),
            #[inline(always)]
            move || ram.read(offset, to),
        )
    }

    pub fn try_lend(&self, offset: u64, len: usize, now: Time) -> Option<Loan> {
        let Self::Ram { ram, guard } = self else { return None };
        if !guard.lending.is_open(now) {
            return None;
        }
        let loan = ram.lend(range(offset, len))?;
        guard.stripes.are_free(range(offset, len)).then_some(loan)
    }

    #[inline]
    pub fn try_write(&self, offset: u64, bytes: &[u8]) -> bool {
        let Self::Ram { ram, guard } = self else { return true };
        guard.try_change(ram, range(offset, bytes.len()), || ram.write(offset, bytes))
    }

    fn try_zero(&self, offset: u64, len: usize) -> bool {
        let Self::Ram { ram, guard } = self else { return true };
        guard.try_change(ram, range(offset, len), || ram.zero(offset, len))
    }

    /// Reads what is stored, and then writes if `merge` says so, with no other write between.
    fn try_merge(&self, offset: u64, skip: u32, len: u32, merge: Merge, buffer: &mut [u8]) -> bool {
        let Self::Ram { ram, guard } = self else {
            return self.try_read(offset, part(buffer, STORED_AT, len));
        };
        guard.try_change(ram, range(offset, wide(len)), || {
            ram.read(offset, part(buffer, STORED_AT, len));
            if merge.apply(buffer, len) {
                ram.write(offset, part(buffer, skip, len));
            }
        })
    }

    pub fn try_request(&self, op: DiskOp, merge: Option<Merge>, buffer: &mut [u8]) -> bool {
        match (op, merge) {
            (DiskOp::Read { offset, skip, len }, _) => self.try_read(offset, part(buffer, skip, len)),
            (DiskOp::Write { offset, skip, len, .. }, None) => self.try_write(offset, part(buffer, skip, len)),
            (DiskOp::Write { offset, skip, len, .. }, Some(merge)) => self.try_merge(offset, skip, len, merge, buffer),
            (DiskOp::Zero { offset, len, .. }, _) => self.try_zero(offset, wide(len)),
            (DiskOp::Flush, _) => true,
        }
    }
}

fn part(buffer: &mut [u8], skip: u32, len: u32) -> &mut [u8] {
    &mut buffer[wide(skip)..][..wide(len)]
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tiderace_reactor::{Accounts, CHUNK_BYTES, Data, Pages, Payer, Pool, Region, Want};

    use super::*;

    const CHUNK: usize = wide(CHUNK_BYTES);

    fn memory() -> Memory {
        Memory::ram(Ram::new(1 << 20, Pages::Plain).unwrap())
    }

    fn at(millis: u64) -> Time {
        Time::ZERO + Duration::from_millis(millis)
    }

    #[test]
    fn a_loan_keeps_out_every_kind_of_write_and_then_lending_pauses() {
        let memory = memory();
        let write = DiskOp::Write { offset: 0, skip: 0, len: 512, fua: false };
        let zero = DiskOp::Zero { offset: 0, len: 512, deallocate: true };
        for (start, (op, merge)) in (0..).step_by(1000).zip([(write, None), (write, Some(Merge::Or)), (zero, None)]) {
            let loan = memory.try_lend(0, CHUNK, at(start)).expect("the pause is over");
            assert!(!memory.try_request(op, merge, &mut vec![1; CHUNK]));
            assert!(memory.try_read(0, &mut [0; 512]));
            assert!(memory.try_lend(0, CHUNK, at(start)).is_none());
            drop(loan);
            assert!(memory.try_request(op, merge, &mut vec![1; CHUNK]));
            assert!(memory.try_lend(0, CHUNK, at(start + 999)).is_none());
        }
    }

    #[test]
    fn lent_bytes_are_of_one_write_while_another_thread_writes() {
        let memory = memory();
        let accounts = Accounts { connections: 1, volumes: 1, targets: 1 };
        let mut pool = Pool::new(Region::on_demand(Pool::MIN_BYTES).unwrap(), accounts);
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| {
                for value in (0..=u8::MAX).cycle().take(5000) {
                    let bytes = vec![value; CHUNK];
                    while !memory.try_write(0, &bytes) {}
                }
            });
            // Time runs so fast that no pause lasts.
            for now in (0..).step_by(2000).map(at) {
                let Some(loan) = memory.try_lend(0, CHUNK, now) else { continue };
                let buffer = pool.take(Want { bytes: CHUNK_BYTES, payer: Payer::default(), arriving: false }).unwrap();
                let mut data = Data::lent(loan, buffer, CHUNK_BYTES);
                let bytes = data.bytes();
                assert!(bytes[1..] == bytes[..CHUNK - 1]);
                pool.give(data.into_buffer());
                if writer.is_finished() {
                    break;
                }
            }
        });
    }
}
