//! Holds a host's command while its volume is offline and may return.
//!
//! A held job has nothing in the volume's queue that it has not had before, so it is watched like any late write.

use std::time::Duration;

use tiderace_reactor::Time;

use super::state::{Hold, Next, State};
use super::{Job, Owner, Step};
use crate::{Failure, Op, Storage, VolumeInfo};

/// Then the host is told to send the command again. This outlasts a reopening, and is far below any host's timeout.
const LONGEST_HOLD: Duration = Duration::from_secs(5);

impl Job {
    /// Nothing wakes a held job. Its connection steps it when the volume returns, and at each tick.
    pub fn is_held(&self) -> bool {
        matches!(self.state, State::Held(..))
    }

    #[inline]
    pub(super) fn may_be_held(&self, storage: &Storage) -> bool {
        let needs_disk = !matches!(self.op, Op::Reply { .. } | Op::Parameters { .. } | Op::ControlRequest);
        needs_disk && (self.is_held() || !storage.volume(self.volume).info.online)
    }

    /// `None` if the job may go on.
    #[cold]
    pub(super) fn await_volume(&mut self, storage: &mut Storage, owner: Owner) -> Option<Step> {
        let VolumeInfo { online, geometry, read_only, .. } = storage.volume(self.volume).info;
        let next = self.state.next().unwrap_or(Next::Slice);
        let hold = match self.state {
            State::Held(_, hold) => hold,
            _ => Hold {
                until: storage.now() + LONGEST_HOLD,
                block_size: geometry.block_size,
                blocks: geometry.blocks,
                waits_ended: storage.waits_ended(self.volume),
            },
        };
        self.state = State::Ready(next);
        let is_command = self.stopwatch.began() != Time::NEVER;
        let failure = if hold.waits_ended != storage.waits_ended(self.volume) {
            // The volume may be back already, without the data that this command counts on.
            Failure::Offline
        } else if online {
            if geometry.block_size != hold.block_size || geometry.blocks < hold.blocks {
                Failure::Busy
            } else if read_only && self.unwritten().is_some_and(|scope| scope.volume == self.volume) {
                Failure::WriteProtected
            } else {
                return None;
            }
        } else if !storage.is_awaited(self.volume) {
            Failure::Offline
        } else if storage.policy(self.volume).elsewhere {
            Failure::PathStandby
        } else if !is_command || storage.now() >= hold.until {
            Failure::Awaited
        } else {
            return Some(self.wait(State::Held(next, hold)));
        };
        self.failure = Some(failure);
        Some(self.finish(storage, owner))
    }

    /// Goes on with data that came while the volume was offline.
    #[cold]
    pub(super) fn write_fetched(&mut self, storage: &mut Storage, owner: Owner) -> Step {
        if self.may_be_held(storage)
            && let Some(step) = self.await_volume(storage, owner)
        {
            return step;
        }
        while let Some((buffer, len)) = self.shelf.take_first(&mut storage.requests) {
            self.use_fetched(storage, owner, buffer, len);
        }
        self.advance(Next::Slice, storage, owner)
    }
}
