//! The cores on real threads and the real kernel.

mod cores;
mod disks;
mod engine;
mod error;
mod event_loop;
mod group;
mod handle;
pub mod jobs;
pub mod limits;
pub mod machine;
pub mod manage;
mod platform;
mod polled_rings;
mod pool_pages;
mod pool_watch;
pub mod process;
mod setup;
pub mod upgrade;
mod volumes;

pub use self::disks::opening::{Opening, Refusal};
pub use self::engine::{BoundListener, Engine, Ready, Reserved};
pub use self::error::{CallError, CallErrorKind, Error};
pub use self::handle::Handle;
pub use self::setup::{Setup, for_this_process};
