//! The reservation commands and their data.

use std::mem::offset_of;

use zerocopy::byteorder::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The actions of Reservation Register.
pub mod rrega {
    pub const REGISTER: u8 = 0;
    pub const UNREGISTER: u8 = 1;
    pub const REPLACE: u8 = 2;
}

/// The actions of Reservation Acquire.
pub mod racqa {
    pub const ACQUIRE: u8 = 0;
    pub const PREEMPT: u8 = 1;
    pub const PREEMPT_AND_ABORT: u8 = 2;
}

/// The actions of Reservation Release.
pub mod rrela {
    pub const RELEASE: u8 = 0;
    pub const CLEAR: u8 = 1;
}

/// How a Reservation Register changes whether reservations persist through power loss.
pub mod cptpl {
    pub const NO_CHANGE: u8 = 0;
    pub const CLEAR: u8 = 2;
    pub const SET: u8 = 3;
}

/// NVMe 1.4, "Reservation Register command", "Reservation Acquire command" and "Reservation Release command".
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ReservationCommand {
    /// The action in bits 2:0, and IEKEY in bit 3.
    pub flags: u8,
    /// The reservation type, for Acquire and Release.
    pub rtype: u8,
    pub unused2: u8,
    /// CPTPL in bits 7:6, for Register.
    pub persistence: u8,
}
const _: () = assert!(size_of::<ReservationCommand>() == 4);

impl ReservationCommand {
    /// One of [`rrega`], [`racqa`] or [`rrela`], by the opcode.
    pub fn action(self) -> u8 {
        self.flags & 0x07
    }

    /// Whether the existing key is to be ignored.
    pub fn iekey(self) -> bool {
        self.flags & 0x08 != 0
    }

    pub fn cptpl(self) -> u8 {
        self.persistence >> 6
    }
}

/// NVMe 1.4, "Reservation Register command".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RegisterData {
    /// The current key.
    pub crkey: U64,
    /// The new key.
    pub nrkey: U64,
}
const _: () = assert!(size_of::<RegisterData>() == 16);

/// NVMe 1.4, "Reservation Acquire command".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct AcquireData {
    /// The current key.
    pub crkey: U64,
    /// The key to preempt.
    pub prkey: U64,
}
const _: () = assert!(size_of::<AcquireData>() == 16);

/// NVMe 1.4, "Reservation Release command".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ReleaseData {
    /// The current key.
    pub crkey: U64,
}
const _: () = assert!(size_of::<ReleaseData>() == 8);

/// NVMe 1.4, "Reservation Report command".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ReservationReport {
    /// The number of dwords to transfer, less one.
    pub numd: U32,
    pub flags: U32,
}
const _: () = assert!(size_of::<ReservationReport>() == 8);

impl ReservationReport {
    /// Asks for the extended data structure, which has 128-bit host identifiers.
    pub const EDS: u32 = 0x01;
}

/// The header of the extended report. NVMe 1.4, "Reservation Report command".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ReservationStatus {
    pub generation: U32,
    /// Zero if there is no reservation.
    pub rtype: u8,
    /// The number of [`RegisteredController`]s that follow.
    pub regctl: U16,
    pub unused7: [u8; 2],
    /// Whether reservations persist through power loss.
    pub ptpls: u8,
    pub unused10: [u8; 54],
}
const _: () = assert!(size_of::<ReservationStatus>() == 64);
const _: () = assert!(offset_of!(ReservationStatus, ptpls) == 9);

/// One registrant in the extended report. NVMe 1.4, "Reservation Report command".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RegisteredController {
    pub cntlid: U16,
    /// Whether it holds the reservation.
    pub rcsts: u8,
    pub unused3: [u8; 5],
    pub rkey: U64,
    pub hostid: [u8; 16],
    pub unused32: [u8; 32],
}
const _: () = assert!(size_of::<RegisteredController>() == 64);
const _: () = assert!(offset_of!(RegisteredController, hostid) == 16);
