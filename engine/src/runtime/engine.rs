//! Starts the cores, runs the control core, and lets go of everything afterwards.

use std::path::Path;
use std::sync::Arc;

use tiderace_bdev::LateWrites;
use tiderace_config::{Config, Listener, files};
use tiderace_rdma::ListenerState;
use tiderace_rdma::kernel::Kernel;
use tiderace_reactor::{Doorbell, MonotonicClock, ThreadWorkers};
use tiderace_tcp::KernelNetwork;

use super::cores::{CoreThreads, SharedByCores};
use super::disks::KernelDisks;
use super::error::Error;
use super::event_loop::EventLoop;
use super::group::{self, GroupMember};
use super::handle::{self, Handle};
use super::jobs::Jobs;
use super::manage::Manager;
use super::platform::Control;
use super::pool_watch::PoolWatch;
use super::setup::Setup;
use super::upgrade::Predecessor;
use super::{limits, volumes};
use crate::control::{self, Listeners, VolumeSetup};
use crate::numbers::{History, HistoryFile};
use crate::state::State;

const HAS_PARTS: &str = "only a drop takes the parts";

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
    /// All that other threads reach it by.
    shared: Predecessor,
    _pool_watch: PoolWatch,
    group: Option<GroupMember>,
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
    pub fn new(mut setup: Setup, state_dir: &Path) -> Result<Self, Error> {
        let bell = Doorbell::new()?;
        let (handle, calls) = handle::connect(bell.clone());
        let open_state = || {
            let state = State::open(state_dir)?;
            handle.pools.ceph.take_seat(state_dir)?;
            Ok::<_, Error>(state)
        };
        let mut warnings = Vec::new();
        // The group's config may have other ports than the file.
        let mut early_state = setup.config.group.is_some().then(open_state).transpose()?;
        if let Some(state) = &mut early_state {
            group::join(&handle.pools.ceph, &mut setup, state, &mut warnings)?;
        }
        let config = &*setup.config;
        warnings.extend_from_slice(&config.warnings);
        if config.holds_secret
            && let Some(file) = &setup.file
        {
            warnings.extend(files::hide_from_all(file));
        }
        limits::check_memory_to_start(config)?;
        let mut listeners = Listeners::bind(KernelNetwork::default(), config)?;
        warnings.append(&mut listeners.warnings);
        let state = early_state.map_or_else(open_state, Ok)?;
        let history_file = HistoryFile::new(state_dir)?;
        let history = history_file.load()?;
        let clock = MonotonicClock::start();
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
        let mut engine =
            Assembly { setup, port_ids, volumes, disks, listeners, clock, bell, event_loop, handle }.start(warnings)?;
        engine.control().keep_history(history, Arc::new(move |history| history_file.save(history)));
        Ok(engine)
    }
}

/// What an engine is made of, whether this process has opened it or another has handed it over.
pub(super) struct Assembly {
    pub setup: Setup,
    pub port_ids: Vec<u16>,
    pub volumes: Vec<VolumeSetup>,
    pub disks: KernelDisks,
    pub listeners: Listeners<KernelNetwork>,
    pub clock: MonotonicClock,
    pub bell: Arc<Doorbell>,
    pub event_loop: EventLoop,
    pub handle: Handle,
}

impl Assembly {
    pub fn start(self, mut warnings: Vec<String>) -> Result<Engine, Error> {
        let Self { setup, port_ids, volumes, disks, listeners, clock, bell, event_loop, handle } = self;
        let config = setup.config.clone();
        let cpus = setup.cpus.clone();
        let late_writes = LateWrites::new(config.runtime.cores.len());
        let all_volumes: Vec<Arc<_>> = volumes.iter().map(|setup| setup.volume.clone()).collect();
        let shared =
            SharedByCores { clock, control_bell: &bell, polled_rings: &disks.polled_rings, late_writes: &late_writes };
        let mut threads = CoreThreads::default();
        let cores = threads.start(&config, &all_volumes, shared, &mut warnings)?;
        drop(all_volumes);
        let manager = Manager::start(setup, handle.clone(), disks.clone())?;
        let jobs = Jobs::new(handle.clone(), manager.clone(), disks.clone());
        let pool_watch = PoolWatch::start(handle.clone(), manager.clone(), disks.clone())?;
        let join = |_| GroupMember::start(handle.clone(), manager.clone(), jobs.clone(), disks.clone());
        let group = config.group.as_ref().map(join).transpose()?;
        let gateway_number = handle.pools.ceph.gateway_number(&config);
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
        if let Some(number) = gateway_number {
            control.set_gateway_number(number);
        }
        let shared =
            Predecessor { handle, manager, jobs, disks, late_writes, cores: threads.stopper.clone(), clock, cpus };
        let parts = Some(Parts { _cores: threads, control });
        Ok(Engine { parts, event_loop, shared, _pool_watch: pool_watch, group, warnings, may_be_in_use: false })
    }
}

impl Engine {
    /// [`Reserved::new`] and [`Reserved::start`] in one.
    pub fn start(setup: Setup, state_dir: &Path) -> Result<Self, Error> {
        Reserved::new(setup, state_dir)?.start()
    }

    pub fn handle(&self) -> Handle {
        self.shared.handle.clone()
    }

    pub fn manager(&self) -> Manager {
        self.shared.manager.clone()
    }

    pub fn jobs(&self) -> Jobs {
        self.shared.jobs.clone()
    }

    /// For handing it to another process.
    pub fn predecessor(&self) -> Predecessor {
        self.shared.clone()
    }

    pub(super) fn control(&mut self) -> &mut Control {
        &mut self.parts.as_mut().expect(HAS_PARTS).control
    }

    pub(super) fn take_warnings(&mut self) -> Vec<String> {
        std::mem::take(&mut self.warnings)
    }

    /// Makes this thread the control core, until [`Handle::stop`] and the shutdown that follows.
    ///
    /// `on_ready` is called once every listener has been tried. No host can log in while it runs. An error of the
    /// shutdown says which disks may not hold all that was written.
    pub fn run(&mut self, on_ready: impl FnOnce(Ready) -> Result<(), Error>) -> Result<(), Error> {
        let control = &mut self.parts.as_mut().expect(HAS_PARTS).control;
        self.may_be_in_use = true;
        self.event_loop.run_until_started(control);
        let started = ready(control, std::mem::take(&mut self.warnings)).and_then(on_ready);
        if started.is_err() {
            self.event_loop.stop_quietly(control);
        }
        let stopped = self.serve();
        started.and(stopped)
    }

    /// The same for an engine that has taken over from another, and so is serving already.
    pub fn serve(&mut self) -> Result<(), Error> {
        self.may_be_in_use = true;
        let stopped = self.event_loop.run_until_stopped(&mut self.parts.as_mut().expect(HAS_PARTS).control);
        self.shared.jobs.cancel_all();
        if let Some(group) = &self.group {
            group.leave();
        }
        self.shared.disks.give_up_state();
        self.may_be_in_use = stopped.is_err();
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
            self.shared.disks.give_up_state();
            self.shared.disks.close_backends();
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
