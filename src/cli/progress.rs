//! Waits for a job, with a progress bar if standard error is a terminal.

use std::io::{IsTerminal, Write, stderr};
use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};
use tiderace_config::format_size_roughly;
use tiderace_config::text::printable;

use crate::rpc::{self, CallError, ErrorCode};

const BAR_CHARS: u64 = 20;
/// The socket has few places, so most of a long wait is spent away from it.
const ASK_MILLISECONDS: u64 = 50;
const PAUSE: Duration = Duration::from_millis(150);

/// Gives the last answer of `job.wait`, which has the result.
pub(super) fn await_job(socket: &Path, id: &Value) -> Result<Value, CallError> {
    let is_shown = stderr().is_terminal();
    let outcome = loop {
        match rpc::call(socket, "job.wait", Some(json!({ "id": id, "milliseconds": ASK_MILLISECONDS }))) {
            Ok(job) if job["state"] != "running" => break Ok(job),
            Ok(job) if is_shown => _ = write!(stderr(), "\r{}\x1b[K", bar(&job)),
            Ok(_) => {}
            Err(CallError::Refused(error)) if error.code == ErrorCode::Busy as i64 => {}
            Err(error) => break Err(error),
        }
        std::thread::sleep(PAUSE);
    };
    if is_shown {
        _ = write!(stderr(), "\r\x1b[K");
    }
    outcome
}

/// It fits 80 columns.
fn bar(job: &Value) -> String {
    let [done, total] = ["done_bytes", "total_bytes"].map(|name| job[name].as_u64().unwrap_or(0));
    let share = |whole: u64| (u128::from(done.min(total)) * u128::from(whole)).checked_div(total.into()).unwrap_or(0);
    let cells =
        String::from_iter((0..BAR_CHARS).map(|cell| if u128::from(cell) < share(BAR_CHARS) { '#' } else { '-' }));
    let detail = match job["waits_for"].as_str() {
        Some(what) => format!("waits for {}", printable(what)),
        None => format!("{} of {}", format_size_roughly(done), format_size_roughly(total)),
    };
    format!("job {} [{cells}] {:3}% {detail:.33}", job["id"], share(100))
}

#[test]
fn the_bar_shows_the_share_that_is_done() {
    let job = json!({ "id": 7, "done_bytes": 1 << 29, "total_bytes": 2_u64 << 30 });
    assert_eq!(bar(&job), "job 7 [#####---------------]  25% 512.0 MiB of 2.0 GiB");
    assert!(bar(&json!({ "id": 7, "total_bytes": 0, "waits_for": "a disk" })).ends_with("0% waits for a disk"));
}
