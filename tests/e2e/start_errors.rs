//! What stops a start gives one line with the cause.

use std::net::TcpListener;

use crate::support::process::{finish, forbid_io_uring, limit};
use crate::support::{ANY_PORT, Disk, FILE, Home, MIB, RAM, Server, one_disk};

#[track_caller]
fn assert_mentions(line: &str, words: &[&str]) {
    assert!(words.iter().all(|word| line.contains(word)), "{line:?} should mention {words:?}");
}

#[test]
fn a_port_in_use_is_named() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    let line = finish(&mut Home::new().serve(&["--listen", &format!("iscsi://{address}")])).error_line();
    assert_mentions(&line, &[&address, "in use", "--listen"]);
}

#[test]
fn a_missing_file_is_named_and_not_made() {
    let home = Home::new();
    let line = finish(&mut home.serve(&["absent.img", "--listen", ANY_PORT])).error_line();
    assert_mentions(&line, &["absent.img", "--size"]);
    assert!(!home.path("absent.img").exists());
}

#[test]
fn a_missing_config_is_named() {
    assert_mentions(&finish(&mut Home::new().serve(&["--config", "absent.toml"])).error_line(), &["absent.toml"]);
}

#[test]
fn an_unknown_key_gives_its_line_and_the_nearest_known_key() {
    let config = "\n".repeat(30) + &one_disk(&format!("{RAM}\nblock_sise = 512"));
    let number = 1 + config.lines().position(|line| line.starts_with("block_sise")).unwrap();
    let line = finish(&mut Home::new().serve_config(&config)).error_line();
    assert_mentions(&line, &["tiderace.toml", &number.to_string(), "block_sise", "block_size"]);
}

#[test]
fn broken_toml_gives_one_line() {
    assert_mentions(&finish(&mut Home::new().serve_config("[volumes.a\nram = ")).error_line(), &["tiderace.toml"]);
}

#[test]
fn a_forbidden_io_uring_is_named() {
    let home = Home::new();
    let mut command = home.serve(&["--listen", ANY_PORT]);
    forbid_io_uring(&mut command);
    assert_mentions(&finish(&mut command).error_line(), &["io_uring", "seccomp"]);
}

#[test]
fn a_low_memlock_limit_gives_a_line_and_still_serves() {
    let home = Home::new();
    let mut command = home.serve_config(&one_disk(FILE));
    // Far too little to register a pool. Some kernels also count the user's rings against it.
    limit(&mut command, rustix::process::Resource::Memlock, 2 << 20);
    let server = Server::spawn(&home, command);
    assert_eq!(server.stderr().lines().filter(|line| line.contains("memlock")).count(), 1);
    server.attach().round_trip(0, 4 * MIB);
}

#[test]
fn a_socket_that_another_target_serves_is_not_taken_over() {
    let server = Server::ram();
    let home = Home::new();
    let mut command = home.tiderace(&["serve", "--listen", ANY_PORT, "--state-dir", "state", "--socket"]);
    assert_mentions(&finish(command.arg(server.home.path("socket"))).error_line(), &["socket"]);
    assert_eq!(server.list("volumes")[0]["name"], "a");
}
