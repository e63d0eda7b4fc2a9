//! The program: command line, configuration and the control core.

pub mod cli;
pub mod config;
pub mod paths;
pub mod rpc;
pub mod state;
pub mod text;
