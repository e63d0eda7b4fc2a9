//! Starts the cores, runs the control core, and lets go of everything afterwards.

use std::path::Path;
use std::sync::Arc;

use tiderace_config::{Config, Listener, files};
use tiderace_rdma::ListenerState;
use tiderace_rdma::kernel::Kernel;
use tiderace_reactor::{Doorbell, MonotonicClock, ThreadWorkers};
use tiderace_tcp::KernelNetwork;

use super::cores::CoreThreads;
use super::disks::KernelDisks;
use super::error::Error;
use super::event_loop::EventLoop;
use super::handle::{self, Handle};
use super::jobs::Jobs;
use super::manage::Manager;
use super::platform::Control;
use super::pool_watch::PoolWatch;
use super::setup::Setup;
use super::{limits, volumes};
use crate::control::{self, Listeners};
use crate::numbers::{History, HistoryFile};
use crate::state::State;

/// An engine that has its TCP ports and its state folder, and has touched no volume yet.
///
/// A program can take what else it needs at this point, so that a start which fails for that has made no file.
pub struct Reserved {
    setup: Setup,
    listeners: Listeners<KernelNetwork>,
    state: State,
    history_file: HistoryFile,
    history: History,
    clock: MonotonicClock,
    bell: Arc<Doorbell>,
    event_loop: EventLoop,
    handle: Handle,
    warnings: Vec<String>,
}

/// What an engine has to say once it serves.
pub struct Ready<'a> {
    pub config: &'a Config,
    pub listeners: Vec<BoundListener>,
    /// A line for each thing that an operator should know.
    pub warnings: Vec<String>,
}

pub struct BoundListener {
    /// With the port number that it was given, if the config left that open.
    pub listener: Listener,
    /// An index into the config's ports.
    pub port: usize,
    /// For its RDMA device or address to appear.
    pub is_waiting: bool,
}

/// A storage target, with its volumes open and its data cores running. It serves hosts while [`Self::run`] runs.
///
/// Dropping it ends its threads and frees its memory, which may wait for an RDMA driver. After a shutdown that has
/// failed, all of that stays until the process ends, since a disk or card may still use it.
pub struct Engine {
    /// `None` once it has been let go of.
    parts: Option<Parts>,
    event_loop: EventLoop,
    handle: Handle,
    manager: Manager,
    jobs: Jobs,
    _pool_watch: PoolWatch,
    disks: KernelDisks,
    warnings: Vec<String>,
    /// It has served, and has not had a shutdown that succeeded.
    may_be_in_use: bool,
}

/// The threads end first, so that the control core has the last reference to all that takes long to close.
struct Parts {
    _cores: CoreThreads,
    control: Control,
}

impl Reserved {
    /// `state_dir` keeps the disks' identities and reservations. One engine has it at a time.
    pub fn new(setup: Setup, state_dir: &Path) -> Result<Self, Error> {
        let config = &*setup.config;
        let mut warnings = config.warnings.clone();
        if config.holds_secret
            && let Some(file) = &setup.file
        {
            warnings.extend(files::hide_from_all(file));
        }
        limits::check_memory_to_start(config)?;
        let mut listeners = Listeners::bind(KernelNetwork, config)?;
        warnings.append(&mut listeners.warnings);
        let state = State::open(state_dir)?;
        let history_file = HistoryFile::new(state_dir)?;
        let history = history_file.load()?;
        let clock = MonotonicClock::start();
        let bell = Doorbell::new()?;
        let (handle, calls) = handle::connect(bell.clone());
        let event_loop = EventLoop::new(clock, calls);
        Ok(Self { setup, listeners, state, history_file, history, clock, bell, event_loop, handle, warnings })
    }

    /// Its calls are answered once the engine runs.
    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    /// Opens the volumes and starts the data cores.
    pub fn start(self) -> Result<Engine, Error> {
        let Self { setup, listeners, mut state, history_file, history, clock, bell, event_loop, handle, mut warnings } =
            self;
        let config = setup.config.clone();
        let port_ids = state.port_ids(&config)?;
        let (volumes, disks) = volumes::open_all(&config, &setup.drivers, state, &handle.pools, &mut warnings)?;
        let shared: Vec<Arc<_>> = volumes.iter().map(|setup| setup.volume.clone()).collect();
        let mut threads = CoreThreads::default();
        let cores = threads.start(&config, &shared, clock, &bell, &disks.polled_rings, &mut warnings)?;
        drop(shared);
        let manager = Manager::start(setup, handle.clone(), disks.clone())?;
        let jobs = Jobs::new(handle.clone(), manager.clone(), disks.clone());
        let pool_watch = PoolWatch::start(handle.clone(), manager.clone(), disks.clone())?;
        let mut control = Control::new(control::Setup {
            config,
            port_ids,
            volumes,
            listeners,
            cores,
            verbs: Kernel::with_hotplug(),
            disks: disks.clone(),
            workers: ThreadWorkers::new(bell),
        });
        control.keep_history(history, Arc::new(move |history| history_file.save(history)));
        let parts = Some(Parts { _cores: threads, control });
        Ok(Engine {
            parts,
            event_loop,
            handle,
            manager,
            jobs,
            _pool_watch: pool_watch,
            disks,
            warnings,
            may_be_in_use: false,
        })
    }
}

impl Engine {
    /// [`Reserved::new`] and [`Reserved::start`] in one.
    pub fn start(setup: Setup, state_dir: &Path) -> Result<Self, Error> {
        Reserved::new(setup, state_dir)?.start()
    }

    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    pub fn manager(&self) -> Manager {
        self.manager.clone()
    }

    pub fn jobs(&self) -> Jobs {
        self.jobs.clone()
    }

    /// Makes this thread the control core, until [`Handle::stop`] and the shutdown that follows.
    ///
    /// `on_ready` is called once every listener has been tried. No host can log in while it runs. An error of the
    /// shutdown says which disks may not hold all that was written.
    pub fn run(&mut self, on_ready: impl FnOnce(Ready) -> Result<(), Error>) -> Result<(), Error> {
        let control = &mut self.parts.as_mut().expect("only a drop takes the parts").control;
        self.may_be_in_use = true;
        self.event_loop.run_until_started(control);
        let started = ready(control, std::mem::take(&mut self.warnings)).and_then(on_ready);
        if started.is_err() {
            self.event_loop.stop_quietly(control);
        }
        let stopped = self.event_loop.run_until_stopped(control);
        self.jobs.cancel_all();
        self.disks.give_up_state();
        self.may_be_in_use = stopped.is_err();
        started?;
        Ok(stopped?)
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let parts = self.parts.take();
        if self.may_be_in_use {
            std::mem::forget(parts);
        } else {
            drop(parts);
            self.disks.give_up_state();
            self.disks.close_backends();
        }
    }
}

/// A listener that would wait for ever is an error.
fn ready(control: &Control, mut warnings: Vec<String>) -> Result<Ready<'_>, Error> {
    let mut listeners = Vec::new();
    for (listener, port, state) in control.listeners() {
        listeners.push(BoundListener { listener, port, is_waiting: state != ListenerState::Listening });
        match state {
            ListenerState::Listening => {}
            ListenerState::Waiting(reason) => {
                warnings.push(format!("{listener} is waiting, and starts when it can: {reason}"));
            }
            ListenerState::Blocked(reason) => return Err(format!("cannot listen on {listener}: {reason}").into()),
        }
    }
    Ok(Ready { config: control.config(), listeners, warnings })
}
