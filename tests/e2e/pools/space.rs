//! What is allocated, promised and free, and what happens when nothing is.

use std::io::Write;

use rustix::process::Signal;
use serde_json::json;
use tiderace_test_initiator::{Command, Sense, cdb};

use super::{Machine, NO_SPACE, await_event, config, error_code, named, new_host, volume};
use crate::released_names::metrics_page;
use crate::support::writer::{self, PAGE, numbers};
use crate::support::{Disk, MIB, eventually};

const PAGES: usize = 8 * MIB / PAGE;
const NO_ROOM: Sense = Sense(0x07, 0x27, 0x07);

fn take_up(machine: &Machine, name: &str, bytes: usize) {
    let mut file = std::fs::File::create(machine.home.path(name)).unwrap();
    for _ in 0..bytes / (64 << 10) {
        if file.write_all(&[1; 64 << 10]).is_err() {
            break;
        }
    }
    _ = file.sync_all();
}

#[test]
fn the_lists_top_and_the_metrics_show_the_space() {
    let machine = Machine::new("xfs", "");
    let server = machine.serve(&config("1GiB"));
    new_host(&server).write_at(0, &vec![1; MIB]);
    server.ask("volume add kept --pool fast --size 10MiB --reserve").success();
    server.ask("volume remove kept").success();
    assert_eq!(
        (volume(&server, "a")["allocated_bytes"].as_u64(), volume(&server, "b")["allocated_bytes"].as_u64()),
        (Some(1 << 20), Some(0))
    );
    let pool = named(&server.ask_json("pool list"), "fast");
    assert_eq!(
        (&pool["allocated_bytes"], &pool["promised_bytes"], &pool["unserved"]),
        (&json!(11 << 20), &json!(2058_u64 << 20), &json!(["kept"]))
    );
    assert!((150 << 20..290 << 20).contains(&pool["free_bytes"].as_u64().unwrap()), "{pool}");

    for words in ["pool list", "top --once", "status"] {
        let shown = server.ask(words).success();
        assert!(shown.contains("PROMISED") && shown.contains("11.0 MiB   2.0 GiB"), "{shown}");
    }
    let page = metrics_page(&server);
    for line in [
        "pool_allocated_bytes{pool=\"fast\"} 11534336",
        "pool_promised_bytes{pool=\"fast\"} 2157969408",
        "volume_allocated_bytes{volume=\"a\"} 1048576",
    ] {
        assert!(page.contains(line), "{page}");
    }
    assert!(page.contains("tiderace_pool_free_bytes{pool=\"fast\"}"));
}

#[test]
fn a_full_pool_fails_only_the_writes_that_need_room_and_only_until_there_is_some() {
    for kind in ["xfs", "btrfs", "ext4"] {
        let machine = Machine::new(kind, "");
        let config = config("8MiB")
            .replace("[volumes.b]", "[volumes.b]\nreserve = true")
            .replace("dir = \"fast\"", "dir = \"fast\"\nwarn_percent = 50");
        let mut server = machine.serve(&config);
        let mut host = new_host(&server);
        let pages = writer::fill(&mut host, PAGES);
        server.ask("snapshot add a@good b@good").success();
        take_up(&machine, "fast/some", 140 * MIB);
        assert!(await_event(&server, "pool_filling").contains("pool fast has"), "{kind}");
        take_up(&machine, "fast/rest", 300 * MIB);

        // What root may not have may still be there for a few writes.
        let write = |lun, page: usize| Command::write(lun, cdb::write16(page as u64 * 8, 256 * 8), vec![2; MIB]);
        server.ask("volume resize a 1GiB").success();
        host.clear_attention(0).unwrap();
        let refused = (PAGES..PAGES + 64 * 256)
            .step_by(256)
            .find_map(|page| Some((page, host.run(write(0, page)).unwrap().sense?)));
        let (page, sense) = refused.expect(kind);
        assert_eq!(sense, NO_ROOM, "{kind}");
        await_event(&server, "pool_full");
        assert!(writer::read_both(&mut host, PAGES) == pages, "{kind}");
        for page in (0..PAGES).step_by(256) {
            host.good(write(1, page));
        }
        assert_eq!(error_code(&server, "snapshot.add", json!({ "names": ["a@more"] })), NO_SPACE, "{kind}");
        assert_eq!(error_code(&server, "volume.resize", json!({ "name": "b", "size": "100MiB" })), NO_SPACE, "{kind}");

        server.stop_by(Signal::TERM);
        let server = machine.serve_again();
        let mut host = new_host(&server);
        assert!(writer::read(&mut host, 0, PAGES) == pages[0], "{kind}");
        assert!(
            ["a", "b"].map(|name| numbers(&machine.home.read(&format!("fast/{name}@good/disk.raw")))) == pages,
            "{kind}"
        );
        server.ask("snapshot remove b@good").success();
        std::fs::remove_file(machine.home.path("fast/rest")).unwrap();
        eventually("room for a write", || host.run(write(0, page)).unwrap().sense.is_none().then_some(()));
        host.good(Command::plain(0, cdb::synchronize_cache10()));
        assert_eq!(machine.folders_in("fast"), ["a", "a@good", "b", "some"]);
    }
}

#[test]
fn a_reserved_volume_has_all_its_blocks_and_keeps_them() {
    let machine = Machine::new("ext4", "");
    let server = machine.serve(&config("8MiB"));
    let reserved = config("8MiB").replacen("size", "reserve = true\nsize", 1);
    server.apply(&reserved, "").success();
    server.ask("volume resize a 16MiB").success();
    super::await_state(&server, "a", "online");
    new_host(&server).good(Command::write(0, cdb::write_same16(0, 8192, true), [0; 512]));
    server.ask("volume move a --pool big").success();
    assert!(volume(&server, "a")["allocated_bytes"].as_u64() >= Some(16 << 20));
    let too_large = json!({ "name": "c", "settings": { "pool": "fast", "size": "1GiB", "reserve": true } });
    assert_eq!(error_code(&server, "volume.add", too_large), NO_SPACE);
    assert_eq!(machine.folders_in("fast"), ["b"]);
}
