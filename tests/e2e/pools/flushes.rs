//! A job flushes its pool as it goes, since one long flush would hold up the hosts' writes. No lost write goes unreported.

use rustix::process::Signal;
use tiderace_test_initiator::{Command, cdb, status};

use super::{FILE_SYSTEM_BYTES, Machine, config, new_host, start_job};
use crate::support::steps::{Fault, Steps};
use crate::support::writer::{self, PAGE};
use crate::support::{Disk, FileSystem, Home, MIB, Server, SmallFileSystem, eventually};

/// More than a file system makes by itself while these jobs run.
const MANY_FLUSHES: u64 = 20;

#[test]
fn each_copy_flushes_its_pools_disk_long_before_it_ends() {
    for kind in ["xfs", "btrfs", "ext4"] {
        let machine = Machine::new(kind, kind);
        let [fast, big] = &machine.file_systems[..] else { unreachable!() };
        let server = machine.serve(&config("64MiB"));
        writer::fill(&mut new_host(&server), 64 * MIB / PAGE);
        server.ask("snapshot add a@base").success();
        for (words, pool) in [
            ("snapshot add a@slow", fast),
            ("volume add c --from a@base --pool big", big),
            ("volume move b --pool big", big),
        ] {
            let before = pool.flushes();
            let id = start_job(&server, &format!("{words} --rate 1MiB/s"));
            let what = format!("flushes during `{words}` on {kind}");
            eventually(&what, || (pool.flushes() >= before + MANY_FLUSHES).then_some(()));
            server.ask(&format!("job cancel {id}")).success();
            assert!(server.ask(&format!("job wait {id}")).error_line().contains("cancelled"), "too few {what}");
        }
    }
}

#[test]
fn a_copy_is_not_kept_after_a_failed_flush_even_if_its_last_one_succeeds() {
    for words in ["snapshot add a@1", "volume move a --pool big"] {
        let machine = Machine::plain();
        Steps::watch(vec![machine.home.path("fast"), machine.home.path("big")], |steps| {
            let server = machine.serve(&config("8MiB"));
            let mut host = new_host(&server);
            let [pages, _] = writer::fill(&mut host, 8 * MIB / PAGE);
            steps.arm(server.pid(), Fault::FailedFlush);
            assert!(server.ask(&format!("{words} --rate 1MiB/s")).error_line().contains("has no room for a copy of a"));
            assert!(steps.disarm().is_some());
            assert_eq!(machine.folders_in("fast"), ["a", "b"]);
            assert!(machine.folders_in("big").is_empty());
            assert!(writer::read(&mut host, 0, pages.len()) == pages);
        });
    }
}

#[test]
fn a_flush_fails_once_xfs_has_lost_a_short_write_that_it_cached_after_a_snapshot() {
    let home = Home::new();
    let _thin_disk = SmallFileSystem::mount(&home, "thin", "80m");
    std::os::unix::fs::symlink("thin/fast.img", home.path("fast.img")).unwrap();
    let _pool = FileSystem::mount(&home, "fast", "xfs", FILE_SYSTEM_BYTES);
    home.make_folder("big");
    let mut server = Server::installed(&home, &config("8MiB"));
    let mut host = new_host(&server);
    host.write_at(0, &[1; PAGE]);
    server.ask("snapshot add a@1").success();
    // The next process must know of that cache too.
    server.upgrade("");

    std::fs::write(home.path("thin/filler"), vec![1; 80 * MIB]).unwrap_err();
    host.write_at(0, &[2; 512]);
    let with_fua = Command::write(0, cdb::with_fua(cdb::write16(1, 1)), [3; 512]);
    assert_ne!(host.run(with_fua).unwrap().status, status::GOOD);
    std::fs::remove_file(home.path("thin/filler")).unwrap();
    assert_ne!(host.run(Command::plain(0, cdb::synchronize_cache10())).unwrap().status, status::GOOD);
    assert!(!server.stop_by(Signal::TERM).success());
}
