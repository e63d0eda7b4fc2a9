//! What `doctor` finds of a config's volumes and secrets. The lab has it meet LVM, RAID and the unit.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;

use crate::support::process::finish;
use crate::support::{ANY_PORT, Device, FILE, Home, MIB, Server, eventually, one_disk};

/// The findings that are not `ok`, each as one line, and the status that it ends with.
fn complaints(home: &Home, arguments: &[&str]) -> (Vec<String>, i32) {
    let finished = finish(home.tiderace(&["doctor", "--json", "--state-dir", "state"]).args(arguments));
    let findings: Vec<Value> = serde_json::from_str(&finished.stdout).expect(&finished.stderr);
    let is_ours = |it: &&Value| ["volume", "space", "secrets", "udev"].iter().any(|check| it["check"] == *check);
    let line = |it: &Value| ["verdict", "found", "fix"].map(|field| it[field].as_str().unwrap()).join(" | ");
    (findings.iter().filter(is_ours).filter(|it| it["verdict"] != "ok").map(line).collect(), finished.code.unwrap())
}

/// Each is given as parts of its line.
#[track_caller]
fn assert_complaints(lines: &[String], expected: &[&[&str]]) {
    let matches = |(line, parts): (&String, &&[&str])| parts.iter().all(|part| line.contains(part));
    assert!(lines.len() == expected.len() && lines.iter().zip(expected).all(matches), "{lines:#?}");
}

fn listing(home: &Home) -> Vec<(String, u64, std::time::SystemTime)> {
    let describe = |entry: fs::DirEntry| {
        let metadata = entry.metadata().unwrap();
        (entry.file_name().into_string().unwrap(), metadata.len(), metadata.modified().unwrap())
    };
    let mut all = Vec::from_iter(fs::read_dir(home.path("")).unwrap().flatten().map(describe));
    all.sort();
    all
}

#[test]
fn each_file_that_cannot_be_served_is_named_with_its_fix_and_nothing_is_changed() {
    let home = Home::new();
    for name in ["fine", "unreadable", "unwritable", "locked", "written", "secret"] {
        home.write(name, if name == "secret" { &b"hush-hush-hush"[..] } else { &[0; 512] });
    }
    home.write("image", [&b"QFI\xfb"[..], &[0; 508]].concat());
    for (name, mode) in [("unreadable", 0), ("unwritable", 0o444), ("secret", 0o644)] {
        fs::set_permissions(home.path(name), Permissions::from_mode(mode)).unwrap();
    }
    let locked = File::open(home.path("locked")).unwrap();
    locked.lock().unwrap();
    let _writer = File::options().write(true).open(home.path("written")).unwrap();
    let mut config = "hosts.h = { chap_user = 'u', chap_secret_file = 'secret' }
        volumes.fine = { file = 'fine', size = '1m' }
        volumes.new = { file = 'new', size = '1m' }
        volumes.sparse = { file = 'sparse', size = '1000TiB' }
        volumes.astray = { file = 'no folder/a', size = '1m' }\n"
        .to_owned();
    for name in ["absent", "unreadable", "unwritable", "locked", "written", "image"] {
        config += &format!("volumes.{name}.file = '{name}'\n");
    }
    home.write("a.toml", config);
    let before = listing(&home);
    let (lines, code) = complaints(&home, &["a.toml"]);
    assert_complaints(
        &lines,
        &[
            &["fail | astray", "its folder does not exist", "| mkdir -p '"],
            &["fail | absent", "does not exist", "set size"],
            &["fail | unreadable", "cannot be read", "| setfacl"],
            &["fail | unwritable", "cannot be written", ":rw "],
            &["fail | locked", "has it locked", "| fuser -v"],
            &["fail | written", "is writing it", "fuser -v"],
            &["fail | image", "qcow2", "qemu-img convert"],
            &["warn | the sparse files", "| df -h"],
            &["warn", "secret holds a secret", "| chmod o-r"],
        ],
    );
    assert_eq!(code, 1);
    assert_eq!(listing(&home), before);
}

#[test]
fn a_running_targets_own_locks_are_no_finding_and_a_file_that_it_served_must_not_be_missing() {
    let mut server = Server::start(&one_disk(FILE));
    let home = server.home.clone();
    assert_eq!(complaints(&home, &["--socket", "socket"]), (Vec::new(), 0));
    assert!(server.ask("doctor").success().contains("1 of 1 files and devices"));
    assert_complaints(&complaints(&home, &["tiderace.toml"]).0, &[&["has it locked", "--socket"]]);
    server.stop_by(Signal::TERM);
    assert_eq!(complaints(&home, &["tiderace.toml"]), (Vec::new(), 0));
    fs::remove_file(home.path("disk.img")).unwrap();
    assert_complaints(&complaints(&home, &["tiderace.toml"]).0, &[&["fail", "is missing", "restore it"]]);
}

#[test]
fn a_device_is_checked_for_mounts_direct_io_and_udev_rules() {
    let home = Home::new();
    let device = Device::with_4096_byte_sectors(&home, "backing", 16 * MIB as u64);
    device.appear_as(&home, "disk");
    let config = format!("listen = '{ANY_PORT}'\nvolumes.a = {{ file = 'disk', block_size = 512 }}");
    home.write("tiderace.toml", &config);
    let (no_direct, unknown): (&[_], &[_]) =
        (&["warn", "no direct I/O", "block_size = 4096"], &["warn", "serve it once"]);
    assert_complaints(&complaints(&home, &["tiderace.toml"]).0, &[no_direct, unknown]);

    fs::create_dir(home.path("a folder")).unwrap();
    finish(crate::support::process::tool("mke2fs").args(["-qF", "-t", "ext4", &device.path])).success();
    finish(Command::new("mount").arg(&device.path).arg(home.path("a folder"))).success();
    let while_mounted = complaints(&home, &["tiderace.toml"]).0;
    finish(Command::new("umount").arg(home.path("a folder"))).success();
    assert_complaints(&while_mounted, &[&["fail", "is mounted on", "| umount '", "/a folder'"], unknown]);

    let server = Server::spawn(&home, home.serve_config(&config));
    let rules = finish(&mut home.tiderace(&["udev-rules", "--state-dir", "state"])).success();
    assert!(rules.contains(&format!("ATTRS{{loop/backing_file}}==\"{}\"", home.path("backing").display())), "{rules}");
    assert_complaints(&complaints(&home, &["--socket", "socket"]).0, &[no_direct, &["warn", "| tiderace udev-rules"]]);
    home.write("rules", rules);
    let mut next_rules = home.tiderace(&["udev-rules", "--state-dir", "state", "--once-unlike", "rules"]);
    std::thread::scope(|scope| {
        let next_rules = scope.spawn(|| finish(&mut next_rules).success());
        server.ask("volume add b --null 1m").success();
        server.ask("volume remove a").success();
        assert_eq!(next_rules.join().unwrap(), "");
    });
}

#[test]
fn serve_says_which_cores_it_has_and_doctor_judges_those() {
    let home = Home::new();
    let cpu = tiderace_config::allowed_cpus().unwrap()[0];
    let mut command = home.serve_config(&one_disk(FILE));
    command.args(["--cores", &format!("{cpu},{cpu}")]);
    let server = Server::spawn(&home, command);
    let line =
        eventually("the line", || server.stderr().lines().find(|it| it.contains("data cores")).map(String::from));
    assert!(line.contains(&format!("data cores {cpu},{cpu} on node ")) && line.contains("--cores"), "{line}");
    let crowded = format!("warn  cores      CPU {cpu} has more than one data core");
    assert!(server.ask("doctor").stdout.contains(&crowded));
    assert!(!server.ask("doctor tiderace.toml").success().contains(&crowded));
}

#[test]
fn a_target_that_does_not_answer_is_a_failure() {
    let server = Server::ram();
    server.signal(Signal::STOP);
    let finished = server.ask("doctor");
    server.signal(Signal::CONT);
    let rows = finished.stdout;
    assert!(rows.starts_with("fail  target") && rows.contains("did not answer") && rows.lines().count() == 2, "{rows}");
    assert_eq!(finished.code, Some(1));
}
