//! TCP listeners and byte streams. No storage protocol.

mod network;
mod stream;

pub use network::{Accepted, KernelNetwork, Network};
pub use stream::{Inbound, Outbound, Stream};
