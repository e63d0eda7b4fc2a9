//! TCP listeners and byte streams. No storage protocol.

mod inbound;
mod network;
mod owner;
mod stream;
mod unread;

pub use inbound::{Admit, Inbound, Spares};
pub use network::{Accepted, KernelListener, KernelNetwork, ListenOptions, Network};
pub use stream::{Outbound, Stream};
