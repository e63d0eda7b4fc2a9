//! Why a file or device cannot be served.

use std::io;

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("it does not exist")]
    Missing,
    #[error(
        "another process has it locked; stop that export first, or wait if a killed one still has writes in the disk"
    )]
    Locked,
    #[error("QEMU or one of its tools has it locked; stop that guest or program first")]
    LockedByQemu,
    #[error("another process is writing it; wait for that copy to end, or find the process with `fuser -v`")]
    Written,
    #[error("it has been cut to {found} of its {served} bytes; put all of it back first")]
    Cut { found: u64, served: u64 },
    #[error(
        "it is mounted, or in use by RAID, LVM, another export or a killed one's writes; unmount or release it first"
    )]
    InUse,
    #[error("it is neither a regular file nor a block device; name one of those")]
    WrongType,
    #[error("it is smaller than one block; give a size to grow it")]
    Empty,
    #[error("it has {found} bytes and cannot be grown to the size asked for; grow it first, or leave the size out")]
    CannotGrow { found: u64 },
    #[error("{0}; run as a user who may write to it, or export it read-only")]
    NotWritable(io::Error),
    #[error("cannot {doing}: {source}; check the path, its permissions and its disk")]
    Io { doing: &'static str, source: io::Error },
}

impl OpenError {
    /// Whether whoever holds the disk may be about to let go.
    pub fn is_held(&self) -> bool {
        matches!(self, Self::Locked | Self::InUse | Self::Written)
    }
}

pub(super) fn failed<E: Into<io::Error>>(doing: &'static str) -> impl Fn(E) -> OpenError {
    move |source| OpenError::Io { doing, source: source.into() }
}
