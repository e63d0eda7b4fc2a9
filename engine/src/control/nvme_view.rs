//! What an NVMe controller's host may see of the target.

use std::time::Duration;

use tiderace_bdev::{Policy, VolumeCounters, VolumeInfo};
use tiderace_nvme::{Listing, Subsystem, Transport};
use tiderace_rdma::ListenerState;
use tiderace_reactor::Time;

use super::connections::Arrival;
use super::listeners::Entry;
use super::{Control, Platform};

pub(super) struct View<'a, P: Platform> {
    pub control: &'a Control<P>,
    pub arrival: &'a Arrival,
    pub host: &'a str,
}

impl<P: Platform> Control<P> {
    /// Whether the discovery log shows this listener.
    pub(super) fn lists(&self, entry: &Entry) -> bool {
        let listens = |rdma| self.fabric.listener_state(rdma) == ListenerState::Listening;
        entry.is_open() && entry.listener.scheme.is_nvme() && !entry.only_discovery && entry.rdma.is_none_or(listens)
    }
}

impl<P: Platform> Subsystem for View<'_, P> {
    fn volume(&self, index: u16) -> VolumeInfo {
        self.control.volumes[usize::from(index)].volume.info
    }

    fn policy(&self, index: u16) -> &Policy {
        self.control.policies.of(index)
    }

    fn counters(&self, index: u16) -> VolumeCounters {
        self.control.volume_counters(index.into())
    }

    fn uptime(&self) -> Duration {
        self.control.now.since(Time::ZERO)
    }

    fn listings(&self) -> (u64, Vec<Listing<'_>>) {
        let Self { control, arrival, host } = *self;
        let mut listings = Vec::new();
        for (_, target) in control.targets_at(arrival).filter(|(_, it)| it.allow.admits(host, arrival.origin())) {
            let entries = control.listeners.open().filter(|entry| target.ports.contains(&entry.port));
            listings.extend(entries.filter(|entry| control.lists(entry)).filter_map(|entry| {
                let transport = if entry.rdma.is_some() { Transport::Rdma } else { Transport::Tcp };
                let (address, port_id) = (arrival.reaches(entry.listener.address)?, control.port_ids[entry.port]);
                Some(Listing { nqn: &target.nqn, transport, address, port_id })
            }));
        }
        (control.controllers.generation, listings)
    }
}
