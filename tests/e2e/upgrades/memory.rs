//! Hosts that send much in the pause cannot run the old process out of memory.

use tiderace_test_initiator::pdu::{NO_TAG, Pdu, field};
use tiderace_test_initiator::{Command, Session, Wire, cdb};

use super::serve;
use crate::support::process::Finished;
use crate::support::{Disk, HOST, Home, KIB, LUN, MIB, NvmeQueue, RAM, Server, eventually, solicited_only, with_nvme};

/// Holds the pause open with a write whose data trickles, and does `meanwhile` before the rest of that comes.
fn upgrade_amid_a_write(server: &Server, host: &mut Session, meanwhile: impl FnOnce(&mut Session)) -> Finished {
    let data = vec![7; 64 * KIB];
    let tag = host.submit(Command::write(LUN, cdb::write16(0, 128), data.clone()).held()).unwrap();
    host.wait_for_r2t(tag).unwrap();
    let asked = host.take_data_out(tag).remove(0);
    let mut pieces = (0..).zip(data.chunks(4)).map(|(number, piece)| {
        let (offset, transfer_tag) = (4 * number, asked.get(field::TRANSFER_TAG));
        let is_last = offset as usize + piece.len() == data.len();
        Pdu::data_out(asked.get(field::TASK_TAG), transfer_tag, number, offset, is_last, piece)
    });
    let outcome = std::thread::scope(|scope| {
        let upgrade = scope.spawn(|| server.ask("upgrade --json"));
        eventually("the pause", || {
            host.wire.send(&host.stamp(pieces.next().unwrap())).unwrap();
            (server.status()["upgrade_waits_for"] == "open commands to end").then_some(())
        });
        meanwhile(host);
        let rest = Vec::from_iter(pieces.flat_map(|piece| host.negotiated.digests.frame(&host.stamp(piece))));
        host.wire.send_bytes(&rest).unwrap();
        upgrade.join().unwrap()
    });
    host.wait(tag).unwrap().good().unwrap();
    assert_eq!(host.read_at(0, data.len()), data);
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
    let outcome = upgrade_amid_a_write(&server, &mut host, |host| send_ahead(host, 2 * MIB));
    assert_upgraded(&mut server, outcome, &mut host);

    let error = upgrade_amid_a_write(&server, &mut host, |host| send_ahead(host, 30 * MIB)).error_line();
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
        let outcome = upgrade_amid_a_write(&server, &mut host, |_| _ = stranger.pester(MIB));
        assert_upgraded(&mut server, outcome, &mut host);
        (server.status()["closed_connections"]["protocol_error"] == 1).then_some(())
    });
}
