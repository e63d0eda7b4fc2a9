//! A group has one config and one set of reservations, and shows hosts one target.

use rustix::process::Signal;
use tiderace_test_initiator::{Command, Sense, Session, cdb, status};

use super::{
    Gateway, Place, STANDBY, assert_says, await_shares, patiently, read_block, reason, through_any, write_block,
};
use crate::clusters::{CONFLICT, REGISTER, RESERVE, reserve_out};
use crate::pools::{await_state, named, volume};
use crate::support::process::{finish, tool};
use crate::support::{NvmeHost, NvmeQueue, eventually};

const PREEMPT_AND_ABORT: u8 = 5;
const REGISTRANTS_ONLY: u8 = 5;
const PATH_INACCESSIBLE: u16 = 0x302;
const READY_AND_SHUT_DOWN: u8 = 0x09;

fn out(path: &mut Session, action: u8, key: u64, other_key: u64) -> u8 {
    patiently(path, &reserve_out(0, action, REGISTRANTS_ONLY, key, other_key)).status
}

#[test]
fn a_host_that_is_fenced_through_one_gateway_stays_fenced_through_the_other() {
    let place = Place::shared();
    let [mut owner, other] = place.group();
    let [mut winner, mut loser] = ["winner", "loser"].map(|host| [owner.path(host), other.path(host)]);
    for (paths, key) in [(&mut winner, 1), (&mut loser, 2)] {
        assert_eq!(paths.each_mut().map(|path| out(path, REGISTER, 0, key)), [status::GOOD; 2]);
    }
    assert_eq!(out(&mut loser[0], RESERVE, 2, 0), status::GOOD);
    through_any(&mut loser, &write_block(0, 0, 2));

    assert_eq!(out(&mut winner[1], PREEMPT_AND_ABORT, 1, 2), status::GOOD);
    assert_eq!(loser[0].run(write_block(0, 0, 9)).unwrap().sense, Some(Sense(0x06, 0x2a, 0x05)));
    assert_eq!(patiently(&mut loser[0], &write_block(0, 0, 9)).status, CONFLICT);
    through_any(&mut winner, &write_block(0, 0, 1));

    owner.server.stop_by(Signal::KILL);
    other.await_all();
    assert_eq!(patiently(&mut loser[1], &write_block(0, 0, 9)).status, CONFLICT);
    assert_eq!(patiently(&mut winner[1], &read_block(0, 0)).data, [1; 512]);
    assert_eq!(patiently(&mut winner[1], &write_block(0, 0, 1)).status, status::GOOD);
}

#[test]
fn of_two_hosts_that_preempt_each_other_through_two_gateways_just_one_wins() {
    let place = Place::shared();
    let both = place.group();
    let mut paths = [both[0].path("first"), both[1].path("second")];
    for _ in 0..10 {
        for (path, key) in paths.iter_mut().zip([1, 2]) {
            assert_eq!(out(path, 6, 0, key), status::GOOD);
        }
        let outcomes = std::thread::scope(|scope| {
            let [first, second] = &mut paths;
            [scope.spawn(|| out(first, 4, 1, 2)), scope.spawn(|| out(second, 4, 2, 1))].map(|it| it.join().unwrap())
        });
        assert!(matches!(outcomes, [status::GOOD, CONFLICT] | [CONFLICT, status::GOOD]), "{outcomes:?}");
    }
    // It would be kept only by the gateway that does not serve the volume.
    assert_eq!(
        patiently(&mut both[0].path("old"), &Command::plain(1, cdb::from_fields(&[&[0x16]]))).sense,
        Some(STANDBY)
    );
}

#[test]
fn a_preemption_is_not_acknowledged_while_a_frozen_owner_could_still_serve_the_loser() {
    let place = Place::shared();
    let [owner, other] = place.group();
    let (mut loser, mut winner) = (owner.path("loser"), other.path("winner"));
    assert_eq!(
        [out(&mut loser, REGISTER, 0, 2), out(&mut loser, RESERVE, 2, 0), out(&mut winner, REGISTER, 0, 1)],
        [0; 3]
    );
    owner.server.signal(Signal::STOP);
    let write = loser.submit(write_block(0, 0, 2)).unwrap();
    let first = winner.run(reserve_out(0, PREEMPT_AND_ABORT, REGISTRANTS_ONLY, 1, 2)).unwrap();
    let has_taken_over = volume(&other.server, "a")["owner"] == other.name;
    owner.server.signal(Signal::CONT);
    assert!(first.status != status::GOOD || has_taken_over);
    assert!(first.status != status::GOOD || loser.wait(write).unwrap().status != status::GOOD);
}

#[test]
fn discovery_names_every_gateway_and_controller_ids_do_not_collide() {
    let place = Place::shared();
    let both = place.group();
    let portals = finish(tool("iscsi-ls").arg(format!("iscsi://{}", both[0].server.address))).success();
    let log = NvmeQueue::asking_for_log(both[1].nvme_address(), 4096).take_log();
    for gateway in &both {
        assert_says(&portals, &gateway.server.address.to_string());
        assert_says(&String::from_utf8_lossy(&log), &format!("{} ", gateway.nvme_address().ip()));
    }
    let mut hosts = both.each_ref().map(|gateway| NvmeHost::connect(gateway.nvme_address(), 1));
    let [first, second] = hosts.each_mut().map(|host| host.identify(1, 0));
    assert_eq!(first[4..64], second[4..64], "the serial number and the model");
    let ids = [first, second].map(|data| u16::from_le_bytes([data[78], data[79]]));
    assert!(ids[0].abs_diff(ids[1]) > 4000, "{ids:?}");
    assert_eq!(hosts[0].identify(3, 1), hosts[1].identify(3, 1));
    assert_eq!(hosts.each_mut().map(|host| host.write(0, &[1; 512])), [0, PATH_INACCESSIBLE]);
    assert_eq!(hosts.each_mut().map(NvmeHost::shut_down), [READY_AND_SHUT_DOWN; 2]);
}

#[test]
fn a_change_on_any_gateway_is_in_force_on_all_and_on_one_that_was_down() {
    let place = Place::shared();
    let mut both = place.group();
    let [owner, other] = &mut both;
    other.server.ask("volume resize a 16MiB").success();
    for gateway in [&*owner, &*other] {
        eventually("the new size", || (volume(&gateway.server, "a")["bytes"] == 16 << 20).then_some(()));
    }
    patiently(&mut owner.path("host"), &write_block(0, 30_000, 4)).good().unwrap();
    other.server.ask("snapshot add a@both b@both").success();
    owner.server.ask("volume add copy --from a@both --target disk0").success();
    assert_eq!(volume(&owner.server, "copy")["uuid"], volume(&other.server, "copy")["uuid"]);
    assert_eq!(through_any(&mut [owner.path("new"), other.path("new")], &read_block(2, 30_000)), [4; 512]);
    assert_eq!(owner.server.saved_config(), other.server.saved_config());

    let old = volume(&other.server, "a")["uuid"].clone();
    patiently(&mut owner.path("host"), &write_block(0, 30_000, 5)).good().unwrap();
    other.server.ask("snapshot restore a@both --force").success();
    let new = volume(&other.server, "a")["uuid"].clone();
    assert!(new != old && volume(&owner.server, "a")["uuid"] == new);
    assert_eq!(through_any(&mut [owner.path("newer"), other.path("newer")], &read_block(0, 30_000)), [4; 512]);

    owner.server.stop_by(Signal::TERM);
    assert_says(&other.server.ask("volume remove copy --delete --force").success(), "is down");
    owner.restart();
    assert_eq!(owner.server.saved_config(), other.server.saved_config());
    assert_says(&String::from_utf8(owner.server.home.read("tiderace.toml.replaced")).unwrap(), "volumes.copy");
    await_shares(&both);
    assert_eq!(place.rbd("ls %"), "a\nb\n");
}

#[test]
fn a_gateway_that_cannot_take_a_change_says_so_and_gives_its_volumes_up_until_it_can() {
    let place = Place::shared();
    let [first, second] = place.group();
    let secret = |gateway: &Gateway| gateway.server.home.write("secret", "a secret of some length");
    secret(&first);
    let config = first.server.saved_config() + "[discovery]\nchap_user = \"x\"\nchap_secret_file = \"secret\"\n";
    assert_says(
        &first.server.apply(&config, "").success(),
        &format!("gateway {} does not have the change", second.name),
    );
    first.await_all();
    assert_says(reason(&named(&first.server.ask_json("gateway list"), second.name)), "secret");
    assert_says(&second.server.ask("volume drain a").error_line(), "does not have in force yet");

    secret(&second);
    await_shares(&[first, second]);
}

#[test]
fn a_target_that_forms_a_group_keeps_its_disks() {
    let place = Place::shared();
    let alone = crate::support::Server::start(&place.config());
    patiently(&mut alone.attach(), &write_block(0, 0, 6)).good().unwrap();
    let uuid = volume(&alone, "a")["uuid"].clone();
    let gateway = Gateway::start("one", &place.group_config());
    eventually("the gateway to wait", || {
        reason(&volume(&gateway.server, "a")).contains("another tiderace").then_some(())
    });
    drop(alone);
    assert_eq!(await_state(&gateway.server, "a", "online")["uuid"], uuid);
    assert_eq!(patiently(&mut gateway.path("host"), &read_block(0, 0)).data, [6; 512]);
}
