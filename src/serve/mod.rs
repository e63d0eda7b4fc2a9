//! `tiderace serve`: the engine as a daemon, with its control socket, metrics, signals and systemd.

mod announce;
mod exporter;
mod methods;
mod program;
mod signals;
mod systemd;
mod take_over;
mod upgrade;

use std::mem::ManuallyDrop;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use serde_json::Value;
pub use tiderace_engine::Error;
use tiderace_engine::{Engine, Reserved, Setup, process};

use self::exporter::Exporter;
use self::methods::Methods;
pub use self::methods::openrpc_document;
pub use self::signals::Hangups;
pub use self::take_over::OldProcess;
use self::upgrade::Upgrades;
use crate::logging::Log;
use crate::{paths, rpc};

/// `None` is the usual place.
pub struct Places {
    pub socket: Option<PathBuf>,
    pub state_dir: Option<PathBuf>,
}

/// What the program has around its engine.
struct Daemon {
    socket: PathBuf,
    /// Absolute.
    state_dir: PathBuf,
    control_socket: Arc<rpc::Service>,
    exporter: Option<Exporter>,
    log: Log,
}

fn dispatch(
    methods: &Arc<OnceLock<Methods>>,
) -> impl Fn(&str, Option<&Value>) -> Result<rpc::Answer, rpc::RpcError> + use<> {
    let methods = methods.clone();
    move |method, params| {
        methods.get().ok_or(rpc::RpcError::internal("the target is starting; try again"))?.call(method, params)
    }
}

impl Daemon {
    /// Has the control socket's calls and the signals reach this engine.
    fn attend(
        self,
        engine: &Engine,
        methods: &OnceLock<Methods>,
        hangups: Option<Hangups>,
    ) -> Result<Arc<Upgrades>, Error> {
        let handle = engine.handle();
        let (state_dir, log) = (self.state_dir.clone(), self.log.clone());
        let upgrades = Arc::new(Upgrades {
            engine: engine.predecessor(),
            handle: handle.clone(),
            origin: program::Origin::new()?,
            daemon: self,
            running: Default::default(),
            successor: OnceLock::new(),
        });
        _ = methods.set(Methods {
            handle: handle.clone(),
            manager: engine.manager(),
            jobs: engine.jobs(),
            upgrades: upgrades.clone(),
            long_waits: 0.into(),
            removed: Default::default(),
            state_dir,
            log,
        });
        if let Some(hangups) = hangups {
            hangups.reread_config(engine.manager(), upgrades.clone())?;
        }
        signals::stop_on_termination(handle, upgrades.clone())?;
        Ok(upgrades)
    }
}

/// Serves until it is told to stop. Nothing is logged before the start has succeeded, so an error stands alone.
pub fn serve(places: Places, setup: Setup, hangups: Option<Hangups>, log: &Log) -> Result<(), Error> {
    process::raise_limits();
    process::tune_memory();
    let metrics_address = setup.config.runtime.metrics;
    let cores = setup.machine().format_cores(&setup.config.runtime);
    let (state_dir, fallback) = paths::state_dir(places.state_dir);
    let reserved = Reserved::new(setup, &state_dir)?;
    let handle = reserved.handle();
    let methods = Arc::new(OnceLock::new());
    let socket = paths::socket(places.socket);
    let server = rpc::Server::start(&socket, dispatch(&methods))?;
    let exporter = metrics_address.map(|address| Exporter::start(address, None, handle.clone())).transpose()?;
    exporter.iter().for_each(|exporter| exporter.acceptor.open());
    let run = || {
        // Never dropped, as that may wait for a driver, and the process's exit frees all the same.
        let mut engine = ManuallyDrop::new(reserved.start()?);
        let daemon = Daemon {
            socket,
            state_dir: std::path::absolute(state_dir)?,
            control_socket: server.service().clone(),
            exporter: exporter.clone(),
            log: log.clone(),
        };
        let upgrades = daemon.attend(&engine, &methods, hangups)?;
        engine.run(|ready| {
            tracing::info!("{cores}; to choose others, set cores under [runtime] or pass --cores");
            for warning in fallback.iter().chain(&ready.warnings) {
                tracing::warn!("{warning}");
            }
            log.settle();
            announce::ready(&ready, exporter.as_ref().map(|exporter| exporter.bound));
            Ok(systemd::ready(handle, upgrades.engine.clone())?)
        })
    };
    let outcome = run();
    exporter.iter().for_each(Exporter::give_up_port);
    outcome
}
