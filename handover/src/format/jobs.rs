//! Jobs. Only one that is in the middle of its long work is handed over: the upgrade waits for the others.

use std::num::NonZeroU64;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Map, Value};
use uuid::Uuid;

use crate::Bytes;

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct RunningJob {
    pub id: u64,
    pub call: JobCall,
    pub bytes_per_second: Option<NonZeroU64>,
    pub running_for_ms: u64,
    /// Of snapshots: the time that they are of, in RFC 3339.
    pub instant: Option<String>,
    /// Of a restore: the identity that its volume had when it began.
    pub replaced_disk: Option<Uuid>,
    pub copies: Vec<Draft>,
}

/// What a job was asked for.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum JobCall {
    Snapshot {
        names: Vec<String>,
    },
    Clone {
        name: String,
        from: String,
        settings: Map<String, Value>,
        target: Option<String>,
        lun: Option<u16>,
        force: bool,
        generation: Option<u64>,
    },
    Restore {
        snapshot: String,
        force: bool,
    },
    Move {
        volume: String,
        pool: String,
    },
    /// It starts afresh.
    Diff {
        older: String,
        newer: String,
    },
}

/// A copy that is being made.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Draft {
    /// The volume or snapshot that it is a copy of.
    pub source: String,
    pub pool: String,
    /// Its name among that pool's drafts.
    pub folder: Uuid,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Jobs {
    pub last_id: u64,
    pub running: Vec<RunningJob>,
    /// Oldest first.
    pub ended: Vec<EndedJob>,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct CopyProgress {
    pub bytes: u64,
    pub slice_bytes: u64,
    /// A bit for each slice that has yet to be copied, from the lowest bit of the first byte.
    pub pending: Bytes,
    /// In the first pass, the slice from which on the draft holds only zeroes.
    pub untouched_from: Option<u64>,
    pub shares_blocks: bool,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct EndedJob {
    pub id: u64,
    pub kind: String,
    pub subject: String,
    /// `None` if it has ended before its long work.
    pub total_bytes: Option<u64>,
    pub done_bytes: u64,
    pub took_ms: u64,
    pub outcome: JobOutcome,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum JobOutcome {
    /// With the result of its method.
    Done {
        result: Box<RawValue>,
    },
    Failed {
        kind: FailureKind,
        message: String,
    },
}

/// The errors of the control socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FailureKind {
    Unavailable,
    Refused,
    NeedsForce,
    Stale,
    Unfinished,
    Exists,
    NotFound,
    InUse,
    NoSpace,
    Cancelled,
}
