//! Discovery, and the ways in which a connection ends.

use std::time::Duration;

use tiderace_sim::{HostSpec, Io, Outcome, Protocol, Resources, World, seeds};

use crate::{DISK, KIB, MIB, RAM, assert_all_is_back, config, workload};

#[test]
fn discovery_lists_the_target_and_leaves_nothing_behind() {
    for seed in seeds(10) {
        let mut world = World::new(seed, &config(1, 1));
        let before = world.resources();
        for protocol in [Protocol::Iser, Protocol::IscsiTcp] {
            let expected = ("iqn.2026-12.local.tiderace:t".to_owned(), vec!["192.0.2.1:3260,1".to_owned()]);
            assert_eq!(world.discover(HostSpec::discovery(protocol)), [expected]);
        }
        world.settle();
        assert_all_is_back(&mut world, before);
    }
}

#[test]
fn a_list_of_targets_longer_than_the_login_receive_comes_in_parts() {
    let target = |number| format!("targets.t{number} = {{ luns = {{ 0 = 'ram' }}, allow = ['any'] }}\n");
    let config = config(1, 1) + &(0..300).map(target).collect::<String>();
    for seed in seeds(2) {
        assert_eq!(World::new(seed, &config).discover(HostSpec::discovery(Protocol::Iser)).len(), 301);
    }
}

#[test]
fn idle_hosts_that_answer_pings_stay_logged_in() {
    for seed in seeds(3) {
        let mut world = World::new(seed, &config(2, 1));
        let hosts = Protocol::ALL.map(|protocol| world.log_in(HostSpec::new(protocol, "t")));
        world.run_for(Duration::from_secs(60));
        assert_eq!(hosts.map(|host| world.run(host, Io::read(RAM, 0, 512))), [Outcome::Good; Protocol::ALL.len()]);
    }
}

#[test]
fn a_host_that_hangs_up_at_any_step_leaves_nothing_behind() {
    for seed in seeds(50) {
        let mut world = World::new(seed, &config(1, 1));
        let before = world.resources();
        let bystander = world.connect(HostSpec::iser("t"));
        world.submit_workload(bystander, &workload(20, 256 * KIB));
        for protocol in Protocol::ALL {
            let host = world.connect(HostSpec::new(protocol, "t"));
            world.submit_workload(host, &workload(20, 256 * KIB));
            let nanos = world.random(|random| random.scaled(5000) * 1000);
            world.run_for(Duration::from_nanos(nanos));
            world.hang_up(host);
            assert_eq!(world.finish(host).len(), 20);
        }
        assert_eq!(world.finish_all(), 20);
        world.log_out_all();
        assert_all_is_back(&mut world, before);
    }
}

#[test]
fn a_stop_under_load_flushes_and_gives_everything_back() {
    for seed in seeds(20) {
        let mut world = World::new(seed, &config(2, 1));
        for protocol in Protocol::ALL {
            let host = world.log_in(HostSpec::new(protocol, "t"));
            assert_eq!(world.run(host, Io::write(DISK, 0, 4 * KIB)), Outcome::Good);
            world.submit_workload(host, &workload(60, 256 * KIB));
        }
        let micros = world.random(|random| random.scaled(1000));
        world.run_for(Duration::from_micros(micros));
        assert_eq!(world.stop(), Ok(()));
        assert_eq!(world.resources(), Resources::default());
        assert!(world.disk("disk", |disk| disk.is_durable(0..MIB.into())));
    }
}

#[test]
fn an_iser_host_that_says_hello_is_answered_and_served() {
    let mut world = World::new(0, &config(1, 1));
    let host = world.log_in(HostSpec { greets: true, ..HostSpec::iser("t") });
    world.submit_workload(host, &crate::workload(50, 64 * KIB));
    assert_eq!(world.finish_all(), 50);
}
