//! Get Features and Set Features.

use zerocopy::byteorder::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Feature identifiers.
pub mod fid {
    pub const ARBITRATION: u8 = 0x01;
    pub const POWER_MANAGEMENT: u8 = 0x02;
    pub const TEMPERATURE_THRESHOLD: u8 = 0x04;
    pub const ERROR_RECOVERY: u8 = 0x05;
    pub const VOLATILE_WRITE_CACHE: u8 = 0x06;
    pub const NUMBER_OF_QUEUES: u8 = 0x07;
    pub const WRITE_ATOMICITY: u8 = 0x0a;
    pub const ASYNC_EVENT_CONFIG: u8 = 0x0b;
    pub const KEEP_ALIVE_TIMER: u8 = 0x0f;
    pub const HOST_IDENTIFIER: u8 = 0x81;
    pub const RESERVATION_NOTIFICATION_MASK: u8 = 0x82;
    pub const RESERVATION_PERSISTENCE: u8 = 0x83;
}

/// The parts of each feature's value. NVMe 1.4, 5.21.1, "Feature Specific Information".
pub mod bits {
    /// Arbitration: the burst, and the three weights.
    pub const ARBITRATION_FIELDS: u32 = 0xffff_ff07;
    pub const BURST_WITHOUT_LIMIT: u32 = 0x07;
    /// Power Management.
    pub const POWER_STATE: u32 = 0x1f;
    pub const WORKLOAD_HINT: u32 = 0xe0;
    /// Temperature Threshold: the threshold in kelvins.
    pub const TMPTH: u32 = 0xffff;
    /// Temperature Threshold: which sensor.
    pub const TMPSEL: u32 = 0xf << 16;
    pub const TMPSEL_COMPOSITE: u32 = 0;
    pub const TMPSEL_ALL: u32 = 0xf << 16;
    /// Temperature Threshold: which of the two thresholds.
    pub const THSEL: u32 = 0x3 << 20;
    pub const THSEL_OVER: u32 = 0;
    pub const THSEL_UNDER: u32 = 1 << 20;
    /// Error Recovery: the time limit, in units of 100 ms.
    pub const TLER: u32 = 0xffff;
    /// Error Recovery: reads of deallocated blocks are to fail.
    pub const DULBE: u32 = 1 << 16;
    /// Volatile Write Cache: it is enabled.
    pub const WCE: u32 = 0x01;
    /// Write Atomicity Normal: it is disabled.
    pub const DN: u32 = 0x01;
    /// Host Identifier: it has 128 bits.
    pub const EXHID: u32 = 0x01;
    /// Reservation Notification Mask: bit N masks the notifications of type N.
    pub const NOTIFICATION_TYPES: u32 = 0x0e;
    /// Reservation Persistence: reservations persist through power loss.
    pub const PTPL: u32 = 0x01;
}

/// NVMe 1.4, "Get Features command", and 5.21, "Set Features command".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Features {
    pub fid: u8,
    /// For Get Features, SEL in bits 2:0.
    pub select: u8,
    pub unused2: u8,
    /// For Set Features, SV in bit 7.
    pub save: u8,
    /// Dword 11.
    pub value: U32,
}
const _: () = assert!(size_of::<Features>() == 8);

impl Features {
    /// As against the default value, the saved one or the capabilities.
    pub fn selects_current(self) -> bool {
        self.select & 0x07 == 0
    }

    pub fn saves(self) -> bool {
        self.save & 0x80 != 0
    }

    /// For Number of Queues: how many submission queues, and how many completion queues, each less one.
    pub fn queues_requested(self) -> (u16, u16) {
        let value = self.value.get();
        ((value & 0xffff) as u16, (value >> 16) as u16)
    }
}
