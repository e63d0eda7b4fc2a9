//! One buffer of a task's write data as it arrives: unsolicited, or in answer to R2Ts (RFC 7143, 11.7 and 11.8).

use std::ops::Range;
use std::time::Duration;

use tiderace_bdev::{CommandHandle, Job, Owner, Storage};
use tiderace_reactor::{Buffer, Cause, Payer, Time, Want, narrow, wide};

use crate::pdu::{DataOut, FINAL, NO_TAG};

/// Offsets count from the start of the command's data.
pub(super) struct Sequence {
    /// Unsolicited data gets its buffer when its first byte is here, and none if it is to be dropped.
    buffer: Option<Buffer>,
    waiting_since: Option<Time>,
    /// The part that the buffer keeps. Unsolicited data may go on past its end.
    start: u32,
    end: u32,
    received: u32,
    burst_end: u32,
    /// The R2T's, or [`NO_TAG`] for unsolicited data.
    transfer_tag: u32,
    /// That of the next Data-Out.
    data_sn: u32,
    has_lost_pdu: bool,
}

/// What a Data-Out PDU is to its sequence.
pub(super) enum Order {
    Next {
        ends_burst: bool,
    },
    /// An earlier one was lost.
    AfterGap,
}

/// Whether arriving data has somewhere to go.
pub(super) enum BufferState {
    /// It had a buffer already, or needs none.
    Ready,
    JustTaken,
    /// For so long.
    Waiting(Duration),
}

impl Sequence {
    pub fn unsolicited(len: u32) -> Self {
        Self {
            buffer: None,
            waiting_since: None,
            start: 0,
            end: 0,
            received: 0,
            burst_end: len,
            transfer_tag: NO_TAG,
            data_sn: 0,
            has_lost_pdu: false,
        }
    }

    /// `buffer` is for the bytes in `range`, and already has those before `received`.
    pub fn solicited(buffer: Buffer, range: Range<u32>, received: u32, transfer_tag: u32) -> Self {
        let buffer = Some(buffer);
        Self { buffer, start: range.start, end: range.end, received, transfer_tag, ..Self::unsolicited(received) }
    }

    pub fn transfer_tag(&self) -> u32 {
        self.transfer_tag
    }

    fn is_unsolicited(&self) -> bool {
        self.transfer_tag == NO_TAG
    }

    /// Begins the next burst, if the last has ended and data is still missing. Gives the range for its R2T.
    pub fn begin_burst(&mut self, max_burst: u32) -> Option<Range<u32>> {
        let is_between_bursts = !self.is_unsolicited() && self.received == self.burst_end && !self.has_lost_pdu;
        if !is_between_bursts || self.received >= self.end {
            return None;
        }
        self.burst_end = self.received + (self.end - self.received).min(max_burst);
        self.data_sn = 0;
        Some(self.received..self.burst_end)
    }

    /// Checks the header of a PDU with `len` bytes of data.
    pub fn accept(&mut self, pdu: &DataOut, len: u32) -> Result<Order, Cause> {
        if pdu.data_sn.get() != self.data_sn {
            self.has_lost_pdu = true;
        }
        if self.has_lost_pdu {
            return Ok(Order::AfterGap);
        }
        if pdu.buffer_offset.get() != self.received {
            return Err(Cause::Protocol("a Data-Out PDU is not at the next offset"));
        }
        let left = self.burst_end - self.received;
        let is_final = pdu.flags & FINAL != 0;
        if len > left || left == 0 || (len < left && is_final && !self.is_unsolicited()) {
            return Err(Cause::Protocol("a Data-Out sequence is not as long as was asked for or negotiated"));
        }
        self.data_sn = self.data_sn.wrapping_add(1);
        Ok(Order::Next { ends_burst: len == left || is_final })
    }

    /// Asks the pool for a buffer, if the job wants the data and has none for it.
    pub fn find_buffer(&mut self, job: &mut Job, owner: Owner, storage: &mut Storage) -> BufferState {
        if self.buffer.is_some() {
            if let Some(since) = self.waiting_since.take() {
                job.waited_for_buffer(storage.now().since(since));
            }
            return BufferState::Ready;
        }
        let Some((len, bytes)) = job.first_fetch() else {
            self.waiting_since = None;
            return BufferState::Ready;
        };
        if self.waiting_since.is_none() {
            self.end = len;
            let want = Want { bytes, payer: Payer { volume: Some(job.volume()), ..owner.payer }, arriving: true };
            self.buffer = storage.request_buffer(owner.handle, want);
        }
        if self.buffer.is_some() {
            return BufferState::JustTaken;
        }
        let since = *self.waiting_since.get_or_insert(storage.now());
        BufferState::Waiting(storage.now().since(since))
    }

    pub fn is_waiting_for_buffer(&self) -> bool {
        self.waiting_since.is_some()
    }

    /// Takes the buffer that it has waited for.
    pub fn grant(&mut self, buffer: Buffer) {
        self.buffer = Some(buffer);
    }

    /// Ends any wait for a buffer, and gives back one that it has.
    pub fn release_buffer(&mut self, handle: CommandHandle, storage: &mut Storage) {
        if self.waiting_since.take().is_some() {
            storage.cancel_waits(|other| other == handle);
        }
        if let Some(buffer) = self.buffer.take() {
            storage.pool.give(buffer);
        }
    }

    /// Takes the next bytes, and keeps those that belong in the buffer.
    pub fn store(&mut self, data: &[u8]) {
        let kept = data.len().min(wide(self.end.saturating_sub(self.received)));
        if let Some(buffer) = &mut self.buffer
            && kept > 0
        {
            buffer.bytes_mut()[wide(self.received - self.start)..][..kept].copy_from_slice(&data[..kept]);
        }
        self.received += narrow(data.len());
    }

    /// Whether the burst that has just ended was the last.
    pub fn is_complete(&self) -> bool {
        self.is_unsolicited() || self.received == self.end
    }

    /// The bytes that have come, if they came without being asked for.
    pub fn unsolicited_bytes(&self) -> Option<u32> {
        self.is_unsolicited().then_some(self.received)
    }

    /// Hands the data to the task's job, if it still has one.
    pub fn finish(mut self, job: Option<&mut Job>, owner: Owner, storage: &mut Storage) {
        let Some(buffer) = self.buffer.take() else { return };
        match job {
            Some(job) if self.is_unsolicited() => job.provide(buffer),
            Some(job) => job.fetched(storage, owner, buffer, self.end - self.start),
            None => storage.pool.give(buffer),
        }
    }
}
