//! Tells systemd how the target is doing. Without it, this does nothing.

use std::io;
use std::time::Duration;

use sd_notify::NotifyState;
use tiderace_engine::Handle;
use tiderace_engine::status::AtMost;

fn notify(state: NotifyState) {
    // A manager that cannot be told times the unit out, and says so.
    _ = sd_notify::notify(false, &[state]);
}

pub(super) fn stopping() {
    notify(NotifyState::Stopping);
}

/// Feeds the watchdog for as long as the control core and every data core answer. A stuck disk stalls none of them.
pub(super) fn ready(handle: Handle) -> io::Result<()> {
    let mut micros = 0;
    let is_watched = sd_notify::watchdog_enabled(false, &mut micros);
    let watch = move || {
        notify(NotifyState::Ready);
        if !is_watched {
            return;
        }
        loop {
            let status = handle.status(AtMost::NONE);
            match status.map(|status| status.cores.iter().find(|core| !core.responding).map(|core| core.index)) {
                Ok(None) => notify(NotifyState::Watchdog),
                Ok(Some(core)) => tracing::warn!("data core {core} does not answer, so the watchdog is not fed"),
                Err(error) => tracing::warn!("the watchdog is not fed: {error}"),
            }
            std::thread::sleep(Duration::from_micros(micros) / 4);
        }
    };
    std::thread::Builder::new().name("watchdog".into()).spawn(watch).map(drop)
}
