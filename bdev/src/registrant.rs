//! Who a command comes from, in terms that hold for every protocol and across logins.

use std::fmt;
use std::net::IpAddr;

/// What a reservation belongs to: an I_T nexus of SCSI, or a host of NVMe on all of its controllers.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Registrant {
    Iscsi {
        name: String,
        isid: [u8; 6],
        target: String,
        port: u16,
    },
    /// With an address only where the id has no GUID to tell hosts apart, as on software iWARP.
    Srp {
        id: [u8; 16],
        address: Option<IpAddr>,
        target: String,
        port: u16,
    },
    Nvme {
        id: [u8; 16],
        nqn: String,
    },
}

impl Registrant {
    /// The id of its target port, if it is tied to one.
    pub fn port(&self) -> Option<u16> {
        match self {
            Self::Iscsi { port, .. } | Self::Srp { port, .. } => Some(*port),
            Self::Nvme { .. } => None,
        }
    }

    /// The same initiator at another port of its target.
    pub(crate) fn at(&self, other: u16) -> Self {
        let mut moved = self.clone();
        if let Self::Iscsi { port, .. } | Self::Srp { port, .. } = &mut moved {
            *port = other;
        }
        moved
    }
}

impl fmt::Display for Registrant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let number = |bytes: &[u8]| bytes.iter().fold(0, |number, &byte| number << 8 | u128::from(byte));
        match self {
            Self::Iscsi { name, isid, .. } => write!(f, "{name},i,0x{:012x}", number(isid)),
            Self::Srp { id, .. } => write!(f, "srp:{:032x}", number(id)),
            Self::Nvme { id, nqn } => write!(f, "{nqn},{:032x}", number(id)),
        }
    }
}

/// A registrant on one of its connections.
#[derive(Clone, Debug)]
pub struct Caller {
    pub registrant: Registrant,
    /// The id of the port that it has come through.
    pub port: u16,
    /// Those of all of its target's ports.
    pub ports: Vec<u16>,
}

impl Default for Caller {
    /// Of a connection that reaches no volume.
    fn default() -> Self {
        Self { registrant: Registrant::Nvme { id: [0; 16], nqn: String::new() }, port: 0, ports: Vec::new() }
    }
}
