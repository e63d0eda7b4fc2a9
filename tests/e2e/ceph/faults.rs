//! A cluster that is dead, full or set up wrongly holds up only its own volumes, and says why.

use rustix::process::Signal;
use tiderace_test_ceph::Cluster;
use tiderace_test_initiator::status;

use super::{Place, assert_says, read_block, reason, write_block};
use crate::pools::{await_event, await_state, new_host, volume};
use crate::support::process::finish;
use crate::support::{Disk, Home, Server, eventually};

fn with_local_volume(place: &Place) -> String {
    place.config().replace("1 = \"b\"", "1 = \"b\", 2 = \"local\"") + "[volumes.local]\nram = \"1MiB\"\n"
}

fn await_wait(server: &Server, what: &str) {
    eventually(what, || (volume(server, "a")["waits_for"] == what).then_some(()));
}

#[test]
fn a_dead_cluster_holds_up_no_local_volume_login_change_stop_or_start() {
    let cluster = Cluster::start();
    let config = with_local_volume(&Place::new(&cluster));
    let mut server = Server::start(&config);
    let mut host = new_host(&server);
    cluster.freeze();
    let write = host.submit(write_block(0, 0, 1)).unwrap();
    await_wait(&server, "its Ceph cluster to answer");
    assert_says(&await_event(&server, "pool_offline"), "does not answer");
    host.good(write_block(2, 0, 2));
    assert_eq!(new_host(&server).good(read_block(2, 0)), [2; 512]);
    server.ask("volume add more --ram 1MiB").success();
    assert_says(&server.ask("volume add c --pool ceph --size 1MiB").error_line(), "does not answer");
    cluster.thaw();
    assert_eq!(host.wait(write).unwrap().status, status::GOOD);

    cluster.freeze();
    host.submit(write_block(0, 1, 1)).unwrap();
    await_wait(&server, "its Ceph cluster to answer");
    assert!(server.stop_by(Signal::TERM).success());
    let server = Server::spawn(&server.home, server.home.serve_config(&config));
    assert_eq!(["a", "local"].map(|name| volume(&server, name)["state"].clone()), ["offline", "online"]);
    assert_eq!(volume(&server, "a")["bytes"], 8 << 20);
    cluster.thaw();
    await_state(&server, "a", "online");
    assert_eq!(new_host(&server).read_at(0, 512), [1; 512]);
}

#[test]
fn writes_wait_for_room_in_a_full_cluster_and_reads_go_on() {
    let cluster = Cluster::start();
    let server = Server::start(&Place::new(&cluster).config());
    let mut host = new_host(&server);
    host.good(write_block(1, 0, 1));
    cluster.set_full(true);
    assert_says(&await_event(&server, "pool_full"), "is full");
    let write = host.submit(write_block(0, 0, 2)).unwrap();
    await_wait(&server, "room in its Ceph pool");
    assert_eq!(host.good(read_block(1, 0)), [1; 512]);
    for words in ["volume add c --pool ceph --size 1MiB", "snapshot add b@x", "volume resize b 1GiB"] {
        assert_says(&server.ask(words).error_line(), "is full");
    }
    cluster.set_full(false);
    assert_eq!(host.wait(write).unwrap().status, status::GOOD);
}

#[test]
fn each_mistake_in_a_pool_is_named_with_its_fix() {
    let place = Place::shared();
    let server = Server::ram();
    server.home.write("wrong.keyring", "[client.tiderace]\nkey = AQBzZXJpb3VzbHkAAAECAwQFBgcICQoLDA0ODw==\n");
    let conf = format!("--conf {}", place.cluster.conf().display());
    for (flags, words) in [
        ("--rbd rbd --conf none.conf".into(), "cannot read"),
        (format!("--rbd rbd {conf} --user tiderace --keyring wrong.keyring"), "ceph auth get client.tiderace"),
        (format!("--rbd rbd {conf} --user tiderace --keyring none"), "ceph auth get client.tiderace"),
        (format!("--rbd rbd {conf} --user nobody"), "ceph auth get client.nobody"),
        (format!("--rbd none {conf} --user tiderace"), "Ceph has no pool none"),
        (format!("--rbd rbd/none {conf} --user tiderace"), "rbd namespace create rbd/none"),
        (format!("--rbd a/b/c {conf}"), "POOL/NAMESPACE"),
    ] {
        assert_says(&server.ask(&format!("pool add ceph {flags}")).error_line(), words);
    }
    server.ask(&format!("pool add ceph --rbd {} {conf} --user client.tiderace", place.spec)).success();
    assert_eq!(server.list("pools")[0]["rbd"], place.spec);
    assert_says(&server.ask("doctor").stdout, &format!("pool ceph: {} answers", place.spec));
}

#[test]
fn without_librbd_local_volumes_are_served_and_the_pool_says_what_to_install() {
    let home = Home::new();
    let mut command = home.serve_config(&with_local_volume(&Place::shared()));
    home.write("librbd.so.1", "");
    command.env("LD_LIBRARY_PATH", home.path(""));
    let server = Server::spawn(&home, command);
    assert_says(reason(&server.list("pools")[0]), "install the package librbd1");
    assert_eq!(volume(&server, "local")["state"], "online");
    let linked = finish(std::process::Command::new("ldd").arg(env!("CARGO_BIN_EXE_tiderace"))).success();
    assert!(!linked.contains("rbd") && !linked.contains("rados"), "{linked}");
}
