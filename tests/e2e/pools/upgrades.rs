//! Jobs go on through an upgrade.

use serde_json::Value;
use tiderace_test_initiator::Session;

use super::{Machine, await_state, config, new_host, start_job, volume};
use crate::support::process::finish;
use crate::support::writer::{self, PAGE, numbers};
use crate::support::{Disk, MIB, Server, eventually};

/// Half of them have data, which takes a job eight seconds.
const PAGES: usize = 16 * MIB / PAGE;
const SLOWLY: &str = "--rate 1MiB/s";

fn job(server: &Server, id: &str) -> Value {
    let id: u64 = id.parse().unwrap();
    server.ask_json("job list").as_array().unwrap().iter().find(|job| job["id"] == id).unwrap().clone()
}

#[track_caller]
fn upgrade_during(server: &mut Server, id: &str, flags: &str) {
    server.upgrade(flags);
    assert_eq!(job(server, id)["state"], "running");
}

fn start(machine: &Machine) -> (Server, Session, writer::Pages) {
    let server = Server::installed(&machine.home, &config("16MiB"));
    let mut host = new_host(&server);
    let pages = writer::fill(&mut host, PAGES);
    (server, host, pages)
}

fn file(machine: &Machine, folder: &str) -> Vec<u64> {
    numbers(&machine.home.read(&format!("{folder}/disk.raw")))
}

#[test]
fn a_snapshot_is_of_its_instant() {
    let machine = Machine::new("ext4", "");
    let (mut server, mut host, [before, _]) = start(&machine);
    let id = start_job(&server, &format!("snapshot add a@s {SLOWLY}"));
    eventually("the copy", || job(&server, &id)["done_bytes"].as_u64().filter(|&bytes| bytes > 0));
    // Blocks that have been copied, and blocks that have not, in each of three processes.
    for round in 0..3 {
        [0, 7 * MIB as u64 / 512].into_iter().for_each(|block| host.write_at(block + round * 512, &[9; PAGE]));
        if round < 2 {
            upgrade_during(&mut server, &id, "");
        }
    }
    server.ask(&format!("job wait {id}")).success();
    assert!(file(&machine, "fast/a@s") == before);
    assert_eq!(machine.folders_in("fast"), ["a", "a@s", "b"]);
}

#[test]
fn a_move_loses_no_write_even_if_the_configs_file_is_being_edited_and_the_pool_stays_locked() {
    let machine = Machine::plain();
    let (mut server, mut host, before) = start(&machine);
    let (uuid, saved) = (volume(&server, "a")["uuid"].clone(), server.saved_config());
    let (history, ()) = writer::write_during(&mut host, &before, || {
        let id = start_job(&server, &format!("volume move a --pool big {SLOWLY}"));
        machine.home.write("tiderace.toml", "half an edit");
        (0..2).for_each(|_| upgrade_during(&mut server, &id, " --force"));
        machine.home.write("tiderace.toml", &saved);
        server.ask(&format!("job wait {id}")).success();
    });
    assert!(file(&machine, "big/a") == history.check(&mut host)[0]);
    assert_eq!((volume(&server, "a")["uuid"].clone(), machine.folders_in("fast")), (uuid, vec!["b".to_owned()]));
    assert!(std::fs::File::open(machine.home.path("big/pool.json")).unwrap().try_lock().is_err());
}

#[test]
fn a_clone_goes_on_from_where_it_was_and_a_restore_and_a_diff_end_too() {
    let machine = Machine::new("ext4", "");
    let (mut server, mut host, [base, _]) = start(&machine);
    server.ask("snapshot add a@base").success();
    host.write_at(0, &[9; PAGE]);
    server.ask("snapshot add a@later").success();
    let ids =
        ["volume add c --from a@base --pool big", "snapshot restore a@base --force", "snapshot diff a@base a@later"]
            .map(|words| start_job(&server, &format!("{words} {SLOWLY}")));
    let done =
        |server: &Server, least: u64| job(server, &ids[0])["done_bytes"].as_u64().filter(|&bytes| bytes >= least);
    let copied = eventually("progress", || done(&server, 3 * MIB as u64));
    upgrade_during(&mut server, &ids[0], "");
    assert!(eventually("progress", || done(&server, 1)) >= copied, "it has started again");

    let [_, _, diff] = ids.map(|id| server.ask_json(&format!("job wait {id}")));
    assert!(file(&machine, "big/c") == base);
    await_state(&server, "a", "online");
    assert!(writer::read(&mut new_host(&server), 0, PAGES) == base);
    assert_eq!(diff.to_string().matches("\"offset\"").count(), 1, "{diff}");
}

#[test]
fn a_restore_does_not_overwrite_another_disk_that_has_taken_its_volumes_name() {
    let machine = Machine::new("ext4", "");
    let (mut server, _host, _) = start(&machine);
    server.ask("snapshot add a@base").success();
    for words in ["volume add x --pool big --size 16MiB", "volume remove x"] {
        server.ask(words).success();
    }
    let id = start_job(&server, &format!("snapshot restore a@base --force {SLOWLY}"));
    std::fs::rename(machine.home.path("big/x"), machine.home.path("big/a")).unwrap();
    server.apply(&server.saved_config().replacen("pool = \"fast\"", "pool = \"big\"", 1), " --force").success();
    server.upgrade("");
    assert!(server.ask(&format!("job wait {id}")).error_line().contains("was changed meanwhile"));
    assert_eq!(job(&server, &id)["state"], "failed");
    assert!(file(&machine, "big/a") == [0; PAGES]);
}

#[test]
fn a_command_that_waits_for_a_job_sees_its_end_and_a_job_can_be_cancelled_afterwards() {
    let machine = Machine::plain();
    let (mut server, ..) = start(&machine);
    let mut command = machine.home.tiderace(&["volume", "move", "a", "--pool", "big", "--rate", "2MiB/s"]);
    command.arg("--socket").arg(machine.home.path("socket"));
    std::thread::scope(|scope| {
        scope.spawn(|| finish(&mut command).success());
        eventually("the job", || server.list("jobs").first().cloned());
        server.upgrade("");
    });
    assert_eq!(volume(&server, "a")["pool"], "big");

    let id = start_job(&server, &format!("volume move b --pool big {SLOWLY}"));
    upgrade_during(&mut server, &id, "");
    server.ask(&format!("job cancel {id}")).success();
    assert!(server.ask(&format!("job wait {id}")).error_line().contains("cancel"));
    assert_eq!(machine.folders_in("big"), ["a"]);
}
