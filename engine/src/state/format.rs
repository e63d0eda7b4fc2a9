//! The state file's format. Any change to these types needs a new version, and a reader for the old one.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tiderace_bdev::FileOrigin;
use uuid::Uuid;

use super::StateError;
use super::disks::Disks;

const VERSION: u64 = 2;
pub const BLOCK_SIZES: [u32; 4] = [512, 1024, 2048, 4096];

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Contents<D> {
    version: u64,
    ports: BTreeMap<String, u16>,
    disks: Vec<D>,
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
    /// As hosts last saw the file or device. Version 1 had neither these nor the fields below.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub block_size: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file: Option<FileId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub attachment: Option<Attachment>,
    /// Of the first blocks of a device with an `attachment`, while it is closed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checksum: Option<u32>,
    /// Its volume has been taken out of the config, so no other file is a backup of it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub removed: bool,
    /// The file's time of modification, while it is closed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub modified_ns: Option<i64>,
    /// When its volume was taken out. It stands in for `modified_ns` after a crash.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub removed_ns: Option<i64>,
    /// The file was cut short while it was served, and a host's write may have given it its length again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub padded: bool,
    /// Another disk has been served from its path since.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub displaced: bool,
}

impl Disk {
    pub fn new(uuid: Uuid, backing: Backing) -> Self {
        Self {
            uuid,
            backing,
            volume: None,
            block_size: None,
            bytes: None,
            file: None,
            attachment: None,
            checksum: None,
            removed: false,
            modified_ns: None,
            removed_ns: None,
            padded: false,
            displaced: false,
        }
    }
}

/// [`FileOrigin`] describes the fields.
#[derive(Clone, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
#[serde(deny_unknown_fields)]
pub(super) struct FileId {
    device: u64,
    inode: u64,
    birth: Option<String>,
}

impl FileId {
    pub fn of(file: &FileOrigin) -> Self {
        Self { device: file.device, inode: file.inode, birth: file.birth.clone() }
    }

    /// Whatever number its file system has by now.
    pub fn is(&self, file: &FileOrigin) -> bool {
        self.inode == file.inode && self.birth == file.birth
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Attachment {
    pub boot: String,
    pub sequence: String,
}

impl From<tiderace_bdev::Attachment> for Attachment {
    fn from(tiderace_bdev::Attachment { boot, sequence }: tiderace_bdev::Attachment) -> Self {
        Self { boot, sequence }
    }
}

#[derive(Clone, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Backing {
    /// Only version 1 kept RAM's identity.
    Ram(String),
    /// By volume name, in lower case.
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

#[derive(Clone, Debug, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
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
    to_json(&Contents { version: VERSION, ports: ports.clone(), disks: disks.iter().collect() })
}

pub(super) fn to_json(contents: &impl Serialize) -> Vec<u8> {
    let mut bytes = serde_json::to_vec_pretty(contents).expect("every key is a string, and no field can fail");
    bytes.push(b'\n');
    bytes
}

/// Gives the file's version, unless that is past `newest`.
pub(super) fn check_version(bytes: &[u8], path: &Path, newest: u64) -> Result<u64, StateError> {
    #[derive(Deserialize)]
    struct Header {
        version: std::num::NonZeroU64,
    }
    let damaged = |error: serde_json::Error| StateError::Damaged { path: path.to_owned(), cause: error.to_string() };
    let version = serde_json::from_slice::<Header>(bytes).map_err(damaged)?.version.get();
    if version > newest { Err(StateError::Newer { path: path.to_owned(), version }) } else { Ok(version) }
}

pub(super) fn decode(bytes: &[u8], path: &Path) -> Result<(BTreeMap<String, u16>, Disks), StateError> {
    let version = check_version(bytes, path, VERSION)?;
    let damaged = |cause: String| StateError::Damaged { path: path.to_owned(), cause };
    let contents: Contents<Disk> = serde_json::from_slice(bytes).map_err(|error| damaged(error.to_string()))?;

    let mut port_ids = HashSet::new();
    if let Some(id) = contents.ports.values().find(|&&id| id == 0 || !port_ids.insert(id)) {
        return Err(damaged(format!("port id {id} is zero or repeated")));
    }
    let mut disks = Disks::default();
    for mut disk in contents.disks {
        if version == 1 && !matches!(disk.backing, Backing::Ram(_) | Backing::Null(_)) {
            // Its default, on any device. A config that set another still does.
            disk.block_size = Some(512);
        }
        if disk.block_size.is_some_and(|size| !BLOCK_SIZES.contains(&size)) {
            return Err(damaged(format!("disk {} has no valid block size", disk.uuid)));
        }
        if disks.get(disk.uuid).or_else(|| disks.backed_by(&disk.backing, disk.displaced)).is_some() {
            return Err(damaged(format!("disk {} repeats a uuid or a backing", disk.uuid)));
        }
        disks.insert(disk);
    }
    Ok((contents.ports, disks))
}
