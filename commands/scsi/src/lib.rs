//! A SCSI disk (SPC-4, SBC-3): what each command means. No sockets, verbs or clock.
//!
//! A [`Nexus`] is one host's view of a target. It decodes a CDB into a [`Command`], which runs as a [`Task`] in the
//! connection's [`TaskManager`]. A transport only moves the bytes that the task asks for, and carries task management
//! requests and responses.
//!
//! A command passes through `opcodes` (which one it is), `decode` (its checks) and, if it has a reply or a parameter
//! list, `execute`. Those call the file for its family of commands, such as `block` or `mode`. Layouts are in [`wire`].

mod block;
mod cdb;
mod command;
mod copy;
mod decode;
mod execute;
mod handover;
mod hold;
mod inquiry;
mod lun;
mod maintenance;
mod mode;
mod neighbours;
mod nexus;
mod opcodes;
mod provisioning;
mod reply;
mod reports;
mod reservations;
mod sense;
mod task;
mod task_manager;
mod task_set;
#[cfg(test)]
mod tests;
mod transport;
pub mod wire;

pub use block::MAX_TRANSFER_BYTES;
pub use cdb::Cdb;
pub use command::{Buffers, Command};
pub use hold::Lineage;
pub use lun::{Lun, Unit};
pub use nexus::{Nexus, TargetPort};
pub use sense::{Sense, Status};
pub use task::{Action, Outcome, Residual, Task};
pub use task_manager::{Broadcast, Function, ServiceResponse, TaskManager};
pub use task_set::{Attribute, Entry};
pub use transport::{FlowControl, Place, TransportState};
