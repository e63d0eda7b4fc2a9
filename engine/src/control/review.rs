//! Holds every connection to a config that has just come into force.

use std::collections::{HashMap, HashSet};

use tiderace_iscsi::Admission;
use tiderace_reactor::Cause;
use tiderace_scsi::Nexus;

use super::connections::{ConnectionId, Login, Record};
use super::{Control, Platform};
use crate::data::Notice;

const NO_ACCESS: &str = "this host may no longer use its target here";
const UNFINISHED: &str = "its LUNs changed during its login";

impl<P: Platform> Control<P> {
    /// The sessions of the targets with the slots in `untouched` have nothing to learn.
    pub(super) fn review_connections(&mut self, untouched: &HashSet<u16>) {
        let targets: HashMap<u16, usize> = self.target_slots.iter().copied().zip(0..).collect();
        // The channels of one SRP nexus go on sharing it.
        let mut successors = HashMap::new();
        let living = self.connections.iter().filter(|(_, record)| record.ending.is_none());
        let living = living.filter(|(_, record)| record.target.is_none_or(|slot| !untouched.contains(&slot)));
        for id in Vec::from_iter(living.map(|(&id, _)| id)) {
            // Its core may have ended a hold, and the message may still be on its way.
            self.update_known(id);
            match self.review(id, &targets, &mut successors) {
                Ok(()) => self.update_known(id),
                Err(why) => self.close(id, Cause::Reconfigured(why)),
            }
        }
    }

    fn review(
        &mut self,
        id: ConnectionId,
        targets: &HashMap<u16, usize>,
        successors: &mut HashMap<ConnectionId, Option<Nexus>>,
    ) -> Result<(), &'static str> {
        let Record { arrival, who, target: slot, login, active, session, .. } = &self.connections[&id];
        let entry = &self.listeners.entries[arrival.listener];
        if !entry.is_open() || self.port_ids[entry.port] != arrival.port_id {
            return Err("its listener is gone, or has another port id");
        }
        let is_guarded = self.config.discovery.as_ref().is_some_and(|secrets| match login {
            Login::Nvme(_) => secrets.dhchap.is_some(),
            _ => secrets.chap.is_some(),
        });
        if is_guarded && who.as_ref().is_some_and(|who| who.target.is_none() && who.proven.is_empty()) {
            return Err("discovery needs a secret");
        }
        let (Some(who), &Some(slot)) = (who, slot) else { return Ok(()) };
        let target = &self.config.targets[*targets.get(&slot).ok_or(NO_ACCESS)?];
        let name = if matches!(login, Login::Nvme(_)) { &target.nqn } else { &target.iqn };
        if who.target.as_ref() != Some(name) || !target.ports.contains(&entry.port) {
            return Err(NO_ACCESS);
        }
        let (units, ports) =
            (self.units(arrival, target, &who.initiator, &who.proven).ok_or(NO_ACCESS)?, self.port_ids_of(target));
        let successor = match login {
            Login::Nvme(_) => {
                let namespaces = self.namespaces(arrival, target, &who.initiator, &who.proven).ok_or(NO_ACCESS)?;
                return self.review_controller(id, namespaces);
            }
            Login::Iscsi(it) if !active => {
                return (it.login.admission() == Some(&Admission { target: slot, units, ports }))
                    .then_some(())
                    .ok_or(UNFINISHED);
            }
            Login::Iscsi(it) => it.login.nexus.as_ref().and_then(|nexus| nexus.successor(&units, &ports)),
            Login::Srp(it) => {
                let family = session.as_ref().map_or(id, |(_, family)| *family);
                let shared = successors.entry(family).or_insert_with(|| it.nexus.successor(&units, &ports));
                shared
                    .clone()
                    .filter(|it| it.units().eq(units.iter().copied()))
                    .or_else(|| it.nexus.successor(&units, &ports))
            }
        };
        let Some(successor) = successor else { return Ok(()) };
        self.hold_units(id, &successor, self.nexus_of(id));
        match self.record(id) {
            Record { active: false, .. } => return Err(UNFINISHED),
            Record { login: Login::Iscsi(it), .. } => it.login.nexus = Some(successor.clone()),
            Record { login: Login::Srp(it), .. } => it.nexus = successor.clone(),
            Record { .. } => {}
        }
        self.notify(id, Notice::Nexus(successor.into()));
        Ok(())
    }

    /// The admin queue stands for all of its controller's.
    fn review_controller(&mut self, id: ConnectionId, all: Vec<tiderace_nvme::Namespace>) -> Result<(), &'static str> {
        let Some((number, 0)) = self.membership(id) else { return Ok(()) };
        let Some(it) = self.controllers.all.get_mut(&number) else { return Ok(()) };
        let Some(namespaces) = it.controller.namespaces().successor(all) else { return Ok(()) };
        if !it.controller.set_namespaces(namespaces) {
            let queues = it.queues.values().copied().collect();
            self.close_queues(queues);
            return Err("it has more namespaces than its host has made room for");
        }
        self.hold_namespaces(id);
        self.send_namespaces(number);
        self.carry_out_changes(number);
        Ok(())
    }
}
