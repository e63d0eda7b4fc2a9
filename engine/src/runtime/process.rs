//! Settings of the whole process. An engine serves without them, so it leaves them to its program.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tiderace_config::Config;
/// Call first in `main`. Without it, an RDMA device that is removed while in use may not be let go of.
pub use tiderace_rdma::kernel::prepare_environment;
/// As the global allocator, it keeps two data cores from sharing a cache line.
pub use tiderace_reactor::CachePaddedAllocator;
use tiderace_reactor::cpu;

use super::error::Error;

/// Takes all the descriptors and locked memory that the administrator allows.
pub fn raise_limits() {
    for resource in [Resource::Nofile, Resource::Memlock] {
        let maximum = getrlimit(resource).maximum;
        // If this is refused, the old limit holds, and whatever runs into it says so.
        let _ = setrlimit(resource, Rlimit { current: maximum, maximum });
    }
}

/// Bounds the heap that is kept free, and locks the code in memory so that a data core never waits for a page of it.
pub fn tune_memory() {
    tiderace_reactor::bound_free_heap();
    tiderace_reactor::lock_code();
}

/// Call before any thread is started, as threads inherit their CPUs.
pub fn keep_off_data_cpus(config: &Config) -> Result<(), Error> {
    cpu::pin(&config.runtime.control_cores)
        .map_err(|error| format!("cannot use the CPUs of control_cores: {error}").into())
}

/// Goes on in a child whose parent has ended, and so has the service manager for its parent. Call before any thread is started.
#[allow(unsafe_code)]
pub fn detach_from_parent() -> std::io::Result<()> {
    if std::fs::read_dir("/proc/self/task")?.count() > 1 {
        return Err(std::io::Error::other("it has threads already"));
    }
    // SAFETY: this is the only thread, so the child inherits no lock that is held. The flags keep the folder and the descriptors.
    if unsafe { libc::daemon(1, 1) } == -1 { Err(std::io::Error::last_os_error()) } else { Ok(()) }
}

/// Ends the process. Ceph's threads may still run, and would crash if the usual exit destroyed its statics under them.
#[allow(unsafe_code)]
pub fn exit(status: u8) -> ! {
    if tiderace_ceph::is_loaded() {
        // SAFETY: it takes no pointer, and nothing of ours is left in a buffer of the C library.
        unsafe { libc::_exit(status.into()) }
    }
    std::process::exit(status.into())
}
