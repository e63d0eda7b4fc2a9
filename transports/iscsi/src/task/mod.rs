//! A session's SCSI tasks: its commands, their write data, and task management.

mod command;
mod data_out;
pub(crate) mod management;
mod sequence;
mod transfer;

pub(crate) use command::{Commands, TaskResources};
pub(crate) use data_out::Delivery;
