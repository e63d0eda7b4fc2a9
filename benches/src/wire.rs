//! What the load needs of a protocol.

use std::io::{ErrorKind, Read, Write};

use zerocopy::{FromBytes, IntoBytes};

use super::{Result, Socket};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Disk {
    pub bytes: u64,
    pub block_size: u32,
    /// Of one command.
    pub largest_bytes: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Io<'a> {
    /// Below [`Attached::commands`].
    pub tag: u16,
    pub offset: u64,
    pub len: u32,
    pub writes: bool,
    /// A write's [`Wire::immediate_bytes`].
    pub data: &'a [u8],
}

/// One of the PDUs that answer an R2T.
#[derive(Clone, Copy, Debug)]
pub struct DataPdu {
    pub tag: u16,
    /// The R2T's own tag.
    pub token: u32,
    /// Within the command's data.
    pub offset: u32,
    /// From zero for each R2T.
    pub number: u32,
    pub is_last: bool,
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
    /// The command has failed for a reason that passes, and is to be sent again.
    Retry {
        tag: u16,
    },
    Nothing,
}

/// A protocol's messages, without I/O. What is to be sent is added to `out`.
pub trait Wire: Send {
    fn has_room(&self) -> bool;
    fn submit(&mut self, io: Io, out: &mut Vec<u8>);
    /// How much of a write of `len` bytes goes with its command.
    fn immediate_bytes(&self, len: u32) -> u32;
    fn largest_data_pdu(&self) -> u32;
    fn send_data(&mut self, pdu: DataPdu, data: &[u8], out: &mut Vec<u8>);
    /// The first message and its length, if all of it is there. A failed command is an error.
    fn parse<'a>(&mut self, bytes: &'a [u8], out: &mut Vec<u8>) -> Result<Option<(Event<'a>, usize)>>;
}

/// A connection that is ready for I/O.
pub struct Attached {
    pub stream: Socket,
    pub wire: Box<dyn Wire>,
    pub disk: Disk,
    /// What the target takes at once, of the commands that the load can have.
    pub commands: u16,
}

/// Another target may send less of a struct than we would. `None` if that is under `needed` bytes.
pub(super) fn read_padded<T: FromBytes + IntoBytes>(data: &[u8], needed: usize) -> Option<T> {
    let mut value = T::new_zeroed();
    let len = data.len().min(size_of::<T>());
    value.as_mut_bytes()[..len].copy_from_slice(&data[..len]);
    (len >= needed).then_some(value)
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
pub(super) fn send(stream: &mut Socket, bytes: &[u8]) -> Result<()> {
    Ok(stream.write_all(bytes).and_then(|()| stream.flush()).map_err(|error| lost(&error))?)
}

/// Reads on until `message` is `len` bytes long.
pub(super) fn receive_up_to(stream: &mut Socket, message: &mut Vec<u8>, len: usize) -> Result<()> {
    let start = message.len();
    message.resize(len, 0);
    Ok(stream.read_exact(message.get_mut(start..).unwrap_or_default()).map_err(|error| lost(&error))?)
}
