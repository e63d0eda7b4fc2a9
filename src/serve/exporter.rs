//! Answers `GET /metrics` over HTTP, on threads of its own.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use tiderace_engine::Handle;
use tiderace_engine::room;
use tiderace_engine::status::AtMost;

use crate::acceptor::Acceptor;
use crate::status;

const MAX_CLIENTS: usize = 8;
const MAX_REQUEST_BYTES: usize = 8192;
/// For a request and its answer together.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(super) struct Exporter {
    /// As the config has it.
    pub asked: SocketAddr,
    pub bound: SocketAddr,
    /// It has yet to be opened.
    pub acceptor: Arc<Acceptor>,
}

impl Exporter {
    /// `inherited` listens on that address already.
    pub fn start(asked: SocketAddr, inherited: Option<OwnedFd>, handle: Handle) -> Result<Self, String> {
        let start = || {
            let listener = inherited.map_or_else(|| TcpListener::bind(asked), |socket| Ok(socket.into()))?;
            let bound = listener.local_addr()?;
            let acceptor = Acceptor::new(listener.into())?;
            let seats = acceptor.clone();
            acceptor.spawn("metrics", move |client| {
                let Some(seat) = seats.seat_among(MAX_CLIENTS) else { return };
                let handle = handle.clone();
                _ = thread::Builder::new()
                    .name("scrape".into())
                    .spawn(move || drop((answer(client.into(), &handle), seat)));
            })?;
            Ok(Self { asked, bound, acceptor })
        };
        start().map_err(|error: io::Error| {
            format!("cannot serve metrics on {asked}: {error}; check `metrics` under [runtime]")
        })
    }

    /// A stuck disk can keep the process from ending, and the next one needs the port.
    pub fn give_up_port(&self) {
        self.acceptor.close();
        _ = rustix::net::shutdown(self.acceptor.listener(), rustix::net::Shutdown::Both);
    }
}

fn answer(mut stream: TcpStream, handle: &Handle) -> io::Result<()> {
    let deadline = Instant::now() + CLIENT_TIMEOUT;
    // A timeout of nothing is an error, which ends the exchange.
    let time_left = || Some(deadline.saturating_duration_since(Instant::now()));
    let mut bytes = [0; MAX_REQUEST_BYTES];
    let mut len = 0;
    let (code, body) = loop {
        stream.set_read_timeout(time_left())?;
        let more = stream.read(&mut bytes[len..])?;
        len += more;
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut request = httparse::Request::new(&mut headers);
        break match request.parse(&bytes[..len]) {
            Ok(httparse::Status::Partial) if more > 0 => continue,
            Ok(httparse::Status::Partial) | Err(_) => ("400 Bad Request", "This is an HTTP server.\n".into()),
            _ if (request.method, request.path.and_then(|path| path.split('?').next()))
                != (Some("GET"), Some("/metrics")) =>
            {
                ("404 Not Found", "Ask for GET /metrics.\n".into())
            }
            _ => match page(handle) {
                Ok(page) => ("200 OK", page),
                Err(error) => ("503 Service Unavailable", format!("{error}\n")),
            },
        };
    };
    let headers = "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\nConnection: close";
    let head = format!("HTTP/1.1 {code}\r\n{headers}\r\nContent-Length: {}\r\n\r\n", body.len());
    for part in [head.as_bytes()].into_iter().chain(body.as_bytes().chunks(16 << 10)) {
        stream.set_write_timeout(time_left())?;
        stream.write_all(part)?;
    }
    Ok(())
}

fn page(handle: &Handle) -> Result<String, String> {
    const BYTES_PER_VOLUME: u64 = 2048;
    const BYTES_PER_HISTOGRAM: u64 = 4096;
    let status = handle.status(AtMost { targets: 0, connections: 0, ..AtMost::ALL }).map_err(|it| it.to_string())?;
    let histograms = status.volumes.iter().flat_map(|it| [&it.read_latency_buckets, &it.write_latency_buckets]);
    let shown = histograms.filter(|histogram| histogram.count() > 0).count() as u64;
    room::check("the page of metrics", status.volumes.len() as u64 * BYTES_PER_VOLUME + shown * BYTES_PER_HISTOGRAM)?;
    Ok(status::metrics(&status))
}
