//! Aborts and resets.

use tiderace_test_initiator::pdu::management::{
    ABORT_TASK_SET, CLEAR_TASK_SET, COMPLETE, LUN_RESET, NO_REASSIGNMENT, NO_SUCH_LUN, NO_SUCH_TASK, NOT_SUPPORTED,
    TARGET_WARM_RESET, TASK_REASSIGN,
};
use tiderace_test_initiator::{Attribute, Command, Sense, Session, Wire, cdb, status};

use crate::support::{Disk, FILE, KIB, LUN, RAM, Server, one_disk, solicited_only};

/// On two cores, so that a reset has to cross from one to the other.
fn two_sessions(volume: &str) -> (Server, Session, Session) {
    let server = Server::start_on_cores(&one_disk(volume), 2);
    let [first, second] = [(); 2].map(|()| server.attach_with(&solicited_only()));
    (server, first, second)
}

#[test]
fn an_aborted_write_gets_no_response_and_its_late_data_is_dropped() {
    let server = Server::ram();
    let mut session = server.attach_with(&solicited_only());
    let write = session.hold_write(0, 0xaa);
    let late = session.take_data_out(write);
    assert_eq!(session.abort(LUN, write).unwrap(), COMPLETE);
    session.wire.send(&late[0]).unwrap();
    assert_eq!(session.read_at(0, 512), [0; 512]);
}

#[test]
fn aborts_give_their_place_in_the_window_back() {
    let server = Server::ram();
    let mut session = server.attach_with(&solicited_only());
    for _ in 0..300 {
        let write = session.hold_write(0, 1);
        assert_eq!(session.abort(LUN, write).unwrap(), COMPLETE);
    }
    session.round_trip(0, 512);
}

#[test]
fn aborting_a_finished_command_finds_no_task() {
    let server = Server::ram();
    let mut session = server.attach();
    let tag = session.submit(Command::plain(LUN, cdb::test_unit_ready())).unwrap();
    session.wait(tag).unwrap();
    assert_eq!(session.abort(LUN, tag).unwrap(), NO_SUCH_TASK);
}

#[test]
fn aborting_a_write_frees_the_ordered_command_behind_it() {
    let server = Server::ram();
    let mut session = server.attach_with(&solicited_only());
    let write = session.hold_write(0, 1);
    let read = Command::read(LUN, cdb::read10(0, 1), 512).with_attribute(Attribute::Ordered);
    let ordered = session.submit(read).unwrap();
    assert_eq!(session.abort(LUN, write).unwrap(), COMPLETE);
    assert_eq!(session.wait(ordered).unwrap().good().unwrap(), [0; 512]);
}

#[test]
fn abort_task_set_leaves_other_sessions_alone() {
    let (_server, mut first, mut second) = two_sessions(RAM);
    first.hold_write(0, 1);
    let other = second.hold_write(1, 2);
    assert_eq!(first.manage(ABORT_TASK_SET, LUN).unwrap(), COMPLETE);
    second.release(other).unwrap();
    second.wait(other).unwrap().good().unwrap();
    assert_eq!(first.read_at(0, 1024), [[0; 512], [2; 512]].concat());
}

#[test]
fn a_reset_aborts_the_commands_of_other_sessions() {
    for function in [LUN_RESET, TARGET_WARM_RESET] {
        let (_server, mut first, mut second) = two_sessions(RAM);
        let other = second.hold_write(0, 2);
        assert_eq!(first.manage(function, LUN).unwrap(), COMPLETE, "function {function}");
        assert_eq!(second.wait(other).unwrap().status, status::TASK_ABORTED, "function {function}");
        second.clear_attention(LUN).unwrap();
        assert_eq!(second.read_at(0, 512), [0; 512]);
    }
}

#[test]
fn clearing_the_task_set_leaves_other_sessions_alone() {
    let (_server, mut first, mut second) = two_sessions(RAM);
    let other = second.hold_write(0, 2);
    assert_eq!(first.manage(CLEAR_TASK_SET, LUN).unwrap(), COMPLETE);
    for data_out in second.take_data_out(other) {
        second.wire.send(&data_out).unwrap();
    }
    second.wait(other).unwrap().good().unwrap();
}

#[test]
fn a_lun_reset_gives_another_session_one_unit_attention() {
    let (_server, mut first, mut second) = two_sessions(RAM);
    assert_eq!(first.manage(LUN_RESET, LUN).unwrap(), COMPLETE);
    let seen = second.clear_attention(LUN).unwrap();
    assert!(matches!(seen[..], [Sense(0x06, 0x29, _)]), "{seen:?}");
}

#[test]
fn nothing_follows_the_answer_to_a_reset_under_load() {
    let (server, mut first, mut second) = two_sessions(FILE);
    for _ in 0..20 {
        let mut others = Vec::new();
        for lba in (0..16).map(|piece| piece * 512) {
            first.submit(Command::read(LUN, cdb::read10(lba, 512), 256 * KIB)).unwrap();
            first.submit(Command::write(LUN, cdb::write10(lba, 512), vec![1; 256 * KIB])).unwrap();
            others.push(second.submit(Command::read(LUN, cdb::read10(lba, 8), 4 * KIB)).unwrap());
        }
        assert_eq!(first.manage(LUN_RESET, LUN).unwrap(), COMPLETE);
        for tag in others {
            let response = second.wait(tag).unwrap();
            let was_reset = response.status == status::TASK_ABORTED || matches!(response.sense, Some(Sense(0x06, ..)));
            assert!(was_reset || response.status == status::GOOD, "{:?}", response.good());
        }
        first.clear_attention(LUN).unwrap();
        second.clear_attention(LUN).unwrap();
    }
    first.round_trip(0, 4096 * KIB);
    drop((first, second));
    server.wait_until_drained();
}

#[test]
fn a_function_that_cannot_be_done_is_answered() {
    let server = Server::ram();
    let mut session = server.attach();
    assert_eq!(session.manage(LUN_RESET, 9).unwrap(), NO_SUCH_LUN);
    assert!([NO_REASSIGNMENT, NOT_SUPPORTED].contains(&session.manage(TASK_REASSIGN, LUN).unwrap()));
    session.round_trip(0, 512);
}
