//! The short way to RAM and null volumes: a core carries out their requests itself, with no queue.
//!
//! Each range must lie inside the volume. A method that says `false` has met another core, and has done nothing.

use std::sync::Arc;

use tiderace_reactor::{DiskOp, wide};

use crate::backends::ram::{Ram, range};
use crate::merge::{Merge, STORED_AT};
use crate::stripes::Stripes;

#[derive(Clone)]
pub(crate) enum Memory {
    Ram { ram: Ram, stripes: Arc<Stripes> },
    Null,
}

impl Memory {
    pub fn ram(ram: Ram) -> Self {
        Self::Ram { ram, stripes: Arc::new(Stripes::new()) }
    }

    #[inline]
    pub fn prefetch(&self, offset: u64, len: usize) {
        if let Self::Ram { ram, .. } = self {
            ram.prefetch(offset, len);
        }
    }

    #[inline]
    pub fn try_read(&self, offset: u64, to: &mut [u8]) -> bool {
        let Self::Ram { ram, stripes } = self else {
            to.fill(0);
            return true;
        };
        stripes.try_read(range(offset, to.len()), || ram.read(offset, to))
    }

    #[inline]
    pub fn try_write(&self, offset: u64, bytes: &[u8]) -> bool {
        let Self::Ram { ram, stripes } = self else { return true };
        stripes.try_write(range(offset, bytes.len()), || ram.write(offset, bytes))
    }

    fn try_zero(&self, offset: u64, len: usize) -> bool {
        let Self::Ram { ram, stripes } = self else { return true };
        stripes.try_write(range(offset, len), || ram.zero(offset, len))
    }

    /// Reads what is stored, and then writes if `merge` says so, with no other write between.
    fn try_merge(&self, offset: u64, skip: u32, len: u32, merge: Merge, buffer: &mut [u8]) -> bool {
        let Self::Ram { ram, stripes } = self else {
            return self.try_read(offset, part(buffer, STORED_AT, len));
        };
        stripes.try_write(range(offset, wide(len)), || {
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
