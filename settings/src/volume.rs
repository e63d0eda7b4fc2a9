//! How a volume is shown to hosts, and how fast it may go.

use schemars::JsonSchema;
use serde::Serialize;

/// What the config sets in place of the usual identifiers, for a disk that hosts know from another target.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Labels {
    pub vendor: Option<String>,
    pub product: Option<String>,
    pub serial: Option<String>,
    /// Of 8 or 16 bytes.
    pub naa: Option<Vec<u8>>,
    /// If there are any, SCSI hosts are shown these alone.
    pub designators: Vec<Designator>,
    /// All zeroes is none.
    pub nguid: Option<[u8; 16]>,
    pub eui64: Option<[u8; 8]>,
}

/// A name of a logical unit in the device identification page (SPC-4, 7.8.6).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Designator {
    pub kind: u8,
    pub bytes: Vec<u8>,
}

impl Designator {
    pub const T10: u8 = 1;
    pub const EUI: u8 = 2;
    pub const NAA: u8 = 3;
}

/// How a port leads to a volume.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum PathState {
    #[default]
    Optimized,
    NonOptimized,
    /// It serves settings and reservations, and no data.
    Standby,
    Unavailable,
}

/// Limits on I/O.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rates {
    pub iops: Option<u64>,
    pub bytes_per_second: Option<u64>,
}
