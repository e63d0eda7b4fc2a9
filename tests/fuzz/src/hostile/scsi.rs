//! SCSI commands that are nearly right, with their parameter lists.

use tiderace_bdev::Identity;
use tiderace_test_initiator::Command;

use super::MOST_DATA;
use crate::dice::{Dice, put};

const READS: [u8; 4] = [0x28, 0x88, 0xa8, 0x08];
const WRITES: [u8; 12] = [0x2a, 0x8a, 0xaa, 0x0a, 0x2e, 0x8e, 0xae, 0x2f, 0x8f, 0xaf, 0x8b, 0x89];
const WRITE_SAME: [u8; 2] = [0x41, 0x93];
const WITHOUT_DATA: [u8; 10] = [0x00, 0x35, 0x91, 0x34, 0x90, 0x1b, 0x16, 0x17, 0x56, 0x57];
const QUESTIONS: [u8; 12] = [0x12, 0x03, 0x1a, 0x5a, 0x25, 0x37, 0xb7, 0x5e, 0x84, 0x9e, 0xa0, 0xa3];
/// Service actions and flags.
const SECOND_BYTES: [u8; 10] = [0, 1, 2, 3, 0x08, 0x0a, 0x0c, 0x10, 0x12, 0x18];
const PAGES: [u8; 14] = [0, 1, 2, 0x08, 0x0a, 0x1c, 0x3f, 0x7f, 0x80, 0x83, 0x86, 0xb0, 0xb1, 0xb2];

/// Puts the two numbers where a CDB of this length has its first block and its count.
fn cdb(opcode: u8, second: u8, first: u64, count: u64) -> [u8; 16] {
    let mut cdb = [0; 16];
    put(&mut cdb, 0, [opcode, second]);
    let places = match opcode >> 5 {
        0 => [(2, 2), (4, 1)],
        1 | 2 => [(2, 4), (7, 2)],
        5 => [(2, 4), (6, 4)],
        _ => [(2, 8), (10, 4)],
    };
    for ((at, len), number) in places.into_iter().zip([first, count]) {
        put(&mut cdb, at, &number.to_be_bytes()[8 - len..]);
    }
    cdb
}

fn bytes(count: u64, each: usize) -> usize {
    usize::try_from(count).map_or(MOST_DATA, |count| count.saturating_mul(each).min(MOST_DATA))
}

fn length(list: &[u8]) -> [u8; 2] {
    u16::try_from(list.len()).unwrap_or(u16::MAX).to_be_bytes()
}

fn reservation_list(dice: &mut Dice, action: u8) -> Vec<u8> {
    let keys = [dice.below(3), dice.below(3)].map(|key| (key as u64).to_be_bytes());
    let mut list = [keys.as_flattened(), &[0, dice.pick(&[0, 2, 3]), 0, 1, dice.pick(&[0, 1, 4, 0]), 0, 0, 0]].concat();
    if action == 7 {
        let id = dice.pick(&[&b"\x45\0\0\x18iqn.a,i,0x800000000001\0\0"[..], &[4; 24]]);
        put(&mut list, 20, [[0; 2], length(id)].as_flattened());
        list.extend(id);
    }
    list
}

fn unmap_list(dice: &mut Dice) -> Vec<u8> {
    let range = |dice: &mut Dice| [dice.number(), dice.number() << 32].map(u64::to_be_bytes).concat();
    let ranges = Vec::from_iter((0..dice.below(5)).flat_map(|_| range(dice)));
    [&[0; 2], &length(&ranges)[..], &[0; 4], &ranges].concat()
}

/// It may name any of the volumes, the other host's too.
fn copy_list(dice: &mut Dice) -> Vec<u8> {
    let unit = |dice: &mut Dice| {
        let identity = Identity(dice.pick(&[1, 2, 1, 2, 3, 4u128]).to_be_bytes());
        [&[0xe4, 0, 0, 0, 1, 3, 0, 16], &identity.naa()[..], &[0; 8]].concat()
    };
    let segment = |dice: &mut Dice| {
        let head = [2, 0, 0, 24, 0, dice.pick(&[0, 1]), 0, dice.pick(&[0, 1]), 0, 0];
        [&head[..], &dice.half().to_be_bytes(), &dice.number().to_be_bytes(), &dice.number().to_be_bytes()].concat()
    };
    let units = [unit(dice), unit(dice)].concat();
    let segments = Vec::from_iter((0..=dice.below(3)).flat_map(|_| segment(dice)));
    let head = [dice.pick(&[0, 1]), dice.pick(&[0, 0x18])];
    [&head[..], &length(&units), &[0; 6], &length(&segments), &[0; 4], &units, &segments].concat()
}

fn with_list(dice: &mut Dice) -> ([u8; 16], Vec<u8>) {
    let (opcode, second, mut list) = match dice.below(8) {
        0..4 => {
            let action = dice.pick(&[0, 6, 1, 1, 2, 3, 4, 5, 7, 8]);
            (0x5f, action, reservation_list(dice, action))
        }
        4 => (0x42, 0, unmap_list(dice)),
        5 | 6 => (0x83, 0, copy_list(dice)),
        _ => {
            let (opcode, header) = dice.pick(&[(0x15, 4), (0x55, 8)]);
            (
                opcode,
                0x10,
                [&vec![0; header][..], &[0x0a, 10], &[0; 3].map(|_| dice.pick(&[0, 2, 8, 0x10])), &[0; 7]].concat(),
            )
        }
    };
    dice.garble(&mut list);
    let terms = if opcode == 0x5f { dice.pick(&[1, 3, 5, 6, 7, 8]) << 24 } else { 0 };
    (cdb(opcode, second, terms, list.len() as u64), list)
}

pub fn draw(dice: &mut Dice) -> Command {
    let (lun, block_size) = dice.pick(&[(0, 512), (1, 4096)]);
    let (lun, flags) = (dice.mostly(lun, Dice::half), if dice.one_in(4) { dice.pick(&SECOND_BYTES) } else { 0 });
    let (kind, first, count) = (dice.below(12), dice.number(), dice.number());
    match kind {
        0 | 1 => Command::read(lun, cdb(dice.pick(&READS), flags, first, count), bytes(count, block_size)),
        2..5 => {
            let opcode = dice.pick(&WRITES);
            let len = bytes(count, if opcode == 0x89 { 2 * block_size } else { block_size });
            Command::write(lun, cdb(opcode, flags, first, count), vec![dice.pick(&[0, 0x55]); len])
        }
        5 => Command::write(
            lun,
            cdb(dice.pick(&WRITE_SAME), flags, first, count),
            vec![dice.pick(&[0, 0x55]); block_size],
        ),
        6 => Command::plain(lun, cdb(dice.pick(&WITHOUT_DATA), flags, first, count)),
        7 | 8 => {
            let room = dice.mostly(255, Dice::number);
            let mut cdb = cdb(dice.pick(&QUESTIONS), dice.pick(&SECOND_BYTES), 0, room);
            put(&mut cdb, 2, [dice.pick(&PAGES), if dice.one_in(4) { dice.byte() } else { 0 }]);
            Command::read(lun, cdb, bytes(dice.mostly(room, Dice::number), 1))
        }
        _ => {
            let (cdb, list) = with_list(dice);
            Command::write(lun, cdb, list)
        }
    }
}
