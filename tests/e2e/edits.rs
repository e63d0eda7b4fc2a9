//! The config file as the one source of truth: what the commands write to it, and when they will not.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{LocalModes, tcgetattr};

use crate::support::process::{finish, tool};
use crate::support::{ANY_PORT, Home, RAM, Server, eventually, one_disk, with_nvme};

const COMMENTED: &str = r#"# The top.

# About a.
[volumes.a]
ram = "1MiB" # small

[ports.default]
listen = ["iscsi://127.0.0.1:0"]

# About t.
[targets.t]
luns = { 0 = "a" }
allow = "any" # for now
"#;

#[test]
fn edits_keep_comments_and_line_ends_and_removals_take_every_mention() {
    let server = Server::start(&COMMENTED.replace('\n', "\r\n"));
    for words in [
        "volume resize A 2m",
        "volume add b --null 1g --target t --lun 4",
        "host add h --name iqn.2026-12.x:h --from 192.0.2.0/24 --target t",
        "port add p --listen nvme+tcp://127.0.0.1:0",
        "target add u --lun b --lun 7=a --allow h --port p",
    ] {
        assert!(server.ask(words).success().contains("Saved and applied"), "{words}");
    }
    let saved = server.saved_config();
    assert!(
        ["ram = \"2m\" # small\r\n", "# About a.", "\"h\"] # for now"].iter().all(|it| saved.contains(it)),
        "{saved}"
    );
    assert!(
        server.ask("host list").success().contains("192.0.2.0/24")
            && server.ask("target list").success().contains("0=b 7=a")
    );
    for words in ["volume remove a --force", "host remove h", "port remove p"] {
        server.ask(words).success();
    }
    let saved = server.saved_config();
    assert!(saved.starts_with("# The top.") && saved.contains("# About t.") && !saved.contains("About a"), "{saved}");
    assert_eq!(server.ask_json("target list")[1]["luns"].as_array().unwrap().len(), 1);
    for (words, said) in [
        ("port remove default", "last port"),
        ("volume remove bb", "nearest is \"b\""),
        ("volume add b --ram 3m", "already"),
        ("volume add c --ram 1,5m", "ambiguous"),
    ] {
        assert!(server.ask(words).error_line().contains(said), "{words}");
    }
    assert_eq!(server.saved_config(), saved);
}

#[test]
fn edits_that_run_at_once_are_all_kept() {
    let server = &Server::start(&one_disk(RAM));
    std::thread::scope(|scope| {
        (0..12).for_each(|it| {
            drop(scope.spawn(move || server.ask(&format!("volume add v{it} --null 1m --target disk0")).success()))
        });
    });
    assert_eq!(server.saved_config().matches("null = ").count(), 12);
    assert_eq!(server.list("targets")[0]["luns"].as_array().unwrap().len(), 13);
}

#[test]
fn what_is_shown_can_be_applied_and_a_stale_generation_cannot() {
    let server = Server::start(&one_disk(RAM));
    let (shown, first) = (server.ask("config show").success(), server.ask_json("config show")["generation"].clone());
    assert!(server.apply(&shown, "").success().starts_with("Nothing to change"));
    let (next, insisting) = (format!("{shown}pool = '2MiB'\nlogin_timeout = '3s'\n"), format!(" --generation {first}"));
    assert!(
        server
            .apply(&next, &insisting)
            .success()
            .contains("runtime: pool  [needs `tiderace upgrade`]\nchange runtime: login_timeout\n")
    );
    assert!(server.apply(&next, &insisting).success().contains("Nothing to change"));
    assert!(server.ask("config show").success().contains("waits for `tiderace upgrade`: runtime: pool"));
    assert!(server.apply(&shown, &insisting).error_line().contains(&format!("not {first}")));
}

#[test]
fn an_edit_by_hand_is_not_overwritten_and_sighup_applies_it_unless_it_is_wrong() {
    let server = Server::start(&one_disk(RAM));
    server.home.write("tiderace.toml", "oops");
    server.signal(Signal::HUP);
    eventually("the refusal", || server.stderr().contains("the config in force stays").then_some(()));
    server.home.write("tiderace.toml", one_disk(RAM) + "[volumes.b]\nnull = '1m'\n");
    assert!(server.ask("volume add c --null 1m").error_line().contains("edits that are not in force"));
    server.signal(Signal::HUP);
    eventually("the volume", || (server.list("volumes").len() == 2).then_some(()));
    server.ask("volume add c --null 1m").success();
}

#[test]
fn a_relative_path_in_another_folders_file_is_refused() {
    let server = Server::start(&one_disk(RAM));
    std::fs::create_dir(server.home.path("other")).unwrap();
    server.home.write("other/a.toml", one_disk(RAM) + "[volumes.b]\nfile = 'b.img'\nsize = '1m'\n");
    assert!(server.ask("apply other/a.toml").error_line().contains("relative paths"));
}

#[test]
fn a_target_started_with_flags_takes_no_change_and_shows_a_config_that_serves_the_same_disk() {
    let home = Home::new();
    let mut server = Server::spawn(&home, home.serve(&["a.img", "--size", "1m", "--listen", ANY_PORT]));
    assert!(server.ask("volume add b --null 1m").error_line().contains("without --config"));
    let (shown, volumes) = (server.ask("config show").success(), server.list("volumes"));
    server.stop_by(Signal::TERM);
    let server = Server::spawn(&home, home.serve_config(&shown));
    assert_eq!(server.list("volumes")[0]["uuid"], volumes[0]["uuid"]);
    home.write("tiderace.toml", shown.replacen("file = ", "max_iops = 99\nfile = ", 1));
    assert!(server.ask("apply tiderace.toml").success().contains("limits"));
}

#[test]
fn a_target_outlives_its_last_key_however_it_is_spelt() {
    for (spelling, words) in [
        ("targets.t.luns.0 = 'a'", "volume remove a"),
        ("targets.t.luns.0.volume = 'a'\ntargets.u.drain = false", "volume remove a"),
        ("[targets]\n# About t.\nt.luns.0 = 'a'", "volume remove a"),
        ("[targets.t.luns.0]\nvolume = 'a'", "volume remove a"),
        ("[targets.t.luns]\n0 = 'a'", "volume remove a"),
        ("targets = { t.luns.0 = 'a' }", "volume remove a"),
        ("targets = { t.luns.0 = [{ volume = 'a' }], u = {} }", "volume remove a"),
        ("targets.t = { luns.0 = 'a' }", "volume remove a"),
        ("targets.t.drain = true", "target drain t --undo"),
        ("targets = { t.drain = true }", "target drain t --undo"),
    ] {
        let server = Server::start(&format!("listen = '{ANY_PORT}'\nvolumes.a.null = '1m'\n{spelling}\n"));
        let plan = server.ask(words).success();
        assert!(!plan.contains("remove target") && server.list("targets")[0]["name"] == "t", "{spelling}\n{plan}");
        server.ask("volume add b --null 1m --target t").success();
    }
}

#[test]
fn status_tells_of_edits_that_are_not_applied_even_if_the_file_cannot_be_read() {
    let server = Server::start(&one_disk(RAM));
    let shown = || server.ask("status").success();
    assert!(!shown().contains("not applied") && server.status()["config"]["state"] == "applied");
    server.home.write("tiderace.toml", one_disk(RAM) + "pool = '2MiB'\n");
    assert!(shown().contains("tiderace.toml has edits that are not applied"));
    server.ask("apply tiderace.toml").success();
    assert!(!shown().contains("not applied") && shown().contains("Waits for `tiderace upgrade`: runtime: pool"));

    let path = server.home.path("tiderace.toml");
    std::fs::remove_file(&path).unwrap();
    assert!(shown().contains("may have edits that are not applied: cannot read the config"));
    // Opening a pipe waits for ever, as for a disk that hangs.
    rustix::fs::mkfifoat(rustix::fs::CWD, &path, 0o444.into()).unwrap();
    for _ in 0..2 {
        assert!(shown().contains("cannot be read in time"));
    }
}

#[test]
fn check_and_apply_name_a_volume_that_a_host_reaches_through_two_subsystems() {
    let server = Server::start(&with_nvme(RAM));
    let twice = with_nvme(RAM) + "[targets.second]\nluns.0 = 'a'\n";
    let words = r#"volume "a" is in the NVMe subsystems of targets "disk0" and "second""#;
    assert!(server.apply(&twice, "").success().contains(words));
    assert!(finish(&mut server.home.tiderace(&["check", "next.toml"])).stderr.contains(words));
    assert!(Server::start(&twice).stderr().contains(words));
}

#[test]
fn host_add_takes_secrets_from_a_file_and_from_a_prompt_that_does_not_echo() {
    let server = Server::start(&one_disk(RAM).replace("\"any\"", ""));
    server.home.write("secret", "hush-from-a-file\r\n");
    server.ask("host add f --chap-user filed --chap-secret-file secret --target disk0").success();
    assert!(server.ask("host add g --chap-user g").error_line().contains("give --chap-secret-file"));
    assert!(server.ask("host add g --dhchap-key-file secret").error_line().contains("no whole key"));

    let type_in = |secrets: &[&str]| {
        let mut terminal =
            File::from(pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap());
        pty::unlockpt(&terminal).unwrap();
        let other_end =
            pty::ioctl_tiocgptpeer(&terminal, OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        let mut command = server.home.tiderace(&["host", "add", "p", "--chap-user", "typed", "--target", "disk0"]);
        command
            .args(["--socket", "socket"])
            .stdout(Stdio::null())
            .stderr(other_end.try_clone().unwrap())
            .stdin(other_end);
        let mut child = command.spawn().unwrap();
        drop(command);
        let mut screen = Vec::new();
        for secret in secrets {
            BufReader::new(&terminal).read_until(b':', &mut screen).unwrap();
            writeln!(terminal, "{secret}").unwrap();
        }
        if secrets.len() < 2 {
            BufReader::new(&terminal).read_until(b':', &mut screen).unwrap();
            kill_process(Pid::from_child(&child), Signal::INT).unwrap();
        }
        // It ends with an error once the program has gone.
        _ = terminal.read_to_end(&mut screen);
        assert!(!String::from_utf8_lossy(&screen).contains("hush"));
        assert!(tcgetattr(&terminal).unwrap().local_modes.contains(LocalModes::ECHO));
        child.wait().unwrap().success()
    };
    assert!(!type_in(&["hush-then-interrupted"]));
    assert!(!type_in(&["hush-typed-in", "hush-mistyped"]));
    assert!(type_in(&["hush-typed-in"; 2]));
    for (account, gets_in) in [("filed%hush-from-a-file", true), ("typed%hush-typed-in", true), ("typed%hush", false)] {
        let url = server.disk_url().replace("://", &format!("://{account}@"));
        assert_eq!(finish(tool("iscsi-readcapacity16").arg(url)).code == Some(0), gets_in, "{account}");
    }
}
