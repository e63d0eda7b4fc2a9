//! Moves a volume into a pool while it is served.
//!
//! The copier goes over it until little is left. Then, within a change of the config, the volume is paused, the rest is
//! copied, the config is saved, and the cores go on in the new file.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use tiderace_bdev::copier::Goal;
use tiderace_bdev::{LockedDisk, OpenOptions, OpenedDisk, Reservations, Volume};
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
use crate::runtime::manage::{ANSWERED_WITHIN, Change, Copied, JobPart, Made, Options, Outcome, Switch, settle};
use crate::state::ReservationFiles;

const RETIRED_WITHIN: Duration = Duration::from_secs(2);
const CONFIRM_RETRY: Duration = Duration::from_millis(200);

/// The copier's side of a move.
struct Mover {
    copy: Copy,
    settings: config::Volume,
    volume: Arc<Volume>,
    record: Record,
    is_ready: Arc<AtomicBool>,
    /// Once the volume is paused.
    finish: Receiver<Reservations>,
}

type Finished = Result<(OpenedDisk, Arc<Placed>)>;

impl Mover {
    fn run(mut self, finished: &SyncSender<Finished>) -> Result<Option<Arc<Placed>>> {
        let Some(reservations) = self.keep_up()? else { return Ok(None) };
        let outcome = self.finish(&reservations);
        // This thread's copy outlasts that of the change, which must not be the one to delete it.
        let placed = outcome.as_ref().ok().map(|(_, placed)| placed.clone());
        _ = finished.send(outcome);
        Ok(placed)
    }

    /// Until the volume is paused. `None` if that never comes.
    fn keep_up(&mut self) -> Result<Option<Reservations>> {
        // The second sync has little to do, and leaves as little for the pause.
        for _ in 0..2 {
            while !self.copy.step()? && !self.copy.copier.is_caught_up() {}
            self.copy.gate().lift_allowance();
            self.copy.sync()?;
        }
        self.copy.describe(&self.record, Pending::Moved)?;
        loop {
            let is_complete = self.copy.step()?;
            if self.copy.copier.is_caught_up() {
                self.is_ready.store(true, Ordering::SeqCst);
            }
            match self.finish.recv_timeout(if is_complete { WATCH_EVERY } else { Duration::ZERO }) {
                Ok(reservations) => return Ok(Some(reservations)),
                Err(RecvTimeoutError::Disconnected) => return Ok(None),
                Err(RecvTimeoutError::Timeout) => {}
            }
        }
    }

    fn finish(mut self, reservations: &Reservations) -> Finished {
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
        Ok((disk, Arc::new(draft.place(&self.settings.name)?)))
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
        let (pool_settings, pool) = self.pool_named(pool_name)?;
        if settings.pool() == Some(&pool_settings.name) {
            return Ok(self.unchanged(format!("volume {name} is in pool {} already", pool_settings.name)));
        }
        if !job.is_resumed() {
            self.check_move(&settings, &pool_settings, &pool)?;
        }
        let old_pool = settings.pool().map(|old| self.pool_named(old)).transpose()?.map(|(_, pool)| pool);
        old_pool.iter().try_for_each(|pool| pool.check_has_only_our_files(name))?;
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
        let progress = copy.progress.clone();
        job.begin(progress.gate.bytes());
        let installed = self.install(vec![(volume.clone(), progress.gate.clone())])?;
        await_receipt(&installed[0].receipt, name, Instant::now() + WRITES_WAIT_AT_MOST)?;

        let is_ready = Arc::new(AtomicBool::new(false));
        let (ask_to_finish, finish) = mpsc::sync_channel(1);
        let (report, finished) = mpsc::sync_channel(1);
        let mover = Mover {
            copy,
            settings: settings.clone(),
            volume: volume.clone(),
            record,
            is_ready: is_ready.clone(),
            finish,
        };
        let copier = thread::Builder::new().name("copier".into()).spawn(move || mover.run(&report));
        let copier = copier.map_err(|error| no_thread(&error))?;

        let complete = {
            let (handle, gate, name) = (self.handle.clone(), progress.gate.clone(), name.clone());
            move |reservations| {
                let deadline = Instant::now() + WRITES_WAIT_AT_MOST;
                pause(&handle, &gate, &name, deadline)?;
                _ = ask_to_finish.send(reservations);
                let (disk, placed) =
                    finished.recv_timeout(deadline.saturating_duration_since(Instant::now())).map_err(|_| {
                        CallError::refused(format!(
                            "the copy of {name} could not be completed in time; check both disks, and try again"
                        ))
                    })??;
                Ok(Copied { disk, original: volume, placed, moves })
            }
        };
        let switch = Switch { name: name.clone(), dir: pool.dir.clone(), complete: Box::new(complete) };
        let is_due = || if copier.is_finished() { Err(has_gone(name)) } else { Ok(is_ready.load(Ordering::SeqCst)) };
        let made = match self.switch_when(is_due, job, &progress, &pool_settings.name, switch) {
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
        // First, so that no config which still names the old pool can be served once the new file has a write.
        let retired = old_pool.map(|pool| retire_soon(pool, name));
        job.set_waits_for(Some("its new pool to take a change; hosts wait too"));
        if let Err(why) = confirm_soon(&placed) {
            // A copy that is pending may yet be discarded, so it must take no write.
            installed.into_iter().for_each(Installed::close_volume);
            placed.leave_to_recovery();
            let pool = &pool_settings.name;
            return Err(CallError::new(
                CallErrorKind::Unfinished,
                format!("{name} has been moved, and is offline until pool {pool} takes a change: {why}"),
            ));
        }
        drop(installed);
        job.set_waits_for(Some("the old file to be deleted"));
        let mut outcome = settle(made, &self.handle);
        outcome.notes.extend(retired.and_then(std::result::Result::err));
        outcome.notes.extend(self.left_behind(&settings));
        Ok(outcome)
    }

    fn check_move(&self, settings: &config::Volume, to: &config::Pool, pool: &Pool) -> Result<()> {
        let name = &settings.name;
        if settings.path().is_none() {
            return Err(CallError::refused(format!(
                "{name} is no file, device or volume in a pool, and only those can be moved"
            )));
        }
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
        // The plan of a change that only writes the file says whether that can be done.
        let (name, pool_name) = (name.clone(), to.name.clone());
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
        job.steadily(std::slice::from_ref(progress), || copy().inspect_err(|_| progress.gate.abandon()))?;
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
