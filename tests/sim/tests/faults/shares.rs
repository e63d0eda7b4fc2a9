//! What one host of many gets: queues, time to open them, and buffers.

use std::collections::BTreeMap;

use tiderace_sim::{Call, FOREVER, Fault, Timing, Trouble};

use super::*;

/// Of each host, in the order of their addresses.
fn io_queues(world: &mut World) -> Vec<usize> {
    let mut connections = BTreeMap::<_, usize>::new();
    for connection in world.status().connections {
        *connections.entry(connection.peer.ip()).or_default() += 1;
    }
    connections.into_values().map(|count| count - 1).collect()
}

fn all_get_in(world: &mut World, count: usize, spec: &HostSpec) {
    for first in (0..).take(count) {
        let host = world.connect(spec.clone());
        world.submit(host, writes(RAM, first, 1));
    }
    assert_eq!(world.finish_all(), count);
    assert_eq!(world.status().closed_connections, BTreeMap::new());
}

#[test]
fn hosts_that_want_more_queues_than_there_are_get_fewer_and_none_is_refused() {
    let mut few_queue_pairs = cards(&[Profile::Mlx5]);
    few_queue_pairs.cards[0].info.max_queue_pairs = 1000;
    let mut no_shared_receives = cards(&[Profile::Iwarp]);
    no_shared_receives.cards[0].info.max_shared_receives = 0;
    // What runs out: the core's slots, the card's queue pairs, and the memory for receives that are not shared.
    for (protocol, options, room) in [
        (Protocol::NvmeTcp, Options::default(), 4096),
        (Protocol::NvmeRdma, few_queue_pairs, 1000),
        (Protocol::NvmeRdma, no_shared_receives, 1400),
    ] {
        let mut world = World::with_options(seeds(1).start, &config(BOUND, 1, "16MiB"), options);
        world.patience = seconds(1);
        all_get_in(&mut world, 60, &HostSpec::new(protocol, "t").channels(128));
        let queues = io_queues(&mut world);
        let total: usize = queues.iter().sum();
        assert!((room * 3 / 4..room).contains(&total) && queues.iter().all(|&count| count >= 4), "{queues:?}");
        assert!(world.status().events.iter().any(|event| event.kind == "fewer_queues"));
    }
}

#[test]
fn a_grant_on_iwarp_counts_the_short_receives_that_its_queues_get() {
    let mut world = world(seeds(1).start, Profile::Iwarp, 1);
    world.log_in(HostSpec::new(Protocol::NvmeRdma, "t").channels(128));
    // A thirty-second of those that 2 GiB hold, at a little over 512 KiB each.
    assert!(matches!(io_queues(&mut world)[..], [120..128]));
}

#[test]
fn a_host_gets_all_128_queues_of_an_idle_core() {
    for protocol in Protocol::NVME {
        let mut world = world(seeds(1).start, Profile::Rxe, 1);
        all_get_in(&mut world, 1, &HostSpec::new(protocol, "t").channels(128));
        assert_eq!(io_queues(&mut world), [128]);
    }
}

#[test]
fn queues_wait_past_the_login_timeout_while_a_slow_driver_makes_the_rest() {
    let mut world = world(seeds(1).start, Profile::Mlx5, 1);
    world.patience = seconds(2);
    // The admin queue's group takes three of these.
    (0..44).for_each(|_| world.inject(Fault::Call(Call::Create, Trouble::Takes(Duration::from_millis(700)))));
    all_get_in(&mut world, 1, &HostSpec { opens_in_turn: true, ..HostSpec::new(Protocol::NvmeRdma, "t").channels(40) });
    assert!(world.now().since(tiderace_reactor::Time::ZERO) > world.config().runtime.login_timeout);
}

#[test]
fn queues_of_a_host_that_stops_opening_them_still_time_out() {
    let mut world = world(seeds(1).start, Profile::Mlx5, 1);
    let spec = HostSpec { opens_in_turn: true, keep_alive: Duration::ZERO, ..HostSpec::new(Protocol::NvmeRdma, "t") };
    let host = world.connect(spec.channels(40));
    world.run_until("some queues", |world| world.resources().queue_pairs == 10);
    world.inject(Fault::StallHost(host, FOREVER));
    world.run_for(seconds(16));
    assert_eq!(world.resources().queue_pairs, 1);
}

#[test]
fn a_busy_driver_refuses_none_of_a_storm_of_logins() {
    for protocol in Protocol::RDMA {
        let step = Duration::from_micros(10);
        let job = Duration::from_millis(10);
        let timing = Timing { job, control: step, core: step, host: step, wire: step, disk: step };
        let options = Options { timing: Some(timing), ..cards(&[Profile::Mlx5]) };
        let mut world = World::with_options(seeds(1).start, &config(BOUND, 2, "16MiB"), options);
        world.patience = seconds(5);
        world.inject(Fault::StallWorkers("rdma-setup", Duration::from_millis(900)));
        let hosts = Vec::from_iter((0..1000).map(|_| world.connect(HostSpec::new(protocol, "t"))));
        hosts.iter().for_each(|&host| world.submit(host, [Io::read(RAM, 0, 512)]));
        assert_eq!(world.finish_all(), 1000);
    }
}

#[test]
fn a_host_with_many_queues_leaves_buffers_for_another_on_the_same_volume() {
    for (seed, protocol) in each([Protocol::NvmeRdma, Protocol::NvmeTcp, Protocol::Srp]) {
        let mut world = world(seed, Profile::Rxe, 1);
        let greedy = world.log_in(HostSpec::new(protocol, "t").channels(32).depth(400));
        let bystander = world.log_in(HostSpec::iser("t"));
        let reads_in_the_disk = |world: &mut World| {
            world.settle();
            world.resources().disk_operations
        };
        world.inject(Fault::StickDisk("disk"));
        world.submit(greedy, [Io::read(DISK, 0, 128 * KIB); 400]);
        // Half of the pool's large buffers.
        assert_eq!(reads_in_the_disk(&mut world), 48, "{protocol:?}");
        world.submit(bystander, [Io::read(DISK, 0, 128 * KIB); 4]);
        assert_eq!(reads_in_the_disk(&mut world), 52, "{protocol:?}");
        world.heal();
        assert_eq!(world.finish_all(), 404);
    }
}

#[test]
fn hosts_that_open_their_queues_in_step_each_get_every_core() {
    let step = Duration::from_nanos(1);
    let timing = Timing { job: step, control: step, core: step, host: step, wire: step, disk: step };
    let options = Options { timing: Some(timing), ..Options::default() };
    let mut world = World::with_options(seeds(1).start, &config(BOUND, 4, "2MiB"), options);
    all_get_in(&mut world, 4, &HostSpec { opens_in_turn: true, ..HostSpec::new(Protocol::NvmeRdma, "t").channels(4) });
    let connections = world.status().connections;
    let pairs = std::collections::BTreeSet::from_iter(connections.iter().map(|it| (it.peer.ip(), it.core)));
    assert_eq!(pairs.len(), 16);
}
