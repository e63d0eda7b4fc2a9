//! A back end on a file or a block device, through the core's io_uring.

mod backend;
mod contents;
mod diff;
mod error;
mod holes;
mod locks;
mod open;
mod origin;
mod served;
mod sharing;
mod source;
mod space;
mod sysfs;
mod transfer;
mod tripwire;

pub use self::backend::{DiskTraits, FileBackend};
pub use self::diff::Diff;
pub use self::error::OpenError;
pub use self::open::{LockedDisk, OpenOptions, OpenedDisk, QUIET_TIME, check_writable, may_be_created, open};
pub use self::origin::{Attachment, DeviceOrigin, FileOrigin, Origin};
pub use self::served::Finding;
pub use self::source::Source;
pub use self::space::{Space, allocated_bytes, reserve};
pub use self::sysfs::{Presence, WWID_ATTRIBUTES};
pub use self::transfer::FileTransfer;
pub use self::tripwire::Tripwire;
