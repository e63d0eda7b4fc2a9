//! TCP listeners and byte streams. No storage protocol.

mod network;
mod stream;

pub use network::{Accepted, KernelNetwork, ListenOptions, Network};
pub use stream::{Inbound, Outbound, Stream};
