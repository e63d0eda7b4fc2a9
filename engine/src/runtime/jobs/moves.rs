//! Moves a volume into a pool while it is served.
//!
//! The copier goes over it until little is left. Then, within a change of the config, the volume is paused, the rest is
//! copied, the config is saved, and the cores go on in the new file.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use tiderace_bdev::copier::Goal;
use tiderace_bdev::{LockedDisk, OpenOptions, Reservations, Volume};
use tiderace_config::text::printable_path;
use tiderace_config::{self as config, check_name_in_pool};
use tiderace_handover::JobCall;
use uuid::Uuid;

use super::copying::{
    Copy, Destination, Installed, Original, Progress, WATCH_EVERY, WRITES_WAIT_AT_MOST, await_receipt, has_gone, pause,
    watch,
};
use super::table::{Claim, Request, no_thread};
use super::{Job, JobResult, Jobs, Result, exists};
use crate::fan_out::fan_out;
use crate::pools::{Draft, Image, Pending, Placed, Pool, PoolError, Record};
use crate::runtime::disks::pooled::prepare;
use crate::runtime::error::{CallError, CallErrorKind};
use crate::runtime::manage::{
    ANSWERED_WITHIN, Change, Copied, JobPart, Made, NewDisk, Options, Outcome, Switch, settle,
};
use crate::state::ReservationFiles;

const RETIRED_WITHIN: Duration = Duration::from_secs(2);
const CONFIRM_RETRY: Duration = Duration::from_millis(200);

/// A copy that is to take a volume's place. Its calls run on the copier's thread.
pub(super) trait Destined: Send + 'static {
    /// What undoes the copy when the last of it is dropped.
    type Placed: Clone + Send + 'static;

    fn progress(&self) -> &Arc<Progress>;
    fn is_caught_up(&self) -> bool;
    /// Copies one run, or sleeps a little. Says whether nothing is pending.
    fn step(&mut self) -> Result<bool>;
    fn sync(&mut self) -> Result<()>;
    /// Does what need not wait for the pause.
    fn prepare(&mut self) -> Result<()> {
        Ok(())
    }
    /// Once the volume is paused.
    fn finish(self, reservations: &Reservations) -> Result<(NewDisk, Self::Placed)>;
}

/// A move whose config has been saved. Its volume is paused until `installed` is dropped.
pub(super) struct Switched<P> {
    pub made: Made,
    pub installed: Vec<Installed>,
    pub placed: P,
}

/// The copier's side of a move.
struct Mover<C> {
    copy: C,
    is_ready: Arc<AtomicBool>,
    /// Once the volume is paused.
    finish: Receiver<Reservations>,
}

impl<C: Destined> Mover<C> {
    fn run(mut self, finished: &SyncSender<Result<NewDisk>>) -> Result<Option<C::Placed>> {
        let Some(reservations) = self.keep_up()? else { return Ok(None) };
        let outcome = self.copy.finish(&reservations);
        // This thread's copy outlasts that of the change, which must not be the one to delete it.
        let placed = outcome.as_ref().ok().map(|(_, placed)| placed.clone());
        _ = finished.send(outcome.map(|(disk, _)| disk));
        Ok(placed)
    }

    /// Until the volume is paused. `None` if that never comes.
    fn keep_up(&mut self) -> Result<Option<Reservations>> {
        // The second sync has little to do, and leaves as little for the pause.
        for _ in 0..2 {
            while !self.copy.step()? && !self.copy.is_caught_up() {}
            self.copy.progress().gate.lift_allowance();
            self.copy.sync()?;
        }
        self.copy.prepare()?;
        loop {
            let is_complete = self.copy.step()?;
            if self.copy.is_caught_up() {
                self.is_ready.store(true, Ordering::SeqCst);
            }
            match self.finish.recv_timeout(if is_complete { WATCH_EVERY } else { Duration::ZERO }) {
                Ok(reservations) => return Ok(Some(reservations)),
                Err(RecvTimeoutError::Disconnected) => return Ok(None),
                Err(RecvTimeoutError::Timeout) => {}
            }
        }
    }
}

/// A copy in a folder.
struct FileCopy {
    copy: Copy,
    settings: config::Volume,
    volume: Arc<Volume>,
    record: Record,
}

impl Destined for FileCopy {
    type Placed = Arc<Placed>;

    fn progress(&self) -> &Arc<Progress> {
        &self.copy.progress
    }

    fn is_caught_up(&self) -> bool {
        self.copy.copier.is_caught_up()
    }

    fn step(&mut self) -> Result<bool> {
        self.copy.step()
    }

    fn sync(&mut self) -> Result<()> {
        self.copy.sync()
    }

    fn prepare(&mut self) -> Result<()> {
        self.copy.describe(&self.record, Pending::Moved)
    }

    fn finish(mut self, reservations: &Reservations) -> Result<(NewDisk, Arc<Placed>)> {
        self.copy.complete()?;
        let draft = self.copy.into_draft();
        let info = self.volume.info;
        if *reservations != Reservations::default() {
            ReservationFiles::in_pool(draft.folder()).save(info.identity, reservations)?;
        }
        let options = OpenOptions {
            path: draft.disk_path(),
            block_size: info.geometry.block_size,
            read_only: info.read_only,
            bytes: None,
            create: false,
        };
        let locked = LockedDisk::open_own(&options).map_err(Into::into);
        let disk = locked.and_then(|locked| prepare(locked, &options, None, self.settings.is_reserved()));
        let disk = disk
            .map_err(|error| CallError::refused(format!("cannot serve the copy of {}: {error}", self.settings.name)))?;
        let placed = Arc::new(draft.place(&self.settings.name)?);
        Ok((NewDisk::File(disk.into(), placed.clone()), placed))
    }
}

impl Jobs {
    pub fn move_volume(&self, name: &str, pool: &str, bytes_per_second: Option<u64>) -> Result<Arc<Job>> {
        let (name, pool) = (name.to_owned(), pool.to_ascii_lowercase());
        let claims = vec![Claim::exclusive(&name)];
        let call = Some((JobCall::Move { volume: name.clone(), pool: pool.clone() }, bytes_per_second));
        let request =
            Request { kind: "move", subject: name.clone(), details: pool.clone(), pool: pool.clone(), claims, call };
        self.start(request, move |jobs, job| jobs.move_to(job, &name, &pool, bytes_per_second).map(JobResult::Change))
    }

    fn move_to(&self, job: &Job, name: &str, pool_name: &str, bytes_per_second: Option<u64>) -> Result<Outcome> {
        let settings = self.volume_named(name)?;
        let name = &settings.name;
        if let Some(pool) = settings.pool().filter(|pool| pool.eq_ignore_ascii_case(pool_name)) {
            return Ok(self.unchanged(format!("volume {name} is in pool {pool} already")));
        }
        if let Some(pool) = self.config().ceph_pool(pool_name) {
            return self.move_to_ceph(job, &settings, pool, bytes_per_second);
        }
        let (pool_settings, pool) = self.pool_named(pool_name)?;
        if !job.is_resumed() {
            self.check_move(&settings, &pool_settings, &pool)?;
        }
        let old_pool = self.pool_to_leave(&settings)?;
        let volume = self.open_disk(name)?;
        let mut record = Record::of_geometry(Uuid::from_bytes(volume.info.identity.0), volume.info.geometry);
        if let Some(old) = old_pool.as_ref().map(|pool| pool.image(name)).transpose()?.flatten() {
            record =
                Record { block_size: record.block_size, physical_block_size: record.physical_block_size, ..old.record };
        }
        let moves = record.moves.saturating_add(1);
        record.moves = moves;
        let to = Destination {
            settings: &pool_settings,
            pool: &pool,
            bytes: 0,
            is_reserved: settings.is_reserved(),
            bytes_per_second,
        };
        let copy = Copy::new(job, Original::of_volume(&settings, &volume)?, &to, Goal::Latest)?;
        let copy = FileCopy { copy, settings: settings.clone(), volume: volume.clone(), record };
        let Switched { made, installed, placed } =
            self.copy_and_switch(job, &settings, &volume, (&pool_settings.name, pool.dir.clone()), moves, copy)?;
        self.end_move(job, (&settings, old_pool), (made, installed), &pool_settings.name, || {
            confirm_soon(&placed).inspect_err(|_| placed.leave_to_recovery())
        })
    }

    pub(super) fn pool_to_leave(&self, volume: &config::Volume) -> Result<Option<Arc<Pool>>> {
        let Some(name) = volume.pool() else { return Ok(None) };
        let (_, pool) = self.pool_named(name)?;
        pool.check_has_only_our_files(&volume.name)?;
        Ok(Some(pool))
    }

    /// The pool is given by its name and its folder. `moves` counts this one too.
    pub(super) fn copy_and_switch<C: Destined>(
        &self,
        job: &Job,
        settings: &config::Volume,
        volume: &Arc<Volume>,
        (pool, dir): (&str, PathBuf),
        moves: u64,
        copy: C,
    ) -> Result<Switched<C::Placed>> {
        let name = &settings.name;
        let progress = copy.progress().clone();
        job.begin(progress.gate.bytes());
        let installed = self.install(vec![(volume.clone(), progress.gate.clone())])?;
        await_receipt(&installed[0].receipt, name, Instant::now() + WRITES_WAIT_AT_MOST)?;

        let is_ready = Arc::new(AtomicBool::new(false));
        let (ask_to_finish, finish) = mpsc::sync_channel(1);
        let (report, finished) = mpsc::sync_channel(1);
        let mover = Mover { copy, is_ready: is_ready.clone(), finish };
        let copier = thread::Builder::new().name("copier".into()).spawn(move || mover.run(&report));
        let copier = copier.map_err(|error| no_thread(&error))?;

        let complete = {
            let (handle, gate, name) = (self.handle.clone(), progress.gate.clone(), name.clone());
            let original = volume.clone();
            move |reservations| {
                let deadline = Instant::now() + WRITES_WAIT_AT_MOST;
                pause(&handle, &gate, &name, deadline)?;
                _ = ask_to_finish.send(reservations);
                let disk =
                    finished.recv_timeout(deadline.saturating_duration_since(Instant::now())).map_err(|_| {
                        CallError::refused(format!(
                            "the copy of {name} could not be completed in time; check both disks, and try again"
                        ))
                    })??;
                Ok(Copied { disk, original, moves })
            }
        };
        let switch = Switch { name: name.clone(), dir, complete: Box::new(complete) };
        let is_due = || if copier.is_finished() { Err(has_gone(name)) } else { Ok(is_ready.load(Ordering::SeqCst)) };
        let made = match self.switch_when(is_due, job, &progress, pool, switch) {
            Ok(made) => made,
            Err(error) => {
                // Before any wait for the copier, which may be stuck.
                progress.gate.abandon();
                drop(installed);
                job.set_waits_for(Some("its copy to be deleted"));
                return Err(match copier.join().expect("a panic ends the process") {
                    // The copier knows better why, unless it was only told to stop.
                    Err(cause) if cause != has_gone(name) => cause,
                    _ => error,
                });
            }
        };

        // There is none if the config had the volume in that pool by then.
        let placed = copier.join().expect("a panic ends the process")?.ok_or_else(|| has_gone(name))?;
        Ok(Switched { made, installed, placed })
    }

    /// Takes a volume out of its old pool, has `confirm` make its copy in `pool` stay, and ends its pause.
    pub(super) fn end_move(
        &self,
        job: &Job,
        (settings, old_pool): (&config::Volume, Option<Arc<Pool>>),
        (made, installed): (Made, Vec<Installed>),
        pool: &str,
        confirm: impl FnOnce() -> std::result::Result<(), String>,
    ) -> Result<Outcome> {
        let name = &settings.name;
        // First, so that no config which still names the old pool can be served once the new file has a write.
        let retired = old_pool.map(|pool| retire_soon(pool, name));
        job.set_waits_for(Some("its new pool to take a change; hosts wait too"));
        if let Err(why) = confirm() {
            // A copy that is pending may yet be discarded, so it must take no write.
            installed.into_iter().for_each(Installed::close_volume);

            return Err(CallError::new(
                CallErrorKind::Unfinished,
                format!("{name} has been moved, and is offline until pool {pool} takes a change: {why}"),
            ));
        }
        drop(installed);
        job.set_waits_for(Some("the old file to be deleted"));
        let mut outcome = settle(made, &self.handle);
        outcome.notes.extend(retired.and_then(std::result::Result::err));
        outcome.notes.extend(self.left_behind(settings));
        Ok(outcome)
    }

    fn check_move(&self, settings: &config::Volume, to: &config::Pool, pool: &Pool) -> Result<()> {
        let name = &settings.name;
        self.check_can_move(settings, &to.name)?;
        check_name_in_pool(name).map_err(CallError::refused)?;
        let old_dir = self.config().pool_of(settings).map(|old| old.dir.clone());
        let elsewhere =
            self.pools().all_open().into_iter().filter(|it| it.may_have(name) && Some(&it.dir) != old_dir.as_ref());
        for dir in elsewhere.map(|it| it.dir.clone()).chain([pool.dir.clone()]) {
            if Image::read(&dir, name)?.is_some() {
                let dir = printable_path(&dir);
                return Err(exists(format!(
                    "{dir} has a volume {name} already; move its folder out of that pool first"
                )));
            }
        }
        Ok(())
    }

    pub(super) fn check_can_move(&self, settings: &config::Volume, pool: &str) -> Result<()> {
        let name = &settings.name;
        if settings.rbd().is_some() {
            return Err(CallError::refused(format!(
                "{name} is in Ceph, and is not moved out of its pool there; see `rbd migration` and `rbd export`"
            )));
        }
        if settings.path().is_none() {
            return Err(CallError::refused(format!(
                "{name} is no file, device or volume in a pool, and only those can be moved"
            )));
        }
        // The plan of a change that only writes the file says whether that can be done.
        let (name, pool_name) = (name.clone(), pool.to_owned());
        let try_edit = move |document: &mut config::edit::Document| document.clone().move_to_pool(&name, &pool_name);
        let planned =
            self.manager.change(Change::Edit(Box::new(try_edit)), Options { dry_run: true, ..Options::default() })?;
        match planned.steps.iter().find(|step| step.needs_force.is_some()) {
            Some(step) => Err(CallError::refused(format!(
                "the move would change {}; apply that file, or undo its edits",
                step.text
            ))),
            None => Ok(()),
        }
    }

    /// Returns as soon as the change has ended, or has been given up.
    fn switch_when(
        &self,
        is_due: impl Fn() -> Result<bool>,
        job: &Job,
        progress: &Arc<Progress>,
        pool: &str,
        switch: Switch,
    ) -> Result<Made> {
        let copy = || {
            while !is_due()? {
                watch(job, std::slice::from_ref(progress))?;
                thread::sleep(WATCH_EVERY);
            }
            Ok::<_, CallError>(())
        };
        // An upgrade may keep this thread from returning.
        let copy = || copy().inspect_err(|_| progress.gate.abandon());
        if progress.draft.is_some() {
            job.steadily(std::slice::from_ref(progress), copy)?
        } else {
            copy()?
        }
        job.check_not_cancelled()?;
        let (name, pool) = (switch.name.clone(), pool.to_owned());
        let edit = Change::Edit(Box::new(move |document| document.move_to_pool(&name, &pool)));
        // Set by the change when it begins the pause, or by this thread when it gives up, whichever is first.
        let is_decided = Arc::new(AtomicBool::new(false));
        let (decided, complete) = (is_decided.clone(), switch.complete);
        let complete = move |reservations| {
            if decided.swap(true, Ordering::SeqCst) { Err(too_late()) } else { complete(reservations) }
        };
        let part = JobPart::Move(Switch { complete: Box::new(complete), ..switch });
        let deadline = Instant::now() + ANSWERED_WITHIN;
        let submitted = self.manager.submit(Some(edit), Some(part), Options::default())?;
        loop {
            let in_time = if Instant::now() < deadline { Ok(()) } else { Err(too_late()) };
            if let Err(error) = watch(job, std::slice::from_ref(progress)).and(in_time)
                && !is_decided.swap(true, Ordering::SeqCst)
            {
                return Err(error);
            }
            // A save that has begun cannot be called off. The volume goes offline if it takes long.
            job.set_waits_for(Some("the config to be saved"));
            if let Some(made) = submitted.made(WATCH_EVERY) {
                return made;
            }
        }
    }

    fn left_behind(&self, old: &config::Volume) -> Vec<String> {
        let mut notes = Vec::new();
        if let Some(path) = old.plain_path() {
            notes.push(format!(
                "{} is no longer served, and keeps the data that it had; delete or reuse it",
                printable_path(path)
            ));
        }
        let config = self.config();
        let snapshots =
            config.pool_of(old).and_then(|it| self.pools().get(&it.dir).ok()).map(|it| it.snapshots_of(&old.name));
        if let (Some(pool), Some([_, ..])) = (old.pool(), snapshots.as_deref()) {
            notes.push(format!("the snapshots of {} stay in pool {pool}, and can be used as before", old.name));
        }
        notes
    }
}

fn too_late() -> CallError {
    CallError::refused("the config could not be changed in time; check its disk and the state folder's, and try again")
}

/// Gives the old folder, to be deleted, or else a note. The disk that a volume leaves may be failing.
fn retire_soon(pool: Arc<Pool>, name: &str) -> std::result::Result<Draft, String> {
    let folder = printable_path(&config::folder_in_pool(&pool.dir, name));
    let name = name.to_owned();
    let answer = fan_out("retire", vec![pool], RETIRED_WITHIN, move |pool| Draft::retire(&pool, &name)).pop().flatten();
    let why = |error: PoolError| error.to_string();
    answer
        .ok_or_else(|| "its disk does not answer".to_owned())
        .and_then(|it| it.map_err(why))
        .map_err(|why| format!("{folder} has old data and is never served again, but you may have to delete it: {why}"))
}

/// It tries again while a pause may last.
fn confirm_soon(placed: &Arc<Placed>) -> std::result::Result<(), String> {
    let deadline = Instant::now() + WRITES_WAIT_AT_MOST;
    loop {
        let within = deadline.saturating_duration_since(Instant::now());
        match Placed::confirm_within(std::slice::from_ref(placed), within) {
            Err(_) if Instant::now() + 2 * CONFIRM_RETRY < deadline => thread::sleep(CONFIRM_RETRY),
            outcome => return outcome.map_err(|error| error.to_string()),
        }
    }
}
