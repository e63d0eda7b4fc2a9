//! The state file's format. Any change to these types needs a new version, and a reader for the old one.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::StateError;
use super::disks::Disks;

const VERSION: u64 = 1;

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Contents {
    version: u64,
    ports: BTreeMap<String, u16>,
    disks: Vec<Disk>,
}

/// An identity, and the data that it stands for.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Disk {
    pub uuid: Uuid,
    pub backing: Backing,
    /// The volume of a config that last served this file or device.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub volume: Option<Claim>,
}

#[derive(Clone, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Backing {
    /// By volume name, in lower case.
    Ram(String),
    Null(String),
    /// By canonical path.
    File(StoredPath),
    Wwid(String),
    /// A device without a WWID, by the path as it was given: a link to it is steadier than its kernel name.
    Device(StoredPath),
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Claim {
    pub name: String,
    /// As the config gives it, since a missing file has no canonical path.
    pub path: StoredPath,
}

#[derive(Clone, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
#[serde(from = "PathEncoding", into = "PathEncoding")]
pub(super) struct StoredPath(pub PathBuf);

/// JSON strings cannot hold a path that is not UTF-8.
#[derive(Deserialize, Serialize)]
#[serde(untagged)]
enum PathEncoding {
    Text(String),
    Bytes(Vec<u8>),
}

impl From<StoredPath> for PathEncoding {
    fn from(StoredPath(path): StoredPath) -> Self {
        path.to_str().map_or_else(|| Self::Bytes(path.as_os_str().as_bytes().to_vec()), |text| Self::Text(text.into()))
    }
}

impl From<PathEncoding> for StoredPath {
    fn from(encoding: PathEncoding) -> Self {
        Self(match encoding {
            PathEncoding::Text(text) => text.into(),
            PathEncoding::Bytes(bytes) => OsString::from_vec(bytes).into(),
        })
    }
}

pub(super) fn encode(ports: &BTreeMap<String, u16>, disks: &Disks) -> Vec<u8> {
    let contents = Contents { version: VERSION, ports: ports.clone(), disks: disks.iter().cloned().collect() };
    let mut bytes = serde_json::to_vec_pretty(&contents).expect("every key is a string, and no field can fail");
    bytes.push(b'\n');
    bytes
}

pub(super) fn decode(bytes: &[u8], path: &Path) -> Result<(BTreeMap<String, u16>, Disks), StateError> {
    #[derive(Deserialize)]
    struct Header {
        version: std::num::NonZeroU64,
    }

    let damaged = |cause: String| StateError::Damaged { path: path.to_owned(), cause };
    let Header { version } = serde_json::from_slice(bytes).map_err(|error| damaged(error.to_string()))?;
    if version.get() > VERSION {
        return Err(StateError::Newer { path: path.to_owned(), version: version.get() });
    }
    let contents: Contents = serde_json::from_slice(bytes).map_err(|error| damaged(error.to_string()))?;

    let mut port_ids = HashSet::new();
    if let Some(id) = contents.ports.values().find(|&&id| id == 0 || !port_ids.insert(id)) {
        return Err(damaged(format!("port id {id} is zero or repeated")));
    }
    let mut disks = Disks::default();
    for disk in contents.disks {
        if disks.get(disk.uuid).or_else(|| disks.backed_by(&disk.backing)).is_some() {
            return Err(damaged(format!("disk {} repeats a uuid or a backing", disk.uuid)));
        }
        disks.insert(disk);
    }
    Ok((contents.ports, disks))
}
