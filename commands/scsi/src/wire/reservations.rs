//! The parameter data of PERSISTENT RESERVE IN and OUT, and TransportIDs.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The basic parameter list of PERSISTENT RESERVE OUT (SPC-4, 6.16.3).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct BasicList {
    pub reservation_key: U64,
    pub service_action_reservation_key: U64,
    pub obsolete_1: [u8; 4],
    pub flags: u8,
    pub reserved: u8,
    pub obsolete_2: [u8; 2],
}
const _: () = assert!(size_of::<BasicList>() == 24);

impl BasicList {
    /// Further initiator ports are named.
    pub const SPEC_I_PT: u8 = 0x08;
    /// Register at all target ports.
    pub const ALL_TG_PT: u8 = 0x04;
    /// Persist through power loss.
    pub const APTPL: u8 = 0x01;
}

/// The parameter list of REGISTER AND MOVE (SPC-4, 6.16.4). A TransportID follows.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct MoveList {
    pub reservation_key: U64,
    pub service_action_reservation_key: U64,
    pub reserved: u8,
    pub flags: u8,
    pub relative_target_port_identifier: U16,
    pub transport_id_length: U32,
}
const _: () = assert!(size_of::<MoveList>() == 24);

impl MoveList {
    /// Unregister the sender.
    pub const UNREG: u8 = 0x02;
    /// Persist through power loss.
    pub const APTPL: u8 = 0x01;
}

/// The header of READ KEYS, READ RESERVATION and READ FULL STATUS data (SPC-4, 6.15).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct ReportHeader {
    pub generation: U32,
    pub additional_length: U32,
}
const _: () = assert!(size_of::<ReportHeader>() == 8);

/// What READ RESERVATION returns if there is one (SPC-4, 6.15.3).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct ReservationDescriptor {
    pub reservation_key: U64,
    pub obsolete_1: [u8; 4],
    pub reserved: u8,
    pub scope_and_type: u8,
    pub obsolete_2: [u8; 2],
}
const _: () = assert!(size_of::<ReservationDescriptor>() == 16);

/// What REPORT CAPABILITIES returns (SPC-4, 6.15.4).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Capabilities {
    pub length: U16,
    pub capability_flags: u8,
    pub state_flags: u8,
    pub type_mask: U16,
    pub reserved: [u8; 2],
}
const _: () = assert!(size_of::<Capabilities>() == 8);

impl Capabilities {
    /// REPLACE LOST RESERVATION is served.
    pub const RLR_C: u8 = 0x80;
    /// RESERVE and RELEASE are handled compatibly beside persistent reservations.
    pub const CRH: u8 = 0x10;
    /// ALL_TG_PT is served.
    pub const ATP_C: u8 = 0x04;
    /// APTPL is served.
    pub const PTPL_C: u8 = 0x01;
    /// The type mask is valid.
    pub const TMV: u8 = 0x80;
    /// TEST UNIT READY passes any reservation, and MODE SENSE a write-exclusive one.
    pub const ALLOW_COMMANDS: u8 = 0x30;
    /// The reservations persist through power loss now.
    pub const PTPL_A: u8 = 0x01;
    pub const ALL_SIX_TYPES: u16 = 0xea01;
}

/// One registrant in READ FULL STATUS data (SPC-4, 6.15.5). Its TransportID follows.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct FullStatusDescriptor {
    pub reservation_key: U64,
    pub reserved_1: [u8; 4],
    pub flags: u8,
    pub scope_and_type: u8,
    pub reserved_2: [u8; 4],
    pub relative_target_port_identifier: U16,
    pub additional_descriptor_length: U32,
}
const _: () = assert!(size_of::<FullStatusDescriptor>() == 24);

impl FullStatusDescriptor {
    /// It holds the reservation.
    pub const R_HOLDER: u8 = 0x01;
}

/// The start of an iSCSI TransportID (SPC-4, 7.6.4.6). A name follows, padded with zeroes.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct IscsiTransportId {
    pub format_and_protocol: u8,
    pub reserved: u8,
    pub additional_length: U16,
}
const _: () = assert!(size_of::<IscsiTransportId>() == 4);

impl IscsiTransportId {
    /// The name is followed by the separator, and the ISID in hexadecimal.
    pub const WITH_ISID: u8 = 0x45;
    pub const SEPARATOR: &str = ",i,0x";
    pub const ISID_DIGITS: usize = 12;
}

/// An SRP TransportID (SPC-4, 7.6.4.5). We show an NVMe host in the same shape.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct SrpTransportId {
    pub format_and_protocol: u8,
    pub reserved: [u8; 7],
    /// An extension, then a GUID.
    pub initiator_port_identifier: [u8; 16],
}
const _: () = assert!(size_of::<SrpTransportId>() == 24);

impl SrpTransportId {
    pub const SRP: u8 = 0x04;
    pub const NO_SPECIFIC_PROTOCOL: u8 = 0x0f;
}
