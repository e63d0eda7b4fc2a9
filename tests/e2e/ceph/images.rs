//! What one target does with an image: it keeps its data, its identity and its one writer.

use rustix::process::Signal;
use tiderace_test_initiator::{Command, cdb, status};

use super::{Place, assert_says, patiently, read_block, reason, write_block};
use crate::clusters::{CONFLICT, REGISTER, RESERVE, reserve_out};
use crate::pools::{await_state, new_host, volume};
use crate::support::process::{finish, tool};
use crate::support::{Disk, Home, MIB, Random, Server, assert_same, eventually};

#[test]
fn what_qemu_writes_is_what_rbd_exports_and_a_small_discard_leaves_zeroes() {
    let place = Place::shared();
    let server = Server::start(&place.config());
    let mut data = Random::new(1).bytes(8 * MIB);
    let file = server.home.write("data", &data);
    finish(tool("qemu-img").args(["convert", "-n", "-f", "raw", "-O", "raw"]).arg(file).arg(server.disk_url()))
        .success();
    let (unmap, list) = cdb::unmap(&[(8, 8)]);
    server.attach().good(Command::write(0, unmap, list));
    data[4096..8192].fill(0);

    place.rbd(&format!("export %/a {}", server.home.path("exported").display()));
    assert_same(&server.home.read("exported"), &data);
    assert_same(&server.attach().read_at(0, 8 * MIB), &data);
}

#[test]
fn a_host_that_stops_inside_a_long_write_holds_up_no_other() {
    let server = Server::start(&Place::shared().config());
    let (mut stopping, mut other) = (server.attach(), new_host(&server));
    let data = Random::new(2).bytes(MIB);
    let write = stopping.submit(Command::write(0, cdb::write16(0, 2048), data.clone()).held()).unwrap();
    stopping.wait_for_r2t(write).unwrap();

    eventually("the immediate data to be written", || (other.read_at(0, 512) == data[..512]).then_some(()));
    stopping.release(write).unwrap();
    assert_eq!(stopping.wait(write).unwrap().status, status::GOOD);
    assert_same(&other.read_at(0, MIB), &data);
}

#[test]
fn a_killed_target_is_fenced_and_its_successor_has_its_data_identity_and_reservations() {
    let place = Place::shared();
    let mut server = Server::start(&place.config());
    let uuid = volume(&server, "a")["uuid"].clone();
    let mut holder = server.attach();
    holder.good(reserve_out(0, REGISTER, 0, 0, 7));
    holder.good(reserve_out(0, RESERVE, 1, 7, 0));
    holder.good(write_block(0, 3, 9));
    let watcher = place.rbd("status %/a");
    let address = watcher.split_once("watcher=").unwrap().1.split(' ').next().unwrap();
    server.stop_by(Signal::KILL);

    let server = Server::spawn(&server.home, server.home.serve(&["--config", "tiderace.toml"]));
    assert_eq!(await_state(&server, "a", "online")["uuid"], uuid);
    let blocklist = place.cluster.ceph("osd blocklist ls");
    let until = blocklist.lines().find_map(|line| line.strip_prefix(address)).expect(&blocklist).trim();
    let created = &server.stderr()[..4].parse::<u32>().unwrap();
    assert!(until[..4].parse::<u32>().unwrap() >= created + 9, "it is blocklisted only until {until}");
    let mut other = new_host(&server);
    assert_eq!(other.read_at(3, 512), [9; 512]);
    assert_eq!(other.run(write_block(0, 3, 1)).unwrap().status, CONFLICT);
}

#[test]
fn a_second_target_waits_for_the_first_to_stop_and_no_other_program_can_write() {
    let place = Place::shared();
    let mut first = Server::start(&place.config());
    first.attach().good(write_block(0, 0, 5));
    let second = Server::start(&place.config());
    assert_says(reason(&volume(&second, "a")), "another tiderace on");
    assert_eq!(volume(&second, "a")["uuid"], volume(&first, "a")["uuid"]);
    let bench = format!("bench --io-type write --io-total 4K --io-size 4K {}/a", place.spec);
    _ = place.cluster.try_rbd(&bench);
    assert_eq!(first.attach().read_at(0, 512), [5; 512]);

    assert!(first.stop_by(Signal::TERM).success());
    await_state(&second, "a", "online");
    assert_eq!(second.attach().read_at(0, 512), [5; 512]);
}

#[test]
fn a_fenced_target_serves_no_stale_read_even_of_what_it_knows_as_a_hole() {
    let place = Place::shared();
    let server = Server::start(&place.config());
    let mut host = server.attach();
    assert_eq!(host.read_at(0, 512), [0; 512]);
    server.signal(Signal::STOP);
    let watcher = place.rbd("status %/a");
    place
        .cluster
        .ceph(&format!("osd blocklist add {}", watcher.split_once("watcher=").unwrap().1.split(' ').next().unwrap()));
    place.rbd("bench --io-type write --io-pattern seq --io-total 4K --io-size 4K %/a");
    place.rbd(&format!("export %/a {}", server.home.path("exported").display()));
    let written = server.home.read("exported")[..512].to_vec();

    let read = host.submit(read_block(0, 0)).unwrap();
    server.signal(Signal::CONT);
    let first = host.wait(read).unwrap();
    assert!(first.status != status::GOOD || first.data == written, "it has served a stale read");
    assert_eq!(patiently(&mut host, &read_block(0, 0)).good().unwrap(), written);
}

#[test]
fn an_image_that_exists_is_served_only_by_its_name_and_never_with_a_cache() {
    let place = Place::shared();
    let server = Server::start(&place.config());
    let data = Random::new(2).bytes(MIB);
    let file = server.home.write("data", &data);
    place.rbd(&format!("import --image-feature layering {} %/old", file.display()));
    assert_says(&server.ask("volume add old --pool ceph --size 1MiB").error_line(), "--image old");
    assert_says(&server.ask("volume add x --pool ceph --image none").error_line(), "has no image none");
    assert_says(&server.ask("volume add x --pool ceph --image a").error_line(), "has the same image");
    place.rbd("config image set %/old rbd_cache true");
    assert_says(&server.ask("volume add vm --pool ceph --image old").error_line(), "sets rbd_cache");
    place.rbd("config image remove %/old rbd_cache");

    // As a client leaves it that has died with a persistent cache. `rbd` cannot set that feature.
    let (layering, dirty_cache) = (1u64, 1 << 11);
    let info: serde_json::Value = serde_json::from_str(&place.rbd("info --format json %/old")).unwrap();
    let set_features = |features: u64| {
        let file = server.home.write("features", features.to_le_bytes());
        let header = format!("--pool {} rbd_header.{}", place.spec.replace('/', " -N "), info["id"].as_str().unwrap());
        place.cluster.rados(&format!("setomapval {header} features --input-file {}", file.display()));
    };
    set_features(layering | dirty_cache);
    assert_says(&server.ask("volume add vm --pool ceph --image old").error_line(), "rbd persistent-cache flush");
    set_features(layering);

    server.ask("volume add vm --pool ceph --image old --target disk0").success();
    assert_same(&new_host(&server).good(Command::read(2, cdb::read16(0, 2048), MIB)), &data);
    server.ask("volume remove vm --force").success();
    server.ask("volume remove old --delete");
    assert_eq!(place.rbd("ls %"), "a\nb\nold\n");
}

#[test]
fn an_image_that_is_deleted_or_shrunk_behind_its_back_is_not_made_anew() {
    let place = Place::shared();
    let home = Home::new();
    drop(Server::spawn(&home, home.serve_config(&place.config())));
    place.rbd("rm %/a");
    place.rbd("resize --allow-shrink --size 4M %/b");

    let server = Server::spawn(&home, home.serve_config(&place.config()));
    assert_says(reason(&volume(&server, "a")), "put the image back");
    assert_says(reason(&volume(&server, "b")), "has 4 MiB of its 8 MiB");
    assert_eq!(place.rbd("ls %"), "b\n");
    server.ask("volume resize b 4MiB").success();
    await_state(&server, "b", "online");
}

#[test]
fn an_upgrade_keeps_the_connections_and_loses_no_write() {
    let place = Place::shared();
    let mut server = Server::installed(&Home::new(), &place.config());
    let mut host = server.attach();
    for round in 1..=3 {
        patiently(&mut host, &write_block(0, round.into(), round)).good().unwrap();
        server.upgrade("");
        assert_eq!(patiently(&mut host, &read_block(0, round.into())).good().unwrap(), [round; 512]);
        await_state(&server, "b", "online");
    }
}
