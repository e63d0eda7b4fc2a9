//! Lock-free rings between two threads, and the bell that wakes a sleeping receiver.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering, fence};

use crossbeam_utils::CachePadded;
use rustix::event::{EventfdFlags, eventfd};

/// Wakes one thread. Ringing costs a system call only while that thread sleeps.
pub struct Doorbell {
    event: OwnedFd,
    asleep: CachePadded<AtomicBool>,
}

impl Doorbell {
    pub fn new() -> io::Result<Arc<Self>> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Arc::new(Self { event, asleep: CachePadded::default() }))
    }

    /// Call after publishing the work.
    pub fn ring(&self) {
        // Pairs with the fence in `set_asleep`: either the sleeper sees the work, or this sees the sleeper.
        fence(Ordering::SeqCst);
        if self.asleep.load(Ordering::Relaxed) {
            // Fails only when the counter is full, and then the bell is ringing already.
            let _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
        }
    }

    /// After setting this, look for work once more before sleeping on the descriptor.
    pub fn set_asleep(&self, asleep: bool) {
        self.asleep.store(asleep, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    pub fn is_asleep(&self) -> bool {
        self.asleep.load(Ordering::Relaxed)
    }

    /// Makes the descriptor unreadable again.
    pub fn silence(&self) {
        let _ = rustix::io::read(&self.event, &mut [0; 8]);
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}

/// A ring of `capacity` messages whose receiver is woken by `bell`.
///
/// `outstanding` is the most messages that the two sides' protocol lets be under way.
pub fn mailbox<T>(capacity: usize, outstanding: usize, bell: Arc<Doorbell>) -> (Sender<T>, Receiver<T>) {
    let (mut producer, consumer) = rtrb::RingBuffer::new(capacity);
    if let Ok(mut whole) = producer.write_chunk_uninit(capacity) {
        crate::touch(whole.as_mut_slices().0);
    }
    (Sender { producer, held: VecDeque::with_capacity(outstanding), bell }, Receiver { consumer })
}

pub struct Sender<T> {
    producer: rtrb::Producer<T>,
    held: VecDeque<T>,
    bell: Arc<Doorbell>,
}

impl<T> Sender<T> {
    /// Never blocks or drops: a message that finds the ring full is held, in order, for [`Self::flush`].
    pub fn send(&mut self, message: T) {
        if self.is_pushed_back() {
            self.held.push_back(message);
        } else if let Err(rtrb::PushError::Full(message)) = self.producer.push(message) {
            self.held.push_back(message);
        }
        self.bell.ring();
    }

    #[inline]
    pub fn flush(&mut self) {
        if self.held.is_empty() {
            return;
        }
        while let Some(message) = self.held.pop_front() {
            if let Err(rtrb::PushError::Full(message)) = self.producer.push(message) {
                self.held.push_front(message);
                break;
            }
        }
        self.bell.ring();
    }

    /// While this holds, take on no work that sends more, and do not sleep for long: nothing announces room.
    #[inline]
    pub fn is_pushed_back(&self) -> bool {
        !self.held.is_empty()
    }
}

pub struct Receiver<T> {
    consumer: rtrb::Consumer<T>,
}

impl<T> Receiver<T> {
    #[inline]
    pub fn receive(&mut self) -> Option<T> {
        self.consumer.pop().ok()
    }

    pub fn is_empty(&self) -> bool {
        self.consumer.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};

    use super::*;

    #[test]
    fn a_full_ring_keeps_every_message_in_order() {
        let (mut sender, mut receiver) = mailbox(2, 10, Doorbell::new().unwrap());
        (0..10).for_each(|n| sender.send(n));
        assert!(sender.is_pushed_back());
        let received = std::iter::from_fn(|| {
            sender.flush();
            receiver.receive()
        });
        assert!(received.eq(0..10));
        assert!(!sender.is_pushed_back());
    }

    #[test]
    fn only_a_sleeping_receiver_is_rung() {
        let bell = Doorbell::new().unwrap();
        let rung = || poll(&mut [PollFd::new(&*bell, PollFlags::IN)], Some(&Timespec::default())).unwrap() == 1;
        let (mut sender, _receiver) = mailbox(2, 2, bell.clone());
        sender.send(());
        assert!(!rung());
        bell.set_asleep(true);
        sender.send(());
        assert!(rung());
        bell.silence();
        assert!(!rung());
    }
}
