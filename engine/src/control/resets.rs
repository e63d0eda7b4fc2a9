//! Resets, which reach every core, and aborts that reach all of a host's connections.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tiderace_rdma::Verbs;

use super::broadcast::Broadcasts;
use super::connections::Connection;
use super::cores::Cores;
use super::ids::{ConnectionId, Round};
use crate::data::ToCore;

struct Reset {
    by: ConnectionId,
    /// Connections that may still be moving data of the aborted commands.
    uncleared: BTreeSet<ConnectionId>,
}

#[derive(Default)]
pub(super) struct Resets {
    open: BTreeMap<Round, Reset>,
    broadcasts: Broadcasts<Round, Arc<[u16]>>,
}

impl Resets {
    /// Aborts every host's commands for `volumes`, which may be none.
    ///
    /// Gives the round that each of `uncleared` must be told to answer.
    pub fn begin<V: Verbs>(
        &mut self,
        by: &Connection,
        volumes: BTreeSet<u16>,
        uncleared: BTreeSet<ConnectionId>,
        cores: &mut Cores<V>,
    ) -> Round {
        let round = cores.next_round();
        let volumes: Arc<[u16]> = volumes.into_iter().collect();
        let placement = by.placement();
        self.broadcasts.send(cores.all(), round, volumes.clone(), |core| {
            let by = (core == placement.core).then_some(placement.slot);
            ToCore::Reset { round, volumes: volumes.clone(), by }
        });
        self.open.insert(round, Reset { by: by.id(), uncleared });
        round
    }

    /// One core has dropped its commands.
    pub fn acknowledge(&mut self, round: Round) {
        self.broadcasts.acknowledge(&round);
    }

    /// The connection has answered every round up to this one.
    pub fn note_cleared(&mut self, id: ConnectionId, round: Round) {
        for (_, reset) in self.open.range_mut(..=round) {
            reset.uncleared.remove(&id);
        }
    }

    /// Ends the resets that are over, and gives the connection that asked for each.
    pub fn take_finished(&mut self) -> Vec<ConnectionId> {
        let is_over = |round: &Round, reset: &mut Reset| !self.broadcasts.is_open(round) && reset.uncleared.is_empty();
        self.open.extract_if(.., is_over).map(|(_, reset)| reset.by).collect()
    }
}
