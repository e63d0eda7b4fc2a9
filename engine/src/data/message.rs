//! What the control core and a data core say to each other.
//!
//! A connection is named by its slot. The control core gives a slot out again only after [`FromCore::Closed`], and
//! messages keep their order, so none can reach a slot's next connection.

use std::sync::Arc;

use tiderace_bdev::{
    ControlReply, ControlRequest, DiskFault, Limits, Policy, PolicyEvent, Slot, SlowCommand, StorageStats, Traffic,
    Volume, VolumeCounters, VolumeLatency,
};
use tiderace_rdma::{QueueGroup, QueueId, Verbs};
use tiderace_reactor::{Buffer, Cause, LoopStats, Time};
use tiderace_srp::DescriptorCounts;

use super::UnreadBudget;
use super::{Connection, Notice, Request};

pub enum ToCore<V: Verbs> {
    Attach(u16, Box<Connection<V>>),
    Notify(u16, Notice),
    Close(u16, Cause),
    /// Finish each connection's open commands, tell its host, and close it.
    Stop,
    /// Abort all commands for these volumes, which are in order. `by` is the asking connection, if it is here.
    /// To be answered with [`FromCore::Reset`].
    Reset {
        round: u64,
        volumes: Arc<[u16]>,
        by: Option<u16>,
    },
    /// This connection's queue pair has been put in error.
    Stopped(u16),
    /// Both connections serve one host's session, and get one share of the buffers.
    ShareBuffers {
        slot: u16,
        with: u16,
    },
    AttachGroup(Box<QueueGroup<V>>),
    DetachGroup(QueueId),
    /// Buffers that a card can no longer touch go back to the pool.
    Release(Vec<Buffer>),
    /// The volume has gone offline, or is back. To be answered with [`FromCore::Replaced`].
    Replace {
        index: u16,
        volume: Arc<Volume>,
        /// Its disk is only opened afresh, and hosts need know nothing of it.
        is_seamless: bool,
    },
    /// A new volume gets this slot.
    Install(u16, Box<Slot>),
    /// The same data, in another size.
    Reshape(u16, Arc<Volume>),
    /// `None` while no limit on I/O is set.
    Limits(Option<Arc<Limits>>),
    /// Asks for [`FromCore::InForce`], to learn that every earlier message has taken effect.
    Confirm(u64),
    /// To be answered with [`FromCore::InForce`].
    Policy {
        round: u64,
        volume: u16,
        policy: Arc<Policy>,
        event: Arc<PolicyEvent>,
    },
    /// For the control request with this number.
    ControlReply(u32, ControlReply),
    /// Of a volume that is about to be closed. To be answered with [`FromCore::Flushed`].
    Flush(u16),
    /// To be filled in and sent back.
    Report(Box<Report>),
    /// For an upgrade: finish the open commands, and take no new one. To be answered with [`FromCore::AtRest`], or at
    /// the time `until` with [`FromCore::Restless`]. It may come again, to learn whether the core is still at rest.
    Pause {
        round: u64,
        until: Time,
        budget: Arc<UnreadBudget>,
    },
    /// For a core that is at rest. The list has room for its TCP connections, and comes back in [`FromCore::Detached`].
    Detach(Detached<V>),
    /// The pause is over, and these are the core's again.
    Resume(Detached<V>),
}

/// Connections that are at rest, each with its slot.
pub type Detached<V> = Vec<(u16, Box<Connection<V>>)>;

/// What keeps a core from coming to rest.
#[derive(Clone, Copy)]
pub enum Obstacle {
    /// The slowest, if any has requests.
    Disk {
        volume: Option<u16>,
    },
    Commands {
        connection: u16,
        volume: Option<u16>,
    },
    /// The pause's [`UnreadBudget`] is used up. The culprit is a connection that keeps a large part of it.
    Unread {
        most_bytes: u64,
        culprit: Option<u16>,
    },
}

pub enum FromCore<V: Verbs> {
    /// An RDMA connection's receives are posted.
    Attached(u16),
    Request(u16, Request),
    ControlRequest(u16, ControlRequest),
    Slow(u16, SlowCommand),
    /// The policy or the config of this round is in force on the core.
    InForce(u64),
    /// The connection's commands are dropped, and it posts nothing more.
    Closing(u16, Cause),
    /// It has drained, or its deadline has passed. It is freed off the data core.
    Closed(u16, Box<Connection<V>>),
    Reset {
        round: u64,
    },
    GroupFailed(QueueId),
    /// Whether its shared receive queue may have lost so many receives that no more connections should join it.
    GroupWear(QueueId, bool),
    /// It is freed off the data core.
    GroupDetached(Box<QueueGroup<V>>),
    /// The core has no request in what the volume was, and no reference to it.
    Replaced(u16),
    DiskFault(DiskFault),
    Flushed {
        volume: u16,
        durable: bool,
    },
    Report(Box<Report>),
    /// No connection has an open command, and no request is in a disk.
    AtRest(u64),
    Restless(u64, Obstacle),
    Detached(Detached<V>),
}

#[derive(Clone, Debug)]
pub struct Report {
    pub turns: LoopStats,
    pub storage: Option<StorageStats>,
    pub descriptors: DescriptorCounts,
    /// Has room for every volume.
    pub volumes: Vec<VolumeCounters>,
    /// Sorted by slot. It has room for every volume, but holds only those that the core has read or written.
    pub latencies: Vec<(u16, VolumeLatency)>,
    /// By slot, with room for every one.
    pub connections: Vec<(u16, Traffic)>,
}

impl Report {
    pub fn blank(volumes: usize, connections: usize) -> Box<Self> {
        Box::new(Self {
            turns: LoopStats::default(),
            storage: None,
            descriptors: DescriptorCounts::default(),
            volumes: Vec::with_capacity(volumes),
            latencies: Vec::with_capacity(volumes),
            connections: Vec::with_capacity(connections),
        })
    }
}
