//! Get Log Page and its pages. The Changed Namespace List is a [`super::identify::NamespaceList`].

use std::mem::offset_of;

use zerocopy::byteorder::little_endian::{U16, U32, U64, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Log page identifiers.
pub mod lid {
    pub const ERROR: u8 = 0x01;
    pub const HEALTH: u8 = 0x02;
    pub const FIRMWARE_SLOTS: u8 = 0x03;
    pub const CHANGED_NAMESPACES: u8 = 0x04;
    pub const COMMAND_EFFECTS: u8 = 0x05;
    pub const ANA: u8 = 0x0c;
    pub const DISCOVERY: u8 = 0x70;
    pub const RESERVATION_NOTIFICATION: u8 = 0x80;
}

/// NVMe 1.4, 5.14, "Get Log Page command".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct GetLogPage {
    pub lid: u8,
    /// The log specific field in bits 3:0, and RAE in bit 7.
    pub flags: u8,
    /// The number of dwords to transfer, less one: NUMDL and NUMDU together.
    pub numd: U32,
    pub unused6: [u8; 2],
    /// The offset into the page, in bytes.
    pub lpo: U64,
}
const _: () = assert!(size_of::<GetLogPage>() == 16);

impl GetLogPage {
    /// Retain the asynchronous event.
    pub const RAE: u8 = 0x80;
    /// For the ANA log: return the groups only, without their NSIDs.
    pub const RGO: u8 = 0x01;
}

/// NVMe 1.4, 5.14.1, "Error Information (Log Identifier 01h)".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ErrorEntry {
    /// Zero marks an entry that is not valid.
    pub error_count: U64,
    pub sqid: U16,
    pub cid: U16,
    pub status: U16,
    pub parameter_error_location: U16,
    pub lba: U64,
    pub nsid: U32,
    pub unused28: [u8; 36],
}
const _: () = assert!(size_of::<ErrorEntry>() == 64);
const _: () = assert!(offset_of!(ErrorEntry, nsid) == 24);

impl ErrorEntry {
    pub const NO_PARAMETER: u16 = 0xffff;
}

/// NVMe 1.4, 5.14.1.2, "SMART / Health Information (Log Identifier 02h)".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct HealthLog {
    pub critical_warning: u8,
    /// In kelvins.
    pub composite_temperature: U16,
    /// In percent.
    pub available_spare: u8,
    pub unused4: [u8; 28],
    pub data_units_read: U128,
    pub data_units_written: U128,
    pub host_read_commands: U128,
    pub host_write_commands: U128,
    pub unused96: [u8; 32],
    pub power_on_hours: U128,
    pub unused144: [u8; 16],
    pub media_errors: U128,
    pub error_log_entries: U128,
    pub unused192: [u8; 320],
}
const _: () = assert!(size_of::<HealthLog>() == 512);
const _: () = assert!(offset_of!(HealthLog, data_units_read) == 32);
const _: () = assert!(offset_of!(HealthLog, power_on_hours) == 128);
const _: () = assert!(offset_of!(HealthLog, media_errors) == 160);

impl HealthLog {
    pub const TEMPERATURE_WARNING: u8 = 0x02;
    pub const DATA_UNIT_BYTES: u64 = 512_000;
}

/// NVMe 1.4, 5.14.1, "Firmware Slot Information (Log Identifier 03h)".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct FirmwareSlotLog {
    /// The active slot, in bits 2:0.
    pub afi: u8,
    pub unused1: [u8; 7],
    /// The firmware revision in slot 1.
    pub frs1: [u8; 8],
    pub unused16: [u8; 496],
}
const _: () = assert!(size_of::<FirmwareSlotLog>() == 512);

/// NVMe 1.4, 5.14.1.5, "Commands Supported and Effects (Log Identifier 05h)".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct CommandEffectsLog {
    /// Admin commands, by opcode.
    pub acs: [U32; 256],
    /// I/O commands, by opcode.
    pub iocs: [U32; 256],
    pub unused2048: [u8; 2048],
}
const _: () = assert!(size_of::<CommandEffectsLog>() == 4096);

impl CommandEffectsLog {
    /// The command is supported.
    pub const CSUPP: u32 = 0x01;
    /// It may change the content of blocks.
    pub const LBCC: u32 = 0x02;
}

/// The groups follow this. NVMe 1.4, 5.14.1, "Asymmetric Namespace Access (Log Identifier 0Ch)".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct AnaHeader {
    pub change_count: U64,
    pub group_count: U16,
    pub unused10: [u8; 6],
}
const _: () = assert!(size_of::<AnaHeader>() == 16);

/// Its NSIDs follow this. NVMe 1.4, 5.14.1, "Asymmetric Namespace Access (Log Identifier 0Ch)".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct AnaGroup {
    pub anagrpid: U32,
    pub nsid_count: U32,
    pub change_count: U64,
    pub state: u8,
    pub unused17: [u8; 15],
}
const _: () = assert!(size_of::<AnaGroup>() == 32);

impl AnaGroup {
    pub const OPTIMIZED: u8 = 1;
    pub const NON_OPTIMIZED: u8 = 2;
    pub const INACCESSIBLE: u8 = 3;
}

/// NVMe 1.4, 5.14.1, "Reservation Notification (Log Identifier 80h)".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ReservationNotification {
    pub log_page_count: U64,
    /// Zero marks an empty page.
    pub log_page_type: u8,
    /// How many more are waiting to be read.
    pub available_log_pages: u8,
    pub unused10: [u8; 2],
    pub nsid: U32,
    pub unused16: [u8; 48],
}
const _: () = assert!(size_of::<ReservationNotification>() == 64);
const _: () = assert!(offset_of!(ReservationNotification, nsid) == 12);

impl ReservationNotification {
    pub const REGISTRATION_PREEMPTED: u8 = 1;
    pub const RESERVATION_RELEASED: u8 = 2;
    pub const RESERVATION_PREEMPTED: u8 = 3;
}

/// Of the discovery log's header, and of each of its entries.
pub const DISCOVERY_RECORD_BYTES: usize = 1024;

/// The entries follow this. NVMe-oF 1.1, 5.3, "Discovery Log Page (Log Identifier 70h)".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct DiscoveryHeader {
    /// The generation counter.
    pub genctr: U64,
    /// The number of entries.
    pub numrec: U64,
    /// The record format, which is 0.
    pub recfmt: U16,
    pub unused18: [u8; 1006],
}
const _: () = assert!(size_of::<DiscoveryHeader>() == DISCOVERY_RECORD_BYTES);

/// NVMe-oF 1.1, 5.3, "Discovery Log Page (Log Identifier 70h)".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct DiscoveryEntry {
    /// The transport type.
    pub trtype: u8,
    /// The address family.
    pub adrfam: u8,
    /// The subsystem type.
    pub subtype: u8,
    /// Transport requirements.
    pub treq: u8,
    pub portid: U16,
    pub cntlid: U16,
    /// The most entries of the admin queue.
    pub asqsz: U16,
    pub unused10: [u8; 22],
    /// The TCP or RDMA port, as text.
    pub trsvcid: [u8; 32],
    pub unused64: [u8; 192],
    pub subnqn: [u8; 256],
    /// The IP address, as text.
    pub traddr: [u8; 256],
    /// The transport specific address subtype starts here: with RDMA's type of queue pair, or TCP's type of security.
    pub qptype_or_sectype: u8,
    /// The provider type.
    pub rdma_prtype: u8,
    /// The connection management service.
    pub rdma_cms: u8,
    pub unused771: [u8; 253],
}
const _: () = assert!(size_of::<DiscoveryEntry>() == DISCOVERY_RECORD_BYTES);
const _: () = assert!(offset_of!(DiscoveryEntry, trsvcid) == 32);
const _: () = assert!(offset_of!(DiscoveryEntry, subnqn) == 256);
const _: () = assert!(offset_of!(DiscoveryEntry, qptype_or_sectype) == 768);

impl DiscoveryEntry {
    pub const TRTYPE_RDMA: u8 = 1;
    pub const TRTYPE_TCP: u8 = 3;
    pub const ADRFAM_IPV4: u8 = 1;
    pub const ADRFAM_IPV6: u8 = 2;
    pub const SUBTYPE_NVM: u8 = 2;
    pub const TREQ_SECURE_CHANNEL_REQUIRED: u8 = 0x01;
    pub const TREQ_MAY_DISABLE_SQ_FLOW_CONTROL: u8 = 0x04;
    pub const SECTYPE_TLS_1_3: u8 = 2;
    pub const QPTYPE_RELIABLE_CONNECTED: u8 = 1;
    pub const PRTYPE_NOT_SPECIFIED: u8 = 1;
    pub const CMS_RDMA_CM: u8 = 1;
}
