//! What the load needs of a protocol.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use super::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Disk {
    pub bytes: u64,
    pub block_size: u32,
    pub largest_bytes: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Io<'a> {
    /// Below the depth.
    pub tag: u16,
    pub offset: u64,
    pub len: u32,
    /// Empty for a read.
    pub data: &'a [u8],
}

/// What one of the target's messages means.
pub enum Event<'a> {
    /// `last` also says that the read has succeeded.
    Data {
        tag: u16,
        offset: u32,
        bytes: &'a [u8],
        last: bool,
    },
    /// To be answered through [`Wire::send_data`].
    WantsData {
        tag: u16,
        offset: u32,
        len: u32,
        token: u32,
    },
    Succeeded {
        tag: u16,
    },
    /// The target has no room for it now.
    Busy {
        tag: u16,
    },
    Nothing,
}

/// A protocol's messages, without I/O. What is to be sent is added to `out`.
pub trait Wire: Send {
    fn has_room(&self) -> bool;
    fn submit(&mut self, io: Io, out: &mut Vec<u8>);
    fn send_data(&mut self, tag: u16, token: u32, offset: u32, data: &[u8], out: &mut Vec<u8>);
    /// The first message and its length, if all of it is there. A failed command is an error.
    fn parse<'a>(&mut self, bytes: &'a [u8], out: &mut Vec<u8>) -> Result<Option<(Event<'a>, usize)>>;
}

/// A connection that is ready for I/O.
pub struct Attached {
    pub stream: TcpStream,
    pub wire: Box<dyn Wire>,
    pub disk: Disk,
    /// What the target leaves of the depth that was asked for.
    pub depth: u16,
}

pub(super) fn lost(error: &std::io::Error) -> String {
    match error.kind() {
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
            "the target closed the connection; check its log, and the URL's scheme and port".into()
        }
        ErrorKind::WouldBlock | ErrorKind::TimedOut => "the target answered nothing for 30 s; check its log".into(),
        _ => format!("the connection failed: {error}; check the network"),
    }
}

/// While attaching, when calls may block.
pub(super) fn send(mut stream: &TcpStream, bytes: &[u8]) -> Result<()> {
    Ok(stream.write_all(bytes).map_err(|error| lost(&error))?)
}

/// Reads on until `message` is `len` bytes long.
pub(super) fn receive_up_to(mut stream: &TcpStream, message: &mut Vec<u8>, len: usize) -> Result<()> {
    let start = message.len();
    message.resize(len, 0);
    Ok(stream.read_exact(message.get_mut(start..).unwrap_or_default()).map_err(|error| lost(&error))?)
}
