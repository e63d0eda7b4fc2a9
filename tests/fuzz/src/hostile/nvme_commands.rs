//! NVMe commands that are nearly right.

use tiderace_reactor::wide;
use tiderace_sim::Capsule;

use super::MOST_DATA;
use crate::dice::Dice;

pub const ENABLED: u64 = 0x0046_0001;

fn nsid(dice: &mut Dice, usual: u64) -> (usize, u64) {
    (4, dice.mostly(usual, |dice| dice.word().into()))
}

pub fn authentication(sends: bool) -> Capsule {
    Capsule::new(0x7f, &[(4, if sends { 5 } else { 6 }), (41, 0xe9_0101)])
}

pub fn admin(dice: &mut Dice) -> Capsule {
    let usual = dice.pick(&[1, 2, 0, 0xffff_ffff]);
    let nsid = nsid(dice, usual);
    match dice.below(16) {
        0..3 => Capsule::new(0x06, &[nsid, (40, dice.pick(&[0, 1, 2, 3, 5, 6, 8, 0x13]))]).reading(4096),
        3..7 => {
            let (page, last) = (dice.pick(&[1, 2, 3, 4, 5, 0x0c, 0x70, 0x80, 0x8004, 0x010c]), dice.half());
            let fields = [nsid, (40, page), (42, last.into()), (48, dice.number().wrapping_mul(4))];
            Capsule::new(0x02, &fields).reading(4 * (usize::from(last) + 1))
        }
        7..11 => {
            let feature = dice.pick(&[1, 2, 4, 5, 6, 7, 0x0a, 0x0b, 0x0f, 0x81, 0x82, 0x83, 0x306]);
            let fields = [nsid, (40, feature), (44, dice.word().into())];
            Capsule::new(dice.pick(&[0x09, 0x0a]), &fields).reading(if feature == 0x81 { 16 } else { 0 })
        }
        11 => Capsule::new(0x08, &[(40, dice.pick(&[1, 0, 2])), (42, dice.below(24) as u64)]),
        12 => Capsule::new(dice.pick(&[0x0c, 0x18]), &[]),
        13 => Capsule::get_property(dice.pick(&[0, 0x08, 0x14, 0x1c, 0x20])),
        14 => Capsule::configure(dice.pick(&[ENABLED, 0, ENABLED | 1 << 14])),
        _ if dice.one_in(2) => authentication(false).reading(dice.half().into()),
        _ => authentication(true).writing(dice.bytes()),
    }
}

/// Two are a fused pair.
pub fn io(dice: &mut Dice) -> Vec<Capsule> {
    let (usual, block_size) = dice.pick(&[(1, 512), (2, 4096)]);
    let (nsid, first, last) = (nsid(dice, usual), dice.number(), dice.half());
    let blocks = [nsid, (40, first), (48, last.into()), (50, dice.pick(&[0, 0, 0x4000, 0x0200]))];
    let len = (block_size * (usize::from(last) + 1)).min(MOST_DATA);
    let data = vec![dice.pick(&[0, 0x55]); len];
    let list = |dice: &mut Dice, entry: fn(&mut Dice) -> Vec<u64>| {
        let count = dice.pick(&[0, 1, 3]);
        (count, Vec::from_iter((0..=count).flat_map(|_| entry(dice)).flat_map(u64::to_le_bytes)))
    };
    vec![match dice.below(14) {
        0 | 1 => Capsule::new(0x02, &blocks).reading(len),
        2..5 => Capsule::new(dice.pick(&[0x01, 0x01, 0x05]), &blocks).writing(data),
        5 => Capsule::new(dice.pick(&[0x00, 0x08]), &blocks),
        6 => {
            let (last, ranges) = list(dice, |dice| vec![dice.number() << 32, dice.number()]);
            Capsule::new(0x09, &[nsid, (40, last), (44, 4)]).writing(ranges)
        }
        7 => {
            let (last, sources) = list(dice, |dice| vec![0, dice.number(), dice.number(), 0]);
            Capsule::new(0x19, &[nsid, (40, first), (48, last)]).writing(sources)
        }
        8 => Capsule::new(0x0e, &[nsid, (40, last.into()), (44, 1)]).reading(4 * (wide(last.into()) + 1)),
        9..12 => {
            let (opcode, keys) = dice.pick(&[(0x0d, 2), (0x0d, 2), (0x11, 2), (0x15, 1)]);
            let action =
                [(40, dice.pick(&[0, 1, 2, 0x0a])), (41, dice.below(7) as u64), (43, dice.pick(&[0, 0x80, 0xc0]))];
            let keys = (0..keys).flat_map(|_| (dice.below(3) as u64).to_le_bytes()).collect();
            Capsule::new(opcode, &[&[nsid], &action[..]].concat()).writing(keys)
        }
        _ => {
            let half =
                |opcode, place| Capsule::new(opcode, &[&blocks[..], &[(1, place)]].concat()).writing(data.clone());
            let pair = [half(0x05, 1), half(0x01, 2)];
            return pair.into_iter().filter(|_| !dice.one_in(8)).collect();
        }
    }]
}
