//! The config in force, with the numbers that its ports, volumes, targets and listeners have been given.
//!
//! Volumes and targets keep their slots through a change, because the data cores know them by nothing else.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use tiderace_config::{Config, Listener, Target};

use super::listener_table::ListenerTable;

pub(super) struct Catalog {
    config: Arc<Config>,
    /// For each of the config's ports.
    port_ids: Vec<u16>,
    /// For each of the config's volumes.
    volume_slots: Vec<u16>,
    /// For each of the config's targets.
    target_slots: Vec<u16>,
    listeners: ListenerTable,
}

/// How a new config differs from the one that it has replaced.
pub(super) struct ConfigChange {
    pub old_config: Arc<Config>,
    pub old_volume_slots: Vec<u16>,
    /// For each of the new targets, its index in the old config.
    pub old_target_indices: Vec<Option<usize>>,
    pub has_other_ports: bool,
}

impl Catalog {
    pub fn new(config: Arc<Config>, port_ids: Vec<u16>) -> Self {
        Self {
            volume_slots: (0..).take(config.volumes.len()).collect(),
            target_slots: (0..).take(config.targets.len()).collect(),
            config,
            port_ids,
            listeners: ListenerTable::default(),
        }
    }

    pub fn config(&self) -> &Arc<Config> {
        &self.config
    }

    pub fn port_ids(&self) -> &[u16] {
        &self.port_ids
    }

    pub fn port_ids_of(&self, target: &Target) -> Vec<u16> {
        target.ports.iter().map(|&port| self.port_ids[port]).collect()
    }

    pub fn volume_slots(&self) -> &[u16] {
        &self.volume_slots
    }

    /// Each with its slot.
    pub fn targets(&self) -> impl Iterator<Item = (u16, &Target)> {
        self.target_slots.iter().copied().zip(&self.config.targets)
    }

    /// The config's index of each target, by slot.
    pub fn target_indices(&self) -> HashMap<u16, usize> {
        self.target_slots.iter().copied().zip(0..).collect()
    }

    pub fn listeners(&self) -> &ListenerTable {
        &self.listeners
    }

    /// Those of the other gateways of a group, each with its port's index.
    pub fn remote_listeners(&self) -> impl Iterator<Item = (usize, Listener)> {
        let ports = self.config.ports.iter().enumerate().filter(|&(index, _)| !self.config.is_own_port(index));
        ports.flat_map(|(index, port)| port.listeners.iter().map(move |&listener| (index, listener)))
    }

    pub fn listeners_mut(&mut self) -> &mut ListenerTable {
        &mut self.listeners
    }

    /// Puts another config in force. Its listeners are to be committed next.
    pub fn replace(
        &mut self,
        config: Arc<Config>,
        port_ids: Vec<u16>,
        volume_slots: Vec<u16>,
        old_target_indices: Vec<Option<usize>>,
    ) -> ConfigChange {
        let taken: HashSet<u16> = old_target_indices.iter().flatten().map(|&old| self.target_slots[old]).collect();
        let mut free = (0..).filter(|slot| !taken.contains(slot));
        let slot_of = |old_index: &Option<usize>| match old_index {
            Some(old_index) => self.target_slots[*old_index],
            None => free.next().expect("a config has fewer targets than there are slots"),
        };
        self.target_slots = old_target_indices.iter().map(slot_of).collect();
        let has_other_ports = config.ports != self.config.ports || port_ids != self.port_ids;
        self.port_ids = port_ids;
        ConfigChange {
            old_config: std::mem::replace(&mut self.config, config),
            old_volume_slots: std::mem::replace(&mut self.volume_slots, volume_slots),
            old_target_indices,
            has_other_ports,
        }
    }

    /// Those of these target slots that give each host the same volumes as before the change.
    pub fn untouched_targets(&self, change: &ConfigChange, slots: &HashSet<u16>) -> HashSet<u16> {
        let mut untouched = HashSet::new();
        if change.has_other_ports {
            return untouched;
        }
        for ((slot, target), old_index) in self.targets().zip(&change.old_target_indices) {
            let Some(old_index) = *old_index else { continue };
            if !slots.contains(&slot) {
                continue;
            }
            let old = with_volume_slots(&change.old_config.targets[old_index], &change.old_volume_slots);
            if old == with_volume_slots(target, &self.volume_slots) {
                untouched.insert(slot);
            }
        }
        untouched
    }
}

/// A copy whose LUNs name volumes by slot, so that it can be compared with a target of another config.
fn with_volume_slots(target: &Target, slots: &[u16]) -> Target {
    let mut target = target.clone();
    for lun in &mut target.luns {
        lun.volume = slots[lun.volume].into();
    }
    target
}
