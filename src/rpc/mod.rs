//! JSON-RPC 2.0 on a private Unix socket, one message to a line.

mod budget;
mod client;
mod protocol;
mod server;
mod socket;
mod stream;
#[cfg(test)]
mod tests;

pub use client::{CallError, call, call_patiently, call_to_change};
pub use protocol::{Answer, ErrorCode, RpcError};
pub use server::{Server, Service};
pub use socket::SocketError;
