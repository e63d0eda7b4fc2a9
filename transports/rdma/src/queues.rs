//! A data core's completion queues.

use std::sync::Arc;

use tiderace_reactor::{Ring, Watched, resident};

use crate::{Verbs, WorkCompletion};

/// Completions taken from one queue in one turn.
const BATCH: usize = 64;

/// Never used twice.
pub type QueueId = u32;

struct Queue<V: Verbs> {
    id: QueueId,
    cq: Arc<V::Cq>,
    armed: bool,
    /// The ring holds the queue's descriptor, and through it the device.
    watched: bool,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Working,
    /// A call on it failed, and the control core has yet to be told.
    Failed,
    Broken,
    Leaving,
}

pub struct Queues<V: Verbs> {
    queues: Vec<Queue<V>>,
    batch: [WorkCompletion; BATCH],
}

impl<V: Verbs> Queues<V> {
    /// Room for `expected` queues is set aside.
    pub fn new(expected: usize) -> Self {
        Self { queues: resident(expected), batch: [WorkCompletion::default(); BATCH] }
    }

    /// The control core keeps its own reference until [`Self::take_detached`], so the queue is never destroyed here.
    pub fn attach(&mut self, id: QueueId, cq: Arc<V::Cq>) {
        self.queues.push(Queue { id, cq, armed: false, watched: false, state: State::Working });
    }

    pub fn detach(&mut self, id: QueueId, ring: &mut impl Ring) {
        if let Some(queue) = self.queues.iter_mut().find(|queue| queue.id == id) {
            queue.state = State::Leaving;
            if queue.watched {
                ring.cancel(V::cq_descriptor(&queue.cq));
            }
        }
    }

    /// A queue that this core has wholly let go of.
    #[inline]
    pub fn take_detached(&mut self) -> Option<QueueId> {
        let position = self.queues.iter().position(|queue| queue.state == State::Leaving && !queue.watched)?;
        Some(self.queues.swap_remove(position).id)
    }

    /// A queue that can no longer be polled or slept on.
    #[inline]
    pub fn take_failed(&mut self) -> Option<QueueId> {
        let queue = self.queues.iter_mut().find(|queue| queue.state == State::Failed)?;
        queue.state = State::Broken;
        Some(queue.id)
    }

    /// Polls each queue once, and says whether any had a completion.
    #[inline]
    pub fn poll(&mut self, mut handle: impl FnMut(WorkCompletion)) -> bool {
        let mut busy = false;
        for queue in self.queues.iter_mut().filter(|queue| queue.state == State::Working) {
            match V::poll(&queue.cq, &mut self.batch) {
                Ok(count) => {
                    busy |= count > 0;
                    for &completion in &self.batch[..count] {
                        handle(completion);
                    }
                }
                Err(_) => {
                    queue.state = State::Failed;
                    busy = true;
                }
            }
        }
        busy
    }

    /// Makes the next completion of any queue wake the ring. Poll once more before sleeping.
    pub fn arm(&mut self, ring: &mut impl Ring) {
        for queue in self.queues.iter_mut().filter(|queue| queue.state == State::Working) {
            if !queue.armed {
                queue.armed = true;
                if V::arm(&queue.cq).is_err() {
                    queue.state = State::Failed;
                    continue;
                }
            }
            if !queue.watched {
                queue.watched = true;
                ring.watch(V::cq_descriptor(&queue.cq), Watched::Queue(queue.id));
            }
        }
    }

    /// Takes the completion of a watch.
    pub fn notified(&mut self, id: QueueId) {
        if let Some(queue) = self.queues.iter_mut().find(|queue| queue.id == id) {
            queue.armed = false;
            queue.watched = false;
            if queue.state == State::Working && V::take_notification(&queue.cq).is_err() {
                queue.state = State::Failed;
            }
        }
    }
}
