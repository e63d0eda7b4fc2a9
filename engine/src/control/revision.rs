//! A change of the config: what its planner needs, what it hands over, and the wait for every core to confirm it.
//!
//! All that can fail has been done by then, but for binding its listeners.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use tiderace_bdev::{Limits, MAX_VOLUME_SLOTS, Slot, Volume};
use tiderace_config::Config;
use tiderace_rdma::Verbs;
use tiderace_reactor::Time;

use super::broadcast::Broadcasts;
use super::catalog::{Catalog, ConfigChange};
use super::connections::Connections;
use super::cores::Cores;
use super::ids::{ConnectionId, Round};
use super::volumes::{VolumeSetup, Volumes};
use crate::data::ToCore;
use crate::numbers::History;

/// What there is to know for planning a change.
pub struct Inventory {
    /// Each of the config's, with its slot.
    pub volumes: Vec<(u16, Arc<Volume>)>,
    /// In the order in which they must be used.
    pub vacant_slots: Vec<u16>,
    /// The config's indices of each target and volume such that some host sees the volume in the target.
    pub in_use: HashSet<(usize, usize)>,
    /// Without its hosts.
    pub history: History,
}

impl Inventory {
    /// `seen_by` gives the slots of the volumes that a connection sees.
    pub(super) fn take(
        catalog: &Catalog,
        volumes: &Volumes,
        connections: &Connections,
        history: History,
        seen_by: impl Fn(ConnectionId) -> Vec<u16>,
    ) -> Self {
        let target_indices = catalog.target_indices();
        let volume_indices: HashMap<u16, usize> = catalog.volume_slots().iter().copied().zip(0..).collect();
        let mut in_use = HashSet::new();
        let mut counts = vec![0; target_indices.len()];
        for connection in connections.iter().filter(|connection| !connection.is_closing()) {
            let Some(&target) = connection.target().and_then(|slot| target_indices.get(&slot)) else { continue };
            // Thousands of connections may each see thousands of LUNs.
            if counts[target] >= catalog.config().targets[target].luns.len() {
                continue;
            }
            for &volume in seen_by(connection.id()).iter().filter_map(|slot| volume_indices.get(slot)) {
                if in_use.insert((target, volume)) {
                    counts[target] += 1;
                }
            }
        }
        Self {
            volumes: catalog.volume_slots().iter().map(|&slot| (slot, volumes.get(slot).volume().clone())).collect(),
            vacant_slots: (0..).take(MAX_VOLUME_SLOTS).filter(|&slot| volumes.is_slot_free(slot)).collect(),
            in_use,
            history,
        }
    }
}

pub enum NextVolume {
    Kept {
        reshaped: Option<Arc<Volume>>,
        /// Its disk is to be closed, and opened with its new settings.
        reopens: bool,
    },
    /// It is paused, and goes on in a copy of its disk.
    Moved(Arc<Volume>),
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

/// What is left to do for the volumes, once no host can reach them as they were.
#[derive(Default)]
pub(super) struct RevisedVolumes {
    pub to_cycle: Vec<u16>,
    to_free: Vec<Arc<Volume>>,
}

/// Holds the volumes to the config that the catalog has just been given.
pub(super) fn revise_volumes<V: Verbs>(
    volumes: &mut Volumes,
    next_volumes: Vec<(u16, NextVolume)>,
    catalog: &Catalog,
    change: &ConfigChange,
    cores: &mut Cores<V>,
    now: Time,
) -> RevisedVolumes {
    let mut revised = RevisedVolumes::default();
    let has_other_group = volumes.set_group(&catalog.config().group);
    let staying: BTreeSet<u16> = catalog.volume_slots().iter().copied().collect();
    let mut removed_by_identity = HashMap::new();
    for &slot in change.old_volume_slots.iter().filter(|slot| !staying.contains(slot)) {
        volumes.mark_removed(slot);
        removed_by_identity.insert(volumes.get(slot).info().identity.0, slot);
        revised.to_cycle.push(slot);
    }
    for ((slot, next), settings) in next_volumes.into_iter().zip(&catalog.config().volumes) {
        match next {
            NextVolume::New(mut setup) => {
                // These may be newer than what was read from their file. One that was offline has not read its pool's.
                if let Some(&old) = removed_by_identity.get(&setup.volume.info.identity.0)
                    && (volumes.get(old).info().online || !settings.is_pooled())
                {
                    setup.reservations = volumes.policy(old).reservations.clone();
                }
                cores.send_to_all(|| ToCore::Install(slot, Slot::new(setup.volume.clone()).into()));
                volumes.add(slot, setup, settings.clone(), catalog.port_ids(), cores, now);
            }
            NextVolume::Moved(moved) => {
                revised.to_free.extend(volumes.reconfigure(
                    slot,
                    settings.clone(),
                    Some(moved),
                    catalog.port_ids(),
                    cores,
                    now,
                ));
                volumes.moved(slot, cores);
            }
            NextVolume::Kept { reshaped: None, reopens: false }
                if !change.has_other_ports && !has_other_group && volumes.get(slot).settings() == settings => {}
            NextVolume::Kept { reshaped, reopens } => {
                if let Some(unused) =
                    volumes.reconfigure(slot, settings.clone(), reshaped, catalog.port_ids(), cores, now)
                {
                    revised.to_free.push(unused);
                }
                if reopens {
                    revised.to_cycle.push(slot);
                }
            }
        }
    }
    volumes.look_again(now);
    revised
}

/// What a revision has replaced. A worker frees it, and no core.
pub(super) struct Superseded {
    pub volumes: RevisedVolumes,
    pub _limits: Arc<Limits>,
    pub _config: Arc<Config>,
}

/// The revisions that some core has yet to confirm.
#[derive(Default)]
pub(super) struct Revisions {
    unconfirmed: Broadcasts<Round, Superseded>,
}

impl Revisions {
    /// Call after the revision's last message to the cores.
    pub fn ask_to_confirm<V: Verbs>(&mut self, superseded: Superseded, cores: &mut Cores<V>) {
        let round = cores.next_round();
        self.unconfirmed.send(cores.all(), round, superseded, |_| ToCore::Confirm(round));
    }

    pub fn awaits(&self, round: Round) -> bool {
        self.unconfirmed.is_open(&round)
    }

    /// One core has confirmed. The last gives back what the revision has replaced.
    pub fn acknowledge(&mut self, round: Round) -> Option<Superseded> {
        self.unconfirmed.acknowledge(&round)
    }

    pub fn are_all_confirmed(&self) -> bool {
        self.unconfirmed.is_empty()
    }
}
