//! The plain values that a config holds and the data path acts on. They are here so that neither needs the other.

mod credentials;
mod names;
mod volume;

pub use credentials::{Account, Credential, Key, Keys, TlsKey};
pub use names::{DISCOVERY_NQN, MAX_NAME_BYTES, MAX_NSID, PortId, SubsystemLabels};
pub use volume::{Designator, Labels, PathState, Rates};
