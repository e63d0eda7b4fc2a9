//! Either process is killed or stopped at each step, while a host writes.
//!
//! A step is a write to the socket between the two, by either. Each message takes two or three.

use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering::SeqCst};

use rustix::process::{Pid, Signal, kill_process};

use crate::support::process::Finished;
use crate::support::seccomp::{Call, Listener, intercept};
use crate::support::writer::{self, History, PAGE};
use crate::support::{ANY_PORT, Home, MIB, Server, eventually};

const PAGES: usize = MIB / PAGE;
/// Hello, the offer, "prepared", the checkpoint and "serving".
const STEPS_UNTIL_SERVING: usize = 2 + 3 + 2 + 3 + 2;
/// Then "released" and "listening".
const ALL_STEPS: usize = STEPS_UNTIL_SERVING + 4;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Victim {
    Old,
    New,
}

struct Upgrade {
    server: Server,
    new_pid: i32,
    answer: Finished,
    history: History,
    host: tiderace_test_initiator::Session,
}

fn config() -> String {
    format!(
        "listen = '{ANY_PORT}'
        runtime.peer_timeout = '60s'
        volumes.a = {{ file = 'a.img', size = '1MiB' }}
        volumes.b = {{ file = 'b.img', size = '1MiB' }}
        targets.disk0 = {{ luns = {{ 0 = 'a', 1 = 'b' }}, allow = 'any' }}"
    )
}

/// The process, if this is a step. Data cores write to hosts, and the thread `working` by the clock.
fn taker_of_step(call: &Call) -> Option<i32> {
    let status = std::fs::read_to_string(format!("/proc/{}/status", call.pid)).ok()?;
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
    field("Name:").filter(|name| !name.starts_with("data-") && *name != "working")?;
    field("Tgid:")?.parse().ok()
}

/// The signal is sent just before that step is taken.
fn upgrade_with(victim: Victim, signal: Signal, step: usize, check: impl FnOnce(Upgrade) + Send) {
    let (old_pid, new_pid, taken) = (AtomicI32::new(0), AtomicI32::new(0), AtomicUsize::new(0));
    let attend = |listener: &Listener, call: Option<Call>| {
        let Some(call) = call else { return };
        if let Some(taker) = taker_of_step(&call) {
            _ = new_pid.compare_exchange(0, taker, SeqCst, SeqCst);
            if taken.fetch_add(1, SeqCst) == step {
                let pid = if victim == Victim::Old { &old_pid } else { &new_pid }.load(SeqCst);
                kill_process(Pid::from_raw(pid).unwrap(), signal).unwrap();
                if pid == taker && signal != Signal::TERM {
                    // The signal ends the wait. With a reply, the call could still be made.
                    return;
                }
            }
        }
        listener.reply(call.id, false);
    };
    intercept(&[libc::SYS_sendmsg], attend, || {
        let server = Server::installed(&Home::new(), &config());
        old_pid.store(server.pid().cast_signed(), SeqCst);
        let mut host = server.attach();
        host.clear_attention(1).unwrap();
        let before = writer::fill(&mut host, PAGES);
        let (history, answer) = writer::write_during(&mut host, &before, || server.ask("upgrade"));
        println!("{victim:?} gets {signal:?} at step {step}: {}{}", answer.stdout, answer.stderr);
        assert!(taken.load(SeqCst) > step, "the upgrade has only {taken:?} steps");
        check(Upgrade { server, new_pid: new_pid.load(SeqCst), answer, history, host });
    });
}

fn assert_files_have(server: &Server, history: &History) {
    let [a, b] = ["a.img", "b.img"].map(|name| writer::numbers(&server.home.read(name)));
    assert!(history.ends_with(0, &a) && history.ends_with(1, &b), "a write is lost");
}

fn old_one_serves_on(Upgrade { mut server, new_pid, answer, history, mut host }: Upgrade) {
    assert!(answer.error_line().contains("the old process serves on"));
    history.check(&mut host);
    eventually("the new process to be gone", || std::fs::metadata(format!("/proc/{new_pid}")).err());
    server.upgrade("");
    history.check(&mut host);
}

#[test]
fn the_old_process_serves_on_if_the_new_one_is_killed() {
    (0..STEPS_UNTIL_SERVING).for_each(|step| upgrade_with(Victim::New, Signal::KILL, step, old_one_serves_on));
}

#[test]
fn the_old_process_serves_on_if_the_new_one_is_stopped() {
    // Each waits for seconds.
    std::thread::scope(|scope| {
        for first in 0..4 {
            let steps = (first..STEPS_UNTIL_SERVING).step_by(4);
            scope.spawn(|| steps.for_each(|step| upgrade_with(Victim::New, Signal::STOP, step, old_one_serves_on)));
        }
    });
}

#[test]
fn the_command_fails_if_the_new_process_dies_as_it_begins_to_serve() {
    upgrade_with(Victim::New, Signal::KILL, ALL_STEPS - 2, |Upgrade { mut server, answer, history, .. }| {
        assert!(answer.error_line().contains("nothing serves now"));
        assert!(!server.wait().success());
        assert_files_have(&server, &history);
    });
}

#[test]
fn no_acknowledged_write_is_lost_if_the_old_process_is_killed() {
    for step in 0..ALL_STEPS {
        upgrade_with(Victim::Old, Signal::KILL, step, |Upgrade { mut server, new_pid, history, mut host, .. }| {
            server.follow(new_pid);
            if !history.has_failed {
                assert!(step >= STEPS_UNTIL_SERVING - 2, "the new process serves without the checkpoint");
                eventually("the new process to answer", || (server.status()["pid"] == new_pid).then_some(()));
                history.check(&mut host);
                return;
            }
            // It must give up its locks and ports by itself, for a restart.
            assert!(step < STEPS_UNTIL_SERVING && !server.wait().success());
            let server = Server::spawn(&server.home, server.home.serve_config(&config()));
            assert_files_have(&server, &history);
        });
    }
}

#[test]
fn a_stop_at_any_step_ends_both_processes_cleanly() {
    for step in 0..ALL_STEPS {
        upgrade_with(Victim::Old, Signal::TERM, step, |Upgrade { mut server, new_pid, history, answer, .. }| {
            assert!(server.wait().success());
            if std::fs::metadata(format!("/proc/{new_pid}")).is_ok() {
                server.follow(new_pid);
                assert_eq!(server.wait().success(), answer.code == Some(0));
            }
            assert_files_have(&server, &history);
        });
    }
}
