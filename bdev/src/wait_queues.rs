//! Commands that wait, in one queue for each thing that they wait for.
//!
//! Only the first of a queue is asked whether it can go. So the hundreds of commands that wait for a stuck or limited
//! volume cost the others no more than one would.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use slab::Slab;
use tiderace_reactor::{narrow, wide};

/// Eight for each of a core's connections. Room for a queue for every command would be a hundred megabytes.
const QUEUES: usize = 32_768;

struct Waiter<T> {
    value: T,
    arrival: u64,
    next: Option<u32>,
}

/// Never empty between calls.
struct Queue<K> {
    key: K,
    front: Option<u32>,
    back: u32,
}

/// Has room for a fixed number of commands. It allocates only if they wait for more than [`QUEUES`] different things.
pub(crate) struct WaitQueues<K, T> {
    waiters: Slab<Waiter<T>>,
    /// Sorted by key.
    queues: Vec<Queue<K>>,
    /// During [`Self::serve`]: the queues that may still have their turn, by the arrival of their first.
    turns: BinaryHeap<Reverse<(u64, usize)>>,
    arrivals: u64,
}

impl<K: Ord + Copy, T: Copy> WaitQueues<K, T> {
    pub fn new(capacity: usize) -> Self {
        Self {
            waiters: Slab::with_capacity(capacity),
            queues: Vec::with_capacity(capacity.min(QUEUES)),
            turns: BinaryHeap::with_capacity(capacity.min(QUEUES)),
            arrivals: 0,
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queues.is_empty()
    }

    fn find(&self, key: K) -> Result<usize, usize> {
        self.queues.binary_search_by_key(&key, |queue| queue.key)
    }

    pub fn has_queue(&self, key: K) -> bool {
        self.find(key).is_ok()
    }

    /// In no order.
    pub fn iter(&self) -> impl Iterator<Item = T> {
        let waiters_of = |queue: &Queue<K>| std::iter::successors(queue.front, |&id| self.waiters[wide(id)].next);
        self.queues.iter().flat_map(waiters_of).map(|id| self.waiters[wide(id)].value)
    }

    pub fn push(&mut self, key: K, value: T) {
        self.arrivals += 1;
        let id = narrow(self.waiters.insert(Waiter { value, arrival: self.arrivals, next: None }));
        match self.find(key) {
            Ok(index) => {
                let queue = &mut self.queues[index];
                self.waiters[wide(queue.back)].next = Some(id);
                queue.back = id;
            }
            Err(index) => self.queues.insert(index, Queue { key, front: Some(id), back: id }),
        }
    }

    /// Offers `goes` the commands, oldest first, and removes those for which it holds. One that stays keeps the rest of
    /// its queue waiting.
    pub fn serve(&mut self, mut goes: impl FnMut(T) -> bool) {
        let turn = |waiters: &Slab<Waiter<T>>, index, front: Option<u32>| {
            Some(Reverse((waiters[wide(front?)].arrival, index)))
        };
        self.turns.extend((0..).zip(&self.queues).filter_map(|(index, queue)| turn(&self.waiters, index, queue.front)));
        while let Some(Reverse((_, index))) = self.turns.pop() {
            let queue = &mut self.queues[index];
            if let Some(id) = queue.front
                && goes(self.waiters[wide(id)].value)
            {
                queue.front = self.waiters.remove(wide(id)).next;
                self.turns.extend(turn(&self.waiters, index, queue.front));
            }
        }
        self.queues.retain(|queue| queue.front.is_some());
    }

    /// Looks at every command.
    pub fn remove(&mut self, chosen: impl Fn(T) -> bool) {
        self.queues.retain_mut(|queue| {
            let mut rest = queue.front.take();
            while let Some(id) = rest {
                rest = self.waiters[wide(id)].next.take();
                if chosen(self.waiters[wide(id)].value) {
                    self.waiters.remove(wide(id));
                    continue;
                }
                match queue.front {
                    Some(_) => self.waiters[wide(queue.back)].next = Some(id),
                    None => queue.front = Some(id),
                }
                queue.back = id;
            }
            queue.front.is_some()
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each number waits in the queue of its last digit.
    fn queues(numbers: impl IntoIterator<Item = u32>) -> WaitQueues<u32, u32> {
        let mut queues = WaitQueues::new(2000);
        numbers.into_iter().for_each(|number| queues.push(number % 10, number));
        queues
    }

    fn offered(queues: &mut WaitQueues<u32, u32>, goes: impl Fn(u32) -> bool) -> Vec<u32> {
        let mut offered = Vec::new();
        queues.serve(|number| {
            offered.push(number);
            goes(number)
        });
        offered
    }

    #[test]
    fn the_oldest_goes_first_and_a_queue_that_cannot_go_is_asked_once() {
        let mut queues = queues((0..1000).map(|tens| tens * 10 + 5).chain([9, 1, 19, 11]));
        assert_eq!(offered(&mut queues, |number| number % 10 != 5), [5, 9, 1, 19, 11]);
        assert_eq!([1, 5, 9].map(|key| queues.has_queue(key)), [false, true, false]);
        assert_eq!(queues.iter().count(), 1000);
    }

    #[test]
    fn the_others_keep_their_order_when_some_are_removed() {
        let mut queues = queues([1, 2, 11, 21, 31, 41]);
        queues.remove(|number| [1, 2, 21, 41].contains(&number));
        assert!(!queues.has_queue(2));
        queues.push(1, 51);
        assert_eq!(offered(&mut queues, |_| true), [11, 31, 51]);
        assert!(queues.is_empty());
    }
}
