//! The headers of NVMe/TCP's PDUs.
//!
//! A PDU is its header, a header digest, padding, its data and a data digest. All but the header are optional.

use std::mem::offset_of;

use tiderace_nvme::{Command, Completion};
use zerocopy::byteorder::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// Of a CRC32C.
pub const DIGEST_BYTES: usize = 4;

/// H2C is from the host to the controller, and C2H the other way.
pub mod pdu_type {
    pub const IC_REQ: u8 = 0;
    pub const IC_RESP: u8 = 1;
    pub const H2C_TERM_REQ: u8 = 2;
    pub const C2H_TERM_REQ: u8 = 3;
    pub const CAPSULE_CMD: u8 = 4;
    pub const CAPSULE_RESP: u8 = 5;
    pub const H2C_DATA: u8 = 6;
    pub const C2H_DATA: u8 = 7;
    pub const R2T: u8 = 9;
}

/// The bits of [`CommonHeader::flags`].
pub mod flag {
    /// The PDU has a header digest.
    pub const HDGSTF: u8 = 0x01;
    /// The PDU has a data digest.
    pub const DDGSTF: u8 = 0x02;
    /// The last data PDU of a transfer.
    pub const LAST_PDU: u8 = 0x04;
    /// With the last C2HData: the command has succeeded, and no response follows.
    pub const SUCCESS: u8 = 0x08;
}

/// The bits of [`IcReq::dgst`] and [`IcResp::dgst`].
pub mod dgst {
    pub const HEADER: u8 = 0x01;
    pub const DATA: u8 = 0x02;
}

/// The fatal error statuses of a termination request.
pub mod fes {
    pub const INVALID_HEADER_FIELD: u16 = 1;
    pub const SEQUENCE_ERROR: u16 = 2;
    pub const HEADER_DIGEST_ERROR: u16 = 3;
    pub const DATA_OUT_OF_RANGE: u16 = 4;
    pub const DATA_LIMIT_EXCEEDED: u16 = 5;
    pub const UNSUPPORTED_PARAMETER: u16 = 6;
}

/// How every PDU starts. NVMe-oF 1.1, 7.4.10.1, "PDU Common Header (CH)".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct CommonHeader {
    pub pdu_type: u8,
    pub flags: u8,
    /// The length of the whole header, without its digest.
    pub hlen: u8,
    /// The offset of the data in the PDU, or zero without data.
    pub pdo: u8,
    /// The length of the whole PDU, with its digests.
    pub plen: U32,
}
const _: () = assert!(size_of::<CommonHeader>() == 8);

impl CommonHeader {
    /// For a PDU that is the header `H` and nothing else.
    #[inline]
    pub fn new<H>(pdu_type: u8) -> Self {
        let hlen = u8::try_from(size_of::<H>()).expect("no header has more than 128 bytes");
        Self { pdu_type, flags: 0, hlen, pdo: 0, plen: U32::new(u32::from(hlen)) }
    }
}

/// The highest value of [`IcReq::hpda`] and [`IcResp::cpda`].
pub const MAX_PDA: u8 = 31;

/// In bytes, the alignment that such a value asks for. It must not be above [`MAX_PDA`].
pub fn data_alignment(pda: u8) -> u8 {
    (pda + 1) * 4
}

/// NVMe-oF 1.1, 7.4.10.2, "Initialize Connection Request PDU (ICReq)".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct IcReq {
    pub common: CommonHeader,
    /// The PDU format version, which is 0.
    pub pfv: U16,
    /// The alignment that the host wants for data: see [`data_alignment`].
    pub hpda: u8,
    /// The digests that it asks for.
    pub dgst: u8,
    /// The most R2Ts that one command may have open, less one.
    pub maxr2t: U32,
    pub unused16: [u8; 112],
}
const _: () = assert!(size_of::<IcReq>() == 128);

/// NVMe-oF 1.1, 7.4.10.3, "Initialize Connection Response PDU (ICResp)".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct IcResp {
    pub common: CommonHeader,
    pub pfv: U16,
    /// The alignment that the controller wants for data.
    pub cpda: u8,
    /// The digests that are enabled.
    pub dgst: u8,
    /// The most data in one H2CData PDU.
    pub maxh2cdata: U32,
    pub unused16: [u8; 112],
}
const _: () = assert!(size_of::<IcResp>() == 128);

/// The header that was at fault follows this.
/// NVMe-oF 1.1, 7.4.10.5, "Controller to Host Terminate Connection Request PDU (C2HTermReq)".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct TermReq {
    pub common: CommonHeader,
    /// One of [`fes`].
    pub fes: U16,
    /// Fatal error information: the offset of the field at fault, or the wrong digest.
    pub fei: U32,
    pub unused14: [u8; 10],
}
const _: () = assert!(size_of::<TermReq>() == 24);

impl TermReq {
    /// Of the header that was at fault.
    pub const MAX_DATA_BYTES: usize = 128;
}

/// NVMe-oF 1.1, 7.4.10.6, "Command Capsule PDU (CapsuleCmd)".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct CapsuleCmd {
    pub common: CommonHeader,
    pub command: Command,
}
const _: () = assert!(size_of::<CapsuleCmd>() == 72);

/// NVMe-oF 1.1, 7.4.10.7, "Response Capsule PDU (CapsuleResp)".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct CapsuleResp {
    pub common: CommonHeader,
    pub completion: Completion,
}
const _: () = assert!(size_of::<CapsuleResp>() == 24);

/// Three PDUs have this layout. NVMe-oF 1.1, 7.4.10.8 (H2CData), 7.4.10.9 (C2HData) and 7.4.10.10 (R2T).
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct TransferHeader {
    pub common: CommonHeader,
    /// The identifier of the command.
    pub cccid: U16,
    /// The transfer tag, which an H2CData repeats from its R2T. Zero in a C2HData.
    pub ttag: U16,
    /// Into the command's data: DATAO, or R2TO.
    pub offset: U32,
    /// DATAL, or R2TL.
    pub length: U32,
    pub unused20: [u8; 4],
}
const _: () = assert!(size_of::<TransferHeader>() == 24);
const _: () = assert!(offset_of!(TransferHeader, length) == 16);

impl TransferHeader {
    #[inline]
    pub fn new(common: CommonHeader, cccid: u16, ttag: u16, offset: u32, length: u32) -> Self {
        Self {
            common,
            cccid: U16::new(cccid),
            ttag: U16::new(ttag),
            offset: U32::new(offset),
            length: U32::new(length),
            unused20: [0; 4],
        }
    }
}
