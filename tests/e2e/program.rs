//! The command line: what `serve` prints, `check`, `status` and signals.

use std::os::unix::fs::MetadataExt;

use rustix::process::Signal;
use serde_json::{Value, json};
use tiderace_test_initiator::{Command, Login, cdb};

use crate::support::process::finish;
use crate::support::{
    ANY_PORT, Disk, FILE, HOST, Home, LUN, MIB, RAM, Server, TARGET, eventually, one_disk, solicited_only,
};

#[track_caller]
fn assert_has(actual: &Value, expected: Value) {
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&actual[key], value, "{key} in {actual}");
    }
}

#[test]
fn serve_prints_the_attach_command_and_then_ready_without_root() {
    let home = Home::new();
    let server = Server::spawn(&home, home.serve(&["--listen", ANY_PORT]));
    let address = server.address;
    let stdout = server.stdout();
    let attach = format!("iscsiadm -m discovery -t st -p {address} && iscsiadm -m node -T {TARGET} -p {address} -l");
    assert!(matches!(stdout.lines().collect::<Vec<_>>()[..], [first, _ready] if first == attach), "{stdout}");
    let process = std::fs::read_to_string(format!("/proc/{}/status", server.pid())).unwrap();
    assert!(process.contains("CapEff:\t0000000000000000") && !process.contains("Uid:\t0\t"), "{process}");
}

#[test]
fn flags_name_the_target_and_choose_its_hosts() {
    let home = Home::new();
    let flags = ["--ram", "4m", "--name", "scratch", "--node", "box1", "--allow", HOST, "--listen", ANY_PORT];
    let server = Server::spawn(&home, home.serve(&flags));
    let target = "iqn.2026-12.local.box1:scratch";
    assert_eq!(server.attach_with(&Login::normal(HOST, target)).capacity(LUN), (8192, 512));
    assert!(Login::normal("iqn.2026-12.local.test:other", target).connect(server.address).is_err());
}

#[test]
fn check_accepts_a_good_config_and_creates_nothing() {
    let home = Home::new();
    home.write("good.toml", one_disk(FILE));
    finish(&mut home.tiderace(&["check", "good.toml"])).success();
    assert!(!home.path("disk.img").exists());
}

#[test]
fn check_names_what_is_wrong() {
    let home = Home::new();
    let open_to_all = one_disk(RAM).replace("allow = [\"any\"]", "").replace("127.0.0.1:0", "192.0.2.1:3260");
    for (config, word) in [
        (one_disk(RAM).replace(r#"0 = "a""#, r#"0 = "absent""#), "absent"),
        (one_disk(r#"ram = "12 parsecs""#), "parsecs"),
        (open_to_all, "allow"),
    ] {
        home.write("bad.toml", config);
        let line = finish(&mut home.tiderace(&["check", "bad.toml"])).error_line();
        assert!(line.contains(word), "{line}");
    }
}

#[test]
fn status_describes_what_is_served_and_to_whom() {
    let server = Server::start(&one_disk(FILE));
    let _session = server.attach();
    let status = server.status();
    assert_has(&status, json!({ "version": env!("CARGO_PKG_VERSION"), "node": "tiderace" }));
    assert_has(&status["listeners"][0], json!({ "port": "default", "state": "listening" }));
    assert_has(
        &status["volumes"][0],
        json!({ "name": "a", "kind": "file", "bytes": 64 * MIB, "block_size": 512, "read_only": false, "state": "online" }),
    );
    assert_has(&status["targets"][0], json!({ "name": "disk0", "iqn": TARGET }));
    assert_has(&status["connections"][0], json!({ "state": "active", "initiator": HOST }));

    let text = finish(&mut server.home.status(&[])).success();
    assert!(text.contains(HOST) && text.contains(&server.address.to_string()), "{text}");
}

#[test]
fn status_counts_reads_and_writes() {
    let server = Server::ram();
    let mut session = server.attach();
    for lba in 0..10 {
        session.round_trip(lba, 4096);
    }
    session.read_at(0, MIB);
    let expected = [11, 10, 40_960 + 1_048_576, 40_960];
    let counters = || ["/reads", "/writes", "/read_bytes", "/written_bytes"].map(|counter| server.total(counter));
    eventually("the last read to be counted", || (counters()[0] >= expected[0]).then_some(()));
    assert_eq!(counters(), expected);
    let latency = &server.list("cores")[0]["read_latency_us"];
    assert!(Some(0.0) < latency["p50"].as_f64() && latency["p50"].as_f64() <= latency["max"].as_f64());
}

#[test]
fn status_without_a_target_says_so() {
    let line = finish(&mut Home::new().status(&[])).error_line();
    assert!(line.contains("socket"), "{line}");
}

#[test]
fn the_socket_is_private() {
    let server = Server::ram();
    assert_eq!(server.home.path("socket").metadata().unwrap().mode() & 0o077, 0);
}

#[test]
fn an_iser_listener_without_a_device_waits_while_tcp_serves() {
    let home = Home::new();
    let server = Server::spawn(&home, home.serve(&["--listen", ANY_PORT, "--listen", "iser://127.0.0.1:43260"]));
    let listener = &server.list("listeners")[1];
    // Where the machine has RDMA, the listener may really start.
    let no_rdma = !std::path::Path::new("/dev/infiniband/rdma_cm").exists();
    assert!(!no_rdma || (listener["state"] == "waiting" && listener["reason"].is_string()), "{listener}");
    server.attach().round_trip(0, 4096);
}

#[test]
fn a_signal_stops_a_busy_target_cleanly() {
    for signal in [Signal::TERM, Signal::INT] {
        let mut server = Server::start(&one_disk(FILE));
        let mut session = server.attach_with(&solicited_only());
        session.write_at(0, &[5; 512]);
        session.hold_write(0, 6);
        for _ in 0..32 {
            session.submit(Command::read(LUN, cdb::read10(8, 2048), MIB)).unwrap();
        }
        assert_eq!(server.stop_by(signal).code(), Some(0), "{}", server.stderr());
        session.wait_closed().unwrap();
        assert!(!server.home.path("socket").exists());
        assert_eq!(server.home.read("disk.img")[..512], [5; 512]);
    }
}

#[test]
fn a_killed_target_restarts_on_the_same_port_socket_and_file() {
    let mut server = Server::start(&one_disk(FILE));
    let mut session = server.attach();
    session.write_at(0, &[5; 512]);
    server.stop_by(Signal::KILL);
    let config = one_disk(FILE).replace("127.0.0.1:0", &server.address.to_string());
    let restarted = Server::spawn(&server.home, server.home.serve_config(&config));
    assert_eq!(restarted.attach().read_at(0, 512), [5; 512]);
}
