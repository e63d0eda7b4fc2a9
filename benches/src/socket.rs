//! A connection to a target, in the clear or in TLS.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd};

use tiderace_settings::TlsKey;
use tiderace_tls::{Failure, Handshake, Identity, MAX_PLAINTEXT_BYTES, RecordError, Records};

use super::Result;
use super::wire::lost;

/// Sealed for one send, so that the target decrypts it while we encrypt the next.
const SEALED_AT_ONCE: usize = 4 * MAX_PLAINTEXT_BYTES - (1 << 10);

struct Tls {
    records: Records,
    /// Records that the socket has yet to take.
    unsent: Vec<u8>,
}

pub struct Socket {
    stream: TcpStream,
    tls: Option<Box<Tls>>,
}

impl From<TcpStream> for Socket {
    fn from(stream: TcpStream) -> Self {
        Self { stream, tls: None }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

fn explain(failure: Failure) -> String {
    match failure {
        Failure::Other(reason) => {
            format!("the TLS handshake failed ({reason}); check the key and --host-name, and the target's log")
        }
        _ => "the target does not speak TLS; check the URL's scheme and port".into(),
    }
}

impl Socket {
    /// Makes the handshake, with calls that block.
    pub fn with_tls(mut stream: TcpStream, key: &TlsKey, host: &str, subsystem: &str) -> Result<Self> {
        let identity = Identity::new(key, host, subsystem)
            .ok_or("with TLS, the two NQNs may have no space, and 245 bytes together; change --host-name")?;
        let mut handshake = Handshake::client(identity, key.clone()).map_err(explain)?;
        let mut established = None;
        loop {
            stream.write_all(&handshake.take_output()).map_err(|error| lost(&error))?;
            if let Some(secrets) = established {
                let records = Records::new(secrets)?;
                return Ok(Self { stream, tls: Some(Box::new(Tls { records, unsent: Vec::new() })) });
            }
            while handshake.wanted() > 0 {
                let mut bytes = vec![0; handshake.wanted()];
                stream.read_exact(&mut bytes).map_err(|error| lost(&error))?;
                handshake.receive(&bytes).map_err(explain)?;
            }
            established = handshake.advance(|_| Vec::new()).map_err(explain)?.map(|it| it.secrets);
        }
    }

    pub(super) fn set_nonblocking(&self) -> io::Result<()> {
        self.stream.set_nonblocking(true)
    }

    /// Whether it has taken bytes that only a [flush](Write::flush) will send.
    pub(super) fn has_unsent(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| !tls.unsent.is_empty())
    }
}

impl Read for Socket {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let Some(tls) = &mut self.tls else { return self.stream.read(into) };
        loop {
            match tls.records.read(into) {
                Ok(0) if !into.is_empty() => {}
                Ok(len) => return Ok(len),
                Err(RecordError::Closed) => return Ok(0),
                Err(_) => return Err(io::Error::other("a TLS record is damaged")),
            }
            match self.stream.read(tls.records.room())? {
                0 => return Ok(0),
                len => tls.records.received(len),
            }
        }
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.flush()?;
        let Some(tls) = &mut self.tls else { return self.stream.write(bytes) };
        let taken = &bytes[..bytes.len().min(SEALED_AT_ONCE)];
        tls.records.seal_into(taken, &mut tls.unsent);
        match self.flush() {
            Err(error) if !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Err(error),
            _ => Ok(taken.len()),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        while let Some(tls) = self.tls.as_mut().filter(|tls| !tls.unsent.is_empty()) {
            let sent = self.stream.write(&tls.unsent)?;
            tls.unsent.drain(..sent);
        }
        Ok(())
    }
}
