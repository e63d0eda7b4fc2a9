//! A second target, with a state folder of its own, on the same pools.

use std::process::Command;

use rustix::process::Signal;
use tiderace_test_initiator as scsi;

use super::moves::{is_fenced, looks, reserve};
use super::{Machine, await_event, await_state, config, new_host, volume};
use crate::support::process::finish;
use crate::support::writer::PAGE;
use crate::support::{Disk, Home, Server};

fn standby(machine: &Machine, config: &str) -> Server {
    let config = config.replace("dir = \"", &format!("dir = \"{}", machine.home.path("").display()));
    let home = Home::new();
    Server::spawn(&home, home.serve_config(&config))
}

#[test]
fn it_waits_while_the_first_serves_and_then_serves_the_same_disks() {
    let machine = Machine::plain();
    let mut first = machine.serve(&config("1MiB"));
    first.ask("snapshot add b@good").success();
    first.ask("lun add disk0 b@good").success();
    let second = standby(&machine, &first.saved_config());
    for name in ["a", "b", "b@good"] {
        let waiting = volume(&second, name);
        assert_eq!((&waiting["state"], &waiting["uuid"]), (&"offline".into(), &volume(&first, name)["uuid"]));
    }
    assert!(await_event(&second, "pool_offline").contains("another process serves"));
    assert!(second.ask("snapshot list").success().contains("pool fast is offline"));
    for words in [
        "snapshot add a@x",
        "snapshot remove b@other",
        "volume remove a --delete",
        "volume add c --pool fast --size 1MiB",
    ] {
        assert!(second.ask(words).error_line().contains("another process serves"), "{words}");
    }

    // All this comes after the second has started.
    first.ask("snapshot restore b@good").success();
    let mut host = reserve(&first);
    host.write_at(0, &[5; PAGE]);
    let uuids = ["a", "b", "b@good"].map(|name| volume(&first, name)["uuid"].clone());
    let before = looks(&mut host);
    first.stop_by(Signal::KILL);

    assert_eq!(["a", "b", "b@good"].map(|name| await_state(&second, name, "online")["uuid"].clone()), uuids);
    let mut host = new_host(&second);
    assert_eq!((looks(&mut host), host.read_at(0, PAGE), is_fenced(&second)), (before, vec![5; PAGE], true));
    assert_eq!(volume(&machine.serve_again(), "a")["state"], "offline");
}

#[test]
fn it_serves_a_pool_that_is_mounted_after_its_start() {
    let machine = Machine::plain();
    let mut first = machine.serve(&config("1MiB"));
    reserve(&first).write_at(0, &[5; PAGE]);
    let uuid = volume(&first, "a")["uuid"].clone();
    first.stop_by(Signal::TERM);
    std::fs::rename(machine.home.path("fast"), machine.home.path("away")).unwrap();

    let second = standby(&machine, &config("1MiB"));
    assert!(volume(&second, "a")["reason"].as_str().unwrap().contains("create or mount it"));
    std::fs::rename(machine.home.path("away"), machine.home.path("fast")).unwrap();
    assert_eq!(await_state(&second, "a", "online")["uuid"], uuid);
    await_state(&second, "b", "online");
    assert_eq!((new_host(&second).read_at(0, PAGE), is_fenced(&second)), (vec![5; PAGE], true));
}

#[test]
fn a_pool_in_the_first_format_opens_whole() {
    let home = Home::new();
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/pools-1/.");
    finish(Command::new("cp").args(["-r", fixture]).arg(home.path(""))).success();
    finish(Command::new("chown").args(["-R", "nobody"]).arg(home.path(""))).success();
    let server = Server::spawn(&home, home.serve(&["--config", "tiderace.toml"]));
    let mut host = new_host(&server);
    for (lun, name, uuid) in [
        (0, "a", "7989d7bb-81e4-43e6-8f19-28a051c3bf7c"),
        (1, "b", "c4505cfb-2c90-4e48-9a71-e6929ca95d30"),
        (2, "a@good", "aeb80499-93ad-4c20-bb31-55372de3f31e"),
    ] {
        assert_eq!((volume(&server, name)["uuid"].as_str(), host.capacity(lun)), (Some(uuid), (1, 4096)));
        assert!(host.good(scsi::Command::read(lun, scsi::cdb::read16(0, 1), PAGE)).starts_with(b"the data of a"));
    }
    assert_eq!(server.ask_json("snapshot list")[0]["name"], "a@Good");
    assert_eq!(server.ask_json("volume add b --from a@good")["changed"], false);
}
