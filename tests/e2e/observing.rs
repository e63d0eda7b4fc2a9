//! What an operator can see: connections, rates, metrics, logs, and what systemd is told.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;

use serde_json::Value;
use tiderace_test_initiator::{Login, PATIENCE};

use crate::support::process::{finish, tool};
use crate::support::{Disk, FILE, Home, NvmeHost, RAM, Server, TARGET, eventually, iqn, one_disk, with_nvme};

#[test]
fn a_connection_shows_its_terms_and_its_own_traffic_and_can_be_dropped() {
    let server = Server::start(&with_nvme(RAM));
    let (mut host, mut other) = (server.attach(), NvmeHost::connect(server.address_of_port("nvme"), 1));
    host.round_trip(0, 4096);
    other.read(0);
    let all = server.ask_json("connection list");
    assert_eq!([0, 1, 2].map(|index| all[index]["read_bytes"].as_u64().unwrap()), [4096, 0, 512]);
    assert!(all[0]["latency_ns"].as_u64() > Some(0));
    let show = |index: usize| server.ask(&format!("connection show {}", all[index]["id"]));
    assert!(show(0).success().contains("FirstBurstLength") && show(2).success().contains("header_digest"));
    server.ask(&format!("connection drop {}", all[0]["id"])).success();
    host.wait_closed().unwrap();
    server.wait_for_connections(2);
    assert!(show(0).error_line().contains("there is no connection"));
}

#[test]
fn top_shows_rates_and_a_peers_name_as_text() {
    let server = Server::start(&one_disk(RAM));
    let mut host = server.attach_with(&Login::normal("iqn.2026-12.x:\u{1b}[2j", TARGET));
    let screen = std::thread::scope(|scope| {
        let top = scope.spawn(|| server.ask("top").success());
        while !top.is_finished() {
            host.read_at(0, 4096);
        }
        top.join().unwrap()
    });
    let row = Vec::from_iter(screen.lines().find(|line| line.starts_with("a ")).expect(&screen).split_whitespace());
    assert!(row[2].parse::<u64>().unwrap() > 0 && row[3] == "0", "{screen}");
    // The percentiles of reads end the row, since there were no writes.
    let percentiles = Vec::from_iter(row[9..].iter().map(|cell| cell.parse::<u64>().unwrap()));
    assert!(screen.contains("R P50") && matches!(percentiles[..], [p50, p99] if 0 < p50 && p50 <= p99), "{screen}");
    assert!(screen.contains("iqn.2026-12.x:") && !screen.contains('\u{1b}'));
}

#[test]
fn promtool_takes_the_metrics() {
    let server = Server::start(&(with_nvme(FILE).replace("[runtime]", "[runtime]\nmetrics = '127.0.0.1:0'")));
    server.attach().round_trip(0, 4096);
    server.wait_for_connections(0);
    let address = server.metrics_address();
    let _silent = TcpStream::connect(address).unwrap();
    let get = |request: &str| {
        let (mut stream, mut response) = (TcpStream::connect(address).unwrap(), String::new());
        stream
            .write_all(request.as_bytes())
            .and_then(|()| stream.read_to_string(&mut response))
            .map(|_| response)
            .unwrap()
    };
    assert!(get("\0\r\n\r\n").starts_with("HTTP/1.1 400") && get("GET / HTTP/1.1\r\n\r\n").starts_with("HTTP/1.1 404"));
    let response = get("GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n");
    assert!(response.contains("\ntiderace_volume_written_bytes_total{volume=\"a\"} 4096\n"), "{response}");
    let page = std::fs::File::open(server.home.write("page", response.split_once("\r\n\r\n").unwrap().1)).unwrap();
    let verdict = tool("promtool").args(["check", "metrics"]).stdin(page).output().expect("run `tools/test setup`");
    assert!(verdict.status.success(), "{verdict:?}");
    assert!(!Server::ram().stdout().contains("metrics"));
}

#[test]
fn a_volumes_histograms_hold_its_own_commands_of_every_core() {
    let config = one_disk(FILE) + "metrics = '127.0.0.1:0'\n[volumes.unused]\nram = '1MiB'\n";
    let server = Server::start_on_cores(&config, 2);
    for host in &mut ["one", "other"].map(|name| server.attach_with(&Login::normal(&iqn(name), TARGET))) {
        host.round_trip(0, 4096);
        host.read_at(0, 4096);
    }
    assert!(server.list("cores").iter().all(|core| core["reads"] == 2));
    let [used, unused] = &server.list("volumes")[..] else { panic!("there are two volumes") };
    let mut stream = TcpStream::connect(server.metrics_address()).unwrap();
    stream.write_all(b"GET /metrics HTTP/1.1\r\n\r\n").unwrap();
    let page = std::io::read_to_string(stream).unwrap();
    let mut seconds = 0.0;
    for (kind, count) in [("read", 4), ("write", 2)] {
        let buckets = used[format!("{kind}_latency_buckets")].as_array().unwrap();
        assert_eq!(buckets.iter().map(|it| it.as_u64().unwrap()).sum::<u64>(), count);
        assert!(used[format!("{kind}_latency_us")]["p99"].as_f64() > Some(0.0));
        assert_eq!(unused[format!("{kind}_latency_buckets")], serde_json::json!([]));
        let samples = |suffix: &str| {
            let start = format!("tiderace_volume_{kind}_latency_seconds_{suffix}{{");
            let lines = page.lines().filter(|line| line.starts_with(&start));
            Vec::from_iter(lines.map(|line| line.rsplit_once(' ').unwrap().1.parse::<f64>().unwrap()))
        };
        let cumulative = samples("bucket");
        assert!(cumulative.is_sorted() && cumulative.len() == 16, "{page}");
        assert_eq!((cumulative[15], samples("count")), (count as f64, vec![count as f64]));
        seconds += samples("sum")[0];
    }
    assert_eq!((seconds * 1e9).round(), used["latency_ns"].as_f64().unwrap());
}

#[test]
fn logs_can_be_json_and_their_level_changes_live() {
    let home = Home::new();
    let mut command = home.serve_config(&one_disk(RAM));
    command.args(["--log-format", "json", "--log-level", "error"]);
    let server = Server::spawn(&home, command);
    let _unlogged = server.attach_with(&Login::normal("iqn.2026-12.x:first", TARGET));
    assert_eq!(server.ask("log-level INFO").success(), "info\n");
    let _logged = server.attach_with(&Login::normal("iqn.2026-12.x:\"second\n", TARGET));
    let log = eventually("the login's line", || Some(server.stderr()).filter(|log| log.contains("second")));
    let line: Value = serde_json::from_str(&log).unwrap();
    assert!(line["level"] == "INFO" && line["message"].as_str().unwrap().contains("logged in"));
}

#[test]
fn systemd_hears_of_the_start_a_living_target_and_the_stop() {
    let home = Home::new();
    let systemd = UnixDatagram::bind(home.path("notify")).unwrap();
    std::fs::set_permissions(home.path("notify"), PermissionsExt::from_mode(0o777)).unwrap();
    systemd.set_read_timeout(Some(PATIENCE)).unwrap();
    // A shell knows the process id that the program will have.
    let target = home.serve_config(&one_disk(RAM));
    let mut command = home.shell("WATCHDOG_PID=$$ exec \"$@\"", &target);
    command.env("NOTIFY_SOCKET", home.path("notify")).env("WATCHDOG_USEC", "400000");
    let server = Server::spawn(&home, command);
    let mut heard = std::iter::repeat_with(|| {
        let mut message = [0; 64];
        let len = systemd.recv(&mut message).unwrap();
        String::from_utf8_lossy(&message[..len]).trim().to_owned()
    });
    assert_eq!(Vec::from_iter(heard.by_ref().take(3)), ["READY=1", "WATCHDOG=1", "WATCHDOG=1"]);
    drop(server);
    assert_eq!(heard.find(|message| message != "WATCHDOG=1").unwrap(), "STOPPING=1");
}

#[test]
fn doctor_fails_with_the_command_that_mends_it() {
    let home = Home::new();
    assert!(finish(&mut home.tiderace(&["doctor"])).success().contains("ok    io_uring"));
    let mut command = home.tiderace(&["doctor"]);
    crate::support::process::forbid_io_uring(&mut command);
    let finished = finish(&mut command);
    assert!(
        finished.code == Some(1)
            && finished.stdout.starts_with("fail  io_uring")
            && finished.stdout.contains("seccomp")
    );
}

#[test]
fn a_drained_volume_and_a_drained_port_are_shown_even_in_a_summary() {
    let pair = |it| format!("volumes.v{it}.null = '1m'\nports.p{it}.listen = 'iscsi://127.0.0.{it}:0'\n");
    let server = Server::start(&String::from_iter((10..40).map(pair)));
    server.ask("volume drain v39").success();
    server.ask("port drain p39").success();
    let drained = |words: &str| {
        let text = server.ask(words).success();
        let rows = text.lines().map(|line| Vec::from_iter(line.split_whitespace()));
        let rows = rows.filter(|row| row.windows(2).any(|it| matches!(it, ["online" | "listening", "true"])));
        Vec::from_iter(rows.map(|row| row[usize::from(row[0].starts_with("iscsi"))].to_owned()))
    };
    assert_eq!([drained("status"), drained("status --all")], [["p39", "v39"]; 2]);
    assert_eq!(drained("volume list"), ["v39"]);
    let summary = server.ask("status").success();
    assert!(summary.contains("30 listeners, 1 drained") && summary.contains("(30 online), 1 drained"), "{summary}");
}
