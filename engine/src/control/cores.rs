//! The message rings to and from the data cores.

use tiderace_rdma::Verbs;
use tiderace_reactor::{Receiver, Sender, Span};

use super::ids::Round;
use crate::data::{CoreHandle, FromCore, ToCore};

pub struct CoreSetup<V: Verbs> {
    pub handle: CoreHandle<V>,
    pub numa_node: Option<u32>,
    pub pool: Span,
}

pub(super) struct Cores<V: Verbs> {
    senders: Vec<Sender<ToCore<V>>>,
    receivers: Vec<Receiver<FromCore<V>>>,
    last_round: Round,
    /// Counts the messages in either direction that may have changed something.
    activity: u64,
}

impl<V: Verbs> Cores<V> {
    pub fn new(cores: Vec<CoreSetup<V>>) -> Self {
        let (senders, receivers) = cores.into_iter().map(|core| (core.handle.to_core, core.handle.from_core)).unzip();
        Self { senders, receivers, last_round: 0, activity: 0 }
    }

    pub fn count(&self) -> usize {
        self.senders.len()
    }

    pub fn receive(&mut self, core: usize) -> Option<FromCore<V>> {
        let message = self.receivers[core].receive()?;
        self.activity += u64::from(!matches!(message, FromCore::Report(_) | FromCore::AtRest(_)));
        Some(message)
    }

    pub fn send(&mut self, core: usize, message: ToCore<V>) {
        self.activity += u64::from(!matches!(message, ToCore::Report(_)));
        self.senders[core].send(message);
    }

    /// For a message that has no answer.
    pub fn send_to_all(&mut self, message: impl Fn() -> ToCore<V>) {
        for sender in self.all() {
            sender.send(message());
        }
    }

    /// For a broadcast, which counts the answers.
    pub fn all(&mut self) -> &mut [Sender<ToCore<V>>] {
        self.activity += 1;
        &mut self.senders
    }

    /// While this stays the same, neither side has given the other anything to do.
    pub fn activity(&self) -> u64 {
        self.activity
    }

    pub fn next_round(&mut self) -> Round {
        self.last_round += 1;
        self.last_round
    }

    pub fn flush(&mut self) {
        for sender in &mut self.senders {
            sender.flush();
        }
    }

    /// Whether some message still waits for room in a ring.
    pub fn is_pushed_back(&self) -> bool {
        self.senders.iter().any(Sender::is_pushed_back)
    }
}
