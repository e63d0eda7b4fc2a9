//! The methods of the control socket. Changes of the config are made one at a time, on a thread of their own, so a
//! caller is answered in time even if that thread waits for a disk.

mod change;
mod methods;
mod reopen;
mod survey;
mod volumes;
mod watch;

use std::path::PathBuf;
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};
use std::{io, thread};

use serde::Serialize;
use signal_hook::iterator::Signals;
use tiderace_config::edit::Document;
use tiderace_config::{self as config, Config, Overrides, Step};
use tiderace_engine::status;

use self::change::Changer;
use self::watch::FileWatch;
use crate::logging::Log;
use crate::rpc::RpcError;
use crate::serve::disks::{KernelDisks, lock};
use crate::serve::event_loop::Remote;

/// A change that has not been saved by then is given up.
const SAVED_WITHIN: Duration = Duration::from_secs(18);
const ANSWERED_WITHIN: Duration = Duration::from_secs(25);
/// One for each client and SIGHUP, and a few that their callers have given up on. Each may hold a whole config.
const WAITING_CHANGES: usize = 24;
/// Starts what `config show` prints, and is left out of what is applied.
pub const GENERATION_COMMENT: &str = "# generation ";

fn without_generation(text: String) -> String {
    let rest = text.strip_prefix(GENERATION_COMMENT).and_then(|rest| rest.split_once('\n'));
    rest.map(|(_, rest)| rest.into()).unwrap_or(text)
}

/// Where the first config came from, and how to read the next.
pub struct Origin {
    /// Absolute. `None` for flags.
    pub file: Option<PathBuf>,
    pub text: String,
    pub overrides: Overrides,
    /// Those that the process could use before it was pinned.
    pub cpus: Vec<usize>,
    /// From early in the start, when a SIGHUP must not end the process.
    pub hangups: Option<Signals>,
}

/// The config in force.
struct Current {
    text: String,
    config: Arc<Config>,
    generation: u64,
    /// What the text asks for beyond that.
    needs_restart: Vec<String>,
}

/// Milliseconds since 1970, so that no number comes again after a restart.
fn generation_after(last: u64) -> u64 {
    let now = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_millis());
    u64::try_from(now).unwrap_or(0).max(last + 1)
}

#[derive(Clone, Copy, Default)]
struct Options {
    dry_run: bool,
    force: bool,
    /// The one that must be in force.
    generation: Option<u64>,
}

type Edit = Box<dyn FnOnce(&mut Document) -> Result<(), String> + Send>;

enum Wish {
    /// With the folder that its file is in, if it came from one.
    Text(String, Option<PathBuf>),
    Edit(Edit),
    Reread,
}

#[derive(Serialize)]
struct Outcome {
    /// Whether anything was changed, or would be.
    changed: bool,
    generation: u64,
    steps: Vec<Step>,
    notes: Vec<String>,
}

type Job = (Wish, Options, Instant, SyncSender<Result<Outcome, RpcError>>);

#[derive(Clone)]
pub(crate) struct Manager {
    file: Option<PathBuf>,
    current: Arc<Mutex<Arc<Current>>>,
    state_dir: PathBuf,
    watch: Option<Arc<FileWatch>>,
    jobs: SyncSender<Job>,
    remote: Remote,
    disks: KernelDisks,
    log: Log,
}

impl Manager {
    pub fn start(
        origin: Origin,
        state_dir: PathBuf,
        config: Arc<Config>,
        remote: Remote,
        disks: KernelDisks,
        log: Log,
    ) -> io::Result<Self> {
        let Origin { file, text, overrides, cpus, hangups } = origin;
        let current = Current {
            text: without_generation(text),
            config,
            generation: generation_after(0),
            needs_restart: Vec::new(),
        };
        let ((jobs, queue), current) =
            (mpsc::sync_channel::<Job>(WAITING_CHANGES), Arc::new(Mutex::new(Arc::new(current))));
        let watch = file.clone().map(|file| FileWatch::start(file, current.clone())).transpose()?;
        let manager = Self {
            state_dir,
            watch: watch.clone(),
            file: file.clone(),
            current: current.clone(),
            jobs,
            remote: remote.clone(),
            disks: disks.clone(),
            log,
        };
        let (Some(file), Some(watch)) = (file, watch) else { return Ok(manager) };
        let changer = Changer { file, watch, overrides, cpus, current, remote, disks };
        thread::Builder::new().name("config".into()).spawn(move || {
            queue.iter().for_each(|(wish, options, deadline, reply)| {
                drop(reply.try_send(changer.make(wish, options, deadline)))
            });
        })?;
        let rereader = manager.clone();
        thread::Builder::new().name("hangup".into()).spawn(move || {
            hangups.into_iter().for_each(|mut signals| signals.forever().for_each(|_| rereader.reread()));
        })?;
        Ok(manager)
    }

    fn current(&self) -> Arc<Current> {
        lock(&self.current).clone()
    }

    fn volume_named(&self, name: &str) -> Result<Option<status::Volume>, RpcError> {
        let name = name.to_owned();
        self.remote.visit(move |control, _| control.volume_named(&name))
    }

    fn change(&self, wish: Wish, options: Options) -> Result<Outcome, RpcError> {
        if self.file.is_none() {
            return Err(RpcError::refused(
                "this target was started without --config, so a change could not be saved; write `tiderace config show` to a file, and serve that",
            ));
        }
        if let Wish::Text(text, _) = &wish {
            // So that what is past a limit takes no place in the queue.
            config::weigh(text).map_err(RpcError::refused)?;
        }
        let (reply, outcome) = mpsc::sync_channel(1);
        let job = (wish, options, Instant::now() + SAVED_WITHIN, reply);
        self.jobs.try_send(job).map_err(|_| RpcError::refused("too many changes are waiting; try again"))?;
        outcome.recv_timeout(ANSWERED_WITHIN).map_err(|_| {
            RpcError::unfinished(
                "a disk under the config, the state folder or a volume to be grown does not answer, and a change that waits for it may yet be made; check the disk, and `tiderace config show`",
            )
        })?
    }

    fn reread(&self) {
        match self.change(Wish::Reread, Options::default()) {
            Ok(Outcome { changed: false, .. }) => tracing::info!("SIGHUP: the config is as it was"),
            Ok(_) => {}
            Err(error) => tracing::error!("SIGHUP: the config in force stays: {error}"),
        }
    }
}
