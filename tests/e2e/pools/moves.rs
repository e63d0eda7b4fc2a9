//! Live moves: hosts notice nothing.

use std::os::unix::fs::MetadataExt;

use rustix::process::Signal;
use tiderace_test_initiator::{Command, Login, Session, cdb, status};

use super::{Machine, await_state, config, new_host, volume};
use crate::clusters::{CONFLICT, REGISTER, RESERVE, reserve_out};
use crate::support::writer::{self, PAGE};
use crate::support::{Device, Disk, HOST, MIB, Server, TARGET, eventually};

const PAGES: usize = 16 * MIB / PAGE;
const WRITE_EXCLUSIVE: u8 = 1;

pub fn reserve(server: &Server) -> Session {
    let mut host = server.attach();
    host.clear_attention(1).unwrap();
    for (action, key, other_key) in [(REGISTER, 0, 0xa), (RESERVE, 0xa, 0)] {
        assert_eq!(host.run(reserve_out(0, action, WRITE_EXCLUSIVE, key, other_key)).unwrap().status, status::GOOD);
    }
    host
}

pub fn is_fenced(server: &Server) -> bool {
    let mut stranger = server.attach_with(&Login::normal(&format!("{HOST}-stranger"), TARGET));
    stranger.run(Command::write(0, cdb::write16(0, 1), [9; 512])).unwrap().status == CONFLICT
}

pub fn looks(host: &mut Session) -> [Vec<u8>; 2] {
    let mut capacity = host.good(Command::read(0, cdb::read_capacity16(32), 32));
    // Whether it can discard may change.
    capacity.truncate(14);
    [host.good(Command::read(0, cdb::inquiry_vpd(0x83, 255), 255)), capacity]
}

#[test]
fn a_busy_volume_keeps_its_data_identity_reservations_and_holes_from_a_file_through_two_pools() {
    let machine = Machine::new("xfs", "btrfs");
    let uuid = "uuid = \"0e2f0f6e-8a3b-4c57-9d41-6f1f4b1c2a10\"";
    let config = config("16MiB").replacen(
        "pool = \"fast\"\nsize = \"16MiB\"",
        &format!("file = \"a.img\"\nsize = \"1GiB\"\n{uuid}"),
        1,
    );
    let mut server = machine.serve(&config);
    let mut host = reserve(&server);
    let mut pages = writer::fill(&mut host, PAGES);
    let before = looks(&mut host);

    for (pool, words) in [("fast", "a.img is no longer served"), ("big", "snapshots of a stay in pool fast")] {
        let move_it = || server.ask(&format!("volume move a --pool {pool} --rate 40MiB/s")).success();
        let (history, said) = writer::write_during(&mut host, &pages, move_it);
        assert!(said.contains(words), "{said}");
        pages = history.check(&mut host);
        assert_eq!((looks(&mut host), is_fenced(&server)), (before.clone(), true));
        let file = machine.home.path(&format!("{pool}/a/disk.raw")).metadata().unwrap();
        assert!(file.len() == 1 << 30 && file.blocks() * 512 < 32 << 20, "{file:?}");
        server.ask(&format!("snapshot add a@{pool}")).success();
    }
    assert_eq!(
        (machine.folders_in("fast"), machine.folders_in("big")),
        (vec!["a@fast".into(), "b".into()], vec!["a".into(), "a@big".into()])
    );
    assert!(!server.ask_json("snapshot diff a@fast a@big")["ranges"].as_array().unwrap().is_empty());
    assert!(
        server.list("events").iter().all(|it| !it["kind"].as_str().unwrap().starts_with("volume_")),
        "{}",
        server.stderr()
    );

    server.stop_by(Signal::KILL);
    let server = machine.serve_again();
    await_state(&server, "a", "online");
    let mut host = new_host(&server);
    assert!(writer::read_both(&mut host, PAGES) == pages);
    assert_eq!((looks(&mut host), is_fenced(&server)), (before, true));
    server.ask("volume add old --file a.img").success();
    assert_ne!(volume(&server, "old")["uuid"], volume(&server, "a")["uuid"], "old data has the disk's identity");
}

#[test]
fn a_device_becomes_a_thin_volume_with_the_same_blocks() {
    let machine = Machine::plain();
    let device = Device::over(&machine.home.write("device.img", vec![0; 16 * MIB]), "512");
    device.appear_as(&machine.home, "device");
    let mut server = machine.serve(&config("16MiB").replacen("pool = \"fast\"", "file = \"device\"", 1));
    let mut host = new_host(&server);
    let pages = writer::fill(&mut host, PAGES);
    let before = looks(&mut host);
    let (history, _) = writer::write_during(&mut host, &pages, || server.ask("volume move a --pool big").success());
    history.check(&mut host);
    assert!(volume(&server, "a")["allocated_bytes"].as_u64().unwrap() < 14 << 20);
    server.stop_by(Signal::TERM);
    assert_eq!(looks(&mut new_host(&machine.serve_again())), before);
}

#[test]
fn a_move_into_a_pool_that_hangs_holds_up_no_write_and_can_be_cancelled() {
    let machine = Machine::new("", "ext4");
    let server = machine.serve(&config("16MiB"));
    let mut host = new_host(&server);
    let pages = writer::fill(&mut host, PAGES);
    let id = server.ask("volume move a --pool big --rate 1MiB/s --no-wait").success();
    let frozen = machine.file_systems[0].freeze();
    let (history, ()) = writer::write_during(&mut host, &pages, || {
        eventually("the job to say what it waits for", || {
            server.list("jobs")[0]["waits_for"].is_string().then_some(())
        });
        server.ask("snapshot add b@meanwhile").success();
    });
    history.check(&mut host);
    drop(frozen);

    server.ask(&format!("job cancel {}", id.trim())).success();
    assert!(server.ask(&format!("job wait {}", id.trim())).error_line().contains("cancelled"));
    assert_eq!((volume(&server, "a")["pool"].as_str(), machine.folders_in("big")), (Some("fast"), vec![]));
}

#[test]
fn a_move_fails_if_its_volume_is_changed_under_it() {
    let machine = Machine::plain();
    let server = machine.serve(&config("16MiB"));
    let pages = writer::fill(&mut new_host(&server), PAGES);
    let grown = config("16MiB").replacen("16MiB", "17MiB", 1);
    let read_only = grown.replacen("size", "read_only = true\nsize", 1);
    for (next, words) in [(grown, "was changed meanwhile"), (read_only, "was closed")] {
        let id = server.ask("volume move a --pool big --rate 4MiB/s --no-wait").success();
        server.apply(&next, "").success();
        assert!(server.ask(&format!("job wait {}", id.trim())).error_line().contains(words));
        await_state(&server, "a", "online");
        assert!(writer::read_both(&mut new_host(&server), PAGES) == pages && machine.folders_in("big").is_empty());
    }
}
