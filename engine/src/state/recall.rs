//! Which remembered disk, if any, a volume's file or device is.
//!
//! A host takes two disks with one identity for the same data, so an identity follows the data and not the volume's
//! name. In doubt a volume gets a new identity or stays offline, either of which a host survives.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use tiderace_bdev::{DeviceOrigin, FileOrigin, Geometry, Origin};
use tiderace_config::text::{printable, printable_path};
use tiderace_config::{Config, Volume};
use uuid::Uuid;

use super::disks::Disks;
use super::format::{Backing, Disk, FileId, StoredPath};

/// A disk that has been served from this state folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remembered {
    pub uuid: Uuid,
    pub block_size: u32,
    /// What hosts expect it to hold.
    pub least_bytes: u64,
    /// It is another file at the disk's path, and is taken for its backup.
    pub is_restored: bool,
}

/// Why a volume must stay offline.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Offline {
    pub uuid: Uuid,
    /// One printable line with the cause and the fix.
    pub reason: String,
}

impl Offline {
    pub fn new(uuid: Uuid, reason: &str) -> Self {
        Self { uuid, reason: printable(reason).into_owned() }
    }
}

/// The disk that a volume had before its `file` was edited.
#[derive(Clone, Debug)]
pub struct FormerDisk {
    pub uuid: Uuid,
    path: PathBuf,
}

impl FormerDisk {
    /// The cause and the fix, for a volume that gets another disk. The edit may be a typo.
    pub fn warning(&self, volume: &Volume) -> (String, String) {
        let old = printable_path(&self.path);
        let new = volume.path().map(printable_path).unwrap_or_default();
        (
            format!("it was last served from {old}, and {new} is another disk, without that data"),
            format!("if that is a mistake, set file back to {old} and restart"),
        )
    }
}

impl Disks {
    /// By the name of their volume: the disks whose paths this config no longer has.
    pub fn former_disks<'a>(&self, config: &'a Config) -> HashMap<&'a str, FormerDisk> {
        let on_disk = || config.volumes.iter().filter(|volume| volume.path().is_some() && !config.from_flags);
        let paths: HashSet<&Path> = on_disk().filter_map(Volume::path).collect();
        let names: HashMap<_, _> = on_disk().map(|it| (it.name.to_ascii_lowercase(), it.name.as_str())).collect();
        let former = |disk: &Disk| {
            let claim = disk.volume.as_ref().filter(|claim| !paths.contains(claim.path.0.as_path()))?;
            let name = *names.get(&claim.name.to_ascii_lowercase())?;
            Some((name, FormerDisk { uuid: disk.uuid, path: claim.path.0.clone() }))
        };
        self.iter().filter_map(former).collect()
    }

    /// Whether hosts may know this volume's data, so that its file must not be created if it is missing.
    pub fn knows(&self, config: &Config, volume: &Volume) -> bool {
        let has_old_uuid = volume.uuid.and_then(|uuid| self.get(uuid)).is_some_and(|disk| disk.volume.is_some());
        !config.from_flags && volume.path().is_some() && (has_old_uuid || self.expected(config, volume).is_some())
    }

    /// `None` is a new disk.
    pub fn recall(&self, config: &Config, volume: &Volume, origin: &Origin) -> Result<Option<Remembered>, Offline> {
        let expected = self.expected(config, volume);
        if let Some(disk) = expected
            && let Some(reason) = other_device(volume, disk, origin)
        {
            return Err(Offline::new(disk.uuid, &reason));
        }
        let found = self.find(config, volume, origin);
        if let Some(owner) = found.and_then(|disk| self.other_owner(config, volume, disk)) {
            let uuid = volume.uuid.or(expected.map(|disk| disk.uuid)).unwrap_or_else(Uuid::new_v4);
            let fix =
                "put each file back; or set each volume's file to where its own is, or keep only one, and restart";
            return Err(Offline::new(uuid, &format!("it is the same disk as volume \"{}\"; {fix}", owner.name)));
        }
        if let (Some(disk), Origin::File(file)) = (found, origin)
            && disk.padded
            && disk.modified_ns == Some(file.modified_ns)
            && disk.bytes <= Some(file.bytes)
            && volume.uuid.is_none_or(|uuid| uuid == disk.uuid)
        {
            let reason = format!(
                "it was cut short, and has its length again only because a host wrote to its end; put a whole copy \
                 back, or run `tiderace volume reopen {} --force` to serve it as it is",
                volume.name
            );
            return Err(Offline::new(disk.uuid, &reason));
        }
        let is_created = matches!(origin, Origin::File(FileOrigin { created: true, .. }));
        let named = volume.uuid.and_then(|uuid| self.get(uuid)).filter(|disk| disk.block_size.is_some() && !is_created);
        Ok(named.or(found).map(|disk| {
            let is_the_same_to_hosts = !disk.removed && volume.uuid.is_none_or(|uuid| uuid == disk.uuid);
            // Version 1 stored no length, but made every file as long as its `size`.
            let bytes = disk.bytes.or(volume.bytes()).unwrap_or(0);
            Remembered {
                uuid: disk.uuid,
                block_size: disk.block_size.unwrap_or(volume.block_size),
                least_bytes: if is_the_same_to_hosts { bytes } else { 0 },
                is_restored: matches!((origin, &disk.file), (Origin::File(file), Some(known)) if !known.is(file)),
            }
        }))
    }

    /// The uuid under which this file or device was last served, as whichever volume.
    pub fn last_uuid(&self, config: &Config, volume: &Volume, origin: &Origin) -> Option<Uuid> {
        self.find(config, volume, origin).map(|disk| disk.uuid)
    }

    /// What hosts last saw of this disk.
    pub fn last_geometry(&self, volume: &Volume, uuid: Uuid) -> Option<Geometry> {
        let disk = self.get(uuid)?;
        Some(Geometry::new(disk.bytes.or(volume.bytes())?, disk.block_size.unwrap_or(volume.block_size)))
    }

    /// What the volume's identity is, if its disk is the one that was there before.
    pub fn expected_uuid(&self, config: &Config, volume: &Volume) -> Option<Uuid> {
        volume.uuid.or_else(|| Some(self.expected(config, volume)?.uuid))
    }

    /// For a volume with nothing at its path.
    pub fn missing(&self, config: &Config, volume: &Volume) -> Offline {
        let path = shown_path(volume);
        let uuid = self.expected_uuid(config, volume).unwrap_or_else(Uuid::new_v4);
        let reason = if self.knows(config, volume) {
            format!(
                "{path} is missing; mount or restore it, set file to where it was moved, or set uuid = \"{}\" to start \
                 a new disk there",
                Uuid::new_v4()
            )
        } else {
            let size = if config.from_flags { "add --size" } else { "set size" };
            format!("{path} does not exist; correct the path, or {size} to create it")
        };
        Offline::new(uuid, &reason)
    }

    pub(super) fn find(&self, config: &Config, volume: &Volume, origin: &Origin) -> Option<&Disk> {
        let backing = backing(volume, origin);
        let expected = self.expected(config, volume);
        match origin {
            Origin::File(file) if file.created => None,
            Origin::File(file) => self.same_file(file, &backing).or_else(|| {
                let at_path = self.backed_by(&backing, false)?;
                let is_awaited_there = if config.from_flags {
                    !at_path.removed
                } else {
                    // With another name and another file, nothing says that it is the same disk.
                    expected.is_some_and(|disk| disk.uuid == at_path.uuid && is_claimed_by(disk, volume))
                };
                // Version 1 knew a file only by its path.
                let is_from_version_1 = at_path.file.is_none() && (config.from_flags || !at_path.removed);
                (is_awaited_there || is_from_version_1).then_some(at_path)
            }),
            Origin::Device(device) => {
                // A device may gain a WWID, as after a kernel upgrade.
                let gained_wwid =
                    expected.filter(|disk| matches!(disk.backing, Backing::Device(_)) && device.wwid.is_some());
                let at_path = self.backed_by(&backing, false);
                at_path
                    .filter(|disk| volume.uuid == Some(disk.uuid) || may_be_same_device(disk, device))
                    .or(gained_wwid)
            }
        }
    }

    /// The disk whose very file this is, unless it has been rewritten since its volume was removed.
    fn same_file(&self, file: &FileOrigin, backing: &Backing) -> Option<&Disk> {
        let mut at_path = [false, true].into_iter().filter_map(|displaced| self.backed_by(backing, displaced));
        // At another path the file system counts too, as a snapshot of it has the same inodes and birth times.
        let moved = || if file.birth.is_some() { self.with_file(&FileId::of(file)) } else { None };
        let disk = at_path.find(|disk| disk.file.as_ref().is_some_and(|known| known.is(file))).or_else(moved)?;
        let is_modified = match disk.modified_ns {
            Some(time) => time != file.modified_ns,
            None => disk.removed_ns.is_some_and(|time| time < file.modified_ns),
        };
        let is_rewritten = is_modified || Some(file.bytes) < disk.bytes;
        (!(disk.removed && is_rewritten)).then_some(disk)
    }

    /// The disk that a config last served from this volume's path, unless the config has since disowned it.
    fn expected(&self, config: &Config, volume: &Volume) -> Option<&Disk> {
        if config.from_flags {
            return None;
        }
        let disk = self.claimed_at(volume.path()?)?;
        let claimant = &disk.volume.as_ref()?.name;
        // A claimant that is gone was renamed to this volume. One that is still there has moved to another path.
        let is_claimant = claimant.eq_ignore_ascii_case(&volume.name)
            || !config.volumes.iter().any(|other| other.name.eq_ignore_ascii_case(claimant));
        let keeps_uuid = volume.uuid.is_none_or(|uuid| uuid == disk.uuid);
        (is_claimant && keeps_uuid && !is_set_on_another(config, volume, disk.uuid)).then_some(disk)
    }

    /// Another volume of this config that stands for the disk, by a second path to it.
    fn other_owner<'a>(&self, config: &'a Config, volume: &Volume, disk: &Disk) -> Option<&'a Volume> {
        let path = disk.volume.as_ref()?.path.0.as_path();
        if volume.path() == Some(path) {
            return None;
        }
        let other = config.volumes.iter().find(|other| other.path() == Some(path) && is_claimed_by(disk, other))?;
        if self.expected(config, other).is_some() { Some(other) } else { None }
    }
}

fn is_claimed_by(disk: &Disk, volume: &Volume) -> bool {
    disk.volume.as_ref().is_some_and(|claim| claim.name.eq_ignore_ascii_case(&volume.name))
}

pub(super) fn backing(volume: &Volume, origin: &Origin) -> Backing {
    match origin {
        Origin::File(file) => Backing::File(StoredPath(file.canonical_path.clone())),
        Origin::Device(DeviceOrigin { wwid: Some(wwid), .. }) => Backing::Wwid(wwid.clone()),
        Origin::Device(_) => Backing::Device(StoredPath(volume.path().map(Path::to_owned).unwrap_or_default())),
    }
}

pub(super) fn is_set_on_another(config: &Config, volume: &Volume, uuid: Uuid) -> bool {
    config.uuid_owners.get(&uuid).is_some_and(|&owner| config.volumes[owner].name != volume.name)
}

/// For a device with no WWID, at the disk's path.
fn may_be_same_device(disk: &Disk, device: &DeviceOrigin) -> bool {
    let (Some(then), Some(now)) = (&disk.attachment, &device.attachment) else { return true };
    match (disk.checksum, device.checksum) {
        _ if then.boot == now.boot && then.sequence == now.sequence => true,
        (Some(closed_with), Some(found)) => closed_with == found,
        // It has yet to be opened, and is judged again then.
        (Some(_), None) => true,
        // After a loss of power there is only the path to go by.
        (None, _) => then.boot != now.boot && !disk.removed,
    }
}

/// Says so if what is at the volume's path cannot be the device that is expected there.
fn other_device(volume: &Volume, expected: &Disk, origin: &Origin) -> Option<String> {
    let (cause, fix) = match (&expected.backing, backing(volume, origin), origin) {
        (Backing::Wwid(was), Backing::Wwid(now), _) if *was == now => return None,
        (Backing::Wwid(was), Backing::Wwid(now), _) => (format!("has WWID {now}, not {was}"), String::new()),
        (Backing::Wwid(was), ..) => (format!("has no WWID, not {was}"), String::new()),
        (Backing::Device(_), _, Origin::Device(device))
            if volume.uuid.is_none() && !may_be_same_device(expected, device) =>
        {
            (
                "has no WWID and was attached afresh, so it may be another disk".to_owned(),
                format!("run `tiderace volume reopen {} --force` if it is the same, or ", volume.name),
            )
        }
        _ => return None,
    };
    Some(format!(
        "{} {cause}; {fix}set file to the right device's name in /dev/disk/by-id, or set uuid = \"{}\" to serve this one \
         as a new disk",
        shown_path(volume),
        Uuid::new_v4()
    ))
}

fn shown_path(volume: &Volume) -> std::path::Display<'_> {
    volume.path().unwrap_or(Path::new(&volume.name)).display()
}
