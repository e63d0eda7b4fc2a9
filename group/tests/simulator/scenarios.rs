//! One fault at a time in a settled group, and what exactly must follow.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tiderace_group::{BEAT_EVERY, Table};

use crate::machine::Machine;
use crate::random::seeds;
use crate::simulation::{Simulation, shares};
use crate::world::{FAILBACK_DELAY, FAILOVER_TIMEOUT, Shape};

/// A share is more than placement moves at once.
const SHAPE: Shape = Shape { gateways: 4, volumes: 160, osds: 8, idle: Duration::from_secs(2) };
const LONG: Duration = Duration::from_secs(30);
/// A round each to see the last beat, to see the timeout pass and to see the new table, and one for the calls.
const A_LITTLE: Duration = BEAT_EVERY.saturating_mul(4);

/// A settled group, and the moment from which its changes are counted.
struct Scene {
    simulation: Simulation,
    start: Duration,
    before: Table,
}

impl Scene {
    fn each(test: impl Fn(&mut Self)) {
        for seed in seeds(4).take(100) {
            let simulation = Simulation::new(seed, SHAPE);
            simulation.settle();
            simulation.run_for(simulation.world.time_below(BEAT_EVERY));
            test(&mut Self { start: simulation.world.now(), before: simulation.table(), simulation });
        }
    }

    fn count_from_now(&mut self) {
        self.start = self.simulation.world.now();
        self.before = self.simulation.table();
    }

    fn tables(&self) -> Vec<(Duration, Table)> {
        self.simulation.world.cluster.borrow().tables_since(self.start)
    }

    /// The volumes whose owner has changed. None may have changed twice.
    fn moved(&self) -> BTreeSet<String> {
        let mut owners: BTreeMap<_, _> = self.before.owners.clone();
        let mut moved = BTreeSet::new();
        for (volume, owner) in self.tables().into_iter().flat_map(|(_, table)| table.owners) {
            if owners.insert(volume.clone(), owner.clone()) != Some(owner) {
                assert!(moved.insert(volume.clone()), "{volume} has moved twice");
            }
        }
        moved
    }

    fn blocklisted(&self) -> u64 {
        self.simulation.world.cluster.borrow().epoch
    }

    fn assert_undisturbed(&self) {
        self.simulation.settle();
        let members = Vec::from_iter(self.tables().into_iter().map(|(_, table)| table.members));
        assert!(members.is_empty(), "the table has changed, and has had these members: {members:?}");
        assert_eq!(self.blocklisted(), 0);
    }

    fn assert_replaced_after(&self, fault: impl Fn(&Machine)) {
        let simulation = &self.simulation;
        fault(&simulation.machines[1]);
        simulation.run_for(FAILOVER_TIMEOUT - BEAT_EVERY);
        assert!(self.tables().is_empty(), "it is expelled early");
        simulation.run_for(BEAT_EVERY + A_LITTLE);
        assert!(!simulation.table().members.contains_key("g1"));
        simulation.check_holders().unwrap();
        simulation.run_for(FAILBACK_DELAY);
        assert_eq!(self.moved(), volumes_of(&self.before, "g1"));
        assert_eq!(self.blocklisted(), 1);
        simulation.run_for(LONG);
        simulation.settle();
        assert_eq!(self.blocklisted(), 1);
    }
}

fn volumes_of(table: &Table, gateway: &str) -> BTreeSet<String> {
    table.owners.keys().filter(|volume| table.owner(volume) == Some(gateway)).cloned().collect()
}

#[test]
fn a_killed_owner_is_replaced_in_time_and_only_its_volumes_move() {
    Scene::each(|scene| scene.assert_replaced_after(Machine::kill));
}

#[test]
fn a_frozen_owner_is_replaced_in_time_and_only_its_volumes_move() {
    Scene::each(|scene| scene.assert_replaced_after(|machine| machine.freeze(LONG)));
}

#[test]
fn an_owner_that_is_cut_off_is_replaced_in_time_and_only_its_volumes_move() {
    Scene::each(|scene| scene.assert_replaced_after(|machine| machine.cut_until.set(scene.start + LONG)));
}

#[test]
fn a_pause_of_the_cluster_expels_nobody() {
    Scene::each(|scene| {
        scene.simulation.world.paused_until.set(scene.start + LONG);
        scene.simulation.run_for(LONG);
        scene.assert_undisturbed();
    });
}

/// The others pause too, or they would rightly expel it. It wakes first, and finds their beats as old as its pause.
#[test]
fn a_pause_of_the_observer_expels_nobody() {
    Scene::each(|scene| {
        for (number, machine) in scene.simulation.machines.iter().enumerate() {
            machine.freeze(if number == 0 { LONG } else { LONG + FAILOVER_TIMEOUT / 2 });
        }
        scene.simulation.run_for(LONG);
        scene.assert_undisturbed();
    });
}

#[test]
fn a_jump_of_the_observers_clock_expels_nobody() {
    Scene::each(|scene| {
        scene.simulation.machines[1].freeze(FAILOVER_TIMEOUT / 2);
        scene.simulation.run_for(2 * BEAT_EVERY);
        scene.simulation.machines[0].move_clock(|reading| reading + LONG);
        scene.assert_undisturbed();
    });
}

#[test]
fn a_returning_gateway_gets_its_share_only_after_the_delay() {
    Scene::each(|scene| {
        scene.simulation.machines[1].lose_power();
        scene.simulation.settle();
        scene.count_from_now();
        let blocklisted = scene.blocklisted();
        scene.simulation.machines[1].start();
        scene.simulation.run_for(FAILBACK_DELAY);
        assert!(scene.simulation.table().members.contains_key("g1"));
        assert_eq!(scene.moved(), [].into());
        scene.simulation.settle();
        let table = scene.simulation.table();
        assert_eq!(shares(&table)["g1"], SHAPE.volumes / SHAPE.gateways);
        assert_eq!(scene.moved(), volumes_of(&table, "g1"));
        assert_eq!(scene.blocklisted(), blocklisted);
    });
}

#[test]
fn a_second_process_under_a_live_gateways_name_takes_nothing() {
    Scene::each(|scene| {
        scene.simulation.add_machine("g1".into()).start();
        scene.simulation.run_for(LONG);
        scene.assert_undisturbed();
    });
}

#[test]
fn a_stop_a_drain_or_a_fault_moves_only_that_gateways_volumes_and_blocklists_nobody() {
    let ways: [fn(&Simulation); 3] = [
        |simulation| simulation.machines[1].stop(),
        |simulation| simulation.change_config(|config| config.drained = ["g1".into()].into()),
        |simulation| simulation.machines[1].faulty_until.set(Duration::MAX),
    ];
    for way in ways {
        Scene::each(|scene| {
            way(&scene.simulation);
            scene.simulation.run_for(LONG);
            scene.simulation.check_holders().unwrap();
            assert_eq!(scene.moved(), volumes_of(&scene.before, "g1"));
            assert_eq!(scene.blocklisted(), 0);
        });
    }
}

#[test]
fn an_upgraded_gateway_has_its_volumes_back_at_once() {
    Scene::each(|scene| {
        scene.simulation.machines[1].start();
        scene.simulation.run_for(BEAT_EVERY);
        assert_ne!(scene.simulation.table().members["g1"], scene.before.members["g1"]);
        scene.simulation.check_holders().unwrap();
        scene.simulation.settle();
        assert_eq!(scene.moved(), [].into());
    });
}
