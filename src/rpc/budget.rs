//! Bounds the memory that the requests of all clients take together.

use std::sync::atomic::{AtomicUsize, Ordering};

use tiderace_engine::room;

use super::RpcError;

/// Holds the largest request.
const BUDGET_BYTES: usize = 128 << 20;
/// What each client may take without asking, so that a large request shuts out no small one.
const FREE_BYTES: usize = 256 << 10;
/// The line, its text unescaped, and the copy that a method takes.
const COPIES: usize = 4;
/// Measured on lists of small objects, which take the most.
const BYTES_PER_VALUE: usize = 512;

#[derive(Default)]
pub(super) struct Budget {
    taken: AtomicUsize,
}

/// One request's share, which returns when this is dropped.
pub(super) struct Share<'a> {
    budget: &'a Budget,
    bytes: usize,
}

impl Budget {
    pub fn share(&self) -> Share<'_> {
        Share { budget: self, bytes: 0 }
    }
}

impl Share<'_> {
    /// Grows to cover a line of this length, with this many JSON values.
    pub fn cover(&mut self, line_bytes: usize, values: usize) -> Result<(), RpcError> {
        let needed = (COPIES * line_bytes + BYTES_PER_VALUE * values).saturating_sub(FREE_BYTES);
        if needed <= self.bytes {
            return Ok(());
        }
        // In steps, since a line grows by a few KiB at a time.
        let more = needed.next_multiple_of(1 << 20) - self.bytes;
        self.bytes += more;
        if self.budget.taken.fetch_add(more, Ordering::Relaxed) + more > BUDGET_BYTES {
            return Err(RpcError::busy("other large requests are under way; try again"));
        }
        room::check("this request", self.bytes as u64).map_err(RpcError::refused)
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        self.budget.taken.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}
