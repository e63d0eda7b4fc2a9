//! The discovery log.

use std::net::SocketAddr;

use super::{Subsystem, Transport};
use crate::{ADMIN_QUEUE_ENTRIES, put, put_text};

/// Of the header, and of each entry.
const RECORD_BYTES: usize = 1024;

/// One way to one subsystem.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listing<'a> {
    pub nqn: &'a str,
    pub transport: Transport,
    pub address: SocketAddr,
    pub port_id: u16,
}

impl Listing<'_> {
    fn encode(&self, record: &mut [u8]) {
        const NVM_SUBSYSTEM: u8 = 2;
        const MAY_DISABLE_FLOW_CONTROL: u8 = 0x04;
        const CONNECTED_ANY_PROVIDER_RDMA_CM: [u8; 3] = [1, 1, 1];
        let (transport, family) =
            (if self.transport == Transport::Rdma { 1 } else { 3 }, if self.address.is_ipv4() { 1 } else { 2 });
        put(record, 0, &[transport, family, NVM_SUBSYSTEM, MAY_DISABLE_FLOW_CONTROL]);
        put(record, 4, &self.port_id.to_le_bytes());
        put(record, 6, &[0xff, 0xff]);
        put(record, 8, &ADMIN_QUEUE_ENTRIES.to_le_bytes());
        put_text(record, 32, 32, &self.address.port().to_string());
        put(record, 256, self.nqn.as_bytes());
        put_text(record, 512, 256, &self.address.ip().to_string());
        if self.transport == Transport::Rdma {
            put(record, 768, &CONNECTED_ANY_PROVIDER_RDMA_CM);
        }
    }
}

/// The records that a read touches, and the offset of the first of them. The whole page may be very long.
pub(super) fn part_of_page(all: &impl Subsystem, offset: usize, len: usize) -> (Vec<u8>, usize) {
    let ((generation, listings), first) = (all.listings(), offset / RECORD_BYTES);
    let end = offset.saturating_add(len).div_ceil(RECORD_BYTES).min(listings.len() + 1);
    let mut part = vec![0; end.saturating_sub(first) * RECORD_BYTES];
    for (record, index) in part.chunks_mut(RECORD_BYTES).zip(first..) {
        match index.checked_sub(1) {
            Some(entry) => listings[entry].encode(record),
            None => put(record, 0, [generation, listings.len() as u64].map(u64::to_le_bytes).as_flattened()),
        }
    }
    (part, first * RECORD_BYTES)
}
