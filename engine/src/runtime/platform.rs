//! The control core's world when it is not simulated.

use tiderace_rdma::kernel::Kernel;
use tiderace_reactor::ThreadWorkers;
use tiderace_tcp::KernelNetwork;

use super::disks::KernelDisks;
use crate::control::{Done, Platform};

pub(super) struct Linux;

impl Platform for Linux {
    type Verbs = Kernel;
    type Network = KernelNetwork;
    type Disks = KernelDisks;
    type Workers = ThreadWorkers<Done<Kernel>>;
}

pub(super) type Control = crate::control::Control<Linux>;
