//! What sysfs says of a block device. No read here waits on the disk.

use std::path::PathBuf;

use crate::DiscardLimits;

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

    /// Whether a submission with the no-wait flag returns at once. md takes the flag, and waits all the same.
    ///
    /// blk-mq and NVMe's own multipath honour it. So does the device mapper, if all that lies under it does.
    pub fn never_blocks(&self) -> bool {
        let disk = if self.read("partition").is_some() { self.0.join("..") } else { self.0.clone() };
        let has = |name| disk.join(name).exists();
        let all_slaves_do = || {
            let Ok(mut slaves) = std::fs::read_dir(disk.join("slaves")) else { return false };
            slaves.all(|slave| slave.is_ok_and(|slave| Self(slave.path()).never_blocks()))
        };
        has("mq") || has("nsid") || (has("dm") && all_slaves_do())
    }

    /// A device that only writes zeroes, and has no discard of its own, has none.
    pub fn discard_limits(&self) -> DiscardLimits {
        let max_bytes: u64 = self.of_disk("queue/discard_max_bytes").and_then(|text| text.parse().ok()).unwrap_or(0);
        if max_bytes == 0 {
            return DiscardLimits::default();
        }
        DiscardLimits {
            granularity: self.of_disk("queue/discard_granularity").and_then(|text| text.parse().ok()).unwrap_or(0),
            // A partition has its own, which counts from its start.
            alignment: self.read("discard_alignment").and_then(|text| text.parse().ok()).unwrap_or(0),
            max_bytes,
        }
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
    pub device: u64,
    /// Device numbers are reused. This is not.
    pub sequence: Option<String>,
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

#[cfg(test)]
mod tests {
    use std::fs;

    use tempfile::TempDir;

    use super::*;

    /// The folder of a disk, with that of a partition in it.
    fn disk_with(attributes: &[(&str, &str)]) -> (TempDir, Sysfs, Sysfs) {
        let folder = tempfile::tempdir().unwrap();
        for name in ["queue", "part1"] {
            fs::create_dir(folder.path().join(name)).unwrap();
        }
        fs::write(folder.path().join("part1/partition"), "1\n").unwrap();
        for (name, value) in attributes {
            fs::write(folder.path().join(name), format!("{value}\n")).unwrap();
        }
        let disk = Sysfs(folder.path().into());
        let partition = Sysfs(folder.path().join("part1"));
        (folder, disk, partition)
    }

    #[test]
    fn a_partition_has_its_disks_discard_limits_and_its_own_alignment() {
        let (_folder, disk, partition) = disk_with(&[
            ("queue/discard_granularity", "196608"),
            ("queue/discard_max_bytes", "2199023255040"),
            ("discard_alignment", "0"),
            ("part1/discard_alignment", "131072"),
        ]);
        let whole = DiscardLimits { granularity: 196_608, alignment: 0, max_bytes: 2_199_023_255_040 };
        assert_eq!(disk.discard_limits(), whole);
        assert_eq!(partition.discard_limits(), DiscardLimits { alignment: 131_072, ..whole });
    }

    #[test]
    fn a_disk_that_cannot_discard_has_no_limits() {
        let (_folder, disk, _) = disk_with(&[("queue/discard_granularity", "512"), ("queue/discard_max_bytes", "0")]);
        assert_eq!(disk.discard_limits(), DiscardLimits::default());
    }

    #[test]
    fn a_limit_that_is_missing_or_negative_is_not_known() {
        let (_folder, disk, _) = disk_with(&[("queue/discard_max_bytes", "4096"), ("discard_alignment", "-1")]);
        assert_eq!(disk.discard_limits(), DiscardLimits { max_bytes: 4096, ..DiscardLimits::default() });
    }

    #[test]
    fn a_partition_never_blocks_if_its_disk_does_not() {
        let (folder, disk, partition) = disk_with(&[]);
        assert!(!disk.never_blocks() && !partition.never_blocks());
        fs::create_dir(folder.path().join("mq")).unwrap();
        assert!(disk.never_blocks() && partition.never_blocks());
    }

    #[test]
    fn a_mapped_device_blocks_if_any_under_it_does() {
        let (folder, disk, _) = disk_with(&[]);
        let add = |path: &str| fs::create_dir_all(folder.path().join(path)).unwrap();
        ["dm", "slaves/sda/mq", "slaves/dm-0/dm", "slaves/dm-0/slaves/nvme0n1/nsid"].into_iter().for_each(add);
        assert!(disk.never_blocks());
        add("slaves/dm-0/slaves/md0/slaves/sdb/mq");
        assert!(!disk.never_blocks());
    }
}
