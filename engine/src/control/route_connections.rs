//! Routes the beginning and the end of each connection: TCP's accepts, the RDMA fabric's outputs, and closing.

use std::net::SocketAddr;
use std::time::Duration;

use tiderace_config::Scheme;
use tiderace_iscsi::iser;
use tiderace_nvmf::Notice as NvmeNotice;
use tiderace_nvmf::rdma::Rejection as NvmeRejection;
use tiderace_rdma::{NO_ROOM_FOR_RINGS, Offer, Output, Plan, TOO_MANY_LINKS};
use tiderace_reactor::{Cause, Denial, Time, Workers};
use tiderace_srp::Rejection as SrpRejection;
use tiderace_tcp::{Accepted, Stream};

use super::access::{Access, Arrival, Initiator, RdmaLink};
use super::connections::{Stage, Vacancy};
use super::event_log::Event;
use super::ids::{ConnectionId, Round};
use super::listeners::{AcceptPass, Incoming};
use super::nvme::NvmeLogins;
use super::srp::{OLD_LINKS_DESTROYED_WITHIN, SrpRequest};
use super::unauthenticated::Shortage;
use super::{Control, Done, Platform, refusals};
use crate::data::{Deadlines, Link, Notice, Protocol, ToCore};

/// Between looks at whether unauthenticated connections have left room for another.
const FLOOD_PAUSE: Duration = Duration::from_millis(2);

impl<P: Platform> Control<P> {
    /// Says when to call again if nothing else happens.
    pub(super) fn accept_tcp(&mut self) -> Time {
        let mut pass = AcceptPass::default();
        loop {
            // RDMA has no backlog to wait in, so its connections get in, and their room is made here too.
            if self.listeners.paused_until(self.now).is_none() && self.connections.is_flooded(self.now) {
                self.make_room(Shortage::Limit);
                self.listeners.pause(self.now + FLOOD_PAUSE);
            }
            match self.listeners.accept(&mut pass, self.now) {
                None => return self.listeners.paused_until(self.now).unwrap_or(Time::NEVER),
                Some(Incoming::Connection { listener, accepted, user }) => {
                    let peer = accepted.peer;
                    if let Err(cause) = self.admit_tcp(listener, accepted, user) {
                        self.log_refusal(listener, Some(peer), None, cause);
                    }
                }
                Some(Incoming::Error { listener, error }) => {
                    self.make_room(Shortage::Descriptors);
                    let url = self.catalog.listeners().get(listener).url();
                    let text = format!("cannot accept on {url}: {error}; check the limit on open files (ulimit -n)");
                    self.event_log.record(Event::warning("accept_failed", text), self.now);
                }
            }
        }
    }

    fn admit_tcp(&mut self, listener: usize, accepted: Accepted, user: Option<u32>) -> Result<(), Cause> {
        let arrival = Arrival::new(&self.catalog, listener, accepted.peer, accepted.local).with_user(user);
        let vacancy = self.find_vacancy(&arrival)?;
        let access = Access::new(&self.catalog, &arrival);
        let protocol = if arrival.url.scheme.is_nvme() {
            self.nvme.begin_tcp(vacancy, access, self.now)?
        } else {
            self.iscsi.begin(vacancy, &arrival, access.port().queue_depth, None, self.now)
        };
        let needs_tls = arrival.url.scheme == Scheme::NvmeTls;
        self.add_connection(vacancy, arrival, protocol);
        if needs_tls {
            self.begin_handshake(vacancy.id, accepted.socket);
        } else {
            self.attach(vacancy.id, Link::Tcp(Stream::new(accepted.socket, vacancy.placement.slot, None)));
        }
        Ok(())
    }

    fn make_room(&mut self, shortage: Shortage) {
        self.connections.make_room(shortage, &mut self.cores, &mut self.fabric, self.now);
    }

    fn find_vacancy(&mut self, arrival: &Arrival) -> Result<Vacancy, Cause> {
        if self.shutdown.is_some() {
            return Err(Cause::Shutdown);
        }
        let port = Access::new(&self.catalog, arrival).port();
        self.connections.find_vacancy(port, arrival, &mut self.cores, &mut self.fabric, self.now)
    }

    fn add_connection(&mut self, vacancy: Vacancy, arrival: Arrival, protocol: Protocol) {
        self.controllers.note_arrival(&arrival);
        for waiting in self.grants.note_arrival(vacancy.id, &arrival, self.now) {
            self.notify(waiting, Notice::Nvme(Box::new(NvmeNotice::RestartLoginTimer)));
        }
        self.route_outputs();
        self.connections.insert(vacancy, arrival, protocol, self.now);
    }

    pub(super) fn attach(&mut self, id: ConnectionId, link: Link<P::Verbs>) {
        let deadlines = Deadlines::of(&self.catalog.config().runtime);
        self.connections.attach(id, link, deadlines, &mut self.cores);
    }

    /// Says when to call again if nothing else happens.
    pub(super) fn advance_fabric(&mut self) -> Time {
        loop {
            // A link that goes may release a login, and a released login is accepted by the fabric.
            self.release_logins();
            let next = self.sessions.next_deadline(self.now).min(self.fabric.advance(self.now));
            let mut is_idle = true;
            while let Some(output) = self.fabric.next_output() {
                self.route_fabric_output(output);
                is_idle = false;
            }
            if is_idle {
                return next;
            }
        }
    }

    fn route_fabric_output(&mut self, output: Output<P::Verbs>) {
        match output {
            Output::Work(lane, job) => self.workers.run(lane, || Done::Fabric(job())),
            Output::Offer(offer) => self.consider_offer(&offer),
            Output::Refused { listener, peer, cause } => {
                if cause == TOO_MANY_LINKS {
                    self.make_room(Shortage::Rdma);
                }
                self.log_refusal(self.catalog.listeners().index_of_rdma(listener), peer, None, cause);
            }
            Output::Built(link, endpoint) => self.attach(self.connections.of_link(link), Link::Rdma(endpoint)),
            Output::Accepted(link) => self.link_accepted(self.connections.of_link(link)),
            Output::Close(link, cause) => self.close(self.connections.of_link(link), cause),
            Output::Gone(link) => self.forget(self.connections.of_link(link)),
            Output::Release(core, buffers) => self.cores.send(core, ToCore::Release(buffers)),
            Output::Stopped(link) => self.connections.note_stopped(self.connections.of_link(link), &mut self.cores),
            Output::AttachGroup(core, group) => self.cores.send(core, ToCore::AttachGroup(group)),
            Output::DetachGroup(core, id) => self.cores.send(core, ToCore::DetachGroup(id)),
            Output::Notice(text, is_warning) => {
                self.event_log.record(Event { kind: "rdma", is_warning, text }, self.now);
            }
        }
    }

    fn consider_offer(&mut self, offer: &Offer) {
        let listener = self.catalog.listeners().index_of_rdma(offer.listener);
        if !self.catalog.listeners().get(listener).is_open() {
            self.reject_offer(offer, None, Cause::Reconfigured("its listener is gone"), Vec::new());
            return;
        }
        let rdma = Some(RdmaLink {
            id: offer.link,
            device: offer.device.clone(),
            numa_node: offer.numa_node,
            max_work_requests: offer.max_work_requests,
            wants_short_messages: offer.wants_short_messages,
        });
        let arrival = Arrival { rdma, ..Arrival::new(&self.catalog, listener, offer.peer, offer.local) };
        match arrival.url.scheme {
            Scheme::Iser | Scheme::Iscsi => {
                if let Err(cause) = self.admit_iser(offer, arrival) {
                    self.reject_offer(offer, None, cause, Vec::new());
                }
            }
            Scheme::NvmeRdma | Scheme::NvmeTcp | Scheme::NvmeTls => {
                if let Err(rejection) = self.admit_nvme_rdma(offer, arrival) {
                    self.reject_offer(offer, None, rejection.1, rejection.encode());
                }
            }
            Scheme::Srp => {
                let request = SrpRequest::parse(offer, Access::new(&self.catalog, &arrival));
                let initiator = request.as_ref().ok().map(|request| request.initiator().clone());
                if let Err(rejection) = request.and_then(|request| self.admit_srp(offer, arrival, &request)) {
                    self.reject_offer(offer, initiator.as_ref(), rejection.1, rejection.encode(&offer.private_data));
                }
            }
        }
    }

    fn admit_iser(&mut self, offer: &Offer, arrival: Arrival) -> Result<(), Cause> {
        let (plan, window, framing) = iser::plan(Access::new(&self.catalog, &arrival).port().queue_depth, offer);
        let vacancy = self.find_vacancy_for_offer(offer, &arrival, &plan)?;
        let protocol = self.iscsi.begin(vacancy, &arrival, window, Some(framing), self.now);
        self.accept_offer(offer, plan, vacancy, arrival, protocol);
        Ok(())
    }

    fn admit_nvme_rdma(&mut self, offer: &Offer, arrival: Arrival) -> Result<(), NvmeRejection> {
        let (request, plan) = NvmeLogins::parse_rdma_request(offer, Access::new(&self.catalog, &arrival))?;
        let vacancy = self.find_vacancy_for_offer(offer, &arrival, &plan).map_err(NvmeRejection::no_resources)?;
        let protocol = self.nvme.begin_rdma(vacancy, &request, self.now).map_err(NvmeRejection::no_resources)?;
        self.accept_offer(offer, plan, vacancy, arrival, protocol);
        Ok(())
    }

    fn admit_srp(&mut self, offer: &Offer, arrival: Arrival, request: &SrpRequest) -> Result<(), SrpRejection> {
        let access = Access::new(&self.catalog, &arrival);
        let (admission, plan) = self.srp.admit(request, offer, access, &self.sessions, &self.connections)?;
        let accepted = self.find_vacancy_for_offer(offer, &arrival, &plan).and_then(|vacancy| {
            let protocol = self.srp.begin(vacancy, request, &admission, self.now)?;
            self.accept_offer(offer, plan, vacancy, arrival, protocol);
            Ok(vacancy.id)
        });
        // Even if this login has found no room, its next try then has that of the old channels.
        if admission.replaces_session {
            self.close_replaced_session(&admission.key);
        }
        let id = accepted.map_err(SrpRejection::no_resources)?;
        let connection = self.connections.get_mut(id);
        connection.set_initiator(Some(request.initiator().clone()));
        connection.set_target(Some(admission.target));
        connection.note_negotiated(admission.negotiated);
        self.begin_holds(id, admission.host_path, admission.joins);
        self.sessions.join(id, admission.key, self.now + OLD_LINKS_DESTROYED_WITHIN, &self.connections);
        Ok(())
    }

    fn find_vacancy_for_offer(&mut self, offer: &Offer, arrival: &Arrival, plan: &Plan) -> Result<Vacancy, Cause> {
        if self.fabric.room_in_rings(offer.link, plan) == 0 {
            self.make_room(Shortage::Rdma);
            return Err(NO_ROOM_FOR_RINGS);
        }
        self.find_vacancy(arrival)
    }

    fn accept_offer(&mut self, offer: &Offer, plan: Plan, vacancy: Vacancy, arrival: Arrival, protocol: Protocol) {
        self.add_connection(vacancy, arrival, protocol);
        self.fabric.accept(offer.link, plan, vacancy.placement);
    }

    fn reject_offer(&mut self, offer: &Offer, initiator: Option<&Initiator>, cause: Cause, private_data: Vec<u8>) {
        self.fabric.reject(offer.link, cause, private_data);
        self.log_refusal(self.catalog.listeners().index_of_rdma(offer.listener), Some(offer.peer), initiator, cause);
    }

    pub(super) fn receives_posted(&mut self, id: ConnectionId) {
        self.connections.get_mut(id).note_receives_posted();
        self.accept_link_when_ready(id);
    }

    fn accept_link_when_ready(&mut self, id: ConnectionId) {
        let connection = self.connections.get(id);
        if let Some(link) = connection.arrival().link()
            && connection.can_receive()
            && !self.sessions.is_held(id)
        {
            self.fabric.attached(link);
        }
    }

    /// An SRP login is answered by accepting its link.
    fn link_accepted(&mut self, id: ConnectionId) {
        let connection = self.connections.get(id);
        if connection.arrival().url.scheme == Scheme::Srp && !connection.is_closing() {
            self.notify(id, Notice::Accepted);
            self.logged_in(id);
        }
    }

    /// Answers the SCSI logins that need wait no longer.
    fn release_logins(&mut self) {
        for id in self.sessions.release_logins(&self.connections, |id| self.holds.delays_login(id), self.now) {
            if self.connections.get(id).is_closing() {
                continue;
            }
            if let Some(reply) = self.iscsi.take_held_reply(id) {
                self.notify(id, Notice::Iscsi(reply));
                self.logged_in(id);
            } else {
                self.accept_link_when_ready(id);
            }
        }
    }

    /// The first step of closing: the connection's core has dropped its commands.
    pub(super) fn commands_dropped(&mut self, id: ConnectionId, mut cause: Cause) {
        if let Some(link) = self.connections.get(id).arrival().link() {
            cause = self.fabric.explain(link, cause);
            self.fabric.quiesced(link, cause);
        }
        // A host that cannot answer our challenge, or doubts our answer to its own, just closes its connection.
        if cause == Cause::PeerClosed && self.is_authenticating(id) {
            cause = Cause::Denied(Denial::GaveUpAuthenticating);
        }
        self.connections.note_draining(id, cause, self.now);
        self.log_closing(id);
        // A host that is gone from one of its connections is gone from all, and their remains would keep it out.
        if cause.is_silence() || matches!(cause, Cause::PeerClosed | Cause::PortDown) {
            for other in self.sessions.same_session(id) {
                self.close(other, Cause::SessionEnded);
            }
        }
        self.holds.end_session(self.connections.get(id), self.controllers.controller(id), self.now);
        self.grants.withdraw(id, self.connections.get(id).arrival());
        self.controllers.connection_left(id, cause);
        self.volumes.connection_left(id, &mut self.cores);
    }

    fn is_authenticating(&self, id: ConnectionId) -> bool {
        let access = Access::new(&self.catalog, self.connections.get(id).arrival());
        // The port of one that we have closed may be gone.
        access.listener().is_open() && (self.iscsi.is_authenticating(id) || self.nvme.is_authenticating(id, access))
    }

    /// The second step: its core has let go of it.
    pub(super) fn left_core(&mut self, id: ConnectionId, link: Link<P::Verbs>) {
        self.connections.note_off_core(id);
        self.connection_cleared(id, Round::MAX);
        match (self.connections.get(id).arrival().link(), link) {
            (Some(link), Link::Rdma(endpoint)) => self.fabric.returned(link, *endpoint),
            _ => self.forget(id),
        }
    }

    /// The last step, and the only one for a connection that never reached its core.
    pub(super) fn forget(&mut self, id: ConnectionId) {
        if self.connections.get(id).stage() == Stage::Placed {
            self.log_closing(id);
        }
        self.holds.end_session(self.connections.get(id), None, self.now);
        self.sessions.leave(id);
        self.iscsi.remove(id);
        self.srp.remove(id);
        self.nvme.remove(id);
        self.connections.remove(id);
    }

    fn log_closing(&mut self, id: ConnectionId) {
        let connection = self.connections.get(id);
        let Some(closing) = connection.closing() else { return };
        let mut text = format!("{connection} closed: {}", closing.cause);
        if let Cause::Denied(denial) = closing.cause
            && let Some(initiator) = connection.initiator()
        {
            let access = Access::new(&self.catalog, connection.arrival());
            text += &format!("; {}", refusals::advice(access, initiator, denial));
        }
        self.event_log.record_closed(closing.cause, text, self.now);
    }

    /// For a connection that never got a slot.
    fn log_refusal(&mut self, listener: usize, peer: Option<SocketAddr>, initiator: Option<&Initiator>, cause: Cause) {
        let text = refusals::describe(&self.catalog, listener, peer, initiator, cause);
        self.event_log.record_closed(cause, text, self.now);
    }
}
