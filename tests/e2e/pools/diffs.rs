//! Applying a diff's ranges to the older snapshot gives the newer, whatever the hosts have done in between.

use serde_json::json;
use tiderace_test_initiator::{Command, Session, cdb};

use super::{Machine, config, new_host};
use crate::released_names::result_of;
use crate::support::process::finish;
use crate::support::{Disk, KIB, LUN, MIB, Random, Server, assert_same};

const SEEDS: u64 = 6;
const SNAPSHOTS: usize = 5;

/// Writes, discards and zeroings of any alignment. Gives how many bytes they have touched at most.
fn change(host: &mut Session, model: &mut [u8], random: &mut Random) -> usize {
    let mut touched = 0;
    for _ in 0..[0, 1, 5, 60][random.below(4)] {
        let blocks = 1 + [random.below(8), random.below(64), random.below(600)][random.below(3)];
        let first = [random.below(model.len() / 512), model.len() / 512][usize::from(random.below(10) == 0)]
            .min(model.len() / 512 - blocks);
        let (bytes, lba, count) = (&mut model[first * 512..][..blocks * 512], first as u64, blocks.try_into().unwrap());
        touched += bytes.len();
        match random.below(6) {
            0 | 1 => {
                bytes.fill(0);
                host.good(Command::write(LUN, cdb::write_same16(lba, count, random.below(2) == 0), [0; 512]));
                continue;
            }
            // What a file system can compress.
            2 => bytes.fill(random.bytes(1)[0]),
            _ => bytes.copy_from_slice(&random.bytes(bytes.len())),
        }
        host.write_at(lba, bytes);
    }
    touched
}

/// Gives how many bytes the ranges have.
fn check_diff(server: &Server, (from, older): &(String, Vec<u8>), (to, newer): &(String, Vec<u8>)) -> usize {
    let diff = result_of(server, "snapshot.diff", &json!({ "from": from, "to": to }));
    assert_eq!(diff["bytes"], newer.len());
    let (mut patched, mut end, mut total) = (older.clone(), 0, 0);
    for range in diff["ranges"].as_array().unwrap() {
        let [offset, length] = ["offset", "length"].map(|name| usize::try_from(range[name].as_u64().unwrap()).unwrap());
        assert!(offset >= end && length > 0, "{diff}");
        (end, total) = (offset + length, total + length);
        patched.resize(patched.len().max(end), 0);
        patched[offset..end].copy_from_slice(&newer[offset..end]);
    }
    patched.truncate(newer.len());
    assert_same(&patched, newer);
    total
}

/// Gives the volume compressed extents, which direct writes alone do not on every kernel.
fn compress(machine: &Machine, server: &Server, model: &mut [u8]) {
    for (index, byte) in model.iter_mut().enumerate() {
        *byte = (index / 512).to_le_bytes()[0];
    }
    let mut host = new_host(server);
    for (index, bytes) in model.chunks(MIB).enumerate() {
        host.write_at((index * MIB / 512) as u64, bytes);
    }
    let run = |program: &str, words: &[&str]| {
        finish(std::process::Command::new(program).args(words).arg(machine.home.path("fast/v/disk.raw"))).success()
    };
    run("btrfs", &["filesystem", "defragment", "-f", "-czlib"]);
    assert!(run("filefrag", &["-vs"]).contains("encoded"));
}

fn run_seed(machine: &Machine, server: &Server, seed: u64, shares_blocks: bool, compresses: bool) {
    println!("replay this with TIDERACE_SEED={seed}");
    let random = &mut Random::new(seed);
    let mut model = vec![0; 4 * MIB + 512 * random.below(16)];
    server.ask(&format!("volume add v --pool fast --size {} --target disk0 --lun 0", model.len())).success();
    if compresses {
        compress(machine, server, &mut model);
    }
    let mut snapshots: Vec<(String, Vec<u8>)> = Vec::new();
    for number in 0..SNAPSHOTS {
        if random.below(4) == 0 {
            model.resize(model.len() + 512 * (1 + random.below(3000)), 0);
            server.ask(&format!("volume resize v {}", model.len())).success();
        }
        let touched = change(&mut new_host(server), &mut model, random);
        let name = format!("v@{number}");
        let taken = result_of(server, "snapshot.add", &json!({ "names": [name] }));
        assert_eq!(taken["snapshots"][0]["shares_blocks"], shares_blocks);
        assert_same(&machine.home.read(&format!("fast/{name}/disk.raw")), &model);
        snapshots.push((name, model.clone()));
        if let [.., older, newer] = &snapshots[..] {
            // Or naming everything would pass.
            assert!(
                check_diff(server, older, newer) <= 16 * touched + 8 * KIB,
                "it names far more than {touched} bytes"
            );
        }
    }
    for _ in 0..4 {
        check_diff(server, &snapshots[random.below(SNAPSHOTS)], &snapshots[random.below(SNAPSHOTS)]);
    }
    result_of(server, "snapshot.remove", &json!({ "names": Vec::from_iter(snapshots.iter().map(|it| &it.0)) }));
    server.ask("volume remove v --delete --force").success();
}

fn holds_on(kind: &str, compresses: bool) {
    let machine = Machine::new(kind, "");
    if compresses {
        let mut mount = std::process::Command::new("mount");
        finish(mount.args(["-o", "remount,compress-force"]).arg(machine.home.path("fast"))).success();
    }
    let server = machine.serve(&config("1MiB").replace("0 = \"a\", ", ""));
    let only = std::env::var("TIDERACE_SEED").ok().map(|seed| seed.parse::<u64>().unwrap());
    for seed in only.map_or(0..SEEDS, |seed| seed..seed + 1) {
        run_seed(&machine, &server, seed, kind != "ext4", compresses);
    }
}

#[test]
fn on_xfs() {
    holds_on("xfs", false);
}

#[test]
fn on_btrfs() {
    holds_on("btrfs", false);
}

#[test]
fn on_btrfs_with_compression() {
    holds_on("btrfs", true);
}

#[test]
fn on_ext4() {
    holds_on("ext4", false);
}
