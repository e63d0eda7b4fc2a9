//! An operator's mistakes with images cost no data.

use tiderace_test_initiator::status;

use super::{Gateway, Place, assert_says, patiently, read_block, reason, through_any, write_block};
use crate::pools::{await_state, new_host, start_job, volume};
use crate::support::{Disk, Server, eventually};

#[test]
fn an_image_that_is_shrunk_while_it_is_served_goes_offline_and_never_reads_as_zeroes() {
    let place = Place::shared();
    let server = Server::start(&(place.config() + "offline_timeout = \"0s\"\n"));
    let mut host = server.attach();
    host.good(write_block(0, 16_000, 9));
    place.rbd("resize --allow-shrink --size 4M %/a");

    assert_ne!(host.run(read_block(0, 16_000)).unwrap().status, status::GOOD);
    eventually("the reason", || reason(&volume(&server, "a")).contains("has 4 MiB of its 8 MiB").then_some(()));
}

#[test]
fn an_image_whose_lock_is_lost_or_comes_to_be_needed_for_reads_is_opened_afresh() {
    let place = Place::shared();
    let server = Server::start(&place.config());
    let mut host = new_host(&server);
    place.rbd("feature disable %/a fast-diff object-map exclusive-lock");
    host.good(write_block(0, 0, 1));
    place.rbd("feature enable %/a exclusive-lock");
    // librbd learns of a change only while it does a write, and lets that one through.
    for fill in [2, 3] {
        patiently(&mut host, &write_block(0, 0, fill)).good().unwrap();
    }
    assert_says(&place.rbd("lock ls %/a"), "1 exclusive lock");

    place.rbd("feature disable %/b fast-diff object-map exclusive-lock");
    place.rbd("feature enable %/b exclusive-lock journaling");
    host.submit(read_block(1, 0)).unwrap();
    eventually("the reason", || reason(&volume(&server, "b")).contains("journaling").then_some(()));
}

#[test]
fn a_renamed_image_is_not_grown_and_no_target_makes_an_empty_one_in_its_place() {
    let place = Place::shared();
    let server = Server::start(&place.config());
    let uuid = volume(&server, "a")["uuid"].clone();
    place.rbd("mv %/a %/other");
    assert_says(&server.ask("volume resize a 16MiB").error_line(), "if it was renamed");
    assert_says(&place.rbd("info %/other"), "size 8 MiB");
    drop(server);

    let elsewhere = Server::start(&place.config());
    assert_says(reason(&volume(&elsewhere, "a")), "if it was renamed");
    assert_eq!(place.rbd("ls %"), "b\nother\n");
    drop(elsewhere);
    let mended = Server::start(&place.config().replacen("size = ", "image = \"other\"\nsize = ", 1));
    assert_eq!(await_state(&mended, "a", "online")["uuid"], uuid);
}

#[test]
fn a_read_only_image_of_another_program_is_not_grown_restored_or_deleted_unasked() {
    let place = Place::shared();
    let server = Server::start(&place.config());
    place.rbd("create --size 8M %/vm");
    let add = "volume add vm --pool ceph --image vm --read-only";
    assert_says(&server.ask(&format!("{add} --size 16MiB")).error_line(), "does not grow");
    server.ask(add).success();
    assert_says(&server.ask("volume resize vm 16MiB").error_line(), "does not grow");
    assert_says(&server.ask("volume remove vm --delete").error_line(), "has not made image vm");
    server.ask("snapshot add vm@one").success();
    assert_says(&server.ask("snapshot restore vm@one --force").error_line(), "is read-only");
    assert_says(&place.rbd("info %/vm"), "size 8 MiB");
}

#[test]
fn a_clone_that_is_flattened_while_it_is_served_keeps_its_data() {
    let place = Place::shared();
    let server = Server::start(&place.config());
    new_host(&server).good(write_block(1, 7, 7));
    server.ask("snapshot add b@base").success();
    server.ask("volume add copy --from b@base --target disk0").success();
    place.rbd("flatten %/copy");
    server.ask("snapshot remove b@base").success();
    server.ask("volume remove b --delete --force").success();
    assert_eq!(patiently(&mut new_host(&server), &read_block(2, 7)).data, [7; 512]);
}

#[test]
fn a_restore_through_another_gateway_needs_force_and_is_not_called_failed_when_cancelled() {
    let place = Place::shared();
    let [owner, other] = place.group();
    let mut path = owner.path("host");
    patiently(&mut path, &write_block(0, 0, 1)).good().unwrap();
    other.server.ask("snapshot add a@old").success();
    patiently(&mut path, &write_block(0, 0, 2)).good().unwrap();
    assert_says(&other.server.ask("snapshot restore a@old").error_line(), "--force");

    let job = start_job(&other.server, "snapshot restore a@old --force");
    other.server.ask(&format!("job cancel {job}")).success();
    other.server.ask(&format!("job wait {job}")).success();
    assert_eq!(through_any(&mut [owner.path("new"), other.path("new")], &read_block(0, 0)), [1; 512]);
}

#[test]
fn a_change_that_the_group_refuses_grows_no_image() {
    let place = Place::shared();
    let config = place.group_config();
    let behind = Gateway::start("one", &config);
    behind.await_all();
    let ahead = Gateway::start("two", &config);
    ahead.server.home.write("secret", "a secret of some length");

    // So the gateway that is behind keeps its volumes.
    ahead.server.ask("gateway drain two").success();
    behind.await_all();
    let with_secret = ahead.server.saved_config() + "[discovery]\nchap_user = \"x\"\nchap_secret_file = \"secret\"\n";
    ahead.server.apply(&with_secret, "").success();

    assert_says(&behind.server.ask("volume resize a 16MiB").error_line(), "does not have in force yet");
    assert_says(&place.rbd("info %/a"), "size 8 MiB");
}
