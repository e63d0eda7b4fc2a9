//! Upgrades amid load and faults.

use std::time::Duration;

use tiderace_sim::{Fault, HostSpec, Io, Outcome, Profile, Protocol, World};

use crate::late_writes::{CONTESTED, with_unread_write};
use crate::{BOUND, DISK, KIB, RAM, closed, config, each, finish_within, leave, load, patient, seconds, world, writes};

const TCP: [Protocol; 3] = [Protocol::IscsiTcp, Protocol::NvmeTcp, Protocol::NvmeTls];

#[test]
fn tcp_hosts_go_on_through_upgrades_at_any_step_of_their_commands() {
    for (seed, protocol) in each(TCP) {
        let mut world = world(seed, Profile::Rxe, 2);
        let host = world.log_in(HostSpec::new(protocol, "t"));
        for _ in 0..20 {
            load(&mut world, host);
            world.upgrade().unwrap();
            world.fail_upgrade(Duration::from_millis(300)).unwrap();
        }
        finish_within(&mut world, seconds(1), host);
        assert!(world.effects().contains("unread bytes handed over"));
        assert_eq!(world.status().upgrades, 20);
        leave(&mut world);
    }
}

#[test]
fn a_login_goes_on_through_an_upgrade_at_any_step() {
    for (seed, protocol) in each(TCP) {
        let mut world = world(seed, Profile::Rxe, 2);
        for steps in 0..60 {
            // A handshake cannot pass to another process.
            let spec = if protocol == Protocol::NvmeTls { patient(protocol) } else { HostSpec::new(protocol, "t") };
            let host = world.connect(spec);
            world.submit(host, [Io::write(RAM, 0, 4 * KIB)]);
            world.run_steps(2 * steps, seconds(1));
            world.upgrade().unwrap();
            finish_within(&mut world, seconds(1), host);
            world.log_out_all();
        }
        leave(&mut world);
    }
}

#[test]
fn rdma_hosts_reconnect_after_an_upgrade_and_stay_through_one_that_fails() {
    for (seed, protocol) in each(Protocol::RDMA) {
        let mut world = world(seed, Profile::Mlx5, 2);
        let host = world.log_in(patient(protocol));
        load(&mut world, host);
        world.fail_upgrade(seconds(2)).unwrap();
        finish_within(&mut world, seconds(1), host);
        assert_eq!(world.reconnects(host), 0);
        load(&mut world, host);
        world.upgrade().unwrap();
        world.submit(host, writes(DISK, 0, 4));
        finish_within(&mut world, seconds(2), host);
        assert_eq!(world.reconnects(host), 1);
        assert!(closed(&leave(&mut world), "upgraded") > 0);
    }
}

#[test]
fn a_stuck_disk_has_the_upgrade_refused_by_its_name_and_other_hosts_go_on() {
    for ((seed, protocol), stuck_for) in
        each(Protocol::ALL).flat_map(|it| [(it, Duration::from_millis(5)), (it, seconds(7))])
    {
        let mut world = world(seed, Profile::Rxe, 2);
        let [waiting, other] = [patient(protocol), HostSpec::new(Protocol::IscsiTcp, "t")].map(|it| world.log_in(it));
        world.inject(Fault::StickDisk("disk"));
        world.submit(waiting, writes(DISK, 0, 4));
        world.run_for(stuck_for);
        world.submit(other, writes(RAM, 0, 200));
        let why = world.upgrade().unwrap_err();
        assert!(why.contains("volume disk"), "{why}");
        finish_within(&mut world, seconds(1), other);
        world.heal();
        finish_within(&mut world, seconds(1), waiting);
        world.upgrade().unwrap();
    }
}

#[test]
fn a_host_that_takes_no_data_is_dropped_and_the_upgrade_goes_through() {
    for (seed, protocol) in each(TCP) {
        let mut world = world(seed, Profile::Rxe, 2);
        let [stalled, other] = [(); 2].map(|()| world.log_in(HostSpec::new(protocol, "t")));
        world.inject(Fault::ReadSlowly(stalled, 512));
        world.submit(stalled, [Io::read(RAM, 0, 64 * KIB)]);
        world.run_steps(60, seconds(1));
        world.inject(Fault::StallHost(stalled, seconds(60)));
        load(&mut world, other);
        let began = world.now();
        world.upgrade().unwrap();
        assert!(world.now().since(began) < seconds(1) + 2 * tiderace_config::TICK);
        finish_within(&mut world, seconds(1), other);
        assert_eq!(closed(&world.status(), "transfer_stalled"), 1, "{protocol:?}");
    }
}

#[test]
fn a_limit_does_not_draw_out_the_pause_and_holds_again_afterwards() {
    for (seed, protocol) in each(TCP) {
        let slow = "targets.slow = { luns = { 1 = 'disk' }, allow = 'any', max_iops = 10 }";
        let mut world = World::new(seed, &(config(BOUND, 2, "16MiB") + slow));
        world.patience = seconds(1);
        let host = world.log_in(HostSpec::new(protocol, "slow").depth(16));
        world.submit(host, writes(DISK, 0, 100));
        for upgrade in [World::upgrade, |world: &mut World| world.fail_upgrade(Duration::ZERO)] {
            world.run_for(seconds(1));
            let began = world.now();
            upgrade(&mut world).unwrap();
            assert!(world.now().since(began) < Duration::from_millis(100));
            world.run_for(Duration::from_millis(100));
            world.take_results(host);
            world.run_for(seconds(1));
            assert!((5..15).contains(&world.take_results(host).len()));
        }
    }
}

#[test]
fn a_write_that_lay_unread_through_an_upgrade_never_lands_on_a_newer_one() {
    for (seed, protocol) in each(TCP) {
        let (mut world, [old, new]) = with_unread_write(seed, protocol);
        assert_eq!(world.run(new, CONTESTED), Outcome::Good);
        world.upgrade().unwrap();
        assert!(world.finish(old).contains(&(CONTESTED, Outcome::Busy)), "{protocol:?}");
        assert!(world.holds_newest_write("disk", 0));
    }
}

#[test]
fn too_much_unread_input_has_the_upgrade_refused_and_hosts_lose_none_of_it() {
    for (seed, protocol) in each(TCP) {
        let mut world = world(seed, Profile::Rxe, 2);
        let hosts = [(); 4].map(|()| world.log_in(HostSpec::new(protocol, "t")));
        let mut refusals = Vec::new();
        for (steps, spare_bytes) in (1..20).zip([0, 16 << 10, 64 << 10, 256 << 10, 1 << 20].into_iter().cycle()) {
            world.spare_bytes = spare_bytes;
            for (first, host) in (0..).step_by(64).zip(hosts) {
                world.submit(host, [Io::write(DISK, first * 4096, 128 * KIB)]);
                world.submit(host, writes(RAM, first, 64));
            }
            world.run_steps(3 * steps, seconds(1));
            refusals.extend(world.upgrade().err());
            hosts.into_iter().for_each(|host| finish_within(&mut world, seconds(1), host));
        }
        assert!(
            refusals.iter().any(|why| why.contains("that can be kept, ") && why.contains("connection drop")),
            "{protocol:?} {refusals:?}"
        );
        assert_eq!(hosts.map(|host| world.reconnects(host)), [0; 4]);
        leave(&mut world);
    }
}

#[test]
fn a_checkpoint_that_does_not_fit_in_memory_has_the_upgrade_refused() {
    for (seed, protocol) in each(TCP) {
        let mut world = world(seed, Profile::Rxe, 2);
        world.spare_bytes = 64 << 10;
        let first = world.log_in(HostSpec::new(protocol, "t"));
        world.upgrade().unwrap();
        for _ in 0..20 {
            world.log_in(HostSpec::new(protocol, "t"));
        }
        let why = world.upgrade().unwrap_err();
        assert!(why.contains("more than the 64 KiB of memory that can be spared"), "{why}");
        load(&mut world, first);
        finish_within(&mut world, seconds(1), first);
        world.spare_bytes = 1 << 20;
        world.upgrade().unwrap();
        leave(&mut world);
    }
}

#[test]
fn commands_that_were_set_aside_never_land_inside_a_pdu_when_a_pause_is_given_up() {
    for (seed, protocol) in each(TCP) {
        let mut world = world(seed, Profile::Rxe, 1);
        let spec = HostSpec::new(protocol, "t");
        let with_digests =
            HostSpec { digests: true, ..spec.clone() }.key("HeaderDigest", "CRC32C").key("DataDigest", "CRC32C");
        let host = world.log_in(if seed % 2 == 0 { spec } else { with_digests });
        for steps in 0..60 {
            world.submit(host, (0..2).map(|number| Io::write(DISK, number << 18, 256 * KIB)));
            world.submit(host, writes(RAM, 0, 40));
            world.run_steps(5 + steps % 7 * 3, seconds(1));
            world.interrupt_upgrade(steps).unwrap();
            // The next pause may begin before this one is over on each connection.
            match steps % 3 {
                0 => world.interrupt_upgrade(steps / 2).unwrap(),
                1 => world.upgrade().unwrap(),
                _ => {}
            }
            finish_within(&mut world, seconds(1), host);
            world.submit(host, [Io::read(DISK, 0, 512 * KIB), Io::read(RAM, 0, 160 * KIB)]);
            finish_within(&mut world, seconds(1), host);
        }
        leave(&mut world);
    }
}
