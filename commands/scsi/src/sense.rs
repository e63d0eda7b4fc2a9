//! How a command ended, and sense data (SPC-4, 4.5).

use tiderace_bdev::Failure;
use zerocopy::FromZeros;

use crate::reply::length;
use crate::wire::sense::sense_key::{
    ABORTED_COMMAND, COPY_ABORTED, DATA_PROTECT, HARDWARE_ERROR, ILLEGAL_REQUEST, MEDIUM_ERROR, MISCOMPARE, NO_SENSE,
    NOT_READY, UNIT_ATTENTION,
};
use crate::wire::sense::{DescriptorSense, FixedSense, status};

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
            Self::Good => status::GOOD,
            Self::CheckCondition(_) => status::CHECK_CONDITION,
            Self::Busy => status::BUSY,
            Self::ReservationConflict => status::RESERVATION_CONFLICT,
            Self::TaskSetFull => status::TASK_SET_FULL,
            Self::TaskAborted => status::TASK_ABORTED,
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
    /// The additional sense code, and its qualifier.
    asc: u8,
    ascq: u8,
    detail: Detail,
}

impl Sense {
    pub const NONE: Self = Self::new(NO_SENSE, 0x00, 0x00);
    /// "Logical unit not ready, cause not reportable", which makes multipath hosts try another path.
    pub const OFFLINE: Self = Self::new(NOT_READY, 0x04, 0x00);
    /// Linux and FreeBSD wait for such a unit.
    pub const BECOMING_READY: Self = Self::new(NOT_READY, 0x04, 0x01);
    pub const TARGET_PORT_IN_STANDBY: Self = Self::new(NOT_READY, 0x04, 0x0b);
    pub const TARGET_PORT_UNAVAILABLE: Self = Self::new(NOT_READY, 0x04, 0x0c);
    pub const INTERNAL_TARGET_FAILURE: Self = Self::new(HARDWARE_ERROR, 0x44, 0x00);
    pub const SELF_TEST_FAILED: Self = Self::new(HARDWARE_ERROR, 0x3e, 0x03);
    pub const WRITE_ERROR: Self = Self::new(MEDIUM_ERROR, 0x0c, 0x00);
    pub const READ_ERROR: Self = Self::new(MEDIUM_ERROR, 0x11, 0x00);
    /// The transport's buffer does not suit the CDB.
    pub const INVALID_FIELD_IN_COMMAND_UNIT: Self = Self::new(ILLEGAL_REQUEST, 0x0e, 0x03);
    pub const PARAMETER_LIST_LENGTH_ERROR: Self = Self::new(ILLEGAL_REQUEST, 0x1a, 0x00);
    pub const INVALID_OPCODE: Self = Self::new(ILLEGAL_REQUEST, 0x20, 0x00);
    pub const LBA_OUT_OF_RANGE: Self = Self::new(ILLEGAL_REQUEST, 0x21, 0x00);
    const INVALID_FIELD_IN_CDB: Self = Self::new(ILLEGAL_REQUEST, 0x24, 0x00);
    pub const LUN_NOT_SUPPORTED: Self = Self::new(ILLEGAL_REQUEST, 0x25, 0x00);
    pub const INVALID_FIELD_IN_PARAMETER_LIST: Self = Self::new(ILLEGAL_REQUEST, 0x26, 0x00);
    pub const INVALID_RELEASE: Self = Self::new(ILLEGAL_REQUEST, 0x26, 0x04);
    pub const INVALID_TASK_ATTRIBUTE: Self = Self::new(ILLEGAL_REQUEST, 0x49, 0x00);
    pub const INSUFFICIENT_REGISTRATION_RESOURCES: Self = Self::new(ILLEGAL_REQUEST, 0x55, 0x04);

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
    pub const RESERVATION_INFORMATION_LOST: Self = Self::new(DATA_PROTECT, 0x44, 0x01);
    const MISCOMPARE_DURING_VERIFY: Self = Self::new(MISCOMPARE, 0x1d, 0x00);

    /// Some of the command's data went missing on its way, so the host may try again.
    pub const PROTOCOL_SERVICE_CRC_ERROR: Self = Self::new(ABORTED_COMMAND, 0x47, 0x05);

    const fn new(key: u8, asc: u8, ascq: u8) -> Self {
        Self { key, asc, ascq, detail: Detail::None }
    }

    /// INVALID FIELD IN CDB, for the field at this offset.
    #[inline]
    pub(crate) fn invalid_field(offset: usize) -> Self {
        Self { detail: Detail::CdbByte(u8::try_from(offset).unwrap_or(u8::MAX)), ..Self::INVALID_FIELD_IN_CDB }
    }

    pub fn fixed_format(self) -> FixedSense {
        let mut data = FixedSense {
            response_code: FixedSense::CURRENT,
            sense_key: self.key,
            additional_sense_length: length(FixedSense::COUNTED_BYTES),
            additional_sense_code: self.asc,
            additional_sense_code_qualifier: self.ascq,
            ..FixedSense::new_zeroed()
        };
        match self.detail {
            Detail::None => {}
            Detail::CdbByte(offset) => {
                data.field_pointer_flags = FixedSense::SKSV | FixedSense::IN_CDB;
                data.field_pointer.set(offset.into());
            }
            Detail::Information(value) => {
                data.response_code |= FixedSense::VALID;
                data.information.set(value);
            }
        }
        data
    }

    pub(crate) fn descriptor_format(self) -> DescriptorSense {
        DescriptorSense {
            response_code: DescriptorSense::CURRENT,
            sense_key: self.key,
            additional_sense_code: self.asc,
            additional_sense_code_qualifier: self.ascq,
            ..DescriptorSense::new_zeroed()
        }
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
            Failure::Miscompare { at } => Sense { detail: Detail::Information(at), ..Sense::MISCOMPARE_DURING_VERIFY },
            Failure::ReservationsLost => Sense::RESERVATION_INFORMATION_LOST,
            Failure::InvalidRequest => Sense::INVALID_FIELD_IN_PARAMETER_LIST,
            Failure::InvalidRelease => Sense::INVALID_RELEASE,
            Failure::TooManyRegistrations => Sense::INSUFFICIENT_REGISTRATION_RESOURCES,
            Failure::NotSaved => Sense::INTERNAL_TARGET_FAILURE,
            Failure::PathStandby => Sense::TARGET_PORT_IN_STANDBY,
            Failure::PathUnavailable => Sense::TARGET_PORT_UNAVAILABLE,
        })
    }
}
