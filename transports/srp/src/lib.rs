//! The SCSI RDMA Protocol, over the RDMA connection manager.
//!
//! A [`Login`] travels in the connection request, and is answered on the control core. The [`Channel`] that it opens
//! runs on a data core. Neither does I/O or reads a clock, and neither knows how a connection is made or destroyed.

mod channel;
mod descriptor;
mod iu;
mod login;
mod wire;

pub use channel::{Channel, Request, Settings};
pub use descriptor::DescriptorCounts;
pub use login::{Login, OldChannels, Rejection, target_port};
pub use tiderace_settings::PortId;
