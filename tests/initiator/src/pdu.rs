//! Raw PDUs (RFC 7143, section 11). Nothing here refuses a wrong value, so that tests can send one.

use crate::cdb::Cdb;

pub const HEADER_BYTES: usize = 48;
/// In a task or transfer tag: none.
pub const NO_TAG: u32 = u32::MAX;

pub mod opcode {
    pub const NOP_OUT: u8 = 0x00;
    pub const COMMAND: u8 = 0x01;
    pub const MANAGEMENT: u8 = 0x02;
    pub const LOGIN: u8 = 0x03;
    pub const TEXT: u8 = 0x04;
    pub const DATA_OUT: u8 = 0x05;
    pub const LOGOUT: u8 = 0x06;
    pub const NOP_IN: u8 = 0x20;
    pub const RESPONSE: u8 = 0x21;
    pub const MANAGEMENT_RESPONSE: u8 = 0x22;
    pub const LOGIN_RESPONSE: u8 = 0x23;
    pub const TEXT_RESPONSE: u8 = 0x24;
    pub const DATA_IN: u8 = 0x25;
    pub const LOGOUT_RESPONSE: u8 = 0x26;
    pub const R2T: u8 = 0x31;
    pub const ASYNC_MESSAGE: u8 = 0x32;
    pub const REJECT: u8 = 0x3f;
}

/// Bits of byte 1.
pub mod flag {
    pub const FINAL: u8 = 0x80;
    pub const TRANSIT: u8 = 0x80;
    pub const CONTINUE: u8 = 0x40;
    pub const READ: u8 = 0x40;
    pub const WRITE: u8 = 0x20;
    pub const OVERFLOW: u8 = 0x04;
    pub const UNDERFLOW: u8 = 0x02;
    pub const STATUS: u8 = 0x01;
}

/// Offsets of the 32-bit fields.
pub mod field {
    pub const TASK_TAG: usize = 16;
    pub const TRANSFER_TAG: usize = 20;
    pub const EXPECTED_LENGTH: usize = 20;
    pub const REFERENCED_TAG: usize = 20;
    pub const CMD_SN: usize = 24;
    pub const STAT_SN: usize = 24;
    pub const EXP_STAT_SN: usize = 28;
    pub const EXP_CMD_SN: usize = 28;
    pub const MAX_CMD_SN: usize = 32;
    pub const REFERENCED_CMD_SN: usize = 32;
    pub const DATA_SN: usize = 36;
    pub const R2T_SN: usize = 36;
    pub const OFFSET: usize = 40;
    pub const RESIDUAL: usize = 44;
    pub const DESIRED_LENGTH: usize = 44;
}

pub mod stage {
    pub const SECURITY: u8 = 0;
    pub const OPERATIONAL: u8 = 1;
    pub const FULL_FEATURE: u8 = 3;
}

/// Task management functions, and their responses.
pub mod management {
    pub const ABORT_TASK: u8 = 1;
    pub const ABORT_TASK_SET: u8 = 2;
    pub const CLEAR_TASK_SET: u8 = 4;
    pub const LUN_RESET: u8 = 5;
    pub const TARGET_WARM_RESET: u8 = 6;
    pub const TASK_REASSIGN: u8 = 8;

    pub const COMPLETE: u8 = 0;
    pub const NO_SUCH_TASK: u8 = 1;
    pub const NO_SUCH_LUN: u8 = 2;
    pub const NO_REASSIGNMENT: u8 = 4;
    pub const NOT_SUPPORTED: u8 = 5;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pdu {
    pub header: [u8; HEADER_BYTES],
    /// Without padding.
    pub data: Vec<u8>,
}

/// Constructors leave CmdSN and ExpStatSN at zero.
impl Pdu {
    pub fn new(opcode: u8, flags: u8, task_tag: u32) -> Self {
        let mut header = [0; HEADER_BYTES];
        header[..2].copy_from_slice(&[opcode, flags]);
        Self { header, data: Vec::new() }.with(field::TASK_TAG, task_tag)
    }

    /// Asks to go from stage `current` to `next`, or to stay.
    pub fn login(isid: [u8; 6], current: u8, next: Option<u8>, text: &[u8]) -> Self {
        let flags = current << 2 | next.map_or(0, |next| flag::TRANSIT | next);
        let mut pdu = Self::new(opcode::LOGIN, flags, 0).immediate().with_data(text);
        pdu.header[8..14].copy_from_slice(&isid);
        pdu
    }

    pub fn text(task_tag: u32, transfer_tag: u32, text: &[u8]) -> Self {
        Self::new(opcode::TEXT, flag::FINAL, task_tag).with(field::TRANSFER_TAG, transfer_tag).with_data(text)
    }

    pub fn command(task_tag: u32, lun: u16, flags: u8, expected_length: u32, cdb: Cdb) -> Self {
        let mut pdu = Self::new(opcode::COMMAND, flags, task_tag).with(field::EXPECTED_LENGTH, expected_length);
        pdu.header[32..].copy_from_slice(&cdb);
        pdu.with_lun(lun)
    }

    pub fn data_out(task_tag: u32, transfer_tag: u32, data_sn: u32, offset: u32, last: bool, data: &[u8]) -> Self {
        Self::new(opcode::DATA_OUT, if last { flag::FINAL } else { 0 }, task_tag)
            .with(field::TRANSFER_TAG, transfer_tag)
            .with(field::DATA_SN, data_sn)
            .with(field::OFFSET, offset)
            .with_data(data)
    }

    pub fn nop_out(task_tag: u32, transfer_tag: u32) -> Self {
        Self::new(opcode::NOP_OUT, flag::FINAL, task_tag).immediate().with(field::TRANSFER_TAG, transfer_tag)
    }

    /// The answer to a target's NOP-In.
    pub fn ping_reply(ping: &Self) -> Self {
        let mut pdu = Self::nop_out(NO_TAG, ping.get(field::TRANSFER_TAG));
        pdu.header[8..16].copy_from_slice(&ping.header[8..16]);
        pdu
    }

    pub fn management(task_tag: u32, function: u8, lun: u16) -> Self {
        Self::new(opcode::MANAGEMENT, flag::FINAL | function, task_tag)
            .immediate()
            .with_lun(lun)
            .with(field::REFERENCED_TAG, NO_TAG)
    }

    /// Closes the session.
    pub fn logout(task_tag: u32) -> Self {
        Self::new(opcode::LOGOUT, flag::FINAL, task_tag).immediate()
    }

    pub fn immediate(mut self) -> Self {
        self.header[0] |= 0x40;
        self
    }

    pub fn with(mut self, field: usize, value: u32) -> Self {
        self.header[field..field + 4].copy_from_slice(&value.to_be_bytes());
        self
    }

    /// Peripheral addressing below 256, flat above.
    pub fn with_lun(mut self, lun: u16) -> Self {
        self.header[8..10].copy_from_slice(&if lun < 256 { lun } else { lun | 0x4000 }.to_be_bytes());
        self
    }

    pub fn with_data(mut self, data: &[u8]) -> Self {
        self.header[5..8].copy_from_slice(&to_u32(data.len()).to_be_bytes()[1..]);
        self.data = data.to_vec();
        self
    }

    pub fn opcode(&self) -> u8 {
        self.header[0] & 0x3f
    }

    pub fn is_immediate(&self) -> bool {
        self.header[0] & 0x40 != 0
    }

    pub fn has(&self, flag: u8) -> bool {
        self.header[1] & flag != 0
    }

    pub fn get(&self, field: usize) -> u32 {
        u32::from_be_bytes(std::array::from_fn(|index| self.header[field + index]))
    }

    /// The DataSegmentLength field.
    pub fn data_length(&self) -> usize {
        to_usize(self.get(4) & 0x00ff_ffff)
    }
}

pub(crate) fn to_u32(value: usize) -> u32 {
    u32::try_from(value).expect("iSCSI lengths have 32 bits")
}

pub(crate) fn to_usize(value: u32) -> usize {
    usize::try_from(value).expect("usize has at least 32 bits")
}
