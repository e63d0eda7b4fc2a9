//! One run, as a test drives it, and what is demanded once its faults have stopped.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use tiderace_group::{Settings, Table};

use crate::cluster::client_at;
use crate::machine::{Machine, State};
use crate::random::Random;
use crate::world::{FAILBACK_DELAY, Shape, World, volume_number};

/// Only catches a group that never settles.
const SETTLES_WITHIN: Duration = Duration::from_secs(120);
/// For so long the table must stay as it is. Every timer of a gateway runs out sooner.
const QUIET_FOR: Duration = Duration::from_secs(FAILBACK_DELAY.as_secs() + 2);

pub struct Simulation {
    pub world: Rc<World>,
    pub machines: Vec<Rc<Machine>>,
    /// What has been done to it, for the report of a failure.
    pub log: Vec<String>,
    seed: u64,
}

impl Simulation {
    /// Its gateways start within the first second.
    pub fn new(seed: u64, shape: Shape) -> Self {
        let world = Rc::new(World::new(Random::new(seed), shape));
        let mut simulation = Self { world, machines: Vec::new(), log: Vec::new(), seed };
        for number in 0..shape.gateways {
            simulation.add_machine(format!("g{number}")).start();
            simulation.run_for(simulation.world.time_below(Duration::from_millis(60)));
        }
        simulation
    }

    pub fn add_machine(&mut self, name: String) -> Rc<Machine> {
        let machine = Machine::new(&self.world, name, self.machines.len());
        self.machines.push(machine.clone());
        machine
    }

    pub fn run_for(&self, time: Duration) {
        self.world.scheduler.run_for(time);
    }

    pub fn table(&self) -> Table {
        self.world.cluster.borrow().table()
    }

    /// Each gateway learns of the change in its own time.
    pub fn change_config(&self, change: impl FnOnce(&mut Settings)) {
        let mut config = Settings::clone(&self.world.config.borrow());
        change(&mut config);
        config.generation += 1;
        let config = Rc::new(config);
        self.world.config.replace(config.clone());
        for machine in &self.machines {
            let machine = machine.clone();
            let config = config.clone();
            self.world.scheduler.spawn(None, async move {
                machine.world.scheduler.sleep(machine.world.long_time()).await;
                if machine.config.borrow().generation < config.generation {
                    machine.config.replace(config);
                }
            });
        }
    }

    /// Runs until all is as it should be and stays so, with I/O on every volume.
    pub fn settle(&self) {
        let deadline = self.world.now() + SETTLES_WITHIN;
        while let Err(flaw) = self.check_placement().and_then(|()| self.check_quiet()) {
            assert!(self.world.now() < deadline, "the group does not settle: {flaw}");
            self.run_for(Duration::from_secs(1));
        }
    }

    /// Whether each volume is held by its owner's client, and that is not blocklisted.
    pub fn check_holders(&self) -> Result<(), String> {
        let table = self.table();
        for (volume, owner) in &table.owners {
            let member = owner.as_ref().and_then(|owner| table.members.get(owner));
            let client = client_at(&member.ok_or_else(|| format!("{volume} has no owner"))?.client);
            let holds = self.world.ledger.borrow().holds(client, volume_number(volume));
            if !holds || self.world.cluster.borrow().is_blocklisted(client) {
                return Err(format!("{volume} is not served by its owner, {owner:?}"));
            }
        }
        Ok(())
    }

    fn check_placement(&self) -> Result<(), String> {
        let table = self.table();
        let config = self.world.config.borrow();
        let running = self.machines.iter().filter(|machine| machine.state.get() == State::Running);
        let running = BTreeSet::from_iter(running.map(|machine| &machine.name));
        if !table.members.keys().eq(running.iter().copied()) {
            return Err(format!("{running:?} run, and the members are {:?}", table.members));
        }
        if table.generation != config.generation || !table.owners.keys().eq(&config.volumes) {
            return Err("the table is not of the newest config".into());
        }
        self.check_holders()?;
        let shares = shares(&table);
        let willing = shares.iter().filter(|(name, _)| !config.drained.contains(*name)).map(|(_, share)| *share);
        let Some(least) = willing.min() else { return Ok(()) };
        let most = |name| if config.drained.contains(name) { 0 } else { least + 1 };
        if shares.iter().any(|(name, share)| *share > most(name)) {
            return Err(format!("the shares are {shares:?}, with {:?} drained", config.drained));
        }
        Ok(())
    }

    fn check_quiet(&self) -> Result<(), String> {
        let start = self.world.now();
        self.run_for(QUIET_FOR);
        if !self.world.cluster.borrow().tables_since(start).is_empty() {
            return Err("the table goes on changing".into());
        }
        for volume in &self.world.config.borrow().volumes {
            if self.world.ledger.borrow().last_success(volume_number(volume)) < start {
                return Err(format!("{volume} has had no I/O"));
            }
        }
        self.check_placement()
    }
}

/// How many volumes each member has.
pub fn shares(table: &Table) -> BTreeMap<String, usize> {
    let share = |name| table.owners.values().filter(|owner| owner.as_ref() == Some(name)).count();
    table.members.keys().map(|name| (name.clone(), share(name))).collect()
}

impl Drop for Simulation {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{:?}\n{}", self.world.shape, self.log.join("\n"));
            eprintln!("failed at {:.3?}; replay with TIDERACE_SEED={}", self.world.now(), self.seed);
        }
        self.world.scheduler.drop_tasks();
    }
}
