//! How PDUs travel: the [`Wire`] trait, and TCP with digests.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use crate::error::require;
use crate::pdu::{HEADER_BYTES, Pdu};
use crate::{Error, PATIENCE, Result};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Digests {
    pub header: bool,
    pub data: bool,
}

impl Digests {
    /// The PDU as it goes over TCP.
    pub fn frame(self, pdu: &Pdu) -> Vec<u8> {
        let mut bytes = pdu.header.to_vec();
        if self.header {
            bytes.extend(crc32c::crc32c(&pdu.header).to_le_bytes());
        }
        let start = bytes.len();
        bytes.extend_from_slice(&pdu.data);
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        if self.data && !pdu.data.is_empty() {
            bytes.extend(crc32c::crc32c(&bytes[start..]).to_le_bytes());
        }
        bytes
    }

    /// The first PDU and its length on the wire, once all of it is there.
    pub fn unframe(self, bytes: &[u8]) -> Result<Option<(Pdu, usize)>> {
        let intact = |covered: &[u8], digest: &[u8]| crc32c::crc32c(covered).to_le_bytes() == digest;
        let start = HEADER_BYTES + if self.header { 4 } else { 0 };
        let Some(header) = bytes.first_chunk().filter(|_| bytes.len() >= start) else { return Ok(None) };
        require!(!self.header || intact(header, &bytes[HEADER_BYTES..start]), "wrong header digest");
        require!(header[4] == 0, "a target's PDU has additional header segments");
        let mut pdu = Pdu { header: *header, data: Vec::new() };
        let length = pdu.data_length();
        let padded = start + length.next_multiple_of(4);
        let end = padded + if self.data && length > 0 { 4 } else { 0 };
        if bytes.len() < end {
            return Ok(None);
        }
        require!(end == padded || intact(&bytes[start..padded], &bytes[padded..end]), "wrong data digest");
        require!(bytes[start + length..padded].iter().all(|&byte| byte == 0), "padding that is not zeroes");
        pdu.data = bytes[start..start + length].to_vec();
        Ok(Some((pdu, end)))
    }
}

pub trait Wire {
    /// Must not wait for the target to be read from: a session sends many commands before it receives.
    fn send(&mut self, pdu: &Pdu) -> Result<()>;

    /// The next PDU, else [`Error::TimedOut`] or [`Error::Closed`].
    fn receive(&mut self, deadline: Instant) -> Result<Pdu>;

    /// Called once, when the login has ended.
    fn set_digests(&mut self, digests: Digests);
}

pub struct TcpWire {
    stream: TcpStream,
    digests: Digests,
    receive_buffer: Vec<u8>,
    consumed: usize,
}

impl TcpWire {
    pub fn connect(address: SocketAddr) -> Result<Self> {
        let stream = TcpStream::connect_timeout(&address, PATIENCE)?;
        stream.set_nodelay(true)?;
        // Short, so that a blocked send turns to receiving.
        stream.set_write_timeout(Some(Duration::from_millis(5)))?;
        Ok(Self { stream, digests: Digests::default(), receive_buffer: Vec::new(), consumed: 0 })
    }

    /// Sends anything at all. A target may stop reading until its answers are taken, so this takes them.
    pub fn send_bytes(&mut self, mut bytes: &[u8]) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            match self.stream.write(bytes) {
                Ok(sent) if sent == bytes.len() => return Ok(()),
                Ok(sent) => bytes = &bytes[sent..],
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                Err(error) => return Err(error.into()),
            }
            if Instant::now() > deadline {
                return Err(Error::TimedOut);
            }
            while self.fill(Duration::from_millis(1))? {}
        }
    }

    /// The socket, for a caller that does its own framing from here on.
    pub fn into_stream(self) -> Result<TcpStream> {
        require!(self.consumed == self.receive_buffer.len(), "bytes that nothing asked for");
        self.stream.set_write_timeout(Some(PATIENCE))?;
        self.stream.set_read_timeout(Some(PATIENCE))?;
        Ok(self.stream)
    }

    /// Returns whether anything arrived.
    fn fill(&mut self, timeout: Duration) -> Result<bool> {
        self.receive_buffer.drain(..std::mem::take(&mut self.consumed));
        self.stream.set_read_timeout(Some(timeout))?;
        let mut chunk = [0; 64 << 10];
        match self.stream.read(&mut chunk) {
            Ok(0) => Err(Error::Closed),
            Ok(length) => {
                self.receive_buffer.extend_from_slice(&chunk[..length]);
                Ok(true)
            }
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }
}

impl Wire for TcpWire {
    fn send(&mut self, pdu: &Pdu) -> Result<()> {
        self.send_bytes(&self.digests.frame(pdu))
    }

    fn receive(&mut self, deadline: Instant) -> Result<Pdu> {
        loop {
            if let Some((pdu, length)) = self.digests.unframe(&self.receive_buffer[self.consumed..])? {
                self.consumed += length;
                return Ok(pdu);
            }
            let left = deadline.saturating_duration_since(Instant::now());
            if left.is_zero() {
                return Err(Error::TimedOut);
            }
            self.fill(left)?;
        }
    }

    fn set_digests(&mut self, digests: Digests) {
        self.digests = digests;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BOTH: Digests = Digests { header: true, data: true };

    #[test]
    fn a_frame_parses_only_when_whole_and_intact() {
        let pdu = Pdu::nop_out(1, 2).with_data(b"hello");
        let frame = BOTH.frame(&pdu);
        assert_eq!(BOTH.unframe(&frame).unwrap(), Some((pdu, 48 + 4 + 8 + 4)));
        for index in 0..frame.len() {
            assert_eq!(BOTH.unframe(&frame[..index]).unwrap(), None);
            let mut damaged = frame.clone();
            damaged[index] ^= 1;
            assert!(BOTH.unframe(&damaged).is_err(), "byte {index}");
        }
    }
}
