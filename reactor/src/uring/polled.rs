//! A core's rings for disks that are asked for their completions.
//!
//! Making a ring and registering the pool with it can take long, so another thread does that and sends it to the core.

use std::io;
use std::os::fd::RawFd;

use io_uring::IoUring;

use super::queue::{Queue, SUBMISSION_ENTRIES};
use crate::{Completion, Errno, Span};

/// Further operations of a polled disk end by interrupt.
const OPERATIONS: usize = 512;

/// Serves one disk at a time. The kernel hands its completions over in order, so a stuck disk would hold up any other.
pub struct PolledRing {
    queue: Queue,
    disk: RawFd,
}

impl PolledRing {
    /// Each that is busy costs a system call in every turn.
    pub const MAX_PER_CORE: usize = 8;

    pub fn new() -> io::Result<Self> {
        // Not for a single issuer, which would be this thread.
        let ring =
            IoUring::builder().setup_iopoll().setup_submit_all().setup_coop_taskrun().build(SUBMISSION_ENTRIES)?;
        Ok(Self { queue: Queue::new(ring, OPERATIONS), disk: -1 })
    }

    /// See [`crate::Uring::register_pool`].
    pub fn register_pool(&mut self, pool: Span) -> io::Result<()> {
        self.queue.register_pool(pool)
    }
}

/// Gives rings to one core, from any thread.
pub struct PolledRingSender(rtrb::Producer<PolledRing>);

impl PolledRingSender {
    /// Lets one more disk at a time take [`crate::Route::Polled`]. Without a ring it gets [`crate::Route::Direct`].
    ///
    /// A core takes no more than [`PolledRing::MAX_PER_CORE`].
    pub fn send(&mut self, ring: PolledRing) {
        // Only rings past that limit can find no room.
        _ = self.0.push(ring);
    }
}

#[derive(Default)]
pub(super) struct PolledRings {
    rings: Vec<PolledRing>,
    /// Looked at only when a disk finds no ring, so that a turn pays nothing for it.
    sent: Option<rtrb::Consumer<PolledRing>>,
}

impl PolledRings {
    pub fn sender(&mut self) -> PolledRingSender {
        let (producer, consumer) = rtrb::RingBuffer::new(PolledRing::MAX_PER_CORE);
        self.rings.reserve(PolledRing::MAX_PER_CORE);
        self.sent = Some(consumer);
        PolledRingSender(producer)
    }

    /// `None` if other disks keep every ring busy, or this one has filled its own.
    pub fn queue_for(&mut self, disk: RawFd) -> Option<&mut Queue> {
        let serving = self.rings.iter().position(|ring| ring.disk == disk);
        let usable = serving.or_else(|| self.rings.iter().position(|ring| ring.queue.in_flight() == 0));
        let index = usable.or_else(|| self.take_sent())?;
        let ring = &mut self.rings[index];
        ring.disk = disk;
        Some(&mut ring.queue).filter(|queue| queue.in_flight() < OPERATIONS)
    }

    /// Gives the new ring's index.
    #[cold]
    fn take_sent(&mut self) -> Option<usize> {
        if self.rings.len() == PolledRing::MAX_PER_CORE {
            return None;
        }
        let ring = self.sent.as_mut()?.pop().ok()?;
        self.rings.push(ring);
        Some(self.rings.len() - 1)
    }

    pub fn are_busy(&self) -> bool {
        self.rings.iter().any(|ring| ring.queue.in_flight() > 0)
    }

    /// Also polls each disk that has work.
    #[inline]
    pub fn submit(&mut self) {
        for ring in &mut self.rings {
            ring.queue.submit(ring.queue.in_flight() > 0);
        }
    }

    #[inline]
    pub fn next_completion(&mut self) -> Option<(Completion, Result<u32, Errno>)> {
        self.rings.iter_mut().find_map(|ring| ring.queue.next_completion())
    }
}

#[cfg(test)]
mod tests {
    use io_uring::opcode;

    use super::*;
    use crate::Watched;

    #[test]
    fn a_ring_from_a_thread_that_has_ended_serves_one_disk_after_another() {
        let mut rings = PolledRings::default();
        let mut sender = rings.sender();
        assert!(rings.queue_for(3).is_none());
        std::thread::spawn(move || sender.send(PolledRing::new().unwrap())).join().unwrap();
        for (disk, other) in [(3, 4), (4, 3)] {
            let queue = rings.queue_for(disk).expect("an idle ring");
            // SAFETY: the entry points at no memory.
            unsafe { queue.push(opcode::Nop::new().build(), Some(Completion::Readable(Watched::Doorbell))) };
            assert!(rings.are_busy());
            assert!(rings.queue_for(other).is_none());
            rings.submit();
            assert_eq!(rings.next_completion().map(|(_, result)| result), Some(Ok(0)));
        }
    }
}
