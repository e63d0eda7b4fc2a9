//! The folder on disk: its lock, and atomic replacement of its files.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::{Disks, StateError, format};

pub const STATE_FILE: &str = "state.json";
const LOCK_FILE: &str = "lock";

#[derive(Debug)]
pub(super) struct Folder {
    path: PathBuf,
    /// Holds the `flock`. It is a file of its own because the data file is replaced at every save.
    lock: File,
}

impl Folder {
    pub fn open(dir: &Path) -> Result<Self, StateError> {
        let path = std::path::absolute(dir).map_err(failed("find the state folder", dir))?;
        create_durably(&path).map_err(failed("create the state folder", &path))?;
        let lock_path = path.join(LOCK_FILE);
        let lock = private_file().create(true).open(&lock_path).map_err(failed("open", &lock_path))?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { path, lock }),
            Err(TryLockError::WouldBlock) => Err(StateError::InUse(path)),
            Err(TryLockError::Error(cause)) => Err(failed("lock", &lock_path)(cause)),
        }
    }

    /// With the lock of the process that has it now.
    pub fn inherit(dir: &Path, lock: File) -> Result<Self, StateError> {
        let path = std::path::absolute(dir).map_err(failed("find the state folder", dir))?;
        let folder = Self { path, lock };
        if folder.is_replaced() { Err(StateError::Replaced(folder.path)) } else { Ok(folder) }
    }

    fn is_replaced(&self) -> bool {
        let key = |metadata: io::Result<fs::Metadata>| metadata.map(|it| (it.dev(), it.ino())).ok();
        key(fs::metadata(self.path.join(LOCK_FILE))) != key(self.lock.metadata())
    }

    /// As when it has been restored from a copy.
    pub fn lock_if_replaced(&mut self) -> Result<(), StateError> {
        if !self.path.is_dir() {
            return Err(StateError::Gone(self.path.clone()));
        }
        if self.is_replaced() {
            *self = Self::open(&self.path)?;
        }
        Ok(())
    }

    pub fn share_lock(&self) -> Result<File, StateError> {
        self.lock.try_clone().map_err(failed("pass on the lock of", &self.path))
    }

    pub fn unlock(&self) {
        // If this fails, the end of the process does it.
        let _ = self.lock.unlock();
    }

    pub fn state_file(&self) -> PathBuf {
        self.path.join(STATE_FILE)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

/// The port ids and the disks in a folder.
pub(super) fn load(dir: &Path) -> Result<(BTreeMap<String, u16>, Disks), StateError> {
    let path = dir.join(STATE_FILE);
    match read(&path).map_err(failed("read", &path))? {
        Some(bytes) => format::decode(&bytes, &path),
        None => Ok(Default::default()),
    }
}

/// `None` if nothing was ever saved there. A link that leads nowhere is an error.
pub(super) fn read(path: &Path) -> io::Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound && !path.is_symlink() => Ok(None),
        result => result.map(Some),
    }
}

pub(super) fn replace(path: &Path, bytes: &[u8]) -> Result<(), StateError> {
    tiderace_config::files::replace(path, bytes).map_err(failed("write", path))
}

fn private_file() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.write(true).mode(0o600);
    options
}

/// A new folder survives a power cut only once its parent is synced.
fn create_durably(dir: &Path) -> io::Result<()> {
    let missing = dir.ancestors().take_while(|path| !path.exists()).count();
    DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    for parent in dir.ancestors().skip(1).take(missing) {
        File::open(parent)?.sync_all()?;
    }
    Ok(())
}

pub(super) fn failed(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> StateError {
    move |cause| StateError::Io { action, path: path.to_owned(), cause }
}
