//! TCP listeners and byte streams, in the clear or in TLS. No storage protocol.

mod inbound;
mod network;
mod owner;
mod stream;
mod tls;
mod unread;

pub use inbound::{Admit, Inbound, Spares};
pub use network::{Accepted, KernelListener, KernelNetwork, ListenOptions, Network};
pub use stream::{Outbound, Stream, judge_errno};
