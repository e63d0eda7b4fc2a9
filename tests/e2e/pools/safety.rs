//! Nothing is destroyed by accident, and no empty disk stands in for one that holds data.

use std::process::Command;

use rustix::process::Signal;
use serde_json::json;

use super::{Machine, await_state, config, error_code, names_in, new_host, volume};
use crate::support::process::finish;
use crate::support::writer::PAGE;
use crate::support::{ANY_PORT, Disk};

#[test]
fn data_goes_only_with_delete() {
    let machine = Machine::plain();
    let server = machine.serve(&config("1MiB"));
    server.attach().write_at(0, &[1; PAGE]);
    server.wait_for_connections(0);
    let uuid = volume(&server, "a")["uuid"].clone();
    assert!(server.ask("volume remove a").success().contains("its data stays in pool fast"));
    server.apply(&format!("listen = '{ANY_PORT}'"), " --force").success();
    server.apply(&config("1MiB"), " --force").success();
    assert_eq!((volume(&server, "a")["uuid"].clone(), new_host(&server).read_at(0, PAGE)), (uuid, vec![1; PAGE]));

    let host = server.attach();
    assert!(server.ask("volume remove a --delete").error_line().contains("--force"));
    assert!(server.ask("volume remove a --delete --dry-run").success().contains("the data of volume a"));
    server.ask("volume add plain --file plain.img --size 1MiB").success();
    assert!(server.ask("volume remove plain --delete").error_line().contains("is in no pool"));
    assert_eq!(machine.folders_in("fast"), ["a", "b"]);

    drop(host);
    server.wait_for_connections(0);
    server.ask("volume remove a --delete").success();
    server.ask("volume remove b").success();
    server.ask("volume remove b --delete").success();
    assert_eq!(machine.folders_in("fast"), [""; 0]);
    server.ask("volume add a --pool fast --size 1MiB --target disk0 --lun 0").success();
    assert_eq!(new_host(&server).read_at(0, PAGE), [0; PAGE]);
}

#[test]
fn no_name_reaches_outside_its_pool_or_takes_a_strangers_files() {
    let machine = Machine::plain();
    let server = machine.serve(&config("1MiB"));
    for folder in ["outside", "fast/foreign"] {
        machine.home.make_folder(folder);
        machine.home.write(&format!("{folder}/disk.raw"), [1; PAGE]);
    }
    std::fs::copy(machine.home.path("fast/a/volume.json"), machine.home.path("outside/volume.json")).unwrap();
    std::os::unix::fs::symlink("../outside", machine.home.path("fast/link")).unwrap();
    for name in ["..", ".", ".drafts", "../outside", "/tmp", "a/b", "", "a\0", "link", "foreign", "pool.json"] {
        let settings = json!({ "pool": "fast", "size": "1MiB" });
        error_code(&server, "volume.add", json!({ "name": name, "settings": settings }));
        let table = format!("[volumes.{}]\npool = 'fast'\nsize = '1MiB'\n", json!(name));
        server.apply(&(config("1MiB") + &table), "").error_line();
        crate::released_names::call(&server, "volume.remove", &json!({ "name": name, "delete": true }));
    }
    for name in ["a@..", "a@../../outside", "../outside@x", "a@", "@a", "a", "a@b@c"] {
        for method in ["snapshot.add", "snapshot.remove"] {
            error_code(&server, method, json!({ "names": [name] }));
        }
        error_code(&server, "volume.add", json!({ "name": "c", "from": name }));
    }
    assert_eq!(machine.folders_in("fast"), ["a", "b", "foreign", "link"]);
    assert_eq!(
        (names_in(&machine.home.path("outside")).len(), machine.home.read("fast/foreign/disk.raw")),
        (2, vec![1; PAGE])
    );
}

#[test]
fn an_edit_of_a_volumes_pool_makes_no_empty_one() {
    let machine = Machine::plain();
    let mut server = machine.serve(&config("1MiB"));
    let edited = config("1MiB").replacen("pool = \"fast\"", "pool = \"big\"", 1);
    assert!(server.apply(&edited, " --force").error_line().contains("tiderace volume move"));
    server.stop_by(Signal::TERM);
    std::fs::remove_dir_all(machine.home.path("state")).unwrap();
    let server = machine.serve(&edited);
    assert!(volume(&server, "a")["reason"].as_str().unwrap().contains("it is in pool fast"));
    assert_eq!(machine.folders_in("big"), [""; 0]);
}

#[test]
fn an_empty_mount_point_is_waited_for_under_the_identities_that_hosts_know() {
    let machine = Machine::plain();
    let mut server = machine.serve(&config("1MiB"));
    server.attach().write_at(0, &[1; PAGE]);
    let uuid = volume(&server, "a")["uuid"].clone();
    server.stop_by(Signal::TERM);
    std::fs::rename(machine.home.path("fast"), machine.home.path("away")).unwrap();
    machine.home.make_folder("fast");

    let server = machine.serve_again();
    let waiting = volume(&server, "a");
    assert_eq!((&waiting["state"], &waiting["uuid"], &waiting["bytes"]), (&json!("offline"), &uuid, &json!(1 << 20)));
    let doctor = finish(&mut machine.home.tiderace(&["doctor", "--socket", "socket", "--state-dir", "state"]));
    assert!(doctor.stdout.contains("mount it"), "{}", doctor.stdout);
    std::fs::rename(machine.home.path("away"), machine.home.path("fast")).unwrap();
    await_state(&server, "a", "online");
    assert_eq!(server.attach().read_at(0, PAGE), [1; PAGE]);
}

#[test]
fn so_is_one_that_a_config_has_left_out_meanwhile() {
    let no_pools = format!("listen = '{ANY_PORT}'");
    let no_volumes = format!("{no_pools}\npools.fast.dir = 'fast'");
    for old_config in [&no_pools, &no_volumes] {
        let machine = Machine::plain();
        let mut server = machine.serve(&config("1MiB"));
        server.attach().write_at(0, &[1; PAGE]);
        server.stop_by(Signal::TERM);
        machine.serve(old_config).stop_by(Signal::TERM);
        std::fs::rename(machine.home.path("fast"), machine.home.path("away")).unwrap();
        machine.home.make_folder("fast");

        let mut server = machine.serve(&no_pools);
        assert!(server.apply(&config("1MiB"), " --force").error_line().contains("mount it"));
        server.stop_by(Signal::TERM);
        machine.home.write("tiderace.toml", config("1MiB"));
        let doctor = ["doctor", "tiderace.toml", "--socket", "socket", "--state-dir", "state"];
        assert!(finish(&mut machine.home.tiderace(&doctor)).stdout.contains("mount it"));
        let server = machine.serve_again();
        assert!(volume(&server, "a")["reason"].as_str().unwrap().contains("mount it"));
        std::fs::rename(machine.home.path("away"), machine.home.path("fast")).unwrap();
        await_state(&server, "a", "online");
        assert_eq!(new_host(&server).read_at(0, PAGE), [1; PAGE]);
    }
}

#[test]
fn a_pool_starts_afresh_by_command_or_once_it_was_seen_empty() {
    let machine = Machine::plain();
    let no_pools = format!("listen = '{ANY_PORT}'");
    let wipe = || std::fs::remove_dir_all(machine.home.path("fast")).unwrap();
    let server = machine.serve(&config("1MiB"));
    server.apply(&no_pools, " --force").success();
    wipe();
    server.ask("pool add fast --dir fast").success();
    server.ask("volume add a --pool fast --size 1MiB").success();

    server.ask("volume remove a --delete").success();
    server.apply(&no_pools, "").success();
    machine.folders_in("fast");
    wipe();
    server.apply(&config("1MiB"), " --force").success();
    assert_eq!(machine.folders_in("fast"), ["a", "b"]);
}

#[test]
fn a_damaged_newer_or_cut_volume_is_offline_and_left_as_it_is() {
    let machine = Machine::plain();
    machine.serve(&config("1MiB")).stop_by(Signal::TERM);
    let record = String::from_utf8(machine.home.read("fast/a/volume.json")).unwrap();
    for (file, contents, words) in [
        ("volume.json", "{".to_owned(), "volume.json cannot be used"),
        ("volume.json", record.replace("\"version\": 1", "\"version\": 2"), "format 2"),
        ("disk.raw", "x".repeat(PAGE), "put all of it back"),
    ] {
        let path = format!("fast/a/{file}");
        let whole = machine.home.read(&path);
        machine.home.write(&path, &contents);
        let server = machine.serve_again();
        assert!(volume(&server, "a")["reason"].as_str().unwrap().contains(words), "{words}");
        assert_eq!(
            (volume(&server, "b")["state"].as_str(), machine.home.read(&path)),
            (Some("online"), contents.into())
        );
        machine.home.write(&path, whole);
        await_state(&server, "a", "online");
    }
}

#[test]
fn a_name_that_is_in_doubt_is_never_deleted() {
    let machine = Machine::plain();
    let server = machine.serve(&config("1MiB"));
    for words in ["volume remove a", "volume add a --null 1MiB"] {
        server.ask(words).success();
    }
    assert!(server.ask("volume remove a --delete").error_line().contains("other data"));
    for words in ["volume remove a", "pool remove big"] {
        server.ask(words).success();
    }
    finish(Command::new("cp").args(["-a", "fast/a", "big"]).current_dir(machine.home.path(""))).success();
    server.ask("pool add big --dir big").success();
    assert!(server.ask("volume remove a --delete").error_line().contains("have one name"));
    assert_eq!((machine.folders_in("fast").len(), machine.folders_in("big").len()), (2, 1));
}

#[test]
fn what_the_operator_has_put_in_a_pool_or_done_to_it_is_respected() {
    let machine = Machine::plain();
    let server = machine.serve(&config("1MiB"));
    server.ask("snapshot add a@1 b@1").success();
    machine.home.write("fast/a/disk.raw.bak", [1; PAGE]);
    for words in ["volume move a --pool big", "snapshot restore a@1", "volume remove a --delete"] {
        assert!(server.ask(words).error_line().contains("disk.raw.bak"), "{words}");
    }
    assert!(server.ask("volume add f --file fast/a@1/disk.raw").error_line().contains("belongs to pool"));

    std::fs::rename(machine.home.path("fast/b@1"), machine.home.path("fast/b@good")).unwrap();
    assert!(server.ask("volume remove b --delete").error_line().contains("b@good"));
    std::fs::remove_file(machine.home.path("fast/b@good/disk.raw")).unwrap();
    assert!(server.ask("snapshot list").success().contains("missing"));
    assert!(server.ask("snapshot add b@good").error_line().contains("missing"));
    server.ask("snapshot remove b@good").success();
    assert_eq!(machine.folders_in("fast"), ["a", "a@1", "b"]);
}
