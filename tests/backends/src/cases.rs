//! What is asked of a back end, a function each.

use std::sync::Arc;
use std::time::Duration;

use tiderace_bdev::backends::{DiskOp, Errno};
use tiderace_bdev::{DiscardRange, Failure, Op, Volume};
use tiderace_reactor::{narrow, wide};

use crate::rig::{CORES, Core};
use crate::subject::{Subject, VOLUME_BYTES};

pub(crate) const ALL: [fn(&Subject); 14] = [
    a_new_one_reads_as_zeroes,
    blocks_past_4_gib_are_their_own,
    its_descriptor_lets_an_idle_core_sleep,
    every_core_reads_what_was_written,
    many_requests_at_once_each_end_with_their_own_data,
    blocks_stay_whole_while_cores_race,
    flushes_and_fua_reach_it,
    zeroes_and_discards_clear_their_range_and_no_more,
    growth_keeps_the_data_and_adds_zeroes,
    a_growth_that_fails_changes_nothing,
    no_core_is_left_to_close_an_outgrown_channel,
    an_error_fails_only_its_own_command,
    a_request_that_never_ends_holds_up_only_its_own_blocks,
    it_is_closed_once_the_cores_have_let_go,
];

const KIB: usize = 1024;
const ALL_BYTES: usize = wide(4 << 20);
const _: () = assert!(ALL_BYTES as u64 == VOLUME_BYTES);

/// No byte is zero, and no two sectors or seeds are alike.
fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let byte = |index: usize| (index % 251 + index / 512 * 7 + seed * 13) % 255 + 1;
    (0..len).map(|index| u8::try_from(byte(index)).expect("it is below 256")).collect()
}

fn cores(volume: &Arc<Volume>) -> [Core; CORES] {
    std::array::from_fn(|index| Core::new(index, volume))
}

/// Writes all of the volume, and gives what it then holds.
fn fill(core: &mut Core) -> Vec<u8> {
    let contents = pattern(0, ALL_BYTES);
    core.write(0, &contents);
    contents
}

/// Its core's buffers hold other data, which a read that skips a hole would show.
fn a_new_one_reads_as_zeroes(subject: &Subject) {
    for volume in subject.volumes(512) {
        let mut core = Core::new(0, &volume);
        let half = ALL_BYTES / 2;
        core.write(0, &pattern(1, half));
        subject.assert_holds(&core.read(half as u64, half), &vec![0; half], "blocks that were never written");
    }
}

fn blocks_past_4_gib_are_their_own(subject: &Subject) {
    const FAR: u64 = 1 << 32;
    if !subject.may_be_large {
        return;
    }
    let volume = Arc::new(subject.volume(512).grown(FAR + VOLUME_BYTES).expect("it grows past 4 GiB"));
    let mut core = Core::new(0, &volume);
    let contents = fill(&mut core);
    let mut data = pattern(1, 8 * KIB);
    core.write(FAR, &data);
    core.run(Op::Zero { offset: FAR, len: 512, deallocate: false }, &[]).expect("zeroes are written");
    data[..512].fill(0);
    subject.assert_holds(&core.read(FAR, data.len()), &data, "blocks past 4 GiB");
    subject.assert_holds(&core.read(0, ALL_BYTES), &contents, "the first blocks, after writes past 4 GiB");
}

/// A held request keeps the core polling, while the back end itself has none.
fn its_descriptor_lets_an_idle_core_sleep(subject: &Subject) {
    let (volume, faults) = subject.faulty_volume(512);
    let mut core = Core::new(0, &volume);
    core.write(0, &pattern(1, 512));
    faults.plan().holds_next = true;
    core.start_read(0, 512);
    core.run_until("its descriptor stays readable after `poll` has given `None`", |_| !faults.plan().stays_readable);
}

fn every_core_reads_what_was_written(subject: &Subject) {
    for block_size in [512, 4096] {
        for volume in subject.volumes(block_size) {
            let [mut writer, mut reader] = cores(&volume);
            let mut contents = fill(&mut writer);
            let block = wide(block_size);
            let ranges = [(0, block), (ALL_BYTES - block, block), (3 * block, 5 * block), (125 * block, 300 * KIB)];
            for (seed, (offset, len)) in (1..).zip(ranges) {
                let data = pattern(seed, len);
                writer.write(offset as u64, &data);
                subject.assert_holds(&reader.read(offset as u64, len), &data, "a write, as another core reads it");
                contents[offset..][..len].copy_from_slice(&data);
            }
            subject.assert_holds(&writer.read(0, ALL_BYTES), &contents, "the blocks around the writes");
            assert_eq!([writer.buffers_in_use(), reader.buffers_in_use()], [0, 0]);
        }
    }
}

fn many_requests_at_once_each_end_with_their_own_data(subject: &Subject) {
    const COMMANDS: usize = 400;
    for volume in subject.volumes(512) {
        let mut core = Core::new(0, &volume);
        let offset = |number: usize| (number * 8 * KIB) as u64;
        let writes =
            Vec::from_iter((0..COMMANDS).map(|number| core.start_write(offset(number), &pattern(number, 4 * KIB))));
        for write in writes {
            core.finish(write).expect("a write succeeds");
        }
        let reads = Vec::from_iter((0..COMMANDS).map(|number| core.start_read(offset(number), 4 * KIB)));
        for (number, read) in reads.into_iter().enumerate() {
            let data = core.finish(read).expect("a read succeeds");
            subject.assert_holds(&data, &pattern(number, 4 * KIB), "one of many reads");
        }
        assert_eq!(core.buffers_in_use(), 0);
    }
}

/// Each core overwrites and reads the same blocks, and counts up another by compare-and-write.
fn blocks_stay_whole_while_cores_race(subject: &Subject) {
    const ROUNDS: u8 = 100;
    const BLOCK: usize = 4 * KIB;
    const COUNTER_AT: u64 = 1 << 20;
    let race = |core: &mut Core, mark: u8| {
        for round in 0..ROUNDS {
            core.write(0, &[mark + round; 16 * BLOCK]);
            for block in core.read(0, 16 * BLOCK).chunks(BLOCK) {
                assert!(block.iter().all(|&byte| byte == block[0]), "{}: a block is torn", subject.driver.name);
            }
            loop {
                let count = core.read(COUNTER_AT, BLOCK)[0];
                let old_and_new = [[count; BLOCK], [count + 1; BLOCK]].concat();
                match core.run(Op::CompareAndWrite { offset: COUNTER_AT, len: narrow(BLOCK), fua: false }, &old_and_new)
                {
                    Ok(_) => break,
                    Err(failure) => assert_eq!(failure, Failure::Miscompare { at: 0 }),
                }
            }
        }
    };
    for volume in subject.volumes(narrow(BLOCK)) {
        Core::new(0, &volume).write(COUNTER_AT, &[0; BLOCK]);
        std::thread::scope(|scope| {
            scope.spawn(|| race(&mut Core::new(0, &volume), 1));
            scope.spawn(|| race(&mut Core::new(1, &volume), 1 + ROUNDS));
        });
        subject.assert_holds(&Core::new(0, &volume).read(COUNTER_AT, BLOCK), &[2 * ROUNDS; BLOCK], "the count");
    }
}

fn flushes_and_fua_reach_it(subject: &Subject) {
    let data = pattern(1, 4 * KIB);
    let fua_write = Op::Write { offset: 0, len: narrow(data.len()), fua: true };
    for volume in subject.volumes(512) {
        let [mut writer, mut flusher] = cores(&volume);
        writer.run(fua_write, &data).expect("a write with FUA succeeds");
        writer.write(4096, &data);
        flusher.run(Op::Flush, &[]).expect("a flush succeeds");
        assert!(!volume.has_unflushed_writes());
        subject.assert_holds(&flusher.read(0, 8 * KIB), &data.repeat(2), "what was flushed");
    }

    let (volume, faults) = subject.faulty_volume(512);
    let mut core = Core::new(0, &volume);
    core.run(fua_write, &data).expect("a write with FUA succeeds");
    core.run(Op::Flush, &[]).expect("a flush succeeds");
    let write = |fua| DiskOp::Write { offset: 0, skip: 0, len: narrow(data.len()), fua };
    if volume.backend().expect("it is online").capabilities().fua {
        assert_eq!(faults.plan().seen, [write(true), DiskOp::Flush]);
    } else {
        assert_eq!(faults.plan().seen, [write(false), DiskOp::Flush, DiskOp::Flush]);
    }
}

fn zeroes_and_discards_clear_their_range_and_no_more(subject: &Subject) {
    for volume in subject.volumes(512) {
        let [mut writer, mut reader] = cores(&volume);
        let mut contents = fill(&mut writer);
        for (offset, len) in [(512, 512), (60 * KIB + 512, 700 * KIB), (ALL_BYTES - 512, 512)] {
            let zero = Op::Zero { offset: offset as u64, len: len as u64, deallocate: false };
            writer.run(zero, &[]).expect("zeroes are written");
            contents[offset..][..len].fill(0);
        }
        // Hosts send no discard to a volume that does not offer it.
        if volume.info.can_discard {
            let mut list = [0; 32];
            for (index, (offset, len)) in [(1024 * KIB + 512, 1024), (2048 * KIB, 1024 * KIB)].into_iter().enumerate() {
                DiscardRange { offset: offset as u64, len: len as u64 }.store(&mut list, index);
                contents[offset..][..len].fill(0);
            }
            writer.run(Op::Discard { ranges: 2 }, &list).expect("a discard succeeds");
        }
        subject.assert_holds(&reader.read(0, ALL_BYTES), &contents, "zeroed and discarded blocks, and those around");

        let mut offset = 0;
        while offset < ALL_BYTES {
            let extent = volume.extent(offset as u64);
            let len = usize::try_from(extent.bytes).expect("it lies inside the volume");
            assert!(len > 0, "an extent is empty");
            let has_data = subject.stores_data && contents[offset..][..len].iter().any(|&byte| byte != 0);
            assert!(
                extent.allocated || !has_data,
                "{}: data after byte {offset} is called a hole",
                subject.driver.name
            );
            offset += len;
        }
    }
}

/// One core has requests under way, and takes the new size later than the other.
fn growth_keeps_the_data_and_adds_zeroes(subject: &Subject) {
    for volume in subject.volumes(512) {
        let [mut early, mut late] = cores(&volume);
        let mut contents = fill(&mut early);
        let data = pattern(1, 512 * KIB);
        let under_way = late.start_write(0, &data);
        late.turn();

        let grown = Arc::new(volume.grown(2 * VOLUME_BYTES).expect("it grows"));
        assert!(grown.info.geometry.bytes() >= 2 * VOLUME_BYTES && grown.shares_data_with(&volume));
        early.storage.reshape(0, grown.clone());
        subject.assert_holds(&early.read(VOLUME_BYTES, ALL_BYTES), &vec![0; ALL_BYTES], "the new blocks");
        late.storage.reshape(0, grown.clone());
        let across_the_old_end = late.start_write(VOLUME_BYTES - 4096, &data);
        for write in [under_way, across_the_old_end] {
            late.finish(write).expect("a write succeeds");
        }

        contents.resize(2 * ALL_BYTES, 0);
        contents[..data.len()].copy_from_slice(&data);
        contents[ALL_BYTES - 4096..][..data.len()].copy_from_slice(&data);
        subject.assert_holds(&early.read(0, 2 * ALL_BYTES), &contents, "the grown volume");
    }
}

fn no_core_is_left_to_close_an_outgrown_channel(subject: &Subject) {
    let (volume, faults) = subject.faulty_volume(512);
    let mut core = Core::new(0, &volume);
    core.read(0, 512);
    let grown = Arc::new(volume.grown(2 * VOLUME_BYTES).expect("it grows"));
    core.storage.reshape(0, grown.clone());
    drop(volume);
    core.read(VOLUME_BYTES, 512);
    drop(core);
    assert_eq!(faults.plan().closed_channels, 0);
    drop(grown);
    assert_eq!(faults.plan().closed_channels, 2 * CORES);
}

/// A thin back end may really take this size.
fn a_growth_that_fails_changes_nothing(subject: &Subject) {
    const HUGE: u64 = 1 << 60;
    let volume = subject.volume(512);
    let mut core = Core::new(0, &volume);
    let contents = fill(&mut core);
    match volume.grown(HUGE) {
        Ok(grown) => {
            core.storage.reshape(0, Arc::new(grown));
            subject.assert_holds(&core.read(HUGE - 512, 512), &[0; 512], "the last of the new blocks");
        }
        Err(_) => assert!(volume.backend().expect("it is online").bytes() < HUGE),
    }
    subject.assert_holds(&core.read(0, ALL_BYTES), &contents, "the old blocks");
}

fn an_error_fails_only_its_own_command(subject: &Subject) {
    let (volume, faults) = subject.faulty_volume(512);
    let [mut core, mut other] = cores(&volume);
    let contents = fill(&mut core);
    let read = Op::Read { offset: 0, len: 512, flush_first: false };
    let write = Op::Write { offset: 0, len: 512, fua: false };
    for (op, errno, failure) in [
        (read, Errno::IO, Failure::Read),
        (write, Errno::IO, Failure::Write),
        (write, Errno::NOSPC, Failure::NoSpace),
        (write, Errno::ROFS, Failure::WriteProtected),
        (read, Errno::NODEV, Failure::Offline),
    ] {
        faults.plan().errors.push_back(errno);
        assert_eq!(core.run(op, &[0; 512]).err(), Some(failure));
    }
    faults.plan().errors.extend([Errno::AGAIN, Errno::INTR]);
    subject.assert_holds(&core.read(0, ALL_BYTES), &contents, "a read that was tried again, after failed writes");

    // What a failed flush has lost stays lost, on every core.
    faults.plan().errors.push_back(Errno::IO);
    assert_eq!(core.run(Op::Flush, &[]), Err(Failure::Write));
    assert_eq!(other.run(Op::Flush, &[]), Err(Failure::Write));
    assert_eq!([core.buffers_in_use(), other.buffers_in_use()], [0, 0]);
}

/// A host gives up on a write, and sends another to the same blocks by another core.
fn a_request_that_never_ends_holds_up_only_its_own_blocks(subject: &Subject) {
    const ELSEWHERE: u64 = 1 << 20;
    let (volume, faults) = subject.faulty_volume(512);
    let [mut first, mut second] = cores(&volume);
    faults.plan().holds_next = true;
    let stuck = first.start_write(0, &pattern(1, 4 * KIB));
    first.turn();
    first.skip(Duration::from_secs(2));
    first.turn();
    assert!(first.storage.is_stuck(0));
    first.abort(stuck);

    let newer = pattern(2, 4 * KIB);
    let retry = second.start_write(0, &newer);
    for core in [&mut first, &mut second] {
        core.write(ELSEWHERE, &newer);
        subject.assert_holds(&core.read(ELSEWHERE, newer.len()), &newer, "blocks beside a stuck request");
    }
    assert!(!second.has_ended(retry), "a newer write has passed one that may yet land");
    assert_eq!(first.buffers_in_use(), 1, "the stuck request keeps its buffer");

    faults.plan().releases = true;
    first.read(ELSEWHERE, 512);
    first.run_until("a request that was held has not ended", |core| core.buffers_in_use() == 0);
    second.finish(retry).expect("the newer write succeeds");
    subject.assert_holds(&first.read(0, newer.len()), &newer, "the blocks of the stuck request");
}

fn it_is_closed_once_the_cores_have_let_go(subject: &Subject) {
    for volume in subject.volumes(512) {
        let backend = Arc::downgrade(volume.backend().expect("it is online"));
        let offline = Arc::new(Volume::offline(volume.info));
        let mut cores = cores(&volume);
        for (index, core) in cores.iter_mut().enumerate() {
            let under_way = core.start_write(index as u64 * 4096, &pattern(index, 4 * KIB));
            core.turn();
            core.storage.replace(0, offline.clone(), true);
            core.run_until("a core has not let go of it", |core| core.storage.take_replaced().is_some());
            core.finish(under_way).expect("a write that was under way succeeds");
            assert_eq!(core.run(Op::Verify { offset: 0, len: 512 }, &[]), Err(Failure::Offline));
        }
        drop(volume);
        assert!(backend.upgrade().is_none(), "{}: a thread or a channel still holds it", subject.driver.name);
    }
}
