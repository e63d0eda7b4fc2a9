//! The simulator's own promises.

use tiderace_sim::{HostSpec, Io, Protocol, World};

use crate::{DISK, KIB, config, workload};

fn fingerprint(seed: u64) -> u64 {
    let mut world = World::new(seed, &config(2, 1));
    for protocol in Protocol::ALL {
        let host = world.connect(HostSpec::new(protocol, "t"));
        world.submit_workload(host, &workload(30, 256 * KIB));
    }
    world.finish_all();
    world.log_out_all();
    world.fingerprint()
}

#[test]
fn a_seed_replays_exactly_and_another_runs_differently() {
    let [first, second] = [1, 2].map(fingerprint);
    assert_ne!(first, second);
    assert_eq!([2, 1].map(fingerprint), [second, first]);
}

#[test]
#[should_panic(expected = "while waiting for a host's I/O")]
fn a_command_that_never_ends_is_reported_as_a_hang() {
    let mut world = World::new(0, &config(1, 1));
    let host = world.log_in(HostSpec::iser("t"));
    world.disk("disk", |disk| disk.stuck = true);
    world.run(host, Io::read(DISK, 0, 512));
}

#[test]
#[should_panic(expected = "which was superseded")]
fn an_acknowledged_write_that_is_lost_is_reported() {
    let mut world = World::new(0, &config(1, 1));
    let host = world.log_in(HostSpec::iser("t"));
    world.run(host, Io::write(DISK, 0, 4 * KIB));
    world.disk("disk", |disk| disk.erase(512..1024));
    world.run(host, Io::read(DISK, 0, 4 * KIB));
}
