//! What a queue needs of its transport.

use tiderace_bdev::CommandHandle;
use tiderace_nvme::wire::command::Sgl;
use tiderace_nvme::{Command, Completion, Status};
use tiderace_rdma::Remote;
use tiderace_reactor::{Buffer, Data, wide};

/// Where a command's data comes from or goes, as its SGL says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    /// Behind the command, in its capsule.
    Capsule,
    /// By RDMA.
    Keyed { remote: Remote, invalidate: bool },
    /// In data PDUs.
    Stream,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct HostBuffer {
    pub place: Place,
    pub len: u32,
}

impl HostBuffer {
    pub const NONE: Self = Self { place: Place::Stream, len: 0 };

    /// Also gives the part of `capsule`, the bytes behind the command, that is its data.
    #[inline]
    pub fn parse<'a, M: Mover>(command: &Command, capsule: &'a [u8]) -> Result<(Self, &'a [u8]), Status> {
        let sgl = command.sgl;
        let len = sgl.length.get();
        match sgl.identifier {
            Sgl::KEYED_DATA_BLOCK | Sgl::KEYED_DATA_BLOCK_INVALIDATE if M::KEYED => {
                let keyed = sgl.keyed();
                let len = keyed.length();
                let remote = Remote { address: keyed.address.get(), key: keyed.key.get() };
                let invalidate = sgl.identifier == Sgl::KEYED_DATA_BLOCK_INVALIDATE && len > 0;
                Ok((Self { place: Place::Keyed { remote, invalidate }, len }, &[]))
            }
            Sgl::TRANSPORT_DATA_BLOCK if !M::KEYED => Ok((Self { place: Place::Stream, len }, &[])),
            // Hosts leave all sorts of things in the SGL of a command without data.
            _ if len == 0 => Ok((Self::NONE, &[])),
            Sgl::DATA_BLOCK_OFFSET if command.sends_data() => {
                let offset = usize::try_from(sgl.address.get()).map_err(|_| Status::SGL_OFFSET_INVALID)?;
                let rest = capsule.get(offset..).ok_or(Status::SGL_OFFSET_INVALID)?;
                let data = rest.get(..wide(len)).ok_or(Status::SGL_LENGTH_INVALID)?;
                Ok((Self { place: Place::Capsule, len }, data))
            }
            _ => Err(Status::SGL_TYPE_INVALID),
        }
    }
}

/// A part of one command's data.
#[derive(Clone, Copy)]
pub(crate) struct Part {
    pub cid: u16,
    pub host: HostBuffer,
    pub offset: u32,
}

pub(crate) trait Mover {
    /// Whether the host's buffers are reached by RDMA.
    const KEYED: bool;

    /// Whether some data and a completion can be sent.
    fn has_room(&self) -> bool;
    fn complete(&mut self, completion: Completion, host: HostBuffer);
    /// The last data comes with the completion, which NVMe/TCP replaces by its SUCCESS flag if it is `implied`.
    fn send(&mut self, part: Part, data: Data, completion: Option<Completion>, implied: bool);
    /// Reads `len` bytes into `buffer`, which comes back with `handle`. Not called for a stream.
    fn fetch(&mut self, part: Part, len: u32, buffer: Buffer, handle: CommandHandle);

    fn as_stream(&mut self) -> Option<&mut dyn StreamMover> {
        None
    }
}

/// A transport that can also move data without a buffer.
pub(crate) trait StreamMover {
    /// The most that can be copied now. While the mover has room, it is not zero.
    fn room_for_copy(&self) -> u32;
    /// As [`Mover::send`].
    fn send_copy(&mut self, part: Part, bytes: &[u8], completion: Option<Completion>, implied: bool);
    /// Sends an R2T.
    fn request_data(&mut self, part: Part, len: u32, handle: CommandHandle);
}
