//! The data cores and the control core.

pub mod control;
pub mod data;
pub mod fan_out;
pub mod numbers;
pub mod room;
pub mod state;
pub mod status;
