//! The private data of NVMe/RDMA's connection management.

use zerocopy::byteorder::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// NVMe-oF 1.1, 7.3.6.4, figure 51, "RDMA_CM_REQUEST Private Data Format".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct CmRequest {
    /// The record format, which is 0.
    pub recfmt: U16,
    /// Zero is the admin queue.
    pub qid: U16,
    /// The size of the host's receive queue.
    pub hrqsize: U16,
    /// The size of the host's send queue, less one.
    pub hsqsize: U16,
    pub unused8: [u8; 24],
}
const _: () = assert!(size_of::<CmRequest>() == 32);

/// NVMe-oF 1.1, 7.3.6.4, figure 52, "RDMA_CM_ACCEPT Private Data Format".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct CmAccept {
    pub recfmt: U16,
    /// The size of the controller's receive queue.
    pub crqsize: U16,
    pub unused4: [u8; 28],
}
const _: () = assert!(size_of::<CmAccept>() == 32);

/// NVMe-oF 1.1, 7.3.6.4, figure 53, "RDMA_CM_REJECT Private Data Format".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct CmReject {
    pub recfmt: U16,
    /// One of [`sts`].
    pub sts: U16,
}
const _: () = assert!(size_of::<CmReject>() == 4);

/// Why a request is rejected.
pub mod sts {
    pub const INVALID_LENGTH: u16 = 1;
    pub const INVALID_RECFMT: u16 = 2;
    pub const INVALID_QID: u16 = 3;
    pub const INVALID_HSQSIZE: u16 = 4;
    pub const INVALID_HRQSIZE: u16 = 5;
    pub const NO_RESOURCES: u16 = 6;
}
