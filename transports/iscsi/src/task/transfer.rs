//! What iSCSI keeps for a task.

use tiderace_bdev::{CommandHandle, Storage};
use tiderace_scsi::{Lun, TransportState};

use super::sequence::Sequence;
use crate::mover::RemoteBuffers;

pub(crate) struct Transfer {
    /// The initiator task tag.
    pub(super) tag: u32,
    pub(super) lun: Lun,
    /// The next DataSN or R2TSN.
    pub(super) data_sn: u32,
    pub(super) remote: RemoteBuffers,
    /// Bytes that came without being asked for.
    pub(super) unsolicited: u32,
    /// The end of those lies inside a block, and is kept in a staging buffer.
    pub(super) has_partial_block: bool,
    /// Write data that the initiator is sending, or is about to be asked for.
    pub(super) sequence: Option<Sequence>,
    /// The job's fetches that RDMA READs are completing.
    pub(super) open_fetches: u16,
}

/// A response that may leave only when the tasks that its request has aborted are over.
#[derive(Clone, Copy)]
pub(crate) enum QueuedResponse {
    TaskManagement { task_tag: u32, response: u8 },
    Logout { task_tag: u32, response: u8 },
}

impl TransportState for Transfer {
    type Tag = u32;
    type Response = QueuedResponse;
    const NEXUS_SPANS_CONNECTIONS: bool = false;

    fn tag(&self) -> u32 {
        self.tag
    }

    #[inline]
    fn open_fetches(&self) -> u16 {
        self.open_fetches
    }

    fn release_buffers(&mut self, handle: CommandHandle, storage: &mut Storage) {
        if let Some(mut sequence) = self.sequence.take() {
            sequence.release_buffer(handle, storage);
        }
    }
}
