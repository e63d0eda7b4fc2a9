//! The files of the state folder and of pools. Each input is tried as each kind.

use tiderace_bdev::Identity;
use tiderace_engine::numbers::History;
use tiderace_engine::pools::Record;
use tiderace_engine::state::{PooledDisks, State, decode_reservations, encode_reservations};

use super::assert_is_one_plain_line;

const VOLUME: Identity = Identity([7; 16]);

pub fn samples() -> Vec<Vec<u8>> {
    let reservations = include_str!("../../../../engine/src/state/reservations1.json");
    let all = [
        include_str!("../../../../engine/src/state/version1.json"),
        include_str!("../../../../engine/src/state/version2.json"),
        include_str!("../../../../engine/src/state/pools3.json"),
        include_str!("../../../../engine/src/numbers/version1.json"),
        include_str!("../../../fixtures/pools-1/state/pools.json"),
        include_str!("../../../fixtures/pools-1/fast/a@good/volume.json"),
        reservations,
    ];
    all.into_iter().chain(reservations.lines().last()).map(Vec::from).collect()
}

fn holds_reservations(file: &[u8]) -> bool {
    let Ok(all) = decode_reservations(VOLUME, file, "boot") else { return false };
    let saved = encode_reservations(VOLUME, &all, "boot");
    assert_eq!(decode_reservations(VOLUME, &saved, "boot"), Ok(all));
    true
}

pub fn run(input: &[u8]) -> bool {
    let header = format!("{{\"version\":1,\"crc32c\":{}}}\n", crc32c::crc32c(input.trim_ascii_end()));
    let folder = tempfile::tempdir().expect("a folder");
    std::fs::write(folder.path().join("state.json"), input).expect("a file");
    let is_state = State::open(folder.path()).map_err(assert_is_one_plain_line).is_ok();
    std::fs::rename(folder.path().join("state.json"), folder.path().join("pools.json")).expect("a rename");
    is_state
        | PooledDisks::read(folder.path()).map_err(assert_is_one_plain_line).is_ok()
        | Record::decode(input).is_ok()
        | History::decode(input).is_ok_and(|history| History::decode(&history.encode()).is_ok())
        | holds_reservations(input)
        | holds_reservations(&[header.as_bytes(), input].concat())
}
