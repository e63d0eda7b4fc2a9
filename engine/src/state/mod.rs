//! The state folder: what must outlive the process and is not in the config.

mod disks;
mod folder;
mod format;
mod identity;
mod pooled;
mod recall;
mod reservations;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use disks::{Disks, ServedDevice};
use folder::Folder;
pub use folder::STATE_FILE;
pub use format::BLOCK_SIZES;
pub use pooled::{PooledDisk, PooledDisks};
pub use recall::{FormerDisk, Offline, Remembered};
pub use reservations::{ReservationFiles, boot_id, decode_reservations, encode_reservations};
use tiderace_config::Config;
use tiderace_config::text::{printable, printable_path};

/// Each displays as one line, with the cause and the fix.
#[derive(Debug, thiserror::Error)]
pub enum StateError {
    #[error(
        "the state folder {} is in use by another tiderace; stop that one, or give this one its own --state-dir and \
         --socket",
        printable_path(.0)
    )]
    InUse(PathBuf),
    #[error("the state folder {} has been replaced meanwhile; try again", printable_path(.0))]
    Replaced(PathBuf),
    #[error("the state folder {} is gone; put it back, or make an empty one there", printable_path(.0))]
    Gone(PathBuf),
    #[error("cannot {action} {}: {cause}; {}", printable_path(.path), advice(.cause))]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    #[error(
        "{} is damaged ({}); restore it from a backup, or move it away to give every disk a new identity",
        printable_path(.path),
        printable(.cause)
    )]
    Damaged { path: PathBuf, cause: String },
    #[error(
        "{} is in format {version}, from a newer tiderace; upgrade, or choose another --state-dir",
        printable_path(.path)
    )]
    Newer { path: PathBuf, version: u64 },
    #[error(
        "cannot read {} ({}), so no host may use the volume; restore the file, or remove it once no host relies on its \
         reservations, and restart",
        printable_path(.path),
        printable(.cause)
    )]
    ReservationsLost { path: PathBuf, cause: String },
    #[error("every port id has been given out; set id in [ports.{0}]")]
    NoPortId(String),
}

fn advice(cause: &io::Error) -> &'static str {
    tiderace_config::files::limit_to_raise(cause)
        .unwrap_or("check its permissions and free space, or choose another --state-dir")
}

/// An open state folder, locked against other processes until this is dropped.
///
/// Only [`State::open`] and [`State::save`] touch a disk. Save before any host can learn an id or a uuid.
#[derive(Debug)]
pub struct State {
    folder: Folder,
    /// By port name, in lower case.
    port_ids: BTreeMap<String, u16>,
    disks: Arc<Disks>,
    /// Identities that will not come again, whose reservations go with the next save.
    ended: Vec<uuid::Uuid>,
    /// The encoding of what is known to be on disk.
    saved: Vec<u8>,
    pooled: Arc<PooledDisks>,
    pooled_saved: Vec<u8>,
}

/// What a [`State`] held, for going back to after a change that has failed.
pub struct Checkpoint {
    port_ids: BTreeMap<String, u16>,
    disks: Arc<Disks>,
    pooled: Arc<PooledDisks>,
    ended: Vec<uuid::Uuid>,
}

impl State {
    pub fn open(dir: impl AsRef<Path>) -> Result<Self, StateError> {
        Self::load(Folder::open(dir.as_ref())?)
    }

    /// For an upgrade, with what [`Self::offer`] has given the process that has the folder.
    pub fn inherit(dir: &Path, lock_file: File) -> Result<Self, StateError> {
        Self::load(Folder::inherit(dir, lock_file)?)
    }

    /// Makes the folder hold this state, whatever has been done to it, for the next process to read. Gives its lock.
    pub fn offer(&mut self) -> Result<File, StateError> {
        self.folder.lock_if_replaced()?;
        self.saved = folder::read(&self.folder.state_file()).ok().flatten().unwrap_or_default();
        self.pooled_saved = PooledDisks::read(self.folder.path()).map(|found| found.encode()).unwrap_or_default();
        self.save()?;
        self.folder.share_lock()
    }

    fn load(folder: Folder) -> Result<Self, StateError> {
        let (port_ids, disks) = folder::load(folder.path())?;
        let pooled = PooledDisks::read(folder.path())?;
        Ok(Self {
            pooled_saved: pooled.encode(),
            pooled: pooled.into(),
            saved: format::encode(&port_ids, &disks),
            folder,
            port_ids,
            disks: disks.into(),
            ended: Vec::new(),
        })
    }

    pub fn checkpoint(&self) -> Checkpoint {
        Checkpoint {
            port_ids: self.port_ids.clone(),
            disks: self.disks.clone(),
            pooled: self.pooled.clone(),
            ended: self.ended.clone(),
        }
    }

    pub fn restore(&mut self, checkpoint: Checkpoint) {
        self.port_ids = checkpoint.port_ids;
        self.disks = checkpoint.disks;
        self.pooled = checkpoint.pooled;
        self.ended = checkpoint.ended;
    }

    pub fn reservation_files(&self) -> ReservationFiles {
        ReservationFiles::new(self.folder.path())
    }

    /// Nothing may be saved after this.
    pub fn unlock(&self) {
        self.folder.unlock();
    }

    /// The id of each of the config's ports, in order.
    pub fn port_ids(&mut self, config: &Config) -> Result<Vec<u16>, StateError> {
        let explicit: HashSet<u16> = config.ports.iter().filter_map(|port| port.id).collect();
        self.port_ids.retain(|_, id| !explicit.contains(id));
        // The ids of removed ports stay taken, since hosts may still remember them.
        let taken: HashSet<u16> = self.port_ids.values().chain(&explicit).copied().collect();
        let mut free = (1..=u16::MAX).filter(|id| !taken.contains(id));

        let mut ids = Vec::with_capacity(config.ports.len());
        for port in &config.ports {
            let name = port.name.to_ascii_lowercase();
            let id = port.id.or_else(|| self.port_ids.get(&name).copied()).or_else(|| free.next());
            let id = id.ok_or_else(|| StateError::NoPortId(port.name.clone()))?;
            self.port_ids.insert(name, id);
            ids.push(id);
        }
        Ok(ids)
    }

    /// By the port's name in lower case, also of ports that have been removed.
    pub fn all_port_ids(&self) -> &BTreeMap<String, u16> {
        &self.port_ids
    }

    /// All gateways of a group give a port the same id.
    pub fn adopt_port_ids(&mut self, ids: &BTreeMap<String, u16>) {
        self.port_ids.clone_from(ids);
    }

    pub fn has_failed_save(&self) -> bool {
        self.saved.is_empty() || self.pooled_saved.is_empty()
    }

    /// Makes every change so far durable. Writes nothing if there is none.
    pub fn save(&mut self) -> Result<(), StateError> {
        let pooled_file = self.folder.path().join(pooled::POOLED_FILE);
        save_if_changed(&pooled_file, self.pooled.encode(), &mut self.pooled_saved)?;
        save_if_changed(&self.folder.state_file(), format::encode(&self.port_ids, &self.disks), &mut self.saved)?;
        for uuid in std::mem::take(&mut self.ended) {
            self.reservation_files().remove(tiderace_bdev::Identity(uuid.into_bytes()));
        }
        Ok(())
    }
}

fn save_if_changed(path: &Path, bytes: Vec<u8>, saved: &mut Vec<u8>) -> Result<(), StateError> {
    if bytes != *saved {
        // After a failure either version may be on disk, so the next save must write whatever it holds.
        saved.clear();
        folder::replace(path, &bytes)?;
        *saved = bytes;
    }
    Ok(())
}
