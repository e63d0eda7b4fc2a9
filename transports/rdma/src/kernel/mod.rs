//! Real cards: verbs through libibverbs, connection management through the kernel's own interface.
//!
//! librdmacm is not used because it keeps device contexts open for itself, and a software RDMA device cannot be
//! removed while any is open.

mod abi;
mod cm;
mod hotplug;
mod objects;
mod verbs;

pub use cm::KernelCm;
pub use verbs::{Kernel, prepare_environment};
