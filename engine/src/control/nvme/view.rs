//! What an NVMe controller's host may see of the target.

use std::time::Duration;

use tiderace_bdev::{Policy, VolumeCounters, VolumeInfo};
use tiderace_config::Scheme;
use tiderace_nvme::{DiscoveredPath, Subsystem, Transport};
use tiderace_rdma::{Fabric, ListenerState, Verbs};
use tiderace_reactor::Time;

use super::Grants;
use crate::control::access::Access;
use crate::control::core_reports::CoreReports;
use crate::control::ids::ConnectionId;
use crate::control::listener_table::{ListenerEntry, ListenerTable};
use crate::control::placement::Placements;
use crate::control::volumes::Volumes;

fn is_listed<V: Verbs>(entry: &ListenerEntry, fabric: &Fabric<V>) -> bool {
    entry.is_open()
        && entry.url().scheme.is_nvme()
        && !entry.only_discovery()
        && entry.state(fabric) == ListenerState::Listening
}

/// Counts the changes of what discovery shows.
#[derive(Default)]
pub(in crate::control) struct DiscoveryLog {
    /// For each entry of the listener table.
    listed: Vec<bool>,
    generation: u64,
}

impl DiscoveryLog {
    pub fn generation(&self) -> u64 {
        self.generation
    }

    pub fn note_change(&mut self) {
        self.generation += 1;
    }

    /// Goes on from another process, whose listeners are these.
    pub fn resume<V: Verbs>(&mut self, generation: u64, listeners: &ListenerTable, fabric: &Fabric<V>) {
        self.generation = generation;
        self.poll_listeners(listeners, fabric);
    }

    /// Whether a listener has come or gone since the last call.
    pub fn poll_listeners<V: Verbs>(&mut self, listeners: &ListenerTable, fabric: &Fabric<V>) -> bool {
        let listed = listeners.all().iter().map(|entry| is_listed(entry, fabric));
        let has_changed = !listed.clone().eq(self.listed.iter().copied());
        if has_changed {
            self.listed = listed.collect();
        }
        has_changed
    }
}

/// For one admin command.
pub(in crate::control) struct View<'a, V: Verbs> {
    pub admin: ConnectionId,
    pub access: Access<'a>,
    /// The host's NQN.
    pub host: &'a str,
    pub volumes: &'a Volumes,
    pub reports: &'a CoreReports,
    pub fabric: &'a Fabric<V>,
    pub grants: &'a Grants,
    pub placements: &'a Placements,
    /// How many more TCP connections the process can have.
    pub spare_sockets: Option<usize>,
    pub discovery_generation: u64,
    pub now: Time,
}

impl<V: Verbs> Subsystem for View<'_, V> {
    fn volume(&self, slot: u16) -> VolumeInfo {
        self.volumes.get(slot).info()
    }

    fn policy(&self, slot: u16) -> &Policy {
        self.volumes.policy(slot)
    }

    fn counters(&self, slot: u16) -> VolumeCounters {
        self.reports.volume_counters(slot)
    }

    fn uptime(&self) -> Duration {
        self.now.since(Time::ZERO)
    }

    fn io_queues_on_offer(&self) -> u16 {
        self.grants.on_offer(self.admin, self.access, self.placements, self.spare_sockets, self.fabric, self.now)
    }

    fn listings(&self) -> (u64, Vec<DiscoveredPath<'_>>) {
        let Access { catalog, arrival } = self.access;
        let mut listings = Vec::new();
        for target in self.access.discoverable_targets(self.host) {
            let own = catalog.listeners().open().filter(|entry| is_listed(entry, self.fabric));
            let remote = catalog.remote_listeners().filter(|(_, url)| url.scheme.is_nvme());
            for (port, url) in own.map(|entry| (entry.port(), entry.url())).chain(remote) {
                if target.ports.contains(&port)
                    && let Some(address) = arrival.reaches(url.address)
                {
                    let transport = if url.scheme.is_rdma() { Transport::Rdma } else { Transport::Tcp };
                    let port_id = catalog.port_ids()[port];
                    let needs_tls = url.scheme == Scheme::NvmeTls;
                    listings.push(DiscoveredPath { nqn: &target.nqn, transport, address, port_id, needs_tls });
                }
            }
        }
        (self.discovery_generation, listings)
    }
}
