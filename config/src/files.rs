//! Writes files: whole, whenever a crash may come, and out of other users' reach if they hold a secret.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use rustix::io::Errno;

const OWNER_BITS: u32 = 0o700;
/// Of a file that is about to replace another.
pub const DRAFT_SUFFIX: &str = ".tiderace-new";

/// A file by its device and inode, or a block device by its number alone.
pub type DiskKey = (u64, Option<u64>);

/// The same for every path to one file or device.
pub fn disk_key(metadata: &fs::Metadata) -> DiskKey {
    if metadata.file_type().is_block_device() {
        (metadata.rdev(), None)
    } else {
        (metadata.dev(), Some(metadata.ino()))
    }
}

/// The fix, where the fault is not with the file but with how many are open.
pub fn limit_to_raise(error: &io::Error) -> Option<&'static str> {
    match Errno::from_io_error(error)? {
        Errno::MFILE => Some("raise the limit on open files (ulimit -n)"),
        Errno::NFILE => Some("raise this machine's limit on open files (sysctl fs.file-max)"),
        _ => None,
    }
}

/// Takes every permission from all but its owner. Anything but a regular file is left as it is.
pub fn make_private(file: &File) -> io::Result<()> {
    let metadata = file.metadata()?;
    if !metadata.is_file() || metadata.mode() & 0o077 == 0 {
        return Ok(());
    }
    file.set_permissions(Permissions::from_mode(metadata.mode() & OWNER_BITS))
}

/// For a config with a secret that someone else has written. A group may have been let in on purpose, but not all.
///
/// Gives a line for the log, unless there was nothing to do.
pub fn hide_from_all(path: &Path) -> Option<String> {
    let metadata = fs::metadata(path).ok()?;
    if !metadata.is_file() || metadata.mode() & 0o004 == 0 {
        return None;
    }
    let shown = crate::text::printable_path(path);
    Some(match File::open(path).and_then(|file| make_private(&file)) {
        Ok(()) => format!("{shown} holds a secret, and every user could read it; now only its owner can"),
        Err(error) => format!("{shown} holds a secret, and every user can read it ({error}); run chmod o-r on it"),
    })
}

/// The new file has the old one's owner and mode, or is private. `path` must be absolute.
pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    replace_with_mask(path, bytes, 0o7777)
}

/// Like [`replace`], but only the owner keeps any permission.
pub fn replace_privately(path: &Path, bytes: &[u8]) -> io::Result<()> {
    replace_with_mask(path, bytes, OWNER_BITS)
}

fn replace_with_mask(path: &Path, bytes: &[u8], mask: u32) -> io::Result<()> {
    let draft_path = path.with_added_extension(&DRAFT_SUFFIX[1..]);
    // A crash may have left one. If it cannot be removed, creating it fails too.
    let _ = fs::remove_file(&draft_path);
    let mut draft = File::options().write(true).mode(0o600).create_new(true).open(&draft_path)?;
    let mut fill = || {
        // Only root can give a file away, and without its group the mode would open it to others.
        if let Ok(old) = fs::metadata(path)
            && std::os::unix::fs::fchown(&draft, Some(old.uid()), Some(old.gid())).is_ok()
        {
            draft.set_permissions(Permissions::from_mode(old.mode() & mask))?;
        }
        draft.write_all(bytes)?;
        draft.sync_all()?;
        fs::rename(&draft_path, path)
    };
    if let Err(error) = fill() {
        let _ = fs::remove_file(&draft_path);
        return Err(error);
    }
    File::open(path.parent().unwrap_or(path))?.sync_all()
}
