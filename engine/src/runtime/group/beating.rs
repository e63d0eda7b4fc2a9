//! Runs this gateway's rounds, and puts what they decide in force.

use std::net::IpAddr;
use std::sync::Arc;

use tiderace_config::{self as config, Config, Group};
use tiderace_group::{Error, Gateway, Settings, Standing, Table, finish};
use tiderace_reactor::{Clock, MonotonicClock};

use super::Shared;
use super::view::Seen;
use crate::ceph::{Client, Message};
use crate::control::Owners;
use crate::lock;
use crate::runtime::manage::Current;

const FENCED: &str = "the others have taken its volumes over, or Ceph has blocklisted it; it joins again";
const CUT_OFF: &str = "it has not heard from the group's pool in Ceph; unless it was paused itself, check `ceph status` and the network to it";

pub(super) struct Beating {
    clock: MonotonicClock,
    gateway: Option<(Arc<Client>, Gateway)>,
    /// With the generation that they are of.
    settings: Option<Settings>,
}

fn settings_of(Current { config, generation, .. }: &Current, group: &Group) -> Settings {
    Settings {
        generation: *generation,
        volumes: config.volumes.iter().map(|volume| volume.name.to_ascii_lowercase()).collect(),
        drained: group.gateways.iter().filter(|gateway| gateway.drain).map(|gateway| gateway.name.clone()).collect(),
        failover_timeout: group.failover_timeout,
        failback_delay: group.failback_delay,
    }
}

/// A gateway that no host can reach must not keep its volumes.
fn link_fault(config: &Config, gateway: &config::Gateway) -> Option<String> {
    let interfaces = if_addrs::get_if_addrs().ok()?;
    let is_up =
        |address: IpAddr| address.is_loopback() || interfaces.iter().any(|it| it.ip() == address && it.is_oper_up());
    let mut listeners = gateway.ports.iter().flat_map(|&port| &config.ports[port].listeners);
    (!listeners.any(|listener| is_up(listener.address.ip())))
        .then(|| "none of its ports has its address on a link that is up; see `ip address`".into())
}

impl Beating {
    pub fn new() -> Self {
        Self { clock: MonotonicClock::start(), gateway: None, settings: None }
    }

    pub fn turn(&mut self, shared: &Shared) {
        let current = shared.manager.current();
        let config = &current.config;
        let Some((group, this)) = config.group.as_ref().and_then(|it| Some((it, it.this_gateway()?))) else { return };
        if self.gateway.take_if(|(client, _)| client.is_retired()).is_some() {
            stand_down(shared, &mut lock(&shared.view().seen), FENCED);
        }
        let (client, gateway) = match (&mut self.gateway, shared.ceph().client(config, &group.pool)) {
            (Some(known), _) => known,
            // A gateway that has never had the group's config could let in hosts that the group no longer does.
            (none, Ok(client)) if current.generation > 0 => {
                let gateway = Gateway::new(&group.name, &this.name, &client.address, shared.ceph().seat());
                none.insert((client, gateway))
            }
            (None, outcome) => {
                let reason = outcome.err().map(|error| error.to_string()).or(lock(&shared.config_fault).clone());
                lock(&shared.view().seen).reason = reason;
                return;
            }
        };
        self.settings.take_if(|settings| settings.generation != current.generation);
        let settings = self.settings.get_or_insert_with(|| settings_of(&current, group));
        let fault = lock(&shared.config_fault)
            .clone()
            .or_else(|| shared.ceph().fault(config))
            .or_else(|| link_fault(config, this));
        let outcome = finish(gateway.round(&**client, settings, shared.ceph().open_images(), fault, self.clock.now()));
        match outcome {
            Ok(_) if gateway.standing() == Standing::Expelled => client.retire(),
            Ok(has_changed_table) => {
                take_round(shared, client, gateway);
                if has_changed_table {
                    shared.ceph().tell_group(config, &Message::TableChanged);
                }
            }
            Err(Error::Blocklisted) => {}
            Err(error) => stand_down(shared, &mut lock(&shared.view().seen), &error.to_string()),
        }
        if client.is_retired() {
            shared.view().beat.ring();
        }
    }
}

fn take_round(shared: &Shared, client: &Arc<Client>, gateway: &Gateway) {
    let mut seen = lock(&shared.view().seen);
    let before = seen.round.replace((client.clone(), gateway.clone()));
    seen.reason = None;
    let before = before.as_ref().map(|(_, before)| before.table());
    let table = gateway.table();
    if shared.has_ended() || before.is_some_and(|before| Arc::ptr_eq(before, table)) {
        return;
    }
    let membership = if let Standing::Member(membership) = gateway.standing() { Some(membership) } else { None };
    let config = shared.config();
    let this = config.group.as_ref().and_then(Group::this_gateway).map(|gateway| &gateway.name);
    // Another process may have this gateway's name.
    let counts = |owner: &&String| membership.is_some() || Some(*owner) != this;
    let owner_of =
        |(volume, owner): (&String, &Option<String>)| Some((volume.clone(), owner.as_ref().filter(counts)?.clone()));
    let owners: Owners = table.owners.iter().filter_map(owner_of).collect();
    shared.ceph().set_membership(membership.map(|membership| (membership, table.clone())));
    shared.handle.tell(move |control, now| control.set_owners(owners, now));
    log_members(shared, before.map_or(&Table::default(), Arc::as_ref), table);
}

fn log_members(shared: &Shared, before: &Table, now: &Table) {
    for name in before.members.keys().filter(|name| !now.members.contains_key(*name)) {
        let text = format!("gateway {name} has stopped or fallen silent, and its volumes go to the others");
        shared.handle.note_event("gateway_down", true, text);
    }
    for name in now.members.keys().filter(|name| !before.members.contains_key(*name)) {
        shared.handle.note_event("gateway_up", false, format!("gateway {name} is in the group"));
    }
}

/// Tells hosts to use other paths, and gives them back the commands that wait in Ceph.
fn stand_down(shared: &Shared, seen: &mut Seen, reason: &str) {
    seen.round = None;
    if seen.reason.replace(reason.into()).is_some_and(|old| old == reason) || shared.has_ended() {
        return;
    }
    shared.ceph().set_membership(None);
    shared.handle.tell(|control, now| control.set_owners(Owners::new(), now));
    shared.ceph().abandon_all();
    shared.handle.note_event("gateway_cut_off", true, format!("this gateway serves no volume for now: {reason}"));
}

/// The others are about to take over from a gateway that cannot beat, and its hosts must not go on waiting here.
pub(super) fn guard(shared: &Shared) {
    let Some(timeout) = shared.config().group.as_ref().map(|group| group.failover_timeout) else { return };
    let mut seen = lock(&shared.view().seen);
    let Some((client, gateway)) = &seen.round else { return };
    if client.silence() >= timeout && gateway.table().members.len() > 1 {
        stand_down(shared, &mut seen, CUT_OFF);
    }
}
