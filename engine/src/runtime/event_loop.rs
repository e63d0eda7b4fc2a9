//! Runs the control core: sleeps until it has something to do, and feeds it other threads' calls.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tiderace_reactor::{Clock, MonotonicClock, Time, wait_until_readable};

use super::error::CallError;
use super::handle::{Calls, StatusCall, WAITING_CALLS};
use super::platform::Control;
use crate::room;

/// An RDMA driver that takes longer leaves its listener waiting, and does not hold up the others.
const START_WITHIN: Duration = Duration::from_secs(5);

pub(super) struct EventLoop {
    clock: MonotonicClock,
    calls: Calls,
    /// Those for which the data cores have been asked.
    waiting: Vec<StatusCall>,
}

impl EventLoop {
    pub fn new(clock: MonotonicClock, calls: Calls) -> Self {
        Self { clock, calls, waiting: Vec::new() }
    }

    pub fn run_until_started(&mut self, control: &mut Control) {
        let deadline = self.clock.now() + START_WITHIN;
        self.run(control, deadline, |control| control.has_started() || control.stopped().is_some());
    }

    /// Without a line in the log, so that the error of a start stands alone.
    pub fn stop_quietly(&mut self, control: &mut Control) {
        control.stop(self.clock.now());
    }

    pub fn run_until_stopped(&mut self, control: &mut Control) -> Result<(), String> {
        self.run(control, Time::NEVER, |control| control.stopped().is_some());
        control.stopped().unwrap_or(Ok(()))
    }

    fn run(&mut self, control: &mut Control, deadline: Time, is_done: impl Fn(&Control) -> bool) {
        loop {
            // Whatever is sent from here on rings the bell, so the turn cannot miss it.
            self.calls.bell.set_asleep(true);
            let now = self.clock.now();
            let next = self.turn(control, now).min(deadline);
            if is_done(control) || now >= deadline {
                return;
            }
            let bell = self.calls.bell.as_fd().as_raw_fd();
            wait_until_readable(control.descriptors().chain([bell]), next.since(self.clock.now()));
            self.calls.bell.silence();
        }
    }

    fn turn(&mut self, control: &mut Control, now: Time) -> Time {
        let must_stop = self.calls.must_stop.swap(false, Ordering::SeqCst);
        if must_stop {
            tracing::info!("stopping");
            control.stop(now);
        }
        for visit in self.calls.visits.try_iter().take(WAITING_CALLS) {
            visit(control, now);
        }
        // A call that comes while the cores are being asked waits for the next round, so that its figures are fresh.
        if self.waiting.is_empty() {
            self.waiting.extend(self.calls.status_calls.try_iter().take(WAITING_CALLS));
            if !self.waiting.is_empty() {
                control.ask_for_status(now);
            }
        }
        let next = control.turn(now);
        if !control.take_figures() {
            return next;
        }
        self.answer_status_calls(control);
        now
    }

    fn answer_status_calls(&mut self, control: &mut Control) {
        while let Some(StatusCall { at_most, usage, ceph, gateways, .. }) = self.waiting.last() {
            let at_most = *at_most;
            let status = match room::check("this status", control.status_bytes(at_most)) {
                Ok(()) => {
                    let mut status = control.status(at_most);
                    if let Some(usage) = usage {
                        usage.complete(&mut status);
                    }
                    ceph.complete(&mut status);
                    status.gateways.clone_from(gateways);
                    Ok(Arc::new(status))
                }
                Err(why) => Err(CallError::refused(why)),
            };
            // Callers that ask the same share one answer.
            for call in self.waiting.extract_if(.., |call| call.at_most == at_most) {
                _ = call.reply.try_send(status.clone());
            }
        }
    }
}
