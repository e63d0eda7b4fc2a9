//! What the old target took from the machine, and not from its config.

use std::fs;
use std::net::IpAddr;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, StatVfsMountFlags, major, minor};

pub(super) const UNKNOWN_BLOCK_SIZE: &str = "its block size is known only where it exists; import on that machine";

pub(super) struct Network {
    pub addresses: Vec<IpAddr>,
    /// SCST then answers iSER wherever it answers iSCSI.
    pub has_scst_iser: bool,
}

impl Network {
    pub fn of_this_machine() -> Self {
        let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
        Self {
            addresses: interfaces.iter().filter(|it| !it.is_link_local()).map(|it| it.ip()).collect(),
            has_scst_iser: Path::new("/sys/module/isert_scst").exists(),
        }
    }
}

/// What a SCSI disk says that it is.
pub(super) struct Inquiry {
    pub vendor: String,
    pub product: String,
    pub serial: Option<String>,
}

/// A file or block device that exists.
pub(super) struct Disk {
    path: PathBuf,
    metadata: fs::Metadata,
}

impl Disk {
    pub fn at(path: &str) -> Option<Self> {
        let path = fs::canonicalize(path).ok()?;
        let metadata = fs::metadata(&path).ok()?;
        Some(Self { path, metadata })
    }

    /// With no link in it.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_file(&self) -> bool {
        self.metadata.is_file()
    }

    /// A partition has most of its attributes from its disk.
    fn sysfs(&self, attribute: &str) -> Option<Vec<u8>> {
        if !self.metadata.file_type().is_block_device() {
            return None;
        }
        let folder = format!("/sys/dev/block/{}:{}", major(self.metadata.rdev()), minor(self.metadata.rdev()));
        fs::read(format!("{folder}/{attribute}")).or_else(|_| fs::read(format!("{folder}/../{attribute}"))).ok()
    }

    fn sysfs_line(&self, attribute: &str) -> Option<String> {
        Some(String::from_utf8(self.sysfs(attribute)?).ok()?.trim_end_matches('\n').into())
    }

    pub fn bytes(&self) -> Option<u64> {
        const SYSFS_SECTOR_BYTES: u64 = 512;
        if self.is_file() {
            return Some(self.metadata.len());
        }
        self.sysfs_line("size")?.parse::<u64>().ok()?.checked_mul(SYSFS_SECTOR_BYTES)
    }

    /// That of the device; for a file, 512.
    pub fn sector_size(&self) -> Option<u64> {
        if self.is_file() { Some(512) } else { self.sysfs_line("queue/logical_block_size")?.parse().ok() }
    }

    /// `None` unless it is a device.
    pub fn physical_sector_size(&self) -> Option<u64> {
        self.sysfs_line("queue/physical_block_size")?.parse().ok()
    }

    /// What `stat` gives as the best size for I/O.
    pub fn preferred_io_size(&self) -> u64 {
        self.metadata.blksize()
    }

    /// That of the device, or of the file's file system.
    pub fn direct_io_size(&self) -> Option<u64> {
        if self.is_file() { Some(self.preferred_io_size().min(4096)) } else { self.sector_size() }
    }

    pub fn is_write_through(&self) -> bool {
        self.sysfs_line("queue/write_cache").is_some_and(|mode| mode == "write through")
    }

    /// Whether not even root can write to it.
    pub fn is_read_only(&self) -> bool {
        if self.is_file() {
            return rustix::fs::statvfs(&self.path).is_ok_and(|it| it.f_flag.contains(StatVfsMountFlags::RDONLY));
        }
        self.sysfs_line("ro").is_some_and(|flag| flag == "1")
    }

    /// Whether it is a device that is mounted, or part of another.
    pub fn is_claimed(&self) -> bool {
        let flags = OFlags::RDONLY | OFlags::EXCL | OFlags::NONBLOCK | OFlags::CLOEXEC;
        self.metadata.file_type().is_block_device()
            && rustix::fs::open(&self.path, flags, Mode::empty()).is_err_and(|error| error == rustix::io::Errno::BUSY)
    }

    /// `None` unless it is a SCSI disk.
    pub fn inquiry(&self) -> Option<Inquiry> {
        const PAGE_HEADER_BYTES: usize = 4;
        self.sysfs("device/scsi_level")?;
        let serial = self.sysfs("device/vpd_pg80").and_then(|page| {
            let serial = page.get(PAGE_HEADER_BYTES..)?.split(|&byte| byte == 0).next()?;
            Some(str::from_utf8(serial).ok()?.trim_start().to_owned())
        });
        Some(Inquiry { vendor: self.sysfs_line("device/vendor")?, product: self.sysfs_line("device/model")?, serial })
    }
}
