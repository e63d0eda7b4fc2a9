//! A kill or a full file system at each step of each job, while a host writes.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use serde_json::{Value, json};

use super::{Machine, await_state, config, names_in, new_host, volume};
use crate::released_names::{call, result_of};
use crate::support::steps::{Fault, Steps};
use crate::support::writer::{self, History, PAGE, Pages, numbers};
use crate::support::{Disk, MIB, Server};

const PAGES: usize = 3 * MIB / PAGE;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Job {
    Snapshot,
    Clone,
    Restore,
    Move,
    MoveFromFile,
}

impl Job {
    fn call(self) -> (&'static str, Value) {
        match self {
            Self::Snapshot => ("snapshot.add", json!({ "names": ["a@new", "b@new"] })),
            Self::Clone => ("volume.add", json!({ "name": "c", "from": "a@base", "settings": { "pool": "big" } })),
            Self::Restore => ("snapshot.restore", json!({ "name": "a@base", "force": true })),
            Self::Move | Self::MoveFromFile => ("volume.move", json!({ "name": "a", "pool": "big" })),
        }
    }
}

/// `None` if the target has died meanwhile.
fn try_call(server: &Server, (method, params): &(&str, Value)) -> Option<Value> {
    let mut socket = UnixStream::connect(server.home.path("socket")).unwrap();
    writeln!(socket, "{}", json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params })).ok()?;
    serde_json::from_str(&BufReader::new(socket).lines().next()?.ok()?).ok()
}

struct Run<'a> {
    machine: &'a Machine,
    job: Job,
    /// What the snapshot `a@base` holds.
    base: Vec<u64>,
}

impl Run<'_> {
    fn file(&self, folder: &str) -> Vec<u64> {
        numbers(&self.machine.home.read(&format!("{folder}/disk.raw")))
    }

    /// Says whether the job is done. Otherwise it must have left no trace.
    fn check(&self, server: &Server, history: &History, old_uuid: &Value) -> (bool, Pages) {
        let a = await_state(server, "a", "online");
        await_state(server, "b", "online");
        let found = writer::read_both(&mut new_host(server), PAGES);
        let snapshots = result_of(server, "snapshot.list", &json!({}));
        let snapshots = Vec::from_iter(snapshots.as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap()));
        let volumes = server.list("volumes");
        let is_done = match self.job {
            Job::Snapshot => snapshots.len() > 1,
            Job::Clone => volumes.len() > 2,
            Job::Restore => a["uuid"] != *old_uuid,
            Job::Move | Job::MoveFromFile => a["pool"] == "big",
        };

        assert!(history.ends_with(1, &found[1]), "b has lost a write");
        if is_done && self.job == Job::Restore {
            assert!(found[0] == self.base, "a does not hold its snapshot");
        } else {
            assert!(a["uuid"] == *old_uuid && history.ends_with(0, &found[0]), "a has lost a write, or its identity");
        }
        let (fast, big): (&[&str], &[&str]) = match (self.job, is_done) {
            (Job::Snapshot, true) => {
                assert!(history.had(&["fast/a@new", "fast/b@new"].map(|it| self.file(it))), "they are of no instant");
                (&["a", "a@base", "a@new", "b", "b@new"], &[])
            }
            (Job::Clone, true) => {
                assert!(self.file("big/c") == self.base, "the clone is not whole");
                await_state(server, "c", "online");
                (&["a", "a@base", "b"], &["c"])
            }
            (Job::Move, true) => (&["a@base", "b"], &["a"]),
            (Job::MoveFromFile, true) => (&["b"], &["a"]),
            (Job::MoveFromFile, false) => (&["b"], &[]),
            _ => (&["a", "a@base", "b"], &[]),
        };
        assert_eq!(snapshots, Vec::from_iter(fast.iter().copied().filter(|name| name.contains('@'))));
        for (pool, expected) in [("fast", fast), ("big", big)] {
            assert_eq!(self.machine.folders_in(pool), expected);
            for folder in expected {
                assert_eq!(names_in(&self.machine.home.path(pool).join(folder)), ["disk.raw", "volume.json"]);
            }
        }
        assert_eq!(server.status()["config"]["state"], "applied");
        (is_done, found)
    }

    fn undo(&self, server: &Server) {
        let ask = |words: &str| drop(server.ask(words).success());
        match self.job {
            Job::Snapshot => ask("snapshot remove a@new b@new"),
            Job::Clone => ask("volume remove c --delete"),
            Job::Restore => {}
            Job::Move => ask("volume move a --pool fast"),
            Job::MoveFromFile => {
                ask("volume remove a --delete --force");
                ask("volume add a --file a.img --target disk0 --lun 0");
            }
        }
    }

    /// Gives how many steps the job has, and after how many of them a fault left it done.
    fn at_each_step(&self, mut server: Server, steps: &Steps, fault: Fault) -> (usize, usize) {
        let mut done_count = 0;
        for step in 0..200 {
            let uuid = volume(&server, "a")["uuid"].clone();
            let mut host = new_host(&server);
            let mut before = writer::read_both(&mut host, PAGES);
            if self.job == Job::Restore {
                // So that it has something to do.
                before[0][0] = 2;
                host.write_at(0, &2_u64.to_le_bytes().repeat(PAGE / 8));
            }
            steps.arm(server.pid(), fault);
            let (history, answer) = writer::write_during(&mut host, &before, || try_call(&server, &self.job.call()));
            let hit = steps.disarm();
            println!("{:?}, {fault:?} at step {step}: {hit:?}; {answer:?}", self.job);
            if fault == Fault::Kill && hit.is_some() {
                server.wait();
                server = self.machine.serve_again();
            } else {
                assert!(!history.has_failed || self.job == Job::Restore, "a host has seen an error");
            }

            let (is_done, _) = self.check(&server, &history, &uuid);
            assert!(
                is_done || answer.is_none_or(|answer| answer.get("error").is_some()),
                "it has only claimed success"
            );
            if hit.is_none() {
                assert!(is_done);
                return (step, done_count);
            }
            if is_done {
                done_count += 1;
                self.undo(&server);
            }
        }
        panic!("the steps have no end")
    }
}

fn survives(job: Job, fast: &str, big: &str) {
    for fault in [Fault::Kill, Fault::Full] {
        let machine = Machine::new(fast, big);
        Steps::watch(["fast", "big", ""].map(|name| machine.home.path(name)).into(), |steps| {
            let mut config = config("3MiB");
            if job == Job::MoveFromFile {
                config = config.replacen("pool = \"fast\"", "file = \"a.img\"", 1);
            }
            let server = machine.serve(&config);
            let [base, _] = writer::fill(&mut new_host(&server), PAGES);
            assert_eq!(
                call(&server, "snapshot.add", &json!({ "names": ["a@base"] })).get("error").is_some(),
                job == Job::MoveFromFile
            );
            let (count, done_count) = Run { machine: &machine, job, base }.at_each_step(server, steps, fault);
            assert!(count >= 15 && done_count < count, "{count} steps, of which {done_count} left it done");
            assert!(fault == Fault::Full || done_count > 0, "no kill came after the job's deciding step");
        });
    }
}

#[test]
fn a_snapshot_of_two_volumes_is_whole_or_gone() {
    survives(Job::Snapshot, "xfs", "");
}

#[test]
fn a_clone_is_whole_or_gone() {
    survives(Job::Clone, "xfs", "");
}

#[test]
fn a_restore_is_done_or_has_changed_nothing() {
    survives(Job::Restore, "btrfs", "");
}

#[test]
fn a_move_loses_no_write() {
    survives(Job::Move, "xfs", "ext4");
}

#[test]
fn a_move_from_a_file_loses_no_write() {
    survives(Job::MoveFromFile, "", "xfs");
}
