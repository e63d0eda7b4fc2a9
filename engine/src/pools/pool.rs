//! One open pool: its lock, and what lies in it. Calls here may wait on its disk, unless they say otherwise.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File, Metadata, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use tiderace_bdev::backends::file::Space;
use tiderace_config::{DISK_FILE, check_name_in_pool, files, folder_in_pool, volume_of_snapshot};
use uuid::Uuid;

use super::error::{PoolError, failed, is_full};
use super::record::{self, PENDING_FILE, POOL_FILE, Pending, PoolFile, RECORD_FILE, Record};
use crate::fan_out::fan_out;
use crate::lock;

/// What is being made or deleted. Nothing in it is ever served.
pub(super) const DRAFTS_FOLDER: &str = ".drafts";
const NAMES_FOR_A_THREAD: usize = 128;
const LOOKED_WITHIN: Duration = Duration::from_secs(60);

/// How much of a pool that is not there may be made.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Create {
    /// Volumes have been served from it, so an empty folder is a mount point.
    Nothing,
    InItsFolder,
    WithItsFolder,
}

pub struct Pool {
    pub dir: PathBuf,
    pub shares_blocks: bool,
    /// `pool.json`, which is never replaced, with the `flock` that keeps other processes out.
    pub(super) lock: File,
    /// Of its volumes and snapshots, in lower case. With these, a search waits only for the pool that has the name.
    pub(super) names: Mutex<BTreeSet<String>>,
    /// What is pending, and has no job to see to it.
    pub(super) undecided: Mutex<Vec<String>>,
}

/// A volume or snapshot in a pool.
pub struct Image {
    pub folder: PathBuf,
    pub record: Record,
    pub pending: Option<Pending>,
}

impl Image {
    /// `None` if nothing has this name. It needs no lock on the pool.
    pub fn read(dir: &Path, name: &str) -> Result<Option<Self>, PoolError> {
        let folder = folder_in_pool(dir, name);
        match fs::symlink_metadata(&folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            Err(error) => return Err(failed("reach", &folder)(error)),
            Ok(found) if !found.is_dir() || folder.join(DISK_FILE).is_symlink() => {
                return Err(PoolError::Foreign(folder));
            }
            Ok(_) => {}
        }
        let Some(record) = read_decoded(&folder.join(RECORD_FILE), Record::decode)? else {
            return Err(PoolError::Foreign(folder));
        };
        if record.snapshot.is_some() != name.contains('@') {
            return Err(PoolError::Foreign(folder));
        }
        let pending = read_decoded(&folder.join(PENDING_FILE), record::decode)?;
        Ok(Some(Self { folder, record, pending }))
    }

    pub fn disk_path(&self) -> PathBuf {
        self.folder.join(DISK_FILE)
    }

    pub fn disk_metadata(&self) -> io::Result<Metadata> {
        fs::symlink_metadata(self.disk_path())
    }

    pub fn save_record(&self) -> Result<(), PoolError> {
        let path = self.folder.join(RECORD_FILE);
        files::replace(&path, &record::encode(&self.record)).map_err(failed("write", &path))
    }
}

fn read_decoded<T>(path: &Path, decode: fn(&[u8]) -> Result<T, String>) -> Result<Option<T>, PoolError> {
    let bytes = record::read(path).map_err(failed("read", path))?;
    bytes.map(|bytes| decode(&bytes)).transpose().map_err(|cause| PoolError::Damaged { path: path.into(), cause })
}

impl Pool {
    /// Also gives the drafts that an earlier process has left, which are to be deleted.
    pub(super) fn open(dir: &Path, create: Create) -> Result<(Self, Vec<PathBuf>), PoolError> {
        let lock = lock_pool(dir, create)?;
        let drafts = dir.join(DRAFTS_FOLDER);
        make_folder(&drafts)?;
        if drafts.is_symlink() {
            return Err(PoolError::Foreign(drafts));
        }
        let left =
            fs::read_dir(&drafts).map_err(failed("read", &drafts))?.flatten().map(|entry| entry.path()).collect();
        let names = names_in(dir)?;
        let undecided = pending_among(dir, &names);
        let shares_blocks = can_share_blocks(&drafts);
        Ok((Self { dir: dir.into(), shares_blocks, lock, names: names.into(), undecided: Mutex::new(undecided) }, left))
    }

    /// Whether its folder is still the one that was locked, and not unmounted or replaced.
    pub(super) fn is_in_place(&self) -> bool {
        let key = |metadata: Metadata| (metadata.dev(), metadata.ino());
        match (fs::metadata(self.dir.join(POOL_FILE)).map(key), self.lock.metadata().map(key)) {
            (Ok(found), Ok(ours)) => found == ours,
            // A descriptor on a disk that has gone stays of no use, though the path leads to the pool again.
            (Ok(_), Err(_)) => false,
            // Another error may pass, and must not cost the lock.
            (Err(error), _) => !matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory),
        }
    }

    /// Does not wait. Nothing may be changed in the pool after this.
    pub(super) fn unlock(&self) {
        _ = self.lock.unlock();
    }

    pub fn space(&self) -> Result<Space, PoolError> {
        Space::of(&self.lock).map_err(failed("measure", &self.dir))
    }

    /// As its folder has them now.
    pub fn list(&self) -> Result<BTreeSet<String>, PoolError> {
        let names = names_in(&self.dir)?;
        // A folder may have been renamed or copied there by hand.
        lock(&self.names).extend(names.iter().cloned());
        Ok(names)
    }

    /// For the folder of a volume or snapshot that is to be deleted.
    pub fn check_has_only_our_files(&self, name: &str) -> Result<(), PoolError> {
        let is_ours = |file: &str| {
            let file = file.strip_suffix(files::DRAFT_SUFFIX).unwrap_or(file);
            [DISK_FILE, RECORD_FILE, PENDING_FILE].contains(&file)
                || (file.starts_with("reservations-") && file.ends_with(".json"))
        };
        let mut entries = fs::read_dir(folder_in_pool(&self.dir, name)).into_iter().flatten().flatten();
        match entries.find(|entry| !entry.file_name().to_str().is_some_and(is_ours)) {
            Some(entry) => Err(PoolError::Guest(entry.path())),
            None => Ok(()),
        }
    }

    /// Does not wait.
    pub fn may_have(&self, name: &str) -> bool {
        lock(&self.names).contains(&name.to_ascii_lowercase())
    }

    /// Does not wait.
    pub fn is_empty(&self) -> bool {
        lock(&self.names).is_empty()
    }

    /// The names that this volume's snapshots may have here. Does not wait.
    pub fn snapshots_of(&self, volume: &str) -> Vec<String> {
        let prefix = format!("{}@", volume.to_ascii_lowercase());
        lock(&self.names).range(prefix.clone()..).take_while(|name| name.starts_with(&prefix)).cloned().collect()
    }

    /// One that is pending is not there yet.
    pub fn image(&self, name: &str) -> Result<Option<Image>, PoolError> {
        Ok(Image::read(&self.dir, name)?.filter(|image| image.pending.is_none()))
    }
}

fn names_in(dir: &Path) -> Result<BTreeSet<String>, PoolError> {
    let mut names = BTreeSet::new();
    for entry in fs::read_dir(dir).map_err(failed("read", dir))? {
        let entry = entry.map_err(failed("read", dir))?;
        let Ok(name) = entry.file_name().into_string() else { continue };
        let is_valid = check_name_in_pool(&name).is_ok() || volume_of_snapshot(&name).is_ok();
        if is_valid && name == name.to_ascii_lowercase() && entry.file_type().is_ok_and(|it| it.is_dir()) {
            names.insert(name);
        }
    }
    Ok(names)
}

/// Several threads look, since each look is a read of the disk where the pool has just been mounted.
fn pending_among(dir: &Path, names: &BTreeSet<String>) -> Vec<String> {
    let all = Vec::from_iter(names.iter().cloned());
    let parts = Vec::from_iter(all.chunks(NAMES_FOR_A_THREAD).map(<[String]>::to_vec));
    let dir = dir.to_owned();
    let look = move |mut part: Vec<String>| {
        part.retain(|name| dir.join(name).join(PENDING_FILE).exists());
        part
    };
    let answers = fan_out("pool-open", parts.clone(), LOOKED_WITHIN, look);
    // Those without an answer are looked at again.
    answers.into_iter().zip(parts).flat_map(|(answer, part)| answer.unwrap_or(part)).collect()
}

/// One that is there already is no error.
pub(super) fn make_folder(path: &Path) -> Result<(), PoolError> {
    if path.is_dir() {
        return Ok(());
    }
    DirBuilder::new().mode(0o700).create(path).map_err(failed("create", path))?;
    sync_folder(path.parent().unwrap_or(path))
}

pub(super) fn sync_folder(path: &Path) -> Result<(), PoolError> {
    File::open(path).and_then(|folder| folder.sync_all()).map_err(failed("sync", path))
}

fn lock_pool(dir: &Path, create: Create) -> Result<File, PoolError> {
    if create == Create::WithItsFolder && dir.parent().is_some_and(Path::is_dir) {
        make_folder(dir)?;
    }
    if fs::metadata(dir).is_err_and(|error| error.kind() == io::ErrorKind::NotFound) {
        return Err(PoolError::NoFolder(dir.into()));
    }
    let path = dir.join(POOL_FILE);
    if create != Create::Nothing && !path.exists() {
        create_pool_file(dir).map_err(failed("create", &path))?;
    }
    // A file server locks only what is open for writing.
    let file = match File::options().read(true).write(true).open(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Err(PoolError::NotMounted(dir.into())),
        file => file.map_err(failed("open", &path))?,
    };
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => return Err(PoolError::Locked(dir.into())),
        Err(TryLockError::Error(cause)) => return Err(failed("lock", &path)(cause)),
    }
    let bytes = record::read_file(&file).map_err(failed("read", &path))?;
    record::decode::<PoolFile>(&bytes).map_err(|cause| PoolError::Damaged { path, cause })?;
    Ok(file)
}

/// It appears whole, and never replaces one that another process has made meanwhile, and locked.
fn create_pool_file(dir: &Path) -> io::Result<()> {
    let draft_path = dir.join(format!(".{}", Uuid::new_v4()));
    let mut draft = File::options().write(true).create_new(true).mode(0o600).open(&draft_path)?;
    let written = draft.write_all(&record::encode(&PoolFile {})).and_then(|()| draft.sync_all());
    let linked = written.and_then(|()| fs::hard_link(&draft_path, dir.join(POOL_FILE)));
    _ = fs::remove_file(&draft_path);
    match linked {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        _ => File::open(dir)?.sync_all(),
    }
}

fn can_share_blocks(drafts: &Path) -> bool {
    let nameless =
        || rustix::fs::open(drafts, OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC, Mode::RUSR | Mode::WUSR);
    match nameless().and_then(|from| rustix::fs::ioctl_ficlone(nameless()?, from)) {
        Ok(()) => true,
        // Of those that share blocks, each can be too full to make a file. ext4 is that only once it has no inode left.
        Err(errno) => is_full(&errno.into()),
    }
}
