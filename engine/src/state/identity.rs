//! Gives volumes their uuids, and keeps what is known of their disks up to date for the next [`State::save`].

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use tiderace_bdev::{Geometry, Origin};
use tiderace_config::{Config, Volume};
use uuid::Uuid;

use super::format::{Attachment, Backing, Claim, Disk, FileId, StoredPath};
use super::recall::{self, Offline, is_set_on_another};
use super::{Disks, PooledDisk, PooledDisks, State};

impl State {
    /// As they are now. Later changes do not show in it.
    pub fn disks(&self) -> Arc<Disks> {
        self.disks.clone()
    }

    pub fn pooled(&self) -> Arc<PooledDisks> {
        self.pooled.clone()
    }

    /// For a volume in a pool that is about to be served.
    pub fn note_pooled(&mut self, name: &str, disk: PooledDisk) {
        Arc::make_mut(&mut self.pooled).insert(name, disk);
    }

    /// The same, for one whose file has just been opened, and says how often it has been moved.
    pub fn note_arrival(&mut self, name: &str, disk: PooledDisk, moves: u64) {
        // A file or device that it was moved from holds old data, and must never have this identity again.
        let was_plain = self.disks.get(disk.uuid).is_some();
        if was_plain {
            Arc::make_mut(&mut self.disks).remove(disk.uuid);
            self.ended.push(disk.uuid);
        }
        if moves > 0 {
            Arc::make_mut(&mut self.pooled).note_move(name, disk.clone(), moves, was_plain);
        }
        self.note_pooled(name, disk);
    }

    /// Forgets the moves of volumes that have since been deleted, or whose copy was discarded before it took a write.
    pub fn release_moved(&mut self, is_gone: impl Fn(&Path, &str) -> bool) {
        for uuid in self.pooled.moved_and_gone(is_gone) {
            Arc::make_mut(&mut self.pooled).forget_move(uuid);
        }
    }

    /// For a pool that is open and empty. An empty folder in its place would stand in for nothing.
    pub fn release_pool(&mut self, dir: &Path) {
        if self.pooled.has_served_from(dir) {
            Arc::make_mut(&mut self.pooled).forget_dir(dir);
        }
    }

    fn insert(&mut self, disk: Disk) {
        Arc::make_mut(&mut self.disks).insert(disk);
    }

    fn update(&mut self, uuid: Uuid, change: impl FnOnce(&mut Disk)) {
        if let Some(mut disk) = self.disks.get(uuid).cloned() {
            change(&mut disk);
            self.insert(disk);
        }
    }

    /// For a volume that a driver has just opened. Only a null volume is known to be what it was before.
    pub fn identify_memory(&mut self, config: &Config, volume: &Volume) -> Uuid {
        if volume.starts_blank() {
            return volume.uuid.unwrap_or_else(Uuid::new_v4);
        }
        let backing = Backing::Null(volume.name.to_ascii_lowercase());
        let last = self.disks.backed_by(&backing, false).map(|disk| disk.uuid);
        let uuid =
            volume.uuid.or(last.filter(|&uuid| !is_set_on_another(config, volume, uuid))).unwrap_or_else(Uuid::new_v4);
        self.insert(Disk::new(uuid, backing));
        uuid
    }

    /// For a file or device that is open, and about to be served with this geometry.
    pub fn identify(
        &mut self,
        config: &Config,
        volume: &Volume,
        origin: &Origin,
        geometry: Geometry,
    ) -> Result<Uuid, Offline> {
        let last = self.disks.recall(config, volume, origin)?.map(|disk| disk.uuid);
        let uuid =
            volume.uuid.or(last.filter(|&uuid| !is_set_on_another(config, volume, uuid))).unwrap_or_else(Uuid::new_v4);
        let found = self.disks.find(config, volume, origin).cloned();
        let claim = match volume.path() {
            Some(path) if !config.from_flags => {
                Some(Claim { name: volume.name.clone(), path: StoredPath(path.into()) })
            }
            _ => found.as_ref().and_then(|disk| disk.volume.clone()),
        };
        let mut disk = Disk { volume: claim, ..Disk::new(uuid, recall::backing(volume, origin)) };
        match origin {
            Origin::File(file) => disk.file = Some(FileId::of(file)),
            Origin::Device(device) => disk.attachment = device.attachment.clone().map(Attachment::from),
        }
        if let Some(found) = found {
            Arc::make_mut(&mut self.disks).remove(found.uuid);
        }
        self.insert(disk);
        self.set_geometry(uuid, geometry);
        Ok(uuid)
    }

    pub fn set_geometry(&mut self, uuid: Uuid, geometry: Geometry) {
        self.update(uuid, |disk| {
            disk.block_size = Some(geometry.block_size);
            disk.bytes = Some(geometry.bytes());
        });
    }

    /// For disks that a change finds at other paths. Call before [`Self::release_absent`].
    pub fn note_moves<'a>(&mut self, moves: impl Iterator<Item = (Uuid, &'a Volume, &'a Origin)>) {
        // All are taken out first, since one may have come to lie where another was.
        let mut moved = Vec::new();
        for (uuid, volume, origin) in moves {
            let Some(disk) = Arc::make_mut(&mut self.disks).remove(uuid) else { continue };
            let claim = volume.path().map(|path| Claim { name: volume.name.clone(), path: StoredPath(path.into()) });
            let attachment = match origin {
                Origin::Device(device) => device.attachment.clone().map(Attachment::from),
                Origin::File(_) => None,
            };
            moved.push(Disk { backing: recall::backing(volume, origin), volume: claim, attachment, ..disk });
        }
        for disk in moved {
            self.insert(disk);
        }
    }

    /// For a volume that a change keeps open, under whichever name.
    pub fn note_name(&mut self, uuid: Uuid, name: &str) {
        if self.disks.get(uuid).and_then(|disk| disk.volume.as_ref()).is_some_and(|claim| claim.name != name) {
            self.update(uuid, |disk| {
                if let Some(claim) = &mut disk.volume {
                    claim.name = name.into();
                }
            });
        }
    }

    /// Version 1 did not say that a volume was removed. Call once a config's volumes have taken their files.
    pub fn release_unclaimed(&mut self) {
        for disk in self.disks().iter() {
            if matches!(disk.backing, Backing::File(_)) && disk.file.is_none() && disk.volume.is_none() && !disk.removed
            {
                self.insert(Disk { removed: true, ..disk.clone() });
            }
        }
    }

    /// Notes how a disk is left once no host can write to it, to know it by when it comes again.
    pub fn closed(&mut self, uuid: Uuid, origin: &Origin, is_padded: bool) {
        self.update(uuid, |disk| match origin {
            Origin::File(file) if disk.file.as_ref().is_some_and(|known| known.is(file)) => {
                disk.modified_ns = Some(file.modified_ns);
                disk.padded = is_padded;
            }
            Origin::File(_) => {}
            Origin::Device(device) => disk.checksum = device.checksum,
        });
    }

    /// The operator vouches for what is at this disk's path: a device without a WWID, or a file that was padded.
    pub fn accept_disk(&mut self, uuid: Uuid) {
        self.update(uuid, |disk| {
            disk.attachment = None;
            disk.padded = false;
        });
    }

    /// Takes note of the volumes that this config no longer has. A new file may be made at such a one's path, and its
    /// identity returns only with its own.
    pub fn release_absent(&mut self, config: &Config) {
        let paths: HashSet<&Path> = config.volumes.iter().filter_map(Volume::plain_path).collect();
        if !config.from_flags {
            Arc::make_mut(&mut self.pooled).release_absent(config);
        }
        for disk in self.disks().iter() {
            let is_named = config.uuid_owners.contains_key(&disk.uuid);
            let is_absent = disk.volume.as_ref().is_some_and(|claim| !paths.contains(claim.path.0.as_path()));
            if matches!(disk.backing, Backing::Ram(_)) {
                Arc::make_mut(&mut self.disks).remove(disk.uuid);
                if !is_named {
                    self.ended.push(disk.uuid);
                }
            } else if is_absent && !is_named && !config.from_flags {
                let removed_ns = UNIX_EPOCH.elapsed().ok().and_then(|now| now.as_nanos().try_into().ok());
                self.insert(Disk { volume: None, removed: true, removed_ns, ..disk.clone() });
            }
        }
    }
}
