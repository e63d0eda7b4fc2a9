//! The control core's part of iSCSI and iSER: logins, discovery, and what each host may see of the configuration.

use std::net::SocketAddr;

use tiderace_config::{Scheme, Target};
use tiderace_iscsi::{
    self as iscsi, Account, Admission, Advert, Directory, Negotiation, Portal, Refusal, Request, Session, iser,
};
use tiderace_reactor::{Cause, Time};

use super::connections::{Arrival, ConnectionId, Login, Record, Who};
use super::listeners::Entry;
use super::sessions::SessionKey;
use super::{Control, Platform};
use crate::data::{Notice, Protocol};

pub(super) struct IscsiLogin {
    pub login: iscsi::Login,
    /// The end of the login, while the session that it replaces is still closing.
    held_reply: Option<iscsi::Reply>,
}

impl<P: Platform> Control<P> {
    pub(super) fn begin_iscsi(
        &self,
        id: ConnectionId,
        slot: u16,
        arrival: &Arrival,
        window: u16,
        iser: Option<iser::Framing>,
    ) -> (Login, Protocol) {
        let session = Session::new(iscsi::Settings { slot, window }, self.now);
        let (transport, protocol) = match iser {
            Some(framing) => (iscsi::Transport::Iser, Protocol::Iser(session, framing)),
            None => (iscsi::Transport::Tcp, Protocol::Iscsi(session, iscsi::tcp::Framing::default())),
        };
        // A handle only has to tell apart one host's sessions with one target.
        let handle = u16::try_from(id % u64::from(u16::MAX)).unwrap_or(0) + 1;
        let login = iscsi::Login::new(Portal { transport, group: arrival.port_id, window }, handle);
        (Login::Iscsi(Box::new(IscsiLogin { login, held_reply: None })), protocol)
    }

    pub(super) fn iscsi_request(&mut self, id: ConnectionId, request: Request) {
        match (request, &self.record(id).login) {
            (Request::Negotiation(negotiation), _) => self.negotiate(id, negotiation),
            (Request::Reset(volume), Login::Iscsi(state)) => {
                let volumes = state.login.volumes().filter(|&other| volume.is_none_or(|volume| volume == other));
                let volumes = volumes.collect();
                self.reset(id, volumes, Default::default());
            }
            (Request::ColdReset, _) => self.cold_reset(id),
            (Request::Rediscovered, _) => self.update_known(id),
            (Request::Reset(_), _) => {}
        }
    }

    /// The asking session ends by itself, once it has been answered.
    fn cold_reset(&mut self, id: ConnectionId) {
        let target =
            |record: &Record| record.who.as_ref().filter(|_| matches!(record.login, Login::Iscsi(_)))?.target.clone();
        let its = target(&self.connections[&id]);
        let others = self.connections.iter().filter(|&(&other, record)| other != id && target(record) == its);
        Vec::from_iter(others.map(|(&other, _)| other))
            .into_iter()
            .for_each(|other| self.close(other, Cause::ColdReset));
        self.iscsi_request(id, Request::Reset(None));
    }

    fn negotiate(&mut self, id: ConnectionId, negotiation: Negotiation) {
        // Its port may be gone.
        if self.record(id).ending.is_some() {
            return;
        }
        let Some(mut record) = self.connections.remove(&id) else { return };
        let Login::Iscsi(state) = &mut record.login else { unreachable!("only iSCSI negotiates") };
        let was_complete = state.login.is_complete();
        let mut reply = Some(state.login.handle(negotiation, &Catalog { control: self, arrival: &record.arrival }));
        record.who = state.login.id().map(|id| Who {
            initiator: id.initiator.clone(),
            target: id.target.clone(),
            proven: state.login.proven.clone(),
        });
        record.target = state.login.admission().map(|admission| admission.target);
        let begun = state.login.id().filter(|_| state.login.is_complete() && !was_complete).cloned();
        state.held_reply = reply.take_if(|_| begun.as_ref().is_some_and(|session| session.target.is_some()));
        self.connections.insert(id, record);
        match begun {
            Some(session) if session.target.is_some() => {
                let isid = session.isid.map(|byte| format!("{byte:02x}")).concat();
                self.meet_host(id, format!("iscsi {isid} {}", session.group), None);
                let key = SessionKey::Iscsi(session);
                self.replace_session(&key);
                self.join_session(id, key, Time::ZERO);
            }
            Some(_discovery) => {
                self.record(id).active = true;
                self.note_empty_discovery(id);
                self.unload(id);
            }
            None => {}
        }
        reply.into_iter().for_each(|reply| self.notify(id, Notice::Iscsi(reply)));
    }

    pub(super) fn release_iscsi_login(&mut self, id: ConnectionId) {
        if let Login::Iscsi(state) = &mut self.record(id).login
            && let Some(reply) = state.held_reply.take()
        {
            self.notify(id, Notice::Iscsi(reply));
            self.logged_in(id);
        }
    }
}

struct Catalog<'a, P: Platform> {
    control: &'a Control<P>,
    arrival: &'a Arrival,
}

impl<P: Platform> Catalog<'_, P> {
    fn address(&self, entry: &Entry) -> Option<SocketAddr> {
        // A host that discovers over TCP may go on to log in over iSER, but not the other way round.
        let usable = matches!((entry.listener.scheme, &self.arrival.rdma), (Scheme::Iser, _) | (Scheme::Iscsi, None));
        self.arrival.reaches(entry.listener.address).filter(|_| usable)
    }
}

impl<P: Platform> Directory for Catalog<'_, P> {
    fn accounts(&self, initiator: &str, name: Option<&str>) -> Vec<(String, Account)> {
        let target = self.control.targets_at(self.arrival).map(|(_, it)| it).find(|it| Some(&*it.iqn) == name);
        let secrets = self
            .control
            .secrets(self.arrival, target, initiator)
            .into_iter()
            .filter(|_| target.is_some() == name.is_some());
        secrets.filter_map(|it| Some((it.owner.clone(), it.chap.clone()?))).collect()
    }

    fn tag(&self, name: &str) -> Option<u16> {
        let (_, target) = self.control.targets_at(self.arrival).find(|(_, target)| target.iqn == name)?;
        target.tags.get(&self.control.listeners.entries[self.arrival.listener].port).copied()
    }

    fn random(&self) -> [u8; 33] {
        super::random::random()
    }

    fn admit(&self, initiator: &str, name: &str, proven: &[String]) -> Result<Admission, Refusal> {
        let mut targets = self.control.targets_at(self.arrival);
        let (index, target) = targets.find(|(_, target)| target.iqn == name).ok_or(Refusal::NoSuchTarget)?;
        let units = self.control.units(self.arrival, target, initiator, proven).ok_or(Refusal::NotAllowed)?;
        if self.control.is_drained(self.arrival, target, initiator, proven) {
            return Err(Refusal::Drained);
        }
        Ok(Admission { target: index, units, ports: self.control.port_ids_of(target) })
    }

    fn discover(&self, initiator: &str) -> Vec<Advert> {
        let advert = |(_, target): (u16, &Target)| {
            let mut addresses = Vec::new();
            for entry in self.control.listeners.open().filter(|entry| target.ports.contains(&entry.port)) {
                let tag = target.tags.get(&entry.port).unwrap_or(&self.control.port_ids[entry.port]);
                let portal = self.address(entry).map(|address| (address, *tag));
                addresses.extend(portal.filter(|portal| !addresses.contains(portal)));
            }
            Advert { name: target.iqn.clone(), addresses }
        };
        let targets = self.control.targets_at(self.arrival);
        targets.filter(|(_, target)| target.allow.admits(initiator, self.arrival.origin())).map(advert).collect()
    }

    fn has_session(&self, handle: u16) -> bool {
        self.control.connections.values().any(|record| {
            matches!(&record.login, Login::Iscsi(its) if its.login.is_complete() && its.login.session_handle() == handle)
        })
    }
}
