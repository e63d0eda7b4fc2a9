//! The program: command line, configuration, and the control and data cores.
//!
//! [`control::Control`] and [`data::DataCore`] reach the outside only through traits, and each has a `turn` that a
//! test can call. [`serve`] gives them threads and the real kernel.

pub mod cli;
pub mod doctor;
pub mod logging;
pub mod paths;
pub mod rpc;
pub mod serve;
pub mod status;
pub mod top;
pub mod udev;
