//! The copier, which makes snapshots, clones, restores and moves, a short run of slices at a time.
//!
//! It decides what to copy when. The copying itself is a [`Transfer`], and time is given to it, so the simulator can
//! step it. A volume that is being served has the copier's [`Gate`] in its policy.

mod gate;
#[cfg(test)]
mod tests;
mod wanted;

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tiderace_reactor::Time;

pub use self::gate::{Gate, Goal};

/// A file system keeps all writes out of a file while it shares a run's blocks.
pub(crate) const RUN_BYTES: u64 = 1 << 20;
const SLOW_RUN: Duration = Duration::from_millis(2);
/// While hosts write, it shares blocks for this long and then leaves the file to them for as long.
const REST: Duration = Duration::from_millis(2);
/// So much can be left for the end of a move, when the volume's I/O is paused.
const CAUGHT_UP_SLICES: u64 = 64;

/// A source and the copy that is made of it. Its calls may wait.
pub trait Transfer {
    /// Where the source's next data is, from `offset` on. The answer may be too low.
    fn next_data(&mut self, offset: u64) -> io::Result<u64>;

    /// Makes the copy hold what the source holds, and says how much of that is data.
    ///
    /// Unless it `is_again`, the copy holds zeroes there.
    fn copy(&mut self, bytes: Range<u64>, is_again: bool) -> io::Result<u64>;

    /// Whether the source takes no write during [`Self::copy`].
    fn keeps_writes_out(&self) -> bool {
        false
    }
}

#[derive(Debug, thiserror::Error)]
pub enum CopyError {
    #[error("the copy was given up")]
    Abandoned,
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// When to call [`Copier::step`] again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    AtOnce,
    /// Or sooner, if the gate's bell rings.
    At(Time),
    /// Nothing is pending. For [`Goal::Latest`], that lasts until the bell rings.
    Complete,
}

/// What so many bytes take at this rate.
pub fn time_for(bytes: u64, bytes_per_second: Option<u64>) -> Duration {
    bytes_per_second.map_or(Duration::ZERO, |rate| Duration::from_secs_f64(bytes as f64 / rate as f64))
}

pub struct Copier {
    gate: Arc<Gate>,
    bytes_per_second: Option<u64>,
    /// Before this, only what a write waits for is copied.
    due: Time,
    /// The next slice of this pass over the source.
    cursor: u64,
    is_first_pass: bool,
    pending_at_start_of_pass: u64,
    /// Once the hosts mark slices as fast as they are copied: twice the gate's allowance. It falls by one for each slice
    /// that is copied, so they may mark half as many.
    double_allowance: Option<u64>,
    /// Since when it has copied without a rest.
    works_since: Option<Time>,
    /// When the last step began, if it copied a run of its own choice.
    run_began: Option<Time>,
    /// A run of many extents is slow, and a write may have to wait for it. So the next is then shorter.
    run_bytes: u64,
}

impl Copier {
    /// The rate holds for the first pass, and not for what writes wait for or have marked.
    pub fn new(gate: Arc<Gate>, bytes_per_second: Option<u64>) -> Self {
        Self {
            pending_at_start_of_pass: gate.slice_count(),
            gate,
            bytes_per_second,
            due: Time::ZERO,
            cursor: 0,
            is_first_pass: true,
            double_allowance: None,
            works_since: None,
            run_began: None,
            run_bytes: RUN_BYTES,
        }
    }

    /// In the first pass, the slice from which on nothing has been copied, but for what writes have waited for.
    pub fn untouched_from(&self) -> Option<u64> {
        self.is_first_pass.then_some(self.cursor)
    }

    /// Goes on where the copier of another process was.
    pub fn resume(&mut self, untouched_from: Option<u64>) {
        self.is_first_pass = untouched_from.is_some();
        self.cursor = untouched_from.unwrap_or(0).min(self.gate.slice_count());
    }

    /// Whether so little is pending that a move may pause its volume.
    pub fn is_caught_up(&self) -> bool {
        !self.is_first_pass && self.gate.pending_slices() <= CAUGHT_UP_SLICES
    }

    /// Copies one run. For [`Goal::Instant`], the writes from before the gate must have left the disk.
    pub fn step(&mut self, transfer: &mut impl Transfer, now: Time) -> Result<Next, CopyError> {
        let next = self.copy_next_run(transfer, now);
        // Afterwards, since a write may have got in while the run was read.
        if self.gate.is_abandoned() { Err(CopyError::Abandoned) } else { Ok(next?) }
    }

    fn copy_next_run(&mut self, transfer: &mut impl Transfer, now: Time) -> io::Result<Next> {
        if let Some(began) = self.run_began.take() {
            let next = if now.since(began) > SLOW_RUN { self.run_bytes / 2 } else { self.run_bytes * 2 };
            self.run_bytes = next.min(RUN_BYTES).max(self.gate.slice_bytes());
        }
        if self.copy_wanted(transfer)? {
            return Ok(Next::AtOnce);
        }
        let slices = self.gate.slice_count();
        let Some(first) = self.gate.first_pending(self.cursor..slices) else { return Ok(self.end_pass()) };
        if transfer.keeps_writes_out() && now >= *self.works_since.get_or_insert(now) + REST {
            self.works_since = None;
            if self.gate.take_has_writes() {
                self.due = self.due.max(now + REST);
            }
        }
        if self.is_first_pass && now < self.due {
            self.works_since = None;
            return Ok(Next::At(self.due));
        }
        let (run, data_bytes) = self.copy_run(transfer, first..slices)?;
        self.run_began = (self.gate.goal() == Goal::Instant).then_some(now);
        self.cursor = run.end;
        self.due = now + time_for(data_bytes, self.bytes_per_second);
        self.tighten(run.end - run.start);
        Ok(Next::AtOnce)
    }

    /// Says whether any write was waiting.
    fn copy_wanted(&self, transfer: &mut impl Transfer) -> io::Result<bool> {
        let Some((place, slices)) = self.gate.wanted.oldest() else { return Ok(false) };
        if let Some(first) = self.gate.first_pending(slices.clone()) {
            self.copy_run(transfer, first..slices.end)?;
        }
        match self.gate.first_pending(slices) {
            // A long discard takes turns with the other writes.
            Some(_) => self.gate.wanted.send_to_back(place),
            None => place.free(),
        }
        Ok(true)
    }

    /// Copies the start of `slices`, of which the first is pending. Gives that run, and its bytes of data.
    fn copy_run(&self, transfer: &mut impl Transfer, slices: Range<u64>) -> io::Result<(Range<u64>, u64)> {
        let gate = &self.gate;
        let first_with_data = transfer.next_data(slices.start * gate.slice_bytes())? / gate.slice_bytes();
        let longest = slices.start + self.run_bytes.div_ceil(gate.slice_bytes());
        let end = first_with_data.max(longest).min(slices.end);
        let run = slices.start..gate.first_copied(slices.start..end).unwrap_or(end);

        if gate.goal() == Goal::Latest {
            gate.clear(run.clone());
        }
        let data_bytes = transfer.copy(gate.bytes_of(&run), !self.is_first_pass)?;
        if gate.goal() == Goal::Instant {
            gate.clear(run.clone());
        }
        Ok((run, data_bytes))
    }

    fn end_pass(&mut self) -> Next {
        let pending = self.gate.pending_slices();
        let gains_too_little = pending > self.pending_at_start_of_pass / 4 * 3;
        if !self.is_first_pass && gains_too_little && self.double_allowance.is_none() {
            self.double_allowance = Some(2 * pending);
        }
        self.is_first_pass = false;
        self.pending_at_start_of_pass = pending;
        self.cursor = 0;
        if self.gate.first_pending(0..self.gate.slice_count()).is_some() { Next::AtOnce } else { Next::Complete }
    }

    fn tighten(&mut self, copied_slices: u64) {
        if let Some(double) = &mut self.double_allowance {
            if self.gate.is_allowance_lifted() {
                // Or the hosts would wait until all that they have marked meanwhile is copied.
                *double = 2 * self.gate.pending_slices();
            }
            *double = double.saturating_sub(copied_slices).max(CAUGHT_UP_SLICES);
            self.gate.set_allowance(*double / 2);
        }
    }
}
