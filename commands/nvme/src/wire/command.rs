//! Submission and completion queue entries, and SGL descriptors.

use std::mem::offset_of;

use zerocopy::byteorder::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::fabrics::{Authentication, fctype};

pub const COMMAND_BYTES: usize = 64;
/// Of command dwords 10 to 15.
const DWORDS_BYTES: usize = 24;
/// The NSID that stands for every namespace.
pub const ALL_NAMESPACES: u32 = 0xffff_ffff;

pub mod opcode {
    // On an I/O queue.
    pub const FLUSH: u8 = 0x00;
    pub const WRITE: u8 = 0x01;
    pub const READ: u8 = 0x02;
    pub const COMPARE: u8 = 0x05;
    pub const WRITE_ZEROES: u8 = 0x08;
    pub const DATASET_MANAGEMENT: u8 = 0x09;
    pub const RESERVATION_REGISTER: u8 = 0x0d;
    pub const RESERVATION_REPORT: u8 = 0x0e;
    pub const RESERVATION_ACQUIRE: u8 = 0x11;
    pub const RESERVATION_RELEASE: u8 = 0x15;
    pub const COPY: u8 = 0x19;

    // On the admin queue.
    pub const GET_LOG_PAGE: u8 = 0x02;
    pub const IDENTIFY: u8 = 0x06;
    pub const ABORT: u8 = 0x08;
    pub const SET_FEATURES: u8 = 0x09;
    pub const GET_FEATURES: u8 = 0x0a;
    pub const ASYNC_EVENT_REQUEST: u8 = 0x0c;
    pub const KEEP_ALIVE: u8 = 0x18;

    // On either.
    pub const FABRICS: u8 = 0x7f;
}

/// NVMe 1.4, 4.2, "Submission Queue Entry - Command Format".
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Command {
    pub opcode: u8,
    /// FUSE in bits 1:0, and PSDT in bits 7:6.
    pub flags: u8,
    /// The command identifier. It is only to be echoed: hosts keep a generation in it.
    pub cid: U16,
    /// A Fabrics command has its type in the low byte instead: see [`Self::fctype`].
    pub nsid: U32,
    pub unused8: [u8; 16],
    pub sgl: Sgl,
    /// Each command has its own layout of these: see [`Self::dwords`].
    pub cdw10_to_15: [u8; DWORDS_BYTES],
}
const _: () = assert!(size_of::<Command>() == COMMAND_BYTES);
const _: () = assert!(offset_of!(Command, sgl) == 24);
const _: () = assert!(offset_of!(Command, cdw10_to_15) == 40);

impl Command {
    const FUSE_MASK: u8 = 0x03;
    pub const FUSE_FIRST: u8 = 0x01;
    pub const FUSE_SECOND: u8 = 0x02;
    /// The data is described by an SGL, as it always is on a fabric.
    const PSDT_SGL: u8 = 0x40;

    /// A command as a host builds it, still without its identifier and SGL.
    #[inline]
    pub fn new<T: IntoBytes + Immutable>(opcode: u8, nsid: u32, dwords: &T) -> Self {
        const { assert!(size_of::<T>() <= DWORDS_BYTES) };
        let mut command = Self { opcode, flags: Self::PSDT_SGL, nsid: U32::new(nsid), ..Self::new_zeroed() };
        command.cdw10_to_15[..size_of::<T>()].copy_from_slice(dwords.as_bytes());
        command
    }

    /// The same for a Fabrics command.
    pub fn new_fabrics<T: IntoBytes + Immutable>(fctype: u8, dwords: &T) -> Self {
        Self::new(opcode::FABRICS, u32::from(fctype), dwords)
    }

    /// Reads the command's own fields, which start at dword 10.
    #[inline]
    pub fn dwords<T: FromBytes>(&self) -> T {
        const { assert!(size_of::<T>() <= DWORDS_BYTES) };
        let Ok((dwords, _)) = T::read_from_prefix(&self.cdw10_to_15) else {
            unreachable!("the size is checked at compile time")
        };
        dwords
    }

    #[inline]
    pub fn fuse(&self) -> u8 {
        self.flags & Self::FUSE_MASK
    }

    #[inline]
    pub fn is_fused(&self) -> bool {
        self.fuse() != 0
    }

    #[inline]
    pub fn ends_fused_pair(&self) -> bool {
        self.fuse() == Self::FUSE_SECOND
    }

    /// The type of a Fabrics command, or `None` for any other.
    #[inline]
    pub fn fctype(&self) -> Option<u8> {
        let [low_byte, ..] = self.nsid.to_bytes();
        (self.opcode == opcode::FABRICS).then_some(low_byte)
    }

    pub fn authenticates(&self) -> bool {
        matches!(self.fctype(), Some(fctype::AUTHENTICATION_SEND | fctype::AUTHENTICATION_RECEIVE))
    }

    /// Whether an Authentication Send or Receive names the security protocol that carries DH-HMAC-CHAP.
    pub fn names_dhchap(&self) -> bool {
        let fields: Authentication = self.dwords();
        fields.secp == Authentication::SECP_NVME
            && fields.spsp0 == Authentication::SPSP_IN_BAND
            && fields.spsp1 == Authentication::SPSP_IN_BAND
    }

    /// Whether any data that it has comes from the host.
    #[inline]
    pub fn sends_data(&self) -> bool {
        const DIRECTION_MASK: u8 = 0x03;
        const HOST_TO_CONTROLLER: u8 = 0x01;
        self.fctype().unwrap_or(self.opcode) & DIRECTION_MASK == HOST_TO_CONTROLLER
    }
}

/// A Data Block or Transport Data Block descriptor. NVMe 1.4, 4.4, "Scatter Gather List (SGL)".
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Sgl {
    /// For data in the capsule, its offset behind the command.
    pub address: U64,
    pub length: U32,
    pub unused12: [u8; 3],
    /// The descriptor's type in bits 7:4, and its subtype in bits 3:0.
    pub identifier: u8,
}
const _: () = assert!(size_of::<Sgl>() == 16);

impl Sgl {
    /// The data is in the command's capsule.
    pub const DATA_BLOCK_OFFSET: u8 = 0x01;
    /// The data moves by RDMA.
    pub const KEYED_DATA_BLOCK: u8 = 0x40;
    /// The same, and the response may invalidate the key.
    pub const KEYED_DATA_BLOCK_INVALIDATE: u8 = 0x4f;
    /// The data moves in NVMe/TCP's data PDUs.
    pub const TRANSPORT_DATA_BLOCK: u8 = 0x5a;

    /// For a descriptor whose identifier says that it is keyed.
    #[inline]
    pub fn keyed(self) -> KeyedSgl {
        zerocopy::transmute!(self)
    }
}

/// A Keyed Data Block descriptor. NVMe 1.4, 4.4, "Scatter Gather List (SGL)".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct KeyedSgl {
    pub address: U64,
    pub length: [u8; 3],
    pub key: U32,
    pub identifier: u8,
}
const _: () = assert!(size_of::<KeyedSgl>() == 16);
const _: () = assert!(offset_of!(KeyedSgl, key) == 11);

impl KeyedSgl {
    #[inline]
    pub fn length(&self) -> u32 {
        let [low, middle, high] = self.length;
        u32::from_le_bytes([low, middle, high, 0])
    }
}

/// NVMe 1.4, 4.6, "Completion Queue Entry".
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Completion {
    /// Dwords 0 and 1, whose meaning depends on the command.
    pub result: U64,
    /// The head of the submission queue.
    pub sqhd: U16,
    pub sqid: U16,
    pub cid: U16,
    /// See [`crate::Status::field`].
    pub status: U16,
}
const _: () = assert!(size_of::<Completion>() == Completion::BYTES);

impl Completion {
    pub const BYTES: usize = 16;
    /// For `sqhd`, when the host has disabled submission queue flow control.
    pub const NO_SQHD: u16 = 0xffff;

    /// The status code and its type, without the bits about retries. Zero is success.
    #[inline]
    pub fn status_code(&self) -> u16 {
        (self.status.get() >> 1) & 0x7ff
    }
}
