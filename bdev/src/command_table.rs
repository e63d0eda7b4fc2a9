//! One connection's open commands, whatever their protocol, and which of them have something to do.

use std::collections::VecDeque;

use tiderace_reactor::OnDemandVec;

use crate::CommandHandle;

/// Has room for a fixed number of commands, and never allocates after it is made.
pub struct CommandTable<T> {
    /// Grows into its capacity, so that a connection which never gets busy touches little memory.
    slots: OnDemandVec<Option<T>>,
    vacant: Vec<u16>,
    capacity: u16,
    /// In the order in which they are to be stepped.
    ready: VecDeque<u16>,
    /// By slot.
    is_ready: Box<[bool]>,
}

impl<T: AsRef<CommandHandle>> CommandTable<T> {
    pub fn new(capacity: u16) -> std::io::Result<Self> {
        let room = usize::from(capacity);
        Ok(Self {
            slots: OnDemandVec::with_capacity(room)?,
            vacant: Vec::with_capacity(room),
            capacity,
            ready: VecDeque::with_capacity(room),
            is_ready: vec![false; room].into(),
        })
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.slots.len() - self.vacant.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.slots.iter().flatten()
    }

    /// Every slot that may hold a command.
    pub fn slots(&self) -> std::ops::Range<u16> {
        0..u16::try_from(self.slots.len()).unwrap_or(self.capacity)
    }

    /// `entry` is given its slot. It is not ready until it is woken.
    ///
    /// # Panics
    /// If there is no room, which the protocol's window must prevent.
    #[inline]
    pub fn insert(&mut self, entry: impl FnOnce(u16) -> T) -> CommandHandle {
        let slot = self.vacant.pop().unwrap_or_else(|| {
            let slot = self.slots().end;
            assert!(slot < self.capacity);
            self.slots.push(None);
            slot
        });
        *self.slots[usize::from(slot)].insert(entry(slot)).as_ref()
    }

    #[inline]
    pub fn peek(&self, slot: u16) -> Option<&T> {
        self.slots.get(usize::from(slot))?.as_ref()
    }

    #[inline]
    pub fn get(&mut self, slot: u16) -> Option<&mut T> {
        self.slots.get_mut(usize::from(slot))?.as_mut()
    }

    #[inline]
    pub fn by_handle(&mut self, handle: CommandHandle) -> Option<&mut T> {
        self.get(handle.task).filter(|entry| *T::as_ref(entry) == handle)
    }

    #[inline]
    pub fn remove(&mut self, slot: u16) -> Option<T> {
        self.peek(slot)?;
        self.vacant.push(slot);
        if self.is_ready[usize::from(slot)] {
            self.is_ready[usize::from(slot)] = false;
            self.ready.retain(|&other| other != slot);
        }
        self.slots[usize::from(slot)].take()
    }

    /// Queues the command to be stepped.
    #[inline]
    pub fn wake(&mut self, slot: u16) {
        if self.mark_ready(slot) {
            self.ready.push_back(slot);
        }
    }

    /// The same, ahead of all others.
    pub fn wake_first(&mut self, slot: u16) {
        if self.mark_ready(slot) {
            self.ready.push_front(slot);
        }
    }

    /// Says whether it has yet to be queued.
    #[inline]
    fn mark_ready(&mut self, slot: u16) -> bool {
        if self.peek(slot).is_none() || self.is_ready[usize::from(slot)] {
            return false;
        }
        self.is_ready[usize::from(slot)] = true;
        true
    }

    #[inline]
    pub fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    #[inline]
    pub fn next_ready(&mut self) -> Option<u16> {
        let slot = self.ready.pop_front()?;
        self.is_ready[usize::from(slot)] = false;
        Some(slot)
    }
}
