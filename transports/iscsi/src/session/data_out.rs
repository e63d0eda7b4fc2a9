//! A command's data on its way to us: immediate, unsolicited, by R2T, or by RDMA READ.

use std::time::Duration;

use tiderace_bdev::{CommandHandle, Storage};
use tiderace_reactor::{Buffer, Cause, Payer, StagingBuffers, Time, Want, narrow, wide};
use tiderace_scsi::{Entry, Sense, Status};

use super::{Opened, Session};
use crate::mover::Mover;
use crate::pdu::{self, Header, NO_TAG, flag, opcode};

/// Data that has no buffer holds up all behind it, pings included. Hosts give a ping five seconds.
const STALL_LIMIT: Duration = Duration::from_secs(3);

/// Where the data of the PDU being read goes.
#[derive(Clone, Copy)]
pub(super) enum Sink {
    Discard,
    Task { handle: CommandHandle, ends_burst: bool },
}

/// Data that the initiator is sending, or is about to be asked for. Offsets count from the start of the command's.
pub(super) struct Incoming {
    /// Unsolicited data gets its buffer when its first byte is here, and none if it is to be dropped.
    pub buffer: Option<Buffer>,
    waiting_since: Option<Time>,
    /// The part that the buffer keeps. Unsolicited data may go on past its end.
    start: u32,
    end: u32,
    received: u32,
    burst_end: u32,
    /// The R2T's, or [`NO_TAG`] for unsolicited data.
    transfer_tag: u32,
    data_sn: u32,
    broken: bool,
}

impl Incoming {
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
            broken: false,
        }
    }

    /// Ends any wait for a buffer, and gives back one that it has.
    pub fn release(&mut self, handle: CommandHandle, storage: &mut Storage) {
        if self.waiting_since.take().is_some() {
            storage.cancel_waits(|other| other == handle);
        }
        self.buffer.take().into_iter().for_each(|buffer| storage.pool.give(buffer));
    }
}

/// Where each task keeps unsolicited data that ends inside a block, until it has a buffer for the rest of that block.
#[derive(Default)]
pub(crate) struct Tails(Option<StagingBuffers>);

impl Tails {
    /// The largest block.
    const BYTES: usize = 4096;

    pub fn new(tasks: u16) -> std::io::Result<Self> {
        StagingBuffers::new(tasks, Self::BYTES).map(Some).map(Self)
    }

    /// Says whether there was anything to keep.
    fn keep(&mut self, slot: u16, tail: &[u8]) -> bool {
        self.0.iter_mut().for_each(|staging| staging.of(slot)[..tail.len()].copy_from_slice(tail));
        !tail.is_empty()
    }

    fn restore(&mut self, slot: u16, tail: &mut [u8]) {
        self.0.iter_mut().for_each(|staging| tail.copy_from_slice(&staging.of(slot)[..tail.len()]));
    }
}

/// Names a task in 32 bits, so that data for one that was aborted finds no successor. Never [`NO_TAG`].
fn transfer_tag(handle: CommandHandle) -> u32 {
    handle.generation << 12 | u32::from(handle.task)
}

fn slot_of(transfer_tag: u32) -> u16 {
    (transfer_tag & 0xfff) as u16
}

impl Session {
    pub(super) fn data_out(&mut self, header: &Header, storage: &mut Storage) -> Result<Opened, Cause> {
        let (task_tag, tag) = (header.get(pdu::TASK_TAG), header.get(pdu::TRANSFER_TAG));
        let awaits = |entry: &Entry<super::Transfer>| {
            entry.transport.tag == task_tag
                && entry.transport.incoming.as_ref().is_some_and(|incoming| incoming.transfer_tag == tag)
        };
        let slot = if tag == NO_TAG {
            self.tasks.iter().find(|entry| awaits(entry)).map(|entry| entry.handle.task)
        } else {
            Some(slot_of(tag))
        };
        // Data for a task that has been aborted may still be on its way.
        let Some(entry) = slot.and_then(|slot| self.tasks.get(slot)).filter(|entry| awaits(entry)) else {
            return Ok(Opened::Done);
        };
        let Some(incoming) = &mut entry.transport.incoming else { return Ok(Opened::Done) };
        // A gap in the numbers means a lost PDU. The command fails once its sequence has ended (RFC 7143, 7.9).
        incoming.broken |= header.get(pdu::DATA_SN) != incoming.data_sn;
        if incoming.broken {
            let handle = entry.handle;
            incoming.release(handle, storage);
            entry.task.abort(Status::CheckCondition(Sense::DATA_LOST), storage, handle);
            if header.has(flag::FINAL) {
                entry.transport.incoming = None;
                self.tasks.wake(handle.task);
            }
            return Ok(Opened::Done);
        }
        if header.get(pdu::BUFFER_OFFSET) != incoming.received {
            return Err(Cause::Protocol("a Data-Out PDU is not at the next offset"));
        }
        let (len, left) = (header.data_len(), incoming.burst_end - incoming.received);
        if len > left || left == 0 || (len < left && header.has(flag::FINAL) && tag != NO_TAG) {
            return Err(Cause::Protocol("a Data-Out sequence is not as long as was asked for or negotiated"));
        }
        incoming.data_sn = incoming.data_sn.wrapping_add(1);
        self.sink = Sink::Task { handle: entry.handle, ends_burst: len == left || header.has(flag::FINAL) };
        Ok(Opened::Payload)
    }

    /// Takes the next part of a PDU's data. `last` also says that all of it has been checked.
    ///
    /// Returns false, having taken nothing, while there is no buffer for it.
    pub(crate) fn payload(&mut self, data: &[u8], last: bool, storage: &mut Storage) -> bool {
        self.heard_at = storage.now();
        let Sink::Task { handle, ends_burst } = self.sink else { return true };
        let has_buffer = self.find_buffer(handle, storage);
        self.backlog.note_input(!has_buffer, self.window.numbers().stat_sn, storage.now());
        if !has_buffer {
            return false;
        }
        self.data_at = storage.now();
        let Some(incoming) = self.tasks.by_handle(handle).and_then(|entry| entry.transport.incoming.as_mut()) else {
            return true;
        };
        let kept = data.len().min(wide(incoming.end.saturating_sub(incoming.received)));
        if let Some(buffer) = incoming.buffer.as_mut().filter(|_| kept > 0) {
            buffer.bytes_mut()[wide(incoming.received - incoming.start)..][..kept].copy_from_slice(&data[..kept]);
        }
        incoming.received += narrow(data.len());
        if last {
            self.sink = Sink::Discard;
        }
        if last && ends_burst {
            self.end_burst(handle, storage);
        }
        true
    }

    /// Whether the task has somewhere to put its data, or needs nowhere.
    fn find_buffer(&mut self, handle: CommandHandle, storage: &mut Storage) -> bool {
        let payer = self.owner(handle).payer;
        let Some(Entry { task, transport, .. }) = self.tasks.by_handle(handle) else { return true };
        let Some((incoming, job)) = transport.incoming.as_mut().zip(task.job()) else { return true };
        if let Some(since) = incoming.waiting_since.filter(|_| incoming.buffer.is_some()) {
            job.waited_for_buffer(storage.now().since(since));
        }
        if let Some((len, bytes)) = job.first_fetch().filter(|_| incoming.buffer.is_none()) {
            let volume = job.volume();
            if incoming.waiting_since.is_none() {
                incoming.end = len;
                let want = Want { bytes, payer: Payer { volume: Some(volume), ..payer }, arriving: true };
                incoming.buffer = storage.request_buffer(handle, want);
            }
            if incoming.buffer.is_none() {
                let waited = storage.now().since(*incoming.waiting_since.get_or_insert(storage.now()));
                self.starved |= waited >= STALL_LIMIT;
                if !self.starved && !storage.is_stuck(volume) {
                    return false;
                }
                // The host sends the command again later, and meanwhile reaches its other volumes.
                incoming.release(handle, storage);
                task.abort(Status::TaskSetFull, storage, handle);
            } else {
                self.starved = false;
            }
        }
        incoming.waiting_since = None;
        true
    }

    /// Whether we are keeping the connection's input waiting.
    pub(super) fn is_stalled(&mut self) -> bool {
        let Sink::Task { handle, .. } = self.sink else { return false };
        let incoming = self.tasks.by_handle(handle).and_then(|entry| entry.transport.incoming.as_ref());
        incoming.is_some_and(|incoming| incoming.waiting_since.is_some())
    }

    fn end_burst(&mut self, handle: CommandHandle, storage: &mut Storage) {
        let owner = self.owner(handle);
        let Some(Entry { task, transport, .. }) = self.tasks.by_handle(handle) else { return };
        let complete = |incoming: &mut Incoming| incoming.transfer_tag == NO_TAG || incoming.received == incoming.end;
        if let Some(incoming) = transport.incoming.take_if(complete) {
            if incoming.transfer_tag == NO_TAG {
                transport.unsolicited = incoming.received;
            }
            match (incoming.buffer, task.job()) {
                (Some(buffer), Some(job)) if incoming.transfer_tag == NO_TAG => job.provide(buffer),
                (Some(buffer), Some(job)) => job.fetched(storage, owner, buffer, incoming.end - incoming.start),
                (Some(buffer), None) => storage.pool.give(buffer),
                (None, _) => {}
            }
        }
        self.tasks.wake(handle.task);
    }

    /// Gets what a task asks for. If that is its first data, `buffer` already holds what came unsolicited.
    pub(super) fn fetch<M: Mover>(
        &mut self,
        handle: CommandHandle,
        start: u32,
        len: u32,
        mut buffer: Buffer,
        mover: &mut M,
        storage: &mut Storage,
    ) {
        let owner = self.owner(handle);
        let Some(Entry { task, transport, .. }) = self.tasks.by_handle(handle) else {
            return storage.pool.give(buffer);
        };
        let Some(job) = task.job() else { return storage.pool.give(buffer) };
        let here = transport.unsolicited.saturating_sub(start).min(len);
        // A buffer for arriving data must not wait for an R2T's answer, which may be behind other arriving data.
        let usable = job.usable_part(here, storage).filter(|_| M::SOLICITS_IN_BAND && here > 0 && !transport.has_tail);
        if let Some(usable) = if here == len { Some(len) } else { usable } {
            transport.has_tail = self.tails.keep(handle.task, &buffer.bytes()[wide(usable)..wide(here)]);
            job.fetched(storage, owner, buffer, usable);
            return self.tasks.wake(handle.task);
        }
        if std::mem::take(&mut transport.has_tail) {
            self.tails.restore(handle.task, &mut buffer.bytes_mut()[..wide(here)]);
        }
        let received = start + here;
        if M::SOLICITS_IN_BAND {
            let (buffer, end, transfer_tag) = (Some(buffer), start + len, transfer_tag(handle));
            transport.incoming = Some(Incoming {
                buffer,
                waiting_since: None,
                start,
                end,
                received,
                burst_end: received,
                transfer_tag,
                data_sn: 0,
                broken: false,
            });
            return self.solicit(handle, mover);
        }
        let not_covered = if self.parameters.write_address_covers_unsolicited { 0 } else { transport.unsolicited };
        let from = transport.remote.data_out.unwrap_or_default().at(received - not_covered);
        transport.fetching = Some(len);
        mover.fetch(buffer, here, len - here, from, handle.tag());
    }

    /// Sends the task's next R2T, if it is between two bursts.
    pub(super) fn solicit(&mut self, handle: CommandHandle, mover: &mut impl Mover) {
        let Some(Entry { transport, .. }) = self.tasks.by_handle(handle) else { return };
        let between_bursts = |incoming: &&mut Incoming| {
            incoming.transfer_tag != NO_TAG && incoming.received == incoming.burst_end && !incoming.broken
        };
        let Some(incoming) =
            transport.incoming.as_mut().filter(between_bursts).filter(|incoming| incoming.received < incoming.end)
        else {
            return;
        };
        // The burst's last PDU may be here in full with its digest still to come.
        if matches!(self.sink, Sink::Task { handle: reading, .. } if reading == handle) {
            return;
        }
        let len = (incoming.end - incoming.received).min(self.parameters.max_burst);
        (incoming.burst_end, incoming.data_sn) = (incoming.received + len, 0);
        let r2t = Header::new(opcode::R2T, flag::FINAL, transport.tag)
            .with_lun(transport.lun)
            .with(pdu::TRANSFER_TAG, incoming.transfer_tag)
            .with(pdu::DATA_SN, transport.data_sn)
            .with(pdu::BUFFER_OFFSET, incoming.received)
            .with(pdu::DESIRED_LENGTH, len);
        transport.data_sn += 1;
        mover.send(self.window.numbers().stamp(r2t), &[]);
    }

    /// Takes the buffer of an RDMA READ that has succeeded.
    pub(crate) fn fetched(&mut self, tag: u64, buffer: Buffer, storage: &mut Storage) {
        self.heard_at = storage.now();
        let handle = CommandHandle::from_tag(self.settings.slot, tag);
        let owner = self.owner(handle);
        let Some(Entry { task, transport, .. }) = self.tasks.by_handle(handle) else {
            self.orphan_fetches -= 1;
            return storage.pool.give(buffer);
        };
        match transport.fetching.take().zip(task.job()) {
            Some((len, job)) => job.fetched(storage, owner, buffer, len),
            None => storage.pool.give(buffer),
        }
        self.tasks.wake(handle.task);
    }
}
