//! Snapshots, clones and restores, as hosts see them.

use std::os::unix::fs::MetadataExt;

use rustix::process::Signal;
use tiderace_test_initiator::{Command, Sense, cdb};

use super::{Machine, config, named, new_host, volume};
use crate::numbers::{assert_held, scan};
use crate::support::writer::{self, PAGE, numbers};
use crate::support::{Disk, MIB};

const PAGES: usize = 8 * MIB / PAGE;

#[test]
fn a_snapshot_of_two_busy_volumes_holds_one_instant() {
    for (kind, shares_blocks) in [("xfs", true), ("btrfs", true), ("ext4", false)] {
        let machine = Machine::new(kind, "");
        let server = machine.serve(&config("8MiB"));
        let mut host = new_host(&server);
        let mut pages = writer::fill(&mut host, PAGES);
        assert_eq!(named(&server.ask_json("pool list"), "fast")["shares_blocks"], shares_blocks);
        for (label, rate) in [("1", ""), ("2", " --rate 10MiB/s"), ("3", "")] {
            let take = || server.ask(&format!("snapshot add a@{label} b@{label}{rate}")).success();
            let (history, said) = writer::write_during(&mut host, &pages, take);
            let taken = ["a", "b"].map(|name| numbers(&machine.home.read(&format!("fast/{name}@{label}/disk.raw"))));
            assert!(history.had(&taken), "{kind}, snapshot {label}");
            assert_eq!(said.contains("is a whole copy"), !shares_blocks, "{said}");
            pages = history.check(&mut host);
        }
    }
}

#[test]
fn a_snapshot_is_a_read_only_disk_of_its_own_and_its_clones_share_its_blocks() {
    let machine = Machine::new("xfs", "");
    let mut server = machine.serve(&config("32MiB"));
    let [taken, _] = writer::fill(&mut new_host(&server), 4 * PAGES);
    let free = || named(&server.ask_json("pool list"), "fast")["free_bytes"].as_u64().unwrap();
    let free_before = free();
    server.ask("snapshot add a@Monday").success();
    server.ask("lun add disk0 a@monday").success();
    server.ask("volume add test --from a@monday --target disk0").success();
    assert!(free_before - free() < 2 << 20, "16 MiB have been copied");
    assert!(
        server
            .ask("volume add far --from a@monday --pool big --size 40MiB --target disk0")
            .success()
            .contains("has been copied")
    );
    assert!(
        machine.home.path("big/far/disk.raw").metadata().unwrap().blocks() * 512 < 17 << 20,
        "its holes are filled"
    );

    let mut host = new_host(&server);
    let write = |lun| Command::write(lun, cdb::write16(0, 8), [7; PAGE]);
    assert_eq!(host.sense(write(2)), Sense::WRITE_PROTECTED);
    host.good(write(0));
    assert!([2, 3, 4].map(|lun| writer::read(&mut host, lun, 4 * PAGES)).iter().all(|pages| *pages == taken));
    host.good(write(3));
    assert!(writer::read(&mut host, 2, 4 * PAGES) == taken);
    assert_eq!(host.capacity(4), (40 << 11, 512));

    let identities = |server: &crate::support::Server| {
        let mut host = new_host(server);
        Vec::from_iter((0..5).map(|lun| host.good(Command::read(lun, cdb::inquiry_vpd(0x80, 255), 255))))
    };
    let before = identities(&server);
    assert_eq!(std::collections::BTreeSet::from_iter(&before).len(), 5);
    assert_eq!(volume(&server, "a@monday")["uuid"], server.ask_json("snapshot list a")[0]["uuid"]);
    server.stop_by(Signal::TERM);
    assert_eq!(identities(&machine.serve_again()), before);
}

#[test]
fn a_restore_needs_force_under_a_host_and_is_another_disk_to_it() {
    for kind in ["", "xfs", "btrfs"] {
        restores_on(kind);
    }
}

fn restores_on(kind: &str) {
    let machine = Machine::new(kind, "");
    let mut server = machine.serve(&config("8MiB"));
    let mut host = server.attach();
    host.write_at(0, &[1; PAGE]);
    server.ask("snapshot add a@good").success();
    server.ask("volume resize a 9MiB").success();
    host.clear_attention(0).unwrap();
    host.write_at(0, &[2; PAGE]);
    let uuid = volume(&server, "a")["uuid"].clone();

    assert!(server.ask("snapshot restore a@good").error_line().contains("--force"));
    assert_eq!(host.read_at(0, PAGE), [2; PAGE]);
    server.ask("snapshot restore a@good --force").success();
    assert_held(&mut host, 0);
    scan(&mut host, 0);
    assert_eq!((host.read_at(0, PAGE), host.capacity(0).0), (vec![1; PAGE], 9 << 11));
    let restored = volume(&server, "a")["uuid"].clone();
    assert_ne!(restored, uuid);

    server.stop_by(Signal::KILL);
    let server = machine.serve_again();
    super::await_state(&server, "a", "online");
    let mut host = new_host(&server);
    assert_eq!(server.ask_json("snapshot restore a@good")["changed"], false);
    assert_eq!(volume(&server, "a")["uuid"], restored);
    host.write_at(0, &[3; PAGE]);
    assert_eq!(server.ask_json("snapshot restore a@good --force")["changed"], true);
    assert_eq!(new_host(&server).read_at(0, PAGE), [1; PAGE]);
    assert_eq!(machine.folders_in("fast"), ["a", "a@good", "b"]);
}

#[test]
fn a_volume_that_is_lost_stays_offline_until_it_is_restored() {
    let machine = Machine::plain();
    let mut server = machine.serve(&config("1MiB"));
    server.attach().write_at(0, &[1; PAGE]);
    server.ask("snapshot add a@good").success();
    server.stop_by(Signal::TERM);
    std::fs::remove_dir_all(machine.home.path("fast/a")).unwrap();

    let server = machine.serve_again();
    assert!(volume(&server, "a")["reason"].as_str().unwrap().contains("is missing"));
    assert_eq!(machine.folders_in("fast"), ["a@good", "b"]);
    server.ask("snapshot restore a@good").success();
    assert_eq!(new_host(&server).read_at(0, PAGE), [1; PAGE]);
}
