//! Which connections belong together, and which replace which, whatever their protocol.
//!
//! A login that replaces others is held until their commands are gone, which never waits for a disk.

use std::collections::BTreeMap;

use tiderace_reactor::{Cause, Time};

use super::connections::{ConnectionId, Login, Record, Stage};
use super::{Control, Platform, srp};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum SessionKey {
    Iscsi(tiderace_iscsi::SessionId),
    Srp(srp::NexusId),
}

#[derive(Default)]
pub(super) struct Sessions {
    /// All connections that have logged in under each key and still exist, oldest first.
    members: BTreeMap<SessionKey, Vec<ConnectionId>>,
    /// Logins that are held, each with the time until which it also waits for replaced links to be destroyed.
    held: BTreeMap<ConnectionId, Time>,
}

impl Sessions {
    pub fn is_held(&self, id: ConnectionId) -> bool {
        self.held.contains_key(&id)
    }
}

impl<P: Platform> Control<P> {
    fn members(&self, key: &SessionKey) -> impl Iterator<Item = (ConnectionId, &Record)> {
        self.sessions.members.get(key).into_iter().flatten().map(|&id| (id, &self.connections[&id]))
    }

    /// The connections under `key` that are not closing.
    pub(super) fn living(&self, key: &SessionKey) -> impl Iterator<Item = (ConnectionId, &Record)> {
        self.members(key).filter(|(_, record)| record.ending.is_none())
    }

    /// The connections that serve one host together with this one, itself included.
    pub(super) fn family(&self, id: ConnectionId) -> impl Iterator<Item = (ConnectionId, &Record)> {
        let session = self.connections.get(&id).and_then(|record| record.session.as_ref());
        session.into_iter().flat_map(|(key, family)| {
            self.members(key).filter(move |(_, record)| record.session.as_ref().is_some_and(|(_, its)| its == family))
        })
    }

    pub(super) fn replace_session(&mut self, key: &SessionKey) {
        let others: Vec<_> = self.living(key).map(|(other, _)| other).collect();
        others.into_iter().for_each(|other| self.close(other, Cause::Replaced));
    }

    /// Holds a login until [`Self::advance_sessions`] releases it.
    pub(super) fn join_session(&mut self, id: ConnectionId, key: SessionKey, patient_until: Time) {
        let family = self.living(&key).find_map(|(_, record)| Some(record.session.as_ref()?.1)).unwrap_or(id);
        self.sessions.members.entry(key.clone()).or_default().push(id);
        self.sessions.held.insert(id, patient_until);
        self.record(id).session = Some((key, family));
    }

    /// Writes that replaced connections have left in a disk are fenced, so only their cores are waited for.
    fn must_wait(&self, id: ConnectionId, patient: bool) -> bool {
        let Some((key, family)) = &self.connections[&id].session else { return false };
        self.members(key).take_while(|(other, _)| *other != id).any(|(_, record)| {
            let replaced = record.session.as_ref().is_some_and(|(_, its)| its != family);
            replaced && (patient || matches!(record.stage, Stage::OnCore | Stage::Draining))
        })
    }

    /// Answers the logins that need wait no longer, and says when to call again if nothing else happens.
    pub(super) fn advance_sessions(&mut self) -> Time {
        let is_free = |(&id, &until): (&ConnectionId, &Time)| {
            (!self.must_wait(id, self.now < until) && !self.holds.delays_login(id)).then_some(id)
        };
        for id in self.sessions.held.iter().filter_map(is_free).collect::<Vec<_>>() {
            self.sessions.held.remove(&id);
            match self.record(id) {
                Record { ending: Some(_), .. } => {}
                Record { login: Login::Iscsi(_), .. } => self.release_iscsi_login(id),
                Record { .. } => self.accept_when_ready(id),
            }
        }
        self.sessions.held.values().copied().filter(|&until| until > self.now).min().unwrap_or(Time::NEVER)
    }

    pub(super) fn logged_in(&mut self, id: ConnectionId) {
        self.strangers.remove(id);
        let record = self.record(id);
        record.active = true;
        let core = record.placement.core;
        self.journal.log("logged_in", false, &format!("{} logged in on core {core}", self.describe(id)), self.now);
    }

    /// A host that is gone from one of its connections is gone from all, and their remains would keep it out.
    pub(super) fn close_family(&mut self, id: ConnectionId, cause: Cause) {
        if cause.is_silence() || matches!(cause, Cause::PeerClosed | Cause::PortDown) {
            let family: Vec<_> = self.family(id).map(|(other, _)| other).collect();
            family.into_iter().for_each(|other| self.close(other, Cause::SessionEnded));
        }
    }

    pub(super) fn leave_session(&mut self, id: ConnectionId) {
        self.sessions.held.remove(&id);
        let Some((key, _)) = self.record(id).session.take() else { return };
        let members = self.sessions.members.entry(key.clone()).or_default();
        members.retain(|&other| other != id);
        if members.is_empty() {
            self.sessions.members.remove(&key);
        }
    }
}
