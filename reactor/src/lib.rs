//! The per-core loop and what it owns: timers, message rings, an io_uring, buffers and counters.
//!
//! Only the words of [`Cause`] know a storage protocol. The outside world is reached through [`Clock`], [`Ring`] and
//! [`Workers`], so a test can put its own in their place and step a core by hand.

mod cache_padded;
mod cause;
pub mod cpu;
mod data;
mod gather;
mod handle;
mod heap;
mod latency;
mod mailbox;
mod memory;
mod memory_file;
mod numa;
mod on_demand_vec;
mod pages;
mod pool;
mod resident;
mod ring;
mod run;
mod shared_memory;
mod shares;
mod staging;
mod tcp_info;
mod time;
mod timers;
mod uring;
mod wait;
mod workers;

pub use cache_padded::CachePaddedAllocator;
pub use cause::{Cause, Denial};
pub use data::Data;
pub use gather::Gather;
pub use handle::Handle;
pub use heap::{bound_free_heap, keep_free_heap, trim_heap};
pub use latency::{Latency, LatencySummary};
pub use mailbox::{Doorbell, Receiver, Sender, mailbox};
pub use memory::{Region, RegionId, Span};
pub use numa::on_numa_node;
pub use on_demand_vec::OnDemandVec;
pub use pages::Pages;
pub use pool::{Buffer, CHUNK_BYTES, Claims, Pool, PoolStats, Want};
pub use resident::{lock_code, resident, touch};
pub use ring::{Completion, DiskOp, Disks, Errno, Ring, Route, Sockets, TcpPeer, Watched};
pub use run::{LoopStats, Polling, Turn, run};
pub use shared_memory::{Loan, SharedMemory};
pub use shares::{Accounts, Payer};
pub use staging::StagingBuffers;
pub use time::{Clock, MonotonicClock, Time, Timeouts};
pub use timers::Timers;
pub use uring::{KernelWorkers, PolledRing, PolledRingSender, Uring};
pub use wait::wait_until_readable;
pub use workers::{Lane, ThreadWorkers, Workers};

/// Widens a wire length to an index. Lossless on every target that the crate builds for.
#[inline]
pub const fn wide(value: u32) -> usize {
    const { assert!(usize::BITS >= u32::BITS) };
    value as usize
}

/// Narrows a length that one of our own limits keeps far below 4 GiB.
///
/// # Panics
/// If it is not, which is a bug of ours: lengths from a peer arrive as `u32` or are checked first.
#[inline]
#[track_caller]
pub fn narrow(value: usize) -> u32 {
    u32::try_from(value).expect("a bounded length fits 32 bits")
}
