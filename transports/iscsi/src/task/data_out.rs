//! A session's write data on its way to its tasks: immediate, unsolicited, by R2T, or by RDMA READ.

use std::time::Duration;

use tiderace_bdev::{CommandHandle, Fetch, Intake, Owner, Storage};
use tiderace_reactor::{Buffer, Cause, Payer, StagingBuffers, wide};
use tiderace_scsi::{Entry, Sense, Status, TaskManager};
use zerocopy::FromZeros;

use super::sequence::{BufferState, Order, Sequence};
use super::transfer::Transfer;
use crate::mover::{Disposition, Mover};
use crate::parameters::Parameters;
use crate::pdu::{DataOut, FINAL, Header, NO_TAG, Pdu, R2t, opcode};
use crate::window::Window;

/// Data that has no buffer holds up all behind it, pings included. Hosts give a ping five seconds.
const STALL_LIMIT: Duration = Duration::from_secs(3);
/// A transfer tag has a task's slot in so many low bits, and its generation above them.
const SLOT_BITS: u32 = 12;
const SLOT_MASK: u32 = (1 << SLOT_BITS) - 1;

/// Names a task in 32 bits, so that data for an aborted one is not taken for a later one's. Never [`NO_TAG`].
fn transfer_tag(handle: CommandHandle) -> u32 {
    handle.generation << SLOT_BITS | u32::from(handle.task)
}

fn slot_of(transfer_tag: u32) -> u16 {
    (transfer_tag & SLOT_MASK) as u16
}

/// Where each task keeps unsolicited data that ends inside a block, until it has a buffer for the rest of that block.
#[derive(Default)]
pub(super) struct PartialBlocks(Option<StagingBuffers>);

impl PartialBlocks {
    const LARGEST_BLOCK_BYTES: usize = 4096;

    pub fn new(tasks: u16) -> std::io::Result<Self> {
        Ok(Self(Some(StagingBuffers::new(tasks, Self::LARGEST_BLOCK_BYTES)?)))
    }

    fn keep(&mut self, slot: u16, bytes: &[u8]) {
        if let Some(staging) = &mut self.0 {
            staging.of(slot)[..bytes.len()].copy_from_slice(bytes);
        }
    }

    fn restore(&mut self, slot: u16, bytes: &mut [u8]) {
        if let Some(staging) = &mut self.0 {
            bytes.copy_from_slice(&staging.of(slot)[..bytes.len()]);
        }
    }
}

/// The task that gets the data of the PDU being read.
#[derive(Clone, Copy)]
struct Destination {
    handle: CommandHandle,
    ends_burst: bool,
}

/// What has become of part of a PDU's data.
pub(crate) enum Delivery {
    /// The PDU is for no task.
    Dropped,
    Taken,
    /// Nothing was taken, because there is no buffer for it yet.
    Stalled,
}

pub(super) struct WriteData {
    payer: Payer,
    max_burst: u32,
    /// See [`Parameters::write_address_covers_unsolicited`].
    address_covers_unsolicited: bool,
    /// `None` drops the data.
    destination: Option<Destination>,
    /// Arriving data has waited for a buffer in vain, so what is behind it does not wait again.
    is_starved: bool,
    partial_blocks: PartialBlocks,
}

impl WriteData {
    pub fn new(payer: Payer, parameters: &Parameters, partial_blocks: PartialBlocks) -> Self {
        Self {
            payer,
            max_burst: parameters.max_burst,
            address_covers_unsolicited: parameters.write_address_covers_unsolicited,
            destination: None,
            is_starved: false,
            partial_blocks,
        }
    }

    fn owner(&self, handle: CommandHandle) -> Owner {
        Owner { handle, payer: self.payer }
    }

    /// A new PDU begins. Its data is dropped unless it proves to be a task's.
    #[inline]
    pub fn begin_pdu(&mut self) {
        self.destination = None;
    }

    /// The PDU being read is this task's command, and has immediate data.
    pub fn expect_immediate(&mut self, handle: CommandHandle, ends_burst: bool) {
        self.destination = Some(Destination { handle, ends_burst });
    }

    /// Takes the header of a Data-Out PDU.
    pub fn receive(
        &mut self,
        header: &Header,
        tasks: &mut TaskManager<Transfer>,
        storage: &mut Storage,
    ) -> Result<Disposition, Cause> {
        let pdu = header.view::<DataOut>();
        // Data for a task that has been aborted may still be on its way.
        let Some(Entry { task, transport, handle, .. }) = find_task(pdu, tasks) else { return Ok(Disposition::Done) };
        let Some(sequence) = &mut transport.sequence else { return Ok(Disposition::Done) };
        let handle = *handle;
        match sequence.accept(pdu, header.data_len())? {
            Order::Next { ends_burst } => {
                self.destination = Some(Destination { handle, ends_burst });
                Ok(Disposition::WantsPayload)
            }
            // The command fails once its sequence has ended (RFC 7143, 7.9).
            Order::AfterGap => {
                sequence.release_buffer(handle, storage);
                task.abort(Status::CheckCondition(Sense::PROTOCOL_SERVICE_CRC_ERROR), storage, handle);
                if pdu.flags & FINAL != 0 {
                    transport.sequence = None;
                    tasks.wake(handle);
                }
                Ok(Disposition::Done)
            }
        }
    }

    /// Takes the next part of a PDU's data. `last` also says that all of it has been checked.
    pub fn payload(
        &mut self,
        data: &[u8],
        last: bool,
        tasks: &mut TaskManager<Transfer>,
        storage: &mut Storage,
    ) -> Delivery {
        let Some(Destination { handle, ends_burst }) = self.destination else { return Delivery::Dropped };
        let owner = self.owner(handle);
        let Some(Entry { task, transport, .. }) = tasks.get(handle) else { return Delivery::Taken };
        let Some(sequence) = &mut transport.sequence else { return Delivery::Taken };
        if let Some(job) = task.job() {
            match sequence.find_buffer(job, owner, storage) {
                BufferState::Ready => {}
                BufferState::JustTaken => self.is_starved = false,
                BufferState::Waiting(waited) => {
                    self.is_starved |= waited >= STALL_LIMIT;
                    if !self.is_starved && !storage.is_stuck(job.volume()) {
                        return Delivery::Stalled;
                    }
                    // The host sends the command again later, and meanwhile reaches its other volumes.
                    sequence.release_buffer(handle, storage);
                    task.abort(Status::TaskSetFull, storage, handle);
                }
            }
        }
        sequence.intake.store(data, task.job(), storage);
        if !last {
            return Delivery::Taken;
        }
        self.destination = None;
        sequence.hand_over(task.job(), ends_burst, owner, storage);
        if ends_burst {
            if let Some(sequence) = transport.sequence.take_if(|sequence| sequence.is_complete())
                && let Some(bytes) = sequence.unsolicited_bytes()
            {
                transport.unsolicited = bytes;
            }
            tasks.wake(handle);
        }
        Delivery::Taken
    }

    /// After [`Delivery::Stalled`]: refuses the task if other volumes must not wait behind its data. Says whether it has.
    #[cold]
    pub fn give_way(&self, tasks: &mut TaskManager<Transfer>, storage: &mut Storage) -> bool {
        let Some(Destination { handle, .. }) = self.destination else { return false };
        if !tasks.must_give_way(handle, storage) {
            return false;
        }
        let Some(Entry { task, transport, .. }) = tasks.get(handle) else { return false };
        if let Some(sequence) = &mut transport.sequence {
            sequence.release_buffer(handle, storage);
        }
        task.abort(Status::TaskSetFull, storage, handle);
        true
    }

    /// Lets `fill` write the next part of a PDU's data in its place, if it has one. See [`Intake::fill_with`].
    pub fn fill_with(
        &self,
        tasks: &mut TaskManager<Transfer>,
        storage: &mut Storage,
        fill: impl FnOnce(&mut [u8]) -> usize,
    ) -> usize {
        let Some(entry) = self.destination.and_then(|destination| tasks.get(destination.handle)) else { return 0 };
        match (&mut entry.transport.sequence, entry.task.job()) {
            (Some(sequence), Some(job)) => sequence.intake.fill_with(job, storage, fill),
            _ => 0,
        }
    }

    /// Whether we are keeping the connection's input waiting for a buffer.
    pub fn is_stalled(&self, tasks: &mut TaskManager<Transfer>) -> bool {
        let Some(entry) = self.destination.and_then(|destination| tasks.get(destination.handle)) else { return false };
        entry.transport.sequence.as_ref().is_some_and(Sequence::is_waiting_for_buffer)
    }

    /// Gets what a task asks for, and says whether the task can go on meanwhile.
    ///
    /// If that is its first data, the buffer holds what came unsolicited.
    pub fn fetch<M: Mover>(
        &mut self,
        entry: &mut Entry<Transfer>,
        Fetch { offset, len, mut buffer }: Fetch,
        window: &Window,
        mover: &mut M,
        storage: &mut Storage,
    ) -> bool {
        let handle = entry.handle;
        let transport = &mut entry.transport;
        let Some(job) = entry.task.job() else {
            storage.pool.give(buffer);
            return false;
        };
        let here = transport.unsolicited.saturating_sub(offset).min(len);
        let usable = if here == len {
            Some(len)
        } else if M::SOLICITS_IN_BAND && here > 0 && !transport.has_partial_block {
            // A buffer for arriving data must not wait for an R2T's answer, which may be behind other arriving data.
            job.usable_part(here, storage)
        } else {
            None
        };
        if let Some(usable) = usable {
            transport.has_partial_block = usable < here;
            self.partial_blocks.keep(handle.task, &buffer.bytes()[wide(usable)..wide(here)]);
            job.fetched_part(storage, self.owner(handle), buffer, usable);
            return true;
        }
        if transport.has_partial_block {
            transport.has_partial_block = false;
            self.partial_blocks.restore(handle.task, &mut buffer.bytes_mut()[..wide(here)]);
        }
        if M::SOLICITS_IN_BAND {
            let intake = Intake::new(Fetch { offset, len, buffer }, here, job, self.owner(handle), storage);
            transport.sequence = Some(Sequence::solicited(intake, transfer_tag(handle)));
            self.solicit(entry, window, mover);
            return false;
        }
        let not_covered = if self.address_covers_unsolicited { 0 } else { transport.unsolicited };
        let from = transport.remote.data_out.unwrap_or_default().at(offset + here - not_covered);
        transport.open_fetches += 1;
        mover.fetch(buffer, here, len - here, from, handle.tag());
        job.may_fetch_ahead()
    }

    /// Sends the task's next R2T, if it is between two bursts.
    pub fn solicit(&self, entry: &mut Entry<Transfer>, window: &Window, mover: &mut impl Mover) {
        // The burst's last PDU may be here in full with its digest still to come.
        if self.destination.is_some_and(|destination| destination.handle == entry.handle) {
            return;
        }
        let transport = &mut entry.transport;
        let Some(sequence) = &mut transport.sequence else { return };
        let Some(burst) = sequence.begin_burst(self.max_burst) else { return };
        let r2t = R2t {
            opcode: opcode::R2T,
            flags: FINAL,
            lun: transport.lun,
            initiator_task_tag: transport.tag.into(),
            target_transfer_tag: sequence.transfer_tag().into(),
            numbers: window.numbers(),
            r2t_sn: transport.data_sn.into(),
            buffer_offset: burst.start.into(),
            desired_data_transfer_length: (burst.end - burst.start).into(),
            ..R2t::new_zeroed()
        };
        transport.data_sn += 1;
        mover.send(r2t.header(), &[]);
    }

    /// Takes the buffer of an RDMA READ that has succeeded.
    pub fn fetched(&self, tag: u64, buffer: Buffer, tasks: &mut TaskManager<Transfer>, storage: &mut Storage) {
        let handle = CommandHandle::from_tag(self.payer.connection, tag);
        let Some(Entry { task, transport, .. }) = tasks.get(handle) else {
            tasks.orphaned_fetch_ended();
            storage.pool.give(buffer);
            return;
        };
        transport.open_fetches -= 1;
        match task.job() {
            Some(job) => job.fetched(storage, self.owner(handle), buffer),
            None => storage.pool.give(buffer),
        }
        tasks.wake(handle);
    }
}

/// The task whose open sequence a Data-Out PDU belongs to.
pub(super) fn find_task<'a>(pdu: &DataOut, tasks: &'a mut TaskManager<Transfer>) -> Option<&'a mut Entry<Transfer>> {
    let transfer_tag = pdu.target_transfer_tag.get();
    let awaits_it = |entry: &Entry<Transfer>| {
        entry.transport.tag == pdu.initiator_task_tag.get()
            && entry.transport.sequence.as_ref().is_some_and(|sequence| sequence.transfer_tag() == transfer_tag)
    };
    let slot = match transfer_tag {
        NO_TAG => tasks.iter().find(|entry| awaits_it(entry))?.handle.task,
        _ => slot_of(transfer_tag),
    };
    tasks.in_slot(slot).filter(|entry| awaits_it(entry))
}
