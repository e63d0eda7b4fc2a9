//! The names that users' scripts rely on: commands, flags, config keys, methods, JSON fields and metrics.
//!
//! The lists are in `tests/fixtures/released`. Names that only an RDMA device shows are held by the simulator's
//! `released_names` scenario.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;

use rustix::thread::{CpuSet, sched_getaffinity};
use serde_json::{Value, json};
use tiderace_test_initiator::{Session, status};

use crate::clusters::{REGISTER, reserve_out};
use crate::support::process::finish;
use crate::support::{Disk, FILE, Home, KIB, LUN, NvmeHost, Server, eventually, with_nvme};

const COMMANDS: &str = include_str!("../fixtures/released/commands.txt");
const KEYS: &str = include_str!("../fixtures/released/keys.toml");
const METHODS: &str = include_str!("../fixtures/released/methods.txt");
const FIELDS: &str = include_str!("../fixtures/released/fields.txt");
const METRICS: &str = include_str!("../fixtures/released/metrics.txt");

fn entries(list: &str) -> impl Iterator<Item = &str> {
    list.lines().filter(|line| !line.starts_with('#'))
}

/// Each listed method, with parameters for it.
pub fn released_calls(id: &str, generation: &str) -> impl Iterator<Item = (&'static str, Value)> {
    entries(METHODS).map(move |line| {
        let (method, params) = line.split_once(' ').unwrap();
        (method, params.replace("ID", id).replace("GENERATION", generation).parse().unwrap())
    })
}

/// A target in which no list is empty, and the host that is attached to it.
pub fn busy_target() -> (Server, Session) {
    let config = with_nvme(&format!("{FILE}\nmax_bandwidth = '1MiB/s'"))
        .replace("[runtime]", "[hosts.h]\nfrom = '127.0.0.1'\n[runtime]\nmetrics = '127.0.0.1:0'");
    let home = Home::new();
    let mut command = home.serve_config(&config);
    command.args(["--log-format", "json"]);
    let server = Server::spawn(&home, command);
    drop(server.attach());
    server.wait_for_connections(0);
    let mut host = server.attach();
    assert_eq!(host.run(reserve_out(LUN, REGISTER, 0, 0, 0xa)).unwrap().status, status::GOOD);
    (server, host)
}

/// The whole response.
pub fn call(server: &Server, method: &str, params: &Value) -> Value {
    let mut socket = UnixStream::connect(server.home.path("socket")).unwrap();
    writeln!(socket, "{}", json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params })).unwrap();
    let mut line = String::new();
    BufReader::new(socket).read_line(&mut line).unwrap();
    serde_json::from_str(&line).unwrap()
}

#[track_caller]
pub fn result_of(server: &Server, method: &str, params: &Value) -> Value {
    let response = call(server, method, params);
    response.get("result").unwrap_or_else(|| panic!("{method} {params}: {response}")).clone()
}

/// Calls each listed method, and gives its result by its name.
pub fn call_all_methods(server: &Server) -> BTreeMap<&'static str, Value> {
    let id = server.list("connections")[0]["id"].to_string();
    let generation = server.status()["config"]["generation"].to_string();
    let mut results = BTreeMap::new();
    for (method, params) in released_calls(&id, &generation) {
        if method == "volume.reopen" {
            replace_the_served_file(server);
        }
        // A parameter that the method passed over could have any value.
        for name in params.as_object().unwrap().keys() {
            let mut wrong = params.clone();
            wrong[name] = json!([[]]);
            assert!(call(server, method, &wrong).get("error").is_some(), "{method} ignores {name}");
        }
        results.insert(method, result_of(server, method, &params));
    }
    results
}

fn replace_the_served_file(server: &Server) {
    let other = server.home.write("other.img", []);
    std::fs::File::options().write(true).open(&other).unwrap().set_len(64 << 20).unwrap();
    std::fs::rename(other, server.home.path("disk.img")).unwrap();
    eventually("a stale volume", || (server.list("volumes")[0]["state"] == "stale").then_some(()));
}

#[test]
fn every_command_takes_its_flags() {
    let home = Home::new();
    // Words are parsed in order, so `--help` is reached only if all before it are known. No command is run.
    let is_known = |line: &str| finish(home.tiderace(&[]).args(line.split(' ')).arg("--help")).code == Some(0);
    assert!(!is_known("volume list --no-such-flag") && !is_known("volume no-such-command"));
    for line in entries(COMMANDS) {
        assert!(is_known(line), "tiderace {line}");
    }
}

#[test]
fn a_config_with_every_key_loads() {
    let home = Home::new();
    home.write("chap_secret", "the host's secret in a file");
    home.write("chap_target_secret", "the target's secret in a file");
    home.write("dhchap_key", "DHHC-1:00:AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQHMnzFi:");
    home.write("dhchap_target_key", "DHHC-1:00:AgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgJvwX3v:");
    let allowed = sched_getaffinity(None).unwrap();
    let cpu = (0..CpuSet::MAX_CPU).find(|&cpu| allowed.is_set(cpu)).unwrap();
    let config = KEYS.replace("CPU", &cpu.to_string());
    let check = |config: &str| {
        home.write("tiderace.toml", config);
        finish(&mut home.tiderace(&["check", "tiderace.toml"]))
    };
    check(&config).success();
    assert!(check(&(config + "no_such_key = 1")).error_line().contains("no_such_key"));
}

#[test]
fn every_method_takes_its_parameters_and_every_output_has_its_fields() {
    let (server, mut host) = busy_target();
    let json_of = |words: &str| -> Value {
        let finished = finish(server.home.tiderace(&[]).args(words.split(' ')));
        finished.stdout.parse().unwrap_or_else(|_| panic!("{words}: {}", finished.stderr))
    };
    let bench = json_of(&format!("bench {} --time 500ms --depth 1 --json", server.disk_url()));
    let doctor = json_of("doctor tiderace.toml --json --socket socket --state-dir state");
    server.wait_for_connections(1);
    // The second waits for the volume's limit, and so is a slow command.
    host.read_at(0, 256 * KIB);
    host.read_at(0, KIB);
    let _nvme_host = NvmeHost::connect(server.address_of_port("nvme"), 1);
    let nvme = result_of(&server, "connection.show", &json!({ "id": server.list("connections")[1]["id"] }));

    let mut outputs = call_all_methods(&server);
    outputs.insert("bench", bench);
    outputs.insert("doctor", doctor);
    outputs.insert("connection.show-nvme", nvme);
    outputs.insert("log", server.stderr().lines().next().unwrap().parse().unwrap());
    std::fs::remove_file(server.home.path("tiderace.toml")).unwrap();
    outputs.insert("status-without-file", server.status());

    let outputs = json!(outputs);
    for line in entries(FIELDS) {
        let (places, fields) = line.split_once(": ").unwrap();
        for place in places.split(' ') {
            let object = outputs.pointer(&format!("/{place}")).unwrap_or_else(|| panic!("there is no {place}"));
            for field in fields.split(' ') {
                assert!(object.get(field).is_some(), "{place} has no {field}: {object}");
            }
        }
    }
}

pub fn metrics_page(server: &Server) -> String {
    let mut stream = TcpStream::connect(server.metrics_address()).unwrap();
    stream.write_all(b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n").unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    let (_headers, page) = response.split_once("\r\n\r\n").unwrap();
    page.to_owned()
}

/// `name{a="1",b="2"} 3` becomes `name{a,b}`.
fn name_and_labels(sample: &str) -> String {
    let (series, _value) = sample.rsplit_once(' ').unwrap();
    series.split('"').step_by(2).collect::<String>().replace('=', "")
}

#[test]
fn every_metric_has_a_sample_with_its_labels() {
    let (server, mut host) = busy_target();
    // A histogram appears with its first command.
    host.round_trip(0, KIB);
    let page = &metrics_page(&server);
    let served: BTreeSet<String> = entries(page).map(name_and_labels).collect();
    for metric in entries(METRICS) {
        assert!(served.contains(metric), "there is no {metric} in:\n{page}");
    }
}
