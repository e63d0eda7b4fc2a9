//! A queue's open commands. NVMe runs them in any order.

use std::collections::VecDeque;

use tiderace_bdev::Ticket;
use tiderace_nvme::Status;
use tiderace_reactor::Buffer;

use super::admin::Exchange;
use super::fused::Fuse;
use crate::mover::HostBuffer;

pub(super) enum Work {
    Io(tiderace_nvme::Task),
    Admin(Box<Exchange>),
}

/// Data that the host has been asked for.
pub(super) struct Fetch {
    pub offset: u32,
    pub len: u32,
    /// The rest is for data that comes in the stream. Otherwise the card has the buffer.
    pub buffer: Option<Buffer>,
    pub received: u32,
    /// What the command ends with once the data is here, if that is of no use.
    pub failure: Option<Status>,
}

pub(super) struct Entry {
    pub ticket: Ticket,
    pub id: u16,
    pub nsid: u32,
    pub host: HostBuffer,
    pub work: Work,
    pub fetch: Option<Fetch>,
    pub fuse: Fuse,
    pub in_ready_queue: bool,
}

/// Never allocates after it is made.
pub(super) struct Tasks {
    /// Grows into its capacity, so that a queue which never gets busy touches little memory.
    slots: Vec<Option<Entry>>,
    vacant: Vec<u16>,
    ready: VecDeque<u16>,
}

impl Tasks {
    pub fn new(capacity: u16) -> Self {
        let room = usize::from(capacity);
        Self { slots: Vec::with_capacity(room), vacant: Vec::with_capacity(room), ready: VecDeque::with_capacity(room) }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.slots.len() - self.vacant.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Entry> {
        self.slots.iter().flatten()
    }

    /// Every slot that may hold a task.
    pub fn slots(&self) -> std::ops::Range<u16> {
        0..u16::try_from(self.slots.len()).expect("a queue's size keeps the slots few")
    }

    /// `entry` is given its slot.
    #[inline]
    pub fn insert(&mut self, entry: impl FnOnce(u16) -> Entry) -> Ticket {
        let slot = self.vacant.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots().end - 1
        });
        self.slots[usize::from(slot)].insert(entry(slot)).ticket
    }

    #[inline]
    pub fn get(&mut self, slot: u16) -> Option<&mut Entry> {
        self.slots.get_mut(usize::from(slot))?.as_mut()
    }

    #[inline]
    pub fn by_ticket(&mut self, ticket: Ticket) -> Option<&mut Entry> {
        self.get(ticket.task).filter(|entry| entry.ticket == ticket)
    }

    #[inline]
    pub fn remove(&mut self, slot: u16) -> Option<Entry> {
        let entry = self.slots.get_mut(usize::from(slot))?.take()?;
        self.vacant.push(slot);
        if entry.in_ready_queue {
            self.ready.retain(|&other| other != slot);
        }
        Some(entry)
    }

    /// Queues the task to be stepped.
    #[inline]
    pub fn wake(&mut self, slot: u16) {
        if self.get(slot).is_some_and(|entry| !std::mem::replace(&mut entry.in_ready_queue, true)) {
            self.ready.push_back(slot);
        }
    }

    #[inline]
    pub fn next_ready(&mut self) -> Option<u16> {
        let slot = self.ready.pop_front()?;
        self.get(slot)?.in_ready_queue = false;
        Some(slot)
    }
}
