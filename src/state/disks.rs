//! The remembered disks, indexed. No two share a uuid, a backing or a claimed path.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use uuid::Uuid;

use super::format::{Backing, Disk};

#[derive(Clone, Debug, Default)]
pub(super) struct Disks {
    /// Ordered, so that the same disks always encode to the same bytes.
    by_uuid: BTreeMap<Uuid, Disk>,
    by_backing: HashMap<Backing, Uuid>,
    by_claimed_path: HashMap<PathBuf, Uuid>,
}

impl Disks {
    pub fn iter(&self) -> impl Iterator<Item = &Disk> {
        self.by_uuid.values()
    }

    pub fn get(&self, uuid: Uuid) -> Option<&Disk> {
        self.by_uuid.get(&uuid)
    }

    pub fn backed_by(&self, backing: &Backing) -> Option<&Disk> {
        self.get(*self.by_backing.get(backing)?)
    }

    pub fn claimed_at(&self, path: &Path) -> Option<&Disk> {
        self.get(*self.by_claimed_path.get(path)?)
    }

    /// Replaces any disk with the same uuid or backing, and takes the path away from any that claims it.
    pub fn insert(&mut self, disk: Disk) {
        self.remove(disk.uuid);
        if let Some(&replaced) = self.by_backing.get(&disk.backing) {
            self.remove(replaced);
        }
        if let Some(claim) = &disk.volume
            && let Some(previous) = self.by_claimed_path.insert(claim.path.0.clone(), disk.uuid)
            && let Some(previous) = self.by_uuid.get_mut(&previous)
        {
            previous.volume = None;
        }
        self.by_backing.insert(disk.backing.clone(), disk.uuid);
        self.by_uuid.insert(disk.uuid, disk);
    }

    fn remove(&mut self, uuid: Uuid) {
        let Some(disk) = self.by_uuid.remove(&uuid) else { return };
        self.by_backing.remove(&disk.backing);
        if let Some(claim) = disk.volume {
            self.by_claimed_path.remove(&claim.path.0);
        }
    }
}
