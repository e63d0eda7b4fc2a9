//! What a queue keeps for each open command.

use tiderace_bdev::CommandHandle;
use tiderace_nvme::Status;
use tiderace_reactor::Buffer;

use super::admin::AdminTask;
use super::fused::Fuse;
use crate::mover::HostBuffer;

#[expect(clippy::large_enum_variant, reason = "a box would be an allocation for each I/O")]
pub(super) enum Work {
    Io(tiderace_nvme::Task),
    Admin(Box<AdminTask>),
}

/// Data that the host has been asked for.
pub(super) struct Fetch {
    pub offset: u32,
    pub len: u32,
    /// `None` while a card has the buffer, and for an admin command in a stream, which takes none.
    pub buffer: Option<Buffer>,
    /// Of data that comes in the stream.
    pub received: u32,
    /// What the command ends with once the data is here, if that is of no use.
    pub failure: Option<Status>,
}

pub(super) struct Entry {
    pub handle: CommandHandle,
    pub cid: u16,
    pub nsid: u32,
    pub host: HostBuffer,
    pub work: Work,
    pub fetch: Option<Fetch>,
    pub fuse: Fuse,
}

impl AsRef<CommandHandle> for Entry {
    #[inline]
    fn as_ref(&self) -> &CommandHandle {
        &self.handle
    }
}
