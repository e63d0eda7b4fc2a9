//! The server: one thread that accepts, and one for each client.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;

use super::budget::{Budget, Share};
use super::protocol::{self, Answer, Handler};
use super::socket::SocketFile;
use super::stream::LineStream;
use super::{RpcError, SocketError};
use crate::acceptor::Acceptor;

pub(super) const MAX_CLIENTS: usize = 16;
/// Holds the largest config, with its quotes and line ends escaped.
pub(super) const MAX_REQUEST_BYTES: usize = 17 << 20;
/// Keys and values. Holds a target with the most LUNs, each in its long form.
pub(super) const MAX_REQUEST_VALUES: usize = 65_536;
/// For a client to send its next request, and to take a response.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(30);

/// Takes a client that is between two calls, after an upgrade.
type Heir = dyn Fn(BorrowedFd) + Send + Sync;

/// Serves until it is dropped. Dropping removes the socket file and waits for no thread.
pub struct Server {
    // Dropped first: while the listener is open, no other process takes the file for stale and replaces it.
    _file: SocketFile,
    service: Arc<Service>,
}

pub struct Service {
    pub acceptor: Arc<Acceptor>,
    handler: Box<Handler>,
    budget: Budget,
    client_timeout: Duration,
    heir: OnceLock<Box<Heir>>,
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
        let service = Service::start(listener.into(), handler, client_timeout)
            .map_err(|cause| SocketError::Io { path: path.to_owned(), cause })?;
        service.acceptor.open();
        Ok(Self { _file: file, service })
    }

    /// For a service that has been [inherited](Service::inherit), once its socket is this process's alone.
    pub fn take_over(path: &Path, service: Arc<Service>) -> Self {
        Self { _file: SocketFile::take_over(path, service.acceptor.listener()), service }
    }

    pub fn service(&self) -> &Arc<Service> {
        &self.service
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.service.acceptor.close();
    }
}

impl Service {
    /// On the socket of another process. It accepts nobody until its acceptor is opened.
    pub fn inherit(
        listener: OwnedFd,
        handler: impl Fn(&str, Option<&Value>) -> Result<Answer, RpcError> + Send + Sync + 'static,
    ) -> io::Result<Arc<Self>> {
        Self::start(listener, Box::new(handler), CLIENT_TIMEOUT)
    }

    fn start(listener: OwnedFd, handler: Box<Handler>, client_timeout: Duration) -> io::Result<Arc<Self>> {
        let service = Arc::new(Self {
            acceptor: Acceptor::new(listener)?,
            handler,
            budget: Budget::default(),
            client_timeout,
            heir: OnceLock::new(),
        });
        let its_service = service.clone();
        service.acceptor.spawn("rpc", move |client| its_service.admit(client))?;
        Ok(service)
    }

    /// Accepts no more, and gives each client to `heir` once its call has been answered.
    pub fn hand_over(&self, heir: impl Fn(BorrowedFd) + Send + Sync + 'static) {
        self.heir.get_or_init(|| Box::new(heir));
        self.acceptor.close();
    }

    pub fn admit(self: &Arc<Self>, client: OwnedFd) {
        let mut stream = LineStream::new(client.into());
        let Some(seat) = self.acceptor.seat_among(MAX_CLIENTS) else {
            // A new socket has room for a line, so this does not wait. The client may have left already.
            let _ = self.refuse(&mut stream, RpcError::busy("the target has too many control connections; try again"));
            return;
        };
        let service = self.clone();
        let serve = move || {
            let _seat = seat;
            if let Err(error) = service.serve(&mut stream) {
                tracing::debug!("dropped a control connection: {error}");
            }
        };
        if let Err(error) = thread::Builder::new().name("rpc-client".into()).spawn(serve) {
            tracing::debug!("dropped a control connection: {error}");
        }
    }

    /// Says whether the client is still to be served here.
    fn await_call(&self, stream: &LineStream, deadline: Instant) -> io::Result<bool> {
        let Some(socket) = stream.between_lines() else { return Ok(true) };
        let is_open = self.acceptor.await_input(socket, Some(deadline.saturating_duration_since(Instant::now())))?;
        if !is_open && let Some(heir) = self.heir.get() {
            heir(socket);
        }
        Ok(is_open)
    }

    fn deadline(&self) -> Instant {
        Instant::now() + self.client_timeout
    }

    fn refuse(&self, stream: &mut LineStream, refusal: RpcError) -> io::Result<()> {
        stream.write(self.client_timeout, |output| refusal.write_without_id(output))
    }

    fn serve(&self, stream: &mut LineStream) -> io::Result<()> {
        let mut deadline = self.deadline();
        while self.await_call(stream, deadline)? {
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
            if self.heir.get().is_none() && self.acceptor.is_closed() {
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
        Ok(())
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
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn a_request_has_returned_its_memory_once_it_is_answered() {
        let handler = Box::new(|_: &str, _: Option<&Value>| Ok(Answer::new(())));
        let (no_listener, _other_end) = UnixStream::pair().unwrap();
        let service = Service::start(no_listener.into(), handler, CLIENT_TIMEOUT).unwrap();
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
