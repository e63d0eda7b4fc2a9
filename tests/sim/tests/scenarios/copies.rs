//! Snapshots and moves under hosts on several cores.

use std::time::Duration;

use tiderace_bdev::copier::{CopyError, Goal, Next};
use tiderace_sim::{Copy, HostId, HostSpec, Io, Options, Outcome, Protocol, Workload, World, seeds};

use crate::{DISK, KIB, MIB, config};

const OTHER: u16 = 2;
const BYTES: u32 = 8 * MIB;

fn busy_world(seed: u64) -> (World, Vec<HostId>) {
    let config = config(3, 8).replace("1 = \"disk\"", "1 = \"disk\", 2 = \"other\"")
        + "volumes.other = { file = \"other.img\", size = \"8MiB\" }";
    let mut world =
        World::with_options(seed, &config, Options { direct: seed.is_multiple_of(2), ..Options::default() });
    let protocols = Protocol::ALL.into_iter().cycle().skip(usize::try_from(seed % 6).unwrap());
    let hosts = Vec::from_iter(protocols.take(3).map(|protocol| world.log_in(HostSpec::new(protocol, "t").depth(6))));
    let workload = Workload { luns: vec![DISK, OTHER], span: BYTES.into(), unit: 512, longest: 140 * KIB, count: 80 };
    hosts.iter().for_each(|&host| world.submit_workload(host, &workload));
    run_a_little(&mut world, 600);
    (world, hosts)
}

fn run_a_little(world: &mut World, most_steps: u64) {
    let steps = world.random(|random| random.below(most_steps));
    world.run_steps(steps, Duration::from_millis(1));
}

fn contents(world: &mut World, volume: &str) -> Vec<u8> {
    world.disk(volume, |disk| disk.contents_from(0).to_vec())
}

fn await_receipt(world: &mut World, copy: &Copy) {
    world.run_until("the disk to drain", |_| copy.receipt.is_signed());
}

#[test]
fn a_snapshot_holds_what_its_volumes_held_when_the_last_gate_came_into_force() {
    let mut overwritten = 0;
    for seed in seeds(30) {
        let (mut world, _) = busy_world(seed);
        let mut copies = ["disk", "other"].map(|volume| world.begin_copy(volume, Goal::Instant, None));
        copies.iter().for_each(|copy| await_receipt(&mut world, copy));
        let instant = ["disk", "other"].map(|volume| contents(&mut world, volume));
        let heap_calls = world.data_core_heap_calls();
        while copies
            .iter_mut()
            .filter(|copy| copy.gate.pending_bytes() > 0)
            .map(|copy| world.step_copy(copy).unwrap())
            .count()
            > 0
        {
            run_a_little(&mut world, 150);
        }
        assert_eq!(world.data_core_heap_calls(), heap_calls, "a write that waits has allocated");
        overwritten += usize::from(contents(&mut world, "disk") != instant[0]);
        for (copy, expected) in copies.into_iter().zip(instant) {
            assert!(world.contents_of_copy(&copy) == expected);
            world.end_copy(copy);
        }
        world.finish_all();
    }
    assert!(overwritten > 0, "no write came during a snapshot");
}

#[test]
fn a_write_waits_only_for_its_own_slice_and_not_at_all_once_the_snapshot_is_given_up() {
    let mut world = World::new(1, &config(2, 8));
    let host = world.log_in(HostSpec::iser("t"));
    let mut copy = world.begin_copy("disk", Goal::Instant, Some(1));
    await_receipt(&mut world, &copy);
    world.step_copy(&mut copy).unwrap();
    assert_eq!(world.run(host, Io::read(DISK, 0, BYTES)), Outcome::Good);
    for (offset, is_given_up) in [(5 * MIB, false), (6 * MIB, true)] {
        world.submit(host, [Io::write(DISK, offset.into(), 512)]);
        world.run_for(Duration::from_millis(30));
        assert!(world.take_results(host).is_empty());
        if is_given_up {
            copy.gate.abandon();
        } else {
            world.step_copy(&mut copy).unwrap();
            assert!(matches!(world.step_copy(&mut copy), Ok(Next::At(_))));
        }
        assert_eq!(world.finish(host)[0].1, Outcome::Good);
    }
}

#[test]
fn hosts_read_every_write_after_a_move_and_after_one_that_is_given_up() {
    for seed in seeds(40) {
        let (mut world, hosts) = busy_world(seed);
        let mut copy = world.begin_copy("disk", Goal::Latest, None);
        await_receipt(&mut world, &copy);
        while !copy.copier.is_caught_up() {
            world.step_copy(&mut copy).unwrap();
            run_a_little(&mut world, 200);
        }
        world.pause(&mut copy);
        await_receipt(&mut world, &copy);
        while world.step_copy(&mut copy).unwrap() != Next::Complete {}
        run_a_little(&mut world, 400);
        assert!(world.contents_of_copy(&copy) == contents(&mut world, "disk"));
        if seed.is_multiple_of(4) {
            world.end_copy(copy);
        } else {
            // A read that still went there would find this.
            world.disk("disk", |disk| disk.erase(0..BYTES.into()));
            world.switch_to_copy(copy);
        }
        world.finish_all();
        assert_eq!(world.run(hosts[0], Io::read(DISK, 0, BYTES)), Outcome::Good);
    }
}

#[test]
fn a_pause_that_does_not_end_answers_every_command_and_lets_none_reach_a_disk() {
    for seed in seeds(20) {
        let (mut world, hosts) = busy_world(seed);
        let mut copy = world.begin_copy("disk", Goal::Latest, None);
        world.pause(&mut copy);
        await_receipt(&mut world, &copy);
        while world.step_copy(&mut copy).unwrap() != Next::Complete {}
        let late_host = world.log_in(HostSpec::iser("t"));
        world.submit(late_host, [Io::write(DISK, 0, 512)]);
        world.run_for(Duration::from_secs(9));
        assert!(!world.is_idle(late_host));
        world.run_for(Duration::from_secs(6));
        assert!(matches!(world.take_results(late_host)[..], [(_, outcome)] if outcome != Outcome::Good));
        assert!(world.status().volumes.iter().any(|it| it.name == "disk" && it.state == "offline"));
        assert!(world.contents_of_copy(&copy) == contents(&mut world, "disk"));

        if seed.is_multiple_of(2) {
            world.end_copy(copy);
        } else {
            world.disk("disk", |disk| disk.erase(0..BYTES.into()));
            world.switch_to_copy(copy);
        }
        world.run_for(Duration::from_secs(2));
        for &host in &hosts {
            assert!(world.finish(host).iter().all(|(io, outcome)| *outcome == Outcome::Good || io.lun() == DISK));
        }
        assert_eq!(world.run(hosts[0], Io::read(DISK, 0, BYTES)), Outcome::Good);
    }
}

#[test]
fn a_copy_of_a_disk_that_is_pulled_fails_and_holds_up_nothing_afterwards() {
    for goal in [Goal::Instant, Goal::Latest] {
        let mut world = World::new(1, &config(2, 8));
        let mut copy = world.begin_copy("disk", goal, None);
        world.pause(&mut copy);
        for is_present in [false, true] {
            world.disk("disk", |disk| disk.set_present(is_present));
            world.run_for(Duration::from_secs(2));
        }
        assert!(matches!(world.step_copy(&mut copy), Err(CopyError::Abandoned)));
        world.end_copy(copy);
        let host = world.log_in(HostSpec::iser("t"));
        assert_eq!(world.run(host, Io::write(DISK, 0, 512)), Outcome::Good);
    }
}
