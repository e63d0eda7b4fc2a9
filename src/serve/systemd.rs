//! Tells systemd how the target is doing. Without it, this does nothing.

use std::io;
use std::process::Command;
use std::time::Duration;

use sd_notify::NotifyState;
use tiderace_engine::Handle;
use tiderace_engine::status::AtMost;
use tiderace_engine::upgrade::Predecessor;

fn notify(state: NotifyState) {
    // A manager that cannot be told times the unit out, and says so.
    _ = sd_notify::notify(false, &[state]);
}

pub(super) fn stopping() {
    notify(NotifyState::Stopping);
}

pub(super) fn is_supervising() -> bool {
    std::env::var_os("NOTIFY_SOCKET").is_some()
}

/// After an upgrade. It listens only to that process from then on.
pub(super) fn follow(pid: i32) {
    notify(NotifyState::MainPid(pid.cast_unsigned()));
}

/// How often the watchdog must be fed, if it is this process's to feed.
fn watchdog_period() -> Option<Duration> {
    let number = |name| std::env::var(name).ok()?.parse::<u64>().ok();
    let is_ours = number("WATCHDOG_PID").is_none_or(|pid| pid == u64::from(std::process::id()));
    number("WATCHDOG_USEC").filter(|&micros| is_ours && micros > 0).map(Duration::from_micros)
}

/// Leaves the watchdog to the process that this starts.
pub(super) fn pass_watchdog_to(successor: &mut Command) {
    successor.env_remove(if watchdog_period().is_some() { "WATCHDOG_PID" } else { "WATCHDOG_USEC" });
}

/// Feeds the watchdog for as long as the control core and every data core answer. A stuck disk stalls none of them.
pub(super) fn ready(handle: Handle, engine: Predecessor) -> io::Result<()> {
    let watch = move || {
        notify(NotifyState::Ready);
        let Some(period) = watchdog_period() else { return };
        while !engine.has_handed_over() {
            let status = handle.status(AtMost::NONE);
            match status.map(|status| status.cores.iter().find(|core| !core.responding).map(|core| core.index)) {
                Ok(None) => notify(NotifyState::Watchdog),
                Ok(Some(core)) => tracing::warn!("data core {core} does not answer, so the watchdog is not fed"),
                Err(error) => tracing::warn!("the watchdog is not fed: {error}"),
            }
            std::thread::sleep(period / 4);
        }
    };
    std::thread::Builder::new().name("watchdog".into()).spawn(watch).map(drop)
}
