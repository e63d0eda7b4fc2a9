//! Which uuid a volume gets.
//!
//! A host takes two disks with one identity for the same data, so an identity follows the data and not the volume's
//! name. In doubt a volume gets a new identity or stays offline, either of which a host survives.

use std::path::{Path, PathBuf};

use uuid::Uuid;

use super::State;
use super::format::{Backing, Claim, Disk, StoredPath};
use crate::config::{self, Config, Volume};
use crate::text::printable;

/// What opening a volume turned up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Found {
    /// A RAM or null volume.
    Memory,
    File {
        canonical_path: PathBuf,
        created: bool,
    },
    /// `wwid` must tell the partitions of one disk apart.
    Device {
        canonical_path: PathBuf,
        wwid: Option<String>,
    },
    Missing,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Identity {
    Serve(Uuid),
    /// `reason` is one printable line with the cause and the fix.
    Offline {
        uuid: Uuid,
        reason: String,
    },
}

impl State {
    /// Whether hosts may know this volume's data, so that its file must not be created if it is missing.
    pub fn knows(&self, config: &Config, volume: &Volume) -> bool {
        let has_old_uuid = volume.uuid.and_then(|uuid| self.disks.get(uuid)).is_some_and(|disk| disk.volume.is_some());
        !config.from_flags && volume.path().is_some() && (has_old_uuid || self.expected(config, volume).is_some())
    }

    /// A volume has been removed on purpose, so a new file may be made at its path. Its disk keeps its identity.
    pub fn release(&mut self, path: &Path) {
        if let Some(disk) = self.disks.claimed_at(path).cloned() {
            self.disks.insert(Disk { volume: None, ..disk });
        }
    }

    /// The uuid under which this disk was last served from this state folder.
    pub fn remembered(&self, volume: &Volume, found: Found) -> Option<Uuid> {
        self.disks.backed_by(&backing(volume, found)?).map(|disk| disk.uuid)
    }

    /// Gives one of the config's volumes its uuid, and remembers it for the next [`State::save`].
    pub fn identify(&mut self, config: &Config, volume: &Volume, found: Found) -> Identity {
        let created = matches!(found, Found::File { created: true, .. });
        let Some(backing) = backing(volume, found) else {
            return self.missing(config, volume);
        };
        let expected = self.expected(config, volume);
        if let Some(Disk { uuid, backing: was @ Backing::Wwid(wwid), .. }) = expected
            && *was != backing
        {
            return offline(*uuid, &other_device(volume, wwid, &backing));
        }

        // A device may gain a WWID, as after a kernel upgrade.
        let gained_wwid =
            expected.filter(|disk| matches!((&disk.backing, &backing), (Backing::Device(_), Backing::Wwid(_))));
        let remembered = self.disks.backed_by(&backing).or(gained_wwid).filter(|_| !created);
        if let Some(owner) = remembered.and_then(|disk| self.other_owner(config, volume, disk)) {
            let reason = format!("it is the same disk as volume \"{}\"; keep only one of the two", owner.name);
            return offline(volume.uuid.unwrap_or_else(Uuid::new_v4), &reason);
        }
        let remembered = remembered.filter(|disk| !is_set_on_another(config, volume, disk.uuid));
        let uuid = volume.uuid.or(remembered.map(|disk| disk.uuid)).unwrap_or_else(Uuid::new_v4);

        let claim = match volume.path() {
            _ if config.from_flags => remembered.and_then(|disk| disk.volume.clone()),
            Some(path) => Some(Claim { name: volume.name.clone(), path: StoredPath(path.to_owned()) }),
            None => None,
        };
        self.disks.insert(Disk { uuid, backing, volume: claim });
        Identity::Serve(uuid)
    }

    /// The disk that a config last served from this volume's path, unless the config has since disowned it.
    fn expected(&self, config: &Config, volume: &Volume) -> Option<&Disk> {
        let disk = self.disks.claimed_at(volume.path()?).filter(|_| !config.from_flags)?;
        let claimant = &disk.volume.as_ref()?.name;
        // A claimant that is gone was renamed to this volume. One that is still there has moved to another path.
        let is_claimant = claimant.eq_ignore_ascii_case(&volume.name)
            || !config.volumes.iter().any(|other| other.name.eq_ignore_ascii_case(claimant));
        let keeps_uuid = volume.uuid.is_none_or(|uuid| uuid == disk.uuid);
        (is_claimant && keeps_uuid && !is_set_on_another(config, volume, disk.uuid)).then_some(disk)
    }

    /// Another volume of this config that stands for the disk, by a second path to it.
    fn other_owner<'a>(&self, config: &'a Config, volume: &Volume, disk: &Disk) -> Option<&'a Volume> {
        let path = Some(disk.volume.as_ref()?.path.0.as_path()).filter(|&path| Some(path) != volume.path())?;
        let other = config.volumes.iter().find(|other| other.path() == Some(path))?;
        self.expected(config, other).map(|_| other)
    }

    fn missing(&self, config: &Config, volume: &Volume) -> Identity {
        let path = shown_path(volume);
        let uuid = volume.uuid.or_else(|| Some(self.expected(config, volume)?.uuid)).unwrap_or_else(Uuid::new_v4);
        let reason = if self.knows(config, volume) {
            let fresh = Uuid::new_v4();
            format!("{path} is missing; mount or restore it, or set uuid = \"{fresh}\" to start a new disk there")
        } else {
            let size = if config.from_flags { "add --size" } else { "set size" };
            format!("{path} does not exist; correct the path, or {size} to create it")
        };
        offline(uuid, &reason)
    }
}

fn backing(volume: &Volume, found: Found) -> Option<Backing> {
    let name = volume.name.to_ascii_lowercase();
    Some(match found {
        Found::Memory if matches!(volume.backing, config::Backing::Null { .. }) => Backing::Null(name),
        Found::Memory => Backing::Ram(name),
        Found::File { canonical_path, .. } => Backing::File(StoredPath(canonical_path)),
        Found::Device { wwid: Some(wwid), .. } if !wwid.trim().is_empty() => Backing::Wwid(wwid.trim().to_owned()),
        Found::Device { canonical_path, .. } => {
            Backing::Device(StoredPath(volume.path().map_or(canonical_path, Path::to_owned)))
        }
        Found::Missing => return None,
    })
}

fn is_set_on_another(config: &Config, volume: &Volume, uuid: Uuid) -> bool {
    config.volumes.iter().any(|other| other.uuid == Some(uuid) && other.name != volume.name)
}

fn other_device(volume: &Volume, expected_wwid: &str, found: &Backing) -> String {
    let found = match found {
        Backing::Wwid(wwid) => format!("WWID {wwid}"),
        _ => "no WWID".to_owned(),
    };
    format!(
        "{} has {found}, not {expected_wwid}; set file to the right device's name in /dev/disk/by-id, or set \
         uuid = \"{}\" to serve this one as a new disk",
        shown_path(volume),
        Uuid::new_v4()
    )
}

fn shown_path(volume: &Volume) -> std::path::Display<'_> {
    volume.path().unwrap_or(Path::new(&volume.name)).display()
}

fn offline(uuid: Uuid, reason: &str) -> Identity {
    Identity::Offline { uuid, reason: printable(reason).into_owned() }
}
