//! What all PDUs have in common.

use tiderace_reactor::narrow;
use zerocopy::big_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

pub const HEADER_BYTES: usize = 48;
/// The task or transfer tag that names nothing.
pub const NO_TAG: u32 = u32::MAX;
/// The most data in a PDU during login, and in any but a command or Data-Out that we take.
pub const LOGIN_SEGMENT_BYTES: u32 = 8192;
/// The F bit, in the flags of most PDUs.
pub const FINAL: u8 = 0x80;
/// The C bit of login and text PDUs: the text goes on in the next.
pub const CONTINUE: u8 = 0x40;

pub mod opcode {
    pub const NOP_OUT: u8 = 0x00;
    pub const SCSI_COMMAND: u8 = 0x01;
    pub const TASK_MANAGEMENT_REQUEST: u8 = 0x02;
    pub const LOGIN_REQUEST: u8 = 0x03;
    pub const TEXT_REQUEST: u8 = 0x04;
    pub const DATA_OUT: u8 = 0x05;
    pub const LOGOUT_REQUEST: u8 = 0x06;
    pub const SNACK: u8 = 0x10;
    pub const NOP_IN: u8 = 0x20;
    pub const SCSI_RESPONSE: u8 = 0x21;
    pub const TASK_MANAGEMENT_RESPONSE: u8 = 0x22;
    pub const LOGIN_RESPONSE: u8 = 0x23;
    pub const TEXT_RESPONSE: u8 = 0x24;
    pub const DATA_IN: u8 = 0x25;
    pub const LOGOUT_RESPONSE: u8 = 0x26;
    pub const R2T: u8 = 0x31;
    pub const ASYNC_MESSAGE: u8 = 0x32;
    pub const REJECT: u8 = 0x3f;

    /// The bits of the first byte that are the opcode.
    pub const MASK: u8 = 0x3f;
    /// The I bit of that byte: the request uses up no CmdSN.
    pub const IMMEDIATE: u8 = 0x40;
}

/// The lengths of what follows a basic header segment (RFC 7143, 11.2.1).
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct SegmentLengths {
    /// In four-byte words. We act on no additional header segment (AHS), and skip them all.
    total_ahs_length: u8,
    data_segment_length: [u8; 3],
}
const _: () = assert!(size_of::<SegmentLengths>() == 4);

/// The numbers in an initiator's request (RFC 7143, 4.2.2).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct RequestNumbers {
    pub cmd_sn: U32,
    pub exp_stat_sn: U32,
}
const _: () = assert!(size_of::<RequestNumbers>() == 8);

/// The numbers in every PDU of a target (RFC 7143, 4.2.2).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct ResponseNumbers {
    pub stat_sn: U32,
    pub exp_cmd_sn: U32,
    pub max_cmd_sn: U32,
}
const _: () = assert!(size_of::<ResponseNumbers>() == 12);

/// The basic header segment of any PDU (RFC 7143, 11.2.1).
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Header {
    opcode: u8,
    flags: u8,
    opcode_specific_1: [u8; 2],
    lengths: SegmentLengths,
    opcode_specific_2: [u8; 8],
    initiator_task_tag: U32,
    opcode_specific_3: [u8; 28],
}
const _: () = assert!(size_of::<Header>() == HEADER_BYTES);

impl Header {
    #[inline]
    pub fn opcode(&self) -> u8 {
        self.opcode & opcode::MASK
    }

    #[inline]
    pub fn is_immediate(&self) -> bool {
        self.opcode & opcode::IMMEDIATE != 0
    }

    #[inline]
    pub fn task_tag(&self) -> u32 {
        self.initiator_task_tag.get()
    }

    #[inline]
    pub fn ahs_bytes(&self) -> usize {
        usize::from(self.lengths.total_ahs_length) * 4
    }

    #[inline]
    pub fn data_len(&self) -> u32 {
        // One load of both lengths is quicker than three of a byte each.
        let lengths: U32 = zerocopy::transmute!(self.lengths);
        lengths.get() & 0xff_ffff
    }

    /// For a PDU with no additional header segment.
    #[inline]
    pub fn set_data_len(&mut self, len: usize) {
        debug_assert!(len < 1 << 24);
        self.lengths = zerocopy::transmute!(U32::new(narrow(len)));
    }

    /// The same bytes, under the names that one kind of PDU has for them.
    #[inline]
    pub fn view<T: Pdu>(&self) -> &T {
        T::ref_from_bytes(self.as_bytes()).expect("every basic header segment has the same size")
    }

    #[inline]
    pub fn view_mut<T: Pdu>(&mut self) -> &mut T {
        T::mut_from_bytes(self.as_mut_bytes()).expect("every basic header segment has the same size")
    }
}

/// The basic header segment of one kind of PDU.
pub trait Pdu: FromBytes + IntoBytes + KnownLayout + Immutable + Unaligned + Sized {
    #[inline]
    fn header(&self) -> Header {
        Header::read_from_bytes(self.as_bytes()).expect("every basic header segment has the same size")
    }
}

/// Any request that has a CmdSN, which Data-Out and SNACK lack (RFC 7143, section 11).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct AnyRequest {
    before: [u8; 24],
    pub numbers: RequestNumbers,
    after: [u8; 16],
}
const _: () = assert!(size_of::<AnyRequest>() == HEADER_BYTES);
impl Pdu for AnyRequest {}

/// Any PDU of a target (RFC 7143, section 11).
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct AnyResponse {
    before: [u8; 24],
    pub numbers: ResponseNumbers,
    after: [u8; 12],
}
const _: () = assert!(size_of::<AnyResponse>() == HEADER_BYTES);
impl Pdu for AnyResponse {}
