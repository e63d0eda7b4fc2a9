//! What targets and hosts are called.

use std::fmt;

/// Of an iSCSI name (RFC 7143, 4.2.7.1), and of an NQN.
pub const MAX_NAME_BYTES: usize = 223;
pub const DISCOVERY_NQN: &str = "nqn.2014-08.org.nvmexpress.discovery";
/// Every controller reports this as its highest, so that masks give nothing away. Linux asks for a list.
pub const MAX_NSID: u32 = 65_536;

/// What an NVMe subsystem calls itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SubsystemLabels {
    pub serial: String,
    pub model: String,
}

/// An SRP initiator's or a target's port identifier: an extension, then a GUID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PortId(pub u128);

impl PortId {
    pub fn extension(self) -> u64 {
        (self.0 >> 64) as u64
    }

    pub fn guid(self) -> u64 {
        (self.0 & 0xffff_ffff_ffff_ffff) as u64
    }
}

/// As an `allow` list has it.
impl fmt::Display for PortId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "srp:{:032x}", self.0)
    }
}
