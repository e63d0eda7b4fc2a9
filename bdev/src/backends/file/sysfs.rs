//! What sysfs says of a block device. No read here waits on the disk.

use std::path::PathBuf;

/// A disk is known by the first of these that it has.
pub const WWID_ATTRIBUTES: [&str; 6] = ["wwid", "device/wwid", "dm/uuid", "md/uuid", "serial", "loop/backing_file"];

pub(crate) struct Sysfs(PathBuf);

impl Sysfs {
    pub fn of(device: u64) -> Self {
        Self(format!("/sys/dev/block/{}:{}", rustix::fs::major(device), rustix::fs::minor(device)).into())
    }

    pub fn read(&self, name: &str) -> Option<String> {
        let text = String::from_utf8_lossy(&std::fs::read(self.0.join(name)).ok()?).trim().to_string();
        Some(text).filter(|text| !text.is_empty())
    }

    /// An attribute of the whole disk, also when this is a partition.
    pub fn of_disk(&self, name: &str) -> Option<String> {
        if self.read("partition").is_some() { self.read(&format!("../{name}")) } else { self.read(name) }
    }

    /// md and bio-based device-mapper devices have no such folder.
    pub fn is_multi_queue(&self) -> bool {
        self.0.join(if self.read("partition").is_some() { "../mq" } else { "mq" }).is_dir()
    }

    pub fn is_read_only(&self) -> bool {
        self.read("ro").as_deref() == Some("1")
    }

    pub fn wwid(&self) -> Option<String> {
        let disk = WWID_ATTRIBUTES.into_iter().find_map(|name| self.of_disk(name))?;
        Some(self.read("partition").map_or(disk.clone(), |number| format!("{disk}-part{number}")))
    }
}

/// Tells whether the block device under a volume is still in the system.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Presence {
    device: u64,
    /// Device numbers are reused. This is not.
    sequence: Option<String>,
}

impl Presence {
    /// `None` for a device that sysfs does not show, as under a network or RAM file system.
    pub(crate) fn of(device: u64) -> Option<Self> {
        let sysfs = Sysfs::of(device);
        sysfs.read("size").map(|_| Self { device, sequence: sysfs.of_disk("diskseq") })
    }

    /// Only a clear answer counts: running out of descriptors must not take every volume offline.
    pub fn is_gone(&self) -> bool {
        let sysfs = Sysfs::of(self.device);
        sysfs.0.try_exists().is_ok_and(|exists| !exists)
            || sysfs.read("size").is_some_and(|size| size == "0")
            || sysfs.of_disk("diskseq").is_some_and(|now| self.sequence.as_ref().is_some_and(|then| *then != now))
    }
}
