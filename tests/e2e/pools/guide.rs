//! The guide to backups works as it is written.

use std::os::unix::fs::PermissionsExt;

use super::{new_host, volume};
use crate::support::process::finish;
use crate::support::{ANY_PORT, Disk, Home, MIB, Random, Server, assert_same};
use tiderace_test_initiator::{Command, cdb};

const GUIDE: &str = include_str!("../../../docs/guides/backups.md");

fn blocks(language: &str) -> Vec<&'static str> {
    GUIDE.split(&format!("```{language}\n")).skip(1).map(|rest| rest.split_once("```").unwrap().0).collect()
}

#[test]
fn it_leads_from_an_empty_folder_to_a_backup_and_each_kind_of_restore() {
    let home = Home::new();
    let executable = |name: &str, text: &str| {
        std::fs::set_permissions(home.write(name, text), PermissionsExt::from_mode(0o755)).unwrap()
    };
    home.make_folder("bin");
    executable(
        "bin/tiderace",
        &format!("#!/bin/sh\nexec {0}/tiderace \"$@\" --socket {0}/socket", home.path("").display()),
    );
    executable("backup-volume", blocks("bash")[0]);
    // The first call puts the program in the folder.
    let mut shell = home.shell("export PATH=$PWD/bin:/usr/bin:/bin; set -e; . ./commands", &home.tiderace(&[]));
    let mut run = |commands: &str| {
        home.write("commands", commands);
        finish(&mut shell).success()
    };
    let [start, make, back_up, clone, remove_clone, restore, from_image] = blocks("sh")[..] else {
        panic!("the guide has changed")
    };

    // The test starts the target itself, on a port of its own.
    run(start.lines().next().unwrap());
    let config = format!("listen = '{ANY_PORT}'\n{}", String::from_utf8(home.read("tiderace.toml")).unwrap());
    let server = Server::spawn(&home, home.serve_config(&config));
    run(make);
    let data = Random::new(1).bytes(3 * MIB);
    new_host(&server).write_at(0, &data[..2 * MIB]);
    run(back_up);
    new_host(&server).write_at(2048, &data[MIB..]);
    new_host(&server).write_at(0, &[7; 512]);
    run(back_up.lines().last().unwrap());
    let backed_up = [&[7; 512], &data[512..]].concat();
    assert_eq!(server.ask_json("snapshot list").as_array().unwrap().len(), 1);
    assert!(home.read("backup/db.raw.diff").len() < 400, "it has copied more than two ranges");

    // Another volume is refused, and a lost snapshot costs only a whole copy.
    run("if ./backup-volume other backup/db.raw; then exit 1; fi");
    run("cp backup/db.raw.holds before; tiderace snapshot remove $(cat before); ./backup-volume db backup/db.raw");
    assert_ne!(home.read("before"), home.read("backup/db.raw.holds"));

    new_host(&server).write_at(0, &vec![9; MIB]);
    let holds_backup =
        |lun| assert_same(&new_host(&server).good(Command::read(lun, cdb::read16(0, 6144), 3 * MIB)), &backed_up);
    run(clone);
    holds_backup(1);
    run(remove_clone);
    server.wait_for_connections(0);
    run(restore);
    holds_backup(0);
    run(from_image);
    holds_backup(2);
    assert_eq!(
        (volume(&server, "db2")["pool"].as_str(), volume(&server, "db2")["bytes"].as_u64()),
        (Some("new"), Some(10 << 30))
    );
}
