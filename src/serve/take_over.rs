//! `tiderace upgrade`, in the process that takes over.

use std::fs::File;
use std::mem::ManuallyDrop;
use std::os::fd::AsFd;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use tiderace_engine::upgrade::{Arrival, Successor};
use tiderace_engine::{Setup, process};
use tiderace_handover::{Answer, ConfigInForce, Farewell, Hello, Link, LinkError, Offer, READABLE_FORMATS};

use super::exporter::Exporter;
use super::upgrade::Upgrades;
use super::{Daemon, Error, Hangups, Places, dispatch, systemd};
use crate::logging::Log;
use crate::paths;
use crate::rpc::{Server, Service};

/// The old process first waits for its changes, and for its volumes to settle.
const OFFER_WITHIN: Duration = Duration::from_secs(60);
const SENT_WITHIN: Duration = Duration::from_secs(5);
const WORKING_EVERY: Duration = Duration::from_secs(1);
/// Whatever the old process is doing by then, RDMA hosts must have a listener.
const RELEASED_WITHIN: Duration = Duration::from_secs(2);
/// Longer than the old process lingers.
const FAREWELL_WITHIN: Duration = Duration::from_secs(60);

fn soon() -> Instant {
    Instant::now() + SENT_WITHIN
}

/// The old process.
pub struct OldProcess(Arc<Link>);

impl OldProcess {
    /// Takes the link from standard input. Call before any thread is started.
    pub fn greet() -> Result<Self, Error> {
        let link = Link::from(std::io::stdin().as_fd().try_clone_to_owned()?);
        rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
        // systemd does not wait for a main process to stop unless that is its own child.
        if systemd::is_supervising() {
            process::detach_from_parent()?;
        }
        let hello = Hello {
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id().cast_signed(),
            formats: READABLE_FORMATS.into(),
        };
        link.send(&hello, soon()).map_err(|error| match error {
            LinkError::Closed => "the process that was to be upgraded has ended",
            _ => "--take-over is for a running target to pass; run `tiderace upgrade`",
        })?;
        Ok(Self(link.into()))
    }

    /// Takes everything over, and serves it until it is told to stop. `setup` reads the config that is in force.
    pub fn take_over(
        self,
        places: Places,
        setup: impl FnOnce(&ConfigInForce) -> Result<Setup, Error>,
        hangups: Option<Hangups>,
        log: &Log,
    ) -> Result<(), Error> {
        let link = &self.0;
        let socket = paths::socket(places.socket);
        let prepare = || {
            let (mut offer, mut received) = link.receive::<Offer>(Instant::now() + OFFER_WITHIN)?;
            if !READABLE_FORMATS.contains(&offer.format) {
                return Err(format!("it cannot read format {} of the hand-over", offer.format).into());
            }
            let setup = setup(&offer.config)?;
            process::keep_off_data_cpus(&setup.config)?;
            process::tune_memory();
            let metrics_address = setup.config.runtime.metrics;
            let state_dir = std::path::absolute(paths::state_dir(places.state_dir).0)?;
            let (successor, notes) = Successor::prepare(setup, &state_dir, &mut offer, &mut received)?;
            let methods = Arc::new(OnceLock::new());
            let control_socket = Service::inherit(received.take(offer.daemon.control_socket)?, dispatch(&methods))?;
            let same_metrics = offer.daemon.metrics.filter(|metrics| Some(metrics.address) == metrics_address);
            let inherited = same_metrics.map(|metrics| received.take(metrics.socket)).transpose()?;
            let exporter = metrics_address
                .map(|address| Exporter::start(address, inherited, successor.engine().handle()))
                .transpose()?;
            log.set_level(offer.daemon.log_level.parse().ok());
            let daemon = Daemon { socket: socket.clone(), state_dir, control_socket, exporter, log: log.clone() };
            let upgrades = daemon.attend(successor.engine(), &methods, hangups)?;
            Ok::<_, Error>((successor, notes, upgrades))
        };
        process::raise_limits();
        let take_over = || {
            let (successor, notes, upgrades) = self.while_working(prepare)?;
            let (arrived, arrivals) = mpsc::sync_channel(1);
            let (its_link, its_upgrades) = (link.clone(), upgrades.clone());
            let settle = move || arrivals.recv().map(|arrival| settle_in(arrival, &its_link, &its_upgrades));
            thread::Builder::new().name("arrival".into()).spawn(settle)?;
            let (engine, arrival) = successor.take_over(link, notes.clone())?;
            _ = arrived.send(arrival);
            for note in notes {
                tracing::warn!("{note}");
            }
            Ok::<_, Error>((ManuallyDrop::new(engine), upgrades))
        };
        let (mut engine, upgrades) =
            take_over().inspect_err(|error| _ = link.send(&Answer::Refused { reason: error.to_string() }, soon()))?;
        drop(self);
        let _server = Server::take_over(&socket, upgrades.daemon.control_socket.clone());
        let outcome = engine.serve();
        upgrades.daemon.exporter.iter().for_each(Exporter::give_up_port);
        outcome
    }

    /// Tells the old process each second that this one has not hung.
    fn while_working<T>(&self, work: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        let (working, ended) = mpsc::channel::<()>();
        let link = &self.0;
        thread::scope(|scope| {
            let report = move || {
                while ended.recv_timeout(WORKING_EVERY) == Err(RecvTimeoutError::Timeout) {
                    if link.send(&Answer::Working, soon()).is_err() {
                        // The old process has ended, and its successor at a restart needs the ports and locks that we hold.
                        tiderace_engine::process::exit(1);
                    }
                }
            };
            thread::Builder::new().name("working".into()).spawn_scoped(scope, report)?;
            let outcome = work();
            drop(working);
            outcome
        })
    }
}

/// What follows once hosts are served.
fn settle_in(mut arrival: Arrival, link: &Link, upgrades: &Upgrades) {
    let Daemon { control_socket, exporter, .. } = &upgrades.daemon;
    arrival.resume_jobs();
    control_socket.acceptor.open();
    exporter.iter().for_each(|exporter| exporter.acceptor.open());
    _ = link.receive::<Farewell>(Instant::now() + RELEASED_WITHIN);
    arrival.listen_on_rdma();
    _ = link.send(&Answer::Listening, soon());
    if let Err(error) = systemd::ready(upgrades.handle.clone(), upgrades.engine.clone()) {
        tracing::warn!("cannot feed the watchdog: {error}");
    }

    let deadline = Instant::now() + FAREWELL_WITHIN;
    while let Ok((farewell, mut received)) = link.receive(deadline) {
        if let Farewell::Client { socket } = farewell
            && let Ok(client) = received.take(socket)
        {
            control_socket.admit(client);
        }
    }
}
