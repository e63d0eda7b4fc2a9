//! One session's tasks, and the order in which their attributes let them run (SAM-5, 8.6).

use std::collections::VecDeque;

use tiderace_bdev::Ticket;

use crate::Task;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attribute {
    Simple,
    Ordered,
    HeadOfQueue,
}

/// A task, with what its transport keeps for it.
pub struct Entry<T> {
    pub task: Task,
    pub transport: T,
    pub ticket: Ticket,
    attribute: Attribute,
    arrival: u64,
    /// It must wait for other tasks of its logical unit.
    dormant: bool,
    in_ready_queue: bool,
}

/// Has room for a fixed number of tasks, and never allocates after it is made.
pub struct TaskSet<T> {
    /// Grows into its capacity, so that a session which never gets busy touches little memory.
    slots: Vec<Option<Entry<T>>>,
    vacant: Vec<u16>,
    capacity: u16,
    /// Tasks that have something to do, in the order in which that came about.
    ready: VecDeque<u16>,
    /// Oldest first.
    dormant: Vec<u16>,
    /// Tasks that are not simple.
    barriers: u16,
    arrivals: u64,
}

impl<T> TaskSet<T> {
    pub fn new(capacity: u16) -> Self {
        let room = usize::from(capacity);
        Self {
            slots: Vec::with_capacity(room),
            vacant: Vec::with_capacity(room),
            capacity,
            ready: VecDeque::with_capacity(room),
            dormant: Vec::with_capacity(room),
            barriers: 0,
            arrivals: 0,
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.slots.len() - self.vacant.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// While this holds, no command may overtake the set, and none may leave data to be read in place later.
    #[inline]
    pub fn has_barrier(&self) -> bool {
        self.barriers > 0
    }

    /// Every slot that may hold a task.
    pub fn slots(&self) -> std::ops::Range<u16> {
        0..u16::try_from(self.slots.len()).unwrap_or(self.capacity)
    }

    /// `ticket` is given the slot that the task gets. The task is not ready until it is woken.
    ///
    /// # Panics
    /// If the set is full, which the transport's window must prevent.
    pub fn insert(
        &mut self,
        task: Task,
        attribute: Attribute,
        transport: T,
        ticket: impl FnOnce(u16) -> Ticket,
    ) -> Ticket {
        let slot = self.vacant.pop().unwrap_or_else(|| {
            let slot = self.slots().end;
            assert!(slot < self.capacity);
            self.slots.push(None);
            slot
        });
        self.arrivals += 1;
        self.barriers += u16::from(attribute != Attribute::Simple);
        let dormant = self.has_barrier() && attribute != Attribute::HeadOfQueue;
        if dormant {
            self.dormant.push(slot);
        }
        let (ticket, arrival) = (ticket(slot), self.arrivals);
        self.slots[usize::from(slot)] =
            Some(Entry { task, transport, ticket, attribute, arrival, dormant, in_ready_queue: false });
        ticket
    }

    #[inline]
    pub fn get(&mut self, slot: u16) -> Option<&mut Entry<T>> {
        self.slots.get_mut(usize::from(slot))?.as_mut()
    }

    #[inline]
    pub fn by_ticket(&mut self, ticket: Ticket) -> Option<&mut Entry<T>> {
        self.get(ticket.task).filter(|entry| entry.ticket == ticket)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Entry<T>> {
        self.slots.iter().flatten()
    }

    pub fn remove(&mut self, slot: u16) -> Option<Entry<T>> {
        let entry = self.slots.get_mut(usize::from(slot))?.take()?;
        self.vacant.push(slot);
        self.barriers -= u16::from(entry.attribute != Attribute::Simple);
        if entry.dormant {
            self.dormant.retain(|&other| other != slot);
        }
        if entry.in_ready_queue {
            self.ready.retain(|&other| other != slot);
        }
        Some(entry)
    }

    /// Queues the task to be stepped. A dormant task is queued when its turn comes.
    #[inline]
    pub fn wake(&mut self, slot: u16) {
        if let Some(entry) = self.get(slot).filter(|entry| !entry.dormant && !entry.in_ready_queue) {
            let first = entry.attribute == Attribute::HeadOfQueue;
            entry.in_ready_queue = true;
            if first { self.ready.push_front(slot) } else { self.ready.push_back(slot) }
        }
    }

    #[inline]
    pub fn next_ready(&mut self) -> Option<Ticket> {
        let slot = self.ready.pop_front()?;
        let entry = self.get(slot)?;
        entry.in_ready_queue = false;
        Some(entry.ticket)
    }

    #[inline]
    pub fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    /// Wakes the dormant tasks whose turn has come.
    ///
    /// A read that was answered in place is not over until its data has left, so an ordered task also waits for the
    /// transport to be `settled`.
    #[inline]
    pub fn enable_dormant(&mut self, settled: impl Fn() -> bool) {
        let mut position = 0;
        while let Some(&slot) = self.dormant.get(position) {
            let Some(entry) = &self.slots[usize::from(slot)] else { return };
            let lun = entry.task.command().unit();
            let ordered = entry.attribute == Attribute::Ordered;
            let blocks = |other: &Entry<T>| {
                let first = other.arrival < entry.arrival && (ordered || other.attribute != Attribute::Simple);
                (first || other.attribute == Attribute::HeadOfQueue) && other.task.command().unit() == lun
            };
            if self.iter().any(blocks) || (ordered && !settled()) {
                position += 1;
            } else {
                self.dormant.remove(position);
                if let Some(entry) = self.get(slot) {
                    entry.dormant = false;
                }
                self.wake(slot);
            }
        }
    }
}
