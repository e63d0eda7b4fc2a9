//! What hosts send in the pause, ahead of the data that they owe.

use std::time::Duration;

use tiderace_test_initiator::pdu::{NO_TAG, Pdu, field};
use tiderace_test_initiator::{Command, Login, Session, Wire, cdb};

use super::serve;
use crate::support::process::Finished;
use crate::support::{
    Disk, HOST, Home, KIB, LUN, MIB, NvmeQueue, RAM, Random, Server, TARGET, eventually, solicited_only, with_nvme,
};

/// Holds the pause open with a write whose data trickles, and does `meanwhile`. The last PDU then takes `last_takes` to come.
fn upgrade_amid_a_write(
    server: &Server,
    host: &mut Session,
    last_takes: Duration,
    meanwhile: impl FnOnce(&mut Session),
) -> Finished {
    const PARTS: u32 = 32;
    let data = Random::new(1).bytes(64 * KIB);
    let tag = host.submit(Command::write(LUN, cdb::write16(0, 128), data.clone()).held()).unwrap();
    host.wait_for_r2t(tag).unwrap();
    let asked = host.take_data_out(tag).remove(0);
    let data_out = |number: u32, is_last| {
        let rest = &data[4 * number as usize..];
        let (task_tag, transfer_tag) = (asked.get(field::TASK_TAG), asked.get(field::TRANSFER_TAG));
        Pdu::data_out(task_tag, transfer_tag, number, 4 * number, is_last, if is_last { rest } else { &rest[..4] })
    };
    let outcome = std::thread::scope(|scope| {
        let upgrade = scope.spawn(|| server.ask("upgrade --json"));
        let mut sent = 0;
        eventually("the pause", || {
            host.wire.send(&host.stamp(data_out(sent, false))).unwrap();
            sent += 1;
            (server.status()["upgrade_waits_for"] == "open commands to end").then_some(())
        });
        meanwhile(host);
        let last = host.negotiated.digests.frame(&host.stamp(data_out(sent, true)));
        for part in last.chunks(last.len() / PARTS as usize) {
            host.wire.send_bytes(part).unwrap();
            std::thread::sleep(last_takes / PARTS);
        }
        upgrade.join().unwrap()
    });
    host.wait(tag).unwrap().good().unwrap();
    assert!(host.read_at(0, data.len()) == data, "other bytes have been written");
    outcome
}

/// Pings that ask for no answer.
fn send_ahead(host: &mut Session, bytes: usize) {
    let ping = host.stamp(Pdu::nop_out(NO_TAG, NO_TAG).with_data(&[1; 8 * KIB]));
    host.wire.send_bytes(&host.negotiated.digests.frame(&ping).repeat(bytes / (8 * KIB))).unwrap();
}

/// Waits for the upgrade's new process, and checks that the host is served by it.
fn assert_upgraded(server: &mut Server, outcome: Finished, host: &mut Session) {
    let upgraded: serde_json::Value = serde_json::from_str(&outcome.success()).unwrap();
    assert!(server.follow(upgraded["pid"].as_i64().unwrap().try_into().unwrap()).success());
    host.round_trip(0, 4096);
}

#[test]
fn input_is_passed_on_while_there_is_room_and_else_has_the_upgrade_refused_by_its_hosts_name() {
    let (home, kibibytes) = (Home::new(), (serve(RAM).memory("VmData") + 96 * MIB) / KIB);
    let script = format!("ulimit -d {kibibytes}; exec \"$@\"");
    let mut server = Server::spawn(&home, home.shell(&script, &home.serve_config(&with_nvme(RAM))));
    let mut host = server.attach_with(&solicited_only());
    let outcome = upgrade_amid_a_write(&server, &mut host, Duration::ZERO, |host| send_ahead(host, 2 * MIB));
    assert_upgraded(&mut server, outcome, &mut host);

    let error =
        upgrade_amid_a_write(&server, &mut host, Duration::ZERO, |host| send_ahead(host, 30 * MIB)).error_line();
    assert!(error.contains("that can be kept") && error.contains(HOST), "{error}");
    server.upgrade("");
    host.round_trip(0, 4096);
}

#[test]
fn a_host_that_has_not_logged_in_is_dropped_for_sending_much() {
    let mut server = serve(RAM);
    let mut host = server.attach_with(&solicited_only());
    // On a slow machine it may be dropped first for the data that it owes.
    eventually("the stranger to be dropped for its input", || {
        let (mut stranger, _) = NvmeQueue::owing_connect_data(server.address_of_port("nvme"));
        let outcome = upgrade_amid_a_write(&server, &mut host, Duration::ZERO, |_| _ = stranger.pester(MIB));
        assert_upgraded(&mut server, outcome, &mut host);
        (server.status()["closed_connections"]["protocol_error"] == 1).then_some(())
    });
}

#[test]
fn a_pause_that_is_given_up_amid_a_pdu_leaves_its_data_whole_and_the_writes_before_it_old() {
    const BUSY: u8 = 0x08;
    let server = serve(RAM);
    let mut host = server.attach_with(&solicited_only());
    let mut other = server.attach_with(&Login::normal(&format!("{HOST}2"), TARGET));
    let write = |fill| Command::write(LUN, cdb::write16(1000, 1), [fill; 512]);
    let mut tags = None;
    let outcome = upgrade_amid_a_write(&server, &mut host, Duration::from_secs(5), |host| {
        tags = Some((host.submit(write(1)).unwrap(), other.submit(write(2)).unwrap()));
    });
    assert!(outcome.error_line().contains("has not finished its commands"));
    let (old, new) = tags.unwrap();
    assert_eq!((host.wait(old).unwrap().status, other.wait(new).unwrap().status), (BUSY, 0));
    assert_eq!(other.read_at(1000, 512), [2; 512]);
}
