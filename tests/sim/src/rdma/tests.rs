//! The card is only worth something if it refuses what a real one would.

use std::time::Duration;

use tiderace_rdma::{
    Acceptance, CmEventKind, Local, Operation, QpState, Receive, Registered, Remote, SendRequest, WorkCompletion,
};
use tiderace_reactor::{Pages, Region, SharedMemory};

use super::queue_pair::Shape;
use super::*;
use crate::env::Event;

const READS: u8 = 2;

/// A connected queue pair with four places in each queue.
struct Bench {
    env: Env,
    rdma: Rdma,
    memory: Region,
    domain: u32,
    key: u32,
    cq: RawFd,
    qp: u32,
    peer: PeerId,
}

fn shape(domain: u32, cq: RawFd, sends: u32, receives: u32) -> Shape {
    Shape { domain, cq, srq: None, sends, receives, inline_bytes: 0 }
}

impl Bench {
    fn new(cq_entries: u32) -> Self {
        let mut env = Env::new(0);
        let mut rdma = Rdma::new(&mut env);
        let device = rdma.add_card(&mut env, CardSpec::default()).unwrap();
        let (memory, to) = (Region::on_demand(4096).unwrap(), (CardSpec::USUAL_ADDRESS, 1).into());
        let domain = rdma.create_domain();
        let key = rdma.register(&mut env, domain, Registered::Local(memory.whole()));
        let cq = rdma.create_cq(&mut env, device, cq_entries, 0).unwrap();
        let qp = rdma.create_qp(&mut env, shape(domain, cq, 4, 4)).unwrap();
        let listener = rdma.bind(to, 1).unwrap();
        rdma.listen(&mut env, listener).unwrap();
        let peer = rdma.connect(&mut env, Connect { host: 0, from: to, to, private_data: Vec::new(), reads: READS });
        rdma.cm.announce(&mut env);
        let CmEventKind::Request(request) = rdma.cm.next_event(&mut env).unwrap().kind else { panic!("no request") };
        for state in [QpState::Init, QpState::ReadyToReceive(None), QpState::ReadyToSend(READS)] {
            rdma.advance_qp(&mut env, qp, peer, state).unwrap();
        }
        rdma.accept(
            &mut env,
            request.id,
            Acceptance { uid: 2, qp_number: qp, reads: READS, shares_receives: false, private_data: &[] },
        )
        .unwrap();
        Self { env, rdma, memory, domain, key, cq, qp, peer }
    }

    fn local(&self, len: u32) -> Local {
        Local { address: self.memory.whole().address(), len, key: self.key }
    }

    fn expose(&mut self, allows: Allows) -> Remote {
        self.rdma.peer(self.peer).expose(&mut self.env, vec![7; 512], allows)
    }

    /// A chain of equal requests, numbered from 0.
    fn post(&mut self, count: u64, local: Local, operation: Operation) {
        let chain: Vec<_> = (0..count).map(|id| SendRequest { id, local, operation, is_inline: false }).collect();
        let posted = self.rdma.post_sends(&mut self.env, self.qp, &chain);
        assert!(posted.is_ok() || self.env.violation.is_some());
    }

    fn post_receives(&mut self, count: u64, len: u32) {
        for receive in (0..count).map(|id| Receive { id, local: self.local(len) }).collect::<Vec<_>>() {
            let posted = self.rdma.post_receive(&mut self.env, self.qp, receive);
            assert!(posted.is_ok() || self.env.violation.is_some());
        }
    }

    fn settle(&mut self) {
        let limit = self.env.now + Duration::from_secs(1);
        while let Some(event) = self.env.next_event(limit) {
            if let Event::Rdma(event) = event {
                self.rdma.run(&mut self.env, event);
            }
        }
    }

    /// The id and status of each completion.
    fn reap(&mut self) -> Vec<(u64, u32)> {
        self.settle();
        let mut batch = [WorkCompletion::default(); 16];
        let count = self.rdma.poll(self.cq, &mut batch).unwrap();
        batch[..count].iter().map(|completion| (completion.id, completion.status)).collect()
    }
}

#[track_caller]
fn assert_flagged(words: &str, misuse: impl FnOnce(&mut Bench)) {
    let mut bench = Bench::new(3);
    misuse(&mut bench);
    bench.settle();
    assert!(bench.env.violation.as_ref().is_some_and(|found| found.contains(words)), "{:?}", bench.env.violation);
}

#[test]
fn memory_that_two_hosts_can_write_to_is_flagged() {
    let open = SharedMemory::reserve(4096, Pages::Plain, Pages::Plain).unwrap();
    assert_flagged("other hosts' data", |Bench { env, rdma, domain, cq, .. }| {
        rdma.register(env, *domain, Registered::RemoteWrite(&open));
        assert_eq!(env.violation, None);
        rdma.create_qp(env, shape(*domain, *cq, 4, 4)).unwrap();
    });
}

#[test]
fn wrong_keys_and_ranges_are_flagged() {
    let write = |words, allows, change: fn(&mut Local, &mut Remote)| {
        assert_flagged(words, |bench| {
            let (mut local, mut remote) = (bench.local(512), bench.expose(allows));
            change(&mut local, &mut remote);
            bench.post(1, local, Operation::Write(remote));
        });
    };
    write("is not registered", Allows::Write, |local, _| local.key += 1);
    write("local key 3 does not cover", Allows::Write, |local, _| local.address += 3585);
    write("is not valid", Allows::Write, |_, remote| remote.key += 1);
    write("remote key 1 does not cover", Allows::Write, |_, remote| remote.address += 1);
    write("other direction", Allows::Read, |_, _| {});
}

#[test]
fn missing_and_small_receives_are_flagged_on_both_sides() {
    assert_flagged("the host had no receive", |bench| bench.post(1, bench.local(8), Operation::Send));
    assert_flagged("205 bytes were sent to a host's receive of 204", |bench| {
        bench.rdma.peer(bench.peer).post_receive(204);
        bench.post(1, bench.local(205), Operation::Send);
    });
    assert_flagged("found no receive", |bench| bench.rdma.send(&mut bench.env, bench.peer, vec![0; 8]));
    assert_flagged("9 bytes came to a receive of 8", |bench| {
        bench.post_receives(1, 8);
        bench.rdma.send(&mut bench.env, bench.peer, vec![0; 9]);
    });
}

#[test]
fn overfull_queues_are_flagged() {
    assert_flagged("receive queue overflowed", |bench| bench.post_receives(5, 8));
    assert_flagged("send queue overflowed", |bench| {
        let write = Operation::Write(bench.expose(Allows::Write));
        bench.post(4, bench.local(8), write);
        // They have ended, but keep their places until the completion is polled.
        bench.settle();
        bench.post(1, bench.local(8), write);
    });
    assert_flagged("completion queue of 3 overflowed", |bench| {
        bench.post_receives(4, 8);
        bench.rdma.stop_qp(&mut bench.env, bench.qp);
    });
}

#[test]
fn wrong_states_and_read_depths_are_flagged() {
    let advance = |words, states: &[QpState]| {
        assert_flagged(words, |bench| {
            bench.qp = bench.rdma.create_qp(&mut bench.env, shape(bench.domain, bench.cq, 4, 4)).unwrap();
            let mut advance = |&state| bench.rdma.advance_qp(&mut bench.env, bench.qp, bench.peer, state);
            if states.iter().try_for_each(&mut advance).is_ok() {
                bench.post(1, bench.local(8), Operation::Send);
            }
        });
    };
    advance("cannot go from Reset", &[QpState::ReadyToReceive(None)]);
    advance("a send was posted", &[QpState::Init, QpState::ReadyToReceive(None)]);
    advance("read depth of 3", &[QpState::Init, QpState::ReadyToReceive(None), QpState::ReadyToSend(READS + 1)]);
}

#[test]
fn a_message_that_changes_before_its_completion_is_flagged() {
    assert_flagged("changed while it held it", |bench| {
        bench.rdma.peer(bench.peer).post_receive(8);
        bench.post(1, bench.local(8), Operation::Send);
        bench.memory.slice(0, 1).fill(1);
    });
}

#[test]
fn reusing_the_memory_of_a_request_that_was_never_flushed_is_flagged() {
    assert_flagged("reused while a card held it", |bench| {
        let read = Operation::Read(bench.expose(Allows::Read));
        bench.post(1, bench.local(8), read);
        bench.rdma.injected_faults.endless_drain = true;
        bench.rdma.stop_qp(&mut bench.env, bench.qp);
        assert_eq!((bench.reap(), &bench.env.violation), (vec![], &None));
        bench.rdma.check_unheld(&mut bench.env, bench.memory.whole().address() + 7, 1, false);
    });
}

#[test]
fn queues_beyond_the_limits_or_destroyed_out_of_order_are_flagged() {
    assert_flagged("queues of 16385", |bench| {
        _ = bench.rdma.create_qp(&mut bench.env, shape(bench.domain, bench.cq, 16385, 1))
    });
    assert_flagged("completion queue of 0", |bench| {
        _ = bench.rdma.create_cq(&mut bench.env, bench.rdma.cqs[&bench.cq].device, 0, 0);
    });
    assert_flagged("before its queue pairs", |bench| bench.rdma.destroy_cq(&mut bench.env, bench.cq));
}

#[test]
fn a_blocking_call_on_any_core_is_flagged() {
    for core in [Event::Control, Event::Core(0)] {
        assert_flagged("may block", |bench| {
            bench.settle();
            bench.env.soon(core);
            assert_eq!(bench.env.next_event(bench.env.now + Duration::from_secs(1)), Some(core));
            bench.env.may_block("a verb");
        });
    }
}

#[test]
fn only_a_chains_last_request_completes() {
    let mut bench = Bench::new(8);
    let remote = bench.expose(Allows::Write);
    bench.memory.slice(0, 4).copy_from_slice(b"data");
    bench.post(3, bench.local(4), Operation::Write(remote));
    assert_eq!(bench.reap(), [(2, status::SUCCESS)]);
    assert!(bench.rdma.peer(bench.peer).invalidate(remote.key).starts_with(b"data"));
}

#[test]
fn stopping_a_queue_pair_flushes_unsignalled_requests_too() {
    let mut bench = Bench::new(8);
    let remote = bench.expose(Allows::Read);
    bench.post(2, bench.local(4), Operation::Read(remote));
    bench.rdma.stop_qp(&mut bench.env, bench.qp);
    assert_eq!(bench.reap(), [(0, status::FLUSHED), (1, status::FLUSHED)]);
    assert_ne!(bench.memory.slice(0, 4), [7; 4]);
}
