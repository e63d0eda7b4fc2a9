//! Disks that stick, fail or are pulled, and the range locks that keep old writes off new ones.

use tiderace_reactor::Errno;
use tiderace_sim::{Fault, Manage, OpKind, Recovery};
use tiderace_test_initiator::Sense;

use super::*;

const FLUSH: Io = Io::Flush { lun: DISK };
const WRITE_ERROR: Outcome = Outcome::CheckCondition(Sense(0x03, 0x0c, 0x00));

fn stick_a_write(world: &mut World, host: HostId) {
    world.inject(Fault::StickDisk("disk"));
    world.submit(host, writes(DISK, 0, 1));
    world.settle();
}

/// The host has sent the stuck write again.
fn assert_the_retry_waits_and_lands_last(world: &mut World, host: HostId) {
    world.settle();
    let counters = disk_of(&world.status()).counters;
    assert_eq!((counters.orphaned_writes, counters.held_writes, counters.requests_in_disk), (1, 1, 1));
    world.heal();
    finish_within(world, seconds(1), host);
    assert!(world.holds_newest_write("disk", 0));
    leave(world);
}

#[test]
fn the_same_initiator_logs_in_again_by_any_path_while_its_old_write_is_stuck() {
    for (seed, protocol) in each(Protocol::ALL) {
        let mut world = world(seed, Profile::Rxe, 2);
        let spec = HostSpec::new(protocol.kin()[0], "t");
        let recovery = Some(Recovery { timeout: seconds(30), paths: vec![(protocol, spec.address)] });
        let host = world.log_in(HostSpec { recovery, ..spec });
        stick_a_write(&mut world, host);
        world.inject(Fault::PowerLoss(host, Duration::ZERO));
        world.run_within(Duration::from_millis(100), "the new login", |world| world.is_logged_in(host));
        assert_eq!(world.status().connections.last().map(|connection| connection.core), Some(1));
        if !protocol.replaces_sessions() {
            world.run_for(seconds(6));
        }
        assert_the_retry_waits_and_lands_last(&mut world, host);
    }
}

#[test]
fn a_reset_is_answered_while_a_write_is_stuck_and_that_write_never_lands_on_a_newer() {
    for (seed, protocol) in each(Protocol::SCSI) {
        let mut world = world(seed, Profile::Rxe, 2);
        let host = world.log_in(patient(protocol));
        stick_a_write(&mut world, host);
        world.inject(Fault::Manage(host, Manage::ResetLun(DISK)));
        world.run_until("the reset", |world| world.managed(host) == 1);
        world.run_for(Duration::from_millis(500));
        assert_the_retry_waits_and_lands_last(&mut world, host);
    }
}

#[test]
fn a_write_that_waits_beyond_the_claim_slots_is_not_overtaken_by_its_retry_on_another_core() {
    for (seed, protocol) in each(Protocol::ALL) {
        let mut world = world(seed, Profile::Rxe, 2);
        let [first, other_core, second] = [(); 3].map(|()| world.log_in(HostSpec::new(protocol, "t").depth(113)));
        world.inject(Fault::StickDisk("disk"));
        for (host, first_block, count) in [(first, 1, 64), (second, 65, 64), (second, 0, 1), (other_core, 0, 1)] {
            world.submit(host, writes(DISK, first_block, count));
            world.settle();
        }
        let status = world.status();
        assert_eq!(Vec::from_iter(status.cores.iter().map(|core| core.counters.requests_in_disk)), [128, 0]);
        assert_eq!(status.cores[1].counters.held_writes, 1);
        world.heal();
        assert_eq!(world.finish_all(), 130);
        assert!(world.holds_newest_write("disk", 0));
    }
}

#[test]
fn with_a_disk_that_never_answers_status_and_shutdown_are_on_time() {
    for (seed, protocol) in each(Protocol::ALL) {
        let mut world = world(seed, Profile::Rxe, 2);
        let host = world.log_in(HostSpec::new(protocol, "t"));
        assert_eq!(world.run(host, Io::write(OTHER_DISK, 0, 512)), Outcome::Good);
        stick_a_write(&mut world, host);
        world.run_for(seconds(30));
        let status = world.status();
        assert!(disk_of(&status).counters.stuck && status.cores.iter().all(|core| core.responding));
        let complaint = world.stop().unwrap_err();
        assert!(complaint.contains("still holding I/O of volume disk") && !complaint.contains("other"), "{complaint}");
        assert!(world.disk("other", |disk| disk.is_durable(0..512)));
    }
}

#[test]
fn a_stop_names_a_disk_that_holds_only_a_read_and_closes_the_others() {
    for seed in seeds(4) {
        let config = config(BOUND, 2, "16MiB").replace("\"disk.img\"", "\"disk.img\", read_only = true");
        let mut world = World::new(seed, &config);
        let host = world.log_in(HostSpec::iser("t"));
        world.inject(Fault::StickDisk("disk"));
        world.submit(host, [Io::read(DISK, 0, 512)]);
        world.settle();
        assert!(world.stop().unwrap_err().contains("still holding I/O of volume disk"));
        assert!(!world.disk("other", |disk| disk.is_open()));
    }
}

#[test]
fn a_stuck_volume_leaves_window_places_for_the_same_sessions_other_luns() {
    let stuck = [Io::read(DISK, 0, 256 * KIB), Io::write(DISK, 0, 256 * KIB), Io::write(DISK, 0, 4 * KIB), FLUSH];
    for ((seed, protocol), io) in each(Protocol::SCSI).flat_map(|case| stuck.map(|io| (case, io))) {
        let port = "ports.p.queue_depth = 64\nports.p.listen";
        let mut world = World::new(seed, &config(BOUND, 1, "16MiB").replace("listen", port));
        let host = world.log_in(HostSpec::new(protocol, "t").depth(113));
        world.inject(Fault::StickDisk("disk"));
        let others = [Io::write(OTHER_DISK, 0, 256 * KIB), Io::Flush { lun: OTHER_DISK }, Io::write(RAM, 0, 256 * KIB)];
        world.submit(host, [io; 64].into_iter().chain(others));
        world.run_for(Duration::from_millis(90));
        assert_eq!(world.take_results(host), [], "the window is full");
        world.run_for(Duration::from_millis(400));
        // Those that lay unread behind the stuck volume's data are to be sent again.
        let mut results = world.take_results(host);
        world.submit(host, others.into_iter().filter(|&other| results.contains(&(other, Outcome::Busy))));
        world.run_for(Duration::from_millis(100));
        results.extend(world.take_results(host));
        assert!(others.iter().all(|&other| results.contains(&(other, Outcome::Good))), "{io:?}: {results:?}");
        world.heal();
        world.finish(host);
        leave(&mut world);
    }
}

fn two_cores_on_the_page_cache(seed: u64, protocol: Protocol) -> (World, [HostId; 2]) {
    let mut world =
        World::with_options(seed, &config(BOUND, 2, "16MiB"), Options { direct: false, ..Options::default() });
    let hosts = [(); 2].map(|()| world.log_in(HostSpec::new(protocol, "t")));
    (world, hosts)
}

#[test]
fn without_direct_io_a_fua_write_makes_later_flushes_fail_only_if_its_sync_has_failed() {
    const FUA: Io = Io::Write { lun: DISK, offset: 0, len: 512, fua: true };
    for (seed, protocol) in each(Protocol::ALL) {
        let (mut world, hosts) = two_cores_on_the_page_cache(seed, protocol);
        world.inject(Fault::FailDisk("disk", OpKind::Write, Errno::NOSPC));
        assert_ne!(world.run(hosts[0], FUA), Outcome::Good);
        assert_eq!([FLUSH, FUA].map(|io| world.run(hosts[1], io)), [Outcome::Good; 2]);
        assert!(world.disk("disk", |disk| disk.is_durable(0..512)));
        assert_eq!(disk_of(&world.status()).state, "online");

        world.inject(Fault::FailDisk("disk", OpKind::Flush, Errno::IO));
        assert_eq!(world.run(hosts[0], FUA), WRITE_ERROR);
        assert_eq!(hosts.map(|host| world.run(host, FLUSH)), [WRITE_ERROR; 2]);
        assert_eq!(disk_of(&world.status()).state, "flush_failed");
        assert_eq!(world.run(hosts[1], FUA), Outcome::Good);
    }
}

#[test]
fn without_direct_io_a_fua_write_fails_with_its_flush_also_once_the_volume_is_offline() {
    for (seed, protocol) in each(Protocol::ALL) {
        let (mut world, [host, _]) = two_cores_on_the_page_cache(seed, protocol);
        world.submit(host, [Io::Write { lun: DISK, offset: 0, len: 512, fua: true }]);
        world.run_until("the flush", |world| world.disk("disk", |disk| disk.counters.flushes) == 1);
        world.inject(Fault::StickDisk("disk"));
        world.inject(Fault::FailDisk("disk", OpKind::Flush, Errno::IO));
        world.inject(Fault::PullDisk("disk"));
        await_that(&mut world, seconds(2), |status| disk_of(status).state == "offline");
        assert!(!world.is_idle(host), "the flush has ended too soon");
        world.inject(Fault::FreeDisk("disk"));
        assert_ne!(world.finish(host)[0].1, Outcome::Good, "{protocol:?}");
    }
}

#[test]
fn without_direct_io_a_flush_that_races_a_failing_one_on_another_core_fails_too() {
    for (seed, protocol) in each(Protocol::ALL) {
        let (mut world, hosts) = two_cores_on_the_page_cache(seed, protocol);
        world.inject(Fault::StickDisk("disk"));
        hosts.into_iter().for_each(|host| world.submit(host, [FLUSH]));
        world.settle();
        assert_eq!(world.disk("disk", |disk| disk.counters.flushes), 1);
        world.inject(Fault::FailDisk("disk", OpKind::Flush, Errno::IO));
        world.inject(Fault::FreeDisk("disk"));
        assert_eq!(hosts.map(|host| world.finish(host)[0].1), [WRITE_ERROR; 2]);
    }
}

#[test]
fn a_pulled_disk_goes_offline_is_closed_and_serves_again() {
    for (seed, protocol) in each(Protocol::ALL) {
        let mut world = world(seed, Profile::Rxe, 2);
        let [host, bystander] = [(); 2].map(|()| world.log_in(patient(protocol)));
        assert_eq!(world.run(host, Io::write(DISK, 8192, 4 * KIB)), Outcome::Good);
        stick_a_write(&mut world, host);
        world.inject(Fault::PullDisk("disk"));
        let status = await_that(&mut world, seconds(2), |status| disk_of(status).state == "offline");
        assert_eq!(disk_of(&status).waits_for, Some("its requests to leave the disk"));
        assert!(world.disk("disk", |disk| disk.is_open()));
        world.inject(Fault::FreeDisk("disk"));
        world.run_until("closing the disk", |world| !world.disk("disk", |disk| disk.is_open()));
        assert_eq!(world.run(bystander, Io::write(OTHER_DISK, 0, 512)), Outcome::Good);

        world.inject(Fault::ReturnDisk("disk"));
        finish_within(&mut world, seconds(2), host);
        assert_eq!((world.run(host, Io::read(DISK, 0, 16 * KIB)), world.reconnects(host)), (Outcome::Good, 0));
        leave(&mut world);
    }
}

#[test]
fn a_stuck_volume_leaves_buffers_though_it_has_both_asked_and_unasked_data() {
    for ((seed, protocol), reads) in each(Protocol::ALL).flat_map(|case| [(case, 0), (case, 8)]) {
        let mut world = World::new(seed, &config(BOUND, 1, "1MiB"));
        let hosts = [(); 2].map(|()| world.log_in(HostSpec::new(protocol, "t").depth(113)));
        world.inject(Fault::StickDisk("disk"));
        for (io, count) in [(Io::read(DISK, 0, 256 * KIB), reads), (Io::write(DISK, 0, 256 * KIB), 16)] {
            world.submit(hosts[0], vec![io; count]);
            world.run_for(seconds(2));
        }
        world.take_results(hosts[0]);
        for (host, lun) in hosts.into_iter().flat_map(|host| [(host, OTHER_DISK), (host, RAM)]) {
            for io in [Io::write(lun, 0, 256 * KIB), Io::read(lun, 0, 256 * KIB)] {
                world.submit(host, [io]);
                world.run_for(Duration::from_millis(100));
                assert_eq!(world.take_results(host), [(io, Outcome::Good)]);
            }
        }
    }
}
