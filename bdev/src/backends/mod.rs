//! What stores a volume's blocks.
//!
//! A back end is a [`Backend`], which all cores share, and a [`Channel`] for each data core. It sees only the four
//! operations of [`DiskOp`]. The block layer does the rest for it: range locks, limits, reservations, chunks, retries,
//! compare-and-write, the merging of flushes, and what to do about a request that never ends.
//!
//! To add one, write a file beside this one and give it a line in [`drivers`]. It then has a key in the config, and
//! `cargo test -p tiderace-backend-suite` tests it.

pub(crate) mod dispatch;
pub mod file;
mod interface;
pub(crate) mod null;
pub(crate) mod ram;
pub mod rbd;

pub use tiderace_reactor::{DiskOp, Disks, Errno, Handle, Route};

pub use self::interface::{Backend, BlockCompletion, BlockRequest, Capabilities, Channel, Driver, Extent, Settings};
pub use self::ram::ram_footprint;
pub use crate::DiscardLimits;

/// The back ends that a volume names with a size, as in `ram = "1GiB"`. A file is named by its path instead.
pub fn drivers() -> Vec<Driver> {
    vec![Driver::new("ram", ram::open), Driver::new("null", null::open)]
}
