//! The numbers by which the control core's parts refer to each other's things.

/// Never used twice.
pub(super) type ConnectionId = u64;

/// Names a message to all cores, and comes back in their answers. Never used twice.
pub(super) type Round = u64;
