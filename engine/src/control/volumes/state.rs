//! What the control core knows of one volume, and how it words that.

use std::sync::Arc;
use std::time::Duration;

use tiderace_bdev::copier::Gate;
use tiderace_bdev::{DiskFault, Finding, Reservations, Volume, VolumeInfo};
use tiderace_config as config;
use tiderace_config::text::printable_path;
use tiderace_reactor::{DiskOp, Time};

use crate::control::event_log::Event;

pub(super) const REOPEN_EVERY: Duration = Duration::from_secs(1);
/// A reopening is no fault, so a shorter `offline_timeout` does not make it one.
const REOPENED_WITHIN: Duration = Duration::from_secs(5);

/// A volume, as the start has left it.
pub struct VolumeSetup {
    pub volume: Arc<Volume>,
    pub offline_reason: Option<String>,
    pub reservations: Reservations,
}

impl VolumeSetup {
    /// Online, and without reservations.
    pub fn new(volume: Arc<Volume>) -> Self {
        Self { volume, offline_reason: None, reservations: Reservations::default() }
    }
}

/// A disk goes from online through replacing, closing, offline, opening and replacing back to online.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Online,
    /// Some core has yet to let go of what it was. It cannot while requests are in the disk.
    Replacing {
        was_online: bool,
    },
    /// By a worker.
    Closing,
    Offline {
        retry_at: Time,
    },
    /// By a worker.
    Opening,
    /// It has been removed, and nothing of it is left.
    Vacant,
}

/// Why a disk is closed, which decides whether hosts wait for it. They do only if it can return with all their data.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Outage {
    /// To be opened with other settings.
    Reopening,
    /// Its pause has lasted too long.
    Overdue,
    Pulled,
    Truncated,
    Stopping,
    /// Its client of Ceph has been fenced, or has given its requests up.
    Lost,
    /// It is passing from one gateway or process to another.
    Released,
}

impl Outage {
    pub fn reason(self) -> &'static str {
        match self {
            Self::Reopening => "it is being opened afresh, as asked",
            Self::Overdue => {
                "its move or restore has not ended in time; check the disks under its pools, the config and the state folder"
            }
            Self::Pulled => "its disk has gone; it is served again when that disk is back",
            Self::Truncated => {
                "it has been cut short or overwritten; it is served again when it is whole and nobody writes it"
            }
            Self::Stopping => "the target is stopping",
            Self::Lost => "its hold on its image has ended; it is served again as soon as Ceph allows",
            Self::Released => "it is being taken over",
        }
    }

    /// Whether queued requests go through the old disk, and hosts are told nothing of its return.
    pub fn is_seamless(self) -> bool {
        matches!(self, Self::Reopening | Self::Lost | Self::Released)
    }

    pub fn keeps_data_of(self, disk: &Volume) -> bool {
        match self {
            Self::Reopening | Self::Overdue => !disk.has_failed_flush(),
            Self::Pulled => !disk.has_failed_flush() && !disk.has_unflushed_writes(),
            Self::Truncated | Self::Stopping => false,
            // Ceph has every write that has been acknowledged.
            Self::Lost | Self::Released => true,
        }
    }
}

/// A job is putting another file in a volume's place. No request may reach either until the job says so.
pub(super) struct Pause {
    /// It tells that job from others.
    pub gate: Arc<Gate>,
    /// When the volume goes offline instead.
    pub deadline: Time,
}

pub(in crate::control) struct VolumeState {
    pub(super) settings: config::Volume,
    /// It is no longer in the config, and gives up its slot once it is closed.
    pub(super) is_removed: bool,
    pub(super) volume: Arc<Volume>,
    pub(super) offline_reason: Option<String>,
    /// While hosts wait for it: since when.
    pub(super) awaited_since: Option<Time>,
    /// `None` until it has been closed once.
    pub(super) outage: Option<Outage>,
    pub(super) stage: Stage,
    /// Of its open disk.
    pub(super) finding: Finding,
    /// Its file system has yet to answer an earlier check.
    pub(super) is_unchecked: bool,
    /// It outlasts the closing of the disk, and keeps that from being opened.
    pub(super) pause: Option<Pause>,
    /// Its group does not want this gateway to serve it.
    pub(super) is_elsewhere: bool,
    /// Since it was last open. What hosts have set there, such as a RESERVE, has ended as by a reset.
    pub(super) was_elsewhere: bool,
    /// Kept so that no data core frees it.
    pub(super) former_stand_in: Option<Arc<Volume>>,
}

impl VolumeState {
    pub(super) fn new(
        volume: Arc<Volume>,
        offline_reason: Option<String>,
        settings: config::Volume,
        now: Time,
    ) -> Self {
        let is_online = volume.info.online;
        Self {
            settings,
            is_removed: false,
            volume,
            offline_reason,
            awaited_since: if is_online { None } else { Some(now) },
            outage: None,
            stage: if is_online { Stage::Online } else { Stage::Offline { retry_at: Time::ZERO + REOPEN_EVERY } },
            finding: Finding::Intact,
            is_unchecked: false,
            pause: None,
            is_elsewhere: false,
            was_elsewhere: false,
            former_stand_in: None,
        }
    }

    pub fn settings(&self) -> &config::Volume {
        &self.settings
    }

    pub fn volume(&self) -> &Arc<Volume> {
        &self.volume
    }

    pub fn info(&self) -> VolumeInfo {
        self.volume.info
    }

    pub fn is_removed(&self) -> bool {
        self.is_removed
    }

    /// Its file has been deleted or replaced. That file may be the only copy, so it stays open.
    pub fn is_stale(&self) -> bool {
        matches!(self.finding, Finding::Stale { .. })
    }

    pub fn is_vacant(&self) -> bool {
        self.stage == Stage::Vacant
    }

    pub fn is_closing(&self) -> bool {
        self.is_leaving() || self.stage == Stage::Closing
    }

    /// Whether the kernel may still have I/O of a disk that we are letting go of.
    pub fn is_leaving(&self) -> bool {
        self.stage == Stage::Replacing { was_online: true }
    }

    /// Whether its disk is back, but some core has yet to take it.
    pub fn is_returning(&self) -> bool {
        self.stage == Stage::Replacing { was_online: false }
    }

    /// Whether its back end is one that can be checked, closed and opened again, as RAM cannot.
    pub(super) fn is_on_disk(&self) -> bool {
        self.volume.info.has_write_cache()
    }

    pub(super) fn has_open_disk(&self) -> bool {
        self.is_on_disk() && self.stage == Stage::Online
    }

    pub(super) fn needs_flush(&self) -> bool {
        self.volume.info.online && self.is_on_disk() && !self.volume.info.read_only
    }

    /// Whether only opening its disk afresh makes it whole again.
    pub(super) fn needs_reopening(&self) -> bool {
        !self.is_removed && (self.is_stale() || self.volume.has_failed_flush())
    }

    /// Its settings may have changed while its disk was being opened.
    pub(super) fn wants(&self, opened: &Volume) -> bool {
        !self.is_removed
            && !self.is_elsewhere
            && self.settings.agrees_with(opened.info.read_only, opened.info.geometry.block_size)
    }

    /// What the cores have in its place while it is offline.
    pub(super) fn stand_in(&self) -> Volume {
        Volume::offline(VolumeInfo { read_only: self.settings.read_only, ..self.volume.info })
    }

    /// When hosts stop waiting for it, if they wait.
    pub(super) fn give_up_at(&self, offline_timeout: Duration) -> Option<Time> {
        let since = self.awaited_since.filter(|_| !self.is_removed && !self.is_elsewhere)?;
        let is_reopening = self.outage.is_some_and(Outage::is_seamless);
        Some(since + if is_reopening { offline_timeout.max(REOPENED_WITHIN) } else { offline_timeout })
    }

    /// The state that `status` shows, with its reason.
    pub fn state(&self) -> (&'static str, Option<String>) {
        if self.is_removed {
            ("removed", None)
        } else if self.is_elsewhere {
            ("standby", None)
        } else if !self.volume.info.online {
            ("offline", self.offline_reason.clone())
        } else if self.is_stale() {
            ("stale", self.offline_reason.clone())
        } else if self.volume.has_failed_flush() {
            ("flush_failed", Some(self.failed_flush_advice()))
        } else {
            ("online", None)
        }
    }

    pub fn waits_for(&self) -> Option<&'static str> {
        match self.stage {
            Stage::Replacing { .. } if !self.volume.info.online => Some("its requests to leave the disk"),
            Stage::Closing => Some("its disk to be closed"),
            Stage::Opening if self.settings.rbd().is_some() => Some("Ceph to hand its image over"),
            Stage::Opening => Some("its disk to be opened"),
            Stage::Online if self.is_removed => Some("its disk to be flushed"),
            Stage::Online if self.is_unchecked => Some("its file system to answer a check"),
            _ if self.pause.is_some() && !self.is_removed => Some("its new file to be put in place"),
            Stage::Offline { .. } if self.awaited_since.is_some() && !self.is_elsewhere => {
                Some("its disk to return; hosts wait until offline_timeout")
            }
            _ => None,
        }
    }

    /// For a message. Empty if it has none.
    pub fn printable_path(&self) -> String {
        self.settings.path().map(printable_path).unwrap_or_default()
    }

    fn failed_flush_advice(&self) -> String {
        format!(
            "acknowledged writes may be lost, so every flush fails; mend the disk, run `tiderace volume reopen {}`, and \
             check the hosts' file systems",
            self.settings.name
        )
    }

    /// Notes what has become of a file that stays open.
    pub(super) fn note_finding(&mut self, finding: Finding) -> Event {
        let name = &self.settings.name;
        let path = self.printable_path();
        self.offline_reason = None;
        self.finding = finding;
        match &self.finding {
            Finding::Intact => Event::info("volume_online", format!("volume {name} has its file at {path} again")),
            Finding::Moved => Event::warning(
                "volume_moved",
                format!(
                    "volume {name} serves on, but its file is no longer at {path}; move it back, or set file to its \
                     new path before the next start"
                ),
            ),
            Finding::Stale { open_file } => {
                let reason = self.offline_reason.insert(format!(
                    "{path} has been deleted or replaced, so writes are refused. The open file may be the only copy: \
                     before any restart, save it with `cp {} COPY`; then move the copy that you want to that path, and \
                     run `tiderace volume reopen {name} --force`",
                    open_file.display()
                ));
                Event::warning("volume_stale", format!("volume {name} is stale: {reason}"))
            }
            Finding::Cut => unreachable!("a file that has been cut short is closed"),
        }
    }

    pub(super) fn describe_fault(&self, DiskFault { op, errno, .. }: DiskFault) -> Event {
        let what = match op {
            DiskOp::Read { offset, .. } => format!("a read at byte {offset}"),
            DiskOp::Write { offset, .. } | DiskOp::Zero { offset, .. } => format!("a write at byte {offset}"),
            DiskOp::Flush => "a flush".into(),
        };
        let mut text = format!("volume {}: {what} failed: {errno}", self.settings.name);
        if self.volume.has_failed_flush() {
            text += &format!("; {}", self.failed_flush_advice());
        }
        Event::warning("disk_error", text)
    }
}
