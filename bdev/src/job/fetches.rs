//! Data on its way from the peer to a job. A write asks for a window of chunks at once, and they come in order.

use tiderace_reactor::{Buffer, CHUNK_BYTES, DiskOp, Payer, Want};

use super::state::{Next, State};
use super::{HALF_SLICE, Job, Owner, Step};
use crate::merge::{Merge, read_stored};
use crate::{Op, Storage};

/// The most that a write asks of its peer at once.
pub const WRITE_WINDOW_BYTES: u32 = 8 * CHUNK_BYTES;

/// Asks for `len` bytes of a command's data from `offset`, at the start of `buffer`.
pub struct Fetch {
    pub offset: u32,
    pub len: u32,
    pub buffer: Buffer,
}

impl Job {
    /// The length of the first fetch, and the size of buffer that it needs. For data that a peer sends unasked.
    pub fn first_fetch(&self) -> Option<(u32, u32)> {
        match self.op {
            Op::Write { len, .. } if len > 0 => Some((len.min(CHUNK_BYTES), len.min(CHUNK_BYTES))),
            Op::Compare { len, .. } | Op::Or { len, .. } if len > 0 => Some((len.min(HALF_SLICE), CHUNK_BYTES)),
            Op::Parameters { len, room } => Some((len, room)),
            _ => None,
        }
    }

    /// How much of a fetch's first `len` bytes the job can take now, leaving the rest to its next fetch.
    pub fn usable_part(&self, len: u32, storage: &Storage) -> Option<u32> {
        let block_size = storage.volume(self.volume).info.geometry.block_size;
        (!matches!(self.op, Op::Parameters { .. })).then_some(len - len % block_size)
    }

    #[inline]
    pub(super) fn fetch(&mut self, len: u32, buffer: Buffer) -> Fetch {
        let offset = self.offset_in_command() + self.ahead;
        self.ahead += len;
        self.owed += len;
        Fetch { offset, len, buffer }
    }

    /// The bytes of a write that the peer has not been asked for.
    #[inline]
    fn unasked(&self) -> u32 {
        let Op::Write { len, .. } = self.op else { return 0 };
        len - self.offset_in_command() - self.ahead
    }

    /// Whether the chunk after `position` has a buffer, or is about to be asked for after data that came unasked.
    #[inline]
    pub(super) fn is_more_coming(&self) -> bool {
        self.ahead > 0 || !self.claims.is_empty() || (self.position < CHUNK_BYTES.into() && self.unasked() > 0)
    }

    /// Whether a step may give another fetch before those that are open have been answered.
    #[inline]
    pub fn may_fetch_ahead(&self) -> bool {
        self.unasked() > 0 && self.ahead < WRITE_WINDOW_BYTES && self.failure.is_none() && self.shelf.is_empty()
    }

    /// The step of a job that has fetches open.
    pub(super) fn fetch_ahead(&mut self, storage: &mut Storage, owner: Owner) -> Step {
        let len = self.unasked().min(CHUNK_BYTES);
        let want = Want { bytes: len, payer: Payer { volume: Some(self.volume), ..owner.payer }, arriving: false };
        if self.may_fetch_ahead()
            && let Some(buffer) = storage.take_buffer(want)
        {
            return Step::Fetch(self.fetch(len, buffer));
        }
        Step::Wait
    }

    /// Claims buffers for the rest of the window, as far as they can be had at once. Says how many bytes they are for.
    pub(crate) fn claim_ahead(&mut self, storage: &mut Storage, owner: Owner) -> u32 {
        let payer = Payer { volume: Some(self.volume), ..owner.payer };
        let wanted = self.unasked().min(WRITE_WINDOW_BYTES - self.ahead);
        let mut claimed = 0;
        while claimed < wanted && storage.claim_buffer(&mut self.claims, payer) {
            claimed += CHUNK_BYTES;
        }
        claimed.min(self.unasked())
    }

    /// The next fetch that has been claimed.
    pub(crate) fn claimed_fetch(&mut self, storage: &mut Storage) -> Option<Fetch> {
        let buffer = storage.pool.redeem(&mut self.claims)?;
        Some(self.fetch(self.unasked().min(CHUNK_BYTES), buffer))
    }

    /// Answers the oldest open fetch.
    #[inline]
    pub fn fetched(&mut self, storage: &mut Storage, owner: Owner, buffer: Buffer) {
        // Only a command's last fetch is shorter than a chunk, unless it has only one open.
        let len = self.owed.min(CHUNK_BYTES);
        let offset = self.position + u64::from(self.ahead - self.owed);
        self.owed -= len;
        let is_offline = !storage.volume(self.volume).info.online;
        if self.shelf.is_empty() && !(is_offline && matches!(self.op, Op::Write { .. } | Op::Or { .. })) {
            self.use_fetched(storage, owner, buffer, len);
            return;
        }
        self.shelf.put(&mut storage.requests, offset..offset + u64::from(len), buffer);
        self.state = State::Ready(Next::WriteFetched);
    }

    /// Answers the only open fetch with its first `len` bytes, as [`Self::usable_part`] allows.
    pub fn fetched_part(&mut self, storage: &mut Storage, owner: Owner, buffer: Buffer, len: u32) {
        self.ahead = len;
        self.owed = len;
        if len == 0 {
            storage.pool.give(buffer);
        } else {
            self.fetched(storage, owner, buffer);
        }
    }

    /// Takes the `len` bytes at `position`.
    #[inline]
    pub(super) fn use_fetched(&mut self, storage: &mut Storage, owner: Owner, buffer: Buffer, len: u32) {
        self.state = State::Ready(Next::Slice);
        let position = self.position;
        self.position += u64::from(len);
        self.ahead -= len;
        let write = |start, fua| DiskOp::Write { offset: start + position, skip: 0, len, fua };
        match self.op {
            Op::Write { offset, fua, .. } => self.write(storage, owner, write(offset, fua), None, buffer),
            Op::Or { offset, fua, .. } => self.write(storage, owner, write(offset, fua), Some(Merge::Or), buffer),
            Op::Compare { offset, write_first: true, .. } => self.keep(buffer, Next::Compare(write(offset, true))),
            Op::Compare { offset, .. } => self.keep(buffer, Next::Compare(read_stored(offset + position, len))),
            _ => self.keep(buffer, Next::GiveParameters),
        }
    }
}
