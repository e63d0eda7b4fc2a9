//! A deterministic simulator: the real control and data cores, on simulated cards, sockets, disks and time.
//!
//! A [`World`] takes one event at a time from an agenda. Every delay is drawn from one seed, so the seed decides who
//! goes next, and replays a run exactly. The devices and hosts are strict: whatever a real one would refuse, or would
//! suffer in silence, fails the run.
//!
//! ```
//! use tiderace_sim::{HostSpec, TLS_KEY, Io, Outcome, World};
//!
//! let config = r#"
//!     listen = ["iser://192.0.2.1:3260"]
//!     volumes.a.ram = "1MiB"
//!     targets.disk0 = { luns = { 0 = "a" }, allow = ["any"] }
//! "#;
//! let mut world = World::new(1, config);
//! let host = world.log_in(HostSpec::iser("disk0"));
//! assert_eq!(world.run(host, Io::write(0, 8192, 4096)), Outcome::Good);
//! assert_eq!(world.run(host, Io::read(0, 0, 65536)), Outcome::Good);
//! ```

mod disk;
mod env;
mod fault;
mod host;
mod machine;
pub mod meter;
mod network;
mod random;
mod raw;
mod rdma;
mod ring;
mod workers;
mod world;

pub use disk::{Disk, DiskCounters, FixedDisks, OpKind};
pub use env::Timing;
pub use fault::{Call, Effects, FOREVER, Fault, Limits, Manage, Trouble};
pub use host::{
    Capsule, Completion, Garble, HostSpec, Io, Outcome, Protocol, Recovery, TLS_KEY, Workload, field, listeners,
};
pub use machine::Resources;
pub use random::{Random, seeds};
pub use rdma::{CardSpec, Profile};
pub use world::{Copy, HostId, Line, Options, World};

/// An offset into a simulated volume, all of which fits in memory.
fn index(offset: u64) -> usize {
    usize::try_from(offset).expect("a simulated volume fits in memory")
}
