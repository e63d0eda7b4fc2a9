//! What an NVMe controller says of itself, and how its state changes.

use std::time::Duration;

use tiderace_reactor::Errno;
use tiderace_sim::{Capsule, Fault, HostId, HostSpec, Io, OpKind, Outcome, Protocol, World, field, seeds};

use crate::{DISK, KIB, RAM, assert_all_is_back, config};

const SECOND: Duration = Duration::from_secs(1);
const ENABLED: u64 = 0x0046_0001;
const EVENT_REQUEST: u8 = 0x0c;

/// Runs a scenario over both transports, with one host.
pub fn with_controller(scenario: impl Fn(&mut World, HostId)) {
    for (seed, protocol) in seeds(3).flat_map(|seed| Protocol::NVME.map(|protocol| (seed, protocol))) {
        let mut world = World::new(seed, &config(2, 1));
        let before = world.resources();
        let host = world.log_in(HostSpec::new(protocol, "t"));
        scenario(&mut world, host);
        world.heal();
        world.log_out_all();
        assert_all_is_back(&mut world, before);
    }
}

pub fn log(page: u64, offset: u64, len: usize) -> Capsule {
    Capsule::new(0x02, &[(4, u32::MAX.into()), (40, page), (42, len as u64 / 4 - 1), (48, offset)]).reading(len)
}

pub fn identify(structure: u64, nsid: u64) -> Capsule {
    Capsule::new(0x06, &[(4, nsid), (40, structure)]).reading(4096)
}

fn set_feature(feature: u64, value: u64) -> Capsule {
    Capsule::new(0x09, &[(40, feature), (44, value)])
}

fn controller_status(world: &mut World, host: HostId) -> u64 {
    world.ask(host, 0, Capsule::get_property(0x1c)).result
}

#[test]
fn a_host_sees_only_its_namespaces_and_a_write_cache_even_where_none_has_it() {
    let masked = "{ volume = 'disk', nsid = 9, allow = 'nqn.2026-12.local.sim:host1' }";
    let mut world = World::new(seeds(1).start, &config(1, 1).replace("1 = \"disk\"", &format!("1 = {masked}")));
    for (nsids, blocks, status) in [([1, 0], 0, 0x0b), ([1, 9], 2048, 0)] {
        let host = world.log_in(HostSpec::new(Protocol::NvmeTcp, "t"));
        let list = world.ask(host, 0, identify(2, 0)).data;
        assert_eq!([0, 4].map(|at| field(&list, at, 4)), nsids);
        assert_eq!(world.ask(host, 0, identify(1, 0)).data[525] & 1, 1);
        assert_eq!(field(&world.ask(host, 0, identify(0, 9)).data, 0, 8), blocks);
        assert_eq!(world.ask(host, 1, Capsule::new(0x02, &[(4, 9)]).reading(512)).status, status);
    }
}

#[test]
fn the_health_and_error_logs_count_what_has_happened() {
    with_controller(|world, host| {
        world.inject(Fault::FailDisk("disk", OpKind::Read, Errno::IO));
        for io in [Io::read(DISK, 0, 512), Io::write(RAM, 0, 1000 * KIB), Io::read(RAM, 0, 512), Io::read(DISK, 0, 512)]
        {
            world.run(host, io);
        }
        assert_eq!(world.ask(host, 0, log(0x42, 0, 512)).status, 0x109);
        let health = world.ask(host, 0, log(2, 0, 512)).data;
        assert_eq!([32, 48, 64, 80, 160, 176].map(|at| field(&health, at, 8)), [1, 2, 2, 1, 1, 2]);
        let errors = world.ask(host, 0, log(1, 0, 192)).data;
        let entry = |at| (field(&errors, at, 8), field(&errors, at + 8, 2), field(&errors, at + 12, 2) >> 1 & 0x7ff);
        assert_eq!([0, 64, 128].map(entry), [(2, 0, 0x109), (1, 1, 0x281), (0, 0, 0)]);
    });
}

#[test]
fn a_log_that_is_asked_beyond_its_end_is_padded_with_zeroes() {
    with_controller(|world, host| {
        world.run(host, Io::write(DISK, 0, 512 * KIB));
        let page = world.ask(host, 0, log(5, 1024, 300 << 10)).data;
        assert_eq!([page[0], page[4], page[8], page[12]], [1, 3, 1, 0]);
        assert!(page[3072..].iter().all(|&byte| byte == 0));
        assert_eq!(world.ask(host, 0, log(5, 8192, 4)).status, 0x02);
    });
}

#[test]
fn each_mandatory_feature_keeps_what_is_set_and_refuses_what_we_lack() {
    with_controller(|world, host| {
        let feature = |opcode, id, value| Capsule::new(opcode, &[(4, 1), (40, id), (44, value)]);
        let (lower_threshold, second_sensor) = (1 << 20, 1 << 16);
        for (id, value) in [(1, 0x0102_0303), (2, 0x20), (4, 350), (4, lower_threshold | 200), (5, 70), (0x0a, 1)] {
            assert_eq!(world.ask(host, 0, feature(0x09, id, value)).status, 0);
            assert_eq!(world.ask(host, 0, feature(0x0a, id, value & lower_threshold)).result, value, "feature {id}");
        }
        assert_eq!(world.ask(host, 0, Capsule::new(0x0a, &[(4, 2), (40, 5)])).result, 0);
        for id in [5, 0x83] {
            assert_eq!(world.ask(host, 0, Capsule::new(0x09, &[(4, u32::MAX.into()), (40, id), (44, 1)])).status, 0);
            let of_each = [1, 2].map(|nsid| world.ask(host, 0, Capsule::new(0x0a, &[(4, nsid), (40, id)])).result);
            assert_eq!(of_each, [1, 1], "feature {id}");
        }
        for (id, value, status) in
            [(2, 1, 0x02), (4, second_sensor, 0x02), (5, 1 << 16, 0x02), (7, 0, 0x0c), (0x81, 1, 0x0c), (0x55, 0, 0x02)]
        {
            assert_eq!(world.ask(host, 0, feature(0x09, id, value)).status, status, "feature {id}");
        }
    });
}

#[test]
fn a_temperature_threshold_that_is_crossed_raises_a_warning_and_an_event() {
    with_controller(|world, host| {
        let controller = world.ask(host, 0, identify(1, 0)).data;
        let health = world.ask(host, 0, log(2, 0, 512)).data;
        let kelvin = field(&health, 1, 2);
        assert!(health[0] == 0 && 0 < kelvin && kelvin < field(&controller, 266, 2));
        assert_eq!(world.ask(host, 0, Capsule::new(0x0a, &[(40, 4)])).result, field(&controller, 266, 2));
        world.ask(host, 0, set_feature(0x0b, 1 << 1));
        world.ask(host, 0, set_feature(4, kelvin));
        assert_eq!(world.ask(host, 0, Capsule::new(EVENT_REQUEST, &[])).result, 0x02_0101);
        assert_eq!(world.ask(host, 0, log(2, 0, 512)).data[0], 0x02);
    });
}

#[test]
fn a_disk_that_returns_is_announced_once_until_the_log_is_read() {
    with_controller(|world, host| {
        world.ask(host, 0, set_feature(0x0b, 1 << 8));
        (0..4).for_each(|_| world.send(host, 0, Capsule::new(EVENT_REQUEST, &[])));
        assert_eq!(world.ask(host, 0, Capsule::new(EVENT_REQUEST, &[])).status, 0x105);
        for (events, reads_log) in [(1, false), (0, true), (1, true)] {
            for fault in [Fault::PullDisk("disk"), Fault::ReturnDisk("disk")] {
                world.inject(fault);
                world.run_for(2 * SECOND);
            }
            assert_eq!(Vec::from_iter(world.take_raw(host).iter().map(|event| event.result)), vec![0x04_0002; events]);
            if reads_log {
                assert_eq!(field(&world.ask(host, 0, log(4, 0, 4096)).data, 0, 8), 2);
            }
        }
    });
}

#[test]
fn discovery_shows_a_host_what_it_may_use_and_announces_a_change() {
    let config = config(1, 1) + "targets.secret = { luns = { 0 = 'ram' }, allow = ['nqn.2026-12.local.sim:other'] }";
    let mut world = World::new(seeds(1).start, &config);
    let host = world.log_in(HostSpec::discovery(Protocol::NvmeTcp));
    let read = |world: &mut World| {
        let header = world.ask(host, 0, log(0x70, 0, 16)).data;
        let records = world.ask(host, 0, log(0x70, 1024, 4096)).data;
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim_matches(['\0', ' ']).to_owned();
        let show =
            |it: &[u8]| format!("{} {}:{} {}", it[0], text(&it[512..768]), text(&it[32..64]), text(&it[256..512]));
        (field(&header, 0, 8), Vec::from_iter(records.chunks(1024).take(header[8].into()).map(show)))
    };
    let [rdma, tcp] = [1, 3].map(|transport| format!("{transport} 192.0.2.1:4420 nqn.2026-12.local.tiderace:t"));
    let tls = tcp.replace("4420", "4421");
    let (generation, listed) = read(&mut world);
    assert_eq!(listed, [rdma, tcp.clone(), tls.clone()]);

    world.ask(host, 0, set_feature(0x0b, 1 << 31));
    world.inject(Fault::Remove(0));
    assert_eq!(world.ask(host, 0, Capsule::new(EVENT_REQUEST, &[])).result, 0x70_f002);
    assert_eq!(read(&mut world), (generation + 1, vec![tcp, tls]));
}

#[test]
fn a_shutdown_is_complete_only_when_the_writes_are_durable() {
    for (seed, protocol) in seeds(3).flat_map(|seed| Protocol::NVME.map(|protocol| (seed, protocol))) {
        for (fails, status) in [(false, 0b1001), (true, 0b0111)] {
            let mut world = World::new(seed, &config(2, 1));
            let writer = world.log_in(HostSpec::new(protocol, "t"));
            let host = world.log_in(HostSpec::new(protocol, "t").channels(0));
            assert_eq!(world.run(writer, Io::write(DISK, 0, 512)), Outcome::Good);
            world.inject(Fault::StickDisk("disk"));
            world.ask(host, 0, Capsule::configure(ENABLED | 1 << 14));
            world.run_for(SECOND);
            assert_eq!(controller_status(&mut world, host), 0b0101);
            fails.then(|| world.inject(Fault::FailDisk("disk", OpKind::Flush, Errno::IO)));
            world.inject(Fault::FreeDisk("disk"));
            world.settle();
            assert_eq!(controller_status(&mut world, host), status);
            assert!(fails || world.disk("disk", |disk| disk.is_durable(0..512)));
        }
    }
}

#[test]
fn a_reset_drops_event_requests_and_refuses_commands_until_the_next_enable() {
    let mut world = World::new(seeds(1).start, &config(1, 1));
    let host = world.log_in(HostSpec::new(Protocol::NvmeRdma, "t").channels(0));
    world.send(host, 0, Capsule::new(EVENT_REQUEST, &[]));
    for (configuration, ready, status) in [(0, 0, 0x0c), (ENABLED, 1, 0)] {
        world.ask(host, 0, Capsule::configure(configuration));
        assert_eq!((controller_status(&mut world, host), world.ask(host, 0, identify(1, 0)).status), (ready, status));
    }
    (0..4).for_each(|_| world.send(host, 0, Capsule::new(EVENT_REQUEST, &[])));
    world.settle();
    assert_eq!(world.take_raw(host), []);
}

#[test]
fn a_reset_closes_the_io_queues_without_waiting_for_a_stuck_write() {
    with_controller(|world, host| {
        world.inject(Fault::StickDisk("disk"));
        world.submit(host, [Io::write(DISK, 0, 512)]);
        world.settle();
        world.send(host, 0, Capsule::configure(0));
        world.settle();
        let status = world.status();
        assert_eq!((status.closed_connections["session_ended"], status.connections.len()), (1, 0));
        assert_eq!(status.cores.iter().map(|core| core.counters.orphaned_writes).sum::<u64>(), 1);
    });
}

#[test]
fn an_abort_ends_a_stuck_write_whose_retry_then_waits_for_it() {
    with_controller(|world, host| {
        world.inject(Fault::StickDisk("disk"));
        world.submit(host, [Io::write(DISK, 0, 512)]);
        world.settle();
        // The queue's Connect had the first id.
        let results = [3, 2].map(|id| world.ask(host, 0, Capsule::new(0x08, &[(40, 1), (42, id)])).result);
        assert_eq!((results, world.finish(host)[0].1), ([1, 0], Outcome::Aborted));
        world.submit(host, [Io::write(DISK, 0, 512)]);
        world.settle();
        assert_eq!(world.status().cores[0].counters.held_writes, 1);
        world.heal();
        assert_eq!(world.finish_all(), 1);
        assert!(world.holds_newest_write("disk", 0));
    });
}

#[test]
fn a_host_that_vanishes_is_freed_by_its_keep_alive_timeout() {
    with_controller(|world, host| {
        world.ask(host, 0, set_feature(0x0f, 3000));
        world.inject(Fault::PowerLoss(host, tiderace_sim::FOREVER));
        world.run_for(Duration::from_millis(2900));
        assert_eq!(world.status().connections.len(), 2);
        assert_eq!(world.await_rest(SECOND / 2).closed_connections["keep_alive_expired"], 1);
    });
}

#[test]
fn over_rdma_a_host_without_keep_alive_stays_while_it_lives_and_is_freed_when_it_dies() {
    let mut world = World::new(seeds(1).start, &config(1, 1));
    let host = world.log_in(HostSpec { keep_alive: Duration::ZERO, ..HostSpec::new(Protocol::NvmeRdma, "t") });
    world.run_for(60 * SECOND);
    assert_eq!(world.run(host, Io::read(RAM, 0, 512)), Outcome::Good);
    world.inject(Fault::PowerLoss(host, tiderace_sim::FOREVER));
    world.await_rest(10 * SECOND);
}
