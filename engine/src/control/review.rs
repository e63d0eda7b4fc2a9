//! Holds each connection to a config that has just come into force.

use std::collections::HashMap;

use tiderace_config::{Config, Rule, Target};
use tiderace_iscsi::Admission;
use tiderace_nvme::Namespace;
use tiderace_scsi::Nexus;

use super::access::Access;
use super::catalog::Catalog;
use super::connections::{Connection, Connections};
use super::ids::ConnectionId;
use super::iscsi::IscsiLogins;
use super::sessions::{SessionId, Sessions};
use super::srp::{SrpLogins, has_units};

const NO_ACCESS: &str = "this host may no longer use its target here";
pub(super) const CHANGED_DURING_LOGIN: &str = "its LUNs changed during its login";

/// What a connection that may stay is to see from now on.
pub(super) enum LunUpdate {
    Unchanged,
    Nexus(Nexus),
    /// They may be the same as before.
    Namespaces(Vec<Namespace>),
}

/// The key may be all that has let them in, whatever their targets allow. A key that has only changed leaves them be.
pub(super) fn without_tls_key(connections: &Connections, config: &Config) -> Vec<ConnectionId> {
    let with_key = config.hosts.iter().filter_map(|host| {
        let secrets = host.rule.secrets.as_ref().filter(|secrets| secrets.tls.is_some())?;
        Some((&secrets.owner, &host.rule))
    });
    let rules: HashMap<&String, &Rule> = with_key.collect();
    connections.ids(|connection| {
        let Some(tls) = connection.tls() else { return false };
        let mut its_rules = tls.owners.iter().filter_map(|owner| rules.get(owner));
        !its_rules.any(|rule| rule.matches(&tls.host, connection.arrival().origin()))
    })
}

/// One pass over the connections.
pub(super) struct Review {
    /// The config's index of each target, by slot.
    target_indices: HashMap<u16, usize>,
    /// The channels of one SRP session go on sharing their nexus.
    srp_successors: HashMap<SessionId, Option<Nexus>>,
}

impl Review {
    pub fn new(catalog: &Catalog) -> Self {
        Self { target_indices: catalog.target_indices(), srp_successors: HashMap::new() }
    }

    /// An error says why the connection must close.
    pub fn decide(
        &mut self,
        connection: &Connection,
        catalog: &Catalog,
        iscsi: &IscsiLogins,
        srp: &SrpLogins,
        sessions: &Sessions,
    ) -> Result<LunUpdate, &'static str> {
        let id = connection.id();
        let access = Access::new(catalog, connection.arrival());
        check_listener_and_discovery(connection, access)?;
        let Some(initiator) = connection.initiator() else { return Ok(LunUpdate::Unchanged) };
        let Some(slot) = connection.target() else { return Ok(LunUpdate::Unchanged) };
        let target = self.target(slot, initiator.target.as_ref(), access).ok_or(NO_ACCESS)?;
        if access.arrival.url.scheme.is_nvme() {
            let namespaces = access.namespaces(target, &initiator.name, &initiator.proven).ok_or(NO_ACCESS)?;
            return Ok(LunUpdate::Namespaces(namespaces));
        }

        let units = access.units(target, &initiator.name, &initiator.proven).ok_or(NO_ACCESS)?;
        let ports = catalog.port_ids_of(target);
        let successor = if let Some(nexus) = srp.nexus(id) {
            let session = sessions.session_of(id).unwrap_or(id);
            match self.srp_successors.entry(session).or_insert_with(|| nexus.successor(&units, &ports)) {
                Some(shared) if has_units(shared, &units) => Some(shared.clone()),
                _ => nexus.successor(&units, &ports),
            }
        } else if connection.is_active() {
            iscsi.nexus(id).and_then(|nexus| nexus.successor(&units, &ports))
        } else {
            let admitted = iscsi.login(id).and_then(|login| login.admission());
            if admitted != Some(&Admission { target: slot, units, ports }) {
                return Err(CHANGED_DURING_LOGIN);
            }
            None
        };
        Ok(successor.map_or(LunUpdate::Unchanged, LunUpdate::Nexus))
    }

    /// The target with this slot, if it still has this name and is on the connection's port.
    fn target<'a>(&self, slot: u16, name: Option<&String>, access: Access<'a>) -> Option<&'a Target> {
        let target = &access.catalog.config().targets[*self.target_indices.get(&slot)?];
        let its_name = if access.arrival.url.scheme.is_nvme() { &target.nqn } else { &target.iqn };
        let is_offered = name == Some(its_name) && target.ports.contains(&access.listener().port());
        is_offered.then_some(target)
    }
}

fn check_listener_and_discovery(connection: &Connection, access: Access) -> Result<(), &'static str> {
    let listener = access.listener();
    if !listener.is_open() || access.catalog.port_ids()[listener.port()] != access.arrival.port_id {
        return Err("its listener is gone, or has another port id");
    }
    let Some(secrets) = &access.catalog.config().discovery else { return Ok(()) };
    let needs_secret = if listener.url().scheme.is_nvme() { secrets.dhchap.is_some() } else { secrets.chap.is_some() };
    let is_discovery = connection.initiator().is_some_and(|initiator| initiator.target.is_none());
    if is_discovery && needs_secret && !connection.proven().contains(&secrets.owner) {
        return Err("discovery needs a secret");
    }
    Ok(())
}
