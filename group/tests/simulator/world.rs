//! What all tasks of a run share.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use tiderace_group::{Record, Settings};

use crate::cluster::Cluster;
use crate::ledger::Ledger;
use crate::random::Random;
use crate::scheduler::Scheduler;

pub const GROUP: &str = "east";
pub const FAILOVER_TIMEOUT: Duration = Duration::from_secs(5);
pub const FAILBACK_DELAY: Duration = Duration::from_secs(8);
/// Of any fault or delay. It is long enough for a volume to change hands twice meanwhile.
pub const LONGEST_FAULT: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub gateways: usize,
    pub volumes: usize,
    pub osds: usize,
    /// The longest time between two bursts of a volume's I/O.
    pub idle: Duration,
}

/// How often things go wrong between the faults, in 10,000.
#[derive(Clone, Copy, Debug, Default)]
pub struct Odds {
    pub held_message: u64,
    pub failed_call: u64,
    /// That `is_gone` says yes, whatever the table says.
    pub false_death: u64,
}

/// How often each thing of note has happened.
pub type Tally = BTreeMap<&'static str, u64>;

pub struct World {
    pub shape: Shape,
    pub scheduler: Rc<Scheduler>,
    pub cluster: RefCell<Cluster>,
    pub ledger: RefCell<Ledger>,
    /// The newest. A gateway may have an older one.
    pub config: RefCell<Rc<Settings>>,
    pub odds: Cell<Odds>,
    /// The cluster serves nothing before this time.
    pub paused_until: Cell<Duration>,
    pub tally: RefCell<Tally>,
    random: RefCell<Random>,
}

pub fn volume_name(volume: usize) -> String {
    format!("v{volume}")
}

pub fn volume_number(name: &str) -> usize {
    name[1..].parse().unwrap()
}

pub fn record_object(volume: usize) -> String {
    Record::object(&volume_name(volume), None)
}

impl World {
    pub fn new(random: Random, shape: Shape) -> Self {
        let config = Settings {
            generation: 1,
            volumes: (0..shape.volumes).map(volume_name).collect(),
            drained: [].into(),
            failover_timeout: FAILOVER_TIMEOUT,
            failback_delay: FAILBACK_DELAY,
        };
        Self {
            shape,
            scheduler: Rc::default(),
            cluster: Cluster::new(shape).into(),
            ledger: Ledger::new(shape.volumes).into(),
            config: Rc::new(config).into(),
            odds: Cell::default(),
            paused_until: Cell::default(),
            tally: RefCell::default(),
            random: random.into(),
        }
    }

    pub fn now(&self) -> Duration {
        self.scheduler.now()
    }

    pub fn count(&self, what: &'static str) {
        *self.tally.borrow_mut().entry(what).or_default() += 1;
    }

    pub fn below(&self, limit: usize) -> usize {
        self.random.borrow_mut().index(limit)
    }

    /// `odds` are in 10,000.
    pub fn happens(&self, odds: u64) -> bool {
        self.random.borrow_mut().below(10_000) < odds
    }

    pub fn time_below(&self, limit: Duration) -> Duration {
        Duration::from_nanos(self.random.borrow_mut().below(limit.as_nanos().try_into().unwrap()))
    }

    /// Half are spread evenly up to [`LONGEST_FAULT`], and the others are shorter by up to 128 times.
    pub fn long_time(&self) -> Duration {
        let halvings = if self.below(2) == 0 { 0 } else { self.below(8) };
        self.time_below(LONGEST_FAULT / (1 << halvings))
    }

    /// Of one message.
    pub fn travel_time(&self) -> Duration {
        if self.happens(self.odds.get().held_message) {
            self.count("held messages");
            return self.long_time();
        }
        Duration::from_micros(50) + self.time_below(Duration::from_millis(4))
    }
}
