//! Devices that go, fail and return.

use tiderace_sim::{Call, FOREVER, Fault, Limits, Trouble};

use super::*;

fn second_card(protocol: Protocol) -> HostSpec {
    HostSpec { address: BOTH_BOUND[1].into(), ..HostSpec::new(protocol, "t") }
}

fn holds_no_device(world: &mut World) -> bool {
    world.resources().open_devices == 0
}

#[test]
fn the_only_device_is_let_go_at_once_and_served_again_when_it_returns() {
    for ((seed, profile, protocol), listener) in
        over_rdma(Profile::ALL).flat_map(|case| [(case, BOUND), (case, WILDCARD)])
    {
        let mut world = World::with_options(seed, &config(listener, 2, "16MiB"), cards(&[profile]));
        let host = world.log_in(patient(protocol));
        load(&mut world, host);
        world.inject(Fault::Remove(0));
        assert_eq!(world.blocked_removals(), usize::from(profile != Profile::Mlx5));
        world.run_within(seconds(2), "the removal", holds_no_device);
        let status = await_that(&mut world, seconds(1), |status| status.devices.is_empty());
        assert_eq!(status.listeners[0].state, if listener == BOUND { "waiting" } else { "listening" });
        assert_eq!(status.closed_connections.values().sum::<u64>(), protocol.connections());

        world.inject(Fault::Return(0));
        finish_within(&mut world, seconds(2), host);
        leave(&mut world);
    }
}

#[test]
fn a_removal_is_noticed_though_every_event_is_lost() {
    for ((seed, profile, protocol), listener) in
        over_rdma(Profile::ALL).flat_map(|case| [(case, BOUND), (case, WILDCARD)])
    {
        let mut world = World::with_options(seed, &config(listener, 1, "16MiB"), cards(&[profile]));
        world.log_in(HostSpec::new(protocol, "t"));
        world.run_for(seconds(2));
        world.inject(Fault::LoseEvents(100));
        world.inject(Fault::Remove(0));
        world.run_within(seconds(3), "the removal", holds_no_device);
        assert_eq!(closed(&world.status(), "device_removed"), protocol.connections());
    }
}

#[test]
fn removing_one_device_leaves_the_other_serving_even_if_its_teardown_hangs() {
    for (seed, profile, protocol) in over_rdma(Profile::ALL) {
        let mut world = World::with_options(seed, &config(BOTH_BOUND, 1, "16MiB"), cards(&[profile; 2]));
        let [doomed, bystander] = [HostSpec::new(protocol, "t"), second_card(protocol)].map(|spec| world.log_in(spec));
        [doomed, bystander].into_iter().for_each(|host| load(&mut world, host));
        world.inject(Fault::Call(Call::Destroy, Trouble::Takes(FOREVER)));
        world.inject(Fault::Remove(0));
        assert!(world.finish(bystander).iter().all(|(_, outcome)| *outcome == Outcome::Good));
        world.run_for(seconds(3));
        let newcomer = world.log_in(second_card(protocol));
        assert_eq!([newcomer, bystander].map(|host| world.run(host, Io::read(DISK, 0, 512))), [Outcome::Good; 2]);
        let device = &world.status().devices[0];
        assert_eq!((device.state, device.reason.as_deref()), ("going", Some("waiting for its connections to close")));
        world.heal();
        leave(&mut world);
    }
}

#[test]
fn a_device_whose_driver_hangs_collects_only_so_many_connections() {
    for seed in seeds(1) {
        let mut world = World::with_options(seed, &config(BOTH_BOUND, 1, "16MiB"), cards(&[Profile::Mlx5; 2]));
        world.inject(Fault::Call(Call::Create, Trouble::Takes(FOREVER)));
        world.connect(HostSpec::iser("t"));
        world.run_for(seconds(2));
        let hosts = [(); 599].map(|()| world.connect(HostSpec::iser("t")));
        world.run_for(seconds(1));
        let status = world.status();
        assert_eq!((status.connections.len(), closed(&status, "refused")), (512, 88));
        world.log_in(second_card(Protocol::Iser));
        hosts.into_iter().for_each(|host| world.hang_up(host));
        world.heal();
        world.run_for(seconds(10));
        leave(&mut world);
    }
}

#[test]
fn a_device_that_is_absent_at_the_start_is_served_when_it_comes() {
    for (seed, listener, protocol) in over_rdma([BOUND, WILDCARD]) {
        let mut options = cards(&[Profile::Rxe]);
        options.cards[0].present = false;
        let mut world = World::with_options(seed, &config(listener, 1, "16MiB"), options);
        let host = world.connect(patient(protocol));
        world.submit(host, writes(DISK, 0, 1));
        world.run_for(seconds(3));
        assert!(!world.is_logged_in(host));
        world.inject(Fault::Return(0));
        finish_within(&mut world, seconds(2), host);
    }
}

#[test]
fn a_device_is_opened_afresh_after_a_fatal_error() {
    for (seed, profile, protocol) in over_rdma(Profile::ALL) {
        let mut world = world(seed, profile, 2);
        let host = world.log_in(patient(protocol));
        load(&mut world, host);
        world.inject(Fault::Fatal(0));
        world.run_within(seconds(2), "closing the device", holds_no_device);
        await_that(&mut world, seconds(2), |status| status.devices.iter().any(|device| device.state == "failed"));
        world.heal();
        finish_within(&mut world, seconds(2), host);
        leave(&mut world);
    }
}

#[test]
fn a_port_that_stays_down_is_named_as_the_cause() {
    for (seed, profile, protocol) in over_rdma([Profile::Rxe, Profile::Mlx5]) {
        let mut world = world(seed, profile, 1);
        let host = world.log_in(patient(protocol));
        load(&mut world, host);
        world.inject(Fault::PortDown(0));
        let status = await_that(&mut world, seconds(10), |status| status.connections.is_empty());
        assert_eq!((closed(&status, "port_down"), &status.devices[0].ports_down[..]), (1, &[1][..]));
        world.inject(Fault::PortUp(0));
        finish_within(&mut world, seconds(1), host);
        assert_eq!(leave(&mut world).devices[0].ports_down, [0; 0]);
    }
}

#[test]
fn a_listener_follows_its_address_to_another_device_with_or_without_an_event() {
    for (seed, lost, protocol) in over_rdma([0, 100]) {
        let mut world = World::with_options(seed, &config(BOUND, 1, "16MiB"), cards(&[Profile::Mlx5; 2]));
        let host = world.log_in(patient(protocol));
        load(&mut world, host);
        for fault in [Fault::LoseEvents(lost), Fault::MoveAddress(0), Fault::LoseEvents(0)] {
            world.inject(fault);
        }
        finish_within(&mut world, seconds(3), host);
        assert_eq!(world.status().connections.last().unwrap().device.as_deref(), Some("sim1"));
    }
}

#[test]
fn a_cq_error_ends_only_the_connections_of_that_queue() {
    for (seed, profile, protocol) in over_rdma(Profile::ALL) {
        let mut world = world(seed, profile, 2);
        let hosts = [(); 4].map(|()| world.log_in(patient(protocol)));
        world.inject(Fault::QueueError);
        world.run_for(seconds(2));
        let reconnects = hosts.map(|host| world.reconnects(host));
        assert!(reconnects == [1, 0, 1, 0] || reconnects == [0, 1, 0, 1], "{reconnects:?}");
        for host in hosts {
            assert_eq!(world.run(host, Io::read(DISK, 0, 512)), Outcome::Good);
        }
        assert_eq!(closed(&leave(&mut world), "card_error"), 2 * protocol.connections());
    }
}

#[test]
fn huge_device_limits_are_served_and_limits_of_zero_are_explained() {
    for (seed, limit, protocol) in over_rdma([65536, i32::MAX]) {
        let mut world = world(seed, Profile::Mlx5, 1);
        let usable = Limits { work_requests: limit, completions: limit, reads: limit };
        for limits in
            [Limits { work_requests: 0, ..usable }, Limits { completions: 0, ..usable }, Limits { reads: 0, ..usable }]
        {
            world.inject(Fault::Refit(0, limits));
            world.run_for(seconds(1));
            assert!(world.status().listeners[0].reason.as_ref().is_some_and(|reason| reason.contains("too few")));
        }
        world.inject(Fault::Refit(0, usable));
        let host = world.connect(patient(protocol));
        world.submit(host, [Io::write(DISK, 0, 512 * KIB), Io::read(DISK, 0, 512 * KIB)]);
        finish_within(&mut world, seconds(2), host);
    }
}

#[test]
fn a_device_or_port_may_go_at_every_step_of_accepting_and_closing() {
    let faults = [Fault::Remove(0), Fault::Fatal(0), Fault::PortDown(0)];
    let cases = Profile::ALL.into_iter().flat_map(|profile| faults.map(|fault| (profile, fault)));
    for (seed, ((profile, fault), protocol)) in (0..).zip(cases.flat_map(|case| Protocol::RDMA.map(|it| (case, it)))) {
        // One seed takes the same steps each time, until the fault comes.
        let ended_first = (0..2000).any(|steps| {
            let mut world = world(seed, profile, 1);
            let host = world.connect(HostSpec::new(protocol, "t"));
            world.submit(host, [Io::write(DISK, 0, 16 * KIB)]);
            world.dismiss(host);
            world.run_steps(steps, seconds(1));
            let ended = world.is_closed(host) && world.resources().queue_pairs == 0;
            world.inject(fault);
            world.run_for(seconds(2));
            assert_eq!(world.blocked_removals(), 0);
            world.heal();
            world.await_rest(seconds(10));
            ended
        });
        assert!(ended_first);
    }
}

/// The card flags memory that is open to two hosts.
#[test]
fn hosts_on_iwarp_share_no_memory_that_they_can_write_to() {
    for (seed, protocol) in each(Protocol::RDMA) {
        let mut world = world(seed, Profile::Iwarp, 1);
        let hosts = [(); 2].map(|()| world.log_in(HostSpec::new(protocol, "t")));
        // More at once than passes through a connection's own memory.
        let workload = Workload { luns: vec![RAM, DISK], span: 1 << 20, unit: 512, longest: 700 * KIB, count: 40 };
        hosts.iter().for_each(|&host| world.submit_workload(host, &workload));
        assert_eq!(world.finish_all(), 80);
        leave(&mut world);
    }
}

#[test]
fn written_data_is_awaited_though_later_requests_overtake_its_rdma_read() {
    for (seed, protocol) in each(Protocol::RDMA) {
        let mut world = world(seed, Profile::Iwarp, 1);
        let host = world.log_in(HostSpec::new(protocol, "t").without_immediate_data().key("InitialR2T", "Yes"));
        let workload = Workload { luns: vec![RAM, DISK], span: 256 << 10, unit: 512, longest: 64 * KIB, count: 300 };
        world.submit_workload(host, &workload);
        finish_within(&mut world, seconds(2), host);
        assert!(world.effects().contains("read overtaken"));
        leave(&mut world);
    }
}

#[test]
fn a_read_depth_that_the_card_would_round_up_is_rounded_down() {
    for (seed, profile, protocol) in over_rdma(Profile::ALL) {
        let mut options = cards(&[profile]);
        options.cards[0].info.max_reads = 3;
        let mut world = World::with_options(seed, &config(BOUND, 1, "16MiB"), options);
        let host = world.log_in(HostSpec::new(protocol, "t"));
        assert_eq!(world.run(host, Io::write(DISK, 0, 512 * KIB)), Outcome::Good);
    }
}

#[test]
fn a_listener_says_once_that_it_waits_while_another_driver_holds_a_removal_up() {
    for seed in seeds(8) {
        let mut world = world(seed, Profile::Rxe, 1);
        let before = world.status().events.len();
        world.inject(Fault::RemoveSlowly(0));
        world.run_for(seconds(20));
        let status = world.status();
        let lines = Vec::from_iter(status.events[before..].iter().map(|event| &event.text));
        let of_listener = Vec::from_iter(lines.iter().filter(|line| line.contains("192.0.2.1:3260")));
        assert!(matches!(of_listener[..], [line] if line.contains("is waiting")), "{lines:#?}");
        assert!(!lines.iter().any(|line| line.contains("ibverbs-providers")), "{lines:#?}");
        world.inject(Fault::Return(0));
        world.run_for(seconds(2));
        world.log_in(HostSpec::iser("t"));
    }
}
