//! Abort and Asynchronous Event Request. The other admin commands have a file each.

use zerocopy::byteorder::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// NVMe 1.4, 5.1, "Abort command".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Abort {
    pub sqid: U16,
    pub cid: U16,
}
const _: () = assert!(size_of::<Abort>() == 4);

/// The results of an Asynchronous Event Request. NVMe 1.4, 5.2, "Asynchronous Event Request command".
pub mod event {
    use crate::wire::logs::lid;

    const TYPE_HEALTH: u8 = 1;
    const TYPE_NOTICE: u8 = 2;
    const TYPE_COMMAND_SET: u8 = 6;

    pub const TEMPERATURE_THRESHOLD: u32 = result(TYPE_HEALTH, 0x01, lid::HEALTH);
    pub const NAMESPACE_CHANGED: u32 = result(TYPE_NOTICE, 0x00, lid::CHANGED_NAMESPACES);
    pub const ANA_CHANGED: u32 = result(TYPE_NOTICE, 0x03, lid::ANA);
    pub const DISCOVERY_LOG_CHANGED: u32 = result(TYPE_NOTICE, 0xf0, lid::DISCOVERY);
    pub const RESERVATION_LOG_AVAILABLE: u32 = result(TYPE_COMMAND_SET, 0x00, lid::RESERVATION_NOTIFICATION);

    const fn result(event_type: u8, information: u8, log_page: u8) -> u32 {
        u32::from_le_bytes([event_type, information, log_page, 0])
    }
}

/// The bits of the Asynchronous Event Configuration feature. Those of notices are also Identify's OAES.
pub mod event_config {
    /// One for each critical warning of the health log.
    pub const CRITICAL_WARNINGS: u32 = 0x3f;
    pub const TEMPERATURE_WARNING: u32 = 1 << 1;
    pub const NAMESPACE_NOTICES: u32 = 1 << 8;
    pub const ANA_NOTICES: u32 = 1 << 11;
    pub const DISCOVERY_NOTICES: u32 = 1 << 31;
}
