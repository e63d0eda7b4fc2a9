//! The program: its command line, the daemon around the engine, the control socket, `top` and `doctor`.

mod acceptor;
pub mod cli;
pub mod doctor;
pub mod logging;
pub mod paths;
pub mod rpc;
pub mod serve;
pub mod status;
pub mod top;
pub mod udev;
