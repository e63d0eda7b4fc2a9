//! Carries out what the RDMA fabric asks for.

use tiderace_config::Scheme;
use tiderace_iscsi::iser;
use tiderace_rdma::{Offer, Output, Plan, TOO_MANY_LINKS};
use tiderace_reactor::{Cause, Time, Workers};

use super::connections::{Arrival, ConnectionId, Login, Record, Who};
use super::strangers::Shortage;
use super::{Control, Done, Platform};
use crate::data::{Link, Notice, Protocol, ToCore};

impl<P: Platform> Control<P> {
    pub(super) fn advance_fabric(&mut self) -> Time {
        loop {
            let next = self.advance_sessions().min(self.fabric.advance(self.now));
            let mut idle = true;
            while let Some(output) = self.fabric.next_output() {
                self.carry_out(output);
                idle = false;
            }
            if idle {
                return next;
            }
        }
    }

    fn carry_out(&mut self, output: Output<P::Verbs>) {
        match output {
            Output::Work(lane, job) => self.workers.run(lane, || Done::Fabric(job())),
            Output::Offer(offer) => self.consider(&offer),
            Output::Refused { listener, peer, cause } => {
                if cause == TOO_MANY_LINKS {
                    self.relieve(Shortage::RdmaConnections, |other| other.arrival.rdma.is_some());
                }
                self.refused(self.listeners.of_fabric(listener), peer, None, cause)
            }
            Output::Built(link, endpoint) => self.attach(self.by_link[&link], Link::Rdma(endpoint)),
            Output::Accepted(link) => self.accepted(self.by_link[&link]),
            Output::Close(link, cause) => self.close(self.by_link[&link], cause),
            Output::Gone(link) => {
                let id = self.by_link.remove(&link).expect("an accepted link has a connection");
                self.forget(id);
            }
            Output::Release(core, buffers) => self.cores[core].send(ToCore::Release(buffers)),
            Output::AttachQueue(core, id, cq) => self.cores[core].send(ToCore::AttachQueue(id, cq)),
            Output::DetachQueue(core, id) => self.cores[core].send(ToCore::DetachQueue(id)),
            Output::Notice(line, bad) => self.journal.record("rdma", bad, line, self.now),
        }
    }

    fn consider(&mut self, offer: &Offer) {
        let (listener, rdma) = (self.listeners.of_fabric(offer.listener), Some((offer.link, offer.device.clone())));
        if !self.listeners.entries[listener].is_open() {
            return self.reject(offer, None, Cause::Reconfigured("its listener is gone"), Vec::new());
        }
        let arrival = Arrival { rdma, ..self.arrival(listener, offer.peer, offer.local) };
        match self.listeners.entries[listener].listener.scheme {
            Scheme::Srp => self.consider_srp(offer, arrival),
            Scheme::NvmeRdma | Scheme::NvmeTcp => self.consider_nvme(offer, arrival),
            Scheme::Iser | Scheme::Iscsi => {
                let (plan, window, framing) = iser::plan(self.port(&arrival).queue_depth, offer);
                let begin = |control: &Self, id, slot, it: &Arrival| {
                    Ok(control.begin_iscsi(id, slot, it, window, Some(framing)))
                };
                if let Err(cause) = self.accept(offer, arrival, plan, begin) {
                    self.reject(offer, None, cause, Vec::new());
                }
            }
        }
    }

    /// After an error the offer is still to be rejected. `begin` is as for [`Self::place`].
    pub(super) fn accept(
        &mut self,
        offer: &Offer,
        arrival: Arrival,
        plan: Plan,
        begin: impl FnOnce(&Self, ConnectionId, u16, &Arrival) -> Result<(Login, Protocol), Cause>,
    ) -> Result<ConnectionId, Cause> {
        if !self.fabric.has_room_for(offer.link, &plan) {
            self.relieve(Shortage::Rings, |other| other.arrival.rdma.is_some());
            return Err(Cause::Refused(
                "RDMA connections have 2 GiB of message rings already; lower queue_depth, or the hosts' number of queues",
            ));
        }
        let (id, placement) = self.place(arrival, offer.numa_node, begin)?;
        self.by_link.insert(offer.link, id);
        self.fabric.accept(offer.link, plan, placement);
        Ok(id)
    }

    pub(super) fn reject(&mut self, offer: &Offer, who: Option<Who>, cause: Cause, private_data: Vec<u8>) {
        self.fabric.reject(offer.link, cause, private_data);
        self.refused(self.listeners.of_fabric(offer.listener), Some(offer.peer), who.as_ref(), cause);
    }

    pub(super) fn receives_posted(&mut self, id: ConnectionId) {
        self.record(id).can_receive = true;
        self.accept_when_ready(id);
    }

    pub(super) fn accept_when_ready(&mut self, id: ConnectionId) {
        if let Record { can_receive: true, arrival: Arrival { rdma: Some((link, _)), .. }, .. } = self.connections[&id]
            && !self.sessions.is_held(id)
        {
            self.fabric.attached(link);
        }
    }

    fn accepted(&mut self, id: ConnectionId) {
        if let Record { login: Login::Srp(_), ending: None, .. } = self.record(id) {
            self.notify(id, Notice::Accepted);
            self.logged_in(id);
        }
    }
}
