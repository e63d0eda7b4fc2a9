//! A disk that hangs or fails under a job keeps no host's command, and no other change, for long.

use serde_json::Value;
use tiderace_test_initiator::{Command, Session, cdb, status};

use super::{Machine, await_state, config, new_host, start_job, volume};
use crate::support::steps::{Fault, Steps};
use crate::support::writer::{self, PAGE};
use crate::support::{Disk, MIB, Server, eventually};

const PAGES: usize = 3 * MIB / PAGE;
const CONFIG_DRAFT: &str = "tiderace.toml.tiderace-new";

fn await_job_waiting_for(server: &Server, words: &str) {
    let waits = |job: &Value| job["waits_for"].as_str().is_some_and(|it| it.contains(words));
    eventually(words, || server.list("jobs").iter().any(waits).then_some(()));
}

/// For a volume `a` that is paused. Its write must be refused in time, and that of `b` be served meanwhile.
fn goes_offline(server: &Server, host: &mut Session) {
    eventually("the pause", || volume(server, "a")["waits_for"].as_str()?.contains("its new file").then_some(()));
    let write = host.submit(Command::write(0, cdb::write16(0, 1), [9; 512])).unwrap();
    host.good(Command::write(1, cdb::write16(0, 1), [0; 512]));
    assert!(host.is_pending(write));
    assert_ne!(host.wait(write).unwrap().status, status::GOOD);
    assert!(await_state(server, "a", "offline")["reason"].is_string());
}

#[test]
fn a_move_whose_config_is_not_saved_takes_its_volume_offline_until_it_is() {
    let plain = config("3MiB").replacen("pool = \"fast\"", "file = \"a.img\"", 1);
    for (config, hung) in [(config("3MiB"), CONFIG_DRAFT), (plain, "state")] {
        let machine = Machine::plain();
        Steps::watch(vec![machine.home.path(hung)], |steps| {
            let server = machine.serve(&config);
            let mut host = new_host(&server);
            let [pages, _] = writer::fill(&mut host, PAGES);
            let uuid = volume(&server, "a")["uuid"].clone();
            steps.arm(server.pid(), Fault::Hang);
            let id = start_job(&server, "volume move a --pool big");
            goes_offline(&server, &mut host);
            assert!(volume(&server, "a")["reason"].as_str().unwrap().contains("has not ended in time"));

            steps.disarm();
            server.ask(&format!("job wait {id}")).success();
            let moved = await_state(&server, "a", "online");
            assert_eq!((&moved["pool"], &moved["uuid"]), (&"big".into(), &uuid));
            host.clear_attention(0).unwrap();
            assert!(writer::read(&mut host, 0, PAGES) == pages);
            host.write_at(0, &[7; PAGE]);
            assert_eq!(machine.home.read("big/a/disk.raw")[..PAGE], [7; PAGE]);
        });
    }
}

#[test]
fn a_moved_volume_takes_no_write_while_its_copy_is_pending() {
    for fault in [Fault::Broken, Fault::Hang] {
        let machine = Machine::plain();
        Steps::watch(vec![machine.home.path("big/a/pending.json")], |steps| {
            let server = machine.serve(&config("3MiB"));
            let mut host = new_host(&server);
            let [pages, _] = writer::fill(&mut host, PAGES);
            steps.arm(server.pid(), fault);
            let id = start_job(&server, "volume move a --pool big");
            await_job_waiting_for(&server, "hosts wait");
            goes_offline(&server, &mut host);
            assert!(server.ask(&format!("job wait {id}")).error_line().contains("is offline until pool big"));
            eventually("a try to open it", || {
                volume(&server, "a")["reason"].as_str()?.contains("in doubt").then_some(())
            });

            steps.disarm();
            await_state(&server, "a", "online");
            assert!(writer::read(&mut new_host(&server), 0, PAGES) == pages);
            assert_eq!((machine.folders_in("fast"), machine.folders_in("big")), (vec!["b".into()], vec!["a".into()]));
        });
    }
}

#[test]
fn jobs_behind_a_change_that_hangs_end_and_a_restore_is_served_afterwards() {
    let machine = Machine::plain();
    Steps::watch(vec![machine.home.path(CONFIG_DRAFT)], |steps| {
        let server = machine.serve(&config("8MiB"));
        let mut host = new_host(&server);
        let [pages, _] = writer::fill(&mut host, 8 * MIB / PAGE);
        server.ask("snapshot add a@good").success();
        host.write_at(0, &[8; PAGE]);
        let uuid = volume(&server, "a")["uuid"].clone();
        let move_id = start_job(&server, "volume move b --pool big --rate 1MiB/s");

        steps.arm(server.pid(), Fault::Hang);
        std::thread::scope(|scope| {
            let change = scope.spawn(|| server.ask("volume add n --null 1MiB"));
            eventually("the change to hang", || steps.has_hit().then_some(()));
            let restore_id = start_job(&server, "snapshot restore a@good --force");
            goes_offline(&server, &mut host);
            await_job_waiting_for(&server, "the config to be saved");
            server.ask(&format!("job cancel {move_id}")).success();
            assert!(server.ask(&format!("job wait {move_id}")).error_line().contains("cancelled"));
            assert!(server.ask(&format!("job wait {restore_id}")).error_line().contains("has been restored"));
            assert!(change.join().unwrap().error_line().contains("does not answer"));
        });
        assert_eq!(volume(&server, "a")["state"], "offline");

        steps.disarm();
        assert_ne!(await_state(&server, "a", "online")["uuid"], uuid);
        assert!(writer::read(&mut new_host(&server), 0, pages.len()) == pages);
        server.ask("volume remove n").success();
        assert_eq!((volume(&server, "b")["pool"].as_str(), machine.folders_in("big")), (Some("fast"), vec![]));
    });
}

#[test]
fn a_snapshot_that_hangs_fails_and_lets_the_write_go_on() {
    let machine = Machine::plain();
    Steps::watch(vec![machine.home.path("fast/.drafts")], |steps| {
        let server = machine.serve(&config("32MiB"));
        let mut host = new_host(&server);
        writer::fill(&mut host, 32 * MIB / PAGE);
        let id = start_job(&server, "snapshot add a@1 --rate 1MiB/s");
        eventually("the copy to begin", || (server.list("jobs")[0]["done_bytes"] != 0).then_some(()));
        steps.arm(server.pid(), Fault::Hang);
        // Near the end of the data.
        host.write_at((15 * MIB / 512) as u64, &[7; PAGE]);
        assert!(steps.disarm().is_some());
        assert!(server.ask(&format!("job wait {id}")).error_line().contains("waited too long"));
        assert_eq!(machine.folders_in("fast"), ["a", "b"]);
    });
}

#[test]
fn a_volume_that_cannot_grow_in_time_fails_only_its_change() {
    let machine = Machine::plain();
    Steps::watch(vec![machine.home.path("fast")], |steps| {
        let server = machine.serve(&config("3MiB"));
        steps.arm(server.pid(), Fault::Hang);
        assert!(server.apply(&config("4MiB"), "").error_line().contains("volume a: its disk does not answer"));
        server.ask("volume add c --pool big --size 1MiB").success();
        steps.disarm();
        server.apply(&config("4MiB"), "").success();
        assert_eq!(volume(&server, "a")["bytes"], 4 * MIB);
    });
}
