//! Block devices of a test's own. Making them takes root.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::{CWD, FileType, Mode};

use super::Home;
use super::process::finish;

/// A loop device, which is detached when this is dropped.
pub struct Device {
    pub path: String,
}

impl Device {
    /// Over a new file of this name.
    pub fn with_4096_byte_sectors(home: &Home, file: &str, bytes: u64) -> Self {
        File::create(home.path(file)).unwrap().set_len(bytes).unwrap();
        Self::over(&home.path(file), "4096")
    }

    pub fn over(file: &Path, sector_size: &str) -> Self {
        let path = finish(Command::new("losetup").args(["--find", "--show", "--sector-size", sector_size]).arg(file));
        Self { path: path.success().trim().into() }
    }

    /// Gives it a node that the program may open.
    pub fn appear_as(&self, home: &Home, name: &str) {
        let (node, owner) = (home.path(name), home.path("").metadata().unwrap());
        let number = std::fs::metadata(&self.path).unwrap().rdev();
        rustix::fs::mknodat(CWD, &node, FileType::BlockDevice, Mode::RUSR | Mode::WUSR, number).unwrap();
        std::os::unix::fs::chown(node, Some(owner.uid()), Some(owner.gid())).unwrap();
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        _ = Command::new("losetup").args(["--detach", &self.path]).status();
    }
}

/// A tmpfs that can be filled, and is unmounted when this is dropped.
pub struct SmallFileSystem(pub PathBuf);

impl SmallFileSystem {
    pub fn mount(home: &Home, name: &str, size: &str) -> Self {
        std::fs::create_dir(home.path(name)).unwrap();
        finish(
            Command::new("mount").args(["-t", "tmpfs", "-o", &format!("size={size}"), "tmpfs"]).arg(home.path(name)),
        )
        .success();
        Self(home.path(name))
    }
}

impl Drop for SmallFileSystem {
    fn drop(&mut self) {
        _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}

/// A new file system on a loop device, that the program may write to. It is unmounted when this is dropped.
pub struct FileSystem(PathBuf);

impl FileSystem {
    pub fn mount(home: &Home, name: &str, kind: &str, bytes: u64) -> Self {
        let image = home.path(&format!("{name}.img"));
        let folder = home.path(name);
        File::create(&image).unwrap().set_len(bytes).unwrap();
        std::fs::create_dir(&folder).unwrap();
        finish(Command::new(format!("mkfs.{kind}")).arg(&image)).success();
        finish(Command::new("mount").args(["-o", "loop"]).arg(&image).arg(&folder)).success();
        let owner = home.path("").metadata().unwrap();
        std::os::unix::fs::chown(&folder, Some(owner.uid()), Some(owner.gid())).unwrap();
        Self(folder)
    }

    /// How often its device has been told to empty its cache.
    pub fn flushes(&self) -> u64 {
        const FLUSHES_FIELD: usize = 15;
        let device = finish(Command::new("findmnt").args(["--noheadings", "--output=SOURCE"]).arg(&self.0)).success();
        let stat = std::fs::read_to_string(format!("{}/stat", device.trim().replace("/dev", "/sys/block"))).unwrap();
        stat.split_whitespace().nth(FLUSHES_FIELD).unwrap().parse().unwrap()
    }

    /// Writes wait until the result is dropped. Drop it before the server, which cannot end with a write stuck.
    pub fn freeze(&self) -> Frozen<'_> {
        finish(Command::new("fsfreeze").arg("--freeze").arg(&self.0)).success();
        Frozen(self)
    }
}

impl Drop for FileSystem {
    fn drop(&mut self) {
        _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}

pub struct Frozen<'a>(&'a FileSystem);

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        _ = Command::new("fsfreeze").arg("--unfreeze").arg(&self.0.0).status();
    }
}
