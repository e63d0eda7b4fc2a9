//! Random faults, and then the demand that the group settles.

use std::time::Duration;

use crate::faults::FAULTS;
use crate::random::{Random, seeds};
use crate::simulation::Simulation;
use crate::world::{Odds, Shape, Tally};

const USUAL_SEEDS: u64 = 1000;
/// What the usual seeds must bring about, beside each fault.
const EFFECTS: [&str; 11] = [
    "blocklisted clients",
    "claims refused",
    "clean stops",
    "expulsions noticed",
    "failed calls",
    "held messages",
    "holders wrongly taken for gone",
    "lost races",
    "requests refused as blocklisted",
    "requests served by an old map",
    "rounds spent waiting",
];

fn run_small_group(seed: u64) -> Simulation {
    let mut random = Random::new(!seed);
    let shape = Shape {
        gateways: 1 + random.index(5),
        volumes: crate::index(random.scaled(80)),
        osds: 2 + random.index(30),
        idle: Duration::from_millis(200 + random.below(1800)),
    };
    let odds = Odds {
        held_message: [0, 20, 200][random.index(3)],
        failed_call: [0, 100, 1500][random.index(3)],
        false_death: [0, 500, 5000][random.index(3)],
    };
    let mut simulation = Simulation::new(seed, shape);
    simulation.suffer(5 + random.index(30), Duration::from_millis(500 + random.below(5000)), odds);
    simulation.settle();
    simulation
}

#[test]
fn small_groups_stay_safe_and_settle() {
    let seeds = seeds(USUAL_SEEDS);
    let mut tally = Tally::new();
    for seed in seeds.clone() {
        for (what, count) in run_small_group(seed).world.tally.take() {
            *tally.entry(what).or_default() += count;
        }
    }
    println!("seeds {seeds:?}: {tally:#?}");
    if seeds.end - seeds.start >= USUAL_SEEDS {
        for what in FAULTS.map(|(name, _)| name).iter().chain(&EFFECTS) {
            assert!(tally.contains_key(what), "no seed has had this: {what}");
        }
    }
}

#[test]
fn sixteen_gateways_never_have_two_writers_for_one_of_4096_volumes() {
    // `TIDERACE_SEEDS` counts small groups, and one of these takes as long as hundreds of those.
    let seed = seeds(1).start;
    let mut simulation =
        Simulation::new(seed, Shape { gateways: 16, volumes: 4096, osds: 48, idle: Duration::from_secs(3) });
    simulation.settle();
    simulation.suffer(60, Duration::from_millis(1500), Odds { held_message: 20, failed_call: 100, false_death: 20 });
    simulation.settle();
    let world = &simulation.world;
    println!("{:.0?} in {} steps: {:#?}", world.now(), world.scheduler.steps.get(), world.tally.borrow());
}

#[test]
fn a_seed_replays_exactly() {
    let outcome = |seed| {
        let simulation = run_small_group(seed);
        let world = &simulation.world;
        (world.cluster.borrow().tables_since(Duration::ZERO), world.scheduler.steps.get(), world.tally.take())
    };
    assert_eq!(outcome(7), outcome(7));
    assert_ne!(outcome(7), outcome(8));
}
