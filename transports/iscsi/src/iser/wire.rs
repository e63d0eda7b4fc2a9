//! The layouts of iSER's own headers (RFC 7145, section 9).

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// In the high four bits of a message's first byte. The low four are flags.
pub mod opcode {
    pub const MASK: u8 = 0xf0;
    pub const CONTROL_PDU: u8 = 0x10;
    pub const HELLO: u8 = 0x20;
    pub const HELLO_REPLY: u8 = 0x30;
}

/// What both sides put in the private data of the RDMA connection manager, as Linux lays it out.
///
/// InfiniBand Architecture Specification, annex A12, "iSER CM REQ Message Private Data Format".
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct PrivateData {
    pub flags: u8,
    pub reserved: [u8; 3],
}
const _: () = assert!(size_of::<PrivateData>() == 4);

impl PrivateData {
    pub const NO_ZERO_BASED_ADDRESSES: u8 = 0x80;
    pub const NO_SEND_WITH_INVALIDATE: u8 = 0x40;
}

/// The iSER header of an iSCSI control-type PDU (RFC 7145, 9.2).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct ControlHeader {
    pub opcode_and_flags: u8,
    pub reserved: [u8; 3],
    pub write_stag: U32,
    pub write_base_offset: U64,
    pub read_stag: U32,
    pub read_base_offset: U64,
}
const _: () = assert!(size_of::<ControlHeader>() == 28);

impl ControlHeader {
    pub const WRITE_STAG_VALID: u8 = 0x08;
    pub const READ_STAG_VALID: u8 = 0x04;
}

/// A Hello or HelloReply (RFC 7145, 9.3 and 9.4), as long as RFC 5046 has it.
///
/// RFC 7145 pads it to a [`ControlHeader`]'s size.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Hello {
    pub opcode_and_flags: u8,
    /// MaxVer in the high four bits. In the low four, a Hello has MinVer and a reply CurVer.
    pub versions: u8,
    /// The RDMA READs in flight: iSER-IRD in a Hello, and iSER-ORD in a reply.
    pub read_depth: U16,
    pub reserved: [u8; 8],
}
const _: () = assert!(size_of::<Hello>() == 12);

impl Hello {
    /// The REJ flag of a reply.
    pub const REJECTED: u8 = 0x01;

    pub fn offers(&self, version: u8) -> bool {
        (self.versions & 0x0f..=self.versions >> 4).contains(&version)
    }

    /// With no `version`, it rejects the connection.
    pub fn reply(max_version: u8, version: Option<u8>, read_depth: u16) -> Self {
        Self {
            opcode_and_flags: opcode::HELLO_REPLY | if version.is_some() { 0 } else { Self::REJECTED },
            versions: max_version << 4 | version.unwrap_or(0),
            read_depth: read_depth.into(),
            reserved: [0; 8],
        }
    }
}
