//! Replaces a file so that a crash at any point leaves the old one or the new, whole.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

/// The new file has the old one's owner and mode, or is private. `path` must be absolute.
pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let draft_path = path.with_added_extension("tiderace-new");
    // A crash may have left one. If it cannot be removed, creating it fails too.
    let _ = fs::remove_file(&draft_path);
    let mut draft = File::options().write(true).mode(0o600).create_new(true).open(&draft_path)?;
    let mut fill = || {
        // Only root can give a file away, and without its group the mode would open it to others.
        if let Ok(old) = fs::metadata(path)
            && std::os::unix::fs::fchown(&draft, Some(old.uid()), Some(old.gid())).is_ok()
        {
            draft.set_permissions(old.permissions())?;
        }
        draft.write_all(bytes)?;
        draft.sync_all()?;
        fs::rename(&draft_path, path)
    };
    fill().inspect_err(|_| drop(fs::remove_file(&draft_path)))?;
    File::open(path.parent().unwrap_or(path))?.sync_all()
}
