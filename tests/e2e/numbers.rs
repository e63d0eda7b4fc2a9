//! A LUN or NSID that a host knows as one disk never leads it to another.

use rustix::process::Signal;
use tiderace_test_initiator::{Command, Login, Response, Sense, Session, cdb};

use crate::support::{ANY_PORT, Disk, HOST, Home, NvmeHost, Server, TARGET, eventually};

const OTHER_HOST: &str = "iqn.2026-12.local.test:other";
const INVALID_NAMESPACE: u16 = 0x0b;
const BUSY: u8 = 0x08;
const BLANK: [u8; 512] = [0; 512];

/// The files `y.img` and `z.img`, and a target with these LUNs.
fn config(luns: &str) -> String {
    format!(
        r#"
[ports.default]
listen = ["{ANY_PORT}"]
[ports.nvme]
listen = ["nvme+tcp://127.0.0.1:0"]
[runtime]
peer_timeout = "60s"
[volumes.y]
file = "y.img"
size = "1MiB"
[volumes.z]
file = "z.img"
size = "1MiB"
[targets.disk0]
allow = ["any"]
luns = {{ {luns} }}
"#
    )
}

fn start(luns: &str) -> Server {
    Server::start_on_cores(&config(luns), 2)
}

/// Kills it, and starts it on an edited file.
fn restart(mut server: Server, config: &str) -> Server {
    server.stop_by(Signal::KILL);
    Server::spawn(&server.home, server.home.serve_config(config))
}

fn first_block(home: &Home, file: &str) -> Vec<u8> {
    home.read(file)[..512].to_vec()
}

/// Sends it again after each unit attention, as hosts do.
fn retry(host: &mut Session, command: impl Fn() -> Command) -> Response {
    eventually("the last unit attention", || {
        Some(host.run(command()).unwrap()).filter(|response| !matches!(response.sense, Some(Sense(0x06, ..))))
    })
}

fn write(host: &mut Session, lun: u16) -> Option<Sense> {
    retry(host, || Command::write(lun, cdb::write10(0, 1), [0xaa; 512])).sense
}

fn read(host: &mut Session, lun: u16) -> Response {
    retry(host, || Command::read(lun, cdb::read10(0, 1), 512))
}

fn inquire(host: &mut Session, lun: u16, bytes: u16) {
    host.good(Command::read(lun, cdb::inquiry(bytes), bytes.into()));
}

fn measure(host: &mut Session, lun: u16) {
    retry(host, || Command::read(lun, cdb::read_capacity16(32), 32));
}

/// What Linux sends for a LUN that it has no device for.
pub fn scan(host: &mut Session, lun: u16) {
    host.luns();
    inquire(host, lun, 36);
    measure(host, lun);
}

#[track_caller]
pub fn assert_held(host: &mut Session, lun: u16) {
    assert_eq!(write(host, lun), Some(Sense::LUN_NOT_SUPPORTED), "the write went through");
    assert_eq!(read(host, lun).sense, Some(Sense::LUN_NOT_SUPPORTED), "the read went through");
}

fn nvme_host(server: &Server) -> NvmeHost {
    NvmeHost::connect(server.address_of_port("nvme"), 1)
}

fn numbers(server: &Server) -> Vec<(u64, u64)> {
    let luns = server.list("targets")[0]["luns"].as_array().unwrap().clone();
    luns.iter().map(|lun| (lun["lun"].as_u64().unwrap(), lun["nsid"].as_u64().unwrap())).collect()
}

#[test]
fn a_new_volume_gets_a_lun_and_nsid_that_no_disk_has_had_also_after_a_restart() {
    let server = start(r#"0 = "y", 7 = { volume = "z", nsid = 3 }"#);
    server.ask("volume remove y").success();
    server.ask("volume remove z").success();
    assert!(!server.ask("volume add a --ram 1m --target disk0").success().contains("used number"));
    assert_eq!(numbers(&server), [(1, 2)]);
    server.ask("volume remove a --force").success();
    let saved = server.saved_config();
    let server = restart(server, &saved);
    server.ask("volume add b --ram 1m --target disk0").success();
    assert_eq!(numbers(&server), [(3, 4)]);
    for (lun, used) in [(0, "LUN 0"), (2, "NSID 3")] {
        let plan = server.ask(&format!("volume add c --ram 1m --target disk0 --lun {lun} --dry-run")).success();
        assert!(plan.contains(&format!("{used} of target disk0, a used number")), "{plan}");
    }
}

#[test]
fn a_session_is_held_off_another_disk_under_its_number_however_that_got_there() {
    let by_host = format!(r#"0 = [{{ volume = "z", allow = "{HOST}" }}, {{ volume = "y" }}]"#);
    let changes: [&dyn Fn(&Server); 5] = [
        &|server| {
            server.ask("volume remove z").success();
            server.ask("volume remove y --force").success();
            server.ask("volume add z --file z.img --target disk0 --lun 0").success();
        },
        &|server| drop(server.apply(&config(r#"0 = "z""#), " --force").success()),
        &|server| drop(server.apply(&config(r#"0 = "z", 1 = "y""#), " --force").success()),
        &|server| drop(server.apply(&config(&by_host), " --force").success()),
        &|server| {
            server.apply(&config(""), " --force").success();
            server.home.write("tiderace.toml", config(r#"0 = "z""#));
            server.signal(Signal::HUP);
            eventually("the reload", || (server.stderr().matches("is in force").count() == 2).then_some(()));
        },
    ];
    for change in changes {
        let server = start(r#"0 = "y""#);
        let mut host = server.attach();
        change(&server);
        assert_held(&mut host, 0);
        assert_eq!(first_block(&server.home, "z.img"), BLANK);
        assert_eq!(server.list("connections")[0]["held"][0], 0);
        assert!(
            server.stderr().contains(&format!("({HOST} to {TARGET})")) && server.stderr().contains("device/delete")
        );

        scan(&mut host, 0);
        assert_eq!(write(&mut host, 0), None);
        assert_eq!(first_block(&server.home, "z.img"), [0xaa; 512]);
    }
}

#[test]
fn what_linux_sends_to_a_device_that_it_keeps_ends_no_hold() {
    let server = start(r#"0 = "y""#);
    let mut host = server.attach();
    server.apply(&config(r#"0 = "z""#), " --force").success();

    // A rescan, udev's scsi_id, and multipathd's checker.
    host.luns();
    inquire(&mut host, 0, 254);
    host.good(Command::read(0, cdb::inquiry_vpd(0x83, 255), 255));
    measure(&mut host, 0);
    assert_eq!(retry(&mut host, || Command::plain(0, cdb::test_unit_ready())).sense, Some(Sense::LUN_NOT_SUPPORTED));
    assert_held(&mut host, 0);

    // smartctl.
    inquire(&mut host, 0, 36);
    measure(&mut host, 0);
    assert_held(&mut host, 0);

    // A new device at LUN 0 is probed before the list is asked for.
    inquire(&mut host, 0, 36);
    measure(&mut host, 0);
    assert_eq!(read(&mut host, 0).status, BUSY);
    host.luns();
    assert_eq!(read(&mut host, 0).data, BLANK);
}

#[test]
fn a_look_at_the_old_device_and_then_a_rescan_ends_no_hold() {
    let server = start(r#"0 = "y", 1 = "y""#);
    let mut host = server.attach();
    server.apply(&config(r#"0 = "y", 1 = "z""#), " --force").success();
    inquire(&mut host, 1, 36);
    measure(&mut host, 1);
    host.luns();
    assert_held(&mut host, 1);
}

#[test]
fn only_the_host_whose_disk_has_changed_is_held_and_only_until_that_is_back() {
    let server = start(r#"0 = "y", 1 = "z""#);
    let mut host = server.attach();
    let mut other = server.attach_with(&Login::normal(OTHER_HOST, TARGET));
    let by_host = format!(r#"0 = [{{ volume = "z", allow = "{HOST}" }}, {{ volume = "y" }}], 1 = "z""#);
    server.apply(&config(&by_host), " --force").success();
    assert_held(&mut host, 0);
    assert_eq!((write(&mut host, 1), write(&mut other, 0)), (None, None));
    server.apply(&config(r#"0 = "y", 1 = "z""#), " --force").success();
    assert_eq!(write(&mut host, 0), None);
}

#[test]
fn a_hold_outlasts_a_reconnect_a_restart_and_the_removal_of_the_target() {
    let login = Login::normal(HOST, TARGET);
    let server = start(r#"0 = "y""#);
    let _session = server.attach_with(&login);
    let server = restart(server, &config(r#"0 = "z""#));
    assert_held(&mut login.connect(server.address).unwrap(), 0);
    assert_held(&mut login.connect(server.address).unwrap(), 0);
    server.ask("target remove disk0 --force").success();
    server.apply(&config(r#"0 = "z""#), "").success();
    assert_held(&mut login.connect(server.address).unwrap(), 0);
    let server = restart(server, &config(r#"0 = "z""#));
    assert_held(&mut login.connect(server.address).unwrap(), 0);
    assert_eq!(first_block(&server.home, "z.img"), BLANK);

    // It has rebooted, into firmware that asks for no list of LUNs.
    let mut host = login.connect(server.address).unwrap();
    inquire(&mut host, 0, 36);
    measure(&mut host, 0);
    assert_eq!(write(&mut host, 0), None);
    server.ask("volume add wait-for-the-save --ram 1m --target disk0").success();
    let server = restart(server, &config(r#"0 = "z""#));
    assert_eq!(write(&mut login.connect(server.address).unwrap(), 0), None);
}

#[test]
fn a_new_isid_is_held_if_it_begins_with_io_and_is_a_new_host_if_it_looks_first() {
    let server = start(r#"0 = "y""#);
    let _session = server.attach();
    let server = restart(server, &config(r#"0 = "z""#));
    let connect = |name| Login::normal(name, TARGET).connect(server.address).unwrap();
    assert_held(&mut connect(HOST), 0);
    let mut namesake = server.attach();
    assert_eq!(write(&mut namesake, 0), None);
    assert_held(&mut connect(HOST), 0);
    assert_eq!(write(&mut connect(OTHER_HOST), 0), None);
}

#[test]
fn a_host_that_has_logged_out_is_forgotten() {
    let login = Login::normal(HOST, TARGET);
    let server = start(r#"0 = "y""#);
    server.attach_with(&login).logout().unwrap();
    server.wait_for_connections(0);
    server.apply(&config(r#"0 = "z""#), "").success();
    assert_eq!(write(&mut server.attach_with(&login), 0), None);
}

#[test]
fn an_nvme_host_that_takes_notices_finds_the_nsid_gone_for_one_scan() {
    let server = start(r#"0 = "y""#);
    let mut host = nvme_host(&server);
    host.enable_notices();
    server.apply(&config(r#"0 = "z""#), " --force").success();
    assert_eq!(host.write(0, &[0xaa; 512]), INVALID_NAMESPACE);

    host.take_notice();
    host.identify(0x03, 1);
    assert_eq!(host.identify(0x02, 0)[..4], [0; 4]);
    // Linux now removes its device, and writes the dirty pages.
    assert_eq!(host.write(0, &[0xaa; 512]), INVALID_NAMESPACE);
    assert_eq!(first_block(&server.home, "z.img"), BLANK);

    host.take_notice();
    assert_eq!(host.identify(0x02, 0)[..4], [1, 0, 0, 0]);
    eventually("the new disk", || (host.write(0, &[0xbb; 512]) == 0).then_some(()));
    assert_eq!(first_block(&server.home, "z.img"), [0xbb; 512]);
}

#[test]
fn an_nvme_host_is_held_after_a_restart_until_it_identifies_the_namespace() {
    let server = start(r#"0 = "y""#);
    let _host = nvme_host(&server);
    let server = restart(server, &config(r#"0 = "z""#));
    let mut host = nvme_host(&server);
    assert_eq!(host.write(0, &[0xaa; 512]), INVALID_NAMESPACE);
    assert_eq!(first_block(&server.home, "z.img"), BLANK);
    assert_eq!(NvmeHost::connect(server.address_of_port("nvme"), 2).write(0, &[0xbb; 512]), 0);
    host.identify(0x00, 1);
    eventually("the new disk", || (host.write(0, &[0xaa; 512]) == 0).then_some(()));
}

#[test]
fn a_history_that_cannot_be_saved_keeps_no_host_out_and_a_damaged_one_stops_the_start() {
    let mut server = start(r#"0 = "y""#);
    let draft = server.home.path("state/numbers.json.tiderace-new");
    eventually("the first save", || server.home.path("state/numbers.json").exists().then_some(()));
    std::fs::create_dir(&draft).unwrap();
    assert_eq!(write(&mut server.attach(), 0), None);
    assert!(server.list("events").iter().any(|event| event["kind"] == "state_error"));

    server.stop_by(Signal::TERM);
    server.home.write("state/numbers.json", "{");
    let error = crate::support::process::finish(&mut server.home.serve_config(&config(""))).error_line();
    assert!(error.contains("numbers.json") && error.contains("restore it"), "{error}");
}
