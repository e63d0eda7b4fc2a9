//! The Fabrics commands, and the properties that stand in for a controller's registers.

use std::mem::offset_of;

use zerocopy::byteorder::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The controller ID that stands for any controller, in the dynamic controller model.
pub const DYNAMIC_CONTROLLER: u16 = 0xffff;

/// Fabrics command types.
pub mod fctype {
    pub const PROPERTY_SET: u8 = 0x00;
    pub const CONNECT: u8 = 0x01;
    pub const PROPERTY_GET: u8 = 0x04;
    pub const AUTHENTICATION_SEND: u8 = 0x05;
    pub const AUTHENTICATION_RECEIVE: u8 = 0x06;
}

/// NVMe-oF 1.1, 3.3, "Connect Command and Response".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ConnectCommand {
    /// The record format, which is 0.
    pub recfmt: U16,
    /// Zero is the admin queue.
    pub qid: U16,
    /// The number of entries, less one.
    pub sqsize: U16,
    /// Connect attributes.
    pub cattr: u8,
    pub unused7: u8,
    /// The keep-alive timeout, in milliseconds.
    pub kato: U32,
}
const _: () = assert!(size_of::<ConnectCommand>() == 12);

impl ConnectCommand {
    pub const DISABLE_SQ_FLOW_CONTROL: u8 = 0x04;
}

/// NVMe-oF 1.1, 3.3, "Connect Command and Response".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ConnectData {
    pub hostid: [u8; 16],
    pub cntlid: U16,
    pub unused18: [u8; 238],
    pub subnqn: [u8; 256],
    pub hostnqn: [u8; 256],
    pub unused768: [u8; 256],
}
const _: () = assert!(size_of::<ConnectData>() == 1024);
const _: () = assert!(offset_of!(ConnectData, subnqn) == 256);
const _: () = assert!(offset_of!(ConnectData, hostnqn) == 512);

/// NVMe-oF 1.1, 3.5, "Property Get Command and Response", and 3.6, "Property Set Command and Response".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Property {
    /// The property's size, in bits 2:0.
    pub attrib: u8,
    pub unused1: [u8; 3],
    /// Which property.
    pub ofst: U32,
    /// For Property Set. This is the low half of the field, as no property of eight bytes can be set.
    pub value: U32,
}
const _: () = assert!(size_of::<Property>() == 12);

impl Property {
    pub const FOUR_BYTES: u8 = 0;
    pub const EIGHT_BYTES: u8 = 1;

    pub fn size(self) -> u8 {
        self.attrib & 0x07
    }
}

/// The offsets of properties. NVMe 1.4, 3.1, "Register Definition".
pub mod property {
    /// Controller Capabilities.
    pub const CAP: u32 = 0x00;
    /// Version.
    pub const VS: u32 = 0x08;
    /// Controller Configuration.
    pub const CC: u32 = 0x14;
    /// Controller Status.
    pub const CSTS: u32 = 0x1c;
}

/// The parts of Controller Capabilities.
pub mod cap {
    /// The most entries of a queue, less one.
    pub const MQES: u64 = 0xffff;
    /// Contiguous queues are required.
    pub const CQR: u64 = 1 << 16;
    /// Of the time that the controller may take to become ready, in units of 500 ms.
    pub const TO_SHIFT: u32 = 24;
    /// The NVM command set is supported.
    pub const CSS_NVM: u64 = 1 << 37;
}

/// The parts of Controller Configuration.
pub mod cc {
    /// Enable.
    pub const EN: u32 = 1;
    /// Shutdown notification.
    pub const SHN: u32 = 0b11 << 14;
    pub const IOSQES_64_BYTES: u32 = 6 << 16;
    pub const IOCQES_16_BYTES: u32 = 4 << 20;
}

/// The parts of Controller Status.
pub mod csts {
    /// Ready.
    pub const RDY: u32 = 1;
    /// Controller fatal status.
    pub const CFS: u32 = 1 << 1;
    /// Shutdown status.
    pub const SHST_OCCURRING: u32 = 0b01 << 2;
    pub const SHST_COMPLETE: u32 = 0b10 << 2;
}

/// NVMe-oF 1.1, 3.1, "Authentication Receive Command and Response",
/// and 3.2, "Authentication Send Command and Response".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Authentication {
    pub unused0: u8,
    /// The meaning of these two depends on the security protocol.
    pub spsp0: u8,
    pub spsp1: u8,
    /// The security protocol.
    pub secp: u8,
    /// The transfer length of a Send, or the allocation length of a Receive.
    pub length: U32,
}
const _: () = assert!(size_of::<Authentication>() == 8);

impl Authentication {
    pub const SECP_NVME: u8 = 0xe9;
    /// In both `spsp0` and `spsp1`, for in-band authentication.
    pub const SPSP_IN_BAND: u8 = 0x01;
}
