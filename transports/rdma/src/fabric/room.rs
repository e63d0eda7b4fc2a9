//! How many more connections the fabric can take.

use tiderace_reactor::Cause;

use super::{Fabric, LinkId};
use crate::bounce::BOUNCE_BYTES;
use crate::shared_receives::Shape;
use crate::{Plan, Verbs};

/// Rings are locked in memory before a peer has logged in. This is room for 1,800 connections of the default depth that
/// have receives of their own, and for 50,000 or more that share them.
pub(super) const MAX_RING_BYTES: usize = 2 << 30;

pub const TOO_MANY_LINKS: Cause =
    Cause::Refused("too many RDMA connections; give the target more cores, or its hosts fewer queues");
pub const NO_ROOM_FOR_RINGS: Cause = Cause::Refused(
    "RDMA connections have 2 GiB of message rings already; lower queue_depth, or the hosts' number of queues",
);

impl<V: Verbs> Fabric<V> {
    /// What a connection on this device counts against [`MAX_RING_BYTES`].
    pub(super) fn ring_bytes_of(&self, device: u32, plan: &Plan, shape: Option<Shape>) -> usize {
        let opened = self.devices.get(&device).and_then(|device| device.opened.as_ref());
        let bounce = if opened.is_some_and(|opened| opened.shared_domain.is_none()) { BOUNCE_BYTES } else { 0 };
        plan.send_ring_bytes() + bounce + shape.map_or(plan.receive_ring_bytes(), |shape| shape.window_bytes(plan))
    }

    /// For how many connections with this plan, on this link's device, there are rings.
    pub fn room_in_rings(&self, id: LinkId, plan: &Plan) -> usize {
        let Some(device) = self.links.get(&id).and_then(|link| link.device()) else { return 0 };
        let each = self.ring_bytes_of(device, plan, self.shape_for(device, None, plan));
        MAX_RING_BYTES.saturating_sub(self.ring_bytes) / each.max(1)
    }

    /// How many of those can still be accepted, by every limit of ours and of the card's.
    pub fn room_beside(&self, id: LinkId, plan: &Plan) -> usize {
        let device = self.links.get(&id).and_then(|link| self.devices.get(&link.device()?));
        let queue_pairs = device.and_then(|device| Some(device.ready()?.max_queue_pairs.saturating_sub(device.links)));
        let links = self.settings.max_links.saturating_sub(self.links.len());
        self.room_in_rings(id, plan).min(links).min(queue_pairs.unwrap_or(0))
    }
}
