//! A task's write data as it arrives: unsolicited, or in answer to R2Ts (RFC 7143, 11.7 and 11.8).

use std::ops::Range;
use std::time::Duration;

use tiderace_bdev::{CommandHandle, Intake, Job, Owner, Storage};
use tiderace_reactor::{Buffer, Cause, Payer, Time, Want};

use crate::pdu::{DataOut, FINAL, NO_TAG};

/// Offsets count from the start of the command's data.
pub(super) struct Sequence {
    /// Unsolicited data gets its buffer when its first byte is here, and none if it is to be dropped.
    pub intake: Intake,
    waiting_since: Option<Time>,
    /// How much of unsolicited data the job wants. More may come.
    wanted: u32,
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
        Self { burst_end: len, ..Self::solicited(Intake::without_buffer(len), NO_TAG) }
    }

    pub fn solicited(intake: Intake, transfer_tag: u32) -> Self {
        let burst_end = intake.missing().start;
        Self { intake, waiting_since: None, wanted: 0, burst_end, transfer_tag, data_sn: 0, has_lost_pdu: false }
    }

    fn received(&self) -> u32 {
        self.intake.missing().start
    }

    pub fn transfer_tag(&self) -> u32 {
        self.transfer_tag
    }

    fn is_unsolicited(&self) -> bool {
        self.transfer_tag == NO_TAG
    }

    /// Begins the next burst, if the last has ended and data is still missing. Gives the range for its R2T.
    pub fn begin_burst(&mut self, max_burst: u32) -> Option<Range<u32>> {
        let missing = self.intake.missing();
        let is_between_bursts = !self.is_unsolicited() && missing.start == self.burst_end && !self.has_lost_pdu;
        if !is_between_bursts || missing.is_empty() {
            return None;
        }
        self.burst_end = missing.start + (missing.end - missing.start).min(max_burst);
        self.data_sn = 0;
        Some(missing.start..self.burst_end)
    }

    /// Checks the header of a PDU with `len` bytes of data.
    pub fn accept(&mut self, pdu: &DataOut, len: u32) -> Result<Order, Cause> {
        if pdu.data_sn.get() != self.data_sn {
            self.has_lost_pdu = true;
        }
        if self.has_lost_pdu {
            return Ok(Order::AfterGap);
        }
        if pdu.buffer_offset.get() != self.received() {
            return Err(Cause::Protocol("a Data-Out PDU is not at the next offset"));
        }
        let left = self.burst_end - self.received();
        let is_final = pdu.flags & FINAL != 0;
        if len > left || left == 0 || (len < left && is_final && !self.is_unsolicited()) {
            return Err(Cause::Protocol("a Data-Out sequence is not as long as was asked for or negotiated"));
        }
        self.data_sn = self.data_sn.wrapping_add(1);
        Ok(Order::Next { ends_burst: len == left || is_final })
    }

    /// Asks the pool for a buffer, if the job wants the data and has none for it.
    pub fn find_buffer(&mut self, job: &mut Job, owner: Owner, storage: &mut Storage) -> BufferState {
        if self.intake.has_buffer() || !self.is_unsolicited() {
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
            self.wanted = len;
            let want = Want { bytes, payer: Payer { volume: Some(job.volume()), ..owner.payer }, arriving: true };
            if let Some(buffer) = storage.request_buffer(owner.handle, want) {
                self.grant(buffer);
                return BufferState::JustTaken;
            }
        }
        let since = *self.waiting_since.get_or_insert(storage.now());
        BufferState::Waiting(storage.now().since(since))
    }

    pub fn is_waiting_for_buffer(&self) -> bool {
        self.waiting_since.is_some()
    }

    /// Takes the buffer that it has waited for.
    pub fn grant(&mut self, buffer: Buffer) {
        self.intake.give_buffer(buffer, self.wanted);
    }

    /// Ends any wait for a buffer, and gives back those that it has.
    pub fn release_buffer(&mut self, handle: CommandHandle, storage: &mut Storage) {
        if self.waiting_since.take().is_some() {
            storage.cancel_waits(|other| other == handle);
        }
        self.intake.release(&mut storage.pool);
    }

    /// Whether the burst that has just ended was the last.
    pub fn is_complete(&self) -> bool {
        self.is_unsolicited() || self.intake.missing().is_empty()
    }

    /// The bytes that have come, if they came without being asked for.
    pub fn unsolicited_bytes(&self) -> Option<u32> {
        self.is_unsolicited().then_some(self.received())
    }

    /// At the end of a PDU, hands the task's job what is ready for it.
    pub fn hand_over(&mut self, job: Option<&mut Job>, ends_burst: bool, owner: Owner, storage: &mut Storage) {
        let Some(job) = job else {
            self.intake.release(&mut storage.pool);
            return;
        };
        if !self.is_unsolicited() {
            self.intake.hand_over(job, owner, storage);
        } else if ends_burst && let Some(buffer) = self.intake.take_buffer() {
            job.provide(buffer);
        }
    }
}
