use std::sync::Arc;
use std::time::Duration;

use tiderace_reactor::{Accounts, CHUNK_BYTES, Pages, Pool, Region, Uring, wide};

use super::*;
use crate::{Geometry, Identity, LateWrites, Policy, Volume};

pub(crate) fn ram() -> (Arc<Volume>, Storage) {
    let volume = Arc::new(Volume::ram(Identity([1; 16]), Geometry::new(1 << 20, 512), false, Pages::Plain).unwrap());
    let accounts = Accounts { connections: 2, volumes: 1, targets: 1 };
    let pool = Pool::new(Region::on_demand(Pool::MIN_BYTES).unwrap(), accounts);
    let storage = Storage::new(0, pool, std::slice::from_ref(&volume), 1, LateWrites::new(1));
    (volume, storage)
}

/// Gives a command's data to its job while the volume is offline, and runs the job once the volume is back.
fn run_across_an_outage(op: Op, data: &[u8]) -> (Result<(), Failure>, Vec<u8>) {
    let (volume, mut storage) = ram();
    storage.set_policy(0, Arc::new(Policy { awaited: true, ..Policy::default() }));
    let replace = |storage: &mut Storage, volume| {
        storage.replace(0, volume, false);
        assert_eq!(storage.take_replaced(), Some(0));
    };
    let owner = Owner { handle: storage.handle(0, 0), payer: Payer::default() };
    let mut job = Job::new(op, 0, None).timed_from(storage.now());

    let mut fetches = Vec::new();
    while let Step::Fetch(fetch) = job.step(&mut storage, owner) {
        fetches.push(fetch);
    }
    assert_eq!(fetches.len(), data.len().div_ceil(wide(CHUNK_BYTES)));
    replace(&mut storage, Arc::new(Volume::offline(volume.info)));
    for Fetch { offset, len, mut buffer } in fetches {
        buffer.bytes_mut()[..wide(len)].copy_from_slice(&data[wide(offset)..][..wide(len)]);
        job.fetched(&mut storage, owner, buffer);
    }
    assert!(matches!(job.step(&mut storage, owner), Step::Wait) && job.is_held());
    replace(&mut storage, volume.clone());

    let result = loop {
        if let Step::Done(result) = job.step(&mut storage, owner) {
            break result;
        }
        let (_, event) = storage.next_event().unwrap();
        job.handle(&mut storage, event);
    };
    let mut stored = vec![0xff; data.len()];
    assert!(volume.dispatch.memory().unwrap().try_read(0, &mut stored));
    (result, stored)
}

#[test]
fn data_that_comes_during_an_outage_is_written_or_compared_afterwards() {
    let block = vec![7; 512];
    for op in [
        Op::Write { offset: 0, len: 512, fua: false },
        Op::Or { offset: 0, len: 512, fua: false },
        Op::Compare { offset: 0, len: 512, write_first: true },
    ] {
        assert_eq!(run_across_an_outage(op, &block), (Ok(()), block.clone()), "{op:?}");
    }
    let compare = Op::Compare { offset: 0, len: 512, write_first: false };
    assert_eq!(run_across_an_outage(compare, &block), (Err(Failure::Miscompare { at: 0 }), vec![0; 512]));
}

#[test]
fn a_whole_window_that_comes_during_an_outage_is_written_afterwards() {
    let len = 2 * CHUNK_BYTES + 512;
    let data = Vec::from_iter((0..len).map(|at| (at % 251) as u8));
    assert!(run_across_an_outage(Op::Write { offset: 0, len, fua: false }, &data) == (Ok(()), data));
}

#[test]
fn an_old_write_that_waits_for_a_loan_does_not_land_on_a_newer_one() {
    let at = |millis| Time::ZERO + Duration::from_millis(millis);
    let op = Op::Write { offset: 0, len: 512, fua: false };
    let overtaken = (Err(Failure::Overtaken), 2);
    // It is late when it meets the loan, it grows old behind the loan, or its host cannot have given it up.
    for (meets_loan, newer_comes, expected) in [(900, 900, overtaken), (1, 2000, overtaken), (1, 2, (Ok(()), 1))] {
        let (volume, mut storage) = ram();
        let memory = volume.dispatch.memory().unwrap();
        let owner = Owner { handle: storage.handle(0, 0), payer: Payer::default() };
        let mut job = Job::new(op, 0, None).timed_from(at(0));
        let Step::Fetch(Fetch { mut buffer, .. }) = job.step(&mut storage, owner) else { panic!("no fetch") };
        buffer.bytes_mut().fill(1);

        storage.begin_turn(at(meets_loan));
        job.watch_if_late(&mut storage, owner.handle);
        let loan = memory.try_lend(0, 512, storage.now()).unwrap();
        job.fetched(&mut storage, owner, buffer);
        assert!(matches!(job.step(&mut storage, owner), Step::Wait));
        drop(loan);
        storage.begin_turn(at(newer_comes));
        assert!(storage.at_once(Payer { connection: 1, ..owner.payer }, 0, op, Some(&[2; 512])).is_some());

        storage.dispatch(&mut Uring::new(1).unwrap());
        let (_, event) = storage.next_event().unwrap();
        job.handle(&mut storage, event);
        let Step::Done(result) = job.step(&mut storage, owner) else { panic!("not done") };
        let mut stored = [0; 512];
        assert!(memory.try_read(0, &mut stored));
        assert_eq!((result, stored[0]), expected, "{meets_loan} {newer_comes}");
    }
}

#[test]
fn more_of_a_write_is_coming_only_while_its_peer_can_send_it() {
    let (_, mut storage) = ram();
    let owner = Owner { handle: storage.handle(0, 0), payer: Payer::default() };
    let mut job = Job::new(Op::Write { offset: 0, len: 3 * CHUNK_BYTES, fua: false }, 0, None);
    let fetch = |job: &mut Job, storage: &mut Storage| match job.step(storage, owner) {
        Step::Fetch(fetch) => fetch.buffer,
        _ => panic!("no fetch"),
    };

    let unasked = fetch(&mut job, &mut storage);
    job.fetched_part(&mut storage, owner, unasked, 4096);
    assert!(job.is_more_coming());

    let [first, second] = [(); 2].map(|()| fetch(&mut job, &mut storage));
    job.fetched(&mut storage, owner, first);
    assert!(job.is_more_coming());
    // The rest has no buffer yet, and may need this one.
    job.fetched(&mut storage, owner, second);
    assert!(!job.is_more_coming());
}
