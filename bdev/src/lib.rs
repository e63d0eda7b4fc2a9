//! Volumes, and what each core needs to run block operations on them.
//!
//! A [`Volume`] is shared by all cores. Each core has one [`Storage`], which holds its buffers and disk queues. A
//! [`Job`] takes one operation through that storage in chunks, whatever protocol asked for it.

mod claims;
mod disk_queue;
mod identity;
mod job;
mod open;
mod requests;
mod stats;
mod storage;
mod sysfs;
mod volume;

pub use identity::Identity;
pub use job::{DiscardRange, Job, MAX_UNSOLICITED_BYTES, Op, Owner, Step};
pub use open::{OpenError, OpenOptions, OpenedDisk, Origin, open};
pub use stats::{Activity, StorageStats, VolumeCounters};
pub use storage::{AtOnce, DiskFault, Event, Storage, Ticket};
pub use sysfs::Presence;
pub use volume::{DiskTraits, Failure, Geometry, Kind, Volume, VolumeInfo};
