//! What sessions need of the control core: logins, replacing an older session, and resets that reach every core.

use std::sync::Arc;

use tiderace_iscsi::{Negotiation, Request};
use tiderace_reactor::Cause;

use super::catalog::Catalog;
use super::connections::ConnectionId;
use super::{Control, Platform};
use crate::data::ToCore;

pub(super) struct Reset {
    by: ConnectionId,
    /// Kept until all cores have answered, so that none of them frees it.
    _volumes: Arc<[u16]>,
    unanswered: usize,
}

impl<P: Platform> Control<P> {
    pub(super) fn request(&mut self, id: ConnectionId, request: Request) {
        match request {
            Request::Negotiation(negotiation) => self.negotiate(id, negotiation),
            Request::Reset(volume) => self.reset(id, volume),
        }
    }

    fn negotiate(&mut self, id: ConnectionId, negotiation: Negotiation) {
        let Some(mut record) = self.connections.remove(&id) else { return };
        let was_complete = record.login.is_complete();
        let reply = record.login.handle(negotiation, &Catalog { control: self, arrival: &record.arrival });
        let session = record.login.id().filter(|_| record.login.is_complete() && !was_complete).cloned();
        self.connections.insert(id, record);
        match session {
            Some(session) if session.target.is_some() => {
                self.record(id).held_reply = Some(reply);
                let same = self.sessions.entry(session).or_default();
                let older = same.clone();
                same.push(id);
                older.iter().for_each(|&older| self.close(older, Cause::Replaced));
                if older.is_empty() {
                    self.begin_session(id);
                }
            }
            discovery => {
                discovery.into_iter().for_each(|_| self.unload(id));
                self.tell(id, |slot| ToCore::Reply(slot, reply));
            }
        }
    }

    fn begin_session(&mut self, id: ConnectionId) {
        let record = self.record(id);
        let core = record.placement.core;
        if let Some(reply) = record.held_reply.take().filter(|_| record.ending.is_none()) {
            self.tell(id, |slot| ToCore::Reply(slot, reply));
            self.journal.log("logged_in", false, &format!("{} logged in on core {core}", self.describe(id)), self.now);
        }
    }

    /// The connection has left its core. Its commands are gone, apart from writes that are in a disk and fenced.
    pub(super) fn leave_session(&mut self, id: ConnectionId) {
        let Some(session) = self.record(id).login.id().cloned() else { return };
        let Some(same) = self.sessions.get_mut(&session) else { return };
        same.retain(|&other| other != id);
        match same[..] {
            [] => drop(self.sessions.remove(&session)),
            [successor] => self.begin_session(successor),
            _ => {}
        }
    }

    fn reset(&mut self, by: ConnectionId, volume: Option<u16>) {
        let record = self.record(by);
        let mut volumes: Vec<u16> =
            record.login.volumes().filter(|&other| volume.is_none_or(|volume| volume == other)).collect();
        volumes.sort_unstable();
        let (volumes, placement) = (Arc::<[u16]>::from(volumes), record.placement);
        self.last_id += 1;
        let round = self.last_id;
        for (index, core) in self.cores.iter_mut().enumerate() {
            core.send(ToCore::Reset {
                round,
                volumes: volumes.clone(),
                by: (index == placement.core).then_some(placement.slot),
            });
        }
        self.resets.insert(round, Reset { by, _volumes: volumes, unanswered: self.cores.len() });
        let what = volume.map_or("all its volumes".into(), |volume| {
            format!("volume {}", self.config.volumes[usize::from(volume)].name)
        });
        self.journal.record("reset", true, format!("{} reset {what}", self.describe(by)), self.now);
    }

    pub(super) fn reset_acknowledged(&mut self, round: u64) {
        let Some(reset) = self.resets.get_mut(&round) else { return };
        reset.unanswered -= 1;
        if reset.unanswered == 0 {
            let by = reset.by;
            self.resets.remove(&round);
            self.tell(by, ToCore::ResetDone);
        }
    }
}
