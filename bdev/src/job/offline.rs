//! Holds a host's command while its volume is offline and may return.
//!
//! A held job has nothing in the volume's queue that it has not had before, so it is watched like any late write.

use std::time::Duration;

use tiderace_reactor::Time;

use super::{Job, Owner, Step};
use crate::{Failure, Op, Storage, VolumeInfo};

/// Then the host is told to send the command again. This outlasts a reopening, and is far below any host's timeout.
const LONGEST_HOLD: Duration = Duration::from_secs(5);

pub(super) struct Hold {
    until: Time,
    /// What the command was checked against.
    block_size: u32,
    blocks: u64,
    waits_ended: u32,
}

impl Job {
    /// Nothing wakes a held job. Its connection steps it when the volume returns, and at each tick.
    pub fn is_held(&self) -> bool {
        self.hold.is_some()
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
        let hold = self.hold.take().unwrap_or(Hold {
            until: storage.now() + LONGEST_HOLD,
            block_size: geometry.block_size,
            blocks: geometry.blocks,
            waits_ended: storage.waits_ended(self.volume),
        });
        let is_command = self.stopwatch.began() != Time::NEVER;
        self.failure = Some(match online {
            // The volume may be back already, without the data that this command counts on.
            _ if hold.waits_ended != storage.waits_ended(self.volume) => Failure::Offline,
            true if geometry.block_size != hold.block_size || geometry.blocks < hold.blocks => Failure::Busy,
            true if read_only && self.unwritten().is_some_and(|it| it.volume == self.volume) => Failure::WriteProtected,
            true => return None,
            false if !storage.is_awaited(self.volume) => Failure::Offline,
            false if !is_command || storage.now() >= hold.until => Failure::Awaited,
            false => {
                self.hold = Some(hold);
                return Some(Step::Wait);
            }
        });
        Some(self.finish(storage, owner))
    }

    /// Goes on with data that came while the volume was offline.
    #[cold]
    pub(super) fn write_fetched(&mut self, storage: &mut Storage, owner: Owner, len: u32) -> Step {
        self.with_buffer(storage, owner, len, |job, storage, buffer| {
            job.follow_up = None;
            job.fetched(storage, owner, buffer, len);
            job.advance(storage, owner)
        })
    }
}
