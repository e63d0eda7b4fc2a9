//! An iSCSI connection, which is a whole session. The names are those of RFC 7143.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Bytes;

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct IscsiConnection {
    pub session: IscsiSession,
    pub login: IscsiLogin,
    /// Once it has logged in to a target.
    pub nexus: Option<Nexus>,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct IscsiSession {
    pub cid: u16,
    pub exp_cmd_sn: u32,
    pub stat_sn: u32,
    pub has_unanswered_ping: bool,
    /// When the host last showed that it is alive.
    pub heard_at_ns: u64,
    /// How long its next command may have waited, unless that acknowledges a later status.
    pub input_delay_ns: u64,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct IscsiLogin {
    pub tsih: u16,
    /// How many commands the host may have open.
    pub window: u16,
    /// That of the next request, by its number on the wire. `None` before the first.
    pub stage: Option<u8>,
    pub id: Option<IscsiSessionId>,
    pub security: IscsiSecurity,
    pub parameters: IscsiParameters,
    /// We have declared our MaxRecvDataSegmentLength.
    pub has_declared_segment: bool,
    /// The start of a login or text request that has further PDUs.
    pub request_so_far: Bytes,
    /// What the host has yet to fetch of a text response.
    pub unsent_response: Bytes,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct IscsiSessionId {
    pub initiator: String,
    pub isid: [u8; 6],
    /// `None` for discovery.
    pub target: Option<String>,
    pub portal_group_tag: u16,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum IscsiSecurity {
    Open,
    ChapChosen,
    Challenged { chap_a: u32, chap_i: u8, chap_c: Bytes },
    Passed,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct IscsiParameters {
    pub header_digest: bool,
    pub data_digest: bool,
    /// The initiator's.
    pub max_recv_data_segment_length: u32,
    pub max_burst_length: u32,
    pub first_burst_length: u32,
    pub initial_r2t: bool,
    pub immediate_data: bool,
}

/// What SCSI keeps for an I_T nexus.
#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Nexus {
    /// All of its logical units, in order.
    pub units: Vec<UnitRun>,
    pub lineage: Lineage,
    /// The last step of the host's scan.
    pub scanned_at_ns: u64,
    /// What RECEIVE COPY RESULTS reports, by list identifier, as its bytes on the wire.
    pub copy_results: BTreeMap<u8, Bytes>,
}

/// Logical units that follow each other in the host's list, and are in the same state.
#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct UnitRun {
    pub first_lun: u16,
    pub count: usize,
    pub conditions: Vec<UnitCondition>,
}

/// A pending unit attention, or a hold with the steps of the scan that is ending it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum UnitCondition {
    PowerOn,
    Reset,
    RegistrationPreempted,
    ReservationPreempted,
    ReservationReleased,
    ModeParametersChanged,
    CapacityChanged,
    PathsChanged,
    LunsChanged,
    Held,
    Listed,
    Inquired,
    Measured,
}

/// Whether the session goes on with the devices of an earlier one.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Lineage {
    Resumed,
    Undecided,
    Fresh,
}
