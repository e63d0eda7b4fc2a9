//! A back end on a file or a block device, through the core's io_uring.

mod backend;
mod contents;
mod error;
mod locks;
mod open;
mod origin;
mod served;
mod sysfs;
mod tripwire;

pub use self::backend::{DiskTraits, FileBackend};
pub use self::error::OpenError;
pub use self::open::{LockedDisk, OpenOptions, OpenedDisk, QUIET_TIME, check_writable, may_be_created, open};
pub use self::origin::{Attachment, DeviceOrigin, FileOrigin, Origin};
pub use self::served::Finding;
pub use self::sysfs::{Presence, WWID_ATTRIBUTES};
pub use self::tripwire::Tripwire;
