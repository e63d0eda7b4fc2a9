//! What the task manager needs of a SCSI transport protocol.

use tiderace_bdev::{CommandHandle, Storage};

/// What a transport keeps for each task.
pub trait TransportState {
    /// The name by which a host refers to a task.
    type Tag: Copy + PartialEq;
    /// A task management response that is waiting to be sent.
    type Response;
    /// Whether one I_T nexus may have several connections, each with a task manager of its own.
    const NEXUS_SPANS_CONNECTIONS: bool;

    fn tag(&self) -> Self::Tag;
    /// How many chunks are being fetched from the host's buffer by RDMA READ.
    fn open_fetches(&self) -> u16;
    /// The task has been aborted: gives back any buffer that the transport has for it, and ends any wait for one.
    fn release_buffers(&mut self, handle: CommandHandle, storage: &mut Storage);
}

/// What a task counts against.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// iSCSI's command window, or SRP's request limit.
    Window,
    /// The few immediate commands that iSCSI allows beside its window.
    Immediate,
    /// It waits for a slow disk, and has given its place in the window back to the host's other volumes.
    Parked,
}

/// How a transport limits the commands that its host may send.
pub trait FlowControl {
    /// A task has ended, with or without a response.
    fn release(&mut self, place: Place);
    /// Whether the host can send no further command, or soon will not.
    fn is_nearly_closed(&self) -> bool;
    /// How many commands the host may have open, apart from those that are parked.
    fn size(&self) -> usize;
    fn can_park(&self) -> bool;
    /// Moves a task from [`Place::Window`] to [`Place::Parked`].
    fn park(&mut self);
}
