//! The control core's part of iSCSI and iSER: logins, discovery, and what each host may see of the config.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use tiderace_config::{Listener, MAX_QUEUE_DEPTH, Scheme, Target};
use tiderace_handover::IscsiConnection;
use tiderace_iscsi::{
    self as iscsi, Account, Admission, Directory, DiscoveredTarget, Negotiation, Portal, Refusal, Reply, Session,
    SessionId, iser,
};
use tiderace_reactor::Time;
use tiderace_scsi::Nexus;

use super::access::{Access, Arrival, Initiator};
use super::catalog::Catalog;
use super::connections::{Connection, Vacancy};
use super::ids::ConnectionId;

use super::random::random;
use crate::data::Protocol;

/// What a login or text request has led to.
pub(super) enum Negotiated {
    Reply(Reply),
    /// It ends the login of a discovery session.
    Discovery(Reply),
    /// The login to a target has ended. Its reply is held until [`IscsiLogins::take_held_reply`].
    Session(SessionId),
}

#[derive(Default)]
pub(super) struct IscsiLogins {
    logins: BTreeMap<ConnectionId, Box<iscsi::Login>>,
    held_replies: BTreeMap<ConnectionId, Reply>,
}

impl IscsiLogins {
    /// Gives the half of the protocol that runs on the data core.
    pub fn begin(
        &mut self,
        vacancy: Vacancy,
        arrival: &Arrival,
        window: u16,
        iser: Option<iser::Framing>,
        now: Time,
    ) -> Protocol {
        let transport = if iser.is_some() { iscsi::Transport::Iser } else { iscsi::Transport::Tcp };
        // A handle only has to tell apart one host's sessions with one target.
        let handle = u16::try_from(vacancy.id % u64::from(u16::MAX)).unwrap_or(0) + 1;
        let login = iscsi::Login::new(Portal { transport, group: arrival.port_id, window }, handle);
        self.logins.insert(vacancy.id, Box::new(login));
        let session = Session::new(iscsi::Settings { slot: vacancy.placement.slot, window }, now);
        match iser {
            Some(framing) => Protocol::Iser(session, framing),
            None => Protocol::Iscsi(session, iscsi::tcp::Framing::default()),
        }
    }

    pub fn remove(&mut self, id: ConnectionId) {
        self.logins.remove(&id);
        self.held_replies.remove(&id);
    }

    /// `None` for a connection of another protocol.
    pub fn login(&self, id: ConnectionId) -> Option<&iscsi::Login> {
        self.logins.get(&id).map(Box::as_ref)
    }

    pub fn nexus(&self, id: ConnectionId) -> Option<&Nexus> {
        self.login(id)?.nexus.as_ref()
    }

    pub fn replace_nexus(&mut self, id: ConnectionId, nexus: &Nexus) {
        if let Some(login) = self.logins.get_mut(&id) {
            login.nexus = Some(nexus.clone());
        }
    }

    pub fn is_authenticating(&self, id: ConnectionId) -> bool {
        self.login(id).is_some_and(|login| login.has_begun_chap() && !login.is_complete())
    }

    /// The connection must not be closing, as its port may then be gone.
    pub fn negotiate(
        &mut self,
        connection: &mut Connection,
        negotiation: Negotiation,
        catalog: &Catalog,
    ) -> Negotiated {
        let id = connection.id();
        let mut login = self.logins.remove(&id).expect("only iSCSI negotiates");
        let was_complete = login.is_complete();
        let directory =
            PortalDirectory { access: Access::new(catalog, connection.arrival()), others: self, is_new: true };
        let reply = login.handle(negotiation, &directory);
        connection.set_initiator(login.id().map(|session| Initiator {
            name: session.initiator.clone(),
            target: session.target.clone(),
            proven: login.proven.clone(),
        }));
        connection.set_target(login.admission().map(|admission| admission.target));
        let begun = if login.is_complete() && !was_complete { login.id().cloned() } else { None };
        self.logins.insert(id, login);
        match begun {
            None => Negotiated::Reply(reply),
            Some(session) if session.target.is_none() => Negotiated::Discovery(reply),
            Some(session) => {
                self.held_replies.insert(id, reply);
                Negotiated::Session(session)
            }
        }
    }

    pub fn take_held_reply(&mut self, id: ConnectionId) -> Option<Reply> {
        self.held_replies.remove(&id)
    }
}

/// A connection over TCP goes on through an upgrade.
impl IscsiLogins {
    /// `None` for one that has been refused.
    pub fn save(&self, id: ConnectionId, session: &Session, now: Time) -> Option<IscsiConnection> {
        Some(IscsiConnection {
            session: session.save(now),
            login: self.login(id)?.save()?,
            nexus: self.nexus(id).map(Nexus::save),
        })
    }

    /// Gives the half of the protocol that runs on the data core, and whether its login is complete.
    pub fn restore(
        &mut self,
        connection: &mut Connection,
        saved: &IscsiConnection,
        catalog: &Catalog,
        now: Time,
    ) -> Result<(Protocol, bool), &'static str> {
        let window = saved.login.window;
        if !(1..=MAX_QUEUE_DEPTH).contains(&window) {
            return Err("its window is beyond this program's limit");
        }
        let arrival = connection.arrival();
        let directory = PortalDirectory { access: Access::new(catalog, arrival), others: self, is_new: false };
        let (login, resumed) =
            iscsi::Login::restore(&saved.login, arrival.port_id, connection.proven().to_vec(), &directory)?;
        if let Some(nexus) = &login.nexus {
            nexus.restore(saved.nexus.as_ref().ok_or("its LUNs are not in the hand-over")?)?;
        }
        connection.set_target(login.admission().map(|admission| admission.target));
        let is_complete = login.is_complete();
        self.logins.insert(connection.id(), Box::new(login));
        let session = Session::restore(
            iscsi::Settings { slot: connection.placement().slot, window },
            &saved.session,
            resumed,
            now,
        );
        let framing = iscsi::tcp::Framing::resumed(&session);
        Ok((Protocol::Iscsi(session, framing), is_complete))
    }
}

/// Tells a session's initiator port from its host's others, in the stored history.
pub(super) fn host_path(session: &SessionId) -> String {
    let isid = session.isid.map(|byte| format!("{byte:02x}")).concat();
    format!("iscsi {isid} {}", session.group)
}

/// Answers the questions of one connection's login.
struct PortalDirectory<'a> {
    access: Access<'a>,
    others: &'a IscsiLogins,
    /// Otherwise an earlier process has admitted it, so no drain keeps it out.
    is_new: bool,
}

impl<'a> PortalDirectory<'a> {
    /// With its slot.
    fn target(&self, name: &str) -> Option<(u16, &'a Target)> {
        self.access.targets().find(|(_, target)| target.iqn == name)
    }

    fn address(&self, url: Listener) -> Option<SocketAddr> {
        let arrival = self.access.arrival;
        // A host that discovers over TCP may go on to log in over iSER, but not the other way round.
        let is_usable = matches!((url.scheme, &arrival.rdma), (Scheme::Iser, _) | (Scheme::Iscsi, None));
        if is_usable { arrival.reaches(url.address) } else { None }
    }

    fn discovered(&self, target: &Target) -> DiscoveredTarget {
        let catalog = self.access.catalog;
        let mut addresses = Vec::new();
        let own = catalog.listeners().open().map(|entry| (entry.port(), entry.url()));
        for (port, url) in own.chain(catalog.remote_listeners()).filter(|(port, _)| target.ports.contains(port)) {
            let tag = *target.tags.get(&port).unwrap_or(&catalog.port_ids()[port]);
            if let Some(address) = self.address(url)
                && !addresses.contains(&(address, tag))
            {
                addresses.push((address, tag));
            }
        }
        DiscoveredTarget { name: target.iqn.clone(), addresses }
    }
}

impl Directory for PortalDirectory<'_> {
    fn accounts(&self, initiator: &str, name: Option<&str>) -> Vec<(String, Account)> {
        let target = name.and_then(|name| self.target(name)).map(|(_, target)| target);
        if name.is_some() && target.is_none() {
            return Vec::new();
        }
        let secrets = self.access.secrets(target, initiator);
        secrets.into_iter().filter_map(|secrets| Some((secrets.owner.clone(), secrets.chap.clone()?))).collect()
    }

    fn tag(&self, name: &str) -> Option<u16> {
        let (_, target) = self.target(name)?;
        target.tags.get(&self.access.listener().port()).copied()
    }

    fn random(&self) -> [u8; 33] {
        random()
    }

    fn admit(&self, initiator: &str, name: &str, proven: &[String]) -> Result<Admission, Refusal> {
        let (slot, target) = self.target(name).ok_or(Refusal::NoSuchTarget)?;
        let units = self.access.units(target, initiator, proven).ok_or(Refusal::NotAllowed)?;
        if self.is_new && self.access.is_drained(target, initiator, proven) {
            return Err(Refusal::Drained);
        }
        Ok(Admission { target: slot, units, ports: self.access.catalog.port_ids_of(target) })
    }

    fn discover(&self, initiator: &str) -> Vec<DiscoveredTarget> {
        self.access.discoverable_targets(initiator).map(|target| self.discovered(target)).collect()
    }

    fn has_session(&self, handle: u16) -> bool {
        self.others.logins.values().any(|login| login.is_complete() && login.session_handle() == handle)
    }
}
