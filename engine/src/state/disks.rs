//! The remembered disks, indexed. No two share a uuid or a claimed path, and a backing has one disk and one that it displaced.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use uuid::Uuid;

use super::format::{Backing, Disk, FileId};
use super::{StateError, folder};

#[derive(Clone, Debug, Default)]
pub struct Disks {
    /// Ordered, so that the same disks always encode to the same bytes.
    by_uuid: BTreeMap<Uuid, Disk>,
    /// With whether the disk is displaced.
    by_backing: HashMap<(Backing, bool), Uuid>,
    by_claimed_path: HashMap<PathBuf, Uuid>,
    by_file: HashMap<FileId, Uuid>,
}

/// A block device that a config has a volume on.
pub struct ServedDevice<'a> {
    pub volume: &'a str,
    pub path: &'a Path,
    pub wwid: Option<&'a str>,
}

impl Disks {
    /// Those of a state folder, which another process may hold. This changes nothing there.
    pub fn read(dir: &Path) -> Result<Self, StateError> {
        folder::load(dir).map(|(_, disks)| disks)
    }

    pub fn served_devices(&self) -> impl Iterator<Item = ServedDevice<'_>> {
        self.iter().filter_map(|disk| {
            let wwid = match &disk.backing {
                Backing::Wwid(wwid) => Some(wwid.as_str()),
                Backing::Device(_) => None,
                Backing::Ram(_) | Backing::Null(_) | Backing::File(_) => return None,
            };
            disk.volume.as_ref().map(|claim| ServedDevice { volume: &claim.name, path: &claim.path.0, wwid })
        })
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Disk> {
        self.by_uuid.values()
    }

    pub(super) fn get(&self, uuid: Uuid) -> Option<&Disk> {
        self.by_uuid.get(&uuid)
    }

    pub(super) fn backed_by(&self, backing: &Backing, displaced: bool) -> Option<&Disk> {
        self.get(*self.by_backing.get(&(backing.clone(), displaced))?)
    }

    pub(super) fn claimed_at(&self, path: &Path) -> Option<&Disk> {
        self.get(*self.by_claimed_path.get(path)?)
    }

    pub(super) fn with_file(&self, file: &FileId) -> Option<&Disk> {
        self.get(*self.by_file.get(file)?)
    }

    /// Replaces any disk with the same uuid or backing, and takes the path away from any that claims it.
    ///
    /// A file that was at the same path is kept as displaced, since it may have been moved or be under a mount.
    pub(super) fn insert(&mut self, disk: Disk) {
        self.remove(disk.uuid);
        let key = (disk.backing.clone(), disk.displaced);
        if let Some(replaced) = self.by_backing.get(&key).copied().and_then(|uuid| self.remove(uuid))
            && replaced.file.is_some()
            && !replaced.displaced
        {
            self.insert(Disk { volume: None, removed: true, displaced: true, ..replaced });
        }
        if let Some(claim) = &disk.volume
            && let Some(previous) = self.by_claimed_path.insert(claim.path.0.clone(), disk.uuid)
            && let Some(previous) = self.by_uuid.get_mut(&previous)
        {
            previous.volume = None;
            previous.removed = true;
        }
        if let Some(file) = &disk.file {
            self.by_file.insert(file.clone(), disk.uuid);
        }
        self.by_backing.insert(key, disk.uuid);
        self.by_uuid.insert(disk.uuid, disk);
    }

    pub(super) fn remove(&mut self, uuid: Uuid) -> Option<Disk> {
        let disk = self.by_uuid.remove(&uuid)?;
        self.by_backing.remove(&(disk.backing.clone(), disk.displaced));
        if let Some(claim) = &disk.volume {
            self.by_claimed_path.remove(&claim.path.0);
        }
        if let Some(file) = &disk.file
            && self.by_file.get(file) == Some(&uuid)
        {
            self.by_file.remove(file);
        }
        Some(disk)
    }
}
