//! What reaches a disk, and what a host hears of the disk's answers.

use tiderace_reactor::Errno;
use tiderace_sim::{HostId, HostSpec, Io, OpKind, Outcome, Protocol, Workload, World, seeds};
use tiderace_test_initiator::Sense;

use crate::{DISK, KIB, MIB, assert_all_is_back, config, workload};

const FLUSH: Io = Io::Flush { lun: DISK };
const READ_ERROR: Outcome = Outcome::CheckCondition(Sense(0x03, 0x11, 0x00));
const WRITE_ERROR: Outcome = Outcome::CheckCondition(Sense(0x03, 0x0c, 0x00));
const NO_SPACE: Outcome = Outcome::CheckCondition(Sense(0x07, 0x27, 0x07));

/// Runs a scenario over each protocol, with a host on each of two cores.
fn with_two_hosts(scenario: impl Fn(&mut World, [HostId; 2])) {
    for (seed, protocol) in seeds(8).flat_map(|seed| Protocol::ALL.map(|protocol| (seed, protocol))) {
        let mut world = World::new(seed, &config(2, 1));
        let before = world.resources();
        let hosts = [(); 2].map(|()| world.log_in(HostSpec::new(protocol, "t")));
        let mut cores = Vec::from_iter(world.status().connections.iter().map(|connection| connection.core));
        cores.dedup();
        assert_eq!(cores, [0, 1]);
        scenario(&mut world, hosts);
        world.log_out_all();
        assert_all_is_back(&mut world, before);
    }
}

#[test]
fn a_fua_write_is_durable_when_answered_and_a_plain_one_after_a_flush() {
    with_two_hosts(|world, [host, other]| {
        let (plain, fua) =
            (Io::write(DISK, 0, 4 * KIB), Io::Write { lun: DISK, offset: 8192, len: 300 * KIB, fua: true });
        let durable = |world: &mut World| [plain, fua].map(|io| world.disk("disk", |disk| disk.is_durable(io.bytes())));
        world.disk("disk", |disk| disk.short_percent = 50);
        assert_eq!([plain, fua].map(|io| world.run(host, io)), [Outcome::Good; 2]);
        assert_eq!(durable(world), [false, true]);
        assert_eq!(world.run(other, FLUSH), Outcome::Good);
        assert_eq!(durable(world), [true, true]);
    });
}

#[test]
fn flushes_that_come_during_a_flush_share_the_next_one() {
    with_two_hosts(|world, [host, _]| {
        world.disk("disk", |disk| disk.stuck = true);
        for count in [1, 8] {
            world.submit(host, vec![FLUSH; count]);
            world.settle();
        }
        assert_eq!(world.take_results(host), []);
        world.disk("disk", |disk| disk.stuck = false);
        assert_eq!(world.finish_all(), 9);
        assert_eq!(world.disk("disk", |disk| disk.counters.flushes), 2);
    });
}

#[test]
fn short_transfers_are_carried_on_to_their_end() {
    with_two_hosts(|world, hosts| {
        world.disk("disk", |disk| disk.short_percent = 70);
        for host in hosts {
            world.submit_workload(host, &Workload { luns: vec![DISK], ..workload(20, 256 * KIB) });
        }
        assert_eq!(world.finish_all(), 40);
        assert_eq!(world.run(hosts[0], Io::read(DISK, 0, MIB)), Outcome::Good);
        assert!(world.disk("disk", |disk| disk.counters.short_transfers) > 0);
    });
}

#[test]
fn a_disk_error_fails_one_command_with_its_sense() {
    with_two_hosts(|world, [host, _]| {
        for len in [512, 400 * KIB] {
            let (read, write) = (Io::read(DISK, 0, len), Io::write(DISK, 0, len));
            for (kind, errno, io, outcome) in [
                (OpKind::Write, Errno::NOSPC, write, NO_SPACE),
                (OpKind::Write, Errno::IO, write, WRITE_ERROR),
                (OpKind::Read, Errno::IO, read, READ_ERROR),
                (OpKind::Write, Errno::AGAIN, write, Outcome::Good),
            ] {
                world.disk("disk", |disk| disk.fail_next(kind, errno));
                assert_eq!(world.run(host, io), outcome, "{errno}");
                assert_eq!([read, write, read].map(|io| world.run(host, io)), [Outcome::Good; 3]);
            }
        }
    });
}

#[test]
fn after_a_failed_flush_every_flush_fails_on_every_core() {
    with_two_hosts(|world, [host, other]| {
        assert_eq!(world.run(host, FLUSH), Outcome::Good);
        world.disk("disk", |disk| disk.fail_next(OpKind::Flush, Errno::IO));
        assert_eq!([host, host, other].map(|host| world.run(host, FLUSH)), [WRITE_ERROR; 3]);
        assert_eq!(world.run(other, Io::read(DISK, 0, 512)), Outcome::Good);
    });
}

#[test]
fn a_write_waits_for_an_overlapping_one_of_another_core_and_its_neighbour_does_not() {
    with_two_hosts(|world, [first, second]| {
        world.disk("disk", |disk| disk.stuck = true);
        world.submit(first, [Io::write(DISK, 0, 4 * KIB)]);
        world.settle();
        world.submit(second, [Io::write(DISK, 3584, 4 * KIB), Io::write(DISK, 8192, 4 * KIB)]);
        world.settle();
        assert_eq!(world.disk("disk", |disk| disk.counters.writes), 2);
        assert_eq!(world.status().cores[1].counters.fenced_writes, 1);
        world.disk("disk", |disk| disk.stuck = false);
        assert_eq!(world.finish_all(), 3);
        assert_eq!(world.run(first, Io::read(DISK, 0, 16 * KIB)), Outcome::Good);
    });
}

/// The disk itself fails the run if they are.
#[test]
fn racing_writes_from_two_cores_are_never_in_the_disk_together() {
    with_two_hosts(|world, hosts| {
        world.disk("disk", |disk| disk.short_percent = 20);
        for host in hosts {
            world.submit_workload(host, &Workload { luns: vec![DISK], span: 32 << 10, ..workload(100, 16 * KIB) });
        }
        assert_eq!(world.finish_all(), 200);
        assert!(world.status().cores.iter().any(|core| core.counters.fenced_writes > 0));
    });
}
