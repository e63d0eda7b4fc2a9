//! Has memory fetch the blocks of a stream's next commands, while the one before them is served.
//!
//! A short read of RAM mostly waits: for the CPU to find its page, and then for its bytes. The CPU stands still for the
//! first, but can find many pages in the time of one. It works on during the second.

use arrayvec::ArrayVec;
use tiderace_reactor::wide;

use crate::{Op, Storage};

/// So many messages are looked at together.
const MESSAGES: usize = 16;
/// Beyond this the CPU reads ahead by itself.
const PREFETCHED_BYTES: u32 = 2048;

/// A message that has been received, and not yet checked.
pub struct Upcoming {
    /// Its length in the stream.
    pub bytes: usize,
    /// With its volume, if it is a read or write.
    pub io: Option<(u16, Op)>,
}

#[derive(Clone, Copy)]
struct Blocks {
    volume: u16,
    offset: u64,
    /// Zero for a write, which needs only its page.
    prefetched_bytes: u32,
}

/// Each connection has one. Only speed depends on what it holds.
#[derive(Default)]
pub struct Lookahead {
    /// An entry for each message that has been looked at.
    seen: ArrayVec<Option<Blocks>, MESSAGES>,
    /// How many of those have been served.
    served: usize,
}

impl Lookahead {
    /// Call before serving the message that `unread` starts with. `peek` describes the one that its own bytes start with.
    #[inline]
    pub fn step(&mut self, unread: &[u8], storage: &Storage, peek: impl Fn(&[u8]) -> Option<Upcoming>) {
        if self.served >= self.seen.len() {
            self.look(unread, storage, peek);
            self.prefetch(storage);
        }
        self.served += 1;
        self.prefetch(storage);
    }

    #[inline]
    fn look(&mut self, mut unread: &[u8], storage: &Storage, peek: impl Fn(&[u8]) -> Option<Upcoming>) {
        self.seen.clear();
        self.served = 0;
        while self.seen.len() < MESSAGES
            && let Some(Upcoming { bytes, io }) = peek(unread)
        {
            self.seen.push(match io {
                Some((volume, Op::Read { offset, len, .. })) => {
                    Some(Blocks { volume, offset, prefetched_bytes: len.min(PREFETCHED_BYTES) })
                }
                Some((volume, Op::Write { offset, .. })) => Some(Blocks { volume, offset, prefetched_bytes: 0 }),
                _ => None,
            });
            unread = unread.get(bytes..).unwrap_or_default();
        }
        // In a loop of their own, so that the CPU reaches the last before it has found the first.
        for blocks in self.seen.iter().flatten() {
            if let Some(memory) = storage.volume(blocks.volume).dispatch.memory() {
                memory.find_page(blocks.offset);
            }
        }
    }

    /// For the first message that has not been served.
    #[inline]
    fn prefetch(&self, storage: &Storage) {
        if let Some(Some(blocks)) = self.seen.get(self.served)
            && let Some(memory) = storage.volume(blocks.volume).dispatch.memory()
        {
            memory.prefetch(blocks.offset, wide(blocks.prefetched_bytes));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;
    use crate::job::tests::ram;

    /// Serves a stream of one-byte messages, and gives those that were looked at. Each claims to be `bytes` long.
    fn looked_at(stream: &[u8], bytes: usize, op: Op) -> Vec<u8> {
        let (_, storage) = ram();
        let mut lookahead = Lookahead::default();
        let looked_at = RefCell::new(Vec::new());
        for start in 0..stream.len() {
            lookahead.step(&stream[start..], &storage, |unread| {
                looked_at.borrow_mut().push(*unread.first()?);
                Some(Upcoming { bytes, io: Some((0, op)) })
            });
        }
        looked_at.into_inner()
    }

    fn read(offset: u64, len: u32) -> Op {
        Op::Read { offset, len, flush_first: false }
    }

    #[test]
    fn each_message_is_looked_at_once_wherever_its_blocks_lie() {
        let stream = Vec::from_iter(0..100);
        // What has been seen outlasts a poll, and a smaller volume may have the slot by then.
        for op in [read(0, 4096), read(1 << 20, 0), read((1 << 20) - 512, 4096), read(1 << 40, 4096)] {
            assert_eq!(looked_at(&stream, 1, op), stream);
        }
    }

    #[test]
    fn a_false_length_ends_the_look() {
        assert_eq!(looked_at(&[1, 2], 0, read(0, 512)), [1; MESSAGES]);
        assert_eq!(looked_at(&[1, 2], usize::MAX, read(0, 512)), [1, 2]);
    }
}
