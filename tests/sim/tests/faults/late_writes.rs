//! Writes that have yet to reach the disk's queue when their host goes on by another path.

use std::time::Duration;

use tiderace_sim::{Fault, HostId, HostSpec, Io, Outcome, Protocol, World};

use crate::{BOUND, DISK, KIB, OTHER_DISK, config, each, leave, seconds, writes};

pub const CONTESTED: Io = Io::Write { lun: DISK, offset: 0, len: 4 * KIB, fua: false };

/// The first host has had a write of the contested block waiting behind a limit for a second, and another beside it. Its
/// target `slow` has the same disk as `t`.
fn with_waiting_write(seed: u64, protocol: Protocol) -> (World, [HostId; 2]) {
    let slow = "targets.slow = { luns = { 1 = 'disk' }, allow = 'any', max_iops = 10 }";
    let mut world = World::new(seed, &(config(BOUND, 2, "16MiB") + slow));
    world.patience = seconds(1);
    let hosts = ["slow", "t"].map(|target| world.log_in(HostSpec::new(protocol, target)));
    world.submit(hosts[0], writes(DISK, 2, 20).chain(writes(DISK, 0, 2)));
    world.run_for(seconds(1));
    (world, hosts)
}

#[test]
fn a_dead_paths_waiting_write_never_lands_on_a_newer_one() {
    for (seed, protocol) in each(Protocol::ALL) {
        let (mut world, [old, new]) = with_waiting_write(seed, protocol);
        world.inject(Fault::StallHost(old, seconds(60)));
        assert_eq!(world.run(new, CONTESTED), Outcome::Good);
        world.run_for(seconds(2));
        assert!(world.holds_newest_write("disk", 0), "{protocol:?}");
        assert!(world.holds_newest_write("disk", 4096), "the write beside it has not had its turn");
    }
}

#[test]
fn a_host_that_still_waits_is_asked_to_send_only_the_overtaken_write_again() {
    for (seed, protocol) in each(Protocol::ALL) {
        let (mut world, [old, new]) = with_waiting_write(seed, protocol);
        assert_eq!(world.run(new, CONTESTED), Outcome::Good);
        let failed = Vec::from_iter(world.finish(old).into_iter().filter(|(_, outcome)| *outcome != Outcome::Good));
        assert_eq!(failed, [(CONTESTED, Outcome::Busy)], "{protocol:?}");
        assert_eq!(world.run(old, CONTESTED), Outcome::Good);
        leave(&mut world);
    }
}

/// The first host's write of the contested block has lain unread for over a second, behind writes that go slowly.
pub fn with_unread_write(seed: u64, protocol: Protocol) -> (World, [HostId; 2]) {
    let slow = "targets.slow = { luns = { 1 = 'disk' }, allow = 'any', max_iops = 10 }";
    let mut world = World::new(seed, &(config(BOUND, 1, "1MiB") + slow));
    world.patience = seconds(10);
    let hosts = ["slow", "t"].map(|target| world.log_in(HostSpec::new(protocol, target).depth(64)));
    world.submit(hosts[0], writes(DISK, 2, 50).chain([CONTESTED]));
    world.run_for(Duration::from_millis(1500));
    (world, hosts)
}

#[test]
fn a_write_behind_a_slow_backlog_never_lands_on_a_newer_one() {
    for (seed, protocol) in each(Protocol::ALL) {
        let (mut world, [old, new]) = with_unread_write(seed, protocol);
        assert_eq!(world.run(new, CONTESTED), Outcome::Good);
        assert!(world.finish(old).contains(&(CONTESTED, Outcome::Busy)), "{protocol:?}");
        assert!(world.holds_newest_write("disk", 0));
    }
}

#[test]
fn a_backlog_fails_no_write_of_a_host_that_has_the_volume_to_itself() {
    for (seed, protocol) in each(Protocol::ALL) {
        let (mut world, [only, _]) = with_unread_write(seed, protocol);
        assert!(world.finish(only).iter().all(|(_, outcome)| *outcome == Outcome::Good), "{protocol:?}");
    }
}

#[test]
fn a_write_that_lay_unread_behind_a_stalled_one_must_be_sent_again() {
    for (seed, protocol) in each([Protocol::IscsiTcp, Protocol::Iser]) {
        // A stuck disk's data gives way too soon. A target's limit holds all its volumes alike, so this data does not.
        let slow = "targets.slow = { luns = { 1 = 'disk', 2 = 'other' }, allow = 'any', max_iops = 10 }";
        let mut world = World::new(seed, &(config(BOUND, 1, "1MiB") + slow));
        world.patience = seconds(2);
        let [old, new] = ["slow", "t"].map(|target| world.log_in(HostSpec::new(protocol, target).depth(64)));
        world.submit(old, writes(OTHER_DISK, 0, 40).chain([CONTESTED]));
        world.run_for(Duration::from_millis(1100));
        assert_eq!(world.run(new, CONTESTED), Outcome::Good);
        assert!(world.finish(old).contains(&(CONTESTED, Outcome::Busy)), "{protocol:?}");
        assert!(world.holds_newest_write("disk", 0));
        assert_eq!(world.run(old, CONTESTED), Outcome::Good);
    }
}
