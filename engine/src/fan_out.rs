//! Runs many calls that may each hang, on as few threads as keep them moving.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use crate::room;

/// A step in which fewer calls end than it adds threads is followed by another.
const STEP: Duration = Duration::from_millis(10);
const THREADS_PER_STEP: usize = 16;
/// Thousands of disks may hang at once, and stacks count against `ulimit -d`.
const STACK_BYTES: usize = 256 << 10;

/// Gives the result for each item, or `None` if that has not come in time. No call begins after that.
pub fn fan_out<I: Send + 'static, T: Send + 'static>(
    name: &str,
    items: Vec<I>,
    within: Duration,
    call: impl Fn(I) -> T + Send + Sync + 'static,
) -> Vec<Option<T>> {
    let deadline = Instant::now() + within;
    let mut results = Vec::from_iter(items.iter().map(|_| None));
    let shared = Arc::new((Mutex::new(VecDeque::from_iter(items.into_iter().enumerate())), call));
    let waiting = || shared.0.lock().unwrap_or_else(PoisonError::into_inner);
    let (report, reports) = mpsc::channel();
    let start_thread = || {
        let shared = shared.clone();
        let report = report.clone();
        let work = move || {
            let next = || shared.0.lock().unwrap_or_else(PoisonError::into_inner).pop_front();
            while let Some((index, item)) = next() {
                _ = report.send((index, shared.1(item)));
            }
        };
        // If there is no thread to be had, the next step tries again.
        _ = thread::Builder::new().name(name.into()).stack_size(STACK_BYTES).spawn(work);
    };

    let mut missing = results.len();
    let mut ended_in_step = 0;
    while missing > 0 && Instant::now() < deadline {
        let mut wanted = if ended_in_step < THREADS_PER_STEP { waiting().len().min(THREADS_PER_STEP) } else { 0 };
        if room::check("threads", (wanted * STACK_BYTES) as u64).is_err() {
            let has_none = Arc::strong_count(&shared) == 1;
            wanted = if has_none { 1 } else { 0 };
        }
        for _ in 0..wanted {
            start_thread();
        }
        ended_in_step = 0;
        let step_ends = Instant::now() + STEP;
        while missing > 0
            && let Ok((index, result)) = reports.recv_timeout(step_ends.saturating_duration_since(Instant::now()))
        {
            results[index] = Some(result);
            missing -= 1;
            ended_in_step += 1;
        }
    }
    waiting().clear();
    results
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn calls_that_hang_hold_up_none_behind_them() {
        const HUNG: usize = 3 * THREADS_PER_STEP;
        // Only the last call lets the others go.
        let all_there = Barrier::new(HUNG + 1);
        let call = move |item| {
            all_there.wait();
            item
        };
        let results = fan_out("test", (0..=HUNG).collect(), Duration::from_secs(60), call);
        assert!(results.into_iter().eq((0..=HUNG).map(Some)));
    }

    #[test]
    fn a_call_that_never_ends_has_no_result() {
        let hang = |()| loop {
            thread::park();
        };
        assert_eq!(fan_out::<(), ()>("test", vec![()], STEP, hang), [None]);
    }
}
