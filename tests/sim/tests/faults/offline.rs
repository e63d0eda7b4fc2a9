//! What hosts get while a volume is offline.

use tiderace_reactor::Errno;
use tiderace_sim::{Capsule, Fault, OpKind, field};
use tiderace_test_initiator::Sense;

use super::*;

const COMMANDS: [Io; 4] = [
    Io::Read { lun: DISK, offset: 0, len: 4 * KIB },
    Io::Write { lun: DISK, offset: 8192, len: 4 * KIB, fua: true },
    Io::Write { lun: DISK, offset: 1 << 19, len: 256 * KIB, fua: false },
    Io::Flush { lun: DISK },
];

/// After a flush, without which a disk may hold writes from before it was opened.
fn pull_flushed(world: &mut World, host: HostId) {
    assert_eq!(world.run(host, Io::Flush { lun: DISK }), Outcome::Good);
    pull(world);
}

fn pull(world: &mut World) {
    world.inject(Fault::PullDisk("disk"));
    await_that(world, seconds(2), |status| disk_of(status).state == "offline");
}

/// The ANA state of the disk's namespace.
fn path_state(world: &mut World, host: HostId) -> u64 {
    let log = Capsule::new(0x02, &[(40, 0x0c), (42, 30)]).reading(124);
    field(&world.ask(host, 0, log).data, 16 + 36 + 16, 1)
}

/// Sends it again after the unit attention of a disk that has returned.
fn outcome(world: &mut World, host: HostId, io: Io) -> Outcome {
    match world.run(host, io) {
        Outcome::CheckCondition(Sense::POWER_ON) => world.run(host, io),
        outcome => outcome,
    }
}

#[test]
fn commands_are_held_for_a_disk_that_returns_soon_and_other_luns_go_on() {
    for (seed, protocol) in each(Protocol::ALL) {
        let mut world = world(seed, Profile::Rxe, 2);
        let host = world.log_in(HostSpec::new(protocol, "t"));
        pull_flushed(&mut world, host);
        world.submit(host, COMMANDS.into_iter().chain([Io::write(OTHER_DISK, 0, 512)]));
        world.run_for(seconds(3));
        assert_eq!(world.take_results(host), [(Io::write(OTHER_DISK, 0, 512), Outcome::Good)]);
        world.inject(Fault::ReturnDisk("disk"));
        finish_within(&mut world, Duration::from_millis(1100), host);
        assert_eq!(outcome(&mut world, host, Io::read(DISK, 0, 1024 * KIB)), Outcome::Good);
        leave(&mut world);
    }
}

#[test]
fn hosts_are_told_to_wait_until_offline_timeout_and_then_get_errors() {
    for (seed, protocol) in each(Protocol::ALL) {
        let mut world = world(seed, Profile::Rxe, 2);
        world.patience = seconds(6);
        let (host, is_nvme) = (world.log_in(HostSpec::new(protocol, "t")), protocol.is_nvme());
        pull_flushed(&mut world, host);
        // The simulated host shows an inaccessible path by SCSI's sense for a standby one.
        let wait = if is_nvme { Outcome::CheckCondition(Sense(0x02, 0x04, 0x0b)) } else { Outcome::Busy };
        assert_eq!(COMMANDS.map(|io| world.run(host, io)), [wait; 4]);
        world.run_for(seconds(90));
        assert_eq!(world.run(host, COMMANDS[0]), wait);
        assert!(!is_nvme || path_state(&mut world, host) == 3);
        world.run_for(seconds(5));
        assert!(!is_nvme || path_state(&mut world, host) == 1);
        assert_eq!(COMMANDS.map(|io| world.run(host, io)), [Outcome::CheckCondition(Sense(0x02, 0x04, 0x00)); 4]);
        world.heal();
        leave(&mut world);
    }
}

#[test]
fn nobody_waits_for_a_disk_that_may_have_gone_with_unflushed_writes() {
    for ((seed, protocol), is_written) in each(Protocol::ALL).flat_map(|case| [(case, false), (case, true)]) {
        let mut world = world(seed, Profile::Rxe, 2);
        let host = world.log_in(HostSpec::new(protocol, "t"));
        if is_written {
            assert_eq!(
                [Io::Flush { lun: DISK }, Io::write(DISK, 0, 512)].map(|io| world.run(host, io)),
                [Outcome::Good; 2]
            );
        }
        pull(&mut world);
        assert_eq!(world.run(host, Io::Flush { lun: DISK }), Outcome::CheckCondition(Sense(0x02, 0x04, 0x00)));
    }
}

#[test]
fn a_held_write_of_a_lost_path_never_lands_on_a_newer_one() {
    for (seed, protocol) in each(Protocol::ALL) {
        let mut world = world(seed, Profile::Rxe, 2);
        let [old, new] = [(); 2].map(|()| world.log_in(HostSpec::new(protocol, "t")));
        pull_flushed(&mut world, old);
        for host in [old, new] {
            world.submit(host, writes(DISK, 0, 1));
            world.run_for(seconds(1));
        }
        world.inject(Fault::ReturnDisk("disk"));
        finish_within(&mut world, seconds(2), new);
        world.run_for(seconds(1));
        assert!(world.holds_newest_write("disk", 0), "{protocol:?}");
    }
}

#[test]
fn a_flush_that_is_held_for_a_pulled_disk_fails_if_that_disk_then_loses_data() {
    for (seed, protocol) in each(Protocol::ALL) {
        let mut world = world(seed, Profile::Rxe, 2);
        let [first, second] = [(); 2].map(|()| world.log_in(HostSpec::new(protocol, "t")));
        world.inject(Fault::StickDisk("disk"));
        world.submit(first, [Io::Flush { lun: DISK }]);
        world.settle();
        world.inject(Fault::PullDisk("disk"));
        await_that(&mut world, seconds(2), |status| disk_of(status).state == "offline");
        world.submit(second, [Io::Flush { lun: DISK }]);
        world.run_for(seconds(2));
        assert!(!world.is_idle(second), "{protocol:?}");
        world.inject(Fault::FailDisk("disk", OpKind::Flush, Errno::IO));
        world.inject(Fault::FreeDisk("disk"));
        world.inject(Fault::ReturnDisk("disk"));
        world.run_for(seconds(2));
        assert!([first, second].iter().all(|&host| world.finish(host)[0].1 != Outcome::Good), "{protocol:?}");
    }
}

/// Worlds without hosts, at each of the steps by which a disk that has just been opened reaches the cores.
fn while_the_disk_returns(config: &str) -> impl Iterator<Item = World> {
    seeds(16).flat_map(|seed| (0..12).map(move |steps| (seed, steps))).map(move |(seed, steps)| {
        let mut world = World::new(seed, config);
        pull(&mut world);
        world.run_within(seconds(1), "the closing", |world| !world.disk("disk", |disk| disk.is_open()));
        world.inject(Fault::ReturnDisk("disk"));
        world.run_within(seconds(2), "the opening", |world| world.disk("disk", |disk| disk.is_open()));
        world.run_steps(steps, seconds(1));
        world
    })
}

#[test]
fn a_stop_while_a_disk_returns_succeeds_and_closes_it() {
    let writable = config(BOUND, 2, "16MiB");
    for config in [writable.replace("\"disk.img\"", "\"disk.img\", read_only = true"), writable] {
        for mut world in while_the_disk_returns(&config) {
            assert_eq!(world.stop(), Ok(()));
            assert!(!world.disk("disk", |disk| disk.is_open()));
        }
    }
}

#[test]
fn a_disk_whose_cache_is_turned_off_while_it_returns_is_served() {
    let config = config(BOUND, 2, "16MiB");
    for mut world in while_the_disk_returns(&config) {
        world.apply(&config.replace("\"disk.img\"", "\"disk.img\", write_cache = false"));
        await_that(&mut world, seconds(1), |status| disk_of(status).state == "online");
        for host in [(); 2].map(|()| world.log_in(HostSpec::iser("t"))) {
            assert_eq!(outcome(&mut world, host, Io::write(DISK, 0, 512)), Outcome::Good);
        }
    }
}
