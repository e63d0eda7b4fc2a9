//! Turns signals into calls of the engine.

use std::sync::Arc;
use std::{io, thread};

use rustix::process::Signal;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tiderace_engine::Handle;
use tiderace_engine::manage::{Change, Manager, Options, Outcome};

use super::systemd;
use super::upgrade::Upgrades;

/// The thread only passes signals on, and stacks count against `ulimit -d`.
const STACK_BYTES: usize = 64 << 10;

/// Until this is called, such a signal just ends the process.
pub(super) fn stop_on_termination(handle: Handle, upgrades: Arc<Upgrades>) -> io::Result<()> {
    let mut signals = Signals::new([SIGTERM, SIGINT])?;
    thread::Builder::new().name("signals".into()).stack_size(STACK_BYTES).spawn(move || {
        for _ in signals.forever() {
            handle.stop();
            if !upgrades.pass_on(Signal::TERM) {
                systemd::stopping();
            }
        }
    })?;
    Ok(())
}

/// Made early in the start, when a SIGHUP must not end the process. Those that come meanwhile are kept.
pub struct Hangups(Signals);

impl Hangups {
    pub fn catch() -> io::Result<Self> {
        Signals::new([SIGHUP]).map(Self)
    }

    pub(super) fn reread_config(mut self, manager: Manager, upgrades: Arc<Upgrades>) -> io::Result<()> {
        thread::Builder::new().name("hangup".into()).spawn(move || {
            for _ in self.0.forever() {
                match manager.change(Change::Reread, Options::default()) {
                    Ok(Outcome { changed: false, .. }) => tracing::info!("SIGHUP: the config is as it was"),
                    Ok(_) => {}
                    Err(_) if upgrades.pass_on(Signal::HUP) => {}
                    Err(error) => tracing::error!("SIGHUP: the config in force stays: {error}"),
                }
            }
        })?;
        Ok(())
    }
}
