//! An NVMe/TCP connection, which is one queue. An admin queue has its controller with it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Bytes;

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct NvmeConnection {
    /// `None` before its ICReq.
    pub tcp: Option<NvmeTcp>,
    /// Of its submission queue.
    pub head: u16,
    /// The most that an I/O queue may have.
    pub max_entries: u16,
    pub connect: Option<NvmeConnect>,
    /// It has been admitted to its controller. Otherwise one that has a Connect must authenticate.
    pub is_open: bool,
    pub authentication: Dhchap,
    pub controller: Option<NvmeController>,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct NvmeTcp {
    pub header_digest: bool,
    pub data_digest: bool,
    /// The PDO of our PDUs.
    pub data_offset: u8,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct NvmeConnect {
    pub queue: u16,
    pub entries: u16,
    pub flow_control: bool,
    pub keep_alive_ms: u32,
    pub controller: u16,
    pub host_id: [u8; 16],
    pub host_nqn: String,
    pub subsystem_nqn: String,
}

/// A DH-HMAC-CHAP transaction.
#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Dhchap {
    pub stage: DhchapStage,
    pub t_id: u16,
    /// What the next Authentication Receive gets.
    pub outgoing: Option<Bytes>,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum DhchapStage {
    Idle,
    Challenged { hash_id: u8, challenge: Bytes, seqnum: u32, exponent: Option<[u8; 32]> },
    Proven { names: Vec<String> },
    AwaitingSuccess2 { names: Vec<String> },
    Failed,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct NvmeController {
    pub state: ControllerState,
    /// The property CC.
    pub configuration: u32,
    /// Its MNAN.
    pub most_namespaces: u32,
    pub ana_changes: u32,
    /// By NSID.
    pub holds: BTreeMap<u32, NamespaceHold>,
    pub features: NvmeFeatures,
    pub events: NvmeEvents,
    pub error_count: u64,
    /// Newest first.
    pub errors: Vec<NvmeError>,
    pub reservation_notification_count: u64,
    /// Those that its host has yet to read, oldest first.
    pub reservation_notifications: Vec<ReservationNotification>,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ControllerState {
    Disabled,
    Ready,
    ShuttingDown,
    ShutDown,
    Failed,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum NamespaceHold {
    Unaware,
    LeftOut,
}

/// As Set Features has left them.
#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct NvmeFeatures {
    pub io_queues: u16,
    pub keep_alive_ms: u32,
    pub volatile_write_cache: bool,
    pub async_event_configuration: u32,
    pub arbitration: u32,
    pub power_management: u32,
    pub write_atomicity: u32,
    pub over_temperature_kelvin: u16,
    pub under_temperature_kelvin: u16,
    /// These two are by NSID.
    pub error_recovery: BTreeMap<u32, u32>,
    pub reservation_notification_masks: BTreeMap<u32, u32>,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct NvmeEvents {
    /// The command identifiers of the open Asynchronous Event Requests.
    pub requests: Vec<u16>,
    pub changed_namespaces: Vec<u32>,
    /// For the list of namespaces, or for the discovery log.
    pub list: EventState,
    pub ana: EventState,
    pub health: EventState,
    pub reservations_masked: bool,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum EventState {
    Clear,
    Pending,
    Masked,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct NvmeError {
    pub error_count: u64,
    pub sqid: u16,
    pub cid: u16,
    pub status: u16,
    pub nsid: u32,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct ReservationNotification {
    pub log_page_count: u64,
    pub log_page_type: u8,
    pub nsid: u32,
}
