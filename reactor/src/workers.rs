//! Threads for the calls that can take seconds, or for ever.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};

use crate::Doorbell;

/// Jobs of one lane run in order. Lanes do not wait for each other, so a hung call holds up only its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Lane(pub &'static str, pub u64);

/// Runs jobs that each give a `T`. Callers bound how many they have outstanding.
pub trait Workers<T> {
    fn run(&mut self, lane: Lane, job: impl FnOnce() -> T + Send + 'static);
    fn next_result(&mut self) -> Option<T>;
}

type Job<T> = Box<dyn FnOnce() -> T + Send>;
type Lanes<T> = Mutex<HashMap<Lane, VecDeque<Job<T>>>>;

/// A thread for each lane that has work. They inherit the CPUs of the thread that calls them.
pub struct ThreadWorkers<T> {
    /// A lane is present exactly while it has a thread, or is in `unstarted`.
    lanes: Arc<Lanes<T>>,
    /// Lanes for which no thread could be had yet.
    unstarted: Vec<Lane>,
    finished: mpsc::Sender<T>,
    results: mpsc::Receiver<T>,
    bell: Arc<Doorbell>,
}

fn lock<T>(lanes: &Lanes<T>) -> MutexGuard<'_, HashMap<Lane, VecDeque<Job<T>>>> {
    lanes.lock().unwrap_or_else(PoisonError::into_inner)
}

fn next_job<T>(lanes: &Lanes<T>, lane: Lane) -> Option<Job<T>> {
    let mut lanes = lock(lanes);
    let job = lanes.get_mut(&lane)?.pop_front();
    if job.is_none() {
        lanes.remove(&lane);
    }
    job
}

impl<T: Send + 'static> ThreadWorkers<T> {
    /// `bell` rings for each result.
    pub fn new(bell: Arc<Doorbell>) -> Self {
        let (finished, results) = mpsc::channel();
        Self { lanes: Arc::default(), unstarted: Vec::new(), finished, results, bell }
    }

    fn start_threads(&mut self) {
        self.unstarted.retain(|&lane| {
            let (lanes, finished, bell) = (self.lanes.clone(), self.finished.clone(), self.bell.clone());
            let work = move || {
                while let Some(job) = next_job(&lanes, lane) {
                    // A result that nobody is left to read is dropped here, where blocking does no harm.
                    let _ = finished.send(job());
                    bell.ring();
                }
            };
            std::thread::Builder::new().name(lane.0.into()).spawn(work).is_err()
        });
    }
}

impl<T: Send + 'static> Workers<T> for ThreadWorkers<T> {
    fn run(&mut self, lane: Lane, job: impl FnOnce() -> T + Send + 'static) {
        let new_lane = || {
            self.unstarted.push(lane);
            VecDeque::new()
        };
        lock(&self.lanes).entry(lane).or_insert_with(new_lane).push_back(Box::new(job));
        self.start_threads();
    }

    fn next_result(&mut self) -> Option<T> {
        self.start_threads();
        self.results.try_recv().ok()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_hung_job_holds_up_only_its_own_lane() {
        let mut workers = ThreadWorkers::new(Doorbell::new().unwrap());
        let (release, hang) = mpsc::channel();
        workers.run(Lane("a", 0), move || hang.recv().unwrap());
        workers.run(Lane("a", 0), || "behind the hung job");
        workers.run(Lane("a", 1), || "beside it");
        let next = || workers.results.recv_timeout(Duration::from_secs(30)).unwrap();
        assert_eq!(next(), "beside it");
        release.send("hung").unwrap();
        assert_eq!([next(), next()], ["hung", "behind the hung job"]);
    }
}
