//! What SRP keeps for a task.

use tiderace_bdev::{CommandHandle, Storage};
use tiderace_reactor::Buffer;
use tiderace_scsi::TransportState;

use crate::descriptor::{Cursor, Segment};
use crate::wire::Tag;

/// Where a task's data comes from or goes.
pub(super) enum HostBuffer {
    /// Any table is in the task's staging buffer.
    Remote(Cursor),
    /// The data is in the task's staging buffer.
    Immediate,
    /// The host has the table. It is fetched through a pool buffer, before the task takes any other.
    AwaitingTable { table: Segment, total: u32, has_requested_buffer: bool, buffer: Option<Buffer> },
}

pub(super) struct Transfer {
    pub tag: Tag,
    pub host: HostBuffer,
    /// The chunks, or the table, that RDMA READs are fetching.
    pub open_fetches: u16,
}

/// The response to a task management request.
pub(super) struct ManagementResponse {
    pub tag: Tag,
    pub rsp_code: u8,
}

impl TransportState for Transfer {
    type Tag = Tag;
    type Response = ManagementResponse;
    const NEXUS_SPANS_CONNECTIONS: bool = true;

    fn tag(&self) -> Tag {
        self.tag
    }

    #[inline]
    fn open_fetches(&self) -> u16 {
        self.open_fetches
    }

    fn release_buffers(&mut self, handle: CommandHandle, storage: &mut Storage) {
        if let HostBuffer::AwaitingTable { has_requested_buffer: true, buffer, .. } = &mut self.host {
            storage.cancel_waits(|other| other == handle);
            if let Some(buffer) = buffer.take() {
                storage.pool.give(buffer);
            }
        }
    }
}
