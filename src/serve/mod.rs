//! `tiderace serve`: the engine as a daemon, with its control socket, metrics, signals and systemd.

mod announce;
mod exporter;
mod methods;
mod signals;
mod systemd;

use std::mem::ManuallyDrop;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

pub use tiderace_engine::Error;
use tiderace_engine::{Reserved, Setup, process};

use self::methods::Methods;
pub use self::methods::openrpc_document;
pub use self::signals::Hangups;
use crate::logging::Log;
use crate::{paths, rpc};

/// `None` is the usual place.
pub struct Places {
    pub socket: Option<PathBuf>,
    pub state_dir: Option<PathBuf>,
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

    let methods = Arc::new(OnceLock::<Methods>::new());
    let _server = rpc::Server::start(paths::socket(places.socket), {
        let methods = methods.clone();
        move |method, params| {
            methods.get().ok_or(rpc::RpcError::internal("the target is starting; try again"))?.call(method, params)
        }
    })?;
    let metrics = metrics_address.map(|address| exporter::start(address, handle.clone())).transpose()?;

    // Never dropped, as that may wait for a driver, and the process's exit frees all the same.
    let mut engine = ManuallyDrop::new(reserved.start()?);
    let state_dir = std::path::absolute(state_dir)?;
    _ = methods.set(Methods {
        handle: handle.clone(),
        manager: engine.manager(),
        jobs: engine.jobs(),
        long_waits: 0.into(),
        removed: Default::default(),
        state_dir,
        log: log.clone(),
    });
    if let Some(hangups) = hangups {
        hangups.reread_config(engine.manager())?;
    }
    signals::stop_on_termination(handle.clone())?;
    engine.run(|ready| {
        tracing::info!("{cores}; to choose others, set cores under [runtime] or pass --cores");
        for warning in fallback.iter().chain(&ready.warnings) {
            tracing::warn!("{warning}");
        }
        log.settle();
        announce::ready(&ready, metrics.as_ref().map(|exporter| exporter.address));
        Ok(systemd::ready(handle)?)
    })
}
