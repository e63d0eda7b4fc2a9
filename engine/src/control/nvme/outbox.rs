//! What NVMe's controllers and logins need of the rest of the control core.

use std::collections::VecDeque;

use tiderace_bdev::CommandHandle;
use tiderace_nvme::Reply;
use tiderace_nvmf::Notice;
use tiderace_reactor::Cause;

use crate::control::ids::ConnectionId;
use crate::control::volumes::ChangeRequest;

/// Take all after each call, and carry them out in order.
pub(in crate::control) enum Output {
    Notify(ConnectionId, Box<Notice>),
    Close(ConnectionId, Cause),
    /// Of the volume with this slot.
    ChangePolicy(u16, ChangeRequest),
    /// The host of this admin queue has rediscovered a namespace that it was held off.
    Rediscovered(ConnectionId),
    QueuesGranted {
        admin: ConnectionId,
        wanted: u16,
        granted: u16,
    },
}

#[derive(Default)]
pub(super) struct Outbox(VecDeque<Output>);

impl Outbox {
    pub fn next(&mut self) -> Option<Output> {
        self.0.pop_front()
    }

    pub fn push(&mut self, output: Output) {
        self.0.push_back(output);
    }

    pub fn notify(&mut self, queue: ConnectionId, notice: Notice) {
        self.push(Output::Notify(queue, Box::new(notice)));
    }

    pub fn reply(&mut self, queue: ConnectionId, handle: CommandHandle, reply: Reply) {
        self.notify(queue, Notice::Reply(handle, Some(reply)));
    }
}
