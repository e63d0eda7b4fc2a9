//! The TCP connections whose sockets a core tries in each turn, which saves them a wake-up and gives them wide receive buffers.

use tiderace_rdma::Verbs;
use tiderace_reactor::{Sockets, Time};
use tiderace_tcp::{Admit, Spares};

use super::Link;
use super::table::Table;

/// A core that has more connections to attend to than this spends no call on a socket that may be empty.
const QUIET: usize = 2;

pub(super) struct Eager {
    slots: Vec<u16>,
    pub spares: Spares,
    /// Connections that the last busy turn had to attend to.
    crowd: usize,
}

impl Eager {
    pub fn new() -> Self {
        Self { slots: Vec::with_capacity(Spares::COUNT), spares: Spares::new(), crowd: 0 }
    }

    #[inline]
    pub fn admit(&self) -> Admit {
        match self.slots.len() {
            Spares::COUNT => Admit::None,
            _ if self.crowd > QUIET => Admit::Backlogged,
            _ => Admit::Recent,
        }
    }

    pub fn add(&mut self, slot: u16) {
        self.slots.push(slot);
    }

    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    /// Wakes those that have received, or must now wait in the ring.
    #[inline]
    pub fn poll<V: Verbs>(&mut self, connections: &mut Table<V>, sockets: &mut impl Sockets, now: Time) {
        let may_spin = self.crowd <= QUIET;
        self.slots.retain(|&slot| {
            let Some(connection) = connections.get(slot) else { return false };
            let Link::Tcp(stream) = &mut connection.link else { return false };
            let Some(result) = stream.try_socket(sockets, may_spin, now) else { return true };
            connection.note(result);
            connections.wake(slot);
            false
        });
        if connections.has_work() {
            self.crowd = connections.waiting() + self.slots.len();
        }
    }
}
