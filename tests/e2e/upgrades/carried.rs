//! What goes on in the new process.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Instant;

use serde_json::{Value, json};
use tiderace_test_initiator::pdu::{NO_TAG, Pdu, opcode};
use tiderace_test_initiator::{Command, Login, PATIENCE, Sense, Wire, cdb};

use super::serve;
use crate::clusters::{CONFLICT, REGISTER, RESERVE, reserve_out};
use crate::released_names::{metrics_page, result_of};
use crate::support::process::{finish, tool};
use crate::support::{
    Disk, FILE, HOST, Home, LUN, NvmeHost, NvmeQueue, RAM, Random, Server, TARGET, eventually, one_disk,
    solicited_only, with_nvme,
};

#[test]
fn a_pdu_that_is_cut_anywhere_is_put_together() {
    let mut server = serve(RAM);
    let mut scsi =
        server.attach_with(&Login::normal(HOST, TARGET).key("HeaderDigest", "CRC32C").key("DataDigest", "CRC32C"));
    let mut nvme = NvmeHost::connect(server.address_of_port("nvme"), 1);
    // In the header, in its digest, in the data, and in that one's digest.
    for cut in [1, 20, 50, 52, 80, 566] {
        let data = Random::new(cut as u64).bytes(512);
        let ping = Pdu::nop_out(scsi.new_task_tag(), NO_TAG).with_data(&data);
        let (ping, write) = (scsi.negotiated.digests.frame(&scsi.stamp(ping)), NvmeHost::write_capsule(3, &data));
        scsi.wire.send_bytes(&ping[..cut]).unwrap();
        nvme.send_bytes(&write[..cut]);
        server.upgrade("");
        scsi.wire.send_bytes(&ping[cut..]).unwrap();
        nvme.send_bytes(&write[cut..]);
        let echo = scsi.wire.receive(Instant::now() + PATIENCE).unwrap();
        assert_eq!((echo.opcode(), &echo.data), (opcode::NOP_IN, &data));
        assert_eq!((nvme.take_answer().0, nvme.read(3)), (0, data));
    }
}

#[test]
fn unit_attentions_and_requests_for_events_stay_pending() {
    let mut server = serve(FILE);
    let mut scsi = server.attach();
    let mut told = NvmeHost::connect(server.address_of_port("nvme"), 1);
    told.enable_notices();
    server.ask("volume resize a 65MiB").success();
    let mut waiting = NvmeHost::connect(server.address_of_port("nvme"), 2);
    waiting.enable_notices();
    waiting.request_notice();
    assert_eq!(waiting.set_feature(0x01, 3), 0);
    server.upgrade("");
    assert_eq!(scsi.clear_attention(LUN).unwrap(), [Sense(0x06, 0x2a, 0x09)]);
    told.take_notice();
    assert_eq!(waiting.feature(0x01), 3);
    server.ask("volume resize a 66MiB").success();
    waiting.await_notice();
}

#[test]
fn reservations_of_both_kinds_go_on_fencing() {
    let write = || Command::write(LUN, cdb::write10(0, 1), [1; 512]);
    let persistent = [reserve_out(LUN, REGISTER, 0, 0, 0xa), reserve_out(LUN, RESERVE, 1, 0xa, 0)];
    for commands in [persistent.into(), vec![Command::plain(LUN, cdb::from_fields(&[&[0x16]]))]] {
        let mut server = serve(RAM);
        let [mut holder, mut other] =
            ["a", "b"].map(|it| server.attach_with(&Login::normal(&format!("{HOST}{it}"), TARGET)));
        commands.into_iter().for_each(|command| drop(holder.good(command)));
        server.upgrade("");
        assert_eq!([&mut holder, &mut other].map(|host| host.run(write()).unwrap().status), [0, CONFLICT]);
    }
}

#[test]
fn ram_keeps_its_contents_and_identity_and_a_file_its_lock() {
    let config = one_disk(RAM) + "[volumes.b]\n" + FILE;
    let mut server = Server::installed(&Home::new(), &config);
    let mut host = server.attach();
    let identity = || Command::read(LUN, cdb::inquiry_vpd(0x83, 255), 255);
    host.write_at(100_000, &[7; 4096]);
    let before = host.good(identity());
    server.upgrade("");
    assert_eq!((host.read_at(100_000, 4096), host.good(identity())), (vec![7; 4096], before));
    // Growth adds a second piece of memory.
    server.ask("volume resize a 80MiB").success();
    host.clear_attention(LUN).unwrap();
    host.write_at(150_000, &[8; 512]);
    server.upgrade("");
    assert_eq!([100_000, 150_000].map(|block| server.attach().read_at(block, 512)), [[7; 512], [8; 512]]);

    let disk = std::fs::File::open(server.home.path("disk.img")).unwrap();
    assert!(disk.try_lock().is_err());
    assert!(finish(&mut server.home.serve_config(&config)).error_line().contains("another"));
}

#[test]
fn a_write_whose_data_is_on_its_way_ends_first() {
    let mut server = serve(RAM);
    let mut host = server.attach_with(&solicited_only());
    let tag = host.hold_write(5, 9);
    std::thread::scope(|scope| {
        scope.spawn(|| server.upgrade(""));
        std::thread::sleep(std::time::Duration::from_millis(300));
        host.release(tag).unwrap();
        host.wait(tag).unwrap().good().unwrap();
    });
    assert_eq!(host.read_at(5, 512), [9; 512]);
}

#[test]
fn a_host_that_withholds_its_data_is_dropped_alone() {
    let mut server = serve(RAM);
    let (mut stalled, mut other) = (server.attach_with(&solicited_only()), server.attach());
    stalled.hold_write(5, 9);
    let (_owing, _) = NvmeQueue::owing_connect_data(server.address_of_port("nvme"));
    server.upgrade("");
    stalled.wait_closed().unwrap();
    other.round_trip(0, 4096);
    assert!(server.status()["closed_connections"]["transfer_stalled"].as_u64() >= Some(1));
}

#[test]
fn listeners_and_the_control_socket_never_refuse_and_libiscsi_logs_in_with_chap_meanwhile() {
    let guarded = "[hosts.h]\nchap_user = 'me'\nchap_secret = 'hush-from-the-host'\n";
    let config = with_nvme(RAM).replace("[\"any\"]", "'h'").replace("[runtime]", "[runtime]\nmetrics = '127.0.0.1:0'");
    let mut server = Server::installed(&Home::new(), &(config + guarded));
    let (home, url) = (server.home.clone(), server.disk_url().replace("://", "://me%hush-from-the-host@"));
    let addresses = [server.address_of_port("nvme"), server.metrics_address()];
    let clients: [&(dyn Fn() + Sync); 3] = [
        &|| drop(finish(tool("iscsi-readcapacity16").arg(&url)).success()),
        &|| drop(finish(&mut home.status(&[])).success()),
        &|| {
            addresses.iter().for_each(|address| drop(TcpStream::connect(address).unwrap()));
            std::thread::sleep(std::time::Duration::from_millis(2));
        },
    ];
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        for client in clients {
            scope.spawn(|| {
                while !is_over.load(SeqCst) {
                    client();
                }
            });
        }
        let upgrades = scope.spawn(|| (0..15).for_each(|_| drop(server.upgrade("")))).join();
        is_over.store(true, SeqCst);
        upgrades.unwrap();
    });
    assert!(finish(tool("iscsi-readcapacity16").arg(url.replace("from-the-host", "guess"))).code != Some(0));
}

#[test]
fn counters_events_and_a_client_of_the_control_socket_carry_on() {
    let config = one_disk(FILE) + "metrics = '127.0.0.1:0'";
    let mut server = Server::installed(&Home::new(), &config);
    drop(server.attach());
    server.wait_for_connections(0);
    let mut host = server.attach();
    host.round_trip(0, 4096);
    result_of(&server, "log.level", &json!({ "level": "debug" }));
    let mut client = BufReader::new(UnixStream::connect(server.home.path("socket")).unwrap());
    let mut status = || {
        writeln!(client.get_ref(), r#"{{"jsonrpc":"2.0","id":1,"method":"status"}}"#).unwrap();
        serde_json::from_str::<Value>(&(&mut client).lines().next().unwrap().unwrap()).unwrap()["result"].take()
    };
    let before = status();
    assert_eq!((&before["upgrades"], &before["last_upgrade"]), (&0.into(), &Value::Null));

    let upgraded = server.upgrade("");
    let after = status();
    for pointer in [
        "/volumes/0/writes",
        "/volumes/0/read_bytes",
        "/volumes/0/uuid",
        "/connections/0/id",
        "/connections/0/read_bytes",
        "/closed_connections",
        "/config/generation",
        "/events/0/text",
    ] {
        assert_eq!(after.pointer(pointer).expect(pointer), before.pointer(pointer).unwrap(), "{pointer}");
    }
    assert!(after["uptime_seconds"].as_f64() >= before["uptime_seconds"].as_f64());
    assert_eq!((&after["pid"], &after["upgrades"]), (&upgraded["pid"], &1.into()));
    assert_eq!(after["last_upgrade"]["from_version"], before["version"]);
    assert_eq!(after["events"].as_array().unwrap().last().unwrap()["kind"], "upgrade");
    assert!(metrics_page(&server).contains("\ntiderace_upgrades_total 1\n"));
    assert!(server.ask("status").success().contains("upgraded"));
    assert_eq!(result_of(&server, "log.level", &json!({}))["level"], "debug");
}

#[test]
fn settings_that_cannot_change_live_are_put_in_force() {
    let mut server = serve(FILE);
    let (mut scsi, mut nvme) = (server.attach(), NvmeHost::connect(server.address_of_port("nvme"), 1));
    let (original, cpu) = (server.saved_config(), server.list("cores")[0]["cpu"].clone());
    let buffers = server.total("/pool/buffers");
    let changed = original.replace("[runtime]", &format!("[runtime]\ncores = '{cpu},{cpu},{cpu}'\npool = '8MiB'"));
    for (config, cores) in [(&changed, 3), (&original, 1)] {
        assert!(server.apply(config, "").success().contains("runtime: cores, pool  [needs `tiderace upgrade`]"));
        server.upgrade("");
        assert_eq!(server.list("cores").len(), cores);
        assert_eq!(server.total("/pool/buffers") == buffers, cores == 1);
        assert!(!server.ask("status").success().contains("Waits for"));
        scsi.round_trip(8, 512 << 10);
        assert_eq!((nvme.write(1, &[4; 512]), nvme.read(1)), (0, vec![4; 512]));
    }
}

#[test]
fn an_offline_volume_stays_so_until_its_file_is_back() {
    let mut server = Server::installed(&Home::new(), &one_disk(FILE));
    server.attach().write_at(0, &[3; 512]);
    server.stop_by(rustix::process::Signal::TERM);
    let (home, config) = (server.home.clone(), server.saved_config());
    std::fs::rename(home.path("disk.img"), home.path("away")).unwrap();
    let mut server = Server::installed(&home, &config);
    server.upgrade("");
    assert_eq!(server.list("volumes")[0]["state"], "offline");
    assert!(!home.path("disk.img").exists());
    std::fs::rename(home.path("away"), home.path("disk.img")).unwrap();
    eventually("the volume", || (server.list("volumes")[0]["state"] == "online").then_some(()));
    assert_eq!(server.attach().read_at(0, 512), [3; 512]);
}

#[test]
fn a_stale_volume_keeps_its_deleted_file_and_takes_no_write() {
    let mut server = serve(FILE);
    let mut host = server.attach();
    host.write_at(0, &[3; 512]);
    std::fs::remove_file(server.home.path("disk.img")).unwrap();
    eventually("the volume to be stale", || (server.list("volumes")[0]["state"] == "stale").then_some(()));
    server.upgrade("");
    assert_eq!(host.read_at(0, 512), [3; 512]);
    assert_eq!(host.sense(Command::write(LUN, cdb::write10(0, 1), [1; 512])), Sense::WRITE_PROTECTED);
    assert!(!server.home.path("disk.img").exists());
}

#[test]
fn the_default_program_is_the_file_that_has_taken_the_old_ones_place_and_another_leads_back() {
    let mut server = serve(RAM);
    let (mut host, home) = (server.attach(), server.home.clone());
    let running = |server: &Server| std::fs::read_link(format!("/proc/{}/exe", server.pid())).unwrap();
    std::fs::rename(home.path("tiderace"), home.path("previous")).unwrap();
    home.install("tiderace");
    assert_eq!(running(&server), home.path("previous"));
    for (flags, program) in [("", "tiderace"), (" --program previous", "previous")] {
        assert_eq!(server.upgrade(flags)["program"], json!(home.path(program)));
        assert_eq!(
            (running(&server), server.status()["program"].clone()),
            (home.path(program), json!(home.path(program)))
        );
        host.round_trip(0, 4096);
    }
}

#[test]
fn identities_outlive_whatever_has_been_done_to_the_state_folder() {
    for mistake in [
        "rm state/state.json",
        "cp older/state.json state",
        "rm -r state; cp -a older state",
        "rm -r state; mkdir state",
    ] {
        let mut server = serve(FILE);
        let home = server.home.clone();
        let run = |script| drop(finish(&mut home.shell(script, &home.tiderace(&[]))).success());
        run("cp -a state older");
        server.ask("volume add b --file b.img --size 1MiB").success();
        let identities = |server: &Server| Vec::from_iter(server.list("volumes").iter().map(|it| it["uuid"].clone()));
        let before = identities(&server);
        run(mistake);
        server.upgrade("");
        assert!(std::fs::File::open(home.path("state/lock")).unwrap().try_lock().is_err());
        server.stop_by(rustix::process::Signal::TERM);
        assert_eq!(identities(&Server::installed(&home, &server.saved_config())), before, "{mistake}");
    }
}
