//! The block layer: volumes, and what each core needs to run block operations on them.
//!
//! A [`Volume`] is shared by all cores. Each core has one [`Storage`], which holds its buffers and disk queues. A
//! [`Job`] takes one operation through that storage in chunks, whatever protocol asked for it. Under all that
//! lie the [`backends`], which only read, write, zero and flush.

pub mod backends;
mod buffer_waits;
mod channels;
mod command_table;
mod control_request;
pub mod copier;
mod discard_limits;
mod disk_queue;
mod event;
mod failure;
mod handover;
mod histogram;
mod identity;
mod in_disk;
mod info;
mod intake;
mod job;
mod late;
mod limits;
mod loans;
mod lookahead;
mod memory;
mod merge;
mod op;
mod policy;
mod range_locks;
mod recent;
mod registrant;
mod requests;
mod reservation;
mod slot;
mod stats;
mod stopwatch;
mod storage;
mod stripes;
mod volume;
mod wait_queues;

pub use backends::file::{
    Attachment, DeviceOrigin, DiskTraits, FileOrigin, Finding, LockedDisk, OpenError, OpenOptions, OpenedDisk, Origin,
    Presence, QUIET_TIME, Tripwire, WWID_ATTRIBUTES, check_writable, may_be_created, open,
};
pub use backends::{Extent, ram_footprint};
pub use command_table::CommandTable;
pub use control_request::{ControlOp, ControlReply, ControlRequest};
pub use discard_limits::{DiscardBlocks, DiscardLimits};
pub use event::{CommandHandle, Event};
pub use failure::Failure;
pub use histogram::{Histogram, VolumeLatency};
pub use identity::Identity;
pub use info::{Geometry, Kind, VolumeInfo};
pub use intake::Intake;
pub use job::{Fetch, Job, MAX_UNSOLICITED_BYTES, Owner, Step, WRITE_WINDOW_BYTES};
pub use late::{GIVEN_UP_AFTER, LATE_AFTER, LateWrites};
pub use limits::{BindingLimit, Limiter, Limits};
pub use lookahead::{Lookahead, Upcoming};
pub use op::{CopySegment, DiscardRange, MAX_COMPARE_AND_WRITE_BYTES, Op};
pub use policy::{Access, Change, ModeSettings, Notice, Policy, PolicyEvent};
pub use registrant::{Caller, Registrant};
pub use reservation::{Expected, MAX_REGISTRATIONS, Request, Reservation, Reservations, Sharing, Terms};
pub use slot::Slot;
pub use stats::{Activity, StorageStats, Traffic, VolumeCounters};
pub use stopwatch::SlowCommand;
pub use storage::{AtOnce, DiskFault, MAX_VOLUME_SLOTS, STALLED_AFTER, Storage};
pub use tiderace_settings::{Designator, Labels, MAX_NAME_BYTES, PathState, Rates};
pub use volume::{Volume, VolumeSpec};
