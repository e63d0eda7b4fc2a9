//! Which SCSI connections make up one session, and which sessions replace which.
//!
//! A login that replaces others is held until their commands are gone, which never waits for a disk.

use std::collections::BTreeMap;
use std::net::IpAddr;

use tiderace_reactor::Time;
use tiderace_srp::PortId;

use super::connections::Connections;
use super::ids::ConnectionId;

/// Names an I_T nexus. A new session under a key replaces the old one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum SessionKey {
    Iscsi(tiderace_iscsi::SessionId),
    Srp {
        initiator: PortId,
        target: u16,
        port_id: u16,
        /// Only where the initiator's port id has no GUID to tell hosts apart, as on software iWARP.
        address: Option<IpAddr>,
    },
}

/// The id of a session's first connection.
pub(super) type SessionId = ConnectionId;

struct Member {
    key: SessionKey,
    session: SessionId,
}

#[derive(Default)]
pub(super) struct Sessions {
    members: BTreeMap<ConnectionId, Member>,
    /// All connections that have logged in under each key and still exist, oldest first.
    by_key: BTreeMap<SessionKey, Vec<ConnectionId>>,
    /// Logins that are held, each with the time until which it also waits for replaced links to be destroyed.
    held: BTreeMap<ConnectionId, Time>,
}

impl Sessions {
    pub fn is_held(&self, id: ConnectionId) -> bool {
        self.held.contains_key(&id)
    }

    pub fn session_of(&self, id: ConnectionId) -> Option<SessionId> {
        self.members.get(&id).map(|member| member.session)
    }

    fn under(&self, key: &SessionKey) -> impl Iterator<Item = ConnectionId> {
        self.by_key.get(key).into_iter().flatten().copied()
    }

    /// The connections under `key` that are not closing.
    pub fn open_connections(&self, key: &SessionKey, connections: &Connections) -> Vec<ConnectionId> {
        self.under(key).filter(|&id| !connections.get(id).is_closing()).collect()
    }

    /// The connections of this one's session, itself included.
    pub fn same_session(&self, id: ConnectionId) -> Vec<ConnectionId> {
        let Some(member) = self.members.get(&id) else { return Vec::new() };
        self.under(&member.key).filter(|&other| self.session_of(other) == Some(member.session)).collect()
    }

    /// Joins the session that is open under `key`, or begins one. The login is held until [`Self::release_logins`].
    pub fn join(&mut self, id: ConnectionId, key: SessionKey, links_awaited_until: Time, connections: &Connections) {
        let open = self.under(&key).find(|&other| !connections.get(other).is_closing());
        let session = open.and_then(|other| self.session_of(other)).unwrap_or(id);
        self.by_key.entry(key.clone()).or_default().push(id);
        self.held.insert(id, links_awaited_until);
        self.members.insert(id, Member { key, session });
    }

    /// Write ordering covers what replaced connections have left in a disk, so only their cores are waited for.
    fn must_wait(&self, id: ConnectionId, awaits_links: bool, connections: &Connections) -> bool {
        let member = &self.members[&id];
        let older = self.under(&member.key).take_while(|&other| other != id);
        let mut replaced = older.filter(|&other| self.session_of(other) != Some(member.session));
        replaced.any(|other| awaits_links || connections.get(other).is_on_core())
    }

    /// The logins that need wait no longer. `is_delayed` says whether one has something else to wait for.
    pub fn release_logins(
        &mut self,
        connections: &Connections,
        is_delayed: impl Fn(ConnectionId) -> bool,
        now: Time,
    ) -> Vec<ConnectionId> {
        let mut released = Vec::new();
        for (&id, &links_awaited_until) in &self.held {
            if !self.must_wait(id, now < links_awaited_until, connections) && !is_delayed(id) {
                released.push(id);
            }
        }
        for id in &released {
            self.held.remove(id);
        }
        released
    }

    /// When to release logins again if nothing else happens.
    pub fn next_deadline(&self, now: Time) -> Time {
        self.held.values().copied().filter(|&until| until > now).min().unwrap_or(Time::NEVER)
    }

    pub fn leave(&mut self, id: ConnectionId) {
        self.held.remove(&id);
        let Some(Member { key, .. }) = self.members.remove(&id) else { return };
        let Some(others) = self.by_key.get_mut(&key) else { return };
        others.retain(|&other| other != id);
        if others.is_empty() {
            self.by_key.remove(&key);
        }
    }
}
