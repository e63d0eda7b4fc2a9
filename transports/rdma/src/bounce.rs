//! The memory through which an iWARP connection's data passes.
//!
//! iWARP lands an RDMA READ as a remote write, so that memory is open to the peer, and to any other peer in its
//! protection domain that guesses the key. An iWARP connection therefore has a domain of its own. The pools are not in
//! it, and the only memory that is open there never holds another host's data.

#![allow(unsafe_code)]

use std::collections::VecDeque;

use tiderace_reactor::{CHUNK_BYTES, SharedMemory, Span, resident, wide};

use crate::{Operation, SendRequest};

/// Four chunks keep 25 Gbit/s busy over a round trip of 150 µs.
pub(crate) const BOUNCE_BYTES: usize = 4 * wide(CHUNK_BYTES);

/// A transfer that has its place in the ring.
struct Placed {
    sequence: u64,
    /// Counts on past the ring's end.
    position: usize,
    pooled: Span,
    is_read: bool,
}

/// A ring, whose places are given out and freed in the order of the requests.
pub(crate) struct Bounce {
    memory: SharedMemory,
    key: u32,
    /// Staged transfers, each with its request's number and its part of a pool buffer.
    waiting: VecDeque<(u64, Span)>,
    placed: VecDeque<Placed>,
}

impl Bounce {
    /// `memory` has [`BOUNCE_BYTES`], and `requests` is the length of the send queue.
    pub fn new(memory: SharedMemory, key: u32, requests: u32) -> Box<Self> {
        let waiting = resident(wide(requests)).into();
        let placed = resident(wide(requests)).into();
        Box::new(Self { memory, key, waiting, placed })
    }

    /// Notes a transfer that is being staged, and gives its key.
    pub fn expect(&mut self, sequence: u64, pooled: Span) -> u32 {
        self.waiting.push_back((sequence, pooled));
        self.key
    }

    fn find_place(&self, len: usize) -> Option<usize> {
        let (Some(oldest), Some(newest)) = (self.placed.front(), self.placed.back()) else { return Some(0) };
        let end = newest.position + newest.pooled.len();
        let would_wrap = end % BOUNCE_BYTES + len > BOUNCE_BYTES;
        let position = if would_wrap { end.next_multiple_of(BOUNCE_BYTES) } else { end };
        (position + len - oldest.position <= BOUNCE_BYTES).then_some(position)
    }

    /// Points staged transfers at the ring while it has room, and says how many requests may now be posted.
    ///
    /// # Safety
    /// Nothing else may use the pool memory of a transfer that was noted and has not retired.
    pub unsafe fn redirect(&mut self, staged: &mut [SendRequest]) -> usize {
        for (index, request) in staged.iter_mut().enumerate() {
            let is_read = match request.operation {
                Operation::Read(_) => true,
                Operation::Write(_) => false,
                Operation::Send | Operation::SendInvalidating(_) | Operation::Probe => continue,
            };
            let &(sequence, pooled) = self.waiting.front().expect("each staged transfer was noted");
            let Some(position) = self.find_place(pooled.len()) else { return index };
            let offset = position % BOUNCE_BYTES;
            if !is_read {
                // SAFETY: the caller keeps all others from this memory.
                self.memory.write(offset, unsafe { std::slice::from_raw_parts(pooled.as_ptr(), pooled.len()) });
            }
            request.local.address = self.memory.pointer(offset, pooled.len()).expose_provenance() as u64;
            self.waiting.pop_front();
            self.placed.push_back(Placed { sequence, position, pooled, is_read });
        }
        staged.len()
    }

    /// Frees the places of requests that have ended. What they have fetched moves to the pool, out of the peer's reach.
    ///
    /// # Safety
    /// As for [`Self::redirect`], until this returns.
    pub unsafe fn retire_through(&mut self, retired: u64) {
        while let Some(Placed { position, pooled, is_read, .. }) = self.placed.pop_front_if(|it| it.sequence <= retired)
        {
            if is_read {
                // SAFETY: the caller keeps all others from this memory.
                let to = unsafe { std::slice::from_raw_parts_mut(pooled.as_ptr(), pooled.len()) };
                self.memory.read(position % BOUNCE_BYTES, to);
            }
        }
    }

    /// For a connection that posts nothing more, and whose fetched data nobody wants.
    pub fn forget_transfers(&mut self) {
        self.waiting.clear();
        self.placed.clear();
    }
}
