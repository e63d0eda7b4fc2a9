//! Opens a volume's file or device, if it is fit to be served.

use tiderace_bdev::{LockedDisk, OpenError, OpenOptions, OpenedDisk, Origin};
use tiderace_config::{self as config, Config, format_size};
use uuid::Uuid;

use crate::state::{Disks, Offline};

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error(transparent)]
    Open(#[from] OpenError),
    /// Hosts know the volume, and this is not its disk, or not all of it.
    #[error("{}", .0.reason)]
    Offline(Offline),
    #[error(
        "it is a {format} image, whose raw bytes are not the disk that it holds; convert it with `qemu-img convert -O \
         raw`, or {fix} to serve them all the same"
    )]
    NotRaw { format: &'static str, fix: &'static str },
    /// Its pool does not give it, or this is what a move has left behind. The text has the cause and the fix.
    #[error("{0}")]
    Unavailable(String),
    #[error("no pool that is online has this snapshot; see `tiderace snapshot list` and `tiderace pool list`")]
    NoSnapshot,
}

pub struct Opening<'a> {
    pub config: &'a Config,
    pub volume: &'a config::Volume,
    pub disks: &'a Disks,
    /// It has been offline, so its file is not created, and may be on its way in.
    pub is_awaited: bool,
}

impl Opening<'_> {
    /// Nothing on the disk is changed until it has passed every check.
    pub fn open(&self) -> Result<OpenedDisk, Refusal> {
        let Self { config, volume, disks, is_awaited } = *self;
        let mut options = OpenOptions {
            path: volume.path().ok_or(OpenError::WrongType)?.to_owned(),
            block_size: volume.block_size,
            read_only: volume.read_only,
            bytes: volume.bytes(),
            create: !is_awaited && !disks.knows(config, volume),
        };
        let locked = LockedDisk::open(&options)?;
        let remembered = disks.recall(config, volume, &locked.origin).map_err(Refusal::Offline)?;
        let is_restored = remembered.is_some_and(|disk| disk.is_restored);
        // A copy may close the file between its parts.
        if is_awaited && (is_restored || remembered.is_none()) && locked.was_just_written() {
            return Err(OpenError::Written.into());
        }
        // A host may write any header to its disk, so only a file that no host has had is judged by it.
        match remembered {
            None => self.check_format(&locked)?,
            Some(disk) => {
                if is_restored && let Err(refusal) = self.check_format(&locked) {
                    return Err(Refusal::Offline(Offline::new(disk.uuid, &refusal.to_string())));
                }
                check_length(config, volume, locked.bytes, disk.least_bytes, disk.block_size)
                    .map_err(|reason| Refusal::Offline(Offline::new(disk.uuid, &reason)))?;
            }
        }
        if !volume.sets_block_size {
            options.block_size = remembered.map_or(locked.own_block_size(), |disk| disk.block_size);
        }
        let mut disk = locked.prepare(&options)?;
        if is_restored && matches!(disk.origin, Origin::File(_)) {
            let mut note = "its file is not the one that was served last, and is taken for a backup of it".to_owned();
            if !config.from_flags {
                note += &format!("; if it is another disk, set uuid = \"{}\" and restart", Uuid::new_v4());
            }
            disk.notes.push(note);
        }
        Ok(disk)
    }

    fn check_format(&self, locked: &LockedDisk) -> Result<(), Refusal> {
        if self.volume.is_raw {
            return Ok(());
        }
        let fix = if self.config.from_flags { "add --format raw" } else { "set format = \"raw\" (--format raw)" };
        locked.image_format().map_or(Ok(()), |format| Err(Refusal::NotRaw { format, fix }))
    }
}

/// For a disk of `bytes`, of which hosts know `least_bytes`.
pub(super) fn check_length(
    config: &Config,
    volume: &config::Volume,
    bytes: u64,
    least_bytes: u64,
    block_size: u32,
) -> Result<(), String> {
    let whole_blocks = bytes - bytes % u64::from(block_size);
    if bytes >= least_bytes || volume.bytes() == Some(whole_blocks) {
        return Ok(());
    }
    let mut reason = format!("it has {} of its {}; put all of it back", format_size(bytes), format_size(least_bytes));
    if whole_blocks > 0 && volume.path().is_some() {
        let how = if config.from_flags {
            "restart with --size".to_owned()
        } else {
            format!("run tiderace volume resize {}", volume.name)
        };
        reason += &format!(", or if it is meant to be shorter, {how} {whole_blocks}");
    }
    Err(reason)
}
