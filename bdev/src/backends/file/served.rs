//! Looks at a disk that is being served. Any call here may wait on its file system.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;

use rustix::fs::SeekFrom;
use rustix::io::Errno;

use super::origin::{Origin, own_path_of};
use super::space::STAT_BLOCK_BYTES;
use super::tripwire::Tripwire;
use crate::{Kind, Volume};

/// What has become of an open file or device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finding {
    Intact,
    /// Nothing is at its path, but it has a name elsewhere, or under a mount.
    Moved,
    /// It has been deleted, or its path leads to another file. The next start would not find what is written to it.
    Stale {
        open_file: PathBuf,
    },
    /// It is shorter than the volume, or has been.
    Cut,
}

/// Leads to the open file, even one with no name. It works in other processes too.
fn path_of(open: impl AsFd) -> PathBuf {
    format!("/proc/{}/fd/{}", std::process::id(), open.as_fd().as_raw_fd()).into()
}

/// NFS and FUSE keep a deleted file under such a name for as long as it is open.
fn has_hidden_name(open: impl AsFd) -> bool {
    let path = fs::read_link(own_path_of(open)).unwrap_or_default();
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    name.starts_with(b".nfs") || name.starts_with(b".fuse_hidden")
}

impl Volume {
    /// `None` if there is no clear answer.
    pub fn check_disk(&self, path: &Path, tripwire: Option<&Tripwire>) -> Option<Finding> {
        let open = self.dispatch.file()?.handle.as_fd();
        let disk = self.disk.as_ref()?;
        if self.info.kind == Kind::Device {
            let bytes = rustix::fs::seek(open, SeekFrom::End(0)).ok()?;
            return Some(if bytes < self.info.geometry.bytes() { Finding::Cut } else { Finding::Intact });
        }
        let stale = || self.stale_finding();
        let ours = match rustix::fs::fstat(open) {
            Ok(ours) if ours.st_nlink > 0 => ours,
            Ok(_) | Err(Errno::STALE) => return stale(),
            Err(_) => return None,
        };
        disk.allocated_blocks.store(ours.st_blocks.try_into().unwrap_or(0), Ordering::Relaxed);
        let finding = match fs::metadata(path) {
            Ok(found) if (found.dev(), found.ino()) == (ours.st_dev, ours.st_ino) => Some(Finding::Intact),
            Ok(_) => return stale(),
            Err(_) if has_hidden_name(open) => return stale(),
            Err(error) => {
                matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory).then_some(Finding::Moved)
            }
        };
        let is_short = u64::try_from(ours.st_size).is_ok_and(|bytes| bytes < self.info.geometry.bytes());
        // Taken before the look, so that it is only dropped for writes that came before any cut.
        let wrote_end = disk.wrote_end.swap(false, Ordering::SeqCst);
        if is_short || tripwire.is_some_and(Tripwire::is_tripped) {
            disk.wrote_end.fetch_or(wrote_end, Ordering::SeqCst);
            return Some(Finding::Cut);
        }
        finding
    }

    /// For a file that another process is serving. `None` for a device.
    pub fn set_tripwire(&self) -> Option<Tripwire> {
        let file = self.dispatch.file().filter(|_| self.info.kind == Kind::File)?;
        Tripwire::set(&file.handle, self.info.geometry.bytes(), true)
    }

    /// For a file that another process has found to be stale. This does not wait.
    pub fn stale_finding(&self) -> Option<Finding> {
        Some(Finding::Stale { open_file: path_of(&self.dispatch.file()?.handle) })
    }

    /// What its file took up at the last [`Self::check_disk`]. This does not wait.
    pub fn allocated_bytes(&self) -> Option<u64> {
        let disk = self.disk.as_ref().filter(|_| self.info.kind == Kind::File)?;
        Some(disk.allocated_blocks.load(Ordering::Relaxed) * STAT_BLOCK_BYTES)
    }

    /// Whether its file was cut short, and may owe its length to a host's write. Ask once it has no request left.
    pub fn may_be_padded(&self, tripwire: &Tripwire) -> bool {
        self.disk.as_ref().is_some_and(|disk| disk.wrote_end.load(Ordering::SeqCst)) && tripwire.is_tripped()
    }

    /// Of the open file or device, even one that has lost its name.
    pub fn metadata(&self) -> Option<fs::Metadata> {
        fs::metadata(own_path_of(&self.dispatch.file()?.handle)).ok()
    }

    /// What the open disk is now. `path` is the one that it was opened by.
    pub fn origin(&self, path: &Path) -> Option<Origin> {
        let own_path = own_path_of(&self.dispatch.file()?.handle);
        Origin::new(&File::open(&own_path).ok()?, if self.info.kind == Kind::File { &own_path } else { path }, false)
            .ok()
    }
}
