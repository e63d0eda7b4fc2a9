//! Threads for the calls that can take seconds, or for ever.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Duration;

use crate::Doorbell;

/// Jobs of one lane run in order. Lanes do not wait for each other, so a hung call holds up only its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Lane(pub &'static str, pub u64);

/// Runs jobs that each give a `T`. Callers bound how many they have outstanding.
pub trait Workers<T> {
    fn run(&mut self, lane: Lane, job: impl FnOnce() -> T + Send + 'static);
    fn next_result(&mut self) -> Option<T>;
}

/// A change may close thousands of disks at once. Lanes of one kind get more threads than this only if all are held up.
const THREADS_OF_A_KIND: usize = 32;
/// When no job of a kind has ended for this long, it gets that many threads again.
const HELD_UP_AFTER: Duration = Duration::from_millis(10);
/// Stacks count against `ulimit -d`, used or not.
const STACK_BYTES: usize = 512 << 10;

type Job<T> = Box<dyn FnOnce() -> T + Send>;

/// The threads of the lanes that have one name.
#[derive(Default)]
struct Kind {
    /// Lanes that have work and no thread.
    waiting: VecDeque<Lane>,
    threads: usize,
    ended_jobs: u64,
    /// A thread watches that the waiting lanes get their turn.
    is_watched: bool,
}

struct Lanes<T> {
    /// A lane is present exactly while it has a thread, or waits for one.
    jobs: HashMap<Lane, VecDeque<Job<T>>>,
    kinds: HashMap<&'static str, Kind>,
}

impl<T> Lanes<T> {
    fn kind(&mut self, name: &'static str) -> &mut Kind {
        self.kinds.entry(name).or_default()
    }

    /// Sends a lane that has more jobs to the back of those that wait for a thread, and gives the first of them.
    fn next_in_turn(&mut self, lane: Lane) -> Lane {
        if self.jobs.get(&lane).is_none_or(VecDeque::is_empty) {
            return lane;
        }
        let waiting = &mut self.kind(lane.0).waiting;
        waiting.push_back(lane);
        waiting.pop_front().unwrap_or(lane)
    }

    /// For the thread of `lane`, which moves on to a waiting lane when its own is empty. After `None` it must end.
    fn next_job(&mut self, lane: &mut Lane) -> Option<Job<T>> {
        loop {
            if let Some(job) = self.jobs.get_mut(lane).and_then(VecDeque::pop_front) {
                return Some(job);
            }
            self.jobs.remove(lane);
            let kind = self.kind(lane.0);
            let Some(next) = kind.waiting.pop_front() else {
                kind.threads -= 1;
                return None;
            };
            *lane = next;
        }
    }
}

struct Shared<T> {
    lanes: Mutex<Lanes<T>>,
    finished: mpsc::Sender<T>,
    bell: Arc<Doorbell>,
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> bool {
    std::thread::Builder::new().name(name.into()).stack_size(STACK_BYTES).spawn(work).is_ok()
}

impl<T: Send + 'static> Shared<T> {
    fn lock(&self) -> MutexGuard<'_, Lanes<T>> {
        self.lanes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn work(&self, mut lane: Lane) {
        loop {
            let Some(job) = self.lock().next_job(&mut lane) else { return };
            // A result that nobody is left to read is dropped here, where blocking does no harm.
            let _ = self.finished.send(job());
            self.bell.ring();
            let mut lanes = self.lock();
            lanes.kind(lane.0).ended_jobs += 1;
            lane = lanes.next_in_turn(lane);
        }
    }

    /// Gives threads to the waiting lanes of a kind, until it has `most` or none can be had.
    fn start_threads(self: &Arc<Self>, name: &'static str, most: usize) {
        loop {
            let mut lanes = self.lock();
            let kind = lanes.kind(name);
            if kind.threads >= most {
                return;
            }
            let Some(lane) = kind.waiting.pop_front() else { return };
            kind.threads += 1;
            drop(lanes);
            let shared = self.clone();
            if !spawn(name, move || shared.work(lane)) {
                let mut lanes = self.lock();
                lanes.kind(name).threads -= 1;
                lanes.kind(name).waiting.push_front(lane);
                return;
            }
        }
    }

    fn watch(self: &Arc<Self>, name: &'static str) {
        loop {
            let ended_before = self.lock().kind(name).ended_jobs;
            std::thread::sleep(HELD_UP_AFTER);
            let mut lanes = self.lock();
            let kind = lanes.kind(name);
            if kind.waiting.is_empty() {
                kind.is_watched = false;
                return;
            }
            let most =
                if kind.ended_jobs == ended_before { kind.threads + THREADS_OF_A_KIND } else { THREADS_OF_A_KIND };
            drop(lanes);
            self.start_threads(name, most);
        }
    }

    /// Says whether every waiting lane of a kind has a thread now, or a watcher that will give it one.
    fn attend(self: &Arc<Self>, name: &'static str) -> bool {
        self.start_threads(name, THREADS_OF_A_KIND);
        let mut lanes = self.lock();
        let kind = lanes.kind(name);
        if kind.waiting.is_empty() || kind.is_watched {
            return true;
        }
        kind.is_watched = true;
        drop(lanes);
        let shared = self.clone();
        let has_started = spawn("lane-watch", move || shared.watch(name));
        if !has_started {
            self.lock().kind(name).is_watched = false;
        }
        has_started
    }
}

/// Runs lanes on threads, which inherit the CPUs of the thread that calls them.
pub struct ThreadWorkers<T> {
    shared: Arc<Shared<T>>,
    /// Kinds for which no thread could be had yet.
    unattended: Vec<&'static str>,
    results: mpsc::Receiver<T>,
}

impl<T: Send + 'static> ThreadWorkers<T> {
    /// `bell` rings for each result.
    pub fn new(bell: Arc<Doorbell>) -> Self {
        let (finished, results) = mpsc::channel();
        let lanes = Mutex::new(Lanes { jobs: HashMap::new(), kinds: HashMap::new() });
        Self { shared: Arc::new(Shared { lanes, finished, bell }), unattended: Vec::new(), results }
    }

    fn attend(&mut self) {
        self.unattended.retain(|&name| !self.shared.attend(name));
    }
}

impl<T: Send + 'static> Workers<T> for ThreadWorkers<T> {
    fn run(&mut self, lane: Lane, job: impl FnOnce() -> T + Send + 'static) {
        let mut lanes = self.shared.lock();
        if !lanes.jobs.contains_key(&lane) {
            lanes.kind(lane.0).waiting.push_back(lane);
        }
        lanes.jobs.entry(lane).or_default().push_back(Box::new(job));
        drop(lanes);
        if !self.unattended.contains(&lane.0) {
            self.unattended.push(lane.0);
        }
        self.attend();
    }

    fn next_result(&mut self) -> Option<T> {
        self.attend();
        self.results.try_recv().ok()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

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

    #[test]
    fn more_hung_lanes_than_threads_hold_up_no_further_one() {
        const LANES: usize = 3 * THREADS_OF_A_KIND;
        let mut workers = ThreadWorkers::new(Doorbell::new().unwrap());
        let all_there = Arc::new(Barrier::new(LANES));
        for number in 0..LANES {
            let all_there = all_there.clone();
            workers.run(Lane("a", number as u64), move || all_there.wait().is_leader());
        }
        let results = (0..LANES).map(|_| workers.results.recv_timeout(Duration::from_secs(30)).unwrap());
        assert_eq!(results.filter(|&is_leader| is_leader).count(), 1);
    }

    #[test]
    fn busy_lanes_take_turns_with_those_that_have_no_thread() {
        let mut lanes = Lanes::<()> { jobs: HashMap::new(), kinds: HashMap::new() };
        let [first, second, third] = [0, 1, 2].map(|number| Lane("kind", number));
        for lane in [first, second, third] {
            lanes.jobs.insert(lane, (0..2).map(|_| Box::new(|| ()) as Job<()>).collect());
        }
        lanes.kind("kind").waiting.extend([second, third]);
        let mut lane = first;
        let mut order = Vec::new();
        while order.len() < 6 && lanes.next_job(&mut lane).is_some() {
            order.push(lane);
            lane = lanes.next_in_turn(lane);
        }
        assert_eq!(order, [first, second, third, first, second, third]);
    }
}
