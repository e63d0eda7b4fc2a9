//! RDMA devices, connections and their life cycle. No storage protocol.
//!
//! The control core runs a [`Fabric`]: listeners, devices, and the making and destroying of connections, all as jobs
//! for workers. A data core runs [`Queues`] and one [`Endpoint`] for each of its connections. Both are written against
//! [`Verbs`] and [`Cm`], which [`kernel::Kernel`] implements for real cards.

mod bounce;
mod cm;
mod endpoint;
mod fabric;
pub mod kernel;
mod plan;
mod queues;
mod shared_receives;
mod verbs;

pub use cm::{Acceptance, Cm, CmEvent, CmEventKind, CmId, ConnectRequest, Route};
pub use endpoint::{Endpoint, Inbound, Outbound, Retired, WorkId};
pub use fabric::{
    Core, DEFAULT_SHARED_RECEIVES, DeviceStatus, Done, Fabric, Job, LinkId, ListenerSpec, ListenerState,
    NO_ROOM_FOR_RINGS, Offer, Output, Placement, Settings, TOO_MANY_LINKS,
};
pub use plan::Plan;
pub use queues::{Endpoints, QueueGroup, QueueId, Queues};
pub use verbs::{
    AsyncEvent, DeviceInfo, Local, Operation, QpShape, QpState, Receive, Receives, Registered, Remote, SendRequest,
    Verbs, WorkCompletion,
};
