//! Runs copiers, each on a thread of its own, while the job's thread sees to it that none holds up a host for long.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use tiderace_bdev::Volume;
use tiderace_bdev::backends::file::{FileTransfer, Source, allocated_bytes};
use tiderace_bdev::copier::{Copier, CopyError, Gate, Goal, Next};
use tiderace_config::{self as config, format_size_roughly};
use tiderace_handover as handover;
use tiderace_reactor::{Clock, Doorbell, MonotonicClock, wait_until_readable};

use super::flusher::Flusher;
use super::handover::BegunCopy;
use super::hold::{DraftGuard, Hold, Position};
use super::table::no_thread;
use super::{Job, Jobs, Result, in_use};
use crate::control::Receipt;
use crate::lock;
use crate::pools::{Draft, Image, Pool, is_full};
use crate::pools::{Pending, Record};
use crate::runtime::error::{CallError, CallErrorKind};
use crate::runtime::handle::Handle;

/// Hosts give a command 30 s.
pub(super) const WRITES_WAIT_AT_MOST: Duration = Duration::from_secs(5);
/// A move slows its volume's writes only while it gets on itself.
const LIFTED_AFTER: Duration = Duration::from_millis(500);
const RECEIPT_POLL: Duration = Duration::from_micros(200);
pub(super) const WATCH_EVERY: Duration = Duration::from_millis(5);
const LONGEST_SLEEP: Duration = Duration::from_millis(100);

/// What a copy is made of.
pub(super) struct Original {
    pub name: String,
    pub source: Source,
    /// About how much of it is data. `None` for a device.
    pub allocated_bytes: Option<u64>,
    /// Whether it may share its blocks, if the file system lets it.
    pub may_share: bool,
}

impl Original {
    pub fn of_volume(settings: &config::Volume, volume: &Volume) -> Result<Self> {
        let name = settings.name.clone();
        let source = Source::of(volume).map_err(|error| cannot_read(&name, &error))?;
        let allocated_bytes = volume.metadata().filter(|it| it.is_file()).as_ref().map(allocated_bytes);
        // A write to a shared block needs a new one, which a reserved volume must never lack.
        Ok(Self { name, source, allocated_bytes, may_share: !settings.is_reserved() })
    }

    pub fn of_snapshot(name: &str, image: &Image) -> Result<Self> {
        let bytes = image.record.snapshot.as_ref().map_or(0, |snapshot| snapshot.bytes);
        let source = Source::open(&image.disk_path(), bytes, image.record.block_size);
        let source = source.map_err(|error| cannot_read(name, &error))?;
        let allocated_bytes = image.disk_metadata().as_ref().map(allocated_bytes).ok();
        Ok(Self { name: name.to_owned(), source, allocated_bytes, may_share: true })
    }
}

pub(super) fn cannot_read(name: &str, error: &io::Error) -> CallError {
    CallError::refused(format!("cannot read {name}: {error}; check its disk and the kernel log"))
}

/// Where a copy goes.
pub(super) struct Destination<'a> {
    pub settings: &'a config::Pool,
    pub pool: &'a Arc<Pool>,
    /// It has the original's length, if that is more.
    pub bytes: u64,
    pub is_reserved: bool,
    pub bytes_per_second: Option<u64>,
}

/// What the job's thread sees of a copy.
pub(super) struct Progress {
    pub gate: Arc<Gate>,
    steps: AtomicU64,
    last_steps: Unchanged<u64>,
    last_waiting: Unchanged<Option<u64>>,
    /// The rest is for an upgrade. A copy with no draft cannot go on in another process.
    pub draft: Option<handover::Draft>,
    hold: Arc<Hold>,
    flush_error: Arc<OnceLock<io::Error>>,
}

impl Progress {
    pub fn new(gate: Arc<Gate>) -> Self {
        Self {
            gate,
            steps: 0.into(),
            last_steps: Unchanged::new(),
            last_waiting: Unchanged::new(),
            draft: None,
            hold: Hold::new(Position { untouched_from: Some(0), shares_blocks: false }),
            flush_error: Arc::default(),
        }
    }

    pub fn count_step(&self) {
        self.steps.fetch_add(1, Ordering::Relaxed);
    }

    /// Stops its copier. `None` if the copy cannot go on in another process.
    pub fn hold(&self, deadline: Instant) -> Option<handover::CopyProgress> {
        let position =
            self.hold.hold(deadline).filter(|_| !self.gate.is_abandoned() && self.flush_error.get().is_none())?;
        Some(self.gate.progress(position.untouched_from, position.shares_blocks))
    }

    pub fn release(&self) {
        self.hold.release();
    }
}

/// A value, and when the job's thread first saw it.
struct Unchanged<T>(Mutex<(T, Instant)>);

impl<T: Default + PartialEq> Unchanged<T> {
    fn new() -> Self {
        Self(Mutex::new((T::default(), Instant::now())))
    }

    /// For how long it has had this value.
    fn time(&self, value: T) -> Duration {
        let mut last = lock(&self.0);
        if value != last.0 {
            *last = (value, Instant::now());
        }
        last.1.elapsed()
    }
}

pub(super) struct Copy {
    name: String,
    pool_name: String,
    pub progress: Arc<Progress>,
    pub copier: Copier,
    transfer: FileTransfer,
    flusher: Flusher,
    bell: Arc<Doorbell>,
    clock: MonotonicClock,
    _draft_guard: DraftGuard,
    pub draft: Draft,
}

fn begin(original: &Original, to: &Destination, goal: Goal, may_share: bool) -> Result<BegunCopy> {
    let Original { source, allocated_bytes, .. } = original;
    let bytes = to.bytes.max(source.bytes());
    let needed_bytes = match allocated_bytes {
        _ if to.is_reserved => bytes,
        _ if may_share && source.is_beside(&to.pool.dir) => 0,
        // A device's zeroes take no room.
        allocated => allocated.unwrap_or(0).min(bytes),
    };
    check_room(to.settings, to.pool, needed_bytes)?;
    let bell = Doorbell::new().map_err(CallError::refused)?;
    let (draft, disk) = Draft::new(to.pool, bytes, to.is_reserved)?;
    let gate = Gate::new(goal, source.bytes(), FileTransfer::block_bytes(&disk), bell.clone());
    Ok(BegunCopy { draft, disk, gate, bell, position: Position { untouched_from: Some(0), shares_blocks: may_share } })
}

impl Copy {
    /// It goes on with a copy that an earlier process has begun for this job, if there is one.
    pub fn new(job: &Job, original: Original, to: &Destination, goal: Goal) -> Result<Self> {
        let may_share = original.may_share && to.pool.shares_blocks && !to.is_reserved;
        let begun = match job.take_begun_copy() {
            Some(begun) => begun,
            None => begin(&original, to, goal, may_share)?,
        };
        let BegunCopy { draft, disk, gate, bell, position } = begun;
        let Original { name, source, .. } = original;
        if source.bytes() != gate.bytes() {
            return Err(CallError::refused(format!("{name} has grown meanwhile; try again")));
        }
        if !draft.is_in(to.pool) {
            return Err(CallError::refused(format!(
                "the pool for the copy of {name} has changed meanwhile; try again"
            )));
        }
        let flusher = Flusher::start(&draft)?;
        let mut copier = Copier::new(gate.clone(), to.bytes_per_second.or(to.settings.copy_bytes_per_second));
        copier.resume(position.untouched_from);
        let hold = Hold::new(position);
        let pool_name = to.settings.name.clone();
        let progress = Progress {
            draft: Some(handover::Draft { source: name.clone(), pool: pool_name.clone(), folder: draft.name() }),
            hold: hold.clone(),
            flush_error: flusher.error.clone(),
            ..Progress::new(gate)
        };
        Ok(Self {
            name,
            pool_name,
            copier,
            progress: Arc::new(progress),
            transfer: FileTransfer::new(source, disk, to.is_reserved, position.shares_blocks),
            flusher,
            bell,
            clock: MonotonicClock::start(),
            _draft_guard: DraftGuard(hold),
            draft,
        })
    }

    /// Runs what changes the draft, unless an upgrade is handing that over.
    fn work<T, E>(&mut self, work: impl FnOnce(&mut Self) -> std::result::Result<T, E>) -> std::result::Result<T, E> {
        self.progress.hold.begin_work();
        let outcome = work(self);
        let position = Position { untouched_from: self.copier.untouched_from(), shares_blocks: self.shares_blocks() };
        self.progress.hold.end_work(outcome.is_ok().then_some(position));
        outcome
    }

    /// For a draft that is still being copied to.
    pub fn describe(&mut self, record: &Record, pending: Pending) -> Result<()> {
        Ok(self.work(|copy| copy.draft.describe(record, Some(pending)))?)
    }

    pub fn gate(&self) -> &Arc<Gate> {
        &self.progress.gate
    }

    /// Closes both files.
    pub fn into_draft(self) -> Draft {
        self.draft
    }

    pub fn shares_blocks(&self) -> bool {
        self.transfer.shares_blocks()
    }

    /// A line for the operator, if the blocks have been copied and not shared.
    pub fn note(&self) -> Option<String> {
        let Self { name, pool_name, .. } = self;
        (!self.shares_blocks())
            .then(|| format!("the data of {name} has been copied, and takes up room of its own in pool {pool_name}"))
    }

    /// Copies one run, or sleeps a little if the rate says so. Says whether nothing is pending.
    pub fn step(&mut self) -> Result<bool> {
        self.bell.set_asleep(false);
        let next = self.work(|copy| copy.copier.step(&mut copy.transfer, copy.clock.now()));
        self.progress.count_step();
        match next {
            Ok(Next::At(due)) => sleep(&self.bell, self.gate(), due.since(self.clock.now())),
            Ok(Next::AtOnce) => {}
            Ok(Next::Complete) => return Ok(true),
            Err(CopyError::Io(error)) => return Err(self.explain(&error)),
            Err(CopyError::Abandoned) => return Err(has_gone(&self.name)),
        }
        Ok(false)
    }

    pub fn sync(&self) -> Result<()> {
        // A move's volume may be paused, and must not wait for other files.
        if self.gate().goal() == Goal::Instant {
            self.transfer.commit_shared_extents();
        }
        self.transfer
            .sync()
            .inspect_err(|_| self.progress.hold.end_work(None))
            .map_err(|error| self.explain(&error))?;
        self.flusher.error.get().map_or(Ok(()), |error| Err(self.explain(error)))
    }

    pub fn complete(&mut self) -> Result<()> {
        while !self.step()? {}
        self.sync()
    }

    fn explain(&self, error: &io::Error) -> CallError {
        let Self { name, pool_name, .. } = self;
        if is_full(error) {
            return no_space(pool_name, &format!("a copy of {name}"));
        }
        CallError::refused(format!(
            "cannot copy {name} into pool {pool_name}: {error}; check both disks and the kernel log"
        ))
    }
}

/// For a copier. It ends when a write waits for a slice, at the latest.
pub(super) fn sleep(bell: &Doorbell, gate: &Gate, at_most: Duration) {
    bell.set_asleep(true);
    if gate.longest_waiting().is_none() {
        wait_until_readable([bell.as_fd().as_raw_fd()].into_iter(), at_most.min(LONGEST_SLEEP));
    }
    bell.silence();
}

pub(super) fn has_gone(volume: &str) -> CallError {
    CallError::refused(format!("volume {volume} was closed or removed meanwhile; see `tiderace status`, and try again"))
}

fn no_space(pool: &str, what: &str) -> CallError {
    let fix = "remove snapshots or volumes there, or grow its file system";
    CallError::new(CallErrorKind::NoSpace, format!("pool {pool} has no room for {what}; {fix}"))
}

pub(super) fn check_room(settings: &config::Pool, pool: &Pool, bytes: u64) -> Result<()> {
    let space = pool.space()?;
    if bytes == 0 || space.can_spare(bytes) {
        return Ok(());
    }
    let [needed, spare] = [bytes, space.spare_bytes()].map(format_size_roughly);
    Err(no_space(&settings.name, &format!("{needed}, as it can spare {spare}")))
}

/// A gate that is in a volume's policy. Dropping this takes it out, and ends a pause.
pub(super) struct Installed {
    gate: Arc<Gate>,
    handle: Handle,
    pub receipt: Receipt,
}

impl Installed {
    pub fn new(gate: &Arc<Gate>, handle: &Handle) -> Self {
        Self { gate: gate.clone(), handle: handle.clone(), receipt: Receipt::default() }
    }

    /// Takes the volume offline, until its pool has a file that may be served under its identity.
    pub fn close_volume(self) {
        let gate = self.gate.clone();
        self.handle.tell(move |control, now| control.close_paused(&gate, now));
    }
}

impl Drop for Installed {
    fn drop(&mut self) {
        let gate = self.gate.clone();
        self.handle.tell(move |control, now| control.remove_gate(&gate, now));
    }
}

pub(super) fn await_receipt(receipt: &Receipt, volume: &str, deadline: Instant) -> Result<()> {
    while !receipt.is_signed() {
        if Instant::now() >= deadline {
            return Err(CallError::refused(format!(
                "the disk of volume {volume} does not answer; check it, and try again"
            )));
        }
        thread::sleep(RECEIPT_POLL);
    }
    Ok(())
}

/// Keeps all requests out of the disk that has this gate, and waits for those in it to leave.
pub(super) fn pause(handle: &Handle, gate: &Arc<Gate>, volume: &str, deadline: Instant) -> Result<()> {
    let gate = gate.clone();
    let receipt = handle.visit(move |control, now| control.pause(&gate, now))?.ok_or_else(|| has_gone(volume))?;
    await_receipt(&receipt, volume, deadline)
}

impl Jobs {
    /// In one turn of the control core, so that writes wait no longer than they must.
    pub(super) fn install(&self, gates: Vec<(Arc<Volume>, Arc<Gate>)>) -> Result<Vec<Installed>> {
        // First, so that they are taken out even if the visit comes too late.
        let mut installed = Vec::from_iter(gates.iter().map(|(_, gate)| Installed::new(gate, &self.handle)));
        let receipts = self.handle.visit(move |control, _| {
            Vec::from_iter(gates.into_iter().map(|(volume, gate)| control.add_gate(&volume, gate)))
        })?;
        for (installed, receipt) in installed.iter_mut().zip(receipts) {
            installed.receipt =
                receipt.ok_or_else(|| in_use("a volume is being closed or changed; try again".into()))?;
        }
        Ok(installed)
    }
}

/// Call every [`WATCH_EVERY`] while copiers run. After an error the copies must be abandoned.
pub(super) fn watch(job: &Job, copies: &[Arc<Progress>]) -> Result<()> {
    job.set_done(copies.iter().map(|copy| copy.gate.bytes() - copy.gate.pending_bytes()).sum());
    let mut is_stalled = false;
    for copy in copies {
        if copy.last_steps.time(copy.steps.load(Ordering::Relaxed)) >= LIFTED_AFTER {
            copy.gate.lift_allowance();
            is_stalled |= copy.gate.pending_bytes() > 0;
        }
        let waiting = copy.gate.longest_waiting();
        if copy.last_waiting.time(waiting) >= WRITES_WAIT_AT_MOST && waiting.is_some() {
            return Err(CallError::refused("a write has waited too long for the copy; check the disk, and try again"));
        }
    }
    job.set_waits_for(is_stalled.then_some("its disks to answer"));
    job.check_not_cancelled()
}

pub(super) fn abandon(copies: &[Arc<Progress>]) {
    for copy in copies {
        copy.gate.abandon();
    }
}

/// Makes all the copies complete and durable. If one fails, all do.
pub(super) fn complete_all(job: &Job, copies: &mut [Copy]) -> Result<()> {
    let progress = Vec::from_iter(copies.iter().map(|copy| copy.progress.clone()));
    let first_error = Mutex::new(None);
    let fail = |error: CallError| {
        lock(&first_error).get_or_insert(error);
        abandon(&progress);
    };
    thread::scope(|scope| {
        let mut threads = Vec::new();
        for copy in copies {
            let run = move || copy.complete().map_err(fail);
            match thread::Builder::new().name("copier".into()).spawn_scoped(scope, run) {
                Ok(thread) => threads.push(thread),
                Err(error) => fail(no_thread(&error)),
            }
        }
        job.steadily(&progress, || {
            while !threads.iter().all(|thread| thread.is_finished()) {
                _ = watch(job, &progress).map_err(fail);
                thread::sleep(WATCH_EVERY);
            }
        });
    });
    lock(&first_error).take().map_or_else(|| job.check_not_cancelled(), Err)
}
