//! How a command ended.

use tiderace_bdev::Failure;

/// The status code type and the status code, with the Do Not Retry bit. NVMe 1.4, "Status Field Definition".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(u16);

const DNR: u16 = 0x4000;

const fn do_not_retry(code: u16) -> Status {
    Status(DNR | code)
}

impl Status {
    pub const SUCCESS: Self = Self(0);
    pub const INVALID_OPCODE: Self = do_not_retry(0x01);
    pub const INVALID_FIELD: Self = do_not_retry(0x02);
    pub const INTERNAL_ERROR: Self = do_not_retry(0x06);
    pub const ABORTED: Self = Self(0x07);
    pub const FAILED_FUSED: Self = do_not_retry(0x09);
    pub const MISSING_FUSED: Self = do_not_retry(0x0a);
    pub const INVALID_NAMESPACE: Self = do_not_retry(0x0b);
    pub const SEQUENCE_ERROR: Self = do_not_retry(0x0c);
    pub const SGL_LENGTH_INVALID: Self = do_not_retry(0x0f);
    pub const SGL_TYPE_INVALID: Self = do_not_retry(0x11);
    pub const ATOMIC_UNIT_EXCEEDED: Self = do_not_retry(0x14);
    pub const SGL_OFFSET_INVALID: Self = do_not_retry(0x16);
    pub const HOST_ID_FORMAT: Self = do_not_retry(0x18);
    pub const PREEMPTED: Self = Self(0x1b);
    pub const WRITE_PROTECTED: Self = do_not_retry(0x20);
    pub const TRANSIENT_TRANSPORT_ERROR: Self = Self(0x22);
    pub const OUT_OF_RANGE: Self = do_not_retry(0x80);
    pub const CAPACITY_EXCEEDED: Self = do_not_retry(0x81);
    pub const NOT_READY: Self = Self(0x82);
    pub const RESERVATION_CONFLICT: Self = do_not_retry(0x83);
    pub const TOO_MANY_ABORTS: Self = Self(0x103);
    pub const TOO_MANY_EVENT_REQUESTS: Self = do_not_retry(0x105);
    pub const INVALID_LOG_PAGE: Self = do_not_retry(0x109);
    pub const FEATURE_NOT_SAVEABLE: Self = do_not_retry(0x10d);
    pub const CONNECT_FORMAT: Self = do_not_retry(0x180);
    pub const CONNECT_BUSY: Self = Self(0x181);
    pub const CONNECT_PARAMETER: Self = do_not_retry(0x182);
    /// For a parameter that may have been right a moment ago. Linux never reconnects after the other kind.
    pub const CONNECT_PARAMETER_STALE: Self = Self(0x182);
    pub const CONNECT_HOST: Self = do_not_retry(0x184);
    pub const AUTHENTICATION_REQUIRED: Self = do_not_retry(0x191);
    pub const SIZE_LIMIT_EXCEEDED: Self = do_not_retry(0x183);
    pub const WRITE_FAULT: Self = Self(0x280);
    pub const READ_ERROR: Self = Self(0x281);
    pub const COMPARE_FAILURE: Self = do_not_retry(0x285);
    pub const INTERNAL_PATH_ERROR: Self = Self(0x300);
    pub const PATH_INACCESSIBLE: Self = Self(0x302);

    /// The type and the code, without the Do Not Retry bit.
    pub fn code(self) -> u16 {
        self.0 & !DNR
    }

    /// As completions and the error log have it: above the phase tag, which fabrics do not use.
    #[inline]
    pub fn field(self) -> u16 {
        self.0 << 1
    }
}

impl From<Failure> for Status {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Read => Self::READ_ERROR,
            Failure::Write => Self::WRITE_FAULT,
            // A host takes this for a discard that is not supported, and not for a lost write.
            Failure::Unsupported => Self::INVALID_OPCODE,
            Failure::NoSpace => Self::CAPACITY_EXCEEDED,
            Failure::WriteProtected => Self::WRITE_PROTECTED,
            Failure::Offline | Failure::Busy => Self::NOT_READY,
            Failure::Overtaken => Self::INTERNAL_PATH_ERROR,
            Failure::Conflict => Self::RESERVATION_CONFLICT,
            Failure::InvalidRequest | Failure::InvalidRelease => Self::INVALID_FIELD,
            Failure::ReservationsLost | Failure::TooManyRegistrations | Failure::NotSaved => Self::INTERNAL_ERROR,
            Failure::PathStandby | Failure::PathUnavailable | Failure::Awaited => Self::PATH_INACCESSIBLE,
            Failure::Miscompare { .. } => Self::COMPARE_FAILURE,
        }
    }
}
