//! An identity names one disk's data, whatever is done to its file while it is served, stopped or removed.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::Value;
use tiderace_test_initiator::{Command, Sense, cdb};

use crate::clusters::{REGISTER, RESERVE, reserve_out};
use crate::support::process::finish;
use crate::support::{
    ANY_PORT, Device, Disk, HOST, Home, LUN, MIB, NvmeHost, RAM, Server, TARGET, assert_same, eventually, one_disk,
    solicited_only, with_nvme,
};

const SMALL_FILE: &str = "file = 'disk.img'\nsize = '4MiB'";
const BYTES: usize = 4 * MIB;
const NVME_WRITE_PROTECTED: u16 = 0x20;
/// Longer than it takes to try an offline volume again.
const A_RETRY: Duration = Duration::from_millis(1300);

/// What is done to the files behind the target's back.
type Meddling = fn(&Home);

fn volume(server: &Server) -> Value {
    server.list("volumes").remove(0)
}

/// Gives the reason, once it holds these words.
#[track_caller]
fn wait_for(server: &Server, state: &str, words: &str) -> String {
    eventually(&format!("{state}: {words}"), || {
        let volume = volume(server);
        let reason = volume["reason"].as_str().unwrap_or("");
        (volume["state"] == state && reason.contains(words)).then(|| reason.to_owned())
    })
}

#[track_caller]
fn assert_offline(server: &Server, words: &str) {
    let volume = volume(server);
    assert!(volume["state"] == "offline" && volume["reason"].as_str().unwrap().contains(words), "{volume}");
}

fn has_event(server: &Server, kind: &str) -> bool {
    server.list("events").iter().any(|event| event["kind"] == kind)
}

fn rename(home: &Home, from: &str, to: &str) {
    fs::rename(home.path(from), home.path(to)).unwrap();
}

fn open_for_writing(home: &Home) -> File {
    File::options().write(true).open(home.path("disk.img")).unwrap()
}

fn start(home: &Home, config: &str) -> Server {
    Server::spawn(home, home.serve_config(config))
}

/// A stopped target whose file starts with a block of sevens, and that volume's uuid.
fn served_once() -> (Home, Value) {
    let server = Server::start(&one_disk(SMALL_FILE));
    server.attach().write_at(0, &[7; 512]);
    (server.home.clone(), volume(&server)["uuid"].clone())
}

fn reserve(server: &Server) {
    let mut host = server.attach();
    host.good(reserve_out(LUN, REGISTER, 0, 0, 1));
    host.good(reserve_out(LUN, RESERVE, 1, 1, 0));
}

#[test]
fn no_write_is_acknowledged_once_a_served_file_is_deleted_or_replaced() {
    let injected_faults: [Meddling; 4] = [
        |home| fs::remove_file(home.path("served.img")).unwrap(),
        |home| rename(home, "other.img", "served.img"),
        |home| {
            rename(home, "served.img", "aside.img");
            rename(home, "other.img", "served.img");
        },
        |home| {
            std::os::unix::fs::symlink("other.img", home.path("link")).unwrap();
            rename(home, "link", "disk.img");
        },
    ];
    for mishap in injected_faults {
        let home = Home::new();
        home.write("served.img", vec![7; BYTES]);
        home.write("other.img", vec![8; BYTES]);
        std::os::unix::fs::symlink("served.img", home.path("disk.img")).unwrap();
        let server = start(&home, &with_nvme(SMALL_FILE));
        let mut host = server.attach_with(&solicited_only());
        let mut nvme = NvmeHost::connect(server.address_of_port("nvme"), 1);
        let under_way = host.hold_write(9, 1);
        mishap(&home);
        wait_for(&server, "stale", "deleted or replaced");
        assert!(has_event(&server, "volume_stale"));

        host.release(under_way).unwrap();
        assert_eq!(host.wait(under_way).unwrap().sense, Some(Sense::WRITE_PROTECTED));
        let (unmap, ranges) = cdb::unmap(&[(0, 8)]);
        for command in [
            Command::write(LUN, cdb::write10(0, 1), [1; 512]),
            Command::write(LUN, cdb::write_same16(0, 8, false), [0; 512]),
            Command::write(LUN, unmap, ranges),
            Command::plain(LUN, cdb::from_fields(&[&[0x35]])),
        ] {
            assert_eq!(host.sense(command), Sense::WRITE_PROTECTED);
        }
        assert_eq!(nvme.write(0, &[1; 512]), NVME_WRITE_PROTECTED);
        assert_eq!([host.read_at(0, 512), nvme.read(0)], [[7; 512]; 2]);
    }
}

#[test]
fn a_deleted_file_stays_open_until_the_operator_has_saved_it() {
    let server = Server::start(&one_disk(SMALL_FILE));
    let uuid = volume(&server)["uuid"].clone();
    let mut host = server.attach();
    host.write_at(0, &[7; 512]);
    fs::remove_file(server.home.path("disk.img")).unwrap();
    for next in [format!("{SMALL_FILE}\nread_only = true"), format!("{SMALL_FILE}\nblock_size = 4096"), RAM.into()] {
        assert!(server.apply(&one_disk(&next), "").error_line().contains("only copy"), "{next}");
    }
    let reason = wait_for(&server, "stale", "cp /proc/");
    for words in ["volume remove a", "volume reopen a"] {
        assert!(server.ask(words).error_line().contains("only copy"), "{words}");
    }
    let open_file = reason.split(' ').find(|word| word.starts_with("/proc/")).unwrap();
    server.home.write("disk.img", fs::read(open_file).unwrap());
    server.ask("volume reopen a --force").success();
    wait_for(&server, "online", "");
    host.clear_attention(LUN).unwrap();
    assert_eq!((host.read_at(0, 512), &volume(&server)["uuid"]), (vec![7; 512], &uuid));
    host.write_at(0, &[8; 512]);
    assert_eq!(server.home.read("disk.img")[..512], [8; 512]);
}

#[test]
fn a_renamed_file_serves_on_and_takes_its_identity_along() {
    let (home, uuid) = served_once();
    let server = start(&home, &one_disk(SMALL_FILE));
    fs::hard_link(home.path("disk.img"), home.path("link.img")).unwrap();
    rename(&home, "disk.img", "moved.img");
    eventually("the event", || has_event(&server, "volume_moved").then_some(()));
    assert_eq!(volume(&server)["state"], "online");
    server.attach().write_at(0, &[8; 512]);
    drop(server);
    assert_offline(&start(&home, &one_disk(SMALL_FILE)), "where it was moved");
    let server = start(&home, &one_disk("file = 'moved.img'"));
    assert_eq!((server.attach().read_at(0, 512), &volume(&server)["uuid"]), (vec![8; 512], &uuid));
}

/// It is unmounted when this is dropped.
struct Mount(PathBuf);

impl Mount {
    fn new(folder: PathBuf, kind: &str, options: &str, input: Stdio) -> Self {
        let mut mount = std::process::Command::new("mount");
        mount.args(["--internal-only", "--no-canonicalize", "-t", kind, "-o", options, "none"]).arg(&folder);
        assert!(mount.stdin(input).status().unwrap().success());
        Self(folder)
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        _ = std::process::Command::new("umount").args(["--lazy", "--no-canonicalize"]).arg(&self.0).status();
    }
}

#[test]
fn a_file_system_that_hangs_holds_up_the_checks_of_no_other() {
    let home = Home::new();
    fs::create_dir(home.path("far")).unwrap();
    let _far = Mount::new(home.path("far"), "tmpfs", "mode=777", Stdio::null());
    let server = start(&home, &(one_disk(SMALL_FILE) + "[volumes.b]\nfile = 'far/b.img'\nsize = '1m'\n"));
    // Nobody reads this, so every look at the mount waits until it is closed.
    let fuse = File::options().read(true).write(true).open("/dev/fuse").unwrap();
    let options = "fd=0,rootmode=40000,user_id=0,group_id=0,allow_other";
    let hung = (fuse.try_clone().unwrap(), Mount::new(home.path("far"), "fuse", options, fuse.into()));
    let waits = || server.list("volumes")[1]["waits_for"] == "its file system to answer a check";
    eventually("the check to hang", || waits().then_some(()));
    fs::remove_file(home.path("disk.img")).unwrap();
    wait_for(&server, "stale", "");
    drop(hung);
    eventually("the check to end", || (!waits()).then_some(()));
    assert_eq!(server.list("volumes")[1]["state"], "online");
}

#[test]
fn a_file_that_is_overwritten_while_served_is_offline_until_the_copy_has_ended() {
    let server = Server::start(&one_disk(SMALL_FILE));
    let mut host = server.attach();
    // It has its length again before any check can see it short.
    let mut copy = open_for_writing(&server.home);
    copy.set_len(0).and_then(|()| copy.set_len(BYTES as u64)).unwrap();
    wait_for(&server, "offline", "writing it");
    assert!(host.run(Command::read(LUN, cdb::read10(0, 1), 512)).unwrap().sense.is_some());
    copy.write_all(&vec![9; BYTES]).unwrap();
    drop(copy);
    wait_for(&server, "online", "");
    assert_eq!(host.clear_attention(LUN).unwrap().len(), 1, "the host is told");
    assert_eq!(host.read_at(0, 512), [9; 512]);
}

#[test]
fn a_cut_file_that_a_hosts_write_has_padded_stays_offline_until_the_operator_accepts_it() {
    // A check may come between the cut and the write, which then fails.
    let server = eventually("a write before the next check", || {
        let server = Server::start(&one_disk(SMALL_FILE));
        let mut host = server.attach();
        open_for_writing(&server.home).set_len(MIB as u64).unwrap();
        let last_block = Command::write(LUN, cdb::write10(8191, 1), [7; 512]);
        host.run(last_block).unwrap().sense.is_none().then_some(server)
    });
    wait_for(&server, "offline", "only because a host wrote to its end");
    let home = server.home.clone();
    drop(server);
    let server = start(&home, &one_disk(SMALL_FILE));
    assert_offline(&server, "volume reopen a --force");
    server.ask("volume reopen a --force").success();
    wait_for(&server, "online", "");
}

#[test]
fn a_backup_that_is_copied_in_slowly_is_served_only_when_whole_and_as_the_disk_that_it_was() {
    let (home, uuid) = served_once();
    let backup = home.read("disk.img");
    fs::remove_file(home.path("disk.img")).unwrap();
    let server = start(&home, &one_disk(SMALL_FILE));
    home.write("disk.img", &backup[..MIB]);
    std::thread::sleep(A_RETRY);
    assert_eq!(home.read("disk.img").len(), MIB, "it has been padded");
    wait_for(&server, "offline", "1 MiB of its 4 MiB");

    let mut copy = open_for_writing(&home);
    copy.set_len(BYTES as u64).unwrap();
    copy.set_modified(std::time::UNIX_EPOCH).unwrap();
    std::thread::sleep(A_RETRY);
    assert_offline(&server, "writing it");
    copy.write_all(&backup).unwrap();
    drop(copy);
    wait_for(&server, "online", "");
    assert_eq!(volume(&server)["uuid"], uuid);
    assert_same(&server.attach().read_at(0, BYTES), &backup);
}

#[test]
fn a_file_that_was_only_awaited_is_not_served_while_it_is_copied_in() {
    let server = Server::start(&one_disk("file = 'disk.img'"));
    server.home.write("part.img", [1; 4096]);
    let mut copy = File::options().append(true).open(server.home.path("part.img")).unwrap();
    rename(&server.home, "part.img", "disk.img");
    std::thread::sleep(A_RETRY);
    assert_offline(&server, "writing it");
    copy.write_all(&[2; 4096]).unwrap();
    drop(copy);
    wait_for(&server, "online", "");
    assert_eq!(volume(&server)["bytes"], 8192);
}

#[test]
fn a_file_that_was_cut_is_never_padded_and_is_served_only_once_its_size_says_so() {
    let (home, uuid) = served_once();
    open_for_writing(&home).set_len(MIB as u64).unwrap();
    for size in [&[][..], &["--size", "4MiB"]] {
        let server = Server::spawn(&home, home.serve(&[&["disk.img", "--listen", ANY_PORT], size].concat()));
        assert_offline(&server, "--size 1048576");
    }
    let server = start(&home, &one_disk(SMALL_FILE));
    assert_offline(&server, "volume resize a 1048576");
    assert_eq!(home.read("disk.img").len(), MIB);
    server.ask("volume resize a 1048576").success();
    wait_for(&server, "online", "");
    assert_eq!((server.attach().capacity(LUN).0, &volume(&server)["uuid"]), (2048, &uuid));

    // What it has grown to while served counts as well.
    server.ask("volume resize a 2MiB").success();
    drop(server);
    open_for_writing(&home).set_len(MIB as u64).unwrap();
    assert_offline(&start(&home, &one_disk("file = 'disk.img'")), "1 MiB of its 2 MiB");
}

#[test]
fn two_volumes_whose_files_are_swapped_are_offline() {
    let config = one_disk(SMALL_FILE) + "[volumes.b]\nfile = 'b.img'\nsize = '4MiB'\n";
    let home = Server::start(&config).home.clone();
    for (from, to) in [("disk.img", "aside"), ("b.img", "disk.img"), ("aside", "b.img")] {
        rename(&home, from, to);
    }
    let server = start(&home, &config);
    assert_offline(&server, "same disk as volume \"b\"");
    assert_eq!(server.list("volumes")[1]["state"], "offline");
}

#[test]
fn a_removed_volumes_identity_and_reservation_return_only_with_its_own_file() {
    let meanwhile: [(Meddling, bool); 4] = [
        (|home| drop(home.write("disk.img", vec![8; BYTES])), false),
        (
            |home| {
                fs::remove_file(home.path("disk.img")).map(|()| drop(home.write("disk.img", vec![8; BYTES]))).unwrap()
            },
            false,
        ),
        (|home| fs::remove_file(home.path("disk.img")).unwrap(), false),
        (|_| {}, true),
    ];
    for (change, is_same) in meanwhile {
        let server = Server::start(&one_disk(SMALL_FILE));
        reserve(&server);
        let before = volume(&server);
        server.ask("volume remove a --force").success();
        change(&server.home);
        let expected = match (server.home.path("disk.img").exists(), is_same) {
            (false, _) => "creates ",
            (true, false) => "with its 4 MiB of data, as a new disk",
            (true, true) => "with its 4 MiB of data, as the disk that it was",
        };
        let plans =
            [" --dry-run", ""].map(|dry| server.ask(&format!("volume add a --file disk.img --size 4m{dry}")).success());
        let after = volume(&server);
        assert_eq!([after["uuid"] == before["uuid"], after["reservation"] == before["reservation"]], [is_same; 2]);
        assert!(plans.iter().all(|plan| plan.contains(expected)), "{plans:?}");
    }
}

#[test]
fn a_volume_that_was_edited_out_of_the_config_is_removed_too() {
    for signal in [Signal::TERM, Signal::KILL] {
        let mut server = Server::start(&one_disk(SMALL_FILE));
        let (home, uuid) = (server.home.clone(), volume(&server)["uuid"].clone());
        server.stop_by(signal);
        drop(start(&home, &one_disk(RAM)));
        home.write("disk.img", vec![8; BYTES]);
        assert_ne!(volume(&start(&home, &one_disk(SMALL_FILE)))["uuid"], uuid);
    }
}

/// Puts another file in place of the served one.
fn replace_file(home: &Home, start: &[u8]) {
    home.write("other.img", [start, &vec![8; BYTES - start.len()]].concat());
    rename(home, "other.img", "disk.img");
}

fn under_name(name: &str) -> String {
    one_disk(SMALL_FILE).replace("volumes.a", &format!("volumes.{name}")).replace("\"a\"", &format!("\"{name}\""))
}

#[test]
fn another_file_is_a_backup_only_under_the_name_that_its_volume_had_last() {
    for (next_name, is_same) in [("renamed", true), ("other", false)] {
        let server = Server::start(&one_disk(SMALL_FILE));
        let (home, uuid) = (server.home.clone(), volume(&server)["uuid"].clone());
        server.apply(&under_name("renamed"), "").success();
        drop(server);
        replace_file(&home, &[]);
        assert_eq!(volume(&start(&home, &under_name(next_name)))["uuid"] == uuid, is_same);
    }
}

#[test]
fn a_file_that_was_moved_aside_keeps_its_identity_beside_a_new_volume_at_its_path() {
    let (home, uuid) = served_once();
    rename(&home, "disk.img", "old.img");
    replace_file(&home, &[]);
    let volumes = start(&home, &(under_name("new") + "[volumes.old]\nfile = 'old.img'\n")).list("volumes");
    assert!(volumes.iter().all(|it| it["state"] == "online" && (it["uuid"] == uuid) == (it["name"] == "old")));
}

#[test]
fn a_backup_in_another_format_is_not_served() {
    let (home, _) = served_once();
    replace_file(&home, b"QFI\xfb\0\0\0\x03");
    assert_offline(&start(&home, &one_disk(SMALL_FILE)), "qcow2");
}

#[test]
fn a_volume_that_was_removed_under_release_0_1_0_lends_its_identity_to_no_other_file() {
    const UUID: &str = "55997848-57d0-43d8-9f02-0aa306b20043";
    let home = Server::ram().home.clone();
    let disk = serde_json::json!({ "uuid": UUID, "backing": { "file": home.path("disk.img") } });
    home.write("state/state.json", serde_json::json!({ "version": 1, "ports": {}, "disks": [disk] }).to_string());
    let server = start(&home, &one_disk(RAM));
    replace_file(&home, &[]);
    assert!(server.ask("volume add b --file disk.img").success().contains("as a new disk"));
}

#[test]
fn ram_has_a_new_identity_whenever_it_starts_blank_and_leaves_nothing_behind() {
    let mut server = Server::ram();
    let home = server.home.clone();
    reserve(&server);
    let first = volume(&server)["uuid"].clone();
    server.ask("volume resize a 128MiB").success();
    assert_eq!(volume(&server)["uuid"], first);
    server.stop_by(Signal::KILL);

    let server = start(&home, &one_disk(RAM));
    let second = volume(&server);
    assert!(second["uuid"] != first && second["reservation"]["kind"].is_null(), "{second}");
    server.apply(&one_disk("ram = '1MiB'"), " --force").success();
    assert_ne!(volume(&server)["uuid"], second["uuid"]);
    let mut files = fs::read_dir(home.path("state")).unwrap().map(|entry| entry.unwrap().file_name());
    assert!(!files.any(|name| name.to_string_lossy().starts_with("reservations-")));
    assert!(!String::from_utf8(home.read("state/state.json")).unwrap().contains("uuid"));
}

#[test]
fn a_device_that_shrinks_goes_offline() {
    let home = Home::new();
    let device = Device::with_4096_byte_sectors(&home, "disk.img", BYTES as u64);
    device.appear_as(&home, "device");
    let server = start(&home, &one_disk("file = 'device'"));
    open_for_writing(&home).set_len(MIB as u64).unwrap();
    finish(std::process::Command::new("losetup").args(["--set-capacity", &device.path])).success();
    wait_for(&server, "offline", "1 MiB of its 4 MiB");
}

#[test]
fn a_served_file_that_is_renamed_serves_on_from_the_path_that_the_config_then_gives() {
    for pins_uuid in [true, false] {
        let mut server = Server::start(&one_disk(SMALL_FILE));
        let (home, uuid, mut host) = (server.home.clone(), volume(&server)["uuid"].clone(), server.attach());
        host.write_at(0, &[1; 512]);
        rename(&home, "disk.img", "moved.img");
        let pin = if pins_uuid { format!("uuid = {uuid}") } else { String::new() };
        let moved = one_disk(&format!("file = 'moved.img'\n{pin}"));
        let plan = server.apply(&moved, if pins_uuid { " --force" } else { "" }).success();
        assert!(plan.contains("moved.img now") && !plan.contains("LUN"), "{plan}");
        host.write_at(1, &[2; 512]);
        drop(host);

        server.stop_by(Signal::KILL);
        let server = Server::spawn(&home, home.serve_config(&moved));
        wait_for(&server, "online", "");
        assert_eq!(volume(&server)["uuid"], uuid);
        assert_same(&server.attach().read_at(0, 1024), &[[1; 512], [2; 512]].concat());
    }
}

#[test]
fn served_files_that_trade_places_keep_their_volumes_when_the_config_follows() {
    let config = |a: &str, b: &str| {
        one_disk(&format!("file = '{a}'\nsize = '1m'")) + &format!("[volumes.b]\nfile = '{b}'\nsize = '1m'\n")
    };
    let mut server = Server::start(&config("x", "y"));
    let uuids = |server: &Server| Vec::from_iter(server.list("volumes").iter().map(|it| it["uuid"].clone()));
    let (home, before) = (server.home.clone(), uuids(&server));
    server.attach().write_at(0, &[1; 512]);
    for (from, to) in [("x", "z"), ("y", "x"), ("z", "y")] {
        rename(&home, from, to);
    }
    server.apply(&config("y", "x"), "").success();
    wait_for(&server, "online", "");
    assert_eq!(uuids(&server), before);
    server.stop_by(Signal::TERM);
    let server = Server::spawn(&home, home.serve_config(&config("y", "x")));
    assert_eq!(uuids(&server), before);
    assert_eq!(server.attach().read_at(0, 512), [1; 512]);
}

#[test]
fn a_copy_on_another_file_system_takes_over_by_its_uuid_and_the_plan_says_if_it_is_behind() {
    let (mut server, elsewhere) = (Server::start(&one_disk(SMALL_FILE)), Home::within("/dev/shm"));
    let (home, uuid) = (server.home.clone(), volume(&server)["uuid"].clone());
    let copied = one_disk(&format!("file = {:?}\nuuid = {uuid}", elsewhere.path("disk.img")));
    let copy = File::open(elsewhere.write("disk.img", home.read("disk.img"))).unwrap();
    copy.set_modified(std::time::SystemTime::now() - Duration::from_secs(60)).unwrap();
    let mut host = server.attach();
    host.write_at(0, &[1; 512]);
    assert!(server.apply(&copied, "").error_line().contains("lacks the latest writes"));

    server.ask("volume drain a").success();
    elsewhere.write("disk.img", home.read("disk.img"));
    fs::remove_file(home.path("disk.img")).unwrap();
    assert!(!server.apply(&copied, " --dry-run").success().contains("lacks"));
    server.apply(&copied, " --force").success();
    host.clear_attention(LUN).unwrap();
    host.round_trip(1, 512);
    drop(host);
    for _ in 0..2 {
        wait_for(&server, "online", "");
        assert_eq!(volume(&server)["uuid"], uuid);
        assert_eq!(server.attach().read_at(0, 512), [1; 512]);
        server.stop_by(Signal::TERM);
        server = Server::spawn(&home, home.serve_config(&copied));
    }
}

#[test]
fn a_typo_in_a_volumes_file_is_warned_of_and_can_be_undone() {
    const WARNING: &str = "is another disk, without that data";
    let (home, uuid) = served_once();
    let doctor = |config: &str| {
        home.write("next.toml", config);
        finish(&mut home.tiderace(&["doctor", "next.toml", "--state-dir", "state", "--socket", "socket"])).stdout
    };
    let typo = one_disk(&SMALL_FILE.replace("disk.img", "disk.imh"));
    for text in [doctor(&typo), start(&home, &typo).stderr()] {
        let parts = ["disk.img, and ", "disk.imh is another disk", "set file back"];
        assert!(parts.iter().all(|part| text.contains(part)) && text.matches(WARNING).count() == 1, "{text}");
    }
    let server = start(&home, &one_disk(SMALL_FILE));
    assert_eq!((server.attach().read_at(0, 512), &volume(&server)["uuid"]), (vec![7; 512], &uuid));
    drop(server);

    rename(&home, "disk.img", "moved.img");
    let moved = one_disk("file = 'moved.img'");
    for text in [doctor(&moved), start(&home, &moved).stderr()] {
        assert!(!text.contains(WARNING), "{text}");
    }
}

#[test]
fn a_renamed_file_is_not_closed_until_the_config_has_its_new_path() {
    let server = Server::start(&one_disk(SMALL_FILE));
    server.attach().write_at(0, &[7; 512]);
    rename(&server.home, "disk.img", "moved.img");
    for key in ["read_only = true", "block_size = 4096", "uuid = '55997848-57d0-43d8-9f02-0aa306b20043'"] {
        let error = server.apply(&one_disk(&format!("{SMALL_FILE}\n{key}")), "").error_line().to_owned();
        assert!(error.contains("set file to its new path") && error.contains("--force"), "{error}");
    }
    server.attach().write_at(1, &[8; 512]);
    server.apply(&one_disk("file = 'moved.img'\nread_only = true"), "").success();
    eventually("the reopening", || {
        Some(volume(&server)).filter(|it| it["state"] == "online" && it["read_only"] == true)
    });
    assert_same(&server.attach().read_at(0, 1024), &[[7; 512], [8; 512]].concat());
}

#[test]
fn an_offline_volume_follows_its_moved_file_without_force_but_no_copy() {
    let (home, uuid) = served_once();
    rename(&home, "disk.img", "moved.img");
    home.write("copy.img", home.read("moved.img"));
    let mut server = start(&home, &one_disk(SMALL_FILE));
    assert_offline(&server, "where it was moved");
    let mut host = tiderace_test_initiator::Login::normal(HOST, TARGET).connect(server.address).unwrap();
    for copy in ["file = 'copy.img'".to_owned(), format!("file = 'copy.img'\nuuid = {uuid}")] {
        assert!(server.apply(&one_disk(&copy), "").error_line().contains("another disk"), "{copy}");
    }
    let moved = one_disk("file = 'moved.img'");
    let plan = server.apply(&moved, "").success();
    assert!(plan.contains("as the disk that it was") && !plan.contains("LUN"), "{plan}");
    wait_for(&server, "online", "");
    host.clear_attention(LUN).unwrap();
    assert_eq!((host.read_at(0, 512), &volume(&server)["uuid"]), (vec![7; 512], &uuid));
    host.write_at(0, &[8; 512]);
    drop(host);
    server.stop_by(Signal::KILL);
    let server = start(&home, &moved);
    wait_for(&server, "online", "");
    assert_eq!((server.attach().read_at(0, 512), &volume(&server)["uuid"]), (vec![8; 512], &uuid));
}
