//! Workers without threads: running a job and handing in its result are two steps of its lane.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;

use tiderace_reactor::{Doorbell, Lane, Workers};

use crate::env::Event;
use crate::machine::Shared;

enum Job<T> {
    Waiting(Box<dyn FnOnce() -> T>),
    Finished(T),
}

struct Queues<T> {
    lanes: BTreeMap<Lane, VecDeque<Job<T>>>,
    results: VecDeque<T>,
}

pub(crate) struct SimWorkers<T> {
    queues: Rc<RefCell<Queues<T>>>,
    machine: Shared,
    bell: Arc<Doorbell>,
}

impl<T> SimWorkers<T> {
    /// Two handles to the same workers: the control core's, and the one that steps them.
    pub fn pair(machine: &Shared, bell: &Arc<Doorbell>) -> [Self; 2] {
        let queues = Rc::new(RefCell::new(Queues { lanes: BTreeMap::new(), results: VecDeque::new() }));
        [queues.clone(), queues].map(|queues| Self { queues, machine: machine.clone(), bell: bell.clone() })
    }

    pub fn step(&mut self, lane: Lane) {
        let Queues { lanes, results } = &mut *self.queues.borrow_mut();
        let jobs = lanes.entry(lane).or_default();
        match jobs.pop_front() {
            Some(Job::Waiting(job)) => jobs.push_front(Job::Finished(job())),
            Some(Job::Finished(result)) => {
                results.push_back(result);
                self.bell.ring();
            }
            None => {}
        }
        if !jobs.is_empty() {
            self.machine.with(|machine| machine.env.soon(Event::Job(lane)));
        }
    }
}

impl<T> Workers<T> for SimWorkers<T> {
    fn run(&mut self, lane: Lane, job: impl FnOnce() -> T + Send + 'static) {
        self.queues.borrow_mut().lanes.entry(lane).or_default().push_back(Job::Waiting(Box::new(job)));
        self.machine.with(|machine| machine.env.soon(Event::Job(lane)));
    }

    fn next_result(&mut self) -> Option<T> {
        self.queues.borrow_mut().results.pop_front()
    }
}
