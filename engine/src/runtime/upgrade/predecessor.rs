//! The side of an upgrade that has everything, and keeps it unless the new process says that it serves.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tiderace_bdev::{LateWrites, Volume};

use tiderace_handover::{
    self as handover, Answer, ConfigInForce, Daemon, Enclosed, FORMAT, Farewell, Link, LinkError, Offer,
};
use tiderace_reactor::MonotonicClock;

use crate::control::{AT_REST_WITHIN, HandoverRoom, ListenerSettings};
use crate::jobs::Jobs;
use crate::manage::Manager;
use crate::runtime::cores::CoreStopper;
use crate::runtime::disks::KernelDisks;
use crate::runtime::platform::Control;
use crate::status::AtMost;
use crate::{CallError, Handle, room};

/// For changes, and for jobs that are beginning or ending.
const CHANGES_END_WITHIN: Duration = Duration::from_secs(10);
/// For volumes that are being opened or closed.
const SETTLED_WITHIN: Duration = Duration::from_secs(3);
/// The new process says each second that it is at work.
const SILENT_AT_MOST: Duration = Duration::from_secs(5);
/// Its data cores get two minutes to start.
const PREPARED_WITHIN: Duration = Duration::from_secs(150);
/// Hosts are paused meanwhile.
const SERVING_WITHIN: Duration = Duration::from_secs(2);
/// For each step of closing RDMA listeners and connections. The end of the process does what is left.
const RDMA_STEP_WITHIN: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(1);

/// The engine serves on.
#[derive(Debug)]
pub enum UpgradeError {
    /// By this process. With the cause and the fix.
    Refused(String),
    RefusedBySuccessor(String),
    /// With what the new process was to do.
    Lost(&'static str, LinkError),
}

impl From<String> for UpgradeError {
    fn from(why: String) -> Self {
        Self::Refused(why)
    }
}

impl From<CallError> for UpgradeError {
    fn from(error: CallError) -> Self {
        Self::Refused(error.message)
    }
}

/// The new process serves.
pub struct HandedOver {
    /// A line for each thing that the operator should know.
    pub notes: Vec<String>,
    pub pause: Duration,
    pub tcp_connections: usize,
    pub rdma_connections: usize,
}

/// Hands an engine over, from any thread. One upgrade may run at a time.
#[derive(Clone)]
pub struct Predecessor {
    pub(in crate::runtime) handle: Handle,
    pub(in crate::runtime) manager: Manager,
    pub(in crate::runtime) jobs: Jobs,
    pub(in crate::runtime) disks: KernelDisks,
    pub(in crate::runtime) late_writes: Arc<LateWrites>,
    pub(in crate::runtime) cores: CoreStopper,
    pub(in crate::runtime) clock: MonotonicClock,
    /// Those that the first process was allowed.
    pub(in crate::runtime) cpus: Vec<usize>,
}

fn unexpected(step: &'static str) -> UpgradeError {
    UpgradeError::Lost(step, LinkError::Malformed("it is out of turn".into()))
}

/// Gives up listening, and then finds out what the new process had said by then.
fn last_words(link: &Link) -> Option<Answer> {
    link.stop_receiving();
    let answers = std::iter::from_fn(|| link.receive(Instant::now()).ok());
    answers.map(|(answer, _)| answer).find(|answer| !matches!(answer, Answer::Working))
}

fn explain(link: &Link, step: &'static str, error: LinkError) -> UpgradeError {
    match last_words(link) {
        Some(Answer::Refused { reason }) => UpgradeError::RefusedBySuccessor(reason),
        _ => UpgradeError::Lost(step, error),
    }
}

impl Predecessor {
    /// `link` leads to a program that reads our format. `enclosed` has the descriptors of `daemon`.
    ///
    /// After an error, end that program, since it holds our sockets and locks. After success call [`Self::release`], and
    /// end this process without dropping or stopping the engine.
    pub fn hand_over(&self, link: &Arc<Link>, daemon: Daemon, enclosed: Enclosed) -> Result<HandedOver, UpgradeError> {
        let moratorium = &self.handle.moratorium;
        if !moratorium.begin(CHANGES_END_WITHIN) {
            let what = self.jobs.unsteady().unwrap_or_else(|| "a change of the config, or a look at a pool,".into());
            return Err(format!("{what} has not ended in time; see `tiderace status`, and try again").into());
        }
        let outcome = self
            .offer(link, daemon, enclosed)
            .and_then(|()| self.await_preparation(link))
            .and_then(|notes| self.pause_and_pass_on(link, notes));
        if outcome.is_ok() {
            self.handle.tell(|control, _| control.leave());
            moratorium.make_final();
            self.jobs.end_waits();
        } else {
            link.stop_receiving();
            self.handle.tell(|control, now| control.resume(now));
            self.jobs.release_copies();
            moratorium.end();
        }
        outcome
    }

    pub fn has_handed_over(&self) -> bool {
        self.handle.moratorium.is_final()
    }

    /// Has the new process listen on the RDMA ports, and then sends their hosts there. Says whether it is still there.
    pub fn release(&self, link: &Link) -> bool {
        self.await_control(|control| control.has_released_rdma_ports());
        let deadline = Instant::now() + RDMA_STEP_WITHIN;
        let answer = link.send(&Farewell::Released, deadline).and_then(|()| link.receive::<Answer>(deadline));
        // Whatever has become of it, these hosts are better off trying.
        self.handle.tell(|control, _| control.close_rdma_connections());
        !matches!(answer, Err(LinkError::Closed))
    }

    /// Follows [`Self::release`], and leaves the data CPUs to the new process.
    pub fn finish(&self) {
        self.await_control(|control| control.has_closed_rdma());
        self.cores.stop();
    }

    fn await_control(&self, is_done: fn(&Control) -> bool) {
        let deadline = Instant::now() + RDMA_STEP_WITHIN;
        while self.handle.visit(move |control, _| is_done(control)) == Ok(false) && Instant::now() < deadline {
            std::thread::sleep(POLL);
        }
    }

    fn settled_volumes(&self) -> Result<Vec<Arc<Volume>>, UpgradeError> {
        let deadline = Instant::now() + SETTLED_WITHIN;
        loop {
            // For the cores to say which disks are stuck.
            self.handle.status(AtMost::NONE)?;
            match self.handle.visit(|control, _| control.offer_volumes())? {
                Err(_) if Instant::now() < deadline => std::thread::sleep(10 * POLL),
                outcome => return Ok(outcome?),
            }
        }
    }

    fn listeners(&self) -> Result<(Vec<(ListenerSettings, OwnedFd)>, usize), UpgradeError> {
        let (listeners, connections) = self.handle.visit(|control, _| {
            let listeners = control
                .tcp_listeners()
                .map(|(settings, socket)| Ok((settings.clone(), socket.as_fd().try_clone_to_owned()?)));
            (listeners.collect::<std::io::Result<_>>(), control.tcp_connections())
        })?;
        Ok((listeners.map_err(|error| format!("cannot pass a listener on: {error}; check ulimit -n"))?, connections))
    }

    fn offer(&self, link: &Link, daemon: Daemon, enclosed: Enclosed) -> Result<(), UpgradeError> {
        let current = self.manager.current();
        let config = &current.config;
        let volumes = self.settled_volumes()?;
        let state_lock = self.disks.offer_state()?;
        let (listeners, connections) = self.listeners()?;
        let pools =
            Vec::from_iter(config.pools.iter().filter_map(|it| Some((&it.name, self.disks.pools.get(&it.dir).ok()?))));
        let mut enclosed = enclosed;
        let mut offered_volumes = Vec::new();
        for ((volume, settings), place) in volumes.iter().zip(&config.volumes).zip(self.disks.places(config)) {
            let name = &settings.name;
            offered_volumes
                .push(volume.offer(name.clone(), place, &mut enclosed).map_err(|why| format!("volume {name}: {why}"))?);
        }
        let offer = Offer {
            format: FORMAT,
            version: env!("CARGO_PKG_VERSION").into(),
            clock_start_ns: self.clock.start_ns(),
            config: ConfigInForce {
                text: current.text.clone(),
                generation: current.generation,
                cpus: self.cpus.clone(),
            },
            state_lock: enclosed.add(state_lock.as_fd()),
            pools: pools.iter().map(|(name, pool)| pool.offer(name, &mut enclosed)).collect(),
            listeners: listeners
                .iter()
                .map(|(it, socket)| handover::Listener {
                    port: it.port_name.clone(),
                    url: it.url.to_string(),
                    only_discovery: it.only_discovery,
                    socket: enclosed.add(socket.as_fd()),
                })
                .collect(),
            volumes: offered_volumes,
            jobs: self.jobs.offer(),
            connections,
            rdma_devices: self.handle.visit(|control, _| control.open_rdma_devices())?,
            daemon,
        };
        let offer = HandoverRoom::new(room::spare_bytes()).admit(offer)?;
        link.send_with(&offer, &enclosed, Instant::now() + SILENT_AT_MOST)
            .map_err(|error| explain(link, "take the volumes", error))
    }

    /// Gives the new process's notes.
    fn await_preparation(&self, link: &Link) -> Result<Vec<String>, UpgradeError> {
        const STEP: &str = "start its cores";
        let deadline = Instant::now() + PREPARED_WITHIN;
        loop {
            match link
                .receive(deadline.min(Instant::now() + SILENT_AT_MOST))
                .map_err(|error| explain(link, STEP, error))?
                .0
            {
                // No disk is opened meanwhile, so hosts would wait in vain for one that has dropped out.
                Answer::Working if Instant::now() < deadline => {
                    self.handle.visit(|control, _| control.check_offer())??
                }
                Answer::Working => return Err(UpgradeError::Lost(STEP, LinkError::TimedOut)),
                Answer::Prepared { notes } => return Ok(notes),
                Answer::Refused { reason } => return Err(UpgradeError::RefusedBySuccessor(reason)),
                Answer::Serving | Answer::Listening => return Err(unexpected(STEP)),
            }
        }
    }

    fn pause_and_pass_on(&self, link: &Arc<Link>, notes: Vec<String>) -> Result<HandedOver, UpgradeError> {
        const STEP: &str = "take the connections";
        self.disks.check_tripwires()?;
        let mut room = HandoverRoom::new(room::spare_bytes());
        let most_unread_bytes = room.most_unread_bytes();
        let began = Instant::now();
        let outcome = self.handle.visit(move |control, now| control.pause_hosts(most_unread_bytes, now))??;
        let at_rest = outcome.recv_timeout(2 * AT_REST_WITHIN);
        at_rest.map_err(|_| "the control core does not answer; see the log".to_owned())??;
        let deadline = Instant::now() + SERVING_WITHIN;
        let copies = self.jobs.hold_copies(deadline - SERVING_WITHIN / 2, &mut room)?;
        let (its_link, late_writes) = (link.clone(), self.late_writes.clone());
        // The control core has nothing else to do now, and the sockets are its own.
        let (sent, tcp_connections, rdma_connections) = self
            .handle
            .visit(move |control, _| {
                let (checkpoint, sockets) = control.checkpoint(&late_writes, copies, &mut room)?;
                let mut enclosed = Enclosed::default();
                for socket in sockets {
                    enclosed.add(socket.as_fd());
                }
                Ok::<_, String>((
                    its_link.send_with(&checkpoint, &enclosed, deadline),
                    checkpoint.connections.len(),
                    checkpoint.rdma_connections,
                ))
            })
            .unwrap_or(Ok((Err(LinkError::TimedOut), 0, 0)))?;
        let answer = match sent {
            Ok(()) => link.receive(deadline).map(|(answer, _)| answer),
            Err(error) => last_words(link).ok_or(error),
        };
        match answer {
            Ok(Answer::Serving) => Ok(HandedOver { notes, pause: began.elapsed(), tcp_connections, rdma_connections }),
            Ok(Answer::Refused { reason }) => Err(UpgradeError::RefusedBySuccessor(reason)),
            Ok(_) => Err(unexpected(STEP)),
            Err(error) => Err(UpgradeError::Lost(STEP, error)),
        }
    }
}
