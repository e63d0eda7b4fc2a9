//! The two kinds of queue entry.

use crate::{Status, put};

pub const COMMAND_BYTES: usize = 64;

pub mod opcode {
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

    pub const GET_LOG_PAGE: u8 = 0x02;
    pub const IDENTIFY: u8 = 0x06;
    pub const ABORT: u8 = 0x08;
    pub const SET_FEATURES: u8 = 0x09;
    pub const GET_FEATURES: u8 = 0x0a;
    pub const EVENT_REQUEST: u8 = 0x0c;
    pub const KEEP_ALIVE: u8 = 0x18;

    pub const FABRICS: u8 = 0x7f;
}

/// The kinds of fabrics command.
pub mod fabrics {
    pub const PROPERTY_SET: u8 = 0x00;
    pub const CONNECT: u8 = 0x01;
    pub const PROPERTY_GET: u8 = 0x04;
    pub const AUTHENTICATION_SEND: u8 = 0x05;
    pub const AUTHENTICATION_RECEIVE: u8 = 0x06;
}

#[derive(Clone, Copy, Debug)]
pub struct Command(pub [u8; COMMAND_BYTES]);

impl Command {
    #[inline]
    pub fn bytes<const N: usize>(&self, at: usize) -> [u8; N] {
        std::array::from_fn(|index| self.0[at + index])
    }

    #[inline]
    pub fn u16(&self, at: usize) -> u16 {
        u16::from_le_bytes(self.bytes(at))
    }

    #[inline]
    pub fn u32(&self, at: usize) -> u32 {
        u32::from_le_bytes(self.bytes(at))
    }

    #[inline]
    pub fn u64(&self, at: usize) -> u64 {
        u64::from_le_bytes(self.bytes(at))
    }

    #[inline]
    pub fn opcode(&self) -> u8 {
        self.0[0]
    }

    pub fn authenticates(&self) -> bool {
        matches!(self.fabrics_kind(), Some(fabrics::AUTHENTICATION_SEND | fabrics::AUTHENTICATION_RECEIVE))
    }

    /// Only to be echoed: hosts keep a generation in it.
    #[inline]
    pub fn id(&self) -> u16 {
        self.u16(2)
    }

    #[inline]
    pub fn nsid(&self) -> u32 {
        self.u32(4)
    }

    #[inline]
    pub fn is_fused(&self) -> bool {
        self.0[1] & 0x03 != 0
    }

    #[inline]
    pub fn ends_fused_pair(&self) -> bool {
        self.0[1] & 0x03 == 0x02
    }

    #[inline]
    pub fn fabrics_kind(&self) -> Option<u8> {
        (self.opcode() == opcode::FABRICS).then_some(self.0[4])
    }

    /// Whether any data that it has comes from the host.
    #[inline]
    pub fn sends_data(&self) -> bool {
        self.fabrics_kind().unwrap_or(self.opcode()) & 0x03 == 0x01
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Completion {
    pub result: u64,
    pub head: u16,
    pub queue: u16,
    pub id: u16,
    pub status: Status,
}

impl Completion {
    pub const BYTES: usize = 16;

    #[inline]
    pub fn encode(&self) -> [u8; Self::BYTES] {
        let mut entry = [0; Self::BYTES];
        put(&mut entry, 0, &self.result.to_le_bytes());
        for (at, field) in [(8, self.head), (10, self.queue), (12, self.id), (14, self.status.field())] {
            put(&mut entry, at, &field.to_le_bytes());
        }
        entry
    }
}
