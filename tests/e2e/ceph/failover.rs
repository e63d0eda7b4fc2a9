//! A volume's way from one gateway to another.

use std::sync::atomic::{AtomicBool, Ordering};

use rustix::process::Signal;
use tiderace_test_ceph::Cluster;
use tiderace_test_initiator::{Command, cdb, status};

use super::{
    Gateway, Place, STANDBY, assert_says, await_shares, patiently, read_block, reason, through_any, write_block,
};
use crate::pools::{await_event, named, volume};
use crate::support::process::finish;
use crate::support::{Home, eventually};

/// The state of each port, by its id.
fn port_groups(gateway: &Gateway, lun: u16) -> Vec<(u8, u8)> {
    let report = Command::read(lun, cdb::from_fields(&[&[0xa3, 0x0a, 0, 0, 0, 0, 0, 0, 1, 0]]), 256);
    patiently(&mut gateway.path("host"), &report).good().unwrap()[4..]
        .chunks(12)
        .map(|it| (it[3], it[0] & 0xf))
        .collect()
}

#[test]
fn a_killed_owner_is_replaced_and_gets_its_share_back() {
    let place = Place::shared();
    let mut both = place.group();
    let [owner, other] = &mut both;
    let states = port_groups(owner, 0);
    assert_eq!(states, if owner.name == "one" { [(1, 0), (2, 2)] } else { [(1, 2), (2, 0)] });
    assert_eq!(port_groups(other, 0), states);
    assert_eq!(volume(&owner.server, "a")["uuid"], volume(&other.server, "a")["uuid"]);
    patiently(&mut owner.path("host"), &write_block(0, 0, 1)).good().unwrap();
    let mut path = other.path("host");
    assert_eq!(patiently(&mut path, &read_block(0, 0)).sense, Some(STANDBY));

    owner.server.stop_by(Signal::KILL);
    assert_eq!(through_any(&mut [path], &read_block(0, 0)), [1; 512]);
    assert_eq!(named(&other.server.ask_json("gateway list"), owner.name)["state"], "down");
    owner.restart();
    await_shares(&both);
    assert_eq!(through_any(&mut both.each_ref().map(|it| it.path("host")), &read_block(0, 0)), [1; 512]);
}

#[test]
fn a_frozen_owner_writes_nothing_and_serves_no_stale_read_when_it_wakes() {
    let place = Place::shared();
    let both = place.group();
    let [owner, other] = &both;
    let mut old_path = owner.path("host");
    patiently(&mut old_path, &write_block(0, 0, 1)).good().unwrap();
    owner.server.signal(Signal::STOP);
    let old_write = old_path.submit(write_block(0, 0, 2)).unwrap();
    let mut new_path = [other.path("host")];
    for block in [0, 9000] {
        through_any(&mut new_path, &write_block(0, block, 3));
    }
    let old_read = old_path.submit(read_block(0, 9000)).unwrap();
    owner.server.signal(Signal::CONT);

    assert_ne!(old_path.wait(old_write).unwrap().status, status::GOOD);
    let read = old_path.wait(old_read).unwrap();
    assert!(read.status != status::GOOD || read.data == [3; 512], "it has served a stale read");
    await_event(&owner.server, "gateway_cut_off");
    await_shares(&both);
    assert_eq!(through_any(&mut both.each_ref().map(|it| it.path("host")), &read_block(0, 0)), [3; 512]);
}

#[test]
fn drains_stops_and_upgrades_cost_a_busy_host_no_error_and_a_drain_fences_nobody() {
    let cluster = Cluster::start();
    let mut both = Place::new(&cluster).group();
    let mut paths = both.each_ref().map(|gateway| gateway.path("host"));
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for (fill, lun) in
                (1..=u8::MAX).cycle().zip([0, 1].into_iter().cycle()).take_while(|_| !is_over.load(Ordering::SeqCst))
            {
                through_any(&mut paths, &write_block(lun, 5, fill));
                assert_eq!(through_any(&mut paths, &read_block(lun, 5)), [fill; 512]);
            }
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            for (drained, other) in [(0, 1), (1, 0), (0, 1)] {
                both[other].server.ask(&format!("gateway drain {}", both[drained].name)).success();
                both[other].await_all();
                both[drained].server.ask(&format!("gateway drain {} --undo", both[drained].name)).success();
                await_shares(&both);
            }
            assert_eq!(cluster.ceph("osd blocklist ls"), "");
            both[0].server.upgrade("");
            await_shares(&both);
        }));
        is_over.store(true, Ordering::SeqCst);
        outcome.unwrap();
    });

    let fenced = cluster.ceph("osd blocklist ls");
    assert!(both[0].server.stop_by(Signal::TERM).success());
    both[1].await_all();
    assert_eq!(cluster.ceph("osd blocklist ls"), fenced);
}

#[test]
fn hundreds_of_volumes_change_hands_and_nobody_is_fenced() {
    let cluster = Cluster::start();
    let more = (0..198).map(|number| format!("[volumes.m{number}]\npool = \"ceph\"\nsize = \"8MiB\"\n"));
    let config = Place::new(&cluster).group_config() + &String::from_iter(more);
    let await_open = |gateway: &Gateway, count| eventually("its share", || (gateway.serves() == count).then_some(()));
    let first = Gateway::start("one", &config);
    await_open(&first, 200);
    let second = Gateway::start("two", &config);
    await_open(&second, 100);
    first.server.ask("gateway drain one").success();
    await_open(&second, 200);
    assert_eq!(cluster.ceph("osd blocklist ls"), "");
}

#[test]
fn gateways_that_lose_the_cluster_send_their_hosts_away_and_go_on_when_it_is_back() {
    let cluster = Cluster::start();
    let both = Place::new(&cluster).group();
    let mut paths = both.each_ref().map(|gateway| gateway.path("host"));
    through_any(&mut paths, &write_block(0, 0, 1));
    cluster.freeze();
    assert_eq!(patiently(&mut paths[0], &write_block(0, 0, 2)).sense, Some(STANDBY));
    assert_says(reason(&named(&both[0].server.ask_json("gateway list"), both[0].name)), "has not heard from");
    cluster.thaw();

    through_any(&mut paths, &write_block(0, 0, 3));
    await_shares(&both);
    assert_eq!(through_any(&mut paths, &read_block(0, 0)), [3; 512]);
    assert_eq!(cluster.ceph("osd blocklist ls"), "");
}

#[test]
fn an_unknown_gateway_is_refused_and_only_a_stopped_one_is_removed() {
    let place = Place::shared();
    let config = place.group_config();
    let first = Gateway::start("one", &config);
    first.await_all();
    let second = Home::new();
    second.write("tiderace.toml", &config);
    let refusal = finish(&mut second.serve(&["--config", "tiderace.toml", "--gateway", "three"]));
    assert_says(&refusal.error_line(), "the group has only one, two");

    let other = Gateway::start("two", &config);
    eventually("the other to serve", || (other.serves() == 1).then_some(()));
    assert_says(&first.server.ask("gateway remove two").error_line(), "is running");
    assert_says(&first.server.apply(&place.config(), " --force").error_line(), "only at a start");
    drop(other);
    first.await_all();
    first.server.ask("gateway remove two").success();
    assert!(!first.server.saved_config().contains("two"));
}
