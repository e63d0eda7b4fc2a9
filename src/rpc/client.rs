//! One call to a running target.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde_json::Value;
use tiderace_config::text::printable_path;

use super::stream::LineStream;
use super::{RpcError, SocketError, protocol, socket};

const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than the target takes to answer a change, however that goes.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(30);
/// Longer than all steps of an upgrade together.
const UPGRADE_TIMEOUT: Duration = Duration::from_secs(200);
/// Far above the status of a target at every limit.
const MAX_RESPONSE_BYTES: usize = 256 << 20;

/// Each displays as one line, with the cause and the fix.
#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error(
        "no target is running on {}; start one with `tiderace serve`, or give the --socket or be the user that it was \
         started with",
        printable_path(.0)
    )]
    NotRunning(PathBuf),
    #[error("this user may not use {}; run as the user that started the target", printable_path(.0))]
    Forbidden(PathBuf),
    #[error("the target on {} did not answer in time; see its log, and whether it is stopped", printable_path(.0))]
    TimedOut(PathBuf),
    #[error("cannot talk to {}: {cause}; check that it is the socket of a running tiderace", printable_path(.path))]
    Io { path: PathBuf, cause: io::Error },
    #[error(transparent)]
    Socket(#[from] SocketError),
    /// The target's own answer.
    #[error(transparent)]
    Refused(#[from] RpcError),
}

/// Calls a method and returns its result, within 10 seconds.
pub fn call(path: impl AsRef<Path>, method: &str, params: Option<Value>) -> Result<Value, CallError> {
    call_within(path.as_ref(), &protocol::request(method, params), CALL_TIMEOUT)
}

/// The same for a method that changes the config, within 30 seconds.
pub fn call_to_change(path: impl AsRef<Path>, method: &str, params: Value) -> Result<Value, CallError> {
    call_within(path.as_ref(), &protocol::request(method, Some(params)), CHANGE_TIMEOUT)
}

/// The same for a call that may start another process's cores, within 200 seconds.
pub fn call_patiently(path: impl AsRef<Path>, method: &str, params: Option<Value>) -> Result<Value, CallError> {
    call_within(path.as_ref(), &protocol::request(method, params), UPGRADE_TIMEOUT)
}

pub(super) fn call_within(path: &Path, request: &Value, timeout: Duration) -> Result<Value, CallError> {
    socket::check_length(path)?;
    let outcome = exchange(path, request, timeout).map_err(|cause| match cause.kind() {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => CallError::NotRunning(path.to_owned()),
        ErrorKind::PermissionDenied => CallError::Forbidden(path.to_owned()),
        ErrorKind::TimedOut | ErrorKind::WouldBlock => CallError::TimedOut(path.to_owned()),
        _ => CallError::Io { path: path.to_owned(), cause },
    })?;
    Ok(outcome?)
}

fn exchange(path: &Path, request: &Value, timeout: Duration) -> io::Result<Result<Value, RpcError>> {
    let deadline = Instant::now() + timeout;
    let mut stream = LineStream::new(socket::connect(path, timeout)?);
    // A server that turns us away closes without reading, but has said why.
    let sent = stream.write(timeout, |output| writeln!(output, "{request}"));
    match stream.read(|bytes| bytes <= MAX_RESPONSE_BYTES, deadline)? {
        Some(line) => protocol::outcome(&line).ok_or_else(|| io::Error::other("the answer is not JSON-RPC")),
        None => Err(sent.err().unwrap_or_else(|| io::Error::other("it hung up without an answer"))),
    }
}
