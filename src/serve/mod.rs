//! `tiderace serve`: the cores on real threads and the real kernel.

mod announce;
mod cores;
mod disks;
mod event_loop;
mod exporter;
pub mod limits;
pub mod manage;
mod systemd;
mod volumes;

use std::mem::ManuallyDrop;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use tiderace_config::Config;
use tiderace_config::files;
use tiderace_engine::control::{Control, Done, Listeners, Platform, Setup};
use tiderace_engine::numbers::HistoryFile;
use tiderace_engine::state::State;
use tiderace_rdma::kernel::Kernel;
use tiderace_reactor::{Doorbell, MonotonicClock, ThreadWorkers, cpu};
use tiderace_tcp::KernelNetwork;

use self::cores::start_cores;
pub(crate) use self::disks::opening::{Opening, Refusal};
use self::event_loop::EventLoop;
use self::manage::{Manager, Origin};
use crate::logging::Log;
use crate::{paths, rpc};

/// One line, with the cause and the fix.
pub type Error = Box<dyn std::error::Error + Send + Sync>;

/// `None` is the usual place.
pub struct Places {
    pub socket: Option<PathBuf>,
    pub state_dir: Option<PathBuf>,
}

pub(crate) struct Linux;

impl Platform for Linux {
    type Verbs = Kernel;
    type Network = KernelNetwork;
    type Disks = disks::KernelDisks;
    type Workers = ThreadWorkers<Done<Kernel>>;
}

/// Serves until it is told to stop. Nothing is logged before the start has succeeded, so an error stands alone.
pub fn serve(places: Places, config: Config, origin: Origin, log: &Log) -> Result<(), Error> {
    let (clock, bell) = (MonotonicClock::start(), Doorbell::new()?);
    let config = Arc::new(config);
    let mut notes = config.warnings.clone();
    if let Some(file) = origin.file.as_ref().filter(|_| config.holds_secret) {
        notes.extend(files::hide_from_all(file));
    }
    limits::raise();
    tiderace_reactor::bound_free_heap();
    tiderace_reactor::lock_code();
    limits::check_memory(limits::memory_needed(&config), 0)?;
    let mut listeners = Listeners::bind(KernelNetwork, &config)?;
    notes.append(&mut listeners.warnings);
    let (state_dir, fallback) = paths::state_dir(places.state_dir);
    notes.extend(fallback);
    let mut state = State::open(&state_dir)?;
    let history_file = HistoryFile::new(&state_dir)?;
    let history = history_file.load()?;
    let ((mut event_loop, remote), manager) =
        (EventLoop::new(clock, bell.clone()), Arc::new(OnceLock::<Manager>::new()));
    let _server = rpc::Server::start(paths::socket(places.socket), {
        let manager = manager.clone();
        move |method, params| {
            manager.get().ok_or(rpc::RpcError::internal("the target is starting; try again"))?.call(method, params)
        }
    })?;
    let metrics = config.runtime.metrics.map(|address| exporter::start(address, remote.clone())).transpose()?;
    let port_ids = state.port_ids(&config)?;
    let (volumes, disks) = volumes::open_all(&config, state, &mut notes)?;
    let shared: Vec<Arc<_>> = volumes.iter().map(|setup| setup.volume.clone()).collect();
    let cores = start_cores(&config, &shared, clock, &bell, &mut notes)?;
    drop(shared);
    let (verbs, workers) = (Kernel::with_hotplug(), ThreadWorkers::new(bell));
    _ = manager.set(Manager::start(
        origin,
        std::path::absolute(state_dir)?,
        config.clone(),
        remote.clone(),
        disks.clone(),
        log.clone(),
    )?);
    // Never dropped: what a shutdown has left in it is what a driver or disk would not let go of in time.
    let mut control = ManuallyDrop::new(Control::<Linux>::new(Setup {
        config,
        port_ids,
        volumes,
        listeners,
        cores,
        verbs,
        disks: disks.clone(),
        workers,
    }));
    control.keep_history(history, Arc::new(move |history| history_file.save(history)));

    event_loop.run_until_started(&mut control)?;
    notes.extend(announce::waiting_listeners(&control)?);
    notes.iter().for_each(|note| tracing::warn!("{note}"));
    log.settle();
    announce::ready(&control, metrics);
    systemd::ready(remote)?;
    let outcome = event_loop.run_until_stopped(&mut control);
    disks.give_up_state();
    outcome
}

/// Call before any thread is started, as threads inherit their CPUs.
pub fn keep_off_data_cpus(config: &Config) -> Result<(), Error> {
    cpu::pin(&config.runtime.control_cores)
        .map_err(|error| format!("cannot use the CPUs of control_cores: {error}").into())
}
