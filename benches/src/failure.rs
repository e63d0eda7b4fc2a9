//! Says in words why a command has failed, and what to do about it.

use std::mem::offset_of;

use tiderace_nvme::Status;
use tiderace_scsi::Sense;
use tiderace_scsi::wire::sense::{DescriptorSense, FixedSense, sense_key, status};

use super::wire::read_padded;

const READ_ONLY: &str = "the disk is write-protected; leave out --writes and --verify, or make it writable";
const NO_SPACE: &str = "the disk has no space left; free some under it, or lower --span";
const BEYOND_THE_END: &str = "the blocks are beyond the end of the disk; check whether it has shrunk";
const RESERVED: &str = "another host has reserved the disk; release its reservation";
const NOT_READY: &str = "the disk is not ready; check that it is online";
const NO_PATH: &str = "this path to the disk is not active; use another of the target's addresses";
const UNREADABLE: &str = "the disk could not be read; check it and the target's log";
const UNWRITABLE: &str = "the disk could not be written; check it and the target's log";
const INTERNAL: &str = "the target had an internal error; check its log";
const REFUSED: &str = "the target does not take this command; check that the URL names a disk, or lower --size";
const ABORTED: &str = "the target aborted the command; check its log";
const UNKNOWN: &str = "the target failed a command; check its log";

const SENSES: &[(Sense, &str)] = &[
    (Sense::LUN_NOT_SUPPORTED, "the target has no such LUN for this host; put another at the end of the URL"),
    (Sense::LBA_OUT_OF_RANGE, BEYOND_THE_END),
    (Sense::WRITE_PROTECTED, READ_ONLY),
    (Sense::SPACE_ALLOCATION_FAILED, NO_SPACE),
    (Sense::TARGET_PORT_IN_STANDBY, NO_PATH),
    (Sense::TARGET_PORT_UNAVAILABLE, NO_PATH),
    (Sense::READ_ERROR, UNREADABLE),
    (Sense::WRITE_ERROR, UNWRITABLE),
];

const NVME_STATUSES: &[(Status, &str)] = &[
    (Status::INVALID_NAMESPACE, "the target has no such namespace for this host; put another at the end of the URL"),
    (Status::OUT_OF_RANGE, BEYOND_THE_END),
    (Status::WRITE_PROTECTED, READ_ONLY),
    (Status::CAPACITY_EXCEEDED, NO_SPACE),
    (Status::RESERVATION_CONFLICT, RESERVED),
    (Status::NOT_READY, NOT_READY),
    (Status::PATH_INACCESSIBLE, NO_PATH),
    (Status::READ_ERROR, UNREADABLE),
    (Status::WRITE_FAULT, UNWRITABLE),
    (Status::INTERNAL_ERROR, INTERNAL),
    (Status::INVALID_OPCODE, REFUSED),
    (Status::INVALID_FIELD, REFUSED),
    (Status::ABORTED, ABORTED),
    (Status::CONNECT_PARAMETER, "the target does not take a name or the queue's size"),
    (Status::CONNECT_HOST, "the target does not allow this host"),
    (Status::CONNECT_BUSY, "the target is busy"),
    (Status::AUTHENTICATION_REQUIRED, "the target wants authentication; allow this host without it"),
];

/// What sense data of either format has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct SenseCode {
    pub key: u8,
    asc: u8,
    ascq: u8,
}

impl SenseCode {
    fn new(key: u8, asc: u8, ascq: u8) -> Self {
        Self { key: key & sense_key::MASK, asc, ascq }
    }

    fn of_fixed(sense: FixedSense) -> Self {
        Self::new(sense.sense_key, sense.additional_sense_code, sense.additional_sense_code_qualifier)
    }

    pub fn parse(sense_data: &[u8]) -> Option<Self> {
        if *sense_data.first()? & !FixedSense::VALID >= DescriptorSense::CURRENT {
            let sense: DescriptorSense = read_padded(sense_data, offset_of!(DescriptorSense, reserved))?;
            return Some(Self::new(
                sense.sense_key,
                sense.additional_sense_code,
                sense.additional_sense_code_qualifier,
            ));
        }
        read_padded(sense_data, offset_of!(FixedSense, field_replaceable_unit_code)).map(Self::of_fixed)
    }

    fn words(self) -> &'static str {
        if let Some((_, words)) = SENSES.iter().find(|(sense, _)| Self::of_fixed(sense.fixed_format()) == self) {
            return words;
        }
        match self.key {
            sense_key::NOT_READY => NOT_READY,
            sense_key::MEDIUM_ERROR => "the disk has failed; check it and the target's log",
            sense_key::HARDWARE_ERROR => INTERNAL,
            sense_key::ILLEGAL_REQUEST => REFUSED,
            sense_key::DATA_PROTECT => READ_ONLY,
            sense_key::ABORTED_COMMAND => ABORTED,
            _ => UNKNOWN,
        }
    }
}

/// The codes follow the words, for a search in another target's manual.
pub(super) fn scsi(status: u8, sense: Option<SenseCode>) -> String {
    if let Some(sense @ SenseCode { key, asc, ascq }) = sense {
        return format!("{} (sense {key:02x}/{asc:02x}/{ascq:02x})", sense.words());
    }
    let words = match status {
        status::RESERVATION_CONFLICT => RESERVED,
        status::TASK_ABORTED => ABORTED,
        status::BUSY | status::TASK_SET_FULL => "the target is busy; check that the disk is online",
        _ => UNKNOWN,
    };
    format!("{words} (SCSI status {status:#04x})")
}

pub(super) fn nvme(code: u16) -> String {
    let words = NVME_STATUSES.iter().find(|(status, _)| status.code() == code).map_or(UNKNOWN, |(_, words)| words);
    format!("{words} (NVMe status {code:#x})")
}

#[test]
fn sense_data_of_both_formats_is_put_in_words() {
    let expected = format!("{NO_SPACE} (sense 07/27/07)");
    let fixed = [0xf0, 0, 0x07, 0, 0, 0, 0, 6, 0, 0, 0, 0, 0x27, 0x07];
    assert_eq!(scsi(status::CHECK_CONDITION, SenseCode::parse(&fixed)), expected);
    assert_eq!(scsi(status::CHECK_CONDITION, SenseCode::parse(&[0x72, 0x07, 0x27, 0x07])), expected);
    assert!(scsi(status::CHECK_CONDITION, SenseCode::parse(&fixed[..13])).starts_with(UNKNOWN));
}
