//! What the volumes need of the rest of the control core.

use std::sync::Arc;

use tiderace_bdev::{CommandHandle, ControlReply, PolicyEvent};

use super::disks::DiskJob;
use crate::control::event_log::Event;
use crate::control::ids::ConnectionId;

/// Take all after each call.
pub(in crate::control) enum Output {
    Work(DiskJob),
    Event(Event),
    /// For every NVMe controller.
    Changed(VolumeChange),
    /// To a change that an NVMe admin command has asked for.
    AdminReply {
        queue: ConnectionId,
        handle: CommandHandle,
        reply: ControlReply,
    },
}

/// What NVMe controllers must be told of the volume with this slot.
pub(in crate::control) enum VolumeChange {
    Returned(u16),
    PathsChanged(u16),
    Policy(u16, Arc<PolicyEvent>),
}
