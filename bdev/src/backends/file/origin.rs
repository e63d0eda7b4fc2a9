//! What tells one file or device from another, across restarts.

use std::fs::{self, File, Metadata};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use super::contents;
use super::sysfs::Sysfs;

/// Leads this process to an open file, even one with no name.
pub(super) fn own_path_of(open: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", open.as_fd().as_raw_fd()).into()
}

/// What backs a volume.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    File(FileOrigin),
    Device(DeviceOrigin),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FileOrigin {
    pub canonical_path: PathBuf,
    pub created: bool,
    /// Of its file system. It may change at any mount.
    pub device: u64,
    pub inode: u64,
    /// Tells it from other files that had its inode number: its birth time, or else its handle, which has the inode's
    /// generation. Some file systems have neither.
    pub birth: Option<String>,
    pub modified_ns: i64,
    pub bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceOrigin {
    /// It tells the partitions of one disk apart.
    pub wwid: Option<String>,
    /// Only for one that has no WWID and is named by its node, which the kernel may give to another disk.
    pub attachment: Option<Attachment>,
    /// Of its first blocks, if it has an `attachment` and is open.
    pub checksum: Option<u32>,
}

/// One stay of a disk in the system.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attachment {
    pub boot: String,
    pub sequence: String,
}

impl Origin {
    /// What is at `path`, found without opening it for I/O.
    pub fn of(path: &Path) -> Option<Self> {
        let place = File::options().read(true).custom_flags(libc::O_PATH).open(path).ok()?;
        Self::new(&place, path, false).ok()
    }

    pub(super) fn new(file: &File, path: &Path, created: bool) -> std::io::Result<Self> {
        let metadata = file.metadata()?;
        if metadata.file_type().is_block_device() {
            let sysfs = Sysfs::of(metadata.rdev());
            let wwid = sysfs.wwid();
            let attachment = if wwid.is_none() && !path.is_symlink() { attachment(&sysfs) } else { None };
            let checksum = attachment.as_ref().and_then(|_| contents::checksum(file));
            return Ok(Self::Device(DeviceOrigin { wwid, attachment, checksum }));
        }
        Ok(Self::File(FileOrigin {
            canonical_path: fs::canonicalize(path)?,
            created,
            device: metadata.dev(),
            inode: metadata.ino(),
            birth: birth_time(&metadata).or_else(|| handle(file)),
            modified_ns: metadata.mtime().saturating_mul(1_000_000_000).saturating_add(metadata.mtime_nsec()),
            bytes: metadata.len(),
        }))
    }
}

fn attachment(sysfs: &Sysfs) -> Option<Attachment> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(Attachment { boot: boot.trim().into(), sequence: sysfs.of_disk("diskseq")? })
}

fn birth_time(metadata: &Metadata) -> Option<String> {
    let time = metadata.created().ok()?.duration_since(UNIX_EPOCH).ok().filter(|time| !time.is_zero())?;
    Some(format!("{}.{:09}", time.as_secs(), time.subsec_nanos()))
}

#[allow(unsafe_code)]
fn handle(file: &File) -> Option<String> {
    /// The kernel's `struct file_handle`, with room for the longest.
    #[repr(C)]
    struct FileHandle {
        len: u32,
        kind: i32,
        bytes: [u8; 128],
    }
    let mut handle = FileHandle { len: 128, kind: 0, bytes: [0; 128] };
    let mut mount = 0i32;
    // SAFETY: the kernel writes one integer to `mount`, and at most `len` bytes after the handle's header.
    let returned = unsafe {
        let descriptor = file.as_raw_fd();
        let flags = libc::AT_EMPTY_PATH;
        libc::syscall(libc::SYS_name_to_handle_at, descriptor, c"".as_ptr(), &raw mut handle, &raw mut mount, flags)
    };
    if returned != 0 {
        return None;
    }
    let bytes = handle.bytes.get(..tiderace_reactor::wide(handle.len))?;
    Some(bytes.iter().map(|byte| format!("{byte:02x}")).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_handle_follows_a_file_and_not_its_path_or_inode_number() {
        let folder = tempfile::tempdir().unwrap();
        let [first, second] = ["first", "second"].map(|name| folder.path().join(name));
        let original = handle(&File::create(&first).unwrap()).unwrap();
        fs::rename(&first, &second).unwrap();
        assert_eq!(handle(&File::open(&second).unwrap()).unwrap(), original);
        fs::remove_file(&second).unwrap();
        assert_ne!(handle(&File::create(&second).unwrap()).unwrap(), original);
    }
}
