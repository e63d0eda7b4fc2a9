//! What a login needs to know of the configuration.

use std::net::SocketAddr;

use tiderace_scsi::Unit;
use tiderace_settings::Account;

use crate::parameters::Transport;

/// What the configuration says, as seen from one connection.
pub trait Directory {
    /// Those that would count for this initiator at this target, or for discovery, each with its name.
    fn accounts(&self, initiator: &str, target: Option<&str>) -> Vec<(String, Account)>;
    /// The target's portal group tag here, if that is not the portal's own.
    fn tag(&self, _target: &str) -> Option<u16> {
        None
    }
    /// Unpredictable bytes.
    fn random(&self) -> [u8; 33];
    /// `proven` are the names of the accounts that it has authenticated as.
    fn admit(&self, initiator: &str, target: &str, proven: &[String]) -> Result<Admission, Refusal>;
    fn discover(&self, initiator: &str) -> Vec<DiscoveredTarget>;
    fn has_session(&self, handle: u16) -> bool;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Admission {
    /// The target's index.
    pub target: u16,
    pub units: Vec<Unit>,
    /// The ids of all of its ports.
    pub ports: Vec<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    NoSuchTarget,
    NotAllowed,
    Drained,
}

/// Where a connection came in.
#[derive(Clone, Copy, Debug)]
pub struct Portal {
    pub transport: Transport,
    pub group: u16,
    pub window: u16,
}

/// A second normal session with the same id replaces the first. Names are in lower case.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SessionId {
    pub initiator: String,
    pub isid: [u8; 6],
    /// `None` for discovery.
    pub target: Option<String>,
    pub group: u16,
}

/// A target, as one host may see it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DiscoveredTarget {
    pub name: String,
    /// Each with its portal group tag.
    pub addresses: Vec<(SocketAddr, u16)>,
}
