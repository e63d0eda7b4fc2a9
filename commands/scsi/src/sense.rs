//! How a command ended, and sense data (SPC-4, 4.5).

use tiderace_bdev::Failure;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Good,
    CheckCondition(Sense),
    Busy,
    ReservationConflict,
    TaskSetFull,
    /// By another host's reset or preemption.
    TaskAborted,
}

impl Status {
    #[inline]
    pub fn code(self) -> u8 {
        match self {
            Self::Good => 0x00,
            Self::CheckCondition(_) => 0x02,
            Self::Busy => 0x08,
            Self::ReservationConflict => 0x18,
            Self::TaskSetFull => 0x28,
            Self::TaskAborted => 0x40,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Detail {
    None,
    CdbByte(u8),
    Information(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sense {
    key: u8,
    code: [u8; 2],
    detail: Detail,
}

const NOT_READY: u8 = 0x2;
const MEDIUM_ERROR: u8 = 0x3;
const HARDWARE_ERROR: u8 = 0x4;
const ILLEGAL_REQUEST: u8 = 0x5;
const UNIT_ATTENTION: u8 = 0x6;
const DATA_PROTECT: u8 = 0x7;
const COPY_ABORTED: u8 = 0xa;
const ABORTED_COMMAND: u8 = 0xb;
const MISCOMPARE: u8 = 0xe;

impl Sense {
    pub const FIXED_FORMAT_BYTES: usize = 18;

    pub const NONE: Self = Self::new(0, 0x00, 0x00);
    /// "Logical unit not ready, cause not reportable", which makes multipath hosts try another path.
    pub const OFFLINE: Self = Self::new(NOT_READY, 0x04, 0x00);
    /// Linux and FreeBSD wait for such a unit.
    pub const BECOMING_READY: Self = Self::new(NOT_READY, 0x04, 0x01);
    pub const SELF_TEST_FAILED: Self = Self::new(HARDWARE_ERROR, 0x3e, 0x03);
    pub const WRITE_ERROR: Self = Self::new(MEDIUM_ERROR, 0x0c, 0x00);
    pub const READ_ERROR: Self = Self::new(MEDIUM_ERROR, 0x11, 0x00);
    /// The transport's buffer does not suit the CDB.
    pub const INVALID_FIELD_IN_COMMAND_UNIT: Self = Self::new(ILLEGAL_REQUEST, 0x0e, 0x03);
    pub const PARAMETER_LIST_LENGTH: Self = Self::new(ILLEGAL_REQUEST, 0x1a, 0x00);
    pub const INVALID_OPCODE: Self = Self::new(ILLEGAL_REQUEST, 0x20, 0x00);
    pub const BLOCK_OUT_OF_RANGE: Self = Self::new(ILLEGAL_REQUEST, 0x21, 0x00);
    pub const LUN_NOT_SUPPORTED: Self = Self::new(ILLEGAL_REQUEST, 0x25, 0x00);
    pub const INVALID_PARAMETER: Self = Self::new(ILLEGAL_REQUEST, 0x26, 0x00);
    pub const SAVING_NOT_SUPPORTED: Self = Self::new(ILLEGAL_REQUEST, 0x39, 0x00);
    pub const INVALID_TASK_ATTRIBUTE: Self = Self::new(ILLEGAL_REQUEST, 0x49, 0x00);
    pub const POWER_ON_OR_RESET: Self = Self::new(UNIT_ATTENTION, 0x29, 0x00);
    pub const DEVICE_RESET: Self = Self::new(UNIT_ATTENTION, 0x29, 0x03);
    pub const MODE_PARAMETERS_CHANGED: Self = Self::new(UNIT_ATTENTION, 0x2a, 0x01);
    pub const RESERVATIONS_PREEMPTED: Self = Self::new(UNIT_ATTENTION, 0x2a, 0x03);
    pub const RESERVATIONS_RELEASED: Self = Self::new(UNIT_ATTENTION, 0x2a, 0x04);
    pub const REGISTRATIONS_PREEMPTED: Self = Self::new(UNIT_ATTENTION, 0x2a, 0x05);
    pub const PATHS_CHANGED: Self = Self::new(UNIT_ATTENTION, 0x2a, 0x06);
    pub const CAPACITY_CHANGED: Self = Self::new(UNIT_ATTENTION, 0x2a, 0x09);
    pub const LUNS_CHANGED: Self = Self::new(UNIT_ATTENTION, 0x3f, 0x0e);

    pub const OPERATION_IN_PROGRESS: Self = Self::new(ILLEGAL_REQUEST, 0x00, 0x16);
    pub const COPY_TOO_MANY_UNITS: Self = Self::new(ILLEGAL_REQUEST, 0x26, 0x06);
    pub const COPY_UNIT_TYPE: Self = Self::new(ILLEGAL_REQUEST, 0x26, 0x07);
    pub const COPY_TOO_MANY_SEGMENTS: Self = Self::new(ILLEGAL_REQUEST, 0x26, 0x08);
    pub const COPY_SEGMENT_TYPE: Self = Self::new(ILLEGAL_REQUEST, 0x26, 0x09);
    pub const COPY_INLINE_DATA: Self = Self::new(ILLEGAL_REQUEST, 0x26, 0x0b);
    pub const COPY_ABORTED: Self = Self::new(COPY_ABORTED, 0x00, 0x00);
    pub const COPY_UNIT_UNKNOWN: Self = Self::new(COPY_ABORTED, 0x08, 0x04);
    /// Which makes ESXi copy the data itself.
    pub const COPY_UNIT_UNREACHABLE: Self = Self::new(COPY_ABORTED, 0x0d, 0x02);

    pub const WRITE_PROTECTED: Self = Self::new(DATA_PROTECT, 0x27, 0x00);
    pub const SPACE_ALLOCATION_FAILED: Self = Self::new(DATA_PROTECT, 0x27, 0x07);

    /// Some of the command's data went missing on its way, so the host may try again.
    pub const PROTOCOL_SERVICE_CRC_ERROR: Self = Self::new(ABORTED_COMMAND, 0x47, 0x05);

    const fn new(key: u8, code: u8, qualifier: u8) -> Self {
        Self { key, code: [code, qualifier], detail: Detail::None }
    }

    pub const fn invalid_field(cdb_byte: u8) -> Self {
        Self { detail: Detail::CdbByte(cdb_byte), ..Self::new(ILLEGAL_REQUEST, 0x24, 0x00) }
    }

    pub fn fixed_format(self) -> [u8; 18] {
        let mut data = [0; 18];
        (data[0], data[2], data[7]) = (0x70, self.key, 10);
        data[12..14].copy_from_slice(&self.code);
        match self.detail {
            Detail::None => {}
            Detail::CdbByte(byte) => data[15..].copy_from_slice(&[0xc0, 0, byte]),
            Detail::Information(value) => {
                data[0] |= 0x80;
                data[3..7].copy_from_slice(&value.to_be_bytes());
            }
        }
        data
    }

    pub(crate) fn descriptor_format(self) -> [u8; 8] {
        [0x72, self.key, self.code[0], self.code[1], 0, 0, 0, 0]
    }
}

impl From<Sense> for Status {
    #[inline]
    fn from(sense: Sense) -> Self {
        Self::CheckCondition(sense)
    }
}

impl From<Failure> for Status {
    fn from(failure: Failure) -> Self {
        Self::CheckCondition(match failure {
            Failure::Conflict => return Self::ReservationConflict,
            // The only status that QEMU waits on, too.
            Failure::Busy | Failure::Overtaken | Failure::Awaited => return Self::Busy,
            Failure::Read => Sense::READ_ERROR,
            Failure::Write => Sense::WRITE_ERROR,
            Failure::NoSpace => Sense::SPACE_ALLOCATION_FAILED,
            Failure::WriteProtected => Sense::WRITE_PROTECTED,
            // Which makes a host stop sending them.
            Failure::Unsupported => Sense::INVALID_OPCODE,
            Failure::Offline => Sense::OFFLINE,
            Failure::Miscompare { at } => {
                Sense { detail: Detail::Information(at), ..Sense::new(MISCOMPARE, 0x1d, 0x00) }
            }
            Failure::ReservationsLost => Sense::new(DATA_PROTECT, 0x44, 0x01),
            Failure::InvalidRequest => Sense::INVALID_PARAMETER,
            Failure::InvalidRelease => Sense::new(ILLEGAL_REQUEST, 0x26, 0x04),
            Failure::TooManyRegistrations => Sense::new(ILLEGAL_REQUEST, 0x55, 0x04),
            Failure::NotSaved => Sense::new(HARDWARE_ERROR, 0x44, 0x00),
            Failure::PathStandby => Sense::new(NOT_READY, 0x04, 0x0b),
            Failure::PathUnavailable => Sense::new(NOT_READY, 0x04, 0x0c),
        })
    }
}
