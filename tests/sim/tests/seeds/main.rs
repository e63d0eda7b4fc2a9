//! Random faults at random steps, for a range of seeds.

mod draw;
mod run;

use std::sync::Mutex;

use tiderace_sim::{Effects, seeds};

const USUAL_SEEDS: u64 = 3000;
/// The run ends early once this many seeds have failed.
const MOST_FAILURES: usize = 5;

/// Each of these must take effect in some seed.
#[rustfmt::skip]
const EFFECTS: &[&str] = &[
    "Rxe card", "Mlx5 card", "Iwarp card", "bound listener", "wildcard listener", "absent at start",
    "removal that waits", "context pulled", "only device removed", "device returned", "fatal error",
    "port down", "port up", "address moved", "address removed", "CQ error",
    "limit of 0", "limit of 65536", "limit of 2147483647",
    "CM event lost", "async event lost", "hotplug event lost", "event late", "events reordered",
    "completion lost", "completion late", "completions reordered", "completion after its queue pair",
    "shared receives ran out", "shared receive lost", "inline send", "thread domain",
    "endless drain", "status 12", "status 13",
    "Open failed", "Connect failed", "Post failed",
    "Create failed", "Create was slow", "Create hung", "Modify failed", "Modify was slow", "Modify hung",
    "Register failed", "Register was slow", "Register hung", "Destroy failed", "Destroy was slow", "Destroy hung",
    "worker stalled", "core stalled", "full mailbox",
    "power loss", "host stalled", "reconnect", "failover", "command ended by abort", "command ended by reset",
    "SRP command ended by abort", "NVMe command ended by abort", "send with invalidate",
    "slow reader", "command for a LUN that is gone",
    "disk stuck", "disk error", "disk pulled", "disk out of order",
    "upgrade", "upgrade refused", "upgrade taken back", "upgrade interrupted", "unread bytes handed over",
];

#[test]
fn the_target_recovers_from_random_faults() {
    let cpus = std::thread::available_parallelism().map_or(1, usize::from);
    let threads: usize =
        std::env::var("TIDERACE_THREADS").map_or(cpus, |text| text.parse().expect("a number of threads"));
    let (effects, failed) = (Mutex::new(Effects::new()), Mutex::new(Vec::new()));
    let work = |thread| {
        let mine = seeds(USUAL_SEEDS).skip(thread).step_by(threads);
        for seed in mine.take_while(|_| failed.lock().unwrap().len() < MOST_FAILURES) {
            match std::panic::catch_unwind(|| run::run(seed)) {
                Ok((mut of_seed, _)) => effects.lock().unwrap().append(&mut of_seed),
                Err(_) => failed.lock().unwrap().push(seed),
            }
        }
    };
    std::thread::scope(|scope| (0..threads).for_each(|thread| drop(scope.spawn(move || work(thread)))));

    let (effects, failed) = (effects.into_inner().unwrap(), failed.into_inner().unwrap());
    assert!(failed.is_empty(), "these seeds failed; replay one with TIDERACE_SEED: {failed:?}");
    if seeds(USUAL_SEEDS).count() as u64 >= USUAL_SEEDS {
        let missing: Vec<_> = EFFECTS.iter().filter(|&&effect| !effects.contains(effect)).collect();
        assert!(missing.is_empty(), "these faults never took effect: {missing:?}");
    }
}

#[test]
fn a_seed_with_faults_replays_exactly() {
    assert!((0..10).all(|seed| run::run(seed) == run::run(seed)));
}
