//! The files that describe what lies in a pool. Any change to these types needs a new version, and a reader for the old one.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::time::SystemTime;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tiderace_bdev::Geometry;
use uuid::Uuid;

use crate::state::BLOCK_SIZES;

const VERSION: u64 = 1;
/// Far more than any of them has.
const MAX_FILE_BYTES: u64 = 64 << 10;
pub const POOL_FILE: &str = "pool.json";
pub(super) const RECORD_FILE: &str = "volume.json";
pub(super) const PENDING_FILE: &str = "pending.json";

/// `pool.json` has only its version.
#[derive(Deserialize, Serialize)]
pub(super) struct PoolFile {}

/// What a volume or snapshot needs beside its data.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Record {
    pub uuid: Uuid,
    pub block_size: u32,
    /// That of what it is a copy of, which may have been a device.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub physical_block_size: Option<u32>,
    /// RFC 3339, in UTC. For a snapshot it is the instant that it holds.
    pub created: String,
    /// The snapshot that a volume was cloned from, in lower case.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cloned_from: Option<String>,
    /// The snapshot that a volume was last restored from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restored_from: Option<Uuid>,
    /// How often it has been moved. Of two folders with one uuid, the one with fewer has old data.
    #[serde(default)]
    pub moves: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<SnapshotRecord>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct SnapshotRecord {
    /// As it was typed. Its folder has it in lower case.
    pub name: String,
    pub bytes: u64,
    /// The same in all snapshots that were taken together.
    pub instant: Uuid,
    pub shares_blocks: bool,
}

/// Lies in a folder that is whole, for as long as a step elsewhere has yet to say whether it stays.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Pending {
    /// A new volume, which stays if the config has it.
    Added,
    /// The copy that a move has made, which stays unless the volume is still where it was.
    Moved,
    /// One of several snapshots, which stays if the last of them, with this instant, is in a pool.
    Grouped { instant: Uuid },
}

impl Record {
    pub fn new(uuid: Uuid, block_size: u32) -> Self {
        Self {
            uuid,
            block_size,
            physical_block_size: None,
            created: Self::now(),
            cloned_from: None,
            restored_from: None,
            moves: 0,
            snapshot: None,
        }
    }

    /// For a copy of a disk that hosts have seen like this.
    pub fn of_geometry(uuid: Uuid, geometry: Geometry) -> Self {
        Self { physical_block_size: Some(geometry.physical_block_size), ..Self::new(uuid, geometry.block_size) }
    }

    /// For a volume that starts with this one's data.
    pub fn for_another_disk(&self) -> Self {
        Self { physical_block_size: self.physical_block_size, ..Self::new(Uuid::new_v4(), self.block_size) }
    }

    pub fn now() -> String {
        humantime::format_rfc3339_millis(SystemTime::now()).to_string()
    }

    /// An error says what is wrong with the file.
    pub fn decode(bytes: &[u8]) -> Result<Self, String> {
        let record: Self = decode(bytes)?;
        let is_physical_size = |size: u32| size.is_power_of_two() && size <= 4096;
        if !BLOCK_SIZES.contains(&record.block_size) || !record.physical_block_size.is_none_or(is_physical_size) {
            return Err("it has no valid block size".into());
        }
        match &record.snapshot {
            Some(it) if it.bytes == 0 || it.bytes >> 63 != 0 || !it.bytes.is_multiple_of(record.block_size.into()) => {
                Err("it has no valid size".into())
            }
            _ => Ok(record),
        }
    }
}

#[derive(Deserialize, Serialize)]
struct Versioned<T> {
    version: u64,
    #[serde(flatten)]
    contents: T,
}

pub(super) fn encode(contents: &impl Serialize) -> Vec<u8> {
    let mut bytes = serde_json::to_vec_pretty(&Versioned { version: VERSION, contents }).expect("no field can fail");
    bytes.push(b'\n');
    bytes
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    // An editor may have put it there.
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let Versioned { version, contents: PoolFile {} } =
        serde_json::from_slice(bytes).map_err(|error| error.to_string())?;
    if version != VERSION {
        return Err(format!("it is in format {version}, and this tiderace reads only format {VERSION}"));
    }
    serde_json::from_slice(bytes).map_err(|error| error.to_string())
}

pub(super) fn read_file(file: &File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// `None` if there is no such file.
pub(super) fn read(path: &Path) -> io::Result<Option<Vec<u8>>> {
    match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        file => read_file(&file?).map(Some),
    }
}
