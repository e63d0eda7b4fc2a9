use std::sync::atomic::AtomicU32;

use super::table::REGION_BYTES;
use super::*;

#[test]
fn only_overlapping_writes_wait_and_they_go_in_order() {
    let locks = RangeLocks::new(3);
    let stuck = locks.lock_for_write(0, (0..4096).into(), None).unwrap();
    let older = locks.lock_for_write(1, (3584..8192).into(), None).unwrap();
    let newer = locks.lock_for_write(2, (7680..8704).into(), None).unwrap();
    let beside = locks.lock_for_write(2, (8704..9216).into(), None).unwrap();
    assert_eq!([&stuck, &older, &newer, &beside].map(|lock| locks.is_granted(lock)), [true, false, false, true]);
    locks.release(stuck);
    assert!(locks.is_granted(&older) && !locks.is_granted(&newer));
    locks.release(older);
    assert!(locks.is_granted(&newer));
}

#[test]
fn reads_share_their_blocks_and_take_their_turn_among_writes() {
    let locks = RangeLocks::new(2);
    let [first, second] = [0, 1].map(|core| locks.lock_for_read(core, (0..4096).into()).unwrap());
    let write = locks.lock_for_write(1, (512..1024).into(), None).unwrap();
    let [after, beside] = [0..4096, 1024..4096].map(|bytes| locks.lock_for_read(0, bytes.into()).unwrap());
    let all = [&first, &second, &write, &after, &beside];
    assert_eq!(all.map(|lock| locks.is_granted(lock)), [true, true, false, false, true]);
    locks.release(first);
    locks.release(second);
    assert!(locks.is_granted(&write) && !locks.is_granted(&after));
    locks.release(write);
    assert!(locks.is_granted(&after));
}

#[test]
fn a_core_that_has_used_its_slots_takes_none_of_anothers() {
    let locks = RangeLocks::new(2);
    assert_eq!((0..).map_while(|n| locks.lock_for_write(0, (n..n + 1).into(), None)).count(), 128);
    assert!(locks.lock_for_write(1, (500..501).into(), None).is_some());
}

#[test]
fn a_write_that_waits_for_a_slot_keeps_its_place_in_the_order() {
    let locks = RangeLocks::new(2);
    let mut full: Vec<RangeLock> = (0..).map_while(|n| locks.lock_for_write(0, (n..n + 1).into(), None)).collect();
    let number = locks.overflow(0, (1000..1001).into());
    let retry = locks.lock_for_write(1, (1000..1001).into(), None).unwrap();
    assert!(!locks.is_granted(&retry) && full.iter().all(|lock| locks.is_granted(lock)));
    locks.release(full.remove(0));
    let old = locks.lock_for_write(0, (1000..1001).into(), Some(number)).unwrap();
    locks.set_oldest_overflow(0, None);
    assert!(locks.is_granted(&old) && !locks.is_granted(&retry));
    locks.release(old);
    assert!(locks.is_granted(&retry));
}

/// Repeatable, and below `limit`.
fn draw(state: &mut u64, limit: u64) -> u64 {
    *state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
    (*state >> 33) % limit
}

#[test]
fn a_lock_is_granted_exactly_when_no_older_one_conflicts_with_it() {
    const LENGTHS: [u64; 6] = [0, 512, 4096, 40 << 10, 128 << 10, 1 << 20];
    for cores in [1, 3, 70] {
        let locks = RangeLocks::new(cores);
        let mut state = 1;
        // Oldest first.
        let mut held: Vec<(Footprint, RangeLock)> = Vec::new();
        for _ in 0..3000 {
            if draw(&mut state, 400) < held.len() as u64 {
                let position = usize::try_from(draw(&mut state, held.len() as u64)).unwrap();
                locks.release(held.remove(position).1);
            }
            let core = usize::try_from(draw(&mut state, cores as u64)).unwrap();
            let len = LENGTHS[usize::try_from(draw(&mut state, 6)).unwrap()];
            let start = if len == 0 { 0 } else { draw(&mut state, 1 << 18) * 512 };
            let footprint = Footprint { bytes: start..start + len, syncs: len == 0 };
            let lock = if len > 0 && draw(&mut state, 2) == 0 {
                locks.lock_for_read(core, footprint.clone())
            } else {
                locks.lock_for_write(core, footprint.clone(), None)
            };
            held.extend(lock.map(|lock| (footprint, lock)));
            for position in [held.len() / 2, held.len() - 1] {
                let (ours, lock) = &held[position];
                let conflicts = |(its, other): &(Footprint, RangeLock)| {
                    let overlaps = its.bytes.start < ours.bytes.end && ours.bytes.start < its.bytes.end;
                    (overlaps || (its.syncs && ours.syncs)) && !(lock.is_read && other.is_read)
                };
                assert_eq!(locks.is_granted(lock), !held[..position].iter().any(conflicts), "{ours:?}");
            }
        }
        held.into_iter().for_each(|(_, lock)| locks.release(lock));
        assert!(locks.reads.is_clear() && locks.writes.is_clear());
    }
}

#[test]
fn racing_cores_never_hold_a_block_together() {
    const WRITER: u32 = 1 << 16;
    const BLOCK_BYTES: u64 = REGION_BYTES / 2;
    let locks = RangeLocks::new(4);
    let holders: [AtomicU32; 24] = Default::default();
    let race = |core: usize| {
        let mut state = core as u64;
        for _ in 0..5_000 {
            let first = draw(&mut state, 12);
            // Inside one region, across several, and too long to be filed under its regions.
            let end = first + 1 + draw(&mut state, 12);
            let footprint = Footprint::from(first * BLOCK_BYTES..end * BLOCK_BYTES);
            let lock = match draw(&mut state, 3) {
                0 => locks.lock_for_read(core, footprint),
                1 => locks.lock_for_write(core, footprint, None),
                _ => {
                    let number = locks.overflow(core, footprint.clone());
                    let lock = locks.lock_for_write(core, footprint, Some(number));
                    locks.set_oldest_overflow(core, None);
                    lock
                }
            };
            let lock = lock.unwrap();
            while !locks.is_granted(&lock) {
                std::thread::sleep(std::time::Duration::from_micros(1));
            }
            let (weight, tolerated) = if lock.is_read { (1, WRITER - 1) } else { (WRITER, 0) };
            let blocks = &holders[usize::try_from(first).unwrap()..usize::try_from(end).unwrap()];
            let clashes = blocks.iter().filter(|block| block.fetch_add(weight, SeqCst) > tolerated).count();
            if draw(&mut state, 16) == 0 {
                // So that others run while the lock is held, also on one CPU.
                std::thread::sleep(std::time::Duration::from_micros(1));
            }
            blocks.iter().for_each(|block| _ = block.fetch_sub(weight, SeqCst));
            locks.release(lock);
            assert_eq!(clashes, 0);
        }
    };
    std::thread::scope(|scope| {
        for core in 0..4 {
            scope.spawn(move || race(core));
        }
    });
}
