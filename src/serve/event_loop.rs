//! Runs the control core: sleeps until it has something to do, and feeds it signals and RPC calls.

use std::io::Read;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

use serde_json::Value;
use signal_hook::consts::{SIGINT, SIGTERM};
use tiderace_reactor::{Clock, Doorbell, MonotonicClock, Time, wait_until_readable};

use super::Error;
use crate::control::{Control, Platform};
use crate::rpc::{RpcError, Server};
use crate::status::Status;

/// An RDMA driver that takes longer leaves its listener waiting, and does not hold up the others.
const START_WITHIN: Duration = Duration::from_secs(5);
const ANSWER_WITHIN: Duration = Duration::from_secs(5);
const WAITING_CALLS: usize = 64;

type Caller = SyncSender<Arc<Status>>;

pub struct EventLoop {
    clock: MonotonicClock,
    bell: Arc<Doorbell>,
    /// Readable once a signal to stop has come. Until then such a signal just ends the process.
    signals: Option<UnixStream>,
    calls: Receiver<Caller>,
    /// Those for whom the cores have been asked.
    callers: Vec<Caller>,
    _server: Server,
}

fn status(calls: &SyncSender<Caller>, bell: &Doorbell) -> Result<Value, RpcError> {
    let (caller, answer) = mpsc::sync_channel(1);
    calls.try_send(caller).map_err(|_| RpcError::internal("too many calls are waiting; try again"))?;
    bell.ring();
    let status = answer
        .recv_timeout(ANSWER_WITHIN)
        .map_err(|_| RpcError::internal("the target is starting or stopping; try again"))?;
    serde_json::to_value(&*status).map_err(|error| RpcError::internal(&error.to_string()))
}

impl EventLoop {
    pub fn new(socket: &Path, clock: MonotonicClock, bell: Arc<Doorbell>) -> Result<Self, Error> {
        let ((call, calls), ringer) = (mpsc::sync_channel(WAITING_CALLS), bell.clone());
        let server = Server::start(socket, move |method, _| match method {
            "status" => status(&call, &ringer),
            _ => Err(RpcError::method_not_found(method)),
        })?;
        Ok(Self { clock, bell, signals: None, calls, callers: Vec::new(), _server: server })
    }

    pub fn run_until_started<P: Platform>(&mut self, control: &mut Control<P>) -> Result<(), Error> {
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

    pub fn run_until_stopped<P: Platform>(&mut self, control: &mut Control<P>) -> Result<(), Error> {
        Ok(self.run(control, Time::NEVER, Control::stopped).unwrap_or(Ok(()))?)
    }

    fn run<P: Platform, T>(
        &mut self,
        control: &mut Control<P>,
        deadline: Time,
        outcome: impl Fn(&Control<P>) -> Option<T>,
    ) -> Option<T> {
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

    fn turn<P: Platform>(&mut self, control: &mut Control<P>, now: Time) -> Time {
        if self.signals.as_mut().is_some_and(|signals| signals.read(&mut [0; 64]).is_ok()) {
            tracing::info!("stopping");
            control.stop(now);
        }
        // A call that comes while the cores are being asked waits for the next round, so that its figures are fresh.
        if self.callers.is_empty() {
            self.callers.extend(self.calls.try_iter().take(WAITING_CALLS));
            if !self.callers.is_empty() {
                control.ask_for_status(now);
            }
        }
        let next = control.turn(now);
        let Some(status) = control.take_status().map(Arc::new) else { return next };
        self.callers.drain(..).for_each(|caller| drop(caller.try_send(status.clone())));
        now
    }
}
