//! Where a connection keeps the messages that may not stay in a shared receive queue.

use tiderace_reactor::{Region, Span, wide};

use crate::Plan;

/// A ring in which messages lie end to end. It starts over whenever it is empty, and its pages are faulted in when first
/// used, so it takes only as much memory as the connection has had waiting.
pub(super) struct Overflow {
    region: Region,
    next: usize,
    messages: u32,
    /// How much of the ring has ever been used.
    pub used_bytes: usize,
}

impl Overflow {
    /// For as many messages as the plan has receives. One more makes up for the gap where the ring wraps.
    pub fn new(plan: &Plan) -> std::io::Result<Self> {
        let longest = plan.receive_bytes.next_multiple_of(Plan::SLOT_ALIGNMENT);
        let region = Region::on_demand(wide(plan.receives + 1) * wide(longest))?;
        Ok(Self { region, next: 0, messages: 0, used_bytes: 0 })
    }

    /// Gives the copy, which stays until it is [removed](Self::remove_oldest).
    pub fn push(&mut self, message: &[u8]) -> Span {
        if self.messages == 0 || self.next + message.len() > self.region.whole().len() {
            self.next = 0;
        }
        let offset = self.next;
        self.next += message.len().next_multiple_of(wide(Plan::SLOT_ALIGNMENT));
        self.messages += 1;
        self.used_bytes = self.used_bytes.max(self.next);
        self.region.slice(offset, message.len()).copy_from_slice(message);
        self.region.span(offset, message.len())
    }

    pub fn remove_oldest(&mut self) {
        self.messages -= 1;
    }

    pub fn into_region(self) -> Region {
        self.region
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn a_full_ring_of_any_lengths_never_overlaps() {
        let plan = Plan {
            receives: 5,
            receive_bytes: 1000,
            sends: 0,
            send_bytes: 0,
            long_send_bytes: 0,
            response_bytes: 0,
            reply: Vec::new(),
        };
        let mut overflow = Overflow::new(&plan).unwrap();
        let mut waiting = VecDeque::<Span>::new();
        for number in 0..20_000_usize {
            if waiting.len() == 5 {
                waiting.pop_front();
                overflow.remove_oldest();
            }
            let len = if number % 7 < 5 { 1000 } else { number * number % 1001 };
            let new = overflow.push(&vec![0; len]);
            let end = |span: &Span| span.address() + span.len() as u64;
            assert!(waiting.iter().all(|old| end(old) <= new.address() || end(&new) <= old.address()));
            waiting.push_back(new);
        }
    }
}
