//! Many connections, aborts or commands at once.

use tiderace_sim::{FOREVER, Fault, Line, Manage};

use super::*;

fn any_protocol(number: usize) -> Protocol {
    Protocol::ALL[number % Protocol::ALL.len()]
}

#[test]
fn a_storm_of_silent_and_departing_hosts_delays_neither_io_nor_status() {
    for (seed, profile) in each(Profile::ALL) {
        let mut world = world(seed, profile, 1);
        let worker = world.log_in(HostSpec::iser("t"));
        let storm = Vec::from_iter((0..100).map(|number| world.connect(HostSpec::new(any_protocol(number), "t"))));
        storm[..50].iter().for_each(|&host| world.inject(Fault::PowerLoss(host, FOREVER)));
        world.run_steps(300, seconds(1));
        // So the storm's connections can be neither made nor destroyed.
        ["rdma-setup", "rdma-teardown"].into_iter().for_each(|lane| world.inject(Fault::StallWorkers(lane, FOREVER)));
        storm[50..].iter().for_each(|&host| world.hang_up(host));

        let began = world.now();
        assert_eq!(world.run(worker, Io::write(RAM, 0, 64 * KIB)), Outcome::Good);
        assert!(world.status().cores[0].responding);
        assert!(world.now().since(began) < Duration::from_millis(20));
        world.heal();
        world.dismiss(worker);
        world.await_rest(seconds(10));
    }
}

#[test]
fn ten_thousand_connects_and_disconnects_leave_everything_at_its_starting_count() {
    // Each round makes its shared receive queues afresh, and short ones are made sooner.
    let config = with_shared_receives(&config(BOUND, 2, "16MiB"), 64);
    let mut world = World::with_options(seeds(1).start, &config, cards(&[Profile::Mlx5]));
    let before = world.resources();
    for _ in 0..1000 {
        let hosts = Vec::from_iter((0..10).map(|number| world.connect(HostSpec::new(any_protocol(number), "t"))));
        for host in hosts {
            world.submit(host, writes(DISK, 0, 2));
            let steps = world.random(|random| random.below(150));
            world.run_steps(steps, Duration::from_millis(10));
            world.hang_up(host);
        }
        world.settle();
    }
    let status = world.await_rest(seconds(2));
    assert_eq!(world.resources(), before);
    // An NVMe host may get as far as a second connection.
    assert!((10_000..=14_000).contains(&status.closed_connections.values().sum::<u64>()));
    assert_eq!((status.events.len(), status.quarantined_buffers), (100, 0));
}

#[test]
fn with_an_empty_pool_a_new_host_connects_and_every_waiting_command_ends_without_more_traffic() {
    for (seed, protocol) in each(Protocol::ALL) {
        let mut world = World::new(seed, &config(BOUND, 1, "1MiB"));
        let hosts = [(); 4].map(|()| world.log_in(HostSpec::new(protocol, "t")));
        ["disk", "other"].into_iter().for_each(|disk| world.inject(Fault::StickDisk(disk)));
        for (host, lun) in hosts.into_iter().zip([DISK, OTHER_DISK].repeat(2)) {
            world.submit(host, [Io::read(lun, 0, 512 * KIB), Io::read(lun, 0, 512)].repeat(16));
        }
        world.settle();
        assert!(world.status().cores[0].pool.as_ref().is_some_and(|pool| pool.waits > 64));
        world.log_in(HostSpec::new(protocol, "t"));
        world.heal();
        assert_eq!(world.finish_all(), 128);
        leave(&mut world);
    }
}

#[test]
fn each_of_a_storm_of_aborts_is_answered_and_the_session_lives() {
    for (seed, protocol) in each(Protocol::ALL) {
        let mut world = world(seed, Profile::Rxe, 1);
        let host = world.log_in(HostSpec::new(protocol, "t"));
        for round in 0..100 {
            // Under some timings an abort would otherwise always come too late.
            world.disk("disk", |disk| disk.stuck = round % 10 == 1);
            world.submit(host, [Io::write(DISK, 0, 160 * KIB), Io::read(round % 2, 0, 160 * KIB)]);
            let steps = world.random(|random| random.below(40));
            world.run_steps(steps, Duration::from_millis(10));
            (0..5).for_each(|_| world.inject(Fault::Manage(host, Manage::Abort)));
            world.run_for(Duration::from_millis(5));
            world.disk("disk", |disk| disk.stuck = false);
            world.run_until("the aborts", |world| world.is_idle(host));
        }
        let outcomes = Vec::from_iter(world.take_results(host).into_iter().map(|(_, outcome)| outcome));
        assert!(!outcomes.contains(&Outcome::Lost), "{protocol:?}");
        assert!(outcomes.contains(&Outcome::Aborted), "{protocol:?}");
        assert_eq!(world.managed(host), 500);
        assert_eq!(world.run(host, Io::read(DISK, 0, 160 * KIB)), Outcome::Good);
        leave(&mut world);
    }
}

/// Silent connections, over twice as many as a core takes.
fn flood(world: &mut World, protocols: &[Protocol]) -> Vec<Line> {
    protocols.iter().cycle().take(5000).map(|&protocol| world.start_dialling(protocol, Vec::new(), 0)).collect()
}

fn held(world: &World, flood: &[Line]) -> usize {
    flood.iter().filter(|&&line| world.is_up(line)).count()
}

fn gets_in_within(world: &mut World, limit: Duration, spec: HostSpec) {
    let host = world.connect(spec);
    world.submit(host, writes(RAM, 0, 1));
    finish_within(world, limit, host);
}

#[test]
fn a_flood_waits_until_those_before_it_have_had_time_to_log_in() {
    let mut world = world(seeds(1).start, Profile::Rxe, 1);
    let flood = flood(&mut world, &[Protocol::IscsiTcp, Protocol::NvmeTcp]);
    world.run_for(Duration::from_millis(400));
    gets_in_within(&mut world, Duration::from_millis(40), HostSpec::iser("t"));
    assert_eq!(held(&world, &flood), flood.len());

    gets_in_within(&mut world, seconds(2), HostSpec::tcp("t"));
    world.run_for(seconds(1));
    assert!((1790..=2048).contains(&held(&world, &flood)));
    flood.iter().for_each(|&line| world.cut(line));
    leave(&mut world);
}

#[test]
fn stalled_handshakes_keep_no_host_out_and_end_at_the_limit_or_the_deadline() {
    let mut world = world(seeds(1).start, Profile::Rxe, 1);
    let attached = world.log_in(HostSpec::new(Protocol::NvmeTls, "t"));
    let flood = flood(&mut world, &[Protocol::NvmeTls]);
    for &line in &flood {
        world.say(line, &[22, 3, 1, 2, 0, 1]);
    }
    gets_in_within(&mut world, seconds(2), HostSpec::new(Protocol::NvmeTls, "t").channels(4));
    world.submit(attached, writes(RAM, 0, 8));
    finish_within(&mut world, Duration::from_millis(40), attached);
    world.run_for(seconds(1));
    assert!((1790..=2048).contains(&held(&world, &flood)));
    let waiting = world.status().connections.into_iter().filter(|it| it.waits_for == Some("its TLS handshake"));
    assert_eq!(waiting.count(), held(&world, &flood));

    world.run_for(seconds(9));
    assert_eq!(held(&world, &flood), 0);
    assert!(crate::closed(&leave(&mut world), "peer_silent") >= 1790);
}

#[test]
fn a_flood_that_keeps_coming_back_holds_up_other_addresses_only_at_first() {
    let mut world = world(seeds(1).start, Profile::Rxe, 1);
    let mut flood = flood(&mut world, &[Protocol::NvmeTcp]);
    for _ in 0..22 {
        world.run_for(Duration::from_millis(500));
        for line in &mut flood {
            if !world.is_up(*line) {
                world.cut(*line);
                *line = world.start_dialling(Protocol::NvmeTcp, Vec::new(), 0);
            }
        }
    }
    gets_in_within(&mut world, Duration::from_millis(200), HostSpec::new(Protocol::NvmeTcp, "t").channels(4));
}

#[test]
fn a_flood_of_a_stalled_core_does_not_keep_hosts_from_the_others() {
    let ports = r#"
        runtime = { cores = "1-2", pool = "16MiB" }
        ports.stalled = { listen = ["iscsi://0.0.0.0:3260"], cores = "1" }
        ports.well = { listen = ["nvme+tcp://0.0.0.0:4420"], cores = "2" }
        volumes.ram = { ram = "1MiB" }
        targets.t = { luns = { 0 = "ram" }, allow = ["any"] }
    "#;
    let mut world = World::new(seeds(1).start, ports);
    world.inject(Fault::StallCore(0, seconds(60)));
    flood(&mut world, &[Protocol::IscsiTcp]);
    world.run_for(seconds(1));
    gets_in_within(&mut world, seconds(5), HostSpec::new(Protocol::NvmeTcp, "t"));
}

/// Each of a burst of arrivals is refused before the room that the first one asked for has come free.
fn a_burst_closes_an_eighth(world: &mut World, flood: &[Line], dial: impl Fn(&mut World) -> Line) {
    world.run_for(Duration::from_millis(600));
    let before = held(world, flood);
    (0..32).for_each(|_| _ = dial(world));
    world.run_for(Duration::from_millis(100));
    let closed = before - held(world, flood);
    assert!((before / 9..before / 7).contains(&closed), "{closed} of {before} were closed");
}

#[test]
fn a_flood_makes_way_when_it_has_taken_the_slots_that_hosts_left() {
    let mut world = world(seeds(1).start, Profile::Rxe, 1);
    let hosts = [(); 32].map(|()| world.log_in(HostSpec::new(Protocol::NvmeTcp, "t").channels(128)));
    let flood = flood(&mut world, &[Protocol::IscsiTcp]);
    a_burst_closes_an_eighth(&mut world, &flood, |world| world.start_dialling(Protocol::IscsiTcp, Vec::new(), 0));
    gets_in_within(&mut world, seconds(3), patient(Protocol::IscsiTcp));
    for host in hosts {
        world.submit(host, writes(RAM, 0, 1));
        finish_within(&mut world, seconds(1), host);
    }
}

#[test]
fn a_flood_makes_way_when_it_has_taken_all_rdma_connections_or_rings() {
    let admin_queue = Vec::from_iter([0, 0, 0, 0, 32, 0, 31, 0].into_iter().chain([0; 24]));
    // Exactly as many as fit: one more could make room before the burst.
    for (protocol, request, fit) in [(Protocol::NvmeRdma, admin_queue, 4096), (Protocol::Iser, vec![], 1781)] {
        let mut world = World::new(seeds(1).start, &with_shared_receives(&config(BOUND, 1, "16MiB"), 0));
        // Hosts take the half of the connections that a flood may not.
        let mut taken = 0;
        while protocol == Protocol::NvmeRdma && taken < 2100 {
            world.log_in(HostSpec::new(protocol, "t").channels(0));
            taken += 1;
        }
        let fit = fit - taken;
        let dial = |world: &mut World| world.start_dialling(protocol, request.clone(), 4);
        let mut flood = Vec::new();
        while flood.len() < fit {
            flood.extend((flood.len()..fit).take(256).map(|_| dial(&mut world)));
            world.settle();
        }
        assert_eq!(held(&world, &flood), fit);
        a_burst_closes_an_eighth(&mut world, &flood, dial);
        gets_in_within(&mut world, seconds(2), patient(Protocol::Iser));
    }
}
