//! Disks that go and come back: online → leaving (each core lets go) → closed by a worker → offline → reopened.
//!
//! A volume whose file has been deleted or replaced is stale instead. That file may be the only copy, so it stays open.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};
use std::time::Duration;

use tiderace_bdev::{DiskFault, Extent, Finding, Identity, Reservations, Volume, VolumeInfo};
use tiderace_config as config;
use tiderace_config::text::printable_path;
use tiderace_reactor::{DiskOp, Lane, Time, Workers};

use super::policies::Asker;
use super::{Control, Done, Platform};
use crate::data::ToCore;

/// So that a change is acted on within a second.
const CHECK_EVERY: Duration = Duration::from_millis(500);
const REOPEN_EVERY: Duration = Duration::from_secs(1);
const RECONFIGURED: &str = "it is being opened afresh, as asked";
const REOPENED_WITHIN: Duration = Duration::from_secs(5);
const CUT: &str = "it has been cut short or overwritten; it is served again when it is whole and nobody writes it";
const CLOSING: &str = "its disk to be closed";

/// Finds the disks behind volumes, and stores what belongs to them. Its calls run on workers.
pub trait DiskFinder: Clone + Send + 'static {
    /// Those of these open volumes whose disks have left the system. Must not wait on any disk.
    fn gone(&self, volumes: &[u16]) -> Vec<u16>;
    /// Opens an offline volume, if the very disk that it stands for is there and free. Otherwise says why not.
    fn reopen(&self, volume: u16) -> Result<Volume, String>;
    /// Returns once they would survive a loss of power.
    fn save_reservations(&self, volume: Identity, reservations: &Reservations) -> Result<(), String>;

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

pub enum DiskDone {
    Mapped(Asker, Extent),
    Saved(u16, Result<(), String>),
    Checked {
        gone: Vec<u16>,
        by_file_system: BTreeMap<u64, Vec<u16>>,
    },
    /// In this file system. Each finding comes with what the volume was when it was asked for.
    Found(u64, Vec<(u16, Weak<Volume>, Finding)>),
    Closed(u16),
    Freed,
    Reopened(u16, Result<Volume, String>),
}

enum Stage {
    Online,
    /// This many cores have yet to let go of what it was. They cannot while requests are in its disk.
    Replacing {
        old: Arc<Volume>,
        cores: usize,
    },
    /// To be tried again at this time.
    Offline(Time),
    /// A worker is doing this.
    Waiting(&'static str),
    /// It has been removed, and nothing of it is left.
    Vacant,
}

/// Why a disk is closed, which decides whether hosts wait for it. They do only if it can return with all their data.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Outage {
    /// To be opened with other settings.
    Reopening,
    Pulled,
    Cut,
    Stopping,
}

impl Outage {
    fn reason(self) -> &'static str {
        match self {
            Self::Reopening => RECONFIGURED,
            Self::Pulled => "its disk has gone; it is served again when that disk is back",
            Self::Cut => CUT,
            Self::Stopping => "the target is stopping",
        }
    }

    fn keeps_data_of(self, disk: &Volume) -> bool {
        match self {
            Self::Reopening => !disk.has_failed_flush(),
            Self::Pulled => !disk.has_failed_flush() && !disk.has_unflushed_writes(),
            Self::Cut | Self::Stopping => false,
        }
    }
}

pub(super) struct VolumeState {
    pub settings: config::Volume,
    /// It is no longer in the config, and gives up its slot once it is closed.
    pub removed: bool,
    pub volume: Arc<Volume>,
    pub offline_reason: Option<String>,
    /// While hosts wait for it: since when.
    pub awaited_since: Option<Time>,
    /// `None` until it has been closed once.
    outage: Option<Outage>,
    stage: Stage,
    /// Of its open disk.
    finding: Finding,
    /// Its file system has yet to answer an earlier check.
    is_unchecked: bool,
}

impl VolumeState {
    pub fn new(VolumeSetup { volume, offline_reason, .. }: VolumeSetup, settings: config::Volume, now: Time) -> Self {
        let stage = if volume.info.online { Stage::Online } else { Stage::Offline(Time::ZERO + REOPEN_EVERY) };
        Self {
            settings,
            removed: false,
            awaited_since: (!volume.info.online).then_some(now),
            volume,
            offline_reason,
            outage: None,
            stage,
            finding: Finding::Intact,
            is_unchecked: false,
        }
    }

    /// The state that `status` shows, with its reason.
    pub fn state(&self) -> (&'static str, Option<String>) {
        match self.volume.info.online {
            _ if self.removed => ("removed", None),
            true if self.is_stale() => ("stale", self.offline_reason.clone()),
            true if self.volume.has_failed_flush() => ("flush_failed", Some(self.failed_flush_advice())),
            true => ("online", None),
            false => ("offline", self.offline_reason.clone()),
        }
    }

    fn failed_flush_advice(&self) -> String {
        format!(
            "acknowledged writes may be lost, so every flush fails; mend the disk, run `tiderace volume reopen {}`, and \
             check the hosts' file systems",
            self.settings.name
        )
    }

    /// Its settings may have changed while its disk was being opened.
    fn wants(&self, Volume { info, .. }: &Volume) -> bool {
        !self.removed && self.settings.agrees_with(info.read_only, info.geometry.block_size)
    }

    pub fn is_stale(&self) -> bool {
        matches!(self.finding, Finding::Stale { .. })
    }

    pub fn is_vacant(&self) -> bool {
        matches!(self.stage, Stage::Vacant)
    }

    pub fn waits_for(&self) -> Option<&'static str> {
        match self.stage {
            Stage::Replacing { .. } if !self.volume.info.online => Some("its requests to leave the disk"),
            Stage::Waiting(what) => Some(what),
            Stage::Online if self.removed => Some("its disk to be flushed"),
            Stage::Online if self.is_unchecked => Some("its file system to answer a check"),
            Stage::Offline(_) if self.awaited_since.is_some() => {
                Some("its disk to return; hosts wait until offline_timeout")
            }
            _ => None,
        }
    }

    fn has_open_disk(&self) -> bool {
        self.volume.info.has_write_cache() && matches!(self.stage, Stage::Online)
    }

    pub fn is_closing(&self) -> bool {
        self.is_leaving() || matches!(self.stage, Stage::Waiting(CLOSING))
    }

    /// Whether the kernel may still have I/O of a disk that we are letting go of.
    pub fn is_leaving(&self) -> bool {
        matches!(&self.stage, Stage::Replacing { old, .. } if old.info.online)
    }
}

/// When to look at the disks next.
pub(super) struct DiskWatch {
    /// `None` while a check runs.
    check_at: Option<Time>,
    reopen_at: Time,
    /// When hosts are next to stop waiting for a volume.
    give_up_at: Time,
    /// The file systems that a worker is looking at.
    checking: BTreeSet<u64>,
}

impl DiskWatch {
    pub fn new() -> Self {
        Self { check_at: Some(Time::ZERO), reopen_at: Time::ZERO, give_up_at: Time::ZERO, checking: BTreeSet::new() }
    }
}

impl<P: Platform> Control<P> {
    pub(super) fn advance_volumes(&mut self) -> Time {
        if self.shutdown.is_some() {
            return Time::NEVER;
        }
        if self.disk_watch.check_at.take_if(|at| *at <= self.now).is_some() {
            self.check_disks();
        }
        if self.disk_watch.reopen_at <= self.now {
            self.reopen_disks();
        }
        if self.disk_watch.give_up_at <= self.now {
            self.give_up_volumes();
        }
        self.disk_watch.check_at.unwrap_or(Time::NEVER).min(self.disk_watch.reopen_at).min(self.disk_watch.give_up_at)
    }

    fn give_up_volumes(&mut self) {
        self.disk_watch.give_up_at = Time::NEVER;
        for index in (0..).take(self.volumes.len()) {
            let state = &self.volumes[usize::from(index)];
            let Some(since) = state.awaited_since.filter(|_| !state.removed) else { continue };
            // A reopening is no fault, so a short timeout does not make it one.
            let least = if state.outage == Some(Outage::Reopening) { REOPENED_WITHIN } else { Duration::ZERO };
            let deadline = since + self.config.runtime.offline_timeout.max(least);
            if self.now < deadline {
                self.disk_watch.give_up_at = self.disk_watch.give_up_at.min(deadline);
                continue;
            }
            let line =
                format!("volume {} is still offline after offline_timeout; hosts now get errors", state.settings.name);
            self.journal.record("volume_offline", true, line, self.now);
            self.set_awaited(index, false);
        }
    }

    fn set_awaited(&mut self, index: u16, is_awaited: bool) {
        self.volumes[usize::from(index)].awaited_since = is_awaited.then_some(self.now);
        if is_awaited {
            self.disk_watch.give_up_at = self.now;
        }
        self.publish_state(index);
    }

    fn check_disks(&mut self) {
        let on_disk = |state: &VolumeState| !state.is_vacant() && state.volume.info.has_write_cache();
        if !self.volumes.iter().any(on_disk) {
            self.disk_watch.check_at = Some(Time::NEVER);
            return;
        }
        // Only a check or a stop takes a volume offline, so these are still the same disks when the answer comes.
        let open: Vec<u16> =
            (0..).zip(&self.volumes).filter(|(_, state)| state.has_open_disk()).map(|(index, _)| index).collect();
        let disks = self.disks.clone();
        self.workers.run(Lane("disk-check", 0), move || {
            Done::Disk(DiskDone::Checked { gone: disks.gone(&open), by_file_system: disks.by_file_system(&open) })
        });
    }

    /// In a lane of its own, as it may hang.
    fn check_file_system(&mut self, file_system: u64, indices: Vec<u16>) {
        let is_busy = !self.disk_watch.checking.insert(file_system);
        let mut volumes = Vec::new();
        for index in indices {
            let state = &mut self.volumes[usize::from(index)];
            state.is_unchecked = is_busy;
            volumes.push((index, Arc::downgrade(&state.volume)));
        }
        if is_busy {
            return;
        }
        let disks = self.disks.clone();
        self.workers.run(Lane("file-check", file_system), move || {
            let check = |(index, volume): (u16, Weak<Volume>)| {
                let finding = disks.check(index, &*volume.upgrade()?)?;
                Some((index, volume, finding))
            };
            Done::Disk(DiskDone::Found(file_system, volumes.into_iter().filter_map(check).collect()))
        });
    }

    fn act_on(&mut self, index: u16, finding: Finding) {
        let state = &mut self.volumes[usize::from(index)];
        if state.finding == finding || state.removed || !state.has_open_disk() {
            return;
        }
        let name = &state.settings.name;
        let path = state.settings.path().map(printable_path).unwrap_or_default();
        let mut reason = None;
        let (kind, line) = match &finding {
            Finding::Cut => return self.close_disk(index, Outage::Cut),
            Finding::Intact => ("volume_online", format!("volume {name} has its file at {path} again")),
            Finding::Moved => (
                "volume_moved",
                format!(
                    "volume {name} serves on, but its file is no longer at {path}; move it back, or set file to its new path before the next start"
                ),
            ),
            Finding::Stale { open_file } => {
                let why = format!(
                    "{path} has been deleted or replaced, so writes are refused. The open file may be the only copy: before \
                     any restart, save it with `cp {} COPY`; then move the copy that you want to that path, and run \
                     `tiderace volume reopen {name} --force`",
                    open_file.display()
                );
                ("volume_stale", format!("volume {name} is stale: {}", reason.insert(why)))
            }
        };
        self.journal.record(kind, finding != Finding::Intact, line, self.now);
        state.finding = finding;
        state.offline_reason = reason;
        self.publish_state(index);
    }

    /// Closes a volume that is stale or has a failed flush, for what is at its path to be opened.
    pub fn reopen_volume(&mut self, uuid: Identity) {
        let is_it = |state: &VolumeState| {
            state.volume.info.identity == uuid
                && (state.is_stale() || state.volume.has_failed_flush())
                && !state.removed
        };
        if let Some((index, _)) = (0..).zip(&self.volumes).find(|(_, state)| is_it(state)) {
            self.cycle_volume(index);
        }
    }

    fn reopen_disks(&mut self) {
        self.disk_watch.reopen_at = Time::NEVER;
        for (index, state) in (0..).zip(&mut self.volumes) {
            match state.stage {
                Stage::Offline(at) if at <= self.now => {
                    state.stage = Stage::Waiting("its disk to be opened");
                    let disks = self.disks.clone();
                    self.workers.run(Lane("volume", index.into()), move || {
                        Done::Disk(DiskDone::Reopened(index, disks.reopen(index)))
                    });
                }
                Stage::Offline(at) => self.disk_watch.reopen_at = self.disk_watch.reopen_at.min(at),
                _ => {}
            }
        }
    }

    pub(super) fn disk_done(&mut self, done: DiskDone) {
        match done {
            DiskDone::Checked { gone, by_file_system } => {
                self.disk_watch.check_at = Some(self.now + CHECK_EVERY);
                for index in gone {
                    self.close_disk(index, Outage::Pulled);
                }
                for (file_system, volumes) in by_file_system {
                    self.check_file_system(file_system, volumes);
                }
            }
            DiskDone::Found(file_system, findings) => {
                self.disk_watch.checking.remove(&file_system);
                for (index, volume, finding) in findings {
                    if volume.as_ptr() == Arc::as_ptr(&self.volumes[usize::from(index)].volume) {
                        self.act_on(index, finding);
                    }
                }
            }
            DiskDone::Mapped(asker, extent) => self.answer(asker, Ok(Some(extent))),
            DiskDone::Saved(index, outcome) => self.saved(index, outcome),
            DiskDone::Closed(index) => {
                self.volumes[usize::from(index)].finding = Finding::Intact;
                self.publish_state(index);
                self.wait_to_reopen(index);
                // Hosts' commands are held meanwhile.
                if let VolumeState { outage: Some(Outage::Reopening), stage: Stage::Offline(at), .. } =
                    &mut self.volumes[usize::from(index)]
                {
                    *at = self.now;
                    self.disk_watch.reopen_at = self.now;
                }
            }
            DiskDone::Freed => {}
            DiskDone::Reopened(index, Ok(volume)) if !self.volumes[usize::from(index)].wants(&volume) => {
                self.drop_disk(index, volume.into())
            }
            DiskDone::Reopened(index, Ok(volume)) => {
                self.replace(index, volume, None);
                self.set_awaited(index, false);
            }
            DiskDone::Reopened(index, Err(reason)) => {
                self.volumes[usize::from(index)].offline_reason = Some(reason);
                self.wait_to_reopen(index);
            }
        }
    }

    /// Takes a volume offline, if it has an open disk.
    pub(super) fn close_disk(&mut self, index: u16, outage: Outage) {
        let state = &mut self.volumes[usize::from(index)];
        if !state.has_open_disk() {
            return;
        }
        state.outage = Some(outage);
        let stand_in = Volume::offline(VolumeInfo { read_only: state.settings.read_only, ..state.volume.info });
        let is_awaited = outage.keeps_data_of(&state.volume) && !state.is_stale() && !state.removed;
        self.set_awaited(index, is_awaited);
        self.replace(index, stand_in, Some(outage.reason().into()));
    }

    /// Flushes and closes a volume's disk, to be opened afresh. A removed volume is let go of instead.
    pub(super) fn cycle_volume(&mut self, index: u16) {
        let state = &self.volumes[usize::from(index)];
        match state.stage {
            // A flush covers the writes of all cores.
            _ if state.has_open_disk() && !state.volume.info.read_only => self.cores[0].send(ToCore::Flush(index)),
            _ if state.has_open_disk() => self.close_disk(index, Outage::Reopening),
            Stage::Online if state.removed => {
                self.replace(index, Volume::offline(state.volume.info), Some(RECONFIGURED.into()))
            }
            Stage::Offline(_) => self.wait_to_reopen(index),
            _ => {}
        }
    }

    /// Has new volumes looked at.
    pub(super) fn watch_disks(&mut self) {
        self.disk_watch.check_at = self.disk_watch.check_at.map(|_| self.now);
        self.disk_watch.reopen_at = self.now;
        self.disk_watch.give_up_at = self.now;
    }

    fn drop_disk(&mut self, index: u16, old: Arc<Volume>) {
        self.volumes[usize::from(index)].stage = Stage::Waiting(CLOSING);
        let disks = self.disks.clone();
        self.workers.run(Lane("volume", index.into()), move || {
            disks.close(index, old);
            Done::Disk(DiskDone::Closed(index))
        });
    }

    fn wait_to_reopen(&mut self, index: u16) {
        if self.volumes[usize::from(index)].removed {
            return self.volumes[usize::from(index)].stage = Stage::Vacant;
        }
        // On a common beat, so that many offline volumes cost one pass over the list.
        let at = self.now.next_multiple(REOPEN_EVERY);
        self.volumes[usize::from(index)].stage = Stage::Offline(at);
        self.disk_watch.reopen_at = self.disk_watch.reopen_at.min(at);
    }

    fn replace(&mut self, index: u16, volume: Volume, offline_reason: Option<String>) {
        let VolumeState { settings: config::Volume { name, .. }, removed, .. } = &self.volumes[usize::from(index)];
        match &offline_reason {
            _ if *removed || self.shutdown.is_some() => {}
            Some(reason) => {
                self.journal.record("volume_offline", true, format!("volume {name} is offline: {reason}"), self.now)
            }
            None => self.journal.record("volume_online", false, format!("volume {name} is online"), self.now),
        }
        let (state, volume) = (&mut self.volumes[usize::from(index)], Arc::new(volume));
        let is_seamless = state.outage == Some(Outage::Reopening)
            && state.awaited_since.is_some()
            && volume.info.geometry == state.volume.info.geometry;
        for core in &mut self.cores {
            core.send(ToCore::Replace { index, volume: volume.clone(), is_seamless });
        }
        let old = std::mem::replace(&mut state.volume, volume);
        (state.stage, state.offline_reason) = (Stage::Replacing { old, cores: self.cores.len() }, offline_reason);
        if state.volume.info.online {
            self.tell_controllers(|controller| controller.volume_changed(index));
        }
    }

    /// One core has let go of what the volume was.
    pub(super) fn replaced(&mut self, index: u16) {
        let state = &mut self.volumes[usize::from(index)];
        match std::mem::replace(&mut state.stage, Stage::Online) {
            Stage::Replacing { old, cores: cores @ 2.. } => state.stage = Stage::Replacing { old, cores: cores - 1 },
            Stage::Replacing { old, .. } if old.info.online => {
                // Its last requests have ended only now.
                if state.outage.is_some_and(|outage| !outage.keeps_data_of(&old)) {
                    self.set_awaited(index, false);
                }
                self.drop_disk(index, old)
            }
            _ if state.removed => self.cycle_volume(index),
            _ => {}
        }
    }

    pub(super) fn disk_fault(&mut self, DiskFault { volume, op, errno }: DiskFault) {
        let what = match op {
            DiskOp::Read { offset, .. } => format!("a read at byte {offset} failed: {errno}"),
            DiskOp::Write { offset, .. } | DiskOp::Zero { offset, .. } => {
                format!("a write at byte {offset} failed: {errno}")
            }
            DiskOp::Flush => format!("a flush failed: {errno}"),
        };
        let state = &self.volumes[usize::from(volume)];
        let advice =
            if state.volume.has_failed_flush() { format!("; {}", state.failed_flush_advice()) } else { String::new() };
        let line = format!("volume {}: {what}{advice}", state.settings.name);
        self.journal.record("disk_error", true, line, self.now);
        // The disk may have been pulled.
        self.disk_watch.check_at = self.disk_watch.check_at.map(|_| self.now);
    }
}
