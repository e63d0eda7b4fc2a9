//! What management costs the target in memory, and what it refuses. No speed is asserted.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;

use rustix::process::Resource;
use serde_json::{Value, json};
use tiderace_test_initiator::PATIENCE;

use crate::support::process::{finish, limit};
use crate::support::{ANY_PORT, Disk, Home, KIB, MIB, RAM, Server, eventually, one_disk};

const MOST_VOLUMES: usize = 4096;

fn capped(config: &str, bytes: usize) -> Server {
    let home = Home::new();
    let mut command = home.serve_config(config);
    limit(&mut command, Resource::Data, bytes as u64);
    Server::spawn(&home, command)
}

/// By how much the resident memory rises at most while `work` runs.
fn peak_of<T>(server: &Server, work: impl FnOnce() -> T) -> (usize, T) {
    const RESET_PEAK: &str = "5";
    std::fs::write(format!("/proc/{}/clear_refs", server.pid()), RESET_PEAK).unwrap();
    let before = server.memory("VmRSS");
    let outcome = work();
    (server.memory("VmHWM").saturating_sub(before), outcome)
}

/// Sends one line on a connection of its own, and gives the line that answers it.
fn exchange(server: &Server, line: &str) -> String {
    let mut stream = UnixStream::connect(server.home.path("socket")).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    // A refusal may come before the line's end.
    _ = stream.write_all(line.as_bytes()).and_then(|()| stream.write_all(b"\n"));
    let mut answer = String::new();
    BufReader::new(stream).read_line(&mut answer).unwrap();
    answer
}

fn request(method: &str, params: Value) -> String {
    json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params }).to_string()
}

fn at_once<T: Send>(count: usize, work: impl Fn() -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..count).map(|_| scope.spawn(&work)));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Each has these keys, in which `@` is its number.
fn volumes(count: usize, keys: &str) -> String {
    (0..count).map(|number| format!("[volumes.v{number}]\n{}\n", keys.replace('@', &number.to_string()))).collect()
}

/// The most volumes and the most targets. The first target has every volume, and each other has one.
fn largest() -> String {
    let luns = String::from_iter((0..MOST_VOLUMES).map(|number| format!("{number} = 'v{number}'\n")));
    let targets = String::from_iter((1..1024).map(|number| format!("[targets.t{number}]\nluns.0 = 'v{number}'\n")));
    let volumes = volumes(MOST_VOLUMES, "null = '1GiB'");
    format!("listen = '{ANY_PORT}'\nruntime.metrics = '127.0.0.1:0'\n{volumes}[targets.disk0.luns]\n{luns}{targets}")
}

#[test]
fn a_request_takes_no_more_memory_than_a_few_times_its_answer() {
    let server = capped(&largest(), 1 << 30);
    let _host = server.attach();
    let connection = server.list("connections")[0]["id"].clone();
    let batch = format!("[{}]", vec![request("status", json!({})); 8].join(","));
    let whole = exchange(&server, &request("status", json!({}))).len();
    assert!(peak_of(&server, || exchange(&server, &batch)).0 < 4 * whole, "a batch holds one answer at a time");
    for (method, params) in [
        ("status", json!({})),
        ("status", json!({ "at_most": { "volumes": 5, "targets": 5, "luns": 5 } })),
        ("volume.list", json!({})),
        ("target.list", json!({})),
        ("connection.list", json!({})),
        ("connection.show", json!({ "id": connection })),
        ("volume.resize", json!({ "name": "v7", "size": "1MiB" })),
        ("volume.reopen", json!({ "name": "v7" })),
    ] {
        let (peak, answer) = peak_of(&server, || exchange(&server, &request(method, params)));
        assert!(answer.contains("result") || answer.contains("v7"), "{method}: {answer}");
        assert!(peak < 3 * answer.len() + 2 * MIB, "{method} takes {peak} bytes for {}", answer.len());
    }

    let (peak, answers) = peak_of(&server, || at_once(8, || server.ask("status --json").success()));
    assert!(peak < 8 * 3 * whole, "eight take {peak} bytes");
    let status: Value = serde_json::from_str(&answers[7]).unwrap();
    let lengths = [&status["volumes"], &status["targets"], &status["targets"][0]["luns"]];
    assert_eq!(lengths.map(|list| list.as_array().unwrap().len()), [MOST_VOLUMES, 1024, MOST_VOLUMES]);

    let (peak, page) = peak_of(&server, || {
        let (mut stream, mut page) = (TcpStream::connect(server.metrics_address()).unwrap(), String::new());
        stream.write_all(b"GET /metrics HTTP/1.1\r\n\r\n").and_then(|()| stream.read_to_string(&mut page)).unwrap();
        page
    });
    assert!(page.contains("v4095") && peak < 4 * page.len(), "a scrape takes {peak} bytes for {}", page.len());
}

#[test]
fn status_is_a_summary_that_leads_with_what_needs_attention() {
    let server =
        Server::start(&largest().replace("[volumes.v4000]\nnull = '1GiB'", "[volumes.v4000]\nfile = 'absent.img'"));
    let summary = server.ask("status").success();
    assert!(summary.len() < 8 * KIB, "{} bytes", summary.len());
    for part in [
        "absent.img does not exist",
        "20 of 4096 volumes (1 offline, 4095 online); `tiderace status --all`",
        "20 of 1024 targets",
        "iqn.2026-12.local.tiderace:disk0",
        "7=v7 and 4088 more",
    ] {
        assert!(summary.contains(part), "{part}\n{summary}");
    }
    for words in ["status --all", "target list"] {
        let all = server.ask(words).success();
        assert!(all.contains("4095=v4095") && all.contains("t1023") && all.len() < MIB, "{words}: {} bytes", all.len());
    }
}

#[test]
fn absurd_requests_and_configs_are_refused_at_a_limit_and_leave_nothing_behind() {
    let server = capped(&one_disk(RAM), 512 * MIB);
    let before = server.memory("VmRSS");
    let dry_run = |text: String| request("config.apply", json!({ "text": text, "dry_run": true }));
    let keys = |count| String::from_iter((0..count).map(|number| format!("k{number}=1\n")));
    let tables = String::from_iter((0..20_000).map(|number| format!("k{number}{}=1\n", ".a".repeat(20))));
    for (line, said) in [
        (format!("[{}0]", "0,".repeat(8 * MIB)), "65536 keys and values"),
        (request(&"m".repeat(16 * MIB), json!({})), "there is no method"),
        (dry_run("#".repeat(9 * MIB)), "at most 8 MiB"),
        (dry_run(format!("x = [{}]", "0,".repeat(2 * MIB))), "500000 keys and values"),
        (dry_run(keys(450_000)), "500000 keys and values"),
        (dry_run(",".repeat(8 * MIB)), "other marks"),
        (dry_run(tables), "can be spared"),
        (dry_run(keys(100_000)), "unknown key"),
    ] {
        let answer = exchange(&server, &line);
        assert!(answer.contains(said) && answer.len() < 8 * KIB, "{said}: {answer:.300}");
        let answers = at_once(8, || exchange(&server, &line));
        assert!(answers.iter().all(|answer| answer.contains("\"error\"")), "{said}");
    }
    eventually("the memory to return", || (server.memory("VmRSS") < before + 12 * MIB).then_some(()));
    server.attach().round_trip(0, 4096);

    server.home.write("absurd.toml", keys(450_000));
    assert!(finish(&mut server.home.tiderace(&["check", "absurd.toml"])).error_line().contains("500000 keys"));
}

#[test]
fn thousands_of_files_come_and_go_under_a_limit_on_memory() {
    let empty = format!("listen = '{ANY_PORT}'\n");
    let server = capped(&empty, 512 * MIB);
    let names = Vec::from_iter((0..MOST_VOLUMES).map(|number| format!("{number}.img")));
    for name in &names {
        server.home.write(name, [0; 512]);
    }
    let added = server.apply(&(empty.clone() + &volumes(names.len(), "file = '@.img'")), "").success();
    assert!(added.contains("there are 4076 more volumes in no LUN"), "{added:.300}");
    assert_eq!(server.status()["totals"]["volume_states"], json!({ "online": MOST_VOLUMES }));
    server.apply(&empty, "").success();
    eventually("the files to be closed", || server.list("volumes").is_empty().then_some(()));
}

#[test]
fn ram_volumes_take_what_is_counted_and_give_it_back() {
    let empty = format!("listen = '{ANY_PORT}'\n");
    let small = empty.clone() + &volumes(200, "ram = '64KiB'");
    let server = Server::start(&empty);
    let counted = |config: &str| {
        server.home.write("counted.toml", config);
        let report = finish(&mut server.home.tiderace(&["doctor", "counted.toml"])).success();
        let mut words = report.split_once(" for pools").unwrap().0.rsplit(' ');
        let unit = if words.next() == Some("MiB") { MIB } else { KIB };
        words.next().unwrap().parse::<usize>().unwrap() * unit
    };
    // The first change touches code and starts threads that stay.
    server.apply(&(empty.clone() + &volumes(200, "null = '64KiB'")), "").success();
    server.apply(&empty, "").success();
    let before = server.memory("VmRSS");
    server.apply(&small, "").success();
    let (taken, counted) = (server.memory("VmRSS") - before, counted(&small) - counted(&empty));
    assert!(taken.abs_diff(counted) < 4 * MIB, "{taken} bytes are taken, and {counted} counted");
    server.apply(&empty, " --force").success();

    let before = ["VmRSS", "VmData"].map(|name| server.memory(name));
    for mebibytes in 60..70 {
        server.ask(&format!("volume add a --ram {mebibytes}m")).success();
        server.ask("volume resize a 80m").success();
        server.ask("volume remove a --force").success();
    }
    eventually("memory and address space to return", || {
        let after = ["VmRSS", "VmData"].map(|name| server.memory(name));
        (after[0] < before[0] + 8 * MIB && after[1] < before[1] + 32 * MIB).then_some(())
    });
}

#[test]
fn a_ram_volume_must_leave_room_under_the_limit_on_memory() {
    let server = capped(&one_disk(RAM), 512 * MIB);
    let nearly_all = (512 * MIB - server.memory("VmData")) / MIB - 16;
    let refusal = server.ask(&format!("volume add b --ram {nearly_all}m")).error_line();
    assert!(refusal.contains("is available"), "{refusal}");
    server.ask(&format!("volume add b --ram {}m", nearly_all / 2)).success();
}
