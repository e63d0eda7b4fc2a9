//! The messages that have come to a connection, through receives of its own or through its core's shared ones.

#![allow(unsafe_code)]

use std::mem::ManuallyDrop;

use tiderace_reactor::{Cause, Region, Span, resident, wide};

use super::overflow::Overflow;
use super::{Slots, WorkId};
use crate::shared_receives::SlotIndex;
use crate::{Plan, Receive, Verbs, WorkCompletion};

struct Message {
    /// Nothing writes there until the message has been consumed.
    bytes: Span,
    /// `None` if it lies in the connection's own memory.
    shared_slot: Option<SlotIndex>,
}

/// Receives complete in the order in which they were posted, so three counters describe the ring.
struct OwnReceives {
    slots: Slots,
    posted: u64,
    completed: u64,
    consumed: u64,
    next_to_post: u32,
    next_to_complete: u32,
}

enum Source {
    Own(OwnReceives),
    Shared(Overflow),
}

pub struct Inbound {
    source: Source,
    /// Oldest first.
    messages: Vec<Message>,
    /// So many of them have been consumed, and keep their memory until they are released.
    consumed: usize,
    max_messages: usize,
    max_message_bytes: usize,
    /// For the pause of an upgrade.
    is_withheld: bool,
}

/// What a protocol calls.
impl Inbound {
    /// The oldest message that has not been consumed.
    #[inline]
    pub fn peek(&self) -> Option<&[u8]> {
        let Message { bytes, .. } = self.messages.get(self.consumed).filter(|_| !self.is_withheld)?;
        // SAFETY: a region stays mapped for ever. The card has completed this receive, and neither it nor the overflow
        // ring gets the memory again before `consume`, which needs `&mut self`.
        Some(unsafe { std::slice::from_raw_parts(bytes.as_ptr(), bytes.len()) })
    }

    /// A receive of the connection's own is posted again ahead of any message that is sent after this.
    #[inline]
    pub fn consume(&mut self) {
        self.consumed = self.messages.len().min(self.consumed + 1);
    }

    /// Until it is undone, no message seems to have come.
    pub fn withhold(&mut self, is_withheld: bool) {
        self.is_withheld = is_withheld;
    }

    /// How much memory of the connection's own its messages have taken, beside a shared receive queue.
    #[inline]
    pub fn copied_bytes(&self) -> usize {
        if let Source::Shared(overflow) = &self.source { overflow.used_bytes } else { 0 }
    }

    /// How many messages have not been consumed.
    #[inline]
    pub fn waiting(&self) -> usize {
        self.messages.len() - self.consumed
    }
}

impl Inbound {
    pub(crate) fn with_own_receives(plan: &Plan, slots: Slots) -> Self {
        let own = OwnReceives { slots, posted: 0, completed: 0, consumed: 0, next_to_post: 0, next_to_complete: 0 };
        Self::new(plan, Source::Own(own))
    }

    pub(crate) fn with_shared_receives(plan: &Plan) -> std::io::Result<Self> {
        Ok(Self::new(plan, Source::Shared(Overflow::new(plan)?)))
    }

    fn new(plan: &Plan, source: Source) -> Self {
        let max_messages = wide(plan.receives);
        let messages = resident(max_messages);
        Self {
            source,
            messages,
            consumed: 0,
            max_messages,
            max_message_bytes: wide(plan.receive_bytes),
            is_withheld: false,
        }
    }

    /// Frees the memory of the consumed messages, and adds the shared slots among it to `free`.
    #[inline]
    pub(crate) fn release(&mut self, free: &mut Vec<SlotIndex>) {
        let Source::Shared(overflow) = &mut self.source else { return };
        for message in self.messages.drain(..self.consumed) {
            match message.shared_slot {
                Some(slot) => free.push(slot),
                None => overflow.remove_oldest(),
            }
        }
        self.consumed = 0;
    }

    #[inline]
    pub(crate) fn has_consumed(&self) -> bool {
        self.consumed > 0
    }

    /// Takes a message that lies in a shared slot, and says whether it keeps that. If it may not, it makes a copy.
    ///
    /// # Safety
    /// Nothing may write to `bytes` during the call, nor, if it keeps the slot, until that is released.
    #[inline]
    pub(crate) unsafe fn take_shared(&mut self, bytes: Span, slot: SlotIndex, may_keep: bool) -> Result<bool, Cause> {
        // Receives of its own would have held the host to these limits.
        if bytes.len() > self.max_message_bytes {
            return Err(Cause::Protocol("the host sent a longer message than was agreed"));
        }
        if self.messages.len() == self.max_messages {
            return Err(Cause::Protocol("the host sent more messages than its window allows"));
        }
        match &mut self.source {
            Source::Shared(overflow) if !may_keep => {
                // SAFETY: the caller keeps writers away.
                let copy = overflow.push(unsafe { std::slice::from_raw_parts(bytes.as_ptr(), bytes.len()) });
                self.messages.push(Message { bytes: copy, shared_slot: None });
                Ok(false)
            }
            _ => {
                self.messages.push(Message { bytes, shared_slot: Some(slot) });
                Ok(true)
            }
        }
    }

    /// Takes the completion of one of the connection's own receives.
    #[inline]
    pub(super) fn complete_own(&mut self, completion: WorkCompletion) -> Result<(), Cause> {
        let Source::Own(own) = &mut self.source else { return Ok(()) };
        if WorkId(completion.id).distance_from(own.completed) != 0 || own.completed == own.posted {
            completion.result()?;
            return Err(Cause::Card("a receive completed out of order"));
        }
        let index = own.next_to_complete;
        own.completed += 1;
        own.next_to_complete = own.slots.after(index);
        completion.result()?;
        let bytes = own.slots.region.span(own.slots.offset(index), wide(completion.bytes.min(own.slots.bytes)));
        self.messages.push(Message { bytes, shared_slot: None });
        Ok(())
    }

    #[inline]
    pub(super) fn post_own<V: Verbs>(&mut self, qp: &V::Qp, id: WorkId) -> Result<(), Cause> {
        let Source::Own(own) = &mut self.source else { return Ok(()) };
        own.consumed += self.consumed as u64;
        self.messages.drain(..self.consumed);
        self.consumed = 0;
        while let vacant @ 1.. = own.consumed + u64::from(own.slots.count) - own.posted {
            let receives = (0..usize::try_from(vacant).unwrap_or(V::CHAIN).min(V::CHAIN)).map(|_| {
                let local = own.slots.local(own.next_to_post, own.slots.bytes);
                own.next_to_post = own.slots.after(own.next_to_post);
                own.posted += 1;
                Receive { id: id.numbered(own.posted - 1), local }
            });
            // SAFETY: a slot is posted again only when its message has been consumed. The ring's region is leaked
            // unless its queue pair has been destroyed.
            unsafe { V::post_receives(qp, receives) }.map_err(|errno| Cause::Call("post a receive", errno))?;
        }
        Ok(())
    }

    pub(super) fn has_none_posted(&self) -> bool {
        match &self.source {
            Source::Own(own) => own.completed == own.posted,
            Source::Shared(_) => true,
        }
    }

    pub(super) fn dismantle(self) -> Region {
        match self.source {
            Source::Own(own) => ManuallyDrop::into_inner(own.slots.region),
            Source::Shared(overflow) => overflow.into_region(),
        }
    }
}
