//! The shape of a connection.

use tiderace_reactor::wide;

/// A protocol chooses it.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The most messages that its host may have sent, and we not yet taken.
    pub receives: u32,
    /// At most [`Self::LONGEST_RECEIVE_BYTES`].
    pub receive_bytes: u32,
    /// The length of the send queue, from [`Self::sends_for`].
    pub sends: u32,
    /// Each send has a slot of this size for its message.
    pub send_bytes: u32,
    /// One message at a time may be as long as this.
    pub long_send_bytes: u32,
    /// The length of a command's usual response, which is sent inline where the card can.
    pub response_bytes: u32,
    /// The private data of the accept.
    pub reply: Vec<u8>,
}

impl Plan {
    /// Slots start on cache lines.
    pub const SLOT_ALIGNMENT: u32 = 64;
    /// 8 KiB of data, behind the headers of any protocol.
    pub const LONGEST_RECEIVE_BYTES: u32 = 8192 + 2 * Self::SLOT_ALIGNMENT;
    /// The send queue is most of what an idle connection costs, and holds a request only for its time on the wire.
    /// Drivers add one entry and round up to a power of two.
    pub(crate) const MAX_SENDS: u32 = 127;

    /// Room for each command's data and response, and for a long transfer beside them, within our limit and the card's.
    pub fn sends_for(commands: u32, max_work_requests: u32) -> u32 {
        (2 * commands + 32).min(Self::MAX_SENDS).min(max_work_requests)
    }

    pub(crate) fn receive_ring_bytes(&self) -> usize {
        wide(self.receives) * wide(self.receive_bytes)
    }

    pub(crate) fn send_ring_bytes(&self) -> usize {
        wide(self.sends) * wide(self.send_bytes) + wide(self.long_send_bytes)
    }
}
