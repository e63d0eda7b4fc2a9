//! Polls futures by hand, in the order of a virtual clock.
//!
//! A task waits for one thing at a time, so it has at most one wake-up pending.

use std::cell::{Cell, RefCell};
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

/// The tasks of one machine, which freeze and die together.
#[derive(Default)]
pub struct Process {
    pub frozen_until: Cell<Duration>,
    kills: Cell<u64>,
}

impl Process {
    /// No task that it has now is polled again.
    pub fn kill(&self) {
        self.kills.update(|kills| kills + 1);
    }
}

struct Task {
    work: Pin<Box<dyn Future<Output = ()>>>,
    /// With how often it had been killed when the task began.
    process: Option<(Rc<Process>, u64)>,
}

#[derive(Default)]
pub struct Scheduler {
    now: Cell<Duration>,
    tasks: RefCell<Vec<Option<Task>>>,
    free_slots: RefCell<Vec<usize>>,
    /// Each has its time in nanoseconds, and its task's slot.
    wake_ups: RefCell<BinaryHeap<Reverse<(u64, usize)>>>,
    running: Cell<usize>,
    pub steps: Cell<u64>,
}

impl Scheduler {
    pub fn now(&self) -> Duration {
        self.now.get()
    }

    /// With no process, nothing stops the task.
    pub fn spawn(&self, process: Option<&Rc<Process>>, work: impl Future<Output = ()> + 'static) {
        let mut tasks = self.tasks.borrow_mut();
        let slot = self.free_slots.borrow_mut().pop().unwrap_or(tasks.len());
        if slot == tasks.len() {
            tasks.push(None);
        }
        tasks[slot] = Some(Task { work: Box::pin(work), process: process.map(|it| (it.clone(), it.kills.get())) });
        self.wake(slot, self.now());
    }

    /// Starts `work` now, and lets it go on whatever becomes of the task that waits for its outcome.
    pub fn detach<T: 'static, W: Future<Output = T> + 'static>(
        self: &Rc<Self>,
        work: W,
    ) -> impl Future<Output = T> + use<T, W> {
        let shared = Rc::new((Cell::new(None), Cell::new(None)));
        let scheduler = self.clone();
        let theirs = shared.clone();
        self.spawn(None, async move {
            let (outcome, waiter) = &*theirs;
            outcome.set(Some(work.await));
            if let Some(slot) = waiter.take() {
                scheduler.wake(slot, scheduler.now());
            }
        });
        let scheduler = self.clone();
        poll_fn(move |_| {
            let (outcome, waiter) = &*shared;
            waiter.set(Some(scheduler.running.get()));
            outcome.take().map_or(Poll::Pending, Poll::Ready)
        })
    }

    pub async fn sleep(&self, time: Duration) {
        let end = self.now() + time;
        poll_fn(|_| {
            if self.now() >= end {
                return Poll::Ready(());
            }
            self.wake(self.running.get(), end);
            Poll::Pending
        })
        .await;
    }

    /// `end` may be put off meanwhile.
    pub async fn sleep_until(&self, end: &Cell<Duration>) {
        while end.get() > self.now() {
            self.sleep(end.get() - self.now()).await;
        }
    }

    pub fn run_for(&self, time: Duration) {
        let end = self.now() + time;
        while let Some(slot) = self.next_due(end) {
            self.step(slot);
        }
        self.now.set(end);
    }

    /// Tasks refer to the scheduler, so it is freed only after this.
    pub fn drop_tasks(&self) {
        self.tasks.take();
    }

    fn wake(&self, slot: usize, at: Duration) {
        self.wake_ups.borrow_mut().push(Reverse((at.as_nanos().try_into().unwrap(), slot)));
    }

    fn next_due(&self, end: Duration) -> Option<usize> {
        let mut wake_ups = self.wake_ups.borrow_mut();
        let Reverse((at_ns, slot)) = *wake_ups.peek()?;
        let at = Duration::from_nanos(at_ns);
        if at > end {
            return None;
        }
        wake_ups.pop();
        self.now.set(at);
        Some(slot)
    }

    fn step(&self, slot: usize) {
        let mut task = self.tasks.borrow_mut()[slot].take().expect("one wake-up for each wait");
        let has_ended = match &task.process {
            Some((process, kills)) if process.kills.get() != *kills => true,
            Some((process, _)) if process.frozen_until.get() > self.now() => {
                self.wake(slot, process.frozen_until.get());
                false
            }
            _ => {
                self.running.set(slot);
                self.steps.update(|steps| steps + 1);
                task.work.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready()
            }
        };
        if has_ended {
            self.free_slots.borrow_mut().push(slot);
        } else {
            self.tasks.borrow_mut()[slot] = Some(task);
        }
    }
}
