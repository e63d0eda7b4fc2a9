//! A connection's sequence numbers, and the checks on those that the target sends.

use crate::Result;
use crate::error::require;
use crate::pdu::{NO_TAG, Pdu, field, flag, opcode};

/// Serial number arithmetic (RFC 1982).
fn at_most(a: u32, b: u32) -> bool {
    b.wrapping_sub(a) < 1 << 31
}

#[derive(Debug)]
pub struct Sequence {
    pub cmd_sn: u32,
    exp_cmd_sn: u32,
    max_cmd_sn: u32,
    /// The first login response chooses where StatSN starts.
    exp_stat_sn: Option<u32>,
}

impl Sequence {
    pub fn new(cmd_sn: u32) -> Self {
        Self { cmd_sn, exp_cmd_sn: cmd_sn, max_cmd_sn: cmd_sn.wrapping_sub(1), exp_stat_sn: None }
    }

    /// How many more commands may be sent.
    pub fn window(&self) -> u32 {
        self.max_cmd_sn.wrapping_add(1).wrapping_sub(self.cmd_sn)
    }

    /// Fills in the numbers without using one up.
    pub fn stamp(&self, pdu: Pdu) -> Pdu {
        let pdu = pdu.with(field::EXP_STAT_SN, self.exp_stat_sn.unwrap_or(0));
        if pdu.opcode() == opcode::DATA_OUT { pdu } else { pdu.with(field::CMD_SN, self.cmd_sn) }
    }

    pub fn observe(&mut self, pdu: &Pdu) -> Result<()> {
        let (exp, max) = (pdu.get(field::EXP_CMD_SN), pdu.get(field::MAX_CMD_SN));
        require!(at_most(self.exp_cmd_sn, exp), "ExpCmdSN went back from {} to {exp}", self.exp_cmd_sn);
        require!(at_most(exp, self.cmd_sn), "ExpCmdSN {exp} is beyond the next CmdSN {}", self.cmd_sn);
        require!(at_most(self.max_cmd_sn, max), "MaxCmdSN went back from {} to {max}", self.max_cmd_sn);
        require!(at_most(exp.wrapping_sub(1), max), "MaxCmdSN {max} is below ExpCmdSN {exp} - 1");
        (self.exp_cmd_sn, self.max_cmd_sn) = (exp, max);

        let advances = match pdu.opcode() {
            // Its StatSN field is reserved.
            opcode::DATA_IN if !pdu.has(flag::STATUS) => return Ok(()),
            opcode::R2T => false,
            opcode::NOP_IN => pdu.get(field::TASK_TAG) != NO_TAG,
            _ => true,
        };
        let stat_sn = pdu.get(field::STAT_SN);
        let expected = self.exp_stat_sn.unwrap_or(stat_sn);
        require!(stat_sn == expected, "StatSN {stat_sn} instead of {expected}, opcode {:#04x}", pdu.opcode());
        self.exp_stat_sn = Some(stat_sn.wrapping_add(advances.into()));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn response(stat_sn: u32, exp_cmd_sn: u32, max_cmd_sn: u32) -> Pdu {
        Pdu::new(opcode::RESPONSE, flag::FINAL, 1)
            .with(field::STAT_SN, stat_sn)
            .with(field::EXP_CMD_SN, exp_cmd_sn)
            .with(field::MAX_CMD_SN, max_cmd_sn)
    }

    #[test]
    fn gaps_and_steps_back_are_violations_across_the_wrap() {
        let after_first = |next: Pdu| {
            let mut sequence = Sequence::new(u32::MAX);
            sequence.observe(&response(u32::MAX, u32::MAX, 6)).unwrap();
            assert_eq!(sequence.window(), 8);
            sequence.observe(&next)
        };
        assert!(after_first(response(0, u32::MAX, 6)).is_ok());
        assert!(after_first(response(1, u32::MAX, 6)).is_err());
        assert!(after_first(response(0, u32::MAX, 5)).is_err());
        assert!(after_first(response(0, 0, 6)).is_err());
        assert!(after_first(response(0, u32::MAX - 1, 6)).is_err());
    }
}
