//! Changes the config of a running engine. Changes are made one at a time, on a thread of their own, so a caller is
//! answered in time even if that thread waits for a disk.

mod change;
mod file;
mod group;
mod handover;
mod request;
mod settle;
mod survey;
mod volumes;
mod watch;

use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender, TrySendError};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{io, thread};

use tiderace_bdev::Identity;
use tiderace_config as config;
use tiderace_config::text::printable;

use self::change::Changer;
pub(super) use self::change::Made;
pub(super) use self::file::{keep_copy, write_config};
pub(super) use self::handover::{Copied, JobPart, NewDisk, Switch};
pub use self::request::{Change, Current, Edit, GENERATION_COMMENT, Options, Outcome};
pub(super) use self::request::{bare_text, generation_after};
pub(super) use self::settle::settle;
pub(super) use self::survey::{adoption_in_pool, creation_in_pool};
pub use self::watch::FileState;
use self::watch::FileWatch;
use super::disks::KernelDisks;
use super::error::{CallError, CallErrorKind};
use super::handle::Handle;
use super::setup::Setup;
use crate::lock;

/// A change that has not been saved by then is given up.
const SAVED_WITHIN: Duration = Duration::from_secs(18);
pub(super) const ANSWERED_WITHIN: Duration = Duration::from_secs(25);
const QUEUE_RETRY: Duration = Duration::from_millis(5);
/// For the clients and SIGHUP, and a few that their callers have given up on. Each may hold a whole config.
const WAITING_CHANGES: usize = 24;

struct Request {
    change: Option<Change>,
    part: Option<JobPart>,
    options: Options,
    deadline: Instant,
    reply: SyncSender<Result<Made, CallError>>,
}

/// A change that is being made, or waits for its turn.
pub(super) struct Submitted {
    reply: Receiver<Result<Made, CallError>>,
    handle: Handle,
}

impl Submitted {
    /// `None` if it has not ended in this time. Otherwise the control core has it before any later call.
    pub fn made(&self, within: Duration) -> Option<Result<Made, CallError>> {
        match self.reply.recv_timeout(within) {
            Ok(made) => Some(made),
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => {
                Some(Err(CallError::refused("the target has stopped; start it again")))
            }
        }
    }

    /// Also waits for it to settle.
    pub fn wait(self) -> Result<Outcome, CallError> {
        let made = self.made(ANSWERED_WITHIN).ok_or_else(|| {
            CallError::new(
                CallErrorKind::Unfinished,
                "a disk under the config or the state folder does not answer, and a change that waits for it may yet be made; check the disk, and `tiderace config show`",
            )
        })?;
        made.map(|made| settle(made, &self.handle))
    }
}

/// Shows and changes an engine's config, from any thread.
#[derive(Clone)]
pub struct Manager {
    file: Option<PathBuf>,
    current: Arc<Mutex<Arc<Current>>>,
    watch: Option<Arc<FileWatch>>,
    requests: SyncSender<Request>,
    handle: Handle,
    disks: KernelDisks,
}

impl Manager {
    pub(super) fn start(setup: Setup, handle: Handle, disks: KernelDisks) -> io::Result<Self> {
        let Setup { config, file, text, overrides, cpus, drivers, generation } = setup;
        let generation = generation.unwrap_or_else(|| generation_after(0));
        let first = Current { text: bare_text(text), config, generation, needs_restart: Vec::new() };
        let current = Arc::new(Mutex::new(Arc::new(first)));
        let (requests, queue) = mpsc::sync_channel::<Request>(WAITING_CHANGES);
        let mut manager = Self {
            file: file.clone(),
            current: current.clone(),
            watch: None,
            requests,
            handle: handle.clone(),
            disks: disks.clone(),
        };
        let Some(file) = file else { return Ok(manager) };
        let watch = FileWatch::start(file.clone(), current.clone())?;
        manager.watch = Some(watch.clone());
        let changer = Changer { file, watch, overrides, cpus, drivers, current, handle, disks };
        thread::Builder::new().name("config".into()).spawn(move || {
            for Request { change, part, options, deadline, reply } in queue {
                let made =
                    changer.handle.moratorium.pass().and_then(|_pass| changer.make(change, part, options, deadline));
                if let Ok(Made { outcome, removed: Some(_), .. }) = &made {
                    settle::log(outcome, &changer.handle);
                }
                _ = reply.try_send(made);
            }
        })?;
        Ok(manager)
    }

    pub fn current(&self) -> Arc<Current> {
        lock(&self.current).clone()
    }

    /// Where changes are saved.
    pub fn file(&self) -> Option<&Path> {
        self.file.as_deref()
    }

    /// Whether that file holds what is in force.
    pub fn file_state(&self) -> FileState {
        self.watch.as_ref().map(|watch| watch.look()).unwrap_or_default()
    }

    /// Makes all of a change and saves it, or none of it.
    pub fn change(&self, change: Change, options: Options) -> Result<Outcome, CallError> {
        self.submit(Some(change), None, options)?.wait()
    }

    pub(super) fn check_can_change(&self) -> Result<(), CallError> {
        if self.file.is_none() {
            return Err(CallError::refused(
                "this target was started without --config, so a change could not be saved; write `tiderace config show` to a file, and serve that",
            ));
        }
        Ok(())
    }

    /// Serves the disks that pools have in place of [`KernelDisks::replaced`].
    pub(super) fn refresh(&self) -> Result<Submitted, CallError> {
        self.submit(None, None, Options { force: true, ..Options::default() })
    }

    pub(super) fn submit(
        &self,
        change: Option<Change>,
        part: Option<JobPart>,
        options: Options,
    ) -> Result<Submitted, CallError> {
        self.check_can_change()?;
        if let Some(Change::Text(text, _)) = &change {
            // So that what is past a limit takes no place in the queue.
            config::weigh(text).map_err(CallError::refused)?;
        }
        let (reply, outcome) = mpsc::sync_channel(1);
        let mut request = Request { change, part, options, deadline: Instant::now() + SAVED_WITHIN, reply };
        while let Err(refused) = self.requests.try_send(request) {
            request = match refused {
                // A job has done its work by now, and has a thread to wait on.
                TrySendError::Full(request) if request.part.is_some() && Instant::now() < request.deadline => request,
                _ => return Err(CallError::refused("too many changes are waiting; try again")),
            };
            thread::sleep(QUEUE_RETRY);
        }
        Ok(Submitted { reply: outcome, handle: self.handle.clone() })
    }

    /// The operator's word on a disk that the target will not close or accept by itself.
    pub fn reopen_volume(&self, name: &str, force: bool) -> Result<(), CallError> {
        let _pass = self.handle.moratorium.pass()?;
        let volume = self.handle.volume(name)?;
        let name = printable(name);
        let volume = volume.ok_or_else(|| CallError::no_such("volume", &name))?;
        let identity = Identity(volume.uuid.into_bytes());
        match (volume.state, force) {
            ("stale", true) | ("flush_failed", _) => {
                self.handle.visit(move |control, _| control.reopen_volume(identity))
            }
            ("stale", false) => Err(CallError::needs_force(format!(
                "this closes the open file of volume {name}, which may be the only copy of its data; save it as \
                 `tiderace status` says, and add --force"
            ))),
            ("offline", true) => self.disks.accept_disk(volume.uuid).map_err(CallError::refused),
            ("offline", false) => Err(CallError::needs_force(format!(
                "volume {name} is tried each second as it is; add --force to take a device without a WWID, or a file \
                 that was cut and padded, for its disk"
            ))),
            _ => Err(CallError::refused(format!("volume {name} is online; there is nothing to reopen it for"))),
        }
    }
}
