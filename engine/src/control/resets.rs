//! Resets, which reach every core, and aborts that reach all of a host's connections.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::connections::ConnectionId;
use super::{Control, Platform};
use crate::data::{Notice, ToCore};

pub(super) struct Reset {
    by: ConnectionId,
    /// Kept until all cores have answered, so that none of them frees it.
    _volumes: Arc<[u16]>,
    unanswered_cores: usize,
    /// Connections that may still be moving data of the aborted commands.
    uncleared: BTreeSet<ConnectionId>,
}

impl<P: Platform> Control<P> {
    /// Resets `volumes`, which may be none, for every host. Gives the round that `uncleared` must be told to answer.
    pub(super) fn reset(&mut self, by: ConnectionId, mut volumes: Vec<u16>, uncleared: BTreeSet<ConnectionId>) -> u64 {
        volumes.sort_unstable();
        volumes.dedup();
        let what = match volumes[..] {
            [] => None,
            [volume] => Some(format!("volume {}", self.volumes[usize::from(volume)].settings.name)),
            _ => Some("all its volumes".into()),
        };
        volumes.iter().for_each(|&volume| self.reset_policy(volume));
        let (volumes, placement) = (Arc::<[u16]>::from(volumes), self.record(by).placement);
        self.last_id += 1;
        let round = self.last_id;
        for (index, core) in self.cores.iter_mut().enumerate() {
            let by = (index == placement.core).then_some(placement.slot);
            core.send(ToCore::Reset { round, volumes: volumes.clone(), by });
        }
        self.resets.insert(round, Reset { by, _volumes: volumes, unanswered_cores: self.cores.len(), uncleared });
        if let Some(what) = what {
            self.journal.record("reset", true, format!("{} reset {what}", self.describe(by)), self.now);
        }
        round
    }

    pub(super) fn reset_acknowledged(&mut self, round: u64) {
        self.resets.entry(round).and_modify(|reset| reset.unanswered_cores -= 1);
        self.finish_resets();
    }

    /// The connection has answered every round up to this one.
    pub(super) fn cleared(&mut self, id: ConnectionId, round: u64) {
        for (_, reset) in self.resets.range_mut(..=round) {
            reset.uncleared.remove(&id);
        }
        self.finish_resets();
    }

    fn finish_resets(&mut self) {
        let is_over = |_: &u64, reset: &mut Reset| reset.unanswered_cores == 0 && reset.uncleared.is_empty();
        for by in self.resets.extract_if(.., is_over).map(|(_, reset)| reset.by).collect::<Vec<_>>() {
            self.notify(by, Notice::ResetDone);
        }
    }
}
