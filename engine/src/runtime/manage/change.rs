//! One change of the config, all or nothing: plan, open and bind, save, and only then put in force.
//!
//! The config file is the point of no return. A start after a crash finds the state folder as if the file had been
//! edited while no target ran, and no host has yet learnt an identity that is not in it.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tiderace_bdev::backends::Driver;
use tiderace_config::edit::Document;
use tiderace_config::files;
use tiderace_config::text::printable_path;
use tiderace_config::{self as config, Config, Facts, Overrides, Plan, Runtime, Source};
use uuid::Uuid;

use super::request::{Change, Current, Options, Outcome, bare_text, generation_after};
use super::survey::{Move, survey};
use super::volumes::{self, Prepared};
use super::watch::FileWatch;
use crate::control::{Inventory, Revision};
use crate::room;
use crate::runtime::disks::{KernelDisks, lock};
use crate::runtime::error::{CallError, CallErrorKind};
use crate::runtime::handle::Handle;
use crate::runtime::volumes::Opener;
use crate::state::State;

/// For the cores to confirm a change, and the disks that it has removed to be closed.
const SETTLED_WITHIN: Duration = Duration::from_secs(3);
const SETTLED_POLL: Duration = Duration::from_millis(2);
/// Reading a text that takes more leaves holes in the heap that are worth giving back.
const TRIMMED_FROM_BYTES: u64 = 64 << 20;
/// So does a change with this many steps, as when it removes many volumes.
const TRIMMED_FROM_STEPS: usize = 256;
const LOGGED_STEPS: usize = 20;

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
    config: &'a Arc<Config>,
    plan: &'a Plan,
    moves: Vec<Move>,
    inventory: Inventory,
    deadline: Instant,
}

impl Planned<'_> {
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

    pub fn make(&self, asked_for: Change, options: Options, deadline: Instant) -> Result<Outcome, CallError> {
        let current = lock(&self.current).clone();
        let stored = config::read_text(&self.file).map(bare_text);
        // An edit is told only the warnings that it brings about.
        let old_warnings = if matches!(asked_for, Change::Edit(_)) { current.config.warnings.as_slice() } else { &[] };
        let (text, folder) = match asked_for {
            Change::Reread => (stored.clone().map_err(CallError::refused)?, None),
            Change::Text(text, folder) => (bare_text(text), folder),
            Change::Edit(edit) => {
                let edited = reading(&current.text, || {
                    let mut document = Document::parse(&current.text).map_err(CallError::refused)?;
                    document.add_drivers(&self.overrides.drivers);
                    edit(&mut document).map_err(CallError::refused)?;
                    Ok(document.text())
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
        let inventory = self.handle.visit(|control, _| control.inventory())?.map_err(CallError::refused)?;
        let sizes =
            inventory.volumes.iter().map(|(_, it)| (Uuid::from_bytes(it.info.identity.0), it.info.geometry.bytes()));
        let mut facts = Facts { volumes: sizes.collect(), in_use: inventory.in_use.clone(), ..Facts::default() };
        let disks = self.disks.state().disks();
        let moves = survey(&current.config, &asked, &inventory, disks, &mut facts);
        let mut plan = config::plan(&current.config, &asked, &facts);
        plan.steps.extend(inventory.history.reused_numbers(&current.config, &asked, &plan, &facts));
        let config = self.runnable(&text, asked, &current.config.runtime)?;

        let stored = stored.ok();
        let is_same = text == current.text && plan.steps.iter().all(|step| step.needs_restart);
        if stored.as_ref().is_some_and(|stored| *stored != current.text && *stored != text) {
            plan.steps.push(config::Step {
                action: "change",
                text: format!("{} (it has edits that are not in force)", printable_path(&self.file)),
                needs_force: Some("overwrites those edits, unless you apply that file first"),
                needs_restart: false,
            });
        }
        let changed = !is_same || stored.as_ref() != Some(&text);
        let mut outcome = Outcome {
            changed,
            generation: current.generation,
            steps: plan.steps.clone(),
            notes: config.warnings.iter().filter(|it| !old_warnings.contains(it)).cloned().collect(),
        };
        if let Some(wanted) = options.generation.filter(|&wanted| changed && wanted != current.generation) {
            let now = current.generation;
            return Err(CallError::new(
                CallErrorKind::Stale,
                format!("generation {now} is in force, not {wanted}; start again from `tiderace config show`"),
            ));
        }
        if options.dry_run || !changed {
            return Ok(outcome);
        }
        let mut losses = plan.steps.iter().filter_map(|step| Some((step, step.needs_force?)));
        if !options.force
            && let Some((config::Step { action, text, .. }, loss)) = losses.next()
        {
            let more = if losses.next().is_some() { ", and there is more (see --dry-run)" } else { "" };
            return Err(CallError::needs_force(format!(
                "to {action} {text} {loss}{more}; add --force if you mean that"
            )));
        }
        let stored = stored.as_deref();
        let change = Planned { text: &text, stored, config: &config, plan: &plan, moves, inventory, deadline };
        let needs_restart = plan.steps.iter().filter(|step| step.needs_restart).map(|step| step.text.clone()).collect();
        self.watch.while_changing(|| {
            self.commit(change, &mut outcome.notes)?;
            outcome.generation = generation_after(current.generation);
            *lock(&self.current) =
                Current { text: text.clone(), config: config.clone(), generation: outcome.generation, needs_restart }
                    .into();
            Ok(())
        })?;
        if config.holds_secret {
            outcome.notes.extend(files::hide_from_all(&self.file));
        }
        drop(current);
        self.finish(&mut outcome);
        if outcome.steps.len() >= TRIMMED_FROM_STEPS {
            tiderace_reactor::trim_heap();
        }
        Ok(outcome)
    }

    fn commit(&self, change: Planned, notes: &mut Vec<String>) -> Result<(), CallError> {
        let mut state = self.disks.state();
        let config = change.config;
        let checkpoint = state.checkpoint();
        let mut opener = Opener {
            config,
            drivers: &self.drivers,
            state: &mut state,
            notes,
            is_start: false,
            polled_rings: Some(&*self.disks.polled_rings),
            created: Vec::new(),
        };
        let saved = self.prepare_and_save(&change, &mut opener);
        let created = opener.created;
        let (port_ids, Prepared { volumes, known }) = saved.inspect_err(|_| {
            state.restore(checkpoint);
            for path in &created {
                _ = std::fs::remove_file(path);
            }
            self.handle.hand_over(|control, _| control.abandon_revision());
        })?;
        self.disks.revise(config.clone(), known);
        let revision = Revision { config: config.clone(), port_ids, volumes, targets: change.plan.targets.clone() };
        // It is saved, and so it is made, however late the control core gets to it.
        let relabelled = change.relabelled();
        self.handle.hand_over(move |control, now| {
            control.expect_relabelling(relabelled);
            control.revise(revision, now);
        });
        Ok(())
    }

    fn prepare_and_save(&self, change: &Planned, opener: &mut Opener) -> Result<(Vec<u16>, Prepared), CallError> {
        let in_time = || {
            if Instant::now() < change.deadline {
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
        let port_ids = opener.state.port_ids(change.config).map_err(CallError::refused)?;
        let mut prepared = volumes::open(opener, change.plan, &change.inventory).map_err(CallError::refused)?;
        let config = change.config.clone();
        opener.notes.extend(
            self.handle.visit(move |control, _| control.prepare_revision(&config))?.map_err(CallError::refused)?,
        );
        // Last, since it cannot be undone.
        volumes::grow_disks(change.config, change.plan, &change.inventory, &mut prepared, opener.state)
            .map_err(CallError::refused)?;
        in_time()?;
        self.save(change, opener.state)?;
        Ok((port_ids, prepared))
    }

    fn write(&self, text: &str, holds_secret: bool) -> Result<(), CallError> {
        // A link stays a link.
        let path = std::fs::canonicalize(&self.file).unwrap_or_else(|_| self.file.clone());
        let replace = if holds_secret { files::replace_privately } else { files::replace };
        replace(&path, text.as_bytes()).map_err(|error| {
            let path = printable_path(&path);
            CallError::refused(format!(
                "cannot write {path}: {error}; let the target write to its folder, or edit it and send SIGHUP"
            ))
        })
    }

    fn save(&self, change: &Planned, state: &mut State) -> Result<(), CallError> {
        let must_write = change.stored != Some(change.text);
        let written = if must_write { self.write(change.text, change.config.holds_secret) } else { Ok(()) };
        written.and_then(|()| state.save().map_err(CallError::refused)).inspect_err(|_| {
            if must_write && let Some(old) = change.stored {
                // It keeps the mode that the file has, which is never wider than it was.
                _ = self.write(old, false);
            }
        })
    }

    /// Logs a change that has been made, and waits a little for it to settle.
    fn finish(&self, Outcome { generation, steps, notes, .. }: &mut Outcome) {
        let line = |step: &config::Step| {
            format!("{} {}{}", step.action, step.text, if step.needs_restart { " (needs a restart)" } else { "" })
        };
        let mut lines = Vec::from_iter(steps.iter().take(LOGGED_STEPS).map(line));
        if steps.len() > LOGGED_STEPS {
            lines.push(format!("and {} more", steps.len() - LOGGED_STEPS));
        }
        let line = format!(
            "config generation {generation} is in force: {}",
            if lines.is_empty() { "only its text differs".into() } else { lines.join("; ") }
        );
        _ = self.handle.visit(move |control, _| control.note_revision(line));
        let deadline = Instant::now() + SETTLED_WITHIN;
        let progress = loop {
            let progress = self.handle.visit(|control, _| control.revision_progress()).unwrap_or_default();
            if progress == (true, true) || Instant::now() >= deadline {
                break progress;
            }
            std::thread::sleep(SETTLED_POLL);
        };
        notes.extend(match progress {
            (false, _) => {
                Some("a data core does not answer, and takes the change when it does; see `tiderace status`".into())
            }
            (true, false) => Some("a removed volume is still waiting for its disk; see `tiderace status`".into()),
            (true, true) => None,
        });
        for note in notes.iter().take(LOGGED_STEPS) {
            tracing::warn!("{note}");
        }
    }
}
