//! What a connection's two halves say to each other.

use tiderace_reactor::Cause;

use crate::parameters::Parameters;
use crate::pdu::Header;
use crate::task::TaskResources;

/// From a session. It has at most one of each kind unanswered.
pub enum Request {
    /// A login or text request, for `Login::handle`.
    Negotiation(Negotiation),
    /// Reset one volume, or all of the session's, for every host; then call `Session::reset_done`.
    Reset(Option<u16>),
    /// Like a reset of all, and also close the target's other sessions.
    ColdReset,
    /// The holds of its nexus have changed. This gets no answer.
    Rediscovered,
}

pub struct Negotiation {
    pub(crate) header: Header,
    pub(crate) data: Vec<u8>,
}

/// The answer to a negotiation. The session fills in its sequence numbers.
pub struct Reply {
    pub(crate) header: Header,
    pub(crate) data: Vec<u8>,
    pub(crate) then: AfterReply,
}

/// What the session does once it has sent a [`Reply`].
pub(crate) enum AfterReply {
    Continue,
    Close(Cause),
    /// The initiator has declared a new limit for the segments that it receives.
    LimitSegments(u32),
    EnterFullFeature(Box<FullFeature>),
}

/// All that a session needs after its login, made ready off the data core.
pub(crate) struct FullFeature {
    pub parameters: Parameters,
    /// `None` for discovery.
    pub target: Option<u16>,
    pub resources: TaskResources,
}
