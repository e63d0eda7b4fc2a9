//! The server: one thread that accepts, and one for each client.

use std::io::{self, PipeReader, PipeWriter};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use serde_json::Value;

use super::budget::{Budget, Share};
use super::protocol::{self, Answer, Handler};
use super::socket::SocketFile;
use super::stream::LineStream;
use super::{RpcError, SocketError};

pub(super) const MAX_CLIENTS: usize = 16;
/// Holds the largest config, with its quotes and line ends escaped.
pub(super) const MAX_REQUEST_BYTES: usize = 17 << 20;
/// Keys and values. Holds a target with the most LUNs, each in its long form.
pub(super) const MAX_REQUEST_VALUES: usize = 65_536;
/// For a client to send its next request, and to take a response.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(30);
/// Out of descriptors, the listener stays readable; without a pause the thread would spin.
const ACCEPT_RETRY_PAUSE: Duration = Duration::from_millis(100);

/// Serves until it is dropped. Dropping removes the socket file and waits for no thread.
#[derive(Debug)]
pub struct Server {
    // Dropped first: while the listener is open, no other process takes the file for stale and replaces it.
    _file: SocketFile,
    /// Closing this wakes the accepting thread.
    _alive: PipeWriter,
    stopped: Arc<AtomicBool>,
}

struct Service {
    handler: Box<Handler>,
    budget: Budget,
    client_timeout: Duration,
    stopped: Arc<AtomicBool>,
}

impl Server {
    /// `handler` gets a method and its parameters. It runs on the clients' threads, which inherit the caller's CPU
    /// affinity, and should bound its own waits.
    pub fn start(
        path: impl AsRef<Path>,
        handler: impl Fn(&str, Option<&Value>) -> Result<Answer, RpcError> + Send + Sync + 'static,
    ) -> Result<Self, SocketError> {
        Self::with_timeout(path.as_ref(), Box::new(handler), CLIENT_TIMEOUT)
    }

    pub(super) fn with_timeout(
        path: &Path,
        handler: Box<Handler>,
        client_timeout: Duration,
    ) -> Result<Self, SocketError> {
        let (file, listener) = SocketFile::listen(path)?;
        let failed = |cause| SocketError::Io { path: path.to_owned(), cause };
        let (server_gone, alive) = io::pipe().map_err(failed)?;
        let stopped = Arc::new(AtomicBool::new(false));
        let service =
            Arc::new(Service { handler, budget: Budget::default(), client_timeout, stopped: stopped.clone() });
        let accept = move || accept_clients(&listener, &server_gone, &service);
        thread::Builder::new().name("rpc".into()).spawn(accept).map_err(failed)?;
        Ok(Self { _file: file, _alive: alive, stopped })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stopped.store(true, Ordering::Release);
    }
}

fn accept_clients(listener: &UnixListener, server_gone: &PipeReader, service: &Arc<Service>) {
    loop {
        let mut events = [PollFd::new(listener, PollFlags::IN), PollFd::new(server_gone, PollFlags::IN)];
        let woken = poll(&mut events, None);
        if service.stopped.load(Ordering::Acquire) {
            return;
        }
        let admitted = woken.map_err(io::Error::from).and_then(|_| admit(listener.accept()?.0, service));
        if admitted.is_err() {
            thread::sleep(ACCEPT_RETRY_PAUSE);
        }
    }
}

fn admit(stream: UnixStream, service: &Arc<Service>) -> io::Result<()> {
    let mut stream = LineStream::new(stream);
    // This thread holds one reference and each client's thread another, however that thread ends.
    if Arc::strong_count(service) > MAX_CLIENTS {
        // A new socket has room for a line, so this does not wait. The client may have left already.
        let _ = service.refuse(&mut stream, RpcError::busy("the target has too many control connections; try again"));
        return Ok(());
    }
    let service = service.clone();
    let serve = move || {
        if let Err(error) = service.serve(&mut stream) {
            tracing::debug!("dropped a control connection: {error}");
        }
    };
    thread::Builder::new().name("rpc-client".into()).spawn(serve)?;
    Ok(())
}

impl Service {
    fn deadline(&self) -> Instant {
        Instant::now() + self.client_timeout
    }

    fn refuse(&self, stream: &mut LineStream, refusal: RpcError) -> io::Result<()> {
        stream.write(self.client_timeout, |output| refusal.write_without_id(output))
    }

    fn serve(&self, stream: &mut LineStream) -> io::Result<()> {
        let mut deadline = self.deadline();
        loop {
            let mut share = self.budget.share();
            let mut admission = Ok(());
            let may_grow_to = |bytes| {
                admission = admit_line(&mut share, bytes, 0);
                admission.is_ok()
            };
            let line = stream.read(may_grow_to, deadline);
            if let Err(refusal) = admission {
                drop(share);
                // The rest of the line is unread, so the connection ends.
                return self.refuse(stream, refusal);
            }
            let Some(line) = line? else { return Ok(()) };
            if self.stopped.load(Ordering::Acquire) {
                return Ok(());
            }
            if line.trim_ascii().is_empty() {
                continue;
            }
            stream.write(self.client_timeout, |output| {
                let written = match admit_line(&mut share, line.len(), protocol::count_values(&line)) {
                    Ok(()) => protocol::answer(&line, &self.handler, output),
                    Err(refusal) => refusal.write_without_id(output),
                };
                // Before the answer's end is sent, or the client's next request may be refused for this one's memory.
                drop((line, share));
                written
            })?;
            deadline = self.deadline();
        }
    }
}

fn admit_line(share: &mut Share, bytes: usize, values: usize) -> Result<(), RpcError> {
    if bytes > MAX_REQUEST_BYTES || values > MAX_REQUEST_VALUES {
        return Err(RpcError::invalid_request(&format!(
            "a line holds at most {MAX_REQUEST_BYTES} bytes, and {MAX_REQUEST_VALUES} keys and values"
        )));
    }
    share.cover(bytes, values)
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};

    use super::*;

    #[test]
    fn a_request_has_returned_its_memory_once_it_is_answered() {
        let handler = Box::new(|_: &str, _: Option<&Value>| Ok(Answer::new(())));
        let service =
            Service { handler, budget: Budget::default(), client_timeout: CLIENT_TIMEOUT, stopped: Arc::default() };
        let padding = " ".repeat(MAX_REQUEST_BYTES - 2 * MAX_REQUEST_VALUES - 100);
        let served = protocol::request("any", None).to_string();
        let refused = "0,".repeat(MAX_REQUEST_VALUES);
        thread::scope(|scope| {
            let (mut client, server) = UnixStream::pair().unwrap();
            scope.spawn(|| service.serve(&mut LineStream::new(server)));
            for (request, said) in [(&served, "result"), (&refused, "keys and values")].repeat(4) {
                client.write_all(format!("{padding}{request}\n").as_bytes()).unwrap();
                let mut answer = String::new();
                BufReader::new(&client).read_line(&mut answer).unwrap();
                service.budget.share().cover(MAX_REQUEST_BYTES, 0).expect(said);
                assert!(answer.contains(said), "{answer}");
            }
        });
    }
}
