//! What a group means for the volumes: only their owner opens them, and other gateways change their records.

use std::collections::BTreeMap;
use std::sync::Arc;

use tiderace_bdev::{Geometry, Identity, PathState, Volume, VolumeInfo};
use tiderace_config::{self as config, Group};
use tiderace_rdma::Verbs;
use tiderace_reactor::Time;

use super::copies::Receipt;
use super::disks::StoredReservations;
use super::state::{Outage, Stage};
use super::table::Volumes;
use crate::control::cores::Cores;
use crate::data::ToCore;

/// The gateway of each volume that has one. Names are in lower case.
pub type Owners = BTreeMap<String, String>;

/// Where hosts are to send a volume's commands.
#[derive(Clone, Default)]
pub(super) struct Route {
    /// As in [`config::Volume::paths`].
    pub paths: Vec<PathState>,
    /// To another gateway, or to none for now.
    pub elsewhere: bool,
    /// Other gateways change its reservations too.
    pub is_shared: bool,
}

impl Volumes {
    pub fn owner(&self, slot: u16) -> Option<&str> {
        self.owner_of(self.get(slot).settings())
    }

    fn owner_of(&self, settings: &config::Volume) -> Option<&str> {
        self.owners.get(&settings.name.to_ascii_lowercase()).map(String::as_str)
    }

    pub(super) fn route(&self, settings: &config::Volume) -> Route {
        let Some(group) = &self.group else {
            return Route { paths: settings.paths.clone(), elsewhere: false, is_shared: false };
        };
        let owner = self.owner_of(settings).and_then(|name| group.gateways.iter().position(|it| it.name == name));
        Route {
            paths: group.paths(&settings.paths, owner),
            elsewhere: owner.is_none() || owner != group.this,
            is_shared: true,
        }
    }

    /// Says whether it differs. [`Self::reconfigure`] must then follow for each volume.
    pub fn set_group(&mut self, group: &Option<Group>) -> bool {
        std::mem::replace(&mut self.group, group.clone()) != *group
    }

    pub fn set_owners<V: Verbs>(&mut self, owners: Owners, port_ids: &[u16], cores: &mut Cores<V>, now: Time) {
        let old = std::mem::replace(&mut self.owners, owners);
        for slot in self.all_slots() {
            let state = self.get(slot);
            let old_owner = old.get(&state.settings.name.to_ascii_lowercase()).map(String::as_str);
            if !state.is_removed && old_owner != self.owner(slot) {
                self.reroute(slot, port_ids, false, cores, now);
            }
        }
    }

    /// Puts a volume's settings and its owner in force.
    pub(super) fn reroute<V: Verbs>(
        &mut self,
        slot: u16,
        port_ids: &[u16],
        is_resized: bool,
        cores: &mut Cores<V>,
        now: Time,
    ) {
        let settings = self.get(slot).settings.clone();
        let route = self.route(&settings);
        let has_moved = std::mem::replace(&mut self.get_mut(slot).is_elsewhere, route.elsewhere) != route.elsewhere;
        self.policies.reconfigure(slot, &settings, &route, port_ids, is_resized, cores);
        if !has_moved {
            return;
        }
        self.get_mut(slot).was_elsewhere = true;
        if route.elsewhere {
            self.close_disk(slot, Outage::Released, cores, now);
        }
        if !self.get(slot).info().online {
            self.get_mut(slot).outage = Some(Outage::Released);
            self.get_mut(slot).offline_reason = Some(Outage::Released.reason().into());
            self.set_awaited(slot, true, cores, now);
        }
        if let Stage::Offline { .. } = self.get(slot).stage {
            self.wait_to_reopen(slot, now);
        }
    }

    /// Takes what a volume's record has now. The receipt is signed once every core has that in force.
    pub fn take_record<V: Verbs>(
        &mut self,
        identity: Identity,
        geometry: Geometry,
        stored: StoredReservations,
        port_ids: &[u16],
        cores: &mut Cores<V>,
        now: Time,
    ) -> Option<Receipt> {
        let (slot, _) = self.iter().find(|(_, state)| state.info().identity == identity && !state.is_removed())?;
        let known = self.get(slot).info().geometry;
        // An older answer may come after a newer one.
        let is_newer = geometry.block_size != known.block_size || geometry.blocks > known.blocks;
        if is_newer && self.reshape_stand_in(slot, geometry, cores) {
            self.reroute(slot, port_ids, true, cores, now);
        }
        Some(self.policies.take_stored(slot, stored, cores, now))
    }

    /// Hosts must find the same disk through every gateway. Says whether the volume is one that another serves.
    pub(super) fn reshape_stand_in<V: Verbs>(&mut self, slot: u16, geometry: Geometry, cores: &mut Cores<V>) -> bool {
        let state = self.get_mut(slot);
        if !state.is_elsewhere || !matches!(state.stage, Stage::Offline { .. }) {
            return false;
        }
        let stand_in = Arc::new(Volume::offline(VolumeInfo { geometry, ..state.stand_in().info }));
        cores.send_to_all(|| ToCore::Reshape(slot, stand_in.clone()));
        state.former_stand_in = Some(std::mem::replace(&mut state.volume, stand_in));
        true
    }
}
