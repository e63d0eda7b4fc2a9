//! The pause of an upgrade: all cores come to rest, and give up their TCP connections.
//!
//! A core that is at rest may get more to do, as when another core's last command raises an event for its host. So the
//! cores are asked again, until a round has passed in which no other message has gone either way.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

use tiderace_rdma::Verbs;
use tiderace_reactor::Time;

use super::broadcast::Broadcasts;
use super::cores::Cores;
use super::ids::Round;
use crate::data::{Detached, ToCore, UnreadBudget};

/// With the time that the next process gets, this stays below the five seconds that hosts give a ping or keep-alive.
pub const AT_REST_WITHIN: Duration = Duration::from_secs(2);
/// So that a core can say what holds it up.
const ANSWERED_WITHIN: Duration = Duration::from_millis(250);

/// An error says what has not come to rest. The pause is then over.
pub type PauseOutcome = Receiver<Result<(), String>>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Step {
    /// The cores finish their commands.
    Draining,
    /// From here on nothing may change what hosts are to be told.
    Detaching,
    /// The control core has all TCP connections. A process that takes over starts here.
    Still,
    /// Another process serves.
    Left,
}

pub(super) struct Pause<V: Verbs> {
    pub step: Step,
    pub began: Time,
    /// By core.
    pub detached: Vec<Detached<V>>,
    /// A stop has been asked for, and waits for the pause to end.
    pub must_stop: bool,
    /// Each with the cores' activity at its start.
    rounds: Broadcasts<Round, u64>,
    /// That of the last round in which all cores were at rest.
    at_rest_with: Option<u64>,
    undetached_cores: usize,
    budget: Arc<UnreadBudget>,
    report: Option<SyncSender<Result<(), String>>>,
}

impl<V: Verbs> Pause<V> {
    pub fn still(cores: usize, now: Time) -> Self {
        Self {
            step: Step::Still,
            began: now,
            detached: (0..cores).map(|_| Vec::new()).collect(),
            must_stop: false,
            rounds: Broadcasts::default(),
            at_rest_with: None,
            undetached_cores: cores,
            budget: UnreadBudget::new(0),
            report: None,
        }
    }

    pub fn begin(budget: Arc<UnreadBudget>, cores: &mut Cores<V>, now: Time) -> (Self, PauseOutcome) {
        let (report, outcome) = mpsc::sync_channel(1);
        let mut pause = Self { step: Step::Draining, budget, report: Some(report), ..Self::still(cores.count(), now) };
        pause.ask(cores);
        (pause, outcome)
    }

    fn ask(&mut self, cores: &mut Cores<V>) {
        let round = cores.next_round();
        let until = self.began + AT_REST_WITHIN;
        self.rounds.send(cores.all(), round, 0, |_| ToCore::Pause { round, until, budget: self.budget.clone() });
        *self.rounds.state_mut(&round).expect("no core has answered yet") = cores.activity();
    }

    pub fn awaits(&self, round: Round) -> bool {
        self.rounds.is_open(&round)
    }

    pub fn note_at_rest(&mut self, round: Round) {
        if let Some(activity) = self.rounds.acknowledge(&round) {
            self.at_rest_with = Some(activity);
        }
    }

    /// Whether no core has anything to do, nor a message on its way. If one may have, they are asked again.
    pub fn are_cores_at_rest(&mut self, cores: &mut Cores<V>) -> bool {
        let is_quiet = self.at_rest_with == Some(cores.activity());
        if !is_quiet && self.rounds.is_empty() {
            self.ask(cores);
        }
        is_quiet
    }

    /// `slots` says how many connections a core can have.
    pub fn detach(&mut self, slots: impl Fn(usize) -> usize, cores: &mut Cores<V>) {
        self.step = Step::Detaching;
        for core in 0..cores.count() {
            cores.send(core, ToCore::Detach(Vec::with_capacity(slots(core))));
        }
    }

    pub fn note_detached(&mut self, core: usize, connections: Detached<V>) {
        self.detached[core] = connections;
        self.undetached_cores -= 1;
        if self.undetached_cores == 0 {
            self.step = Step::Still;
            self.report(Ok(()));
        }
    }

    /// Until it is still.
    pub fn deadline(&self) -> Time {
        match self.step {
            Step::Draining => self.began + AT_REST_WITHIN + ANSWERED_WITHIN,
            Step::Detaching => self.began + AT_REST_WITHIN + 2 * ANSWERED_WITHIN,
            Step::Still | Step::Left => Time::NEVER,
        }
    }

    pub fn report(&mut self, outcome: Result<(), String>) {
        if let Some(report) = self.report.take() {
            _ = report.try_send(outcome);
        }
    }
}
