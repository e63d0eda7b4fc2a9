//! The pool commands, on a pool in Ceph.

use rustix::process::Signal;
use tiderace_test_initiator::{Command, cdb};

use super::{Place, assert_says, read_block, reason, write_block};
use crate::clusters::{CONFLICT, REGISTER, RESERVE, reserve_out};
use crate::pools::{await_state, new_host, start_job, volume};
use crate::support::writer::{self, PAGE, write_during};
use crate::support::{Disk, Home, MIB, Server, eventually};

const PAGES: usize = 8 * MIB / PAGE;

#[test]
fn snapshots_of_two_busy_volumes_are_of_one_instant_and_can_be_served_and_cloned() {
    let place = Place::shared();
    let server = Server::start_on_cores(&place.config(), 2);
    let mut host = new_host(&server);
    let before = writer::fill(&mut host, PAGES);
    let (history, taken) = write_during(&mut host, &before, || server.ask_json("snapshot add a@Monday b@Monday"));
    history.check(&mut host);
    assert_eq!(server.ask_json("snapshot add a@monday b@monday"), taken);
    assert_eq!(server.ask_json("snapshot list").as_array().unwrap().len(), 2);
    assert_says(&place.rbd("snap ls %/a"), "Monday");

    server.ask("lun add disk0 a@monday").success();
    server.ask("volume add copy --from b@monday --size 16MiB --target disk0").success();
    let mut reader = new_host(&server);
    assert!(history.had(&[2, 3].map(|lun| writer::read(&mut reader, lun, PAGES))));
    assert_eq!(reader.capacity(3), (16 * 2048, 512));
    assert_eq!(volume(&server, "a@monday")["uuid"], taken["snapshots"][0]["uuid"]);
    assert_says(&place.rbd("info %/copy"), "/b@Monday");

    assert_says(&server.ask("snapshot remove a@monday").error_line(), "is a LUN");
    assert_says(&server.ask("volume remove b --delete --force").error_line(), "has snapshots");
    server.ask("snapshot remove b@monday").success();
    assert_says(&server.ask("volume remove b --delete --force").error_line(), "shares blocks");
    server.ask("volume remove copy --delete --force").success();
    server.ask("volume remove b --force").success();
    assert_says(&server.ask("volume remove b --delete").error_line(), "is not in this config");
    server.ask("volume remove b --delete --force").success();
    assert_eq!(place.rbd("ls %"), "a\n");
}

#[test]
fn a_diff_names_all_that_has_changed_either_way_round() {
    let place = Place::shared();
    let server = Server::start(&place.config());
    let mut host = server.attach();
    host.write_at(0, &[1; 8 * MIB]);
    server.ask("snapshot add a@one").success();
    server.ask("snapshot add a@same").success();
    host.write_at(16, &[2; 4096]);
    let (unmap, list) = cdb::unmap(&[(10_000, 8)]);
    host.good(Command::write(0, unmap, list));
    server.ask("snapshot add a@two b@two").success();

    let ranges = |words: &str| {
        let diff = server.ask_json(&format!("snapshot diff {words}"));
        let range = |it: &serde_json::Value| (it["offset"].as_u64().unwrap(), it["length"].as_u64().unwrap());
        Vec::from_iter(diff["ranges"].as_array().unwrap().iter().map(range))
    };
    assert_eq!(ranges("a@one a@same"), []);
    for words in ["a@one a@two", "a@two a@one"] {
        let ranges = ranges(words);
        for block in [16, 10_000] {
            assert!(
                ranges.iter().any(|(offset, length)| *offset <= block * 512 && (block + 8) * 512 <= offset + length)
            );
        }
        assert!(ranges.iter().map(|(_, length)| length).sum::<u64>() < MIB as u64, "{ranges:?}");
    }
    assert_eq!(ranges("a@one b@two"), [(0, 8 * MIB as u64)]);
    server.ask("volume add clone --from a@one").success();
    server.ask("snapshot add clone@new").success();
    assert_eq!(ranges("clone@new b@two"), [(0, 8 * MIB as u64)]);
}

#[test]
fn a_restored_volume_has_the_snapshots_data_its_own_size_and_a_new_identity() {
    let place = Place::shared();
    let server = Server::start(&place.config());
    let mut host = server.attach();
    host.good(write_block(0, 1, 1));
    server.ask("snapshot add a@good").success();
    server.ask("volume resize a 12MiB").success();
    host.clear_attention(0).unwrap();
    host.good(write_block(0, 1, 2));
    host.good(write_block(0, 20_000, 2));
    let old = volume(&server, "a")["uuid"].clone();

    assert_says(&server.ask("snapshot restore a@good").error_line(), "--force");
    server.ask("snapshot restore a@good --force").success();
    assert_ne!(await_state(&server, "a", "online")["uuid"], old);
    let mut host = new_host(&server);
    assert_eq!(host.capacity(0), (12 * 2048, 512));
    assert_eq!([host.read_at(1, 512), host.read_at(20_000, 512)], [[1; 512], [0; 512]]);
}

/// `a` is a file, and `b` lies in a folder.
fn local_config(place: &Place, home: &Home) -> String {
    home.make_folder("fast");
    let config = place.config().replacen("pool = \"ceph\"", "file = \"a.img\"", 1);
    config.replacen("pool = \"ceph\"", "pool = \"fast\"", 1) + "[pools.fast]\ndir = \"fast\"\n"
}

#[test]
fn busy_local_volumes_move_into_ceph_with_their_identities_and_reservations() {
    let (place, home) = (Place::shared(), Home::new());
    let config = local_config(&place, &home);
    let mut server = Server::spawn_on_cores(&home, home.serve_config(&config), 2);
    let uuids = ["a", "b"].map(|name| volume(&server, name)["uuid"].clone());
    let mut host = new_host(&server);
    host.good(reserve_out(0, REGISTER, 0, 0, 7));
    host.good(reserve_out(0, RESERVE, 1, 7, 0));
    let before = writer::fill(&mut host, PAGES);
    server.ask("snapshot add b@old").success();
    assert_says(&server.ask("volume move b --pool ceph").error_line(), "has snapshots");
    server.ask("snapshot remove b@old").success();

    let move_both =
        || ["a", "b"].map(|name| server.ask(&format!("volume move {name} --pool ceph --rate 16MiB/s")).success());
    let pages = write_during(&mut host, &before, move_both).0.check(&mut host);
    assert_says(&server.ask("volume move b --pool fast").error_line(), "is in Ceph");
    server.stop_by(Signal::KILL);

    let mut server = Server::spawn(&home, home.serve(&["--config", "tiderace.toml"]));
    assert_eq!(["a", "b"].map(|name| await_state(&server, name, "online")["uuid"].clone()), uuids);
    assert_eq!(volume(&server, "a")["kind"], "rbd");
    let mut other = new_host(&server);
    assert_eq!(writer::read_both(&mut other, PAGES), pages);
    assert_eq!(other.run(write_block(0, 0, 1)).unwrap().status, CONFLICT);
    server.stop_by(Signal::TERM);

    let server = Server::spawn(&home, home.serve_config(&config));
    assert_says(reason(&volume(&server, "a")), "it has been moved to rbd:");
}

#[test]
fn the_copy_of_a_move_that_was_cut_short_is_never_served_and_the_next_move_replaces_it() {
    let (place, home) = (Place::shared(), Home::new());
    let config = local_config(&place, &home);
    let mut server = Server::spawn(&home, home.serve_config(&config));
    server.attach().write_at(0, &[3; 8 * MIB]);
    let job = start_job(&server, "volume move a --pool ceph --rate 1MiB/s");
    server.ask(&format!("job cancel {job}")).success();
    eventually("the copy to be deleted", || place.rbd("ls %").is_empty().then_some(()));
    eventually("the job to end", || server.list("jobs").is_empty().then_some(()));
    start_job(&server, "volume move a --pool ceph --rate 1MiB/s");
    server.stop_by(Signal::KILL);

    let edited = Server::spawn(&home, home.serve_config(&config.replace("file = \"a.img\"", "pool = \"ceph\"")));
    assert_says(reason(&volume(&edited, "a")), "a move that has not ended");
    drop(edited);
    let server = Server::spawn(&home, home.serve_config(&config));
    server.ask("volume move a --pool ceph").success();
    assert_eq!(server.attach().good(read_block(0, 16_000)), [3; 512]);
}
