//! The new program of an upgrade: starting it, and ending it if it is not to serve.

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use tiderace_config::text::{printable, printable_path};
use tiderace_engine::upgrade::UpgradeError;
use tiderace_handover::{FORMAT, Hello, Link, LinkError};

use super::systemd;

/// With this flag of `serve`, standard input is the link to the old process.
const TAKE_OVER: &str = "--take-over";
const HELLO_WITHIN: Duration = Duration::from_secs(5);
/// For one that has closed its link, to learn how it has ended.
const ENDS_WITHIN: Duration = Duration::from_millis(500);
const POLL: Duration = Duration::from_millis(2);

/// How this process was started.
pub(super) struct Origin {
    /// Its links are not followed, since an upgrade may repoint them.
    pub program: PathBuf,
    /// The working directory, from which the relative paths among its arguments lead.
    folder: Option<PathBuf>,
}

impl Origin {
    pub fn new() -> std::io::Result<Self> {
        let program = std::path::absolute(OsStr::from_bytes(rustix::param::linux_execfn().to_bytes()))?;
        Ok(Self { program, folder: std::env::current_dir().ok() })
    }

    /// There may be another of its name by now.
    pub fn deleted_folder(&self) -> Option<&Path> {
        self.folder.as_deref().filter(|_| std::env::current_dir().is_err())
    }
}

pub(super) struct NewProgram {
    pub path: PathBuf,
    child: Child,
    pub link: Arc<Link>,
    /// The process that has said hello. Under systemd, or behind a script, that is not the child.
    process: Option<OwnedFd>,
}

impl NewProgram {
    /// With this process's own arguments, folder and output.
    pub fn start(path: &Path, origin: &Origin) -> Result<Self, String> {
        let start = || {
            let (link, its_end) = Link::pair()?;
            let mut command = Command::new(path);
            command
                .args(["serve", TAKE_OVER])
                .args(std::env::args_os().skip(2).filter(|it| it != TAKE_OVER))
                .stdin(its_end);
            if let Some(folder) = origin.deleted_folder().filter(|folder| folder.is_dir()) {
                command.current_dir(folder);
            }
            systemd::pass_watchdog_to(&mut command);
            Ok(Self { path: path.into(), child: command.spawn()?, link: link.into(), process: None })
        };
        start().map_err(|error: std::io::Error| {
            let fix = match error.kind() {
                ErrorKind::NotFound => {
                    "put the new program there, or name it with --program. The systemd unit hides /home and /tmp"
                }
                _ => "check that it is a tiderace program for this machine, which the target's user may run",
            };
            format!("cannot run {}: {error}; {fix}", printable_path(path))
        })
    }

    pub fn await_hello(&mut self) -> Result<Hello, UpgradeError> {
        let lost = |error| UpgradeError::Lost("answer as a tiderace that can take over", error);
        let (hello, _) = self.link.receive::<Hello>(Instant::now() + HELLO_WITHIN).map_err(lost)?;
        self.process = Pid::from_raw(hello.pid.max(0)).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
        if self.process.is_none() {
            return Err(lost(LinkError::Closed));
        }
        if !hello.formats.contains(&FORMAT) {
            return Err(UpgradeError::Refused(format!(
                "{} (version {}) cannot read format {FORMAT} of the hand-over, which this version writes; choose a release between the two, or restart the target",
                printable_path(&self.path),
                printable(&hello.version)
            )));
        }
        Ok(hello)
    }

    pub fn signal(&self, signal: Signal) {
        if let Some(process) = &self.process {
            // It may have ended.
            _ = pidfd_send_signal(process, signal);
        }
    }

    fn await_end(&mut self) -> Option<ExitStatus> {
        let deadline = Instant::now() + ENDS_WITHIN;
        loop {
            match self.child.try_wait() {
                Ok(None) if Instant::now() < deadline => std::thread::sleep(POLL),
                outcome => return outcome.ok().flatten(),
            }
        }
    }

    /// Ends it, and says why the upgrade has failed.
    pub fn give_up(mut self, error: UpgradeError) -> String {
        let path = printable_path(&self.path);
        let why = match error {
            UpgradeError::Refused(why) => why,
            UpgradeError::RefusedBySuccessor(why) => format!("{path} has refused: {}", printable(&why)),
            UpgradeError::Lost(step, LinkError::Closed) => {
                // One that has detached has left a child that says nothing.
                let status = self
                    .await_end()
                    .filter(|status| !status.success())
                    .map(|status| format!(" ({status})"))
                    .unwrap_or_default();
                format!(
                    "{path} has ended{status}, and did not {step}; check that it is a whole copy of tiderace, and see the target's log"
                )
            }
            UpgradeError::Lost(step, LinkError::TimedOut) => {
                format!("{path} did not {step} in time, and has been killed; see the target's log")
            }
            UpgradeError::Lost(step, error) => format!("{path} did not {step}: {}", printable(&error.to_string())),
        };
        self.signal(Signal::KILL);
        _ = self.child.kill();
        if self.await_end().is_none() {
            // A disk may be holding it up.
            _ = std::thread::Builder::new().name("reaper".into()).spawn(move || self.child.wait());
        }
        why
    }
}
