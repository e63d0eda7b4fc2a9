//! One volume, several data cores, several hosts at once, and every byte checked.

use std::collections::BTreeSet;
use std::ops::Range;

use tiderace_test_initiator::{Command, Login, Session, cdb};

use crate::support::{Disk, FILE, KIB, LUN, MIB, RAM, Random, Server, TARGET, assert_same, one_disk};

const CORES: usize = 4;
const HOSTS: usize = 4;
const SMALL_POOL: &str = r#"pool = "1MiB""#;

fn host(index: usize) -> Login {
    Login::normal(&format!("iqn.2026-12.local.test:host{index}"), TARGET)
}

/// Cuts `0..bytes` into pieces of 512 bytes to 2 MiB, small ones as often as large, in random order.
fn pieces(random: &mut Random, bytes: usize) -> Vec<Range<usize>> {
    let mut pieces = Vec::new();
    let mut start = 0;
    while start < bytes {
        let most_blocks = 1 << random.below(13);
        let end = bytes.min(start + 512 * (1 + random.below(most_blocks)));
        pieces.insert(random.below(pieces.len() + 1), start..end);
        start = end;
    }
    pieces
}

fn blocks(base: usize, piece: &Range<usize>) -> (u64, u32) {
    (((base + piece.start) / 512).try_into().unwrap(), (piece.len() / 512).try_into().unwrap())
}

/// Writes `write` and checks `check`, each a byte offset and its contents, with the window kept full.
fn exchange(session: &mut Session, random: &mut Random, write: (usize, &[u8]), check: (usize, &[u8])) {
    let (mut writes, mut reads) = (pieces(random, write.1.len()), pieces(random, check.1.len()));
    let mut expected = Vec::new();
    while !writes.is_empty() || !reads.is_empty() {
        if let Some(piece) = writes.pop() {
            let (lba, count) = blocks(write.0, &piece);
            let command = Command::write(LUN, cdb::write16(lba, count), &write.1[piece]);
            expected.push((session.submit(command).unwrap(), &[][..]));
        }
        if let Some(piece) = reads.pop() {
            let (lba, count) = blocks(check.0, &piece);
            let command = Command::read(LUN, cdb::read16(lba, count), piece.len());
            expected.push((session.submit(command).unwrap(), &check.1[piece]));
        }
    }
    for (tag, data) in expected {
        assert_same(&session.wait(tag).unwrap().good().unwrap(), data);
    }
}

/// In each of three rounds, every host writes one half of its region while it checks what its neighbour
/// wrote to the other half in the round before. Returns what the start of the volume must then hold.
fn run_hosts(sessions: &mut [Session], half: usize, seed: u64) -> Vec<u8> {
    let hosts = sessions.len();
    let mut random = Random::new(seed);
    let mut image = vec![0; hosts * 2 * half];
    for round in 0..3 {
        let written = |host: usize| (2 * host + round % 2) * half;
        let checked = |host: usize| (2 * ((host + 1) % hosts) + (round + 1) % 2) * half;
        for host in 0..hosts {
            image[written(host)..][..half].copy_from_slice(&random.bytes(half));
        }
        std::thread::scope(|scope| {
            for (host, session) in sessions.iter_mut().enumerate() {
                let write = (written(host), &image[written(host)..][..half]);
                let check = (checked(host), &image[checked(host)..][..if round == 0 { 0 } else { half }]);
                let mut random = Random::new(random.below(usize::MAX).try_into().unwrap());
                scope.spawn(move || exchange(session, &mut random, write, check));
            }
        });
    }
    exchange(&mut sessions[0], &mut random, (0, &[]), (0, &image));
    image
}

fn verify_from_every_core(volume: &str, runtime: &str) -> Server {
    let server = Server::start_on_cores(&(one_disk(volume) + runtime), CORES);
    let mut sessions: Vec<_> = (0..2 * HOSTS).map(|index| server.attach_with(&host(index))).collect();
    let image = run_hosts(&mut sessions, 4 * MIB, 1);
    if volume == FILE {
        assert_same(&server.home.read("disk.img"), &image);
    }
    let cores: BTreeSet<_> = server.list("connections").iter().map(|connection| connection["core"].as_u64()).collect();
    assert_eq!(cores.len(), CORES, "the hosts were served by cores {cores:?}");
    drop(sessions);
    server.wait_until_drained();
    server
}

#[test]
fn a_ram_volume_verifies_from_several_cores() {
    verify_from_every_core(RAM, "");
}

#[test]
fn a_file_volume_verifies_from_several_cores() {
    verify_from_every_core(FILE, "");
}

#[test]
fn a_ram_volume_verifies_with_a_pool_far_too_small() {
    verify_from_every_core(RAM, SMALL_POOL);
}

#[test]
fn a_file_volume_verifies_with_a_pool_far_too_small() {
    let server = verify_from_every_core(FILE, SMALL_POOL);
    assert!(server.total("/pool/bytes") <= (CORES * MIB).try_into().unwrap());
    assert!(server.total("/pool/waits") > 0, "the load never had to wait for a buffer");
}

#[test]
fn cores_that_always_poll_verify() {
    let server = Server::start_on_cores(&(one_disk(FILE) + r#"poll = "always""#), 1);
    run_hosts(&mut [server.attach_with(&host(0)), server.attach_with(&host(1))], MIB, 1);
}

/// Each host has another mix of ImmediateData and InitialR2T.
fn verify_every_mix_of_keys(volume: &str) {
    let server = Server::start_on_cores(&(one_disk(volume) + SMALL_POOL), 2);
    let digests = [("None", "None"), ("CRC32C", "None"), ("None", "CRC32C"), ("CRC32C", "CRC32C")];
    // Segment, first burst and burst. The odd ones end segments in the middle of a block.
    let lengths = [(512, 512, 512), (1000, 3 * KIB, 10 * KIB), (8 * KIB, 64 * KIB, 256 * KIB), (MIB, MIB, 8 * MIB)];
    let mixes = digests.iter().flat_map(|digests| lengths.iter().map(move |lengths| (digests, lengths)));
    for (((header, data), (segment, first_burst, burst)), seed) in mixes.zip(0..) {
        println!("digests {header} and {data}, segment {segment}, first burst {first_burst}, burst {burst}");
        let attach = |index: usize| {
            let (immediate, initial_r2t) = (index & 1 == 1, index & 2 == 2);
            let login = host(index)
                .key("ImmediateData", if immediate { "Yes" } else { "No" })
                .key("InitialR2T", if initial_r2t { "Yes" } else { "No" })
                .key("HeaderDigest", header)
                .key("DataDigest", data)
                .key("MaxRecvDataSegmentLength", segment)
                .key("FirstBurstLength", first_burst)
                .key("MaxBurstLength", burst);
            let mut session = server.attach_with(&login);
            let agreed = &mut session.negotiated;
            assert_eq!((agreed.immediate_data, agreed.initial_r2t), (immediate, initial_r2t));
            assert_eq!((agreed.digests.header, agreed.digests.data), (*header != "None", *data != "None"));
            // A sender may always use shorter segments than the receiver allows.
            agreed.send_segment = agreed.send_segment.min(*segment);
            session
        };
        let mut sessions: Vec<_> = (0..HOSTS).map(attach).collect();
        run_hosts(&mut sessions, if *burst == 512 { 128 * KIB } else { MIB }, seed);
    }
    server.wait_until_drained();
}

#[test]
fn a_ram_volume_verifies_under_every_mix_of_keys() {
    verify_every_mix_of_keys(RAM);
}

#[test]
fn a_file_volume_verifies_under_every_mix_of_keys() {
    verify_every_mix_of_keys(FILE);
}

#[test]
fn transfers_of_16_mib_pass_through_a_pool_of_1_mib() {
    for volume in [RAM, FILE] {
        let server = Server::start_on_cores(&(one_disk(volume) + SMALL_POOL), 1);
        server.attach().round_trip(1, 16 * MIB);
        server.attach_with(&host(0).key("DataDigest", "CRC32C")).round_trip(2, 16 * MIB);
    }
}

#[test]
fn a_host_that_stops_reading_does_not_starve_another() {
    let server = Server::start_on_cores(&(one_disk(FILE) + SMALL_POOL), 1);
    let mut stalled = server.attach_with(&host(0));
    for _ in 0..64 {
        stalled.submit(Command::read(LUN, cdb::read16(0, 2048), MIB)).unwrap();
    }
    server.attach_with(&host(1)).round_trip(8192, 4 * MIB);
    // Still attached: the other host did not merely outlast it.
    for _ in 0..64 {
        stalled.wait_any().unwrap().1.good().unwrap();
    }
}

#[test]
fn a_ping_does_not_wait_for_a_backlog_of_reads() {
    let server = Server::ram();
    let mut session = server.attach();
    let reads: Vec<_> =
        (0..32).map(|_| session.submit(Command::read(LUN, cdb::read16(0, 16384), 8 * MIB)).unwrap()).collect();
    session.serve_one(std::time::Instant::now() + tiderace_test_initiator::PATIENCE).unwrap();
    session.ping(b"here").unwrap();
    assert!(reads.iter().any(|&read| session.is_pending(read)));
}

#[test]
fn hosts_that_vanish_under_load_leave_no_buffer_behind() {
    let server = Server::start_on_cores(&(one_disk(FILE) + SMALL_POOL), 2);
    for index in 0..16 {
        let mut session = server.attach_with(&host(index));
        for lba in (0..16).map(|piece| piece * 1024) {
            session.submit(Command::write(LUN, cdb::write16(lba, 1024), vec![7; 512 * KIB])).unwrap();
            session.submit(Command::read(LUN, cdb::read16(lba, 1024), 512 * KIB)).unwrap();
        }
    }
    server.wait_until_drained();
    server.attach().round_trip(0, 4 * MIB);
}
