//! Cards that lack something, or have little of it.

use super::*;

fn world_with(change: impl FnOnce(&mut CardSpec), profile: Profile, cores: usize) -> World {
    let mut options = cards(&[profile]);
    change(&mut options.cards[0]);
    World::with_options(seeds(1).start, &config(BOUND, cores, "16MiB"), options)
}

fn verify(world: &mut World, spec: HostSpec) {
    let host = world.log_in(spec);
    load(world, host);
    world.submit(host, [Io::write(DISK, 0, 1024 * KIB), Io::read(RAM, 0, 1024 * KIB)]);
    world.finish_all();
}

#[test]
fn responses_are_inline_where_the_card_takes_their_length() {
    // Intel's first cards take 48 bytes, and Broadcom's 96.
    for (most, inline) in [(0, 0), (16, 1), (48, 2), (96, 3)] {
        for (rank, protocol) in [Protocol::NvmeRdma, Protocol::Srp, Protocol::Iser].into_iter().enumerate() {
            let mut world = world_with(|card| card.max_inline_bytes = most, Profile::Rxe, 1);
            verify(&mut world, HostSpec::new(protocol, "t"));
            assert_eq!(world.effects().contains("inline send"), rank < inline, "{protocol:?} with {most} bytes");
        }
    }
}

#[test]
fn each_core_posts_in_a_thread_domain_of_its_own_where_the_card_has_them() {
    for profile in Profile::ALL {
        let mut world = world_with(|_| {}, profile, 4);
        Protocol::RDMA.into_iter().for_each(|protocol| verify(&mut world, HostSpec::new(protocol, "t").channels(4)));
        assert_eq!(world.effects().contains("thread domain"), profile == Profile::Mlx5);
        leave(&mut world);
    }
}

#[test]
fn a_shared_receive_queue_is_as_long_as_the_card_allows_or_is_done_without() {
    for (most, expected) in [(i32::MAX, vec![1000]), (100, vec![100]), (8, vec![]), (0, vec![]), (-1, vec![])] {
        let mut world = world_with(|card| card.info.max_shared_receives = most, Profile::Mlx5, 1);
        Protocol::RDMA.into_iter().for_each(|protocol| verify(&mut world, HostSpec::new(protocol, "t")));
        world.settle();
        assert_eq!(world.posted_shared_receives(), expected);
        leave(&mut world);
    }
}

#[test]
fn the_first_host_gets_in_though_the_card_cannot_make_the_shared_queue_that_it_states() {
    for protocol in Protocol::RDMA {
        let mut world = world_with(|card| card.refuses_srqs = true, Profile::Mlx5, 2);
        verify(&mut world, HostSpec::new(protocol, "t").channels(4));
        let status = world.status();
        assert_eq!(status.events.iter().filter(|event| event.text.contains("receives of their own")).count(), 1);
        assert_eq!((status.devices[0].shared_receive_queues, status.closed_connections.len()), (0, 0));
        leave(&mut world);
    }
}

#[test]
fn a_card_is_used_only_if_its_largest_message_holds_a_chunk() {
    let mut world = world_with(|card| card.info.max_message_bytes = Some(128 * KIB), Profile::Mlx5, 1);
    Protocol::RDMA.into_iter().for_each(|protocol| verify(&mut world, HostSpec::new(protocol, "t")));

    let mut world = world_with(|card| card.info.max_message_bytes = Some(64 * KIB), Profile::Mlx5, 1);
    let device = world.status().devices.remove(0);
    assert_eq!(device.state, "failed");
    assert!(device.reason.unwrap().contains("at most 65536 bytes"));
}

#[test]
fn long_writes_keep_to_the_cards_read_depth() {
    for (reads, protocol) in [1, 3, 16].into_iter().flat_map(|reads| Protocol::RDMA.map(|it| (reads, it))) {
        let mut world = world_with(|card| card.info.max_reads = reads, Profile::Mlx5, 1);
        verify(&mut world, HostSpec::new(protocol, "t"));
        assert!(world.status().closed_connections.is_empty());
    }
}

#[test]
fn a_host_that_closes_its_io_queues_over_iwarp_can_still_shut_its_controller_down() {
    for seed in seeds(20) {
        let mut world = world(seed, Profile::Iwarp, 1);
        verify(&mut world, HostSpec::new(Protocol::NvmeRdma, "t").channels(4));
        let status = leave(&mut world);
        assert_eq!(closed(&status, "peer_closed") + closed(&status, "session_ended"), 5, "{status:?}");
    }
}
