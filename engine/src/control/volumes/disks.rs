//! All that opens, checks or closes a volume's back end. These calls may block, so each is a job for a worker.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use tiderace_bdev::{Extent, Finding, Identity, Reservations, Volume};
use tiderace_reactor::Lane;

/// Finds the disks behind volumes, and stores what belongs to them. Its calls run on workers.
pub trait DiskFinder: Clone + Send + 'static {
    /// Those of these open volumes whose disks have left the system. Must not wait on any disk.
    fn gone(&self, volumes: &[u16]) -> Vec<u16>;
    /// Opens an offline volume, if the very disk that it stands for is there and free. Otherwise says why not.
    fn reopen(&self, volume: u16) -> Result<Reopened, String>;
    /// Returns once they would survive a loss of power.
    fn save_reservations(&self, swap: &ReservationSwap) -> Result<Swapped, String>;

    fn extent(&self, volume: &Volume, offset: u64) -> Extent {
        volume.extent(offset)
    }

    /// Those of these open volumes that [`Self::check`] is for. Must not wait on any disk.
    fn by_file_system(&self, _volumes: &[u16]) -> BTreeMap<u64, Vec<u16>> {
        BTreeMap::new()
    }

    /// What has become of an open disk, if that is clear.
    fn check(&self, _index: u16, _volume: &Volume) -> Option<Finding> {
        None
    }

    /// Closes a disk that has no request left.
    fn close(&self, _index: u16, _volume: Arc<Volume>) {}
}

pub struct Reopened {
    pub volume: Volume,
    /// Where another process may have served it meanwhile: as that has left them.
    pub reservations: Option<Box<StoredReservations>>,
}

/// A volume's reservations, as they are stored.
#[derive(Clone, Debug, Default)]
pub struct StoredReservations {
    pub reservations: Reservations,
    /// Where other gateways change them too, a later change has a higher one. Otherwise it is 0.
    pub serial: u64,
    /// The registrant that has made the last change, as it displays.
    pub by: String,
    /// Those whom that has preempted also lose their commands.
    pub aborts: bool,
}

impl From<Reservations> for StoredReservations {
    fn from(reservations: Reservations) -> Self {
        Self { reservations, ..Self::default() }
    }
}

/// A change of reservations, to be stored.
pub struct ReservationSwap {
    pub identity: Identity,
    /// What it was decided on.
    pub before: Reservations,
    pub after: Reservations,
    /// As in [`StoredReservations`].
    pub by: String,
    pub aborts: bool,
}

pub enum Swapped {
    /// Unless it `is_confirmed`, the gateway that serves the volume may not have it in force yet.
    Made { serial: u64, is_confirmed: bool },
    /// Another gateway has changed them first, so it must be decided again.
    Outdated(Box<StoredReservations>),
}

impl Swapped {
    /// Where no other process changes them.
    pub const MADE: Self = Self::Made { serial: 0, is_confirmed: true };
}

impl From<Volume> for Reopened {
    fn from(volume: Volume) -> Self {
        Self { volume, reservations: None }
    }
}

pub(in crate::control) enum DiskJob {
    /// Finds which of these open volumes have lost their disks, and which file systems the others are on.
    CheckDisks(Vec<u16>),
    CheckFiles {
        file_system: u64,
        volumes: Vec<(u16, Weak<Volume>)>,
    },
    Reopen(u16),
    Close(u16, Arc<Volume>),
    /// For the control request with this number, from this core.
    MapExtent {
        slot: u16,
        volume: Arc<Volume>,
        offset: u64,
        core: usize,
        number: u32,
    },
    SaveReservations {
        slot: u16,
        swap: Box<ReservationSwap>,
        is_pooled: bool,
    },
}

pub enum DiskDone {
    DisksChecked {
        gone: Vec<u16>,
        by_file_system: BTreeMap<u64, Vec<u16>>,
    },
    /// Each finding comes with what the volume was when it was asked for.
    FilesChecked {
        file_system: u64,
        findings: Vec<(u16, Weak<Volume>, Finding)>,
    },
    Reopened(u16, Result<Reopened, String>),
    Closed(u16),
    ExtentMapped {
        core: usize,
        number: u32,
        extent: Extent,
    },
    ReservationsSaved(u16, Result<Swapped, String>),
}

impl DiskJob {
    pub fn lane(&self) -> Lane {
        match self {
            Self::CheckDisks(_) => Lane("disk-check", 0),
            // One file system that hangs must not hold up the others.
            Self::CheckFiles { file_system, .. } => Lane("file-check", *file_system),
            // In one lane, so that a volume is closed only after its extents have been mapped.
            Self::Reopen(slot) | Self::Close(slot, _) | Self::MapExtent { slot, .. } => Lane("volume", (*slot).into()),
            // A pool that hangs must not hold up the state folder, or another pool.
            Self::SaveReservations { slot, is_pooled: true, .. } => Lane("pool-state", (*slot).into()),
            Self::SaveReservations { .. } => Lane("state", 0),
        }
    }

    pub fn run(self, disks: &impl DiskFinder) -> DiskDone {
        match self {
            Self::CheckDisks(open) => {
                DiskDone::DisksChecked { gone: disks.gone(&open), by_file_system: disks.by_file_system(&open) }
            }
            Self::CheckFiles { file_system, volumes } => {
                let check = |(slot, volume): (u16, Weak<Volume>)| {
                    let finding = disks.check(slot, &*volume.upgrade()?)?;
                    Some((slot, volume, finding))
                };
                DiskDone::FilesChecked { file_system, findings: volumes.into_iter().filter_map(check).collect() }
            }
            Self::Reopen(slot) => DiskDone::Reopened(slot, disks.reopen(slot)),
            Self::Close(slot, volume) => {
                disks.close(slot, volume);
                DiskDone::Closed(slot)
            }
            Self::MapExtent { volume, offset, core, number, .. } => {
                DiskDone::ExtentMapped { core, number, extent: disks.extent(&volume, offset) }
            }
            Self::SaveReservations { slot, swap, .. } => {
                DiskDone::ReservationsSaved(slot, disks.save_reservations(&swap))
            }
        }
    }
}
