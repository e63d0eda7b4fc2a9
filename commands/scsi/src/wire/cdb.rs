//! Command descriptor blocks. Commands whose CDBs have the same shape share a struct.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The bits of a CDB's last byte (SAM-5, "CONTROL byte").
pub mod control {
    pub const NACA: u8 = 0x04;
    pub const LINK: u8 = 0x01;
}

/// The flags of a [`Block10`], [`Block12`] or [`Block16`]. Which of them a command has depends on its opcode.
pub mod block_flags {
    /// RDPROTECT, WRPROTECT, VRPROTECT or ORPROTECT.
    pub const PROTECT: u8 = 0xe0;
    pub const FUA: u8 = 0x08;

    /// The BYTCHK of a verify that compares the host's data with the range.
    pub const BYTCHK_COMPARE: u8 = 0x02;
    /// The bit of BYTCHK that compares one block with every block of the range.
    pub const BYTCHK_ONE_BLOCK: u8 = 0x04;

    // Those of WRITE SAME.
    pub const ANCHOR: u8 = 0x10;
    pub const UNMAP: u8 = 0x08;
    pub const PBDATA: u8 = 0x04;
    pub const LBDATA: u8 = 0x02;
    /// No data-out buffer: the block is zeroes. Only the 16-byte command has it.
    pub const NDOB: u8 = 0x01;
}

/// How every CDB starts (SPC-4, 4.2).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Common {
    pub opcode: u8,
    /// In the low five bits, if the opcode has any.
    pub service_action: u8,
}
const _: () = assert!(size_of::<Common>() == 2);

impl Common {
    pub const SERVICE_ACTION: u8 = 0x1f;
}

/// READ(6) and WRITE(6) (SBC-2, 5.5), which SBC-3 makes obsolete.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Block6 {
    pub opcode: u8,
    /// In the low 21 bits.
    pub lba: [u8; 3],
    /// Zero means 256.
    pub transfer_length: u8,
    pub control: u8,
}
const _: () = assert!(size_of::<Block6>() == 6);

impl Block6 {
    pub const LBA: u32 = 0x1f_ffff;
}

/// A 10-byte command for a range of blocks (SBC-3, 5.11, "READ (10) command").
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Block10 {
    pub opcode: u8,
    pub flags: u8,
    pub lba: U32,
    pub group_number: u8,
    pub transfer_length: U16,
    pub control: u8,
}
const _: () = assert!(size_of::<Block10>() == 10);

/// A 12-byte command for a range of blocks (SBC-3, 5.12, "READ (12) command").
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Block12 {
    pub opcode: u8,
    pub flags: u8,
    pub lba: U32,
    pub transfer_length: U32,
    pub group_number: u8,
    pub control: u8,
}
const _: () = assert!(size_of::<Block12>() == 12);

/// A 16-byte command for a range of blocks (SBC-3, 5.13, "READ (16) command").
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Block16 {
    pub opcode: u8,
    pub flags: u8,
    pub lba: U64,
    pub transfer_length: U32,
    pub group_number: u8,
    pub control: u8,
}
const _: () = assert!(size_of::<Block16>() == 16);

/// COMPARE AND WRITE (SBC-3, 5.2). With its reserved bytes zero, it is also a [`Block16`].
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct CompareAndWrite {
    pub opcode: u8,
    pub flags: u8,
    pub lba: U64,
    pub reserved: [u8; 3],
    pub number_of_blocks: u8,
    pub group_number: u8,
    pub control: u8,
}
const _: () = assert!(size_of::<CompareAndWrite>() == 16);

/// START STOP UNIT (SBC-3, 5.25).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct StartStopUnit {
    pub opcode: u8,
    pub immed: u8,
    pub reserved: u8,
    pub power_condition_modifier: u8,
    pub flags: u8,
    pub control: u8,
}
const _: () = assert!(size_of::<StartStopUnit>() == 6);

impl StartStopUnit {
    pub const POWER_CONDITION: u8 = 0xf0;
    pub const NO_FLUSH: u8 = 0x04;
    pub const LOEJ: u8 = 0x02;
    pub const START: u8 = 0x01;
}

/// FORMAT UNIT (SBC-3, 5.3).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct FormatUnit {
    pub opcode: u8,
    pub flags: u8,
    pub vendor_specific: u8,
    pub obsolete: u8,
    /// Reserved in SBC-3. A later revision asks here for a fast format.
    pub fast_format: u8,
    pub control: u8,
}
const _: () = assert!(size_of::<FormatUnit>() == 6);

impl FormatUnit {
    pub const FMTPINFO: u8 = 0xc0;
    pub const LONGLIST: u8 = 0x20;
    pub const FMTDATA: u8 = 0x10;
}

/// SEND DIAGNOSTIC (SPC-4, 6.42).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct SendDiagnostic {
    pub opcode: u8,
    pub flags: u8,
    pub reserved: u8,
    pub parameter_list_length: U16,
    pub control: u8,
}
const _: () = assert!(size_of::<SendDiagnostic>() == 6);

impl SendDiagnostic {
    pub const SELF_TEST_CODE: u8 = 0xe0;
    pub const SELFTEST: u8 = 0x04;
}

/// REQUEST SENSE (SPC-4, 6.39).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct RequestSense {
    pub opcode: u8,
    pub flags: u8,
    pub reserved: [u8; 2],
    pub allocation_length: u8,
    pub control: u8,
}
const _: () = assert!(size_of::<RequestSense>() == 6);

impl RequestSense {
    /// Asks for the descriptor format.
    pub const DESC: u8 = 0x01;
}

/// INQUIRY (SPC-4, 6.6).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Inquiry {
    pub opcode: u8,
    pub flags: u8,
    pub page_code: u8,
    pub allocation_length: U16,
    pub control: u8,
}
const _: () = assert!(size_of::<Inquiry>() == 6);

impl Inquiry {
    pub const EVPD: u8 = 0x01;
}

/// MODE SELECT(6) (SPC-4, 6.11).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct ModeSelect6 {
    pub opcode: u8,
    pub flags: u8,
    pub reserved: [u8; 2],
    pub parameter_list_length: u8,
    pub control: u8,
}
const _: () = assert!(size_of::<ModeSelect6>() == 6);

impl ModeSelect6 {
    /// Revert to defaults.
    pub const RTD: u8 = 0x02;
}

/// MODE SELECT(10) (SPC-4, 6.12). Its flags are those of [`ModeSelect6`].
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct ModeSelect10 {
    pub opcode: u8,
    pub flags: u8,
    pub reserved: [u8; 5],
    pub parameter_list_length: U16,
    pub control: u8,
}
const _: () = assert!(size_of::<ModeSelect10>() == 10);

/// MODE SENSE(6) (SPC-4, 6.13).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct ModeSense6 {
    pub opcode: u8,
    pub flags: u8,
    /// The page control in the top two bits, then the page code.
    pub page: u8,
    pub subpage_code: u8,
    pub allocation_length: u8,
    pub control: u8,
}
const _: () = assert!(size_of::<ModeSense6>() == 6);

impl ModeSense6 {
    /// Disable block descriptors.
    pub const DBD: u8 = 0x08;
    pub const PAGE_CONTROL_SHIFT: u8 = 6;
    pub const PAGE_CODE: u8 = 0x3f;
    pub const ALL_PAGES: u8 = 0x3f;
    pub const ALL_SUBPAGES: u8 = 0xff;
}

/// MODE SENSE(10) (SPC-4, 6.14). Its first four bytes are those of [`ModeSense6`].
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct ModeSense10 {
    pub opcode: u8,
    pub flags: u8,
    pub page: u8,
    pub subpage_code: u8,
    pub reserved: [u8; 3],
    pub allocation_length: U16,
    pub control: u8,
}
const _: () = assert!(size_of::<ModeSense10>() == 10);

impl ModeSense10 {
    /// A long block descriptor is accepted.
    pub const LLBAA: u8 = 0x10;
}

/// RESERVE(6) and RELEASE(6) (SPC-2, "RESERVE(6) command"). The 10-byte commands have the same flags.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Reserve6 {
    pub opcode: u8,
    pub flags: u8,
    pub obsolete: [u8; 3],
    pub control: u8,
}
const _: () = assert!(size_of::<Reserve6>() == 6);

impl Reserve6 {
    pub const THIRD_PARTY_OR_EXTENT: u8 = 0x1f;
}

/// PERSISTENT RESERVE IN (SPC-4, 6.15).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct PersistentReserveIn {
    pub opcode: u8,
    pub service_action: u8,
    pub reserved: [u8; 5],
    pub allocation_length: U16,
    pub control: u8,
}
const _: () = assert!(size_of::<PersistentReserveIn>() == 10);

/// PERSISTENT RESERVE OUT (SPC-4, 6.16).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct PersistentReserveOut {
    pub opcode: u8,
    pub service_action: u8,
    pub scope_and_type: u8,
    pub reserved: [u8; 2],
    pub parameter_list_length: U32,
    pub control: u8,
}
const _: () = assert!(size_of::<PersistentReserveOut>() == 10);

/// READ CAPACITY(16) (SBC-3, 5.16).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct ReadCapacity16 {
    pub opcode: u8,
    pub service_action: u8,
    pub obsolete: [u8; 8],
    pub allocation_length: U32,
    pub reserved: u8,
    pub control: u8,
}
const _: () = assert!(size_of::<ReadCapacity16>() == 16);

/// READ DEFECT DATA(10) (SBC-3, 5.17).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct ReadDefectData10 {
    pub opcode: u8,
    pub reserved_1: u8,
    pub lists_and_format: u8,
    pub reserved_2: [u8; 4],
    pub allocation_length: U16,
    pub control: u8,
}
const _: () = assert!(size_of::<ReadDefectData10>() == 10);

/// READ DEFECT DATA(12) (SBC-3, 5.18).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct ReadDefectData12 {
    pub opcode: u8,
    pub lists_and_format: u8,
    pub address_descriptor_index: U32,
    pub allocation_length: U32,
    pub reserved: u8,
    pub control: u8,
}
const _: () = assert!(size_of::<ReadDefectData12>() == 12);

/// UNMAP (SBC-3, 5.28).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Unmap {
    pub opcode: u8,
    pub flags: u8,
    pub reserved: [u8; 4],
    pub group_number: u8,
    pub parameter_list_length: U16,
    pub control: u8,
}
const _: () = assert!(size_of::<Unmap>() == 10);

impl Unmap {
    pub const ANCHOR: u8 = 0x01;
}

/// GET LBA STATUS (SBC-3, 5.4).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct GetLbaStatus {
    pub opcode: u8,
    pub service_action: u8,
    pub starting_lba: U64,
    pub allocation_length: U32,
    pub reserved: u8,
    pub control: u8,
}
const _: () = assert!(size_of::<GetLbaStatus>() == 16);

/// EXTENDED COPY with one-byte list ids (SPC-4, 6.5).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct ExtendedCopy {
    pub opcode: u8,
    pub service_action: u8,
    pub reserved_1: [u8; 8],
    pub parameter_list_length: U32,
    pub reserved_2: u8,
    pub control: u8,
}
const _: () = assert!(size_of::<ExtendedCopy>() == 16);

/// RECEIVE COPY RESULTS with one-byte list ids (SPC-4, 6.22 and 6.25), where each service action is a command.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct ReceiveCopyResults {
    pub opcode: u8,
    pub service_action: u8,
    pub list_identifier: u8,
    pub reserved_1: [u8; 7],
    pub allocation_length: U32,
    pub reserved_2: u8,
    pub control: u8,
}
const _: () = assert!(size_of::<ReceiveCopyResults>() == 16);

/// REPORT LUNS (SPC-4, 6.33).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct ReportLuns {
    pub opcode: u8,
    pub reserved_1: u8,
    pub select_report: u8,
    pub reserved_2: [u8; 3],
    pub allocation_length: U32,
    pub reserved_3: u8,
    pub control: u8,
}
const _: () = assert!(size_of::<ReportLuns>() == 12);

impl ReportLuns {
    pub const ORDINARY_UNITS: u8 = 0x00;
    pub const WELL_KNOWN_UNITS: u8 = 0x01;
    pub const ALL_UNITS: u8 = 0x02;
    pub const ADMINISTRATIVE_UNITS: u8 = 0x10;
}

/// REPORT SUPPORTED OPERATION CODES (SPC-4, 6.35).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct ReportSupportedOpcodes {
    pub opcode: u8,
    pub service_action: u8,
    pub options: u8,
    pub requested_opcode: u8,
    pub requested_service_action: U16,
    pub allocation_length: U32,
    pub reserved: u8,
    pub control: u8,
}
const _: () = assert!(size_of::<ReportSupportedOpcodes>() == 12);

impl ReportSupportedOpcodes {
    /// Return command timeouts descriptors.
    pub const RCTD: u8 = 0x80;
    /// The options that say which commands to report, as one of the values below.
    pub const REPORTING_OPTIONS: u8 = 0x07;
    pub const ALL_COMMANDS: u8 = 0;
    pub const BY_OPCODE: u8 = 1;
    pub const BY_SERVICE_ACTION: u8 = 2;
    pub const BY_EITHER: u8 = 3;
}

/// REPORT TARGET PORT GROUPS (SPC-4, 6.37).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct ReportTargetPortGroups {
    pub opcode: u8,
    /// Below the parameter data format.
    pub service_action: u8,
    pub reserved_1: [u8; 4],
    pub allocation_length: U32,
    pub reserved_2: u8,
    pub control: u8,
}
const _: () = assert!(size_of::<ReportTargetPortGroups>() == 12);

impl ReportTargetPortGroups {
    pub const EXTENDED_HEADER_FORMAT: u8 = 0x20;
    pub const RESERVED_FORMATS: u8 = 0xc0;
}
