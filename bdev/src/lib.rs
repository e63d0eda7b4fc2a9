//! Volumes, and what each core needs to run block operations on them.
//!
//! A [`Volume`] is shared by all cores. Each core has one [`Storage`], which holds its buffers and disk queues. A
//! [`Job`] takes one operation through that storage in chunks, whatever protocol asked for it.

mod claims;
mod command_table;
mod control_request;
mod disk_queue;
mod identity;
mod job;
mod late;
mod limits;
mod memory;
mod merge;
mod op;
mod open;
mod policy;
mod ram;
mod recent;
mod registrant;
mod requests;
mod reservation;
mod slot;
mod stats;
mod stopwatch;
mod storage;
mod stripes;
mod sysfs;
mod volume;

pub use command_table::CommandTable;
pub use control_request::{ControlOp, ControlReply, ControlRequest, Extent};
pub use identity::{Designator, Identity, Labels};
pub use job::{Job, MAX_UNSOLICITED_BYTES, Owner, Step};
pub use late::{GIVEN_UP_AFTER, LATE_AFTER, LateWrites};
pub use limits::{BindingLimit, Limiter, Limits, Rates};
pub use op::{CopySegment, DiscardRange, MAX_COMPARE_AND_WRITE_BYTES, Op};
pub use open::{
    Attachment, DeviceOrigin, FileOrigin, Finding, LockedDisk, OpenError, OpenOptions, OpenedDisk, Origin, QUIET_TIME,
    Tripwire, check_writable, may_be_created, open,
};
pub use policy::{Access, Change, ModeSettings, Notice, PathState, Policy, PolicyEvent};
pub use ram::ram_footprint;
pub use registrant::{Caller, Registrant};
pub use reservation::{Expected, MAX_REGISTRATIONS, Request, Reservation, Reservations, Sharing, Terms};
pub use slot::Slot;
pub use stats::{Activity, StorageStats, Traffic, VolumeCounters};
pub use stopwatch::SlowCommand;
pub use storage::{AtOnce, CommandHandle, DiskFault, Event, MAX_VOLUME_SLOTS, Storage};
pub use sysfs::{Presence, WWID_ATTRIBUTES};
pub use volume::{DiskTraits, Failure, Geometry, Kind, Volume, VolumeInfo};
