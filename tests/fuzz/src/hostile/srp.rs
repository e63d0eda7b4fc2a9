//! The rogue's SRP.

use tiderace_reactor::narrow;
use tiderace_sim::Line;

use super::{Rogue, Script, scsi};
use crate::dice::{Dice, put};

const IMMEDIATE_OFFSET: u8 = 68;
const MOST_IMMEDIATE: usize = 8192;

#[derive(Default)]
pub struct Channels {
    last_tag: u64,
}

/// `data` is empty for a read.
fn segment(rogue: &mut Rogue, line: Line, data: &[u8], len: usize) -> Vec<u8> {
    let (address, key) = rogue.expose(line, data, len);
    [&address.to_be_bytes()[..], &key.to_be_bytes(), &narrow(len).to_be_bytes()].concat()
}

fn describe(rogue: &mut Rogue, line: Line, data: &[u8], len: usize, unit: &mut Vec<u8>) {
    let (shift, count_at) = if data.is_empty() { (0, 7) } else { (4, 6) };
    let format = rogue.dice.pick(&[1, 2, if (1..=MOST_IMMEDIATE).contains(&data.len()) { 3 } else { 1 }]);
    unit[5] = format << shift;
    match format {
        1 => unit.extend(segment(rogue, line, data, len)),
        2 => {
            let mut ends = Vec::from_iter((0..rogue.dice.below(8)).map(|_| len * rogue.dice.below(17) / 16));
            ends.extend([0, len]);
            ends.sort_unstable();
            let part =
                |ends: &[usize]| segment(rogue, line, data.get(ends[0]..ends[1]).unwrap_or(&[]), ends[1] - ends[0]);
            let mut table = Vec::from_iter(ends.windows(2).flat_map(part));
            let listed = table[..table.len().min(16 * rogue.dice.below(12))].to_vec();
            unit[count_at] = (listed.len() / 16).to_le_bytes()[0];
            rogue.dice.garble(&mut table);
            unit.extend([&segment(rogue, line, &table, table.len())[..], &narrow(len).to_be_bytes(), &listed].concat());
        }
        _ => {
            unit.extend(narrow(len).to_be_bytes());
            unit.resize(IMMEDIATE_OFFSET.into(), 0);
            unit.extend(data);
        }
    }
}

impl Script for Channels {
    fn arrive(&mut self, rogue: &mut Rogue) {
        let (name, mut login) = (rogue.dice.mostly("open", |_| "private"), vec![0; 56]);
        let target =
            rogue.world.config().targets.iter().find(|target| target.name == name).map(|target| target.srp_id.0);
        let longest = rogue.dice.mostly(u32::from(IMMEDIATE_OFFSET) + narrow(MOST_IMMEDIATE), Dice::word);
        put(&mut login, 9, [0x06, rogue.dice.pick(&[0x80, 0x81, 0x80, 0x81, 0, 1])]);
        put(&mut login, 12, longest.to_be_bytes());
        login[31] = rogue.dice.pick(&[2, 3, 1]);
        put(&mut login, 32, target.unwrap_or_default().to_be_bytes());
        put(&mut login, 48, rogue.dice.mostly(IMMEDIATE_OFFSET.into(), Dice::half).to_be_bytes());
        rogue.dial(login);
    }

    fn act(&mut self, rogue: &mut Rogue) {
        let Some(line) = rogue.choose_line().map(|index| rogue.lines[index]) else { return };
        self.last_tag += rogue.dice.mostly(1, |_| 0);
        let mut unit = vec![0; 48];
        put(&mut unit, 8, self.last_tag.to_be_bytes());
        match rogue.dice.below(20) {
            0..16 => {
                let command = scsi::draw(&mut rogue.dice);
                (unit[0], unit[29]) = (0x02, rogue.dice.pick(&[0, 0, 0, 1, 2]));
                put(&mut unit, 20, command.lun.to_be_bytes());
                put(&mut unit, 32, command.cdb);
                if let len @ 1.. = command.read_length + command.write_data.len() {
                    describe(rogue, line, &command.write_data, len, &mut unit);
                }
            }
            16..19 => {
                (unit[0], unit[21], unit[30]) =
                    (0x01, rogue.dice.pick(&[0, 1, 2]), rogue.dice.pick(&[1, 1, 2, 4, 8, 0x40]));
                put(&mut unit, 32, self.last_tag.wrapping_sub(rogue.dice.number()).to_be_bytes());
            }
            _ => unit[0] = rogue.dice.pick(&[0x41, 0x42, 0x03, 0x00]),
        }
        // Many at once overrun its credits.
        for _ in 0..=rogue.dice.mostly(0, |dice| if dice.one_in(4) { dice.byte() } else { 1 }) {
            rogue.say(line, unit.clone());
            self.last_tag += 1;
            put(&mut unit, 8, self.last_tag.to_be_bytes());
        }
    }

    fn listen(&mut self, rogue: &mut Rogue) {
        for line in rogue.lines.clone() {
            while let Some(message) = rogue.hear(line) {
                rogue.has_been_served |= message[0] == 0xc1 && message[18] & 1 == 0 && message[19] == 0;
            }
        }
    }
}
