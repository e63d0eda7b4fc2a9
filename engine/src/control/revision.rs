//! Puts another config in force. All that can fail has been done by then, but for binding its listeners.
//!
//! Volumes and targets keep their slots, which is all that the data cores know them by.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use tiderace_bdev::{Limiter, Limits, MAX_VOLUME_SLOTS, Rates, Slot, Volume};
use tiderace_config::{self as config, Config, Target};
use tiderace_reactor::{Lane, Time, Workers};

use super::connections::Login;
use super::volumes::VolumeState;
use super::{Control, DiskDone, Done, Platform, VolumeSetup};
use crate::data::ToCore;
use crate::numbers::History;

const STOPPING: &str = "the target is stopping; apply this after its next start";

/// What there is to know for planning a change.
pub struct Inventory {
    /// Each of the config's, with its slot.
    pub volumes: Vec<(u16, Arc<Volume>)>,
    /// In the order in which they must be used.
    pub vacant_slots: Vec<u16>,
    pub in_use: HashSet<(usize, usize)>,
    /// Without its hosts.
    pub history: History,
}

pub enum NextVolume {
    Kept {
        reshaped: Option<Arc<Volume>>,
        /// Its disk is to be closed, and opened with its new settings.
        reopens: bool,
    },
    New(VolumeSetup),
}

pub struct Revision {
    pub config: Arc<Config>,
    pub port_ids: Vec<u16>,
    /// Each of the config's, with its slot.
    pub volumes: Vec<(u16, NextVolume)>,
    /// The old index of each target that stays.
    pub targets: Vec<Option<usize>>,
}

/// A revision that some core has yet to confirm.
pub(super) struct Unconfirmed {
    cores: usize,
    /// Volumes that are closed once no host can reach them as they were.
    to_cycle: Vec<u16>,
    /// Kept so that a worker frees them, and no core.
    replaced: (Vec<Arc<Volume>>, Arc<Limits>, Arc<Config>),
}

impl<P: Platform> Control<P> {
    pub fn inventory(&self) -> Result<Inventory, &'static str> {
        self.shutdown.as_ref().map_or(Ok(()), |_| Err(STOPPING))?;
        let index_by_slot = |slots: &[u16]| HashMap::<u16, usize>::from_iter(slots.iter().copied().zip(0..));
        let (targets, volumes) = (index_by_slot(&self.target_slots), index_by_slot(&self.volume_slots));
        let mut seen_in: HashMap<usize, HashSet<usize>> = HashMap::new();
        for (&id, record) in self.connections.iter().filter(|(_, record)| record.ending.is_none()) {
            let Some(&target) = record.target.and_then(|slot| targets.get(&slot)) else { continue };
            let seen_by_any = seen_in.entry(target).or_default();
            if seen_by_any.len() >= self.config.targets[target].luns.len() {
                continue;
            }
            let seen: Vec<u16> = match &record.login {
                Login::Iscsi(it) => it.login.volumes().collect(),
                Login::Srp(it) => it.nexus.units().map(|unit| unit.volume).collect(),
                Login::Nvme(_) => match self.membership(id) {
                    Some((it, 0)) => {
                        self.controllers.all[&it].controller.namespaces().iter().map(|it| it.volume).collect()
                    }
                    _ => continue,
                },
            };
            seen_by_any.extend(seen.iter().filter_map(|slot| volumes.get(slot)));
        }
        let in_use =
            seen_in.iter().flat_map(|(&target, seen)| seen.iter().map(move |&volume| (target, volume))).collect();
        let is_vacant = |&slot: &u16| {
            self.volumes.get(usize::from(slot)).is_none_or(|state| state.is_vacant() && self.policies.is_idle(slot))
        };
        Ok(Inventory {
            volumes: self
                .volume_slots
                .iter()
                .map(|&slot| (slot, self.volumes[usize::from(slot)].volume.clone()))
                .collect(),
            vacant_slots: (0..).take(MAX_VOLUME_SLOTS).filter(is_vacant).collect(),
            in_use,
            history: self.history().of_targets(),
        })
    }

    /// Binds the config's new listeners, and gives warnings. [`Self::revise`] or [`Self::abandon_revision`] must follow.
    pub fn prepare_revision(&mut self, config: &Config) -> Result<Vec<String>, String> {
        self.shutdown.as_ref().map_or(Ok(()), |_| Err(STOPPING))?;
        self.listeners.stage(config).map(|()| std::mem::take(&mut self.listeners.warnings))
    }

    pub fn abandon_revision(&mut self) {
        self.listeners.abandon();
    }

    pub fn revise(&mut self, Revision { config, port_ids, volumes, targets }: Revision, now: Time) {
        if self.shutdown.is_some() {
            return self.free((volumes, config));
        }
        self.now = now;
        let old_limiters = self.limiters();
        let taken: HashSet<u16> = targets.iter().flatten().map(|&old| self.target_slots[old]).collect();
        let mut free = (0..).filter(|slot| !taken.contains(slot));
        self.target_slots =
            targets.iter().filter_map(|old| old.map(|old| self.target_slots[old]).or_else(|| free.next())).collect();
        let old_slots = std::mem::replace(&mut self.volume_slots, volumes.iter().map(|(slot, _)| *slot).collect());
        let old = std::mem::replace(&mut self.config, config);
        let has_other_ports = old.ports != self.config.ports || self.port_ids != port_ids;
        self.port_ids = port_ids;
        let untouched =
            if has_other_ports { HashSet::new() } else { self.untouched_targets(&old, &old_slots, &targets) };

        let (to_cycle, replaced) = self.revise_volumes(&old_slots, volumes, has_other_ports);
        let in_use = self.connections.values().map(|record| record.arrival.listener).collect();
        self.listeners.commit(&mut self.fabric, &in_use);
        self.note_numbers();
        self.review_connections(&untouched);
        self.holds.relabelled.clear();
        self.listings_changed();
        // Last, so that a command which a lifted limit lets go meets the new access.
        let limits = self.revise_limits(&old_limiters);

        self.last_id += 1;
        self.cores.iter_mut().for_each(|core| core.send(ToCore::Confirm(self.last_id)));
        self.unconfirmed
            .insert(self.last_id, Unconfirmed { cores: self.cores.len(), to_cycle, replaced: (replaced, limits, old) });
    }

    /// The slots of the targets that are in use, and that give each host the same volumes as before.
    fn untouched_targets(&self, old: &Config, old_slots: &[u16], old_indices: &[Option<usize>]) -> HashSet<u16> {
        let in_use: HashSet<u16> = self.connections.values().filter_map(|record| record.target).collect();
        let by_slots = |target: &Target, slots: &[u16]| {
            let mut target = target.clone();
            for lun in &mut target.luns {
                lun.volume = slots[lun.volume].into();
            }
            target
        };
        let is_same = |index: usize| {
            let before = old_indices[index].map(|before| by_slots(&old.targets[before], old_slots));
            before == Some(by_slots(&self.config.targets[index], &self.volume_slots))
        };
        let slots = self.target_slots.iter().enumerate();
        slots.filter(|&(index, slot)| in_use.contains(slot) && is_same(index)).map(|(_, &slot)| slot).collect()
    }

    /// Gives the volumes that are to be closed, and what the reshaped ones were.
    fn revise_volumes(
        &mut self,
        old_slots: &[u16],
        volumes: Vec<(u16, NextVolume)>,
        has_other_ports: bool,
    ) -> (Vec<u16>, Vec<Arc<Volume>>) {
        let staying: BTreeSet<u16> = self.volume_slots.iter().copied().collect();
        let (mut to_cycle, mut replaced) =
            (Vec::from_iter(old_slots.iter().copied().filter(|slot| !staying.contains(slot))), Vec::new());
        to_cycle.iter().for_each(|&slot| self.volumes[usize::from(slot)].removed = true);
        let leaving: HashMap<_, _> =
            to_cycle.iter().map(|&slot| (self.volumes[usize::from(slot)].volume.info.identity.0, slot)).collect();
        for (index, (slot, next)) in volumes.into_iter().enumerate() {
            let settings = &self.config.volumes[index];
            if matches!(next, NextVolume::Kept { reshaped: None, reopens: false })
                && !has_other_ports
                && self.volumes[usize::from(slot)].settings == *settings
            {
                continue;
            }
            let settings = settings.clone();
            match next {
                NextVolume::New(mut setup) => {
                    // These may be newer than what was read from their file.
                    if let Some(&old) = leaving.get(&setup.volume.info.identity.0) {
                        setup.reservations = self.policies.of(old).reservations.clone();
                    }
                    for core in &mut self.cores {
                        core.send(ToCore::Install(slot, Slot::new(setup.volume.clone()).into()));
                    }
                    self.add_volume(slot, setup, settings);
                }
                NextVolume::Kept { reshaped, reopens } => {
                    let state = &mut self.volumes[usize::from(slot)];
                    // Its disk may have gone since, and is then measured when it returns.
                    let (was, fits) = (
                        state.volume.info.geometry,
                        reshaped.as_ref().is_some_and(|it| it.shares_data_with(&state.volume)),
                    );
                    replaced
                        .extend(reshaped.map(|new| if fits { std::mem::replace(&mut state.volume, new) } else { new }));
                    self.cores
                        .iter_mut()
                        .filter(|_| fits)
                        .for_each(|core| core.send(ToCore::Reshape(slot, state.volume.clone())));
                    state.settings = settings;
                    let is_resized = state.volume.info.geometry != was;
                    to_cycle.extend(reopens.then_some(slot));
                    self.revise_policy(slot, is_resized);
                }
            }
        }
        self.watch_disks();
        (to_cycle, replaced)
    }

    pub(super) fn add_volume(&mut self, slot: u16, setup: VolumeSetup, settings: config::Volume) {
        let (reservations, state) = (setup.reservations.clone(), VolumeState::new(setup, settings, self.now));
        match self.volumes.get_mut(usize::from(slot)) {
            Some(vacant) => *vacant = state,
            None => self.volumes.push(state),
        }
        self.start_policy(slot, reservations);
    }

    /// The rates of volumes and of targets, by slot.
    fn limiters(&self) -> [BTreeMap<u16, Rates>; 2] {
        let volumes = self.volume_slots.iter().copied().zip(self.config.volumes.iter().map(|it| it.rates));
        [
            volumes.collect(),
            self.target_slots.iter().copied().zip(self.config.targets.iter().map(|it| it.rates)).collect(),
        ]
    }

    /// Gives the old limits. Those that stay the same keep what has been charged to them.
    pub(super) fn revise_limits(&mut self, before: &[BTreeMap<u16, Rates>; 2]) -> Arc<Limits> {
        let (now, old) = (self.limiters(), [&self.limits.volumes, &self.limits.targets]);
        let [volumes, targets] = [0, 1].map(|kind| {
            let limiter = |slot: u16| match now[kind].get(&slot)? {
                rates if before[kind].get(&slot) == Some(rates) => old[kind].get(usize::from(slot))?.clone(),
                rates => Limiter::new(*rates),
            };
            Vec::from_iter(now[kind].keys().last().into_iter().flat_map(|&last| 0..=last).map(limiter))
        });
        let is_any = volumes.iter().chain(&targets).any(Option::is_some);
        let limits = Arc::new(Limits { volumes, targets });
        self.cores.iter_mut().for_each(|core| core.send(ToCore::Limits(is_any.then(|| limits.clone()))));
        std::mem::replace(&mut self.limits, limits)
    }

    pub(super) fn confirmed(&mut self, round: u64) {
        self.unconfirmed.entry(round).and_modify(|it| it.cores -= 1);
        let done = Vec::from_iter(self.unconfirmed.extract_if(.., |_, it| it.cores == 0));
        for (_, Unconfirmed { to_cycle, replaced, .. }) in done {
            to_cycle.into_iter().for_each(|slot| self.cycle_volume(slot));
            self.free(replaced);
        }
    }

    /// The last reference to a disk closes it, which may block.
    fn free(&mut self, things: impl Send + 'static) {
        self.workers.run(Lane("free", self.last_id), move || {
            drop(things);
            Done::Disk(DiskDone::Freed)
        });
    }

    /// Whether every core has the last revision in force, with its numbers saved, and whether
    /// the volumes that it has removed are closed.
    pub fn revision_progress(&self) -> (bool, bool) {
        let is_in_force = self.unconfirmed.is_empty() && self.holds.is_settled();
        (is_in_force, self.volumes.iter().all(|state| !state.removed || state.is_vacant()))
    }

    pub fn note_revision(&mut self, line: String) {
        self.journal.record("config", false, line, self.now);
    }
}
