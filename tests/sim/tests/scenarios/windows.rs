//! A long command keeps several chunks with its host and its disk, given a pool that has them to spare.

use std::time::Duration;

use tiderace_reactor::Errno;
use tiderace_sim::{Fault, HostId, HostSpec, Io, Manage, OpKind, Outcome, Protocol, Workload, World, seeds};

use crate::{DISK, KIB, MIB, RAM, assert_all_is_back, config, workload};

const READ_CHUNKS: u64 = 4;
const WRITE_CHUNKS: u32 = 8;

fn roomy_world(seed: u64) -> World {
    World::new(seed, &config(1, 9).replace(r#"pool = "1MiB""#, r#"pool = "8MiB""#))
}

/// Every protocol, and the settings under which PDUs and bursts end anywhere in a chunk.
fn hosts() -> Vec<HostSpec> {
    let mut hosts = Vec::from(Protocol::ALL.map(|protocol| HostSpec::new(protocol, "t")));
    let checked = HostSpec::tcp("t").key("HeaderDigest", "CRC32C").key("DataDigest", "CRC32C");
    hosts.push(checked.key("MaxBurstLength", 200_000).key("FirstBurstLength", 40_000));
    hosts.push(HostSpec { digests: true, ..HostSpec::new(Protocol::NvmeTcp, "t") });
    hosts
}

fn with_each_host(seed_count: u64, scenario: impl Fn(&mut World, HostId, &HostSpec)) {
    for seed in seeds(seed_count) {
        for spec in hosts() {
            let mut world = roomy_world(seed);
            let before = world.resources();
            let host = world.log_in(spec.clone());
            scenario(&mut world, host, &spec);
            world.log_out_all();
            assert_all_is_back(&mut world, before);
        }
    }
}

fn buffers_in_use(world: &mut World) -> u32 {
    world.status().cores[0].pool.as_ref().unwrap().stats.in_use
}

#[test]
fn a_long_read_has_a_window_in_the_disk_and_no_more() {
    with_each_host(1, |world, host, spec| {
        assert_eq!(world.run(host, Io::write(DISK, 0, 3 * MIB)), Outcome::Good);
        world.disk("disk", |disk| disk.stuck = true);
        world.submit(host, [Io::read(DISK, 512, 3 * MIB)]);
        world.settle();
        assert_eq!(world.disk("disk", |disk| disk.counters.reads), READ_CHUNKS, "{spec:?}");
        world.disk("disk", |disk| disk.stuck = false);
        assert_eq!(world.finish_all(), 1);
    });
}

/// RAM gives each buffer back at once, so all that are in use wait for the host.
#[test]
fn a_long_write_asks_its_host_for_a_window_and_no_more() {
    with_each_host(1, |world, host, spec| {
        let mut most = 0;
        for _ in 0..4 {
            world.submit(host, [Io::write(RAM, 0, 8 * MIB)]);
            while !world.is_idle(host) {
                most = most.max(buffers_in_use(world));
            }
        }
        assert_eq!(world.finish_all(), 4);
        assert!((WRITE_CHUNKS / 2..=WRITE_CHUNKS).contains(&most), "{most} buffers for {spec:?}");
    });
}

#[test]
fn windows_of_many_commands_share_the_pool() {
    with_each_host(2, |world, host, _| {
        world.disk("disk", |disk| disk.short_percent = 20);
        world.submit_workload(host, &Workload { span: (9 * MIB).into(), ..workload(24, 2 * MIB) });
        assert_eq!(world.finish_all(), 24);
    });
}

#[test]
fn one_chunk_that_fails_fails_its_command_and_no_other() {
    with_each_host(3, |world, host, spec| {
        let read = Io::read(DISK, 0, 2 * MIB);
        let write = Io::write(DISK, 0, 2 * MIB);
        for (kind, io) in [(OpKind::Read, read), (OpKind::Write, write)] {
            world.disk("disk", |disk| disk.fail_next(kind, Errno::IO));
            assert!(matches!(world.run(host, io), Outcome::CheckCondition(_)), "{spec:?}");
            assert_eq!([write, read].map(|io| world.run(host, io)), [Outcome::Good; 2]);
        }
    });
}

#[test]
fn a_window_that_is_aborted_or_cut_off_gives_its_buffers_back() {
    for seed in seeds(4) {
        for spec in hosts() {
            let mut world = roomy_world(seed);
            world.patience = Duration::from_secs(30);
            let before = world.resources();
            let host = world.log_in(spec.recovering(Duration::from_secs(10)));
            for fault in [Fault::Manage(host, Manage::ResetLun(DISK)), Fault::HangUp(host)] {
                world.submit(host, [Io::write(DISK, 0, 4 * MIB), Io::read(DISK, (4 * MIB).into(), 4 * MIB - KIB)]);
                world.run_until("both are under way", |world| {
                    let counters = world.disk("disk", |disk| std::mem::take(&mut disk.counters));
                    counters.writes > 0
                });
                world.inject(fault);
                world.finish(host);
            }
            assert_eq!(world.run(host, Io::read(DISK, 0, 8 * MIB)), Outcome::Good);
            world.log_out_all();
            assert_all_is_back(&mut world, before);
        }
    }
}

#[test]
fn a_window_whose_data_comes_during_an_outage_is_written_afterwards() {
    with_each_host(2, |world, host, spec| {
        world.patience = Duration::from_secs(5);
        assert_eq!(world.run(host, Io::Flush { lun: DISK }), Outcome::Good);
        // Hosts wait only for a disk that can have lost no write.
        world.submit(host, [Io::Write { lun: DISK, offset: 0, len: 4 * MIB, fua: true }]);
        world.run_until("the first data", |world| world.disk("disk", |disk| disk.counters.writes) > 0);
        // It has been asked for a window, which it sends once the volume is offline.
        world.inject(Fault::StallHost(host, Duration::from_secs(2)));
        world.run_for(Duration::from_millis(10));
        world.inject(Fault::PullDisk("disk"));
        world.run_for(Duration::from_secs(3));
        let is_held = !world.is_idle(host);
        // A card sends the data by itself, so the write may have ended before the disk was pulled.
        assert!(is_held || Protocol::RDMA.contains(&spec.protocol), "{spec:?}");
        world.inject(Fault::ReturnDisk("disk"));
        assert_eq!(world.finish_all(), 1);
        world.run_for(Duration::from_secs(2));
        // The first takes a SCSI host's unit attention.
        world.run(host, Io::read(DISK, 0, 512));
        assert_eq!(world.run(host, Io::read(DISK, 0, 4 * MIB)), Outcome::Good);
    });
}
