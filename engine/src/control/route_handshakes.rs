//! Routes a connection through its TLS handshake, to its core or out.

use tiderace_reactor::{Handle, Lane, Time, Workers};
use tiderace_tcp::{Network, Stream};

use super::access::Access;
use super::handshakes::{Circumstances, Refusal, Secured};
use super::ids::ConnectionId;
use super::{Control, Done, Platform};
use crate::data::Link;

impl<P: Platform> Control<P> {
    pub(super) fn begin_handshake(&mut self, id: ConnectionId, socket: Handle) {
        self.handshakes.begin(id, socket, &self.catalog.config().runtime, self.listeners.network(), self.now);
    }

    /// Says when to call again if nothing else happens. In the pause of an upgrade all handshakes rest.
    pub(super) fn advance_handshakes(&mut self) -> Time {
        self.handshakes.poll(self.listeners.network(), self.now);
        while let Some((id, outcome)) = self.handshakes.next_ended() {
            self.handshake_ended(id, outcome);
        }
        for id in self.connections.take_closed_in_handshake() {
            self.handshakes.remove(id);
            self.forget(id);
        }
        let config = self.catalog.config();
        let lanes = config.runtime.control_cores.len();
        while let Some((id, pending)) = self.handshakes.next_ready(lanes) {
            let arrival = self.connections.get(id).arrival();
            let kernel_tls = Access::new(&self.catalog, arrival).port().kernel_tls;
            let given = Circumstances {
                config: config.clone(),
                origin: arrival.origin(),
                install: if kernel_tls { Some(P::Network::install_tls) } else { None },
            };
            self.workers.run(Lane("tls", id % lanes as u64), move || Done::Handshake(pending.step(id, &given)));
        }
        self.handshakes.next_deadline()
    }

    fn handshake_ended(&mut self, id: ConnectionId, outcome: Result<Secured, Refusal>) {
        let connection = self.connections.get_mut(id);
        match outcome {
            _ if connection.is_closing() => {}
            Ok(Secured { socket, peer, records }) => {
                connection.set_tls(peer, records.is_none());
                let slot = connection.placement().slot;
                self.attach(id, Link::Tcp(Stream::new(socket, slot, records)));
            }
            Err(Refusal { cause, initiator }) => {
                connection.set_initiator(initiator);
                self.close(id, cause);
            }
        }
    }
}
