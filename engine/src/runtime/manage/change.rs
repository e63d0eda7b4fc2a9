//! One change of the config, all or nothing: plan, open and bind, save, and only then put in force.
//!
//! The config file is the point of no return. A start after a crash finds the state folder as if the file had been
//! edited while no target ran, and no host has yet learnt an identity that is not in it.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tiderace_bdev::backends::Driver;
use tiderace_config::edit::{Document, EditError};
use tiderace_config::files;
use tiderace_config::text::printable_path;
use tiderace_config::{self as config, Config, Facts, Overrides, Plan, Runtime, Source};
use tiderace_group::SharedConfig;
use uuid::Uuid;

use super::file::{keep_copy, write_config};
use super::handover::{Arrival, JobPart, Switch};
use super::request::{Change, Current, Options, Outcome, bare_text, generation_after};
use super::survey::{Move, survey};
use super::volumes::{self, Prepared};
use super::watch::FileWatch;
use crate::control::{Inventory, Revision};
use crate::pools::{Create, Placed};
use crate::runtime::disks::KernelDisks;
use crate::runtime::error::{CallError, CallErrorKind};
use crate::runtime::group::{Proposal, publish};
use crate::runtime::handle::Handle;
use crate::runtime::volumes::{OPEN_WITHIN, Opener};
use crate::state::State;
use crate::{lock, room};

const CONFIRMED_WITHIN: Duration = Duration::from_secs(5);
/// Reading a text that takes more leaves holes in the heap that are worth giving back.
const TRIMMED_FROM_BYTES: u64 = 64 << 20;

pub(super) struct Changer {
    pub file: PathBuf,
    pub watch: Arc<FileWatch>,
    pub overrides: Overrides,
    pub cpus: Vec<usize>,
    pub drivers: Vec<Driver>,
    pub current: Arc<Mutex<Arc<Current>>>,
    pub handle: Handle,
    pub disks: KernelDisks,
}

/// A change that has been planned and allowed.
struct Planned<'a> {
    text: &'a str,
    /// What the file holds, if it can be read.
    stored: Option<&'a str>,
    old_config: &'a Arc<Config>,
    config: &'a Arc<Config>,
    plan: &'a Plan,
    moves: Vec<Move>,
    inventory: Inventory,
    deadline: Instant,
    /// A command has asked for just this. Otherwise it is a whole config, which may be an old one.
    is_edit: bool,
    /// It only puts other disks of the pools in place. Those are there already.
    is_refresh: bool,
    /// It is a job's, whose pool has all that a start needs. So it stands even if the state folder is full.
    is_for_pool: bool,
    /// The one in force, and its own.
    generations: (u64, u64),
    /// The group has it already.
    followed: Option<SharedConfig>,
}

pub(crate) struct Made {
    pub outcome: Outcome,
    /// The slots that it has taken volumes out of. `None` if nothing was changed.
    pub removed: Option<Vec<u16>>,
    /// The other gateways of a group are about to take it.
    pub is_published: bool,
}

impl Planned<'_> {
    fn removed_slots(&self) -> Vec<u16> {
        let kept = self.plan.volumes.iter().filter_map(|it| if let Source::Kept(old) = *it { Some(old) } else { None });
        let kept: HashSet<usize> = kept.collect();
        self.inventory.volumes.iter().enumerate().filter(|(old, _)| !kept.contains(old)).map(|(_, it)| it.0).collect()
    }

    /// The old and the new uuid of each volume that keeps its data. One that is offline may be starting afresh.
    fn relabelled(&self) -> HashSet<(Uuid, Uuid)> {
        let pair = |(volume, source): (&config::Volume, &Source)| {
            let Source::Renumbered(old) = *source else { return None };
            let old = self.inventory.volumes[old].1.info;
            old.online.then_some((Uuid::from_bytes(old.identity.0), volume.uuid?))
        };
        self.config.volumes.iter().zip(&self.plan.volumes).filter_map(pair).collect()
    }
}

/// Runs what reads a config's text, unless that would take too much memory.
fn reading<T>(text: &str, read: impl FnOnce() -> Result<T, CallError>) -> Result<T, CallError> {
    let bytes = config::weigh(text).map_err(CallError::refused)?;
    room::check("reading this config", bytes).map_err(CallError::refused)?;
    let outcome = read();
    if bytes >= TRIMMED_FROM_BYTES {
        tiderace_reactor::trim_heap();
    }
    outcome
}

/// A secret's file may lie elsewhere, as long as the secret is the same.
fn means_the_same_files(one: Config, other: &Config) -> bool {
    Config { secret_files: other.secret_files.clone(), ..one } == *other
}

impl Changer {
    fn folder(&self) -> &Path {
        self.file.parent().unwrap_or(&self.file)
    }

    fn parse(&self, text: &str, folder: &Path, overrides: &Overrides) -> Result<Config, CallError> {
        reading(text, || config::parse(text, folder, overrides, &self.cpus).map_err(CallError::refused))
    }

    /// The config as it can be in force without a restart.
    fn runnable(&self, text: &str, asked: Arc<Config>, running: &Runtime) -> Result<Arc<Config>, CallError> {
        let Runtime { peer_timeout, quiet_timeout, login_timeout, drain_timeout, offline_timeout, .. } = asked.runtime;
        let runtime =
            Runtime { peer_timeout, quiet_timeout, login_timeout, drain_timeout, offline_timeout, ..running.clone() };
        if asked.runtime == runtime {
            return Ok(asked);
        }
        let overrides = Overrides { cores: Some(config::format_cpus(&running.cores)), ..self.overrides.clone() };
        let config = if asked.runtime.cores == running.cores {
            Arc::unwrap_or_clone(asked)
        } else {
            self.parse(text, self.folder(), &overrides)?
        };
        Ok(Config { runtime, ..config }.into())
    }

    /// Gives the text that is asked for, and the config that it means.
    fn read(
        &self,
        asked_for: Change,
        current: &Current,
        stored: &Result<String, CallError>,
        notes: &mut Vec<String>,
    ) -> Result<(String, Arc<Config>), CallError> {
        let (text, folder) = match asked_for {
            Change::Reread => (stored.clone()?, None),
            Change::Text(text, folder) => (bare_text(text), folder),
            Change::Follow(shared) => (shared.text, None),
            Change::Edit(edit) => {
                let edited = reading(&current.text, || {
                    let mut document = Document::parse(&current.text)?;
                    document.add_drivers(&self.overrides.drivers);
                    match edit(&mut document) {
                        Ok(()) => Ok(document.text()),
                        // The call may be a repetition.
                        Err(EditError::AlreadyGone(note)) => {
                            notes.push(note);
                            Ok(current.text.clone())
                        }
                        Err(error) => Err(error.into()),
                    }
                });
                (edited?, None)
            }
        };
        let asked = Arc::new(self.parse(&text, self.folder(), &self.overrides)?);
        if let Some(folder) = folder.filter(|folder| folder != self.folder())
            && !means_the_same_files(self.parse(&text, &folder, &self.overrides)?, &asked)
        {
            let file = printable_path(&self.file);
            return Err(CallError::refused(format!(
                "its relative paths would mean other files once it is saved as {file}; write them in full"
            )));
        }
        Ok((text, asked))
    }

    /// `None` asks only for the disks that [`KernelDisks::replaced`] names.
    pub fn make(
        &self,
        asked_for: Option<Change>,
        part: Option<JobPart>,
        options: Options,
        deadline: Instant,
    ) -> Result<Made, CallError> {
        let current = lock(&self.current).clone();
        let is_refresh = asked_for.is_none();
        let is_edit = matches!(asked_for, Some(Change::Edit(_)));
        let followed = if let Some(Change::Follow(shared)) = &asked_for { Some(shared.clone()) } else { None };
        if followed.as_ref().is_some_and(|shared| shared.generation <= current.generation) {
            let outcome =
                Outcome { changed: false, generation: current.generation, steps: Vec::new(), notes: Vec::new() };
            return Ok(Made { outcome, removed: None, is_published: false });
        }
        let mut notes = Vec::new();
        let (stored, (text, asked)) = match asked_for {
            Some(asked_for) => {
                let stored = config::read_text(&self.file).map(bare_text).map_err(CallError::refused);
                let read = self.read(asked_for, &current, &stored, &mut notes)?;
                (stored, read)
            }
            // The file is left alone, whatever edits it has.
            None => (Ok(current.text.clone()), (current.text.clone(), current.config.clone())),
        };
        if followed.is_none() {
            super::group::check_change(&current.config, &asked, &self.handle.group)?;
        }
        if let Some(snapshot) = self.disks.stranded_snapshot(&asked) {
            let message = format!("snapshot {snapshot} is served from a pool that would go; remove its LUNs first");
            return Err(CallError::new(CallErrorKind::InUse, message));
        }

        let inventory = self.handle.visit(|control, _| control.inventory())?.map_err(CallError::refused)?;
        let sizes =
            inventory.volumes.iter().map(|(_, it)| (Uuid::from_bytes(it.info.identity.0), it.info.geometry.bytes()));
        let mut facts = Facts { volumes: sizes.collect(), in_use: inventory.in_use.clone(), ..Facts::default() };
        if followed.is_none() && !is_refresh {
            facts.in_use.extend(self.handle.group.in_use(&self.disks.pools.ceph, &current.config));
        }
        let disks = self.disks.state().disks();
        let moves = survey(&current.config, &asked, &inventory, disks, &mut facts);
        if is_refresh {
            let replaced = lock(&self.disks.replaced);
            facts.replaced = (0..facts.volumes.len()).filter(|&it| replaced.contains(&facts.volumes[it].0)).collect();
        }
        if let Some(part) = &part {
            part.add_facts(&current.config, &asked, &mut facts);
        }
        let mut plan = config::plan(&current.config, &asked, &facts);
        plan.steps.extend(inventory.history.reused_numbers(&current.config, &asked, &plan, &facts));
        let config = self.runnable(&text, asked, &current.config.runtime)?;

        let stored = stored.ok();
        let is_same = text == current.text && plan.steps.iter().all(|step| step.needs_restart);
        let edits = stored.as_ref().filter(|stored| **stored != current.text && **stored != text);
        if let Some(edits) = edits.filter(|_| followed.is_some()) {
            notes.push(keep_copy(&self.file, edits));
        } else if edits.is_some() {
            plan.steps.push(config::Step {
                action: "change",
                text: format!("{} (it has edits that are not in force)", printable_path(&self.file)),
                needs_force: Some("overwrites those edits, unless you apply that file first"),
                needs_restart: false,
            });
        }
        let changed = followed.is_some() || !is_same || stored.as_ref() != Some(&text);
        // An edit is told only the warnings that it brings about.
        let old_warnings = if is_edit || is_refresh { current.config.warnings.as_slice() } else { &[] };
        notes.extend(config.warnings.iter().filter(|it| !old_warnings.contains(it)).cloned());
        for pool in current.config.pools.iter().filter(|old| config.pools.iter().all(|it| it.dir != old.dir)) {
            if self.disks.pools.get(&pool.dir).is_ok_and(|open| !open.is_empty()) {
                notes.push(format!(
                    "pool {} keeps volumes or snapshots, which are out of sight until you add it again",
                    pool.name
                ));
            }
        }
        let mut outcome = Outcome { changed, generation: current.generation, steps: plan.steps.clone(), notes };
        if let Some(wanted) = options.generation.filter(|&wanted| changed && wanted != current.generation) {
            let now = current.generation;
            return Err(CallError::new(
                CallErrorKind::Stale,
                format!("generation {now} is in force, not {wanted}; start again from `tiderace config show`"),
            ));
        }
        if options.dry_run || !changed {
            return Ok(Made { outcome, removed: None, is_published: false });
        }
        let mut losses = plan.steps.iter().filter(|step| step.needs_force.is_some());
        if !options.force
            && let Some(step) = losses.next()
        {
            return Err(CallError::for_lack_of_force(step, losses.next().is_some()));
        }
        let stored = stored.as_deref();
        let old_config = &current.config;
        let is_published = config.group.is_some() && followed.is_none() && !is_refresh;
        let generation = match &followed {
            Some(shared) => shared.generation,
            None if config.group.is_some() && is_refresh => current.generation,
            None => generation_after(current.generation),
        };
        let change = Planned {
            text: &text,
            stored,
            old_config,
            config: &config,
            plan: &plan,
            moves,
            inventory,
            deadline,
            is_edit,
            is_refresh,
            is_for_pool: is_refresh || part.is_some() || config.group.is_some(),
            generations: (current.generation, generation),
            followed,
        };
        let removed = change.removed_slots();
        let mut needs_restart =
            Vec::from_iter(plan.steps.iter().filter(|it| it.needs_restart).map(|it| it.text.clone()));
        if is_refresh {
            needs_restart.clone_from(&current.needs_restart);
        }
        self.watch.while_changing(|| {
            self.commit(change, part, &mut outcome.notes)?;
            outcome.generation = generation;
            *lock(&self.current) =
                Current { text: text.clone(), config: config.clone(), generation: outcome.generation, needs_restart }
                    .into();
            Ok::<_, CallError>(())
        })?;
        if config.holds_secret {
            outcome.notes.extend(files::hide_from_all(&self.file));
        }
        Ok(Made { outcome, removed: Some(removed), is_published })
    }

    fn commit(&self, change: Planned, part: Option<JobPart>, notes: &mut Vec<String>) -> Result<(), CallError> {
        let mut state = self.disks.state();
        let config = change.config;
        let checkpoint = state.checkpoint();
        let (placed, switch) = match part {
            Some(JobPart::Made { placed, .. }) => (vec![placed], None),
            Some(JobPart::Move(switch)) => (Vec::new(), Some(switch)),
            None => (Vec::new(), None),
        };
        let mut opener = Opener {
            config,
            drivers: &self.drivers,
            state: &mut state,
            notes,
            is_start: change.is_refresh || change.followed.is_some(),
            polled_rings: Some(&*self.disks.polled_rings),
            created: Vec::new(),
            pools: &self.disks.pools,
            placed,
        };
        let saved = self.prepare_and_save(&change, switch, &mut opener);
        let Opener { created, placed, .. } = opener;
        let (port_ids, Prepared { volumes, known }) = saved.inspect_err(|_| {
            state.restore(checkpoint);
            for path in &created {
                _ = std::fs::remove_file(path);
            }
            self.disks.pools.put_in_force(change.old_config);
            self.handle.tell(|control, _| control.abandon_revision());
        })?;
        for placed in placed {
            placed.keep();
        }
        self.disks.pools.put_in_force(config);
        self.disks.revise(config.clone(), known);
        let revision = Revision { config: config.clone(), port_ids, volumes, targets: change.plan.targets.clone() };
        // It is saved, and so it is made, however late the control core gets to it.
        let relabelled = change.relabelled();
        self.handle.tell(move |control, now| {
            control.expect_relabelling(relabelled);
            control.revise(revision, now);
        });
        Ok(())
    }

    fn prepare_and_save(
        &self,
        change: &Planned,
        switch: Option<Switch>,
        opener: &mut Opener,
    ) -> Result<(Vec<u16>, Prepared), CallError> {
        let in_time = || {
            if change.is_refresh || Instant::now() < change.deadline {
                return Ok(());
            }
            Err(CallError::refused("this change or one before it took too long, and it was not made; check the disks"))
        };
        in_time()?;
        opener.state.note_moves(change.moves.iter().map(|Move { old_index, new_index, origin }| {
            let uuid = Uuid::from_bytes(change.inventory.volumes[*old_index].1.info.identity.0);
            (uuid, &change.config.volumes[*new_index], origin)
        }));
        opener.state.release_absent(change.config);
        if let Some(shared) = &change.followed {
            opener.state.adopt_port_ids(&shared.port_ids);
        }
        let port_ids = opener.state.port_ids(change.config).map_err(CallError::refused)?;
        self.open_pools(change, opener)?;
        let mut prepared = volumes::open(opener, change.old_config, change.plan, &change.inventory)?;
        let config = change.config.clone();
        opener.notes.extend(
            self.handle.visit(move |control, _| control.prepare_revision(&config))?.map_err(CallError::refused)?,
        );
        if change.followed.is_none() {
            volumes::check_images_can_grow(change.old_config, change.config, &self.disks.pools.ceph)?;
        }
        let is_published = change.config.group.is_some() && change.followed.is_none() && !change.is_refresh;
        if is_published {
            in_time()?;
            let (old_generation, generation) = change.generations;
            let (config, text, port_ids) =
                (change.config.clone(), change.text.to_owned(), opener.state.all_port_ids().clone());
            publish(&self.disks.pools.ceph, Proposal { config, text, port_ids, old_generation, generation })?;
        }
        // Last, since it cannot be undone.
        let grown = volumes::grow_disks(
            change.old_config,
            change.config,
            change.plan,
            &change.inventory,
            &mut prepared,
            opener,
        );
        if is_published {
            let unfinished = |error| format!("the group has this change, and this gateway tries it again: {error}");
            grown.map_err(|error| CallError::new(CallErrorKind::Unfinished, unfinished(error)))?;
        } else {
            grown.and_then(|()| in_time())?;
        }
        match switch {
            Some(switch) => {
                let arrival = Arrival { disks: &self.disks, config: change.config, inventory: &change.inventory };
                arrival.switch(switch, &mut prepared, opener.state, |state| self.save(change, &[], state))?;
            }
            None => self.save(change, &opener.placed, opener.state)?,
        }
        Ok((port_ids, prepared))
    }

    /// A new pool that cannot be opened is taken for a mistake.
    fn open_pools(&self, change: &Planned, opener: &mut Opener) -> Result<(), CallError> {
        let (config, pooled) = (change.config, opener.state.pooled());
        let ceph = &self.disks.pools.ceph;
        for name in ceph.connect_new(config).iter().filter(|_| change.followed.is_none()) {
            ceph.client(config, name)?;
        }
        let is_awaited = |dir: &Path| !change.is_edit && pooled.has_served_from(dir);
        let create = |dir: &Path| if is_awaited(dir) { Create::Nothing } else { Create::WithItsFolder };
        let new = self.disks.pools.open_new(config, create, OPEN_WITHIN);
        for settings in config.pools.iter().filter(|pool| new.contains(&pool.dir)) {
            let name = &settings.name;
            let pool =
                self.disks.pools.get(&settings.dir).map_err(|why| CallError::refused(format!("pool {name}: {why}")))?;
            if !pool.shares_blocks {
                opener.notes.push(format!(
                    "pool {name} cannot share blocks, so each snapshot and clone there is a whole copy; XFS and btrfs can"
                ));
            }
        }
        Ok(())
    }

    fn save(&self, change: &Planned, placed: &[Arc<Placed>], state: &mut State) -> Result<(), CallError> {
        let must_write = change.stored != Some(change.text);
        let mut written =
            if must_write { write_config(&self.file, change.text, change.config.holds_secret) } else { Ok(()) };
        // The group has it by now, and this file is only a copy.
        if change.config.group.is_some()
            && let Err(error) = std::mem::replace(&mut written, Ok(()))
        {
            self.handle.note_event(
                "config_error",
                true,
                format!("the group's config is in force, and not in this gateway's file: {error}"),
            );
        }
        let confirmed = written.and_then(|()| Ok(Placed::confirm_within(placed, CONFIRMED_WITHIN)?));
        let save_state = |()| match state.save() {
            Err(error) if change.is_for_pool => {
                tracing::warn!("{error}");
                self.disks.save_later();
                Ok(())
            }
            outcome => Ok(outcome?),
        };
        confirmed.and_then(save_state).inspect_err(|_| {
            if must_write && let Some(old) = change.stored {
                // It keeps the mode that the file has, which is never wider than it was.
                _ = write_config(&self.file, old, false);
            }
        })
    }
}
