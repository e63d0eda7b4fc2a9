//! NVMe over Fabrics: one [`Queue`] for each connection, with two data movers.
//!
//! A queue runs I/O commands on its data core, and passes admin commands to the control core as [`Request`]s. Nothing
//! here does I/O or reads a clock.

mod mover;
mod queue;
pub mod rdma;
pub mod tcp;
pub mod wire;

pub use queue::{Notice, Queue, QueueParameters, Request, Settings, max_tasks};
