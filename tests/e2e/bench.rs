//! `tiderace bench`, as far as it does not depend on speed.

use serde_json::Value;

use crate::support::process::{Finished, finish};
use crate::support::{Home, Server};

fn serve(backing: &str) -> Server {
    let home = Home::new();
    let arguments = [backing, "4MiB", "--listen", "iscsi://127.0.0.1:0", "--listen", "nvme+tcp://127.0.0.1:0"];
    Server::spawn(&home, home.serve(&arguments))
}

fn urls(server: &Server) -> Vec<String> {
    server.list("listeners").iter().map(|listener| listener["url"].as_str().unwrap().into()).collect()
}

fn bench(server: &Server, url: &str, arguments: &str) -> Finished {
    finish(server.home.tiderace(&["bench", url, "--time", "200ms"]).args(arguments.split_whitespace()))
}

#[test]
fn a_verified_mix_is_counted_as_the_target_counts_it() {
    let server = serve("--ram");
    for (url, size) in urls(&server).iter().flat_map(|url| [(url, "4k"), (url, "300k")]) {
        let counted = || ["reads", "writes"].map(|name| server.list("volumes")[0][name].as_u64().unwrap());
        let (before, load) = (counted(), "--writes 30 --connections 3 --idle 2 --verify --destroy-data --json");
        let report: Value =
            serde_json::from_str(&bench(&server, url, &format!("{load} --size {size}")).success()).unwrap();
        assert_eq!((&report["verified"], &report["connections"]), (&true.into(), &3.into()));
        for ((name, before), after) in ["reads", "writes"].into_iter().zip(before).zip(counted()) {
            assert!(after > before && report[name].as_u64().unwrap() <= after - before, "{url}: {report}");
        }
    }
}

#[test]
fn a_disk_that_loses_writes_fails_the_verification() {
    let server = serve("--null");
    for url in urls(&server) {
        assert!(bench(&server, &url, "--verify --destroy-data").error_line().contains("differs from what was written"));
    }
}

#[test]
fn nothing_is_written_without_leave() {
    let server = serve("--ram");
    for url in urls(&server) {
        for load in ["--writes 1", "--verify"] {
            assert!(bench(&server, &url, load).error_line().contains("--destroy-data"));
        }
        assert!(bench(&server, &url, "").success().contains(" 0 writes of 4 KiB"));
    }
    assert_eq!(server.list("volumes")[0]["writes"], 0);
}

#[test]
fn a_wrong_url_or_size_is_explained() {
    let server = serve("--ram");
    let [iscsi, nvme] = &urls(&server)[..] else { panic!("there are two listeners") };
    for (url, arguments, words) in [
        (format!("{iscsi}/iqn.2026-12.local.tiderace:other"), "", "check the target's name"),
        (format!("{iscsi}/iqn.2026-12.local.tiderace:disk0/1"), "", "05/25/00"),
        (format!("{nvme}/nqn.2026-12.local.tiderace:other"), "", "check the NQN"),
        (format!("{nvme}/nqn.2026-12.local.tiderace:disk0/2"), "", "no namespace 2"),
        (nvme.replace("nvme+tcp", "iscsi"), "", "scheme and port"),
        (iscsi.replace("iscsi", "nvme+tcp"), "", "scheme and port"),
        (iscsi.clone(), "--size 1000", "512-byte blocks"),
        (nvme.clone(), "--size 8M", "too small"),
    ] {
        let line = bench(&server, &url, arguments).error_line();
        assert!(line.contains(words), "{url} {arguments}: {line}");
    }
}
