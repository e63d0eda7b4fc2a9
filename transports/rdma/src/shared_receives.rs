//! A shared receive queue, on the data core whose connections use it.
//!
//! Whatever hosts do, an eighth of its receives stay posted or are about to be:
//!
//! | Who can keep receives | At most |
//! |---|---|
//! | Queue pairs, each with a message that has begun to arrive | Half, since no more queue pairs join it |
//! | Messages that wait to be served | A quarter. Further ones are copied out |
//! | Queue pairs that were destroyed in the middle of a message, which some drivers never complete | An eighth. It is then *worn*, and no more join it, unless they turn out not to be lost |

#![allow(unsafe_code)]

use std::sync::Arc;

use rustc_hash::{FxBuildHasher, FxHashMap};
use tiderace_reactor::{Cause, Errno, Span, narrow, resident, wide};

use crate::{Inbound, Local, Plan, Receive, Verbs, WorkCompletion};

pub(crate) type SlotIndex = u16;

/// The size of a shared receive queue, and how it is given out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shape {
    pub receives: u16,
    slot_bytes: u32,
    /// It has a receive for every message that its hosts may send, and so never runs out.
    holds_whole_windows: bool,
}

impl Shape {
    const MOST_QUEUE_PAIRS_WITH_WINDOWS: u32 = 128;

    /// For any message.
    pub fn general(receives: u16) -> Self {
        Self { receives, slot_bytes: Plan::LONGEST_RECEIVE_BYTES, holds_whole_windows: false }
    }

    /// For any message of hosts that must never find the queue empty.
    pub fn whole_windows(receives: u16) -> Self {
        Self { holds_whole_windows: true, ..Self::general(receives) }
    }

    /// The same for commands that carry no data, which then take little memory.
    pub fn whole_windows_without_data(receives: u16) -> Self {
        Self { slot_bytes: Plan::SLOT_ALIGNMENT, ..Self::whole_windows(receives) }
    }

    pub fn suits(self, plan: &Plan) -> bool {
        plan.receive_bytes <= self.slot_bytes && self.reserved_by(plan) <= self.reservable()
    }

    pub fn max_queue_pairs(self) -> u32 {
        if self.holds_whole_windows { Self::MOST_QUEUE_PAIRS_WITH_WINDOWS } else { u32::from(self.receives) / 2 }
    }

    /// All but those that it may lose.
    pub fn reservable(self) -> u32 {
        u32::from(self.receives - self.receives / 8)
    }

    pub fn reserved_by(self, plan: &Plan) -> u32 {
        if self.holds_whole_windows { plan.receives } else { 1 }
    }

    /// How many connections with a plan that it suits can share one queue.
    pub fn queue_pairs_like(self, plan: &Plan) -> u32 {
        self.max_queue_pairs().min(self.reservable() / self.reserved_by(plan))
    }

    /// One connection's part of the queue's memory, where that follows its window.
    pub fn window_bytes(self, plan: &Plan) -> usize {
        if self.holds_whole_windows { self.bytes_of(self.receives) / wide(self.queue_pairs_like(plan)) } else { 0 }
    }

    #[inline]
    pub fn bytes_of(self, slots: u16) -> usize {
        usize::from(slots) * wide(self.slot_bytes)
    }
}

/// A shared receive's id: no connection's slot in the top 16 bits, then its own slot, and then its place in the order
/// of posting.
#[derive(Clone, Copy)]
pub(crate) struct ReceiveId(u64);

impl ReceiveId {
    const MARK: u64 = 0xffff << 48;

    #[inline]
    fn new(slot: SlotIndex, sequence: u32) -> Self {
        Self(Self::MARK | u64::from(slot) << 32 | u64::from(sequence))
    }

    /// `None` for the id of a connection's own request.
    #[inline]
    pub fn of(completion: &WorkCompletion) -> Option<Self> {
        (completion.id >= Self::MARK).then_some(Self(completion.id))
    }

    #[inline]
    #[expect(clippy::cast_possible_truncation, reason = "it takes a field")]
    fn slot(self) -> SlotIndex {
        (self.0 >> 32) as SlotIndex
    }

    #[inline]
    #[expect(clippy::cast_possible_truncation, reason = "it takes a field")]
    fn sequence(self) -> u32 {
        self.0 as u32
    }
}

/// Counts the receives that a card has taken and not completed. No verb tells that, but cards take them in order.
///
/// A receive that seems lost is never used again, so a card that kept another order would only wear its queue out.
#[derive(Default)]
struct Losses {
    /// So many were taken, as far as the completions show. Like the next, it wraps.
    taken: u32,
    completed: u32,
    /// Queue pairs that have left since the last completion. Each may have taken one with it.
    unproven: u32,
}

impl Losses {
    #[inline]
    fn note_completion(&mut self, sequence: u32) {
        self.completed = self.completed.wrapping_add(1);
        self.unproven = 0;
        if sequence.wrapping_sub(self.taken).cast_signed() >= 0 {
            self.taken = sequence.wrapping_add(1);
        }
    }

    fn at_most(&self) -> u32 {
        self.taken.wrapping_sub(self.completed).saturating_add(self.unproven)
    }
}

pub(crate) struct SharedReceives<V: Verbs> {
    srq: Arc<V::Srq>,
    shape: Shape,
    memory: Span,
    key: u32,
    /// By slot.
    is_posted: Box<[bool]>,
    to_post: Vec<SlotIndex>,
    /// How many have ever been posted. It wraps.
    posted: u32,
    /// How many more slots may be kept for messages that wait.
    spare: usize,
    losses: Losses,
    /// As it was last reported.
    is_worn: bool,
    /// The slot of each connection on the core, by the number of its queue pair.
    connections: FxHashMap<u32, u16>,
}

impl<V: Verbs> SharedReceives<V> {
    /// `memory` is registered under `key`, and nothing else may use it until that registration has ended.
    pub fn new(srq: Arc<V::Srq>, shape: Shape, memory: Span, key: u32) -> Self {
        let receives = shape.receives;
        let mut to_post = resident(receives.into());
        to_post.extend(0..receives);
        Self {
            srq,
            shape,
            memory,
            key,
            is_posted: vec![false; receives.into()].into(),
            to_post,
            posted: 0,
            // A kept slot is posted again only after its answer has left, which may bring the next command.
            spare: if shape.holds_whole_windows { 0 } else { usize::from(receives) / 4 },
            losses: Losses::default(),
            is_worn: false,
            // A map that is at most half full never allocates, however many come and go.
            connections: FxHashMap::with_capacity_and_hasher(2 * wide(shape.max_queue_pairs() + 1), FxBuildHasher),
        }
    }

    pub fn join(&mut self, qp_number: u32, slot: u16) {
        self.connections.insert(qp_number, slot);
    }

    /// Takes back all that a connection has.
    pub fn leave(&mut self, qp_number: u32, inbound: &mut Inbound) {
        self.connections.remove(&qp_number);
        while inbound.waiting() > 0 {
            inbound.consume();
        }
        self.take_back(inbound);
        self.losses.unproven += 1;
    }

    /// Whether it is worn, if that has changed since the last call.
    #[inline]
    pub fn take_change_of_wear(&mut self) -> Option<bool> {
        let is_worn = wide(self.losses.at_most()) >= self.is_posted.len() / 8;
        (is_worn != self.is_worn).then(|| {
            self.is_worn = is_worn;
            is_worn
        })
    }

    #[inline]
    pub fn connection_of(&self, qp_number: u32) -> Option<u16> {
        self.connections.get(&qp_number).copied()
    }

    /// Gives a completed receive to its connection, if that is still there. An error ends the connection.
    #[inline]
    pub fn deliver(
        &mut self,
        id: ReceiveId,
        completion: &WorkCompletion,
        inbound: Option<&mut Inbound>,
    ) -> Result<(), Cause> {
        let slot = id.slot();
        let Some(is_posted @ true) = self.is_posted.get_mut(usize::from(slot)) else {
            return Err(Cause::Card("a receive completed that was not posted"));
        };
        *is_posted = false;
        self.losses.note_completion(id.sequence());
        let is_kept = match (completion.result(), inbound) {
            (Ok(()), Some(inbound)) => {
                let bytes =
                    self.memory.part(self.shape.bytes_of(slot), wide(completion.bytes.min(self.shape.slot_bytes)));
                // The first connection to stall keeps half of what may be kept, and the next half of the rest.
                let may_keep = inbound.waiting() < self.spare;
                // SAFETY: the receive has completed. If its slot is kept, it is posted again only after `take_back`.
                unsafe { inbound.take_shared(bytes, slot, may_keep) }
            }
            (result, _) => result.map(|()| false),
        };
        if matches!(is_kept, Ok(true)) {
            self.spare -= 1;
        } else {
            self.to_post.push(slot);
        }
        is_kept.map(drop)
    }

    #[inline]
    pub fn take_back(&mut self, inbound: &mut Inbound) {
        let before = self.to_post.len();
        inbound.release(&mut self.to_post);
        self.spare += self.to_post.len() - before;
    }

    /// Posts every slot that is free. After an error the queue is of no more use.
    #[inline]
    pub fn post(&mut self) -> Result<(), Errno> {
        let (base, shape, key) = (self.memory.address(), self.shape, self.key);
        let posted = self.to_post.chunks(V::CHAIN).try_for_each(|chain| {
            let first = self.posted;
            self.posted = first.wrapping_add(narrow(chain.len()));
            let is_posted = &mut self.is_posted[..];
            let receives = chain.iter().enumerate().map(move |(place, &slot)| {
                is_posted[usize::from(slot)] = true;
                let id = ReceiveId::new(slot, first.wrapping_add(narrow(place)));
                let local = Local { address: base + shape.bytes_of(slot) as u64, len: shape.slot_bytes, key };
                Receive { id: id.0, local }
            });
            // SAFETY: no message lies in these slots, each is inside `memory`, and that outlives its registration.
            unsafe { V::post_shared_receives(&self.srq, receives) }
        });
        self.to_post.clear();
        posted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_receive_counts_as_lost_only_while_later_ones_have_completed_without_it() {
        let start = u32::MAX - 1;
        let mut losses = Losses { taken: start, completed: start, unproven: 3 };
        assert_eq!(losses.at_most(), 3);
        let after = [0, 3, 4, 1, 5, 2].map(|offset| {
            losses.note_completion(start.wrapping_add(offset));
            losses.at_most()
        });
        assert_eq!(after, [0, 2, 2, 1, 1, 0]);
    }
}
