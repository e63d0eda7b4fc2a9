//! An upgrade that cannot be made says why, and changes nothing.

use tiderace_test_initiator::Session;

use super::{impostor, serve};
use crate::support::{Disk, FILE, Home, RAM, Server, eventually, one_disk};

#[track_caller]
fn assert_fails(server: &Server, host: &mut Session, flags: &str, words: &str) {
    let error = server.ask(&format!("upgrade{flags}")).error_line();
    assert!(error.contains(words), "{error}");
    host.round_trip(0, 4096);
    assert_eq!((&server.status()["pid"], &server.status()["upgrades"]), (&server.pid().into(), &0.into()));
}

#[test]
fn a_program_that_is_missing_or_ends_or_hangs_leaves_the_old_one_serving() {
    let mut server = serve(RAM);
    let mut host = server.attach();
    server.home.write("text", "no program");
    for (name, script) in [("ends", "exit 3"), ("hangs", "exec sleep 100"), ("babbles", "echo nonsense, at length >&0")]
    {
        server.home.write_script(name, script);
    }
    for (program, words) in [
        ("missing", "No such file"),
        ("text", "Permission denied"),
        (".", "Permission denied"),
        ("ends", "exit status: 3"),
        ("babbles", "did not answer as a tiderace"),
        ("hangs", "has been killed"),
    ] {
        assert_fails(&server, &mut host, &format!(" --program {program}"), words);
    }
    assert_eq!(server.list("events").iter().filter(|it| it["kind"] == "upgrade_failed").count(), 6);
    server.upgrade("");
    host.round_trip(0, 4096);
}

#[test]
fn a_program_that_cannot_read_the_format_is_sent_nothing() {
    let server = serve(RAM);
    impostor(&server.home, "[8,9]", &[]);
    assert_fails(&server, &mut server.attach(), " --program impostor", "(version 9.0) cannot read format 1");
    assert!(server.home.read("sent").is_empty());
}

#[test]
fn status_tells_of_one_that_is_under_way_and_a_change_waits_for_its_end() {
    let server = serve(RAM);
    impostor(&server.home, "[1]", &[]);
    std::thread::scope(|scope| {
        scope.spawn(|| server.ask("upgrade --program impostor").error_line());
        eventually("the upgrade", || {
            server.ask("status").success().contains("waits for the new process").then_some(())
        });
        assert!(server.ask("upgrade").error_line().contains("under way"));
        server.ask("volume resize a 65MiB").success();
        assert!(server.status()["upgrade_waits_for"].is_null());
    });
}

#[test]
fn a_program_that_refuses_the_config_says_why() {
    let mut server = serve(RAM);
    let (mut host, config) = (server.attach(), server.saved_config());
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let metrics = format!("[runtime]\nmetrics = '{}'", taken.local_addr().unwrap());
    server.apply(&config.replace("[runtime]", &metrics), "").success();
    assert_fails(&server, &mut host, "", "has refused: ");
    assert_fails(&server, &mut host, "", "(runtime: metrics), a start would fail too");
    server.apply(&config, "").success();
    server.upgrade("");
}

#[test]
fn edits_that_were_never_applied_stop_it_and_are_not_applied_by_force() {
    let mut server = serve(FILE);
    let mut host = server.attach();
    for edited in ["this is not TOML".into(), server.saved_config().replace("{ 0 = \"a\" }", "{}")] {
        server.home.write("tiderace.toml", edited);
        assert_fails(&server, &mut host, "", "--force");
    }
    server.upgrade(" --force");
    host.round_trip(0, 4096);
    eventually("the edits to be seen", || (server.status()["config"]["state"] != "applied").then_some(()));
}

#[test]
fn a_working_directory_that_is_gone_can_be_made_again() {
    let home = Home::new();
    home.make_folder("here");
    home.write("tiderace.toml", one_disk(RAM));
    let script = "program=$PWD/$1; shift; cd here; exec $program \"$@\"";
    let mut server = Server::spawn(&home, home.shell(script, &home.serve(&["--config", "../tiderace.toml"])));
    std::fs::remove_dir(home.path("here")).unwrap();
    assert_fails(&server, &mut server.attach(), "", "make that folder again");
    home.make_folder("here");
    server.upgrade("");
}
