//! How a volume or snapshot comes into a pool and leaves it: by one rename of its whole folder.
//!
//! Until then it is a draft, which is deleted when it is dropped, or else when the pool is next opened.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::fs::{CWD, RenameFlags};
use tiderace_bdev::backends::file::reserve;
use tiderace_config::{DISK_FILE, folder_in_pool};
use uuid::Uuid;

use super::error::{PoolError, failed, is_full};
use super::pool::{DRAFTS_FOLDER, Pool, make_folder, sync_folder};
use super::record::{self, PENDING_FILE, Pending, RECORD_FILE, Record};
use crate::fan_out::fan_out;
use crate::lock;

pub struct Draft {
    pool: Arc<Pool>,
    name: Uuid,
    folder: PathBuf,
    pending: Option<Pending>,
}

fn folder_of(pool: &Pool, draft: Uuid) -> PathBuf {
    pool.dir.join(DRAFTS_FOLDER).join(draft.to_string())
}

impl Draft {
    fn unused(pool: &Arc<Pool>) -> Result<Self, PoolError> {
        make_folder(&pool.dir.join(DRAFTS_FOLDER))?;
        Ok(Self::named(pool, Uuid::new_v4()))
    }

    /// Gives its disk too, which holds only zeroes.
    pub fn new(pool: &Arc<Pool>, bytes: u64, is_reserved: bool) -> Result<(Self, File), PoolError> {
        let draft = Self::unused(pool)?;
        let create = || -> io::Result<File> {
            DirBuilder::new().mode(0o700).create(&draft.folder)?;
            let disk = new_file(&draft.disk_path())?;
            if is_reserved {
                reserve(&disk, bytes)?;
            }
            disk.set_len(bytes)?;
            Ok(disk)
        };
        let disk = create().map_err(failed("make a volume in", &pool.dir))?;
        Ok((draft, disk))
    }

    /// Opens the disk of a draft that another process is making. Nothing is deleted if that goes on with it.
    pub fn open_disk_of(pool: &Pool, name: Uuid) -> Result<File, PoolError> {
        let path = folder_of(pool, name).join(DISK_FILE);
        File::options().read(true).write(true).open(&path).map_err(failed("open", &path))
    }

    /// Whatever lies under this name is deleted when the result is dropped.
    pub fn named(pool: &Arc<Pool>, name: Uuid) -> Self {
        Self { pool: pool.clone(), name, folder: folder_of(pool, name), pending: None }
    }

    pub fn is_in(&self, pool: &Pool) -> bool {
        self.pool.dir == pool.dir
    }

    pub fn name(&self) -> Uuid {
        self.name
    }

    /// Takes a volume or snapshot out of its pool. Dropping the result frees its space.
    pub fn retire(pool: &Arc<Pool>, name: &str) -> Result<Self, PoolError> {
        pool.check_has_only_our_files(name)?;
        let draft = Self::unused(pool)?;
        let folder = folder_in_pool(&pool.dir, name);
        let mut renamed = fs::rename(&folder, &draft.folder);
        // Even a rename may need a block, and this is how a full pool gets some.
        if renamed.as_ref().is_err_and(is_full) && fs::remove_file(folder.join(DISK_FILE)).is_ok() {
            renamed = fs::rename(&folder, &draft.folder);
        }
        renamed.map_err(failed("remove", &folder))?;
        lock(&pool.names).remove(&name.to_ascii_lowercase());
        sync_folder(&pool.dir)?;
        Ok(draft)
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn open_folder(&self) -> Result<File, PoolError> {
        File::open(&self.folder).map_err(failed("open", &self.folder))
    }

    pub fn disk_path(&self) -> PathBuf {
        self.folder.join(DISK_FILE)
    }

    /// Makes all of it durable.
    pub fn describe(&mut self, record: &Record, pending: Option<Pending>) -> Result<(), PoolError> {
        self.pending = pending;
        let write = |name: &str, bytes: Vec<u8>| {
            let path = self.folder.join(name);
            // The process before an upgrade may have described it already.
            _ = fs::remove_file(&path);
            let mut file = new_file(&path)?;
            file.write_all(&bytes).map(|()| file)
        };
        let fill = || -> io::Result<()> {
            let mut files = vec![File::open(self.disk_path())?, write(RECORD_FILE, record::encode(record))?];
            files.extend(pending.map(|pending| write(PENDING_FILE, record::encode(&pending))).transpose()?);
            if record.snapshot.is_some() {
                files[0].set_permissions(Permissions::from_mode(0o400))?;
            }
            files.push(File::open(&self.folder)?);
            files.iter().try_for_each(File::sync_all)
        };
        fill().map_err(failed("write to", &self.pool.dir))
    }

    /// For one that has been described. It never replaces anything.
    pub fn place(self, name: &str) -> Result<Placed, PoolError> {
        let folder = folder_in_pool(&self.pool.dir, name);
        // A folder replaces only an empty one. Some file systems know no flag that says more.
        fs::rename(&self.folder, &folder).map_err(failed("create", &folder))?;
        lock(&self.pool.names).insert(name.to_ascii_lowercase());
        let placed =
            Placed { pool: self.pool.clone(), name: name.to_owned(), pending: self.pending, stays: false.into() };
        sync_folder(&self.pool.dir)?;
        Ok(placed)
    }

    /// Changes places with the volume of this name, which is this draft afterwards. [`Self::sync_pool`] must follow.
    pub fn exchange(&self, name: &str) -> Result<(), PoolError> {
        self.pool.check_has_only_our_files(name)?;
        let folder = folder_in_pool(&self.pool.dir, name);
        let flags = if folder.exists() { RenameFlags::EXCHANGE } else { RenameFlags::empty() };
        rustix::fs::renameat_with(CWD, &self.folder, CWD, &folder, flags).map_err(failed("replace", &folder))?;
        lock(&self.pool.names).insert(name.to_ascii_lowercase());
        Ok(())
    }

    pub fn sync_pool(&self) -> Result<(), PoolError> {
        sync_folder(&self.pool.dir)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        delete_draft(&self.folder);
    }
}

pub(super) fn delete_draft(folder: &Path) {
    // A second try costs little, and a draft that stays takes up its space until the pool is next opened.
    let outcome = fs::remove_dir_all(folder).or_else(|_| fs::remove_dir_all(folder));
    if let Err(error) = outcome
        && error.kind() != io::ErrorKind::NotFound
    {
        tracing::warn!("{}", failed("delete", folder)(error));
    }
}

fn new_file(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create_new(true).mode(0o600).open(path)
}

/// A folder that has just been put in its pool. Unless it is kept, dropping this takes it out again.
pub struct Placed {
    pub pool: Arc<Pool>,
    pub name: String,
    pending: Option<Pending>,
    stays: AtomicBool,
}

impl Placed {
    /// Makes them stay through a crash. Doing that for many at once takes one commit of the journal.
    pub fn confirm<'a>(all: impl Iterator<Item = &'a Self> + Clone) -> Result<(), PoolError> {
        let folders = all.filter(|it| it.pending.is_some()).map(|it| folder_in_pool(&it.pool.dir, &it.name));
        folders.clone().try_for_each(|folder| remove_pending(&folder))?;
        folders.into_iter().try_for_each(|folder| sync_folder(&folder))
    }

    /// The same, for a caller that a pool which hangs must not hold up.
    pub fn confirm_within(all: &[Arc<Self>], within: Duration) -> Result<(), PoolError> {
        let Some(first) = all.first() else { return Ok(()) };
        let confirm = |all: Vec<Arc<Self>>| Self::confirm(all.iter().map(Arc::as_ref));
        let answer = fan_out("confirm", vec![all.to_vec()], within, confirm).pop().flatten();
        answer.unwrap_or_else(|| Err(PoolError::NoAnswer(first.pool.dir.clone())))
    }

    /// For one that is kept, and could not be confirmed. That is tried again each second.
    pub fn leave_to_recovery(&self) {
        lock(&self.pool.undecided).push(self.name.to_ascii_lowercase());
    }

    pub fn keep(&self) {
        self.stays.store(true, Ordering::SeqCst);
    }
}

pub(super) fn remove_pending(folder: &Path) -> Result<(), PoolError> {
    let path = folder.join(PENDING_FILE);
    match fs::remove_file(&path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(failed("remove", &path)(error)),
        _ => Ok(()),
    }
}

impl Drop for Placed {
    fn drop(&mut self) {
        if !*self.stays.get_mut()
            && let Err(error) = Draft::retire(&self.pool, &self.name)
        {
            tracing::warn!("{error}");
        }
    }
}
