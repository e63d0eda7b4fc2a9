//! Jobs go on through an upgrade, while a host writes.

use serde_json::Value;

use super::{Machine, await_state, config, new_host, start_job, volume};
use crate::support::process::finish;
use crate::support::writer::{self, PAGE, numbers};
use crate::support::{MIB, Server, eventually};

const PAGES: usize = 8 * MIB / PAGE;

fn job(server: &Server, id: &str) -> Value {
    server
        .ask_json("job list")
        .as_array()
        .unwrap()
        .iter()
        .find(|job| job["id"] == id.parse::<u64>().unwrap())
        .unwrap()
        .clone()
}

/// Upgrades twice while it copies, and then waits for its end.
fn run_through_upgrades(server: &mut Server, words: &str) {
    let id = start_job(server, &format!("{words} --rate 1MiB/s"));
    let done = |server: &Server| job(server, &id)["done_bytes"].as_u64().unwrap();
    let copied = eventually("progress", || Some(done(server)).filter(|&bytes| bytes > 0));
    server.upgrade("");
    assert_eq!(job(server, &id)["state"], "running");
    assert!(done(server) >= copied, "it has started again");
    server.upgrade("");
    server.ask(&format!("job wait {id}")).success();
}

fn start(machine: &Machine) -> Server {
    Server::installed(&machine.home, &config("8MiB"))
}

#[test]
fn a_snapshot_is_of_its_instant() {
    let machine = Machine::new("ext4", "");
    let mut server = start(&machine);
    let mut host = new_host(&server);
    let before = writer::fill(&mut host, PAGES);
    let (history, ()) =
        writer::write_during(&mut host, &before, || run_through_upgrades(&mut server, "snapshot add a@s b@s"));
    history.check(&mut host);
    assert!(history.had(&["a", "b"].map(|name| numbers(&machine.home.read(&format!("fast/{name}@s/disk.raw"))))));
    assert_eq!(machine.folders_in("fast"), ["a", "a@s", "b", "b@s"]);
}

#[test]
fn a_move_loses_no_write_and_the_pool_stays_locked() {
    let machine = Machine::plain();
    let mut server = start(&machine);
    let mut host = new_host(&server);
    let (before, uuid) = (writer::fill(&mut host, PAGES), volume(&server, "a")["uuid"].clone());
    let (history, ()) =
        writer::write_during(&mut host, &before, || run_through_upgrades(&mut server, "volume move a --pool big"));
    let found = history.check(&mut host);
    assert!(numbers(&machine.home.read("big/a/disk.raw")) == found[0]);
    assert_eq!((volume(&server, "a")["uuid"].clone(), machine.folders_in("fast")), (uuid, vec!["b".to_owned()]));
    assert!(std::fs::File::open(machine.home.path("big/pool.json")).unwrap().try_lock().is_err());
}

#[test]
fn a_clone_and_a_restore_are_whole() {
    let machine = Machine::new("ext4", "");
    let mut server = start(&machine);
    let [base, _] = writer::fill(&mut new_host(&server), PAGES);
    server.ask("snapshot add a@base").success();
    run_through_upgrades(&mut server, "volume add c --from a@base --pool big");
    assert!(numbers(&machine.home.read("big/c/disk.raw")) == base);
    crate::support::Disk::write_at(&mut new_host(&server), 0, &[9; PAGE]);
    run_through_upgrades(&mut server, "snapshot restore a@base --force");
    await_state(&server, "a", "online");
    assert!(writer::read(&mut new_host(&server), 0, PAGES) == base);
}

#[test]
fn a_command_that_waits_for_a_job_sees_its_end_and_a_job_can_be_cancelled_afterwards() {
    let machine = Machine::plain();
    let mut server = start(&machine);
    writer::fill(&mut new_host(&server), PAGES);
    let mut command = machine.home.tiderace(&["volume", "move", "a", "--pool", "big", "--rate", "1MiB/s"]);
    command.arg("--socket").arg(machine.home.path("socket"));
    std::thread::scope(|scope| {
        scope.spawn(|| finish(&mut command).success());
        eventually("the job", || server.list("jobs").first().cloned());
        server.upgrade("");
    });
    assert_eq!(volume(&server, "a")["pool"], "big");

    let id = start_job(&server, "volume move b --pool big --rate 1MiB/s");
    server.upgrade("");
    server.ask(&format!("job cancel {id}")).success();
    assert!(server.ask(&format!("job wait {id}")).error_line().contains("cancel"));
    assert_eq!(machine.folders_in("big"), ["a"]);
}
