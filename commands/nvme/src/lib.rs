//! What an NVMe command means, whichever fabric brought it.
//!
//! A [`Controller`] answers admin commands on the control core. A [`Task`] runs one I/O command on a data core.
//! The layouts of commands and their data are in [`wire`].

mod connect;
mod controller;
pub mod dhchap;
mod error_log;
mod io;
mod ranges;
mod reservations;
mod status;
mod task;
pub mod wire;

pub use connect::{CONNECT_DATA_BYTES, Connect, Field};
pub use controller::{Answer, Change, Controller, DiscoveredPath, Fabric, Reply, Subsystem, Transport};
pub use error_log::ErrorLog;
pub use io::{Namespace, Namespaces, Work};
pub use status::Status;
pub use task::{Action, Task};
pub use tiderace_settings::{DISCOVERY_NQN, MAX_NSID, SubsystemLabels};
pub use wire::command::{COMMAND_BYTES, Command, Completion, opcode};

/// The most data that comes in a command's own capsule.
pub const MAX_CAPSULE_DATA_BYTES: u32 = 8192;
/// Of a fused Compare and Write. The first waits where a capsule's data would.
pub const MAX_FUSED_BYTES: u32 = MAX_CAPSULE_DATA_BYTES;
/// A keyed SGL cannot describe twice this.
pub const MAX_TRANSFER_BYTES: u32 = 8 << 20;
/// The least that the standard allows, and all that hosts ask for.
pub const ADMIN_QUEUE_ENTRIES: u16 = 32;
pub const MAX_IO_QUEUES: u16 = 128;
