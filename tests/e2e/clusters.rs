//! What failover clusters are documented or reported to do with reservations. No real Windows has been run.

use rustix::process::Signal;
use tiderace_test_initiator::pdu::management;
use tiderace_test_initiator::{Command, Login, Sense, Session, cdb, status};

use crate::support::{Disk, FILE, HOST, LUN, NvmeHost, RAM, Server, TARGET, one_disk, solicited_only, with_nvme};

pub const CONFLICT: u8 = 0x18;
pub const REGISTER: u8 = 0;
pub const RESERVE: u8 = 1;
const RELEASE: u8 = 2;
const CLEAR: u8 = 3;
const PREEMPT: u8 = 4;
const PREEMPT_AND_ABORT: u8 = 5;
const REGISTER_AND_IGNORE: u8 = 6;
const REGISTER_AND_MOVE: u8 = 7;
const REPLACE_LOST: u8 = 8;
const REGISTRANTS_ONLY: u8 = 5;
const REGISTRATION_PREEMPTED: Sense = Sense(0x06, 0x2a, 0x05);

fn with_list(lun: u16, action: u8, kind: u8, list: Vec<u8>) -> Command {
    let len = u32::try_from(list.len()).unwrap().to_be_bytes();
    Command::write(lun, cdb::from_fields(&[&[0x5f, action, kind, 0, 0], &len]), list)
}

pub fn reserve_out(lun: u16, action: u8, kind: u8, key: u64, other_key: u64) -> Command {
    with_list(lun, action, kind, [key, other_key, 0].map(u64::to_be_bytes).concat())
}

fn out(session: &mut Session, action: u8, key: u64, other_key: u64) -> u8 {
    session.run(reserve_out(LUN, action, REGISTRANTS_ONLY, key, other_key)).unwrap().status
}

fn reserve_in(action: u8) -> Command {
    Command::read(LUN, cdb::from_fields(&[&[0x5e, action, 0, 0, 0, 0, 0, 0x10, 0]]), 4096)
}

/// The keys in order, and the reservation's.
fn state(session: &mut Session) -> (Vec<u64>, Option<u64>) {
    let [mut keys, held] = [0, 1].map(|action| {
        Vec::from_iter(session.good(reserve_in(action))[8..].as_chunks().0.iter().map(|key| u64::from_be_bytes(*key)))
    });
    keys.sort_unstable();
    (keys, held.first().copied())
}

fn write(session: &mut Session) -> u8 {
    session.run(Command::write(LUN, cdb::write10(0, 1), [1; 512])).unwrap().status
}

fn node(server: &Server, name: &str, path: u8) -> Session {
    let mut login = Login::normal(&format!("{HOST}-{name}"), TARGET);
    login.isid = [0x40, 0, 1, 0x37, 0, path];
    server.attach_with(&login)
}

#[test]
fn the_sequence_of_windows_cluster_validation_ends_as_it_must() {
    let server = Server::start_on_cores(&one_disk(FILE), 2);
    let [a, b] = &mut ["a", "b"].map(|name| node(&server, name, 1));
    assert_eq!([out(a, REGISTER_AND_IGNORE, 0, 0xa), out(a, RESERVE, 0xa, 0), write(a)], [status::GOOD; 3]);
    assert_eq!((write(b), b.read_at(0, 512)), (CONFLICT, vec![1; 512]));
    // A challenger registers, and the owner defends the disk by preempting its key.
    assert_eq!([out(b, REGISTER_AND_IGNORE, 0, 0xb), out(b, RESERVE, 0xb, 0), write(b)], [0, CONFLICT, 0]);
    assert_eq!((out(a, PREEMPT, 0xa, 0xb), state(a)), (0, (vec![0xa], Some(0xa))));
    assert_eq!(b.clear_attention(LUN).unwrap(), [REGISTRATION_PREEMPTED]);
    assert_eq!([write(b), out(b, PREEMPT, 0xb, 0xa)], [CONFLICT; 2]);
    // The owner fails to, and loses it.
    assert_eq!([out(b, REGISTER_AND_IGNORE, 0, 0xb), out(b, PREEMPT, 0xb, 0xa), write(b)], [0; 3]);
    assert_eq!((a.clear_attention(LUN).unwrap(), write(a)), (vec![REGISTRATION_PREEMPTED], CONFLICT));
    // Neither a reset nor a new login takes it away.
    assert_eq!(a.manage(management::LUN_RESET, LUN).unwrap(), management::COMPLETE);
    let [a, b] = &mut ["a", "b"].map(|name| node(&server, name, 1));
    assert_eq!((write(a), write(b), state(a)), (CONFLICT, 0, (vec![0xb], Some(0xb))));
    assert_eq!([out(a, REGISTER, 0, 0xa), out(b, RELEASE, 0xb, 0)], [0; 2]);
    assert_eq!(a.clear_attention(LUN).unwrap(), [Sense(0x06, 0x2a, 0x04)]);
    assert_eq!((out(a, CLEAR, 0xa, 0), state(a)), (0, (vec![], None)));
    assert_eq!((b.clear_attention(LUN).unwrap(), write(b)), (vec![Sense(0x06, 0x2a, 0x03)], 0));
}

#[test]
fn logins_of_one_name_with_different_isids_live_side_by_side_and_register_apart() {
    let server = Server::start_on_cores(&one_disk(RAM), 2);
    let mut paths = [1, 2, 3].map(|path| node(&server, "a", path));
    assert_eq!([0, 1].map(|path| out(&mut paths[path], REGISTER, 0, 7)), [0; 2]);
    assert_eq!(out(&mut paths[0], RESERVE, 7, 0), 0);
    assert_eq!((paths.each_mut().map(write), state(&mut paths[2])), ([0, 0, CONFLICT], (vec![7, 7], Some(7))));
    let id = format!("{HOST}-a,i,0x400001370003\0\0\0\0");
    let id = [&[0x45, 0, 0, 48], &id.as_bytes()[..48]].concat();
    let list = [&7u64.to_be_bytes()[..], &9u64.to_be_bytes(), &[0, 2, 0, 1, 0, 0, 0, 52], &id].concat();
    paths[0].good(with_list(LUN, REGISTER_AND_MOVE, 0, list));
    assert_eq!((paths.each_mut().map(write), state(&mut paths[2])), ([CONFLICT, 0, 0], (vec![7, 9], Some(9))));
    assert!(paths[0].good(reserve_in(3)).ends_with(&id));
}

#[test]
fn preempt_and_abort_ends_a_write_whose_data_has_yet_to_come() {
    let server = Server::start_on_cores(&one_disk(FILE), 2);
    let (loser, winner) = (&mut server.attach_with(&solicited_only()), &mut node(&server, "b", 1));
    assert_eq!([out(loser, REGISTER, 0, 1), out(loser, RESERVE, 1, 0), out(winner, REGISTER, 0, 2)], [0; 3]);
    let held = loser.hold_write(0, 0xee);
    assert_eq!([out(winner, PREEMPT_AND_ABORT, 2, 1), write(winner)], [0; 2]);
    loser.release(held).unwrap();
    assert_eq!(loser.wait(held).unwrap().status, status::TASK_ABORTED);
    assert_eq!(winner.read_at(0, 512), [1; 512]);
}

fn restart(server: &mut Server, config: &str, meanwhile: impl FnOnce(&std::path::Path)) -> Server {
    server.stop_by(Signal::KILL);
    let mut files = std::fs::read_dir(server.home.path("state")).unwrap().map(|entry| entry.unwrap().path());
    meanwhile(&files.find(|path| path.to_string_lossy().contains("reservations-")).unwrap());
    Server::spawn(&server.home, server.home.serve_config(config))
}

#[test]
fn a_scsi_reservation_stops_an_nvme_host_also_after_a_kill() {
    let config = with_nvme(FILE);
    let mut server = Server::start(&config);
    let holder = &mut node(&server, "a", 1);
    assert_eq!([out(holder, REGISTER, 0, 1), out(holder, RESERVE, 1, 0)], [0; 2]);
    let nvme_write = |server: &Server| NvmeHost::connect(server.address_of_port("nvme"), 1).write(0, &[2; 512]);
    assert_eq!(nvme_write(&server), 0x83);
    let server = restart(&mut server, &config, |_| {});
    assert_eq!((nvme_write(&server), write(&mut node(&server, "a", 1))), (0x83, 0));
    assert_eq!(server.list("volumes")[0]["reservation"]["holder"], format!("{HOST}-a,i,0x400001370001"));
}

#[test]
fn a_damaged_file_shuts_everyone_out_until_a_host_replaces_the_reservation() {
    const LOST: Sense = Sense(0x07, 0x44, 0x01);
    let config = with_nvme(FILE);
    let mut server = Server::start(&config);
    assert_eq!(out(&mut node(&server, "a", 1), REGISTER, 0, 1), 0);
    for _ in 0..2 {
        server = restart(&mut server, &config, |file| std::fs::write(file, "").unwrap());
        assert!(server.stderr().contains("so no host may use the volume"));
        let host = &mut node(&server, "a", 1);
        let commands = [Command::read(LUN, cdb::read10(0, 1), 512), reserve_in(1), reserve_out(LUN, REGISTER, 0, 0, 1)];
        assert_eq!(commands.map(|command| host.sense(command)), [LOST; 3]);
        assert_eq!(NvmeHost::connect(server.address_of_port("nvme"), 1).write(0, &[2; 512]), 0x06);
        assert_eq!([out(host, REPLACE_LOST, 0, 5), write(host), write(&mut node(&server, "b", 1))], [0, 0, CONFLICT]);
    }
}

#[test]
fn a_cold_reset_closes_the_targets_sessions_and_ends_only_the_older_kind_of_reservation() {
    let server = Server::start_on_cores(&one_disk(RAM), 2);
    let [a, b] = &mut ["a", "b"].map(|name| node(&server, name, 1));
    a.good(Command::plain(LUN, cdb::from_fields(&[&[0x56]])));
    assert_eq!((write(b), b.manage(7, LUN).unwrap()), (CONFLICT, management::COMPLETE));
    [a, b].into_iter().for_each(|session| session.wait_closed().unwrap());
    let b = &mut node(&server, "b", 1);
    assert_eq!([write(b), out(b, REGISTER, 0, 1), out(b, RESERVE, 1, 0)], [0; 3]);
    assert_eq!(b.manage(7, LUN).unwrap(), management::COMPLETE);
    b.wait_closed().unwrap();
    assert_eq!(write(&mut node(&server, "a", 1)), CONFLICT);
}
