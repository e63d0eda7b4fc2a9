//! `tiderace upgrade`, in the process that is replaced.

use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use rustix::process::Signal;
use schemars::JsonSchema;
use serde::Serialize;
use tiderace_config::text::{printable, printable_path};
use tiderace_engine::Handle;
use tiderace_engine::upgrade::{HandedOver, Predecessor, UpgradeError};
use tiderace_handover::{self as handover, Enclosed, Farewell, Hello, Metrics};

use super::program::{NewProgram, Origin};
use super::{Daemon, systemd};

/// For the calls that had begun, which the longest wait of any call fits.
const LINGER_AT_MOST: Duration = Duration::from_secs(30);
const SENT_WITHIN: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(2);
const SUCCESSOR_HAS_DIED: &str = "the new process has taken over and then ended, so nothing serves now; see the target's log, and start the target again";
/// Each ends its container when its one child ends.
const CONTAINER_INITS: [&str; 4] = ["tini", "docker-init", "dumb-init", "catatonit"];

#[derive(Serialize, JsonSchema)]
pub(super) struct Upgraded {
    /// Of the program that serves now.
    version: String,
    /// The file that was run.
    program: String,
    pid: i32,
    from_version: &'static str,
    /// From when the old process took no new command until the new one took over.
    pause_ms: f64,
    /// Over TCP, which have gone on.
    connections: usize,
    /// Whose hosts have to connect again.
    rdma_connections: usize,
    pub notes: Vec<String>,
}

pub(super) struct Upgrades {
    pub engine: Predecessor,
    pub handle: Handle,
    pub origin: Origin,
    pub daemon: Daemon,
    /// Locked while an upgrade is under way.
    pub running: Mutex<()>,
    /// Once it has taken over. `None` if it has ended at once.
    pub successor: OnceLock<Option<NewProgram>>,
}

/// Whether the kernel would kill the new process when this one ends.
fn holds_container_up() -> bool {
    let is_init = |name: String| CONTAINER_INITS.contains(&name.trim());
    let pid = std::process::id();
    let first_child =
        std::fs::read_to_string("/proc/1/task/1/children").ok().and_then(|all| all.split(' ').next()?.parse().ok());
    pid == 1 || (first_child == Some(pid) && std::fs::read_to_string("/proc/1/comm").is_ok_and(is_init))
}

impl Upgrades {
    /// After success this process ends, once its calls have been answered. An error says whether it serves on, and why.
    ///
    /// `waiting` names the settings that it is to put in force.
    pub fn upgrade(self: &Arc<Self>, program: Option<&Path>, waiting: &[String]) -> Result<Upgraded, String> {
        let running = self.running.try_lock().ok().filter(|_| self.successor.get().is_none());
        let _running = running.ok_or("an upgrade is under way; see `tiderace status` when it has ended")?;
        if holds_container_up() {
            return Err(
                "this is the main process of a container, which would end with it; restart the container instead"
                    .into(),
            );
        }
        let mut new = NewProgram::start(program.unwrap_or(&self.origin.program), &self.origin)
            .map_err(|why| self.note_failure(why))?;
        match self.hand_over(&mut new) {
            Ok((hello, handed_over)) => self.leave(new, hello, handed_over),
            Err(error) => {
                let is_refusal = matches!(error, UpgradeError::RefusedBySuccessor(_));
                let mut why = new.give_up(error);
                if is_refusal && !waiting.is_empty() {
                    why += &format!(
                        ". If the saved settings are the cause ({}), a start would fail too, so apply their old values",
                        waiting.join("; ")
                    );
                }
                Err(self.note_failure(why))
            }
        }
    }

    fn note_failure(&self, why: String) -> String {
        let mut text = if self.handle.is_stopping() {
            "the upgrade has been given up, since the target is stopping".into()
        } else {
            format!("the upgrade has failed, and the old process serves on: {why}")
        };
        if let Some(folder) = self.origin.deleted_folder().filter(|folder| !folder.is_dir()) {
            text += &format!(
                ". The target was started in {}, which is gone; if its flags have relative paths, make that folder again",
                printable_path(folder)
            );
        }
        self.handle.note_event("upgrade_failed", true, text.clone());
        text
    }

    fn hand_over(&self, new: &mut NewProgram) -> Result<(Hello, HandedOver), UpgradeError> {
        let hello = new.await_hello()?;
        let mut enclosed = Enclosed::default();
        let daemon = handover::Daemon {
            control_socket: enclosed.add(self.daemon.control_socket.acceptor.listener()),
            metrics: self
                .daemon
                .exporter
                .as_ref()
                .map(|it| Metrics { address: it.asked, socket: enclosed.add(it.acceptor.listener()) }),
            log_level: self.daemon.log.set_level(None),
        };
        Ok((hello, self.engine.hand_over(&new.link, daemon, enclosed)?))
    }

    fn leave(
        self: &Arc<Self>,
        new: NewProgram,
        Hello { version, pid, .. }: Hello,
        handed_over: HandedOver,
    ) -> Result<Upgraded, String> {
        let HandedOver { notes, pause, tcp_connections, rdma_connections } = handed_over;
        systemd::follow(pid);
        let (link, program) = (new.link.clone(), new.path.to_string_lossy().into_owned());

        if let Some(exporter) = &self.daemon.exporter {
            exporter.acceptor.close();
        }
        let is_alive = self.engine.release(&link);
        self.successor.get_or_init(|| is_alive.then_some(new));
        let link = Mutex::new(link);
        self.daemon.control_socket.hand_over(move |client| {
            let mut enclosed = Enclosed::default();
            let message = Farewell::Client { socket: enclosed.add(client) };
            // The client finds its connection closed, as it would after a while anyway.
            _ = link.lock().unwrap_or_else(PoisonError::into_inner).send_with(
                &message,
                &enclosed,
                Instant::now() + SENT_WITHIN,
            );
        });
        let upgrades = self.clone();
        if std::thread::Builder::new().name("farewell".into()).spawn(move || upgrades.exit(is_alive)).is_err() {
            self.exit(is_alive);
        }
        if !is_alive {
            tracing::error!("{SUCCESSOR_HAS_DIED}");
            return Err(SUCCESSOR_HAS_DIED.into());
        }
        Ok(Upgraded {
            version: printable(&version).into_owned(),
            program,
            pid,
            from_version: env!("CARGO_PKG_VERSION"),
            pause_ms: pause.as_micros() as f64 / 1000.0,
            connections: tcp_connections,
            rdma_connections,
            notes,
        })
    }

    /// Drops nothing, since that would close, unlock and delete what is the new process's now.
    fn exit(&self, has_succeeded: bool) {
        self.engine.finish();
        let deadline = Instant::now() + LINGER_AT_MOST;
        let acceptors =
            || self.daemon.exporter.iter().map(|it| &it.acceptor).chain([&self.daemon.control_socket.acceptor]);
        while !acceptors().all(|acceptor| acceptor.is_deserted()) && Instant::now() < deadline {
            std::thread::sleep(POLL);
        }
        self.daemon.log.settle();
        tiderace_engine::process::exit((!has_succeeded).into());
    }

    /// Waits for an upgrade that is under way, and gives the process that has taken over, if one has.
    pub fn await_successor(&self) -> Result<Option<&NewProgram>, &'static str> {
        drop(self.running.lock());
        self.successor.get().map(|successor| successor.as_ref().ok_or(SUCCESSOR_HAS_DIED)).transpose()
    }

    /// Says whether another process serves, which has then been sent the signal.
    pub fn pass_on(&self, signal: Signal) -> bool {
        self.await_successor().ok().flatten().inspect(|successor| successor.signal(signal)).is_some()
    }
}
