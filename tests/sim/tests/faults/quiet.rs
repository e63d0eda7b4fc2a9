//! Software that is quiet on a machine that answers, and stalls of our own.

use tiderace_sim::{FOREVER, Fault};

use super::*;

fn with_keep_alive(protocol: Protocol, keep_alive: Duration) -> HostSpec {
    HostSpec { keep_alive, ..HostSpec::new(protocol, "t") }
}

#[test]
fn a_paused_host_goes_on_after_more_than_a_minute_whether_idle_or_busy() {
    for ((seed, protocol), is_busy) in each(Protocol::ALL).flat_map(|case| [(case, false), (case, true)]) {
        let mut world = world(seed, Profile::Rxe, 1);
        let host = world.log_in(with_keep_alive(protocol, seconds(300)));
        if is_busy {
            world.submit(host, [Io::write(DISK, 0, 512 * KIB), Io::read(OTHER_DISK, 0, 1024 * KIB)]);
            world.run_steps(10, seconds(1));
        }
        world.inject(Fault::StallHost(host, seconds(80)));
        world.run_for(seconds(81));
        world.submit(host, [Io::write(RAM, 0, 512)]);
        finish_within(&mut world, seconds(1), host);
        assert!(world.status().closed_connections.is_empty(), "{protocol:?}");
    }
}

#[test]
fn a_hung_host_is_dropped_at_quiet_timeout_and_not_blamed_on_its_machine() {
    for (seed, protocol) in each(Protocol::SCSI) {
        let mut world = world(seed, Profile::Mlx5, 1);
        let host = world.log_in(HostSpec::new(protocol, "t"));
        world.inject(Fault::StallHost(host, FOREVER));
        world.run_for(seconds(89));
        assert_eq!(world.status().connections.len(), 1);
        assert_eq!(closed(&world.await_rest(seconds(3)), "peer_quiet"), 1);
    }
}

#[test]
fn a_quiet_host_whose_machine_then_dies_is_freed_within_ten_seconds() {
    for (seed, protocol) in each(Protocol::ALL) {
        let mut world = world(seed, Profile::Rxe, 1);
        let host = world.log_in(with_keep_alive(protocol, seconds(300)));
        world.inject(Fault::StallHost(host, FOREVER));
        world.run_for(seconds(30));
        world.inject(Fault::PowerLoss(host, FOREVER));
        assert_eq!(closed(&world.await_rest(seconds(10)), "peer_quiet"), 0);
    }
}

#[test]
fn an_nvme_host_that_is_late_with_its_data_gets_its_own_keep_alive_time() {
    for seed in seeds(4) {
        let mut world = world(seed, Profile::Rxe, 1);
        let host = world.log_in(with_keep_alive(Protocol::NvmeTcp, seconds(200)));
        world.submit(host, [Io::write(DISK, 0, 1024 * KIB); 16]);
        world.run_steps(10, seconds(1));
        world.inject(Fault::StallHost(host, FOREVER));
        world.run_for(seconds(199));
        let status = world.status();
        assert!(status.connections.len() == 2 && status.cores[0].pool.as_ref().unwrap().stats.in_use > 0);
        world.await_rest(seconds(3));
    }
}

#[test]
fn paused_hosts_that_hold_the_buffers_which_another_needs_get_only_peer_timeout() {
    for (seed, protocol) in each([Protocol::IscsiTcp, Protocol::NvmeTcp]) {
        let mut world = World::new(seed, &config(BOUND, 1, "4MiB"));
        let [paused @ .., bystander] = [(); 5].map(|()| world.log_in(with_keep_alive(protocol, seconds(300))));
        for host in paused {
            world.submit(host, [Io::read(RAM, 0, 1024 * KIB); 16]);
            world.run_steps(1, seconds(1));
            world.inject(Fault::ReadSlowly(host, 0));
            world.run_for(Duration::from_millis(100));
            world.inject(Fault::StallHost(host, FOREVER));
        }
        world.submit(bystander, [Io::read(RAM, 0, 128 * KIB)]);
        world.run_for(seconds(5));
        assert!(!world.is_idle(bystander), "the paused hosts have left it a buffer");
        finish_within(&mut world, seconds(5), bystander);
        assert!(closed(&world.status(), "transfer_stalled") > 0);
    }
}

#[test]
fn time_in_which_the_target_did_not_run_counts_against_no_host() {
    for (seed, stall) in each([12, 200]) {
        let mut world = world(seed, Profile::Rxe, 2);
        let hosts = Protocol::ALL.map(|protocol| world.log_in(HostSpec::new(protocol, "t")));
        hosts.into_iter().for_each(|host| world.submit(host, writes(DISK, 0, 8).chain([Io::write(RAM, 0, 512 * KIB)])));
        world.run_steps(100, seconds(1));
        let late = world.connect(HostSpec::tcp("t"));
        world.run_steps(10, seconds(1));
        let stall = seconds(stall);
        for fault in [Fault::StallCore(0, stall), Fault::StallCore(1, stall), Fault::StallControl(stall)] {
            world.inject(fault);
        }
        world.run_for(stall + seconds(10));
        assert!(hosts.into_iter().chain([late]).all(|host| world.is_logged_in(host) && world.is_idle(host)));
        assert!(world.status().closed_connections.is_empty());
    }
}

#[test]
fn a_write_that_waited_for_a_stalled_core_never_lands_on_a_newer_one() {
    for (seed, protocol) in each(Protocol::ALL) {
        let mut world = world(seed, Profile::Rxe, 2);
        let old = world.log_in(with_keep_alive(protocol, seconds(300)));
        let new = world.log_in(with_keep_alive(protocol, seconds(300)));
        let status = world.status();
        let io_connection = status.connections.iter().rfind(|it| it.initiator == status.connections[0].initiator);
        world.inject(Fault::StallCore(io_connection.unwrap().core, seconds(12)));
        world.submit(old, writes(DISK, 0, 1));
        world.run_for(seconds(10));
        // An NVMe host closes a controller before it repeats its commands elsewhere.
        if protocol.is_nvme() {
            world.hang_up(old);
        }
        assert_eq!(world.run(new, Io::write(DISK, 0, 4 * KIB)), Outcome::Good, "{protocol:?}");
        world.run_for(seconds(3));
        assert!(world.holds_newest_write("disk", 0), "{protocol:?}");
    }
}

#[test]
fn a_path_that_its_host_closed_while_the_whole_target_stood_still_writes_nothing_more() {
    for (seed, protocol) in each([Protocol::IscsiTcp, Protocol::NvmeTcp]) {
        let mut world = world(seed, Profile::Rxe, 1);
        let host = world.log_in(with_keep_alive(protocol, seconds(300)));
        world.inject(Fault::StallCore(0, seconds(12)));
        world.submit(host, writes(DISK, 0, 4));
        world.run_for(seconds(10));
        world.hang_up(host);
        world.run_for(seconds(3));
        assert_eq!(world.disk("disk", |disk| disk.counters.writes), 0, "{protocol:?}");
    }
}
