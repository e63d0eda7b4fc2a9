//! Why an operation has failed, and what a back end's error means.

use tiderace_reactor::{DiskOp, Errno};

/// In terms that every protocol can express.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Read,
    Write,
    NoSpace,
    WriteProtected,
    /// The disk has refused a discard that it claimed to support.
    Unsupported,
    Offline,
    /// The volume is offline and may return, so the host is to send the command again.
    Awaited,
    /// The first byte of the command's data that differs from the volume's.
    Miscompare {
        at: u32,
    },
    /// With a reservation.
    Conflict,
    ReservationsLost,
    /// A change of reservations makes no sense as they stand.
    InvalidRequest,
    /// Of a reservation of another type.
    InvalidRelease,
    TooManyRegistrations,
    /// The state folder has failed to store a change.
    NotSaved,
    /// Too much is waiting for the state folder, or has waited too long.
    Busy,
    /// The command has waited long, and a newer one has changed its blocks. If its host still wants it, it must ask again.
    Overtaken,
    PathStandby,
    PathUnavailable,
}

/// What a write ends with that a newer one has overtaken while it waited to enter RAM.
pub(crate) const OVERTAKEN: Errno = Errno::RESTART;

/// What a request ends with whose back end has lost its hold on the data. The volume is about to be opened afresh.
pub(crate) const LOST: Errno = Errno::TOOMANYREFS;

/// Whether a disk has only said that it cannot zero blocks by itself. A SCSI disk that lacks WRITE SAME gives the last.
pub(crate) fn is_declined(errno: Errno) -> bool {
    matches!(errno, Errno::OPNOTSUPP | Errno::INVAL | Errno::REMOTEIO)
}

/// The one place where a disk's error gets its meaning.
pub(crate) fn failure(op: DiskOp, errno: Errno) -> Failure {
    match (op, errno) {
        (DiskOp::Zero { .. }, _) if is_declined(errno) => Failure::Unsupported,
        (_, Errno::NODEV | Errno::NXIO | Errno::NOMEDIUM) => Failure::Offline,
        (_, LOST) => Failure::Awaited,
        (DiskOp::Read { .. }, _) => Failure::Read,
        (_, OVERTAKEN) => Failure::Overtaken,
        (_, Errno::NOSPC | Errno::DQUOT | Errno::FBIG) => Failure::NoSpace,
        (_, Errno::ROFS | Errno::PERM) => Failure::WriteProtected,
        _ => Failure::Write,
    }
}
