//! Hosts that die, or never finish arriving.

use tiderace_sim::{FOREVER, Fault};

use super::*;

fn paths() -> impl Iterator<Item = (u64, (Protocol, Profile))> {
    let all = each(Protocol::ALL).flat_map(|(seed, protocol)| Profile::ALL.map(|profile| (seed, (protocol, profile))));
    all.filter(|(_, (protocol, profile))| Protocol::RDMA.contains(protocol) || *profile == Profile::Rxe)
}

/// Even if its queue pair never drains.
fn dies_and_is_freed(world: &mut World, host: HostId) -> Status {
    world.inject(Fault::EndlessDrain);
    world.inject(Fault::PowerLoss(host, FOREVER));
    await_that(world, seconds(10), |status| status.connections.is_empty())
}

#[test]
fn a_dead_idle_peer_is_freed_within_ten_seconds() {
    for (seed, (protocol, profile)) in paths() {
        let mut world = world(seed, profile, 1);
        let host = world.log_in(HostSpec::new(protocol, "t"));
        assert_eq!(
            dies_and_is_freed(&mut world, host).closed_connections.values().sum::<u64>(),
            protocol.connections()
        );
        world.await_rest(Duration::ZERO);
    }
}

#[test]
fn a_dead_busy_peer_is_freed_within_ten_seconds() {
    for (seed, (protocol, profile)) in paths() {
        let mut world = world(seed, profile, 1);
        let host = world.log_in(HostSpec::new(protocol, "t"));
        load(&mut world, host);
        assert_eq!(
            dies_and_is_freed(&mut world, host).closed_connections.values().sum::<u64>(),
            protocol.connections()
        );
        world.await_rest(Duration::ZERO);
    }
}

#[test]
fn a_dead_peer_whose_commands_wait_for_buffers_is_freed_within_ten_seconds() {
    for (seed, (protocol, profile)) in paths() {
        let mut world = World::with_options(seed, &config(BOUND, 1, "1MiB"), cards(&[profile]));
        let host = world.log_in(HostSpec::new(protocol, "t").depth(113));
        world.inject(Fault::StickDisk("disk"));
        world.submit(host, writes(DISK, 0, 113));
        world.settle();
        assert!(disk_of(&dies_and_is_freed(&mut world, host)).counters.orphaned_writes > 0);
        world.heal();
        world.await_rest(seconds(1));
    }
}

#[test]
fn a_host_that_reboots_is_let_in_at_its_first_try() {
    for (seed, (protocol, profile)) in paths() {
        let mut world = world(seed, profile, 2);
        let host = world.log_in(patient(protocol));
        world.inject(Fault::PowerLoss(host, seconds(1)));
        world.submit(host, writes(DISK, 0, 4));
        finish_within(&mut world, Duration::from_millis(1100), host);
        world.run_for(seconds(5));
        assert_eq!(
            (world.reconnects(host), closed(&leave(&mut world), "replaced")),
            (1, protocol.replaces_sessions().into())
        );
    }
}

#[test]
fn a_half_open_connection_is_freed_within_ten_seconds() {
    for (seed, (protocol, profile)) in paths() {
        let mut world = world(seed, profile, 1);
        let host = world.connect(HostSpec::new(protocol, "t"));
        world.inject(Fault::PowerLoss(host, FOREVER));
        world.run_for(seconds(1));
        // An SRP login is part of the connection request.
        assert_eq!(world.status().connections[0].state, if protocol == Protocol::Srp { "active" } else { "login" });
        let status = world.await_rest(seconds(9));
        // Its probe may fail in the card first.
        assert_eq!(
            if protocol == Protocol::Srp {
                status.closed_connections.values().sum()
            } else {
                closed(&status, "peer_silent")
            },
            1
        );
    }
}

#[test]
fn a_login_that_goes_on_and_on_is_ended_at_its_deadline() {
    for (seed, protocol) in each([Protocol::Iser, Protocol::IscsiTcp]) {
        let mut world = world(seed, Profile::Rxe, 1);
        world.connect(HostSpec { dawdles: true, ..HostSpec::new(protocol, "t") });
        world.run_for(seconds(14));
        assert_eq!(world.status().connections[0].state, "login");
        assert_eq!(closed(&world.await_rest(seconds(2)), "login_timeout"), 1);
    }
}

#[test]
fn only_a_living_peer_gets_a_graceful_close() {
    for (seed, lives, protocol) in over_rdma([true, false]) {
        let mut world = world(seed, Profile::Iwarp, 1);
        let host = world.log_in(HostSpec::new(protocol, "t"));
        if lives {
            leave(&mut world);
        } else {
            let status = dies_and_is_freed(&mut world, host);
            // A card that gives up first has put the queue pair in error itself.
            if closed(&status, "peer_closed") > 0 {
                continue;
            }
        }
        assert_eq!(world.effects().contains("graceful close"), lives);
    }
}
