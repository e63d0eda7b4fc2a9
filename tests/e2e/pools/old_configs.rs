//! A config from before a move never brings the old data back.

use std::process::Command;

use rustix::process::Signal;

use super::moves::{is_fenced, reserve};
use super::{Machine, await_state, config, new_host, volume};
use crate::support::process::finish;
use crate::support::steps::{Fault, Steps};
use crate::support::writer::PAGE;
use crate::support::{Disk, Server, eventually};

const FILE: &str = "file = 'a.img'";
const FILE_WITH_UUID: &str = "file = 'a.img'\nuuid = '0e2f0f6e-8a3b-4c57-9d41-6f1f4b1c2a10'";
const POOL: &str = "pool = 'fast'";
const BIG: &str = "[pools.big]\ndir = \"big\"\n";

fn with_a_in(place: &str) -> String {
    config("1MiB").replacen("pool = \"fast\"", place, 1)
}

fn copy(machine: &Machine, words: &str) {
    finish(Command::new("cp").args(words.split(' ')).current_dir(machine.home.path(""))).success();
}

/// As if the old pool's disk had refused to delete it.
fn put_back_old_folder(machine: &Machine) {
    if machine.home.path("before/a").exists() {
        copy(machine, "-a before/a fast");
    }
}

#[track_caller]
fn assert_is_refused(server: &Server) {
    let offline = volume(server, "a");
    assert!(offline["state"] == "offline" && offline["reason"].as_str().unwrap().contains("moved to"), "{offline}");
}

#[test]
fn whether_or_not_it_has_the_new_pool() {
    for place in [POOL, FILE, FILE_WITH_UUID] {
        let machine = Machine::plain();
        let mut server = machine.serve(&with_a_in(place));
        copy(&machine, "-aT fast before");
        server.ask("volume move a --pool big").success();
        reserve(&server).write_at(0, &[1; PAGE]);
        let (uuid, new_config) = (volume(&server, "a")["uuid"].clone(), server.saved_config());
        let without_pool = with_a_in(place).replace(BIG, "");
        assert_ne!(without_pool, with_a_in(place));
        put_back_old_folder(&machine);
        assert!(server.apply(&without_pool, " --force").error_line().contains("moved to"), "{place}");

        for old_config in [with_a_in(place), without_pool] {
            server.stop_by(Signal::TERM);
            server = machine.serve(&old_config);
            assert_is_refused(&server);
        }
        server.apply(&new_config, " --force").success();
        assert_eq!(await_state(&server, "a", "online")["uuid"], uuid);
        assert_eq!((new_host(&server).read_at(0, PAGE), is_fenced(&server)), (vec![1; PAGE], true));
    }
}

#[test]
fn nor_on_a_machine_that_has_only_the_pools_to_go_by() {
    for place in [POOL, FILE_WITH_UUID] {
        let machine = Machine::plain();
        let mut server = machine.serve(&with_a_in(place));
        copy(&machine, "-aT fast before");
        server.ask("volume move a --pool big").success();
        server.stop_by(Signal::TERM);
        put_back_old_folder(&machine);
        std::fs::remove_dir_all(machine.home.path("state")).unwrap();
        assert_is_refused(&machine.serve(&with_a_in(place)));
    }
}

#[test]
fn nor_if_the_state_folder_was_full_during_the_move() {
    let machine = Machine::plain();
    Steps::watch(vec![machine.home.path("state")], |steps| {
        let mut server = machine.serve(&with_a_in(FILE));
        steps.arm(server.pid(), Fault::Broken);
        server.ask("volume move a --pool big").success();
        assert!(steps.disarm().is_some());
        let is_saved = || String::from_utf8(machine.home.read("state/pools.json")).unwrap().contains("moved");
        eventually("the move to be noted", || is_saved().then_some(()));
        server.stop_by(Signal::KILL);

        let old_config = with_a_in(FILE).replace(BIG, "");
        machine.home.write("tiderace.toml", &old_config);
        let doctor = ["doctor", "tiderace.toml", "--socket", "socket", "--state-dir", "state"];
        assert!(finish(&mut machine.home.tiderace(&doctor)).stdout.contains("moved to"));
        assert_is_refused(&machine.serve_again());
    });
}

#[test]
fn the_old_file_is_served_as_a_new_disk_when_asked() {
    let machine = Machine::plain();
    let mut server = machine.serve(&with_a_in(FILE));
    server.attach().write_at(0, &[1; PAGE]);
    server.ask("volume move a --pool big").success();
    server.stop_by(Signal::TERM);
    let server = machine.serve(&with_a_in(FILE_WITH_UUID).replace(BIG, ""));
    assert_eq!(new_host(&server).read_at(0, PAGE), [1; PAGE]);
}

#[test]
fn the_original_is_served_if_the_move_is_undone_before_the_copy_took_a_write() {
    let machine = Machine::plain();
    Steps::watch(vec![machine.home.path("big/a/pending.json")], |steps| {
        let mut server = machine.serve(&with_a_in(FILE));
        server.attach().write_at(0, &[1; PAGE]);
        steps.arm(server.pid(), Fault::Kill);
        server.ask("volume move a --pool big").error_line();
        server.wait();
        steps.disarm();
        for old_config in [with_a_in(FILE), with_a_in(FILE).replace(BIG, "")] {
            let mut server = machine.serve(&old_config);
            assert_eq!((new_host(&server).read_at(0, PAGE), machine.folders_in("big")), (vec![1; PAGE], vec![]));
            server.stop_by(Signal::TERM);
        }
    });
}
