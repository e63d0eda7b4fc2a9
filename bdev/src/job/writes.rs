//! What holds for every change that a job makes: it never lands on a newer one, and it honours write-through.

use std::ops::Range;

use tiderace_reactor::{Buffer, DiskOp, Time, wide};

use super::state::Next;
use super::{Job, Owner, Step};
use crate::late::{GIVEN_UP_AFTER, LATE_AFTER, Lateness, Scope, Writer};
use crate::merge::Merge;
use crate::{CommandHandle, CopySegment, DiscardRange, Failure, Op, Storage};

fn span(ranges: impl Iterator<Item = Range<u64>>) -> Option<Range<u64>> {
    ranges.filter(|range| !range.is_empty()).reduce(|all, next| all.start.min(next.start)..all.end.max(next.end))
}

pub(super) fn listed_scope(op: Op, volume: u16, list: &Buffer) -> Option<Scope> {
    match op {
        Op::Discard { ranges } => {
            let all = (0..wide(ranges)).map(|index| DiscardRange::load(list.bytes(), index));
            let bytes = span(all.map(|range| range.offset..range.offset + range.len))?;
            Some(Scope { volume, bytes, is_approximate: ranges > 1 })
        }
        // A retry begins with the same segment, so that one's volume is enough.
        Op::Copy { segments } => {
            let all = (0..wide(segments)).map(|index| CopySegment::load(list.bytes(), index));
            let (volume, _) = all.clone().find(|segment| segment.len > 0)?.to;
            let there = all.filter(|segment| segment.to.0 == volume);
            let bytes = span(there.map(|CopySegment { to: (_, offset), len, .. }| offset..offset + u64::from(len)))?;
            Some(Scope { volume, bytes, is_approximate: segments > 1 })
        }
        _ => None,
    }
}

impl Job {
    #[inline]
    fn writer(&self, handle: CommandHandle) -> Writer {
        let has_parameters = !matches!(self.op, Op::Write { .. } | Op::Or { .. } | Op::Compare { .. });
        Writer { connection: handle.connection, arrived: self.stopwatch.began(), has_parameters }
    }

    /// `position`, less a slice that has been fetched and is still to be written.
    fn handed_over(&self) -> u64 {
        match self.state.next() {
            Some(Next::Compare(DiskOp::Write { len, .. })) => self.position - u64::from(len),
            _ => self.position,
        }
    }

    /// What it has yet to hand to the volume, if anything.
    pub(super) fn unwritten(&self) -> Option<Scope> {
        let (offset, len) = match self.op {
            Op::Write { offset, len, .. } | Op::Or { offset, len, .. } | Op::CompareAndWrite { offset, len, .. } => {
                (offset, len.into())
            }
            Op::Compare { offset, len, write_first: true } => (offset, len.into()),
            Op::Zero { offset, len, .. } | Op::Fill { offset, len } => (offset, len),
            Op::Discard { .. } | Op::Copy { .. } => return self.listed.clone(),
            Op::Parameters { .. } => {
                return Some(Scope { volume: self.volume, bytes: 0..u64::MAX, is_approximate: true });
            }
            _ => return None,
        };
        let bytes = offset + self.handed_over()..offset + len;
        (!bytes.is_empty()).then_some(Scope { volume: self.volume, bytes, is_approximate: false })
    }

    /// A connection calls this for each of its commands every [`LATE_AFTER`], whether or not they can run.
    #[inline]
    pub fn watch_if_late(&mut self, storage: &mut Storage, handle: CommandHandle) {
        let arrived = self.stopwatch.began();
        if arrived != Time::NEVER && storage.now() >= arrived + LATE_AFTER && self.lateness == Lateness::OnTime {
            self.watch_from(arrived, storage, handle);
        }
    }

    /// For a new job, whose command may have lain unread since `arrived`.
    #[cold]
    pub fn watch_from(&mut self, arrived: Time, storage: &mut Storage, handle: CommandHandle) {
        if let Some(scope) = self.unwritten() {
            self.lateness = storage.late.watch(Writer { arrived, ..self.writer(handle) }, scope);
        }
    }

    /// After `false` the job has failed.
    #[inline]
    pub(super) fn may_write(&mut self, storage: &Storage) -> bool {
        if storage.late.is_overtaken(self.lateness) {
            self.failure.get_or_insert(Failure::Overtaken);
        }
        self.failure.is_none()
    }

    /// Hands a write or a zeroing to the volume, unless the job has failed.
    pub(super) fn write(
        &mut self,
        storage: &mut Storage,
        owner: Owner,
        mut op: DiskOp,
        merge: Option<Merge>,
        buffer: Buffer,
    ) {
        if !self.may_write(storage) {
            storage.pool.give(buffer);
            return;
        }
        storage.late.announce(self.writer(owner.handle), self.volume, op.bytes(), storage.now());
        if let (Op::Write { .. }, DiskOp::Write { offset, len, .. }) = (self.op, op)
            && storage.volume(self.volume).write_at_once(offset, &buffer.bytes()[..wide(len)])
        {
            storage.pool.give(buffer);
            return;
        }
        if let DiskOp::Write { fua, .. } = &mut op {
            *fua |= storage.writes_through(self.volume);
            let volume = storage.volume(self.volume);
            if *fua && !volume.capabilities.fua {
                *fua = false;
                self.ends_in_flush.get_or_insert(volume.failed_syncs());
            }
        }
        self.unflushed |= !matches!(op, DiskOp::Write { fua: true, .. });
        self.in_disk += 1;
        if let Some(request) = storage.submit(owner.handle, self.volume, op, merge, buffer) {
            let arrived = self.stopwatch.began();
            request.yields_from = if self.lateness == Lateness::OnTime { arrived + GIVEN_UP_AFTER } else { arrived };
            request.is_continued = self.is_more_coming();
        }
    }

    /// Whether its flush has failed only because every flush does after a loss, and none has been added since it wrote.
    /// A disk that has been closed meanwhile counts no loss, and so cannot tell.
    pub(super) fn has_met_only_an_older_loss(&self, storage: &Storage) -> bool {
        let failed_syncs = storage.volume(self.volume).failed_syncs();
        failed_syncs > 0 && self.ends_in_flush == Some(failed_syncs)
    }

    #[cold]
    pub(super) fn flush_own_writes(&mut self, storage: &mut Storage, owner: Owner) -> Step {
        self.with_buffer(storage, owner, 0, |job, storage, buffer| {
            job.unflushed = false;
            job.run(storage, owner, DiskOp::Flush, buffer)
        })
    }
}
