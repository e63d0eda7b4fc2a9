//! The discovery log.

use std::net::SocketAddr;

use zerocopy::{FromZeros, IntoBytes};

use super::{Subsystem, Transport};
use crate::ADMIN_QUEUE_ENTRIES;
use crate::wire::fabrics::DYNAMIC_CONTROLLER;
use crate::wire::logs::{DISCOVERY_RECORD_BYTES, DiscoveryEntry, DiscoveryHeader};
use crate::wire::{space_padded, zero_padded};

/// An entry of the discovery log: one address of one subsystem.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DiscoveredPath<'a> {
    pub nqn: &'a str,
    pub transport: Transport,
    pub address: SocketAddr,
    pub port_id: u16,
    pub needs_tls: bool,
}

impl DiscoveredPath<'_> {
    fn entry(&self) -> DiscoveryEntry {
        let mut entry = DiscoveryEntry::new_zeroed();
        entry.adrfam = if self.address.is_ipv4() { DiscoveryEntry::ADRFAM_IPV4 } else { DiscoveryEntry::ADRFAM_IPV6 };
        entry.subtype = DiscoveryEntry::SUBTYPE_NVM;
        entry.treq = DiscoveryEntry::TREQ_MAY_DISABLE_SQ_FLOW_CONTROL;
        entry.portid.set(self.port_id);
        entry.cntlid.set(DYNAMIC_CONTROLLER);
        entry.asqsz.set(ADMIN_QUEUE_ENTRIES);
        entry.trsvcid = space_padded(&self.address.port().to_string());
        entry.subnqn = zero_padded(self.nqn.as_bytes());
        entry.traddr = space_padded(&self.address.ip().to_string());
        match self.transport {
            Transport::Rdma => {
                entry.trtype = DiscoveryEntry::TRTYPE_RDMA;
                entry.qptype_or_sectype = DiscoveryEntry::QPTYPE_RELIABLE_CONNECTED;
                entry.rdma_prtype = DiscoveryEntry::PRTYPE_NOT_SPECIFIED;
                entry.rdma_cms = DiscoveryEntry::CMS_RDMA_CM;
            }
            Transport::Tcp => entry.trtype = DiscoveryEntry::TRTYPE_TCP,
        }
        if self.needs_tls {
            entry.treq |= DiscoveryEntry::TREQ_SECURE_CHANNEL_REQUIRED;
            entry.qptype_or_sectype = DiscoveryEntry::SECTYPE_TLS_1_3;
        }
        entry
    }
}

/// The records that a read touches, and the offset of the first of them. The whole page may be very long.
pub(super) fn part_of_page(all: &impl Subsystem, offset: usize, len: usize) -> (Vec<u8>, usize) {
    let (generation, listings) = all.listings();
    // The header is record 0.
    let first = offset / DISCOVERY_RECORD_BYTES;
    let end = offset.saturating_add(len).div_ceil(DISCOVERY_RECORD_BYTES).min(listings.len() + 1);
    let mut part: Vec<u8> = Vec::with_capacity(end.saturating_sub(first) * DISCOVERY_RECORD_BYTES);
    for record in first..end {
        if record == 0 {
            let mut header = DiscoveryHeader::new_zeroed();
            header.genctr.set(generation);
            header.numrec.set(listings.len() as u64);
            part.extend_from_slice(header.as_bytes());
        } else {
            part.extend_from_slice(listings[record - 1].entry().as_bytes());
        }
    }
    (part, first * DISCOVERY_RECORD_BYTES)
}
