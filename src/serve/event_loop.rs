//! Runs the control core: sleeps until it has something to do, and feeds it signals and other threads' calls.

use std::io::Read;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};
use tiderace_engine::room;
use tiderace_engine::status::{AtMost, Status};
use tiderace_reactor::{Clock, Doorbell, MonotonicClock, Time, wait_until_readable};

use super::{Error, Linux, systemd};
use crate::rpc::RpcError;

/// An RDMA driver that takes longer leaves its listener waiting, and does not hold up the others.
const START_WITHIN: Duration = Duration::from_secs(5);
const ANSWER_WITHIN: Duration = Duration::from_secs(5);
const WAITING_CALLS: usize = 64;

type Control = tiderace_engine::control::Control<Linux>;
type Caller = (AtMost, SyncSender<Result<Arc<Status>, RpcError>>);
type Visit = Box<dyn FnOnce(&mut Control, Time) + Send>;

/// How other threads reach the control core.
#[derive(Clone)]
pub(crate) struct Remote {
    callers: SyncSender<Caller>,
    visits: SyncSender<Visit>,
    bell: Arc<Doorbell>,
}

impl Remote {
    fn exchange<M, T>(&self, queue: &SyncSender<M>, message: impl FnOnce(SyncSender<T>) -> M) -> Result<T, RpcError> {
        let (reply, answer) = mpsc::sync_channel(1);
        queue.try_send(message(reply)).map_err(|_| RpcError::internal("too many calls are waiting; try again"))?;
        self.bell.ring();
        answer
            .recv_timeout(ANSWER_WITHIN)
            .map_err(|_| RpcError::internal("the target is starting or stopping; try again"))
    }

    pub fn status(&self, at_most: AtMost) -> Result<Arc<Status>, RpcError> {
        self.exchange(&self.callers, |reply| (at_most, reply))?
    }

    /// For what must not be lost. The queue is full only while the control core is stalled, which the watchdog ends.
    pub fn hand_over(&self, visit: impl FnOnce(&mut Control, Time) + Send + 'static) {
        _ = self.visits.send(Box::new(visit));
        self.bell.ring();
    }

    /// Visits run in order. One that has timed out may still run.
    pub fn visit<T: Send + 'static>(
        &self,
        visit: impl FnOnce(&mut Control, Time) -> T + Send + 'static,
    ) -> Result<T, RpcError> {
        self.exchange(&self.visits, |reply| {
            Box::new(move |control: &mut Control, now| drop(reply.try_send(visit(control, now)))) as Visit
        })
    }
}

pub struct EventLoop {
    clock: MonotonicClock,
    bell: Arc<Doorbell>,
    /// Readable once a signal to stop has come. Until then such a signal just ends the process.
    signals: Option<UnixStream>,
    calls: Receiver<Caller>,
    visits: Receiver<Visit>,
    /// Those for whom the cores have been asked.
    callers: Vec<Caller>,
}

impl EventLoop {
    pub fn new(clock: MonotonicClock, bell: Arc<Doorbell>) -> (Self, Remote) {
        let ((callers, calls), (visitors, visits)) =
            (mpsc::sync_channel(WAITING_CALLS), mpsc::sync_channel(WAITING_CALLS));
        let remote = Remote { callers, visits: visitors, bell: bell.clone() };
        (Self { clock, bell, signals: None, calls, visits, callers: Vec::new() }, remote)
    }

    pub fn run_until_started(&mut self, control: &mut Control) -> Result<(), Error> {
        let (signals, handler) = UnixStream::pair()?;
        signals.set_nonblocking(true)?;
        for signal in [SIGTERM, SIGINT] {
            signal_hook::low_level::pipe::register(signal, handler.try_clone()?)?;
        }
        self.signals = Some(signals);
        let deadline = self.clock.now() + START_WITHIN;
        self.run(control, deadline, |control| (control.has_started() || control.stopped().is_some()).then_some(()));
        Ok(())
    }

    pub fn run_until_stopped(&mut self, control: &mut Control) -> Result<(), Error> {
        Ok(self.run(control, Time::NEVER, Control::stopped).unwrap_or(Ok(()))?)
    }

    fn run<T>(&mut self, control: &mut Control, deadline: Time, outcome: impl Fn(&Control) -> Option<T>) -> Option<T> {
        loop {
            // Whatever is sent from here on rings the bell, so the turn cannot miss it.
            self.bell.set_asleep(true);
            let now = self.clock.now();
            let next = self.turn(control, now).min(deadline);
            if let done @ Some(_) = outcome(control) {
                return done;
            }
            if now >= deadline {
                return None;
            }
            let ours = self.signals.iter().map(AsRawFd::as_raw_fd).chain([self.bell.as_fd().as_raw_fd()]);
            wait_until_readable(control.descriptors().chain(ours), next.since(self.clock.now()));
            self.bell.silence();
        }
    }

    fn turn(&mut self, control: &mut Control, now: Time) -> Time {
        if self.signals.as_mut().is_some_and(|signals| signals.read(&mut [0; 64]).is_ok()) {
            tracing::info!("stopping");
            systemd::stopping();
            control.stop(now);
        }
        self.visits.try_iter().take(WAITING_CALLS).for_each(|visit| visit(control, now));
        // A call that comes while the cores are being asked waits for the next round, so that its figures are fresh.
        if self.callers.is_empty() {
            self.callers.extend(self.calls.try_iter().take(WAITING_CALLS));
            if !self.callers.is_empty() {
                control.ask_for_status(now);
            }
        }
        let next = control.turn(now);
        if !control.take_figures() {
            return next;
        }
        while let Some(&(at_most, _)) = self.callers.first() {
            // Callers that ask the same share one answer.
            let has_room = room::check("this status", control.status_bytes(at_most)).map_err(RpcError::refused);
            let status = has_room.map(|()| Arc::new(control.status(at_most)));
            for (_, caller) in self.callers.extract_if(.., |(asked, _)| *asked == at_most) {
                _ = caller.try_send(status.clone());
            }
        }
        now
    }
}
